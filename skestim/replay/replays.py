"""Record a call, run the recording on new inputs, and compare it with the call itself."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from skestim.inputs.nested import Tree, leaves, map_leaves
from skestim.replay.graph import Graph
from skestim.replay.known import CannotCaptureError
from skestim.replay.program import Program
from skestim.replay.snapshot import Stashes
from skestim.replay.tape import Tape
from skestim.runtime.accelerator import free_bytes, graph_class
from skestim.runtime.randomness import get_rng_states, set_rng_states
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


def _difference(eager: Outcome, replayed: Outcome, *repeats: Outcome) -> str | None:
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


# A larger step is dominated by arithmetic, so a replay would save less than recording it costs.
# It saves more where the same memory is spread over many kernels.
_BYTES_CPU, _BYTES_PER_KERNEL, _MAX_BYTES_CPU = 1 << 25, 1 << 18, 1 << 26
_SHARE_OF_GPU = 0.1
# A GPU's results can vary in their last bits, and several runs show by how much.
_TRIALS_ON_GPU = 3


def record(call: Callable[[], Tree], device: torch.device, *, fixed_noise: bool = False) -> Tape:
    """Record a dry run of `call`, which leaves tensors and random generators as they were."""
    on_gpu = None if device.type == "cpu" else _SHARE_OF_GPU * free_bytes(device)

    def limit(n_kernels: int) -> float:
        on_cpu = min(_BYTES_CPU + _BYTES_PER_KERNEL * n_kernels, _MAX_BYTES_CPU)
        return on_cpu if on_gpu is None else on_gpu

    states = get_rng_states(device)
    try:
        return Tape(call, device, limit, fixed_noise=fixed_noise)
    finally:
        set_rng_states(device, states)


def with_stashes(call: Callable[[Tree], Tree], inputs: Tree, stashes: Stashes) -> Tree:
    """Return the result of a call, and the tensors that it has left in the attributes `stashes`."""
    # Detached, since the call may have its inputs require gradients, and these are used again.
    return call(map_leaves(Tensor.detach, inputs)), tuple(
        attributes[name] for attributes, name in stashes
    )


class Replay:
    """A `Graph` or `Program` in place of a function. If it refuses a call, no kernel has run.

    `tape` is of a call `with_stashes` on `inputs`, whose memory takes those of each later call.
    """

    def __init__(self, tape: Tape, inputs: Tree, stashes: Stashes) -> None:
        self._tape, self._stashes = tape, stashes
        self._input_tree, self._inputs = inputs, leaves(inputs)
        self._host = tape.host or None
        states = get_rng_states(tape.device)
        try:
            self._run = Program(tape) if graph_class(tape.device) is None else Graph(tape)
        finally:
            self._undo(states)

    def __call__(self, inputs: list[Tensor]) -> Tree:
        if self._host is not None and self._host.have_changed():
            raise CannotCaptureError("it reads a tensor on the CPU that changes")
        with torch._C._InferenceMode(True):  # The public wrapper costs as much as two kernels.
            self._load(inputs)
            self._run()
        result, stashed = self._run.outputs
        for (attributes, name), tensor in zip(self._stashes, stashed, strict=True):
            attributes[name] = tensor.clone()
        return result

    def try_out(self, inputs: list[Tensor]) -> list[Outcome]:
        """Return the outcomes of some runs, each of which is undone."""
        tape, outcomes = self._tape, []
        states = get_rng_states(tape.device)
        tape.mark()
        for _ in range(1 if tape.device.type == "cpu" else _TRIALS_ON_GPU):
            try:
                self(inputs)
                outcomes.append(Outcome.of(tape, self._run.outputs))
            finally:
                self._undo(states)
        return outcomes

    def compare(
        self, outcomes: list[Outcome], call: Callable[[Tree], Tree], inputs: list[Tensor]
    ) -> tuple[Tree, str | None]:
        """Call the function itself. Return its result, and how `outcomes` differ from its own."""
        self._load(inputs)
        outputs = with_stashes(call, self._input_tree, self._stashes)
        difference = _difference(Outcome.of(self._tape, outputs), *outcomes) if outcomes else None
        return outputs[0], difference

    def _load(self, inputs: list[Tensor]) -> None:
        for memory, given in zip(self._inputs, inputs, strict=True):
            memory.copy_(given)

    def _undo(self, states: dict[str, Tensor]) -> None:
        self._tape.rewind()
        set_rng_states(self._tape.device, states)
