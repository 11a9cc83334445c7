"""Build, copy, place and call a user's module, and predict with it."""
