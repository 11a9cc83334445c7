"""Turn an Arrow table of a DataFrame's columns into X, y and weights."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from skestim.inputs.frames import as_frame
from skestim.inputs.parquet.files import read_column
from skestim.inputs.parts import Dense, Part, Ragged


@dataclass(frozen=True)
class Columns:
    """The role of each column of a DataFrame, and what `fit` has learnt about it.

    Attributes
    ----------
    features : list of str, or dict of these
    labels : list of str
    weight : str or None
    lengths : dict
        For each column of arrays or vectors, their length; `None` if it varies.
    families : dict
        What each column holds, such as "numbers" or "arrays of strings".
    labels_as_matrix : bool
        Whether several labels are one table, and not an output each.
    """

    features: list[str] | dict[str, list[str]]
    labels: list[str]
    weight: str | None
    lengths: dict[str, int | None]
    families: dict[str, str]
    labels_as_matrix: bool = False

    @property
    def groups(self) -> list[list[str]]:
        """The columns of each input."""
        return list(self.features.values()) if isinstance(self.features, dict) else [self.features]

    @property
    def feature_names(self) -> list[str]:
        return list(dict.fromkeys(name for group in self.groups for name in group))

    @property
    def names(self) -> list[str]:
        weight = [] if self.weight is None else [self.weight]
        return list(dict.fromkeys([*self.feature_names, *self.labels, *weight]))

    def X(self, table: pa.Table) -> Any:
        if isinstance(self.features, dict):
            return {key: self._input(table, names) for key, names in self.features.items()}
        return self._input(table, self.features)

    def labelled(self, table: pa.Table) -> tuple[Any, Any, Any]:
        """Return X, y and the weights."""
        parts = {name: self._part(table, name) for name in self.labels}
        y: Any = parts[self.labels[0]] if len(parts) == 1 else parts
        if self.labels_as_matrix:
            y = pd.DataFrame({name: part.values for name, part in parts.items()})
        return self.X(table), y, self.weight and self._part(table, self.weight)

    def _input(self, table: pa.Table, names: list[str]) -> Any:
        """Return a lone column of arrays as it is, and anything else as a frame."""
        if len(names) == 1 and names[0] in self.lengths:
            return self._part(table, names[0])
        frames: list[Any] = []
        for name in names:
            if name in self.lengths:
                values = self._part(table, name).values.reshape(len(table), -1)
                columns = [f"{name}[{index}]" for index in range(values.shape[1])]
                frames.append(pd.DataFrame(values, columns=columns))
            else:
                frames.append(as_frame(table.select([name]), "X"))
        return pd.concat(frames, axis=1)

    def _part(self, table: pa.Table, name: str) -> Part:
        part, length = read_column(table, name), self.lengths.get(name)
        if not isinstance(part, Ragged) or length is None:
            return part
        if (odd := np.setdiff1d(part.lengths(), [length])).size:
            raise ValueError(
                f"Column {name!r} had {length} values in each row when the model was fitted, and "
                f"now has a row with {odd[0]}. If it holds sequences, name it in ragged_cols."
            )
        return Dense(part.name, part.values.reshape(len(part), length, *part.shape[1:]))
