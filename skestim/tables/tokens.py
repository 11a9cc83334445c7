"""`TokenEncoder`."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from skestim.checks import check_count
from skestim.inputs.frames import as_frame
from skestim.layers import UNKNOWN
from skestim.storage import Stored
from skestim.tables.words import combining_marks


class TokenEncoder(Stored, TransformerMixin, BaseEstimator):
    """Turn texts, or lists of tokens, into sequences of ids.

    Id 0 is kept for padding and id 1 for unknown tokens. The others go by frequency. A list of
    tokens gives exactly one id for each, so that tags stay aligned.

    Parameters
    ----------
    tokenizer : callable, optional
        From a text to a list of tokens. By default words and punctuation marks are tokens.
    lowercase : bool, default=True
    min_count : int, default=1
        Rarer tokens are unknown.
    max_tokens : int, optional
        The largest number of ids, the two reserved ones included.
    max_length : int, optional
        Cut longer sequences to this length.

    Attributes
    ----------
    vocabulary_ : dict
        The id of each token.
    n_tokens_ : int
        The number of ids.

    Examples
    --------
    >>> from skestim import TokenEncoder
    >>> encoder = TokenEncoder().fit(["A good film.", "A bad film."])
    >>> encoder.transform(["A long film"])[0].tolist()
    [3, 1, 4]
    """

    _keeps_marks = False  # Before format 3, a word ended at a combining mark.

    def __init__(
        self,
        *,
        tokenizer: Callable[[str], Sequence[str]] | None = None,
        lowercase: bool = True,
        min_count: int = 1,
        max_tokens: int | None = None,
        max_length: int | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.lowercase = lowercase
        self.min_count = min_count
        self.max_tokens = max_tokens
        self.max_length = max_length

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn the vocabulary.

        Parameters
        ----------
        X : sequence of str, or of lists of str
            Or a table of one such column. A missing text is an empty one.
        y : ignored

        Returns
        -------
        self
        """
        min_count = check_count("min_count", self.min_count)
        self._keeps_marks = True
        counts = Counter(token for tokens in self._tokenised(X) for token in tokens)
        kept = [token for token, count in counts.items() if count >= min_count]
        if not kept:
            raise ValueError(f"X has no token that occurs {min_count} times or more.")
        kept.sort(key=lambda token: (-counts[token], token))
        if self.max_tokens is not None:
            del kept[check_count("max_tokens", self.max_tokens, minimum=3) - UNKNOWN - 1 :]
        self.vocabulary_ = {token: index for index, token in enumerate(kept, UNKNOWN + 1)}
        self.n_tokens_ = len(kept) + UNKNOWN + 1
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Return the ids, as an array that holds an int64 array for each row."""
        check_is_fitted(self)
        rows = (
            np.array([self.vocabulary_.get(token, UNKNOWN) for token in tokens], np.int64)
            for tokens in self._tokenised(X)
        )
        return np.fromiter(rows, dtype=object)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string, tags.input_tags.two_d_array = True, False
        return tags

    def _tokenised(self, X: Any) -> Iterator[list[str]]:
        limit = None if self.max_length is None else check_count("max_length", self.max_length)
        letter = rf"[\w{combining_marks()}]" if self._keeps_marks else r"\w"
        word_or_sign = re.compile(rf"{letter}+(?:'{letter}+)*|[^\w\s]")
        for index, row in enumerate(_rows(X)):
            if isinstance(row, str):
                row = (self.tokenizer or word_or_sign.findall)(row)
            elif pd.api.types.is_scalar(row) and pd.isna(row):
                row = []
            if not np.iterable(row) or not all(isinstance(token, str) for token in row):
                raise ValueError(
                    f"Row {index} of X is neither a text nor a list of tokens: {row!r}."
                )
            yield [token.lower() if self.lowercase else str(token) for token in list(row)[:limit]]


def _rows(X: Any) -> Any:
    if isinstance(X, str):
        raise ValueError("X is a single text. Pass a list of texts.")
    frame = as_frame(X, "X")
    if frame is None:
        return X.to_pylist() if hasattr(X, "to_pylist") else X
    if frame.shape[1] != 1:
        raise ValueError(f"TokenEncoder takes one column of texts, and X has {frame.shape[1]}.")
    return frame.iloc[:, 0]
