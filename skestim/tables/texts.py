"""Recognise a column of texts, and turn it into a sparse matrix of n-grams."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.preprocessing import normalize

from skestim.inputs.nested import Tree
from skestim.inputs.parts import Dense
from skestim.tables.words import combining_marks

_SAMPLED_TEXTS = 1000


@dataclass(frozen=True, eq=False)
class Texts(Dense):
    """X of one dimension, as an object array of strings and missing values."""


def read_texts(X: Any, name: str) -> Texts | None:
    """Read a list, array or series of texts. Return `None` for anything else."""
    if isinstance(X, Texts):
        return X
    if isinstance(X, str):
        raise ValueError(f"{name} is a single text. Pass a list of texts, even of only one.")
    if not isinstance(X, list | tuple):
        if not _is_vector(X):
            return None
        X = np.asarray(X)
    # Only the start is looked at, so that numbers and sequences cost nothing here.
    first = next((cell for cell in X if not _is_missing(cell)), "")
    if not len(X) or not isinstance(first, str):
        return None
    # As objects: an array of strings would make each text as long as the longest.
    return Texts(name, np.fromiter(X, object, len(X)))


def holds_texts(features: Tree) -> bool:
    """Tell whether X is a column of texts, and not of numbers, dates or a few categories."""
    if not isinstance(features, Dense) or not (isinstance(features, Texts) or _is_column(features)):
        return False
    cells = cells_of(features)
    sample = [c for c in cells[:: 1 + len(cells) // _SAMPLED_TEXTS] if not _is_missing(c)]
    texts = pd.Series([cell for cell in sample if isinstance(cell, str)], dtype=object)
    if isinstance(features, Texts):
        return bool(pd.to_numeric(texts, errors="coerce").isna().any())
    if len(texts) <= len(sample) / 2:
        return False
    distinct = texts.drop_duplicates()
    # Words have no digits, so that "5 May 2020" and "12 kg" have one each.
    n_words = np.mean([sum(map(_is_word, text.split())) for text in distinct])
    # Chinese, Japanese and Thai are written without spaces.
    is_unspaced = distinct.str.contains("[\u0e00-\u0e7f\u3040-\u9fff]{5}").mean() > 0.5
    is_varied = len(distinct) > len(texts) / 2  # Phrases that mostly repeat are categories.
    return bool(is_varied and (n_words > 1.5 or is_unspaced) and not _are_dates(distinct))


def cells_of(part: Dense) -> np.ndarray:
    """Return the cells of a part that has one column or one dimension."""
    cells = part.values if part.frame is None else part.frame.iloc[:, 0]
    return np.asarray(cells, dtype=object).reshape(len(part))


def as_strings(cells: Iterable[Any], name: str) -> list[str]:
    """Return a text for each cell. A missing one is empty, and a number is written out."""
    texts = []
    for row, cell in enumerate(cells):
        if not isinstance(cell, str | int | float | np.number) and not _is_missing(cell):
            raise ValueError(f"Row {row} of {name} is not a text, but {cell!r:.80}.")
        text = cell if isinstance(cell, str) else "" if _is_missing(cell) else str(cell)
        texts.append(text if text.isascii() else text.encode(errors="replace").decode())
    return texts


def _is_vector(X: Any) -> bool:
    if hasattr(X, "null_count") and hasattr(X, "type"):  # An Arrow array has no shape.
        return True
    if hasattr(X, "__torch_function__"):  # A tensor holds no text, and may be on a GPU.
        return False
    return hasattr(X, "__array__") and len(getattr(X, "shape", ())) == 1


def _is_column(part: Dense) -> bool:
    if part.shape != (1,):
        return False
    if part.frame is None:
        return not part.is_numeric
    dtype = part.frame.dtypes.iloc[0]
    return dtype.kind in "OU" and not isinstance(dtype, pd.CategoricalDtype)


def _is_missing(cell: Any) -> bool:
    return not isinstance(cell, str) and pd.api.types.is_scalar(cell) and bool(pd.isna(cell))


def _is_word(token: str) -> bool:
    return any(map(str.isalpha, token)) and not any(map(str.isdigit, token))


def _are_dates(texts: pd.Series) -> bool:
    dates = pd.to_datetime(texts[:50], errors="coerce", format="mixed", utc=True)
    return bool(dates.notna().mean() > 0.5)


# Characters tell most in short texts, and a long one has many times as many as it has words.
_MAX_CHARACTERS = 300
# Among more n-grams than this, those of a single text are left out.
_FEW_NGRAMS = 30_000
_MAX_NGRAMS = 1 << 18
_SPARE_COLUMNS = 1 << 15

# Stored models know n-grams by these hashes, so the settings must never change.
_HASHING = {"n_features": 2**31 - 1, "alternate_sign": False, "norm": None, "dtype": np.float32}
_CHARACTERS = HashingVectorizer(analyzer="char_wb", ngram_range=(2, 4), **_HASHING)


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """The n-grams of one kind. Only their hashes are kept, and so no piece of a text.

    Attributes
    ----------
    hashes : ndarray
        In order, one for each column.
    idf : ndarray
        The weight of each column. If there are more than hashes, new n-grams share the others.
    """

    hashes: np.ndarray
    idf: np.ndarray

    @classmethod
    def of(cls, counts: sparse.csr_matrix, n_spare: int) -> Self:
        hashes, n_texts = np.unique(counts.indices, return_counts=True)
        kept = np.argsort(-n_texts, kind="stable")[:_MAX_NGRAMS]
        min_texts = 2 if len(hashes) > _FEW_NGRAMS else 1
        kept = np.sort(kept[n_texts[kept] >= min_texts])
        idf = 1 + np.log((1 + counts.shape[0]) / (1 + np.append(n_texts[kept], np.ones(n_spare))))
        return cls(hashes[kept], idf.astype(np.float32))

    def weigh(self, counts: sparse.csr_matrix) -> sparse.csr_array:
        """Return TF-IDF in rows of length 1, from counts by hash."""
        n_known, hashes = len(self.hashes), counts.indices
        if not (n_columns := len(self.idf)):
            return sparse.csr_array((counts.shape[0], 0), dtype=np.float32)
        columns = np.searchsorted(self.hashes, hashes).astype(hashes.dtype)
        is_new = np.append(self.hashes, -1)[columns] != hashes
        values = 1 + np.log(counts.data)
        if n_spare := n_columns - n_known:
            columns[is_new] = n_known + hashes[is_new] % n_spare
        else:
            columns[is_new] = values[is_new] = 0
        values *= self.idf[columns]
        matrix = sparse.csr_array((values, columns, counts.indptr), (counts.shape[0], n_columns))
        matrix.eliminate_zeros()
        matrix.sum_duplicates()
        return normalize(matrix, copy=False)


@dataclass(frozen=True, eq=False)
class NgramEncoder:
    """TF-IDF of words and pairs of words, beside that of two to four characters within words.

    Unless it `keeps_marks`, a word ends at a combining mark, as it did before format 3.
    """

    words: Vocabulary
    characters: Vocabulary
    keeps_marks: bool = False

    @classmethod
    def fit(cls, texts: Sequence[str], *, expects_more: bool, keeps_marks: bool) -> Self:
        """Learn the n-grams. If it `expects_more` texts to train on, it keeps room for theirs."""
        n_spare = _SPARE_COLUMNS if expects_more else 0
        words, characters = (Vocabulary.of(x, n_spare) for x in _counts(texts, keeps_marks))
        return cls(words, characters, keeps_marks)

    def transform(self, texts: Sequence[str]) -> sparse.csr_array:
        """Return a row for each text."""
        counts = _counts(texts, self.keeps_marks)
        blocks = map(Vocabulary.weigh, (self.words, self.characters), counts)
        return sparse.hstack(list(blocks), format="csr")


def _counts(texts: Sequence[str], keeps_marks: bool) -> Iterator[sparse.csr_matrix]:
    pattern = rf"[\w{combining_marks() if keeps_marks else ''}]+|[^\w\s]"
    yield HashingVectorizer(ngram_range=(1, 2), token_pattern=pattern, **_HASHING).transform(texts)
    yield _CHARACTERS.transform(text[:_MAX_CHARACTERS] for text in texts)
