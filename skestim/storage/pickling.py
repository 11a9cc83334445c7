"""Pickle a model that has code of the user's own in it.

skestim's objects go as records of their kinds, and tensors as bytes with no device. The user's
classes go by name if they can be imported, and by value if not.

Stored files name the functions here that rebuild things, so those must keep their names.
"""

import io
import pickle
import sys
import uuid
import warnings
import weakref
import zlib
from collections.abc import Callable
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch.nn.utils import parametrize

from skestim.runtime.torch_settings import TorchDefaults, with_torch_defaults
from skestim.storage.model_file import library_versions
from skestim.storage.schema import (
    StoredModelError,
    attributes_of,
    has_fields,
    kind_named,
    kind_of,
    put_together,
    take_apart,
)
from skestim.tensors import sparse_tensor

_FIELDS = {"python", "graph", "buffers", "checksum"}
_PROTOCOL = 5
_LARGE_GLOBAL_ROWS = 100
# Classes that go by value: an id for each, and the classes that were defined in this process.
_CLASS_IDS = weakref.WeakKeyDictionary[type, str]()
_ORIGINALS = weakref.WeakValueDictionary[str, type]()


@with_torch_defaults
def load(record: dict[str, Any], unpickler: Any = pickle.Unpickler) -> Any:
    """Undo `dump`."""
    if not record.keys() >= _FIELDS or record["checksum"] != _checksum(record):
        raise StoredModelError("This stored model is damaged: its checksum is wrong.")
    if record["python"] not in (None, _python_version()):
        raise StoredModelError(
            f"This model holds classes or functions that were defined in a notebook or script, "
            f"as Python {record['python']} bytecode, and this is Python {_python_version()}. Load "
            f"it with Python {record['python']}. Models whose classes can be imported from a "
            f"module load with any version."
        )
    try:
        buffers = [np.array(buffer) for buffer in record["buffers"]]
        return unpickler(io.BytesIO(record["graph"]), buffers=buffers).load()
    except (ImportError, AttributeError) as error:
        raise StoredModelError(
            f"This model names a class or function that cannot be imported here: {error}. Install "
            f"the code that defines it, as it was when the model was saved."
        ) from error


def _checksum(record: dict[str, Any]) -> int:
    checksum = zlib.crc32(record["graph"])
    for buffer in record["buffers"]:
        checksum = zlib.crc32(np.ascontiguousarray(buffer).data, checksum)
    return checksum


def _python_version() -> str:
    return f"{sys.version_info.major}.{sys.version_info.minor}"


def dump(value: Any) -> dict[str, Any]:
    """Return the pickle of a model, with the buffers of its arrays beside it."""
    graph = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    pickler = _Pickler(graph, protocol=_PROTOCOL, buffer_callback=buffers.append)
    with TorchDefaults():
        pickler.dump(value)
    if hasattr(value, "__sklearn_is_fitted__") and value.__sklearn_is_fitted__():
        _warn_of_held_data(pickler)
    record = {
        "python": _python_version() if pickler.holds_bytecode else None,
        "written_by": library_versions(),
        "graph": graph.getvalue(),
        "buffers": [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers],
    }
    return {**record, "checksum": _checksum(record)}


def _warn_of_held_data(pickler: "_Pickler") -> None:
    if pickler.large_globals:
        warnings.warn(
            f"The stored model holds all of {', '.join(sorted(pickler.large_globals))}, because "
            f"code of your script or notebook names it. If that is training data, take sizes from "
            f"n_features and n_outputs instead.",
            stacklevel=3,
        )
    if pickler.datasets:
        warnings.warn(
            f"The stored model holds a whole {', '.join(sorted(pickler.datasets))}, because one of "
            f"its arguments does. If that is a sampler, give a function that makes it instead.",
            stacklevel=3,
        )


class _Pickler(cloudpickle.Pickler):
    holds_bytecode = False
    large_globals: frozenset[str] = frozenset()
    datasets: frozenset[str] = frozenset()

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type | FunctionType) and (kind := kind_of(obj)) is not None:
            return _code_of_kind, (kind.name,)
        if isinstance(obj, type):
            if obj.__module__.partition(".")[0] == "skestim":
                raise pickle.PicklingError(f"{obj.__name__} cannot be part of a stored model.")
            return _reduce_class(obj, super().reducer_override(obj))
        self._note_held_data(obj)
        if isinstance(obj, torch.Tensor):
            return _reduce_tensor(obj)
        if isinstance(obj, torch.jit.ScriptModule | torch.jit.ScriptFunction):
            torch.jit.save(obj, archive := io.BytesIO())
            return torch.jit.load, (io.BytesIO(archive.getvalue()), "cpu")
        if isinstance(obj, torch.nn.Module) and parametrize.is_parametrized(obj):
            base = parametrize.type_before_parametrizations(obj)
            return _parametrized, (base, list(obj.parametrizations)), vars(obj)  # type: ignore[arg-type]
        cls: Any = type(obj)
        if has_fields(cls) and cls.__reduce__ is object.__reduce__:
            return _reduce_record(obj)
        if isinstance(obj, Path):  # Its class differs between systems, and moves between Pythons.
            return _path, (str(obj),)
        if isinstance(obj, CodeType):
            self.holds_bytecode = True
        try:
            return super().reducer_override(obj)
        except NameError:  # From Python 3.14, an annotation may name what has not been imported.
            return super().reducer_override(_without_annotations(obj))

    def _note_held_data(self, obj: Any) -> None:
        if isinstance(obj, FunctionType) and obj.__module__ == "__main__":
            for name in obj.__code__.co_names:
                shape = getattr(obj.__globals__.get(name), "shape", ())
                if isinstance(shape, tuple) and shape[:1] >= (_LARGE_GLOBAL_ROWS,):
                    self.large_globals |= {name}
        if isinstance(obj, torch.utils.data.Dataset):
            self.datasets |= {type(obj).__name__}


def _without_annotations(function: FunctionType) -> FunctionType:
    twin = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    for name in ("__name__", "__qualname__", "__module__", "__defaults__", "__kwdefaults__"):
        setattr(twin, name, getattr(function, name))
    vars(twin).update(vars(function))
    return twin


def _path(text: str) -> Path:
    return Path(text)


def _code_of_kind(name: str) -> Any:
    return kind_named(name).resolve()


def _reduce_record(obj: Any) -> Any:
    cls, attributes = type(obj), attributes_of(obj)
    if isinstance(obj, tuple):
        return _new_record, (cls, attributes)
    if not isinstance(attributes, dict):  # A user's subclass has a state of its own making.
        return _new_record, (cls,), attributes
    return _new_record, (cls,), take_apart(cls, attributes), None, None, _fill_record


def _new_record(cls: Any, fields: dict[str, Any] | None = None) -> Any:
    return cls.__new__(cls, **fields or {})


def _fill_record(obj: Any, parts: dict[str, Any]) -> None:
    put_together(obj, parts)


def _reduce_class(cls: type, reduced: Any) -> Any:
    """Take a class that goes by value out of cloudpickle's own register.

    That would overwrite the methods of a class that exists at loading: the caller's own, or that
    of another stored model. This relies on the form of cloudpickle's result, which is not public:
    given any other form, the class is stored as cloudpickle would store it.
    """
    match reduced:
        case (make, (*_, str(), None) as arguments, state, None, None, fill):
            pass
        case _:
            return reduced
    if cls not in _CLASS_IDS:
        _CLASS_IDS[cls] = uuid.uuid4().hex
        _ORIGINALS[_CLASS_IDS[cls]] = cls
    untracked = (*arguments[:-2], None, arguments[-1])
    return _own_class, (_CLASS_IDS[cls], make, untracked), (fill, state), None, None, _fill_class


def _own_class(class_id: str, make: Callable[..., type], arguments: tuple[Any, ...]) -> type:
    cls = _ORIGINALS.get(class_id) or make(*arguments)
    _CLASS_IDS[cls] = class_id
    return cls


def _fill_class(cls: type, filling: tuple[Callable[..., Any], Any]) -> None:
    if _ORIGINALS.get(_CLASS_IDS[cls]) is not cls:
        filling[0](cls, filling[1])


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    if tensor.is_sparse and type(tensor) is torch.Tensor and not tensor.requires_grad:
        entries = tensor.coalesce()
        return _sparse, (entries.indices(), entries.values(), tuple(tensor.shape))
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if not plain or tensor.is_meta or tensor.is_quantized:
        return NotImplemented if tensor.is_cpu or tensor.is_meta else tensor.cpu().__reduce_ex__(2)
    if getattr(tensor, "_backward_hooks", None):
        warnings.warn("A hook on a weight's gradient is not stored with the model.", stacklevel=2)
    values = tensor.detach().cpu()
    strides = torch.empty_like(values, device="meta").stride()
    data = torch.empty(values.numel(), dtype=values.dtype).copy_(values.reshape(-1))
    arguments = (
        data.view(torch.uint8).numpy(),
        str(values.dtype).removeprefix("torch."),
        tuple(values.shape),
        strides,
        isinstance(tensor, torch.nn.Parameter),
        tensor.requires_grad,
    )
    return _tensor, arguments, vars(tensor) or None, None, None, _set_attributes


def _tensor(
    data: np.ndarray,
    dtype: str,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    is_parameter: bool,
    requires_grad: bool,
) -> torch.Tensor:
    tensor = torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device="cpu")
    if tensor.numel():
        tensor.copy_(torch.from_numpy(data).view(tensor.dtype).view(shape))
    if is_parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)


def _sparse(indices: torch.Tensor, values: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    return sparse_tensor(indices, values, shape, is_coalesced=True)


def _set_attributes(obj: Any, attributes: dict[str, Any]) -> None:
    vars(obj).update(attributes)


def _parametrized(base: type[torch.nn.Module], names: list[str]) -> torch.nn.Module:
    """Make an empty module of the class that torch generates for, say, `weight_norm`.

    torch refuses to pickle those. Registering a stand-in parametrization generates the class
    again, and the stored attributes then replace the stand-in.
    """
    module = object.__new__(base)
    torch.nn.Module.__init__(module)
    for name in names:
        module.register_buffer(name, torch.zeros(()))
        parametrize.register_parametrization(module, name, torch.nn.Identity())
    return module
