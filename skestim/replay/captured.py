"""Decide when a function is replayed, and check the replay before trusting it."""

import re
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from skestim.checks import first_line
from skestim.inputs.nested import Tree, leaves, map_leaves
from skestim.replay.checking import Outcome, are_same_call, objection
from skestim.replay.graph import Graph
from skestim.replay.program import Program
from skestim.replay.purity import Watch, running_tool
from skestim.replay.rules import CannotCaptureError
from skestim.replay.tape import Tape
from skestim.runtime.accelerator import free_bytes, graph_class
from skestim.runtime.randomness import get_rng_states, set_rng_states

# Capturing costs about as much as a dozen steps, so only a shape that recurs is captured.
_EAGER_CALLS = 8
_MAX_REPLAYS = 8
# A larger step is dominated by arithmetic, so a replay would save less than recording it costs.
_MAX_BYTES_CPU = 1 << 25
_SHARE_OF_GPU = 0.1
# A GPU's results can vary in their last bits, and several runs show by how much.
_TRIALS_ON_GPU = 3

Function = Callable[[Tree, Any], Tree]


class Captured:
    """Calls ``function(inputs, constants)``: eagerly at first, and then as a replay if it can.

    The function must be the same in every call. It gets copies of the inputs, and may change any
    tensor in place. Its results are valid until the next call.

    Attributes
    ----------
    refusal : str or None
        The reason why it always runs eagerly, if it does.
    """

    def __init__(self, device: torch.device, refusal: str | None) -> None:
        self._device = device
        self.refusal = refusal or ("it runs on meta" if device.type == "meta" else running_tool())
        self._replays: dict[Hashable, _Replay] = {}
        self._counts = Counter[Hashable]()

    @property
    def report(self) -> str:
        if self._replays:
            return "replayed"
        return f"eager: {self.refusal or 'no shape of batch was common enough'}"

    def forget(self) -> None:
        """Drop the replays, because the function may have been changed from outside."""
        self._replays.clear()
        self._counts.clear()

    def __call__(self, function: Function, inputs: Tree, constants: Hashable) -> Tree:
        if self.refusal is not None:
            return function(_copies(inputs), constants)
        tensors = leaves(inputs)
        key = (constants, *[(tensor.shape, tensor.dtype) for tensor in tensors])
        if (replay := self._replays.get(key)) is not None:
            try:
                return replay(tensors)
            except CannotCaptureError as error:
                self.refuse(str(error))
                return function(_copies(inputs), constants)

        if len(self._replays) >= _MAX_REPLAYS:
            return function(_copies(inputs), constants)
        self._counts[key] += 1
        if self._counts[key] > _EAGER_CALLS:
            return self._capture(function, inputs, constants, key)
        if self._counts[key] < _EAGER_CALLS:
            return function(_copies(inputs), constants)
        # A real call is watched first: a dry run cannot undo side effects in Python.
        with (watch := Watch()).watching():
            outputs = function(_copies(inputs), constants)
        self.refuse(watch.objection)
        return outputs

    def refuse(self, reason: str | None) -> None:
        """Run eagerly from now on, if there is a reason."""
        if reason is not None and self.refusal is None:
            self.refusal = reason
            self.forget()

    def _capture(
        self, function: Function, inputs: Tree, constants: Hashable, key: Hashable
    ) -> Tree:
        """Make a replay, and check it against an eager call, whose results are returned."""
        try:
            static_inputs = _copies(inputs)
            tape = record(lambda: function(static_inputs, constants), self._device)
            if self._device.type != "cpu":
                second_tape = record(lambda: function(static_inputs, constants), self._device)
                if not are_same_call(tape, second_tape):
                    raise CannotCaptureError("its kernels or their numbers vary from call to call")
                del second_tape
            replay, outcomes = _tried_replay(tape, leaves(static_inputs), leaves(inputs))
        except Exception as error:
            self.refuse(reason_of(error))
        if self.refusal is not None:
            return function(_copies(inputs), constants)

        outputs = function(static_inputs, constants)
        self._replays[key] = replay
        try:
            self.refuse(objection(Outcome.of(tape, outputs), *outcomes))
        except Exception as error:
            self.refuse(reason_of(error))
        return outputs


def record(call: Callable[[], Tree], device: torch.device, *, steady: bool = False) -> Tape:
    """Record a dry run of `call`, which leaves tensors and random generators as they were."""
    limit = _MAX_BYTES_CPU if device.type == "cpu" else int(_SHARE_OF_GPU * free_bytes(device))
    states = get_rng_states(device)
    try:
        return Tape(call, device, limit, steady=steady)
    finally:
        set_rng_states(device, states)


def reason_of(error: Exception) -> str:
    """Say in one line why a fast path has failed."""
    if match := re.search(r"[Bb]atching rule (?:not implemented )?for (aten::\w+)", str(error)):
        return f"vmap has no batched kernel for {match[1]}"
    return str(error) if isinstance(error, CannotCaptureError) else first_line(error)


class _Replay:
    """A `Graph` or `Program` with its static inputs. If it refuses a call, no kernel has run."""

    def __init__(self, tape: Tape, inputs: list[Tensor]) -> None:
        self._inputs, self._host = inputs, tape.host if tape.host else None
        self._run = Program(tape) if graph_class(tape.device) is None else Graph(tape)

    def __call__(self, inputs: list[Tensor]) -> Tree:
        if self._host is not None and self._host.have_changed():
            raise CannotCaptureError("it reads a tensor on the CPU that changes")
        with torch.inference_mode():
            for static_input, given in zip(self._inputs, inputs, strict=True):
                static_input.copy_(given)
            self._run()
        return self._run.outputs


def _tried_replay(
    tape: Tape, static_inputs: list[Tensor], inputs: list[Tensor]
) -> tuple[_Replay, list[Outcome]]:
    """Return a replay and the outcomes of some runs of it, each of which is undone."""
    states = get_rng_states(tape.device)

    def undo() -> None:
        tape.rewind()
        set_rng_states(tape.device, states)

    try:
        # Making a graph advances the generator, so draws frozen into it will fail the check.
        replay, outcomes = _Replay(tape, static_inputs), []
        for _ in range(1 if tape.device.type == "cpu" else _TRIALS_ON_GPU):
            undo()
            outcomes.append(Outcome.of(tape, replay(inputs)))
        return replay, outcomes
    finally:
        undo()


def _copies(tree: Tree) -> Tree:
    # Copies are also aligned as a replay's inputs are, which can affect a matmul's rounding.
    return map_leaves(Tensor.clone, tree)
