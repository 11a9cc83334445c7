"""The `Estimator`: its config, loop, step and evaluation, in one process or in several."""
