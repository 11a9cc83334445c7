"""torch's global settings, which a worker process does not inherit and a fit can depend on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial, reduce
from typing import Any

import torch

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
