"""Build a new model for the data: its head, its module and its starting weights."""

import warnings

import torch
from torch import nn

from skestim.core.config import TrainConfig
from skestim.heads.base import Origin, Survey
from skestim.inputs.nested import leaves
from skestim.inputs.parts import Dense
from skestim.model.model import Model
from skestim.model.patterns import frozen
from skestim.model.probe import Probe
from skestim.model.warm_start import head_of
from skestim.recipe import TrainingData, carried_recipe
from skestim.runtime.randomness import Purpose, derive, fork_rng


def new_model(config: TrainConfig, survey: Survey, device: torch.device, seed: int) -> Model:
    """Fit the head to the labels, and build a module that its recipe has initialised."""
    with fork_rng(device, derive(seed, Purpose.INITIALISATION), python=config.seeds_python):
        model = Model.build(
            config.builds, config.module_params, config.head, survey, config.input_dtypes
        )
        if not isinstance(config.builds, nn.Module) and _is_at_hand(survey):
            with torch.no_grad():
                config.recipe.initialize(model.module, TrainingData(model.head, survey.examples))
    if carried_recipe(config.builds) is None and carried_recipe(model.module) is not None:
        name = type(model.module).__name__
        warnings.warn(
            f"The factory has built a {name}, and does not carry its recipe, so the defaults are "
            f"those of any module. Set factory.recipe = {name}.recipe, or to skestim.Recipe().",
            stacklevel=2,
        )
    if (donor := head_of(config.warm_start_from)) is not None:
        model.head.follow_donor(donor)
    return model


def adapt_module(config: TrainConfig, model: Model, survey: Survey) -> None:
    """Show the recipe the rows that a module with trained weights is about to get."""
    if _is_at_hand(survey):
        data = TrainingData(model.head, survey.examples, trains=any(config.budget.values()))
        with torch.no_grad():
            config.recipe.adapt(model.module, data)


def _is_at_hand(survey: Survey) -> bool:
    parts = leaves((survey.examples.features, survey.examples.labels))
    return survey.complete and all(isinstance(part, Dense) for part in parts)


def suit_heads_to_module(
    config: TrainConfig, model: Model, survey: Survey, report: dict[str, list[str]] | None
) -> None:
    """Let the heads learn what depends on the module, with the weights that it starts from."""
    origin = Origin.GIVEN if isinstance(config.module, nn.Module) else Origin.BUILT
    if report is not None:
        origin = Origin.GIVEN if report["missing"] or report["reshaped"] else Origin.LOADED
    with (
        fork_rng(model.device, 0, python=config.seeds_python),
        frozen(model.trainable, config.freeze),
    ):
        has_own_step = config.train_step is not None
        model.head.suit_module(Probe(model, survey.examples, origin, has_own_step=has_own_step))
