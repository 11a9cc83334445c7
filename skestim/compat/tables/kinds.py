"""Infer the kind of each column, or raise if it is ambiguous."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from skestim.checks import listing
from skestim.compat.tables import cells
from skestim.compat.tables.columns import Category, Column, Date, Ignored, Number, day_order
from skestim.inputs.frames import is_numeric

KINDS = ("number", "category", "date", "ignore")

# A text column is read as numbers or dates if this share of its distinct values parse as such.
_MOSTLY = 0.9
_SAMPLED_TEXTS = 1000
# With no more levels than this, even those that occur once are kept.
_FEW_LEVELS = 12
_MIN_ROWS_TO_TELL_IDS = 20
_ID_NAME = re.compile(
    r"(?i:(.*[_ .-])?(id|idx|index|key|uid)|row[_ .]?(names?|num(ber)?|id)|unnamed: 0)|.*[a-z]I[dD]"
)


@dataclass(frozen=True)
class Reading:
    """The encoder's options that bear on single columns."""

    max_categories: int
    dayfirst: bool | None
    decimal: str | None
    keep_constant: bool

    def choose(self, column: pd.Series, name: str, kind: str | None) -> Column:
        """Return the reader of a column. `kind` is the user's choice, if there is one."""
        if kind == "ignore":
            return Ignored("as asked")
        if kind in (None, "date") and cells.is_native_date(column):
            zone = cells.as_datetimes(column).dt.tz
            return Date(self.dayfirst, str(zone or "UTC"))
        if kind in (None, "number") and (numbers := cells.native_numbers(column)) is not None:
            if kind is None and is_row_id(column.name, numbers):
                return Ignored("a row id")
            return Number(self.decimal or ".", lenient=kind is not None)

        content = cells.read_cells(column, name)
        forced = kind is not None
        if kind is None and not isinstance(column.dtype, pd.CategoricalDtype):
            kind = _kind_of_text(content.texts)
        if kind == "number":
            mark = self.decimal or _decimal_mark(content.texts, name)
            numbers = content.by_row(cells.parse_numbers(content.texts, mark), np.nan)
            if not forced and is_row_id(column.name, numbers):
                return Ignored("a row id")
            return Number(mark, from_text=True, lenient=forced)
        if kind == "date":
            dayfirst = day_order(content.texts, name) if self.dayfirst is None else self.dayfirst
            return Date(dayfirst, lenient=forced)
        return self._category(content)

    def _category(self, content: cells.Cells) -> Column:
        counts: Counter[str | None] = Counter()
        for text, count in zip(content.texts, content.counts().tolist(), strict=True):
            counts[cells.category_key(text)] += count
        if n_missing := int((content.codes < 0).sum()):
            counts[None] = n_missing
        if len(counts) == 1 and not self.keep_constant:
            return Ignored("empty" if n_missing else "constant")
        # A level that occurs once could only be memorised.
        common = [
            level for level, count in counts.items() if count > 1 or len(counts) <= _FEW_LEVELS
        ]
        common.sort(key=lambda level: (-counts[level], level or ""))
        levels = sorted(common[: self.max_categories], key=lambda level: level or "")
        if not levels:
            return Ignored("no value occurs twice, as with a row id or free text")
        return Category(tuple(levels), len(counts) - len(levels))


def is_row_id(name: Any, numbers: np.ndarray) -> bool:
    """Tell whether a column holds distinct whole numbers and is named like an id."""
    if not isinstance(name, str) or not _ID_NAME.fullmatch(name.strip()):
        return False
    whole = len(numbers) >= _MIN_ROWS_TO_TELL_IDS and bool((numbers == np.round(numbers)).all())
    return whole and len(np.unique(numbers)) == len(numbers)


def _kind_of_text(texts: list[str]) -> str:
    sample = sorted(texts)[:: max(1, len(texts) // _SAMPLED_TEXTS)]
    if not sample:
        return "number"  # An empty column is one of missing numbers, as `read_csv` has it.
    either = np.fmax(cells.parse_numbers(sample, "."), cells.parse_numbers(sample, ","))
    if np.mean(~np.isnan(either)) >= _MOSTLY:
        return "number"
    dates = [text for text in sample if cells.looks_like_date(text)]
    if len(dates) >= _MOSTLY * len(sample):
        valid = np.fmax(cells.parse_dates(dates, True), cells.parse_dates(dates, False))
        if np.sum(~np.isnan(valid)) >= _MOSTLY * len(sample):
            return "date"
    return "category"


def _decimal_mark(texts: list[str], name: str) -> str:
    """Return ".", or raise if commas may be decimal marks."""
    with_comma = [t for t in texts if "," in t and not np.isnan(cells.parse_number(t, ","))]
    decimals = [text for text in with_comma if np.isnan(cells.parse_number(text, "."))]
    # "1,234,567" and "1,234.5" can only be grouped thousands, and then so is "1,234".
    grouped = any(
        "," in text and (text.count(",") > 1 or "." in text) and text not in with_comma
        for text in texts
    )
    if decimals or (with_comma and not grouped):
        cause = "decimal commas" if decimals else "commas that may mark decimals or thousands"
        raise ValueError(
            f"The numbers in {name} have {cause}: {listing(decimals or with_comma, limit=3)}. Read "
            f"the file with decimal=',' or thousands=',', or set encode=TableEncoder(decimal=',') "
            f"or decimal='.'. If they are categories, say so in its kinds."
        )
    return "."


def check_columns_were_split(frame: pd.DataFrame, name: str) -> None:
    """Refuse a table whose one column holds whole lines of a file."""
    if frame.shape[1] != 1:
        return
    header, lines = str(frame.columns[0]), frame.iloc[:100, 0].dropna().astype(str).tolist()
    # With decimal commas, pandas puts all but the end of each line into the index.
    spilt = not is_numeric(frame.index.dtype) or frame.index.nlevels > 1
    for separator, called in {";": "semicolons", "\t": "tabs", "|": "bars", ",": "commas"}.items():
        counts = {line.count(separator) for line in lines} or {0}
        in_header = separator in header and (min(counts) or (spilt and separator == ";"))
        if in_header or (len(counts) == 1 and min(counts) > 1 and separator != ","):
            raise ValueError(
                f"{name} has one column, {header[:60]!r}, which holds whole lines separated by "
                f"{called}. Read the file again with sep={separator!r}."
            )
