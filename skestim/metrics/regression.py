"""Metrics of predicted numbers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skestim.checks import check_choice, check_number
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


def best_likelihood(true: Tensor, power: float) -> Tensor:
    """Return the Tweedie log-likelihood of an exact prediction. A deviance is measured from it."""
    if power == 1:
        return torch.xlogy(true, true) - true
    if power == 2:
        return -1 - true.clamp(min=torch.finfo(true.dtype).tiny).log()
    return true.clamp(min=0) ** (2 - power) / ((1 - power) * (2 - power))


def _integral(values: Tensor, exponent: float) -> Tensor:
    """Return the integral of ``values ** (exponent - 1)``."""
    return values**exponent / exponent if exponent else values.log()


class TweedieDeviance(ByTarget):
    """The mean deviance, for a variance in proportion to the mean raised to `power`."""

    def __init__(self, *, power: float = 1.5, multioutput: str = "uniform_average") -> None:
        super().__init__(multioutput=multioutput)
        self.power = check_number("power", power, low=-math.inf, above=True)
        if 0 < power < 1:
            raise ValueError(f"No Tweedie distribution has a power between 0 and 1, got {power!r}.")

    def _of_columns(self, true: Tensor, pred: Tensor, weights: Tensor) -> State:
        power = self.power
        if power == 0:
            return Mean.of((true - pred).square(), weights)
        if power >= 1 and (true <= 0 if power >= 2 else true < 0).any():
            bound = "above 0" if power >= 2 else "of 0 or more"
            raise ValueError(f"{self.name} needs true values {bound}.")
        if (pred <= 0).any():
            raise UndefinedMetricError(f"{self.name} needs positive predictions.")
        likelihood = true * _integral(pred, 1 - power) - _integral(pred, 2 - power)
        return Mean.of(2 * (best_likelihood(true, power) - likelihood), weights)


class PoissonDeviance(TweedieDeviance):
    """The mean deviance of counts."""

    def __init__(self, *, multioutput: str = "uniform_average") -> None:
        super().__init__(power=1, multioutput=multioutput)


class GammaDeviance(TweedieDeviance):
    """The mean deviance of positive amounts, which depends only on relative errors."""

    def __init__(self, *, multioutput: str = "uniform_average") -> None:
        super().__init__(power=2, multioutput=multioutput)


class D2Tweedie(TweedieDeviance):
    """The share of deviance explained. Always predicting the mean scores 0."""

    greater_is_better = True

    def _of_columns(self, true: Tensor, pred: Tensor, weights: Tensor) -> State:
        labels = Pair(Spread.of(true, weights), Mean.of(best_likelihood(true, self.power), weights))
        return Pair(super()._of_columns(true, pred, weights), labels)

    def _by_target(self, state: Any) -> Tensor:
        deviance, spread = super()._by_target(state.first), state.second.first
        mean = spread.pivot + spread.offset.value
        if not spread.deviation.value.all() or (self.power and (mean <= 0).any()):
            raise UndefinedMetricError(f"{self.name} needs varying true values of positive mean.")
        if self.power == 0:
            return 1 - deviance / spread.deviation.value.square()  # type: ignore[no-any-return]
        of_mean = 2 * (state.second.second.value - best_likelihood(mean, self.power))
        return 1 - deviance / of_mean  # type: ignore[no-any-return]
