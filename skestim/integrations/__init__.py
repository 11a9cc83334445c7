"""What skestim knows of other libraries: one file for each, which is loaded when it is needed."""

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from torch import Tensor, nn

from skestim.arguments import unwrapped
from skestim.integrations.protocols import ImageProcessor, LastLayer, OwnTraining, Tokenizer, Traits

LABEL_NAMES = ("labels", "label", "target", "targets", "y")
"""What other libraries call the label in an item. The first that an item has is taken."""

# The file of each top-level package whose objects need special treatment.
_FILES = {
    "transformers": "huggingface",
    "peft": "huggingface",
    "tokenizers": "huggingface",
    "lightning": "lightning",
    "pytorch_lightning": "lightning",
    "torch_geometric": "geometric",
}
# Datasets of any class may list their classes in the way of these libraries.
_DATASET_CONVENTIONS = ("huggingface", "torchvision")


class Integration:
    """The questions that skestim asks about a library's objects, with the answers for any other."""

    def traits(self, module: nn.Module) -> Traits | None:
        """Describe a module, if it is one of the library's models."""
        return None

    def class_traits(self, cls: type) -> dict[str, bool]:
        """Return those fields of `Traits` that the class of a module shows."""
        return {}

    def own_training(self, module: nn.Module) -> OwnTraining | None:
        """Return the training code that a module brings along, if it has any."""
        return None

    def prepare(self, module: nn.Module, names: Sequence[str] | None, kind: str) -> None:
        """Make a new module ready. Its outputs are "classes", "labels", "numbers" or "other"."""

    def drop_training_aids(self, module: nn.Module) -> None:
        """Take out of one of the library's models what only serves to train it."""

    def last_layer(self, module: nn.Module) -> LastLayer | None:
        """Return the layer whose output is the prediction of one of the library's models."""
        return None

    def labels(self, labels: object) -> object:
        """Return a batch of labels in the form in which the library's models take it."""
        return labels

    def embed(self, module: nn.Module, *first: Tensor, **inputs: Tensor) -> Tensor:
        """Return one vector for each row, by a model that has `traits`."""
        raise NotImplementedError

    def generate(self, module: nn.Module, *first: Tensor, **inputs: Tensor) -> list[list[int]]:
        """Return the ids that a language model writes for each row."""
        raise NotImplementedError

    def tokenizer(self, encoder: object) -> Tokenizer | None:
        """Return what encodes texts, if this encoder does."""
        return None

    def image_processor(self, encoder: object) -> ImageProcessor | None:
        """Return what encodes images, if this encoder does."""
        return None

    def to_text(self, value: object) -> tuple[str, str] | None:
        """Return the kind and the content of an object that has no attributes to be stored as."""
        return None

    def from_text(self, kind: str, text: str) -> object:
        """Undo `to_text`. The text may be hostile."""
        raise NotImplementedError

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
    return _of_class(type(value))


def of_package(name: str) -> Integration:
    """Return the integration of a top-level package."""
    return _loaded(_FILES.get(name))


def _of_class(kind: type) -> Integration:
    packages = (cls.__module__.partition(".")[0] for cls in kind.__mro__)
    return _loaded(next((_FILES[name] for name in packages if name in _FILES), None))


def library_models(module: nn.Module) -> dict[nn.Module, Traits]:
    """Return the module if it is a library's model, or else the outermost such parts of it."""
    if (traits := of(module).traits(module)) is not None:
        return {module: traits}
    return {x: traits for part in module.children() for x, traits in library_models(part).items()}


def traits_of(module: object) -> Traits:
    """Describe a module. Its class shows little, and a factory nothing."""
    found = library_models(module) if isinstance(module, nn.Module) else {}
    if isinstance(module, nn.Module) and module in found:
        return found[module]
    # Of a text model and an image model, the first has the limit and the padding.
    inner = min(found.values(), key=lambda x: x.max_tokens or float("inf"), default=Traits())
    cls = unwrapped(module) if isinstance(unwrapped(module), type) else type(module)
    own: dict[str, Any] = _of_class(cls).class_traits(cls)
    is_pretrained = any(traits.is_pretrained for traits in found.values())
    return replace(inner, task=None, output_names=(), is_pretrained=is_pretrained, **own)


def is_encoder(value: object) -> bool:
    """Tell whether a value is a library's tokenizer or image processor."""
    library = of(value)
    return library.tokenizer(value) is not None or library.image_processor(value) is not None


@cache
def _loaded(file: str | None) -> Integration:
    if file is None:
        return Integration()
    integration: Integration = importlib.import_module(f"{__name__}.{file}").INTEGRATION
    return integration
