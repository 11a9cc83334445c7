"""Ids for the values of a number that mostly repeats, such as a code or a price."""

import numpy as np

from skestim.inputs.schema import Ids
from skestim.privacy import number_hashes

_FEW_VALUES = 32  # The network's ramps tell this many apart.
_MIN_ROWS = 3
_MAX_VALUES, _MAX_COLUMNS = 4096, 16

Repeats = dict[int, np.ndarray]
"""By column, a row of the hashes of its values and a row of their counts."""


def _rounded(values: np.ndarray) -> np.ndarray:
    """Round fractions to float32, so that a column's dtype does not matter. Codes stay whole."""
    with np.errstate(over="ignore"):
        return np.where(values == np.floor(values), values, values.astype(np.float32))


def _counted(column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.unique(_rounded(column[np.isfinite(column)]), return_counts=True)


def repeated_values(sample: np.ndarray, places: np.ndarray) -> Repeats:
    """Return the values of those columns at `places` that mostly repeat, in their order."""
    found = {}
    for place in places.tolist():
        values, counts = _counted(sample[:, place])
        if len(values) <= _FEW_VALUES:
            continue
        kept = np.argsort(-counts, kind="stable")[: min((counts >= _MIN_ROWS).sum(), _MAX_VALUES)]
        # The commonest value is left out of the count: it is often a zero among measurements.
        if 2 * counts[kept[1:]].sum() > counts.sum() - counts.max():
            kept = np.sort(kept)
            found[place] = np.array([number_hashes(values[kept]), counts[kept]])
    chosen = sorted(found, key=lambda place: -found[place].shape[1])[:_MAX_COLUMNS]
    return {place: found[place] for place in sorted(chosen)}


def with_values_of(known: np.ndarray, column: np.ndarray) -> np.ndarray:
    """Append to one column's repeats the new values that recur in more rows."""
    values, counts = _counted(column)
    new = np.array([number_hashes(values[counts >= _MIN_ROWS]), counts[counts >= _MIN_ROWS]])
    return np.hstack([known, new[:, ~np.isin(new[0], known[0])]])[:, :_MAX_VALUES]


class ExactValues:
    """Looks up the ids of all columns with repeats at once."""

    def __init__(self, repeats: Repeats) -> None:
        self.places, self._repeats = list(repeats), repeats
        # A key joins a value's hash with its column.
        keys = [hashes ^ index for index, (hashes, _) in enumerate(repeats.values())]
        ids = np.concatenate([[0], *(1 + np.arange(len(part)) for part in keys)])
        every = np.concatenate([[np.iinfo(np.int64).max], *keys])
        order = np.argsort(every)
        self._keys, self._ids = every[order], ids[order]

    def groups(self, start: int) -> list[Ids]:
        """Describe the columns of ids, if the first is at `start`."""
        return [
            Ids(start + index, 1, np.append(0, counts), is_ordered=True)
            for index, (_, counts) in enumerate(self._repeats.values())
        ]

    def ids(self, values: np.ndarray) -> np.ndarray:
        """Return the ids in a matrix of all numbers, with 0 for other values."""
        keys = number_hashes(_rounded(values[:, self.places])) ^ np.arange(len(self.places))
        nearest = self._keys.searchsorted(keys)
        return np.asarray(self._ids[nearest] * (self._keys[nearest] == keys))
