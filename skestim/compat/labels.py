"""Read y as scikit-learn users give it, and set a head up for it."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.exceptions import DataConversionWarning

from skestim.checks import check_choice, is_auto, listing
from skestim.heads import Classification, Head, Multi, SingleHead
from skestim.heads.classification import class_numbers, distinct_labels
from skestim.heads.regression import Numeric
from skestim.inputs.examples import Examples
from skestim.inputs.nested import Tree, leaves
from skestim.inputs.parts import Dense, Part, Ragged
from skestim.inputs.reading import read_part, read_tree
from skestim.tables.cells import Cells, category_key, folded
from skestim.tables.numbers import CLOCK, YES_NO, is_symbol
from skestim.tensors import to_numpy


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


def configured_head(head: Head, class_weight: Any, scale_target: Any, classes: Any) -> Head:
    """Return a copy of `head` with these arguments of `SKCompat` set on its outputs."""
    outputs = {key: clone(output) for key, output in head.output_heads().items()}
    classifiers = {key: h for key, h in outputs.items() if isinstance(h, Classification)}
    regressors = [h for h in outputs.values() if isinstance(h, Numeric)]

    for name, value in {"class_weight": class_weight, "classes": classes}.items():
        if value is None or (
            name == "classes" and not classifiers and head.estimator_type == "classifier"
        ):
            continue
        by_output = isinstance(head, Multi) and isinstance(value, dict)
        given = value if by_output else dict.fromkeys(classifiers, value)
        if not given or not given.keys() <= classifiers.keys():
            raise ValueError(
                f"{name} would be ignored: it is for outputs with one class per row or step"
                + (f", which here are {list(classifiers)}." if by_output else ".")
            )
        for key, setting in given.items():
            setattr(classifiers[key], name, setting)

    check_choice("scale_target", scale_target, ["auto", True, False])
    if not is_auto(scale_target) and scale_target and not regressors:
        raise ValueError("scale_target would be ignored: there is no regression output.")
    for h in regressors:
        h._scale_is_auto = is_auto(scale_target) and (h._scale_is_auto or not h.scale)
        h.scale = h.scale or h._is_unitless if is_auto(scale_target) else bool(scale_target)
    if isinstance(head, Multi):
        return Multi(head.join_outputs(outputs), loss_weights=head.loss_weights)
    return outputs[None]  # type: ignore[no-any-return]


def without_weightless_rows(examples: Examples) -> Examples:
    """Leave out the rows of weight zero, so that not even batch statistics see them."""
    examples.check_some_weight()
    weights = examples.row_weights()
    return (
        examples
        if weights is None or weights.all()
        else replace(examples, rows=np.flatnonzero(weights))
    )


def classes_to_stratify(head: Head, labels: Tree) -> np.ndarray | None:
    """Number each row's class, if there is one class per row."""
    if isinstance(head, Classification) and isinstance(labels, Dense) and labels.row_size == 1:
        values = to_numpy(labels.values).ravel()
        return class_numbers(values, distinct_labels(values, labels.name))
    return None


_GIVE_LABELS = "Give some, as in initialize(X, y=y)."


def implied_labels(
    n_rows: int,
    head: Head,
    classes: Any,
    donor: Head | None,
    first_output: Callable[[np.ndarray, Any], np.ndarray],
) -> tuple[np.ndarray, Any]:
    """Return a label for each row, and the classes.

    They are those of the `donor`, if there is one. If not, they suit the module's `first_output`,
    which takes a guess at both.
    """
    if isinstance(head, Multi) or isinstance(donor, Multi):
        raise ValueError(f"With several outputs, initialize needs labels. {_GIVE_LABELS}")
    is_classifier = isinstance(head, Classification)
    if isinstance(donor, SingleHead):
        shape = [size or 1 for size in donor.label_shape_]
        if is_classifier and isinstance(donor, Classification):
            classes = donor.classes_ if classes is None else classes
            return np.full((n_rows, *shape), classes[0]), classes
        return np.ones((n_rows, *shape)), classes
    if classes is None and is_classifier:
        classes = head.classes if head.n_classes is None else np.arange(head.n_classes)
    guess = [0, 1] if is_classifier and classes is None else classes
    output = first_output(np.full(n_rows, guess[0] if is_classifier else 1.0), guess)
    if not is_classifier:
        n_levels = np.size(getattr(head, "quantiles", 1))
        is_single = output[0].size == n_levels
        return np.ones(n_rows if is_single else (n_rows, *output.shape[1:])), classes
    if output.ndim > 2:
        raise ValueError(f"The module has classes for each step, and needs labels. {_GIVE_LABELS}")
    n_classes = max(output[0].size, 2)
    classes = np.arange(n_classes) if classes is None else classes
    if len(classes) != n_classes:
        raise ValueError(f"There are {len(classes)} classes, but the module has {n_classes}.")
    if list(classes) != sorted(classes):
        raise ValueError(
            f"The module's outputs stand for the classes in sorted order, and {list(classes)} is "
            f"not sorted. Leave classes out, and look the predicted numbers up in your list."
        )
    return np.full(n_rows, classes[0]), classes
