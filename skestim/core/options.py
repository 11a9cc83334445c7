"""The arguments of the core, declared once for `Estimator` and for all the flat estimators."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from skestim.hooks.protocol import Hook

Device = str | int | torch.device
Seed = int | np.random.RandomState | np.random.Generator | None
AnyHook = Hook | Callable[..., object]


@dataclass(kw_only=True, repr=False, eq=False)
class TrainingOptions:
    """What any module is built and trained by. `docstrings.CORE` describes these."""

    module_params: dict[str, Any] | None = None
    input_dtypes: Any = None
    optimizer: Any = "auto"
    optimizer_params: dict[str, Any] | None = None
    lr: float | str = "auto"
    weight_decay: float | str = "auto"
    param_groups: dict[str, dict[str, Any]] | None = None
    schedule: Any = "auto"
    schedule_params: dict[str, Any] | None = None
    clip_norm: float | str | None = "auto"
    accumulate_steps: int = 1
    average_decay: float | str | None = "auto"
    freeze: str | list[str] | None = None
    batch_transform: Callable[..., Any] | None = None
    train_step: Callable[..., Any] | None = None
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
