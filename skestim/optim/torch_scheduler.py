"""Run a class from `torch.optim.lr_scheduler`, and keep its place as plain data."""

import copy
import inspect
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from torch.optim import lr_scheduler

from skestim.arguments import signature_of, unwrapped
from skestim.checks import listing
from skestim.optim.optimizers import Optimizer

_LENGTHS = ("total_steps", "epochs", "steps_per_epoch")
_BY_GROUP = ("max_lr", "base_lr", "min_lr", "swa_lr", "lr_lambda", "base_momentum", "max_momentum")
_MAY_KEEP_RATE = (lr_scheduler.ReduceLROnPlateau, lr_scheduler.ConstantLR, lr_scheduler.LinearLR)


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
        self.keeps_rate = issubclass(kind, _MAY_KEEP_RATE)
        self.is_subclass = not kind.__module__.startswith("torch.optim.")
        values = [x for v in given.values() for x in (v if isinstance(v, list | tuple) else [v])]
        self.has_users_code = self.is_subclass or any(map(callable, values))
        self.mode, self.identity = None, [kind.__name__]
        if issubclass(kind, lr_scheduler.ReduceLROnPlateau):
            self.mode = "max" if any(monitored.values()) else "min"
            self.identity += monitored

    def build(self, optimizer: Optimizer, length: int | None) -> Any:
        """Build the scheduler. `length` is that of a cycle for which the user has given none."""
        arguments = self._completed(self._for_groups(optimizer), optimizer, length)
        scheduler = self.kind(optimizer.as_one, **arguments)
        if self.mode and scheduler.mode != self.mode:
            raise ValueError(
                f"{self.kind.__name__} has mode={scheduler.mode!r}, but the monitor "
                f"{self._monitor} needs {self.mode!r}. Leave mode out, or set monitor to the "
                f"metric that you mean."
            )
        return scheduler

    def _for_groups(self, optimizer: Optimizer) -> dict[str, Any]:
        """Spread lists by pattern over the groups, of which a pattern may have several."""
        arguments, n_patterns = dict(self._given), optimizer.grouping.n_patterns
        if not self.is_subclass and isinstance(arguments.get("eta_min"), list | tuple):
            raise ValueError(
                f"{self.kind.__name__} takes one eta_min for all groups. For a floor in each, use "
                f"LambdaLR."
            )
        for name in _BY_GROUP:
            if not isinstance(values := arguments.get(name), list | tuple):
                continue
            if len(values) == n_patterns:
                arguments[name] = [values[group.pattern_index] for group in optimizer.groups]
            elif not self.is_subclass:
                raise ValueError(
                    f"{name} has {len(values)} values, and needs {n_patterns}. A list by group has "
                    f"an entry for each pattern in param_groups, and then one for all other "
                    f"parameters, frozen or not, if there are any."
                )
        return arguments

    def _completed(
        self, arguments: dict[str, Any], optimizer: Optimizer, length: int | None
    ) -> dict[str, Any]:
        """Check the arguments, and fill in those that the fit knows."""
        kind, name = self.kind, self.kind.__name__
        parameters = list(signature_of(kind).parameters.values())[1:]
        named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        if not takes_any and (unknown := [key for key in arguments if key not in named]):
            raise ValueError(
                f"{name} has no setting {listing(unknown)}. It has "
                f"{listing(named, limit=20) or 'none'}."
            )
        if self.mode and (takes_any or "mode" in named):
            arguments.setdefault("mode", self.mode)
        if issubclass(kind, lr_scheduler.OneCycleLR):
            if "max_lr" in named and named["max_lr"].default is inspect.Parameter.empty:
                arguments.setdefault("max_lr", optimizer.base_rates)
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
        return arguments


class TorchScheduler:
    """Builds a scheduler on the optimizer, and steps it when that is due.

    `state` counts the scheduler's steps, so any scheduler can be restored by making them again.
    A snapshot saves that work, if it is plain data and the `settings` are still the same.
    `fork_rng` seeds the user's code by the number of the scheduler's step.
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
        self._settings = [settings, state["length"]]

    def attach(self, optimizer: Optimizer) -> None:
        """Build the scheduler on this optimizer, and bring it to where it was."""
        state, self._optimizer = self._state, optimizer
        self._groups, rates = optimizer.as_one.param_groups, optimizer.base_rates
        settings = [*self._settings, [group.pattern_index for group in optimizer.groups]]
        if state.get("settings") != settings:
            state.update(settings=settings, snapshot=None)
        optimizer.scheduled.add("lr")
        self._done, before = 0, list(map(dict, self._groups))
        with self._fork_rng(0):
            scheduler = self._scheduler = self.arguments.build(optimizer, state["length"])
        if self.arguments.per_step and optimizer.grouping.has_given_lr:
            self._warn_if_ignored(rates)
        if state["snapshot"] is not None:
            self._done, saved, saved_groups = copy.deepcopy(state["snapshot"])
            scheduler.load_state_dict(saved)
            for group, saved_group in zip(self._groups, saved_groups, strict=True):
                group.update(saved_group)
        self._note_changes(before)
        self._check_length(self._first_step + (self.arguments.n_steps or 0))
        self._advance(state["done"])

    def _warn_if_ignored(self, rates: list[float]) -> None:
        peaks = getattr(self._scheduler, "max_lrs", None) or [g["max_lr"] for g in self._groups]
        if rates not in (peaks, self._scheduler.base_lrs):
            warnings.warn(
                f"lr={listing(dict.fromkeys(rates))} is ignored: {self.arguments.kind.__name__} "
                f"takes its rates from schedule_params. Give them only there.",
                stacklevel=2,
            )

    def largest_share(self) -> float:
        """Return the largest share of its first rate that any group has now."""
        shares = [g["lr"] / first for g in self._groups if (first := g.get("initial_lr"))]
        return float(max(shares, default=1))

    def begin_epoch(self) -> None:
        """Make the step that the last epoch has left due, and take a snapshot."""
        if not self.arguments.per_step:
            self._advance(self._state["epochs"])
        saved, names = dict(self._scheduler.state_dict()), self._optimizer.scheduled
        if self.arguments.kind is lr_scheduler.MultiStepLR:
            del saved["milestones"]  # A `Counter`, which never changes.
        groups = [{k: v for k, v in group.items() if k in names} for group in self._groups]
        snapshot = [self._done, saved, groups]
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
            before = list(map(dict, self._groups))
            with self._fork_rng(self._done + 1):
                self._scheduler.step(*metric)
            self._done += 1
            self._note_changes(before)
        self._state["done"] = self._done

    def _note_changes(self, before: list[dict[str, Any]]) -> None:
        optimizer = self._optimizer
        for group, earlier in zip(self._groups, before, strict=True):
            optimizer.scheduled.update([k for k, x in group.items() if x is not earlier.get(k)])
        optimizer.read_options()
        optimizer.lr = float(self._groups[-1]["lr"])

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
