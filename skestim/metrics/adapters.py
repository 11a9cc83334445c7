"""Metrics made of a function, a scikit-learn scorer or a torchmetrics object."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator
from torch import Tensor

from skestim.arguments import signature_of
from skestim.checks import check_choice
from skestim.metrics.all_rows import AllRows, OfAllRows
from skestim.metrics.base import RESPONSE_METHODS, Metric
from skestim.metrics.states import State
from skestim.metrics.values import Coded, Values, tensor_of


def custom(
    name: str,
    fn: Callable[..., Any],
    *,
    greater_is_better: bool = True,
    response_method: str = "predict",
) -> Metric:
    """Make a metric of a function.

    Parameters
    ----------
    name : str
        The key of its results.
    fn : callable
        ``fn(y_true, y_pred)``, given all rows at once as numpy arrays, with class labels as the
        user gave them. It also gets ``sample_weight=`` when there are weights.
    greater_is_better : bool, default=True
        If false, the value is negated wherever it serves as a score.
    response_method : {"predict", "predict_proba", "decision_function"}, default="predict"
        What `y_pred` is. As with scikit-learn's ``make_scorer``, probabilities of two classes
        come as one column, that of the second class.

    Returns
    -------
    Metric

    Examples
    --------
    >>> from skestim import metrics
    >>> worst = metrics.custom("worst", lambda y, p: abs(y - p).max(), greater_is_better=False)
    >>> worst.update([1.0, 2.0], [1.5, 4.0]).compute()
    2.0
    """
    if not isinstance(name, str) or not callable(fn):
        raise TypeError("custom takes a name and then a function: custom(name, fn).")
    check_choice("response_method", response_method, RESPONSE_METHODS)
    return Custom(name, fn, greater_is_better, response_method)


class Custom(OfAllRows):
    """The metric behind `custom`."""

    def __init__(
        self, name: str, fn: Callable[..., Any], greater_is_better: bool, response_method: str
    ) -> None:
        self.name, self.fn = name, fn
        self.greater_is_better, self.response_method = greater_is_better, response_method

    def _options(self) -> dict[str, Any]:
        # The function is compared by name, so that a copy from another process still merges.
        return {
            **super()._options(),
            "fn": getattr(self.fn, "__qualname__", type(self.fn).__name__),
        }

    def _summarise(self, y_true: Values, y_pred: Values, weights: Tensor | None) -> State:
        if weights is not None and not _takes_weights(self.fn):
            raise ValueError(
                f"There are sample weights, and the function of the metric {self.name!r} would "
                f"ignore them. Give it an argument sample_weight=None."
            )
        return super()._summarise(y_true, _second_class_column(y_true, y_pred), weights)

    def _of_all(self, rows: AllRows) -> Any:
        return self.fn(rows.y_true, rows.y_pred, **_weighted(rows.weights))


def _takes_weights(fn: Callable[..., Any]) -> bool:
    parameters = signature_of(fn).parameters.values()
    return any(p.name == "sample_weight" or p.kind is p.VAR_KEYWORD for p in parameters)


def _second_class_column(y_true: Values, y_pred: Values) -> Values:
    """Reduce a model's probabilities of two classes to one column."""
    of_model = isinstance(y_true, Coded) and y_true.are_columns
    if of_model and isinstance(y_pred, Tensor) and y_pred.shape[1:] == (2,):
        return y_pred[:, 1]
    return y_pred


class _MethodRequested(Exception):
    """Carries the name of the method that a scorer looked for."""


class _StubEstimator(BaseEstimator):
    """Stands in for an estimator, with predictions that were made before."""

    def __init__(self, response: Any = None, classes: Any = None) -> None:
        self.response = response
        self.classes = self.classes_ = classes

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.estimator_type = None if self.classes is None else "classifier"
        return tags

    def __getattr__(self, name: str) -> Callable[[Any], Any]:
        if name not in RESPONSE_METHODS:
            raise AttributeError(name)
        if self.response is None:
            raise _MethodRequested(name)

        def method(X: Any) -> Any:
            return self.response

        method.__name__ = name
        return method


class SklearnScorer(OfAllRows):
    """A scorer from ``get_scorer`` or ``make_scorer``. Its value keeps the scorer's sign."""

    def __init__(self, name: str, scorer: Any) -> None:
        self.name, self.scorer = name, scorer
        try:
            # Scorers do not say which predictions they take, so watch which they ask for.
            scorer(_StubEstimator(classes=np.arange(2)), [[0], [0]], [0, 1])
        except _MethodRequested as asked:
            self.response_method = asked.args[0]

    def _options(self) -> dict[str, Any]:
        return {"scorer": repr(self.scorer)}

    def _of_all(self, rows: AllRows) -> Any:
        y_true, response, weights, classes = rows
        if y_true.ndim > 1 or self.response_method == "predict":
            classes = None
        else:
            classes = np.unique(y_true).tolist() if classes is None else classes
            if self.response_method == "predict_proba" and response.ndim == 1:
                response = np.column_stack([1 - response, response])
        estimator = _StubEstimator(response, None if classes is None else np.asarray(classes))
        return self.scorer(estimator, y_true, y_true, **_weighted(weights))


def _weighted(weights: np.ndarray | None) -> dict[str, np.ndarray]:
    return {} if weights is None else {"sample_weight": weights}


@dataclass(frozen=True)
class _TorchMetricState(State):
    metric: Any

    @property
    def device(self) -> torch.device:
        return torch.device(self.metric.device)

    def merged(self, other: Self) -> Self:
        self.metric.merge_state(other.metric)
        return self

    def to(self, device: torch.device) -> Self:
        return type(self)(copy.deepcopy(self.metric).to(device))


class TorchMetric(Metric):
    """A torchmetrics object. It gets classes as numbers from 0, and probabilities if any."""

    response_method = ("predict_proba", "predict")

    def __init__(self, name: str, metric: Any) -> None:
        self.name = name
        self.greater_is_better = metric.higher_is_better is not False
        self._template = copy.deepcopy(metric)
        self._template.reset()
        self._template.sync_on_compute = False

    def _options(self) -> dict[str, Any]:
        return {"metric": repr(self._template)}

    def _summarise(self, y_true: Values, y_pred: Values, weights: Tensor | None) -> State:
        if weights is not None:
            raise ValueError(
                f"There are sample weights, and the torchmetrics object {self.name!r} would ignore "
                f"them. Use one of skestim.metrics.names()."
            )
        if not hasattr(self._template, "num_classes"):
            y_pred = _second_class_column(y_true, y_pred)
        true, pred = tensor_of(y_true), tensor_of(y_pred)
        # Not every torchmetrics object can merge, so the batch updates a copy of the state.
        state: _TorchMetricState = (self._state or _TorchMetricState(self._template)).to(
            true.device
        )
        state.metric.update(pred.contiguous(), true.contiguous())
        self.reset()
        return state

    def _finish(self, state: _TorchMetricState) -> Any:
        # A copy, because torchmetrics caches the result and does not see merges.
        return copy.deepcopy(state.metric).compute()
