"""See which shape of target a loss is written for, and keep it from broadcasting across rows."""

from collections.abc import Callable, Iterable
from enum import Flag, auto
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from skestim.runtime.modes import all_keywords
from skestim.tensors import tensors_in

_FLATTENING = ("squeeze", "flatten", "ravel", "view", "reshape", "__getitem__", "select", "unbind")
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
    """Watches one call of a loss, whose targets may have `added_axes` to match the outputs.

    Where a target meets as many values in the shape that it had before, it is reshaped back. Any
    other broadcast of (n,) with (n, 1) is an error, which a final ``mean()`` would hide. A loss
    that pairs rows on purpose compares outputs with outputs and targets with targets, and passes.

    Attributes
    ----------
    has_used_new_shape : bool
        Whether anything has been computed from a target that was not reshaped back.
    """

    def __init__(
        self, outputs: Iterable[Tensor], targets: Iterable[Tensor], added_axes: int
    ) -> None:
        super().__init__()
        self._added_axes, self._targets = added_axes, {id(x): x for x in targets}
        self.has_used_new_shape = self._has_reshaped = False
        self._flattens_output = self._uses_added_axis = False
        # The tensors are kept, so that no other gets their ids.
        self._origins = {id(x): (x, _From.OUTPUT) for x in outputs}
        self._origins |= {key: (x, _From.TARGET) for key, x in self._targets.items()}

    @property
    def wants_given_shape(self) -> bool:
        """Whether the loss is written for targets in the shape that they have in y."""
        is_flat = self._added_axes > 0 and self._flattens_output and not self._uses_added_axis
        return self._has_reshaped or is_flat

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        operands, origin = tensors_in([args, list(kwargs.values())]), _From.NEITHER
        for operand in operands:
            origin |= self._origin(operand)
        axis = args[1] if args[1:] else kwargs.get("dim")
        if name in _ALONG_AN_AXIS and origin == _From.TARGET and self._added_axes > 0:
            self._has_reshaped |= axis in (None, -1) and _is_column(operands[0])
        elif _From.TARGET in origin and self._added_axes:
            others = [x for x in operands if self._origin(x) != _From.TARGET]
            args = [self._reshaped_back(arg, others) for arg in args]
            kwargs = {key: self._reshaped_back(x, others) for key, x in kwargs.items()}
            operands = tensors_in([args, list(kwargs.values())])
        size = self._broadcast_size(*operands[:2]) if operands[1:] else None
        if size and name.endswith("_loss"):
            raise _error(*operands[:2])
        result = function(*args, **all_keywords(function, kwargs))
        if not (results := tensors_in(result)):
            return result
        if size and results[0].numel() == size:
            raise _error(*operands[:2])
        if origin:
            self._note_shapes(name, axis, operands, results[0])
            self._origins |= {id(x): (x, origin) for x in results}
        return result

    def _note_shapes(self, name: str, axis: object, operands: list[Tensor], result: Tensor) -> None:
        """Note a flattened output, and a target that is flattened, transposed or meets a column."""
        self.has_used_new_shape |= any(id(x) in self._targets for x in operands)
        columns = [self._origin(x) for x in operands if _is_column(x)]
        is_flattened = result.shape == operands[0].shape[:-1]
        if columns == [_From.OUTPUT]:
            self._flattens_output |= is_flattened and name in _FLATTENING
        elif columns == [_From.TARGET]:
            is_transposed = result.ndim > 1 and result.shape == operands[0].shape[::-1]
            names_axis = name in _FLATTENING or (isinstance(axis, int) and axis > 0)
            self._uses_added_axis |= is_transposed or (is_flattened and names_axis)
        elif _From.TARGET in columns and len(set(columns)) > 1:
            self._uses_added_axis |= len({x.shape for x in operands if _is_column(x)}) == 1

    def _origin(self, tensor: Tensor) -> _From:
        return self._origins.get(id(tensor), (None, _From.NEITHER))[1]

    def _reshaped_back(self, value: Any, others: list[Tensor]) -> Any:
        if not isinstance(value, Tensor) or self._origin(value) != _From.TARGET:
            return value
        for other in others:
            has_same_rows = (other.shape[:1], other.numel()) == (value.shape[:1], value.numel())
            if has_same_rows and (value.ndim - other.ndim) * self._added_axes > 0:
                self._has_reshaped, value = True, value.reshape(other.shape)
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


def _is_column(tensor: Tensor) -> bool:
    return tensor.ndim > 1 and tensor.shape[-1] == 1


def _error(first: Tensor, second: Tensor) -> ValueError:
    return ValueError(
        f"In the loss, shapes {tuple(first.shape)} and {tuple(second.shape)} broadcast, so that "
        f"each output is compared with the targets of all rows. Give both one shape."
    )
