"""The cells of one column as distinct texts, whatever its dtype, so that each is parsed once."""

import decimal
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import pandas as pd

from skestim.tables.numbers import Quantities, parse_quantities

MISSING = {"", "?", "-", "--", "n/a", "#n/a", "na", "n.a.", "<na>", "nan", "nat", "null", "none"}
BOOLEANS = {"true": "1", "false": "0"}
_YES, _NO = ("yes", "1", "y", "t"), ("no", "0", "n", "f")
# Numbers that have several spellings. With a longer exponent, "12e345" is a code.
WHOLE = re.compile(r"([+-]?[0-9]+)(\.0*)?")
FRACTION = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9][0-9]?)?")
MAX_NUMBER_LENGTH = 30
_FEW_ROWS = 16  # Among so few, finding the repeats takes longer than reading them again.


class Cells:
    """A column as a list of values, and each row's position in it.

    Attributes
    ----------
    values : list
        As they were given. A value may be there twice, or belong to no row.
    texts : list of str or None
        Each value trimmed and in lower case, with `None` for ``?`` and other missing marks.
    codes : ndarray
    """

    def __init__(self, array: Any, name: object) -> None:
        self.values, self.codes = _distinct(array)
        self.texts = [_spelling(value, name) for value in self.values]
        self._quantities: dict[tuple[str, bool], Quantities] = {}

    def counts(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return how many of the rows have each value."""
        return np.bincount(self.codes[rows], minlength=len(self.values))

    def tally(self, rows: np.ndarray | slice) -> Counter[str | None]:
        """Return how many of the rows have each text."""
        tally: Counter[str | None] = Counter()
        for text, count in zip(self.texts, self.counts(rows).tolist(), strict=True):
            if count:
                tally[text] = tally.get(text, 0) + count
        return tally

    def mark(self, index: int) -> str | None:
        """Return the mark that a missing value is written as, such as ``none``, if it has one."""
        value = self.values[index]
        return folded(verbatim(value)) or None if isinstance(value, str | bytes) else None

    def quantities(self, decimal_mark: str, multiplies: bool = True) -> Quantities:
        """Read each value as a number with a unit."""
        if (options := (decimal_mark, multiplies)) not in self._quantities:
            texts = self.texts
            if decimal_mark != ".":  # Python has written its own numbers with a point.
                texts = [
                    text.replace(".", decimal_mark)
                    if text and not isinstance(value, str | bytes)
                    else text
                    for text, value in zip(texts, self.values, strict=True)
                ]
            self._quantities[options] = parse_quantities(texts, *options)
        return self._quantities[options]


def _distinct(array: Any) -> tuple[list[Any], np.ndarray]:
    if len(array) > _FEW_ROWS:
        try:
            codes, distinct = pd.factorize(array)
        except (TypeError, NotImplementedError):
            pass  # Cells such as lists, which `_spelling` names.
        else:
            codes[codes < 0] = len(distinct)
            return [*_objects(distinct), None], codes
    return _objects(array), np.arange(len(array))


def _objects(array: Any) -> list[Any]:
    # The first two ways give what the last would, in a fifth of the time.
    if isinstance(array, pd.arrays.ArrowStringArray):
        return list(array.__arrow_array__().to_pylist())
    if isinstance(array, pd.Categorical) and len(array) <= _FEW_ROWS:
        return [array.categories[code] if code >= 0 else None for code in array.codes.tolist()]
    return list(np.asarray(array, dtype=object).tolist())


def _spelling(value: Any, name: object) -> str | None:
    if type(value) is not str:
        if value is None or value is pd.NA:
            return None
        if not _is_one_value(value):
            raise TypeError(
                f"In {name}, each cell of the argument must be a string, a date or a number, and "
                f"one is a {type(value).__name__}. Pass sequences as inputs of their own, with "
                f"Inputs."
            )
    text = folded(verbatim(value))
    return None if text in MISSING else BOOLEANS.get(text, text)


def _is_one_value(cell: object) -> bool:
    """Tell whether a cell is no container, and has a text of its own, as a date or a UUID does."""
    if isinstance(cell, str | bytes | int | float):
        return True
    return not isinstance(cell, Iterable) and type(cell).__str__ is not object.__str__


def verbatim(value: Any) -> str:
    """Return a value as text, trimmed, and with escapes in place of what is not Unicode."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace").strip()
    # `str` refuses an integer of thousands of digits.
    text = str(decimal.Decimal(value) if type(value) is int else value)
    return (text if text.isascii() else text.encode(errors="backslashreplace").decode()).strip()


def folded(text: str) -> str:
    """Return a text without what only its spelling adds: case, padding, variants of letters."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
    return " ".join(text.split()).casefold()


def category_key(text: str | None) -> str | None:
    """Give ``7``, ``7.0`` and ``"07"`` one key, so that a column's dtype does not matter."""
    if text is None or len(text) > MAX_NUMBER_LENGTH or not FRACTION.fullmatch(text):
        return text
    whole = WHOLE.fullmatch(text)
    return str(int(whole[1])) if whole else f"{float(text):.7g}"


def yes_or_no(key: str) -> int | None:
    """Return 1 for a way to write yes, -1 for no, and `None` for any other key."""
    return 1 if key in _YES else -1 if key in _NO else None


def synonyms(keys: Collection[object]) -> dict[str, str]:
    """If a column has a yes and a no among its keys, map each way to write them to its own."""
    # Beside other values, "n" may be north and "f" female.
    n_forms = None if all(key in (*_YES, *_NO, None) for key in keys) else 2
    sides = [_YES[:n_forms], _NO[:n_forms]]
    spelt = [next((form for form in side if form in keys), None) for side in sides]
    if None in spelt:
        return {}
    return {form: str(key) for side, key in zip(sides, spelt, strict=True) for form in side}
