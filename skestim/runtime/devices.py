"""Read the arguments `device` and `precision`, and add advice to torch's errors about devices."""

import re
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

from skestim.checks import check_choice, first_line, is_auto
from skestim.runtime.accelerator import (
    accelerator_type,
    check_runs,
    device_count,
    has_float64,
    is_accelerator,
)


class DeviceAbsentError(ValueError):
    """The device that was asked for is not on this machine, or this torch cannot run it."""


def resolve_devices(device: Any) -> list[torch.device]:
    """Return the devices that the `device` argument means here: one, unless it is a list."""
    if not isinstance(device, list | tuple):
        return [resolve_device(device)]
    devices = list(map(resolve_device, device))
    kinds = {resolved.type for resolved in devices}
    distinct_gpus = len(set(filter(is_accelerator, devices))) == len(devices) and len(kinds) == 1
    if kinds != {"cpu"} and not distinct_gpus:
        raise ValueError(
            f'A list of devices must be like ["cuda:0", "cuda:1"], each named once, or like '
            f'["cpu", "cpu"]. Got {device!r}.'
        )
    return devices


def resolve_device(device: Any, local_rank: int | None = None) -> torch.device:
    """Return the device that `device` means. Of several processes, each has a GPU of its own."""
    if local_rank is not None and isinstance(device, list | tuple):
        raise ValueError("With distributed=True each process has one device, so device is no list.")
    if is_auto(device) and local_rank is None:
        return _first_that_runs()
    result = _indexed((accelerator_type() or "cpu") if is_auto(device) else device, local_rank)
    if is_accelerator(result) and (failure := _failure_to_run(result)) is not None:
        raise DeviceAbsentError(f'{failure} Install a build for that card, or set device="cpu".')
    if is_auto(device) and not has_float64(result):
        return torch.device("cpu")  # This is a laptop's only GPU, which processes cannot share.
    return result


def _first_that_runs() -> torch.device:
    """Return the current GPU, or else another that this torch can run, or else the CPU."""
    if (kind := accelerator_type()) is None:
        return torch.device("cpu")
    for index in dict.fromkeys([_indexed(kind, None).index, *range(device_count(kind))]):
        if (failure := _failure_to_run(torch.device(kind, index))) is None:
            return torch.device(kind, index)
        warnings.warn(f'{failure} So device="auto" passes over it.', stacklevel=2)
    return torch.device("cpu")


def _failure_to_run(device: torch.device) -> str | None:
    try:
        check_runs(device)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        return f"torch {torch.__version__} cannot run on {device} ({first_line(error)})."
    return None


def _indexed(device: Any, local_rank: int | None) -> torch.device:
    """Return a device that this machine has, with an index if it is a GPU."""
    try:
        result = torch.device(device)
    except (RuntimeError, TypeError):
        # torch knows a vendor's name for its devices only where the vendor's package is installed.
        raise DeviceAbsentError(
            f'device must be "auto", "cpu", "cuda", "cuda:1", "mps" or the like, got {device!r}.'
        ) from None
    count, lacks_index = device_count(result.type), is_accelerator(result) and result.index is None
    if lacks_index and local_rank is not None:
        result = torch.device(result.type, local_rank if count > 1 else 0)
    if (result.index or 0) >= count:
        raise DeviceAbsentError(
            f"device={device!r} is not available: torch {torch.__version__} sees {count} "
            f'{result.type.upper()} devices. Use device="auto" to take what there is.'
        )
    if lacks_index and result.index is None:
        return torch.device(result.type, torch.accelerator.current_device_index())
    return result


@contextmanager
def device_advice(remedy_for_memory: str) -> Iterator[None]:
    """Put a remedy in front of torch's report that a device is full, or that devices are mixed."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise torch.OutOfMemoryError(
            f"The device ran out of memory. {remedy_for_memory}\n\n{error}"
        ) from error
    except RuntimeError as error:
        if not re.search("same device|two (different )?devices|not been allocated on", str(error)):
            raise
        raise RuntimeError(
            f"Tensors on the CPU and on a GPU were mixed. In the module, keep constants with "
            f"register_buffer, and make new tensors with device=x.device. Or else set "
            f'device="cpu".\n\n{error}'
        ) from error


class Precision(NamedTuple):
    """The dtype of the weights, and that of the forward pass. `None` leaves each as it is."""

    weights: torch.dtype | None = None
    compute: torch.dtype | None = None


_PRECISIONS = {
    "auto": Precision(),
    "float32": Precision(torch.float32),
    "float64": Precision(torch.float64),
    "bfloat16": Precision(torch.float32, torch.bfloat16),
    "float16": Precision(torch.float32, torch.float16),
}
_SHORT_NAMES = {"fp32": "float32", "fp64": "float64", "bf16": "bfloat16", "fp16": "float16"}


def resolve_precision(precision: Any) -> Precision:
    """Read the `precision` argument."""
    name = str(precision).removeprefix("torch.")
    return _PRECISIONS[check_choice("precision", _SHORT_NAMES.get(name, name), _PRECISIONS)]


def autocast(device: torch.device, dtype: torch.dtype | None) -> AbstractContextManager[Any]:
    """Return the context for a forward pass in `dtype`, which does nothing if that is `None`."""
    if dtype is None or device.type == "meta":
        return nullcontext()
    return torch.autocast(device.type, dtype, cache_enabled=False)
