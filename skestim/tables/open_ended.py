"""Columns with more values than can be one-hot encoded: ids, names, dirty categories and text."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from skestim.inputs.schema import Ids
from skestim.tables.columns import Category, Column
from skestim.tables.grams import Grams
from skestim.tables.table import RawColumn, Table


@dataclass(frozen=True)
class OpenEnded(Column):
    """A column that the default network gets in several forms.

    The first `n_hot` levels of its `category` are one-hot encoded. Then come the logarithm of the
    level's count and its id, if there are further levels; and what `grams` makes of the text.
    """

    category: Category
    n_hot: int
    counts: np.ndarray = field(repr=False)
    grams: Grams | None = field(repr=False)
    may_cross: bool = False  # As in `Ids`. Networks from before format 3 have no crosses.
    kind = "category"

    def describe(self) -> str:
        n_levels, n_rare = len(self.category.levels), self.category.n_rare
        if self.grams is None:
            return self.category.describe()
        return f"{n_levels} levels and {n_rare} rare ones, also read as text"

    @property
    def has_ids(self) -> bool:
        return len(self.category.levels) > self.n_hot

    @property
    def n_level_features(self) -> int:
        return self.n_hot + 2 * self.has_ids

    @property
    def frequencies(self) -> np.ndarray:
        """By id: from 0 for a level that was seen at most once, to 2 for the commonest."""
        logarithms = np.log(np.append(1, self.counts))
        return np.asarray(2 * logarithms / max(logarithms.max(), 1))

    def parts(self) -> list[str]:
        """Name the features."""
        names, grams = self.category.names(self.n_hot), self.grams
        if self.has_ids:
            names += [" frequency", " id"]
        if grams is not None:
            names += [f" topic {index}" for index in range(len(grams.centre))]
            names += [f" word {index}" for index in range(grams.n_slots)]
        return names

    def groups(self, start: int) -> list[Ids]:
        """Describe the features that are ids, if the first feature is at `start`."""
        groups, grams = [], self.grams
        if self.has_ids:
            counts = np.append(0, self.counts)
            groups.append(Ids(start + self.n_hot + 1, 1, counts, may_cross=self.may_cross))
        if grams is not None and grams.n_slots:
            first = start + len(self.parts()) - grams.n_slots
            counts = np.append(0, grams.word_counts)
            groups.append(Ids(first, grams.n_slots, counts, is_text=self.kind == "text"))
        return groups

    def read(self, raw: RawColumn) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """Return each row's place among the distinct values, and their ids and text features."""
        cells, described = raw.cells(), None
        places = is_known = np.array(self.category.places(cells))
        if self.grams is not None:
            described, has_grams = self.grams.describe(cells.texts)
            has_grams &= places < 0
            is_known = np.where(has_grams, len(self.category.levels), places)
        # Every text may be new, but few have no known piece.
        self.category.check_known(cells, is_known, raw, 1 if self.grams is None else 0.25)
        return cells.codes, places + 1, described


@dataclass(frozen=True)
class Text(OpenEnded):
    """Free text. Any texts that recur are levels too."""

    kind = "text"

    def describe(self) -> str:
        assert self.grams is not None
        return f"{len(self.grams.word_counts)} words and pairs of words"


class OpenEndedBlock:
    """The features of all columns that are `OpenEnded`."""

    def __init__(self, columns: list[Column]) -> None:
        self._columns = {i: c for i, c in enumerate(columns) if isinstance(c, OpenEnded)}
        self._widths = [len(column.parts()) for column in self._columns.values()]
        self._frequencies = {index: column.frequencies for index, column in self._columns.items()}
        self.sources, self.width = list(self._columns), sum(self._widths)

    def names(self, titles: list[str]) -> list[str]:
        return [f"{titles[i]}{part}" for i, c in self._columns.items() for part in c.parts()]

    def origins(self) -> np.ndarray:
        return np.repeat(self.sources, self._widths)

    def groups(self, start: int) -> list[Ids]:
        starts = np.cumsum([start, *self._widths]).tolist()
        pairs = zip(self._columns.values(), starts, strict=False)
        return [group for column, first in pairs for group in column.groups(first)]

    def write(self, out: np.ndarray, table: Table, places: Sequence[int]) -> None:
        start = 0
        for (index, column), width in zip(self._columns.items(), self._widths, strict=True):
            block = out[:, start : start + width]
            start += width
            codes, ids, described = table.raw[places[index]].read(column)
            ids, n_hot = ids[codes], column.n_hot
            block[:, :n_hot] = ids[:, None] == np.arange(1, n_hot + 1)
            if column.has_ids:
                block[:, n_hot], block[:, n_hot + 1] = self._frequencies[index][ids], ids
            if described is not None:
                block[:, width - described.shape[1] :] = described[codes]
