"""A table with its columns taken out once, as arrays."""

import re
import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from skestim.inputs.frames import column_arrays, is_numeric
from skestim.inputs.parts import Dense
from skestim.tables.cells import Cells
from skestim.tables.numbers import native_numbers
from skestim.tensors import to_numpy


class RawColumn:
    """One column as it was given. As a string, it is its name for a message."""

    __slots__ = ("_cells", "_kept", "_table_name", "array", "title")

    def __init__(self, array: Any, title: Any, table_name: str) -> None:
        self.array, self.title, self._table_name = array, title, table_name
        self._cells: Cells | None = None
        self._kept: tuple[Any, Any] | None = None

    def __str__(self) -> str:
        return f"column {self.title!r} of {self._table_name}"

    def cells(self) -> Cells:
        """Return the column as distinct texts, which are held until it is `read`."""
        if self._cells is None:
            self._cells = Cells(self.array, self)
        return self._cells

    def read(self, column: Any, *context: Any, keep: bool = False) -> Any:
        """Return what `column` reads here. With `keep`, the next call need not parse again."""
        kept, self._kept = self._kept, None
        values = kept[1] if kept and kept[0] is column else column.read(self, *context)
        self._cells = None
        if keep:
            self._kept = column, values
        return values


@dataclass(frozen=True, eq=False)
class Table(Dense):
    """A frame, or a matrix on the host. What `fit` parses stays with it until it is encoded.

    If it `is_batch`, it is a few rows of a larger table, and says little about that.
    """

    is_batch: bool = False

    @classmethod
    def of(cls, part: Dense) -> "Table":
        """Return the part as a table, with rows of several dimensions flattened."""
        if isinstance(part, Table):
            return part
        if part.frame is not None:
            return cls(part.name, part.frame, part.frame)
        values = to_numpy(part.values)
        return cls(part.name, values.reshape(len(values), part.row_size))

    @property
    def is_matrix(self) -> bool:
        """Whether it is an array of numbers, which need not be taken apart."""
        return self.frame is None and self.is_numeric

    @cached_property
    def columns(self) -> tuple[Any, ...] | None:
        return None if self.frame is None else tuple(self.frame.columns.tolist())

    @cached_property
    def arrays(self) -> list[Any]:
        return column_arrays(self.as_frame())

    @cached_property
    def raw(self) -> list[RawColumn]:
        titles = self.columns or range(len(self.arrays))
        return [RawColumn(*column, self.name) for column in zip(self.arrays, titles, strict=True)]

    def as_frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.values, copy=False) if self.frame is None else self.frame


_TOTAL = re.compile(r"\W*(grand )?(totals?|sum)\W*", re.IGNORECASE)


def check_columns_were_split(frame: pd.DataFrame, name: str) -> None:
    """Refuse a table whose one column holds whole lines of a file."""
    if frame.shape[1] != 1:
        return
    header, lines = str(frame.columns[0]), [x for x in frame.iloc[:100, 0] if isinstance(x, str)]
    # With decimal commas, pandas puts all but the end of each line into the index.
    spilt = not is_numeric(frame.index.dtype) or frame.index.nlevels > 1
    for separator, called in {";": "semicolons", "\t": "tabs", "|": "bars", ",": "commas"}.items():
        counts = {line.count(separator) for line in lines} or {0}
        in_header = separator in header and (min(counts) or (spilt and separator == ";"))
        if in_header or (len(counts) == 1 and min(counts) > 1 and separator != ","):
            raise ValueError(
                f"{name} has one column, {header[:60]!r}, which holds whole lines separated by "
                f"{called}. Read the file again with sep={separator!r}."
            )


def check_totals(table: Table) -> None:
    """Warn of a last row that is called a total, and adds up the others in some column."""
    cells = (raw.array[-1] for raw in table.raw if not is_numeric(raw.array.dtype))
    if len(table) < 3 or not any(isinstance(c, str) and _TOTAL.fullmatch(c) for c in cells):
        return
    for raw in table.raw:
        numbers = native_numbers(raw.array)
        if numbers is not None and numbers[-1] and np.isclose(np.nansum(numbers[:-1]), numbers[-1]):
            warnings.warn(
                f"The last row is a row of totals: in {raw}, it is the sum of the others. It "
                f"counts as an example, so drop it.",
                stacklevel=2,
            )
            return
