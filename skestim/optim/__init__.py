"""Optimizers, learning-rate schedules and the averaging of weights."""
