"""Find the classes among labels, and number them."""

from typing import Any

import numpy as np
import pandas as pd

from skestim.checks import listing
from skestim.limits import MAX_CLASSES


def distinct_labels(values: np.ndarray, name: str) -> np.ndarray:
    """Return the sorted classes, after checking that the values are class labels."""
    labels = np.asarray(pd.unique(values.ravel()) if values.dtype == object else np.unique(values))
    if pd.isna(labels).any():
        raise ValueError(f"Found NaN or missing labels in {name}. Drop those rows.")
    if labels.dtype.kind == "f":
        if np.isinf(labels).any():
            raise ValueError(f"Found infinity in {name}. Drop those rows.")
        if (labels != labels.round()).any():
            raise ValueError(
                f"Unknown label type: continuous. {name} has values such as "
                f"{labels[labels != labels.round()][0]}; use a regressor to predict numbers."
            )
    check_class_count(len(labels), name)
    try:
        return np.sort(labels)
    except TypeError:
        raise ValueError(
            f"Unknown label type: {name} mixes types, as in {listing(labels)}."
        ) from None


def check_class_count(count: int, name: str) -> None:
    """Refuse more classes than any real task has."""
    if count > MAX_CLASSES:
        raise ValueError(
            f"{name} makes {count:,} classes, and the limit is {MAX_CLASSES:,}. To predict "
            f"amounts, use a regressor."
        )


def class_numbers(values: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return each value's position among `classes`, or -1."""
    if values.dtype.kind in "biuf" and classes.dtype.kind in "biuf":
        order = np.argsort(classes)
        numbers = order[np.searchsorted(classes, values, sorter=order).clip(max=len(classes) - 1)]
        return np.where(classes[numbers] == values, numbers, -1)
    numbers = pd.Index(classes).get_indexer(values.ravel())
    return np.asarray(numbers, np.int64).reshape(values.shape)


def class_weights(
    class_weight: Any, classes: np.ndarray, numbers: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return a weight for each class, from a dict or from "balanced"."""
    if isinstance(class_weight, str) and class_weight == "balanced":
        totals = np.bincount(numbers.ravel(), weights.ravel(), len(classes))
        present = totals > 0
        return np.where(present, totals.sum() / present.sum() / np.where(present, totals, 1), 1)
    if not isinstance(class_weight, dict):
        raise ValueError(f'class_weight must be a dict or "balanced", got {class_weight!r}.')
    labels = classes.tolist()
    # A fold may lack a rare class. As in scikit-learn, that passes if every class has a weight.
    unknown = [key for key in class_weight if key not in labels]
    if unknown and not all(label in class_weight for label in labels):
        raise ValueError(
            f"class_weight names {listing(unknown)}, but the classes are {listing(labels)}."
        )
    result = np.array([class_weight.get(label, 1) for label in labels], np.float64)
    if not (np.isfinite(result).all() and (result >= 0).all() and result.any()):
        raise ValueError("class_weight must be finite, not negative and not all zero.")
    return result
