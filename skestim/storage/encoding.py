"""Turn a model into plain data: one JSON value, and named tensors.

JSON's own values and lists stand for themselves. Anything else is an object with one key, which
says what it is. `decoding` reads them, and ``docs/saving.md`` lists them.
"""

import copyreg
import math
from collections import OrderedDict
from collections.abc import Callable
from datetime import date
from enum import Enum
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from skestim.storage.library_names import harmless_names
from skestim.storage.schema import attributes_of, has_fields, kind_of, take_apart

_TENSOR_DTYPES = {
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.bool),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8),
}
_ARRAY_DTYPES = {"f8", "f4", "f2", "b1", "i8", "i4", "i2", "i1", "u1"}
# Left out of a tensor's name, so that a weight's ends as it does in a state dict.
_UNNAMED_STEPS = {"modules", "parameters", "buffers", "state", "model", "fitted", "core"}
# Values that are made again by a call: its name in `decoding`, and how to get its arguments.
_CALLS: dict[type, tuple[str, Callable[[Any], Any]]] = {
    slice: ("slice", attrgetter("start", "stop", "step")),
    bytes: ("bytes", lambda value: [value.hex()]),
    date: ("date", attrgetter("year", "month", "day")),
    pd.Timestamp: ("timestamp", lambda value: None if value.tz else [value.isoformat()]),
    pd.Interval: ("interval", attrgetter("left", "right", "closed")),
    np.ma.MaskedArray: ("masked_array", lambda value: [value.data, np.ma.getmaskarray(value)]),
}


class NotPlainError(TypeError):
    """Something in a model has no form as plain data."""


class Encoder:
    """Encodes values, and collects their `tensors`.

    `foreign` is called with a user's class or function, or with an object that has no plain form,
    and with its place in the model. It returns a JSON value, or raises `NotPlainError`.
    """

    def __init__(self, foreign: Callable[[Any, str], Any]) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._foreign = foreign
        # The objects are kept, or else a later one could get the same `id`.
        self._seen: dict[int, tuple[int, Any]] = {}

    def __call__(self, value: Any, path: str = "") -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if id(value) in self._seen:
            return {"same_as": self._seen[id(value)][0]}
        if kind is list:
            return self._items(value, path)
        if kind is tuple:
            return {"tuple": self._items(value, path)}
        if kind in (set, frozenset):
            return {kind.__name__: self._items(sorted(value, key=repr), path)}
        if kind is dict and all(type(key) is str for key in value):
            return {"dict": self._entries(value, path)}
        if kind in (dict, OrderedDict):
            pairs = [[self(key), self(item, _within(path, key))] for key, item in value.items()]
            if kind is dict:
                return {"pairs": pairs}
            return {"ordered": [pairs, self._entries(vars(value), path)]}  # As a state dict has.
        if kind in _CALLS and (arguments := _CALLS[kind][1](value)) is not None:
            return {"call": [_CALLS[kind][0], *self._items(arguments, path)]}
        if isinstance(value, Enum) and value.name in kind.__members__:
            return {"enum": [self._code(kind, path), value.name]}
        if kind is partial:
            return {"partial": self._items([value.func, value.args, value.keywords], path)}
        return self._leaf(value, path) or self._object(value, path) or self._code(value, path)

    def _items(self, values: Any, path: str) -> list[Any]:
        return [self(item, _within(path, index)) for index, item in enumerate(values)]

    def _entries(self, values: dict[str, Any], path: str) -> dict[str, Any]:
        return {name: self(item, _within(path, name)) for name, item in values.items()}

    def _numbered(self, value: Any) -> dict[str, Any]:
        """Begin the node of something that may be referred to again."""
        self._seen[id(value)] = (number := len(self._seen)), value
        return {"id": number}

    def _leaf(self, value: Any, path: str) -> Any:
        if isinstance(value, Path):
            return {"path": str(value)}
        if isinstance(value, torch.dtype):
            return {"torch_dtype": str(value).removeprefix("torch.")}
        if isinstance(value, torch.device):
            return {"device": str(value)}
        if type(value) is torch.Size:
            return {"size": list(value)}
        if isinstance(value, np.dtype) and value.kind in "biufOU":
            return {"numpy_dtype": value.str}
        if isinstance(value, np.generic) and (array := self._array(np.asarray(value), path)):
            return {"scalar": array}
        if type(value) is np.ndarray and (array := self._array(value, path)):
            return {"array": array | self._numbered(value)}
        if type(value) is np.random.RandomState:
            node = self._numbered(value)
            return {"random_state": node | {"state": self(value.get_state(), path)}}
        if isinstance(value, Tensor) and getattr(value, "_backward_hooks", None):
            raise NotPlainError(f"{path} has a hook on its gradient")
        if type(value) in (Tensor, nn.Parameter) and _is_plain(value):
            return {"tensor": self._tensor(value, path)}
        return None

    def _array(self, array: np.ndarray, path: str) -> dict[str, Any] | None:
        dtype = array.dtype
        if array.ndim and dtype.isnative and dtype.str[1:] in _ARRAY_DTYPES:
            return {"values": self._store(torch.from_numpy(array.copy()), path)}
        if dtype.kind not in "biufOUMm" or (dtype.kind == "f" and dtype.itemsize > 8):
            return None
        items = (array.astype(np.int64) if dtype.kind in "Mm" else array).ravel().tolist()
        name = "U" if dtype.kind == "U" else dtype.str
        return {"dtype": name, "shape": list(array.shape), "items": self._items(items, path)}

    def _tensor(self, tensor: Tensor, path: str) -> dict[str, Any]:
        node = self._numbered(tensor)
        values = tensor.detach().cpu()
        if tensor.is_sparse:
            entries = values.coalesce()
            node |= {
                "indices": self._store(entries.indices(), f"{path}.indices"),
                "shape": [*values.shape],
            }
            values = entries.values()
        # The order of the axes in memory decides which kernels run, and so how they round.
        strides = torch.empty_like(values, device="meta").stride()
        if (order := sorted(range(values.ndim), key=lambda axis: -strides[axis])) != sorted(order):
            node["order"] = order
        node["values"] = self._store(values, path)
        flags = {
            "parameter": isinstance(tensor, nn.Parameter),
            "requires_grad": tensor.requires_grad,
        }
        more = {**flags, "attributes": self._entries(vars(tensor), path)}
        return node | {name: value for name, value in more.items() if value}

    def _store(self, tensor: Tensor, path: str) -> str:
        name = path if path and path not in self.tensors else f"{path}#{len(self.tensors)}"
        self.tensors[name] = tensor.clone(memory_format=torch.contiguous_format)
        return name

    def _object(self, value: Any, path: str) -> Any:
        if not _pickles_as_attributes(value):
            return None
        cls = type(value)
        node = {"class": self._code(cls, path)}
        if type(attributes := attributes_of(value)) is not dict:
            return None
        node |= self._numbered(value)
        parts = take_apart(cls, attributes)
        for name, part in parts.items():  # A module that is an argument is not the trained one.
            node[name] = self._entries(part, _within(path, name) if name == "arguments" else path)
        return {"record": node}

    def _code(self, value: Any, path: str) -> Any:
        if isinstance(value, type) and (kind := kind_of(value)) is not None:
            return {"kind": kind.name}
        if id(value) in harmless_names():
            return {"library": harmless_names()[id(value)]}
        return {"foreign": self._foreign(value, path)}


def _within(path: str, step: Any) -> str:
    if isinstance(step, str) and step in _UNNAMED_STEPS:
        return path
    return f"{path}.{step}" if path else str(step)


def _is_plain(tensor: Tensor) -> bool:
    is_ordinary = tensor.layout == torch.strided or (tensor.is_sparse and not tensor.requires_grad)
    return is_ordinary and tensor.dtype in _TENSOR_DTYPES and not tensor.is_meta


def _pickles_as_attributes(value: Any) -> bool:
    """Tell whether pickle would store nothing of an object but its class and its attributes."""
    cls: Any = type(value)
    if isinstance(value, type) or cls.__reduce__ is not object.__reduce__:
        return False
    if isinstance(value, nn.Module) and parametrize.is_parametrized(value):
        return False
    if has_fields(cls) or (isinstance(value, tuple) and hasattr(cls, "_asdict")):
        return True
    try:
        make, arguments, _, *items = value.__reduce_ex__(2)
    except (TypeError, ValueError):
        return False
    return make is copyreg.__newobj__ and arguments == (cls,) and not any(items)  # type: ignore[attr-defined]
