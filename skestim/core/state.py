"""What a trained `Estimator` holds, and how a call of ``train`` builds or copies its model."""

import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn

from skestim import integrations
from skestim.checks import is_auto, is_same
from skestim.core.config import TrainConfig
from skestim.core.faults import check_loss_is_separate
from skestim.core.hook_links import copy_hooks, copy_with_hooks, keep_linked_losses, share_losses
from skestim.core.progress import Progress
from skestim.core.replicas import Replicas
from skestim.heads.base import DataSample, Head, Origin, checked_head, losses_in
from skestim.heads.choosing import head_for
from skestim.hooks.protocol import as_list
from skestim.inputs.nested import leaves
from skestim.inputs.parts import Dense
from skestim.inputs.source import Source
from skestim.integrations.protocols import Traits
from skestim.model.model import Model
from skestim.model.modules import move_module
from skestim.model.other_state import Donor, copy_other_state, make_room_for_buffers
from skestim.model.patterns import frozen
from skestim.model.placement import suited_device
from skestim.model.probe import Probe
from skestim.model.units import in_units_of_training
from skestim.model.warm_start import core_of, head_of, load_weights
from skestim.objects.copying import copy_whole
from skestim.recipe import TrainingData, carried_recipe
from skestim.runtime.accelerator import has_float64
from skestim.runtime.devices import resolve_precision
from skestim.runtime.randomness import Purpose, derive, fork_rng, resolve_seed


@dataclass
class TrainedState:
    """Each call of ``train`` works on a new one, so that the last stays as it was.

    Attributes
    ----------
    model : Model
    progress : Progress
    built_from : dict
        The latest call's `lasting_arguments`, by which the next call detects changes. It is empty
        if there can be no next call.
    hooks, warm_start_report, checkpoint_dir, step_report
        The estimator's fitted attributes of these names.
    """

    model: Model
    progress: Progress
    built_from: dict[str, Any]
    hooks: list[Any]
    warm_start_report: dict[str, list[str]] | None = None
    checkpoint_dir: Path | None = None
    step_report: str | None = None

    def for_serving(self) -> "TrainedState":
        """Return one that has the model and its history, and cannot be trained on."""
        kept = ("seed", "step", "epoch", "history", "best_epoch")
        progress = Progress(**{name: getattr(self.progress, name) for name in kept})
        model = self.model
        if integrations.library_models(model.module):
            model = replace(model, module=copy_whole(model.module))
        for part in integrations.library_models(model.module):
            integrations.of(part).drop_training_aids(part)
        return TrainedState(model, progress, {}, [], step_report=self.step_report)


class Review(Protocol):
    """Sees a new model before it trains, and raises if the call was planned for another kind."""

    def of_traits(self, traits: Traits) -> None: ...

    def of_outputs(self, model: Model, probe: Probe) -> None: ...


def lasting_arguments(config: TrainConfig) -> dict[str, Any]:
    """Return what `TrainedState.built_from` is to hold after a call."""
    return {
        "module": config.module,
        "module_params": dict(config.module_params or {}),
        "warm_start_from": config.warm_start_from,
        "hooks": as_list(config.hooks),
        "losses": losses_in(config.head) if config.hooks else None,
        "random_state": config.random_state,
    }


def changed_arguments(config: TrainConfig, state: TrainedState) -> set[str]:
    """Return which of the `lasting_arguments` have changed. Raise if one must not change."""
    if not state.built_from:
        raise ValueError(
            "This model was saved with training_state=False, and cannot train on. To start from "
            "its weights, give it to a new estimator as warm_start_from."
        )
    now = lasting_arguments(config)
    changed = {name for name in now if not is_same(now[name], state.built_from.get(name))}
    fixed = ["module", "module_params"] + ["warm_start_from"] * (now["warm_start_from"] is not None)
    for name in changed.intersection(fixed):
        raise ValueError(
            f"{name} has changed, and a module that is already trained cannot follow. Fit afresh, "
            f"from its weights if you like."
        )
    return changed


def next_state(
    config: TrainConfig,
    last: TrainedState | None,
    source: Source,
    device: torch.device,
    replicas: Replicas,
    review: Review | None = None,
) -> TrainedState:
    """Build the model or bring it up to date, and make a `Progress` for this call."""
    arguments = lasting_arguments(config)
    changed = set(arguments) if last is None else changed_arguments(config, last)
    progress = Progress(seed=0) if last is None else last.progress.copy()
    if "random_state" in changed:
        progress.seed = replicas.first(resolve_seed(config.random_state))
    progress.begin_call(whole_epochs=config.epochs is not None)
    sample = _data_sample(
        config, source, progress, device, config.head if last is None else last.model.head
    )

    if last is None:
        state = _first_state(config, sample, progress, device)
        if review is not None:
            review.of_traits(state.model.traits)
    else:
        state = _copied_state(config, sample, progress, last)
    model = state.model
    _move_to_device(
        config, model, device, is_chosen=replicas.size > 1 or not is_auto(config.device)
    )
    if last is None and model.device.type != "meta":
        _suit_heads_to_module(config, model, sample, state.warm_start_report, review)

    if "hooks" in changed:
        state.hooks = copy_hooks(arguments["hooks"], model.head, config.module)
    elif last is not None and "losses" not in changed:
        keep_linked_losses(state.hooks, model.head, last.model.head)
    share_losses([*state.hooks, *as_list(config.call_hooks)], model.head, config.head)
    state.model = replace(model)  # Its losses may be other objects now.
    return state


def _data_sample(
    config: TrainConfig, source: Source, progress: Progress, device: torch.device, head: Head
) -> DataSample:
    """Look at the rows that the call begins with."""
    source.set_epoch(progress.epoch)
    with fork_rng(device, progress.order_seed(), python=config.seeds_python):
        shapes = source.label_shapes if config.label_shapes is None else config.label_shapes
        examples, all_labels = source.sample(), source.all_labels()
    if all_labels is None:
        return DataSample(checked_head(head).mask_missing(examples), source.complete, shapes)
    return DataSample(
        examples, source.complete, shapes, checked_head(head).mask_missing(all_labels)
    )


def _first_state(
    config: TrainConfig, sample: DataSample, progress: Progress, device: torch.device
) -> TrainedState:
    """Build a model, and give it the weights that it starts from."""
    model = _new_model(config, sample, device, progress.seed)
    _set_dtype(config, model)
    report = None if config.warm_start_from is None else _warm_start(config, model, sample, device)
    return TrainedState(model, progress, lasting_arguments(config), [], report)


def _copied_state(
    config: TrainConfig, sample: DataSample, progress: Progress, last: TrainedState
) -> TrainedState:
    """Copy the model of the last call, and prepare it for these rows."""
    module, hooks = copy_with_hooks(last.model, last.hooks)
    previous = in_units_of_training(replace(last.model, module=module)).head
    head = head_for(config.head, last.model.traits, sample.examples.labels)
    head = head.fit_labels(sample.of_labels(), previous)
    model = replace(last.model, module=module, head=head, input_dtypes=config.input_dtypes)
    _set_dtype(config, model)
    _adapt_module(config, model, sample)
    arguments = lasting_arguments(config)
    return replace(last, model=model, progress=progress, built_from=arguments, hooks=hooks)


def _set_dtype(config: TrainConfig, model: Model) -> None:
    dtype = resolve_precision(config.precision).weights
    if dtype is None and model.traits.is_pretrained and any(config.budget.values()):
        # It has come in the dtype of its file, and 16 bits would round most updates away.
        trained = [weight for weight in model.module.parameters() if weight.requires_grad]
        dtype = torch.float32 if any(weight.itemsize < 4 for weight in trained) else None
    if dtype is not None:
        if dtype == torch.float64 and not has_float64(model.device):
            move_module(model.module, torch.device("cpu"))
        model.module.to(dtype)


def _move_to_device(
    config: TrainConfig, model: Model, device: torch.device, *, is_chosen: bool
) -> None:
    """Move the module to its device, and with it any loss that learns."""
    move_module(model.module, suited_device(model, device, is_chosen=is_chosen))
    if model.trainable is not model.module:
        check_loss_is_separate(config.head, config.module)
        model.trainable.losses.to(model.device, model.dtype)


def _warm_start(
    config: TrainConfig, model: Model, sample: DataSample, device: torch.device
) -> dict[str, list[str]]:
    """Give a new module the weights of `warm_start_from`, and all else if that is an estimator."""
    if (core := core_of(config.warm_start_from)) is not None:
        make_room_for_buffers(model.module, core.module_)
    report = load_weights(model.module, config.warm_start_from, config.warm_start_skip)
    _adapt_module(config, model, sample)
    if core is None:
        return report
    built_from = core._trained().built_from or lasting_arguments(core._config())
    theirs = {name: built_from[name] for name in ("module", "module_params")}
    ours, untrained = lasting_arguments(config), None
    if not all(is_same(ours[name], value) for name, value in theirs.items()):
        untrained = core.module_  # If they do not suit these rows, all that differs is kept.
        with suppress(ValueError), fork_rng(device, 0, python=config.seeds_python):
            untrained = Model.build(
                theirs["module"], theirs["module_params"], config.head, sample, config.input_dtypes
            ).module.to(model.dtype)
    donor = Donor(core.module_, untrained, not isinstance(theirs["module"], torch.nn.Module))
    copy_other_state(model.module, donor, report["missing"] + report["reshaped"])
    return report


def _new_model(config: TrainConfig, sample: DataSample, device: torch.device, seed: int) -> Model:
    """Fit the head to the labels, and build a module that its recipe has initialised."""
    with fork_rng(device, derive(seed, Purpose.INITIALISATION), python=config.seeds_python):
        model = Model.build(
            config.builds, config.module_params, config.head, sample, config.input_dtypes
        )
        if not isinstance(config.builds, nn.Module) and _is_dense_in_memory(sample):
            with torch.no_grad():
                config.recipe.initialize(model.module, TrainingData(model.head, sample.examples))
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


def _adapt_module(config: TrainConfig, model: Model, sample: DataSample) -> None:
    """Show the recipe the rows that a module with trained weights is about to get."""
    if _is_dense_in_memory(sample):
        data = TrainingData(model.head, sample.examples, trains=any(config.budget.values()))
        with torch.no_grad():
            config.recipe.adapt(model.module, data)


def _is_dense_in_memory(sample: DataSample) -> bool:
    parts = leaves((sample.examples.features, sample.examples.labels))
    return sample.complete and all(isinstance(part, Dense) for part in parts)


def _suit_heads_to_module(
    config: TrainConfig,
    model: Model,
    sample: DataSample,
    report: dict[str, list[str]] | None,
    review: Review | None,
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
        probe = Probe(model, sample.examples, origin, has_own_step=has_own_step)
        model.head.suit_module(probe)
        if review is not None:
            review.of_outputs(model, probe)
