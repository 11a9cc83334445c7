"""The training loop."""

import math
import statistics
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from itertools import islice
from typing import Any

import torch

from skestim.checks import is_auto
from skestim.core.batch_transform import BatchTransform
from skestim.core.config import TrainConfig
from skestim.core.faults import check_weights, checked_losses
from skestim.core.hook_calls import HookCalls, HookEffects
from skestim.core.norm_statistics import NormStatistics, tracking_layers
from skestim.core.open_epoch import OpenEpoch
from skestim.core.plan import Plan
from skestim.core.progress import Progress
from skestim.core.rates import Rates
from skestim.core.replicas import broadcast_parameters, check_same_pass
from skestim.core.scorecard import Scorecard
from skestim.core.step import Outputs, Step
from skestim.core.stopping import EarlyStopping
from skestim.core.users_step import UsersStep
from skestim.core.validation import Validation
from skestim.heads.goals import with_defaults
from skestim.hooks.protocol import CallInfo, setting_up
from skestim.inputs.nested import Tree
from skestim.inputs.resident import AnyBatch
from skestim.model.model import Model
from skestim.optim.averaging import Averaging
from skestim.optim.optimizers import Optimizer
from skestim.runtime import interrupts
from skestim.runtime.randomness import Purpose, derive, fork_rng, keep_python_rngs, seed_python_rngs
from skestim.runtime.transfer import Backlog
from skestim.runtime.turns import TURNS

_STEPS_BETWEEN_CHECKS = 1000

Request = list[AnyBatch] | Backlog
"""The batches of the next step; or a backlog, which the caller may fetch along with others."""
Requests = Generator[Request, Outputs | None, None]
"""The loop as a generator. It is sent each step's outputs, if the plan has metrics."""


def resume(requests: Requests, outputs: Outputs | None) -> Request | None:
    """Answer a loop's request, and return its next one, or `None` if it has ended."""
    try:
        return requests.send(outputs)
    except StopIteration:
        return None


class Loop:
    """Trains `model`, and moves `progress` on. Hooks see it through a `hooks.RunView`."""

    def __init__(self, model: Model, progress: Progress, config: TrainConfig, plan: Plan) -> None:
        self._module = model.trainable
        self.epoch = progress.epoch
        self.error: BaseException | None = None
        self.model, self.progress, self.config, self.plan = model, progress, config, plan
        self._device, self._replicas = model.device, plan.replicas
        self.rank = plan.replicas.rank
        start = progress.call

        self._step_limit = math.inf
        if (n_steps := config.n_steps(start["step"])) is not None:
            self._step_limit = start["step"] + n_steps
        self.last_epoch = None if config.epochs is None else start["epoch"] + config.epochs
        if config.epochs is not None and plan.feed.n_batches is not None:
            in_epochs = config.epochs * math.ceil(plan.feed.n_batches / config.accumulate_steps)
            n_steps = in_epochs if n_steps is None else min(n_steps, in_epochs)
        self.last_step = None if n_steps is None else start["step"] + n_steps

        self.rates = Rates(config, plan, progress, self._device, n_steps)
        self._hooks = HookCalls(
            plan.hooks, self._device, progress.seed, seeds_python=config.seeds_python
        )
        self._effects = None
        if plan.checkpoints is not None:
            self._effects = HookEffects(model, setting_up(plan.hooks), plan.checkpoints.resumed)
        self._backlog = Backlog(self._device)
        self._build_step()
        self._decay = config.decay_of_average(n_steps)
        self._averaging = Averaging(self._module, self._decay, progress.averaging)
        self._validation = self._stopping = None
        if plan.validation is not None:
            self._validation = Validation(model, plan.validation, config, plan, progress.seed)
        if config.patience is not None:
            self._stopping = EarlyStopping(
                model, config.recipe, config.patience, progress.best, plan.validates_members
            )
        self._transform = config.batch_transform and BatchTransform(model, config, plan)
        self._norms = None
        is_averaged = self._decay is not None or self.optimizer.averages_weights
        if is_averaged and tracking_layers(model.module):
            has_own_step = config.train_step is not None
            self._norms = NormStatistics(model, self._transform, has_own_step=has_own_step)
        self._batch: AnyBatch | None = None
        self._shows_module = False
        self._stopped = False
        self._is_epoch_prepared = False  # Hooks have begun an epoch that `progress` does not show.

    @property
    def module(self) -> torch.nn.Module:
        """The module, for hooks. One that has seen it may keep its gradients."""
        self._shows_module = True
        self.step.copy_gradients()
        return self.model.module

    @property
    def torch_optimizer(self) -> Any:
        """The optimizer, for hooks. Its parameters lead to the gradients too."""
        self._shows_module = True
        self.step.copy_gradients()
        return self.optimizer.for_user()

    @property
    def batch(self) -> tuple[Tree, Tree] | None:
        if self._batch is None or not self._batch.size:
            return None
        batch = self._batch.gathered().copy()
        return batch.features, self.model.head.targets_of(batch, self.model.dtype)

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

    def call_info(self) -> CallInfo:
        plan, start, n_epochs = self.plan, self.progress.call, self.config.epochs
        if self.last_step is not None and plan.feed.n_batches:
            steps_per_epoch = math.ceil(plan.feed.n_batches / self.config.accumulate_steps)
            n_epochs = math.ceil((self.last_step - start["step"]) / steps_per_epoch)
        validated = with_defaults(self.model.head, plan.metrics)
        return CallInfo(
            first_epoch=start["epoch"],
            n_epochs=n_epochs,
            n_processes=self._replicas.size,
            goal=plan.goal,
            validated=None if plan.validation is None else validated,
        )

    def _build_step(self) -> None:
        model, progress, config = self.model, self.progress, self.config
        self.optimizer = Optimizer(
            self._module,
            config.recipe.for_head(model.head),
            progress.optimizer,
            self.plan.failures,
            optimizer=config.optimizer,
            optimizer_params=config.optimizer_params,
            lr=config.lr,
            weight_decay=config.weight_decay,
            param_groups=config.param_groups,
            clip_norm=config.clip_norm,
            has_constant_lr=self.rates.is_constant,
            scheduler=self.rates.scheduler,
            for_user=config.train_step is not None,
        )
        kind = Step if config.train_step is None else UsersStep
        self.step = kind(model, self.optimizer, progress, config, self.plan)
        self.rates.restore(self.optimizer)

    def run(self, requests: Requests | None = None, request: Request | None = None) -> None:
        """Train until the budget, the patience or a hook says to stop.

        A search that has begun the loop passes its `requests`, and the one that is still open.
        """
        requests = requests or self.requests()
        with (
            interrupts.delayed(until_agreed=self._replicas.size > 1),
            keep_python_rngs() if self.config.seeds_python else nullcontext(),
            closing(requests),
        ):
            request = request or next(requests, None)
            while request is not None:
                try:
                    outputs = None if isinstance(request, Backlog) else self.step(request)
                except BaseException as error:
                    requests.throw(error)
                request = resume(requests, outputs)

    def requests(self) -> Requests:
        """Run the loop, and yield each step to the caller, which may step many fits at once."""
        try:
            self._module.eval()
            self._set_up("on_train_begin", has_run_before=True)
            while not self._is_done():
                interrupts.check()
                yield from self._run_epoch()
            check_weights(self.optimizer, self.progress.step, self._backlog)
            yield from self._drain()
            if self._stopping is not None:
                self.progress.best_epoch = self._stopping.restore_best()
            if is_auto(self.config.average_decay):
                self.progress.averaging.clear()  # The next call starts from the result of this one.
        except BaseException as error:
            self.error = error
            is_between_epochs = self._is_epoch_prepared and not self.progress.open_epoch
            if (
                isinstance(error, KeyboardInterrupt)
                and self.progress.step
                and not is_between_epochs
            ):
                self._save_checkpoint()
            raise
        finally:
            self._batch = self.step.on_gradients = None
            self.step.clear_gradients()
            self.step.captured.close()
            self._module.eval()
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
        self._begin_epoch()
        if self._is_stopped():
            return
        if self._hooks.may_interfere and self.optimizer.is_out_of_date(self._module):
            self._build_step()  # A hook has frozen or unfrozen something.
        if (scheduler := self.rates.scheduler) is not None:
            scheduler.begin_epoch()
            self.optimizer.follow(scheduler)
            if self.optimizer.has_fused_groups and not scheduler.moves_only_rates:
                self._build_step()  # A fused kernel's other options are fixed.
        self.plan.feed.set_epoch(progress.epoch)
        try:
            scorecard, whole = yield from self._train_epoch()
        except KeyboardInterrupt:
            self._measure_norms(whole=False)
            raise
        try:
            yield from self._end_epoch(scorecard, whole)
        except KeyboardInterrupt:
            if progress.open_epoch and self._replicas.size == 1:
                self._open_epoch.note_totals(scorecard)
            raise

    def _begin_epoch(self) -> None:
        is_open = bool(self.progress.open_epoch)
        self._is_epoch_prepared = self._hooks.may_interfere and self._hooks.has("on_epoch_begin")
        self._set_up("on_epoch_begin", has_run_before=is_open)

    def _set_up(self, event: str, *, has_run_before: bool) -> None:
        """Call the hooks. What they had already done before a checkpoint is not done twice."""
        effects = self._effects
        if has_run_before and effects and effects.repeats_setup and self._hooks.has(event):
            with effects.undone():
                self._notify(event, undoes=True)
        else:
            self._notify(event)

    def _train_epoch(self) -> Generator[Request, Outputs | None, tuple[Scorecard, bool]]:
        """Make an epoch's steps. Return their scorecard, and whether the end was reached."""
        progress = self.progress
        seed = progress.order_seed()
        with (
            fork_rng(self._device, seed, python=self.config.seeds_python),
            closing(self._batches(seed)) as batches,
            self._averaging.raw_weights(),
            self.optimizer.training(),
        ):
            self._open_epoch = OpenEpoch(progress, self.plan, self.step.sums, self._backlog)
            remaining = self._open_epoch.enter(self._watched(batches), seed)
            self.epoch = progress.epoch + 1
            # A resumed epoch keeps only its loss. Metrics of just the remainder would mislead.
            scorecard = Scorecard(
                self.model.head, {} if progress.open_epoch["used"] else self.plan.metrics
            )
            try:
                whole = yield from self._run_steps(remaining, scorecard)
                self.step.captured.audit_state()
            except KeyboardInterrupt:
                if self._replicas.size == 1:  # With several, `_agree_on_stop` has noted it.
                    self._open_epoch.note(scorecard)
                raise
            if whole and self._replicas.size == 1:
                self._open_epoch.note_rngs()
                self._check_loss(scorecard)
            else:
                scorecard = self._open_epoch.note(scorecard)
                checked_losses(scorecard, self.optimizer, progress.step)
        return scorecard, whole

    def _watched(self, batches: Iterator[AnyBatch]) -> Iterator[AnyBatch]:
        if self.plan.feed.is_users_own:
            batches = interrupts.interruptibly(batches)
        return batches if self._norms is None else self._norms.sampling(batches)

    def _measure_norms(self, *, whole: bool) -> None:
        """Make the running statistics those of the averaged weights, which the module now has."""
        if self._norms is not None:
            seed = derive(self.progress.seed, Purpose.VALIDATION)
            with fork_rng(self._device, seed, python=self.config.seeds_python):
                self._norms.measure(self.progress, whole=whole)

    def _batches(self, seed: int) -> Generator[AnyBatch, None, None]:
        batches = self.plan.feed.batches(seed)
        return batches if self._replicas.size == 1 else self._replicas.in_step(batches)

    def _run_steps(
        self, batches: Iterator[AnyBatch], scorecard: Scorecard
    ) -> Generator[Request, Outputs | None, bool]:
        """Step through an epoch, and tell whether its end was reached."""
        progress, plan = self.progress, self.plan
        before, after = (self._hooks.has(f"on_batch_{when}") for when in ("begin", "end"))
        # A stream or a schedule may draw numbers, and change what the step reads.
        runs_users_code = plan.feed.is_users_own or self.rates.calls_user_each_step
        seeds_users_code = self.config.seeds_python and (
            self.rates.calls_user_each_step or (runs_users_code and not plan.feed.is_seeded)
        )
        if self._hooks.has("on_gradients"):
            self.step.on_gradients = partial(self._notify_within_epoch, "on_gradients")
        python_seed = progress.order_seed()
        accumulate = self.config.accumulate_steps
        averages = self._decay is not None
        save_every = plan.checkpoints and plan.checkpoints.every
        is_shared = self._replicas.size > 1
        self._enter_training_mode()

        while group := list(islice(batches, accumulate)):
            if self._transform:
                group = self._transform(group, progress)
                self.step.captured.recheck()
            self._batch = group[-1]
            if before:
                self._notify_within_epoch("on_batch_begin")
                if self._is_stopped():
                    return False
            self.rates.set_next(self.optimizer)
            outputs = yield group
            if averages:
                self._averaging.update()
            progress.step += 1
            progress.open_epoch["used"] += len(group)
            if scorecard.metrics and outputs:
                self._score(group, outputs, scorecard)
            if not progress.step % _STEPS_BETWEEN_CHECKS:
                self._check_loss(scorecard)
                yield from self._drain()
            if after:
                self._notify_within_epoch("on_batch_end")
            interrupts.check()
            if save_every and not progress.step % save_every and progress.step < self._step_limit:
                checked_losses(self._open_epoch.note(scorecard), self.optimizer, progress.step)
                self._save_checkpoint()
            TURNS.let_others_in()
            if runs_users_code:
                self.step.captured.recheck()
            if seeds_users_code:
                seed_python_rngs(python_seed + progress.step)
            if is_shared:
                self._agree_on_stop(scorecard)
            if self._stopped or progress.step >= self._step_limit:
                # Look ahead only where the end is due: a stream cannot take a batch back.
                is_due = progress.open_epoch["used"] == plan.feed.n_batches
                return is_due and next(batches, None) is None
        return True

    def _score(self, batches: list[AnyBatch], outputs: Outputs, scorecard: Scorecard) -> None:
        """Queue a step's outputs on the backlog, for the training metrics."""
        for batch, by_head in zip((batch for batch in batches if batch.size), outputs, strict=True):
            scored = [by_head[key] for key in scorecard.scored_outputs]
            self._backlog.add(scored, partial(scorecard.add_outputs, batch.host_labels))
        scorecard.flush()

    def _check_loss(self, scorecard: Scorecard) -> None:
        """Queue a read of the loss so far into the scorecard. It raises if that is not finite."""

        def check(sums: list[torch.Tensor]) -> None:
            scorecard.set_sums(sums)
            checked_losses(scorecard.pooled(self._replicas), self.optimizer, self.progress.step)

        self._backlog.add([self.step.sums], check)

    def _agree_on_stop(self, scorecard: Scorecard) -> None:
        """Stop after this step if a hook or Ctrl-C has asked any process to stop."""
        n_stopped, n_interrupted = self._replicas.add([self._stopped, interrupts.is_pending()])
        self._stopped = bool(n_stopped)
        if n_interrupted:
            self._open_epoch.note(scorecard)
            broadcast_parameters(self._replicas, self._module)
            raise KeyboardInterrupt

    def _end_epoch(self, scorecard: Scorecard, whole: bool) -> Requests:
        progress, plan = self.progress, self.plan
        self._measure_norms(whole=whole)
        self._module.eval()
        broadcast_parameters(self._replicas, self._module)
        if whole:
            check_same_pass(self._replicas, plan.feed)
        validation, latest, best = self._validation, None, None
        if validation is not None:
            latest = validation.run(self._backlog)
            best = validation.run_best(self._stopping, self._backlog)
        yield from self._drain()
        self.step.check_progress()

        row = {"epoch": self.epoch, "global_step": progress.step, "lr": self.lr}
        row |= scorecard.losses() | scorecard.metric_values()
        scores: list[float] = []
        of_best = None
        if validation is not None and latest is not None:
            watched, scores = validation.results(latest)
            of_best = None if best is None else validation.results(best)[1]
            row |= {f"val_{name}": value for name, value in watched.items()}
        elif plan.goal.metrics.keys() <= row.keys():  # A resumed epoch has no training metrics.
            scores = [plan.goal.score(row)]

        # Arrays become lists, which a checkpoint can hold.
        progress.record({k: v.tolist() if hasattr(v, "tolist") else v for k, v in row.items()})
        if self._stopping is not None:
            self._stopping.observe(scores, self.epoch, whole=whole, of_best=of_best)
        if whole:
            self.rates.end_epoch(statistics.fmean(scores) if scores else None)
            progress.close_epoch()
            self._is_epoch_prepared = False
        self._notify("on_epoch_end")
        if plan.checkpoints is not None and (not plan.checkpoints.every or self._is_done()):
            self._save_checkpoint()

    def _enter_training_mode(self) -> None:
        self._module.train()
        self.step.captured.recheck()
        for layer in self.plan.frozen_layers:
            layer.train(any(weight.requires_grad for weight in layer.parameters()))

    def _notify(self, event: str, *, undoes: bool = False) -> None:
        if self._hooks.has(event):
            if self._shows_module:
                self.step.copy_gradients()
            with self.optimizer.taking_changes(undoes=undoes):
                self._hooks.call(event, self)

    def _notify_within_epoch(self, event: str) -> None:
        self._notify(event)
        if not self._hooks.may_interfere:
            return
        self.step.captured.recheck()
        # A hook may have made predictions.
        if not self._module.training or any(layer.training for layer in self.plan.frozen_layers):
            self._enter_training_mode()

    def _save_checkpoint(self) -> None:
        if self.plan.checkpoints is not None and self._effects is not None:
            check_weights(self.optimizer, self.progress.step, self._backlog)
            self._backlog.drain()
            self.optimizer.save_groups()
            if not self.rank:
                self.plan.checkpoints.save(self.model, self.progress, self._effects.state())
                self.step.captured.recheck()  # A state dict may run code of the user's.


RUNNER: ContextVar[Callable[[Loop], None]] = ContextVar("runner", default=Loop.run)
"""What runs a fit's loop to its end. A batched search sets this, to run many loops together."""


@contextmanager
def taken_runner() -> Iterator[Callable[[Loop], None]]:
    """Yield the `RUNNER`. A fit that the user's code makes within the block runs by itself."""
    runner, token = RUNNER.get(), RUNNER.set(Loop.run)
    try:
        yield runner
    finally:
        RUNNER.reset(token)
