"""Labels that are not read at all: a batch of them is some rows of the user's own container."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Number
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from scipy import sparse

from skestim.inputs.containers import Inputs, check_same_rows
from skestim.inputs.nested import Tree, child_name, children, map_leaves
from skestim.inputs.parts import Dense, Part, Ragged, Shape, to_tensor
from skestim.inputs.reading import read_part

AS_GIVEN = "as given"
"""Among a batch's labels, the key of such rows. The head's own key has a zero for each row."""


@dataclass(frozen=True, eq=False)
class AsGiven(Part):
    """Its `values` are a container with `n_rows`, or a dict or tuple of such containers."""

    n_rows: int

    def __len__(self) -> int:
        return self.n_rows

    @property
    def shape(self) -> Shape:
        return ()

    @property
    def is_numeric(self) -> bool:
        return False

    @property
    def is_integer(self) -> bool:
        return False

    def take(self, rows: np.ndarray) -> Any:
        return map_leaves(lambda values: _rows_of(values, rows), self.values)

    def of_rows(self, rows: np.ndarray) -> Self:
        return type(self)(self.name, self.take(rows), len(rows))


def read_as_given(y: Any, name: str) -> Part:
    """Return a `Dense` part for an array of numbers, and else `AsGiven`. `y` may be a part."""
    if isinstance(y, AsGiven) or (isinstance(y, Dense) and y.is_numeric):
        return y
    sizes: dict[str, int] = {}
    values = _containers(y, name, sizes)
    check_same_rows(sizes)
    if isinstance(values, Dense) and values.is_numeric:
        return values
    return AsGiven(name, values, next(iter(sizes.values())))


def _containers(y: Any, name: str, sizes: dict[str, int]) -> Tree:
    """Return a tree of what can be indexed by position, and note the length of each in `sizes`."""
    if isinstance(y, Mapping | Inputs) and not sparse.issparse(y):
        return {key: _containers(y[key], child_name(name, key), sizes) for key in y.keys()}  # noqa: SIM118
    if isinstance(y, tuple) and y and all(isinstance(x, list | Part) or np.ndim(x) for x in y):
        return tuple(_containers(x, child_name(name, i), sizes) for i, x in children(y).items())
    if not hasattr(y, "__len__") or isinstance(y, str):
        raise TypeError(f"{name} must have an entry for each row, got {type(y).__name__}.")
    if isinstance(y, pd.Series):
        y = y.to_numpy()
    if _is_numbers(y):
        y = read_part(y, name)
    sizes[name] = y.shape[0] if sparse.issparse(y) else len(y)
    return y.tocsr() if sparse.issparse(y) else list(y) if isinstance(y, tuple) else y


def _is_numbers(y: Any) -> bool:
    if isinstance(y, list | tuple | range):
        return len(y) > 0 and all(isinstance(x, Number | np.bool_) for x in y)
    return isinstance(y, torch.Tensor) or (isinstance(y, np.ndarray) and y.dtype.kind in "biuf")


def _rows_of(values: Any, rows: np.ndarray) -> Any:
    if isinstance(values, Ragged):
        spans = zip(values.offsets[rows], values.offsets[rows + 1], strict=True)
        steps = [values.values[start:end].copy() for start, end in spans]
        return list(map(to_tensor, steps)) if values.is_numeric else steps
    if isinstance(values, Part):
        return values.take(rows) if values.is_numeric else _rows_of(values.values, rows)
    if isinstance(values, pd.DataFrame):
        return values.iloc[rows]
    if sparse.issparse(values) or getattr(values, "dtype", object) != np.dtype(object):
        return values[rows]
    # Copies, since the loss may work in place.
    return [copy.deepcopy(values[row]) for row in rows.tolist()]
