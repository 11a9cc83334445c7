"""Stream batches from Parquet files, a block of rows at a time."""

from skestim.inputs.parquet.input_fn import parquet_input_fn

__all__ = ["parquet_input_fn"]
