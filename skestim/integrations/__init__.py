"""What skestim knows of other libraries: one file for each, which is loaded when it is needed."""

import importlib
from collections.abc import Mapping
from functools import cache

from torch import nn

# The file of each top-level package whose objects need special treatment.
_FILES = {"transformers": "huggingface", "peft": "huggingface"}


class Integration:
    """The questions that skestim asks about a library's objects, with the answers for any other."""

    def learning_rate(self, module: nn.Module) -> float | None:
        """Return the rate for a module that needs another than the usual one."""
        return None

    def has_default_loss(self, module: nn.Module) -> bool:
        """Tell whether the loss that a module would compute itself is the head's default one."""
        return False

    def remedy_for_outputs(self, outputs: Mapping[str, object]) -> str | None:
        """Say what to do about a module that has returned these, with no prediction among them."""
        return None


def of(value: object) -> Integration:
    """Return the integration of the library that a value's class, or a base of it, comes from."""
    packages = (cls.__module__.partition(".")[0] for cls in type(value).__mro__)
    return _loaded(next((_FILES[name] for name in packages if name in _FILES), None))


@cache
def _loaded(file: str | None) -> Integration:
    if file is None:
        return Integration()
    integration: Integration = importlib.import_module(f"{__name__}.{file}").INTEGRATION
    return integration
