"""The blocks of features that stand side by side in an encoded table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, Self

import numpy as np

from skestim.inputs.schema import CLIP, Ids
from skestim.tables import alerts
from skestim.tables.columns import Category, Column, Date, Number
from skestim.tables.dates import DATE_PARTS, SECONDS_A_DAY
from skestim.tables.numbers import EXACT_INTEGERS
from skestim.tables.table import Table

FAR = 1e9  # Scaled values are cut off here first, so that their squares are finite.
_N_KNOTS = 33
_MAX_COLUMNS_WITH_KNOTS = 256


@dataclass(frozen=True)
class Scaling:
    """Subtracts the median, divides by the interquartile range, and clips smoothly.

    `knots` has scaled quantiles by column, for those with more than two values.
    """

    centre: np.ndarray
    scale: np.ndarray
    knots: dict[int, np.ndarray]

    @classmethod
    def fit(
        cls, values: np.ndarray, weights: np.ndarray, low: np.ndarray, high: np.ndarray
    ) -> Self:
        """Learn from a sample of rows, and from the extremes of all rows."""
        lower, centre, upper = _weighted_quantiles(values, weights, [0.25, 0.5, 0.75])
        many = ((values > low) & (values < high)).any(axis=0)
        # Where most values are the same, the range is the only scale there is.
        scale = np.where(upper > lower, upper - lower, (high - low) / (1 + many))
        scale = np.where(scale > 0, scale, np.fmax(np.abs(centre), 1))
        scaling = cls(np.nan_to_num(centre), scale, {})
        if many.sum() <= _MAX_COLUMNS_WITH_KNOTS:
            scaled = scaling.apply(values)
            scaling.knots.update(
                {int(i): _knots(scaled[:, i], weights) for i in np.flatnonzero(many)}
            )
        return scaling

    def apply(self, values: np.ndarray) -> np.ndarray:
        """Scale values. Missing ones become 0, the median."""
        with np.errstate(over="ignore"):
            scaled = np.clip((values - self.centre) / self.scale, -FAR, FAR)
        scaled /= np.sqrt(1 + np.square(scaled / CLIP))
        scaled[np.isnan(scaled)] = 0
        return np.asarray(scaled)


def _knots(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return quantiles with half the mass on the rows, and half spread over the distinct values.

    Otherwise one common value, such as zero, would take most of the knots.
    """
    distinct, codes = np.unique(values, return_inverse=True)
    mass = np.bincount(codes, weights) / weights.sum() + 1 / len(distinct)
    return _weighted_quantiles(distinct[:, None], mass, np.linspace(0, 1, _N_KNOTS).tolist())[:, 0]


def _weighted_quantiles(values: np.ndarray, weights: np.ndarray, levels: list[float]) -> np.ndarray:
    """Return weighted quantiles by column, ignoring NaN."""
    order = np.argsort(values, axis=0)
    ordered = np.take_along_axis(values, order, axis=0)
    passed = np.cumsum(weights[order] * ~np.isnan(ordered), axis=0)
    # The margin keeps rounding from choosing between two neighbours.
    rows = [(passed < level * passed[-1] * (1 - 1e-10)).sum(axis=0) for level in levels]
    return np.take_along_axis(ordered, np.array(rows), axis=0)


_FEW_VALUES = 32  # The network's ramps tell this many apart.
_MIN_ROWS = 3
_MAX_VALUES, _MAX_COLUMNS = 4096, 16
_SEASONAL_SPAN = 1.5 * 365 * SECONDS_A_DAY
_CHUNK_VALUES = 1 << 18
_EQUAL_AS_FLOATS = (
    "its numbers are equal as floats, which may have cost long codes their last digits"
)
# Quantiles are taken from a sample of about this many values, but of no fewer rows than this.
_SAMPLE_VALUES, _SAMPLE_ROWS = 1 << 20, 1000

Places = Sequence[int]  # For each column of `fit`, where it is in the table at hand.


def _rounded(values: np.ndarray) -> np.ndarray:
    """Round fractions to float32, so that a column's dtype does not matter. Codes stay whole."""
    with np.errstate(over="ignore"):
        return np.where(values == np.floor(values), values, values.astype(np.float32))


def _repeated_values(sample: np.ndarray, places: np.ndarray) -> dict[int, np.ndarray]:
    """Return, for those columns at `places` that mostly repeat, a row of values and of counts."""
    found = {}
    for place in places.tolist():
        column = _rounded(sample[:, place])
        values, counts = np.unique(column[np.isfinite(column)], return_counts=True)
        if len(values) <= _FEW_VALUES:
            continue
        kept = np.argsort(-counts, kind="stable")[: min((counts >= _MIN_ROWS).sum(), _MAX_VALUES)]
        # The commonest value is left out of the count: it is often a zero among measurements.
        if 2 * counts[kept[1:]].sum() > counts.sum() - counts.max():
            found[place] = np.array([values, counts], np.float64)[:, np.sort(kept)]
    chosen = sorted(found, key=lambda place: -found[place].shape[1])[:_MAX_COLUMNS]
    return {place: found[place] for place in sorted(chosen)}


class ExactValues:
    """Looks up the ids of all columns of `_repeated_values` at once."""

    def __init__(self, repeated: dict[int, np.ndarray]) -> None:
        self.places, self._repeated = list(repeated), repeated
        keys = [_keys(values, index) for index, (values, _) in enumerate(repeated.values())]
        ids = np.concatenate([[0], *(1 + np.arange(len(part)) for part in keys)])
        every = np.concatenate([[np.inf], *keys])
        order = np.argsort(every)
        self._keys, self._ids = every[order], ids[order]

    def groups(self, start: int) -> list[Ids]:
        """Describe the columns of ids, if the first is at `start`."""
        return [
            Ids(start + index, 1, np.append(0, counts), is_ordered=True)
            for index, (_, counts) in enumerate(self._repeated.values())
        ]

    def ids(self, values: np.ndarray) -> np.ndarray:
        """Return the ids in a matrix of all numbers, with 0 for other values."""
        keys = _keys(values[:, self.places], np.arange(len(self.places)))
        nearest = self._keys.searchsorted(keys)
        return np.asarray(self._ids[nearest] * (self._keys[nearest] == keys))


def _keys(values: np.ndarray, columns: np.ndarray | int) -> np.ndarray:
    """Join each column and value in one complex number, which numpy sorts by both."""
    # A missing value gets the column -1, and so matches nothing.
    is_given = np.isfinite(values)
    return np.where(is_given, columns, -1) + 1j * np.where(is_given, _rounded(values), 0)


class Block(Protocol):
    """Some of the features, made from some of the columns.

    Attributes
    ----------
    width : int
        The number of features.
    sources : list of int
        The columns that they are made from. Columns of no block may be absent after `fit`.
    """

    width: int
    sources: list[int]

    def names(self, titles: list[str]) -> list[str]:
        """Name each feature, given the names of all columns."""

    def origins(self) -> np.ndarray:
        """Return the column that each feature is made from."""

    def groups(self, start: int) -> list[Ids]:
        """Describe the features that are ids, if the first feature is at `start`."""

    def write(self, out: np.ndarray, table: Table, places: Places) -> None:
        """Fill in `out`, which holds zeros and has a column for each feature."""


def _slots(columns: list[Column]) -> np.ndarray:
    """Return the column that each unscaled number comes from."""
    return np.repeat(np.arange(len(columns)), [column.n_numbers for column in columns])


def _chunks(table: Table, arrays: list[np.ndarray] | None, sources: Any) -> Iterator[Any]:
    """Yield some rows at a time and their numbers, so that no float64 copy is ever whole.

    `sources` says which column of the table each of the `arrays` is from. A matrix needs none.
    """
    n_rows, step = len(table), max(64, _CHUNK_VALUES // max(len(sources), 1))
    for start in range(0, n_rows, step):
        rows = slice(start, min(start + step, n_rows))
        if arrays is None:
            values = table.values[rows, sources].astype(np.float64, copy=False)
        else:
            values = np.array([array[rows] for array in arrays], np.float64)
            values = values.reshape(len(arrays), rows.stop - start).T
        if (infinite := np.isinf(values)).any():
            name = table.column_name(sources[infinite.any(axis=0).argmax()])
            raise ValueError(f"Found infinity in {name}. Replace it with NaN or a number.")
        yield rows, values


def _is_plain(table: Table, columns: list[Column]) -> bool:
    return table.is_matrix and not any(isinstance(column, Date) for column in columns)


def _scan(table: Table, columns: list[Column], rows: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return each number's minimum, maximum and count of NaN; a sample of rows; and its mask."""
    sources, arrays = _slots(columns), None
    if not _is_plain(table, columns):
        pairs = zip(table.raw, columns, strict=True)
        arrays = [x for raw, c in pairs if c.n_numbers for x in raw.read(c, keep=True)]
    n_sampled = max(_SAMPLE_ROWS, _SAMPLE_VALUES // max(len(sources), 1))
    counted, sampled = np.zeros(len(table), bool), np.zeros(len(table), bool)
    counted[rows] = True
    sampled[np.random.default_rng(0).permutation(rows)[:n_sampled]] = True
    low, high = np.full(len(sources), np.nan), np.full(len(sources), np.nan)
    n_missing, sample = np.zeros(len(sources)), []
    for chunk, values in _chunks(table, arrays, sources):
        sample.append(values[sampled[chunk]])
        values = values[counted[chunk]]
        low = np.fmin(low, np.fmin.reduce(values, axis=0, initial=np.nan))
        high = np.fmax(high, np.fmax.reduce(values, axis=0, initial=np.nan))
        n_missing += np.isnan(values).sum(axis=0)
    return low, high, n_missing, np.concatenate(sample), sampled


def fit_numbers(
    table: Table,
    columns: list[Column],
    rows: np.ndarray,
    weights: np.ndarray | None,
    *,
    keep_constant: bool,
    with_ids: bool,
) -> tuple[np.ndarray, np.ndarray, Scaling, np.ndarray, dict[int, np.ndarray]]:
    """Learn the arguments of `Numbers` from these rows."""
    sources = _slots(columns)
    low, high, n_missing, sample, sampled = _scan(table, columns, rows)
    # A date's parts are all missing together, and need one flag.
    is_first = np.diff(sources, prepend=-1) > 0
    flagged = np.flatnonzero(is_first & (n_missing > 0) & (keep_constant | ~np.isnan(low)))
    is_kept = high > low
    if not keep_constant:
        for slot in np.flatnonzero(~is_kept & (np.abs(low) >= EXACT_INTEGERS)):
            alerts.warn_of_dropped(table.column_name(sources[slot]), _EQUAL_AS_FLOATS)
    if with_ids:
        # Within about a year, the day of the year is the time again, until it falls back to zero.
        for time in np.flatnonzero(is_first):
            if isinstance(columns[sources[time]], Date) and high[time] - low[time] < _SEASONAL_SPAN:
                is_kept[time + DATE_PARTS.index("day of year")] = False
    varying = np.flatnonzero(is_kept | keep_constant)
    values = sample[:, varying]
    scaling = Scaling.fit(
        values,
        np.ones(sampled.sum()) if weights is None else weights[sampled],
        low[varying],
        high[varying],
    )
    are_numbers = [with_ids and isinstance(columns[index], Number) for index in sources[varying]]
    repeated = _repeated_values(values, np.flatnonzero(are_numbers))
    return varying, flagged, scaling, n_missing[flagged] / len(rows), repeated


class Numbers:
    """The numbers and parts of dates that are `varying`, scaled; then flags of missing ones.

    `varying` and `flagged` count among all unscaled numbers, of which a date has several. Last
    come the ids of `repeated` values, whose keys count among the varying numbers.
    """

    def __init__(
        self,
        columns: list[Column],
        varying: np.ndarray,
        flagged: np.ndarray,
        scaling: Scaling,
        missing_shares: np.ndarray,
        repeated: dict[int, np.ndarray],
    ) -> None:
        slots = _slots(columns)
        self.width = len(varying) + len(flagged) + len(repeated)
        self._exact = ExactValues(repeated)
        self.sources: list[int] = np.union1d(slots[varying], slots[flagged]).tolist()
        self._columns, self.scaling = columns, scaling
        self.varying, self.flagged, self.repeated = varying, flagged, repeated
        # Only the sources are read, so the numbers are counted anew among theirs.
        is_read = np.isin(slots, self.sources)
        position = np.cumsum(is_read) - 1
        self._slots = slots[is_read]
        self._read_varying, self._read_flagged = position[varying], position[flagged]
        self._missing_shares = np.zeros(len(columns))
        self._missing_shares[slots[flagged]] = missing_shares
        read = [columns[index] for index in self.sources]
        self._has_dates = any(isinstance(column, Date) for column in read)
        self._were_plain = [isinstance(column, Number) and not column.from_text for column in read]

    def names(self, titles: list[str]) -> list[str]:
        names = [
            f"{titles[index]} {part}" if part else titles[index]
            for index in self.sources
            for part in (DATE_PARTS if isinstance(self._columns[index], Date) else [""])
        ]
        flags = [f"{names[slot]} is missing" for slot in self._read_flagged]
        ids = [f"{names[slot]} id" for slot in self._read_varying[self._exact.places]]
        return [*(names[slot] for slot in self._read_varying), *flags, *ids]

    def origins(self) -> np.ndarray:
        with_ids = self._read_varying[self._exact.places]
        return np.asarray(
            self._slots[np.concatenate([self._read_varying, self._read_flagged, with_ids])]
        )

    def groups(self, start: int) -> list[Ids]:
        return self._exact.groups(start + len(self.varying) + len(self.flagged))

    def has_values(self, index: int) -> bool:
        """Tell whether the model gets more of a column than whether it is missing."""
        return index in self._slots[self._read_varying]

    def features_of(self, index: int) -> list[int]:
        """Return the features that are made of a column's values. Its flag is not among them."""
        scaled = np.flatnonzero(self._slots[self._read_varying] == index).tolist()
        ids = enumerate(self._exact.places, len(self.varying) + len(self.flagged))
        return [*scaled, *(feature for feature, place in ids if place in scaled)]

    def usual_range(self, index: int) -> tuple[float, float]:
        """Return the centre and the scale of a column's numbers, or of its dates in seconds."""
        for place in np.flatnonzero(self._slots[self._read_varying] == index):
            return self.scaling.centre[place], self.scaling.scale[place]
        return 0, 1

    def read(self, table: Table, place: int, index: int) -> list[np.ndarray]:
        """Return the unscaled numbers of the column at `place`, which was at `index` in `fit`."""
        return list(table.raw[place].read(self._columns[index], partial(self.usual_range, index)))

    def write(self, out: np.ndarray, table: Table, places: Places) -> None:
        arrays = None
        if self._has_dates or not table.is_matrix:
            arrays, given = [], table.arrays
            for index, was_plain in zip(self.sources, self._were_plain, strict=True):
                array = given[places[index]]
                if was_plain and type(array) is np.ndarray and array.dtype.kind in "biuf":
                    arrays.append(array)  # As `read` would. Wide tables have thousands of these.
                else:
                    arrays += self.read(table, places[index], index)
        sources = self._slots if isinstance(places, range) else np.take(places, self._slots)
        n_scaled, n_missing = len(self.varying), np.zeros(len(sources), np.int64)
        first_id = n_scaled + len(self.flagged)
        for rows, values in _chunks(table, arrays, sources):
            is_missing = np.isnan(values)
            out[rows, :n_scaled] = self.scaling.apply(varying := values[:, self._read_varying])
            out[rows, n_scaled:first_id] = is_missing[:, self._read_flagged]
            if self._exact.places:
                out[rows, first_id:] = self._exact.ids(varying)
            n_missing += is_missing.sum(axis=0)
        if len(out) >= alerts.MANY_ROWS and not table.is_batch:
            self._check_missing(n_missing, table, places)

    def _check_missing(self, n_missing: np.ndarray, table: Table, places: Places) -> None:
        is_mostly = 2 * n_missing > len(table)
        by_column = dict(zip(self._slots[is_mostly], n_missing[is_mostly], strict=True))
        for index, count in by_column.items():
            name = table.column_name(places[index])
            alerts.check_missing(count, len(table), name, float(self._missing_shares[index]))


class OneHot:
    """A feature for each level of each category."""

    def __init__(self, columns: list[Column]) -> None:
        self._columns = {i: c for i, c in enumerate(columns) if isinstance(c, Category)}
        self.sources = list(self._columns)
        self.width = sum(len(column.levels) for column in self._columns.values())

    def names(self, titles: list[str]) -> list[str]:
        return [
            f"{titles[index]} is missing" if level is None else f"{titles[index]}={level}"
            for index, column in self._columns.items()
            for level in column.levels
        ]

    def origins(self) -> np.ndarray:
        return np.repeat(self.sources, [len(column.levels) for column in self._columns.values()])

    def groups(self, start: int) -> list[Ids]:
        return []

    def start_of(self, index: int) -> int:
        """Return the feature of a column's first level."""
        return sum(len(column.levels) for i, column in self._columns.items() if i < index)

    def write(self, out: np.ndarray, table: Table, places: Places) -> None:
        rows, start = np.arange(len(out)), 0
        for index, column in self._columns.items():
            levels = table.raw[places[index]].read(column)
            # An unknown value is -1, and writes a zero to the last level.
            block = out[:, start : start + len(column.levels)]
            block[rows, levels] = levels >= 0
            start += len(column.levels)
