"""The loss and the metrics over a stream of batches."""
