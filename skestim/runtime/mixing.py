"""Let code that holds tensors on one device work on tensors of another."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from skestim.runtime.accelerator import widest_float
from skestim.runtime.keywords import all_keywords
from skestim.tensors import tensors_in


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
