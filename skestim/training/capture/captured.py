"""Decide when a function is replayed, and check the replay before trusting it."""

import re
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from skestim.inputs.nested import Tree, leaves, map_leaves
from skestim.inputs.transfer import free_bytes
from skestim.training.capture.program import Program
from skestim.training.capture.purity import Watch
from skestim.training.capture.tape import CannotCaptureError, Tape
from skestim.training.randomness import generator_states, set_generator_states

# Capturing costs about as much as a dozen steps, so a shape must first prove common.
_EAGER_CALLS = 8
_MAX_REPLAYS = 8
# A larger step is all arithmetic, and would not earn its recording back.
_MAX_BYTES_CPU = 1 << 25
_SHARE_OF_GPU = 0.1

Function = Callable[[Tree, Any], Tree]


class Captured:
    """Calls ``function(inputs, constants)``: eagerly at first, and then as a replay if it can.

    The function must be the same in every call. It may change tensors in place, its inputs
    included, which are copies. Its results are valid until the next call.

    Attributes
    ----------
    refusal : str or None
        Why it is never replayed.
    """

    def __init__(self, device: torch.device, refusal: str | None) -> None:
        self._device = device
        self.refusal = refusal
        if refusal is None and device.type not in ("cpu", "cuda"):
            self.refusal = f"it runs on {device.type}"
        elif refusal is None and sys.gettrace() is not None:
            self.refusal = "a debugger is running"
        self._replays: dict[Hashable, _Replay] = {}
        self._counts = Counter[Hashable]()

    @property
    def report(self) -> str:
        if self._replays:
            return "replayed"
        return f"eager: {self.refusal or 'no shape of batch was common enough'}"

    def forget(self) -> None:
        """Capture afresh, because the function may have been changed from outside."""
        self._replays.clear()
        self._counts.clear()

    def __call__(self, function: Function, inputs: Tree, constants: Hashable) -> Tree:
        if self.refusal is not None:
            return function(_copies(inputs), constants)
        tensors = leaves(inputs)
        key = (constants, *[(tensor.shape, tensor.dtype) for tensor in tensors])
        if (replay := self._replays.get(key)) is not None:
            return replay(tensors)

        self._counts[key] += len(self._replays) < _MAX_REPLAYS
        if self._counts[key] > _EAGER_CALLS:
            return self._capture(function, inputs, constants, key)
        if self._counts[key] < _EAGER_CALLS:
            return function(_copies(inputs), constants)
        # A real call is watched first: a dry run of an impure function would leave a trace.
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
        """Make a replay and try it. The call that counts is still an eager one."""
        try:
            own = _copies(inputs)
            tape = record(lambda: function(own, constants), self._device)
            replay, outcome = _tried_replay(tape, leaves(own), leaves(inputs))
        except Exception as error:
            self.refuse(reason_of(error))
        if self.refusal is not None:
            return function(_copies(inputs), constants)

        outputs = function(own, constants)
        if _agree(outcome, _outcome(tape, outputs), exactly=self._device.type == "cpu"):
            self._replays[key] = replay
        else:
            self.refuse("its replay gave another result")
        return outputs


def record(call: Callable[[], Tree], device: torch.device, *, steady: bool = False) -> Tape:
    """Record a dry run, which moves no generator either."""
    limit = _MAX_BYTES_CPU if device.type == "cpu" else int(_SHARE_OF_GPU * free_bytes(device))
    states = generator_states(device)
    try:
        return Tape(call, device, limit, steady=steady)
    finally:
        set_generator_states(device, states)


def reason_of(error: Exception) -> str:
    """Say in a line why a fast path has stepped aside."""
    line = str(error).partition("\n")[0]
    if found := re.search(r"[Bb]atching rule (?:not implemented )?for (aten::\w+)", line):
        return f"vmap has no batched kernel for {found[1]}"
    return line if isinstance(error, CannotCaptureError) else f"{type(error).__name__}: {line}"


class _Replay:
    """A program with its inputs. On a GPU, all its kernels are launched as one CUDA graph."""

    def __init__(self, program: Program, inputs: list[Tensor], device: torch.device) -> None:
        self._program, self._inputs = program, inputs
        self._run: Callable[[], None] = program
        if device.type == "cuda":
            self._run = _cuda_graph(program, device).replay

    def __call__(self, inputs: list[Tensor]) -> Tree:
        with torch.inference_mode():
            for own, given in zip(self._inputs, inputs, strict=True):
                own.copy_(given)
            self._run()
        return self._program.outputs


def _cuda_graph(program: Program, device: torch.device) -> torch.cuda.CUDAGraph:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.device(device), torch.cuda.stream(stream):
        # cuBLAS and cuDNN set a stream up on its first use, which cannot be captured. And a kernel
        # that makes the host wait must be found now: a failed capture can wedge the generator.
        with torch.inference_mode(), _no_waiting():
            program()
        # Begun outside inference mode, because the generator keeps tensors that are made then.
        capture = torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local")
        with capture, torch.inference_mode():
            program()
    return graph


@contextmanager
def _no_waiting() -> Iterator[None]:
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # That it is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)


def _tried_replay(tape: Tape, own: list[Tensor], inputs: list[Tensor]) -> tuple[_Replay, Tree]:
    """Return a replay and the outcome of one run of it, which is then undone."""
    states = generator_states(tape.device)

    def undo() -> None:
        tape.rewind()
        set_generator_states(tape.device, states)

    try:
        replay = _Replay(Program(tape), own, tape.device)
        undo()
        return replay, _outcome(tape, _copies(replay(inputs)))
    finally:
        undo()


def _outcome(tape: Tape, outputs: Tree) -> Tree:
    """Return all that a call has brought about."""
    if tape.device.type != "cpu":  # There, bytes cannot be compared: sums vary in their last bits.
        return outputs
    return outputs, tape.changed(), generator_states(tape.device)


@torch.no_grad()
def _agree(replayed: Tree, eager: Tree, *, exactly: bool) -> bool:
    def agree(first: Tensor, second: Tensor) -> bool:
        if exactly or not second.numel():
            return first.equal(second)
        return bool((first - second).abs().max() <= 1e-2 * second.abs().max() + 1e-6)

    if map_leaves(Tensor.size, replayed) != map_leaves(Tensor.size, eager):
        return False
    return all(leaves(map_leaves(agree, replayed, eager)))


def _copies(tree: Tree) -> Tree:
    # Fresh memory is also aligned as a replay's is, on which the rounding of a product can depend.
    return map_leaves(Tensor.clone, tree)
