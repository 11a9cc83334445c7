"""A fit that is paused before each step, so that a stack of fits of its structure can make it."""

import time
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from skestim.core.loop import Loop, Request
from skestim.core.step import OnGradients, Outputs, Step, StepRunner, users_objects
from skestim.inputs.batch import AnyBatch, Batch
from skestim.inputs.nested import leaves, map_leaves
from skestim.model.modules import named_tensors
from skestim.objects.sameness import describe
from skestim.replay.footprint import Footprint
from skestim.replay.known import CannotCaptureError
from skestim.replay.replayer import reason_of
from skestim.replay.tape import Tape
from skestim.replay.tracing import Trace
from skestim.runtime.randomness import get_rng_states, set_rng_states
from skestim.runtime.transfer import Failures, ReadQueue
from skestim.search.stacking.updates import update_rules


@dataclass(frozen=True, eq=False)
class Structure:
    """What has been found out about one fit's step, and so holds for all of its `structure_key`.

    Attributes
    ----------
    trace : Trace
        Of the call that has proved the step safe.
    tape : Tape
    written : set
        The names of those of a fit's tensors that its forward pass changes.
    trained : list of str
        The names of the parameters that get gradients.
    n_steps : int
        How many steps each fit makes alone. It must be the same, as Adam's count is shared.
    """

    trace: Trace
    tape: Tape
    written: set[Any]
    trained: list[str]
    n_steps: int

    @classmethod
    def of(
        cls, loop: Loop, tape: Tape, batch: Batch, tensors: dict[Any, Tensor], trace: Trace
    ) -> "Structure":
        """Read the `tape` of a dry run of `batch`. Raise if a stack could not do the same."""
        blocks = {name: tape.place(tensor).block for name, tensor in tensors.items()}
        inputs = [tape.place(tensor).block for tensor in leaves(batch.tensors)]
        # A kernel may have written the values that were there already, as a clamp may.
        changed = tape.written | (tape.targets() & tape.outside.keys())
        written = {name for name, block in blocks.items() if block in changed}
        if changed.difference(blocks.values(), inputs):
            raise CannotCaptureError("it changes a tensor that is neither a parameter nor a buffer")
        if not written.isdisjoint(loop.optimizer.states):
            raise CannotCaptureError("its forward pass changes its parameters")
        if len(set(blocks.values())) < len(blocks):
            raise CannotCaptureError("some of its weights share memory")
        gradients = zip(loop.optimizer.states, tape.outputs[-1], strict=True)
        trained = [name for name, gradient in gradients if gradient is not None]
        return cls(trace, tape, written, trained, loop.progress.step + 1)


def structure_key(
    loop: Loop, batch: Batch, tensors: dict[Any, Tensor], state: Footprint
) -> Hashable:
    """Describe all that a fit's step depends on, but for the values of `batch` and `tensors`."""
    stacked, head = set(tensors.values()), loop.model.head
    storages = [tensor.untyped_storage().data_ptr() for tensor in (*state.tensors, *stacked)]
    description = repr(
        [
            state.outline,
            [describe(tensor) for tensor in state.tensors if tensor not in stacked],
            len(set(storages)),
            map_leaves(lambda x: (x.shape, x.dtype, x.device), (tensors, batch.tensors)),
            [part.step_settings() for part in (head, *head.output_heads().values())],
            loop.model.call.padding,
            list(loop.optimizer.states),
            loop.config.replays_on(loop.model.device),
        ]
    )
    # Code is compared by value: a worker gets a script's classes anew with each fit.
    return description, tuple(state.code), tuple(update_rules(loop.optimizer).items())


_MAX_STEPS_ALONE = 12


class StackedStep(StepRunner):
    """A fit's place in a stack, which makes each step while the fit's loop is paused before it.

    Attributes
    ----------
    own : Step
        It makes the steps that no stack has made.
    outputs : Outputs or None
        Those of a step that has been made, for the loop to collect.
    stack_report : str or None
        The report of the stack that the fit has been in.
    """

    def __init__(self, own: Step, failures: Failures) -> None:
        self.own, self.sums, self.parts, self._failures = own, own.sums, own.parts, failures
        self.outputs: Outputs | None = None
        self.stack_report: str | None = None

    def begin_epoch(self, on_gradients: OnGradients) -> None:
        self.own.begin_epoch(on_gradients)

    def __call__(self, batches: Sequence[AnyBatch]) -> Outputs:
        outputs, self.outputs = self.outputs, None
        if outputs is None:
            return self.own(batches)
        self.own.after_step()
        return outputs

    def end_epoch(self) -> None:
        self.own.end_epoch()

    def latest_loss(self) -> float:
        return self.own.latest_loss()  # Only hooks ask, and a fit that has any is never stacked.

    def close(self) -> None:
        self.own.close()

    @property
    def report(self) -> str:
        return self.own.report if self._failures else self.stack_report or self.own.report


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
    step : StackedStep
        It is set by `begin`, as are the rest.
    structure : Structure
    footprint : Footprint
        The Python state that its step reads.
    batch : Batch
        One of the batches that it has stepped on alone.
    """

    step: StackedStep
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
        """Let the loop run on to its next request, with the `outputs` of a step that is made."""
        self.step.outputs = outputs
        try:
            self.request = next(self._requests, None)
        except Exception as error:
            self.request, self.error = None, error

    def begin(self, known: dict[Hashable, Structure]) -> str | None:
        """Step alone until its structure is clear. Return why it cannot be stacked, if so.

        A fit that is like one of the `known` needs no proof of its own. Otherwise it is added.
        """
        assert isinstance(self.loop.step, Step)
        self.loop.step = self.step = StackedStep(self.loop.step, self.loop.plan.failures)
        replayer, structure = self.step.own.replayer, None
        replayer.proves_early = False
        with self._running_alone():
            self._advance_to_step(None)
            while isinstance(self.request, list):
                batch, outputs = self.request[0], self._step()
                reason, n_steps = replayer.why_eager, self.loop.progress.step + 1
                if self.step.parts:
                    reason = "its loss has named parts"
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
        if self._checked_at != (now := self.step.own.replayer.n_outside_runs):
            self._checked_at = now
            if (change := self.footprint.change()) is not None:
                raise CannotCaptureError(change.between_steps)

    def gradients_alone(self) -> list[Tensor]:
        """Return the gradients of a dry run of `batch`, with no randomness."""
        if self.structure.tape.is_random:
            return leaves(self.step.own.tape(self.batch).outputs[-1])
        # This is ten times as quick as a tape.
        tensors = self.tensors()
        before = {name: tensors[name].clone() for name in self.structure.written}
        gradients = leaves(self.step.own.gradients(self.batch))
        for name, values in before.items():
            tensors[name].detach().copy_(values)
        return gradients

    def finish_alone(self, *, begun: bool = True) -> None:
        if self.request is not None or not begun:
            with self._running_alone():
                try:
                    self.loop.run(self._requests)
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
        while isinstance(self.request, ReadQueue):
            self.advance()

    def _step(self) -> Outputs | None:
        try:
            return self.step.own(self.request) if isinstance(self.request, list) else None
        except Exception as error:
            self.request, self.error = None, error
            self.close()
            return None

    def _find_structure(self, known: dict[Hashable, Structure], n_steps: int) -> Structure | None:
        """After a step, return the fit's structure if that is clear by now."""
        loop, tensors = self.loop, self.tensors()
        replayer = self.step.own.replayer
        if n_steps == 1:  # That step is no part of a proof: in it, torch imports and sets up much.
            for trace in {frozenset(x.trace.lines): x.trace for x in known.values()}.values():
                self.footprint = Footprint(users_objects(loop.model), trace)
                key = structure_key(loop, self.batch, tensors, self.footprint)
                if key in known and self.footprint.why_unsafe is None:
                    return known[key]
            replayer.prove_now()
        if (proof := replayer.proof) is None or not proof.holds:
            if n_steps >= _MAX_STEPS_ALONE:
                raise CannotCaptureError(replayer.why_unproved)
            return None
        self.footprint = proof.footprint
        if proof.footprint.stashes:
            raise CannotCaptureError(f"it keeps a tensor in {proof.footprint.stashes[0][1]}")
        key = structure_key(loop, self.batch, tensors, self.footprint)
        if key not in known or known[key].n_steps != n_steps:
            tape = self.step.own.tape(self.batch)
            known[key] = Structure.of(loop, tape, self.batch, tensors, proof.trace)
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
