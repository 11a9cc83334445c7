"""Stream batches from Parquet files, a block of rows at a time."""
