"""Features of a text in a table: a few topics, and the ids of its words and pairs of words."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.utils.extmath import randomized_svd

from skestim.privacy import text_hash
from skestim.tables.words import EARLIER_MARKS, combining_marks, word_pattern

# The most words and pairs that get an id, and the most ids of one text.
_MAX_WORDS, _MAX_SLOTS = 30_000, 1024
_EARLIER_MAX_WORDS, _EARLIER_MAX_SLOTS = 3072, 64
# Only this many of the commonest words and pieces make up the topics.
_TOPIC_WORDS, _MAX_PIECES, _N_TOPICS = 3072, 1024, 24
_MIN_ROWS, _EARLIER_MIN_ROWS = 2, 3
STEM = 4  # The first letters of a word count as a word too, which its other forms share.
_MAX_TEXTS = 20_000
MAX_PAIRED_WORDS = 64  # Pairs tell most in short texts, and would double the ids of a long one.
# All topics together vary about as much as one number does.
_VARIANCE = 0.5


def _grams_of(text: str | None, is_earlier: bool, by_word: dict[str, set[str]]) -> set[str]:
    """Return a text's words, stems, pairs and pieces of three letters. Spaces mark word ends."""
    words = word_pattern(EARLIER_MARKS if is_earlier else combining_marks()).findall(text or "")
    for word in set(words).difference(by_word):
        padded = f" {word} "
        by_word[word] = {padded, *(padded[start : start + 3] for start in range(len(word)))}
        if len(word) >= STEM and not is_earlier:
            by_word[word].add(f" {word[:STEM]}- ")
    pairs = () if is_earlier else pairwise(words[:MAX_PAIRED_WORDS])
    return {f" {first} {second} " for first, second in pairs}.union(*map(by_word.get, set(words)))  # type: ignore[arg-type]


def _is_word(gram: str) -> bool:
    return gram[0] == gram[-1] == " "


def _shared(
    texts: list[str], tally: Counter[str | None], is_earlier: bool
) -> tuple[Counter[str], Counter[str]]:
    """Count the texts and the rows that have each gram. Keep those that recur, commonest first."""
    n_texts, n_rows, by_word = Counter[str](), Counter[str](), dict[str, set[str]]()
    for text in texts:
        found = _grams_of(text, is_earlier, by_word)
        n_texts.update(found)
        n_rows.update(found if tally[text] == 1 else dict.fromkeys(found, tally[text]))
    min_rows = _EARLIER_MIN_ROWS if is_earlier else _MIN_ROWS
    shared = [gram for gram, n in n_texts.items() if n > 1 and n_rows[gram] >= min_rows]
    shared.sort(key=lambda gram: (-n_rows[gram], gram))
    return n_texts, Counter({gram: n_rows[gram] for gram in shared})


def _sampled(tally: Counter[str | None]) -> list[str]:
    texts = sorted(text for text in tally if text)
    return texts[:: len(texts) // _MAX_TEXTS + 1]


def _presence(
    texts: Sequence[str | None], places: dict[int, int], is_earlier: bool
) -> sparse.csr_array:
    """Return which of the grams each text holds, given their places by hash."""
    known, by_word, rows = dict[str, int](), dict[str, set[str]](), []
    for text in texts:
        grams = _grams_of(text, is_earlier, by_word)
        known.update((gram, places.get(text_hash(gram), -1)) for gram in grams.difference(known))
        found = np.sort(np.fromiter(map(known.__getitem__, grams), np.int32, len(grams)))
        rows.append(found[found >= 0])
    starts = np.cumsum([0, *map(len, rows)])
    values = np.ones(starts[-1], np.float32), np.concatenate(rows), starts
    return sparse.csr_array(values, shape=(len(texts), len(places)))


@dataclass(frozen=True, eq=False)
class Grams:
    """Turns a text into a few *topics*, and into the ids of its rarest known words and pairs.

    The topics are the leading singular vectors of TF-IDF, so texts that are spelt alike are near.

    Attributes
    ----------
    grams : ndarray
        The hashes of the words and pairs, most frequent first, and then of the pieces.
    word_counts : ndarray
        How many rows had each word or pair.
    idf, loadings, centre : ndarray
        The weight of each gram, the part in each topic of those with some, and the topics' means.
    n_slots : int
        How many ids a text gets.
    is_earlier : bool
        Whether words are found as they were before format 3.
    """

    grams: np.ndarray
    word_counts: np.ndarray
    idf: np.ndarray
    loadings: np.ndarray
    centre: np.ndarray
    n_slots: int
    is_earlier: bool = True

    @classmethod
    def fit(cls, tally: Counter[str | None], *, is_earlier: bool) -> Self | None:
        """Learn from distinct texts and their counts. Return `None` if they share no gram."""
        texts = _sampled(tally)
        n_texts, n_rows = _shared(texts, tally, is_earlier)
        words = list(filter(_is_word, n_rows))[: _EARLIER_MAX_WORDS if is_earlier else _MAX_WORDS]
        pieces = [gram for gram in n_rows if not _is_word(gram)][:_MAX_PIECES]
        if not (grams := (*words, *pieces)):
            return None

        hashes = np.array(list(map(text_hash, grams)), np.int64)
        presence = _presence(texts, _by_hash(hashes), is_earlier)
        idf = 1 + np.log(len(texts) / np.array([n_texts[gram] for gram in grams]))
        idf[_TOPIC_WORDS : len(words)] = 0
        counts, used = np.array([tally[text] for text in texts]), idf > 0
        loadings, centre = _topics(presence[:, used], idf[used], counts)
        n_words = presence[:, : len(words)].sum(axis=1)
        max_slots = _EARLIER_MAX_SLOTS if is_earlier else _MAX_SLOTS
        return cls(
            hashes,
            np.array([n_rows[word] for word in words], np.int64),
            idf.astype(np.float32),
            np.ascontiguousarray(loadings, np.float32),
            centre.astype(np.float32),
            int(min(np.ceil(np.quantile(n_words, 0.99)), max_slots)),
            is_earlier,
        )

    def with_words_of(self, tally: Counter[str | None]) -> Self:
        """Give ids to the new words of more texts. The topics stay as they are."""
        n_rows = _shared(_sampled(tally), tally, self.is_earlier)[1]
        n_words = len(self.word_counts)
        words = [x for x in filter(_is_word, n_rows) if text_hash(x) not in self._places]
        if not self.n_slots or not (words := words[: max(_MAX_WORDS - n_words, 0)]):
            return self
        return replace(
            self,
            grams=np.insert(self.grams, n_words, list(map(text_hash, words))),
            word_counts=np.append(self.word_counts, [n_rows[word] for word in words]),
            idf=np.insert(self.idf, n_words, np.zeros(len(words))),
        )

    @cached_property
    def _places(self) -> dict[int, int]:
        return _by_hash(self.grams)

    @cached_property
    def _all_loadings(self) -> np.ndarray:
        loadings = np.zeros((len(self.grams), len(self.centre)), np.float32)
        loadings[self.idf > 0] = self.loadings
        return loadings

    def describe(self, texts: Sequence[str | None]) -> tuple[np.ndarray, np.ndarray]:
        """Return each text's topics and ids side by side, and whether it has any known gram."""
        presence = _presence(texts, self._places, self.is_earlier)
        topics = presence @ self._all_loadings / _lengths(presence, self.idf)[:, None] - self.centre
        is_word = presence.indices < len(self.word_counts)
        rows = np.repeat(np.arange(len(texts)), np.diff(presence.indptr))[is_word]
        slots = np.searchsorted(rows, rows, side="right") - np.arange(len(rows)) - 1
        ids, fits = np.zeros((len(texts), self.n_slots), np.float32), slots < self.n_slots
        ids[rows[fits], slots[fits]] = presence.indices[is_word][fits] + 1
        return np.hstack([topics, ids]), np.diff(presence.indptr) > 0

    def __getstate__(self) -> dict[str, Any]:
        return {entry.name: getattr(self, entry.name) for entry in fields(self)}


def _by_hash(hashes: np.ndarray) -> dict[int, int]:
    return {gram: place for place, gram in enumerate(hashes.tolist())}


def _topics(
    presence: sparse.csr_array, idf: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each gram's part in each topic, and the topics' means."""
    rows = sparse.diags_array(1 / _lengths(presence, idf)) @ presence @ sparse.diags_array(idf)
    weighted = sparse.diags_array(counts**0.25) @ rows  # Frequent texts get a little more say.
    axes = randomized_svd(weighted, min(_N_TOPICS, *rows.shape), n_iter=4, random_state=0)[2].T
    centre = np.average(topics := rows @ axes, axis=0, weights=counts)
    variance = np.average(np.square(topics - centre).sum(axis=1), weights=counts)
    gain = np.sqrt(_VARIANCE / max(variance, 1e-2))
    return gain * idf[:, None] * axes, gain * centre


def _lengths(presence: sparse.csr_array, idf: np.ndarray) -> np.ndarray:
    return np.asarray(np.sqrt(np.maximum(presence @ np.square(idf), 1)))
