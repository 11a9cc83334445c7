"""Query what a device can do, so that other code need not test for "cuda" or "mps".

Where `torch.accelerator` has no function that works for all vendors, the device's module is used,
such as `torch.xpu`. These modules name their functions as `torch.cuda` does.
"""

import re
from functools import cache
from typing import Any

import torch
from torch import Tensor

# Used for a device that does not report its free memory.
_ASSUMED_FREE_BYTES = 1 << 30
# torch makes no new streams. It hands out those of a pool in turn, and so each again and again.
_STREAMS_IN_POOL = 32
_STREAMS_IN_USE: list[Any] = []


def is_accelerator(device: torch.device) -> bool:
    """Tell whether a device is a GPU or the like, and not the CPU or the meta device."""
    return device.type not in ("cpu", "meta")


def device_count(kind: str) -> int:
    """Return how many devices of a type, such as "cuda", this process can use."""
    if kind in ("cpu", "meta"):
        return 1
    backend = getattr(torch, kind, None)
    return backend.device_count() if backend is not None and backend.is_available() else 0


def accelerator_type() -> str | None:
    """Return the type of this machine's GPUs, if it has any."""
    device = torch.accelerator.current_accelerator(check_available=True)
    return None if device is None else device.type


def current_gpu() -> int | None:
    """Return the index of this thread's GPU, or `None` if no GPU has been initialised yet."""
    is_initialized = getattr(getattr(torch, accelerator_type() or "", None), "is_initialized", None)
    return torch.accelerator.current_device_index() if is_initialized and is_initialized() else None


@cache
def check_runs(device: torch.device) -> None:
    """Raise if a kernel cannot be launched, as on a card that this torch was not built for."""
    torch.ones(1, device=device).add(1)


@cache
def has_float64(device: torch.device) -> bool:
    """Tell whether a device computes in float64. Apple's GPUs do not, nor some of Intel's."""
    try:
        torch.ones((), dtype=torch.float64, device=device)
    except (RuntimeError, TypeError) as error:
        if isinstance(error, TypeError) or re.search("float64|fp64|double", str(error), re.I):
            return False
        raise
    return True


@cache
def has_sparse_tensors(device: torch.device) -> bool:
    """Tell whether a device has what sparse rows and sparse gradients need."""
    try:
        entries = torch.ones(1, 1, device="cpu").to_sparse().to(device)
        (entries + entries).coalesce().to_dense().sparse_mask(entries)
    except NotImplementedError:
        return False
    return True


def widest_float(device: torch.device) -> torch.dtype:
    """Return float64, where the device has it."""
    return torch.float64 if has_float64(device) else torch.float32


def as_float64(tensor: Tensor) -> Tensor:
    """Return a tensor in float64, on the CPU if its own device has none."""
    return (tensor if tensor.is_cpu or has_float64(tensor.device) else tensor.cpu()).double()


def free_bytes(device: torch.device) -> int:
    """Return an accelerator's free memory, including what torch has cached but does not use."""
    backend = torch.get_device_module(device)
    if hasattr(backend, "mem_get_info"):
        cached = backend.memory_reserved(device) - backend.memory_allocated(device)
        return int(backend.mem_get_info(device)[0] + cached)
    if hasattr(backend, "recommended_max_memory"):
        return max(int(backend.recommended_max_memory() - backend.current_allocated_memory()), 0)
    return _ASSUMED_FREE_BYTES


def has_tested_replay(device: torch.device) -> bool:
    """Tell whether replay has passed its tests on a real device of this kind."""
    return device.type == "cpu"


def graph_class(device: torch.device) -> Any:
    """Return the device's class like `torch.cuda.CUDAGraph`, or `None` if it has no graphs."""
    return getattr(getattr(torch, device.type, None), f"{device.type.upper()}Graph", None)


def has_streams(device: torch.device) -> bool:
    """Tell whether a device can copy on one stream while it computes on another."""
    return is_accelerator(device) and hasattr(torch.get_device_module(device), "stream")


def unused_stream(device: torch.device) -> Any:
    """Return a stream that has not been returned before, or `None` if there is no other."""
    for _ in range(_STREAMS_IN_POOL):
        if (stream := torch.get_device_module(device).Stream(device)) not in _STREAMS_IN_USE:
            _STREAMS_IN_USE.append(stream)
            return stream
    return None


@cache
def copying_stream(device: torch.device) -> Any:
    """Return the stream on which batches are sent to a device."""
    return unused_stream(device)
