"""Record a call, run the recording on new inputs, and compare it with the call itself."""

from collections.abc import Callable

import torch
from torch import Tensor

from skestim.inputs.nested import Tree, leaves, map_leaves
from skestim.replay.checking import Outcome, objection
from skestim.replay.graph import Graph
from skestim.replay.program import Program
from skestim.replay.rules import CannotCaptureError
from skestim.replay.snapshot import Stashes
from skestim.replay.tape import Tape
from skestim.runtime.accelerator import free_bytes, graph_class
from skestim.runtime.randomness import get_rng_states, set_rng_states

# A larger step is dominated by arithmetic, so a replay would save less than recording it costs.
_MAX_BYTES_CPU = 1 << 25
_SHARE_OF_GPU = 0.1
# A GPU's results can vary in their last bits, and several runs show by how much.
_TRIALS_ON_GPU = 3


def record(call: Callable[[], Tree], device: torch.device, *, steady: bool = False) -> Tape:
    """Record a dry run of `call`, which leaves tensors and random generators as they were."""
    limit = _MAX_BYTES_CPU if device.type == "cpu" else int(_SHARE_OF_GPU * free_bytes(device))
    states = get_rng_states(device)
    try:
        return Tape(call, device, limit, steady=steady)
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
        with torch.inference_mode():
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
        difference = objection(Outcome.of(self._tape, outputs), *outcomes) if outcomes else None
        return outputs[0], difference

    def _load(self, inputs: list[Tensor]) -> None:
        for memory, given in zip(self._inputs, inputs, strict=True):
            memory.copy_(given)

    def _undo(self, states: dict[str, Tensor]) -> None:
        self._tape.rewind()
        set_rng_states(self._tape.device, states)
