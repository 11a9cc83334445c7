"""Compare a replay with the eager call, allowing only for rounding."""

from typing import NamedTuple

import torch
from torch import Tensor

from skestim.inputs.nested import Tree, leaves
from skestim.replay.tape import Tape
from skestim.runtime.randomness import get_rng_states
from skestim.runtime.transfer import pack, unpack

# The tolerance for sums taken in another order is so many rounding errors of a tensor's largest
# value, plus so many times the difference between runs of the same replay.
_ROUNDINGS = 32
_SPREADS = 8


class Outcome(NamedTuple):
    """The effects of a call: its results, the memory it can write, and the generators' states."""

    packed: Tensor
    templates: list[Tensor]  # They have the shapes and dtypes of the tensors in `packed`.
    generators: dict[str, Tensor]

    @classmethod
    def of(cls, tape: Tape, outputs: Tree) -> "Outcome":
        tensors = [*leaves(outputs), *tape.writable()]
        return cls(pack(tensors), tensors, get_rng_states(tape.device))

    def tensors(self) -> list[Tensor]:
        return unpack(self.packed, self.templates)


def objection(eager: Outcome, replayed: Outcome, *repeats: Outcome) -> str | None:
    """Say how a replay is wrong, if it is.

    It runs the eager step's kernels, so it must give the same bits. But some of a GPU's kernels
    add in an order that varies. How much that matters shows in the `repeats` of the replay.
    """
    if not all(map(torch.equal, eager.generators.values(), replayed.generators.values())):
        return "its replay drew other random numbers"
    layouts = [[(x.shape, x.dtype) for x in run.templates] for run in (eager, replayed)]
    if layouts[0] == layouts[1]:
        if eager.packed.equal(replayed.packed):
            return None
        by_tensor = zip(*(run.tensors() for run in (eager, replayed, *repeats)), strict=True)
        if repeats and torch.stack([_is_close(*xs) for xs in by_tensor if xs[0].numel()]).all():
            return None
    return "its replay gave another result"


def _is_close(eager: Tensor, replayed: Tensor, *repeats: Tensor) -> Tensor:
    if not eager.is_floating_point():
        return (eager == replayed).all()

    def distance(other: Tensor) -> Tensor:
        return (other.nan_to_num() - replayed.nan_to_num()).abs().max()

    eps = torch.finfo(torch.promote_types(eager.dtype, torch.float32)).eps
    rounding = _ROUNDINGS * eps * eager.nan_to_num(0, 0, 0).abs().max()
    spread = _SPREADS * torch.stack([*map(distance, repeats)]).max()
    return (distance(eager) <= rounding + spread) & (eager.isnan() == replayed.isnan()).all()
