"""Get at the columns and the numbers that a display is to show."""

from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from scipy import sparse


def names_of(values: Any, names: Any) -> list[Any]:
    """Return a name for each value: as given, from the index of a series, or as x0, x1..."""
    if names is None:
        is_named = isinstance(values, pd.Series)
        return list(values.index) if is_named else [f"x{i}" for i in range(len(values))]
    if len(names) != len(values):
        raise ValueError(f"There are {len(names)} feature_names for {len(values)} columns.")
    return list(names)


def as_table(X: Any) -> pd.DataFrame:
    """Return a table of any library, or a matrix, as one of pandas."""
    if isinstance(X, pd.DataFrame | pd.Series):
        return pd.DataFrame(X)
    if isinstance(frame := nw.from_native(X, pass_through=True), nw.DataFrame):
        return pd.DataFrame(frame.to_dict(as_series=False))
    return pd.DataFrame(X.toarray() if sparse.issparse(X) else X)


def vector(name: str, values: Any, length: int | None = None) -> np.ndarray:
    """Return `values` as floats, one for each row or column. A lone column will do."""
    numbers = np.asarray(values, float)
    numbers = numbers[:, 0] if numbers.shape[1:] == (1,) else numbers
    if numbers.ndim != 1 or not len(numbers) or length not in (None, len(numbers)):
        count = "" if length is None else f"{length} "
        raise ValueError(f"{name} must be a list of {count}numbers, got shape {numbers.shape}.")
    return numbers
