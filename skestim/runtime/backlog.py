"""Defer reads from a device, so that many of them share one transfer."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from skestim.runtime.accelerator import has_float64, is_accelerator
from skestim.runtime.transfer import to_host

# With more values than this, a transfer takes longer than the waiting that it saves.
_MAX_VALUES = 1 << 20

Consumer = Callable[[list[Tensor]], Any]


class Backlog:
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


def fetch(backlogs: Iterable[Backlog]) -> None:
    """Bring the tensors of several backlogs of one device to the host in a single transfer."""
    lists = [tensors for backlog in backlogs for tensors, _ in backlog._entries]
    slots = [(entry, i) for entry in lists for i, tensor in enumerate(entry) if not tensor.is_cpu]
    for (entry, i), tensor in zip(slots, to_host([entry[i] for entry, i in slots]), strict=True):
        entry[i] = tensor
