"""Intervals and reasons, of a fitted model."""
