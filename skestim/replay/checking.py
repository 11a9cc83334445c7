"""Tell a wrong replay from rounding."""

from typing import NamedTuple

import torch
from torch import Tensor

from skestim.inputs.nested import Tree, leaves
from skestim.replay.tape import Tape
from skestim.runtime.randomness import get_rng_states
from skestim.runtime.transfer import pack, unpack

# What a sum in another order may be off by: in rounding errors of a tensor's largest value, and
# in multiples of what two runs of the same replay differ by.
_ROUNDINGS = 32
_SPREADS = 8


class Outcome(NamedTuple):
    """All that a call has brought about: its results, the memory that it reaches, its draws."""

    packed: Tensor
    like: list[Tensor]
    generators: dict[str, Tensor]

    @classmethod
    def of(cls, tape: Tape, outputs: Tree) -> "Outcome":
        tensors = [*leaves(outputs), *tape.writable()]
        like = [torch.empty(x.shape, dtype=x.dtype, device="meta") for x in tensors]
        return cls(pack(tensors), like, get_rng_states(tape.device))

    def tensors(self) -> list[Tensor]:
        return unpack(self.packed, self.like)


def objection(eager: Outcome, replayed: Outcome, *again: Outcome) -> str | None:
    """Say how a replay is wrong, if it is.

    It runs the eager step's kernels, so it must give the same bits. But some of a GPU's kernels
    add in an order that varies. How much that matters shows in runs of the replay `again`.
    """
    if not all(map(torch.equal, eager.generators.values(), replayed.generators.values())):
        return "its replay drew other random numbers"
    if [(x.shape, x.dtype) for x in eager.like] == [(x.shape, x.dtype) for x in replayed.like]:
        if eager.packed.equal(replayed.packed):
            return None
        runs = zip(*(outcome.tensors() for outcome in (eager, replayed, *again)), strict=True)
        if again and torch.stack([_is_close(*own) for own in runs if own[0].numel()]).all():
            return None
    return "its replay gave another result"


def _is_close(eager: Tensor, replayed: Tensor, *again: Tensor) -> Tensor:
    if not eager.is_floating_point():
        return (eager == replayed).all()

    def distance(other: Tensor) -> Tensor:
        return (other.nan_to_num() - replayed.nan_to_num()).abs().max()

    eps = torch.finfo(torch.promote_types(eager.dtype, torch.float32)).eps
    rounding = _ROUNDINGS * eps * eager.nan_to_num(0, 0, 0).abs().max()
    return distance(eager) <= rounding + _SPREADS * torch.stack([*map(distance, again)]).max()


def are_same_call(first: Tape, second: Tape) -> bool:
    """Tell whether two dry runs had the same kernels, on the same numbers.

    This finds a number that Python changes from call to call, even by less than rounding would.
    """
    # NaN is a fair argument, and is not equal to itself.
    if first.kernels != second.kernels and repr(first.kernels) != repr(second.kernels):
        return False
    return first.outside.keys() == second.outside.keys() and all(
        storage is second.outside[block] or first.bytes_of(block).equal(second.bytes_of(block))
        for block, storage in first.outside.items()
    )
