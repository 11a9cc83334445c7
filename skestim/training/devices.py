"""Choose the device, and say what to do when its memory runs out."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from skestim.checks import is_auto


class DeviceAbsentError(ValueError):
    """The device that was asked for is not on this machine."""


def resolve_devices(device: Any) -> list[torch.device]:
    """Return the devices that the `device` argument means here: one, unless it is a list."""
    if not isinstance(device, list | tuple):
        return [resolve_device(device)]
    devices = list(map(resolve_device, device))
    kinds = {own.type for own in devices}
    if kinds != {"cpu"} and (kinds != {"cuda"} or len(set(devices)) < len(devices)):
        raise ValueError(
            f'A list of devices must be like ["cuda:0", "cuda:1"], each named once, or like '
            f'["cpu", "cpu"]. Got {device!r}.'
        )
    return devices


def resolve_device(device: Any, local_rank: int | None = None) -> torch.device:
    """Return the device that `device` means. Of several processes, each has a GPU of its own."""
    if local_rank is not None and isinstance(device, list | tuple):
        raise ValueError("With distributed=True each process has one device, so device is no list.")
    if is_auto(device):
        kinds = ("cuda", "mps") if local_rank is None else ("cuda",)
        available = [kind for kind in kinds if _count(kind)]
        device = available[0] if available else "cpu"
    try:
        result = torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(
            f'device must be "auto", "cpu", "cuda", "cuda:1", "mps" or the like, got {device!r}.'
        ) from None
    if result.type == "cuda" and result.index is None and local_rank is not None:
        result = torch.device("cuda", local_rank if _count("cuda") > 1 else 0)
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
