"""Train a stack: a group of a search's fits that step as one model. Each keeps its own loop."""
