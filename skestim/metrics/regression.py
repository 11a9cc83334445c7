"""Metrics of predicted numbers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skestim.checks import check_choice
from skestim.metrics.base import Metric, UndefinedMetricError, row_weights
from skestim.metrics.states import Mean, Pair, RootMeanSquare, Spread, State
from skestim.metrics.values import Values, check_same_shape, flat_if_column, numbers


class ByTarget(Metric):
    """A metric with a value for each target, averaged unless `multioutput` is "raw_values"."""

    greater_is_better = False
    _multioutputs: tuple[str, ...] = ("uniform_average", "raw_values")

    def __init__(self, *, multioutput: str = "uniform_average") -> None:
        self.multioutput = check_choice("multioutput", multioutput, self._multioutputs)

    def _of_columns(self, true: Tensor, pred: Tensor, weights: Tensor) -> State:
        raise NotImplementedError

    def _by_target(self, state: Any) -> Tensor:
        return self._mean(state)

    def _summarise(self, y_true: Values, y_pred: Values, weights: Tensor | None) -> State:
        true = numbers(flat_if_column(y_true), "y_true")
        pred = numbers(flat_if_column(y_pred), "y_pred")
        check_same_shape(true, pred)
        by_value = weights is not None and weights.ndim > 1 and weights.shape == true.shape
        true, pred = true.reshape(len(true), -1), pred.reshape(len(pred), -1)
        if weights is not None and by_value:
            return self._of_columns(true, pred, weights.reshape_as(true))
        return self._of_columns(true, pred, row_weights(weights, true))

    def _finish(self, state: Any) -> Tensor:
        values = self._by_target(state)
        return values if self.multioutput == "raw_values" else values.mean()


class RMSE(ByTarget):
    """The root of the mean squared error."""

    def _of_columns(self, true: Tensor, pred: Tensor, weights: Tensor) -> State:
        return RootMeanSquare.of(true - pred, weights)


class MSE(RMSE):
    """The mean squared error."""

    def _by_target(self, state: Any) -> Tensor:
        return super()._by_target(state).square()


class RMSLE(ByTarget):
    """The root of the mean squared error of ``log(1 + value)``."""

    def _of_columns(self, true: Tensor, pred: Tensor, weights: Tensor) -> State:
        if (true <= -1).any() or (pred <= -1).any():
            error = ValueError if (true <= -1).any() else UndefinedMetricError
            raise error("rmsle needs true and predicted values above -1.")
        return RootMeanSquare.of(true.log1p() - pred.log1p(), weights)


class MAE(ByTarget):
    """The mean absolute error."""

    def _of_columns(self, true: Tensor, pred: Tensor, weights: Tensor) -> State:
        return Mean.of((true - pred).abs(), weights)


class MAPE(ByTarget):
    """The mean absolute error as a share of the true value."""

    def _of_columns(self, true: Tensor, pred: Tensor, weights: Tensor) -> State:
        size = true.abs().clamp(min=torch.finfo(torch.float64).eps)
        return Mean.of((true - pred).abs() / size, weights)


class Pinball(ByTarget):
    """The loss of a predicted quantile `alpha`. For several, `y_pred` has a last axis of them."""

    def __init__(
        self, *, alpha: float | Sequence[float] = 0.5, multioutput: str = "uniform_average"
    ) -> None:
        super().__init__(multioutput=multioutput)
        if not all(0 <= level <= 1 for level in np.ravel(alpha)):
            raise ValueError(f"alpha must lie between 0 and 1, got {alpha!r}.")
        self.alpha = np.asarray(alpha, np.float64).tolist()

    def _summarise(self, y_true: Values, y_pred: Values, weights: Tensor | None) -> State:
        if isinstance(self.alpha, list):
            true = numbers(flat_if_column(y_true), "y_true")
            y_true = true[..., None].expand(*true.shape, len(self.alpha))
            if weights is not None and weights.ndim > 1:
                weights = weights[..., None].expand_as(y_true)
        return super()._summarise(y_true, y_pred, weights)

    def _of_columns(self, true: Tensor, pred: Tensor, weights: Tensor) -> State:
        alpha = true.new_tensor(self.alpha).ravel()
        error = (true - pred).reshape(len(true), -1, len(alpha))
        weights = weights if weights.ndim == 1 else weights[:, :: len(alpha)]
        return Mean.of(torch.maximum(alpha * error, (alpha - 1) * error).mean(dim=2), weights)


class R2(ByTarget):
    """The share of variance explained. A constant target scores 1 if predicted exactly, else 0."""

    greater_is_better = True
    _multioutputs = (*ByTarget._multioutputs, "variance_weighted")

    def _of_columns(self, true: Tensor, pred: Tensor, weights: Tensor) -> State:
        return Pair(RootMeanSquare.of(true - pred, weights), Spread.of(true, weights))

    def _by_target(self, state: Pair) -> Tensor:
        error, spread = super()._by_target(state.first), state.second.deviation.value
        return torch.where(spread > 0, 1 - (error / spread).square(), (error == 0).double())

    def _finish(self, state: Pair) -> Tensor:
        spread = state.second.deviation.value
        if self.multioutput != "variance_weighted" or not spread.any():
            return super()._finish(state)
        variance: Tensor = (spread / spread.max()).square()
        return self._by_target(state) @ variance / variance.sum()
