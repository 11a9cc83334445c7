"""Notice that training has diverged."""

import math
from typing import Any

import torch

from skestim.evaluation.scorecard import Scorecard
from skestim.optim.optimizers import Optimizer
from skestim.runtime.backlog import Backlog

# No trained weight is this large, and products of such weights soon overflow float32.
_ABSURD_WEIGHT = 1e15


def checked_losses(scorecard: Scorecard, optimizer: Optimizer, step: int) -> dict[str, Any]:
    """Return the losses so far, which must be finite."""
    losses = scorecard.losses()
    if not math.isfinite(losses["loss"]):
        raise _diverged(f"the loss is {losses['loss']}", optimizer, step)
    return losses


def check_weights(optimizer: Optimizer, step: int, backlog: Backlog) -> None:
    """Queue a check on the backlog, which raises if a weight is huge or not finite."""

    def check(largest: list[torch.Tensor]) -> None:
        if not largest[0].item() < _ABSURD_WEIGHT:
            raise _diverged("the weights have blown up", optimizer, step)

    weights = [weight for weight in optimizer.parameters if weight.numel()]
    backlog.add([torch.nn.utils.get_total_norm(weights, math.inf)], check)


def _diverged(symptom: str, optimizer: Optimizer, step: int) -> ValueError:
    return ValueError(
        f"Training diverged: {symptom} by step {step}. Lower lr (now {optimizer.lr:g}), set "
        f"clip_norm, or scale the features; and check that the data has no NaN or infinity."
    )
