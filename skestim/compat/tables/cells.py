"""Read the cells of one column as numbers, dates or category keys, whatever its dtype.

Text is parsed once for each distinct value.
"""

import datetime
import decimal
import re
import unicodedata
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from skestim.inputs.frames import is_numeric

MISSING = {"", "?", "-", "--", "n/a", "#n/a", "na", "n.a.", "<na>", "nan", "nat", "null", "none"}
BOOLEANS = {"true": "1", "false": "0"}
_CELL_TYPES = (str, bytes, int, float, np.generic, decimal.Decimal, datetime.date, datetime.time)

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?|[+-]?inf(inity)?", re.ASCII)
_DECORATION = re.compile(r"[$€£¥%]|(?<=\d)[ '](?=\d{3}(\D|$))")
_GROUPED = {
    ".": re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?"),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?"),
}

_TIME = r"(?P<time>[t ,]+\d{1,2}:\d\d.*)?"
_OFFSET = re.compile(r":\d\d.*(Z|UTC|[+-]\d\d:?(\d\d)?)$")
_YEAR_FIRST = re.compile(rf"(?P<y>\d{{4}})[-/.](?P<a>\d\d?)[-/.](?P<b>\d\d?){_TIME}")
_YEAR_LAST = re.compile(
    rf"(?P<a>\d\d?)[-/.](?P<b>\d\d?)(?:[-/.](?=\d{{4}})|[-/])(?P<y>\d{{4}}|\d\d){_TIME}"
)
_YEAR_AND_MONTH = re.compile(r"(1[89]|2[01])\d\d-(0[1-9]|1[012])")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_WITH_MONTH_NAME = re.compile(
    rf"([a-z]{{3,9}},? )?(\d\d?[- ]{_MONTH}[- ,]+(\d{{4}}|\d\d)|{_MONTH} (\d\d?,? )?\d{{4}}){_TIME}"
)


class Cells(NamedTuple):
    """A column as its distinct texts. Each row has a position among them, or -1 if missing."""

    texts: list[str]
    codes: np.ndarray

    def counts(self) -> np.ndarray:
        return np.bincount(self.codes + 1, minlength=len(self.texts) + 1)[1:]

    def by_row(self, values: Any, missing: Any) -> np.ndarray:
        """Spread a value for each text over the rows."""
        return np.asarray(np.append(values, missing)[self.codes])


def read_cells(column: pd.Series, name: str, decimal_mark: str = ".") -> Cells:
    """Normalise each cell: trimmed, in lower case, with ``?`` and the like as missing."""
    try:
        codes, distinct = pd.factorize(column)
        values = np.asarray(distinct, dtype=object).tolist()
    except (TypeError, NotImplementedError):
        codes, values = np.arange(len(column)), column.tolist()
    if decimal_mark != ".":
        values = [str(v).replace(".", decimal_mark) if isinstance(v, float) else v for v in values]
    spelt = np.array([_spelling(value, name) for value in values], dtype=object)
    merged, texts = pd.factorize(spelt)
    return Cells(texts.tolist(), np.append(merged, -1)[codes])


def _spelling(value: Any, name: str) -> str | None:
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if not isinstance(value, (*_CELL_TYPES, pd.Period, pd.Interval)):
        if value is None or value is pd.NA:
            return None
        raise TypeError(
            f"In {name}, each cell of the argument must be a string, a date or a number, and one "
            f"is a {type(value).__name__}. Pass sequences as inputs of their own, with Inputs."
        )
    text = unicodedata.normalize("NFKC", str(value)).replace("\N{MINUS SIGN}", "-")
    text = " ".join(text.split()).casefold()
    return None if text in MISSING else BOOLEANS.get(text, text)


def category_key(text: str) -> str:
    """Give ``7``, ``7.0`` and ``"07"`` one key, so that a column's dtype does not matter."""
    if len(text) > 30 or not _NUMBER.fullmatch(text):
        return text
    whole = re.fullmatch(r"([+-]?\d+)(\.0*)?", text)
    return str(int(whole[1])) if whole else f"{float(text):.7g}"


def parse_number(text: str, decimal_mark: str) -> float:
    """Read a number, perhaps with a currency, a percent sign or grouped thousands; or give NaN."""
    if decimal_mark == "." and _NUMBER.fullmatch(text):
        return float(text)
    text = _DECORATION.sub("", text).strip()
    if _GROUPED[decimal_mark].fullmatch(text):
        text = text.replace("," if decimal_mark == "." else ".", "")
    text = text.replace(decimal_mark, ".")
    return float(text) if _NUMBER.fullmatch(text) else np.nan


def parse_numbers(texts: list[str], decimal_mark: str) -> np.ndarray:
    """Read each text as a number, or as NaN."""
    return np.array([parse_number(text, decimal_mark) for text in texts], np.float64)


def native_numbers(column: pd.Series) -> np.ndarray | None:
    """Return a column of numbers, booleans or durations as float64; `None` for any other."""
    kind = pd.api.types.infer_dtype(column) if column.dtype == object else ""
    if kind == "timedelta" or column.dtype.kind == "m":
        return np.asarray(
            pd.to_timedelta(column).dt.total_seconds().to_numpy(float, na_value=np.nan)
        )
    if is_numeric(column.dtype) or kind in (
        "integer",
        "floating",
        "mixed-integer-float",
        "boolean",
    ):
        return np.asarray(column.to_numpy(np.float64, na_value=np.nan))
    return None


def looks_like_date(text: str) -> bool:
    """Tell whether a text has the form of a date."""
    forms = (_YEAR_FIRST, _YEAR_LAST, _YEAR_AND_MONTH, _WITH_MONTH_NAME)
    return any(form.fullmatch(text) for form in forms)


def leading_pairs(texts: list[str]) -> list[tuple[int, int]]:
    """Return the day and month, in whichever order, of the dates that end with the year."""
    matches = (_YEAR_LAST.fullmatch(text) for text in texts)
    return [(int(date["a"]), int(date["b"])) for date in matches if date]


def parse_dates(texts: list[str], dayfirst: bool | None, zone: str = "UTC") -> np.ndarray:
    """Read each text as seconds since 1970, or as NaN. Times without an offset are in `zone`."""
    spelt = pd.Series([_year_first(text, dayfirst) for text in texts], dtype=object)
    has_offset = np.array([bool(text and _OFFSET.search(text)) for text in spelt], bool)
    seconds = np.full(len(texts), np.nan)
    # Parsed separately: pandas 2 gives a time without an offset the previous text's offset.
    for group in (has_offset, ~has_offset):
        for form in ("ISO8601", "mixed"):
            if (rest := group & np.isnan(seconds) & spelt.notna().to_numpy()).any():
                dates = pd.to_datetime(spelt[rest], format=form, utc=True, errors="coerce")
                seconds[rest] = _seconds(dates)
    if zone != "UTC":
        wall_times = pd.Series(pd.to_datetime(seconds[~has_offset], unit="s"))
        seconds[~has_offset] = native_dates(wall_times, zone)
    return seconds


def _year_first(text: str, dayfirst: bool | None) -> str | None:
    date = _YEAR_FIRST.fullmatch(text)
    if date:
        year, month, day = (int(date[part]) for part in "yab")
    elif date := _YEAR_LAST.fullmatch(text):
        year, month, day = (int(date[part]) for part in ("yba" if dayfirst else "yab"))
        year += 0 if year > 99 else 1900 if year >= 69 else 2000
    else:
        return text.upper() if looks_like_date(text) else None
    time = (date["time"] or "").lstrip("t ,").upper()
    return f"{year:04d}-{month:02d}-{day:02d} {time}".strip() if month <= 12 else None


def is_native_date(column: pd.Series) -> bool:
    """Tell whether a column's dtype is one of dates."""
    return bool(column.dtype.kind == "M" or isinstance(column.dtype, pd.PeriodDtype))


def as_datetimes(column: pd.Series) -> pd.Series:
    """Give a column of dates one of pandas' own datetime dtypes."""
    if isinstance(column.dtype, pd.PeriodDtype):
        return column.dt.to_timestamp()
    if isinstance(column.dtype, pd.ArrowDtype):
        zone = getattr(column.dtype.pyarrow_dtype, "tz", None)
        return column.astype(pd.DatetimeTZDtype("us", zone) if zone else "datetime64[us]")
    return column


def native_dates(column: pd.Series, zone: str) -> np.ndarray:
    """Return a column of dates as seconds since 1970. Times without a zone are in `zone`."""
    dates = as_datetimes(column)
    if dates.dt.tz is None:
        standard_time = np.zeros(len(dates), bool)
        dates = dates.dt.tz_localize(zone, ambiguous=standard_time, nonexistent="shift_forward")
    return _seconds(dates)


def _seconds(dates: pd.Series) -> np.ndarray:
    instants = dates.dt.tz_convert("UTC").dt.tz_localize(None).to_numpy().astype("datetime64[us]")
    return np.where(np.isnat(instants), np.nan, instants.astype(np.int64) / 1e6)
