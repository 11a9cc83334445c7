"""Copy the user's objects, and tell whether two of them are the same."""
