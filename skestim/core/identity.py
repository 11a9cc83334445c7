"""Tell which fit this is, for its checkpoints and for its other processes."""

import sys
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from typing import Any

import torch
from torch import nn

from skestim.checks import is_same
from skestim.core.config import STEP_SETTINGS, TrainConfig
from skestim.core.state import TrainedState
from skestim.hooks.protocol import as_list, interfering, setting_up
from skestim.inputs.source import Identity, Source
from skestim.model.warm_start import core_of, weights_of
from skestim.objects.references import holds_foreign_code
from skestim.objects.sameness import Fingerprint, describe, describe_layers
from skestim.objects.user_code import is_ours
from skestim.recipe import Recipe, recipe_of
from skestim.runtime.randomness import fork_rng
from skestim.storage.old_runs import MODEL
from skestim.storage.schema import kind_of

# The arguments that do not decide where a fit ends up, or that are compared in another way.
_BESIDE_THE_FIT = {
    *("model_dir", "checkpoint_steps", "keep_checkpoints", "resume", "verbose", "metrics"),
    *("device", "distributed", "compile", "random_state", "warm_start_from", "hooks", "call_hooks"),
    *("reads_users_data", "builds"),
}


def process_identity(
    config: TrainConfig, state: TrainedState, source: Source, validation: Source | None
) -> dict[str, Any]:
    """Describe what all the processes of one fit must agree on."""
    data = _data(config, source, validation, lambda each: each.fingerprint())
    settings = _settings(config, state) | {"scale_target": state.model.head.scalings()}
    return _identity(config, data | settings)


def _data(
    config: TrainConfig,
    source: Source,
    validation: Source | None,
    described: Callable[[Source], Identity],
) -> Identity:
    with fork_rng(torch.device("cpu"), 0, python=config.seeds_python):  # A dataset may draw.
        return {
            **described(source),
            "validation data": validation and described(validation)["data"],
        }


def _settings(config: TrainConfig, state: TrainedState) -> dict[str, Any]:
    """Return what, beside the data, makes a fit this fit. The names are stored with checkpoints."""
    donor = config.warm_start_from
    return {
        "input_dtypes": config.input_dtypes,
        MODEL: (state.model.module, config.module_params),
        "recipe": _recipe_settings(config.recipe, state.model.module),
        "warm_start_from": None if donor is None else weights_of(donor),
        "head or loss": config.head,
        "precision": [state.model.dtype, config.autocast_dtype],
        "random_state": None if config.random_state is None else state.progress.seed,
        **{name: getattr(config, name) for name in ("patience", "monitor", *STEP_SETTINGS)},
    }


def _recipe_settings(recipe: Recipe, module: nn.Module) -> list[Any] | None:
    """Return what the user has set in a recipe. The built-in ones may change with a release."""
    usual = recipe_of(type(module)) if is_ours(type(module)) else Recipe()
    changed = {k: v for k, v in vars(recipe).items() if not is_same(v, getattr(usual, k, None))}
    return [type(recipe), changed] if changed or type(recipe) is not type(usual) else None


def _identity(config: TrainConfig, settings: dict[str, Any]) -> dict[str, Any]:
    """Describe each setting as text, and the module by its kind, arguments and shapes."""
    module, params = settings[MODEL]
    kind, weights = kind_of(type(module)), module.state_dict()
    by_position = dict(enumerate(config.builds.args)) if isinstance(config.builds, partial) else {}
    by_name = {**getattr(config.builds, "keywords", {}), **(params or {})}
    model = {
        "kind": type(module).__name__ if kind is None else kind.name,
        "arguments": describe(by_position | by_name),
        "shapes": describe({name: getattr(x, "shape", ()) for name, x in weights.items()}),
        # An instance or a factory of the user's has arguments that skestim never sees.
        "layers": None if is_ours(config.builds) else describe_layers(module),
    }
    return {name: model if name == MODEL else describe(value) for name, value in settings.items()}


def describe_run(
    config: TrainConfig, state: TrainedState, source: Source, validation: Source | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the content of ``run.json``, and the values that its ``identity`` describes."""
    data = _data(config, source, validation, lambda each: each.identity())
    settings = data | _settings(config, state)
    fit = Fingerprint([state.model.module, _arguments(config)], without_weights=state.model.module)
    hooks = interfering([*state.hooks, *as_list(config.call_hooks)])
    fingerprint = None
    if _is_known(data["data"]) and (validation is None or _is_known(data["validation data"])):
        # Encoding can make different tables alike, and a stream is known by only some of its rows.
        as_given = [describe(source.encoding), source.origin, validation and validation.origin]
        # A hook may go by a metric in the history. One that is given by name cannot be edited.
        metrics = config.metrics if hooks and holds_foreign_code(config.metrics) else None
        start = _starting_point(config, state)
        fingerprint = Fingerprint([fit.digest, hooks, metrics, start, as_given]).digest
    run = {
        "identity": _identity(config, settings),
        "budget": describe(config.budget),
        "scalings": state.model.head.scalings(),
        "python": "{}.{}".format(*sys.version_info),
        "code": fit.code,
        "setup": Fingerprint(setting_up(hooks)).digest,
        "fingerprint": fingerprint,
    }
    return run, settings


def _arguments(config: TrainConfig) -> dict[str, Any]:
    """Return the arguments that decide where the fit ends up."""
    names = sorted({field.name for field in fields(config)} - _BESIDE_THE_FIT)
    if config.monitor != "loss":
        names.append("metrics")  # It may name one of them.
    return {name: x for name in [*names, "recipe"] if (x := getattr(config, name)) is not None}


def _starting_point(config: TrainConfig, state: TrainedState) -> list[Any]:
    # An unseeded fit draws new weights each time. Any that it is given are among its arguments.
    module, is_drawn = state.model.module, config.random_state is None and not state.progress.step
    weights = None if is_drawn else [module.state_dict(), dict(module.named_buffers())]
    return [state.progress.step, weights, getattr(core_of(config.warm_start_from), "module_", None)]


def _is_known(data: Any) -> bool:
    """Tell whether a source could identify its rows. A generator or a random dataset cannot."""
    return data is not None and not (isinstance(data, list) and None in data)
