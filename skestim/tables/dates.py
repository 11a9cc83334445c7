"""Read dates, from text or from any dtype, as seconds since 1970."""

import datetime
import re
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

SECONDS_A_DAY = 86_400
DAYS_A_YEAR = 365.2425
DATE_PARTS = ("time", "day of year", "day of week", "time of day")
# For each wave of the season, its cycles in a year and its phase.
WAVES = {
    "sine of year": (1, 0.0),
    "cosine of year": (1, np.pi / 2),
    "sine of half year": (2, 0.0),
    "cosine of half year": (2, np.pi / 2),
}
_LAST_SHORT_YEAR, _MIN_GAP = 2049, 3

_TIME = r"(?P<time>[t ,]+\d{1,2}:\d\d.*)?"
_YEAR_FIRST = re.compile(rf"(?P<y>\d{{4}})[-/.](?P<a>\d\d?)[-/.](?P<b>\d\d?){_TIME}")
# With points and no century, only the full width tells a date from a version such as 1.2.10.
_ANY_ORDER = re.compile(
    r"(?P<a>\d\d?)[-/.](?P<b>\d\d?)(?:[-/]|\.(?=\d{4})|(?<=\d\d\.\d\d)\.)(?P<y>\d{4}|\d\d)" + _TIME
)
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = r"\d\d?(st|nd|rd|th)?"
# Forms that leave no doubt of the order. They go to the parsers as they are.
_PLAIN = re.compile(
    r"(1[89]|2[01])\d\d(-(0[1-9]|1[012])|[01]\d[0-3]\d(t\d{4}.*)?)|([a-z]{3,9},? )?"
    rf"({_DAY}[- ]?{_MONTH}[- ,]*(\d{{4}}|\d\d)|{_MONTH} ({_DAY},? )?\d{{4}}){_TIME}"
)
_SHORT_YEAR = re.compile(rf"(?:[a-z]{{3,9}},? )?{_DAY}[- ]?{_MONTH}[- ,]*(?P<y>\d\d){_TIME}")
_EPOCH = datetime.datetime(1970, 1, 1)
_EPOCH_IN_UTC = _EPOCH.replace(tzinfo=datetime.UTC)


def looks_like_date(text: str) -> bool:
    """Tell whether a text has the form of a date."""
    return any(form.fullmatch(text) for form in (_YEAR_FIRST, _ANY_ORDER, _PLAIN))


def date_order(
    texts: Iterable[str | None], name: object, dayfirst: bool | None
) -> tuple[bool | None, bool]:
    """Tell whether dates such as 01/02/03 have the day first, and whether the year.

    `dayfirst` is the user's word. The first result is `None` if the order makes no difference.
    """
    dates = [date for text in texts if text and (date := _ANY_ORDER.fullmatch(text))]
    dates = [date for date in dates if int(date["b"])]  # 00/00/00 is a missing date.
    if not dates:
        return dayfirst, False
    first, second, last = ({int(date[part]) for date in dates} for part in "aby")
    may_start_with_year = (
        all(len(date["a"]) == 2 for date in dates)
        and 1 <= min(second) <= max(second) <= 12
        and 1 <= min(last) <= max(last) <= 31
    )
    if may_start_with_year:
        if min(first) == 0 or max(first) > (12 if dayfirst is False else 31):
            return False, True
        if dayfirst is None and _are_days(last, years=first):
            return False, True
    if dayfirst is not None:
        return dayfirst, False

    day_first, month_first = max(first) > 12, max(second) > 12
    if day_first == month_first:
        if all(int(date["a"]) == int(date["b"]) for date in dates):
            return None, False
        cause = "mix both orders" if day_first else "do not show the order"
        raise ValueError(
            f"The dates in {name}, such as {dates[0][0]!r}, {cause} of day and month. Say which "
            f"comes first, with encode=TableEncoder(dayfirst=True) or False, or parse them "
            f"yourself."
        )
    if may_start_with_year and not _are_days(first, years=last):
        warnings.warn(
            f"The dates in {name}, such as {dates[0][0]!r}, could start with the day or with the "
            f"year, and are read day first. Confirm that with encode=TableEncoder(dayfirst=True), "
            f"or set dayfirst=False if the year comes first.",
            stacklevel=2,
        )
    return day_first, False


def _are_days(days: set[int], years: set[int]) -> bool:
    """Tell whether one field runs through a month, while the other has far fewer values."""
    return max(days) >= 28 and len(days) >= max(10, 2 * len(years))


def first_year(texts: Iterable[str | None], yearfirst: bool, name: object) -> int | None:
    """Return the first of the hundred years that two digits stand for, if any dates have those.

    The years form one run, which starts after the widest gap among them and ends before 2050.
    """
    years = set()
    for text in filter(None, texts):
        date = _ANY_ORDER.fullmatch(text) or _SHORT_YEAR.fullmatch(text)
        if date and len(date["y"]) == 2 and int(date.groupdict().get("b", 1)):
            years.add(int(date["a" if yearfirst and date.re is _ANY_ORDER else "y"]))
    if not years:
        return None
    ordered = np.array(sorted(years))
    gaps = np.diff(ordered, append=ordered[0] + 100)
    last, gap = int(ordered[gaps.argmax()]), int(gaps.max())
    last = _LAST_SHORT_YEAR - (_LAST_SHORT_YEAR - last) % 100
    first = last + gap // 2 - 99
    if gap < _MIN_GAP:
        warnings.warn(
            f"The years in {name} have two digits, and do not show their centuries. They are read "
            f"as {first} to {first + 99}. Write them with four digits.",
            stacklevel=2,
        )
    return first


class Instants(NamedTuple):
    """Seconds since 1970, and the offsets from UTC that they were written with. NaN is for none."""

    seconds: np.ndarray
    offsets: np.ndarray


def parse_dates(
    texts: Sequence[str | None],
    dayfirst: bool | None,
    yearfirst: bool = False,
    zone: str = "UTC",
    first_year: int | None = None,
) -> Instants:
    """Read each text as an instant. Times without an offset are in `zone`."""
    seconds, offsets = np.full((2, len(texts)), np.nan)
    is_wall_time = np.zeros(len(texts), bool)
    for index, text in enumerate(texts):
        if text and (date := _parse(_unambiguous(text, dayfirst, yearfirst, first_year))):
            is_wall_time[index] = (offset := date.utcoffset()) is None
            seconds[index] = (date - (_EPOCH_IN_UTC if date.tzinfo else _EPOCH)).total_seconds()
            # These name the instant, and say nothing of the local clock.
            if offset is not None and not text.endswith(("z", "utc", "gmt")):
                offsets[index] = offset.total_seconds()
    if zone != "UTC" and is_wall_time.any():
        wall_times = pd.to_datetime(seconds[is_wall_time], unit="s").array
        seconds[is_wall_time] = native_dates(wall_times, zone)
    return Instants(seconds, offsets)


def _unambiguous(
    text: str, dayfirst: bool | None, yearfirst: bool, first: int | None
) -> str | None:
    """Put year, month and day in that order, since a parser would guess for each date anew."""
    if date := _YEAR_FIRST.fullmatch(text):
        year, month, day = date.group("y", "a", "b")
    elif date := _ANY_ORDER.fullmatch(text):
        order = "aby" if yearfirst and len(date["y"]) == 2 else "yba" if dayfirst else "yab"
        year, month, day = date.group(*order)
        year = year if len(year) == 4 else _in_full(year, first or 1969)
    elif first and (date := _SHORT_YEAR.fullmatch(text)):
        start, end = date.span("y")
        return f"{text[:start]} {_in_full(date['y'], first)}{text[end:]}".replace("- ", "-").upper()
    else:
        return text.upper() if _PLAIN.fullmatch(text) else None
    hour, colon, rest = (date["time"] or "").lstrip("t ,").upper().partition(":")
    time = f" {hour:0>2}:{rest}" if colon else ""
    return f"{year}-{month:0>2}-{day:0>2}{time}" if int(month) <= 12 else None


def _in_full(year: str, first: int) -> str:
    return str(first + (int(year) - first) % 100)


def _parse(text: str | None) -> datetime.datetime | None:
    if text is None:
        return None
    try:
        return datetime.datetime.fromisoformat(text)
    except ValueError:
        try:
            return pd.Timestamp(text).to_pydatetime(warn=False)  # type: ignore[no-any-return]
        except (ValueError, OverflowError):
            return None


def is_native_date(array: Any) -> bool:
    """Tell whether a column's dtype is one of dates."""
    return bool(array.dtype.kind == "M" or isinstance(array.dtype, pd.PeriodDtype))


def as_datetimes(array: Any) -> Any:
    """Return a column of dates as a `DatetimeArray`."""
    if isinstance(array.dtype, pd.PeriodDtype):
        return array.to_timestamp()
    if isinstance(array.dtype, pd.ArrowDtype):
        zone = getattr(array.dtype.pyarrow_dtype, "tz", None)
        dtype = pd.DatetimeTZDtype("us", zone) if zone else "datetime64[us]"
        return pd.Series(array).astype(dtype).array
    return array


def native_dates(array: Any, zone: str) -> np.ndarray:
    """Return a column of dates as seconds since 1970. Times without a zone are in `zone`."""
    dates = as_datetimes(array)
    if dates.tz is None and zone != "UTC":
        standard_time = np.zeros(len(dates), bool)
        dates = dates.tz_localize(zone, ambiguous=standard_time, nonexistent="shift_forward")
    instants = np.asarray(dates, "datetime64[us]")
    return np.where(np.isnat(instants), np.nan, instants.astype(np.int64) / 1e6)


def zone_name(array: Any) -> str:
    """Return the name by which pandas knows the time zone of a column of dates."""
    zone = as_datetimes(array).tz
    if zone is not None and (offset := zone.utcoffset(None)) is not None:
        return str(datetime.timezone(offset))
    path = getattr(zone, "_filename", None)  # dateutil's zones have no other name.
    return f"dateutil/{path}" if path else str(zone or "UTC")


def zone_offsets(seconds: np.ndarray, zone: str) -> np.ndarray:
    """Return how many seconds the clocks of a zone are ahead of UTC at each instant."""
    if zone == "UTC":
        return np.zeros(len(seconds))
    instants = pd.DatetimeIndex(np.nan_to_num(seconds).astype("datetime64[s]"), tz="UTC")
    local = instants.tz_convert(zone).tz_localize(None)
    return np.asarray(local.asi8 - instants.asi8, np.float64)


def date_parts(seconds: np.ndarray, offsets: np.ndarray | float = 0) -> list[np.ndarray]:
    """Return an array for each of `DATE_PARTS`, by a clock that is `offsets` ahead of UTC."""
    days, time_of_day = np.divmod(seconds + offsets, SECONDS_A_DAY)
    dates = np.where(np.isnan(days), 0, days).astype(np.int64).astype("datetime64[D]")
    new_year = dates.astype("datetime64[Y]").astype("datetime64[D]").astype(np.int64)
    # 1 January 1970 was a Thursday.
    return [seconds, days - new_year, (days + 3) % 7, time_of_day]


def waves(day_of_year: np.ndarray) -> list[np.ndarray]:
    """Return an array for each of `WAVES`."""
    angles = day_of_year * (2 * np.pi / DAYS_A_YEAR)
    return [np.sin(n_cycles * angles + phase) for n_cycles, phase in WAVES.values()]
