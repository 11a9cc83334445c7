"""`Inputs` and `LazyDataset`: containers that scikit-learn can split by row."""

from collections.abc import Iterator, KeysView
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import _safe_indexing  # Documented as public, despite its name.
from torch.utils.data import IterableDataset, Subset


class Inputs:
    """Several named inputs with the same rows, in a form that scikit-learn can split.

    Cross-validation and searches cannot slice a plain dict. They accept `Inputs` as ``X``, ``y``
    or ``sample_weight``. As ``X``, the names reach the module's ``forward`` as keyword arguments.
    As ``y``, they are matched with the names of its outputs.

    Parameters
    ----------
    **data : array, tensor, frame, sparse matrix, list of sequences, dict or Inputs
        The inputs, each with one entry per row.

    Examples
    --------
    >>> from skestim import Inputs
    >>> X = Inputs(tokens=[[1, 2], [3], [4, 5, 6]], age=[31, 45, 27])
    >>> X[[2, 0]]["tokens"]
    [[4, 5, 6], [1, 2]]
    """

    def __init__(self, /, **data: Any) -> None:
        if not data:
            raise ValueError("Inputs needs at least one input, as in Inputs(image=..., age=...).")
        self._data = {name: _sliceable(part) for name, part in data.items()}
        check_same_rows({name: _count_rows(name, part) for name, part in self._data.items()})

    @property
    def shape(self) -> tuple[int]:
        """The number of rows, where scikit-learn looks for it."""
        return (len(self),)

    def keys(self) -> KeysView[str]:
        """Return the names of the inputs."""
        return self._data.keys()

    def __len__(self) -> int:
        return _count_rows(*next(iter(self._data.items())))

    def __iter__(self) -> Iterator[Any]:
        # Without this, numpy would read rows through `__getitem__` to an endless depth.
        raise TypeError(
            "Inputs cannot be read as one array. If it holds class labels, give cross-validation "
            "a splitter that does not stratify, such as cv=KFold(5, shuffle=True)."
        )

    def __getitem__(self, key: Any) -> Any:
        """Return one input by name, or some rows of all inputs."""
        if isinstance(key, str):
            return self._data[key]
        rows = np.atleast_1d(np.arange(len(self))[key])
        return Inputs(**{name: _safe_indexing(part, rows) for name, part in self._data.items()})

    def __repr__(self) -> str:
        return f"Inputs({', '.join(self._data)}; {len(self)} rows)"


def check_same_rows(sizes: dict[str, int]) -> None:
    """Refuse parts of differing length."""
    if len(set(sizes.values())) > 1:
        parts = ", ".join(f"{name} has {size}" for name, size in sizes.items())
        raise ValueError(
            f"Found inconsistent numbers of samples: {parts}. Every part needs one entry per row."
        )


def _sliceable(part: Any) -> Any:
    if sparse.issparse(part):
        return part.tocsr()
    return Inputs(**part) if isinstance(part, dict) else part


def _count_rows(name: str, part: Any) -> int:
    try:
        return int(part.shape[0]) if hasattr(part, "shape") else len(part)
    except (TypeError, IndexError):
        raise TypeError(f"Input {name!r} must have one entry per row, got {part!r}.") from None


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
