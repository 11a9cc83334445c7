"""One step of training: its interface, and the built-in step, which never waits for a GPU."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from skestim.core.config import TrainConfig
from skestim.core.faults import check_foreign_parameters
from skestim.core.plan import Plan
from skestim.core.progress import Progress
from skestim.core.replicas import GradientSum
from skestim.heads.forward import Forward, in_float32
from skestim.heads.goals import of_outputs
from skestim.heads.objective import Losses, Objective, add_losses, add_losses_on_cpu
from skestim.inputs.batch import AnyBatch, Batch, ResidentData, Selection
from skestim.inputs.nested import Key, Tree, leaves, map_leaves
from skestim.model.model import Model
from skestim.objects.user_code import is_ours
from skestim.optim.optimizers import Optimizer
from skestim.replay.replayer import Replayer
from skestim.replay.replays import record
from skestim.replay.tape import Tape
from skestim.replay.tracing import untraced
from skestim.runtime.accelerator import widest_float
from skestim.runtime.devices import autocast
from skestim.runtime.products import fast_products
from skestim.runtime.randomness import Purpose, derive, fork_rng, seed_python_rngs
from skestim.runtime.transfer import Failures

Outputs = Sequence[dict[Key, Tensor]]
"""Each head's tensor, for each batch of a step."""
OnGradients = Callable[[], None] | None


class StepRunner(Protocol):
    """What makes the loop's steps: `Step`, the user's ``train_step``, or a stack of many fits.

    Attributes
    ----------
    sums : Tensor
        For each output, the total loss and the total weight of the epoch's steps so far.
    parts : dict of tensors
        The same pair for each named part of the loss.
    """

    sums: Tensor
    parts: dict[str, Tensor]

    @abstractmethod
    def begin_epoch(self, on_gradients: OnGradients) -> None:
        """Get ready, after any code may have run. `on_gradients` is to precede each update."""

    @abstractmethod
    def __call__(self, batches: Sequence[AnyBatch]) -> Outputs:
        """Make one update. Return the outputs, if there are training metrics."""

    @abstractmethod
    def end_epoch(self) -> None:
        """Check the epoch's steps, before any other code runs."""

    @abstractmethod
    def latest_loss(self) -> float:
        """Read back the loss of the latest step."""

    def expose_gradients(self) -> None:
        """Leave gradients in the parameters that a hook may keep."""
        return

    @abstractmethod
    def close(self) -> None:
        """Let go of all that only steps need."""

    @property
    @abstractmethod
    def report(self) -> str:
        """What ``step_report_`` is to say."""


def objective_of(model: Model, progress: Progress) -> Objective:
    """Return the training loss, which keeps its mean weights in `progress`."""
    for key, sums in progress.mean_weights.items():
        progress.mean_weights[key] = sums.to(model.device, widest_float(model.device))
    return Objective(model, progress.mean_weights)


def new_sums(model: Model) -> Tensor:
    """Return zeros for `StepRunner.sums`."""
    shape = len(model.head.output_heads()), 2
    return torch.zeros(shape, dtype=widest_float(model.device), device=model.device)


def add_parts(sums: dict[str, Tensor], parts: dict[str, Tensor]) -> None:
    """Add a batch's `Forward.part_sums` to `StepRunner.parts`."""
    for name, pair in parts.items():
        wide = pair.to(widest_float(pair.device), copy=True)
        sums[name] = sums[name] + wide if name in sums else wide


class _Pass(NamedTuple):
    """All that the kernels of a forward and backward pass depend on, besides the tensors.

    Attributes
    ----------
    outlines : tuple
        For each batch: its size, the data that its rows are still to be gathered from, and the
        outputs that have weights.
    n_rows : int
        Of all batches, in all processes.
    updates, counts_weights, counts_loss : bool
        Whether it also makes the update, adds to the mean weights, and adds to the sums.
    """

    outlines: tuple[tuple[int, ResidentData | None, tuple[Key, ...]], ...]
    n_rows: int
    updates: bool
    counts_weights: bool
    counts_loss: bool

    def batches(self, inputs: Tree) -> list[Batch]:
        return [
            Batch(size, *(tensors if data is None else data.take(tensors)))
            for (size, data, _), tensors in zip(self.outlines, inputs, strict=True)
        ]


def _split(
    batches: Sequence[AnyBatch],
    n_rows: int | None = None,
    *,
    updates: bool = False,
    counts_weights: bool = True,
    counts_loss: bool = True,
) -> tuple[Tree, _Pass]:
    outlines = [
        (b.size, b.data, ()) if isinstance(b, Selection) else (b.size, None, tuple(b.weights))
        for b in batches
    ]
    n_rows = n_rows or sum([batch.size for batch in batches])
    inputs = tuple([batch.tensors for batch in batches])
    return inputs, _Pass(tuple(outlines), n_rows, updates, counts_weights, counts_loss)


class Step(StepRunner):
    """Updates a model from one batch, or from several whose gradients are accumulated.

    If the optimizer allows it, all of the step is replayed, from the gathering of rows to the
    update. Otherwise, and with several processes, the replay ends with the gradients.

    The user's code may run after each step whose number is a multiple of `users_code_every`, and
    between epochs. What a replay relies on is checked again after those.
    """

    def __init__(
        self,
        model: Model,
        optimizer: Optimizer,
        progress: Progress,
        config: TrainConfig,
        plan: Plan,
        users_code_every: int | None,
        n_steps: int | None,
    ) -> None:
        self._model, self._optimizer, self._progress = model, optimizer, progress
        self._replicas, self._failures, self._device = plan.replicas, plan.failures, model.device
        self._dtype, self._seeds_python = config.autocast_dtype, config.seeds_python
        self._users_code_every, self._has_metrics = users_code_every, bool(of_outputs(plan.metrics))
        self.parts = {}
        self._objective, self.sums = objective_of(model, progress), new_sums(model)
        self._backward = Backward(model.device, model.dtype)
        self._gradient_sum = GradientSum(plan.replicas, optimizer.parameters)
        method = model.training_method
        self._method = torch.compile(method) if config.uses_torch_compile else method
        has_own_products = config.uses_torch_compile or self._dtype is not None
        self._work_per_row = 0 if has_own_products else model.work_per_row / model.n_members
        self._is_first = True
        self._latest: Tensor | None = None
        self._replayed_gradients: Tree = None
        self._on_gradients: OnGradients = None
        self.replayer = _replayer(model, progress, config, plan.replicas.rank, n_steps)
        if not optimizer.keeps_memory:
            self.replayer.stay_eager("its optimizer is not one of torch's")
        if model.own_training is not None:
            self.replayer.stay_eager("its module has training code of its own")

    def _run(self, inputs: Tree, job: _Pass) -> Tree:
        """Compute the step. This is what is replayed.

        Return the loss, each batch's outputs if there are metrics, each batch's losses if they
        are still to be added to `sums`, each batch's parts, and the gradients.
        """
        optimizer, objective, batches = self._optimizer, self._objective, job.batches(inputs)
        is_first, self._is_first = self._is_first, False
        weights = list(map(objective.weigh, batches))
        if job.counts_weights:
            objective.count(objective.tally(batches, weights))

        optimizer.zero_grad()
        total: Any = None
        outputs: list[dict[Key, Tensor]] = []
        uncounted: list[Losses] = []
        parts: list[dict[str, Tensor]] = []
        for batch, batch_weights in zip(batches, weights, strict=True):
            with fast_products(batch.size * self._work_per_row):
                forward = self._forward(batch, is_first=is_first)
                loss, losses = objective(forward, batch, batch_weights, job.n_rows)
                if is_first:
                    self._check_first_loss(loss, forward, batch)
                self._backward(loss if optimizer.scale is None else loss * optimizer.scale.factor)

            total = loss.detach() if total is None else total + loss.detach()
            if self._has_metrics:
                outputs.append(forward.scored())
            if job.counts_loss and any(forward.parts.values()):
                parts.append(forward.part_sums())
            if job.counts_loss and self._device.type == "cpu":
                uncounted.append(losses)
            elif job.counts_loss:
                add_losses(self.sums, losses, batch.size)
        if job.updates:
            untraced(optimizer.update)
        gradients = tuple(p.grad for p in optimizer.parameters)
        return total, tuple(outputs), tuple(uncounted), tuple(parts), gradients

    def _forward(self, batch: Batch, *, is_first: bool) -> Forward:
        # The first step is never compiled, so that it can be inspected and its errors are clear.
        method = self._model.training_method if is_first else self._method
        with autocast(self._device, self._dtype):
            returned = self._model.bind(method, batch)()
        forward = Forward(self._model, batch, in_float32(returned) if self._dtype else returned)
        if is_first:
            self._objective.inspect(forward, batch)
        return forward

    def _check_first_loss(self, loss: Tensor, forward: Forward, batch: Batch) -> None:
        check_foreign_parameters(loss, self._model.trainable)
        if self._replicas.size > 1:
            self._objective.warn_if_rows_interact(forward, batch)

    def begin_epoch(self, on_gradients: OnGradients) -> None:
        self._on_gradients = on_gradients
        self.replayer.recheck()

    def __call__(self, batches: Sequence[AnyBatch]) -> Outputs:
        self.replayer.stay_eager(self._obstacle(batches[0]))
        if self._replicas.size > 1:
            with self._own_dropout():
                outputs = self._step_in_two_parts(batches, self._shared_gradients)
        elif self._optimizer.is_replayable and self._on_gradients is None:
            outputs = self._step_in_one(batches)
        else:
            outputs = self._step_in_two_parts(batches, self._local_gradients)
        self.after_step()
        # The next replay overwrites the outputs.
        return map_leaves(Tensor.clone, outputs) if self._has_metrics else ()

    def after_step(self) -> None:
        """Expect the user's code, if that may run before the next step."""
        if self._users_code_every and not (self._progress.step + 1) % self._users_code_every:
            self.replayer.recheck()

    def end_epoch(self) -> None:
        self.replayer.audit_state()

    def latest_loss(self) -> float:
        return math.nan if self._latest is None else self._latest.item() / self._model.n_members

    def expose_gradients(self) -> None:
        """Give the parameters copies of a replay's gradients, which its next run overwrites."""
        if self._replayed_gradients is not None and self.replayer.why_eager is None:
            self._set_gradients(map_leaves(Tensor.clone, self._replayed_gradients))
            self._replayed_gradients = None

    def close(self) -> None:
        self._on_gradients = self._replayed_gradients = None
        self.replayer.close()

    @property
    def report(self) -> str:
        return report_of(self.replayer, self._failures)

    def gradients(self, batch: Batch) -> Tree:
        """Return the gradients of `batch` and make no update. Buffers change as in a step."""
        return self._run(*_split([batch.copy()], counts_loss=False))[-1]

    def tape(self, batch: Batch) -> Tape:
        """Record a dry run of `batch` without randomness. Its last output is the gradients."""
        inputs, job = _split([batch], counts_loss=False)
        return record(lambda: self._run(inputs, job), self._device, fixed_noise=True)

    def _obstacle(self, batch: AnyBatch) -> str | None:
        """Say why there can be no replay from here on, if anything shows that."""
        if self._failures:
            return self._failures[0]
        if getattr(batch, "lengths", None) is not None:
            return "its rows are ragged"
        if self._is_first and isinstance(batch, Batch):
            odd = [x for x in leaves((batch.features, batch.labels)) if not isinstance(x, Tensor)]
            return f"its batches hold a {type(odd[0]).__name__}" if odd else None
        return None

    def _own_dropout(self) -> AbstractContextManager[None]:
        """Dropout differs by process, but a stream needs the same generator states in each."""
        number = self._progress.step * self._replicas.size + self._replicas.rank
        seed = derive(self._progress.seed, Purpose.DROPOUT, number)
        return fork_rng(self._device, seed, python=self._seeds_python)

    def _step_in_one(self, batches: Sequence[AnyBatch]) -> Tree:
        self._optimizer.load_rates()
        self._latest, outputs, gradients = self._pass(*_split(batches, updates=True))
        # A replay sets no `grad`, but has the same tensors each time.
        if self.replayer.why_eager is None and gradients is not self._replayed_gradients:
            self._set_gradients(gradients)
        return outputs

    def _step_in_two_parts(
        self, batches: Sequence[AnyBatch], backward: Callable[..., Tree]
    ) -> Tree:
        """Make a step whose optimizer asks for the gradients, perhaps many times."""
        seen: list[Outputs] = []

        def closure() -> Tensor:
            if seen and self._on_gradients is not None:
                self.replayer.recheck()
            # Only the first call counts the batches. Later ones use another replay and its outputs.
            loss, outputs, gradients = backward(batches, is_new=not seen)
            seen.append(outputs)
            self._set_gradients(gradients)
            self._latest = loss
            return loss  # type: ignore[no-any-return]

        self._optimizer.step(closure, self._on_gradients)
        return seen[0]

    def _set_gradients(self, gradients: Sequence[Tensor | None]) -> None:
        for parameter, gradient in zip(self._optimizer.parameters, gradients, strict=True):
            parameter.grad = gradient
        self._replayed_gradients = gradients if self.replayer.why_eager is None else None

    def _pass(self, inputs: Tree, job: _Pass) -> Tree:
        """Call or replay `_run`, and return the loss, the outputs and the gradients."""
        loss, outputs, losses, parts, gradients = self.replayer(self._run, inputs, job)
        for batch_parts in parts:
            add_parts(self.parts, batch_parts)
        for (size, _, _), batch_losses in zip(job.outlines, losses, strict=False):
            add_losses_on_cpu(self.sums.numpy(), batch_losses, size)
        return loss, outputs, gradients

    def _local_gradients(self, batches: Sequence[AnyBatch], *, is_new: bool) -> Tree:
        return self._pass(*_split(batches, counts_weights=is_new, counts_loss=is_new))

    def _shared_gradients(self, batches: Sequence[Batch], *, is_new: bool) -> Tree:
        """Return the loss and the gradients of all processes, and the outputs of this one."""
        n_rows = self._count_global_batch(batches, is_new=is_new)
        if nonempty := [batch for batch in batches if batch.size]:
            inputs, job = _split(nonempty, n_rows, counts_weights=False, counts_loss=is_new)
            loss, outputs, gradients = self._pass(inputs, job)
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


def _replayer(
    model: Model, progress: Progress, config: TrainConfig, rank: int, n_steps: int | None
) -> Replayer:
    seeds_python, first_seed = config.seeds_python, derive(progress.seed, Purpose.STEPS, rank)

    # Not a method of the step, which would then be part of a cycle and be freed late.
    def before_eager() -> None:
        if seeds_python:
            seed_python_rngs(first_seed + progress.step)

    why_eager = None if isinstance(config.compile, str) else f"compile={config.compile}"
    replays = config.replays_on(model.device)
    return Replayer(
        model.device,
        why_eager,
        users_objects(model),
        before_eager,
        replays=replays,
        n_calls=n_steps,
    )


def users_objects(model: Model) -> list[Any]:
    """Return the objects through which a step reaches code or settings of the user's."""
    heads = model.head.output_heads().values()
    return [model.module, *(h.prepared_loss if is_ours(type(h)) else h for h in heads)]


def report_of(replayer: Replayer, failures: Failures) -> str:
    """Return what ``step_report_`` is to say."""
    return f"eager: {failures[0]}" if failures else replayer.report


class Backward:
    """Adds the gradients of a scalar to the parameters' ``grad``.

    It calls torch's private engine, since ``Tensor.backward`` would hide from a proof what the
    user's code does in the backward pass.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        # The engine casts this to the dtype of the loss.
        self._one = torch.ones((), device=device, dtype=dtype)

    def __call__(self, loss: Tensor) -> None:
        if type(loss) is Tensor:
            engine = torch.autograd.Variable._execution_engine
            engine.run_backward((loss,), (self._one,), False, False, (), True, True)
        else:
            loss.backward()
