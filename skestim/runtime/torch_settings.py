"""torch's global and thread-local settings, which a fit must neither follow nor change."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial, reduce, wraps
from typing import Any, ClassVar, ParamSpec, TypeVar

import torch
from torch import overrides
from torch.overrides import _get_current_function_mode_stack, _pop_mode, _push_mode
from torch.utils._device import DeviceContext

_P = ParamSpec("_P")
_R = TypeVar("_R")
_ACCELERATOR = torch.accelerator.current_accelerator()  # The one that torch was built for.
# The dtypes that autocast has if it is given none.
_AUTOCAST_DTYPES = {"cpu": torch.bfloat16}
if _ACCELERATOR is not None and torch.amp.is_autocast_available(_ACCELERATOR.type):
    _AUTOCAST_DTYPES[_ACCELERATOR.type] = torch.float16


class TorchDefaults:
    """A block in which torch is as in a new process. It is a class, since a generator is slower."""

    # The default dtype belongs to the process, so the last thread to leave puts it back.
    _lock = threading.Lock()
    _blocks: ClassVar[set[Any]] = set()
    _callers_dtypes: ClassVar[list[torch.dtype]] = []
    _undo: ExitStack | None = None

    def __enter__(self) -> None:
        if (
            not torch.is_grad_enabled()
            or torch.is_inference_mode_enabled()
            or any(map(torch.is_autocast_enabled, _AUTOCAST_DTYPES))
            or overrides.has_torch_function_unary(None)  # A default device is such a mode.
        ):
            self._undo = _reset_this_thread()
        with self._lock:
            self._blocks.add(self)
            if (dtype := torch.get_default_dtype()) is not torch.float32:
                self._callers_dtypes.append(dtype)
                torch.set_default_dtype(torch.float32)

    def __exit__(self, *_: object) -> None:
        if not torch.is_grad_enabled():  # Ctrl-C has come just as a `no_grad` block ended.
            torch.set_grad_enabled(True)
        with self._lock:
            self._blocks.remove(self)
            if self._callers_dtypes and not self._blocks:
                torch.set_default_dtype(self._callers_dtypes[-1])
                self._callers_dtypes.clear()
        if self._undo is not None:
            self._undo.close()


if hasattr(os, "register_at_fork"):  # Another thread may hold the lock at that moment.
    os.register_at_fork(after_in_child=lambda: setattr(TorchDefaults, "_lock", threading.Lock()))


def with_torch_defaults(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Make a function run within `TorchDefaults`."""

    @wraps(function)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        with TorchDefaults():
            return function(*args, **kwargs)

    return wrapper


def _reset_this_thread() -> ExitStack:
    with ExitStack() as stack:
        if overrides.has_torch_function_unary(None):
            stack.enter_context(_no_default_device())
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for kind in filter(torch.is_autocast_enabled, _AUTOCAST_DTYPES):
            # The cache lasts until the caller's block ends, and so would keep old weights for a
            # module that uses autocast itself.
            off = torch.autocast(kind, _AUTOCAST_DTYPES[kind], enabled=False, cache_enabled=False)
            stack.enter_context(off)
        return stack.pop_all()


@contextmanager
def _no_default_device() -> Iterator[None]:
    """Take the default device's mode off torch's stack, which only private functions can do.

    Making the CPU the default would slow every call, and have `as_tensor` move tensors off a GPU.
    """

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


# Under `torch.backends`. The older TF32 flags come first, and general flags come before specific
# ones, since setting a flag can also set those that follow it here.
_BACKEND_FLAGS = (
    "cudnn.allow_tf32",
    "fp32_precision",
    "cuda.matmul.fp32_precision",
    *(f"cudnn.{op}fp32_precision" for op in ("", "conv.", "rnn.")),
    *(f"mkldnn.{op}.fp32_precision" for op in ("matmul", "conv", "rnn")),
    *(f"cuda.matmul.allow_{kind}_reduced_precision_reduction" for kind in ("fp16", "bf16")),
    *(f"cudnn.{name}" for name in ("enabled", "benchmark", "deterministic")),
)


def _accessors() -> Iterator[tuple[str, Callable[[], Any], Callable[[Any], Any]]]:
    yield "deterministic", torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode
    yield "matmul", torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
    for flag in _BACKEND_FLAGS:
        *path, name = flag.split(".")
        owner = reduce(getattr, path, torch.backends)
        yield flag, partial(getattr, owner, name), partial(setattr, owner, name)


def global_settings() -> dict[str, Any]:
    """Return the settings of this process."""
    settings = {}
    for name, read, _ in _accessors():
        # Reading an older TF32 flag raises if a newer flag has been set to disagree with it.
        with suppress(RuntimeError):
            settings[name] = read()
    return settings


@contextmanager
def using_settings(settings: dict[str, Any]) -> Iterator[None]:
    """Take over another process's settings for the length of the block."""
    before = global_settings()
    try:
        _apply(settings)
        yield
    finally:
        _apply(before)


def _apply(settings: dict[str, Any]) -> None:
    for name, _, write in _accessors():
        if name in settings and global_settings().get(name) != settings[name]:
            write(settings[name])
