"""Warn where the validation rows would flatter a model, or mislead its early stopping."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
from sklearn.model_selection import TimeSeriesSplit

from skestim.analysis.novelty import time_features
from skestim.checks import listing
from skestim.inputs.examples import Examples
from skestim.inputs.nested import Tree, leaves
from skestim.inputs.parts import Dense, Part
from skestim.tables.inputs import Input
from skestim.tables.kinds import has_id_name

_MAX_ROWS, _MAX_COLUMNS = 20_000, 64
# With fewer ids or with more rows for each, new rows will hardly have other ones.
_MIN_IDS, _ROWS_PER_ID = 30, (1.5, 30)
_MIN_VALIDATED, _FAR = 10, 10


def _columns(part: Part) -> dict[Any, pd.Series]:
    """Return the first rows of a table's columns, or of some of those of a wide array."""
    if isinstance(part, Dense) and part.frame is not None:
        return dict(part.frame[:_MAX_ROWS].items())
    if not isinstance(part, Dense) or not isinstance(part.values, np.ndarray) or not part.shape:
        return {}
    places = range(0, part.row_size, part.row_size // _MAX_COLUMNS + 1)
    values = part.values[:_MAX_ROWS]
    return {i: pd.Series(values[:, *np.unravel_index(i, part.shape)]) for i in places}  # type: ignore[arg-type]


def _numbers(part: Part, kinds: str) -> dict[Any, np.ndarray]:
    chosen = [(title, x) for title, x in _columns(part).items() if x.dtype.kind in kinds]
    return {title: x.to_numpy(float, na_value=np.nan) for title, x in chosen[:_MAX_COLUMNS]}


def warn_of_repeated_ids(features: Tree, inputs: Tree) -> None:
    """Warn of a column that names whom a row is of, or of measurements that do so together."""
    for part, fitted in zip(leaves(features), leaves(inputs), strict=False):
        if len(part.shape) != 1 or not isinstance(fitted, Input):
            continue
        named = [x for x in part.columns or () if has_id_name(x)]
        titles = [x for x in named if _repeats(_columns(part)[x])]
        if not titles and not time_features(fitted):  # Beside dates, they are the day's weather.
            titles = _fingerprint(part)
        confirmed = getattr(fitted.encoder, "kinds", None) or ()
        if titles := [title for title in titles if title not in confirmed]:
            warnings.warn(
                f"Rows of {part.name} that share their {listing(titles, 4)} are on both sides of "
                f"the split for validation. If new rows will be of other customers or the like, "
                f"pass groups to fit, or early stopping and intervals will be too hopeful. If not, "
                f"confirm that with validation_fraction=ShuffleSplit(8), or name the columns in "
                f"encode=TableEncoder(kinds=...).",
                stacklevel=2,
            )


def _repeats(column: pd.Series | np.ndarray) -> bool:
    present = column[pd.notna(column)]
    n_ids, (least, most) = len(pd.unique(present)), _ROWS_PER_ID
    return n_ids >= _MIN_IDS and least <= len(present) / n_ids <= most


def _fingerprint(part: Part) -> list[Any]:
    """Return columns of fractions that repeat in the very same rows, in unrelated orders."""
    by_rows: dict[bytes, dict[Any, np.ndarray]] = {}
    for title, values in _numbers(part, "f").items():
        if not _repeats(values):
            continue
        is_wave = 0.99 < np.fmax.reduce(np.abs(values)) <= 1  # A sine or a cosine.
        if (values % 1 > 0).any() and not is_wave:
            by_rows.setdefault(pd.factorize(values)[0].tobytes(), {})[title] = values
    for columns in by_rows.values():
        if len(columns) > 1 and pd.DataFrame(columns).corr("spearman").abs().min().min() < 0.9:
            return list(columns)
    return []


def warn_of_other_scale(features: Tree, validation: Tree) -> None:
    """Warn if most numbers of X_val lie elsewhere than those of X, or if any lie far off."""
    for part, other in zip(leaves(features), leaves(validation), strict=False):
        own, theirs = (_numbers(x, "iuf") for x in (part, other))
        if part.name[1:] != other.name.removeprefix("X_val") or len(other) < _MIN_VALIDATED:
            continue
        if part.columns is None or other.columns is None:
            theirs = dict(zip(own, theirs.values(), strict=False))
        pairs = {x: [v[~np.isnan(v)] for v in (own[x], theirs[x])] for x in own if x in theirs}
        # A column that the rows are sorted by may well go on in X_val.
        pairs = {x: [a, b] for x, (a, b) in pairs.items() if len(b) and _is_unsorted(a)}
        apart = [x for x, (a, b) in pairs.items() if _is_outside(a, b) or _is_outside(b, a)]
        far = [x for x, (a, b) in pairs.items() if _is_outside(b, a, margin=_FAR)]
        if far or 2 * len(apart) > len(pairs):
            warnings.warn(
                f"The numbers of {other.name} are on another scale than those of {part.name}, in "
                f"the columns {listing(far or apart, 4)}. A Pipeline passes X_val on without "
                f"transforming it, unless metadata routing is on and it has "
                f"transform_input=['X_val'].",
                stacklevel=2,
            )


def _is_unsorted(values: np.ndarray) -> bool:
    return len(np.unique(values)) > 2 and bool((np.diff(values) < 0).any())


def _is_outside(values: np.ndarray, others: np.ndarray, margin: float = 0) -> bool:
    """Tell whether most values are beyond the range of others, by `margin` times its width."""
    distances = np.abs(values - (others.max() + others.min()) / 2)
    return bool(np.ptp(others) and np.mean(distances > (0.5 + margin) * np.ptp(others)) > 0.7)


def is_by_time(
    splitter: object, given: Tree, training: Examples, validation: Examples, inputs: Tree
) -> bool:
    """Tell whether encoded rows are split by time. Warn if the `given` X seems unfit for that."""
    if _is_later(training, validation, inputs):
        return True
    if isinstance(splitter, TimeSeriesSplit):
        _warn_if_unsorted(given, inputs)
    return isinstance(splitter, TimeSeriesSplit)


def _is_later(training: Examples, validation: Examples, inputs: Tree) -> bool:
    """Tell whether the validation rows come after the training rows, by some column of dates."""
    if not training.is_dense:
        return False
    for part, fitted in zip(leaves(training.features), leaves(inputs), strict=False):
        if not (times := time_features(fitted)):
            continue
        past, future = (part.values[x.row_numbers().ravel()] for x in (training, validation))
        for feature in times:
            # Not the extremes, since a missing date counts as the median.
            if np.quantile(past[:, feature], 0.98) <= np.quantile(future[:, feature], 0.3):
                return True
    return False


def _warn_if_unsorted(features: Tree, inputs: Tree) -> None:
    """Warn if a table has dates, and is not in the order of its index or of any number."""
    for part, fitted in zip(leaves(features), leaves(inputs), strict=False):
        if not isinstance(part, Dense) or (frame := part.frame) is None:
            continue
        encoding = getattr(fitted, "encoding", None)
        dates = [fitted.layout.columns[index] for index in (encoding.dates if encoding else ())]
        columns = [column.dropna() for _, column in frame.select_dtypes("number").items()]
        if isinstance(frame.index, pd.DatetimeIndex):
            dates, columns = [*dates, frame.index.name or "index"], [*columns, frame.index]
        if dates and not any(x.is_monotonic_increasing and x.nunique() > 1 for x in columns):
            warnings.warn(
                f"TimeSeriesSplit validates on the last rows, and X is not sorted by {dates[0]!r} "
                f"or any other column. Sort the rows by time, oldest first.",
                stacklevel=2,
            )
