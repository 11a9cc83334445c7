"""Columns with more values than can be one-hot encoded: ids, names, dirty categories and text."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from itertools import chain
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.utils.extmath import randomized_svd

from skestim.inputs.schema import Ids
from skestim.tables.columns import Category, Column
from skestim.tables.table import RawColumn, Table

# Chinese characters and emoji are words by themselves.
SIGNS = "\u2600-\u27bf\u3400-\u9fff\U0001f300-\U0001faff"
# The vowel signs of Indian scripts and of Thai are parts of words, though they are not letters.
SYLLABLES = "\u0900-\u0963\u0966-\u0eff"
WORD = re.compile(rf"[{SIGNS}]|(?:[^\W_{SIGNS}]|[{SYLLABLES}])+")
_MAX_WORDS, _MAX_PIECES = 3072, 1024
_MIN_ROWS = 3
_MAX_TEXTS = 20_000
_N_TOPICS, _MAX_SLOTS = 24, 64
# All topics together vary about as much as one number does.
_VARIANCE = 0.5


def _grams_of(word: str) -> set[str]:
    """Return a word and each three of its characters in a row, with spaces at the word's ends."""
    padded = f" {word} "
    return {padded, *(padded[start : start + 3] for start in range(len(word)))}


def _presence(texts: Sequence[str | None], places: dict[str, int]) -> sparse.csr_array:
    """Return which of the grams each text holds."""
    by_word: dict[str, list[int]] = {}
    rows = []
    for text in texts:
        words = WORD.findall(text or "")
        for word in words:
            if word not in by_word:
                by_word[word] = [places[gram] for gram in _grams_of(word) if gram in places]
        rows.append(np.array(sorted({*chain.from_iterable(map(by_word.__getitem__, words))}), "i4"))
    starts = np.cumsum([0, *map(len, rows)])
    values = np.ones(starts[-1], np.float32), np.concatenate(rows), starts
    return sparse.csr_array(values, shape=(len(texts), len(places)))


@dataclass(frozen=True, eq=False)
class Grams:
    """Turns a text into a few *topics*, and into the ids of its rarest known words.

    The topics are the leading singular vectors of TF-IDF, so texts that are spelt alike are near.

    Attributes
    ----------
    grams : tuple of str
        The words, most frequent first, and then the pieces.
    word_counts : ndarray
        How many rows had each word.
    idf, loadings, centre : ndarray
        The weight of each gram, its part in each topic, and the topics' means.
    n_slots : int
        How many ids of words a text gets.
    """

    grams: tuple[str, ...]
    word_counts: np.ndarray
    idf: np.ndarray
    loadings: np.ndarray
    centre: np.ndarray
    n_slots: int

    @classmethod
    def fit(cls, tally: Counter[str | None]) -> Self | None:
        """Learn from distinct texts and their counts. Return `None` if they share no gram."""
        texts = sorted(text for text in tally if text)
        texts = texts[:: len(texts) // _MAX_TEXTS + 1]
        n_texts, n_rows = Counter[str](), Counter[str]()
        for text in texts:
            found = set().union(*map(_grams_of, set(WORD.findall(text))))
            n_texts.update(found)
            n_rows.update(found if tally[text] == 1 else dict.fromkeys(found, tally[text]))
        shared = [gram for gram, n in n_texts.items() if n > 1 and n_rows[gram] >= _MIN_ROWS]
        shared.sort(key=lambda gram: (-n_rows[gram], gram))
        words = [gram for gram in shared if gram[0] == gram[-1] == " "][:_MAX_WORDS]
        pieces = [gram for gram in shared if not gram[0] == gram[-1] == " "][:_MAX_PIECES]
        if not (grams := (*words, *pieces)):
            return None

        counts = np.array([tally[text] for text in texts])
        presence = _presence(texts, {gram: place for place, gram in enumerate(grams)})
        idf = 1 + np.log(len(texts) / np.array([n_texts[gram] for gram in grams]))
        rows = sparse.diags_array(1 / _lengths(presence, idf)) @ presence @ sparse.diags_array(idf)
        weighted = sparse.diags_array(counts**0.25) @ rows  # Frequent texts get a little more say.
        axes = randomized_svd(weighted, min(_N_TOPICS, *rows.shape), n_iter=4, random_state=0)[2].T
        centre = np.average(topics := rows @ axes, axis=0, weights=counts)
        variance = np.average(np.square(topics - centre).sum(axis=1), weights=counts)
        gain = np.sqrt(_VARIANCE / max(variance, 1e-2))
        n_words = presence[:, : len(words)].sum(axis=1)
        return cls(
            grams,
            np.array([n_rows[word] for word in words], np.int64),
            idf.astype(np.float32),
            np.ascontiguousarray(gain * idf[:, None] * axes, np.float32),
            (gain * centre).astype(np.float32),
            int(min(np.ceil(np.quantile(n_words, 0.99)), _MAX_SLOTS)),
        )

    @cached_property
    def _places(self) -> dict[str, int]:
        return {gram: place for place, gram in enumerate(self.grams)}

    def describe(self, texts: Sequence[str | None]) -> tuple[np.ndarray, np.ndarray]:
        """Return each text's topics and ids side by side, and whether it has any known gram."""
        presence = _presence(texts, self._places)
        topics = presence @ self.loadings / _lengths(presence, self.idf)[:, None] - self.centre
        is_word = presence.indices < len(self.word_counts)
        rows = np.repeat(np.arange(len(texts)), np.diff(presence.indptr))[is_word]
        slots = np.searchsorted(rows, rows, side="right") - np.arange(len(rows)) - 1
        ids, fits = np.zeros((len(texts), self.n_slots), np.float32), slots < self.n_slots
        ids[rows[fits], slots[fits]] = presence.indices[is_word][fits] + 1
        return np.hstack([topics, ids]), np.diff(presence.indptr) > 0

    def __getstate__(self) -> dict[str, Any]:
        return {entry.name: getattr(self, entry.name) for entry in fields(self)}


def _lengths(presence: sparse.csr_array, idf: np.ndarray) -> np.ndarray:
    return np.asarray(np.sqrt(np.maximum(presence @ np.square(idf), 1)))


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
    def frequencies(self) -> np.ndarray:
        """By id: from 0 for a level that was seen at most once, to 2 for the commonest."""
        logarithms = np.log(np.append(1, self.counts))
        return np.asarray(2 * logarithms / max(logarithms.max(), 1))

    def parts(self) -> list[str]:
        """Name the features."""
        levels, grams = self.category.levels[: self.n_hot], self.grams
        names = [" is missing" if level is None else f"={level}" for level in levels]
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
            groups.append(Ids(start + self.n_hot + 1, 1, np.append(0, self.counts)))
        if grams is not None and grams.n_slots:
            first = start + len(self.parts()) - grams.n_slots
            groups.append(Ids(first, grams.n_slots, np.append(0, grams.word_counts)))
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
