"""How one column is read, once its kind is settled."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from skestim.checks import listing
from skestim.privacy import Level, hidden, text_hash
from skestim.tables import alerts, dates
from skestim.tables.cells import Cells, category_key, synonyms, verbatim
from skestim.tables.numbers import (
    CLOCK,
    MULTIPLIERS,
    YES_NO,
    Quantities,
    is_duration,
    is_symbol,
    native_numbers,
)
from skestim.tables.table import RawColumn

# Gives the centre and the scale that a column had in `fit`. During `fit` there is none yet.
FittedRange = Callable[[], tuple[float, float]] | None


@dataclass(frozen=True)
class Column:
    """What `fit` has settled about a column. Only its fields are stored."""

    kind: ClassVar[str]

    @property
    def numbers(self) -> tuple[str, ...]:
        """What the arrays of numbers that `read` returns are called. They are to be scaled."""
        return ()

    def describe(self) -> str:
        """Return the note for ``report_``."""
        raise NotImplementedError

    def read(self, raw: RawColumn) -> Any:
        """Parse the column, and warn if much of it is lost."""
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        names = {entry.name for entry in fields(self)}
        return {name: value for name, value in vars(self).items() if name in names}


@dataclass(frozen=True)
class Ignored(Column):
    """A column that the model does not get. A constant one has had this `level`."""

    reason: str
    level: Level = None
    kind = "ignore"

    def describe(self) -> str:
        return self.reason

    def read(self, raw: RawColumn) -> None:
        return None


@dataclass(frozen=True)
class Number(Column):
    """A column of numbers. If `lenient`, text that is not a number is missing.

    `unit` is what the numbers were written with in `fit`, or `None` if that was not recorded.
    `dtype` is the one that they had, if it was of integers or booleans. `multiplies` is as for
    `parse_quantity`, which did not before format 3.
    """

    decimal_mark: str = "."
    from_text: bool = False
    lenient: bool = False
    unit: str | None = None
    dtype: str | None = None
    multiplies: bool = False
    kind = "number"

    @property
    def numbers(self) -> tuple[str, ...]:
        return ("",)

    def describe(self) -> str:
        mark = " with decimal commas" if self.decimal_mark == "," else ""
        notes: dict[str | None, str] = {None: "", "": "", YES_NO: "", CLOCK: ", a time in seconds"}
        unit = notes.get(self.unit, f", in {self.unit}")
        return f"read from text{mark}{unit}" if self.from_text else ""

    def read(self, raw: RawColumn, usual: FittedRange = None) -> list[np.ndarray]:
        """Return one array of numbers, in any dtype."""
        if (values := native_numbers(raw.array)) is not None:
            if self.from_text and self.unit and not is_duration(raw.array):
                self._check_bare(values, np.empty(0), raw, usual)
            return [values]
        cells = raw.cells()
        parsed = cells.quantities(self.decimal_mark, self.multiplies)
        numbers, units = parsed.numbers, set(parsed.units)
        if foreign := units - {"", self.unit}:
            numbers = self._converted(parsed, sorted(foreign, key=str), raw, usual)
        if self.from_text and self.unit and "" in units:
            bare, marked = (numbers[parsed.in_unit(unit)] for unit in ("", self.unit))
            self._check_bare(bare, marked, raw, usual)
        alerts.check_unparsed(cells, numbers, raw, self.kind, self.lenient)
        return [numbers[cells.codes]]

    def _converted(
        self, parsed: Quantities, foreign: list[str], raw: RawColumn, usual: FittedRange
    ) -> np.ndarray:
        """Read the numbers in units that `fit` did not see: as they are, rescaled, or as NaN."""
        numbers, units = parsed.numbers.copy(), [self.unit] if self.unit else []
        for unit in foreign:
            marked = parsed.in_unit(unit)
            if not self._takes(unit, usual):
                numbers[marked] = np.nan
                continue
            if len(units := [*units, unit]) > 1:
                raise ValueError(
                    f"The numbers in {raw} are in different units: {listing(units)}. Convert them "
                    f"to one. If they are categories, say so with encode=TableEncoder(kinds=...)."
                )
            # 0.1.0 did not record whether the text that it was fitted on had percent signs.
            if unit == "%" and usual and not (self.from_text and self.unit is None):
                numbers[marked] = _percentages(numbers[marked], *usual(), raw)
            elif not is_symbol(unit) and unit != YES_NO:
                warnings.warn(
                    f"The numbers in {raw} are in {unit!r}, and had no unit in fit. They are "
                    f"taken as they are, so convert them if that was another unit.",
                    stacklevel=2,
                )
        return numbers

    def _takes(self, unit: str, usual: FittedRange) -> bool:
        """Tell whether text in this unit is a number here, or stray text."""
        if unit == YES_NO:
            return not self.from_text and usual is not None and usual() in [(0, 1), (1, 1)]
        if self.unit in (CLOCK, YES_NO):
            return False
        if self.unit:
            return unit != CLOCK
        return is_symbol(unit) or not (self.from_text or self.lenient)

    def _check_bare(
        self, bare: np.ndarray, marked: np.ndarray, raw: RawColumn, usual: FittedRange
    ) -> None:
        """Warn where numbers without the column's unit are likely to be in another."""
        bare = bare[~np.isnan(bare) & (bare != 0)]
        if not len(bare):
            return
        if self.unit == "%":
            size = abs(usual()[0]) if usual else np.median(np.abs(marked)) if len(marked) else 0
            in_doubt = size > 1 and np.abs(bare).max() <= 1 and (bare % 1).any()
        else:
            in_doubt = self.unit == CLOCK or (self.unit in MULTIPLIERS and len(marked) > 0)
        if in_doubt:
            unit = "seconds" if self.unit == CLOCK else repr(self.unit)
            warnings.warn(
                f"Numbers with no unit in {raw} are taken to be in {unit}, as the column was in "
                f"fit. If they are not, write them in the same way.",
                stacklevel=2,
            )


def _percentages(points: np.ndarray, centre: float, scale: float, raw: RawColumn) -> np.ndarray:
    """Read 25% as 0.25 if the column held fractions in `fit`, and otherwise as 25."""
    are_fractions = abs(centre) + scale <= 2
    chosen, other = (points / 100, points) if are_fractions else (points, points / 100)
    distance, other_distance = (abs(np.median(x) - centre) / scale for x in (chosen, other))
    if distance > max(other_distance, 1 if are_fractions else 10):
        warnings.warn(
            f"Percentages in {raw} are read so that 25% is {0.25 if are_fractions else 25}, but "
            f"the other reading is nearer to the numbers of fit. Give them as they were in fit.",
            stacklevel=2,
        )
    return chosen


@dataclass(frozen=True)
class Date(Column):
    """A column of dates or instants. Times without a time zone are taken to be in `zone`.

    Attributes
    ----------
    first_year : int or None
        The first of the hundred years that two digits stand for.
    is_local : bool
        Whether days and hours follow the local clock. Before format 3, they followed UTC.
    offsets : tuple of float
        The offsets from UTC that `fit` saw in text. If there are any, each text has its own clock.
    years : float
        The span of the dates in `fit`, if their season is given as waves, and otherwise 0.
    """

    dayfirst: bool | None = None
    zone: str = "UTC"
    lenient: bool = False
    yearfirst: bool = False
    first_year: int | None = None
    is_local: bool = False
    offsets: tuple[float, ...] = ()
    years: float = 0.0
    kind = "date"

    @property
    def numbers(self) -> tuple[str, ...]:
        return (*dates.DATE_PARTS, *dates.WAVES) if self.years else dates.DATE_PARTS

    def describe(self) -> str:
        order = {None: "", True: "day first", False: "month first"}[self.dayfirst]
        notes = ["year first" if self.yearfirst else order]
        if self.first_year is not None:
            notes.append(f"years from {self.first_year} to {self.first_year + 99}")
        return ", ".join(filter(None, notes))

    def read(self, raw: RawColumn, usual: FittedRange = None) -> list[np.ndarray]:
        """Return an array for each of `numbers`."""
        seconds, written = self.instants(raw)
        offsets = dates.zone_offsets(seconds, self.zone if self.is_local else "UTC")
        if self.offsets:
            offsets = np.where(np.isnan(written), offsets, written)
        parts = dates.date_parts(seconds, offsets)
        return [*parts, *dates.waves(parts[1])] if self.years else parts

    def instants(self, raw: RawColumn) -> dates.Instants:
        """Return each row's instant, and warn if many are lost."""
        if dates.is_native_date(raw.array):
            seconds = dates.native_dates(raw.array, self.zone)
            return dates.Instants(seconds, np.full(len(seconds), np.nan))
        cells = raw.cells()
        order = self.dayfirst, self.yearfirst
        if self.dayfirst is None:
            order = dates.date_order(cells.texts, raw, None)
        seconds, offsets = dates.parse_dates(cells.texts, *order, self.zone, self.first_year)
        alerts.check_unparsed(cells, seconds, raw, self.kind, self.lenient)
        return dates.Instants(seconds[cells.codes], offsets[cells.codes])


@dataclass(frozen=True)
class Category(Column):
    """A column of categories.

    The levels in `exact` differ from others only in spelling, and are matched letter for letter.
    The shares are those of the rows of `fit` that had no level, and that were missing. If it
    `hides_rare` levels, those that few rows had are hashes. `dtype` is as for `Number`.
    """

    levels: tuple[Level, ...]
    n_rare: int
    exact: tuple[Level, ...] = ()
    rare_share: float = 0.0
    missing_share: float = 0.0
    hides_rare: bool = False
    dtype: str | None = None
    kind = "category"

    def describe(self) -> str:
        rare = f", and {self.n_rare} rare ones read as unknown" if self.n_rare else ""
        return f"{len(self.levels)} levels{rare}"

    def names(self, n_levels: int | None = None) -> list[str]:
        """Name the levels or the first of them, as they follow the column's name."""
        return [
            " is missing" if level is None else f"={level if isinstance(level, str) else f'#{i}'}"
            for i, level in enumerate(self.levels[:n_levels])
        ]

    def with_rare_hidden(self, counts: Iterable[int]) -> Self:
        """Hash the levels that few rows have, given the rows of each."""
        stored = {x: hidden(x, int(n)) for x, n in zip(self.levels, counts, strict=True)}
        exact = tuple(stored[level] for level in self.exact)
        return replace(self, levels=tuple(stored.values()), exact=exact)

    @cached_property
    def by_key(self) -> dict[Level, int]:
        """The position of the level that each `category_key`, or its hash, stands for."""
        exact = self.by_text
        places = {level: i for i, level in enumerate(self.levels) if level not in exact}
        return {form: places[key] for form, key in synonyms(places).items()} | places

    @cached_property
    def by_text(self) -> dict[Level, int]:
        """The position of each of the `exact` levels."""
        exact = set(self.exact)
        return {level: i for i, level in enumerate(self.levels) if level in exact}

    def read(self, raw: RawColumn) -> np.ndarray:
        """Return each row's position among the levels, or -1."""
        cells = raw.cells()
        places = self.places(cells)
        if -1 in places or len(cells.codes) >= alerts.MANY_ROWS:
            self.check_known(cells, np.array(places), raw)
        # The smallest dtype, since `fit` holds every column's result at once.
        dtype = np.int8 if len(self.levels) < 128 else np.int32
        return np.asarray(np.array(places, dtype)[cells.codes])

    def places(self, cells: Cells) -> list[int]:
        """Return each distinct value's position among the levels, or -1."""
        by_key, places = self.by_key, []
        for index, text in enumerate(cells.texts):
            key = category_key(text)
            if key is None and (mark := cells.mark(index)) in by_key:
                key = mark
            place = _place(by_key, key, -1)
            if self.exact and (text is not None or isinstance(cells.values[index], str)):
                place = _place(self.by_text, verbatim(cells.values[index]), place)
            places.append(place)
        return places

    def check_known(
        self, cells: Cells, places: np.ndarray, raw: RawColumn, max_rare: float = 1
    ) -> None:
        """Warn if far more values are unknown than in `fit` or than `max_rare`, or are missing."""
        is_blank = np.array([text is None for text in cells.texts])
        rare = min(self.rare_share, max_rare)
        alerts.check_unknown(cells, (places < 0) & ~is_blank, raw, self.levels, rare)
        is_missing = is_blank & ((places < 0) | (places == self.by_key.get(None, -1)))
        n_missing = cells.counts()[is_missing].sum()
        alerts.check_missing(n_missing, len(cells.codes), raw, self.missing_share)


def _place(places: dict[Level, int], key: str | None, default: int) -> int:
    if key in places or key is None:
        return places.get(key, default)
    return places.get(text_hash(key), default)
