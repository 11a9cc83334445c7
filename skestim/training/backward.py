"""``loss.backward()`` without its Python wrapper, which is a tenth of a small eager step.

The engine behind it is private, so it is used here only, and only after it has reproduced a
known gradient.
"""

from functools import cache

import torch
from torch import Tensor


class Backward:
    """Adds the gradients of a scalar to the parameters' ``grad``."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        # The engine casts this to the dtype of the loss.
        self._one = torch.ones((), device=device, dtype=dtype)
        self._direct = _engine_works()

    def __call__(self, loss: Tensor) -> None:
        if self._direct and type(loss) is Tensor:
            _run_engine(loss, self._one)
        else:
            loss.backward()


def _run_engine(loss: Tensor, one: Tensor) -> None:
    engine = torch.autograd.Variable._execution_engine
    engine.run_backward((loss,), (one,), False, False, (), True, True)


@cache
def _engine_works() -> bool:
    weight = torch.full((), 3.0, dtype=torch.float64, device="cpu", requires_grad=True)
    try:
        _run_engine(weight * weight, torch.ones((), dtype=torch.float32, device="cpu"))
    except (AttributeError, RuntimeError, TypeError):
        return False
    return weight.grad is not None and weight.grad.item() == 6
