"""Turn plain data back into a model.

The data may be hostile. So nothing that it names is called, but for making an empty object and
giving it its state, and the memory that is taken is in proportion to the data.
"""

import math
from collections import OrderedDict
from collections.abc import Callable
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from skestim.storage.library_names import harmless_code
from skestim.storage.schema import kind_named, put_together
from skestim.tensors import sparse_tensor

# numpy pads every string of an array to the longest.
_MAX_PADDED_CHARACTERS = 1 << 28


class Decoder:
    """Undoes `Encoder`, with a method for each key. `foreign` finds code by its name."""

    def __init__(self, tensors: dict[str, Tensor], foreign: Callable[[Any], Any]) -> None:
        self._tensors, self._foreign = tensors, foreign
        self._by_id: dict[int, Any] = {}

    def __call__(self, node: Any) -> Any:
        if isinstance(node, list):
            return list(map(self, node))
        if not isinstance(node, dict):
            return node
        ((key, content),) = node.items()
        if key in _SIMPLE:
            return _SIMPLE[key](self(content))
        return getattr(self, f"_read_{key}")(content)

    def _read_foreign(self, name: Any) -> Any:
        return self._foreign(name)

    def _read_same_as(self, number: int) -> Any:
        return self._by_id[number]

    def _read_dict(self, entries: dict[str, Any]) -> dict[str, Any]:
        return {name: self(item) for name, item in entries.items()}

    def _read_ordered(self, content: list[Any]) -> OrderedDict[Any, Any]:
        result = OrderedDict[Any, Any](self(content[0]))
        vars(result).update(self._read_dict(content[1]))
        return result

    def _read_call(self, content: list[Any]) -> Any:
        return _CALLS[content[0]](*self(content[1:]))

    def _read_enum(self, content: list[Any]) -> Any:
        return self(content[0]).__members__[content[1]]

    def _read_scalar(self, node: dict[str, Any]) -> Any:
        return self._array(node)[()]

    def _read_array(self, node: dict[str, Any]) -> np.ndarray:
        return self._by_id.setdefault(node["id"], self._array(node))  # type: ignore[no-any-return]

    def _array(self, node: dict[str, Any]) -> np.ndarray:
        if "values" in node:
            return self._tensors.pop(node["values"]).numpy()
        items, dtype = self(node["items"]), np.dtype(node["dtype"])
        if dtype.kind == "U":
            if len(items) * max(map(len, items), default=0) > _MAX_PADDED_CHARACTERS:
                raise ValueError("an array of text is too large")
            return np.array(list(map(str, items)), str).reshape(node["shape"])
        if dtype.kind not in "biufOMm":
            raise ValueError(f"an array has the dtype {dtype}")
        values = np.fromiter(items, np.int64 if dtype.kind in "Mm" else dtype, len(items))
        return values.astype(dtype).reshape(node["shape"])

    def _read_random_state(self, node: dict[str, Any]) -> np.random.RandomState:
        generator = self._by_id[node["id"]] = np.random.RandomState()
        generator.set_state(self(node["state"]))
        return generator

    def _read_tensor(self, node: dict[str, Any]) -> Tensor:
        values = self._tensors.pop(node["values"])
        order = node.get("order", list(range(values.ndim)))
        tensor = torch.empty_permuted(values.shape, order, dtype=values.dtype, device="cpu")
        tensor.copy_(values)
        if "indices" in node:
            indices, shape = self._tensors.pop(node["indices"]), node["shape"]
            sizes = torch.tensor(shape[: len(indices)])[:, None]
            if (indices < 0).any() or (indices >= sizes).any():
                raise ValueError("a sparse tensor has entries outside its shape")
            tensor = sparse_tensor(indices, tensor, shape).coalesce()
        if node.get("parameter"):
            tensor = nn.Parameter(tensor, requires_grad=False)
        self._by_id[node["id"]] = tensor.requires_grad_(node.get("requires_grad", False))
        vars(tensor).update(self._read_dict(node.get("attributes", {})))
        return tensor

    def _read_record(self, node: dict[str, Any]) -> Any:
        cls: Any = self(node["class"])
        names = [name for name in ("arguments", "fields", "attributes") if name in node]
        if issubclass(cls, tuple):
            obj = self._by_id[node["id"]] = cls(**self._read_dict(node[names[0]]))
            return obj
        obj = self._by_id[node["id"]] = cls.__new__(cls)
        put_together(obj, {name: self._read_dict(node[name]) for name in names})
        return obj


def _class_of_kind(name: str) -> type:
    # Not a function: a hook that is `skestim.load` would run any pickle.
    if not isinstance(cls := kind_named(name).resolve(), type):
        raise ValueError(f"{name} is no class")
    return cls


def _torch_dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"{name} is no dtype")
    return dtype


_CALLS: dict[str, Callable[..., Any]] = {
    "slice": slice,
    "bytes": bytes.fromhex,
    "date": date,
    "timestamp": lambda text: pd.Timestamp(text),
    "interval": pd.Interval,
    "masked_array": lambda data, mask: np.ma.MaskedArray(data, mask),
}
_SIMPLE: dict[str, Callable[[Any], Any]] = {
    "float": {"nan": math.nan, "inf": math.inf, "-inf": -math.inf}.__getitem__,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "pairs": dict,
    "size": torch.Size,
    "path": Path,
    "device": torch.device,
    "torch_dtype": _torch_dtype,
    "numpy_dtype": np.dtype,
    "partial": lambda parts: partial(parts[0], *parts[1], **parts[2]),
    "kind": _class_of_kind,
    "library": lambda name: harmless_code()[name],
}
