"""The migration from format version 1, in which a model was a pickle of skestim's own objects."""

import pickle
from typing import Any, ClassVar

from skestim.storage import pickling
from skestim.storage.schema import (
    BY_CLASS_NAME,
    arguments_of,
    attributes_by_field,
    has_fields,
    kind_named,
    kind_of,
    put_together,
)

# Version 1 knew classes by their names. For one that is renamed, add its old name and its kind.
RENAMED: dict[str, str] = {}


def named(name: str) -> Any:
    """Return the class or function that version 1 called `name`."""
    kind = BY_CLASS_NAME.get(name)
    return kind_named(RENAMED.get(name, name if kind is None else kind.name)).resolve()


def upgrade_progress(fields: dict[str, Any]) -> None:
    """Bring what training remembers, in a model or in a checkpoint, to version 2, in place."""
    sums = fields["open_epoch"].get("sums", {})
    # The rows that had no weight were counted apart, and a GPU's totals were tensors.
    for key, (total, weight, n_rows) in sums.items():
        sums[key] = [float(total), float(weight) + n_rows]


def _as_parts(cls: type, attributes: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Sort the old attributes as `take_apart` would. Fields are named after them."""
    arguments = {name: attributes.pop(name) for name in arguments_of(cls) if name in attributes}
    known = attributes_by_field(cls)
    old_names = [name for name in attributes if name.strip("_") in known]
    fields = {name.strip("_"): attributes.pop(name) for name in old_names}
    if kind_of(cls) == kind_named("progress"):
        upgrade_progress(fields)
    return {"arguments": arguments, "fields": fields, "attributes": attributes}


class Unpickler(pickle._Unpickler):
    """Python's own unpickler. Unlike the compiled one, it lets the setting of state be replaced."""

    stack: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        if module == "skestim.storage":
            return named if name == "_named" else getattr(pickling, name)
        return super().find_class(module, name)

    def load_build(self) -> None:
        obj, state = self.stack[-2:]
        if has_fields(type(obj)) and isinstance(state, dict):
            put_together(obj, _as_parts(type(obj), dict(self.stack.pop())))
        else:
            super().load_build()  # type: ignore[misc]

    dispatch: ClassVar[dict[int, Any]] = {**pickle._Unpickler.dispatch, pickle.BUILD[0]: load_build}
