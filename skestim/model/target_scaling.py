"""Decide what ``scale_target="auto"`` does for a new module.

A head begins with standardised targets. It keeps them only if the module can provably make up for
that, and if its weights do not already predict the targets as they are. Targets that stay as they
are draw a warning if the module seems unable to reach them.
"""

import copy
import math
from collections.abc import Collection
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from skestim.checks import first_line
from skestim.heads.log_link import LogLink, Poisson
from skestim.heads.outputs import with_row_axis
from skestim.heads.regression import Numeric
from skestim.inputs.batch import Batch
from skestim.inputs.nested import Key
from skestim.metrics.values import spread_over
from skestim.model.freedom import Freedom, freedom_of
from skestim.model.probe import Probe
from skestim.tensors import to_numpy

# About the furthest that a whole fit moves a weight.
_TRAVEL = 10
# A fit resolves differences down to about these shares of an output of ordinary size, and of the
# way that the output has to go.
_RESOLUTION, _AIM = 0.01, 0.04
# Targets that need not be scaled are scaled all the same within this factor of those limits.
_MARGIN = 10
# The share of a target's variance that may lie beyond the range of the output.
_MISSED_VARIANCE = 0.2


class Origin(NamedTuple):
    """Where a module's weights come from, as the evidence that it takes to call them trained.

    Attributes
    ----------
    odds : float
        How many times smaller their error must be in one unit than in the other.
    max_error : float
        The squared error, in variances of the target, beyond which they have units of their own.
    """

    odds: float
    max_error: float


BUILT = Origin(10, 1e6)  # By a class or a factory. Chance must not make the scaling vary by seed.
GIVEN = Origin(2, 1e4)  # In an instance, or partly by a warm start.
LOADED = Origin(2, 4)  # All by a warm start.


def choose_scaling(
    probe: Probe, frozen: Collection[str], origin: Origin, *, has_own_step: bool
) -> None:
    """Settle the scaling of a new model's heads, and leave each the warning that it is to give.

    `frozen` names the weights that are not trained.
    """
    for key, head in probe.model.head.output_heads().items():
        if not isinstance(head, Numeric) or not head._scale_is_auto:
            continue
        head._use_scaling("standardised")
        if has_own_step and head.scale_ is not None:
            head._rescale(None, None)
        elif probe.is_built_in and head.scale and origin is BUILT and not frozen:
            continue
        try:
            trial = _Trial(probe, key, frozen)
            if has_own_step:
                doubt = _doubt_of_reach(trial, "train_step is your own", knows_range=False)
            else:
                doubt = _settle(head, trial, origin)
        except Exception as error:  # If the first step fails too, it reports the fault instead.
            if (
                not head.scale or has_own_step
            ):  # This loss is usually given the targets as they are.
                head._rescale(None, None)
                continue
            doubt = (
                f"could not try the module in evaluation mode ({first_line(error)}), to see "
                f"whether its targets may be standardised. Set scale_target to True or False"
            )
        if doubt is not None:
            head._doubt = f'For {head.label_name_}, scale_target="auto" {doubt}.'


def _settle(head: Numeric, trial: "_Trial", origin: Origin) -> str | None:
    if head.scale_ is None:
        return _doubt_of_reach(trial, "the loss function is your own", knows_range=False)
    if trial.is_distribution:
        head._rescale(None, None)
        return _doubt_of_reach(trial, "the module returns a distribution")
    offset, scale = np.asarray(head.offset_), head.scale_
    # Weights of an earlier, standardised fit keep their units even in a frozen last layer.
    is_refit = trial.error(offset, scale) < 1.6 / origin.odds * min(1, trial.error())
    is_refit = is_refit and trial.unfrozen_freedom == Freedom.AFFINE
    freedom = Freedom.AFFINE if is_refit else trial.freedom
    if freedom == Freedom.SCALE and not isinstance(head, LogLink):
        offset, scale = np.zeros_like(offset), np.asarray(np.hypot(offset, scale))
    is_constant = head.constant_targets_ is not None
    # They are in the target's units if they do better as they are than scaled, and than zeros.
    rivals = (trial.error(offset, scale) / origin.odds, 0.9 * trial.error(0, 0))

    if trial.error() < min(rivals) and not (is_constant and origin is BUILT):
        reason = "the module's weights already predict in its units"
    elif freedom == Freedom.AFFINE and (head.scale or is_refit):
        head._rescale(offset, scale)
        if trial.error(offset, scale) > origin.max_error:
            return (
                "has standardised the target, but the module's first outputs are far from it, both "
                "in those units and in its own. If the module is untrained, scale X. Otherwise "
                "set scale_target to True or False, as its weights were trained"
            )
        return None
    elif freedom and not isinstance(head, LogLink):
        # This would change a little how the module trains, so it is done only where it is needed.
        if not is_constant and trial.is_in_reach(margin=_MARGIN):
            head._rescale(None, None)
            return None
        head._rescale(offset, scale)
        if freedom == Freedom.AFFINE or is_constant:
            return None
        reason = "the module does not end in a linear layer with a bias"
        return _doubt_of_reach(trial, reason, scale)
    else:
        reason = "the module does not end in a linear layer that is trained"
        if isinstance(head, LogLink) and not isinstance(head, Poisson):
            _start_at_level(head, scale, trial)
    head._rescale(None, None)
    return None if isinstance(head, LogLink) else _doubt_of_reach(trial, reason)


def _start_at_level(head: LogLink, means: np.ndarray, trial: "_Trial") -> None:
    """Spare a module the long way to the logarithm of money, by the factor that a fit ends with."""
    with np.errstate(all="ignore"):
        factors = means / trial.outputs.mean(axis=0).reshape(means.shape)
        distance = np.abs(np.log(factors))
    head._multiply(np.where(np.isfinite(distance) & (distance > np.log(_MARGIN)), factors, 1))


def _doubt_of_reach(
    trial: "_Trial", reason: str, scale: np.ndarray | float = 1.0, *, knows_range: bool = True
) -> str | None:
    beats_the_mean = trial.error(0, scale) < 0.9
    if (beats_the_mean or trial.is_in_reach(scale)) and (
        not knows_range or trial.is_in_range(scale)
    ):
        return None
    return (
        f"has not standardised the target, because {reason}. The fit may be poor: the "
        f"target is about {trial.targets.mean():.3g} ± {trial.spread.mean():.3g}, and the module "
        f"starts at about {(trial.outputs * scale).mean():.3g}. Scale y yourself, as "
        f"TransformedTargetRegressor does; or set scale_target=False to train on it as it is"
        + (", or True to standardise it" if knows_range else "")
    )


class _Trial:
    """What a probe shows of one output.

    Attributes
    ----------
    outputs, targets : ndarray
        What the module predicts with no scaling, and the labels. Each target has a column.
    spread : ndarray
        The standard deviation of each column of `targets`.
    freedom, unfrozen_freedom : Freedom
        That of the output, and what it would be if all weights were trained.
    """

    def __init__(self, probe: Probe, key: Key, frozen: Collection[str]) -> None:
        head = self._head = copy.copy(probe.model.head.output_heads()[key])
        self._probe, self._key = probe, key
        self._n_columns = np.size(head.scale_) if head.scale_ is not None else 1
        scale, head.scale_, head.constant_targets_ = head.scale_, None, None
        head.device_constants = {}  # They may depend on the scaling.

        first = probe.batches[0]
        returned = probe.model.head._split(probe.returned(first))[key]
        self.is_distribution = isinstance(returned, Distribution)
        output = with_row_axis(head._tensor_of(returned), first)
        trained = {n: w for n, w in probe.weights.items() if w.requires_grad and n not in frozen}
        self.freedom = freedom_of(output, trained.values())
        self.unfrozen_freedom = freedom_of(output, probe.weights.values())
        self._output, self._trained = output, trained

        with torch.no_grad():
            outputs = [output.detach(), *(probe(batch)[key] for batch in probe.batches[1:])]
            pairs = list(map(self._compared, outputs, probe.batches))
        self.outputs, self.targets = map(np.concatenate, zip(*pairs, strict=True))
        size = np.abs(self.targets).max(axis=0)
        size = np.where(size > 0, size, 1)
        self.spread = (self.targets / size).std(axis=0) * size
        self._varies = self.spread > 1e-12 * size
        self._unit = np.where(self._varies, self.spread, size)
        if isinstance(head, LogLink) and scale is not None and not self._varies.all():
            self._unit = np.maximum(self._unit, scale)  # These few rows may all be zero.

    def _compared(self, output: Tensor, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """Return a batch's predictions and labels, without padding and what has no weight."""
        target, weights = (by_key.get(self._key) for by_key in batch.host_labels)
        assert target is not None
        try:  # Quantiles, or the parameters of a distribution, count as their mean.
            pred = self._head.response(output, "predict").cpu().reshape(*target.shape, -1).mean(-1)
        except (ValueError, RuntimeError):
            pred = torch.zeros_like(target)
        kept = torch.ones_like(target) if weights is None else spread_over(weights, target.shape)
        pred, target, kept = (x.reshape(-1, self._n_columns) for x in (pred, target, kept))
        rows = (kept > 0).any(dim=1)
        return to_numpy(pred[rows]), to_numpy(torch.where(kept > 0, target, pred)[rows])

    def error(self, offset: np.ndarray | float = 0.0, scale: np.ndarray | float = 1.0) -> float:
        """Return the mean squared error with this scaling, in variances of the target."""
        with np.errstate(all="ignore"):
            return float(
                np.mean(((self.outputs * scale + offset - self.targets) / self._unit) ** 2)
            )

    @cached_property
    def slopes(self) -> dict[str, Tensor]:
        """The gradient of the mean output, by the name of each trained weight that has one."""
        if not self._trained or not self._output.requires_grad:
            return {}
        weights = list(self._trained.values())
        with torch.enable_grad():
            found = torch.autograd.grad(self._output.mean(), weights, allow_unused=True)
        pairs = zip(self._trained, found, strict=True)
        return {name: g.to_dense() for name, g in pairs if g is not None and g.numel()}

    def is_in_reach(self, scale: np.ndarray | float = 1.0, *, margin: float = 1) -> bool:
        """Tell whether the targets are neither too far nor too fine for steps of ordinary size."""
        if not self.slopes:  # The first step says that there is nothing to train.
            return True
        total, largest = (
            float(torch.nn.utils.get_total_norm(self.slopes.values(), order))
            * self._head.n_outputs_
            for order in (1, math.inf)
        )
        # In a large module, most weights do not move together.
        reach = _TRAVEL * min(total, 10 * largest)
        distance = np.abs(self.targets / scale - self.outputs).mean(axis=0)
        finest = np.maximum(margin * _RESOLUTION * min(largest, 1), _AIM * distance)
        is_fine = self._varies & (self.spread / scale < finest)
        return not (distance > reach / margin).any() and not is_fine.any()

    @torch.no_grad()
    def is_in_range(self, scale: np.ndarray | float) -> bool:
        """Push the weights far both ways, and tell whether the output covers most targets."""
        seen, batch = [self.outputs], self._probe.batches[0]
        for step in (-_TRAVEL, _TRAVEL) if self.slopes else ():
            weights = {n: self._trained[n] + step * g.sign() for n, g in self.slopes.items()}
            seen.append(self._compared(self._probe(batch, weights)[self._key], batch)[0])
        targets, values = self.targets / scale, np.concatenate(seen)
        missed = (targets - targets.clip(values.min(), values.max())) * scale / self._unit
        return not self.slopes or bool(((missed**2).mean(axis=0) < _MISSED_VARIANCE).all())
