"""What one call of ``train`` is to do."""

from dataclasses import dataclass
from typing import Any

import torch

from skestim.inputs.source import Feed
from skestim.nn.recipe import Recipe
from skestim.runtime.transfer import Failures
from skestim.training.checkpoints import Checkpoints
from skestim.training.distributed.replicas import Replicas
from skestim.training.goals import Goal, Watched
from skestim.training.settings import Settings
from skestim.training.step import Execution
from skestim.training.stopping import Budget


@dataclass(frozen=True)
class Plan:
    """What one call of ``train`` is to do.

    Attributes
    ----------
    validates_members : bool
        Whether each member of a stacked module has validation rows of its own.
    goal : Goal
        What early stopping and the "plateau" schedule watch.
    still : list of torch.nn.Module
        Layers that stay in evaluation mode.
    failures : list of str
        Why fast paths have failed in this call. The feeds add to it.
    """

    feed: Feed
    validation: Feed | None
    validates_members: bool
    budget: Budget
    settings: Settings
    recipe: Recipe
    execution: Execution
    metrics: Watched
    goal: Goal
    patience: int | None
    hooks: list[Any]
    still: list[torch.nn.Module]
    checkpoints: Checkpoints | None
    replicas: Replicas
    failures: Failures
