"""Read y as scikit-learn users give it."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.exceptions import DataConversionWarning

from skestim.checks import listing
from skestim.heads import Head
from skestim.inputs.examples import Examples
from skestim.inputs.nested import Tree, leaves
from skestim.inputs.parts import Dense, Part, Ragged
from skestim.inputs.reading import read_part, read_tree
from skestim.tables.cells import Cells, category_key, folded
from skestim.tables.numbers import CLOCK, YES_NO, is_symbol


def read_labels(y: Any, name: str, features: Tree, owner: str) -> Tree:
    """Read y. Rows that are exactly as long as those of a ragged input are read as sequences."""
    if y is None:
        raise ValueError(f"{owner} requires {name} to be passed, but the target {name} is None.")
    inputs = next((part for part in leaves(features) if isinstance(part, Ragged)), None)

    def read(data: Any, name: str) -> Part:
        part = read_part(data, name)
        if isinstance(data, list) and isinstance(part, Dense) and part.shape and inputs is not None:  # noqa: SIM102
            if (inputs.lengths() == part.shape[0]).all():
                return part.as_ragged()
        return part

    return read_tree(y, name, read)


def warn_of_column(labels: Tree) -> None:
    """Warn as scikit-learn's estimators of one output do."""
    if isinstance(labels, Dense) and labels.shape == (1,):
        warnings.warn(
            "A column-vector y was passed when a 1d array was expected. Use y.ravel().",
            DataConversionWarning,
            stacklevel=4,
        )


def with_text_read(labels: Tree, head: Head) -> Tree:
    """Read text in y as the encoder would in X: numbers for a regressor, and ``?`` as missing."""
    if head.estimator_type == "regressor":
        return _as_numbers(labels) if _is_text(labels) and labels.row_size == 1 else labels
    for part in filter(_is_text, leaves(labels)):
        if part.row_size == 1:
            _check_spellings(Cells(part.values.ravel().astype(object), part.name), part.name)
    return labels


def _is_text(part: Tree) -> bool:
    is_objects = isinstance(part, Dense) and not part.is_numeric
    return is_objects and part.values.size > 0 and isinstance(part.values.flat[0], str)


def _as_numbers(labels: Dense) -> Dense:
    cells = Cells(labels.values.ravel().astype(object), labels.name)
    parsed = cells.quantities(".")
    given = [index for index, text in enumerate(cells.texts) if text is not None]
    units = {parsed.units[index] for index in given}
    if any(map(is_symbol, units)):
        units.discard("")
    has_commas = any("," in text for text in cells.texts if text)
    if (
        np.isnan(parsed.numbers[given]).any()
        or has_commas
        or len(units) > 1
        or units & {CLOCK, YES_NO}
    ):
        return labels  # The head names the first value that is not a number.
    return labels.with_values(parsed.numbers[cells.codes].reshape(labels.values.shape))


def _check_spellings(cells: Cells, name: str) -> None:
    """Warn of classes that are missing marks, or other classes spelt in another way."""
    spellings: dict[str | None, list[str]] = {}
    for label in dict.fromkeys(str(value) for value in cells.values if isinstance(value, str)):
        # As single letters, "a" and "A" are often meant as two classes.
        text = label.strip() if len(label.strip()) == 1 else folded(label)
        spellings.setdefault(category_key(text), []).append(label)
    if marks := spellings.get("") or spellings.get("?"):
        warnings.warn(
            f"{name} has the label {marks[0]!r}, which counts as a class. If it marks a missing "
            f"label, drop those rows.",
            stacklevel=5,
        )
    if alike := [labels for labels in spellings.values() if len(labels) > 1]:
        warnings.warn(
            f"{name} has the labels {listing(alike[0])}, which count as different classes. If "
            f"they are one, spell them alike.",
            stacklevel=5,
        )


def without_weightless_rows(examples: Examples) -> Examples:
    """Leave out the rows of weight zero, so that not even batch statistics see them."""
    examples.check_some_weight()
    weights = examples.row_weights()
    return (
        examples
        if weights is None or weights.all()
        else replace(examples, rows=np.flatnonzero(weights))
    )
