"""A dataset that scikit-learn splits without loading it."""

from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, Subset


class LazyDataset(Subset[Any]):
    """A dataset whose folds are datasets too.

    scikit-learn's searches, cross-validation and ``train_test_split`` load a plain dataset into
    lists. Wrapped in this, its items are loaded batch by batch, and augmented anew in each epoch.

    Parameters
    ----------
    dataset : Dataset
        Anything with a length whose items can be had by number.
    indices : sequence of int, optional
        The rows to use. By default, all.

    Examples
    --------
    >>> from sklearn.model_selection import train_test_split
    >>> from skestim import LazyDataset
    >>> train, test = train_test_split(LazyDataset("abcd"), shuffle=False)
    >>> len(train), test[0]
    (3, 'd')
    """

    def __init__(self, dataset: Any, indices: Any = None) -> None:
        if isinstance(dataset, IterableDataset):
            raise TypeError("An IterableDataset has no index to split it by.")
        rows = range(len(dataset)) if indices is None else np.asarray(indices).tolist()
        super().__init__(dataset, rows)

    @property
    def shape(self) -> tuple[int]:
        """The number of rows. scikit-learn indexes whatever has a shape as it does an array."""
        return (len(self),)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, int | np.integer):
            return self.dataset[self.indices[int(key)]]
        return LazyDataset(self.dataset, np.asarray(self.indices)[key])

    def __getitems__(self, indices: list[int]) -> list[Any]:
        return super().__getitems__(indices)  # torch insists on this beside `__getitem__`.
