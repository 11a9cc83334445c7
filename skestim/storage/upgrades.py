"""What the pickles and the records of earlier releases need. It is applied at loading."""

import sys
from types import ModuleType
from typing import Any

from torch import nn

from skestim.storage.schema import BY_CLASS_NAME

# A plain pickle names a class by its module. These have held stored classes that have moved since.
_FORMER_MODULES = """
    compat.analysis.calibration compat.fitting.fit compat.reading.features
    compat.reading.text_input compat.tables.columns compat.tables.encoder compat.tables.grams
    compat.tables.layout compat.tables.open_ended compat.tables.scaling compat.texts.ngrams
    compat.texts.tokens conformal.intervals conformal.noise conformal.scores estimator
    explain.summary hooks.pruning hooks.reporting loading nn.column_table nn.layers nn.members
    nn.monotone nn.recurrent nn.sparse nn.tabular nn.text_cnn nn.trend params search.space
    training.hooks training.progress training.reporting training.state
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
