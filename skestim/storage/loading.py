"""`save` and `load`: a model as one file with no pickle in it."""

import os
import pkgutil
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Any

import joblib

from skestim.checks import first_line
from skestim.storage import plain_file
from skestim.storage.encoding import NotPlainError
from skestim.storage.files import write_whole
from skestim.storage.schema import StoredModelError


def save(model: Any, path: str | os.PathLike[str]) -> None:
    """Do the work of the estimators' method ``save``."""
    try:
        content = plain_file.write(model, _import_path)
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
        by its import path, such as ``"models.Net"``, which is then imported. `True` allows all.
        Given a list or `False`, or a path that ends in ".safetensors", no pickle is ever opened.

    Returns
    -------
    estimator
        Or whatever was stored, such as a ``Pipeline``.
    """
    with open(path, "rb") as file:
        is_plain = plain_file.is_plain_file(file.read(32))
        file.seek(0)
        if is_plain:
            return plain_file.read(file.read(), partial(_trusted_code, trusted))
        if trusted not in (None, True) or Path(path).suffix == ".safetensors":
            raise StoredModelError(
                f"{path} is cut short or damaged, or was not written by save. If it is a pickle "
                f"that you trust, open it with joblib.load."
            )
        try:
            return joblib.load(file)
        except StoredModelError:
            raise
        except Exception as error:
            raise StoredModelError(
                f"{path} is cut short or damaged, is not a stored model, or needs a package that "
                f"is not installed ({first_line(error)})."
            ) from error


def _trusted_code(trusted: Any, paths: list[str]) -> list[Any]:
    """Return the class or function at each of the file's paths, if the caller allows them all."""
    if isinstance(trusted, str) or callable(trusted):
        given = [trusted]
    else:
        given = [] if trusted in (None, True, False) else list(trusted)
    supplied = [code for code in given if not isinstance(code, str)]
    # A class that has moved, as from a notebook into a file, is known by its name alone.
    by_name = {code.__name__: code for code in supplied}
    by_path = {f"{code.__module__}:{code.__qualname__}": code for code in supplied}
    dotted = {path: path.replace(":", ".") for path in paths}
    found = {p: by_path.get(p, by_name.get(dotted[p].rpartition(".")[2])) for p in paths}
    missing = [path for path in paths if found[path] is None]
    if trusted is not True and (refused := [dotted[p] for p in missing if dotted[p] not in given]):
        raise StoredModelError(
            f"This model uses code besides skestim and torch's layers. If you trust it, load the "
            f"model with trusted={refused}, or list the classes and functions themselves."
        )
    for path in missing:
        try:
            found[path] = pkgutil.resolve_name(path)
        except (ImportError, AttributeError, ValueError) as error:
            raise StoredModelError(
                f"This model uses {dotted[path]}, which cannot be imported here "
                f"({first_line(error)}). Define it, and pass it itself in trusted."
            ) from error
    return list(found.values())
