"""Infer the kind of each column, or raise if it is ambiguous."""

import datetime
import re
import warnings
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from skestim.checks import listing
from skestim.privacy import FEW_LEVELS, FEW_ROWS, hidden
from skestim.tables import alerts, dates
from skestim.tables.cells import category_key, verbatim
from skestim.tables.columns import Column, Date, Ignored, Number
from skestim.tables.grams import Grams
from skestim.tables.levels import Levels
from skestim.tables.numbers import (
    CLOCK,
    MEASURES,
    YES_NO,
    exceeds_float64,
    integer_dtype,
    is_duration,
    is_symbol,
    native_numbers,
    parse_quantities,
    parse_quantity,
)
from skestim.tables.open_ended import OpenEnded, Text
from skestim.tables.table import RawColumn
from skestim.tables.words import combining_marks, word_pattern

KINDS = ("number", "category", "date", "text", "ignore")

# A text column is read as numbers or dates if this share of its distinct values parse as such.
_MOSTLY = 0.9
_SAMPLED_TEXTS = 1000
SEASONAL_YEARS = 1.04  # Within a year, a season cannot be told from a trend.
# For the default network: the most levels that get an id, and the share of the rows at which one of
# many is also one-hot.
MAX_LEVELS, _COMMON = 30_000, 0.01
# The shares of rows whose level occurs once, or seldom, at which a column is also read as text.
_DIRTY, _THIN = 0.02, 0.2
_LONG = 32  # With more ids of words than this, even texts that recur are no names of levels.
_PADDED = re.compile(r"0\d{2,}|0\d\d\.\d+")
_MIN_ROWS_TO_TELL_IDS = 20
_ID_NAME = re.compile(
    r"(?i:(.*[_ .-])?(id|idx|index|key|[gu]?uid)|row[_ .]?(names?|num(ber)?|id)|unnamed: 0)"
    r"|.*[a-z]I[dD]"
)


@dataclass(frozen=True)
class KindInference:
    """Decides how each column is read, given the options of the encoder.

    `with_ids` adds what the default network takes. If it `is_earlier`, columns are read as they
    were before format 3, which a run from then needs in order to go on.
    """

    max_categories: int
    dayfirst: bool | None
    decimal: str | None
    keep_constant: bool
    with_ids: bool
    is_earlier: bool = False

    def choose(self, raw: RawColumn, rows: np.ndarray | slice, kind: str | None) -> Column:
        """Return a column's reader, judged by `rows`. `kind` is the user's choice, if any."""
        array, forced = raw.array, kind is not None
        if kind == "ignore":
            return Ignored("as asked")
        if kind in (None, "date") and dates.is_native_date(array):
            return self._with_clock(Date(self.dayfirst, dates.zone_name(array)), raw, rows)
        if kind in (None, "number") and (numbers := native_numbers(array)) is not None:
            unit = CLOCK if is_duration(array) else ""
            number = Number(self.decimal or ".", lenient=forced, unit=unit)
            number = replace(number, dtype=integer_dtype(array), multiplies=not self.is_earlier)
            return self._as_labels(raw, rows, numbers[rows], forced) or number
        if kind == "text":
            return self._category(raw, rows, is_text=True)
        if kind == "category" or (not forced and isinstance(array, pd.Categorical)):
            return self._category(raw, rows)

        cells = raw.cells()
        texts = [text for text in cells.tally(rows) if text is not None]
        kind = kind or _kind_of_text(texts, len(cells.codes[rows]), not self.is_earlier)
        if kind == "number":
            return self._number(raw, rows, texts, forced)
        if kind == "date":
            dayfirst, yearfirst = dates.date_order(texts, raw, self.dayfirst)
            parsed = (dates.parse_dates([text], dayfirst, yearfirst).seconds[0] for text in texts)
            if texts and all(map(np.isnan, parsed)):
                raise _nothing_parsed(raw, "date", texts)
            first = None if self.is_earlier else dates.first_year(texts, yearfirst, raw)
            date = Date(dayfirst, lenient=forced, yearfirst=yearfirst, first_year=first)
            return self._with_clock(date, raw, rows)
        return self._category(raw, rows)

    def _with_clock(self, date: Date, raw: RawColumn, rows: np.ndarray | slice) -> Date:
        """Note the offsets that the dates are written with, and whether they show a season."""
        if self.is_earlier:
            return date
        with warnings.catch_warnings(action="ignore"):  # They come when the column is read.
            seconds, offsets = (values[rows] for values in date.instants(raw))
        date = replace(date, is_local=True)
        if (is_written := ~np.isnan(offsets)).any():
            latest = datetime.timedelta(seconds=offsets[is_written][seconds[is_written].argmax()])
            written = tuple(np.unique(offsets[is_written]).tolist())
            date = replace(date, zone=str(datetime.timezone(latest)), offsets=written)
        seconds = seconds[~np.isnan(seconds)]
        years = np.ptp(seconds) / dates.SECONDS_A_DAY / dates.DAYS_A_YEAR if len(seconds) else 0
        is_seasonal = self.with_ids and years > SEASONAL_YEARS
        return replace(date, years=round(float(years), 2)) if is_seasonal else date

    def _number(
        self, raw: RawColumn, rows: np.ndarray | slice, texts: list[str], forced: bool
    ) -> Column:
        cells, mark = raw.cells(), self.decimal or _decimal_mark(texts, raw)
        numbers, units = cells.quantities(mark, not self.is_earlier)
        if labels := self._as_labels(raw, rows, numbers[cells.codes[rows]], forced):
            return labels
        is_number = (cells.counts(rows) > 0) & ~np.isnan(numbers)
        if texts and not is_number.any():
            raise _nothing_parsed(raw, "number", texts)
        unit_of = {cells.texts[i]: units[i] for i in np.flatnonzero(is_number).tolist()}
        unit = (
            YES_NO if texts and {"0", "1"}.issuperset(texts) else _unit(Counter(unit_of.values()))
        )
        if unit == CLOCK:
            _check_clocks([str(text) for text in unit_of], raw)
        return Number(
            mark, from_text=True, lenient=forced, unit=unit, multiplies=not self.is_earlier
        )

    def _as_labels(
        self, raw: RawColumn, rows: np.ndarray | slice, numbers: np.ndarray, forced: bool
    ) -> Column | None:
        """Return the reader for numbers that are ids or long codes, or `None` for amounts."""
        if _are_too_long(raw, rows, numbers):
            if forced:
                raise ValueError(
                    f"The numbers in {raw} have too many digits for a float64 to tell them apart. "
                    f"Subtract an offset, or give the column the kind 'category'."
                )
            return self._category(raw, rows)
        is_id = not forced and has_id_name(raw.title) and _are_ids(numbers)
        return _dropped(raw, "a row id") if is_id else None

    def _category(
        self, raw: RawColumn, rows: np.ndarray | slice, *, is_text: bool = False
    ) -> Column:
        cells = raw.cells()
        by_value = cells.counts(rows)
        levels = Levels.of(raw, by_value, is_earlier=self.is_earlier)
        counts = levels.counts
        if len(counts) == 1 and not self.keep_constant:
            spellings = {verbatim(cells.values[index]) for index in np.flatnonzero(by_value)}
            if len(spellings) > 1 and None not in counts:
                return _dropped(raw, "one value in several spellings")
            return (
                Ignored("empty")
                if None in counts
                else Ignored("constant", hidden(next(iter(counts))))
            )
        common, n_rows = levels.common(), counts.total()
        is_cut_off, n_once = len(common) > self.max_categories, len(counts) - len(common)
        # Where nearly all rows have a well-known level, its spelling would only add noise.
        is_thin = sum(n for n in counts.values() if n < FEW_ROWS) > _THIN * n_rows
        is_varied = is_cut_off and (is_thin or self.is_earlier)
        is_varied |= n_once > max(FEW_LEVELS, _DIRTY * n_rows)
        grams = None
        if is_text or (self.with_ids and is_varied):
            tally = cells.tally(rows)
            if is_text or _are_words(tally, raw.title):
                grams = Grams.fit(tally, is_earlier=self.is_earlier)
        if grams is not None and not self.with_ids:
            return Text(levels.category([]), 0, np.zeros(0, np.int64), replace(grams, n_slots=0))
        is_open = grams is not None or (self.with_ids and is_cut_off)
        kept = common[: MAX_LEVELS if is_open else self.max_categories]
        column = levels.category(kept if is_open else sorted(kept, key=lambda level: level or ""))
        if grams is None and not kept:
            return _dropped(raw, "no value occurs twice, as with a row id or free text")
        if grams is None and column.rare_share > 0.5:
            alerts.warn_of_rare(raw, is_cut_off=is_cut_off and not is_open)
        if not is_open:
            return column
        sizes = np.array([counts[level] for level in kept], np.int64)
        n_hot = min(int((sizes >= _COMMON * n_rows).sum()), self.max_categories)
        if grams is not None and not self.is_earlier:
            is_text |= column.rare_share > 0.5 or grams.n_slots > _LONG
        if grams is not None and is_text:
            return Text(column, n_hot, sizes, grams)
        return OpenEnded(column, n_hot, sizes, grams, may_cross=not self.is_earlier)


def _are_words(tally: Counter[str | None], title: Any) -> bool:
    """Tell names and sentences, whose spelling means something, from serial numbers."""
    texts = sorted(text for text in tally if text)
    sample = "".join(texts[:: max(1, len(texts) // _SAMPLED_TEXTS)])
    words = word_pattern(combining_marks()).findall(sample)
    n_letters = sum(not sign.isdigit() for word in words for sign in word)
    if has_id_name(title) or 2 * n_letters <= len(sample):
        return False
    has_repeats = any(tally[text] > 1 for text in texts)
    # Chinese and Japanese are written without spaces.
    return has_repeats or " " in sample or not sample.isascii()


def _dropped(raw: RawColumn, reason: str) -> Ignored:
    alerts.warn_of_dropped(raw, reason)
    return Ignored(reason)


def _nothing_parsed(raw: RawColumn, kind: str, texts: list[str]) -> ValueError:
    return ValueError(
        f"No cell of {raw} can be read as a {kind}: it has {listing(texts, limit=4)}. Convert it, "
        f"or give it another kind."
    )


def has_id_name(name: Any) -> bool:
    """Tell whether a column is called like ``id`` or ``customerID``."""
    return isinstance(name, str) and bool(_ID_NAME.fullmatch(name.strip()))


def _are_ids(numbers: np.ndarray) -> bool:
    """Tell whether there are many numbers, all whole and all different."""
    numbers = numbers.astype(np.float64, copy=False)
    whole = len(numbers) >= _MIN_ROWS_TO_TELL_IDS and bool((numbers == np.round(numbers)).all())
    return whole and len(np.unique(numbers)) == len(numbers)


def _are_too_long(raw: RawColumn, rows: np.ndarray | slice, numbers: np.ndarray) -> bool:
    """Tell whether many different values become equal as floats. Instants in nanoseconds do not."""
    if not exceeds_float64(numbers):
        return False
    keys = {category_key(text) for text in raw.cells().tally(rows) if text}
    n_whole = sum(str(key).lstrip("-").isdigit() for key in keys)
    return len(np.unique(numbers.astype(np.float64))) < _MOSTLY * n_whole


def _kind_of_text(texts: list[str], n_rows: int, multiplies: bool) -> str:
    sample = sorted(texts)[:: max(1, len(texts) // _SAMPLED_TEXTS)]
    if not sample:
        return "number"  # An empty column is one of missing numbers, as `read_csv` has it.
    enough = _MOSTLY * len(sample)
    quantities = {}
    for text in sample:
        marks = ".," if "," in text else "."
        readings = (parse_quantity(text, mark, multiplies) for mark in marks)
        if reading := next((r for r in readings if not np.isnan(r[0]) and r[1] != YES_NO), None):
            quantities[text] = reading
    units = Counter(unit for _, unit in quantities.values())
    if _n_plain(units) >= enough:
        return "category" if _are_codes(texts, list(quantities)) else "number"
    if units[CLOCK] >= enough:
        return "number"
    if len(quantities) - units[CLOCK] >= enough and _are_measures(quantities, n_rows):
        return "number"
    likely = [text for text in sample if dates.looks_like_date(text)]
    if len(likely) >= enough:
        n_valid = 0
        for order in [(True, False), (False, False), (False, True)]:
            failed = np.isnan(dates.parse_dates(likely, *order).seconds)
            n_valid += np.sum(~failed)
            likely = [text for text, has_failed in zip(likely, failed, strict=True) if has_failed]
        if n_valid >= enough:
            return "date"
    return "category"


def _are_codes(texts: list[str], sample: list[str]) -> bool:
    """Tell postcodes such as ``00184`` from amounts, which nobody fills up with zeros."""
    padded = list(filter(_PADDED.fullmatch, texts))
    if not padded:
        return False
    widths = [len(text.partition(".")[0]) for text in (padded[0], *sample)]
    return min(widths) == widths[0] or len(padded) > (1 - _MOSTLY) * len(texts) / 2


def _n_plain(units: Counter[str]) -> int:
    return sum(count for unit, count in units.items() if not unit or is_symbol(unit))


def _are_measures(quantities: dict[str, tuple[float, str]], n_rows: int) -> bool:
    """Tell measures such as ``12 kg`` from names such as ``12C`` or ``2.0 TDI``."""
    units = {unit for _, unit in quantities.values() if unit}
    if len(units) > 1 and not units <= MEASURES:
        return False
    if any(number % 1 for number, _ in quantities.values()):
        return True
    # "36 months" and "60 months", again and again, are a choice among a few.
    return len(quantities) > min(FEW_LEVELS, n_rows // 2)


def _unit(units: Counter[str]) -> str:
    """Return the most common unit. Among plain numbers, a few with words after them are strays."""
    words_count = _n_plain(units) < _MOSTLY * units.total()
    ranked = sorted(units, key=lambda unit: (-units[unit], unit))
    return next((unit for unit in ranked if unit and (words_count or is_symbol(unit))), "")


def _check_clocks(texts: list[str], name: object) -> None:
    """Refuse ``59:30`` beside ``1:02:10``, where the first would be taken for hours."""
    short = [t for t in texts if t.count(":") == 1 and parse_quantity(t, ".")[0] > 24 * 3600]
    if short and any(text.count(":") == 2 for text in texts):
        raise ValueError(
            f"The times in {name} mix hours with minutes, such as {listing(short, limit=3)}. "
            f"Write them all as h:mm:ss, or convert them to numbers."
        )


def _decimal_mark(texts: list[str], name: object) -> str:
    """Return ".", or raise if commas may be decimal marks."""
    texts = [text for text in texts if "," in text]
    # "1,234,567" and "1,234.5" can only be grouped thousands, and then so is "1,234".
    as_decimals = ~np.isnan(parse_quantities(texts, ",").numbers)
    with_comma = [text for text, fits in zip(texts, as_decimals, strict=True) if fits]
    decimals = [text for text in with_comma if np.isnan(parse_quantity(text, ".")[0])]
    grouped = any(
        not fits and (text.count(",") > 1 or "." in text)
        for text, fits in zip(texts, as_decimals, strict=True)
    )
    if decimals or (with_comma and not grouped):
        cause = "decimal commas" if decimals else "commas that may mark decimals or thousands"
        raise ValueError(
            f"The numbers in {name} have {cause}: {listing(decimals or with_comma, limit=3)}. Read "
            f"the file with decimal=',' or thousands=',', or set encode=TableEncoder(decimal=',') "
            f"or decimal='.'. If they are categories, say so in its kinds."
        )
    return "."
