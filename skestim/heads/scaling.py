"""What ``scale_target="auto"`` does for a new module, which is only ever run and never read.

Targets are scaled if the module can make up for that, unless its weights already predict them as
they are. Targets that it seems unable to reach draw a warning.
"""

import math
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from skestim.heads.base import ModuleProbe, Origin
from skestim.inputs.batch import Batch
from skestim.inputs.nested import Key
from skestim.metrics.values import spread_over
from skestim.tensors import to_numpy

Scaling = Literal["standardised", "divided", "none"]

# How many times smaller the error must be in one unit than in the other, for weights to count as
# trained in it. Chance must not make the scaling of a new module vary with the seed.
_ODDS = {Origin.BUILT: 10, Origin.GIVEN: 2, Origin.LOADED: 2}
# The squared error, in variances of the target, beyond which weights have units of their own.
_MAX_ERROR = {Origin.BUILT: 1e6, Origin.GIVEN: 1e4, Origin.LOADED: 4}

# A weight of `_FAR` makes an output that has no bound larger than `_UNBOUNDED`.
_TINY, _FAR, _UNBOUNDED = 1e-12, 1e10, 1e7
_TRIED_WEIGHTS = 6
_TRAVEL = 10  # About the furthest that a whole fit moves a weight.
# A fit resolves differences down to about these shares of an output of ordinary size, and of the
# way that the output has to go.
_RESOLUTION, _AIM = 0.01, 0.04
_MARGIN = 10  # Targets that come within this factor of those limits are scaled all the same.
_MISSED_VARIANCE = 0.2  # The share of a target's variance that may lie beyond the output's range.


class Choice(NamedTuple):
    """A scaling, and what a warning is to say of it."""

    scaling: Scaling
    warning: str | None = None


class Trial:
    """One output of a new module on a few rows, with a column for each target.

    Parameters
    ----------
    probe : ModuleProbe
    key : the output's key
    n_targets : int
    link : callable
        Makes a prediction of the output, apart from any scaling.
    """

    def __init__(
        self, probe: ModuleProbe, key: Key, n_targets: int, link: Callable[[Tensor], Tensor]
    ) -> None:
        self.probe, self._key, self._n_targets, self._link = probe, key, n_targets, link
        self.suits_labels = True
        with torch.no_grad():
            returned = probe.returned(probe.batches[0])[key]
            self.predictions = np.concatenate([self._predict(batch) for batch in probe.batches])
        self.is_distribution = isinstance(returned, Distribution)
        targets = [self._by_target(batch.host_labels[0][key], batch) for batch in probe.batches]
        self.targets = to_numpy(torch.cat(targets))
        size = np.abs(self.targets).max(axis=0)
        size = np.where(size > 0, size, 1)
        self.deviation = (self.targets / size).std(axis=0) * size
        self._varies = self.deviation > 1e-12 * size
        self.unit = np.where(self._varies, self.deviation, size)

    def error(self, offset: np.ndarray | float = 0.0, scale: np.ndarray | float = 1.0) -> float:
        """Return the mean squared error with this scaling, in variances of the target."""
        with np.errstate(all="ignore"):
            errors = (self.predictions * scale + offset - self.targets) / self.unit
            return float(np.mean(errors**2))

    def shift_gain(self, names: Collection[str]) -> float | None:
        """Return how far a step of 1 in a bias moves all rows, if the weights `names` have one.

        With those weights at zero all rows must be alike, so that no input passes by them.
        """
        if not _is_constant(self._outputs(self._at_zero(names))).all():
            return None
        gains = np.zeros(self._n_targets)
        for up, down in self._with_far_biases(names):
            is_shift = _is_constant(up) & _is_constant(down) & ((up[0] > 0) != (down[0] > 0))
            shorter, longer = np.sort(np.abs([up[0], down[0]]), axis=0)
            is_shift &= (shorter > _UNBOUNDED) & (shorter > longer / 10)
            gains = np.where(is_shift & (gains == 0), shorter / _FAR, gains)
            if gains.all():
                return float(gains.max())
        return None

    def can_stretch(self) -> bool:
        """Tell whether the output can have any size, and has no fixed point or bound but zero."""
        trained, stretches = self.probe.trained, np.zeros(self._n_targets, bool)
        for ends in self._with_far_biases(trained):
            nearer, further = np.sort(np.abs(ends).max(axis=1), axis=0)
            stretches |= (nearer < 1e-3) & (further > _UNBOUNDED)
            if stretches.all():
                return True
        passes_zero = np.abs(self._outputs(self._at_zero(trained))).max(axis=0) < 1e-4
        for factor in (30, 1e3, 1e5, _FAR):  # A deep module overflows at the larger ones.
            larger = self._outputs({name: self.probe.weights[name] * factor for name in trained})
            stretches |= passes_zero & (np.abs(larger) > _UNBOUNDED).any(axis=0)
            if stretches.all():
                return True
        return False

    def is_in_reach(self, scale: np.ndarray | float = 1.0, *, margin: float = 1) -> bool:
        """Tell whether the targets are neither too far nor too fine for steps of ordinary size."""
        if not self._slopes:  # The first step says that there is nothing to train.
            return True
        total, largest = (
            float(torch.nn.utils.get_total_norm(self._slopes.values(), order)) * self._n_targets
            for order in (1, math.inf)
        )
        reach = _TRAVEL * min(total, 10 * largest)  # Most weights of a large module move apart.
        distance = np.abs(self.targets / scale - self.predictions).mean(axis=0)
        finest = np.maximum(margin * _RESOLUTION * min(largest, 1), _AIM * distance)
        is_too_fine = self._varies & (self.deviation / scale < finest)
        return not (distance > reach / margin).any() and not is_too_fine.any()

    def is_in_range(self, scale: np.ndarray | float) -> bool:
        """Move the weights as far as a fit can, and tell whether the output covers the targets."""
        if not self._slopes:
            return True
        seen, weights = [self.predictions], self.probe.weights
        for step in (-_TRAVEL, _TRAVEL):
            moved = {name: weights[name] + step * g.sign() for name, g in self._slopes.items()}
            seen.append(self._outputs(moved))
        targets, values = self.targets / scale, np.concatenate(seen)
        missed = (targets - targets.clip(values.min(), values.max())) * scale / self.unit
        return bool(((missed**2).mean(axis=0) < _MISSED_VARIANCE).all())

    @cached_property
    def _slopes(self) -> dict[str, Tensor]:
        return self._gradients({name: self.probe.weights[name] for name in self.probe.trained})

    def _at_zero(self, names: Collection[str]) -> dict[str, Tensor]:
        # Not exactly zero, by which a weight norm would divide.
        return {name: self.probe.weights[name] * _TINY for name in names}

    def _with_far_biases(self, names: Collection[str]) -> Iterator[list[np.ndarray]]:
        """Yield the outputs with one weight far up and far down, for those nearest to the output.

        These have the largest gradients while all weights are almost zero, as the last bias has.
        """
        slopes = self._gradients(self._at_zero(names))
        sizes = {name: float(slope.abs().max()) for name, slope in slopes.items()}
        nearest = sorted((name for name in sizes if sizes[name] > 0), key=sizes.__getitem__)[::-1]
        for name in nearest[: self._n_targets + _TRIED_WEIGHTS]:
            yield [self._outputs({name: far * slopes[name].sign()}) for far in (_FAR, -_FAR)]

    @torch.enable_grad()
    def _gradients(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the gradient of the mean output at these weights, for those that have one."""
        leaves = {name: weight.detach().requires_grad_() for name, weight in weights.items()}
        output = self.probe.outputs(self.probe.batches[0], leaves)[self._key]
        if not leaves or not output.requires_grad:
            return {}
        found = torch.autograd.grad(output.mean(), list(leaves.values()), allow_unused=True)
        pairs = zip(leaves, found, strict=True)
        return {name: g.to_dense() for name, g in pairs if g is not None and g.numel()}

    @torch.no_grad()
    def _outputs(self, weights: dict[str, Tensor]) -> np.ndarray:
        batch = self.probe.batches[0]
        return to_numpy(self._by_target(self.probe.outputs(batch, weights)[self._key], batch))

    def _predict(self, batch: Batch) -> np.ndarray:
        return to_numpy(self._link(self._by_target(self.probe.outputs(batch)[self._key], batch)))

    def _by_target(self, values: Tensor, batch: Batch) -> Tensor:
        """Shape outputs or labels as a matrix, without padding and what has no weight."""
        target, weights = (by_key.get(self._key) for by_key in batch.host_labels)
        assert target is not None
        values = values.cpu().double()
        if values.numel() % target.numel():
            self.suits_labels, values = False, torch.zeros_like(target)
        # Quantiles, or the parameters of a distribution, count as their mean.
        values = values.reshape(*target.shape, -1).mean(dim=-1).reshape(-1, self._n_targets)
        if weights is None:
            return values
        kept = spread_over(weights, target.shape).reshape(values.shape) > 0
        # A row may have weight for only some targets. The others stand at their mean.
        means = (values * kept).sum(dim=0) / kept.sum(dim=0).clamp(min=1)
        return torch.where(kept, values, means)[kept.any(dim=1)]


def _is_constant(outputs: np.ndarray) -> np.ndarray:
    return np.asarray(np.isclose(outputs, outputs[0], rtol=1e-2, atol=1e-4).all(axis=0))


def choose_scaling(
    trial: Trial, offset: np.ndarray, scale: np.ndarray, *, prefers_scaling: bool, is_constant: bool
) -> Choice:
    """Choose for a loss that allows any scaling. `offset` and `scale` would standardise."""
    origin, size = trial.probe.origin, np.hypot(offset, scale)
    if predicts_standardised(trial, offset, scale):
        return _standardised(trial, offset, scale)
    gain = trial.shift_gain(trial.probe.trained)
    stretches = gain is None and (trial.probe.ends_in_linear or trial.can_stretch())
    if not (is_constant and origin is Origin.BUILT) and predicts_unscaled(
        trial, *((0.0, size) if stretches else (offset, scale))
    ):
        return unscaled(trial, "the module's weights already predict in its units")
    if gain is None and not stretches:
        return unscaled(trial, "the module's output is bounded, or has units of its own")
    # Where scaling would change how the module trains, it is done only if it is needed.
    is_harmless = prefers_scaling and gain is not None and 0.1 <= gain <= 10
    is_harmless |= prefers_scaling and trial.probe.ends_in_linear
    if not (is_harmless or is_constant) and trial.is_in_reach(margin=_MARGIN):
        return Choice("none")
    if gain is not None:
        return _standardised(trial, offset, scale)
    reason = "the module cannot shift its output"
    return Choice("divided", None if is_constant else _warning_of_reach(trial, reason, size))


def predicts_standardised(trial: Trial, offset: np.ndarray, scale: np.ndarray) -> bool:
    """Tell whether the weights are those of a fit that standardised, even if some are frozen."""
    limit = 1.6 / _ODDS[trial.probe.origin] * min(1, trial.error())
    return trial.error(offset, scale) < limit and trial.shift_gain(trial.probe.weights) is not None


def predicts_unscaled(trial: Trial, offset: np.ndarray | float, scale: np.ndarray) -> bool:
    """Tell whether the outputs do better as they are than with this scaling, and than zeros."""
    rivals = (trial.error(offset, scale) / _ODDS[trial.probe.origin], 0.9 * trial.error(0, 0))
    return trial.error() < min(rivals)


def unscaled(trial: Trial, reason: str, *, can_be_scaled: bool = True) -> Choice:
    """Leave the targets as they are."""
    return Choice("none", _warning_of_reach(trial, reason, can_be_scaled=can_be_scaled))


def _standardised(trial: Trial, offset: np.ndarray, scale: np.ndarray) -> Choice:
    return Choice("standardised", warning_of_units(trial, offset, scale))


def warning_of_units(trial: Trial, offset: np.ndarray, scale: np.ndarray) -> str | None:
    """Return the warning for weights that suit neither the target's units nor scaled ones."""
    if not trial.error(offset, scale) > _MAX_ERROR[trial.probe.origin]:
        return None
    return (
        "has standardised the target, but the module's first outputs are far from it, both in "
        "those units and in its own. If the module is untrained, scale X. Otherwise set "
        "scale_target to True or False, as its weights were trained"
    )


def _warning_of_reach(
    trial: Trial, reason: str, scale: np.ndarray | float = 1.0, *, can_be_scaled: bool = True
) -> str | None:
    is_near = trial.error(0, scale) < 0.9 or trial.is_in_reach(scale)
    # What a loss of the user's makes of the output is not known, so its range means nothing.
    if is_near and (not can_be_scaled or trial.is_in_range(scale)):
        return None
    return (
        f"has not standardised the target, because {reason}. The fit may be poor: the target is "
        f"about {trial.targets.mean():.3g} ± {trial.deviation.mean():.3g}, and the module starts "
        f"at about {(trial.predictions * scale).mean():.3g}. Scale y yourself, as "
        f"TransformedTargetRegressor does; or set scale_target=False to train on it as it is"
        + (", or True to standardise it" if can_be_scaled else "")
    )
