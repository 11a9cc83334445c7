"""A fit whose training loop is paused at each step, so that a stack can make the step for it."""

import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from skestim.inputs.batch import Batch
from skestim.inputs.nested import leaves
from skestim.model.modules import named_tensors
from skestim.replay.captured import reason_of
from skestim.replay.proof import Proof
from skestim.replay.tape import Tape
from skestim.runtime.backlog import Backlog
from skestim.runtime.randomness import get_rng_states, set_rng_states
from skestim.training.loop import Loop, Request, resume
from skestim.training.step import Outputs

_MAX_STEPS_ALONE = 12


class PausedFit:
    """One fit, held at its request for a step.

    Attributes
    ----------
    request : Request or None
        `None` once the fit has ended.
    error : Exception or None
        The exception that ended the fit, if any.
    seconds : float
        Its share of the time spent on training.
    structure : str
        Equal for fits that run the same kernels, on whatever weights and rows. `begin` sets it.
    constants : dict
        The tensors of its heads, such as the scale of the targets.
    written : set
        The names of those of its `tensors` that its forward pass changes.
    """

    structure: str
    first_batch: Batch
    first_gradients: tuple[Tensor | None, ...]
    proof: Proof
    tape: Tape
    written: set[Any]

    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self.request: Request | None = None
        self.error: Exception | None = None
        self.seconds = 0.0
        self.constants: dict[Any, Tensor] = {}
        self._requests = loop.requests()
        self._generators: dict[str, Tensor] | None = None

    def advance(self, outputs: Outputs | None = None) -> None:
        """Answer the loop's request, and let it run on to the next."""
        try:
            self.request = resume(self._requests, outputs)
        except Exception as error:
            self.request, self.error = None, error

    def begin(self) -> str | None:
        """Step alone until its step is proved safe. Return why it cannot be stacked, if so."""
        captured = self.loop.step.captured
        captured.calls_before_proof = 1  # In the first step, torch imports and sets up much.
        with self._running_alone():
            self._advance_to_step(None)
            while isinstance(self.request, list):
                batch, outputs = self.request[0].gathered().copy(), self._step()
                if self.request is None:
                    break
                reason, proof = captured.refusal, captured.proof
                if is_proved := reason is None and proof is not None and proof.holds:
                    self.proof, self.first_batch = proof, batch
                    reason = self._find_structure()
                elif self.loop.progress.step >= _MAX_STEPS_ALONE:
                    reason = reason or captured.doubt
                self._advance_to_step(outputs)
                if self.request is not None and (is_proved or reason is not None):
                    return reason
        return "it ended within its first steps"

    def finish_alone(self, *, begun: bool = True) -> None:
        if self.request is not None or not begun:
            with self._running_alone():
                try:
                    self.loop.run(self._requests, self.request)
                except Exception as error:
                    self.error = error
                self.request = None

    def close(self) -> None:
        self._requests.close()

    def tensors(self) -> dict[Any, Tensor]:
        """Return the tensors that differ between fits: weights, constants and mean weights."""
        means = {("mean weight", key): x for key, x in self.loop.progress.mean_weights.items()}
        return {**named_tensors(self.loop.model.module), **self.constants, **means}

    def _advance_to_step(self, outputs: Outputs | None) -> None:
        self.advance(outputs)
        while isinstance(self.request, Backlog):
            self.advance()

    def _step(self) -> Outputs | None:
        try:
            return self.loop.step(self.request) if isinstance(self.request, list) else None
        except Exception as error:
            self.request, self.error = None, error
            self.close()
            return None

    def _find_structure(self) -> str | None:
        loop, batch, footprint = self.loop, self.first_batch, self.proof.footprint
        if footprint.stashes:
            return f"it keeps a tensor in {footprint.stashes[0][1]}"
        self.constants = {
            (key, name): value
            for key, head in loop.model.head._outputs().items()
            for name, value in head._constants.items()
            if value.device == loop.model.device
        }
        try:
            tape = self.tape = loop.step.tape(batch)
            fit_places = {name: tape.place(tensor) for name, tensor in self.tensors().items()}
        except Exception as error:
            return reason_of(error)
        self.first_gradients = tape.outputs[-1]
        places = [*fit_places.values(), *map(tape.place, leaves(batch.tensors))]
        shared = sorted(tape.outside.keys() - {place.block for place in places})
        # A kernel may have written the values that were there already, as a clamp may.
        written = tape.written | tape.targets()
        self.written = {name for name, place in fit_places.items() if place.block in written}
        if written.intersection(shared):
            return "it changes a tensor that is neither a parameter nor a buffer"
        if not self.written.isdisjoint(loop.optimizer.states):
            return "its forward pass changes its parameters"
        if len({place.block for place in fit_places.values()}) < len(fit_places):
            return "some of its weights share memory"
        values = [zlib.crc32(tape.bytes_of(block).cpu().numpy().data) for block in shared]
        optimizer = loop.optimizer
        self.structure = repr(
            [
                tape.device,
                tape.kernels,
                fit_places,
                places,
                values,
                footprint.constants,  # They may matter for a shorter batch only.
                loop.progress.step,  # Adam's count of steps is shared.
                optimizer.kind,
                optimizer.shared_options,
            ]
        )
        return None

    @contextmanager
    def _running_alone(self) -> Iterator[None]:
        """Time the block, and restore this fit's generators, so it draws as outside a search."""
        device, start = self.loop.model.device, time.perf_counter()
        if self._generators is not None:
            set_rng_states(device, self._generators)
        yield
        self._generators = get_rng_states(device)
        self.seconds += time.perf_counter() - start
