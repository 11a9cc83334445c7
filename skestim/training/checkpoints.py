"""Write checkpoints, and find the one to resume from.

Each run has a folder of its own in ``model_dir``, which it locks while it writes there:

    model_dir/20260101-120000-k3j2h1/run.json         what was trained on what, and how
                                     step-000000500.pt
"""

import json
import tempfile
import time
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import filelock
import torch
from torch import nn

from skestim.checks import check_count
from skestim.files import write_whole
from skestim.storage import FORMAT_VERSION
from skestim.training.identity import described
from skestim.training.progress import Progress


class Checkpoints:
    """The checkpoints of one run. Close it to let go of the folder.

    Parameters
    ----------
    model_dir : path
    identity : dict
        All that must be the same for a checkpoint to belong to this run.
    budget : dict
        How long the run is. That may change, but a run of the same length is preferred.
    every : int or None
        The steps between checkpoints; `None` for one after each epoch.
    keep : int
    """

    def __init__(
        self, model_dir: Any, identity: dict[str, Any], budget: Any, every: Any, keep: Any
    ) -> None:
        self.root = Path(model_dir)
        self.every = None if every is None else check_count("checkpoint_steps", every)
        self.keep = check_count("keep_checkpoints", keep)
        self.folder: Path | None = None
        self._run: dict[str, Any] = {
            "version": FORMAT_VERSION,
            "identity": {name: described(value) for name, value in identity.items()},
            "budget": described(budget),
        }
        self._locks = ExitStack()
        self._run_is_written = False

    def close(self) -> None:
        self._locks.close()

    def claim(self, folder: Path) -> None:
        """Go on writing to `folder`, unless it is gone or another fit is at work there."""
        if folder.parent.resolve() == self.root.resolve() and folder.is_dir():
            try:
                self._locks.enter_context(filelock.FileLock(folder / ".lock", timeout=0))
                self.folder = folder
            except filelock.Timeout:
                pass

    def save(self, module: nn.Module, progress: Progress) -> None:
        content = {"version": FORMAT_VERSION, "module": module.state_dict(), **vars(progress)}
        # A hook may have added numpy values, with which the file could not be read safely.
        content["history"] = json.loads(json.dumps(progress.history, default=_plain))
        try:
            if self.folder is None:
                self.root.mkdir(parents=True, exist_ok=True)
                self.claim(
                    Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=self.root))
                )
            assert self.folder is not None
            if not self._run_is_written:
                write_whole(
                    self.folder / "run.json",
                    lambda f: f.write(json.dumps(self._run, indent=1).encode()),
                )
                self._run_is_written = True
            path = self.folder / f"step-{progress.step:09d}.pt"
            write_whole(path, lambda file: torch.save(content, file))
        except (OSError, RuntimeError) as error:
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            raise OSError(
                f"Could not write a checkpoint in {self.root}: {cause}. If the disk is full, make "
                f"room. Earlier checkpoints are whole, and resume=True goes on from the newest."
            ) from error
        # Later ones are damaged files that a resumed run had to pass over.
        files = _newest_first(self.folder)
        stale = files[: files.index(path)] + files[files.index(path) + self.keep :]
        for file in [*stale, *self.folder.glob(".*.partial")]:
            file.unlink()

    def resume(self, module: nn.Module, *, among_others: bool) -> Progress | None:
        """Load the newest whole checkpoint of this run, if there is one.

        To find only those of other runs is an error, unless this run is one `among_others`.
        """
        runs = {folder: _read_run(folder) for folder in _run_folders(self.root)}
        ours = [folder for folder, run in runs.items() if not self._differences(run)]
        if runs and not ours and not among_others:
            differences = min(map(self._differences, runs.values()), key=len)
            raise ValueError(
                f"Cannot resume: the checkpoints in {self.root} were made with other "
                f"{', '.join(differences)}. Use another model_dir, or resume='auto' to start "
                f"afresh in such a case, as the fits of a search must; warm_start_from takes just "
                f"weights."
            )
        ours.sort(key=lambda folder: runs[folder]["budget"] != self._run["budget"])
        for path, content in _whole_checkpoints(ours):
            del content["version"]
            module.load_state_dict(content.pop("module"))
            self.claim(path.parent)
            return Progress(**content)
        if ours:
            raise ValueError(
                f"Cannot resume: every checkpoint of this run in {self.root} is damaged."
            )
        return None

    def _differences(self, run: dict[str, Any]) -> list[str]:
        ours, theirs = self._run["identity"], run["identity"]
        # What a run does not name was added by a later release, and cannot have been set in it.
        return [name for name in theirs if ours.get(name) != theirs[name]]


def read_checkpoint(path: Path) -> Any:
    """Load a file of tensors and plain values, which runs no code, after checking its checksums."""
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:
                raise zipfile.BadZipFile("a checksum is wrong")
        content = torch.load(path, map_location="cpu", weights_only=True)
    except FileNotFoundError:
        raise
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise DamagedCheckpointError(
            f"{path} is damaged, or is not a checkpoint: {reason}"
        ) from error
    if isinstance(content, dict) and isinstance(version := content.get("version"), int):  # noqa: SIM102
        if version > FORMAT_VERSION:
            raise ValueError(f"{path} has format version {version}. Upgrade skestim to read it.")
    return content


class DamagedCheckpointError(ValueError):
    """A file cannot be read as a checkpoint."""


def newest_checkpoint(folder: Path) -> Any:
    """Load the newest whole checkpoint of a run's folder, or of a ``model_dir`` with one run."""
    folders = [folder] if _newest_first(folder) else _run_folders(folder)
    if len(folders) > 1:
        raise ValueError(f"{folder} holds {len(folders)} runs. Name the folder of one of them.")
    for _, content in _whole_checkpoints(folders):
        return content
    raise FileNotFoundError(f"There is no whole checkpoint in {folder}.")


def _whole_checkpoints(folders: list[Path]) -> Iterator[tuple[Path, Any]]:
    for path in (path for folder in folders for path in _newest_first(folder)):
        try:
            yield path, read_checkpoint(path)
        except DamagedCheckpointError as error:
            warnings.warn(f"{error}. Trying the one before it.", stacklevel=2)
        except FileNotFoundError:  # A fit that is still running has just replaced it.
            continue


def _newest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob("step-*.pt"), key=lambda path: (len(path.name), path.name))[::-1]


def _run_folders(root: Path) -> list[Path]:
    """Return the folders that have checkpoints, the one written last first."""
    folders = [run.parent for run in root.glob("*/run.json") if _newest_first(run.parent)]
    return sorted(folders, key=lambda folder: folder.stat().st_mtime_ns, reverse=True)


def _read_run(folder: Path) -> Any:
    try:
        return json.loads((folder / "run.json").read_text())
    except ValueError as error:
        raise ValueError(f"Cannot resume: {folder / 'run.json'} is damaged.") from error


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else repr(value)
