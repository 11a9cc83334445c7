"""Build a call's optimizer, and set its rate by a schedule or by a scheduler of torch's."""

import time
import warnings
from contextlib import nullcontext
from functools import partial

import torch

from skestim.core.config import STEP_SETTINGS, TrainConfig
from skestim.core.plan import Plan
from skestim.core.progress import Progress
from skestim.integrations.protocols import OwnScheduler
from skestim.model.model import Model
from skestim.objects.sameness import describe
from skestim.optim.optimizers import LossScale, Optimizer
from skestim.optim.options import Grouping, given_options, group_parameters, grouping_of
from skestim.optim.own_schedulers import OwnSchedulers
from skestim.optim.schedules import Schedule
from skestim.optim.torch_scheduler import SchedulerArguments, TorchScheduler, is_torch_scheduler
from skestim.runtime.randomness import Purpose, derive, fork_rng

# The first steps are slow. For this share of `max_time` the clock is ignored, so that a limit
# with room to spare leaves the fit as it would be without.
_GRACE = 0.03
_BY_EPOCH = (
    " This scheduler is stepped once an epoch, so its settings count epochs, and not steps. For a "
    "rate that changes in every step, give as schedule a function of the share that is done."
)


class LearningRates:
    """The learning rates of one call of ``train``, which has `n_steps` if that is known.

    Attributes
    ----------
    scheduler : TorchScheduler or None
    calls_user_each_step : bool
    """

    def __init__(
        self,
        config: TrainConfig,
        plan: Plan,
        progress: Progress,
        device: torch.device,
        n_steps: int | None,
        *,
        has_own_optimizer: bool,
    ) -> None:
        self._config, self._progress = config, progress
        self._replicas, self._failures = plan.replicas, plan.failures
        self._optimizer: Optimizer | None = None
        fork = self._fork_rng = partial(fork_rng, device, python=config.seeds_python)
        schedule, params, state = config.schedule, config.schedule_params, progress.schedule
        self.scheduler: TorchScheduler | None = None
        self._own: OwnSchedulers | None = None
        self._is_constant = schedule in ("constant", "plateau")  # Nothing is planned to lower it.
        self.calls_user_each_step = callable(schedule)
        # With checkpoints, `max_time` is a pause, after which the same fit is to go on.
        follows_clock = plan.checkpoints is None and not self._is_constant
        if is_torch_scheduler(schedule):
            goal = {name: m.greater_is_better for name, (_, m) in plan.goal.metrics.items()}
            arguments = SchedulerArguments(schedule, params, n_steps, goal)
            self.scheduler = TorchScheduler(
                arguments,
                describe([getattr(config, name) for name in STEP_SETTINGS]),
                state,
                progress.call["step"],
                lambda n: fork(derive(progress.seed, Purpose.STEPS, n)),
            )
            self._is_constant, follows_clock = arguments.keeps_rate, False
            self.calls_user_each_step = arguments.per_step and arguments.has_users_code
            schedule, params, state = "constant", None, {}  # It sets rates, and not a factor.
        if has_own_optimizer and schedule == "constant":  # The state is its schedulers'.
            state = {}
        self._schedule = Schedule(schedule, params, n_steps, state)
        self._n_steps, self._start = n_steps or 1, time.monotonic()
        self._epoch_factor: float | None = None  # This epoch's first that is not zero, or else 0.
        self._has_warned = False
        self._seconds = config.max_time if follows_clock else None

    def new_optimizer(self, model: Model) -> Optimizer:
        """Build the optimizer for the parameters that are trainable now, and drive that."""
        config, last = self._config, self._optimizer
        grouping, own_schedulers = self._grouping(model)
        if last is not None:
            last.hand_over(grouping)
        is_scaled = config.autocast_dtype == torch.float16
        optimizer = self._optimizer = Optimizer(
            grouping,
            self._progress.optimizer,
            self._failures,
            clip_norm=config.clip_norm,
            scale=LossScale(self._progress.loss_scale, model.device) if is_scaled else None,
            fuses=config.train_step is None and not model.traits.has_own_optimizer,
        )
        if own_schedulers:
            progress = self._progress
            self._own = OwnSchedulers(own_schedulers, optimizer, progress.schedule, progress.step)
        if last is not None and last.is_handed_out:
            _ = optimizer.for_user  # A hook may hold the groups, so they are to be watched.
        if self.scheduler is not None:
            self.scheduler.attach(optimizer)
        return optimizer

    def _grouping(self, model: Model) -> tuple[Grouping, list[OwnScheduler]]:
        config, own = self._config, model.own_training
        if own is not None and model.traits.has_own_optimizer:
            with self._fork_rng(0):
                built, schedulers = own.optimizer()
            if schedulers and config.schedule != "constant":
                raise ValueError(
                    "schedule would be ignored: the module has a scheduler of its own."
                )
            return grouping_of(model.trainable, built), schedulers
        recipe = config.recipe.for_head(model.head)
        grouping = group_parameters(
            model.trainable,
            recipe,
            config.optimizer,
            given_options(config.optimizer_params, lr=config.lr, weight_decay=config.weight_decay),
            config.param_groups,
            default_lr=recipe.learning_rate(model.trainable, constant=self._is_constant),
            for_scheduler=self.scheduler is not None,
            for_train_step=config.train_step is not None,
        )
        return grouping, []

    def restore(self) -> None:
        """Give the optimizer the rate of this call's latest step, if there has been one."""
        assert self._optimizer is not None
        if n_steps := self._progress.step - self._progress.call["step"]:
            with self._fork_rng(0) if self.calls_user_each_step else nullcontext():
                self._optimizer.set_lr_factor(self._schedule.factor(n_steps - 1))

    def begin_epoch(self) -> None:
        if self.scheduler is not None:
            self.scheduler.begin_epoch()
        if self._own is not None:
            self._own.begin_epoch(self._progress.history[-1] if self._progress.history else {})

    def begin_step(self) -> None:
        """Set the rate of the next step. If time is running out, the schedule follows the clock."""
        assert self._optimizer is not None
        step, scheduler = self._progress.step - self._progress.call["step"], self.scheduler
        if self._seconds is not None:
            share = ((time.monotonic() - self._start) / self._seconds - _GRACE) / (1 - _GRACE)
            due = min(max(int(share * self._n_steps), 0), self._n_steps - 1)
            step = max(step, self._replicas.add([0 if self._replicas.rank else due])[0])
        self._optimizer.set_lr_factor(factor := self._schedule.factor(step))
        if scheduler is not None and scheduler.arguments.per_step:
            scheduler.begin_step(self._progress.step)
        if self._own is not None:
            self._own.begin_step(self._progress.step)
        if not self._epoch_factor:
            self._epoch_factor = factor if scheduler is None else scheduler.largest_share()

    def end_epoch(self, score: float | None) -> None:
        """Take note of a whole epoch, and of its score, for which greater is better."""
        if self._epoch_factor == 0 and not self._has_warned:
            self._has_warned = True
            is_by_epoch = self.scheduler is not None and not self.scheduler.arguments.per_step
            warnings.warn(
                f"The schedule has kept the learning rate at zero for all of epoch "
                f"{self._progress.epoch + 1}, so nothing was learnt in it."
                + (_BY_EPOCH if is_by_epoch else ""),
                stacklevel=2,
            )
        self._epoch_factor = None
        if score is not None:
            self._schedule.observe(score)
        if self.scheduler is not None:
            self.scheduler.end_epoch(score)
        if self._own is not None:
            self._own.end_epoch()
