"""Turn a table, as people load it, into a matrix of numbers."""
