"""Turn a tape into calls on memory that is allocated once, for a device that has no graphs."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from skestim.inputs.nested import Tree, leaves, map_leaves
from skestim.replay.tape import Kernel, Place, Tape, bound
from skestim.runtime.products import PRODUCT, bound_product
from skestim.tensors import flattened

_COPIES = {"clone", "_to_copy"}
_FILLS = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "ones_like": 1, "scalar_tensor": None}
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
# For these, ``torch.<name>`` takes the same arguments as the aten operator, and is quicker to call.
_BOUND = {
    *("addmm", "baddbmm", "bmm", "mm", "sum", "mul", "add", "div", "neg", "ne", "where", "gather"),
    *("_log_softmax", "_log_softmax_backward_data"),
}
_POINTWISE = {"add", "div", "mul", "neg", "relu", "threshold_backward"}
_BOUND_IN_PLACE = {"_fused_adam_", "_fused_adamw_", "_fused_sgd_"}


class Program:
    """Runs the kernels of `tape` again. Each run overwrites `outputs`."""

    def __init__(self, tape: Tape) -> None:
        self._storages = _planned_storages(tape)
        self.outputs: Tree = map_leaves(lambda x: self._bound(tape.place(x)), tape.outputs)
        with torch.inference_mode():
            self._calls = [
                self._call(kernel) for kernel in tape.kernels if _name(kernel) not in _ALLOCATIONS
            ]

    def __call__(self) -> None:
        """Run the kernels. The caller must be in inference mode."""
        for call in self._calls:
            call()

    def _bound(self, value: Any) -> Any:
        return bound(value, lambda place: place.within(self._storages[place.block]))

    def _call(self, kernel: Kernel) -> Callable[[], Any]:
        args, results = self._bound(kernel.args), self._bound(kernel.results)
        kwargs, name = self._bound(kernel.kwargs), _name(kernel)
        if name in _BOUND_IN_PLACE:
            return partial(getattr(torch, name), *args, **kwargs)
        if kernel.operator is PRODUCT:
            return bound_product(*args)
        if name == "add_":
            return partial(Tensor.add_, *args, **kwargs)
        if kernel.in_place:  # `_op` is the compiled operator, without a Python call around it.
            return partial(kernel.operator._op, *args, **kwargs)
        if name in _COPIES:
            return partial(results[0].copy_, args[0])
        if name == "relu":  # Its own variant with `out` computes into a temporary.
            return partial(torch.clamp_min, args[0], 0, out=results[0])
        if name in _FILLS:
            return partial(results[0].fill_, args[0] if name == "scalar_tensor" else _FILLS[name])
        if name in _BOUND and kernel.operator is not torch.ops.aten.sum.default:
            return partial(getattr(torch, name), *args, **kwargs, out=results[0])
        writer, out_names = _writing_variant(kernel.operator)
        if writer is None or len(out_names) != len(results) or not _can_be_written(kernel):
            return partial(_copy_results, partial(kernel.operator, *args, **kwargs), results)
        return partial(writer._op, *args, **kwargs, **dict(zip(out_names, results, strict=True)))


def _name(kernel: Kernel) -> str:
    return str(kernel.operator.overloadpacket.__name__)


def _can_be_written(kernel: Kernel) -> bool:
    # A loss that is reduced to a scalar first uses `out` for all its values, and warns of that.
    has_scalar = any(place and not place.shape for place in kernel.results)
    return None not in kernel.results and (not has_scalar or _name(kernel) == "nll_loss_forward")


def _copy_results(call: Callable[[], Any], targets: list[Tensor | None]) -> None:
    for target, result in zip(targets, flattened(call()), strict=True):
        if target is not None:
            target.copy_(result)


@cache
def _writing_variant(operator: Any) -> tuple[Any, list[str]]:
    """Find the overload that writes into given tensors, and the names of those arguments."""

    def inputs(overload: Any) -> list[Any]:
        return [(a.name, a.type) for a in overload._schema.arguments if not a.is_out]

    packet = operator.overloadpacket
    for overload in (getattr(packet, name) for name in packet.overloads()):
        outs = [a for a in overload._schema.arguments if a.is_out]
        is_native = torch.Tag.generated not in overload.tags
        takes_tensors = outs and all(isinstance(a.type, torch.TensorType) for a in outs)
        if is_native and takes_tensors and inputs(overload) == inputs(operator):
            return overload, [a.name for a in outs]
    return None, []


def _overwritable(kernel: Kernel, ended: set[int], tape: Tape) -> int | None:
    """Return a block that is no longer needed, into which a pointwise kernel can write."""
    if kernel.in_place or _name(kernel) not in _POINTWISE or (result := kernel.results[0]) is None:
        return None
    places = [argument for argument in kernel.args if isinstance(argument, Place)]
    for block in sorted(ended.intersection(place.block for place in places) - tape.host_blocks):
        is_aligned = all(place[1:] == result[1:] for place in places if place.block == block)
        if is_aligned and tape.sizes[block] == tape.sizes[result.block]:
            return block
    return None


def _planned_storages(tape: Tape) -> dict[int, UntypedStorage]:
    """Give each block a storage. That of a finished block is reused, as it is still in cache."""
    output_blocks = {tape.place(output).block for output in leaves(tape.outputs)}
    storages, free = dict(tape.outside), defaultdict[Any, list[UntypedStorage]](list)

    def kind_of(block: int) -> tuple[int, Any]:
        return tape.sizes[block], "cpu" if block in tape.host_blocks else tape.device

    for kernel, ended in zip(tape.kernels, tape.last_uses(), strict=True):
        if (spare := _overwritable(kernel, ended - output_blocks, tape)) is not None:
            storages[kernel.results[0].block] = storages[spare]  # type: ignore[union-attr]
            ended.remove(spare)
        for block in kernel.blocks():
            if block not in storages:
                size, device = kind = kind_of(block)
                if not free[kind]:
                    new = torch.empty(size, dtype=torch.uint8, device=device)
                    free[kind].append(new.untyped_storage())
                storages[block] = free[kind].pop()
        for block in sorted(ended - output_blocks):
            free[kind_of(block)].append(storages[block])
    return storages
