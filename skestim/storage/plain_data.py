"""Turn a model into plain data, which is one JSON value and named tensors, and back.

JSON's own values and lists stand for themselves. Anything else is an object with one key, which
says what it is. ``docs/saving.md`` lists the keys.
"""

import copyreg
import inspect
import math
from collections import OrderedDict
from collections.abc import Callable
from datetime import date
from enum import Enum
from functools import cache, partial
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from sklearn import model_selection
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.optim import lr_scheduler, swa_utils

from skestim import integrations
from skestim.storage.schema import (
    attributes_of,
    has_fields,
    kind_named,
    kind_of,
    put_together,
    take_apart,
)
from skestim.tensors import sparse_tensor


@cache
def _allowed_code() -> dict[str, Any]:
    """Return what a file may name untrusted: number types, splitters, and torch's own parts."""
    found: dict[str, Any] = {kind.__name__: kind for kind in (bool, int, float, str)}
    found |= {
        f"numpy.{name}": getattr(np, name)
        for name in ("float16", "float32", "float64", "int32", "int64")
    }
    for _, submodule in inspect.getmembers(nn.modules, inspect.ismodule):
        found |= _subclasses("torch.nn", submodule, nn.Module)
    found |= _subclasses("torch.optim", torch.optim, torch.optim.Optimizer)
    found |= _subclasses("torch.optim.lr_scheduler", lr_scheduler, lr_scheduler.LRScheduler)
    found["torch.optim.swa_utils.SWALR"] = swa_utils.SWALR
    for name in model_selection.__all__:
        if name.endswith(("Fold", "Split", "Out")):
            found[f"sklearn.model_selection.{name}"] = getattr(model_selection, name)
    for name, function in inspect.getmembers(nn.functional, inspect.isroutine):
        is_own = function.__module__ in ("torch", "torch.nn.functional", "torch._C._nn")
        if is_own and not name.startswith("_"):
            found[f"torch.nn.functional.{name}"] = function
    return found | {f"torch.{name}": getattr(torch, name) for name in ("relu", "sigmoid", "tanh")}


def _subclasses(prefix: str, module: Any, base: type) -> dict[str, type]:
    classes = inspect.getmembers(module, inspect.isclass)
    return {f"{prefix}.{name}": cls for name, cls in classes if issubclass(cls, base)}


@cache
def _allowed_names() -> dict[int, str]:
    """Return the names in `_allowed_code`, by the id of what they name."""
    return {id(code): name for name, code in _allowed_code().items()}


_TENSOR_DTYPES = {
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.bool),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8),
}
_ARRAY_DTYPES = {"f8", "f4", "f2", "b1", "i8", "i4", "i2", "i1", "u1"}
# Left out of a tensor's name, so that a weight's ends as it does in a state dict.
_UNNAMED_STEPS = {"modules", "parameters", "buffers", "state", "model", "fitted", "core"}


class _Call(NamedTuple):
    """How a value is made again by a call. `arguments` gives `None` if this one cannot be."""

    name: str
    arguments: Callable[[Any], Any]
    make: Callable[..., Any]


_CALLS: dict[type, _Call] = {
    slice: _Call("slice", attrgetter("start", "stop", "step"), slice),
    bytes: _Call("bytes", lambda value: [value.hex()], bytes.fromhex),
    date: _Call("date", attrgetter("year", "month", "day"), date),
    pd.Timestamp: _Call(
        "timestamp",
        lambda value: None if value.tz else [value.isoformat()],
        lambda text: pd.Timestamp(text),
    ),
    pd.Interval: _Call("interval", attrgetter("left", "right", "closed"), pd.Interval),
    np.ma.MaskedArray: _Call(
        "masked_array",
        lambda value: [value.data, np.ma.getmaskarray(value)],
        lambda data, mask: np.ma.MaskedArray(data, mask),
    ),
}
_MAKERS = {call.name: call.make for call in _CALLS.values()}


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
        if kind in _CALLS and (arguments := _CALLS[kind].arguments(value)) is not None:
            return {"call": [_CALLS[kind].name, *self._items(arguments, path)]}
        if isinstance(value, Enum) and value.name in kind.__members__:
            return {"enum": [self._code(kind, path), value.name]}
        if kind is partial:
            return {"partial": self._items([value.func, value.args, value.keywords], path)}
        if (as_text := integrations.of(value).to_text(value)) is not None:
            content = self._array(np.frombuffer(as_text[1].encode(), np.uint8), path)
            return {"text": [kind.__module__.partition(".")[0], as_text[0], content]}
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
        if isinstance(value, dict):
            node["items"] = self(dict(value), path)
        return {"record": node}

    def _code(self, value: Any, path: str) -> Any:
        if isinstance(value, type) and (kind := kind_of(value)) is not None:
            return {"kind": kind.name}
        if id(value) in _allowed_names():
            return {"library": _allowed_names()[id(value)]}
        return {"foreign": self._foreign(value, path)}


def _within(path: str, step: Any) -> str:
    if isinstance(step, str) and step in _UNNAMED_STEPS:
        return path
    return f"{path}.{step}" if path else str(step)


def _is_plain(tensor: Tensor) -> bool:
    is_ordinary = tensor.layout == torch.strided or (tensor.is_sparse and not tensor.requires_grad)
    return is_ordinary and tensor.dtype in _TENSOR_DTYPES and not tensor.is_meta


def _pickles_as_attributes(value: Any) -> bool:
    """Tell whether pickle would store only an object's class, its attributes and a dict's items."""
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
    has_more = any(items) and not isinstance(value, dict)
    has_more |= arguments != (cls,) and not isinstance(value, nn.Module)  # As torchmetrics has.
    return make is copyreg.__newobj__ and not has_more  # type: ignore[attr-defined]


# numpy pads every string of an array to the longest.
_MAX_PADDED_CHARACTERS = 1 << 28


class Decoder:
    """Undoes `Encoder`, with a method for each key. `foreign` finds code by its name.

    The data may be hostile. So nothing that it names is called, but for making an empty object and
    giving it its state, and the memory that is taken is in proportion to the data.
    """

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
        return _MAKERS[content[0]](*self(content[1:]))

    def _read_text(self, content: list[Any]) -> Any:
        package, kind, array = content
        text = self._array(array).tobytes().decode()
        return integrations.of_package(package).from_text(kind, text)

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
        if "items" in node:
            dict.update(obj, self(node["items"]))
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
    "library": lambda name: _allowed_code()[name],
}
