"""Record the kernels of one call, and the memory that each reads and writes.

torch has no public name for dispatch modes or for an operator's schema. They are used here and in
`program` only, and a failure of either leaves the step to run eagerly.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode

from skestim.inputs.nested import Tree, map_leaves

aten = torch.ops.aten
# Their results have shapes that depend on values, and torch does not tag them so.
_UNTAGGED_DYNAMIC = {"_pack_padded_sequence", "_ctc_loss", "resize_", "resize_as_", "set_"}
_PLAIN_DRAWS = {"bernoulli", "exponential", "normal", "rand", "randn", "uniform"}


class CannotCaptureError(Exception):
    """A replay would not be safe, or not worth its memory."""


class Place(NamedTuple):
    """Where a tensor lies: in which block of memory, and how."""

    block: int
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Kernel(NamedTuple):
    """One call of an operator, with a `Place` for each tensor."""

    operator: Any
    args: list[Any]
    kwargs: dict[str, Any]
    results: list[Place | None]
    in_place: bool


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
        self._spare_bytes, self._steady = max_bytes, steady
        self._blocks: weakref.WeakKeyDictionary[UntypedStorage, int] = weakref.WeakKeyDictionary()
        self._originals: dict[int, Tensor] = {}
        try:
            with self:
                self.outputs = call()
            map_leaves(self.place, self.outputs)
            self.written = set(self.changed())
        finally:
            self.rewind()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or else the first call imports the compiler, which takes seconds.

    @property
    def is_random(self) -> bool:
        return any(torch.Tag.nondeterministic_seeded in k.operator.tags for k in self.kernels)

    def bytes_of(self, block: int) -> Tensor:
        """Return an outside block as a tensor."""
        return torch.empty(0, dtype=torch.uint8, device=self.device).set_(self.outside[block])

    def changed(self) -> dict[int, Tensor]:
        """Return copies of the outside blocks that are no longer as they were at first."""
        now = {block: self.bytes_of(block) for block in self._originals}
        return {b: own.clone() for b, own in now.items() if not own.equal(self._originals[b])}

    def rewind(self) -> None:
        for block in self.changed():
            self.bytes_of(block).copy_(self._originals[block])

    def place(self, tensor: Tensor, *, is_new: bool = False) -> Place:
        is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
        if not is_plain or tensor.is_nested or tensor.is_complex() or tensor.is_quantized:
            raise CannotCaptureError("it has tensors that are not plain and dense")
        if tensor.device != self.device:
            raise CannotCaptureError(f"it has a tensor on {tensor.device}")
        storage = tensor.untyped_storage()
        if storage not in self._blocks:
            self._spare_bytes -= storage.nbytes()
            if self._spare_bytes < 0:
                raise CannotCaptureError("it is too large to gain from a replay")
            block = self._blocks[storage] = len(self.sizes)
            self.sizes.append(storage.nbytes())
            if not is_new:
                self.outside[block] = storage
                self._originals[block] = self.bytes_of(block).clone()
        layout = (int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())
        return Place(self._blocks[storage], tensor.dtype, *layout)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A literal such as torch.tensor([0.0]) is new in each call, and may be written to.
        operator = aten.clone.default if func is aten.lift_fresh.default else func
        kwargs = kwargs or {}
        _check_replayable(operator, args)
        placed = self._placed(args), {name: self._placed(v) for name, v in kwargs.items()}
        n_blocks = len(self.sizes)
        result = operator(*args, **kwargs)
        if self._steady and torch.Tag.nondeterministic_seeded in operator.tags:
            _steady(operator.overloadpacket.__name__, args, result)

        values = list(result) if isinstance(result, tuple | list) else [result]
        only_checks = result is None and not operator._schema.is_mutable
        if only_checks or not all(value is None or isinstance(value, Tensor) for value in values):
            raise CannotCaptureError("it reads a tensor's values")
        results = [None if value is None else self.place(value, is_new=True) for value in values]
        allocates = len(self.sizes) > n_blocks
        if allocates or (
            operator._schema.is_mutable and torch.Tag.inplace_view not in operator.tags
        ):
            self.kernels.append(Kernel(operator, *placed, results, in_place=not allocates))
        return result

    def _placed(self, value: Any) -> Any:
        if isinstance(value, torch.Generator):
            raise CannotCaptureError("it draws from a generator of its own")
        if isinstance(value, list | tuple):
            return [self._placed(item) for item in value]
        return self.place(value) if isinstance(value, Tensor) else value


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
    if torch.Tag.data_dependent_output in operator.tags:
        raise CannotCaptureError("it reads a tensor's values")
    is_dynamic = torch.Tag.dynamic_output_shape in operator.tags or name in _UNTAGGED_DYNAMIC
    if name == "index":
        is_dynamic = any(i is not None and i.dtype in (torch.bool, torch.uint8) for i in args[1])
    if is_dynamic:
        raise CannotCaptureError(f"it has shapes that depend on the data, from {name}")
