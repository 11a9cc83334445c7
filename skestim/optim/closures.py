"""Step any optimizer, whatever it does with a closure."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from skestim.arguments import parameters_of


def takes_closure(optimizer: torch.optim.Optimizer) -> bool:
    """Tell whether an optimizer's ``step`` has any argument."""
    return len(parameters_of(type(optimizer).step)) > 1


def step_with_gradients(
    optimizer: torch.optim.Optimizer, loss: Tensor, closure: Callable[[], Any]
) -> None:
    """Step an optimizer whose gradients are there already.

    Most call the closure to get those, and it then need not run. SAM takes them as given, clears
    them, and calls it for new ones.
    """
    gradients = [p for g in optimizer.param_groups for p in g["params"] if p.grad is not None][:1]
    unused = [[(p.grad, p._version) for p in gradients]]

    def again() -> Any:
        before = unused.pop() if unused else None
        is_current = before is not None and all(
            p.grad is gradient and p._version == version
            for p, (gradient, version) in zip(gradients, before, strict=True)
        )
        return loss if is_current else closure()

    optimizer.step(again)
