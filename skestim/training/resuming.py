"""Tell which fit this is, and find its checkpoints."""

import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import torch

from skestim.distributed.replicas import Replicas
from skestim.hooks.checkpoints import Checkpoints
from skestim.inputs.source import Source
from skestim.model.warm_start import weights_of
from skestim.runtime.randomness import fork_rng
from skestim.training.config import STEP_SETTINGS, TrainConfig
from skestim.training.identity import described, described_module
from skestim.training.progress import Progress
from skestim.training.state import TrainedState


def fit_identity(
    config: TrainConfig, state: TrainedState, source: Source, validation: Source | None, method: str
) -> dict[str, str]:
    """Describe all that makes a fit this fit. Each source describes itself by its `method`."""
    donor = None if config.warm_start_from is None else weights_of(config.warm_start_from)
    with fork_rng(torch.device("cpu"), 0):  # A dataset may draw random numbers.
        data = getattr(source, method)()
        validation_data = validation and getattr(validation, method)()["data"]
    # The names are stored with checkpoints.
    identity = {
        **data,
        "validation data": validation_data,
        "input_dtypes": config.input_dtypes,
        "model (module or its parameters)": [
            described_module(state.model.module),
            config.module_params,
        ],
        "warm_start_from": zlib.crc32(described(donor).encode()),
        "head or loss": config.head,
        "precision": [state.model.dtype, config.autocast_dtype],
        "random_state": None if config.random_state is None else state.progress.seed,
        **{name: getattr(config, name) for name in ("patience", "monitor", *STEP_SETTINGS)},
    }
    return {name: described(value) for name, value in identity.items()}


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
    checkpoints = Checkpoints(config.model_dir, identity, described(config.budget), every, keep)
    with closing(checkpoints):
        progress: Progress | None = None
        if config.resume:
            if not replicas.rank:
                among_others = config.resume == "auto"
                progress = checkpoints.resume(state.model.module, among_others=among_others)
            progress = replicas.first(progress)
        if progress is not None:
            _check_not_overrun(config, progress)
            state.progress = progress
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
