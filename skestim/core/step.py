"""One step of training. Nothing here reads a value back from the device.

The engine behind it is private, so it is used here only, and only after it has reproduced a
known gradient.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from skestim.core.config import TrainConfig
from skestim.core.faults import check_reach
from skestim.core.plan import Plan
from skestim.core.progress import Progress
from skestim.core.replicas import GradientSum
from skestim.heads.forward import Forward, in_float32
from skestim.heads.objective import Objective, add_losses, add_losses_on_cpu
from skestim.inputs.batch import Batch
from skestim.inputs.nested import Key, Tree, leaves, map_leaves
from skestim.inputs.resident import AnyBatch, Selection
from skestim.model.model import Model
from skestim.optim.loss_scale import LossScale
from skestim.optim.optimizers import Optimizer
from skestim.replay.captured import Captured
from skestim.replay.replays import record
from skestim.replay.tape import Tape
from skestim.runtime.accelerator import widest_float
from skestim.runtime.devices import autocast
from skestim.runtime.randomness import Purpose, derive, fork_rng, seed_python_rngs
from skestim.runtime.transfer import Failures


class Backward:
    """Adds the gradients of a scalar to the parameters' ``grad``."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        # The engine casts this to the dtype of the loss.
        self._one = torch.ones((), device=device, dtype=dtype)
        self._direct = _engine_works()

    def __call__(self, loss: Tensor) -> None:
        if self._direct and type(loss) is Tensor:
            _run_engine(loss, self._one)
        else:
            loss.backward()


def _run_engine(loss: Tensor, one: Tensor) -> None:
    engine = torch.autograd.Variable._execution_engine
    engine.run_backward((loss,), (one,), False, False, (), True, True)


@cache
def _engine_works() -> bool:
    weight = torch.full((), 3.0, dtype=torch.float64, device="cpu", requires_grad=True)
    try:
        _run_engine(weight * weight, torch.ones((), dtype=torch.float32, device="cpu"))
    except (AttributeError, RuntimeError, TypeError):
        return False
    return weight.grad is not None and weight.grad.item() == 6


Outputs = Sequence[dict[Key, Tensor]]
"""Each head's tensor, for each batch of a step."""


class Step:
    """Updates a model from one batch, or from several whose gradients are accumulated.

    With a fused optimizer in a single process, all of the step is replayed, from the gathering of
    rows to the update. Otherwise the replay ends with the gradients.

    Attributes
    ----------
    sums : Tensor
        For each output, the total loss and the total weight of the steps so far.
    stack_report : str or None
        The `report` of a stack, if this fit's steps were made as part of one.
    on_gradients : callable or None
        It is called between the backward pass and the update.
    """

    def __init__(
        self,
        model: Model,
        optimizer: Optimizer,
        progress: Progress,
        config: TrainConfig,
        plan: Plan,
    ) -> None:
        self._model, self._optimizer, self._progress = model, optimizer, progress
        replicas = self._replicas = plan.replicas
        self._failures, self._dtype = plan.failures, config.autocast_dtype
        device = self._device = model.device
        for key, sums in progress.mean_weights.items():
            progress.mean_weights[key] = sums.to(device, widest_float(device))
        self._objective = Objective(model, progress.mean_weights)
        method = model.training_method
        self._method = torch.compile(method) if config.uses_torch_compile else method
        self._is_first, self._has_metrics = True, bool(plan.metrics)
        self._replayed_gradients: Tree = None
        self._scale = None
        if self._dtype == torch.float16:
            self._scale = LossScale(progress.loss_scale, device)
        self._gradient_sum = GradientSum(replicas, optimizer.parameters)
        self._backward = Backward(device, model.dtype)
        self._latest: Tensor | None = None
        self.stack_report: str | None = None
        self.on_gradients: Callable[[], None] | None = None
        self.sums = torch.zeros(
            len(model.head.output_heads()), 2, dtype=widest_float(device), device=device
        )
        seeds_python = self._seeds_python = config.seeds_python
        first_seed = derive(progress.seed, Purpose.STEPS, replicas.rank)

        # Not a method of this step, which would then be part of a cycle and be freed late.
        def before_eager() -> None:
            if seeds_python:
                seed_python_rngs(first_seed + progress.step)

        self.captured = Captured(
            device,
            None if isinstance(config.compile, str) else f"compile={config.compile}",
            users_objects(model),
            before_eager,
            replays=config.replays_on(device),
        )
        if not optimizer.is_torchs:
            # It might replace the weights' memory, or keep the gradients'.
            self.captured.refuse("its optimizer is not one of torch's")

    def __call__(self, batches: Sequence[AnyBatch]) -> Outputs:
        if self._failures:
            self.captured.refuse(self._failures[0])
        if getattr(batches[0], "lengths", None) is not None:
            self.captured.refuse("its rows are ragged")
        if self._is_first and isinstance(batches[0], Batch):
            odd = [x for x in leaves(batches[0].features) if not isinstance(x, Tensor)]
            self.captured.refuse(f"its batches hold a {type(odd[0]).__name__}" if odd else None)
        self._optimizer.apply_lr_factor()
        if self._replicas.size > 1:
            # Dropout differs by process, but a stream needs the same generator states in each.
            progress, replicas = self._progress, self._replicas
            number = progress.step * replicas.size + replicas.rank
            seed = derive(progress.seed, Purpose.DROPOUT, number)
            with fork_rng(self._device, seed, python=self._seeds_python):
                return self._closure_step(batches, self._shared_gradients)
        if not self._optimizer.is_fused or self.on_gradients is not None:
            return self._closure_step(batches, self._local_gradients)

        self._latest, outputs, gradients = self._pass(batches, updates=True)
        # A replay sets no `grad`, but has the same tensors each time.
        if self.captured.refusal is None and gradients is not self._replayed_gradients:
            self._set_gradients(gradients)
        return self._for_metrics(outputs)

    @property
    def report(self) -> str:
        """Say whether the step was replayed, or else why not."""
        if self.stack_report is not None and not self._failures:
            return self.stack_report
        return report_of(self.captured, self._failures)

    def latest_loss(self) -> float:
        """Read back the loss of the latest step, for hooks."""
        return math.nan if self._latest is None else self._latest.item() / self._model.n_members

    def copy_gradients(self) -> None:
        """Give the parameters copies of a replay's gradients, which its next run overwrites."""
        if self._replayed_gradients is not None and self.captured.refusal is None:
            self._set_gradients(map_leaves(Tensor.clone, self._replayed_gradients))
            self._replayed_gradients = None

    def check_progress(self) -> None:
        """Raise if the steps so far have been of no use."""

    def clear_gradients(self) -> None:
        self._optimizer.clear_gradients()
        self._replayed_gradients = None

    def gradients(self, batch: Batch) -> Tree:
        """Return the gradients of `batch` and make no update. Buffers change as in a step."""
        return self._run(*_split([batch.copy()], counts_loss=False))[-1]

    def tape(self, batch: Batch) -> Tape:
        """Record a dry run of `batch` without randomness. Its last output is the gradients."""
        inputs, constants = _split([batch], counts_loss=False)
        return record(lambda: self._run(inputs, constants), self._device, steady=True)

    def _closure_step(self, batches: Sequence[AnyBatch], backward: Callable[..., Tree]) -> Outputs:
        """Make a step whose optimizer asks for the gradients, perhaps many times."""
        seen: list[Outputs] = []

        def differentiate() -> Tensor:
            # Only the first call counts the batches. Later ones use another replay and its outputs.
            loss, outputs, gradients = backward(batches, is_new=not seen)
            seen.append(outputs)
            self._set_gradients(gradients)
            self._latest = loss
            return loss  # type: ignore[no-any-return]

        self._optimizer.step(differentiate, self._scale, self.on_gradients)
        return self._for_metrics(seen[0])

    def _for_metrics(self, outputs: Tree) -> Outputs:
        """Copy the outputs if metrics will need them. The next replay overwrites these."""
        return map_leaves(Tensor.clone, outputs) if self._has_metrics else ()

    def _set_gradients(self, gradients: Sequence[Tensor | None]) -> None:
        for parameter, gradient in zip(self._optimizer.parameters, gradients, strict=True):
            parameter.grad = gradient
        self._replayed_gradients = gradients

    def _local_gradients(self, batches: Sequence[AnyBatch], *, is_new: bool) -> Tree:
        return self._pass(batches, counts_weights=is_new, counts_loss=is_new)

    def _pass(self, batches: Sequence[AnyBatch], n_rows: int | None = None, **flags: bool) -> Tree:
        """Call or replay `_run`, and return the loss, the outputs and the gradients."""
        loss, outputs, losses, gradients = self.captured(
            self._run, *_split(batches, n_rows, **flags)
        )
        for batch, batch_losses in zip(batches, losses, strict=False):
            add_losses_on_cpu(self.sums.numpy(), batch_losses, batch.size)
        return loss, outputs, gradients

    def _shared_gradients(self, batches: Sequence[Batch], *, is_new: bool) -> Tree:
        """Return the loss and the gradients of all processes, and the outputs of this one."""
        n_rows = self._count_global_batch(batches, is_new=is_new)
        if nonempty := [batch for batch in batches if batch.size]:
            flags = {"counts_weights": False, "counts_loss": is_new}
            loss, outputs, gradients = self._pass(nonempty, n_rows, **flags)
        else:
            loss, outputs = torch.zeros((), device=self._device), ()
            gradients = [None] * len(self._optimizer.parameters)
        loss, gradients = self._gradient_sum(loss, gradients)
        return loss, outputs, gradients

    def _count_global_batch(self, batches: Sequence[Batch], *, is_new: bool) -> int:
        """Count the weights of all processes' shares, and return their number of rows."""
        sizes, have_weights = zip(*(batch.whole for batch in batches), strict=True)
        heads, objective = self._model.head.output_heads(), self._objective
        if is_new and (any(have_weights) or any(head.adds_weights for head in heads.values())):
            nonempty = [batch for batch in batches if batch.size]
            tally = objective.tally(nonempty, list(map(objective.weigh, nonempty)))
            zeros = torch.zeros(2, dtype=widest_float(self._device), device=self._device)
            table = torch.stack([tally.get(key, zeros) for key in heads])
            self._replicas.add_in_place(table)
            objective.count({key: row.clone() for key, row in zip(heads, table, strict=True)})
        return int(sum(sizes))

    def _run(self, inputs: Tree, constants: Any) -> Tree:
        """Make the forward and backward pass, and perhaps the update. This is what is replayed.

        Return the loss, each batch's outputs if there are metrics, each batch's losses if they
        are still to be added to `sums`, and the gradients.
        """
        updates, counts_weights, counts_loss, n_rows, *outlines = constants
        batches = [
            Batch(size, *(tensors if data is None else data.take(tensors)))
            for (size, data, *_), tensors in zip(outlines, inputs, strict=True)
        ]
        # The first step is never compiled, so that it can be inspected and its errors are clear.
        is_first, self._is_first, objective = self._is_first, False, self._objective
        method = self._model.training_method if is_first else self._method
        weights = list(map(objective.weigh, batches))
        if counts_weights:
            objective.count(objective.tally(batches, weights))

        self._optimizer.clear_gradients()
        total: Any = None
        results, uncounted = [], []
        for batch, batch_weights in zip(batches, weights, strict=True):
            with autocast(self._device, self._dtype):
                returned = self._model.bind(method, batch)()
            returned = returned if self._dtype is None else in_float32(returned)
            forward = Forward(self._model, batch, returned)
            if is_first:
                objective.inspect(forward, batch)
            loss, losses = objective(forward, batch, batch_weights, n_rows)
            if is_first:
                check_reach(loss, self._model.trainable)
            if is_first and self._replicas.size > 1:
                objective.warn_if_rows_interact(forward, batch)
            self._backward(loss if self._scale is None else loss * self._scale.factor)
            total = loss.detach() if total is None else total + loss.detach()
            if self._has_metrics:
                results.append({key: output.detach() for key, output in forward.outputs.items()})
            if counts_loss and self._device.type == "cpu":
                uncounted.append(losses)
            elif counts_loss:
                add_losses(self.sums, losses, batch.size)
        if updates:
            self._optimizer.step(lambda: total, self._scale)
        return (
            total,
            tuple(results),
            tuple(uncounted),
            tuple(p.grad for p in self._optimizer.parameters),
        )


def users_objects(model: Model) -> list[Any]:
    """Return the objects through which a step reaches code or settings of the user's."""
    heads = model.head.output_heads().values()
    return [
        model.module,
        *(h.prepared_loss if type(h).__module__.startswith("skestim.") else h for h in heads),
    ]


def report_of(captured: Captured, failures: Failures) -> str:
    """Return what ``step_report_`` is to say."""
    return f"eager: {failures[0]}" if failures else captured.report


def _split(
    batches: Sequence[AnyBatch],
    n_rows: int | None = None,
    *,
    updates: bool = False,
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
    return inputs, (updates, counts_weights, counts_loss, n_rows, *outlines)
