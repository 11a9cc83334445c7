"""Ask a fitted estimator for the predictions that a metric takes."""

from typing import Any

import numpy as np
import torch

from skestim.metrics.values import Coded, coded, read, recoded

RESPONSE_METHODS = ("predict", "predict_proba", "decision_function")


def first_method(wanted: str | tuple[str, ...], offered: list[str], owner: str) -> str:
    """Choose the first of the `wanted` response methods that is on offer."""
    methods = [wanted] if isinstance(wanted, str) else list(wanted)
    for method in methods:
        if method in offered:
            return method
    raise ValueError(f"The metric needs {' or '.join(methods)}, which {owner} does not have.")


def responses_of(
    estimator: Any, wanted: str | tuple[str, ...], X: Any, y: Any, weights: Any
) -> tuple[Any, Any, Any]:
    """Return the arguments of `Metric.update`."""
    offered = [method for method in RESPONSE_METHODS if hasattr(estimator, method)]
    method = first_method(wanted, offered, type(estimator).__name__)
    response = getattr(estimator, method)(X)
    if isinstance(response, dict | tuple):
        raise ValueError(
            "A scorer cannot score a model with several outputs. Set scoring on the estimator "
            "itself, and leave it unset in the search."
        )
    if isinstance(response, list) and len(response) == len(y):
        y, response, weights = _steps_as_rows(y, response, weights)

    classes = getattr(estimator, "classes_", None)
    if classes is None:
        return y, response, weights
    if np.shape(y)[1:] not in ((), (1,)):
        is_multilabel = np.shape(response) == np.shape(y) and np.shape(y)[1:] == (len(classes),)
        if is_multilabel and (method != "predict" or np.isin(response, (0, 1)).all()):
            return y, response, weights
        y = np.asarray(y)
        while y.ndim > 1 and y.shape[:2] == np.shape(response)[:2]:  # Steps, or rows of pixels.
            y, response, weights = _steps_as_rows(y, response, weights)
    labels = recoded(coded(read(y, "y", torch.device("cpu")), "y"), classes.tolist())
    if method != "predict" and (unseen := len(labels.labels) - len(classes)):
        # The model gives no chance to a class that its training rows lacked.
        response = response if response.ndim == 2 else np.column_stack([-response, response])
        lowest = 0 if method == "predict_proba" else np.finfo(response.dtype).min
        response = np.pad(response, [(0, 0), (0, unseen)], constant_values=lowest)
    return Coded(labels.codes.ravel(), labels.labels, are_columns=True), response, weights


def _steps_as_rows(y: Any, response: list[Any], weights: Any) -> tuple[Any, Any, Any]:
    def joined(rows: Any) -> np.ndarray:
        return np.concatenate([np.asarray(row) for row in rows if len(row)])

    if weights is not None:
        rows = zip(weights, response, strict=True)
        weights = joined(np.broadcast_to(w, (len(row), *np.shape(w)[1:])) for w, row in rows)
    return joined(y), joined(response), weights
