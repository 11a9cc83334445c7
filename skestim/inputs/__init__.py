"""Turn data into batches."""
