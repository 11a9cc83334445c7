"""Choose the device, and say what to do when it cannot run a model."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from skestim.checks import is_auto
from skestim.inputs.nested import leaves
from skestim.runtime.accelerator import (
    accelerator_type,
    device_count,
    graph_class,
    has_float64,
    has_sparse_tensors,
    is_accelerator,
)
from skestim.training.model import Model
from skestim.training.modules import named_tensors, sparse_tables

# Multiplications for a row. With fewer, a CPU has made a step before a GPU has launched it.
_MIN_WORK_WITHOUT_GRAPHS = 1 << 21
_USUAL_LENGTH = 64


class DeviceAbsentError(ValueError):
    """The device that was asked for is not on this machine."""


def resolve_devices(device: Any) -> list[torch.device]:
    """Return the devices that the `device` argument means here: one, unless it is a list."""
    if not isinstance(device, list | tuple):
        return [resolve_device(device)]
    devices = list(map(resolve_device, device))
    kinds = {own.type for own in devices}
    are_own_gpus = len(set(filter(is_accelerator, devices))) == len(devices) and len(kinds) == 1
    if kinds != {"cpu"} and not are_own_gpus:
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
        device = accelerator_type() or "cpu"
        if local_rank is not None and not has_float64(torch.device(device)):
            device = "cpu"  # A laptop's one GPU cannot be shared out.
    try:
        result = torch.device(device)
    except (RuntimeError, TypeError):
        # torch knows a vendor's name for its devices only where the vendor's package is installed.
        raise DeviceAbsentError(
            f'device must be "auto", "cpu", "cuda", "cuda:1", "mps" or the like, got {device!r}.'
        ) from None
    count, has_choice = device_count(result.type), is_accelerator(result) and result.index is None
    if has_choice and local_rank is not None:
        result = torch.device(result.type, local_rank if count > 1 else 0)
    if (result.index or 0) >= count:
        raise DeviceAbsentError(
            f"device={device!r} is not available: torch {torch.__version__} sees {count} "
            f'{result.type.upper()} devices. Use device="auto" to take what there is.'
        )
    if has_choice and result.index is None:
        return torch.device(result.type, torch.accelerator.current_device_index())
    return result


def suited_device(model: Model, device: torch.device, *, is_chosen: bool) -> torch.device:
    """Return `device`, or else the CPU if that is better and the user has left the choice open."""
    if not is_accelerator(device):
        return device
    lack = _lack(model, device)
    if lack is not None and is_chosen:
        raise ValueError(lack)
    is_laptops = not has_float64(device) and graph_class(device) is None
    is_slower = is_laptops and _work_per_row(model) < _MIN_WORK_WITHOUT_GRAPHS
    return torch.device("cpu") if not is_chosen and (lack or is_slower) else device


def _lack(model: Model, device: torch.device) -> str | None:
    """Say what the model needs and the device does not have."""
    format = model.format(labelled=False)
    dtypes = [tensor.dtype for tensor in named_tensors(model.module).values()]
    if torch.float64 in [*dtypes, *leaves(format.dtypes)] and not has_float64(device):
        return (
            f"The model has weights, buffers or input_dtypes in float64, and {device.type} has no "
            f'float64. Set device="cpu", or use float32, as with precision="float32".'
        )
    has_sparse_rows = format.keep_sparse and any(part.sparse for part in leaves(model.schema))
    if (has_sparse_rows or sparse_tables(model.module)) and not has_sparse_tensors(device):
        return (
            f"The model has sparse rows or sparse gradients, and {device.type} has no sparse "
            f'tensors. Set device="cpu".'
        )
    return None


def _work_per_row(model: Model) -> int:
    """Guess at the multiplications: each weight is used once for each step or pixel of a row."""
    layers = list(model.module.modules())
    tables = {layer.weight for layer in layers if isinstance(layer, nn.Embedding | nn.EmbeddingBag)}
    n_weights = sum(weight.numel() for weight in model.module.parameters() if weight not in tables)
    positions = [1]
    for part in leaves(model.schema):
        shape = [_USUAL_LENGTH if size is None else size for size in part.shape]
        is_ids = tables and part.integer
        # Of several axes, the shortest is taken for the channels.
        positions.append(math.prod(shape if is_ids else sorted(shape)[1:]))
    return n_weights * max(positions)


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
