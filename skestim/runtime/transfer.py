"""Bring tensors to a device and back, with as little waiting as can be."""

from collections.abc import Sequence

import torch
from torch import Tensor

from skestim.checks import first_line
from skestim.runtime.accelerator import has_streams, side_stream

Failures = list[str]
"""Why fast paths of one fit have failed. Each has fallen back by itself, so this is a report."""


def to_device(
    tensor: Tensor,
    device: torch.device,
    dtype: torch.dtype | None = None,
    failures: Failures | None = None,
) -> Tensor:
    """Send a tensor. To a GPU it goes from pinned memory, while earlier steps are still running."""
    if tensor.device == device or not tensor.is_cpu or tensor.is_sparse:
        return tensor.to(device, dtype)
    # The narrower form travels, which also spares float64 a device that has none.
    if dtype is not None and dtype.itemsize <= tensor.itemsize:
        tensor = tensor.to(dtype)
    if has_streams(device) and not failures:
        try:
            tensor = _copy_on_side_stream(tensor.pin_memory(), device)
        except RuntimeError as error:
            if failures is not None:
                failures.append(f"pinning memory failed ({first_line(error)})")
    return tensor.to(device).to(dtype or tensor.dtype)


def _copy_on_side_stream(pinned: Tensor, device: torch.device) -> Tensor:
    backend = torch.get_device_module(device)
    copying, computing = side_stream(device, "copy"), backend.current_stream(device)
    with backend.stream(copying):
        result = pinned.to(device, non_blocking=True)
    computing.wait_stream(copying)
    result.record_stream(computing)
    return result


def overwrite(target: Tensor, values: Sequence[float]) -> None:
    """Set a few numbers on a device, in one launch or transfer, without waiting for it."""
    if len(set(values)) == 1:
        target.fill_(values[0])
        return
    given = torch.tensor(values, dtype=target.dtype, device="cpu")
    try:
        pins = has_streams(target.device)
        target.copy_(given.pin_memory() if pins else given, non_blocking=pins)
    except RuntimeError:
        target.copy_(given)


def pack(tensors: Sequence[Tensor]) -> Tensor:
    """Copy tensors of any dtypes into one tensor of bytes."""
    flat = [tensors[index].detach().reshape(-1) for index in _widest_first(tensors)]
    # A single value counts as contiguous whatever its stride, and a view of bytes does not agree.
    strided = (x.as_strided(x.shape, (1,)) if x.is_contiguous() else x.contiguous() for x in flat)
    return torch.cat([values.view(torch.uint8) for values in strided])


def unpack(packed: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """Undo `pack`, with views."""
    order = _widest_first(like)
    pieces = dict(zip(order, packed.split([like[index].nbytes for index in order]), strict=True))
    return [pieces[index].view(x.dtype).view(x.shape) for index, x in enumerate(like)]


def _widest_first(tensors: Sequence[Tensor]) -> list[int]:
    """Return an order in which each tensor begins at a multiple of its item size."""
    return sorted(range(len(tensors)), key=lambda index: -tensors[index].itemsize)


def to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Read tensors of one device back in a single transfer."""
    return unpack(pack(tensors).cpu(), tensors) if tensors else []
