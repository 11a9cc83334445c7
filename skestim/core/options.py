"""The arguments of the core, declared once for `Estimator` and for all the flat estimators."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
import torch

from skestim.hooks.protocol import Hook
from skestim.optim.options import OptimizerArgument, Options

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
