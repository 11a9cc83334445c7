"""What skestim knows of other libraries: one file for each, which is loaded when it is needed."""

import importlib
from collections.abc import Mapping, Sequence
from functools import cache

from torch import nn

LABEL_NAMES = ("labels", "label", "target", "targets", "y")
"""What other libraries call the label in an item. The first that an item has is taken."""

# The file of each top-level package whose objects need special treatment.
_FILES = {"transformers": "huggingface", "peft": "huggingface", "torch_geometric": "geometric"}
# Datasets of any class may list their classes in the way of these libraries.
_DATASET_CONVENTIONS = ("huggingface", "torchvision")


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

    def is_item(self, value: object) -> bool:
        """Tell whether a value is a whole item of a dataset, or a batch of them, as a graph is."""
        return False

    def collate(self, items: Sequence[object]) -> object:
        """Join such items into a batch."""
        raise NotImplementedError

    def n_rows(self, batch: object) -> int | None:
        """Return how many items a batch has, if its ``len`` does not tell."""
        return None

    def n_features(self, batch: object) -> int | None:
        """Return the width of a first layer that takes a batch."""
        return None

    def attributes(self, batch: object) -> Mapping[str, object]:
        """Return what a batch holds, by the names under which ``forward`` may ask for it."""
        return {}

    def class_numbers(self, dataset: object) -> Mapping[object, int]:
        """Return the label of each class, if a dataset lists its classes in this library's way."""
        return {}


def class_numbers(dataset: object) -> Mapping[object, int]:
    """Return the label of each class that a dataset lists. It is empty if there is no list."""
    found = (_loaded(file).class_numbers(dataset) for file in _DATASET_CONVENTIONS)
    return next(filter(None, found), {})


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
