"""Notice that training has diverged."""

import math
from typing import Any

import torch

from skestim.evaluation.scorecard import Scorecard
from skestim.optim.optimizers import Optimizer
from skestim.runtime.backlog import Backlog

# No trained weight is this large, and the product of two that are overflows float32.
_ABSURD_WEIGHT = 1e15


def checked_losses(card: Scorecard, optimizer: Optimizer, step: int) -> dict[str, Any]:
    """Return the losses so far, which must be finite."""
    losses = card.losses()
    if not math.isfinite(losses["loss"]):
        raise _diverged(f"the loss is {losses['loss']}", optimizer, step)
    return losses


def check_weights(optimizer: Optimizer, step: int, backlog: Backlog) -> None:
    """Have the backlog refuse weights that are not finite, or soon would not be."""

    def check(largest: list[torch.Tensor]) -> None:
        if not largest[0].item() < _ABSURD_WEIGHT:
            raise _diverged("the weights have blown up", optimizer, step)

    weights = [weight for weight in optimizer.parameters if weight.numel()]
    backlog.add([torch.nn.utils.get_total_norm(weights, math.inf)], check)


def _diverged(sign: str, optimizer: Optimizer, step: int) -> ValueError:
    return ValueError(
        f"Training diverged: {sign} by step {step}. Lower lr (now {optimizer.lr:g}), set "
        f"clip_norm, or scale the features; and check that the data has no NaN or infinity."
    )
