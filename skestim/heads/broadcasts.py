"""Catch a loss that compares every row's output with every row's target."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from skestim.runtime.modes import all_keywords
from skestim.tensors import tensors_in


class NoBroadcast(TorchFunctionMode):
    """Raises where an output meets as many targets in another shape, as (n, 1) meets (n,).

    A final ``mean()`` would hide that. Losses that pair rows on purpose compare outputs with
    outputs and targets with targets, and pass.
    """

    def __init__(self, targets: list[Tensor]) -> None:
        super().__init__()
        self._of_target = {id(target): target for target in targets}

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        operands = tensors_in([args, list((kwargs or {}).values())])
        marks = [id(operand) in self._of_target for operand in operands]
        size = _broadcast_size(*operands[:2]) if sorted(marks[:2]) == [False, True] else None
        if size and getattr(function, "__name__", "").endswith("prepared_loss"):
            raise _error(*operands[:2])
        result = function(*args, **all_keywords(function, kwargs))
        results = tensors_in(result)
        if size and results and results[0].numel() == size:
            raise _error(*operands[:2])
        self._of_target |= {id(tensor): tensor for tensor in results if any(marks)}
        return result


def _broadcast_size(first: Tensor, second: Tensor) -> int | None:
    """Return the size of their broadcast, if both have one size and that is larger."""
    if first.numel() == second.numel() and first.ndim != second.ndim:
        with suppress(RuntimeError):
            size: int = torch.broadcast_shapes(first.shape, second.shape).numel()
            return size if size > first.numel() else None
    return None


def _error(first: Tensor, second: Tensor) -> ValueError:
    return ValueError(
        f"In the loss, shapes {tuple(first.shape)} and {tuple(second.shape)} broadcast, so that "
        f"each output is compared with the targets of all rows. Give both one shape."
    )
