"""One step of training. Nothing here reads a value back from the device."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from skestim.checks import check_choice, is_auto
from skestim.inputs.batch import Batch, widest_float
from skestim.inputs.nested import Tree
from skestim.training.backward import Backward
from skestim.training.capture.captured import Captured, record
from skestim.training.capture.tape import Tape
from skestim.training.distributed.gradients import GradientSum
from skestim.training.distributed.replicas import Replicas
from skestim.training.hooks import interfering, listeners
from skestim.training.model import Model
from skestim.training.objective import Objective
from skestim.training.optimizers import Optimizer
from skestim.training.precision import LossScale, mixed, resolve_precision
from skestim.training.progress import Progress
from skestim.training.randomness import Purpose, borrowed_generators, derive
from skestim.training.scorecard import Scorecard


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
    """Updates a model from one batch, or from several whose gradients are accumulated."""

    def __init__(
        self,
        model: Model,
        optimizer: Optimizer,
        progress: Progress,
        execution: Execution,
        replicas: Replicas,
    ) -> None:
        self._model, self._optimizer = model, optimizer
        self._progress, self._replicas = progress, replicas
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
        self._card: Scorecard | None = None
        self.captured = Captured(device, execution.refusal)
        if not optimizer.kind.__module__.startswith("torch.optim"):
            # It might replace the weights' memory, or keep the gradients'.
            self.captured.refuse("its optimizer is not one of torch's")

    def __call__(self, batches: Sequence[Batch], card: Scorecard) -> None:
        self._card = card
        if self._replicas.size == 1:
            return self._optimizer.step(self._differentiate, batches)
        # Each process has dropout of its own, and leaves the generators alike for a shared stream.
        progress, replicas = self._progress, self._replicas
        seed = derive(progress.seed, Purpose.DROPOUT, progress.step * replicas.size + replicas.rank)
        with borrowed_generators(self._device, seed):
            self._optimizer.step(self._differentiate, batches)

    def latest_loss(self) -> float:
        """Read back the loss of the latest step, for hooks."""
        return math.nan if self._latest is None else self._latest.item() / self._model.n_members

    def tape(self, batch: Batch) -> Tape:
        """Record a steady dry run of `batch`. The last of its outputs are the gradients."""
        inputs, constants = _split([batch], batch.size, is_new=True)
        return record(lambda: self._gradients(inputs, constants), self._device, steady=True)

    def _differentiate(self, batches: Sequence[Batch]) -> Tensor:
        """Set the gradients, and return the loss."""
        # An optimizer may ask for the gradients again; the batches are counted once.
        card, self._card = self._card, None
        if self._replicas.size == 1:
            n_rows = sum([batch.size for batch in batches])
            loss, results, gradients = self._own_gradients(batches, n_rows, card is not None)
        else:
            n_rows = self._count_whole(batches, is_new=card is not None)
            batches = [batch for batch in batches if batch.size]
            loss, results, gradients = self._own_gradients(batches, n_rows, False)
            loss, gradients = self._sum(loss, gradients)
        for parameter, gradient in zip(self._optimizer.parameters, gradients, strict=True):
            parameter.grad = gradient
        if self._scale is not None:
            self._scale.unscale([gradient for gradient in gradients if gradient is not None])
        if card is not None:
            for batch, (losses, outputs) in zip(batches, results, strict=True):
                card.add_step(batch, losses, outputs)
        self._latest = loss
        return loss  # type: ignore[no-any-return]

    def _own_gradients(self, batches: Sequence[Batch], n_rows: int, is_new: bool) -> Tree:
        if not batches:
            return (
                torch.zeros((), device=self._device),
                (),
                [None] * len(self._optimizer.parameters),
            )
        if batches[0].lengths is not None:
            self.captured.refuse("its rows are ragged")
        return self.captured(self._gradients, *_split(batches, n_rows, is_new=is_new))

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
        """Return the loss, each batch's losses and outputs, and the gradients. This is replayed."""
        is_new, n_rows, *outlines = constants
        batches = [Batch(size, *own) for (size, *_), own in zip(outlines, inputs, strict=True)]
        first, self._first_objective = self._first_objective, None
        objective = first or self._objective
        weights = list(map(objective.weigh, batches))
        if is_new:
            objective.count(objective.tally(batches, weights))

        self._optimizer.clear_gradients()
        total: Any = None
        results = []
        for batch, own in zip(batches, weights, strict=True):
            loss, losses, outputs = objective(batch, own, n_rows, inspect=first is not None)
            self._backward(loss if self._scale is None else loss * self._scale.factor)
            total = loss.detach() if total is None else total + loss.detach()
            results.append((losses, outputs))
        return total, tuple(results), tuple(p.grad for p in self._optimizer.parameters)


def _split(batches: Sequence[Batch], n_rows: int, *, is_new: bool) -> tuple[Tree, tuple[Any, ...]]:
    """Separate the tensors from all else that the kernels depend on."""
    inputs = tuple([batch.tensors for batch in batches])
    return inputs, (is_new, n_rows, *[(batch.size, *batch.weights) for batch in batches])
