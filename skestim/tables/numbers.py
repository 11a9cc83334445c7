"""Read numbers from text, with the unit that each is written in."""

import math
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from skestim.inputs.frames import is_numeric

EXACT_INTEGERS = 2**53  # From here on, a float64 skips whole numbers.
# Two notations count as units: seconds written as 19:12, and 1 and 0 written as words.
CLOCK, YES_NO = "h:mm", "yes or no"
MULTIPLIERS = {
    **dict.fromkeys(["k", "thousand"], 1e3),
    **dict.fromkeys(["m", "mm", "mn", "million"], 1e6),
    **dict.fromkeys(["b", "bn", "billion"], 1e9),
    **dict.fromkeys(["t", "tn", "trillion"], 1e12),
    **{"lakh": 1e5, "crore": 1e7},
}
# Any word can be a column's one unit. Only these show that a column has several.
MEASURES = MULTIPLIERS.keys() | {
    *("mg", "g", "kg", "oz", "lb", "cm", "km", "in", "ft", "mi", "ml", "l", "gal", "m2", "ft2"),
    *("sqft", "kb", "mb", "gb", "tb", "w", "kw", "hp", "°c", "°f", "km/h", "mph", "usd", "eur"),
    *("gbp", "ms", "s", "sec", "min", "h", "hr", "hour", "day", "week", "month", "year"),
}

NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?|[+-]?inf(inity)?", re.ASCII)
_SYMBOL = re.compile(r"(?:\b[a-z]{1,2})?\$|[%£¥\u20a0-\u20bf]")  # The range has the currencies.
_WORD = re.compile(r"(?<=\d) ?(?!(?:st|nd|rd|th|am|pm)$)((?:°|[^\W\d_])(?:[^\W\d_]|/)*[23]?)\.?$")
_MULTIPLIER = re.compile(rf"(?<=\d) ?({'|'.join(MULTIPLIERS)})s?\b")
# In brackets, or with the sign last as ledgers have it. "50-", with no cents, is a range.
_NEGATIVE = re.compile(r"\( ?([\d.].*?) ?\)|(\d.*[.,]\d\d)-|[-\u2013] ?([\d.].*)")
_SPACER = re.compile(r"(?<=\d)[ '\u2019](?=\d{3}(\D|$))")
_GROUPED = {
    ".": re.compile(r"[+-]?[1-9](\d{0,2}(,\d{3})+|\d?(,\d\d)+,\d{3})(\.\d*)?"),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?"),
}
_CLOCK = re.compile(
    r"(?:(-?\d+) days?,? \+?)?(\d{1,3}):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?(?: ?([ap])\.?m\.?)?"
)
_WORDS = {"yes": 1.0, "y": 1.0, "t": 1.0, "no": 0.0, "n": 0.0, "f": 0.0}
_OBJECTS_THAT_ARE_NUMBERS = ("integer", "floating", "mixed-integer-float", "boolean")


class Quantities(NamedTuple):
    """For each text, its number or NaN, and its unit or ``""``."""

    numbers: np.ndarray
    units: list[str]

    def in_unit(self, unit: str) -> np.ndarray:
        """Mark the numbers that are written in this unit."""
        return np.where(np.isnan(self.numbers), False, [each == unit for each in self.units])


def parse_quantities(
    texts: Sequence[str | None], decimal_mark: str, multiplies: bool = True
) -> Quantities:
    """Apply `parse_quantity` to each text."""
    numbers, units = np.full(len(texts), np.nan), [""] * len(texts)
    for index, text in enumerate(texts):
        if text is not None:
            numbers[index], units[index] = parse_quantity(text, decimal_mark, multiplies)
    return Quantities(numbers, units)


def parse_quantity(text: str, decimal_mark: str, multiplies: bool = True) -> tuple[float, str]:
    """Read a number as in ``-1,200.5``, ``($346)``, ``12 kg`` or ``19:12``; or give NaN.

    If it `multiplies`, an amount of money may be written as in ``$3.4M``.
    """
    if decimal_mark == "." and NUMBER.fullmatch(text):
        return float(text), ""
    if text in _WORDS:
        return _WORDS[text], YES_NO
    if ":" in text and (clock := _CLOCK.fullmatch(text)):
        days, hours, minutes, seconds = (float(part or 0) for part in clock.groups()[:4])
        hours = hours % 12 + 12 * (clock[5] == "p") if clock[5] else hours
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds, CLOCK
    unit, factor = "", 1.0
    if symbol := _SYMBOL.search(text):
        unit, text = symbol[0], (text[: symbol.start()] + text[symbol.end() :]).strip()
        if multiplies and unit != "%" and (word := _MULTIPLIER.search(text)):
            factor, text = MULTIPLIERS[word[1]], text[: word.start()] + text[word.end() :]
    elif not NUMBER.fullmatch(text.replace(",", ".")) and (word := _WORD.search(text)):
        unit = word[1].removesuffix("s") if len(word[1]) > 2 and "/" not in word[1] else word[1]
        text = text[: word.start()]
    if negative := _NEGATIVE.fullmatch(text):
        text = "-" + "".join(negative.groups(""))
    text = _SPACER.sub("", text)
    if _GROUPED[decimal_mark].fullmatch(text):
        text = text.replace("," if decimal_mark == "." else ".", "")
    text = text.replace(decimal_mark, ".")
    return (float(text) * factor, sys.intern(unit)) if NUMBER.fullmatch(text) else (math.nan, "")


def is_symbol(unit: str) -> bool:
    """Tell whether a unit is a currency or ``%``, which only a number would be written with."""
    return bool(_SYMBOL.fullmatch(unit))


def exceeds_float64(numbers: np.ndarray) -> bool:
    """Tell whether some numbers are beyond `EXACT_INTEGERS`."""
    low, high = (f.reduce(numbers, axis=None, initial=0) for f in (np.fmin, np.fmax))
    return max(-float(low), float(high)) >= EXACT_INTEGERS


def integer_dtype(array: Any) -> str | None:
    """Return the dtype of a column of integers or booleans that has no missing value."""
    if (dtype := array.dtype).kind not in "biu" or pd.isna(array).any():
        return None
    return str(np.dtype(getattr(dtype, "numpy_dtype", dtype)).name)


def is_duration(array: Any) -> bool:
    """Tell whether a column holds lengths of time."""
    return bool(array.dtype.kind == "m" or _kind_of_objects(array) == "timedelta")


def _kind_of_objects(array: Any) -> str:
    is_objects = isinstance(array, np.ndarray) and array.dtype.kind == "O"
    return str(pd.api.types.infer_dtype(array)) if is_objects else ""


def native_numbers(array: Any) -> np.ndarray | None:
    """Return a column of numbers, booleans or durations in seconds; `None` for any other."""
    if is_numeric(array.dtype):
        is_plain = isinstance(array, np.ndarray)
        return np.asarray(array if is_plain else array.to_numpy(np.float64, na_value=np.nan))
    if _kind_of_objects(array) in _OBJECTS_THAT_ARE_NUMBERS:
        with suppress(OverflowError):  # Such integers are read as text.
            return np.where(pd.isna(array), np.nan, array).astype(np.float64)
    if is_duration(array):
        seconds = pd.to_timedelta(pd.Series(array)).dt.total_seconds()
        return np.asarray(seconds.to_numpy(float, na_value=np.nan))
    return None
