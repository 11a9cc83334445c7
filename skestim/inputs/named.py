"""`Inputs`: several named inputs that slice by row."""

from collections.abc import Iterator, KeysView
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import _safe_indexing  # Documented as public, despite its name.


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
