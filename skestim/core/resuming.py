"""Tell which fit this is, and find its checkpoints."""

import sys
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch

from skestim.core.config import STEP_SETTINGS, TrainConfig
from skestim.core.identity import described, described_module
from skestim.core.progress import Progress
from skestim.core.replicas import Replicas
from skestim.core.state import TrainedState
from skestim.hooks.checkpoints import Checkpoints, Resumed
from skestim.hooks.protocol import as_list, interfering, setting_up
from skestim.inputs.source import Source
from skestim.model.other_state import put_plain_state
from skestim.model.warm_start import core_of, weights_of
from skestim.objects.fingerprint import Fingerprint
from skestim.objects.references import holds_foreign_code
from skestim.runtime.randomness import fork_rng

# The arguments that do not decide where a fit ends up, or that are described in another way.
_BESIDE_THE_FIT = {
    *("model_dir", "checkpoint_steps", "keep_checkpoints", "resume", "verbose", "metrics"),
    *("device", "distributed", "compile", "random_state", "warm_start_from", "hooks", "call_hooks"),
    *("reads_users_data", "builds"),
}
_DATA_AS_GIVEN, _SCALING = "data as given", "scale_target"


def fit_identity(
    config: TrainConfig, state: TrainedState, source: Source, validation: Source | None, method: str
) -> dict[str, str]:
    """Describe all that makes a fit this fit. Each source describes itself by its `method`."""
    donor = None if config.warm_start_from is None else weights_of(config.warm_start_from)
    with fork_rng(torch.device("cpu"), 0, python=config.seeds_python):  # A dataset may draw.
        data = getattr(source, method)()
        validation_data = validation and getattr(validation, method)()["data"]
    as_given, sources = None, [source, validation]
    is_known = _is_known(data["data"]) and (validation is None or _is_known(validation_data))
    if method == "identity" and is_known:
        # Encoding can make different tables alike, and a stream is known by only some of its rows.
        encoding = described(getattr(source, "encoding", None))
        as_given = Fingerprint([encoding, [getattr(s, "input_fn", None) for s in sources]]).digest
    # The names are stored with checkpoints.
    identity = {
        **data,
        _DATA_AS_GIVEN: as_given,
        "validation data": validation_data,
        "input_dtypes": config.input_dtypes,
        "model (module or its parameters)": [
            described_module(state.model.module),
            config.module_params,
        ],
        "warm_start_from": zlib.crc32(described(donor).encode()),
        "head or loss": config.head,
        _SCALING: _rescaled(state) or None,
        "precision": [state.model.dtype, config.autocast_dtype],
        "random_state": None if config.random_state is None else state.progress.seed,
        **{name: getattr(config, name) for name in ("patience", "monitor", *STEP_SETTINGS)},
    }
    return {name: described(value) for name, value in identity.items()}


def _rescaled(state: TrainedState) -> dict[Any, Any]:
    """Return the heads whose module has made ``scale_target="auto"`` depart from the usual."""
    names, heads = state.model.head.scalings(), state.model.head.output_heads()
    usual = {k: "standardised" if getattr(h, "scale", 0) else "none" for k, h in heads.items()}
    return {k: names[str(k)] for k in heads if names.get(str(k), usual[k]) != usual[k]}


def _is_known(data: Any) -> bool:
    """Tell whether a source could identify its rows. A generator or a random dataset cannot."""
    return data is not None and not (isinstance(data, list) and None in data)


def _describe_run(
    config: TrainConfig, state: TrainedState, identity: dict[str, str]
) -> dict[str, Any]:
    """Return the content of ``run.json``, which `Checkpoints` explains."""
    module, identity = state.model.module, dict(identity)
    data = identity.pop(_DATA_AS_GIVEN)
    arguments = {
        field.name: getattr(config, field.name)
        for field in fields(config)
        if field.name not in _BESIDE_THE_FIT
    }
    if config.monitor != "loss":
        arguments["metrics"] = config.metrics  # It may name one of them.
    arguments = {name: value for name, value in arguments.items() if value is not None}
    fit = Fingerprint([module, arguments], without_weights=module)
    hooks = interfering([*state.hooks, *as_list(config.call_hooks)])
    # A hook may go by a metric in the history. One that is given by name cannot be edited.
    metrics = config.metrics if hooks and holds_foreign_code(config.metrics) else None
    # An unseeded fit draws new weights each time. Any that it is given are among its arguments.
    is_drawn = config.random_state is None and not state.progress.step
    weights = None if is_drawn else [module.state_dict(), dict(module.named_buffers())]
    donor = getattr(core_of(config.warm_start_from), "module_", None)
    start = [state.progress.step, weights, donor]
    whole = Fingerprint([fit.digest, hooks, metrics, start, data])
    return {
        "identity": identity,
        "budget": described(config.budget),
        "python": "{}.{}".format(*sys.version_info),
        "code": fit.code,
        "setup": Fingerprint(setting_up(hooks)).digest,
        "fingerprint": None if data == described(None) else whole.digest,
    }


@contextmanager
def open_checkpoints(
    config: TrainConfig,
    state: TrainedState,
    identity: dict[str, str],
    replicas: Replicas,
    last_folder: Path | None,
) -> Iterator[Checkpoints]:
    """Open the checkpoints. Only rank 0 reads and writes them, so no shared disk is needed."""
    every, keep = config.checkpoint_steps, config.keep_checkpoints
    checkpoints = Checkpoints(config.model_dir, _describe_run(config, state, identity), every, keep)
    if not replicas.rank:
        checkpoints.check_writable()
    with closing(checkpoints):
        progress: Progress | None = None
        if config.resume:
            # Format 1 scaled targets by the loss alone. Such a run goes on in its own units.
            may_be_old = config.resume != "auto" and bool(_rescaled(state))
            if may_be_old and replicas.first(not replicas.rank and checkpoints.waive(_SCALING)):
                state.model.head.use_scalings({})
            if not replicas.rank:
                progress = checkpoints.resume(state.model, exactly=config.resume == "auto")
            progress = replicas.first(progress)
        if progress is not None:
            _check_not_overrun(config, progress)
            state.progress = progress
            checkpoints.resumed = Resumed._make(replicas.first(list(checkpoints.resumed or ())))
            put_plain_state(state.model, checkpoints.resumed.attributes)
        elif last_folder is not None and not replicas.rank:
            checkpoints.claim(last_folder)
        try:
            yield checkpoints
        finally:
            state.checkpoint_dir = checkpoints.folder or state.checkpoint_dir
        state.checkpoint_dir = replicas.first(state.checkpoint_dir)


def _check_not_overrun(config: TrainConfig, progress: Progress) -> None:
    """Refuse to resume a run that is already past the end of this call's budget."""
    n_steps, first = config.n_steps(progress.call["step"]), progress.call
    n_epochs = progress.epoch + bool(progress.open_epoch) - first["epoch"]
    if (n_steps is not None and progress.step - first["step"] > n_steps) or (
        config.epochs is not None and n_epochs > config.epochs
    ):
        raise ValueError(
            f"Cannot resume: the newest checkpoint is from step {progress.step}, in epoch "
            f"{n_epochs}, which is past the end of this run."
        )
