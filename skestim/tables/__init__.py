"""Read and encode columns and texts."""
