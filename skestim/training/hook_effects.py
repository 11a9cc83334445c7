"""Give a resumed run what its hooks had done before the break, and give it just once."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from skestim.hooks.checkpoints import Resumed
from skestim.model.model import Model
from skestim.model.modules import copy_weights, put_weights
from skestim.model.other_state import put_plain_state
from skestim.optim.torch_scheduler import is_plain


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
