"""The training loop."""

import statistics
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from itertools import islice
from typing import Any

from skestim.checks import is_auto
from skestim.core.averaging import Averaging, NormStatistics, tracking_layers
from skestim.core.batch_transform import BatchTransform
from skestim.core.config import Budget, TrainConfig
from skestim.core.faults import check_weights, checked_losses, warn_of_unreached
from skestim.core.hook_calls import HookedRun
from skestim.core.own_training import first_position, for_history
from skestim.core.plan import Plan
from skestim.core.progress import OpenEpoch, Progress
from skestim.core.rates import LearningRates
from skestim.core.replicas import broadcast_parameters, check_same_pass
from skestim.core.scorecard import Scorecard
from skestim.core.step import OnGradients, Outputs, Step, StepRunner
from skestim.core.users_step import UsersStep
from skestim.core.validation import EarlyStopping, Validation
from skestim.hooks.protocol import TimeLimit
from skestim.inputs.batch import AnyBatch
from skestim.model.model import Model
from skestim.optim.optimizers import Optimizer
from skestim.runtime import interrupts
from skestim.runtime.randomness import Purpose, derive, fork_rng, keep_python_rngs, seed_python_rngs
from skestim.runtime.transfer import ReadQueue
from skestim.runtime.turns import TURNS

_STEPS_BETWEEN_CHECKS = 1000

Request = list[AnyBatch] | ReadQueue
"""What the loop is about to do: a step on these batches, or a read of this queue."""
Requests = Generator[Request, None, None]


class Loop:
    """Trains `model`, and moves `progress` on."""

    optimizer: Optimizer
    step: StepRunner

    def __init__(self, model: Model, progress: Progress, config: TrainConfig, plan: Plan) -> None:
        self.model, self.progress, self.config, self.plan = model, progress, config, plan
        self._module, self._device, self._replicas = model.trainable, model.device, plan.replicas
        budget = self._budget = Budget.of(config, progress.call, plan.feed.n_batches)
        self.last_step = budget.last_step
        self._first_step = progress.step
        if model.own_training is not None:
            n_batches = plan.feed.n_batches
            model.own_training.position = first_position(config, budget, n_batches, plan.replicas)
        self.rates = LearningRates(
            config,
            plan,
            progress,
            self._device,
            budget.n_steps,
            has_own_optimizer=model.traits.has_own_optimizer,
        )
        self._run = HookedRun(model, progress, config, plan, budget)
        self._read_queue = ReadQueue(self._device)
        self._build_step()
        self._decay = config.decay_of_average(budget.n_steps)
        self._averaging = Averaging(self._module, self._decay, progress.averaging)
        self._validation = self._stopping = None
        if plan.validation is not None:
            self._validation = Validation(model, plan.validation, config, plan, progress.seed)
        if config.patience is not None:
            self._stopping = EarlyStopping(
                model, config, budget, progress.best, plan.validates_members
            )
        self._transform = config.batch_transform and BatchTransform(model, config, plan)
        self._norms = None
        is_averaged = self._decay is not None or self.optimizer.averages_weights
        if is_averaged and tracking_layers(model.module):
            has_own_step = config.train_step is not None
            self._norms = NormStatistics(model, self._transform, has_own_step=has_own_step)
        self._is_epoch_prepared = False  # Hooks have begun an epoch that `progress` does not show.

    def run(self, requests: Requests | None = None) -> None:
        """Train until the budget, the patience or a hook says to stop.

        A search that has begun the loop passes its `requests`.
        """
        with (
            interrupts.delayed(until_agreed=self._replicas.size > 1),
            keep_python_rngs() if self.config.seeds_python else nullcontext(),
            closing(requests or self.requests()) as rest,
        ):
            for _ in rest:
                pass

    def requests(self) -> Requests:
        """Run the loop, but pause before each step and read. A search makes those of many fits."""
        try:
            self._module.eval()
            self._run.set_up("on_train_begin", has_run_before=True)
            self.rates.restore()
            while not self._is_done():
                interrupts.check()
                yield from self._run_epoch()
            check_weights(self.optimizer, self.progress.step, self._read_queue)
            yield from self._drain()
            if self._stopping is not None:
                self.progress.best_epoch = self._stopping.restore_best()
            self._run.ending = self._ending()
            if not self._first_step and self.progress.epoch:  # It has seen all of its data.
                warn_of_unreached(self.model.module, self.optimizer)
            if is_auto(self.config.average_decay):
                self.progress.averaging.clear()  # The next call starts from the result of this one.
        except BaseException as error:
            self._run.error = error
            if isinstance(error, KeyboardInterrupt):
                self._run.ending = f"Stopped by Ctrl-C {self._place()}. Kept the last whole step."
            can_resume = self.progress.open_epoch or not self._is_epoch_prepared
            if isinstance(error, KeyboardInterrupt) and self.progress.step and can_resume:
                self._save_checkpoint()
            raise
        finally:
            self._run.latest_batch = None
            self.step.close()
            self.optimizer.zero_grad()
            self._module.eval()
            self._run.notify("on_train_end")
            self._run.error = None  # Its traceback holds the data.

    def _run_epoch(self) -> Requests:
        progress = self.progress
        self._run.epoch = progress.epoch + 1
        self._is_epoch_prepared = self._run.may_interfere and self._run.has("on_epoch_begin")
        self._run.set_up("on_epoch_begin", has_run_before=bool(progress.open_epoch))
        if self._is_stopped():
            return
        if self._run.may_interfere and self.optimizer.is_out_of_date(self._module):
            self.step.close()  # A hook has frozen or unfrozen something.
            self._build_step()
            self.rates.restore()
        self.rates.begin_epoch()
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

    def _train_epoch(self) -> Generator[Request, None, tuple[Scorecard, bool]]:
        """Make an epoch's steps. Return their scorecard, and whether the end was reached."""
        progress = self.progress
        seed = progress.order_seed()
        with (
            fork_rng(self._device, seed, python=self.config.seeds_python),
            closing(self._batches(seed)) as batches,
            self._averaging.swapped(),
            self.optimizer.training(),
        ):
            self._open_epoch = OpenEpoch(
                progress,
                self.plan.feed,
                self._replicas,
                self.step.sums,
                self.step.parts,
                self._read_queue,
            )
            remaining = self._open_epoch.enter(self._watched(batches), seed)
            self._run.epoch = progress.epoch + 1
            # A resumed epoch keeps only its loss. Metrics of just the remainder would mislead.
            scorecard = Scorecard(
                self.model.head, {} if progress.open_epoch["used"] else self.plan.metrics
            )
            try:
                whole = yield from self._run_steps(remaining, scorecard)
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

    def _run_steps(
        self, batches: Iterator[AnyBatch], scorecard: Scorecard
    ) -> Generator[Request, None, bool]:
        """Step through an epoch, and tell whether its end was reached."""
        progress, run, accumulate = self.progress, self._run, self.config.accumulate_steps
        before, after = run.has("on_batch_begin"), run.has("on_batch_end")
        on_gradients: OnGradients = partial(self._notify_within_epoch, "on_gradients")
        python_seed = progress.order_seed() if self._seeds_between_steps() else None
        self._enter_training_mode()
        on_gradients = on_gradients if run.has("on_gradients") else None
        self.step.begin_epoch(on_gradients)

        whole = True
        while group := list(islice(batches, accumulate)):
            if self._transform:
                group = self._transform(group, progress)
            self._run.latest_batch = group[-1]
            if before:
                self._notify_within_epoch("on_batch_begin")
                if self._is_stopped():
                    whole = False
                    break
            self.rates.begin_step()
            yield group
            self._count_step(group, self.step(group), scorecard)
            if not progress.step % _STEPS_BETWEEN_CHECKS:
                self._check_loss(scorecard)
                yield from self._drain()
            if self._is_validation_due():
                yield from self._validate_within_epoch(scorecard, on_gradients)
            if after:
                self._notify_within_epoch("on_batch_end")
            self._between_steps(scorecard, python_seed)
            if self._run.is_stopped or progress.step >= self._budget.step_limit:
                # Look ahead only where the end is due: a stream cannot take a batch back.
                is_due = progress.open_epoch["used"] == self.plan.feed.n_batches
                whole = is_due and next(batches, None) is None
                break
        self.step.end_epoch()
        return whole

    def _count_step(self, batches: list[AnyBatch], outputs: Outputs, scorecard: Scorecard) -> None:
        if self._decay is not None:
            self._averaging.update()
        self.progress.step += 1
        self.progress.open_epoch["used"] += len(batches)
        if scorecard.metrics and outputs and outputs[0]:
            for batch, by_head in zip((b for b in batches if b.size), outputs, strict=True):
                scored = [by_head[key] for key in scorecard.scored_outputs]
                self._read_queue.add(scored, partial(scorecard.add_outputs, batch.host_labels))
            scorecard.flush()

    def _between_steps(self, scorecard: Scorecard, python_seed: int | None) -> None:
        """Attend to Ctrl-C, checkpoints, other threads and other processes."""
        interrupts.check()
        step, every = self.progress.step, self.plan.checkpoints and self.plan.checkpoints.every
        if every and not step % every and step < self._budget.step_limit:
            checked_losses(self._open_epoch.note(scorecard), self.optimizer, step)
            self._save_checkpoint()
        TURNS.let_others_in()
        if python_seed is not None:
            seed_python_rngs(python_seed + step)
        if self._replicas.size > 1:
            self._agree_on_stop(scorecard)

    def _is_validation_due(self) -> bool:
        """Tell whether to validate after this step, unless the end of its epoch is about to."""
        every, progress = self.plan.validation_steps, self.progress
        if every is None or progress.step % every or progress.step >= self._budget.step_limit:
            return False
        return bool(progress.open_epoch["used"] != self.plan.feed.n_batches)

    def _validate_within_epoch(self, scorecard: Scorecard, on_gradients: OnGradients) -> Requests:
        self.step.end_epoch()
        totals = self._open_epoch.note(scorecard)
        losses = checked_losses(totals, self.optimizer, self.progress.step)
        with self._averaging.swapped(), self.optimizer.training(False):
            self._measure_norms(whole=False, goes_on=True)
            yield from self._record(losses.copy, counts=True)
        self.progress.open_epoch["validated"] = self.progress.step
        if self._stopping is not None and self._stopping.is_out_of_patience:
            self._run.stop()
        self._enter_training_mode()
        self.step.begin_epoch(on_gradients)

    def _record(
        self, of_training: Callable[[], dict[str, Any]], *, counts: bool
    ) -> Generator[Request, None, list[float]]:
        """Validate, and add a row to the history. Return its scores. Patience may not count it."""
        progress, plan = self.progress, self.plan
        self._module.eval()
        broadcast_parameters(self._replicas, self._module)
        results, scores, of_best = yield from self._validate()

        row = {"epoch": self._run.epoch, "global_step": progress.step, "lr": self._run.lr}
        row |= of_training() | results  # The totals of training have been read by now.
        # A resumed epoch has no training metrics.
        if self._validation is None and plan.goal.metrics.keys() <= row.keys():
            scores = [plan.goal.score(row)]
        # Arrays become lists, which a checkpoint can hold.
        progress.record({k: v.tolist() if hasattr(v, "tolist") else v for k, v in row.items()})
        if self._stopping is not None:
            self._stopping.observe(
                scores, self._run.epoch, progress.step, whole=counts, of_best=of_best
            )
        return scores

    def _end_epoch(self, scorecard: Scorecard, whole: bool) -> Requests:
        progress, plan = self.progress, self.plan
        self._measure_norms(whole=whole)
        if whole:
            check_same_pass(self._replicas, plan.feed)
        scores = yield from self._record(
            lambda: scorecard.losses() | scorecard.metric_values(), counts=whole
        )
        if whole:
            self.rates.end_epoch(statistics.fmean(scores) if scores else None)
            progress.close_epoch()
            self._is_epoch_prepared = False
        self._run.notify("on_epoch_end")
        if plan.checkpoints is not None and (not plan.checkpoints.every or self._is_done()):
            self._save_checkpoint()

    def _validate(
        self,
    ) -> Generator[Request, None, tuple[dict[str, Any], list[float], list[float] | None]]:
        """Return the results, their scores, and new scores of the best weights if they need any."""
        if (validation := self._validation) is None:
            yield from self._drain()
            return {}, [], None
        latest = validation.run(self._read_queue)
        best = validation.run_best(self._stopping, self._read_queue)
        yield from self._drain()
        results, scores = validation.results(latest)
        results = {f"val_{name}": value for name, value in results.items()}
        of_best = None if best is None else validation.results(best)[1]
        return results | for_history(latest.logged), scores, of_best

    def _ending(self) -> str:
        """Say why training has stopped, and which weights it has kept."""
        progress, stopping = self.progress, self._stopping
        if stopping is not None and stopping.is_out_of_patience:
            watched = " and ".join(f"val_{name}" for name in self.plan.goal.metrics or ["loss"])
            unit = "epochs" if self.plan.validation_steps is None else "validations"
            reason = f"{watched} has not improved for {stopping.waited} {unit}"
        elif any(isinstance(hook, TimeLimit) and hook.has_expired for hook in self.plan.hooks):
            reason = "max_time is up"
        elif self._run.is_stopped:
            reason = "a hook has asked for it"
        else:
            reason = "the " + ("epochs" if self.config.epochs else "steps") + " are done"
        kept = "the last weights"
        if progress.best_epoch is not None:
            kept = f"the weights of epoch {progress.best_epoch}"
        if progress.best_epoch is not None and self.plan.validation_steps is not None:
            kept += f", step {progress.best['step']}"
        return f"Stopped {self._place()}: {reason}. Kept {kept}."

    def _place(self) -> str:
        return f"at epoch {self._run.epoch}, step {self.progress.step}"

    def _build_step(self) -> None:
        self.optimizer = self.rates.new_optimizer(self.model)
        arguments = self.model, self.optimizer, self.progress, self.config, self.plan
        if self.config.train_step is None:
            self.step = Step(*arguments, self._users_code_every(), self._budget.n_steps)
        else:
            self.step = UsersStep(*arguments)
        self._run.attach(self.optimizer, self.step)

    def _users_code_every(self) -> int | None:
        """Return how often code of the user's may run between the steps of an epoch."""
        events = ("on_batch_begin", "on_gradients", "on_batch_end")
        if (
            (self._run.may_interfere and any(map(self._run.has, events)))
            or self.config.batch_transform is not None
            or self.plan.feed.is_users_own
            or self.rates.calls_user_each_step
        ):
            return 1
        # A state dict may run some.
        return None if self.plan.checkpoints is None else self.plan.checkpoints.every

    def _seeds_between_steps(self) -> bool:
        """Tell whether a stream or a schedule may draw from the generators of Python and numpy."""
        is_unseeded = self.plan.feed.is_users_own and not self.plan.feed.is_seeded
        return self.config.seeds_python and (self.rates.calls_user_each_step or is_unseeded)

    def _drain(self) -> Requests:
        if self._read_queue:
            yield self._read_queue
            self._read_queue.drain()

    def _is_stopped(self) -> bool:
        """Tell whether a hook has asked to stop, in any process."""
        self._run.is_stopped = bool(self._replicas.add([self._run.is_stopped])[0])
        return self._run.is_stopped

    def _is_done(self) -> bool:
        return (
            self._is_stopped()
            or self.progress.step >= self._budget.step_limit
            or (
                self._budget.last_epoch is not None
                and self.progress.epoch >= self._budget.last_epoch
            )
            or (self._stopping is not None and self._stopping.is_out_of_patience)
        )

    def _watched(self, batches: Iterator[AnyBatch]) -> Iterator[AnyBatch]:
        if self.plan.feed.is_users_own:
            batches = interrupts.interruptibly(batches)
        return batches if self._norms is None else self._norms.sampling(batches)

    def _measure_norms(self, *, whole: bool, goes_on: bool = False) -> None:
        """Make the running statistics those of the averaged weights, which the module now has."""
        if self._norms is not None:
            seed = derive(self.progress.seed, Purpose.VALIDATION)
            with fork_rng(self._device, seed, python=self.config.seeds_python):
                self._norms.measure(self.progress, whole=whole, goes_on=goes_on)

    def _batches(self, seed: int) -> Generator[AnyBatch, None, None]:
        batches = self.plan.feed.batches(seed)
        return batches if self._replicas.size == 1 else self._replicas.in_lockstep(batches)

    def _check_loss(self, scorecard: Scorecard) -> None:
        """Queue a read of the loss so far into the scorecard. It raises if that is not finite."""

        def check() -> None:
            checked_losses(scorecard.pooled(self._replicas), self.optimizer, self.progress.step)

        self._open_epoch.read_totals(scorecard, check)

    def _agree_on_stop(self, scorecard: Scorecard) -> None:
        """Stop after this step if a hook or Ctrl-C has asked any process to stop."""
        n_stopped, n_interrupted = self._replicas.add(
            [self._run.is_stopped, interrupts.is_pending()]
        )
        self._run.is_stopped = bool(n_stopped)
        if n_interrupted:
            self._open_epoch.note(scorecard)
            broadcast_parameters(self._replicas, self._module)
            raise KeyboardInterrupt

    def _enter_training_mode(self) -> None:
        self._module.train()
        if self.model.own_training is not None:
            for layer in self.model.own_training.layers_in_eval():
                layer.training = False
        for layer in self.plan.frozen_layers:
            layer.train(any(weight.requires_grad for weight in layer.parameters()))

    def _save_checkpoint(self) -> None:
        if self.plan.checkpoints is not None:
            check_weights(self.optimizer, self.progress.step, self._read_queue)
            self._read_queue.drain()
            self.optimizer.save()
            if not self._replicas.rank:
                self.plan.checkpoints.save(self.model, self.progress, self._run.stored_effects())

    def _notify_within_epoch(self, event: str) -> None:
        self._run.notify(event)
        if self._run.may_interfere and (  # A hook may have made predictions.
            not self._module.training or any(layer.training for layer in self.plan.frozen_layers)
        ):
            self._enter_training_mode()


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
