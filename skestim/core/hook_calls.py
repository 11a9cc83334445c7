"""Call the hooks, so that neither their random numbers nor a resumed run change the fit."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from skestim.core.checkpoints import Resumed
from skestim.core.config import Budget, TrainConfig
from skestim.core.plan import Plan
from skestim.core.progress import Progress
from skestim.core.step import StepRunner
from skestim.heads.goals import with_defaults
from skestim.hooks.protocol import CallInfo, Hook, RunView, interfering, listeners, setting_up
from skestim.inputs.batch import AnyBatch
from skestim.inputs.nested import Tree
from skestim.model.model import Model
from skestim.model.modules import copy_weights, put_weights
from skestim.model.other_state import put_plain_state
from skestim.optim.optimizers import Optimizer, TorchOptimizers
from skestim.optim.torch_scheduler import is_plain
from skestim.runtime import randomness
from skestim.runtime.interrupts import interruptible
from skestim.runtime.randomness import Purpose, derive
from skestim.runtime.turns import TURNS

_EVENTS = [name for name in vars(Hook) if name.startswith("on_")]
# A hook that takes longer may be waiting for a fit in another thread, which needs a turn.
_SECONDS_BEFORE_LENDING = 1.0


class HookedRun:
    """One call of ``train`` as `hooks.Run` describes it, and the calling of its hooks.

    Attributes
    ----------
    may_interfere : bool
        Whether any hook is not built in, and so may change the fit or draw random numbers.
    latest_batch, epoch, error, ending
        The loop sets these.
    is_stopped : bool
        Whether a hook has called `stop`.
    """

    def __init__(
        self, model: Model, progress: Progress, config: TrainConfig, plan: Plan, budget: Budget
    ) -> None:
        self._model, self._progress, self._plan, self._budget = model, progress, plan, budget
        self.last_step, self.last_epoch = budget.last_step, budget.last_epoch
        self.epoch, self.rank = progress.epoch, plan.replicas.rank
        self.latest_batch: AnyBatch | None = None
        self.error: BaseException | None = None
        self.ending: str | None = None
        self.is_stopped = self._shows_gradients = self._have_drawn = False
        self.may_interfere = bool(interfering(plan.hooks))
        self._listeners = {event: listeners(plan.hooks, event) for event in _EVENTS}
        self._device, self._seeds_python = model.device, config.seeds_python
        self._seed = derive(progress.seed, Purpose.HOOKS) if self.may_interfere else 0
        self._effects = None
        if plan.checkpoints is not None:
            self._effects = HookEffects(model, setting_up(plan.hooks), plan.checkpoints.resumed)

    def attach(self, optimizer: Optimizer, step: StepRunner) -> None:
        self._optimizer, self._step = optimizer, step

    @property
    def module(self) -> torch.nn.Module:
        """The module, for hooks. One that has seen it may keep its gradients."""
        self._shows_gradients = True
        self._step.expose_gradients()
        return self._model.module

    @property
    def optimizer(self) -> TorchOptimizers:
        """The optimizer, for hooks. Its parameters lead to the gradients too."""
        self._shows_gradients = True
        self._step.expose_gradients()
        return self._optimizer.for_user

    @property
    def batch(self) -> tuple[Tree, Tree] | None:
        if self.latest_batch is None or not self.latest_batch.size:
            return None
        batch = self.latest_batch.gathered().copy()
        return batch.features, self._model.head.targets_of(batch, self._model.dtype)

    @property
    def global_step(self) -> int:
        return self._progress.step

    @property
    def history(self) -> list[dict[str, Any]]:
        return self._progress.history

    @property
    def lr(self) -> float:
        return self._optimizer.lr * self._optimizer.lr_factor

    @property
    def loss(self) -> float:
        return self._step.latest_loss()

    def stop(self) -> None:
        self.is_stopped = True

    def call_info(self) -> CallInfo:
        plan = self._plan
        validated = with_defaults(self._model.head, plan.metrics)
        return CallInfo(
            first_epoch=self._progress.call["epoch"],
            n_epochs=self._budget.n_epochs,
            n_processes=plan.replicas.size,
            goal=plan.goal,
            validated=None if plan.validation is None else validated,
            ending=self.ending,
        )

    def has(self, event: str) -> bool:
        return bool(self._listeners[event])

    def notify(self, event: str) -> None:
        """Call the hooks that listen for an event."""
        if self._listeners[event]:
            if self._shows_gradients:
                self._step.expose_gradients()
            self._call_seeded(event)
            self._optimizer.refresh()

    def set_up(self, event: str, *, has_run_before: bool) -> None:
        """Do as `notify`. What hooks had already done before a checkpoint is not done twice."""
        effects = self._effects
        if has_run_before and effects and effects.repeats_setup and self.has(event):
            with effects.undone(), self._optimizer.undone():
                self._call_seeded(event)
            self._optimizer.refresh()
        else:
            self.notify(event)

    def stored_effects(self) -> dict[str, Any]:
        """Return what a checkpoint is to hold of the hooks."""
        assert self._effects is not None
        return self._effects.state()

    def _call_seeded(self, event: str) -> None:
        seed = self._seed + self._progress.step * len(_EVENTS) + _EVENTS.index(event)
        if not self.may_interfere:
            self._call(event)
        elif self._have_drawn or not event.startswith(("on_batch", "on_gradients")):
            with randomness.fork_rng(self._device, seed, python=self._seeds_python):
                self._call_users(event)
        else:
            # Until a hook has drawn, torch's is not seeded: on a GPU, that resets cuDNN's dropout.
            states = randomness.get_rng_states(self._device)
            if self._seeds_python:
                randomness.seed_python_rngs(seed)
            try:
                self._call_users(event)
            finally:
                now = randomness.get_rng_states(self._device)
                if not all(map(torch.equal, states.values(), now.values())):
                    randomness.set_rng_states(self._device, states)
                    self._have_drawn = True

    def _call_users(self, event: str) -> None:
        is_within_step = event == "on_gradients"
        with (
            TURNS.lent(_SECONDS_BEFORE_LENDING),
            nullcontext() if is_within_step else interruptible(),
        ):
            self._call(event)

    def _call(self, event: str) -> None:
        listeners = iter(self._listeners[event])
        try:
            for listener in listeners:
                listener(RunView(self))
        except KeyboardInterrupt:
            if event in ("on_batch_end", "on_epoch_end"):  # A resumed run would not make up for it.
                for listener in listeners:
                    listener(RunView(self))
            raise


class HookEffects:
    """Keeps track of what hooks freeze, and of the schedulers that they hold.

    A resumed run calls ``on_train_begin`` and ``on_epoch_begin`` again, since hooks set themselves
    up there. If they are the hooks that it had, the checkpoint has what they do to the model.
    """

    def __init__(self, model: Model, hooks: list[Any], resumed: Resumed | None) -> None:
        self._model, self._hooks, self._resumed = model, hooks, resumed
        self._at_start = self._requires_grad()
        self.repeats_setup = resumed is not None and resumed.has_same_setup
        if resumed is not None:
            self._set_requires_grad(resumed.hooks["requires_grad"])

    def state(self) -> dict[str, Any]:
        """Return what a checkpoint is to hold."""
        flags = self._requires_grad().items()
        schedulers = {
            place: {name: x for name, x in scheduler.state_dict().items() if is_plain(x)}
            for place, scheduler in self._schedulers().items()
        }
        changed = {name: flag for name, flag in flags if flag != self._at_start.get(name)}
        return {"requires_grad": changed, "schedulers": schedulers}

    @contextmanager
    def undone(self) -> Iterator[None]:
        """After the block, put the model and the schedulers back as the checkpoint has them."""
        assert self._resumed is not None
        weights, flags = copy_weights(self._model.trainable), self._requires_grad()
        try:
            yield
        finally:
            put_weights(self._model.trainable, weights)
            put_plain_state(self._model, self._resumed.attributes)
            self._set_requires_grad(flags)
            for place, scheduler in self._schedulers().items():
                stored = self._resumed.hooks["schedulers"].get(place, {})
                scheduler.load_state_dict(scheduler.state_dict() | stored)

    def _requires_grad(self) -> dict[str, bool]:
        return {name: p.requires_grad for name, p in self._model.trainable.named_parameters()}

    def _set_requires_grad(self, flags: dict[str, bool]) -> None:
        for name, parameter in self._model.trainable.named_parameters():
            parameter.requires_grad_(flags.get(name, parameter.requires_grad))

    def _schedulers(self) -> dict[tuple[int, str], LRScheduler]:
        return {
            (index, name): value
            for index, hook in enumerate(self._hooks)
            for name, value in vars(hook).items()
            if isinstance(value, LRScheduler)
        }
