"""Find rows that are copies of each other, as oversampling makes them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from skestim.inputs.examples import Examples
from skestim.inputs.nested import leaves
from skestim.inputs.parts import Dense, Part, Ragged, Sparse

_MIN_SHARE, _MIN_DISTINCT = 0.02, 16
_SAMPLED_COLUMNS = 32


def copies_of(examples: Examples) -> np.ndarray | None:
    """Number the rows so that copies share a number. Return `None` if rows repeat by nature.

    They do if equal rows often differ in y, or if most rows repeat and the columns have so few
    values that chance explains it. Holding such rows out together would hide whole cases.
    """
    rows, features = examples.row_numbers(), leaves(examples.features)
    if (codes := _joint_codes(features)) is None:
        return None
    counts = np.bincount(codes[rows])
    counts = counts[counts > 0]
    if not _MIN_DISTINCT <= len(counts) <= (1 - _MIN_SHARE) * len(rows):
        return None
    if (with_labels := _joint_codes(features + leaves(examples.labels))) is None:
        return None
    if len(np.unique(with_labels[rows])) - len(counts) > 0.1 * (counts > 1).sum():
        return None
    is_chance = np.mean(counts == 1) < 0.25 and len(rows) * _chance_of_a_match(features) > 0.1
    return None if is_chance else codes


def _joint_codes(parts: list[Part]) -> np.ndarray | None:
    """Number the distinct rows. Return `None` as soon as all differ, which is the usual case."""
    codes = np.zeros(len(parts[0]), np.int64)
    for key in (key for part in parts for key in _keys(part)):
        codes = pd.factorize(codes * len(codes) + _codes(key))[0]
        if codes.max() + 1 == len(codes):
            return None
    return codes


def _keys(part: Part) -> Iterator[Any]:
    """Yield arrays with a value for each row, which together tell all different rows apart."""
    values = part.values
    if isinstance(part, Sparse):
        yield part.matrix @ np.random.default_rng(0).random(part.row_size)
    elif isinstance(part, Ragged):
        yield np.array([hash(row.tobytes()) for row in np.split(values, part.offsets[1:-1])])
    elif isinstance(values, pd.DataFrame):
        yield from (column.array for _, column in values.items())
    elif isinstance(values, np.ndarray) and values.dtype == object:
        yield from values.reshape(len(values), -1).T
    elif isinstance(values, np.ndarray):
        yield from _some_columns(part)
        if part.row_size > _SAMPLED_COLUMNS:
            yield np.array([hash(row.tobytes()) for row in values])
    else:
        yield np.arange(len(part))


def _some_columns(part: Part) -> Iterator[Any]:
    for index in range(0, part.row_size, -(-part.row_size // _SAMPLED_COLUMNS) or 1):
        if isinstance(part.values, pd.DataFrame):
            yield part.values.iloc[:, index].array
        else:
            yield part.values[:, *np.unravel_index(index, part.shape)]  # type: ignore[arg-type]


def _codes(values: Any) -> np.ndarray:
    if isinstance(values, np.ndarray) and values.dtype != object:
        return np.unique(values, return_inverse=True)[1]
    try:
        return np.asarray(pd.factorize(values, use_na_sentinel=False)[0])
    except (TypeError, NotImplementedError):  # Cells such as lists, which the encoder names.
        return np.arange(len(values))


def _chance_of_a_match(parts: list[Part]) -> float:
    """Return how likely two rows of a table would be equal, if its columns were independent."""
    if not all(isinstance(part, Dense) and len(part.shape) == 1 for part in parts):
        return 0
    shares = (np.bincount(_codes(x)) / len(x) for part in parts for x in _some_columns(part))
    return float(np.prod([share @ share for share in shares]))
