"""`Recipe`: what ``"auto"`` stands for, for one kind of module."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from skestim import integrations
from skestim.arguments import unwrapped
from skestim.heads import Head
from skestim.inputs.examples import Examples
from skestim.inputs.nested import Tree, map_leaves
from skestim.integrations.protocols import Traits
from skestim.tensors import to_numpy

ModuleArgument = nn.Module | Callable[..., nn.Module]
"""A module, its class, or a function that builds it."""

# The usual rate would make a pretrained transformer forget what it has learnt.
_FINE_TUNING_LR = 5e-5


class TrainingData:
    """The data of a fit, as a `Recipe` is shown it. Rows go by their position in X.

    Attributes
    ----------
    head : Head
        Fitted to the labels.
    weights : ndarray of shape (n_rows,)
        Each row's weight. It is zero for a row that is not trained on.
    member_rows : ndarray of int, of shape (n_members or 1, n_trained)
        The rows that each member of an ensemble trains on.
    """

    def __init__(self, head: Head, examples: Examples, *, trains: bool = True) -> None:
        self.head, self._examples = head, examples
        weights = examples.row_weights()
        self.weights = np.ones(len(examples)) if weights is None else weights
        self.member_rows = np.atleast_2d(examples.row_numbers())
        if not trains:
            self.weights, self.member_rows = 0 * self.weights, self.member_rows[:, :0]

    def features(self, rows: np.ndarray) -> Tree:
        """Return these rows of the encoded X: an array, or a dict or tuple of arrays."""
        return map_leaves(lambda part: to_numpy(part.take(rows)), self._examples.features)

    def targets(self, rows: np.ndarray) -> Tree:
        """Return these rows of y, with classes as numbers and no scaling."""
        parts = self.head.encode_parts(self._examples.labels)
        return self.head.join_outputs({key: to_numpy(x.take(rows)) for key, x in parts.items()})


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The defaults for training one kind of module.

    A module's class, or a function that builds it, carries one as its attribute ``recipe``. It
    fills in the estimator's arguments that are ``"auto"``. Subclass it where a default depends on
    the data or on the module. ``Recipe()`` is that of a module which carries none.

    Parameters
    ----------
    lr : float, optional
        For the Adam family. By default, the module's widest layer sets it.
    constant_lr : float, optional
        In place of `lr`, if no schedule lowers it.
    weight_decay : float, default=0.0
        For AdamW.
    without_decay : tuple of str
        Patterns of the parameters that `weight_decay` does not apply to.
    betas, eps : optional
        For the Adam family.
    update_rules : dict
        By pattern of parameters, the optimizer class that ``optimizer="auto"`` updates them with,
        in place of AdamW. It is given the same ``lr`` and ``weight_decay``.
    clip_norm : float, optional
    warmup : float, default=0.05
        The share of a fit before the cosine decay begins.
    averaged_share : float, optional
        The share of a fit's steps over which the weights are averaged.
    max_batch_size : int, default=128
        Small data gets smaller batches, so that an epoch still has several steps.
    balances_batches : bool, default=False
        Whether shuffled sequences come in batches of equal total length, rather than of equal
        rows. Memory then goes by the mean length, and not by the greatest.
    epochs : int, default=50
        The length of a fit, unless that would make fewer steps than `min_steps` or more than
        `max_steps`.
    min_steps, max_steps : int, default=1500 and 50_000
    max_epochs : int, default=500
        A cap on `min_steps`, for tiny data.
    patience : int, default=10
    late_patience : float, optional
        In its second half, a fit also stops once no validation has been better for this share of
        its steps. This holds while ``patience`` and ``max_epochs`` are both "auto".
    validation_fraction : float, default=0.1
    rows_to_validate : int, default=1000
        With fewer rows, none are held out for early stopping.
    class_rows_to_validate : int, default=1
        Nor are any, unless the classes have more rows than this on average.
    epochs_to_validate : int, default=1
        Nor are any in a fit of fewer epochs.
    encode : bool, default=False
        Whether a table of numbers passes through the table encoder too.
    takes_ids : bool, default=False
        Whether the encoder may give ids for categories of many levels. The module must take
        ``schema``, whose ``ids`` say which columns those are.
    takes_texts : bool, default=False
        Whether X of raw texts is turned into sparse rows of n-grams. A class whose
        ``accepts_sparse`` is true gets them anyway.

    Examples
    --------
    >>> from torch import nn
    >>> from skestim import Recipe, TorchRegressor
    >>> def line(n_features):
    ...     return nn.Linear(n_features, 1)
    >>> line.recipe = Recipe(lr=0.1, max_epochs=3)
    >>> len(TorchRegressor(line).fit([[0.0], [1.0]], [0.0, 1.0]).history_)
    3
    """

    lr: float | None = None
    constant_lr: float | None = None
    weight_decay: float = 0.0
    without_decay: tuple[str, ...] = ()
    betas: tuple[float, float] | None = None
    eps: float | None = None
    update_rules: Mapping[str, Callable[..., torch.optim.Optimizer]] = field(default_factory=dict)
    clip_norm: float | None = None
    warmup: float = 0.05
    averaged_share: float | None = None
    max_batch_size: int = 128
    balances_batches: bool = False
    epochs: int = 50
    min_steps: int = 1500
    max_steps: int = 50_000
    max_epochs: int = 500
    patience: int = 10
    late_patience: float | None = None
    validation_fraction: float = 0.1
    rows_to_validate: int = 1000
    class_rows_to_validate: int = 1
    epochs_to_validate: int = 1
    encode: bool = False
    takes_ids: bool = False
    takes_texts: bool = False

    def learning_rate(self, module: nn.Module, *, constant: bool) -> float:
        """Return the rate for a built module. It is `constant` if no schedule lowers it."""
        if constant and self.constant_lr is not None:
            return self.constant_lr
        if self.lr is not None:
            return self.lr
        if _fine_tunes(module):
            return _FINE_TUNING_LR
        # Weights start at about 1 / sqrt(fan-in), and Adam moves each by about the rate.
        fan_in = max((math.prod(weight.shape[1:]) for weight in module.parameters()), default=1)
        return max(0.03 / math.sqrt(fan_in or 1), 1e-3)

    def batch_size(self, n_rows: int) -> int:
        """Return the batch size for this many training rows."""
        return min(self.max_batch_size, max(16, 1 << (n_rows // 32).bit_length()))

    def n_epochs(self, n_rows: int, steps_per_epoch: int) -> int:
        """Return the length of a fit."""
        steps = min(max(self.epochs * steps_per_epoch, self.min_steps), self.max_steps)
        return min(math.ceil(steps / steps_per_epoch), self.max_epochs)

    def for_head(self, head: Head) -> Self:
        """Return the recipe that the optimizer goes by for a fitted head. By default, this."""
        return self

    def initialize(self, module: nn.Module, data: TrainingData) -> None:
        """Set the starting weights of a module that has just been built. By default, nothing.

        It is called without gradients and under the fit's seed, if X and y are dense and in memory.
        """

    def adapt(self, module: nn.Module, data: TrainingData) -> None:
        """Prepare a module that has trained before for more rows. By default, nothing.

        It is called as `initialize` is, before a warm start or a further ``partial_fit``.
        """

    def member_weights(
        self, module: nn.Module, weights: Mapping[str, Tensor], member: int
    ) -> list[Tensor] | None:
        """Return the parts of an ensemble's `weights` that belong to one member.

        By default, these are the weights of ``module.members[member]``, or else slices along a
        first axis that all parameters have. With `None`, the members are stopped together.
        """
        parameters = dict(module.named_parameters())
        if all(name.startswith("members.") for name in parameters):
            return [
                x for name, x in weights.items() if name.startswith(f"members.{member}.")
            ] or None
        n_members: object = module.n_members
        if all(weight.ndim and len(weight) == n_members for weight in parameters.values()):
            return [weights[name][member] for name in parameters]
        return None

    def member_scores(self, scores: list[float], n_rows: float) -> list[float]:
        """Return what the members are stopped by, from their scores on `n_rows` rows each."""
        return scores


def _fine_tunes(module: nn.Module) -> bool:
    """Tell whether most of a pretrained model is trained. An adapter takes the usual rate."""
    for model, traits in integrations.library_models(module).items():
        sizes = [weight.numel() for weight in model.parameters() if weight.requires_grad]
        if traits.is_pretrained and 2 * sum(sizes) > sum(x.numel() for x in model.parameters()):
            return True
    return False


def carried_recipe(module: ModuleArgument) -> Recipe | None:
    """Return the recipe that a module, its class or its factory carries."""
    for carrier in (module, unwrapped(module)):
        recipe = getattr(carrier, "recipe", None)
        if isinstance(recipe, Recipe):
            return recipe
        if isinstance(recipe, type) and issubclass(recipe, Recipe):
            raise TypeError(
                f"recipe must be an object, as in {recipe.__name__}(), and not a class."
            )
    return None


def recipe_of(module: ModuleArgument, traits: Traits | None = None) -> Recipe:
    """Return the defaults for a module, its class or its factory, given the module's `traits`."""
    usual = _PRETRAINED if traits is not None and traits.is_pretrained else Recipe()
    return carried_recipe(module) or usual


# It differs only in the batches, the length of a fit and its split, which the core is told.
_PRETRAINED = Recipe(
    max_batch_size=16,
    balances_batches=True,
    epochs=3,
    min_steps=150,
    max_epochs=20,
    epochs_to_validate=6,  # In a few passes, a tenth more rows help more than a choice of epoch.
)
