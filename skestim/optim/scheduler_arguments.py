"""Check the arguments of a class from `torch.optim.lr_scheduler`, and fill in what is known."""

import inspect
from typing import Any

import numpy as np
from torch.optim import Optimizer, lr_scheduler

from skestim.arguments import signature_of
from skestim.checks import listing
from skestim.nn.recipe import unwrapped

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
