"""Warn when a column, or most of it, does not reach the model."""

import warnings
from collections.abc import Iterable

import numpy as np
from scipy.special import bdtrc

from skestim.checks import listing
from skestim.tables.cells import Cells, verbatim
from skestim.tables.numbers import parse_quantities

MANY_ROWS = 10  # In fewer rows, a column of missing values is nothing unusual.
_MAX_MISSING_MARKS = 2
_UNLIKELY = 1e-3


def warn_of_dropped(name: object, reason: str) -> None:
    """Warn in `fit` of a column that varies and is left out."""
    warnings.warn(
        f"The model does not get {name}: {reason}. If that is right, drop it, or give it the kind "
        f"'ignore' in encode=TableEncoder(kinds=...). If not, give it another kind or convert it.",
        stacklevel=2,
    )


def warn_of_rare(name: object, is_cut_off: bool) -> None:
    """Warn in `fit` of categories in which most rows have none of the levels that are kept."""
    cause = "is not among the max_categories most frequent" if is_cut_off else "occurs only once"
    remedy = "max_categories or its kind" if is_cut_off else "its kind"
    warnings.warn(
        f"In most rows, {name} has a value that {cause}, and is read as unknown. Set "
        f"{remedy} with encode=TableEncoder(...), or convert it.",
        stacklevel=2,
    )


def check_unparsed(
    cells: Cells, parsed: np.ndarray, name: object, kind: str, lenient: bool
) -> None:
    """Warn of text that is not a number or a date, or raise if the kind must be wrong."""
    failed = [i for i in np.isnan(parsed).nonzero()[0].tolist() if cells.texts[i] is not None]
    if not failed:
        return
    texts = list(dict.fromkeys(cells.texts[i] for i in failed))
    counts = cells.counts()
    n_failed, n_read = counts[failed].sum(), counts[~np.isnan(parsed)].sum()
    # A few distinct unparsed texts mark missing values. Many mean that the kind is wrong.
    is_wrong = len(texts) > _MAX_MISSING_MARKS and n_failed > n_read
    if lenient:
        if not is_wrong and n_failed <= max(n_read, MANY_ROWS - 1):
            return
    elif (commas := kind == "number" and _have_decimal_commas(texts)) or is_wrong:
        cause = "decimal commas" if commas else f"values that are not {kind}s"
        raise ValueError(
            f"The model reads {name} as {kind}s, and it has {cause}: {listing(texts, limit=4)}."
        )
    advice = "To choose how the column is read, name it in encode=TableEncoder(kinds=...)."
    warnings.warn(
        f"{listing(texts, limit=4)} in {name} cannot be read as a {kind}, and counts as missing. "
        + ("That is most of the column." if lenient else advice),
        stacklevel=2,
    )


def _have_decimal_commas(texts: list[str | None]) -> bool:
    with_comma = [text for text in texts if text and "," in text]
    return not np.isnan(parse_quantities(with_comma, ",").numbers).all()


def check_unknown(
    cells: Cells, is_unknown: np.ndarray, name: object, levels: Iterable[object], usual: float
) -> None:
    """Warn if most values have no level, and the `usual` share of such rows cannot explain it.

    So one new value in one row is named if `fit` saw a closed set, and not if it saw many names.
    """
    counts = cells.counts()
    n_unknown = counts[is_unknown].sum()
    n_given = counts[[text is not None for text in cells.texts]].sum()
    # If most were unknown in fit, that was said then, and new rows always have some more.
    enough = n_unknown == n_given if usual > 0.5 else 2 * n_unknown > n_given
    if n_unknown and enough and _is_unlikely(n_unknown, n_given, usual):
        unknown = dict.fromkeys(verbatim(cells.values[i]) for i in np.flatnonzero(is_unknown))
        known = [level for level in levels if isinstance(level, str)]
        extent = f"No value of {name} is" if n_unknown == n_given else f"Most of {name} is not"
        warnings.warn(
            f"{extent} known from fit, so the model gets nothing from it. It has "
            f"{listing(unknown, limit=3)}, and had {listing(known, limit=3) or 'other values'}.",
            stacklevel=2,
        )


def check_missing(n_missing: int, n_rows: int, name: object, usual: float) -> None:
    """Warn if most of many rows are missing, where the `usual` share is small."""
    is_most = n_rows >= MANY_ROWS and 2 * n_missing > n_rows
    if is_most and usual < 0.25 and _is_unlikely(n_missing, n_rows, usual):
        warnings.warn(
            f"Most of {name} is missing, and it was {'seldom' if usual else 'never'} missing in "
            f"fit. Check how the table was put together.",
            stacklevel=2,
        )


def _is_unlikely(count: int, n_rows: int, share: float) -> bool:
    """Tell whether chance would seldom give `count` or more, if each row has this probability."""
    return bool(bdtrc(int(count) - 1, int(n_rows), share) < _UNLIKELY)
