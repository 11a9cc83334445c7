"""scikit-learn's way of working, on top of the core."""
