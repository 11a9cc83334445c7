"""What the pickles and the records of earlier releases need. It is applied at loading."""

import pickle
import sys
from types import ModuleType
from typing import Any, ClassVar

from torch import nn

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

# A plain pickle names a class by its module. These have held stored classes that have moved since.
_FORMER_MODULES = """
    compat.analysis.calibration compat.fitting.fit compat.reading.features
    compat.reading.text_input compat.tables.columns compat.tables.encoder compat.tables.grams
    compat.tables.layout compat.tables.open_ended compat.tables.scaling compat.texts.ngrams
    compat.texts.tokens conformal.intervals conformal.noise conformal.scores estimator
    explain.summary hooks.pruning hooks.reporting inputs.named inputs.parquet.input_fn loading
    metrics.deviance metrics.foreign metrics.whole nn.column_table nn.layers nn.members
    nn.monotone nn.recurrent nn.sparse nn.tabular nn.text_cnn nn.trend params search.space
    storage.loading training.hooks training.progress training.reporting training.state
"""


def provide_former_modules() -> None:
    """Let pickle find each stored class in the module that an earlier release had it in."""
    for name in (f"skestim.{path}" for path in _FORMER_MODULES.split()):
        vars(sys.modules.setdefault(name, ModuleType(name)))["__getattr__"] = _stored_class


def _stored_class(name: str) -> Any:
    if name not in BY_CLASS_NAME:
        raise AttributeError(name)
    return BY_CLASS_NAME[name].resolve()


def upgrade_network(network: nn.Module) -> None:
    """Give a `TabularNet` that 0.1.0 has stored the class which has that release's design."""
    vars(network).pop("_is_plain", None)
    if hasattr(network, "output"):
        return
    first, own = _stored_class("FirstTabularNet"), type(network)
    if own is first.__base__:
        network.__class__ = first
    elif not issubclass(own, first):  # A subclass of the user's keeps its own methods.
        network.__class__ = type(own.__name__, (own, first), {"__module__": own.__module__})
    vars(network)["trend"] = None
    if network.embedding is not None:
        vars(network.embedding).setdefault("gain", 0.3)


def named(name: str) -> Any:
    """Return the class or function that version 1 called `name`."""
    return (BY_CLASS_NAME.get(name) or kind_named(name)).resolve()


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


class Version1Unpickler(pickle._Unpickler):
    """Reads format 1, in which a model was a pickle of skestim's own objects.

    Unlike the compiled unpickler, Python's own lets the setting of state be replaced.
    """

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
