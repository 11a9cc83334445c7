"""Choose the source for examples, which may be in memory or in a dataset."""

import math

from skestim.checks import check_count
from skestim.inputs.arrays import ArrayInput
from skestim.inputs.examples import Examples
from skestim.inputs.loading.rows import DatasetRows
from skestim.inputs.loading.source import DatasetSource
from skestim.inputs.source import DEFAULT_BATCH_SIZE, RowSource, Source


def is_stream(examples: Examples) -> bool:
    """Tell whether these are the rows of an ``IterableDataset``, of which none can be picked."""
    return isinstance(examples, DatasetRows) and examples.items.loader.is_iterable


def training_source(
    examples: Examples, batch_size: int | None, steps_per_epoch: int | None, *, shuffle: bool
) -> RowSource:
    """Return batches for training, of `batch_size` rows or else `steps_per_epoch` in number."""
    if not isinstance(examples, DatasetRows):
        return ArrayInput(examples, batch_size, steps_per_epoch, shuffle)
    if steps_per_epoch is not None:
        if batch_size is not None or not len(examples):
            raise ValueError(
                "steps_per_epoch sets the batch size from the length of the dataset. Give "
                "batch_size instead and, for an endless dataset, fit(X, steps=...)."
            )
        batch_size = math.ceil(len(examples) / check_count("steps_per_epoch", steps_per_epoch))
    size = DEFAULT_BATCH_SIZE if batch_size is None else check_count("batch_size", batch_size)
    return DatasetSource(examples, size, shuffle)


def evaluation_source(examples: Examples, batch_size: int) -> Source:
    """Return batches for anything but training."""
    if isinstance(examples, DatasetRows):
        return DatasetSource(examples, batch_size, shuffle=False)
    return ArrayInput(examples, batch_size, enlarge=True)
