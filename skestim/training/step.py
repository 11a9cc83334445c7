"""One step of training. Nothing here reads a value back from the device."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from skestim.checks import check_choice, is_auto
from skestim.inputs.batch import Batch
from skestim.inputs.nested import Key, Tree
from skestim.inputs.resident import AnyBatch, Selection
from skestim.runtime.accelerator import widest_float
from skestim.runtime.transfer import Failures
from skestim.training.backward import Backward
from skestim.training.capture.captured import Captured, record
from skestim.training.capture.tape import Tape
from skestim.training.distributed.gradients import GradientSum
from skestim.training.distributed.replicas import Replicas
from skestim.training.hooks import interfering, listeners
from skestim.training.model import Model
from skestim.training.objective import Objective, add_losses
from skestim.training.optimizers import Optimizer
from skestim.training.precision import LossScale, mixed, resolve_precision
from skestim.training.progress import Progress
from skestim.training.randomness import Purpose, borrowed_generators, derive

Outputs = Sequence[dict[Key, Tensor]]
"""Each head's tensor, for each batch of a step. They are valid until the next step."""


class Execution(NamedTuple):
    """How a step is to be run.

    Attributes
    ----------
    dtype : torch.dtype or None
        That of the forward pass, if it is not the weights'.
    compile : bool
        Whether the forward pass goes through `torch.compile`.
    refusal : str or None
        Why the step must not be captured, if that is known beforehand.
    """

    dtype: torch.dtype | None
    compile: bool
    refusal: str | None

    @classmethod
    def of(cls, precision: Any, compile: Any, hooks: list[Any]) -> "Execution":
        """Read the estimator's arguments."""
        check_choice("compile", compile, ["auto", True, False])
        refusal = None if is_auto(compile) else f"compile={compile}"
        if any(listeners(interfering(hooks), e) for e in ("on_batch_begin", "on_batch_end")):
            refusal = refusal or "a hook is called between steps"
        return cls(
            resolve_precision(precision).compute, bool(compile) and not is_auto(compile), refusal
        )


class Step:
    """Updates a model from one batch, or from several whose gradients are accumulated.

    With a fused optimizer in a single process, all of the step is replayed, from the gathering of
    rows to the update. Otherwise the replay ends with the gradients.

    Attributes
    ----------
    sums : Tensor
        For each output, the total loss and the total weight of the steps so far.
    stack_report : str or None
        The `report` of a stack, if one has made steps in place of this.
    """

    def __init__(
        self,
        model: Model,
        optimizer: Optimizer,
        progress: Progress,
        execution: Execution,
        replicas: Replicas,
        failures: Failures,
    ) -> None:
        self._model, self._optimizer = model, optimizer
        self._progress, self._replicas, self._failures = progress, replicas, failures
        device = self._device = model.device
        for key, sums in progress.mean_weights.items():
            progress.mean_weights[key] = sums.to(device, widest_float(device))

        def objective(method: Callable[..., Any]) -> Objective:
            forward = mixed(partial(model.outputs, method), device, execution.dtype)
            return Objective(model, forward, progress.mean_weights)

        method = model.training_method
        # The first step is plain in any case: its graph is inspected, and its errors are clear.
        self._first_objective: Objective | None = objective(method)
        self._objective = objective(torch.compile(method) if execution.compile else method)
        self._scale = None
        if execution.dtype == torch.float16:
            self._scale = LossScale(progress.loss_scale, device)
        self._sum = GradientSum(replicas, optimizer.parameters)
        self._backward = Backward(device, model.dtype)
        self._latest: Tensor | None = None
        self._gradients_shown: Tree = None
        self.stack_report: str | None = None
        self.sums = torch.zeros(
            len(model.head._outputs()), 2, dtype=widest_float(device), device=device
        )
        self.captured = Captured(device, execution.refusal)
        if not optimizer.kind.__module__.startswith("torch.optim"):
            # It might replace the weights' memory, or keep the gradients'.
            self.captured.refuse("its optimizer is not one of torch's")

    def __call__(self, batches: Sequence[AnyBatch]) -> Outputs:
        if self._failures:
            self.captured.refuse(self._failures[0])
        if getattr(batches[0], "lengths", None) is not None:
            self.captured.refuse("its rows are ragged")
        self._optimizer.apply_lr_factor()
        if self._replicas.size > 1:
            # Each process has dropout of its own, and leaves the generators alike for a stream.
            progress, replicas = self._progress, self._replicas
            number = progress.step * replicas.size + replicas.rank
            with borrowed_generators(self._device, derive(progress.seed, Purpose.DROPOUT, number)):
                return self._in_parts(batches, self._shared_gradients)
        if not self._optimizer.is_fused:
            return self._in_parts(batches, self._own_gradients)

        self._latest, outputs, gradients = self.captured(self._whole, *_split(batches))
        if gradients is not self._gradients_shown:  # For hooks. A replay keeps the same tensors.
            self._show(gradients)
        return outputs  # type: ignore[no-any-return]

    @property
    def report(self) -> str:
        """Say whether the step was replayed, or else why not."""
        if self.stack_report is not None and not self._failures:
            return self.stack_report
        return report_of(self.captured, self._failures)

    def latest_loss(self) -> float:
        """Read back the loss of the latest step, for hooks."""
        return math.nan if self._latest is None else self._latest.item() / self._model.n_members

    def tape(self, batch: Batch) -> Tape:
        """Record a steady dry run of `batch`. The last of its outputs are the gradients."""
        inputs, constants = _split([batch], counts_loss=False)
        return record(lambda: self._gradients(inputs, constants), self._device, steady=True)

    def _whole(self, inputs: Tree, constants: Any) -> Tree:
        """Make the whole step, and return what `_gradients` does."""
        results = self._gradients(inputs, constants)
        self._optimizer.step(partial(self._unscaled, results[0]))
        return results

    def _in_parts(self, batches: Sequence[AnyBatch], gradients_of: Callable[..., Tree]) -> Outputs:
        """Make a step whose optimizer asks for the gradients, perhaps many times."""
        seen: list[Outputs] = []

        def differentiate() -> Tensor:
            # The batches are counted once. Later calls have a replay, and outputs, of their own.
            loss, outputs, gradients = gradients_of(batches, is_new=not seen)
            seen.append(outputs)
            self._show(gradients)
            self._latest = loss
            return self._unscaled(loss)

        self._optimizer.step(differentiate)
        return seen[0]

    def _show(self, gradients: Sequence[Tensor | None]) -> None:
        for parameter, gradient in zip(self._optimizer.parameters, gradients, strict=True):
            parameter.grad = gradient
        self._gradients_shown = gradients

    def _unscaled(self, loss: Tensor) -> Tensor:
        """Take the loss scale out of the gradients, and return `loss`."""
        if self._scale is not None:
            self._scale.unscale([p.grad for p in self._optimizer.parameters if p.grad is not None])
        return loss

    def _own_gradients(self, batches: Sequence[AnyBatch], *, is_new: bool) -> Tree:
        split = _split(batches, counts_weights=is_new, counts_loss=is_new)
        return self.captured(self._gradients, *split)

    def _shared_gradients(self, batches: Sequence[Batch], *, is_new: bool) -> Tree:
        """Return the loss and the gradients of all processes, and the outputs of this one."""
        n_rows = self._count_whole(batches, is_new=is_new)
        if own := [batch for batch in batches if batch.size]:
            split = _split(own, n_rows, counts_weights=False, counts_loss=is_new)
            loss, outputs, gradients = self.captured(self._gradients, *split)
        else:
            loss, outputs = torch.zeros((), device=self._device), ()
            gradients = [None] * len(self._optimizer.parameters)
        loss, gradients = self._sum(loss, gradients)
        return loss, outputs, gradients

    def _count_whole(self, batches: Sequence[Batch], *, is_new: bool) -> int:
        """Count the weights of all processes' shares, and return their number of rows."""
        sizes, have_weights = zip(*(batch.whole for batch in batches), strict=True)
        heads, objective = self._model.head._outputs(), self._objective
        if is_new and (any(have_weights) or any(head._adds_weights for head in heads.values())):
            own = [batch for batch in batches if batch.size]
            tally = objective.tally(own, list(map(objective.weigh, own)))
            none = torch.zeros(2, dtype=widest_float(self._device), device=self._device)
            table = torch.stack([tally.get(key, none) for key in heads])
            self._replicas.add_in_place(table)
            objective.count({key: row.clone() for key, row in zip(heads, table, strict=True)})
        return int(sum(sizes))

    def _gradients(self, inputs: Tree, constants: Any) -> Tree:
        """Return the loss, each batch's outputs, and the gradients."""
        counts_weights, counts_loss, n_rows, *outlines = constants
        batches = [
            Batch(size, *(own if data is None else data.take(own)))
            for (size, data, *_), own in zip(outlines, inputs, strict=True)
        ]
        first, self._first_objective = self._first_objective, None
        objective = first or self._objective
        weights = list(map(objective.weigh, batches))
        if counts_weights:
            objective.count(objective.tally(batches, weights))

        self._optimizer.clear_gradients()
        total: Any = None
        results = []
        for batch, own in zip(batches, weights, strict=True):
            loss, losses, outputs = objective(batch, own, n_rows, inspect=first is not None)
            self._backward(loss if self._scale is None else loss * self._scale.factor)
            total = loss.detach() if total is None else total + loss.detach()
            results.append({key: output.detach() for key, output in outputs.items()})
            if counts_loss:
                add_losses(self.sums, losses, batch.size)
        return total, tuple(results), tuple(p.grad for p in self._optimizer.parameters)


def report_of(captured: Captured, failures: Failures) -> str:
    """Return what ``step_report_`` is to say."""
    return f"eager: {failures[0]}" if failures else captured.report


def _split(
    batches: Sequence[AnyBatch],
    n_rows: int | None = None,
    *,
    counts_weights: bool = True,
    counts_loss: bool = True,
) -> tuple[Tree, tuple[Any, ...]]:
    """Separate the tensors from all else that the kernels depend on."""
    inputs = tuple([batch.tensors for batch in batches])
    outlines = [
        (batch.size, batch.data)
        if isinstance(batch, Selection)
        else (batch.size, None, *batch.weights)
        for batch in batches
    ]
    n_rows = n_rows or sum([batch.size for batch in batches])
    return inputs, (counts_weights, counts_loss, n_rows, *outlines)
