"""Decide when a function is replayed: once it has been proved safe, and while that holds."""

import re
import warnings
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import partial
from traceback import walk_tb
from typing import Any

import torch

from skestim.checks import first_line
from skestim.inputs.nested import Tree, leaves, map_leaves
from skestim.replay.footprint import Footprint
from skestim.replay.known import CannotCaptureError
from skestim.replay.replays import Replay, record, with_stashes
from skestim.replay.tracing import Trace, located, running_tool, users_line
from skestim.tensors import cloned

# Capturing costs about as much as a dozen steps, so only a shape that recurs is captured.
_CALLS_BEFORE_PROOF = 6
_CALLS_TO_PAY_OFF = 16
_MAX_CALLS_OF_PROOF = 3
_MAX_REPLAYS = 8
# The first audit, and the calls between audits. One costs about a dozen replays of a small step on
# a CPU. On a GPU it takes hundreds of launches and a read, where a replay takes one launch.
_AUDITS_ON_CPU, _AUDITS_ON_GPU = (512, 1024), (4096, 16384)

Function = Callable[[Tree, Any], Tree]


class Proof:
    """Proves that a step's Python code will ask for the same kernels in every call.

    It will if it reads no tensor's values, calls only what is known to be safe, and leaves all the
    state that it can reach as it found it. The next call then starts where this one did. That holds
    until someone else changes the state, which the `Footprint` shows.

    It follows real calls, since a dry run could not undo their effects in Python. It takes two in a
    row: the first shows which state matters, and the second must keep it.

    Attributes
    ----------
    holds : bool
    why_unsafe : str or None
        Why it never will.
    why_unproved : str
        Why the latest call has settled nothing, if it has not.
    """

    trace: Trace
    footprint: Footprint

    def __init__(self, roots: Iterable[Any]) -> None:
        self.holds = False
        self.why_unsafe: str | None = None
        self.why_unproved = "its code takes another way in each step"
        self.n_calls = 0
        self._roots = list(roots)

    @property
    def is_settled(self) -> bool:
        return self.holds or self.why_unsafe is not None

    def follow(self, call: Callable[[], Any]) -> Any:
        """Make the call, and return its result."""
        is_second = self.n_calls > 0 and self.is_current()
        self.n_calls += 1
        with (trace := Trace()).following():
            result = call()
        if is_second and trace.why_unsafe is not None:
            self.why_unsafe = trace.why_unsafe
        elif is_second and trace.lines == self.trace.lines and self.footprint.covers(trace):
            self.why_unsafe = self.footprint.why_unsafe or self._side_effect(trace)
            self.holds = self.why_unsafe is None
        else:
            try:
                self.footprint = Footprint(self._roots, trace)
            except Exception as error:  # The step itself has succeeded, and must stand.
                self.why_unsafe = f"its state could not be examined ({first_line(error)})"
        self.trace = trace
        return result

    def is_current(self) -> bool:
        """Tell whether the state is still as the latest call has left it."""
        if (change := self.footprint.change()) is not None:
            self.why_unproved = change.between_steps
        return change is None

    def _side_effect(self, trace: Trace) -> str | None:
        self.footprint.accept_stashes(trace)
        return None if (change := self.footprint.change()) is None else change.within_step


@dataclass
class _Shape:
    """How far the calls with one shape of inputs have come on the way to a replay."""

    wait: int
    n_eager: int = 0
    proof: Proof | None = None
    inputs: Tree = None  # Those of the proof's last call, to be recorded.
    replay: Replay | None = None
    n_replayed: int = 0
    checked_at: int = -1


class Replayer:
    """Calls ``function(inputs, constants)``: eagerly at first, and then as a replay if it can.

    The function must be the same in every call. It gets copies of the inputs, and may change any
    tensor in place. Its results are valid until the next call.

    Parameters
    ----------
    device : torch.device
    why_eager : str or None
        The reason why it always runs eagerly, if it does. The attribute may be set later.
    roots : iterable
        The objects through which the function reaches code of the user's.
    before_eager : callable, optional
        It is called before each eager call.
    replays : bool
        If not, every call is eager, and a proof is made only after `prove_now`, for a stack's sake.
    n_calls : int, optional
        How many calls are planned.

    Attributes
    ----------
    proves_early : bool
        Whether the first shape is proved before it has recurred, as it is for many calls on a CPU.
    why_unproved : str
        Why there is no replay yet.
    proof : Proof or None
        The one that has followed a call most recently.
    n_outside_runs : int
        It grows whenever other code may have changed what the function reads.
    """

    def __init__(
        self,
        device: torch.device,
        why_eager: str | None,
        roots: Iterable[Any],
        before_eager: Callable[[], None] = lambda: None,
        *,
        replays: bool,
        n_calls: int | None = None,
    ) -> None:
        self.replays = self._proves = replays
        self.proves_early = device.type == "cpu" and (n_calls or 0) >= 2 * _CALLS_TO_PAY_OFF
        self._device, self._roots, self._before_eager = device, list(roots), before_eager
        self.why_eager = why_eager or (
            "it runs on meta" if device.type == "meta" else running_tool()
        )
        self._n_proved_at_once = 0
        self.proof: Proof | None = None
        self._shapes: dict[Hashable, _Shape] = {}
        self.why_unproved = "no shape of batch was common enough"
        self._first_audit, self._audit_every = (
            _AUDITS_ON_CPU if device.type == "cpu" else _AUDITS_ON_GPU
        )
        self._replayed_minus_eager = 0  # How many more calls were replayed than not.
        self._had_replays = False
        self.n_outside_runs = 0

    @property
    def report(self) -> str:
        if self.why_eager is None and not self.replays:
            return (
                f"eager: replay has not been tested on a real {self._device.type} device, so it "
                f'takes compile="replay"'
            )
        if self.why_eager is None and (
            self._replayed_minus_eager > 0 or self._had_replays or self._count_replays()
        ):
            return "replayed"
        return f"eager: {self.why_eager or self.why_unproved}"

    def recheck(self) -> None:
        """Say that other code has run, which may have changed what the function reads."""
        self.n_outside_runs += 1

    def audit_state(self) -> None:
        """Call this before other code runs. What has changed by then was changed unannounced."""
        for shape in self._shapes.values():
            is_trusted = shape.replay is not None and shape.checked_at == self.n_outside_runs
            if is_trusted and shape.proof is not None and not shape.proof.is_current():
                return self._fail_audit(shape, shape.proof.why_unproved)

    def prove_now(self) -> None:
        """Begin a proof for each shape of the next calls, without waiting for it to recur."""
        self._n_proved_at_once, self._proves = _MAX_CALLS_OF_PROOF, True
        self._shapes.clear()

    def close(self) -> None:
        """Let go of the replays, with their memory and their streams."""
        self._had_replays = self._had_replays or bool(self._count_replays())
        self._shapes.clear()

    def stay_eager(self, reason: str | None) -> None:
        """Run eagerly from now on, if there is a reason."""
        if reason is not None and self.why_eager is None:
            self.why_eager = reason
            self._shapes.clear()

    def __call__(self, function: Function, inputs: Tree, constants: Hashable) -> Tree:
        if self.why_eager is not None or not self._proves:
            self._before_eager()
            return function(_copies(inputs), constants)
        tensors = leaves(inputs)
        key = (constants, *[(tensor.shape, tensor.dtype) for tensor in tensors])
        if (shape := self._shapes.get(key)) is None:
            shape = self._shapes[key] = _Shape(self._wait_of_new_shape())
        if shape.checked_at != self.n_outside_runs:
            shape.checked_at = self.n_outside_runs
            if shape.proof is not None and shape.proof.holds and not shape.proof.is_current():
                shape = self._start_over(key)
        if shape.replay is None:
            self.audit_state()
            self._before_eager()
            return self._call_eagerly(lambda given: function(given, constants), inputs, key)

        self._replayed_minus_eager += 1
        shape.n_replayed += 1
        if shape.n_replayed % self._audit_every == self._first_audit:
            return self._audit(lambda given: function(given, constants), inputs, shape)
        try:
            return shape.replay(tensors)
        except CannotCaptureError as error:
            self.stay_eager(str(error))
            return self(function, inputs, constants)

    def _wait_of_new_shape(self) -> int:
        if self._n_proved_at_once > 0:
            return 0
        # The very first call sets much up, so it is no part of a proof.
        return 1 if self.proves_early and not self._shapes else _CALLS_BEFORE_PROOF

    def _count_replays(self) -> int:
        return sum(shape.replay is not None for shape in self._shapes.values())

    def _start_over(self, key: Hashable) -> _Shape:
        """Drop a shape's proof. Unless that has paid off, wait twice as long for the next."""
        old = self._shapes[key]
        assert old.proof is not None
        self.why_unproved = old.proof.why_unproved
        wait = 0 if old.n_replayed >= _CALLS_TO_PAY_OFF else 2 * old.wait + _CALLS_BEFORE_PROOF
        self._shapes[key] = _Shape(wait)
        return self._shapes[key]

    def _call_eagerly(self, call: Callable[[Tree], Tree], inputs: Tree, key: Hashable) -> Tree:
        """Make a real call, and use it for the next stage of the shape's proof or capture."""
        if (shape := self._shapes.get(key)) is None:
            return call(_copies(inputs))
        shape.n_eager += 1
        self._n_proved_at_once -= 1
        self._replayed_minus_eager -= 1
        self.recheck()  # For other shapes, this call is outside code.
        if shape.n_eager <= shape.wait or self._count_replays() >= _MAX_REPLAYS:
            return call(_copies(inputs))
        proof = self.proof = shape.proof = shape.proof or Proof(self._roots)
        if proof.holds:
            return self._capture(call, inputs, shape) if self.replays else call(_copies(inputs))

        outputs = proof.follow(lambda: call(_copies(inputs)))
        self.stay_eager(proof.why_unsafe)
        if proof.holds:
            shape.inputs = _copies(inputs)
        elif not proof.is_settled and proof.n_calls >= _MAX_CALLS_OF_PROOF:
            self._start_over(key)
        return outputs

    def _capture(self, call: Callable[[Tree], Tree], inputs: Tree, shape: _Shape) -> Tree:
        """Record the batch before this one, and check the replay of this one against `call`."""
        assert shape.proof is not None
        stashes, recorded, shape.inputs = shape.proof.footprint.stashes, shape.inputs, None
        try:
            tape = record(partial(with_stashes, call, recorded, stashes), self._device)
            shape.replay = Replay(tape, recorded, stashes)
            outcomes = shape.replay.try_out(leaves(inputs))
        except Exception as error:
            self.stay_eager(reason_of(error))
            return call(_copies(inputs))
        outputs, difference = shape.replay.compare(outcomes, call, leaves(inputs))
        self.stay_eager(difference)
        return outputs

    def _audit(self, call: Callable[[Tree], Tree], inputs: Tree, shape: _Shape) -> Tree:
        """Make the step both ways, and keep the eager one. If they differ, stop replaying."""
        replay, proof, tensors = shape.replay, shape.proof, leaves(inputs)
        assert replay is not None
        assert proof is not None
        difference = None if proof.is_current() else proof.why_unproved
        try:
            outcomes = replay.try_out(tensors)
        except CannotCaptureError as error:  # The earlier replays were not affected.
            self.stay_eager(str(error))
            outcomes = []
        self._before_eager()
        outputs, other_result = replay.compare(outcomes, call, tensors)
        if (difference := difference or other_result) is not None:
            self._fail_audit(shape, difference)
        return outputs

    def _fail_audit(self, shape: _Shape, difference: str) -> None:
        self.stay_eager(f"an audit found that {difference}")
        warnings.warn(
            f"The replay of the training step no longer does what the module and the loss do: "
            f"{difference}. Up to {min(shape.n_replayed, self._audit_every)} updates may be "
            f"wrong, and the rest are made eagerly. Another thread or compiled code may have "
            f"changed what the step reads. Fit again with compile=False.",
            RuntimeWarning,
            stacklevel=2,
        )


def reason_of(error: Exception) -> str:
    """Say in one line why a fast path has failed."""
    if match := re.search(r"[Bb]atching rule (?:not implemented )?for (aten::\w+)", str(error)):
        return f"vmap has no batched kernel for {match[1]}"
    reason = str(error) if isinstance(error, CannotCaptureError) else first_line(error)
    line = users_line(reversed(list(walk_tb(error.__traceback__))))
    return reason if reason.endswith(f"({line})") else located(reason, line)


def _copies(tree: Tree) -> Tree:
    # Copies are also aligned as a replay's inputs are, which can affect a matmul's rounding.
    return map_leaves(cloned, tree)
