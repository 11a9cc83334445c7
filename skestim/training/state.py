"""What a trained core holds, and how a call of ``train`` gets it ready."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from skestim.checks import is_auto, is_same
from skestim.heads.base import Survey
from skestim.inputs.source import Source
from skestim.runtime.accelerator import has_float64
from skestim.storage import storable
from skestim.training.devices import suited_device
from skestim.training.distributed.replicas import Replicas
from skestim.training.hooks import as_list, copied
from skestim.training.model import Model
from skestim.training.modules import copy_weights, put_weights
from skestim.training.precision import resolve_precision
from skestim.training.progress import Progress
from skestim.training.randomness import Purpose, borrowed_generators, derive, resolve_seed
from skestim.training.warm_start import load_weights, unfrozen


@storable
@dataclass
class TrainedState:
    """Each call of ``train`` works on a new one, which shares only the module with the last.

    Attributes
    ----------
    model : Model
    progress : Progress
    built_from : dict
        The arguments of the latest call that cannot simply change.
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


def lasting_arguments(estimator: Any) -> dict[str, Any]:
    """Return what `TrainedState.built_from` is to hold after a call."""
    return {
        "module": estimator.module,
        "module_params": dict(estimator.module_params or {}),
        "warm_start_from": estimator.warm_start_from,
        "hooks": as_list(estimator.hooks),
        "random_state": estimator.random_state,
    }


def changed_arguments(estimator: Any, state: TrainedState) -> set[str]:
    """Return which of the `lasting_arguments` have changed. Some of them must not."""
    now = lasting_arguments(estimator)
    changed = {name for name in now if not is_same(now[name], state.built_from[name])}
    fixed = ["module", "module_params"] + ["warm_start_from"] * (now["warm_start_from"] is not None)
    for name in changed.intersection(fixed):
        raise ValueError(
            f"{name} has changed, and a module that is already trained cannot follow. Fit afresh, "
            f"from its weights if you like."
        )
    return changed


def next_state(
    estimator: Any,
    last: TrainedState | None,
    source: Source,
    device: torch.device,
    replicas: Replicas,
    *,
    whole_epochs: bool,
) -> TrainedState:
    """Build the model or bring it up to date, and make a `Progress` for this call."""
    dtype, arguments = resolve_precision(estimator.precision).weights, lasting_arguments(estimator)
    changed = set(arguments) if last is None else changed_arguments(estimator, last)
    progress = Progress(seed=0) if last is None else last.progress.copy()
    if "random_state" in changed:
        progress.seed = replicas.first(resolve_seed(estimator.random_state))
    progress.begin_call(whole_epochs=whole_epochs)
    with borrowed_generators(device, progress.order_seed()):
        shapes = source.label_shapes if estimator.label_shapes is None else estimator.label_shapes
        survey = Survey(source.sample(), source.complete, shapes)

    if last is None:
        model = _new_model(estimator, survey, device, progress.seed)
        state = TrainedState(model, progress, arguments, [])
    else:
        head = estimator.head._fitted(survey, last.model.head)
        model = replace(last.model, head=head, input_dtypes=estimator.input_dtypes)
        state = replace(last, model=model, progress=progress, built_from=arguments)
    if dtype is not None:
        if dtype == torch.float64 and not has_float64(model.device):
            model.module.cpu()
        model.module.to(dtype)
    is_chosen = replicas.size > 1 or not is_auto(estimator.device)
    model.module.to(suited_device(model, device, is_chosen=is_chosen))
    if last is None and estimator.warm_start_from is not None:
        state.warm_start_report = load_weights(
            model.module, estimator.warm_start_from, estimator.warm_start_skip
        )
    if "hooks" in changed:
        state.hooks = copied(arguments["hooks"])
    return state


def _new_model(estimator: Any, survey: Survey, device: torch.device, seed: int) -> Model:
    with borrowed_generators(device, derive(seed, Purpose.INITIALISATION)):
        model = Model.build(
            estimator.module,
            estimator.module_params,
            estimator.head,
            survey,
            estimator.input_dtypes,
        )
    donor = unfrozen(estimator.warm_start_from)
    donor = getattr(donor, "estimator_", donor)
    if hasattr(donor, "head_"):
        model.head._follow(donor.head_)
    return model


@contextmanager
def all_or_nothing(estimator: Any) -> Iterator[None]:
    """After an error, put an estimator's attributes and weights back. Ctrl-C keeps its steps."""
    attributes, last = dict(vars(estimator)), vars(estimator).get("_state")
    if last is not None:
        model = last.model
        weights, place = copy_weights(model.module), (model.device, model.dtype)
    try:
        yield
    except BaseException as error:
        first_step = 0 if last is None else last.progress.step
        has_stepped = getattr(estimator, "global_step_", 0) > first_step
        if not (isinstance(error, KeyboardInterrupt) and has_stepped):
            estimator.__dict__ = attributes
            if last is not None:
                if (model.device, model.dtype) != place:
                    model.module.to(*place)
                put_weights(model.module, weights)
        raise
