"""How the learning rate changes over a call of ``train``."""

import inspect
import math
from collections.abc import Callable
from typing import Any

from skestim.checks import check_choice, check_count, check_number, listing

# Maps the number of steps done and the total number to a factor on the learning rate.
_Shape = Callable[[int, int], float]


def _half_cosine(start: float, end: float, share: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * min(share, 1))) / 2


def _cosine(warmup: float = 0.05, final: float = 0.0) -> _Shape:
    check_number("warmup", warmup, high=1)
    check_number("final", final)

    def factor(step: int, total: int) -> float:
        rising = int(warmup * total)
        if step < rising:
            return (step + 1) / rising
        return _half_cosine(1, final, (step - rising) / (total - rising))

    return factor


def _one_cycle(warmup: float = 0.3, initial: float = 0.04, final: float = 4e-6) -> _Shape:
    check_number("warmup", warmup, high=1)
    check_number("initial", initial)
    check_number("final", final)

    def factor(step: int, total: int) -> float:
        peak = warmup * total - 1
        if step < peak:
            return _half_cosine(initial, 1, step / peak)
        return _half_cosine(1, final, (step - peak) / (total - 1 - peak))

    return factor


def _step(milestones: tuple[float, ...] = (0.5, 0.75), factor: float = 0.1) -> _Shape:
    shares = [check_number("Each milestone", share, high=1) for share in milestones]
    check_number("factor", factor)
    return lambda step, total: factor ** sum(step >= share * total for share in shares)


def _plateau(factor: float = 0.5, patience: int = 3) -> tuple[float, int]:
    return check_number("factor", factor, high=1), check_count("patience", patience)


def _of_share(function: Callable[..., Any], params: dict[str, Any]) -> _Shape:
    def factor(step: int, total: int) -> float:
        try:
            result = float(function(min(step / total, 1), **params))
        except (TypeError, AttributeError) as error:
            error.add_note(
                "As a schedule, a function gets the share of training that is done, and returns a "
                "factor. For a scheduler of torch's, give its class and schedule_params."
            )
            raise
        return check_number("The schedule's result", result)

    return factor


_NAMED: dict[str, Callable[..., Any]] = {
    "constant": lambda: None,
    "cosine": _cosine,
    "one_cycle": _one_cycle,
    "step": _step,
    "plateau": _plateau,
}


class Schedule:
    """Gives each step's factor on the learning rate. Only "plateau" uses `state`."""

    def __init__(
        self, schedule: Any, params: Any, total_steps: int | None, state: dict[str, Any]
    ) -> None:
        self._state, self._total = state, total_steps or 1
        self._shape: _Shape | None = None
        self._plateau: tuple[float, int] | None = None
        params = params or {}
        if callable(schedule):
            self._shape = _of_share(schedule, params)
        else:
            make = _NAMED[check_choice("schedule", schedule, _NAMED)]
            known = list(inspect.signature(make).parameters)
            if unknown := [name for name in params if name not in known]:
                raise ValueError(
                    f"The schedule {schedule!r} has no setting {listing(unknown)}. It has "
                    f"{listing(known) or 'none'}."
                )
            if schedule == "plateau":
                self._plateau = make(**params)
            else:
                self._shape = make(**params)
        if self._plateau is None:
            state.clear()
        if self._shape is not None and total_steps is None:
            raise ValueError(
                f"The schedule {schedule!r} needs the length of training, and this input_fn does "
                f"not tell its own. Train for a number of steps, and not of epochs."
            )

    def factor(self, step: int) -> float:
        """Return the factor for the step after `step` steps of this call."""
        if self._shape is not None:
            return self._shape(step, self._total)
        return float(self._state.get("factor", 1.0))

    def observe(self, score: float) -> None:
        """Take note of an epoch's score, for which greater is better."""
        if self._plateau is None:
            return
        if math.isnan(score):
            raise ValueError(
                'The monitored metric is NaN, so the "plateau" schedule cannot follow it. Monitor '
                "the loss."
            )
        state, (factor, patience) = self._state, self._plateau
        if score > state.get("best", -math.inf):
            state.update(best=score, waited=0)
        elif state.get("waited", 0) + 1 < patience:
            state["waited"] = state.get("waited", 0) + 1
        else:
            state.update(factor=state.get("factor", 1.0) * factor, waited=0)
