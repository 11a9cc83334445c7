"""The blocks of features that stand side by side in an encoded table."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from skestim.inputs.schema import Dates, Ids
from skestim.privacy import FEW_ROWS, coarse
from skestim.tables import alerts
from skestim.tables.columns import Category, Column, Date, Number
from skestim.tables.dates import DATE_PARTS, SECONDS_A_DAY, WAVES
from skestim.tables.numbers import EXACT_INTEGERS
from skestim.tables.repeats import ExactValues, Repeats, repeated_values
from skestim.tables.scaling import Scaling
from skestim.tables.table import Table

_SEASONAL_SPAN = 1.5 * 365 * SECONDS_A_DAY
_CHUNK_VALUES = 1 << 18
_EQUAL_AS_FLOATS = (
    "its numbers are equal as floats, which may have cost long codes their last digits"
)
# Quantiles are taken from a sample of about this many values, but of no fewer rows than this.
_SAMPLE_VALUES, _SAMPLE_ROWS = 1 << 20, 1000

Places = Sequence[int]  # For each column of `fit`, where it is in the table at hand.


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


def slots_of(columns: list[Column]) -> np.ndarray:
    """Return the column that each unscaled number comes from."""
    return np.repeat(np.arange(len(columns)), [len(column.numbers) for column in columns])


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


class Scan(NamedTuple):
    """For each unscaled number, its extremes and its count of NaN; and a sample of the rows."""

    low: np.ndarray
    high: np.ndarray
    n_missing: np.ndarray
    n_rows: int
    sample: np.ndarray
    weights: np.ndarray

    def scaling(self, slots: np.ndarray, **options: Any) -> Scaling:
        """Learn how to scale some of the numbers, with the `options` of `Scaling.fit`."""
        low, high = self.low[slots], self.high[slots]
        return Scaling.fit(self.sample[:, slots], self.weights, low, high, **options)

    def flagged(self, columns: list[Column], *, even_if_empty: bool) -> np.ndarray:
        """Return the numbers that need a flag. A date's parts are all missing together."""
        is_first = np.diff(slots_of(columns), prepend=-1) > 0
        has_values = even_if_empty | ~np.isnan(self.low)
        return np.flatnonzero(is_first & (self.n_missing > 0) & has_values)

    def constants(self, varying: np.ndarray) -> dict[int, float]:
        """Return the value of each number that is left out as constant, unless it is someone's."""
        is_usual = (self.n_rows - self.n_missing >= FEW_ROWS) | (self.low == coarse(self.low))
        slots = np.setdiff1d(np.flatnonzero((self.low == self.high) & is_usual), varying)
        return dict(zip(slots.tolist(), self.low[slots].tolist(), strict=True))


def scan(table: Table, columns: list[Column], weights: np.ndarray | None, *, keep: bool) -> Scan:
    """Look at the numbers in the rows with some weight. With `keep`, they stay parsed."""
    rows = np.arange(len(table)) if weights is None else np.flatnonzero(weights)
    sources, arrays = slots_of(columns), None
    if not _is_plain(table, columns):
        pairs = zip(table.raw, columns, strict=True)
        arrays = [x for raw, c in pairs if c.numbers for x in raw.read(c, keep=keep)]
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
    weights = np.ones(sampled.sum()) if weights is None else weights[sampled]
    return Scan(low, high, n_missing, len(rows), np.concatenate(sample), weights)


def fit_numbers(
    table: Table,
    columns: list[Column],
    seen: Scan,
    *,
    keep_constant: bool,
    with_ids: bool,
    is_earlier: bool,
) -> tuple[np.ndarray, np.ndarray, Scaling, np.ndarray, Repeats]:
    """Learn the arguments of `Numbers`."""
    sources, low, high = slots_of(columns), seen.low, seen.high
    flagged, is_kept = seen.flagged(columns, even_if_empty=keep_constant), high > low
    if not keep_constant:
        for slot in np.flatnonzero(~is_kept & (np.abs(low) >= EXACT_INTEGERS)):
            alerts.warn_of_dropped(table.column_name(sources[slot]), _EQUAL_AS_FLOATS)
    is_kept |= keep_constant
    for index, column in enumerate(columns if with_ids else ()):
        # The day of the year repeats the time or the waves, and falls back to zero at New Year.
        if isinstance(column, Date):
            time = sources.searchsorted(index)
            is_short = high[time] - low[time] < _SEASONAL_SPAN and not keep_constant
            is_kept[time + DATE_PARTS.index("day of year")] &= not (is_short or column.years)
    varying = np.flatnonzero(is_kept)
    are_numbers = [with_ids and isinstance(columns[index], Number) for index in sources[varying]]
    repeated = repeated_values(seen.sample[:, varying], np.flatnonzero(are_numbers))
    shares = seen.n_missing[flagged] / seen.n_rows
    # Other modules are promised the median itself.
    blurs = {"blurs_knots": not is_earlier, "blurs_centre": with_ids and not is_earlier}
    return varying, flagged, seen.scaling(varying, **blurs), shares, repeated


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
        repeated: Repeats,
    ) -> None:
        slots = slots_of(columns)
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
            for part in self._columns[index].numbers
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

    def dates(self) -> dict[int, Dates]:
        """Describe the features of each column of dates whose time varies."""
        slots, found = slots_of(self._columns), {}
        for index, column in enumerate(self._columns):
            if not isinstance(column, Date):
                continue
            own = np.flatnonzero(slots[self.varying] == index)
            names = [column.numbers[i] for i in self.varying[own] - slots.searchsorted(index)]
            parts = dict(zip(names, own.tolist(), strict=True))
            if (time := parts.pop("time", None)) is not None:
                waves = tuple(parts.pop(name) for name in WAVES if name in parts)
                found[index] = Dates(time, tuple(parts.values()), waves, column.years)
        return found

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
        return [titles[i] + name for i, column in self._columns.items() for name in column.names()]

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
