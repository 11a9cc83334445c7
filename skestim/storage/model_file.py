"""`save` and `load`: a model as one safetensors file, with its JSON in the metadata."""

import json
import os
import pickle
import pkgutil
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import EnumMeta
from functools import cache, partial
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import joblib
import safetensors.torch
import torch
from torch import Tensor

from skestim.checks import first_line
from skestim.runtime.torch_settings import with_torch_defaults
from skestim.storage.files import write_whole
from skestim.storage.plain_data import Decoder, Encoder, NotPlainError
from skestim.storage.schema import FORMAT_VERSION, StoredModelError, check_version

_MARK = b'{"__metadata__"'
_MAX_HEADER_BYTES = 100_000_000  # safetensors takes no longer one.
_ENTRY_BYTES = 500  # More than a tensor's name, dtype, shape and place take.


def is_plain_file(start: bytes) -> bool:
    """Tell by its first 32 bytes whether a file is safetensors with metadata."""
    return start[8:].startswith(_MARK)


@cache
def library_versions() -> dict[str, str]:
    """Return the versions that a stored form notes, for the sake of whoever inspects it."""
    names = ("skestim", "torch", "sklearn", "numpy")
    return {name: str(getattr(sys.modules.get(name), "__version__", "")) for name in names}


@with_torch_defaults
def write(value: Any, name_of: Callable[[Any, str], Any]) -> bytes:
    """Return the file's bytes. `name_of` names what is foreign, as `Encoder` describes."""
    names: list[Any] = []

    def foreign(code: Any, path: str) -> int:
        if (name := name_of(code, path)) not in names:
            names.append(name)
        return names.index(name)

    encode = Encoder(foreign)
    try:
        model = encode(value)
    except RecursionError:
        raise NotPlainError("it has a list or a dict that contains itself") from None
    header = {"version": FORMAT_VERSION, "written_by": library_versions(), "foreign": names}
    header |= {"model": model}
    header |= {"checksum": _checksum(header, encode.tensors)}
    text = json.dumps(header, separators=(",", ":"))
    # The header has the text as a JSON string, and an entry for each tensor.
    if len(json.dumps(text)) + _ENTRY_BYTES * (len(encode.tensors) + 1) > _MAX_HEADER_BYTES:
        raise NotPlainError("it has over 100 MB of values that are not tensors")
    return safetensors.torch.save(encode.tensors, {"skestim": text})


@with_torch_defaults
def read(content: bytes, find: Callable[[list[Any]], list[Any]]) -> Any:
    """Undo `write`. `find` takes all the foreign names, before anything is made of them."""
    try:
        tensors = safetensors.torch.load(content)  # It checks every size against the file's.
        metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        header = json.loads(metadata["__metadata__"]["skestim"])
        check_version(header["version"], "This model")
        if header.pop("checksum") != _checksum(header, tensors):
            raise ValueError("its checksum is wrong")
        return Decoder(tensors, find(header["foreign"]).__getitem__)(header["model"])
    except StoredModelError:
        raise
    except Exception as error:
        raise StoredModelError(
            f"This file is cut short or damaged, or is no skestim model ({first_line(error)})."
        ) from error


def _checksum(header: dict[str, Any], tensors: dict[str, Tensor]) -> int:
    layouts = [[name, str(tensors[name].dtype), *tensors[name].shape] for name in sorted(tensors)]
    checksum = zlib.crc32(json.dumps([header, layouts]).encode())
    for name in sorted(tensors):
        if tensors[name].numel():
            content = tensors[name].reshape(-1).view(torch.uint8)
            checksum = zlib.crc32(content.numpy().data, checksum)
    return checksum


def save(model: Any, path: str | os.PathLike[str]) -> None:
    """Do the work of the estimators' method ``save``."""
    try:
        content = write(model, _import_path)
    except NotPlainError as error:
        raise TypeError(
            f"This model cannot be saved without a pickle: {error}. Use joblib.dump, which can "
            f"store it, and load that file only where you trust it."
        ) from None
    write_whole(Path(path), lambda file: file.write(content))


def _import_path(code: Any, place: str) -> str:
    is_named = isinstance(code, type | FunctionType) and code.__name__.isidentifier()
    if not is_named or code.__module__.startswith("skestim."):
        raise NotPlainError(f"{place} is a {getattr(code, '__name__', type(code).__name__)}")
    return f"{code.__module__}:{code.__qualname__}"


def load(path: str | os.PathLike[str], trusted: Iterable[Any] | bool | None = None) -> Any:
    """Read a file that an estimator's ``save``, ``joblib.dump`` or ``pickle.dump`` has written.

    A file from ``save`` runs no code, and names none but what you allow in `trusted`. The other
    two are pickles, which can run any code: load only those that you trust.

    Parameters
    ----------
    path : path
    trusted : list or bool, optional
        Your own classes and functions that a file from ``save`` may use. Give each as itself, or
        by its import path, such as ``"models.Net"``, which is then imported. The name of a package,
        such as ``"transformers"``, allows all that it defines, and `True` allows anything.
        Given a list or `False`, or a path that ends in ".safetensors", no pickle is ever opened.

    Returns
    -------
    estimator
        Or whatever was stored, such as a ``Pipeline``.
    """
    if (content := _other_content(Path(path))) is not None:
        raise StoredModelError(
            f"{path} is {content}, and not a saved estimator. Give it to one as warm_start_from, "
            f"and call initialize or fit."
        )
    with open(path, "rb") as file:
        start = file.read(32)
        file.seek(0)
        if is_plain_file(start):
            return read(file.read(), partial(_trusted_code, trusted))
        if trusted not in (None, True) or Path(path).suffix == ".safetensors":
            raise StoredModelError(
                f"{path} is cut short or damaged, or was not written by save. If it is a pickle "
                f"that you trust, open it with joblib.load."
            )
        try:
            model = joblib.load(file)
            # After a damaged length, the bytes of an array may pass for the end of the pickle.
            if start.startswith(pickle.PROTO) and file.read(1):
                raise ValueError("the pickle ends before the file does")
            return model
        except StoredModelError:
            raise
        except Exception as error:
            raise StoredModelError(
                f"{path} is cut short or damaged, is not a stored model, or needs a package that "
                f"is not installed ({first_line(error)})."
            ) from error


def _other_content(path: Path) -> str | None:
    """Say what a path holds, if that is whole and has weights but no estimator."""
    if path.is_dir():
        return "a folder, as of checkpoints"
    with suppress(zipfile.BadZipFile, OSError), zipfile.ZipFile(path) as archive:
        if archive.infolist() and archive.namelist()[0].endswith("/data.pkl"):
            return "a checkpoint or another file of torch.save"
    return "a file of weights" if has_bare_weights(path) else None


def has_bare_weights(path: Path) -> bool:
    """Tell whether a path is a safetensors file that `save` has not written."""
    with suppress(safetensors.SafetensorError, OSError), safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        # Either of these two may be what is damaged.
        return "skestim" not in metadata and not any('"written_by"' in x for x in metadata.values())
    return False


def _trusted_code(trusted: Any, paths: list[str]) -> list[Any]:
    """Return the class or function at each of the file's paths, if the caller allows them all."""
    if isinstance(trusted, str | ModuleType) or callable(trusted):
        given = [trusted]
    else:
        given = [] if trusted in (None, True, False) else list(trusted)
    given = [x.__name__ if isinstance(x, ModuleType) else x for x in given]
    supplied = [code for code in given if not isinstance(code, str)]
    packages = tuple(f"{name}." for name in given if isinstance(name, str))
    # A class that has moved, as from a notebook into a file, is known by its name alone.
    by_name = {code.__name__: code for code in supplied}
    by_path = {f"{code.__module__}:{code.__qualname__}": code for code in supplied}
    dotted = {path: path.replace(":", ".") for path in paths}
    found = {p: by_path.get(p, by_name.get(dotted[p].rpartition(".")[2])) for p in paths}
    missing = [path for path in paths if found[path] is None]
    unnamed = [] if trusted is True else [path for path in missing if dotted[path] not in given]
    strangers = [path for path in unnamed if not dotted[path].startswith(packages)]
    allowed = [path for path in missing if path not in strangers]
    for path in allowed:
        try:
            found[path] = pkgutil.resolve_name(path)
        except (ImportError, AttributeError, ValueError) as error:
            raise StoredModelError(
                f"This model uses {dotted[path]}, which cannot be imported here "
                f"({first_line(error)}). Define it, and pass it itself in trusted."
            ) from error
    found |= {path: _imported_enum(path) for path in strangers}
    # A path may lead through a package to anything that it has imported.
    homes = [_import_path(found[p], p).replace(":", ".") for p in unnamed if p not in strangers]
    _refuse(
        [dotted[path] for path in strangers if found[path] is None]
        + [home for home in homes if not home.startswith(packages)]
    )
    return list(found.values())


def _imported_enum(path: str) -> EnumMeta | None:
    """Libraries hold the enums of their dependencies. One that is imported already is only data."""
    module, _, name = path.partition(":")
    found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    return found if isinstance(found, EnumMeta) else None


def _refuse(paths: list[str]) -> None:
    """Raise if there are any. Many of one package are named by that."""
    packages = [path.partition(".")[0] for path in paths]
    is_library = {name: packages.count(name) > 2 and name != "__main__" for name in packages}
    names = [name if is_library[name] else x for name, x in zip(packages, paths, strict=True)]
    if names:
        raise StoredModelError(
            f"This model uses code besides skestim and torch's layers. If you trust it, load the "
            f"model with trusted={list(dict.fromkeys(names))}, or list the classes and functions "
            f"themselves."
        )
