"""Read and write the files of checkpoints.

Each run has a folder of its own in ``model_dir``:

    model_dir/20260101-120000-k3j2h1/run.json         what was trained on what, and how
                                     step-000000500.pt
"""

import json
import os
import traceback
import warnings
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any, Self

import torch
from torch import nn

from skestim.storage import old_runs, upgrades
from skestim.storage.files import write_whole
from skestim.storage.model_file import is_plain_file
from skestim.storage.schema import (
    BY_NAME,
    FORMAT_VERSION,
    check_version,
    kind_named,
    kind_of,
    put_together,
    take_apart,
)

_BESIDE_PROGRESS = ("version", "module", "attributes", "hooks")


def write_checkpoint(
    path: Path, module: nn.Module, attributes: Any, hooks: Any, progress: Any
) -> None:
    """Write a module's weights and plain `attributes`, and all else that training remembers."""
    fields = take_apart(type(progress), vars(progress))["fields"]
    # A hook may have added numpy values, with which the file could not be read safely.
    fields["history"] = json.loads(json.dumps(fields["history"], default=_plain))
    content = {"version": FORMAT_VERSION, "module": module.state_dict()}
    content |= {"attributes": attributes, "hooks": hooks}
    write_whole(path, partial(_save, content | fields))


def _save(content: dict[str, Any], file: IO[bytes]) -> None:
    try:
        torch.save(content, file)
    except BaseException as error:
        # torch's writer ends its archive when it is freed, and aborts Python if the file is closed
        # by then. So the traceback must not keep it.
        traceback.clear_frames(error.__traceback__)
        raise


def restore_checkpoint(content: dict[str, Any], module: nn.Module) -> Any:
    """Put a checkpoint's weights into `module`, and return its `Progress`."""
    module.load_state_dict(content["module"])
    progress = object.__new__(kind_named("progress").resolve())
    fields = {name: value for name, value in content.items() if name not in _BESIDE_PROGRESS}
    put_together(progress, {"fields": fields})
    return progress


def read_checkpoint(path: Path) -> Any:
    """Load a file of ``torch.save``, after checking its checksums. This runs none of its code."""
    with open(path, "rb") as file:
        if is_plain_file(file.read(32)):
            raise ValueError(f"{path} is a saved model, not a checkpoint. Pass skestim.load(path).")
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:
                raise zipfile.BadZipFile("a checksum is wrong")
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        stand_ins = [(type("Unread", (_Unread,), {}), name) for name in names]
        with torch.serialization.safe_globals([*stand_ins]):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except FileNotFoundError:
        raise
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise DamagedCheckpointError(
            f"{path} is damaged, or is not a checkpoint: {reason}"
        ) from error
    if isinstance(content, _Unread):
        raise DamagedCheckpointError(
            f"{path} is not a checkpoint, but a pickle of a whole object. If you trust it, open it "
            f"with torch.load(path, weights_only=False)."
        )
    if isinstance(content, dict) and "module" in content:  # Others have versions of their own.
        check_version(content.get("version"), str(path))
        if "open_epoch" in content and content["version"] == 1:
            upgrades.upgrade_progress(content)
        if "open_epoch" in content and content["version"] < 3:
            content |= {"attributes": {}, "hooks": {"requires_grad": {}, "schedulers": {}}}
    return content


class _Unread:
    """Stands in for an object that others keep beside their weights, such as their settings."""

    def __new__(cls, *arguments: object) -> Self:
        return super().__new__(cls)

    def __setstate__(self, state: object) -> None:
        pass


class DamagedCheckpointError(ValueError):
    """A file cannot be read as a checkpoint."""


def newest_checkpoint(folder: Path) -> Any:
    """Load the newest whole checkpoint of a run's folder, or of a ``model_dir`` with one run."""
    folders = [folder] if newest_first(folder) else run_folders(folder)
    if len(folders) > 1:
        raise ValueError(f"{folder} holds {len(folders)} runs. Name the folder of one of them.")
    for _, content in whole_checkpoints(folders):
        return content
    raise FileNotFoundError(f"There is no whole checkpoint in {folder}.")


def whole_checkpoints(folders: list[Path]) -> Iterator[tuple[Path, Any]]:
    """Yield the checkpoints that can be read, each folder's newest first."""
    for path in (path for folder in folders for path in newest_first(folder)):
        try:
            content = read_checkpoint(path)
            if not (isinstance(content, dict) and "module" in content):
                raise DamagedCheckpointError(f"{path} is not a checkpoint")
            yield path, content
        except (DamagedCheckpointError, PermissionError) as error:
            warnings.warn(f"{error}. Trying the one before it.", stacklevel=2)
        except FileNotFoundError:  # A fit that is still running has just replaced it.
            continue


def newest_first(folder: Path) -> list[Path]:
    """Return the paths of a run's checkpoints."""
    return sorted(folder.glob("step-*.pt"), key=lambda path: (len(path.name), path.name))[::-1]


def run_folders(root: Path) -> list[Path]:
    """Return the folders that have checkpoints, the one written last first."""
    folders = [run.parent for run in root.glob("*/run.json") if newest_first(run.parent)]
    return sorted(folders, key=lambda folder: folder.stat().st_mtime_ns, reverse=True)


def read_runs(root: Path) -> tuple[dict[Path, Any], list[Path]]:
    """Return the description of each run by its folder, and the folders in which it is damaged."""
    runs, damaged = {}, []
    for folder in run_folders(root):
        try:
            run = json.loads((folder / "run.json").read_bytes())
        except (OSError, ValueError):
            run = None
        match run:
            case {"version": int(), "identity": dict(), "budget": _}:
                if run["version"] < 3:
                    old_runs.upgrade(run)
                runs[folder] = run
            case _:
                damaged.append(folder)
    return runs, damaged


def stored_modules(model_dir: str | os.PathLike[str]) -> set[str | None]:
    """Return the kind of each run's module, or `None` for one that is not skestim's."""
    runs = read_runs(Path(model_dir))[0].values()
    kinds = [run["identity"].get(old_runs.MODEL, {}).get("kind") for run in runs]
    return {kind if kind in BY_NAME and kind.startswith("nn.") else None for kind in kinds}


def is_from_earlier_format(resumed_dir: Any, donor: object) -> bool:
    """Tell whether a fit goes on from a run or a checkpoint from before format 3."""
    runs = {} if resumed_dir is None else read_runs(Path(resumed_dir))[0]
    if not runs and isinstance(donor, str | os.PathLike):
        path = Path(donor)
        folder = path if path.is_dir() else path.parent
        own = {f: run for f, run in read_runs(folder.parent)[0].items() if f == folder}
        runs = own or (read_runs(folder)[0] if path.is_dir() else {})
    return bool(runs) and all(run["version"] < 3 for run in runs.values())


def class_to_continue(module: Any, trained: nn.Module | None, resumed_dir: Any) -> Any:
    """Return `module`, or the earlier design of it that a `trained` module or a run has."""
    if kind_of(module if isinstance(module, type) else object) != BY_NAME["nn.TabularNet"]:
        return module
    if trained is not None:
        first = BY_NAME["nn.FirstTabularNet"].resolve()
        return first if isinstance(trained, first) else module
    if resumed_dir is not None and stored_modules(resumed_dir) == {"nn.FirstTabularNet"}:
        return BY_NAME["nn.FirstTabularNet"].resolve()
    return module


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else repr(value)
