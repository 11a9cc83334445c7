"""Training defaults: what ``"auto"`` stands for."""

import math
from dataclasses import dataclass
from typing import Any

from torch import nn

from skestim.arguments import signature_of
from skestim.checks import check_count

# The usual rate would make a pretrained transformer forget what it has learnt.
_FINE_TUNING_LR = 5e-5


@dataclass(frozen=True)
class Recipe:
    """The defaults for one kind of module. The values here are those for users' own modules.

    Attributes
    ----------
    lr, weight_decay, clip_norm, patience, validation_fraction
        As the estimators take them. If `lr` is `None`, the module's widest layer sets it.
    constant_lr : float or None
        In place of `lr`, if no schedule lowers it.
    betas : tuple or None
        For the Adam family.
    eps : float or None
        For the Adam family, under cross-entropy. It is divided by the head's `_flatness`.
    without_decay : tuple of str
        Patterns of parameters that `weight_decay` does not apply to.
    orthogonal : tuple of str
        Patterns of the stacks of matrices that ``optimizer="auto"`` trains with Muon.
    warmup : float
        The share of a fit before the cosine begins.
    averaged_share : float or None
        The share of a fit's steps that ``average_decay="auto"`` averages the weights over.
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
    rows_to_trust : int
        A member with this many validation rows goes half by its own score, half by all members'.
    class_rows_to_validate : int
        Nor are any, unless the classes have more rows than this on average.
    tabular : bool
        Whether all input passes through the table encoder.
    rich_features : bool
        Whether the module, if it is built with the schema, takes ids and texts from that encoder.
    """

    lr: float | None = None
    weight_decay: float = 0.0
    constant_lr: float | None = None
    betas: tuple[float, float] | None = None
    eps: float | None = None
    without_decay: tuple[str, ...] = ()
    orthogonal: tuple[str, ...] = ()
    warmup: float = 0.05
    averaged_share: float | None = None
    validation_fraction: float = 0.1
    clip_norm: float | None = None
    patience: int = 10
    max_batch_size: int = 128
    epochs: int = 50
    min_steps: int = 1500
    max_steps: int = 50_000
    max_epochs: int = 500
    rows_to_validate: int = 1000
    rows_to_trust: int = 0
    class_rows_to_validate: int = 1
    tabular: bool = False
    rich_features: bool = False

    def learning_rate(self, module: nn.Module, *, constant: bool) -> float:
        if self.lr is not None:
            return (constant and self.constant_lr) or self.lr
        if _is_fine_tuned_whole(module):
            return _FINE_TUNING_LR
        # Weights start at about 1 / sqrt(fan-in), and Adam moves each by about the rate.
        fan_in = max((math.prod(weight.shape[1:]) for weight in module.parameters()), default=1)
        return max(0.03 / math.sqrt(fan_in or 1), 1e-3)

    def pooled(self, scores: list[float], n_rows: float) -> list[float]:
        """Draw the scores of members, each on `n_rows` independent rows, towards their mean."""
        mean, share = sum(scores) / len(scores), self.rows_to_trust / (self.rows_to_trust + n_rows)
        return (
            [score + share * (mean - score) for score in scores] if math.isfinite(mean) else scores
        )

    def batch_size(self, n_rows: int) -> int:
        return min(self.max_batch_size, max(16, 1 << (n_rows // 32).bit_length()))

    def n_epochs(self, n_rows: int, steps_per_epoch: int) -> int:
        steps = min(max(self.epochs * steps_per_epoch, self.min_steps), self.max_steps)
        return min(math.ceil(steps / steps_per_epoch), self.max_epochs)


def _is_fine_tuned_whole(module: nn.Module) -> bool:
    """Tell whether most of a pretrained Hugging Face model is trained, and not just an adapter."""
    if not getattr(module, "name_or_path", None):
        return False
    sizes = [(weight.numel(), weight.requires_grad) for weight in module.parameters()]
    return sum(size if is_trained else -size for size, is_trained in sizes) > 0


def unwrapped(module: Any) -> Any:
    """Return the class or instance behind the `module` argument, looking through `partial`."""
    while hasattr(module, "func") and hasattr(module, "keywords"):
        module = module.func
    return module


def recipe_of(module: Any) -> Recipe:
    """Return the defaults for a module class, factory or instance."""
    recipe = getattr(unwrapped(module), "_recipe", None)
    return recipe if isinstance(recipe, Recipe) else Recipe()


def count_members(module: Any, params: dict[str, Any] | None) -> int:
    """Return how many members a module's ensemble has, or 1, without building the module."""
    if not hasattr(unwrapped(module), "forward_members"):
        return 1
    if isinstance(module, nn.Module):
        return check_count("n_members", module.n_members)
    declared = signature_of(module).parameters.get("n_members")
    if declared is None:
        return 1
    return check_count("n_members", (params or {}).get("n_members", declared.default))


def takes_rich_features(module: Any, params: dict[str, Any] | None) -> bool:
    """Tell whether a module wants ids among its features, and will be told where they are."""
    if isinstance(module, nn.Module) or not recipe_of(module).rich_features:
        return False
    given = {**getattr(module, "keywords", {}), **(params or {})}
    return "schema" in signature_of(module).parameters and "schema" not in given
