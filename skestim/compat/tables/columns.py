"""How one column is read, once its kind is settled."""

import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd

from skestim.checks import listing
from skestim.compat.tables import cells

_MAX_MISSING_MARKS = 2
SECONDS_A_DAY = 86_400
DATE_PARTS = ("time", "day of year", "day of week", "time of day")


@dataclass(frozen=True)
class Ignored:
    """A column that the model does not get."""

    reason: str
    kind = "ignore"

    def describe(self) -> str:
        return self.reason


@dataclass(frozen=True)
class Number:
    """A column of numbers. If `lenient`, text that is not a number is missing, with no warning."""

    decimal_mark: str = "."
    from_text: bool = False
    lenient: bool = False
    kind = "number"

    def describe(self) -> str:
        mark = " with decimal commas" if self.decimal_mark == "," else ""
        return f"read from text{mark}" if self.from_text else ""

    def read(self, column: pd.Series, name: str) -> np.ndarray:
        """Return one column of float64."""
        values = cells.native_numbers(column)
        if values is None:
            content = cells.read_cells(column, name, self.decimal_mark)
            parsed = cells.parse_numbers(content.texts, self.decimal_mark)
            if not self.lenient:
                _check_unparsed(content, parsed, name, "number")
            values = content.by_row(parsed, np.nan)
        return values[:, None]


@dataclass(frozen=True)
class Date:
    """A column of dates or instants. Times without a time zone are taken to be in `zone`."""

    dayfirst: bool | None = None
    zone: str = "UTC"
    lenient: bool = False
    kind = "date"

    def describe(self) -> str:
        return {None: "", True: "day first", False: "month first"}[self.dayfirst]

    def read(self, column: pd.Series, name: str) -> np.ndarray:
        """Return a column for each of `DATE_PARTS`, in UTC."""
        if cells.is_native_date(column):
            seconds = cells.native_dates(column, self.zone)
        else:
            content = cells.read_cells(column, name)
            dayfirst = day_order(content.texts, name) if self.dayfirst is None else self.dayfirst
            parsed = cells.parse_dates(content.texts, dayfirst, self.zone)
            if not self.lenient:
                _check_unparsed(content, parsed, name, "date")
            seconds = content.by_row(parsed, np.nan)
        days, time_of_day = np.divmod(seconds, SECONDS_A_DAY)
        dates = np.nan_to_num(days).astype(np.int64).astype("datetime64[D]")
        new_year = dates.astype("datetime64[Y]").astype("datetime64[D]").astype(np.int64)
        # 1 January 1970 was a Thursday.
        return np.column_stack([seconds, days - new_year, (days + 3) % 7, time_of_day])


@dataclass(frozen=True)
class Category:
    """A column of categories. `None` among the `levels` stands for a missing value."""

    levels: tuple[str | None, ...]
    n_rare: int
    kind = "category"

    def describe(self) -> str:
        rare = f", and {self.n_rare} rare ones read as unknown" if self.n_rare else ""
        return f"{len(self.levels)} levels{rare}"

    def read(self, column: pd.Series, name: str) -> np.ndarray:
        """Return each row's position among the levels, or -1."""
        content = cells.read_cells(column, name)
        position = {level: index for index, level in enumerate(self.levels)}
        known = [position.get(cells.category_key(text), -1) for text in content.texts]
        return content.by_row(np.array(known, np.int64), position.get(None, -1))


Column = Ignored | Number | Date | Category


def day_order(texts: list[str], name: str) -> bool | None:
    """Tell from the values whether dates such as 01/02/2024 have the day first."""
    pairs = cells.leading_pairs(texts)
    day_first, month_first = (any(pair[i] > 12 for pair in pairs) for i in (0, 1))
    if day_first != month_first:
        return day_first
    if all(first == second for first, second in pairs):
        return None
    cause = "mix both orders" if day_first else "do not show the order"
    raise ValueError(
        f"The dates in {name}, such as {texts[0]!r}, {cause} of day and month. Say which comes "
        f"first, with encode=TableEncoder(dayfirst=True) or False, or parse them yourself."
    )


def _check_unparsed(content: cells.Cells, parsed: np.ndarray, name: str, kind: str) -> None:
    failed = np.isnan(parsed)
    if not failed.any():
        return
    texts, counts = (
        [text for text, bad in zip(content.texts, failed, strict=True) if bad],
        content.counts(),
    )
    commas = kind == "number" and not np.isnan(cells.parse_numbers(texts, ",")).all()
    # A few distinct unparsed texts mark missing values. Many mean that the kind is wrong.
    if commas or (len(texts) > _MAX_MISSING_MARKS and 2 * counts[failed].sum() > counts.sum()):
        cause = "decimal commas" if commas else f"values that are not {kind}s"
        raise ValueError(
            f"The model reads {name} as {kind}s, and it has {cause}: {listing(texts, limit=4)}."
        )
    warnings.warn(
        f"{listing(texts, limit=4)} in {name} cannot be read as a {kind}, and counts as missing. "
        f"To choose how the column is read, name it in encode=TableEncoder(kinds=...).",
        stacklevel=2,
    )
