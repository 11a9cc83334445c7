"""Modes that change calls of torch's functions: across devices, and for the gradients of RNNs."""

import inspect
from contextlib import AbstractContextManager, nullcontext
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from skestim.runtime.accelerator import is_accelerator, widest_float
from skestim.tensors import tensors_in


def all_keywords(function: Any, keywords: dict[str, Any] | None) -> dict[str, Any]:
    """Return the keyword arguments with which a `TorchFunctionMode` is to call `function`.

    ``l1_loss`` does not hand its ``weight`` to a mode, which would silently compute an unweighted
    loss. Only its frame still has that.
    """
    if function is F.l1_loss:
        for frame, _ in walk_stack(inspect.currentframe()):
            if frame.f_code is F.l1_loss.__code__:
                return {"weight": frame.f_locals["weight"], **(keywords or {})}
    return keywords or {}


class MixingDevices(TorchFunctionMode):
    """Retries a torch function that fails on mixed devices, with its tensors copied to `device`.

    A call that succeeds is left alone. A call that would write to a copied tensor is not retried.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = all_keywords(func, kwargs)
        try:
            return func(*args, **kwargs)
        except RuntimeError:
            written = [kwargs.get("out"), args[:1] if _is_in_place(func) else None]
            if not self._has_foreign([args, list(kwargs.values())]) or self._has_foreign(written):
                raise
        return func(*self._moved(args), **{name: self._moved(v) for name, v in kwargs.items()})

    def _has_foreign(self, value: Any) -> bool:
        return any(tensor.device != self._device for tensor in tensors_in(value))

    def _moved(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.device != self._device:
            dtype = widest_float(self._device) if value.dtype == torch.float64 else value.dtype
            return value.to(dtype).to(self._device)
        return type(value)(map(self._moved, value)) if type(value) in (list, tuple) else value


def _is_in_place(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    if name.startswith("__"):
        return name.startswith("__i") or name == "__setitem__"
    return name.endswith("_")


_RNNS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


def differentiable_rnns(device: torch.device) -> AbstractContextManager[Any]:
    """Return the context for a forward pass in evaluation mode that a backward pass follows."""
    return _TrainingWithoutDropout() if is_accelerator(device) else nullcontext()


class _TrainingWithoutDropout(TorchFunctionMode):
    """cuDNN has a backward pass only in training mode. With no dropout, the result is the same."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _RNNS and not kwargs and torch.is_grad_enabled():
            place = 5 if isinstance(args[3], bool) else 6  # Packed rows come with their sizes.
            _dropout, is_training = args[place : place + 2]
            if not is_training:
                args = (*args[:place], 0.0, True, *args[place + 2 :])
        return func(*args, **all_keywords(func, kwargs))
