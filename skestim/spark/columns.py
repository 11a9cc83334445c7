"""Check a DataFrame's columns on the driver, and read their Arrow tables as X, y and weights."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.ml.functions import vector_to_array
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T
from sklearn.base import clone

from skestim.checks import listing, nearest
from skestim.compat.predictor import core_settings
from skestim.heads.single import LabelSizeError
from skestim.inputs.frames import as_frame
from skestim.inputs.parquet import read_column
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


_SCALARS = (
    T.NumericType,
    T.BooleanType,
    T.StringType,
    T.DateType,
    T.TimestampType,
    T.TimestampNTZType,
)
_TRIAL_ROWS = 4


def column(data: DataFrame, name: Any, argument: str) -> Column:
    """Return a column, with vectors as arrays and decimals as floats."""
    if name not in data.columns:
        in_other_case = [other for other in data.columns if other.lower() == str(name).lower()]
        raise ValueError(
            f"{argument} names {name!r}, and the DataFrame has no such column. The nearest are "
            f"{nearest(str(name), in_other_case or data.columns)}."
        )
    values, kind = F.col("`" + name.replace("`", "``") + "`"), data.schema[name].dataType
    if isinstance(kind, VectorUDT):
        return F.when(values.isNotNull(), vector_to_array(values))
    inner = kind
    while isinstance(inner, T.ArrayType):
        inner = inner.elementType
    if not isinstance(inner, _SCALARS):
        raise ValueError(
            f"Column {name!r} in {argument} has the type {kind.simpleString()}. It must hold "
            f"numbers, booleans, strings or dates, or arrays or vectors of these."
        )
    if argument in ("weight_col", "validation") and family(inner) != "numbers":
        raise ValueError(f"Column {name!r} in {argument} must hold numbers or booleans.")
    if isinstance(inner, T.DecimalType):
        return values.cast(kind.simpleString().replace(inner.simpleString(), "double"))
    return values


def family(kind: T.DataType) -> str:
    """Name a type's family. Types that a model reads in the same way have the same family."""
    if isinstance(kind, VectorUDT):
        return "arrays of numbers"
    if isinstance(kind, T.ArrayType):
        return f"arrays of {family(kind.elementType)}"
    if isinstance(kind, T.NumericType | T.BooleanType):
        return "numbers"
    return "strings" if isinstance(kind, T.StringType) else "dates"


def named_columns(feature_cols: Any, label_cols: Any, weight_col: Any) -> Columns:
    """Check the arguments that name columns, and return them as `Columns`."""

    def as_list(names: Any) -> list[str]:
        return [names] if isinstance(names, str) else list(names or ())

    features: Any = as_list(feature_cols)
    if isinstance(feature_cols, Mapping):
        features = {key: as_list(names) for key, names in feature_cols.items()}
    columns = Columns(features, as_list(label_cols), weight_col, {}, {})
    if not (features and all(columns.groups) and columns.labels):
        raise ValueError("feature_cols and label_cols must each name at least one column.")
    if both := [name for name in columns.labels if name in columns.feature_names]:
        raise ValueError(f"{listing(both)} is in feature_cols and in label_cols.")
    return columns


def selected(data: DataFrame, columns: Columns) -> list[Column]:
    """Return `Columns.names`, under names that are safe anywhere in Spark."""
    arguments = dict.fromkeys(columns.names, "weight_col")
    arguments |= dict.fromkeys(columns.labels, "label_cols")
    arguments |= dict.fromkeys(columns.feature_names, "feature_cols")
    return [
        column(data, name, arguments[name]).alias(f"c{index}")
        for index, name in enumerate(columns.names)
    ]


def _statistics(rows: DataFrame, columns: Columns) -> dict[str, Any]:
    """Count rows and known values, and find the extremes of weights and lengths, in one job."""
    aggregates = {"rows": F.count(F.lit(1))}
    for index, name in enumerate(columns.names):
        col, kind = F.col(f"c{index}"), rows.schema[index].dataType
        is_float = isinstance(kind, T.FloatType | T.DoubleType)
        aggregates[f"known{index}"] = F.count(F.when(~F.isnan(col), col) if is_float else col)
        if name == columns.weight and isinstance(kind, T.NumericType):
            aggregates["lightest"] = F.min(col)
        if isinstance(kind, T.ArrayType):
            aggregates[f"lengths{index}"] = F.array(F.min(F.size(col)), F.max(F.size(col)))
            while isinstance(kind := kind.elementType, T.ArrayType):
                col = F.flatten(col)
            aggregates[f"sizes{index}"] = F.array(F.min(F.size(col)), F.max(F.size(col)))
    return rows.agg(*(value.alias(key) for key, value in aggregates.items())).collect()[0].asDict()


def with_statistics(
    rows: DataFrame, columns: Columns, shapes: dict[Any, Any], ragged: list[str]
) -> tuple[Columns, int]:
    """Check the `selected` columns. Return them with their lengths and types, and the row count."""
    stats = _statistics(rows, columns)
    if not stats["rows"]:
        raise ValueError("The DataFrame has no rows.")
    if (stats.get("lightest") or 0) < 0:
        raise ValueError(f"Column {columns.weight!r} has negative weights.")

    lengths = {}
    for index, name in enumerate(columns.names):
        span = stats.get(f"lengths{index}")
        n_missing = stats["rows"] - stats[f"known{index}"]
        if n_missing and (span or name not in columns.feature_names):
            raise ValueError(f"Column {name!r} is missing in {n_missing} rows. Drop or fill those.")
        if span:
            lengths[name] = span[0] if span[0] == span[1] and name not in ragged else None
        sizes = stats.get(f"sizes{index}", [1, 1])
        if name in shapes and set(sizes) != {size := math.prod(shapes[name])}:
            raise ValueError(
                f"Column {name!r} has {' to '.join(map(str, dict.fromkeys(sizes)))} values per "
                f"row, but label_shapes gives it the shape {shapes[name]}, which has {size}."
            )
    if others := [name for name in ragged if name not in lengths]:
        raise ValueError(f"ragged_cols names {listing(others)}, and uses no such arrays.")
    _check_sequences_stand_alone(columns, lengths)
    families = {
        name: family(field.dataType) for name, field in zip(columns.names, rows.schema, strict=True)
    }
    return replace(columns, lengths=lengths, families=families), stats["rows"]


def _check_sequences_stand_alone(columns: Columns, lengths: dict[str, int | None]) -> None:
    for group in (group for group in columns.groups if len(group) > 1):
        if varying := [name for name in group if lengths.get(name, 0) is None]:
            raise ValueError(
                f"The arrays in column {varying[0]!r} vary in length, so they cannot stand beside "
                f"other columns. Give feature_cols as a dict of named inputs."
            )


def check_label_sizes(model: Any, rows: DataFrame, columns: Columns) -> None:
    """Try a copy of the model on a few rows, to see that its outputs suit the labels.

    Other errors are ignored, since they may be due to having so few rows.
    """
    table = rows.limit(_TRIAL_ROWS).toArrow().rename_columns(columns.names)
    trial = clone(model)
    quiet = {"hooks": None, "model_dir": None, "checkpoint_steps": None, "verbose": False}
    core_settings(trial).set_params(device="cpu", compile=False, **quiet)
    try:
        with warnings.catch_warnings(action="ignore"):
            trial.set_params(early_stopping=False, patience="auto", validation_fraction="auto")
            trial.fit(*columns.labelled(table), steps=1)
    except LabelSizeError:
        raise
    except Exception:
        return
