"""Let code that holds tensors on one device work on tensors of another."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from skestim.runtime.accelerator import widest_float


class MixingDevices(TorchFunctionMode):
    """Retries a torch function that fails on mixed devices, with its tensors copied to `device`.

    A call that succeeds is left alone. A call that would write to a copied tensor is not retried.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        try:
            return func(*args, **kwargs)
        except RuntimeError:
            written = [kwargs.get("out"), args[:1] if _is_in_place(func) else None]
            if not any(self._foreign([args, list(kwargs.values())])) or any(self._foreign(written)):
                raise
        return func(*self._moved(args), **{name: self._moved(v) for name, v in kwargs.items()})

    def _foreign(self, value: Any) -> Iterator[bool]:
        """Yield, for each tensor in `value`, whether it is on another device."""
        if isinstance(value, Tensor):
            yield value.device != self._device
        elif isinstance(value, list | tuple):
            for item in value:
                yield from self._foreign(item)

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
