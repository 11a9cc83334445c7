"""Call the hooks, so that neither their random numbers nor a resumed run change the fit."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from skestim.hooks.checkpoints import Resumed
from skestim.hooks.protocol import Hook, Run, RunView, interfering, listeners
from skestim.model.model import Model
from skestim.model.modules import copy_weights, put_weights
from skestim.model.other_state import put_plain_state
from skestim.optim.torch_scheduler import is_plain
from skestim.runtime import randomness
from skestim.runtime.interrupts import interruptible
from skestim.runtime.randomness import Purpose, derive
from skestim.runtime.turns import TURNS

_EVENTS = [name for name in vars(Hook) if name.startswith("on_")]
# A hook that takes longer may be waiting for a fit in another thread, which needs a turn.
_SECONDS_BEFORE_LENDING = 1.0


class HookCalls:
    """The hooks of one call of ``train``. They `may_interfere` unless all are built in."""

    def __init__(
        self, hooks: list[Any], device: torch.device, seed: int, *, seeds_python: bool
    ) -> None:
        self._seeds_python = seeds_python
        self.may_interfere = bool(interfering(hooks))
        self._listeners = {event: listeners(hooks, event) for event in _EVENTS}
        self._device, self._have_drawn = device, False
        self._seed = derive(seed, Purpose.HOOKS) if self.may_interfere else 0

    def has(self, event: str) -> bool:
        return bool(self._listeners[event])

    def call(self, event: str, run: Run) -> None:
        seed = self._seed + run.global_step * len(_EVENTS) + _EVENTS.index(event)
        if not self.may_interfere:
            self._call(event, run)
        elif self._have_drawn or not event.startswith(("on_batch", "on_gradients")):
            with randomness.fork_rng(self._device, seed, python=self._seeds_python):
                self._call_users(event, run)
        else:
            # Until a hook has drawn, torch's is not seeded: on a GPU, that resets cuDNN's dropout.
            states = randomness.get_rng_states(self._device)
            if self._seeds_python:
                randomness.seed_python_rngs(seed)
            try:
                self._call_users(event, run)
            finally:
                now = randomness.get_rng_states(self._device)
                if not all(map(torch.equal, states.values(), now.values())):
                    randomness.set_rng_states(self._device, states)
                    self._have_drawn = True

    def _call_users(self, event: str, run: Run) -> None:
        is_within_step = event == "on_gradients"
        with (
            TURNS.lent(_SECONDS_BEFORE_LENDING),
            nullcontext() if is_within_step else interruptible(),
        ):
            self._call(event, run)

    def _call(self, event: str, run: Run) -> None:
        listeners = iter(self._listeners[event])
        try:
            for listener in listeners:
                listener(RunView(run))
        except KeyboardInterrupt:
            if event in ("on_batch_end", "on_epoch_end"):  # A resumed run would not make up for it.
                for listener in listeners:
                    listener(RunView(run))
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
