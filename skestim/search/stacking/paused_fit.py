"""A fit whose training loop is paused at each step, so that a stack can make the step for it."""

import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from skestim.core.loop import Loop, Request, resume
from skestim.core.step import Outputs, users_objects
from skestim.inputs.batch import Batch
from skestim.inputs.nested import leaves
from skestim.model.modules import named_tensors
from skestim.replay.captured import reason_of
from skestim.replay.footprint import Footprint
from skestim.replay.rules import CannotCaptureError
from skestim.runtime.randomness import get_rng_states, set_rng_states
from skestim.runtime.transfer import Backlog
from skestim.search.stacking.structure import Structure, structure_key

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
    structure : Structure
        It is set by `begin`, as are the next two.
    footprint : Footprint
        The Python state that its step reads.
    batch : Batch
        One of the batches that it has stepped on alone.
    """

    structure: Structure
    footprint: Footprint
    batch: Batch

    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self.request: Request | None = None
        self.error: Exception | None = None
        self.seconds = 0.0
        self._checked_at = -1
        self._requests = loop.requests()
        self._generators: dict[str, Tensor] | None = None

    def advance(self, outputs: Outputs | None = None) -> None:
        """Answer the loop's request, and let it run on to the next."""
        try:
            self.request = resume(self._requests, outputs)
        except Exception as error:
            self.request, self.error = None, error

    def begin(self, known: dict[Hashable, Structure]) -> str | None:
        """Step alone until its structure is clear. Return why it cannot be stacked, if so.

        A fit that is like one of the `known` needs no proof of its own. Otherwise it is added.
        """
        captured, structure = self.loop.step.captured, None
        with self._running_alone():
            self._advance_to_step(None)
            while isinstance(self.request, list):
                batch, outputs = self.request[0], self._step()
                reason, n_steps = captured.refusal, self.loop.progress.step + 1
                if structure is None and reason is None and self.request is not None:
                    self.batch = batch.gathered().copy()
                    try:
                        structure = self._find_structure(known, n_steps)
                    except Exception as error:
                        reason = reason_of(error)
                if self.request is not None:
                    self._advance_to_step(outputs)
                if reason is not None:
                    return reason
                if structure is not None and n_steps == structure.n_steps and self.request:
                    self.structure = structure
                    return None
        return "it ended within its first steps"

    def check_state(self) -> None:
        """Raise if what its step reads has changed since `begin`: a stack would not follow."""
        if self._checked_at != (now := self.loop.step.captured.n_outside_runs):
            self._checked_at = now
            if (change := self.footprint.change()) is not None:
                raise CannotCaptureError(change.between_steps)

    def gradients_alone(self) -> list[Tensor]:
        """Return the gradients of a dry run of `batch`, with no randomness."""
        if self.structure.tape.is_random:
            return leaves(self.loop.step.tape(self.batch).outputs[-1])
        # This is ten times as quick as a tape.
        tensors = self.tensors()
        before = {name: tensors[name].clone() for name in self.structure.written}
        gradients = leaves(self.loop.step.gradients(self.batch))
        for name, values in before.items():
            tensors[name].detach().copy_(values)
        return gradients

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
        model = self.loop.model
        constants = {
            (key, name): value
            for key, head in model.head.output_heads().items()
            for name, value in head.device_constants.items()
            if value.device == model.device
        }
        means = {("mean weight", key): x for key, x in self.loop.progress.mean_weights.items()}
        return {**named_tensors(model.module), **constants, **means}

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

    def _find_structure(self, known: dict[Hashable, Structure], n_steps: int) -> Structure | None:
        """After a step, return the fit's structure if that is clear by now."""
        loop, tensors = self.loop, self.tensors()
        captured = loop.step.captured
        if n_steps == 1:  # That step is no part of a proof: in it, torch imports and sets up much.
            for trace in {frozenset(x.trace.lines): x.trace for x in known.values()}.values():
                self.footprint = Footprint(users_objects(loop.model), trace)
                key = structure_key(loop, self.batch, tensors, self.footprint)
                if key in known and self.footprint.objection is None:
                    return known[key]
            captured.hurry()
        if (proof := captured.proof) is None or not proof.holds:
            if n_steps >= _MAX_STEPS_ALONE:
                raise CannotCaptureError(captured.doubt)
            return None
        self.footprint = proof.footprint
        if proof.footprint.stashes:
            raise CannotCaptureError(f"it keeps a tensor in {proof.footprint.stashes[0][1]}")
        key = structure_key(loop, self.batch, tensors, self.footprint)
        if key not in known or known[key].n_steps != n_steps:
            known[key] = Structure.of(loop, self.batch, tensors, proof.trace)
        return known[key]

    @contextmanager
    def _running_alone(self) -> Iterator[None]:
        """Time the block, and restore this fit's generators, so it draws as outside a search."""
        device, start = self.loop.model.device, time.perf_counter()
        if self._generators is not None:
            set_rng_states(device, self._generators)
        yield
        self._generators = get_rng_states(device)
        self.seconds += time.perf_counter() - start
