"""Look into the user's Python objects and code, to copy them whole and to fingerprint them."""
