"""One array of data: dense, ragged or sparse. Each kind can copy chosen rows into a tensor."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch

from skestim.inputs.frames import in_column_order
from skestim.tensors import sparse_tensor, to_numpy

Shape = tuple[int | None, ...]

_BLOCK = 1 << 20  # Entries of a sparse matrix that are copied at a time.

RAGGED_FROM_THE_START = (
    "Sequences that happen to have one length are read as a matrix, unless they come as an "
    "object array of arrays: np.fromiter(rows, dtype=object)."
)


def to_tensor(values: np.ndarray) -> torch.Tensor:
    """Wrap an array as a tensor that may share its memory, in a dtype that torch supports."""
    if values.dtype.kind == "u" and values.itemsize > 1:
        values = values.astype(np.int64)
    elif values.itemsize > 8:
        values = values.astype(np.float64)
    elif not values.dtype.isnative:
        values = values.astype(values.dtype.newbyteorder("="))
    return torch.from_numpy(values)


@dataclass(frozen=True, eq=False)
class Part(ABC):
    """Data with one entry per row.

    Attributes
    ----------
    name : str
        What the user calls it, such as ``X['ids']``.
    values : array or tensor
        Every stored value, with no padding. Dense features may be anything that indexes by row.
    keyword : str or None
        As in `Schema`.
    """

    name: str
    values: Any
    keyword: str | None = field(default=None, kw_only=True)

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def shape(self) -> Shape:
        """The shape of one row, with `None` for a length that varies."""

    @abstractmethod
    def take(self, rows: np.ndarray) -> torch.Tensor:
        """Copy some rows into a tensor."""

    @property
    def is_integer(self) -> bool:
        if isinstance(self.values, torch.Tensor):
            return not self.values.is_floating_point() and self.values.dtype != torch.bool
        return self.values.dtype.kind in "iu"

    @property
    def is_numeric(self) -> bool:
        return isinstance(self.values, torch.Tensor) or self.values.dtype.kind in "biuf"

    @property
    def row_size(self) -> int:
        """The number of values in one row, or in one step of a sequence."""
        return math.prod(size for size in self.shape if size is not None)

    @property
    def columns(self) -> tuple[Any, ...] | None:
        """The names of the columns, if the data came as a frame."""
        return None

    def with_values(self, values: Any) -> Self:
        return replace(self, values=values)

    def column_name(self, index: int) -> str:
        """Name one column for an error message."""
        return f"column {index} of {self.name}" if len(self.shape) == 1 else self.name


@dataclass(frozen=True, eq=False)
class Dense(Part):
    """An array or tensor, with the frame that it came from, if any."""

    frame: pd.DataFrame | None = None

    def __len__(self) -> int:
        return len(self.values)

    @property
    def shape(self) -> Shape:
        return tuple(self.values.shape[1:])

    def take(self, rows: np.ndarray) -> torch.Tensor:
        if isinstance(self.values, torch.Tensor):
            return self.values.index_select(0, torch.tensor(rows, device=self.values.device))
        if isinstance(self.values, np.ndarray) and self.values.flags.c_contiguous:
            return to_tensor(self.values.take(rows, axis=0))
        # `take` would first copy all of a strided array.
        return to_tensor(np.ascontiguousarray(self.values[rows]))

    def column_name(self, index: int) -> str:
        if self.frame is None:
            return super().column_name(index)
        return f"column {self.frame.columns[index]!r} of {self.name}"

    @property
    def columns(self) -> tuple[Any, ...] | None:
        return None if self.frame is None else tuple(self.frame.columns)

    def with_columns(self, columns: tuple[Any, ...] | None) -> "Dense":
        """Put the columns in the given order, if both sides have column names."""
        if columns is None or self.frame is None or self.columns == columns:
            return self
        frame = in_column_order(self.frame, columns, self.name)
        return Dense(
            self.name, self.values[:, self.frame.columns.get_indexer(frame.columns)], frame
        )

    def as_ragged(self) -> "Ragged":
        """Read the rows as sequences that happen to have one length."""
        n_rows, length, *step_shape = self.values.shape
        steps = to_numpy(self.values).reshape(n_rows * length, *step_shape)
        return Ragged(self.name, steps, np.arange(n_rows + 1) * length)


@dataclass(frozen=True, eq=False)
class Ragged(Part):
    """Sequences laid end to end. Row ``i`` is ``values[offsets[i]:offsets[i + 1]]``.

    A batch of them is padded with `fill`.
    """

    offsets: np.ndarray
    fill: Any = 0

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def shape(self) -> Shape:
        return (None, *self.values.shape[1:])

    def lengths(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        return np.asarray(self.offsets[1:][rows] - self.offsets[:-1][rows])

    def mask(self, rows: np.ndarray) -> np.ndarray:
        """Mark the steps of `take` that are not padding."""
        lengths = self.lengths(rows)
        return np.asarray(np.arange(max(lengths.max(), 1)) < lengths[:, None])

    def take(self, rows: np.ndarray) -> torch.Tensor:
        mask = self.mask(rows)
        padded = np.full(mask.shape + self.values.shape[1:], self.fill, self.values.dtype)
        padded[mask] = self.values[(self.offsets[rows, None] + np.arange(mask.shape[1]))[mask]]
        return to_tensor(padded)

    def column_name(self, index: int) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class TokenIds(Ragged):
    """Sequences of ids from a vocabulary of `n_ids`, of which they need not use all."""

    n_ids: int = 0


@dataclass(frozen=True, eq=False)
class Sparse(Part):
    """A scipy matrix in canonical CSR form. Rows come out as a sparse tensor."""

    matrix: Any

    def __len__(self) -> int:
        return int(self.matrix.shape[0])

    @property
    def shape(self) -> Shape:
        return (self.matrix.shape[1],)

    def take(self, rows: np.ndarray) -> torch.Tensor:
        block = self.matrix[rows].tocoo()
        indices = torch.from_numpy(np.stack([block.row, block.col], dtype=np.int64))
        return sparse_tensor(indices, to_tensor(block.data), block.shape, is_coalesced=True)

    def magnitudes(self, rows: np.ndarray | None) -> np.ndarray:
        """Return each column's largest absolute value and root mean square, in `rows` or all."""
        rows = np.arange(len(self)) if rows is None else np.unique(rows)
        peaks, squares = np.zeros((2, self.matrix.shape[1]))
        for some in np.array_split(rows, 1 + self.matrix.nnz // _BLOCK):
            block = self.matrix[some]
            values = np.abs(block.data.astype(np.float64))
            np.maximum.at(peaks, block.indices, values)
            np.add.at(squares, block.indices, values**2)
        return np.array([peaks, np.sqrt(squares / len(rows))], np.float32)
