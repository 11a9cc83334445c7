"""Put a dataset's items together, and take the batch apart into features and labels."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import default_collate

from skestim import integrations
from skestim.inputs.examples import Examples
from skestim.inputs.nested import Tree, child_name
from skestim.inputs.parts import Part, Shape, to_tensor
from skestim.integrations import LABEL_NAMES
from skestim.runtime.accelerator import widest_float
from skestim.tensors import to_numpy


@dataclass(frozen=True, eq=False)
class Collated(Part):
    """One input of a batch that is made already: a tensor of any shape, or any other object.

    It need not have an axis of rows, so it can only be taken whole.
    """

    n_rows: int

    def __len__(self) -> int:
        return self.n_rows

    @property
    def shape(self) -> Shape:
        if isinstance(self.values, Tensor):
            return tuple(self.values.shape[1:])
        width = integrations.of(self.values).n_features(self.values)
        return (width,) if width else ()

    @property
    def is_integer(self) -> bool:
        return isinstance(self.values, Tensor) and super().is_integer

    def take(self, rows: np.ndarray) -> Any:
        return self.values


def moved(value: Any, device: torch.device) -> Any:
    """Move any value to a device, as far as it can be moved."""
    if type(value) is dict:
        return {key: moved(item, device) for key, item in value.items()}
    if isinstance(value, list | tuple) and not hasattr(value, "to"):
        items = [moved(item, device) for item in value]
        return getattr(type(value), "_make", type(value))(items)
    if isinstance(value, Tensor) and value.dtype == torch.float64:
        value = value.to(widest_float(device))
    result = value.to(device) if hasattr(value, "to") else None
    return value if result is None else result


def collate(items: list[Any]) -> Any:
    """Do as torch's default does, but let sequences differ in length, and join graphs."""
    first = items[0]
    if isinstance(first, tuple | list) and not all(map(np.isscalar, first)):
        *inputs, last = map(list, zip(*items, strict=True))
        # As a label, a tuple is several outputs, even of single numbers.
        labels = collate_fields(last) if inputs and type(last[0]) is tuple else collate_field(last)
        return *map(collate_field, inputs), labels
    return collate_field(items)


class ItemLabels(list[Any]):
    """The label of each item of a batch, which `collate_inputs` has left as it is."""


def collate_inputs(items: list[Any]) -> Any:
    """Do as `collate` does, except to the field that may be the label."""
    first = items[0]
    if isinstance(first, Mapping):
        label = next((name for name in LABEL_NAMES if name in first), None)
        fields = {key: [item[key] for item in items] for key in first}
        return {k: ItemLabels(x) if k == label else collate_field(x) for k, x in fields.items()}
    if isinstance(first, tuple | list) and len(first) > 1 and not all(map(np.isscalar, first)):
        *inputs, last = map(list, zip(*items, strict=True))
        return *map(collate_field, inputs), ItemLabels(last)
    return collate(items)


def stacked_labels(labels: ItemLabels) -> Any:
    """Return labels as torch's loader stacks them, or `None` if it cannot."""
    with suppress(RuntimeError, TypeError, KeyError):
        return _with_tuples(default_collate(list(labels)))
    return None


def collate_stream_rows(items: list[Any]) -> Any:
    """Collate items as a stream would yield them: a tuple is never a row of numbers."""
    if isinstance(items[0], tuple | list):
        return collate_fields(items)
    batch = collate_field(items)
    return batch if isinstance(batch, dict) else (batch,)


def collate_fields(items: list[Any]) -> tuple[Any, ...]:
    """Collate items that are tuples, place by place."""
    return tuple(collate_field(list(field)) for field in zip(*items, strict=True))


def collate_field(values: list[Any]) -> Any:
    """Collate one value of each item. Sequences of different lengths become an object array."""
    first = values[0]
    if isinstance(first, Tensor):
        with suppress(RuntimeError):  # They differ in length.
            return torch.stack(values)
    if type(first) is int and all(type(value) is int for value in values):
        return torch.tensor(values)
    if isinstance(first, Mapping):
        return {key: collate_field([value[key] for value in values]) for key in first}
    if isinstance(first, tuple) and not all(map(np.isscalar, first)):
        return collate_fields(values)
    if (library := integrations.of(first)).is_item(first):
        return library.collate(values)
    arrays = [np.asarray(to_numpy(value)) for value in values]
    if len({array.shape for array in arrays}) > 1:
        return np.fromiter(arrays, dtype=object)
    stacked = np.stack(arrays)
    return torch.from_numpy(stacked) if stacked.dtype.kind in "bif" else stacked


def is_library_item(value: object) -> bool:
    """Tell whether it is another library's item or batch, such as a graph."""
    return integrations.of(value).is_item(value)


class Fields(NamedTuple):
    """What a batch holds. Labels may be `None`."""

    features: Any
    labels: Any = None


def split_fields(batch: Any, n_inputs: int) -> Fields:
    """Take a batch apart. If it is a tuple, its first `n_inputs` fields are the features."""
    if isinstance(batch, Mapping):
        name = next((name for name in LABEL_NAMES if name in batch), None)
        if name is None:
            return Fields(batch)
        return Fields({key: value for key, value in batch.items() if key != name}, batch[name])
    if not isinstance(batch, tuple | list) or isinstance(batch, PackedSequence):
        found = (getattr(batch, name, None) for name in LABEL_NAMES)
        return Fields(batch, next((x for x in found if isinstance(x, Tensor | np.ndarray)), None))
    inputs = [collate_field(x) if isinstance(x, ItemLabels) else x for x in batch[:n_inputs]]
    features, rest = inputs[0] if n_inputs == 1 else tuple(inputs), batch[n_inputs:]
    if len(rest) > 1:
        raise ValueError(
            f"A batch of the dataset has {len(batch)} fields, and it is not clear what they are. "
            f"Give (features, label), with several inputs as a tuple or a dict in the first place. "
            f"Give weights as sample_weight."
        )
    if len(rest) == 0 and n_inputs == 1 and isinstance(features, Mapping):
        return split_fields(features, 1)
    return Fields(features, *rest)


def read_stream_batch(batch: Any) -> Examples:
    """Read what an `input_fn` yields: ``(features, labels, weights)``, a dict or an object."""
    loaded = batch
    if isinstance(batch, tuple) and len(batch) == 1 and is_library_item(batch[0]):
        batch = batch[0]
    if isinstance(batch, Mapping) or _is_object(batch):
        batch = [field for field in split_fields(batch, 1) if field is not None]
    if not isinstance(batch, tuple | list) or not 1 <= len(batch) <= 3:
        size = f" of {len(batch)}" if isinstance(batch, tuple | list) else ""
        raise TypeError(
            f"input_fn must yield (features, labels), (features, labels, weights) or, for "
            f"prediction, (features,), but it gave a {type(batch).__name__}{size}."
        )
    features, *rest = batch
    if _is_object(features):
        n_rows = integrations.of(features).n_rows(features) or len(rest[0] if rest else features)
        batch = [Collated("X", features, n_rows), *rest]
    return replace(Examples.read(*map(_with_tuples, batch)), loaded=loaded)


def _is_object(data: Any) -> bool:
    """Tell whether it is a batch that moves itself to a device, and is passed on as it is."""
    return hasattr(data, "to") and not hasattr(data, "shape") and not isinstance(data, Mapping)


def _with_tuples(data: Any) -> Any:
    """Read a list of tensors as a tuple of inputs: a ``DataLoader`` collates tuples to lists."""
    if isinstance(data, Mapping) and not hasattr(data, "shape"):
        return {key: _with_tuples(value) for key, value in data.items()}
    is_tensors = isinstance(data, list) and data and isinstance(data[0], Tensor) and data[0].ndim
    return tuple(data) if is_tensors and _are_inputs(data, len(data[0])) else data


def read_collated(data: Any, name: str, n_rows: int, *, whole: bool = False) -> Tree:
    """Read a batch's features as they are. A container that is taken `whole` is not looked into."""
    if isinstance(data, PackedSequence):
        raise TypeError(
            f"{name} is a PackedSequence. Return the padded batch and its lengths as two inputs, "
            f"and pack them in forward."
        )
    if isinstance(data, Mapping) and (not whole or isinstance(data, dict)):
        return {key: read_collated(x, child_name(name, key), n_rows) for key, x in data.items()}
    # torch's default turns a tuple of inputs into a list. Any other list has an entry per row.
    if isinstance(data, tuple) or (isinstance(data, list) and _are_inputs(data, n_rows)):
        return tuple(read_collated(x, child_name(name, i), n_rows) for i, x in enumerate(data))
    if isinstance(data, np.ndarray):
        if data.dtype.kind not in "biuf":
            raise ValueError(
                f"{name} has values such as {data.flat[0]!r}, which are not numbers. Leave them "
                f"out of the items, or give a collate_fn in loader_params."
            )
        data = to_tensor(np.array(data))
    return Collated(name, data, n_rows)


def _are_inputs(values: list[Any], n_rows: int) -> bool:
    return bool(values) and all(isinstance(x, Tensor) and x.shape[:1] == (n_rows,) for x in values)


def is_ragged(data: Any) -> bool:
    """Tell whether `collate` has met sequences of different lengths."""
    if isinstance(data, dict | tuple):
        return any(map(is_ragged, data.values() if isinstance(data, dict) else data))
    is_objects = isinstance(data, np.ndarray) and data.dtype == object
    return is_objects and isinstance(data.flat[0], np.ndarray)


def is_text(data: Any) -> bool:
    """Tell whether `collate` has met strings."""
    return isinstance(data, np.ndarray) and data.dtype.kind == "U"


def arrays_in(data: Any) -> list[np.ndarray]:
    """Return the numbers of a batch, to tell it from others."""
    data = integrations.of(data).attributes(data) or data
    if isinstance(data, Mapping):
        data = list(data.values())
    if isinstance(data, tuple | list) or is_ragged(data):
        return [array for item in data for array in arrays_in(item)]
    if isinstance(data, Tensor):
        return [to_numpy(data.to_dense())]
    has_values = isinstance(data, str | int | float) or hasattr(data, "__array_interface__")
    return [np.asarray(data)] if has_values else []
