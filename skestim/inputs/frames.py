"""Read pandas, polars and Arrow tables in one way."""

from collections.abc import Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

from skestim.checks import listing


def as_frame(data: Any, name: str) -> pd.DataFrame | None:
    """Return `data` as a pandas frame, or `None` if it is not a table with named columns."""
    if isinstance(data, (np.ndarray, list)):
        return None
    if isinstance(data, pd.DataFrame):
        repeated = data.columns[data.columns.duplicated()].unique()
        if len(repeated):
            raise ValueError(
                f"{name} has duplicate column names: {listing(repeated)}. Rename or drop them."
            )
        return data
    table = nw.from_native(data, eager_only=True, pass_through=True)
    if not isinstance(table, nw.DataFrame):
        return None
    return pd.DataFrame({column.name: _to_pandas(column) for column in table.iter_columns()})


def _to_pandas(column: Any) -> pd.Series:
    # narwhals' own `to_pandas` would make polars users install pyarrow.
    dtype = column.dtype
    if isinstance(dtype, nw.Datetime) and dtype.time_zone:
        in_utc = column.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        return pd.Series(in_utc.to_numpy()).dt.tz_localize("UTC").dt.tz_convert(dtype.time_zone)
    if dtype in (nw.Categorical, nw.Enum):
        return pd.Series(column.to_list(), dtype="category")
    if dtype in (nw.List, nw.Array):
        return pd.Series(column.to_list(), dtype=object)
    return pd.Series(column.to_numpy())


def has_names(columns: Sequence[Any] | None) -> bool:
    """Tell whether columns have names in scikit-learn's sense: all are strings."""
    return columns is not None and all(isinstance(column, str) for column in columns)


def in_column_order(frame: pd.DataFrame, columns: Sequence[Any], name: str) -> pd.DataFrame:
    """Return `frame` with its columns matched by name to those that a model was fitted on."""
    # If only one side has column names, the columns are matched by position, as in an array.
    if list(frame.columns) == list(columns) or has_names(frame.columns) != has_names(columns):
        return frame
    known = set(columns)
    missing = [column for column in columns if column not in frame.columns]
    unseen = [column for column in frame.columns if column not in known]
    if missing or unseen:
        raise ValueError(
            f"The columns of {name} should match those that were passed during fit."
            + f" Missing: {listing(missing)}." * bool(missing)
            + f" Unseen at fit time: {listing(unseen)}." * bool(unseen)
        )
    return frame[list(columns)]


def is_numeric(dtype: Any) -> bool:
    """Tell whether a column's dtype holds real numbers or booleans."""
    return dtype.kind in "biuf"


def column_values(column: pd.Series) -> np.ndarray:
    """Return a column as numpy, with nullable numbers as numbers and not as objects."""
    if is_numeric(column.dtype) and not isinstance(column.dtype, np.dtype) and column.hasnans:
        return np.asarray(column.to_numpy(np.float64, na_value=np.nan))
    return np.asarray(column.to_numpy())


def frame_values(frame: pd.DataFrame) -> np.ndarray:
    """Return a frame as one matrix, which is numeric if all its columns are."""
    dtypes = set(frame.dtypes)
    if len(dtypes) <= 1 and all(isinstance(dtype, np.dtype) for dtype in dtypes):
        return np.asarray(frame.to_numpy())
    columns = [column_values(column) for _, column in frame.items()]
    numeric = all(is_numeric(column.dtype) for column in columns)
    return np.stack(columns, axis=1, dtype=None if numeric else object)
