"""Keep the caller's autocast, grad mode, default dtype and default device out of skestim's work."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import overrides

# The dtypes that autocast has if it is given none.
_AUTOCAST_DTYPES = {"cpu": torch.bfloat16} | dict.fromkeys(("cuda", "mps", "xpu"), torch.float16)


class _Float32:
    """The default dtype belongs to the process, so the last thread to leave puts it back."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._n_inside = 0
        self._callers: torch.dtype | None = None

    def __enter__(self) -> None:
        with self._lock:
            self._n_inside += 1
            if (dtype := torch.get_default_dtype()) is not torch.float32:
                self._callers = dtype
                torch.set_default_dtype(torch.float32)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._n_inside -= 1
            if not self._n_inside and self._callers is not None:
                torch.set_default_dtype(self._callers)
                self._callers = None


_FLOAT32 = _Float32()


@contextmanager
def torch_defaults() -> Iterator[None]:
    """Run a block, or a function that this decorates, with torch as it is in a new process."""
    with _FLOAT32:
        autocasting = list(filter(torch.is_autocast_enabled, _AUTOCAST_DTYPES))
        lacks_grad = not torch.is_grad_enabled() or torch.is_inference_mode_enabled()
        has_modes = overrides.has_torch_function_unary(None)  # A default device is such a mode.
        if not (autocasting or lacks_grad or has_modes):
            yield
            return
        with ExitStack() as stack:
            if has_modes:
                stack.enter_context(_no_default_device())
            if lacks_grad:
                stack.enter_context(torch.inference_mode(False))
                stack.enter_context(torch.enable_grad())
            for kind in autocasting:
                # The cache lasts until the caller's block ends, and so would keep old weights for
                # a module that uses autocast itself.
                off = torch.autocast(kind, _AUTOCAST_DTYPES[kind], False, cache_enabled=False)
                stack.enter_context(off)
            yield


@contextmanager
def _no_default_device() -> Iterator[None]:
    """Take the default device's mode off torch's stack, which only private functions can do.

    Making the CPU the default would slow every call, and have `as_tensor` move tensors off a GPU.
    """
    try:
        from torch.overrides import _get_current_function_mode_stack, _pop_mode, _push_mode
        from torch.utils._device import DeviceContext
    except ImportError:
        with torch.device("cpu"):
            yield
        return

    def put(modes: list[overrides.TorchFunctionMode]) -> None:
        for _ in _get_current_function_mode_stack():
            _pop_mode()
        for mode in modes:
            _push_mode(mode)

    before = _get_current_function_mode_stack()
    try:
        put([mode for mode in before if not isinstance(mode, DeviceContext)])
        yield
    finally:
        put(before)
