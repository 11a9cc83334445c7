"""The scikit-learn interface, on top of the core `Estimator`."""
