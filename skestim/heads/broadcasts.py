"""Keep a loss from comparing every row's output with every row's target."""

from collections.abc import Callable, Iterable
from enum import Flag, auto
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from skestim.runtime.modes import all_keywords
from skestim.tensors import tensors_in

# Along an axis of one value, each of these would have the same result for any target.
_ALONG_AN_AXIS = (
    *("sort", "argsort", "softmax", "softmin", "log_softmax"),
    *("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"),
)


class _From(Flag):
    """What a tensor has been computed from."""

    NEITHER = 0
    OUTPUT = auto()
    TARGET = auto()


class RowByRow(TorchFunctionMode):
    """Watches a loss for targets that meet as many values in another shape, as (n,) meets (n, 1).

    If skestim has given the target `added_axes`, or taken some away, it is reshaped back there,
    and where it would be sorted along an added axis. Any other such broadcast is an error, which a
    final ``mean()`` would hide. A loss that pairs rows on purpose compares outputs with outputs and
    targets with targets, and passes.
    """

    def __init__(
        self, outputs: Iterable[Tensor], targets: Iterable[Tensor], added_axes: int
    ) -> None:
        super().__init__()
        self._added_axes, self.has_reshaped = added_axes, False
        # The tensors are kept, so that no other gets their ids.
        self._origins = {id(x): (x, _From.OUTPUT) for x in outputs}
        self._origins |= {id(x): (x, _From.TARGET) for x in targets}

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        operands, origin = tensors_in([args, list((kwargs or {}).values())]), _From.NEITHER
        for operand in operands:
            origin |= self._origin(operand)
        name = getattr(function, "__name__", "")
        if name in _ALONG_AN_AXIS and origin == _From.TARGET and self._added_axes > 0 and args:
            axis = args[1] if args[1:] else (kwargs or {}).get("dim")
            if axis in (None, -1) and args[0].ndim > 1 and args[0].shape[-1] == 1:
                self.has_reshaped, args = True, (args[0].squeeze(-1), *args[1:])
        elif _From.TARGET in origin and self._added_axes:
            others = [x for x in operands if self._origin(x) != _From.TARGET]
            args = [self._reshaped_back(arg, others) for arg in args]
            kwargs = {key: self._reshaped_back(x, others) for key, x in (kwargs or {}).items()}
            operands = tensors_in([args, list(kwargs.values())])
        size = self._broadcast_size(*operands[:2]) if operands[1:] else None
        if size and name.endswith("_loss"):
            raise _error(*operands[:2])
        result = function(*args, **all_keywords(function, kwargs))
        results = tensors_in(result)
        if size and results and results[0].numel() == size:
            raise _error(*operands[:2])
        self._origins |= {id(x): (x, origin) for x in results if origin}
        return result

    def _origin(self, tensor: Tensor) -> _From:
        return self._origins.get(id(tensor), (None, _From.NEITHER))[1]

    def _reshaped_back(self, value: Any, others: list[Tensor]) -> Any:
        if not isinstance(value, Tensor) or self._origin(value) != _From.TARGET:
            return value
        for other in others:
            has_same_rows = (other.shape[:1], other.numel()) == (value.shape[:1], value.numel())
            if has_same_rows and (value.ndim - other.ndim) * self._added_axes > 0:
                self.has_reshaped, value = True, value.reshape(other.shape)
                self._origins[id(value)] = (value, _From.TARGET)
                break
        return value

    def _broadcast_size(self, first: Tensor, second: Tensor) -> int | None:
        """Return the size of their broadcast, if that would pair targets with other rows."""
        origins = self._origin(first), self._origin(second)
        if origins[0] == origins[1] or _From.TARGET not in origins[0] | origins[1]:
            return None
        if first.numel() != second.numel() or first.ndim == second.ndim:
            return None
        try:
            size: int = torch.broadcast_shapes(first.shape, second.shape).numel()
        except RuntimeError:
            return None
        return size if size > first.numel() else None


def _error(first: Tensor, second: Tensor) -> ValueError:
    return ValueError(
        f"In the loss, shapes {tuple(first.shape)} and {tuple(second.shape)} broadcast, so that "
        f"each output is compared with the targets of all rows. Give both one shape."
    )
