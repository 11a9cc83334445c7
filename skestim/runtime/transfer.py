"""Copy tensors to a device and back, with as little synchronisation as possible."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from skestim.checks import first_line
from skestim.runtime.accelerator import copying_stream, has_float64, has_streams, is_accelerator

Failures = list[str]
"""The reasons why a fit's fast paths have failed. Each has already fallen back to a slower one."""


def to_device(
    tensor: Tensor,
    device: torch.device,
    dtype: torch.dtype | None = None,
    failures: Failures | None = None,
) -> Tensor:
    """Move a tensor. A copy to a GPU uses pinned memory, and overlaps with earlier steps."""
    if tensor.device == device or not tensor.is_cpu or tensor.is_sparse:
        return tensor.to(device, dtype)
    # Narrow first: fewer bytes are copied, and a device without float64 never receives it.
    if dtype is not None and dtype.itemsize <= tensor.itemsize:
        tensor = tensor.to(dtype)
    if has_streams(device) and not failures:
        # Pinning keeps the strides, and so refuses an expanded tensor. A clone is dense.
        dense = tensor if tensor.is_contiguous() else tensor.clone()
        try:
            tensor = _copy_on_side_stream(dense.pin_memory(), device)
        except RuntimeError as error:
            if failures is not None:
                failures.append(f"pinning memory failed ({first_line(error)})")
    return tensor.to(device).to(dtype or tensor.dtype)


def _copy_on_side_stream(pinned: Tensor, device: torch.device) -> Tensor:
    backend = torch.get_device_module(device)
    copying, computing = copying_stream(device), backend.current_stream(device)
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
    source = torch.tensor(values, dtype=target.dtype, device="cpu")
    try:
        can_pin = has_streams(target.device)
        target.copy_(source.pin_memory() if can_pin else source, non_blocking=can_pin)
    except RuntimeError:
        target.copy_(source)


def pack(tensors: Sequence[Tensor]) -> Tensor:
    """Copy tensors of any dtypes into one tensor of bytes."""
    return torch.cat([_flat(tensors[index]).view(torch.uint8) for index in _widest_first(tensors)])


def _flat(tensor: Tensor) -> Tensor:
    if tensor.stride() == (1,):
        return tensor
    flat = tensor.detach().reshape(-1)
    # A single value counts as contiguous whatever its stride, but a byte view needs stride 1.
    return flat.as_strided(flat.shape, (1,)) if flat.is_contiguous() else flat.contiguous()


def unpack(packed: Tensor, templates: Sequence[Tensor]) -> list[Tensor]:
    """Undo `pack`: return views of `packed` with the shapes and dtypes of `templates`."""
    order = _widest_first(templates)
    pieces = dict(zip(order, packed.split([templates[i].nbytes for i in order]), strict=True))
    return [pieces[index].view(x.dtype).view(x.shape) for index, x in enumerate(templates)]


def _widest_first(tensors: Sequence[Tensor]) -> list[int]:
    """Return an order in which each tensor begins at a multiple of its item size."""
    return sorted(range(len(tensors)), key=lambda index: -tensors[index].itemsize)


def to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Read tensors of one device back in a single transfer."""
    return unpack(pack(tensors).cpu(), tensors) if tensors else []


# With more values than this, a transfer takes longer than the waiting that it saves.
_MAX_VALUES = 1 << 20

Consumer = Callable[[list[Tensor]], Any]


class ReadQueue:
    """A queue of tensor lists to copy to the host, each with a callback that receives it.

    The callbacks run in order. On the CPU they run at once, since nothing needs copying. A very
    large list is not copied either: its callback receives the tensors on the device.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._entries: list[tuple[list[Tensor], Consumer]] = []
        self._n_values = 0

    def __bool__(self) -> bool:
        return bool(self._entries)

    def add(self, tensors: list[Tensor], consume: Consumer) -> None:
        """Have `consume` called with the tensors, which must not change until then."""
        if not is_accelerator(self._device):
            if self._device.type == "cpu":  # A meta tensor has no values.
                consume(tensors)
            return
        n_values = sum([tensor.numel() for tensor in tensors])
        if n_values > _MAX_VALUES and has_float64(self._device):
            self.drain()
            consume(tensors)
            return
        self._entries.append((tensors, consume))
        self._n_values += n_values
        if self._n_values > _MAX_VALUES:
            self.drain()

    def drain(self) -> None:
        """Copy the tensors that are still on the device, and run the callbacks."""
        fetch([self])
        entries, self._entries, self._n_values = self._entries, [], 0
        for tensors, consume in entries:
            consume(tensors)


def fetch(queues: Iterable[ReadQueue]) -> None:
    """Bring the tensors of several queues of one device to the host in a single transfer."""
    lists = [tensors for read_queue in queues for tensors, _ in read_queue._entries]
    slots = [(entry, i) for entry in lists for i, tensor in enumerate(entry) if not tensor.is_cpu]
    for (entry, i), tensor in zip(slots, to_host([entry[i] for entry, i in slots]), strict=True):
        entry[i] = tensor
