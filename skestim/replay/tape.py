"""Record the kernels of one call, and the memory that each reads and writes.

A graph holds only the GPU's kernels, so whatever the CPU has worked out is frozen into it. That
is right if it depends on nothing but constants, such as a loss's class weights or a range of
positions that is sent over in each step.

torch has no public name for dispatch modes or for an operator's schema. Here, a failure of
either leaves the step to run eagerly.
"""

import weakref
from collections.abc import Callable, Iterator
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode

from skestim.inputs.nested import Tree, map_leaves
from skestim.replay.known import (
    READS_VALUES,
    CannotCaptureError,
    check_plain,
    check_replayable,
)
from skestim.runtime.accelerator import widest_float
from skestim.tensors import flattened, tensors_in


class Place(NamedTuple):
    """Where a tensor lies: its block, which is a storage's number on the tape, and its layout."""

    block: int
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def within(self, storage: UntypedStorage) -> Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        return tensor.set_(storage, self.offset, self.shape, self.strides)


class Scalar(NamedTuple):
    """A number that a GPU's kernel takes as a tensor on the CPU."""

    value: Any
    dtype: torch.dtype


class Kernel(NamedTuple):
    """One call of an operator, with a `Place` for each tensor."""

    operator: Any
    args: list[Any]
    kwargs: dict[str, Any]
    results: list[Place | None]
    in_place: bool

    def blocks(self) -> list[int]:
        return list(blocks_in([self.args, list(self.kwargs.values()), self.results]))


def layout_of(tensor: Tensor) -> tuple[torch.dtype, int, tuple[int, ...], tuple[int, ...]]:
    """Return the fields of a tensor's `Place`, without the block."""
    return tensor.dtype, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride()


def bound(value: Any, tensor_at: Callable[[Place], Tensor]) -> Any:
    """Put tensors back into a kernel's arguments."""
    if isinstance(value, Place):
        return tensor_at(value)
    if isinstance(value, Scalar):
        return torch.tensor(value.value, dtype=value.dtype, device="cpu")
    if isinstance(value, dict):
        return {name: bound(item, tensor_at) for name, item in value.items()}
    return [bound(item, tensor_at) for item in value] if isinstance(value, list) else value


def blocks_in(value: Any) -> Iterator[int]:
    """Yield the blocks of the places among a kernel's arguments."""
    if isinstance(value, Place):
        yield value.block
    elif isinstance(value, list):
        for item in value:
            yield from blocks_in(item)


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


aten = torch.ops.aten
_COPIES = {"_to_copy", "copy_"}
_PLAIN_DRAWS = {"bernoulli", "exponential", "normal", "rand", "randn", "uniform"}


class Tape(TorchDispatchMode):
    """Records the kernels of a dry run of `call`, and then restores all tensors that it changed.

    With `fixed_noise`, every random draw is replaced by a constant, so that runs can be compared.
    `max_bytes` gives the memory that so many kernels may touch.

    Attributes
    ----------
    kernels : list of Kernel
        Views are left out, since a `Place` describes a view fully.
    sizes : list of int
        The bytes of each block. A block is a tensor's storage, numbered in order of first use.
    outside : dict
        The blocks that the call did not allocate: its inputs, weights and constants.
    written : set of int
        The outside blocks that the call changed. It is filled only with `fixed_noise`.
    host : HostConstants
        What a step on a GPU has read from the CPU.
    host_blocks : set of int
        The blocks on the CPU that one GPU kernel writes for another to read.
    outputs : tree of Tensor
        The call's result, which `place` finds on the tape.
    """

    def __init__(
        self,
        call: Callable[[], Tree],
        device: torch.device,
        max_bytes: Callable[[int], float],
        *,
        fixed_noise: bool = False,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.device = device
        self.kernels: list[Kernel] = []
        self.sizes: list[int] = []
        self.outside: dict[int, UntypedStorage] = {}
        self.host, self.host_blocks = HostConstants(), set[int]()
        self._has_host = device.type != "cpu"
        self._n_bytes, self._max_bytes, self._fixed_noise = 0, max_bytes, fixed_noise
        self._blocks: weakref.WeakKeyDictionary[UntypedStorage, int] = weakref.WeakKeyDictionary()
        # For each outside block that the call could change: its memory, and a copy from before.
        self._originals: dict[int, tuple[Tensor, Tensor]] = {}
        try:
            with self:
                self.outputs = call()
            map_leaves(self.place, self.outputs)
            self.written = self._changed() if fixed_noise else set()
        finally:
            self.rewind()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or else the first call imports the compiler, which takes seconds.

    @property
    def is_random(self) -> bool:
        return any(torch.Tag.nondeterministic_seeded in k.operator.tags for k in self.kernels)

    def writable(self) -> list[Tensor]:
        """Return the outside blocks that the call could change."""
        return [now for now, _ in self._originals.values()]

    def rewind(self) -> None:
        """Put the outside blocks back as they were at first, or at the last `mark`."""
        for now, before in self._originals.values():
            # On the CPU, unchanged blocks are skipped: one may be a read-only mapping of a file.
            if self._has_host or not now.view(torch.uint8).equal(before.view(torch.uint8)):
                now.copy_(before)

    def mark(self) -> None:
        """Have `rewind` go back to the values that the outside blocks have now."""
        for now, before in self._originals.values():
            before.copy_(now)

    def _changed(self) -> set[int]:
        differ = [
            (now.view(torch.uint8) != before.view(torch.uint8)).any()
            for now, before in self._originals.values()
        ]
        return set(compress(self._originals, torch.stack(differ).tolist())) if differ else set()

    def targets(self) -> set[int]:
        """Return the blocks that in-place kernels write to."""
        in_place = [kernel for kernel in self.kernels if kernel.in_place]
        return set(blocks_in([kernel.kwargs.get("out", kernel.args[0]) for kernel in in_place]))

    def last_uses(self) -> list[set[int]]:
        """Return, for each kernel, the call's own blocks that no later one needs."""
        last = {block: i for i, kernel in enumerate(self.kernels) for block in kernel.blocks()}
        ended: list[set[int]] = [set() for _ in self.kernels]
        for block in last.keys() - self.outside.keys():
            ended[last[block]].add(block)
        return ended

    def place(self, tensor: Tensor, *, is_new: bool = False, is_source: bool = False) -> Place:
        """Find or add a tensor's place. The source of an index is only read, so has no backup."""
        check_plain(tensor)
        storage = tensor.untyped_storage()
        if storage not in self._blocks:
            if tensor.device != self.device and not (is_new and tensor.is_cpu):
                raise CannotCaptureError(f"it has a tensor on {tensor.device}")
            block = self._blocks[storage] = len(self.sizes)
            self.sizes.append(storage.nbytes())
            if tensor.device != self.device:
                self.host_blocks.add(block)
            if is_new:
                self._charge_bytes(storage)
            else:
                self.outside[block] = storage
        block = self._blocks[storage]
        if block in self.outside and block not in self._originals and not is_source:
            self._charge_bytes(storage)
            whole = torch.empty(0, dtype=tensor.dtype, device=self.device).set_(storage)
            self._originals[block] = (whole, whole.clone())
        return Place(block, *layout_of(tensor))

    def _charge_bytes(self, storage: UntypedStorage) -> None:
        self._n_bytes += storage.nbytes()
        if self._n_bytes > self._max_bytes(len(self.kernels)):
            raise CannotCaptureError("it is too large to gain from a replay")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A literal such as torch.tensor([0.0]) is new in each call, and may be written to.
        operator = aten.clone.default if func is aten.lift_fresh.default else func
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        if name == "set_" and self._is_placeholder(args[0]):
            return operator(*args, **kwargs)  # cuDNN's RNNs view all their weights this way.
        if operator.is_view:
            check_plain(args[0])
            result, storage = operator(*args, **kwargs), args[0].untyped_storage()
            if all(view.untyped_storage() is storage for view in tensors_in(result)):
                return result
        if self._has_host:
            tensors = tensors_in([args, list(kwargs.values())])
            target = torch.device(kwargs.get("device") or (tensors[0].device if tensors else "cpu"))
            if target.type == "cpu" and all(map(self._is_on_host, tensors)):
                return self.host.run(operator, tensors, args, kwargs)
            if target.type == "cpu" and name in _COPIES:
                raise CannotCaptureError(READS_VALUES)
            args = self._sent_to_device(name, args, kwargs)
        check_replayable(operator, args)
        return self._record(operator, name, args, kwargs)

    def _record(self, operator: Any, name: str, args: Any, kwargs: Any) -> Any:
        """Call a kernel, and note it with the places of its arguments and results."""
        if name in ("index", "index_select"):
            placed = [self.place(args[0], is_source=True), *self._placed(args[1:])]
        else:
            placed = self._placed(args)
        placed_kwargs = {key: self._placed(value) for key, value in kwargs.items()}
        n_blocks = len(self.sizes)
        result = operator(*args, **kwargs)
        if self._fixed_noise and torch.Tag.nondeterministic_seeded in operator.tags:
            _fix_noise(name, args, result)

        results = [
            self.place(value, is_new=True) if isinstance(value, Tensor) else None
            for value in flattened(result)
        ]
        is_mutable = operator._schema.is_mutable
        if not is_mutable and not any(results):  # It has returned values, or checked them.
            raise CannotCaptureError(READS_VALUES)
        allocates = len(self.sizes) > n_blocks
        if allocates or (is_mutable and torch.Tag.inplace_view not in operator.tags):
            self.kernels.append(Kernel(operator, placed, placed_kwargs, results, not allocates))
        return result

    def _is_placeholder(self, tensor: Tensor) -> bool:
        block = self._blocks.get(tensor.untyped_storage())
        return not tensor.numel() and block is not None and block not in self.outside

    def _is_on_host(self, tensor: Tensor) -> bool:
        """Tell whether a step on a GPU has met a CPU tensor that is not on the tape."""
        if not (self._has_host and tensor.is_cpu):
            return False
        check_plain(tensor)
        return tensor.untyped_storage() not in self._blocks

    def _sent_to_device(self, name: str, args: Any, kwargs: Any) -> Any:
        """Replace CPU tensors by copies on the device, which a replay treats as constants."""
        dtype = args[0].dtype if name == "copy_" else kwargs.get("dtype")
        widest = widest_float(self.device)

        def sent(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [sent(item) for item in value]
            is_copied = name in _COPIES
            if isinstance(value, Tensor) and self._is_on_host(value) and (value.ndim or is_copied):
                self.host.read(value)
                wanted = (is_copied and dtype) or value.dtype
                return value.to(widest if wanted == torch.float64 else wanted).to(self.device)
            return value

        return sent(args)

    def _placed(self, value: Any) -> Any:
        if isinstance(value, torch.Generator):
            raise CannotCaptureError("it draws from a generator of its own")
        if isinstance(value, list | tuple):
            return [self._placed(item) for item in value]
        if not isinstance(value, Tensor):
            return value
        if self._is_on_host(value) and not value.ndim:
            self.host.read(value)
            return Scalar(value.item(), value.dtype)
        return self.place(value)


def _fix_noise(name: str, args: Any, result: Any) -> None:
    if name == "native_dropout":
        result[0].copy_(args[0])
        result[1].fill_(True)
    elif name.rstrip("_").removesuffix("_like") in _PLAIN_DRAWS:
        result.fill_(1 if name.startswith("bernoulli") else 0.5)
    else:
        raise CannotCaptureError(f"its stack could not be checked, since it draws with {name}")
