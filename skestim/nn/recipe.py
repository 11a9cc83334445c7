"""Training defaults: what ``"auto"`` stands for."""

import math
from dataclasses import dataclass
from typing import Any

from torch import nn


@dataclass(frozen=True)
class Recipe:
    """The defaults for one kind of module. The values here are those for users' own modules.

    Attributes
    ----------
    lr, weight_decay, schedule, clip_norm, patience
        As the estimators take them. With no `lr`, it goes by the module's widest layer.
    max_batch_size : int
        Small data gets smaller batches, so that an epoch still has several steps.
    epochs : int
        The length of training...
    min_steps, max_steps : int
        ...unless that would be fewer or more steps than these.
    max_epochs : int
        A cap on `min_steps`, for tiny data.
    rows_to_validate : int
        With fewer rows, none are held out for early stopping.
    tabular : bool
        Whether all input passes through the table encoder.
    """

    lr: float | None = None
    weight_decay: float = 0.0
    schedule: str = "cosine"
    clip_norm: float | None = None
    patience: int = 10
    max_batch_size: int = 128
    epochs: int = 50
    min_steps: int = 1500
    max_steps: int = 50_000
    max_epochs: int = 500
    rows_to_validate: int = 1000
    tabular: bool = False

    def learning_rate(self, module: nn.Module) -> float:
        if self.lr is not None:
            return self.lr
        # Weights start at about 1 / sqrt(fan-in), and Adam moves each by about the rate.
        fan_in = max((math.prod(weight.shape[1:]) for weight in module.parameters()), default=1)
        return max(0.03 / math.sqrt(fan_in or 1), 1e-3)

    def batch_size(self, n_rows: int) -> int:
        return min(self.max_batch_size, max(16, 1 << (n_rows // 32).bit_length()))

    def n_epochs(self, steps_per_epoch: int) -> int:
        steps = min(max(self.epochs * steps_per_epoch, self.min_steps), self.max_steps)
        return min(math.ceil(steps / steps_per_epoch), self.max_epochs)


def unwrapped(module: Any) -> Any:
    """Return the class or instance behind the `module` argument, looking through `partial`."""
    while hasattr(module, "func") and hasattr(module, "keywords"):
        module = module.func
    return module


def recipe_of(module: Any) -> Recipe:
    """Return the defaults for a module class, factory or instance."""
    recipe = getattr(unwrapped(module), "_recipe", None)
    return recipe if isinstance(recipe, Recipe) else Recipe()
