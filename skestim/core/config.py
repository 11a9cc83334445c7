"""The arguments of training: declared once for all estimators, and checked once for each call."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from skestim.checks import check_choice, check_count, check_number, is_auto, unless_auto
from skestim.heads import Head
from skestim.hooks.protocol import Hook, as_list, interfering
from skestim.objects.references import ATOMS, holds_foreign_code
from skestim.optim.options import OptimizerArgument, Options
from skestim.recipe import ModuleArgument, Recipe, recipe_of
from skestim.runtime.accelerator import has_tested_replay
from skestim.runtime.devices import resolve_precision
from skestim.runtime.randomness import is_seeded

Device = str | int | torch.device
Seed = int | np.random.RandomState | np.random.Generator | None
AnyHook = Hook | Callable[..., object]
_STEP = {"shapes_steps": True}  # It makes an argument one of the `STEP_SETTINGS`.


@dataclass(kw_only=True, repr=False, eq=False)
class TrainingOptions:
    """What any module is built and trained by. `docstrings.CORE` describes these."""

    module_params: dict[str, Any] | None = None
    input_dtypes: Any = None
    optimizer: OptimizerArgument = field(default="auto", metadata=_STEP)
    optimizer_params: dict[str, Any] | None = field(default=None, metadata=_STEP)
    lr: float | str = field(default="auto", metadata=_STEP)
    weight_decay: float | str = field(default="auto", metadata=_STEP)
    param_groups: dict[str, Options] | None = field(default=None, metadata=_STEP)
    schedule: str | Callable[..., Any] = field(default="auto", metadata=_STEP)
    schedule_params: dict[str, Any] | None = field(default=None, metadata=_STEP)
    clip_norm: float | str | None = field(default="auto", metadata=_STEP)
    accumulate_steps: int = field(default=1, metadata=_STEP)
    average_decay: float | str | None = field(default="auto", metadata=_STEP)
    freeze: str | list[str] | None = field(default=None, metadata=_STEP)
    batch_transform: Callable[..., Any] | None = field(default=None, metadata=_STEP)
    train_step: Callable[..., Any] | None = field(default=None, metadata=_STEP)
    warm_start_from: Any = None
    warm_start_skip: str | None = None
    max_time: float | None = None
    hooks: AnyHook | Sequence[AnyHook] | None = None
    model_dir: str | os.PathLike[str] | None = None
    checkpoint_steps: int | None = None
    keep_checkpoints: int = 3
    device: Device | Sequence[Device] = "auto"
    distributed: bool = False
    precision: str | torch.dtype = "auto"
    compile: bool | str = "auto"
    verbose: bool = False
    random_state: Seed = None


@dataclass(kw_only=True, repr=False, eq=False)
class LabelOptions:
    """The arguments that have no meaning without labels."""

    label_shapes: Any = None
    metrics: Any = None


STEP_SETTINGS = tuple(x.name for x in fields(TrainingOptions) if x.metadata == _STEP)
"""The arguments that shape each step. A run can be resumed only with the same."""


@dataclass(kw_only=True, repr=False, eq=False)
class TrainConfig(TrainingOptions, LabelOptions):
    """The arguments of `Estimator` and of its ``train``, under the same names.

    `builds` is `module`, or the earlier design of it that an old model or checkpoint has.
    `call_hooks` are the ``hooks`` of ``train``, and `reads_users_data` says whether its inputs run
    code of the user's. "auto" is resolved in `schedule`, `clip_norm` and `patience`, and in
    `optimizer` and `average_decay` unless the recipe has something special for them.
    """

    module: ModuleArgument
    head: Head
    clip_norm: float | None = None
    builds: ModuleArgument
    epochs: int | None = None
    steps: int | None = None
    max_steps: int | None = None
    patience: int | None = None
    late_patience: float | None = None
    monitor: Any = "loss"
    call_hooks: AnyHook | Sequence[AnyHook] | None = None
    resume: bool | str = False
    reads_users_data: bool = False

    def __post_init__(self) -> None:
        if self.steps is not None and self.max_steps is not None:
            raise ValueError("Give steps, which adds, or max_steps, which is a total; not both.")
        resolved: dict[str, Any] = {
            name: check_count(name, value, minimum=0 if name == "max_steps" else 1)
            for name, value in self.budget.items()
            if value is not None
        }
        self.names_optimizer = not is_auto(self.optimizer)
        resolved["schedule"] = unless_auto(self.schedule, "constant")
        resolved["clip_norm"] = unless_auto(self.clip_norm, self.recipe.clip_norm)
        if is_auto(self.patience):
            resolved["patience"] = self.recipe.patience
            resolved["late_patience"] = self.recipe.late_patience
        # A recipe's update rules need not have AdamW's options, which these three may set.
        is_steered = self.optimizer_params or self.train_step or isinstance(self.schedule, type)
        if is_steered or not self.recipe.update_rules:
            resolved["optimizer"] = unless_auto(self.optimizer, "adamw")
        if (
            self.recipe.averaged_share is None
            or unless_auto(self.schedule, "constant") == "constant"
        ):
            resolved["average_decay"] = unless_auto(self.average_decay, None)
        vars(self).update(resolved)
        self._check()

    def _check(self) -> None:
        check_choice("resume", self.resume, [True, False, "auto"])
        check_choice("compile", self.compile, ["auto", "replay", True, False])
        check_choice("distributed", self.distributed, [True, False])
        check_count("accumulate_steps", self.accumulate_steps)
        if self.clip_norm is not None:
            check_number("clip_norm", self.clip_norm, above=True)
        if self.average_decay is not None and not is_auto(self.average_decay):
            check_number("average_decay", self.average_decay, high=1)
        for name in ("batch_transform", "train_step"):
            if (value := getattr(self, name)) is not None and not callable(value):
                raise TypeError(f"{name} must be a function, got {value!r}.")
        if self.model_dir is None and (self.resume or self.checkpoint_steps is not None):
            raise ValueError("resume and checkpoint_steps need a model_dir for the checkpoints.")
        if self.warm_start_from is None and self.warm_start_skip is not None:
            raise ValueError("warm_start_skip would be ignored: there is no warm_start_from.")

    @cached_property
    def recipe(self) -> Recipe:
        """The defaults for the kind of module."""
        return recipe_of(self.builds)

    @property
    def budget(self) -> dict[str, int | None]:
        """The limits of the call. Whichever is reached first ends it."""
        return {"epochs": self.epochs, "steps": self.steps, "max_steps": self.max_steps}

    @cached_property
    def autocast_dtype(self) -> torch.dtype | None:
        """The dtype of the forward pass, if it is not that of the weights."""
        return resolve_precision(self.precision).compute

    @property
    def uses_torch_compile(self) -> bool:
        return bool(self.compile) and not isinstance(self.compile, str)

    def replays_on(self, device: torch.device) -> bool:
        """Tell whether a step that is proved safe is to be replayed."""
        return self.compile == "replay" or (is_auto(self.compile) and has_tested_replay(device))

    @cached_property
    def seeds_python(self) -> bool:
        """Whether the global generators of Python and numpy are seeded, for the user's code."""
        if not is_seeded(self.random_state, self.distributed, self.device):
            return False
        hooks = interfering([*as_list(self.hooks), *as_list(self.call_hooks)])
        names = ("module", "module_params", "head", "metrics", "monitor", *STEP_SETTINGS)
        arguments = (getattr(self, name) for name in names)
        return (
            self.reads_users_data
            or bool(hooks)
            or any(holds_foreign_code(value) for value in arguments if type(value) not in ATOMS)
        )

    def decay_of_average(self, n_steps: int | None) -> float | None:
        """Return `average_decay` for a call of this length."""
        span = (n_steps or 0) * (self.recipe.averaged_share or 0)
        return unless_auto(self.average_decay, 1 - 1 / span if span > 1 else None)  # type: ignore[no-any-return]

    def n_steps(self, first_step: int) -> int | None:
        """Return how many steps may follow `first_step`, if steps are limited."""
        return self.steps if self.max_steps is None else max(self.max_steps - first_step, 0)


class Budget(NamedTuple):
    """Where a call of ``train`` ends at the latest. What is not known is `None`.

    Attributes
    ----------
    step_limit : float
        The step at which it is cut off, even within an epoch. It may be infinite.
    last_step, last_epoch : int or None
    n_steps, n_epochs : int or None
        Those of this call alone.
    """

    step_limit: float
    last_step: int | None
    last_epoch: int | None
    n_steps: int | None
    n_epochs: int | None

    @classmethod
    def of(cls, config: TrainConfig, start: dict[str, int], n_batches: int | None) -> Self:
        """Work it out from the step and epoch at the `start`, and the batches in an epoch."""
        n_steps, n_epochs = config.n_steps(start["step"]), config.epochs
        step_limit = math.inf if n_steps is None else start["step"] + n_steps
        last_epoch = None if n_epochs is None else start["epoch"] + n_epochs
        if n_batches is not None:
            per_epoch = math.ceil(n_batches / config.accumulate_steps)
            if n_epochs is not None and (n_steps is None or n_epochs * per_epoch < n_steps):
                n_steps = n_epochs * per_epoch
            if n_steps is not None and per_epoch:
                n_epochs = math.ceil(n_steps / per_epoch)
        last_step = None if n_steps is None else start["step"] + n_steps
        return cls(step_limit, last_step, last_epoch, n_steps, n_epochs)
