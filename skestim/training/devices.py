"""Choose the device, and say what to do when its memory runs out."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from skestim.checks import is_auto


class DeviceAbsentError(ValueError):
    """The device that was asked for is not on this machine."""


def resolve_device(device: Any) -> torch.device:
    """Return the device that the `device` argument means here."""
    if is_auto(device):
        available = [kind for kind in ("cuda", "mps") if _count(kind)]
        device = available[0] if available else "cpu"
    try:
        result = torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(
            f'device must be "auto", "cpu", "cuda", "cuda:1", "mps" or the like, got {device!r}.'
        ) from None
    count = _count(result.type)
    if (result.index or 0) >= count:
        raise DeviceAbsentError(
            f"device={device!r} is not available: torch {torch.__version__} sees {count} "
            f'{result.type.upper()} devices. Use device="auto" to take what there is.'
        )
    if result.type == "cuda" and result.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return result


def _count(kind: str) -> int:
    if kind in ("cpu", "meta"):
        return 1
    backend = getattr(torch, kind, None)
    return backend.device_count() if backend is not None and backend.is_available() else 0


@contextmanager
def memory_advice(remedy: str) -> Iterator[None]:
    """Put the remedy in front of torch's report that a device is full."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise torch.OutOfMemoryError(
            f"The device ran out of memory. {remedy}\n\n{error}"
        ) from error
