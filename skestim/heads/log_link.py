"""Heads for counts and amounts. The module returns the logarithm of what is predicted."""

from collections.abc import Iterator
from functools import partial
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from skestim.heads.base import LabelledOutput, Origin
from skestim.heads.regression import Numeric
from skestim.heads.scaling import (
    Choice,
    Trial,
    predicts_standardised,
    predicts_unscaled,
    warning_of_units,
)
from skestim.inputs.parts import Part
from skestim.metrics.regression import best_likelihood
from skestim.metrics.values import spread_over
from skestim.privacy import coarse
from skestim.runtime.accelerator import as_float64

# In a loss, the exponential goes on in a straight line from here, so that float32 cannot overflow.
_MAX_EXPONENT = 30.0


class LogLink(Numeric):
    """What the heads share that predict ``exp(output)``.

    Attributes
    ----------
    log_factor_ : ndarray or None
        For each target, what is added to the output so that the predictions for the rows of the
        last ``fit`` add up to their labels. Further training goes on from it.
    largest_ : ndarray or None
        For each target of the default network, its largest label so far, rounded up. Above that,
        predictions rise in a straight line, since its trends would otherwise grow exponentially.
    """

    power: float
    log_factor_: np.ndarray | None = None
    largest_: np.ndarray | None = None

    def __init__(self, *, scale: bool = False, metrics: Any = None) -> None:
        self.scale = scale
        self.metrics = metrics

    def _learn(self, labels: Part, weights: np.ndarray, complete: bool, previous: Any) -> None:
        super()._learn(labels, weights, complete, previous)
        if previous is None or previous.largest_ is None:
            return
        self.largest_ = None
        # The rest of a stream may be larger. Of other sizes, the first step says what is wrong.
        if complete and labels.shape == self.label_shape_:
            values, weights = self._by_target(labels, weights)
            largest = values.max(axis=0, where=weights > 0, initial=0)
            self.largest_ = np.asarray(
                np.where(largest > previous.largest_, coarse(largest, np.ceil), previous.largest_)
            )

    @property
    def has_long_tail(self) -> bool:
        return self.power > 1

    def baseline(self, y: np.ndarray, sample_weight: np.ndarray) -> np.ndarray:
        if self.scale_ is not None:
            return super().baseline(y, sample_weight)
        means = sample_weight @ y / sample_weight.sum()
        return np.log(np.where(means > 0, means, 1))

    def limit_growth(self, y: np.ndarray) -> None:
        values = y.reshape(-1, *self._targets_shape)
        self.largest_ = np.where(
            np.ptp(values, axis=0) > 0, coarse(values.max(axis=0), np.ceil), np.inf
        )

    @property
    def _largest_output(self) -> np.ndarray:
        return np.asarray(np.log(self.largest_ / (1 if self.scale_ is None else self.scale_)))  # type: ignore[operator]

    def _learn_scaling(self, values: np.ndarray, weights: np.ndarray) -> None:
        super()._learn_scaling(values, weights)
        mean = np.asarray(self.offset_)
        self.offset_, self.scale_ = np.zeros_like(mean), np.where(mean > 0, mean, 1)

    def _take_units_of(self, donor: Self) -> None:
        super()._take_units_of(donor)
        if self.scale_ is not None or donor.scale_ is None:
            self.log_factor_ = donor.log_factor_
        if self.largest_ is not None and donor.largest_ is not None:
            largest = np.where(np.isinf(self.largest_), 0, self.largest_)
            self.largest_ = np.asarray(np.maximum(largest, donor.largest_))

    def _inverse_link(self, output: Tensor) -> Tensor:
        return output.exp()

    def _choose_among_all(
        self, trial: Trial, offset: np.ndarray, scale: np.ndarray, *, is_constant: bool
    ) -> Choice:
        """Divide targets by their mean, which is a shift of the output, or leave them."""
        trial.unit = np.where(trial.deviation > 0, trial.unit, np.maximum(trial.unit, scale))
        is_fresh = is_constant and trial.probe.origin is Origin.BUILT
        if not predicts_standardised(trial, offset, scale):
            if not is_fresh and predicts_unscaled(trial, offset, scale):
                return Choice("none")
            if trial.shift_gain(trial.probe.trained) is None:
                self._start_near(scale, trial)
                return Choice("none")
        return Choice("standardised", warning_of_units(trial, offset, scale))

    def _start_near(self, means: np.ndarray, trial: Trial) -> None:
        """Multiply the predictions of a module that starts far from the mean, to bring it there."""
        with np.errstate(all="ignore"):
            factors = means / trial.predictions.mean(axis=0).reshape(means.shape)
            distance = np.abs(np.log(factors))
        self._multiply(np.where(np.isfinite(distance) & (distance > np.log(10)), factors, 1))

    def finish(self, batches: Iterator[LabelledOutput]) -> None:
        """Multiply each target's predictions so that their weighted total is that of the labels.

        A generalised linear model at its optimum nearly has that by itself. A network does not: it
        is stopped early, its weights decay, and an ensemble averages logarithms.
        """
        if not (self.scale or self._scale_is_auto):  # The output is to mean just what it says.
            return
        totals = torch.zeros(2, *self._targets_shape, dtype=torch.float64, device="cpu")
        for output, target, weights in batches:
            actual = target.cpu()
            values = torch.stack(
                [actual, self.response(output, "predict").cpu().reshape_as(actual)]
            )
            if weights is not None:
                by_value = spread_over(weights.cpu(), actual.shape)
                values = torch.where(by_value > 0, values * by_value, 0)
            totals += values.reshape(2, -1, *self._targets_shape).sum(dim=1)
        factors = (totals[0] / totals[1]).numpy()
        # No factor helps a target of zeros, or an output that `predict` will refuse.
        self._multiply(np.where(np.isfinite(factors) & (factors > 0), factors, 1))

    def _multiply(self, factors: np.ndarray) -> None:
        """Multiply all predictions from now on, by a factor for each target."""
        before = 0 if self.log_factor_ is None else self.log_factor_
        self.log_factor_ = np.asarray(before + np.log(factors))
        self.device_constants = {}

    def _numbers(self, labels: Part) -> Part:
        labels = super()._numbers(labels)
        if (labels.values < 0).any():
            raise ValueError(
                f"{labels.name} has negative values, down to {labels.values.min():g}, and a "
                f"{type(self).__name__} loss is for counts and amounts, which have none. Drop or "
                f'clip those rows, or use loss="mse".'
            )
        if self.power == 2 and not labels.values.all():
            raise ValueError(
                f"{labels.name} has zeros, and the Gamma loss is for positive amounts. Drop those "
                f'rows, or use loss="tweedie" with a power below 2.'
            )
        return labels

    def _log_means(self, output: Tensor) -> Tensor:
        """Take an output that is shaped as labels to the logarithm of the scaled prediction."""
        if self.largest_ is not None:
            largest = self.constant("_largest_output", output)
            output = output.minimum(largest) + (output - largest).clamp(min=0).log1p()
        return output if self.log_factor_ is None else output + self.constant("log_factor_", output)

    def row_losses(self, output: Tensor, target: Tensor) -> Tensor:
        self._like_output(target, output)  # It refuses sizes that differ.
        # By way of a vector: with the strides of an ensemble's column, a replay would differ.
        output = output.flatten().view(target.shape)
        return self._value_losses(self._log_means(output), target)

    def _value_losses(self, log_means: Tensor, target: Tensor) -> Tensor:
        return _half_deviance(log_means, target, float(self.power))

    def response(self, output: Tensor, method: str) -> Tensor:
        return self._unscaled(self._log_means(self._like_label(as_float64(output))).exp())


def _half_deviance(log_means: Tensor, target: Tensor, power: float) -> Tensor:
    def integral(exponent: float) -> Tensor:
        if not exponent:
            return log_means
        logs = log_means * exponent
        return logs.clamp(max=_MAX_EXPONENT).exp() * (1 + (logs - _MAX_EXPONENT).relu()) / exponent

    return best_likelihood(target, power) - target * integral(1 - power) + integral(2 - power)


class Poisson(LogLink):
    """Regression of counts or rates. The module returns their logarithm; R² is the metric.

    Parameters
    ----------
    scale : bool, default=False
        Whether the loss sees targets as multiples of their mean.
    metrics : list, optional
        What else to record for this output.
    """

    power = 1
    _named_losses: ClassVar = {"poisson": partial(F.poisson_nll_loss, log_input=True)}

    def _start_near(self, means: np.ndarray, trial: Trial) -> None:
        """Leave the module as it is. It may add the logarithm of an exposure."""

    def _value_losses(self, log_means: Tensor, target: Tensor) -> Tensor:
        return self.prepared_loss(log_means, target)


class Gamma(LogLink):
    """Regression of positive amounts whose spread is in proportion to their mean.

    The module returns the logarithm of the mean. The loss is half the deviance, and R² is the
    metric.

    Parameters
    ----------
    scale : bool, default=False
        Whether the loss sees targets as multiples of their mean.
    metrics : list, optional
        What else to record for this output.
    """

    power = 2
    _named_losses: ClassVar = {"gamma": _half_deviance}


class Tweedie(LogLink):
    """Regression of amounts that are often zero, such as the cost of a policy's claims.

    The module returns the logarithm of the mean. The loss is half the deviance, and R² is the
    metric.

    Parameters
    ----------
    power : float, default=1.5
        The variance is in proportion to the mean raised to this: from 1, as for `Poisson`, to 2,
        as for `Gamma`.
    scale : bool, default=False
        Whether the loss sees targets as multiples of their mean.
    metrics : list, optional
        What else to record for this output.
    """

    _named_losses: ClassVar = {"tweedie": _half_deviance}

    def __init__(self, power: float = 1.5, *, scale: bool = False, metrics: Any = None) -> None:
        self.power = power
        self.scale = scale
        self.metrics = metrics

    def _learn(self, labels: Part, weights: np.ndarray, complete: bool, previous: Any) -> None:
        if not isinstance(self.power, Real) or self.power is True or not 1 <= self.power <= 2:
            raise ValueError(
                f"power must be a number from 1 (Poisson) to 2 (Gamma), got {self.power!r}."
            )
        super()._learn(labels, weights, complete, previous)
        if previous is None and complete and not self._numbers(labels).values[weights > 0].any():
            raise ValueError(
                f"{labels.name} is zero in all the training rows, so there is no amount to learn. "
                f"Start with rows of which some are positive."
            )
