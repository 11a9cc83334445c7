"""Take an object apart into the fields that `kinds` gives it, and put it together again."""

import inspect
import pkgutil
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from skestim.arguments import signature_of
from skestim.storage.kinds import KINDS, MODULE_FIELDS, RETIRED_FIELDS
from skestim.storage.old_tables import hide_rare_levels, hide_rare_values

FORMAT_VERSION = 3


class StoredModelError(ValueError):
    """A stored form cannot be loaded here."""


def check_version(version: Any, what: str) -> None:
    """Refuse a format that only a later release knows."""
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise StoredModelError(
            f"{what} has format version {version}, and this skestim reads up to version "
            f"{FORMAT_VERSION}. Upgrade skestim to load it."
        )


class Kind(NamedTuple):
    """A row of `KINDS`."""

    name: str
    path: str
    fields: str

    @property
    def class_name(self) -> str:
        return self.path.rpartition(".")[2]

    def resolve(self) -> Any:
        """Return the class, or the function."""
        return _resolve(self.path)


@cache
def _resolve(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return pkgutil.resolve_name(f"skestim.{module}:{name}")


def index_kinds(rows: Iterable[tuple[str, str, str]], key: str) -> dict[str, Kind]:
    """Return the kinds by their "name" or their "class_name", of which no two may be the same."""
    index: dict[str, Kind] = {}
    for kind in map(Kind._make, rows):
        if (other := index.setdefault(name := getattr(kind, key), kind)) is not kind:
            raise ValueError(f"{other.path} and {kind.path} are both registered as {name!r}.")
    return index


BY_NAME, BY_CLASS_NAME = index_kinds(KINDS, "name"), index_kinds(KINDS, "class_name")


def kind_named(name: str) -> Kind:
    """Return the kind that a file names."""
    if name not in BY_NAME:
        raise StoredModelError(f"This model holds a {name}, which needs a newer skestim.")
    return BY_NAME[name]


def kind_of(code: Any) -> Kind | None:
    """Return the kind of a class or function, if it is one of skestim's and has one."""
    is_ours = (getattr(code, "__module__", None) or "").partition(".")[0] == "skestim"
    kind = BY_CLASS_NAME.get(code.__name__) if is_ours else None
    return kind if kind is not None and kind.resolve() is code else None


def has_fields(cls: type) -> bool:
    """Tell whether a class is one of skestim's stored classes, or is derived from one."""
    return any(map(kind_of, cls.__mro__))


def attributes_by_field(cls: type) -> dict[str, str]:
    """Return the attribute that each field of a class is kept in."""
    rows = [kind.fields for kind in map(kind_of, reversed(cls.__mro__)) if kind is not None]
    if issubclass(cls, nn.Module):
        rows.insert(0, MODULE_FIELDS)
    entries = " ".join(rows).split()
    return {e.partition("=")[0].strip("_"): e.rpartition("=")[2] for e in entries}


def arguments_of(cls: type) -> Mapping[str, inspect.Parameter]:
    """Return the arguments of an estimator, a head or an encoder. Other classes keep none."""
    return signature_of(cls).parameters if hasattr(cls, "get_params") else {}


def take_apart(cls: type, attributes: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Sort an object's attributes into its "arguments", its "fields" and other "attributes".

    The last are those that users, torch or scikit-learn have added, and go by their own names.
    """
    rest = dict(attributes)
    if issubclass(cls, nn.Module):
        for name, default in vars(nn.Module()).items():  # Mostly empty dicts of hooks.
            if name in rest and not (default or rest[name]):
                del rest[name]
    field_of = {name: field for field, name in attributes_by_field(cls).items()}
    parts = {
        "arguments": {name: rest.pop(name) for name in arguments_of(cls) if name in rest},
        "fields": {field_of[name]: rest.pop(name) for name in list(rest) if name in field_of},
        "attributes": rest,
    }
    return {name: part for name, part in parts.items() if part}


def put_together(obj: Any, parts: dict[str, dict[str, Any]]) -> None:
    """Undo `take_apart`, into an object that has not been initialised."""
    names = attributes_by_field(type(obj))
    fields = {names[field]: value for field, value in _upgraded(parts.get("fields", {})).items()}
    attributes = {**parts.get("arguments", {}), **fields, **parts.get("attributes", {})}
    if isinstance(obj, nn.Module):
        attributes = vars(nn.Module()) | attributes
    if hasattr(type(obj), "__setstate__"):
        type(obj).__setstate__(obj, attributes)
    else:
        vars(obj).update(attributes)


def _upgraded(stored: dict[str, Any]) -> dict[str, Any]:
    """Drop retired fields, and fill in those that 0.1.0 lacked. 0.2.0 passed such gaps on."""
    fields = {name: value for name, value in stored.items() if name not in RETIRED_FIELDS}
    if "n_rare" in fields:  # A column of categories.
        fields.setdefault("rare_share", 0.5 if fields["n_rare"] else 0.0)
        fields.setdefault("missing_share", float(None in fields["levels"]))
    if "flagged" in fields:  # A table encoder.
        fields.setdefault("missing_shares", np.ones(len(fields["flagged"])))
        fields.setdefault("repeated", {})
        fields.setdefault("constants", {})
    hide_rare_values(fields)
    # An encoder on its own keeps its levels: a pipeline's next step may know them as its columns.
    if (encoder := fields.get("encoder")) is not None:
        hide_rare_levels(take_apart(type(encoder), vars(encoder))["fields"]["columns"])
    # A fit that 0.2.0 continued from 0.1.0 is to name its module as the user does.
    module = fields.get("built_from", {}).get("module")
    if isinstance(module, type) and kind_of(module) == BY_NAME["nn.FirstTabularNet"]:
        fields["built_from"]["module"] = module.__base__
    return fields


def attributes_of(obj: Any) -> Any:
    """Return what there is to store of an object: as a rule, a dict of its attributes."""
    if isinstance(obj, tuple):
        return obj._asdict()  # type: ignore[attr-defined]
    stored_attributes = getattr(type(obj), "_stored_attributes", None)
    return (obj.__getstate__() if stored_attributes is None else stored_attributes(obj)) or {}
