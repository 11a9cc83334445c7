"""Run a class from `torch.optim.lr_scheduler`, and keep its place as plain data."""

import copy
import inspect
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer, lr_scheduler

from skestim.arguments import signature_of, unwrapped
from skestim.checks import is_same, listing

_LENGTHS = ("total_steps", "epochs", "steps_per_epoch")
_LEVEL = (lr_scheduler.ReduceLROnPlateau, lr_scheduler.ConstantLR, lr_scheduler.LinearLR)


def is_torch_scheduler(schedule: Any) -> bool:
    """Tell whether `schedule` is a scheduler's class, or a partial of one."""
    kind = unwrapped(schedule)
    if isinstance(kind, lr_scheduler.LRScheduler):
        raise TypeError(
            f"schedule is an instance, which belongs to another optimizer. Give the class "
            f"{type(kind).__name__}, and its arguments in schedule_params."
        )
    return isinstance(kind, type) and issubclass(kind, lr_scheduler.LRScheduler)


class SchedulerArguments:
    """A scheduler's class and arguments, in a call of `n_steps`.

    `monitored` tells of each monitored metric whether greater is better. It is empty for the loss.

    Attributes
    ----------
    per_step : bool
        Whether the scheduler is stepped with each step of the optimizer, and not with each epoch.
    keeps_rate : bool
        Whether the rate may stay at ``lr`` to the end.
    mode : {"min", "max"} or None
        The monitor's direction, if the scheduler follows it.
    identity : list of str
        What must be the same for a later call to go on with this scheduler.
    """

    def __init__(
        self, schedule: Any, params: Any, n_steps: int | None, monitored: dict[str, bool]
    ) -> None:
        kind = self.kind = unwrapped(schedule)
        if kind in (lr_scheduler.SequentialLR, lr_scheduler.ChainedScheduler):
            raise ValueError(
                f"{kind.__name__} needs instances of schedulers, and so the optimizer. Give a "
                f"subclass whose __init__(self, optimizer) builds them, or use LambdaLR."
            )
        if getattr(schedule, "args", None):
            raise ValueError(f"Give the partial of {kind.__name__} its arguments by name.")
        given = {**getattr(schedule, "keywords", {}), **(params or {})}
        # Grids make numpy's numbers, some of which torch refuses.
        self._given = {k: v.item() if isinstance(v, np.generic) else v for k, v in given.items()}
        self.n_steps, self._monitor = n_steps, listing(monitored or ["loss"])
        self.per_step = issubclass(kind, lr_scheduler.OneCycleLR | lr_scheduler.CyclicLR)
        self.keeps_rate = issubclass(kind, _LEVEL)
        self.is_subclass = not kind.__module__.startswith("torch.optim.")
        values = [x for v in given.values() for x in (v if isinstance(v, list | tuple) else [v])]
        self.has_users_code = self.is_subclass or any(map(callable, values))
        self.mode, self.identity = None, [kind.__name__]
        if issubclass(kind, lr_scheduler.ReduceLROnPlateau):
            self.mode = "max" if any(monitored.values()) else "min"
            self.identity += monitored

    def build(self, optimizer: Optimizer, length: int | None) -> Any:
        """Build the scheduler. `length` is that of a cycle for which the user has given none."""
        kind, name, arguments = self.kind, self.kind.__name__, dict(self._given)
        parameters = list(signature_of(kind).parameters.values())[1:]
        named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        if not takes_any and (unknown := [key for key in arguments if key not in named]):
            raise ValueError(
                f"{name} has no setting {listing(unknown)}. It has "
                f"{listing(named, limit=20) or 'none'}."
            )
        if not self.is_subclass and isinstance(arguments.get("eta_min"), list | tuple):
            raise ValueError(
                f"{name} takes one eta_min for all groups. For a floor in each, use LambdaLR."
            )
        if self.mode and (takes_any or "mode" in named):
            arguments.setdefault("mode", self.mode)
        if issubclass(kind, lr_scheduler.OneCycleLR):
            if "max_lr" in named and named["max_lr"].default is inspect.Parameter.empty:
                arguments.setdefault("max_lr", [group["lr"] for group in optimizer.param_groups])
            defaults = {key: p.default for key, p in named.items() if p.default is not p.empty}
            has_length = any((defaults | arguments).get(key) is not None for key in _LENGTHS)
            if not has_length and (takes_any or "total_steps" in named):
                if length is None:
                    raise ValueError(
                        f"{name} needs the length of training, and this input_fn does not tell "
                        f"its own. Set schedule__total_steps, or train for a number of steps."
                    )
                arguments["total_steps"] = length
        if missing := [k for k, p in named.items() if p.default is p.empty and k not in arguments]:
            raise ValueError(f"{name} needs {listing(missing)} in schedule_params.")
        try:
            scheduler = kind(optimizer, **arguments)
        except ValueError as error:
            if any(isinstance(value, list | tuple) for value in self._given.values()):
                error.add_note(
                    "A list by group has an entry for each pattern in param_groups, and then one "
                    "for all other parameters, frozen or not, if there are any."
                )
            raise
        if self.mode and scheduler.mode != self.mode:
            raise ValueError(
                f"{name} has mode={scheduler.mode!r}, but the monitor {self._monitor} needs "
                f"{self.mode!r}. Leave mode out, or set monitor to the metric that you mean."
            )
        return scheduler


_Group = dict[str, Any]


class _StandIn(torch.optim.Optimizer):
    """What a scheduler writes to. It outlasts the real optimizer, which may be a fused kernel."""

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        pass


class TorchScheduler:
    """Steps a scheduler, whose `groups` the `Optimizer` then follows.

    `state` counts the scheduler's steps, so any scheduler can be restored by making them again.
    A snapshot saves that work, if it is plain data and the `settings` are still the same.
    `fork_rng` seeds the user's code by the number of the scheduler's step.

    Attributes
    ----------
    groups : list of dict
        One for each pattern in ``param_groups``, and one for any other parameters.
    moved : list of str
        The optimizer's options that the scheduler has changed so far, besides the rate.
    """

    def __init__(
        self,
        arguments: SchedulerArguments,
        settings: str,
        state: dict[str, Any],
        first_step: int,
        fork_rng: Callable[[int], AbstractContextManager[Any]],
    ) -> None:
        self.arguments, self._state, self._first_step = arguments, state, first_step
        self._fork_rng = fork_rng if arguments.has_users_code else nullcontext
        if state.get("scheduler") != arguments.identity:
            state.clear()
            state.update(
                scheduler=arguments.identity, start=first_step, done=0, epochs=0, scores=[]
            )
        if state["start"] == first_step:  # Later calls go on with the first one's cycle.
            state["length"] = arguments.n_steps
        if state.get("settings") != [settings, state["length"]]:
            state.update(settings=[settings, state["length"]], snapshot=None)
        self.groups: list[_Group] = []
        self.moved: list[str] = []

    @property
    def moves_only_rates(self) -> bool:
        """Tell whether it is sure to change nothing else until the next epoch."""
        may_move = self.arguments.is_subclass or getattr(self._scheduler, "cycle_momentum", False)
        return not (self.moved or (self.arguments.per_step and may_move))

    def build(self, groups: list[_Group], defaults: _Group, *, has_given_lr: bool) -> None:
        """Build the scheduler, and bring it to where it was."""
        state, optimizer = self._state, _StandIn(groups, defaults)
        self.groups, rates = optimizer.param_groups, [group["lr"] for group in groups]
        self._options = [{k: g[k] for k in defaults if k != "lr"} for g in self.groups]
        with self._fork_rng(0):
            scheduler = self._scheduler = self.arguments.build(optimizer, state["length"])
        optimizer.step()  # Or torch would warn of the order.
        if self.arguments.per_step and has_given_lr:
            peaks = getattr(scheduler, "max_lrs", None) or [g["max_lr"] for g in self.groups]
            if rates not in (peaks, scheduler.base_lrs):
                warnings.warn(
                    f"lr={listing(rates)} is ignored: {self.arguments.kind.__name__} takes its "
                    f"rates from schedule_params. Give them only there.",
                    stacklevel=2,
                )
        self._done = 0
        if state["snapshot"] is not None:
            self._done, self.moved, saved, saved_groups = copy.deepcopy(state["snapshot"])
            scheduler.load_state_dict(saved)
            for group, saved_group in zip(self.groups, saved_groups, strict=True):
                group.update(saved_group)
        self._note_moved()
        self._check_length(self._first_step + (self.arguments.n_steps or 0))
        self._advance(state["done"])

    def begin_epoch(self) -> None:
        """Make the step that the last epoch has left due, and take a snapshot."""
        if not self.arguments.per_step:
            self._advance(self._state["epochs"])
        saved = dict(self._scheduler.state_dict())
        if self.arguments.kind is lr_scheduler.MultiStepLR:
            del saved["milestones"]  # A `Counter`, which never changes.
        groups = [{k: v for k, v in g.items() if k != "params"} for g in self.groups]
        snapshot = [self._done, self.moved, saved, groups]
        self._state["snapshot"] = copy.deepcopy(snapshot) if is_plain(snapshot) else None

    def begin_step(self, step: int) -> None:
        """Bring a scheduler that goes by steps to the one that follows `step` steps."""
        self._check_length(step + 1)
        self._advance(step - self._state["start"])

    def end_epoch(self, score: float | None) -> None:
        """Take note of a whole epoch, and of its score, for which greater is better."""
        if self.arguments.mode:
            if score is None:
                return
            self._state["scores"].append(score if self.arguments.mode == "max" else -score)
        self._state["epochs"] += 1

    def _advance(self, due: int) -> None:
        while self._done < due:
            metric = [self._state["scores"][self._done]] if self.arguments.mode else []
            with self._fork_rng(self._done + 1):
                self._scheduler.step(*metric)
            self._done += 1
            self._note_moved()
        self._state["done"] = self._done

    def _note_moved(self) -> None:
        for group, options in zip(self.groups, self._options, strict=True):
            for name, value in options.items():
                if not (group[name] is value or name in self.moved or is_same(group[name], value)):
                    self.moved.append(name)

    def _check_length(self, last_step: int) -> None:
        scheduler, needed = self._scheduler, last_step - self._state["start"]
        if isinstance(scheduler, lr_scheduler.OneCycleLR) and needed > scheduler.total_steps:
            raise ValueError(
                f"OneCycleLR ends after {scheduler.total_steps} steps, and this call would take it "
                f"to {needed}. Set schedule__total_steps to the steps of all calls together."
            )


def is_plain(value: Any) -> bool:
    """Tell whether a checkpoint can hold a value as it is."""
    if type(value) is dict:
        return is_plain(list(value.items()))
    if type(value) in (list, tuple):
        return all(map(is_plain, value))
    return value is None or type(value) in (bool, int, float, str)
