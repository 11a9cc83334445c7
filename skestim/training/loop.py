"""The training loop."""

import math
import statistics
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, nullcontext
from itertools import chain, islice
from typing import Any

import torch

from skestim.inputs.batch import Batch
from skestim.inputs.source import Feed
from skestim.training import randomness
from skestim.training.averaging import Averaging
from skestim.training.capture.purity import Watch
from skestim.training.distributed.agreement import check_same_pass, make_alike
from skestim.training.divergence import check_weights, checked_losses
from skestim.training.evaluation import evaluate, evaluate_members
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
from skestim.training.step import Step
from skestim.training.stopping import EarlyStopping

_STEPS_BETWEEN_CHECKS = 1000

Request = tuple[list[Batch], Scorecard]
"""The batches of the next step, and where its results go."""
Requests = Generator[Request, None, None]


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
        self.optimizer = Optimizer(model.module, plan.settings, plan.recipe, progress.optimizer)
        self.step = Step(model, self.optimizer, progress, plan.execution, plan.replicas)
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
        for batches, card in chain([first] if first else [], requests):
            try:
                self.step(batches, card)
            except BaseException as error:
                requests.throw(error)

    def requests(self) -> Requests:
        """Run the loop, and leave each step to the caller, who may make many models' at once."""
        try:
            self.module.eval()
            self._notify("on_train_begin")
            while not self._is_done():
                yield from self._run_epoch()
            check_weights(self.optimizer, self.progress.step)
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
            sums = None if self.rank else progress.open_epoch.get("sums")
            # Only the loss outlasts a break. Metrics of the rest of an epoch would mislead.
            metrics = {} if progress.open_epoch["used"] else self.plan.metrics
            card = Scorecard(self.model.head, metrics, self._device, sums)
            try:
                whole = yield from self._run_steps(rest, card)
            except KeyboardInterrupt:
                if self._replicas.size == 1:  # Several have done so when they agreed on it.
                    self._mark_place(card)
                raise
            card = self._mark_place(card)
        self._end_epoch(card, whole)

    def _batches(self, seed: int) -> Generator[Batch, None, None]:
        batches = self.plan.feed.batches(seed)
        return batches if self._replicas.size == 1 else self._replicas.in_step(batches)

    def _rest_of_epoch(self, batches: Iterator[Batch], seed: int) -> Iterator[Batch]:
        """Skip the batches that an open epoch has used, if the input is the same as it was."""
        progress = self.progress
        first = next(batches)
        (digest,) = self._replicas.add([batch_digest(first, self.plan.feed.n_batches)])
        batches = chain([first], batches)
        if progress.open_epoch and progress.open_epoch["digest"] != digest:
            progress.close_epoch()
            self.epoch = progress.epoch + 1
        if not progress.open_epoch:
            progress.open_epoch = {"seed": seed, "digest": digest, "used": 0}
        for _ in islice(batches, progress.open_epoch["used"]):
            pass
        randomness.seed_generators(
            self._device, derive(progress.seed, Purpose.DROPOUT, progress.epoch)
        )
        if "generators" in progress.open_epoch:
            randomness.set_generator_states(self._device, progress.open_epoch["generators"])
        return batches

    def _run_steps(
        self, batches: Iterator[Batch], card: Scorecard
    ) -> Generator[Request, None, bool]:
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
                yield group, card
                if averages:
                    self._averaging.update()
                progress.step += 1
                progress.open_epoch["used"] += len(group)
            if card.metrics:
                card.flush()
            if not progress.step % _STEPS_BETWEEN_CHECKS:
                checked_losses(card.pooled(self._replicas), self.optimizer, progress.step)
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
        card, generators = card.pooled(self._replicas), randomness.generator_states(self._device)
        self.progress.open_epoch.update(generators=generators, sums=card.sums)
        return card

    def _end_epoch(self, card: Scorecard, whole: bool) -> None:
        progress, plan = self.progress, self.plan
        row = {"epoch": self.epoch, "global_step": progress.step, "lr": self.lr}
        row |= checked_losses(card, self.optimizer, progress.step) | card.metric_values()
        self.module.eval()
        make_alike(self._replicas, self.module)
        if whole:
            check_same_pass(self._replicas, plan.feed)
        watched, scores = row, list[float]()
        if plan.validation is not None:
            watched, scores = self._validate(plan.validation)
            check_same_pass(self._replicas, plan.validation)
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

    def _validate(self, feed: Feed) -> tuple[dict[str, Any], list[float]]:
        """Return the results, and each member's score if they validate apart."""
        plan, inference = self.plan, Inference(self.model, precise=False)
        metrics = with_defaults(self.model.head, plan.metrics)
        with borrowed_generators(self._device, derive(self.progress.seed, Purpose.VALIDATION)):
            if plan.validates_members:
                return evaluate_members(inference, feed, metrics, self._replicas, plan.goal)
            return evaluate(inference, feed, metrics, self._replicas), []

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
            check_weights(self.optimizer, self.progress.step)
            if not self.rank:
                self.plan.checkpoints.save(self.module, self.progress)
