"""Write a run's checkpoints to a folder that it locks, and find the one to resume from."""

import json
import os
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from skestim.checks import check_count, listing
from skestim.core.config import TrainConfig
from skestim.core.identity import describe_run
from skestim.core.progress import Progress
from skestim.core.replicas import Replicas
from skestim.core.state import TrainedState
from skestim.inputs.source import Source
from skestim.model.model import Model
from skestim.model.modules import copy_weights, put_weights
from skestim.model.other_state import PlainState, plain_state, put_plain_state
from skestim.storage import FORMAT_VERSION, old_runs
from skestim.storage.checkpoint_files import (
    newest_first,
    read_runs,
    restore_checkpoint,
    whole_checkpoints,
    write_checkpoint,
)
from skestim.storage.files import write_whole


class Resumed(NamedTuple):
    """What a checkpoint holds beside the weights and the progress.

    Attributes
    ----------
    attributes : dict
        The plain state of the module and the losses.
    hooks : dict
        What hooks have frozen, and the states of their schedulers.
    has_same_setup : bool
        Whether its run had the same hooks for the start of training and of an epoch.
    scalings : dict
        The units that its run has trained each output in.
    """

    attributes: PlainState
    hooks: dict[str, Any]
    has_same_setup: bool
    scalings: dict[str, str]


class Checkpoints:
    """The checkpoints of one run. Close it to let go of the folder.

    Parameters
    ----------
    config : TrainConfig
    run : dict
        ``identity`` is all that must be the same for a checkpoint to belong to this run, and so is
        the ``code`` of each function, as compiled by this ``python``. The ``budget`` may change,
        but a run of the same length is preferred. ``fingerprint`` is equal only for runs that end
        with the same weights, and is `None` where that cannot be known.
    settings : dict
        The values that ``identity`` describes, to compare with runs of earlier formats.
    """

    def __init__(self, config: TrainConfig, run: dict[str, Any], settings: dict[str, Any]) -> None:
        model_dir, every = config.model_dir, config.checkpoint_steps
        if not isinstance(model_dir, str | os.PathLike) or "://" in str(model_dir):
            raise ValueError(f"model_dir must be the path of a folder, got {model_dir!r}.")
        self.root = Path(model_dir)
        self.every = None if every is None else check_count("checkpoint_steps", every)
        self.keep = check_count("keep_checkpoints", config.keep_checkpoints)
        self.folder: Path | None = None
        self.resumed: Resumed | None = None
        self._run: dict[str, Any] = {"version": FORMAT_VERSION, **run}
        self._settings, self._locks = settings, ExitStack()
        self._run_is_written = False

    def check_writable(self) -> None:
        """Make the folder, and raise now if the first checkpoint could not be written."""
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=self.root, buffering=0) as file:
                file.write(b"A full disk takes only empty files.")
        except OSError as error:
            raise OSError(
                error.errno,
                f"Cannot write checkpoints to model_dir={str(self.root)!r}: {error.strerror}",
            ) from error

    def close(self) -> None:
        self._locks.close()

    def claim(self, folder: Path) -> None:
        """Go on writing to `folder`, unless it is gone or another fit is at work there."""
        if folder.parent.resolve() == self.root.resolve() and folder.is_dir():
            with suppress(filelock.Timeout):
                self._locks.enter_context(filelock.FileLock(folder / ".lock", timeout=0))
                self.folder = folder

    def save(self, model: Model, progress: Progress, hooks: dict[str, Any]) -> None:
        try:
            if self.folder is None:
                self.root.mkdir(parents=True, exist_ok=True)
                self.claim(
                    Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=self.root))
                )
            assert self.folder is not None
            if not self._run_is_written:
                text = json.dumps(self._run | {"scalings": model.head.scalings()}, indent=1)
                write_whole(self.folder / "run.json", lambda file: file.write(text.encode()))
                self._run_is_written = True
            path = self.folder / f"step-{progress.step:09d}.pt"
            write_checkpoint(path, model.trainable, plain_state(model), hooks, progress)
        except (OSError, RuntimeError) as error:
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            raise OSError(
                f"Could not write a checkpoint in {self.root}: {cause}. If the disk is full, make "
                f"room. Earlier checkpoints are whole, and resume=True goes on from the newest."
            ) from error
        # Later ones are damaged files that a resumed run had to pass over.
        files = newest_first(self.folder)
        stale = files[: files.index(path)] + files[files.index(path) + self.keep :]
        for file in [*stale, *self.folder.glob(".*.partial")]:
            file.unlink()

    def resume(self, model: Model, *, exactly: bool) -> Progress | None:
        """Load the newest whole checkpoint of this run, and return its `Progress` or `None`.

        If the run must be `exactly` this one, others are passed over. If not, finding only other
        runs is an error.
        """
        runs, damaged = read_runs(self.root)
        if damaged and not (runs or exactly):
            raise ValueError(f"Cannot resume: {damaged[0] / 'run.json'} is damaged.")
        for folder in damaged:
            warnings.warn(
                f"{folder / 'run.json'} is damaged, so that run is passed over.", stacklevel=2
            )
        matching = self._same_fits(runs) if exactly else self._continuable(runs)
        for path, content in whole_checkpoints(matching):
            if (progress := _restored(path, content, model, may_skip=exactly)) is not None:
                self._continue_run(path, runs[path.parent], content)
                return progress
        if matching and not exactly:
            raise ValueError(
                f"Cannot resume: every checkpoint of this run in {self.root} is damaged."
            )
        return None

    def _continue_run(self, path: Path, run: dict[str, Any], content: dict[str, Any]) -> None:
        self.claim(path.parent)
        if run.get("python", self._run["python"]) != self._run["python"] and run.get("code"):
            warnings.warn(
                f"{path} was written with Python {run['python']}, so skestim cannot tell "
                f"whether your code has changed since.",
                stacklevel=2,
            )
        if not self._is_same_fit(run):
            self._run["fingerprint"] = None  # It is now part one fit and part another.
        has_same_setup = run.get("setup") == self._run["setup"]
        self.resumed = Resumed(
            content["attributes"], content["hooks"], has_same_setup, run["scalings"]
        )

    def _same_fits(self, runs: dict[Path, Any]) -> list[Path]:
        alike = {folder: run for folder, run in runs.items() if not self._differences(run)}
        same = [folder for folder, run in alike.items() if self._is_same_fit(run)]
        is_unknown = self._run["fingerprint"] is None
        doubtful = [f for f, run in alike.items() if is_unknown or run["version"] < 3]
        if doubtful and not same:
            reason = (
                "a generator or a random dataset cannot be compared with the data of"
                if is_unknown
                else "an earlier skestim has not recorded all of the hooks and settings of"
            )
            warnings.warn(
                f"resume='auto' starts afresh, since {reason} {doubtful[0]}. If that is this same "
                f"fit, pass resume=True.",
                stacklevel=2,
            )
        return same

    def _continuable(self, runs: dict[Path, Any]) -> list[Path]:
        alike = {folder: run for folder, run in runs.items() if not self._differences(run)}
        if runs and not alike:
            differences = min(map(self._differences, runs.values()), key=len)
            raise ValueError(
                f"Cannot resume: the checkpoints in {self.root} were made with other "
                f"{', '.join(differences)}. Use another model_dir, or resume='auto' to start "
                f"afresh in such a case, as the fits of a search must; warm_start_from takes just "
                f"weights."
            )
        matching = [folder for folder, run in alike.items() if not self._edits(run)]
        if alike and not matching:
            folder = min(alike, key=lambda folder: len(self._edits(alike[folder])))
            raise ValueError(
                f"Cannot resume: the code of {listing(self._edits(alike[folder]))} has changed "
                f"since {folder} was written. Use resume='auto' to start afresh, or "
                f"warm_start_from to take just the weights. If the edit leaves their meaning as it "
                f'was, delete the entry "code" from that folder\'s run.json.'
            )
        budget = self._run["budget"]
        return sorted(
            matching, key=lambda f: (not self._is_same_fit(runs[f]), runs[f]["budget"] != budget)
        )

    def _is_same_fit(self, run: dict[str, Any]) -> bool:
        fingerprint = self._run["fingerprint"]
        return fingerprint is not None and run.get("fingerprint") == fingerprint

    def _differences(self, run: dict[str, Any]) -> list[str]:
        current, stored = self._run["identity"], run["identity"]
        if run["version"] < 3:
            names = old_runs.differences(run, self._settings, current[old_runs.MODEL])
        else:  # A setting that the run lacks is from a later release, so it was left unset.
            names = [n for n in stored | current if current.get(n, "None") != stored.get(n, "None")]
        # A run goes on in its own units, unless the user has now asked for certain ones.
        has_fixed_units = run["scalings"].keys() - self._run["scalings"].keys()
        return [*names, "scale_target"] if has_fixed_units else names

    def _edits(self, run: dict[str, Any]) -> list[str]:
        stored = run.get("code", {}) if run.get("python") == self._run["python"] else {}
        return [name for name, code in self._run["code"].items() if stored.get(name, code) != code]


def _restored(
    path: Path, content: dict[str, Any], model: Model, *, may_skip: bool
) -> Progress | None:
    """Load a checkpoint's weights and return its `Progress`, or `None` if it is skipped."""
    before = copy_weights(model.trainable)
    try:
        progress: Progress = restore_checkpoint(content, model.trainable)
    except RuntimeError as error:
        put_weights(model.trainable, before)
        reason = (
            f"Cannot resume from {path}: the module's weights have changed their names or shapes "
            f"during that fit, as pruning does. Build the module as it is to be trained."
        )
        if not may_skip:
            raise ValueError(reason) from error
        warnings.warn(reason, stacklevel=2)
        return None
    return progress


@contextmanager
def open_checkpoints(
    config: TrainConfig,
    state: TrainedState,
    sources: tuple[Source, Source | None],
    replicas: Replicas,
    last_folder: Path | None,
) -> Iterator[Checkpoints]:
    """Open the checkpoints. Only rank 0 reads and writes them, so no shared disk is needed."""
    checkpoints = Checkpoints(config, *describe_run(config, state, *sources))
    if not replicas.rank:
        checkpoints.check_writable()
    with closing(checkpoints):
        progress: Progress | None = None
        if config.resume:
            if not replicas.rank:
                progress = checkpoints.resume(state.model, exactly=config.resume == "auto")
            progress = replicas.first(progress)
        if progress is not None:
            _check_not_overrun(config, progress)
            state.progress = progress
            checkpoints.resumed = Resumed._make(replicas.first(list(checkpoints.resumed or ())))
            state.model.head.use_scalings(checkpoints.resumed.scalings)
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
