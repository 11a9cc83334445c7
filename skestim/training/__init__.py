"""The training loop, its step, and the config that both follow."""
