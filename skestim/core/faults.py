"""Notice a fit that cannot work: it has diverged, or its loss does not reach the module."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from skestim import integrations
from skestim.checks import listing
from skestim.core.scorecard import Scorecard
from skestim.heads.base import Head, losses_in
from skestim.heads.losses import trained_parameters
from skestim.optim.optimizers import Optimizer
from skestim.runtime.transfer import ReadQueue

# No trained weight is this large, and products of such weights soon overflow float32.
_ABSURD_WEIGHT = 1e15


def checked_losses(scorecard: Scorecard, optimizer: Optimizer, step: int) -> dict[str, Any]:
    """Return the losses so far, which must be finite."""
    losses = scorecard.losses()
    if not math.isfinite(losses["loss"]):
        raise _diverged(f"the loss is {losses['loss']}", optimizer, step)
    return losses


def check_weights(optimizer: Optimizer, step: int, read_queue: ReadQueue) -> None:
    """Queue a check that raises if a weight is huge or not finite."""

    def check(largest: list[torch.Tensor]) -> None:
        if not largest[0].item() < _ABSURD_WEIGHT:
            raise _diverged("the weights have blown up", optimizer, step)

    weights = [weight for weight in optimizer.parameters if weight.numel()]
    read_queue.add([torch.nn.utils.get_total_norm(weights, math.inf)], check)


def _diverged(symptom: str, optimizer: Optimizer, step: int) -> ValueError:
    return ValueError(
        f"Training diverged: {symptom} by step {step}. Lower lr (now {optimizer.lr:g}), set "
        f"clip_norm, or scale the features; and check that the data has no NaN or infinity."
    )


def warn_of_unreached(module: nn.Module, optimizer: Optimizer) -> None:
    """Warn of parameters that were to be trained, and have had no gradient."""
    unreached = {weight for weight in optimizer.unreached or () if weight.requires_grad}
    for model in integrations.library_models(module) if unreached else ():
        trained = {weight for weight in model.parameters() if weight.requires_grad}
        if trained - unreached:  # It has parts for other tasks, as BERT has its pooler.
            unreached -= trained
    if names := [name for name, weight in module.named_parameters() if weight in unreached]:
        warnings.warn(
            f"The loss has never depended on {listing(names, 4)}, which got no gradient and "
            f"stayed untrained. Look for detach(), no_grad() or an unused layer in forward. If "
            f"that is meant, name them in freeze.",
            stacklevel=2,
        )


def check_foreign_parameters(loss: Tensor, module: nn.Module) -> None:
    """Raise if `loss` reaches the module that `module` was copied from, and warn of any other."""
    trained = set(module.parameters())
    foreign = [weight for weight in _parameters_behind(loss) if weight not in trained]
    if not foreign:
        return
    originals = [
        next((n for n, p in module.named_parameters() if _equal(p, x)), "") for x in foreign
    ]
    if all(originals):
        raise ValueError(
            f"The loss or the module uses {originals[0]} of the module that you passed, but the "
            f"fit trains a copy of that, so this would have no effect. Reach the copy: a loss "
            f"gets it if it names it, as in loss(output, target, module), and forward through "
            f"self. If you mean the starting weights, detach() them."
        )
    warnings.warn(
        f"The loss depends on a parameter of shape {tuple(foreign[0].shape)} that is not the "
        f"module's, so it is not trained, and gradients pile up in it. Make it a part of the "
        f"module, or turn its requires_grad off.",
        stacklevel=2,
    )


def check_loss_is_separate(head: Head, module: Any) -> None:
    """Raise if a loss holds weights of the instance that was passed as `module`, or of a clone."""
    given = list(module.parameters()) if isinstance(module, nn.Module) else []
    for loss in losses_in(head):
        # Zeros and ones are equal by chance.
        held = [p for p in trained_parameters(loss) if p.numel() and p.min() < p.max()]
        if any(_equal(first, second) for first in held for second in given):
            raise ValueError(
                f"The loss {type(loss).__name__} holds parameters of the module that you passed, "
                f"but the fit trains a copy of that, so this would have no effect. Give its "
                f"forward an argument named module, and it gets the copy. If they are a "
                f"teacher's, turn their requires_grad off."
            )


def _parameters_behind(loss: Tensor) -> list[nn.Parameter]:
    pending: list[Any] = [loss.grad_fn]
    seen, leaves = {None}, []
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            leaves.append(getattr(node, "variable", None))
            pending += [parent for parent, _ in node.next_functions]
    return [leaf for leaf in leaves if isinstance(leaf, nn.Parameter)]


def _equal(copy: Tensor, original: Tensor) -> bool:
    return copy.shape == original.shape and torch.equal(copy, original.detach().to(copy))
