"""Call the hooks, so that what they draw from the global generators does not change the fit."""

from contextlib import nullcontext
from typing import Any

import torch

from skestim.hooks.protocol import Hook, Run, RunView, interfering, listeners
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
