"""Record the kernels of one call, and the memory that each reads and writes.

torch has no public name for dispatch modes or for an operator's schema. They are used in this
package only, and a failure of either leaves the step to run eagerly.
"""

import weakref
from collections.abc import Callable, Iterator
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode

from skestim.inputs.nested import Tree, map_leaves
from skestim.training.capture.host import CannotCaptureError, HostConstants, Scalar, tensors_in

aten = torch.ops.aten
# Their results have shapes that depend on values, and torch does not tag them so.
_UNTAGGED_DYNAMIC = {"_pack_padded_sequence", "_ctc_loss", "resize_", "resize_as_", "set_"}
_PLAIN_DRAWS = {"bernoulli", "exponential", "normal", "rand", "randn", "uniform"}
_READS = "it reads a tensor's values"


class Place(NamedTuple):
    """Where a tensor lies: in which block of memory, and how."""

    block: int
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def within(self, storage: UntypedStorage) -> Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        return tensor.set_(storage, self.offset, self.shape, self.strides)


def layout_of(tensor: Tensor) -> tuple[torch.dtype, int, tuple[int, ...], tuple[int, ...]]:
    """Return a `Place` but for its block."""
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


class Kernel(NamedTuple):
    """One call of an operator, with a `Place` for each tensor."""

    operator: Any
    args: list[Any]
    kwargs: dict[str, Any]
    results: list[Place | None]
    in_place: bool

    def blocks(self) -> list[int]:
        return list(_blocks_in([self.args, list(self.kwargs.values()), self.results]))


class Tape(TorchDispatchMode):
    """The kernels of a dry run: afterwards, all memory that was there before is as it was.

    If it is `steady`, every random draw is replaced by a constant, so that two runs compare.

    Attributes
    ----------
    kernels : list of Kernel
        Views are left out, since a `Place` says all about them.
    sizes : list of int
        The bytes of each block.
    outside : dict
        The blocks that the call did not allocate: its inputs, weights and constants.
    written : set of int
        Those of them that it changed.
    host : HostConstants
        What a step on a GPU has read from the CPU.
    host_blocks : set of int
        The results that a GPU's kernels have left on the CPU, for each other.
    outputs : tree of Tensor
        The call's result, which `place` finds on the tape.
    """

    def __init__(
        self,
        call: Callable[[], Tree],
        device: torch.device,
        max_bytes: int,
        *,
        steady: bool = False,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.device = device
        self.kernels: list[Kernel] = []
        self.sizes: list[int] = []
        self.outside: dict[int, UntypedStorage] = {}
        self.host, self.host_blocks = HostConstants(), set[int]()
        self._spare_bytes, self._steady = max_bytes, steady
        self._blocks: weakref.WeakKeyDictionary[UntypedStorage, int] = weakref.WeakKeyDictionary()
        # Of the outside blocks that the call could change: the memory, and a copy from before.
        self._originals: dict[int, tuple[Tensor, Tensor]] = {}
        try:
            with self:
                self.outputs = call()
            map_leaves(self.place, self.outputs)
        finally:
            self.written = self.rewind()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or else the first call imports the compiler, which takes seconds.

    @property
    def is_random(self) -> bool:
        return any(torch.Tag.nondeterministic_seeded in k.operator.tags for k in self.kernels)

    def bytes_of(self, block: int) -> Tensor:
        """Return an outside block as a tensor."""
        return torch.empty(0, dtype=torch.uint8, device=self.device).set_(self.outside[block])

    def writable(self) -> list[Tensor]:
        """Return the outside blocks that the call could change."""
        return [now for now, _ in self._originals.values()]

    def rewind(self) -> set[int]:
        """Put the outside blocks back as they were at first. Return those that had changed."""
        blocks = {
            block: (now.view(torch.uint8), before.view(torch.uint8))
            for block, (now, before) in self._originals.items()
        }
        differ = [(now != before).any() for now, before in blocks.values()]
        changed = set(compress(blocks, torch.stack(differ).tolist())) if differ else set()
        for block in changed:
            blocks[block][0].copy_(blocks[block][1])
        return changed

    def last_uses(self) -> list[set[int]]:
        """Return, for each kernel, the call's own blocks that no later one needs."""
        last = {block: i for i, kernel in enumerate(self.kernels) for block in kernel.blocks()}
        ended: list[set[int]] = [set() for _ in self.kernels]
        for block in last.keys() - self.outside.keys():
            ended[last[block]].add(block)
        return ended

    def place(self, tensor: Tensor, *, is_new: bool = False, is_source: bool = False) -> Place:
        """Find a tensor on the tape. The source of a gathering is only read, so needs no copy."""
        _check_plain(tensor)
        storage = tensor.untyped_storage()
        if storage not in self._blocks:
            if tensor.device != self.device and not (is_new and tensor.is_cpu):
                raise CannotCaptureError(f"it has a tensor on {tensor.device}")
            block = self._blocks[storage] = len(self.sizes)
            self.sizes.append(storage.nbytes())
            if tensor.device != self.device:
                self.host_blocks.add(block)
            if is_new:
                self._spend(storage)
            else:
                self.outside[block] = storage
        block = self._blocks[storage]
        if block in self.outside and block not in self._originals and not is_source:
            self._spend(storage)
            whole = torch.empty(0, dtype=tensor.dtype, device=self.device).set_(storage)
            self._originals[block] = (whole, whole.clone())
        return Place(block, *layout_of(tensor))

    def _spend(self, storage: UntypedStorage) -> None:
        self._spare_bytes -= storage.nbytes()
        if self._spare_bytes < 0:
            raise CannotCaptureError("it is too large to gain from a replay")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A literal such as torch.tensor([0.0]) is new in each call, and may be written to.
        operator = aten.clone.default if func is aten.lift_fresh.default else func
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        if name == "set_" and self._is_placeholder(args[0]):
            return operator(*args, **kwargs)  # So cuDNN's RNNs make a view of all their weights.
        if self.device.type != "cpu":
            tensors = tensors_in([args, list(kwargs.values())])
            target = torch.device(kwargs.get("device") or (tensors[0].device if tensors else "cpu"))
            if target.type == "cpu" and all(map(self._is_hosts, tensors)):
                return self.host.run(operator, tensors, args, kwargs)
            if target.type == "cpu" and not operator.is_view and name in ("_to_copy", "copy_"):
                raise CannotCaptureError(_READS)
            args = self._sent_beforehand(name, args, kwargs)
        _check_replayable(operator, args)

        if name in ("index", "index_select"):
            placed = [self.place(args[0], is_source=True), *self._placed(args[1:])]
        else:
            placed = self._placed(args)
        placed_kwargs = {key: self._placed(value) for key, value in kwargs.items()}
        n_blocks = len(self.sizes)
        result = operator(*args, **kwargs)
        if self._steady and torch.Tag.nondeterministic_seeded in operator.tags:
            _steady(name, args, result)

        # Beside tensors, a kernel may return sizes. With none, it has read or checked values.
        is_mutable = operator._schema.is_mutable
        if not any(x.device == self.device for x in tensors_in(result)) and not is_mutable:
            if operator.is_view:
                return result
            raise CannotCaptureError(_READS)
        results = [
            self.place(value, is_new=True) if isinstance(value, Tensor) else None
            for value in flattened(result)
        ]
        allocates = len(self.sizes) > n_blocks
        if allocates or (is_mutable and torch.Tag.inplace_view not in operator.tags):
            self.kernels.append(Kernel(operator, placed, placed_kwargs, results, not allocates))
        return result

    def _is_placeholder(self, tensor: Tensor) -> bool:
        block = self._blocks.get(tensor.untyped_storage())
        return not tensor.numel() and block is not None and block not in self.outside

    def _is_hosts(self, tensor: Tensor) -> bool:
        """Tell whether a tensor is the CPU's own, in a step on another device."""
        _check_plain(tensor)
        is_beside = tensor.is_cpu and self.device.type != "cpu"
        return is_beside and tensor.untyped_storage() not in self._blocks

    def _sent_beforehand(self, name: str, args: Any, kwargs: Any) -> Any:
        """Replace the CPU's tensors by copies on the device, which a replay finds there."""
        dtype = args[0].dtype if name == "copy_" else kwargs.get("dtype")

        def sent(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [sent(item) for item in value]
            is_copied = name in ("_to_copy", "copy_")
            if isinstance(value, Tensor) and self._is_hosts(value) and (value.ndim or is_copied):
                self.host.read(value)
                return value.to((is_copied and dtype) or value.dtype).to(self.device)
            return value

        return sent(args)

    def _placed(self, value: Any) -> Any:
        if isinstance(value, torch.Generator):
            raise CannotCaptureError("it draws from a generator of its own")
        if isinstance(value, list | tuple):
            return [self._placed(item) for item in value]
        if not isinstance(value, Tensor):
            return value
        if self._is_hosts(value) and not value.ndim:
            self.host.read(value)
            return Scalar(value.item(), value.dtype)
        return self.place(value)


def flattened(result: Any) -> list[Any]:
    """Return a kernel's results in one list, as `Kernel.results` has them."""
    if isinstance(result, list | tuple):
        return [value for item in result for value in flattened(item)]
    return [result]


def _blocks_in(value: Any) -> Iterator[int]:
    if isinstance(value, Place):
        yield value.block
    elif isinstance(value, list):
        for item in value:
            yield from _blocks_in(item)


def _check_plain(tensor: Tensor) -> None:
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if not is_plain or tensor.is_nested or tensor.is_complex() or tensor.is_quantized:
        raise CannotCaptureError("it has tensors that are not plain and dense")


def _steady(name: str, args: Any, result: Any) -> None:
    if name == "native_dropout":
        result[0].copy_(args[0])
        result[1].fill_(True)
    elif name.rstrip("_").removesuffix("_like") in _PLAIN_DRAWS:
        result.fill_(1 if name.startswith("bernoulli") else 0.5)
    else:
        raise CannotCaptureError(f"its stack could not be checked, since it draws with {name}")


def _check_replayable(operator: Any, args: Any) -> None:
    name = operator.overloadpacket.__name__
    if operator.namespace != "aten":
        raise CannotCaptureError(f"it calls {operator}, which is not a kernel of torch's")
    if name == "mkldnn_rnn_layer":
        raise CannotCaptureError("its LSTM keeps what the backward pass needs only under autograd")
    if name == "_cudnn_rnn" and args[11] and args[12]:
        raise CannotCaptureError("the dropout between its RNN's layers has a generator of cuDNN's")
    if torch.Tag.data_dependent_output in operator.tags:
        raise CannotCaptureError(_READS)
    is_dynamic = torch.Tag.dynamic_output_shape in operator.tags or name in _UNTAGGED_DYNAMIC
    if name == "index":
        is_dynamic = any(i is not None and i.dtype in (torch.bool, torch.uint8) for i in args[1])
    if is_dynamic:
        raise CannotCaptureError(f"it has shapes that depend on the data, from {name}")
