"""The training loop."""

import math
import statistics
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from itertools import chain, islice
from typing import Any

import torch

from skestim.inputs.nested import map_leaves
from skestim.inputs.resident import AnyBatch
from skestim.inputs.source import Feed
from skestim.runtime.backlog import Backlog
from skestim.runtime.transfer import overwrite
from skestim.training import randomness
from skestim.training.averaging import Averaging
from skestim.training.capture.purity import Watch
from skestim.training.distributed.agreement import check_same_pass, make_alike
from skestim.training.divergence import check_weights, checked_losses
from skestim.training.evaluation import Evaluation
from skestim.training.goals import with_defaults
from skestim.training.hooks import Hook, RunView, interfering, listeners
from skestim.training.identity import batch_digest
from skestim.training.inference import Inference
from skestim.training.interrupts import Uninterrupted
from skestim.training.model import Model
from skestim.training.optimizers import Optimizer
from skestim.training.plan import Plan
from skestim.training.progress import Progress
from skestim.training.randomness import Purpose, borrowed_generators, derive
from skestim.training.schedules import Schedule
from skestim.training.scorecard import Scorecard
from skestim.training.step import Outputs, Step
from skestim.training.stopping import EarlyStopping

_STEPS_BETWEEN_CHECKS = 1000

Request = list[AnyBatch] | Backlog
"""The batches of the next step; or a backlog, which the caller may fetch along with others."""
Requests = Generator[Request, Outputs | None, None]
"""A step is answered with its outputs, as tensors that stay valid, if the plan has metrics."""


def resume(requests: Requests, outputs: Outputs | None) -> Request | None:
    """Answer a loop's request, and return its next one, or `None` if it has ended."""
    try:
        return requests.send(outputs)
    except StopIteration:
        return None


class Loop:
    """Trains `model`, and moves `progress` on. Hooks see it through a `hooks.RunView`."""

    def __init__(self, model: Model, progress: Progress, plan: Plan) -> None:
        self.module = model.module
        self.epoch = progress.epoch
        self.error: BaseException | None = None
        self.model, self.progress, self.plan = model, progress, plan
        self._device, self._replicas = model.device, plan.replicas
        self.rank = plan.replicas.rank
        settings, budget, first = plan.settings, plan.budget, progress.call

        self._step_limit = math.inf
        if (n_steps := budget.n_steps(first["step"])) is not None:
            self._step_limit = first["step"] + n_steps
        self.last_epoch = None if budget.epochs is None else first["epoch"] + budget.epochs
        if budget.epochs is not None and plan.feed.n_batches is not None:
            in_epochs = budget.epochs * math.ceil(plan.feed.n_batches / settings.accumulate_steps)
            n_steps = in_epochs if n_steps is None else min(n_steps, in_epochs)
        self.last_step = None if n_steps is None else first["step"] + n_steps

        self._schedule = Schedule(
            settings.schedule, settings.schedule_params, n_steps, progress.schedule
        )
        self._backlog = Backlog(self._device)
        self._first_batch: AnyBatch | None = None
        self._build_step()
        self._averaging = Averaging(model.module, settings.average_decay, progress.averaging)
        self._stopping = None
        if plan.patience is not None:
            self._stopping = EarlyStopping(model.module, plan.patience, progress.best)
        self._listeners = {e: listeners(plan.hooks, e) for e in vars(Hook) if e.startswith("on_")}
        self._hooks_may_interfere = bool(interfering(plan.hooks))
        self._uninterrupted = Uninterrupted(deferred=plan.replicas.size > 1)
        self._stopped = False

    @property
    def global_step(self) -> int:
        return self.progress.step

    @property
    def history(self) -> list[dict[str, Any]]:
        return self.progress.history

    @property
    def lr(self) -> float:
        return self.optimizer.current_lr

    @property
    def loss(self) -> float:
        return self.step.latest_loss()

    def stop(self) -> None:
        self._stopped = True

    def _build_step(self) -> None:
        model, progress, plan = self.model, self.progress, self.plan
        self.optimizer = Optimizer(
            model.module, plan.settings, plan.recipe, progress.optimizer, plan.failures
        )
        self.step = Step(
            model, self.optimizer, progress, plan.execution, plan.replicas, plan.failures
        )
        latest = max(progress.step - progress.call["step"] - 1, 0)
        with self._watched():
            self.optimizer.lr_factor = self._schedule.factor(latest)
        self._has_entered_training = False

    @contextmanager
    def _watched(self) -> Iterator[None]:
        """Watch a user's code that runs between steps: a replay would miss what it changes."""
        with (watch := Watch()).watching():
            yield
        self.step.captured.refuse(watch.objection)

    def run(self) -> None:
        """Train until the budget, the patience or a hook says to stop."""
        with self._uninterrupted.watching(), closing(self.requests()) as requests:
            self.serve(requests)

    def serve(self, requests: Requests, first: Request | None = None) -> None:
        """Make the steps that are left, of which `first` has been asked for already."""
        request = first or next(requests, None)
        while request is not None:
            try:
                outputs = self.answer(request)
            except BaseException as error:
                requests.throw(error)
            request = resume(requests, outputs)

    def answer(self, request: Request) -> Outputs | None:
        """Make the step that has been asked for, if one has."""
        if isinstance(request, Backlog):
            return None
        outputs = self.step(request)
        return map_leaves(torch.Tensor.clone, outputs) if self.plan.metrics else None

    def requests(self) -> Requests:
        """Run the loop, and leave each step to the caller, who may make many models' at once."""
        try:
            self.module.eval()
            self._notify("on_train_begin")
            while not self._is_done():
                yield from self._run_epoch()
            check_weights(self.optimizer, self.progress.step, self._backlog)
            yield from self._drain()
            if self._stopping is not None:
                self.progress.best_epoch = self._stopping.restore_best()
        except BaseException as error:
            self.error = error
            if isinstance(error, KeyboardInterrupt) and self.progress.step:
                self._save_checkpoint()
            raise
        finally:
            self.optimizer.clear_gradients()
            self.module.eval()
            self._notify("on_train_end")
            self.error = None  # Its traceback holds the data.

    def _drain(self) -> Requests:
        if self._backlog:
            yield self._backlog
            self._backlog.drain()

    def _is_stopped(self) -> bool:
        """Tell whether a hook has asked to stop, in any process."""
        self._stopped = bool(self._replicas.add([self._stopped])[0])
        return self._stopped

    def _is_done(self) -> bool:
        return (
            self._is_stopped()
            or self.progress.step >= self._step_limit
            or (self.last_epoch is not None and self.progress.epoch >= self.last_epoch)
            or (self._stopping is not None and self._stopping.is_out_of_patience)
        )

    def _run_epoch(self) -> Requests:
        progress = self.progress
        self.epoch = progress.epoch + 1
        self._notify("on_epoch_begin")
        if self._is_stopped():
            return
        if self._hooks_may_interfere or self.plan.feed.is_users_own:
            self.step.captured.forget()
        if self._hooks_may_interfere and self.optimizer.is_out_of_date(self.module):
            self._build_step()  # A hook has frozen or unfrozen something.
        seed = progress.order_seed()
        with (
            borrowed_generators(self._device, seed),
            closing(self._batches(seed)) as batches,
            self._averaging.raw_weights(),
        ):
            rest = self._rest_of_epoch(batches, seed)
            self._restore_sums()
            # Only the loss outlasts a break. Metrics of the rest of an epoch would mislead.
            card = Scorecard(
                self.model.head, {} if progress.open_epoch["used"] else self.plan.metrics
            )
            try:
                whole = yield from self._run_steps(rest, card)
            except KeyboardInterrupt:
                if self._replicas.size == 1:  # Several have done so when they agreed on it.
                    self._mark_place(card)
                raise
            if whole and self._replicas.size == 1:
                progress.open_epoch["generators"] = randomness.generator_states(self._device)
                self._check_loss(card)
            else:
                card = self._mark_place(card)
                checked_losses(card, self.optimizer, progress.step)
        try:
            yield from self._end_epoch(card, whole)
        except KeyboardInterrupt:
            if progress.open_epoch and self._replicas.size == 1:
                self._mark_totals(card)
            raise

    def _batches(self, seed: int) -> Generator[AnyBatch, None, None]:
        batches = self.plan.feed.batches(seed)
        return batches if self._replicas.size == 1 else self._replicas.in_step(batches)

    def _rest_of_epoch(self, batches: Iterator[AnyBatch], seed: int) -> Iterator[AnyBatch]:
        """Skip the batches that an open epoch has used, if the input is the same as it was."""
        progress = self.progress
        first = next(batches)
        # Its digest takes a read from the device, and only an epoch that is cut short needs it.
        self._first_batch = first.gathered().copy() if self.plan.feed.is_users_own else first
        batches = chain([first], batches)
        if progress.open_epoch and progress.open_epoch.get("digest") != self._digest():
            progress.close_epoch()
            self.epoch = progress.epoch + 1
        if not progress.open_epoch:
            progress.open_epoch = {"seed": seed, "used": 0}
        for _ in islice(batches, progress.open_epoch["used"]):
            pass
        randomness.seed_generators(
            self._device, derive(progress.seed, Purpose.DROPOUT, progress.epoch)
        )
        if "generators" in progress.open_epoch:
            randomness.set_generator_states(self._device, progress.open_epoch["generators"])
        return batches

    def _digest(self) -> int:
        assert self._first_batch is not None
        own = batch_digest(self._first_batch.gathered(), self.plan.feed.n_batches)
        return self._replicas.add([own])[0]

    def _restore_sums(self) -> None:
        stored = {} if self.rank else self.progress.open_epoch.get("sums", {})
        sums = [stored.get(key, (0, 0, 0)) for key in self.model.head._outputs()]
        # Format version 1 counts the rows that have no weight apart.
        numbers = [x for total, weight, n in sums for x in (float(total), float(weight) + n)]
        overwrite(self.step.sums.view(-1), numbers)

    def _run_steps(
        self, batches: Iterator[AnyBatch], card: Scorecard
    ) -> Generator[Request, Outputs | None, bool]:
        """Step through an epoch, and tell whether its end was reached."""
        progress, plan = self.progress, self.plan
        before, after = self._listeners["on_batch_begin"], self._listeners["on_batch_end"]
        first_step, accumulate = progress.call["step"], plan.settings.accumulate_steps
        averages = plan.settings.average_decay is not None
        save_every = plan.checkpoints and plan.checkpoints.every
        is_shared = self._replicas.size > 1
        self._enter_training_mode()

        while group := list(islice(batches, accumulate)):
            if before:
                self._notify_within_epoch(before)
                if self._is_stopped():
                    return False
            with self._uninterrupted:
                self.optimizer.lr_factor = self._schedule.factor(progress.step - first_step)
                outputs = yield group
                if averages:
                    self._averaging.update()
                progress.step += 1
                progress.open_epoch["used"] += len(group)
            if card.metrics:
                self._score(group, outputs or (), card)
            if not progress.step % _STEPS_BETWEEN_CHECKS:
                self._check_loss(card)
                yield from self._drain()
            if save_every and not progress.step % save_every and progress.step < self._step_limit:
                checked_losses(self._mark_place(card), self.optimizer, progress.step)
                self._save_checkpoint()
            if after:
                self._notify_within_epoch(after)
            if is_shared:
                self._vote(card)
            if self._stopped or progress.step >= self._step_limit:
                # Look ahead only where the end is due: a stream cannot take a batch back.
                is_due = progress.open_epoch["used"] == plan.feed.n_batches
                return is_due and next(batches, None) is None
        return True

    def _score(self, batches: list[AnyBatch], outputs: Outputs, card: Scorecard) -> None:
        """Put a step's outputs on their way to the metrics."""
        for batch, own in zip((batch for batch in batches if batch.size), outputs, strict=True):
            scored = [own[key] for key in card.scored_outputs]
            self._backlog.add(scored, partial(card.add_outputs, batch.host_labels))
        card.flush()

    def _check_loss(self, card: Scorecard) -> None:
        """Have the backlog put the loss so far on the card, and refuse one that is not finite."""

        def check(sums: list[torch.Tensor]) -> None:
            card.set_sums(sums)
            checked_losses(card.pooled(self._replicas), self.optimizer, self.progress.step)

        self._backlog.add([self.step.sums], check)

    def _vote(self, card: Scorecard) -> None:
        """Stop after this step if any process is to, by a hook or by Ctrl-C."""
        n_stopped, n_interrupted = self._replicas.add([self._stopped, self._uninterrupted.pending])
        self._stopped = bool(n_stopped)
        if n_interrupted:
            self._mark_place(card)
            make_alike(self._replicas, self.module)
            raise KeyboardInterrupt

    def _mark_place(self, card: Scorecard) -> Scorecard:
        """Note what it takes to go on from here, within the epoch. Return all processes' card."""
        self.progress.open_epoch["generators"] = randomness.generator_states(self._device)
        return self._mark_totals(card)

    def _mark_totals(self, card: Scorecard) -> Scorecard:
        self._backlog.add([self.step.sums], card.set_sums)
        self._backlog.drain()
        card = card.pooled(self._replicas)
        sums = {key: [*own, 0] for key, own in card.sums.items()}
        self.progress.open_epoch.update(sums=sums, digest=self._digest())
        return card

    def _end_epoch(self, card: Scorecard, whole: bool) -> Requests:
        progress, plan = self.progress, self.plan
        self.module.eval()
        make_alike(self._replicas, self.module)
        if whole:
            check_same_pass(self._replicas, plan.feed)
        validation = None if plan.validation is None else self._validate(plan.validation)
        yield from self._drain()

        row = {"epoch": self.epoch, "global_step": progress.step, "lr": self.lr}
        row |= card.losses() | card.metric_values()
        watched, scores = row, list[float]()
        if validation is not None:
            watched, scores = validation.results(self._replicas)
            row |= {f"val_{name}": value for name, value in watched.items()}

        with self._uninterrupted:
            # Arrays become lists, which a checkpoint can hold.
            progress.record({k: v.tolist() if hasattr(v, "tolist") else v for k, v in row.items()})
            # A resumed epoch has no training metrics to go by.
            if not scores and plan.goal.metrics.keys() <= watched.keys():
                scores = [plan.goal.score(watched)]
            if self._stopping is not None:
                self._stopping.observe(scores, self.epoch, whole=whole)
            if whole:
                if scores:
                    self._schedule.observe(statistics.fmean(scores))
                progress.close_epoch()
        self._notify("on_epoch_end")
        if plan.checkpoints is not None and (not plan.checkpoints.every or self._is_done()):
            self._save_checkpoint()

    def _validate(self, feed: Feed) -> Evaluation:
        plan, inference = self.plan, Inference(self.model, precise=False)
        metrics = with_defaults(self.model.head, plan.metrics)
        evaluation = Evaluation(inference, metrics, plan.goal if plan.validates_members else None)
        with borrowed_generators(self._device, derive(self.progress.seed, Purpose.VALIDATION)):
            evaluation.run(feed, self._backlog)
        check_same_pass(self._replicas, feed)
        return evaluation

    def _enter_training_mode(self) -> None:
        with nullcontext() if self._has_entered_training else self._watched():
            self.module.train()
        self._has_entered_training = True
        for layer in self.plan.still:
            layer.train(any(weight.requires_grad for weight in layer.parameters()))

    def _notify(self, event: str) -> None:
        for listener in self._listeners[event]:
            listener(RunView(self))

    def _notify_within_epoch(self, listeners: list[Callable[[Any], Any]]) -> None:
        if not self._hooks_may_interfere:
            for listener in listeners:
                listener(RunView(self))
            return
        states = randomness.generator_states(self._device)
        try:
            for listener in listeners:
                listener(RunView(self))
        finally:
            # Only if a hook has drawn: setting a GPU's generator also resets cuDNN's dropout.
            now = randomness.generator_states(self._device)
            if not all(map(torch.equal, states.values(), now.values())):
                randomness.set_generator_states(self._device, states)
        # A hook may have made predictions.
        if not self.module.training or any(layer.training for layer in self.plan.still):
            self._enter_training_mode()

    def _save_checkpoint(self) -> None:
        if self.plan.checkpoints is not None:
            check_weights(self.optimizer, self.progress.step, self._backlog)
            self._backlog.drain()
            if not self.rank:
                self.plan.checkpoints.save(self.module, self.progress)
