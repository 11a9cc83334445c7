"""What a model keeps in place of values that only a few rows have: hashes and rounded numbers."""

from collections.abc import Callable

import numpy as np
from sklearn.utils import murmurhash3_32

FEW_ROWS = 10  # What fewer rows have may be one person's.
FEW_LEVELS = 12  # Unless the column has no more values than this.
# These say nothing of anyone, and are matched with their synonyms.
_IMPERSONAL = ("yes", "no", "1", "0")
_KEPT_BITS = 9

Level = str | int | None
"""A level of a category: its text, the `text_hash` of that, or `None` for a missing value."""


def _hash(data: bytes) -> int:
    # Stored models and ONNX files know values by this, so it must never change.
    return int(murmurhash3_32(data, 0)) * 2**32 + int(murmurhash3_32(data, 1, positive=True))


def text_hash(text: str) -> int:
    """Return a hash that fits an int64."""
    return _hash(text.encode(errors="surrogatepass"))


def number_hashes(values: np.ndarray) -> np.ndarray:
    """Return the hash of each number, as a float64. Minus zero counts as zero."""
    distinct, codes = np.unique(values.astype("<f8") + 0.0, return_inverse=True)
    data = distinct.tobytes()
    hashes = [_hash(data[start : start + 8]) for start in range(0, len(data), 8)]
    return np.array(hashes, np.int64)[codes].reshape(values.shape)


def hidden(level: Level, n_rows: int = 0) -> Level:
    """Return the hash of a level that few rows have, and any other level as it is."""
    is_personal = isinstance(level, str) and n_rows < FEW_ROWS and level not in _IMPERSONAL
    return text_hash(str(level)) if is_personal else level


def coarse(
    values: np.ndarray, rounding: Callable[[np.ndarray], np.ndarray] = np.round
) -> np.ndarray:
    """Round numbers to about three significant digits."""
    fractions, exponents = np.frexp(values)
    return np.asarray(np.ldexp(rounding(np.ldexp(fractions, _KEPT_BITS)), exponents - _KEPT_BITS))
