"""The settings that shape the steps of training."""

from dataclasses import dataclass, fields
from typing import Any, Self

from skestim.checks import check_count, check_number, unless_auto
from skestim.nn.recipe import Recipe


@dataclass(frozen=True)
class Settings:
    """The estimator's arguments of the same names. A run can be resumed only with the same."""

    optimizer: Any
    optimizer_params: Any
    lr: Any
    weight_decay: Any
    param_groups: Any
    schedule: Any
    schedule_params: Any
    clip_norm: float | None
    accumulate_steps: int
    average_decay: float | None
    freeze: Any

    @classmethod
    def of(cls, estimator: Any, recipe: Recipe) -> Self:
        values = {field.name: getattr(estimator, field.name) for field in fields(cls)}
        values["schedule"] = unless_auto(values["schedule"], "constant")
        values["clip_norm"] = unless_auto(values["clip_norm"], recipe.clip_norm)
        check_count("accumulate_steps", values["accumulate_steps"])
        if values["clip_norm"] is not None:
            check_number("clip_norm", values["clip_norm"], above=True)
        if values["average_decay"] is not None:
            check_number("average_decay", values["average_decay"], high=1)
        return cls(**values)
