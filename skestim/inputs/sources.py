"""Choose the source for examples, which may be in memory or in a dataset."""

from skestim.inputs.arrays import ArrayInput
from skestim.inputs.examples import Examples
from skestim.inputs.loading.rows import DatasetRows
from skestim.inputs.loading.source import DatasetSource
from skestim.inputs.source import Source


def is_stream(examples: Examples) -> bool:
    """Tell whether these are the rows of an ``IterableDataset``, of which none can be picked."""
    return isinstance(examples, DatasetRows) and examples.items.loader.is_iterable


def evaluation_source(examples: Examples, batch_size: int) -> Source:
    """Return batches for anything but training."""
    if isinstance(examples, DatasetRows):
        return DatasetSource(examples, batch_size, shuffle=False)
    return ArrayInput(examples, batch_size, enlarge=True)
