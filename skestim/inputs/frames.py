"""Read pandas, polars and Arrow tables in one way."""

from collections import Counter
from collections.abc import Container, Mapping, Sequence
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
        if not data.columns.is_unique:
            repeated = data.columns[data.columns.duplicated()].unique()
            raise ValueError(
                f"{name} has duplicate column names: {listing(repeated)}. Rename or drop them."
            )
        return data
    table = nw.from_native(data, eager_only=True, pass_through=True)
    if not isinstance(table, nw.DataFrame):
        return None
    return pd.DataFrame({column.name: _to_pandas(column) for column in table.iter_columns()})


def records_as_frame(data: Any) -> pd.DataFrame | None:
    """Return a list with a dict for each row as a frame, or `None` for anything else."""
    if not (isinstance(data, list) and data and all(isinstance(row, Mapping) for row in data)):
        return None
    # As objects: inferring a dtype for each column would take longer than a prediction.
    return pd.DataFrame(data, dtype=object)


def column_arrays(frame: pd.DataFrame) -> list[Any]:
    """Return each column, uncopied, as a numpy array or one of pandas' extension arrays."""
    # The public way makes a Series of each column, which takes most of the time for a few rows.
    if hasattr(frame, "_iter_column_arrays"):
        return list(frame._iter_column_arrays())
    return _public_column_arrays(frame)


def _public_column_arrays(frame: pd.DataFrame) -> list[Any]:
    arrays = [column.array for _, column in frame.items()]
    return [np.asarray(a) if type(a) is pd.arrays.NumpyExtensionArray else a for a in arrays]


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
    if dtype in (nw.Int64, nw.UInt64) and column.null_count():
        # As floats with NaN, long codes would lose their last digits.
        values, missing = column.fill_null(0).to_numpy(), column.is_null().to_numpy()
        return pd.Series(pd.arrays.IntegerArray(values, missing))
    return pd.Series(column.to_numpy())


def has_names(columns: Sequence[Any] | None) -> bool:
    """Tell whether columns have names in scikit-learn's sense: all are strings."""
    return columns is not None and all(isinstance(column, str) for column in columns)


def is_named(columns: Sequence[Any] | None) -> bool:
    """Tell whether columns are more than numbered."""
    return columns is not None and any(isinstance(column, str) for column in columns)


def column_places(
    given: Sequence[Any], fitted: Sequence[Any], name: str, optional: Container[int] = ()
) -> list[int] | None:
    """Return where each `fitted` column is among those `given`, or `None` to go by position.

    The columns at the `optional` positions may be absent, and are then at -1.
    """
    if tuple(given) == tuple(fitted):
        return None
    fitted_set = set(fitted)
    exact = {title: index for index, title in enumerate(given)}
    loose = {_normalised(title): index for title, index in exact.items() if title not in fitted_set}
    places = [exact[t] if t in exact else loose.get(_normalised(t), -1) for t in fitted]
    found = Counter(places)
    if found.keys() == {-1} and is_named(given) != is_named(fitted):
        return None  # Only one side has names, so the other is as good as an array.
    missing = [
        title
        for index, (title, at) in enumerate(zip(fitted, places, strict=True))
        if (at < 0 and index not in optional) or (at >= 0 and found[at] > 1)
    ]
    unseen = [title for index, title in enumerate(given) if index not in found]
    if missing or unseen:
        raise ValueError(
            f"The columns of {name} should match those that were passed during fit."
            + (f" Missing: {listing(missing)}." if missing else "")
            + (f" Unseen at fit time: {listing(unseen)}." if unseen else "")
        )
    return places


def _normalised(title: Any) -> str:
    """Undo what a file does to a name: 2023 becomes "2023", and spaces or capitals creep in."""
    return str(title).strip().casefold()


def in_column_order(frame: pd.DataFrame, columns: Sequence[Any], name: str) -> pd.DataFrame:
    """Return `frame` with its columns matched by name to those that a model was fitted on."""
    places = column_places(frame.columns.tolist(), columns, name)
    return frame if places is None else frame.iloc[:, places]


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
