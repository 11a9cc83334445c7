"""Count the levels of a category, and settle which spellings are one level."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from skestim.privacy import FEW_LEVELS, Level, hidden
from skestim.tables.cells import MISSING, Cells, category_key, synonyms, verbatim
from skestim.tables.columns import Category
from skestim.tables.numbers import integer_dtype
from skestim.tables.table import RawColumn


@dataclass(frozen=True)
class Levels:
    """The rows of each level, and the levels that are matched letter for letter."""

    counts: Counter[str | None]
    exact: set[str]
    dtype: str | None

    @classmethod
    def of(cls, raw: RawColumn, by_value: np.ndarray, *, is_earlier: bool = False) -> Self:
        """Count them, given the rows that have each of the column's cells."""
        keys = [category_key(text) for text in raw.cells().texts]
        if not is_earlier:
            for index, mark in _marks_that_are_levels(raw, by_value).items():
                keys[index] = mark
        exact = _exact_levels(raw, keys, by_value, is_earlier)
        counts: Counter[str | None] = Counter()
        for index, (key, count) in enumerate(zip(keys, by_value.tolist(), strict=True)):
            if count:
                level = exact.get(index, key)
                counts[level] = counts.get(level, 0) + count
        if not isinstance(raw.array, pd.Categorical):
            for form, level in synonyms(counts).items():
                if form != level and form in counts:
                    counts[level] += counts.pop(form)
        return cls(counts, set(exact.values()), integer_dtype(raw.array))

    def common(self) -> list[str | None]:
        """Return the levels that are worth keeping, commonest first."""
        counts = self.counts
        # One of many that occurs once could only be memorised.
        common = [level for level in counts if counts[level] > 1 or len(counts) <= FEW_LEVELS]
        return sorted(common, key=lambda level: (-counts[level], level or ""))

    def stored(self, levels: Sequence[str | None], *, are_many: bool) -> tuple[Level, ...]:
        """Return levels as a model may keep them."""
        if not are_many:
            return tuple(levels)
        return tuple(x if x in MISSING else hidden(x, self.counts[x]) for x in levels)

    def category(self, levels: Sequence[str | None]) -> Category:
        """Return the column that keeps these levels."""
        counts, are_many = self.counts, len(self.counts) > FEW_LEVELS
        n_rows, n_missing = counts.total(), counts[None]
        n_known = sum(counts[level] for level in levels if level is not None)
        return Category(
            self.stored(levels, are_many=are_many),
            n_rare=len(counts) - len(levels),
            exact=self.stored(sorted(self.exact.intersection(levels)), are_many=are_many),
            rare_share=1 - n_known / (n_rows - n_missing) if n_rows > n_missing else 0.0,
            missing_share=n_missing / n_rows,
            hides_rare=True,
            dtype=self.dtype,
        )


def _marks_that_are_levels(raw: RawColumn, counts: np.ndarray) -> dict[int, str]:
    """Return, by position, the marks such as "None" that do not stand for a missing value.

    These are declared, or they recur in a column that also marks missing values in another way.
    """
    cells, n_rows = raw.cells(), Counter[str | None]()
    marks = {i: cells.mark(i) for i in np.flatnonzero(counts).tolist() if cells.texts[i] is None}
    for index, mark in marks.items():
        n_rows[mark] += counts[index]
    recurring = {mark for mark, n in n_rows.items() if n > 1 or mark is None}
    is_declared = isinstance(raw.array, pd.Categorical)
    levels = n_rows if is_declared else recurring if len(recurring) > 1 else ()
    return {index: mark for index, mark in marks.items() if mark is not None and mark in levels}


def _exact_levels(
    raw: RawColumn, keys: list[str | None], counts: np.ndarray, is_earlier: bool
) -> dict[int, str]:
    """Return, by position, the values that must stay apart although they share a key.

    These are declared categories, and codes such as ``"038.1"`` and ``"038.10"``, or ``"071"``
    and ``"0071"``.
    """
    cells, spellings = raw.cells(), defaultdict[str | None, set[str | None]](set)
    used = np.flatnonzero(counts).tolist()
    if isinstance(raw.array, pd.Categorical):
        declared = Cells(raw.array.categories.array, raw)
        for index, (value, text) in enumerate(zip(declared.values, declared.texts, strict=True)):
            if value is not None:
                mark = None if is_earlier else declared.mark(index)
                spellings[category_key(text) or mark].add(verbatim(value))
        if any(cells.values[index] is None for index in used):
            spellings[None].add(None)
        used = [index for index in used if cells.values[index] is not None]
    else:
        used = [i for i in used if _is_code(cells.values[i], keys[i], is_earlier)]
        for index in used:
            spellings[keys[index]].add(verbatim(cells.values[index]))
    texts = {i: verbatim(cells.values[i]) for i in used if len(spellings[keys[i]]) > 1}
    return {index: text for index, text in texts.items() if text}


def _is_code(value: object, key: str | None, is_earlier: bool) -> bool:
    if not isinstance(value, str) or key is None:
        return False
    if "." in key:
        return key.replace(".", "", 1).isdigit()
    return not is_earlier and value.isascii() and value.strip().isdigit()
