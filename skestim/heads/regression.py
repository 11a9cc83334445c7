"""Heads that predict numbers."""

import math
import warnings
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from skestim.checks import first_line, is_auto
from skestim.heads.base import ModuleProbe, Origin
from skestim.heads.losses import ON_CLASSES, ON_LOG_RATES, ON_ONE_LOGIT, UNITLESS, WITH_THRESHOLD
from skestim.heads.scaling import Choice, Trial, choose_scaling, unscaled
from skestim.heads.single import SingleHead
from skestim.inputs.nested import Key, Tree
from skestim.inputs.parts import Part, Ragged
from skestim.metrics import Metric
from skestim.metrics import get as get_metric
from skestim.runtime.accelerator import as_float64

_FAR = 100  # Labels this many standard deviations from the learnt mean draw a warning.


class Numeric(SingleHead):
    """What the regression heads share: labels in float64, and their scaling.

    Attributes
    ----------
    offset_, scale_ : ndarray or None
        The loss sees ``(label - offset_) / scale_``. `None` if targets are not scaled.
    constant_targets_ : ndarray or None
        For each scaled target, the only value that it has had, or else NaN. That is what is
        predicted for it. `None` if all have varied.
    handed_over_ : tuple or None
        The offset and the scale, while the module itself applies them.
    """

    keeps_order = True
    _remedy_for_text = "Use a classifier to predict categories."
    scale: bool = False
    constant_targets_: np.ndarray | None = None
    handed_over_: tuple[np.ndarray, np.ndarray] | None = None
    whole_labels_ = False  # Whether the module's own loss is to get them as integers.
    # Whether the module decides. `scale` then says what it usually decides.
    _scale_is_auto = False
    _scaling: str | None = None  # What it has decided, in a model that has just been built.
    _warning: str | None = None  # The warning that goes with the decision.
    _unsaved = (*SingleHead._unsaved, "_standard", "_scaling", "_warning")
    _kept_in_clones = (*SingleHead._kept_in_clones, "scale", "_scale_is_auto")

    @property
    def scales_targets(self) -> bool:
        return getattr(self, "scale_", None) is not None

    @property
    def _is_unitless(self) -> bool:
        return self.prepared_loss.name is not None or self.prepared_loss.torch_name in UNITLESS

    @property
    def _allows_scaling(self) -> bool:
        return self._is_unitless or self.prepared_loss.torch_name in WITH_THRESHOLD

    def _learn(self, labels: Part, weights: np.ndarray, complete: bool, previous: Any) -> None:
        self.prepared_loss.refuse(
            ON_LOG_RATES, 'Use loss="poisson", which predicts rates and not their logs.'
        )
        self.prepared_loss.refuse(
            ON_ONE_LOGIT + ON_CLASSES, "It would predict logits. Use a classifier."
        )
        if self.scale and not self._allows_scaling:
            raise ValueError(
                "Targets cannot be scaled for this loss, which would then see other values than "
                "it was written for. Scale them yourself, or use TransformedTargetRegressor."
            )
        self.offset_: np.ndarray | None = None
        self.scale_: np.ndarray | None = None
        scales = self._allows_scaling if self._scale_is_auto else bool(self.scale)
        if previous is None:
            if self.has_module_loss and labels.is_integer:
                self.whole_labels_ = True
            if scales:
                self._learn_scaling(*self._by_target(labels, weights))
            if not complete:  # The rest of a stream may vary.
                self.constant_targets_ = None
            self._standard = (self.offset_, self.scale_, self.constant_targets_)
            return
        was_scaled = previous.scale_ is not None
        if scales != was_scaled and (was_scaled or not self._scale_is_auto):
            raise ValueError(
                "The scaling of targets cannot be turned on or off in a trained model, by "
                "scale_target or by another loss. Fit it afresh."
            )
        scale = previous.scale_
        if previous.constant_targets_ is not None:
            scale = self._scale_after_constants(previous, *self._by_target(labels, weights))
            self.constant_targets_ = self.constant_targets_ if complete else None
        self.offset_, self.scale_ = previous.offset_, scale

    @property
    def _targets_shape(self) -> tuple[Any, ...]:
        """Each target has its own unit, and all the steps of a sequence share one."""
        return self.label_shape_[-1:] if len(self.label_shape_) == 1 + self.per_step_ else ()

    def _by_target(self, labels: Part, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values = self._numbers(labels).values
        shape = (-1, values.shape[-1]) if self._targets_shape else (-1,)
        return values.reshape(shape), weights.reshape(shape)

    def _learn_scaling(self, values: np.ndarray, weights: np.ndarray) -> None:
        mean, deviation = _moments(values, weights)
        self.offset_ = mean
        self.scale_ = np.where(deviation > 0, deviation, np.where(mean != 0, np.abs(mean), 1))
        self._set_constant_targets(np.where(deviation > 0, np.nan, mean))

    def _scale_after_constants(self, previous: Any, values: Any, weights: Any) -> np.ndarray:
        """Return the scale to go on with. A target that varies for the first time gets its own."""
        if values.shape[1:] != previous.scale_.shape:  # The first step says what is wrong.
            return np.asarray(previous.scale_)
        mean, deviation = _moments(values, weights)
        before = previous.constant_targets_
        stays = (
            np.isnan(before) | (weights.sum(axis=0) == 0) | ((deviation == 0) & (mean == before))
        )
        self._set_constant_targets(np.where(stays, before, np.nan))
        size = np.hypot(mean - previous.offset_, deviation)
        # One more value says little about the spread, and may be close to the first by chance.
        size = np.where(deviation > 0, size, np.maximum(size, previous.scale_))
        return np.asarray(np.where(stays, previous.scale_, size))

    def _set_constant_targets(self, values: np.ndarray) -> None:
        self.constant_targets_ = None if np.isnan(values).all() else values

    def _scaling_name(self) -> str | None:
        return self._scaling

    def _set_scale_target(self, scale_target: bool | str) -> None:
        """Take the estimator's argument of this name."""
        if is_auto(scale_target):
            self._scale_is_auto = self._scale_is_auto or not self.scale
            self.scale = self.scale or self._is_unitless
        else:
            self._scale_is_auto, self.scale = False, bool(scale_target)

    def _use_scaling(self, name: str | None) -> None:
        """Have targets "standardised", "divided" by their size, or with "none" left as they are."""
        offset, scale, constants = self._standard
        name = name or ("standardised" if self.scale else "none")
        if name == "none" or scale is None:
            offset = scale = constants = None
        elif name == "divided":
            offset, scale = np.zeros_like(offset), np.asarray(np.hypot(offset, scale))
        if name != self._scaling:  # A checkpoint has overruled the choice.
            self._warning = None
        self.offset_, self.scale_, self.constant_targets_ = offset, scale, constants
        self._scaling, self.device_constants = name, {}

    def _suit_output(self, probe: ModuleProbe, key: Key) -> None:
        """Choose the scaling of targets, if that is left to the module."""
        if not self._scale_is_auto:
            return
        is_usual = probe.is_plain and probe.origin is Origin.BUILT and not probe.has_own_step
        try:
            choice = Choice("standardised") if is_usual and self.scale else self._choose(probe, key)
        except Exception as error:  # If the first step fails too, it reports the fault instead.
            choice = Choice("none")
            if self.scale and not probe.has_own_step:
                choice = Choice(
                    "standardised",
                    f"could not try the module in evaluation mode ({first_line(error)}), to see "
                    f"whether its targets may be standardised. Set scale_target to True or False",
                )
        self._use_scaling(choice.scaling)
        if choice.warning is not None:
            self._warning = f'For {self.label_name_}, scale_target="auto" {choice.warning}.'

    def _choose(self, probe: ModuleProbe, key: Key) -> Choice:
        offset, scale, constants = self._standard
        trial = Trial(probe, key, 1 if scale is None else scale.size, self._inverse_link)
        if probe.has_own_step:
            return unscaled(trial, "train_step is your own", can_be_scaled=False)
        if offset is None or scale is None:
            return unscaled(trial, "the loss function is your own", can_be_scaled=False)
        if trial.is_distribution:
            return unscaled(trial, "the module returns a distribution")
        if not trial.suits_labels:  # The first step says what is wrong.
            return Choice("standardised")
        return self._choose_among_all(trial, offset, scale, is_constant=constants is not None)

    def _choose_among_all(
        self, trial: Trial, offset: np.ndarray, scale: np.ndarray, *, is_constant: bool
    ) -> Choice:
        return choose_scaling(
            trial, offset, scale, prefers_scaling=bool(self.scale), is_constant=is_constant
        )

    def _inverse_link(self, output: Tensor) -> Tensor:
        return output

    def _take_units_of(self, donor: Self) -> None:
        if self.scale_ is None or donor.scale_ is None:
            return
        # The donor has learnt nothing of a target that was constant for it.
        is_new = donor.constant_targets_ is not None and ~np.isnan(donor.constant_targets_)
        self.offset_, self.scale_ = donor.offset_, np.where(is_new, self.scale_, donor.scale_)
        self.constant_targets_, self._scale_is_auto = None, False

    def _inspect(self, output: Tensor, target: Tensor) -> None:
        super()._inspect(output, target)
        if self._warning is not None:
            warning, self._warning = self._warning, None
            warnings.warn(warning, stacklevel=2)

    def _check_kind(self, labels: Tree) -> None:
        SingleHead._numbers(self, self._own_labels(labels))

    def _suits(self, probe: ModuleProbe, key: Key) -> bool:
        # No number could mark the padding of sequences.
        return not self.is_ragged and super()._suits(probe, key)

    def _any_label(self) -> object:
        if not hasattr(self, "offset_"):
            return None
        return 1.0 if self.offset_ is None or not self.offset_.any() else self.offset_

    def named_outputs(self) -> tuple[list[str] | None, str]:
        return None, "numbers"

    def _numbers(self, labels: Part) -> Part:
        labels = super()._numbers(labels)
        values = np.asarray(labels.values, np.float64)
        if self._has_targets(values.shape):
            far = np.abs(values - np.asarray(self.offset_)) / _FAR > self.scale_
            if far.size and far.mean() > 0.9:
                warnings.warn(
                    f"The values of {labels.name} are far outside those that fixed the scaling of "
                    f"targets: the first rows that the model was trained on. Start with rows that "
                    f"show the whole range, or scale the targets yourself.",
                    stacklevel=2,
                )
        return labels.with_values(values)

    def _in_float32(self, labels: Part) -> Part:
        # Scale before casting: with a large offset, float32 would lose the digits that matter.
        if self.scale_ is not None and self._has_targets(labels.values.shape):
            labels = labels.with_values((labels.values - self.offset_) / self.scale_)
        return super()._in_float32(labels)

    def _has_targets(self, shape: tuple[int, ...]) -> bool:
        """Tell whether labels of this shape have as many targets as are scaled."""
        return self.scale_ is not None and shape[-1:][: self.scale_.ndim] == self.scale_.shape

    def _scaled(self, target: Tensor, output: Tensor) -> Tensor:
        if self.scale_ is not None and not self._has_targets(target.shape):
            raise self._size_error(output, target, f"The model has {self.scale_.size} targets")
        # In any other dtype, they have been scaled by `_in_float32`.
        if self.scale_ is not None and target.dtype == torch.float64:
            target = (target - self.constant("offset_", target)) / self.constant("scale_", target)
        return target.to(output.dtype)

    def _plain(self, target: Tensor, dtype: torch.dtype, weights: Tensor | None = None) -> Tensor:
        if self.scale_ is not None and target.dtype != torch.float64:  # See `_in_float32`.
            target = target * self.constant("scale_", target) + self.constant("offset_", target)
        return target.to(torch.int64 if self.whole_labels_ else dtype)

    def _from_plain(self, target: Tensor, original: Tensor) -> Tensor:
        result = target.to(original.dtype)
        if self.scale_ is not None and result.dtype != torch.float64:
            result = (result - self.constant("offset_", result)) / self.constant("scale_", result)
        if target.shape != original.shape:
            return result
        # Labels that are as they were keep all their digits.
        return torch.where(target == self._plain(original, target.dtype), original, result)

    def _unscaled(self, values: Tensor) -> Tensor:
        values = as_float64(values)
        if self.scale_ is None:
            return values
        values = values * self.constant("scale_", values) + self.constant("offset_", values)
        if self.constant_targets_ is None:
            return values
        constants = self.constant("constant_targets_", values)
        return torch.where(constants.isnan(), values, constants)

    def row_losses(self, output: Tensor, target: Tensor) -> Tensor:
        if self.scale_ is None or self.prepared_loss.torch_name not in WITH_THRESHOLD:
            return self._valuewise_losses(output, target)
        # The loss gets errors in the target's own units, for which its threshold was chosen. It
        # is divided by the loss of an error of one scale, to keep gradients of ordinary size.
        scale = self.constant("scale_", output)
        errors = (output - self._like_output(target, output)).reshape(target.shape) * scale
        unit = self.prepared_loss(scale[None], torch.zeros_like(scale)[None])[0]
        return self.prepared_loss(errors, torch.zeros_like(errors)) / unit

    def response(self, output: Tensor, method: str) -> Tensor:
        return self._unscaled(self._like_label(output))


def _moments(values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the weighted mean and standard deviation of each column."""
    total = weights.sum(axis=0)
    shares = weights / np.where(total > 0, total, 1)
    pivot = np.take_along_axis(values, shares.argmax(axis=0)[None], axis=0)[0]
    # Centre on one of the values and divide by the largest distance, to keep precision.
    distances = np.where(shares > 0, values - pivot, 0)
    unit = np.maximum(np.abs(distances).max(axis=0), np.finfo(np.float64).tiny)
    distances /= unit
    mean = (shares * distances).sum(axis=0)
    deviation = unit * np.sqrt((shares * (distances - mean) ** 2).sum(axis=0))
    return np.asarray(pivot + unit * mean), np.asarray(deviation)


class Regression(Numeric):
    """Regression of one or several targets. The default metric is R².

    Parameters
    ----------
    n_targets : int, optional
        It is inferred from the labels. If given, it is checked against them.
    loss : {"mse", "mae", "huber"}, torch loss or callable, default="mse"
        As for `TorchRegressor`.
    scale : bool, default=False
        Whether the loss sees standardised targets. Predictions are scaled back. Under
        `SKCompat`, ``scale_target`` decides unless this is set.
    metrics : list, optional
        What else to record for this output.
    """

    _named_losses: ClassVar = {"mse": F.mse_loss, "mae": F.l1_loss, "huber": F.huber_loss}

    def __init__(
        self,
        n_targets: int | None = None,
        *,
        loss: Any = None,
        scale: bool = False,
        metrics: Any = None,
    ) -> None:
        self.n_targets = n_targets
        self.loss = loss
        self.scale = scale
        self.metrics = metrics

    def _learn(self, labels: Part, weights: np.ndarray, complete: bool, previous: Any) -> None:
        if self.n_targets == self.label_size and not isinstance(labels, Ragged):
            self.per_step_ = False
        if self.n_targets not in (None, self.n_outputs_):
            raise ValueError(
                f"n_targets={self.n_targets}, but {labels.name} has {self.n_outputs_}."
            )
        super()._learn(labels, weights, complete, previous)

    def hand_over_scaling(self, *, with_offset: bool) -> tuple[np.ndarray, np.ndarray] | None:
        offset, scale = self.offset_, self.scale_
        if offset is None or scale is None or self._overrides("response"):
            return None
        if self.constant_targets_ is not None or (offset.any() and not with_offset):
            return None
        self.handed_over_, self.offset_, self.scale_ = (offset, scale), None, None
        return self.handed_over_

    def take_back_scaling(self) -> tuple[np.ndarray, np.ndarray] | None:
        if (scaling := self.handed_over_) is not None:
            (self.offset_, self.scale_), self.handed_over_ = scaling, None
        return scaling

    def ready_target(self, labels: Tensor) -> Tensor | None:
        if self._overrides("encode_labels"):
            return None
        target = labels.detach().double()
        is_sound = target.shape[1:] == self.label_shape_ and np.isfinite(target.numpy()).all()
        return target if is_sound else None

    def _mean_loss(self, output: Tensor, target: Tensor) -> Tensor:
        if self.prepared_loss.name is None or self._overrides("row_losses"):
            return super()._mean_loss(output, target)
        return self.prepared_loss.mean(
            output, self._like_output(self._scaled(target, output), output)
        )


class Quantile(Numeric):
    """Regression of several quantiles at once, by the pinball loss, which is also the metric.

    The module returns a value for each target and quantile. Predictions have a last axis of
    quantiles, and are sorted along it so that they never cross.

    Parameters
    ----------
    quantiles : float or sequence of float, default=(0.1, 0.5, 0.9)
        In ascending order. With a single float, predictions have the shape of the labels.
    scale : bool, default=False
        Whether the loss sees standardised targets.
    metrics : list, optional
        What else to record for this output.
    """

    _named_losses: ClassVar = {"pinball": F.l1_loss}
    default_metric = "pinball"

    def __init__(
        self,
        quantiles: float | Sequence[float] = (0.1, 0.5, 0.9),
        *,
        scale: bool = False,
        metrics: Any = None,
    ) -> None:
        self.quantiles = quantiles
        self.scale = scale
        self.metrics = metrics

    @property
    def n_outputs_(self) -> int:
        return super().n_outputs_ * len(self.levels_)

    def _learn(self, labels: Part, weights: np.ndarray, complete: bool, previous: Any) -> None:
        self.levels_ = np.ravel(self.quantiles).astype(np.float64)
        if not len(self.levels_) or not (np.diff([0, *self.levels_, 1]) > 0).all():
            raise ValueError(f"quantiles must ascend between 0 and 1, got {self.quantiles!r}.")
        super()._learn(labels, weights, complete, previous)

    def _by_level(self, output: Tensor) -> Tensor:
        """Give the output the labels' shape, and a last axis of quantiles."""
        leading = output.shape[: 1 + self.per_step_]
        if output.numel() != math.prod(leading) * self.n_outputs_:
            raise ValueError(
                f"With {len(self.levels_)} quantiles, {self._output_name} must have size "
                f"{self.n_outputs_} per row or step, but it has shape {tuple(output.shape)}."
            )
        return output.reshape(*leading, *self.label_shape_[self.per_step_ :], -1)  # type: ignore[arg-type]

    def row_losses(self, output: Tensor, target: Tensor) -> Tensor:
        predicted = self._by_level(output)
        if predicted.shape[:-1] != target.shape:
            raise self._size_error(output, target, "Return every quantile for each label")
        error = target[..., None] - predicted
        levels = self.constant("levels_", error)
        return torch.maximum(levels * error, (levels - 1) * error)

    def response(self, output: Tensor, method: str) -> Tensor:
        ordered = self._by_level(output).sort(dim=-1).values
        values = self._unscaled(ordered.movedim(-1, 0)).movedim(0, -1)
        if self.label_shape_ == (1,):
            values = values[:, 0]
        return values if np.ndim(self.quantiles) else values.reshape(ordered.shape[:-1])

    @property
    def response_names(self) -> list[float] | None:
        return self.levels_.tolist() if np.ndim(self.quantiles) else None

    def point_estimate(self, output: Tensor) -> np.ndarray:
        """Return the median, or what comes nearest to it."""
        values, n_levels = super().point_estimate(output), len(self.levels_)
        shares = [np.interp(0.5, self.levels_, unit) for unit in np.eye(n_levels)]
        return np.asarray(values.reshape(len(values), -1, n_levels) @ shares)

    def make_metric(self, metric: Any) -> Metric:
        if isinstance(metric, str) and metric == "pinball":
            return get_metric(metric, alpha=self.quantiles)
        return get_metric(metric)
