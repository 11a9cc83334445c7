"""The CPU's part in a step that runs on a GPU.

A graph holds only the GPU's kernels, so whatever the CPU has worked out is frozen into it. That
is right if it depends on nothing but constants, such as a loss's class weights or a range of
positions that is sent over in each step.
"""

import weakref
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from skestim.replay.rules import CannotCaptureError
from skestim.tensors import tensors_in

# A constant must be small, since it is compared with its recorded value before every replay.
_MAX_VALUES = 1 << 16


class HostConstants:
    """The existing CPU tensors that a recorded call has read, with their values at that time."""

    def __init__(self) -> None:
        self._read: list[tuple[Tensor, Tensor]] = []
        self._derived = weakref.WeakSet[UntypedStorage]()

    def __bool__(self) -> bool:
        return bool(self._read)

    def have_changed(self) -> bool:
        return not all(tensor.equal(before) for tensor, before in self._read)

    def read(self, tensor: Tensor) -> None:
        if tensor.untyped_storage() in self._derived:
            return
        if tensor.numel() > _MAX_VALUES or tensor.requires_grad:
            raise CannotCaptureError(
                f"it reads a tensor of shape {tuple(tensor.shape)} on the CPU: make that a buffer"
            )
        self._read.append((tensor, tensor.clone()))

    def run(self, operator: Any, tensors: list[Tensor], args: Any, kwargs: Any) -> Any:
        """Call one of the CPU's kernels. `tensors` are those among its arguments."""
        if torch.Tag.nondeterministic_seeded in operator.tags:
            raise CannotCaptureError("it draws random numbers on the CPU: give them a device")
        written = [args[0], kwargs.get("out")] if operator._schema.is_mutable else []
        if any(x.untyped_storage() not in self._derived for x in tensors_in(written)):
            raise CannotCaptureError("it changes a tensor on the CPU: make that a buffer")
        for tensor in tensors:
            self.read(tensor)
        result = operator(*args, **kwargs)
        given = {tensor.untyped_storage() for tensor in tensors}
        self._derived.update({tensor.untyped_storage() for tensor in tensors_in(result)} - given)
        return result
