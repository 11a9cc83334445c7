"""The default model: its networks, their recipes, and constraints on them."""
