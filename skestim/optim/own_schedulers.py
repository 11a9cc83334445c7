"""Step the schedulers that a module has built itself, and keep their place as plain data."""

from collections.abc import Mapping
from typing import Any

from skestim.checks import listing
from skestim.integrations.protocols import OwnScheduler
from skestim.optim.optimizers import Optimizer
from skestim.optim.torch_scheduler import is_plain


class OwnSchedulers:
    """Each is stepped when the optimizer next needs its rate, so a call's last step is left due.

    They go on from `state`, which is begun at `first_step` if it is empty.
    """

    def __init__(
        self,
        schedulers: list[OwnScheduler],
        optimizer: Optimizer,
        state: dict[str, Any],
        first_step: int,
    ) -> None:
        self._schedulers, self._optimizer, self._state = schedulers, optimizer, state
        self._groups = optimizer.as_one.param_groups
        if len(state.get("made", ())) != len(schedulers):
            state.clear()
            state.update(start=first_step, epochs=0, made=[0] * len(schedulers))
        for own, stored in zip(schedulers, state.get("states", ()), strict=False):
            own.scheduler.load_state_dict(_merged(own.scheduler.state_dict(), stored))
        for group, stored in zip(self._groups, state.get("groups", ()), strict=False):
            group.update(stored)
        optimizer.read_options()

    def begin_epoch(self, last_row: Mapping[str, Any]) -> None:
        self._advance("epoch", self._state["epochs"], last_row)

    def begin_step(self, step: int) -> None:
        self._advance("step", step - self._state["start"], {})

    def end_epoch(self) -> None:
        self._state["epochs"] += 1

    def _advance(self, interval: str, count: int, row: Mapping[str, Any]) -> None:
        made = self._state["made"]
        for number, own in enumerate(self._schedulers):
            if own.interval != interval or made[number] >= count // own.frequency:
                continue
            if own.monitor is not None and own.monitor not in row:
                raise ValueError(
                    f"The module's scheduler monitors {own.monitor!r}, and history_ has only "
                    f"{listing(row, 20)}. If that is logged in validation, give fit an X_val."
                )
            own.scheduler.step(*([] if own.monitor is None else [row[own.monitor]]))
            made[number] += 1
            self._optimizer.read_options()
            self._state["states"] = [_plain(x.scheduler.state_dict()) for x in self._schedulers]
            self._state["groups"] = [
                {
                    name: value
                    for name, value in group.items()
                    if is_plain(value) and name != "params"
                }
                for group in self._groups
            ]


def _plain(state: Any) -> Any:
    """Keep what a checkpoint can hold, with `None` for the rest, which is built anew."""
    if type(state) is dict:
        return {name: _plain(value) for name, value in state.items()}
    if type(state) is list:
        return list(map(_plain, state))
    state = state.item() if getattr(state, "shape", None) == () else state
    return state if is_plain(state) else None


def _merged(fresh: Any, stored: Any) -> Any:
    """Undo `_plain`, given the state of a scheduler that has just been built."""
    if type(fresh) is dict and type(stored) is dict:
        return fresh | {name: _merged(fresh.get(name), value) for name, value in stored.items()}
    if type(fresh) is list and type(stored) is list and len(fresh) == len(stored):
        return list(map(_merged, fresh, stored))
    return fresh if stored is None else stored
