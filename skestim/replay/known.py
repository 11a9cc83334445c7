"""The code, values and kernels that are known to be safe in a replayed step. All else is refused.

Safe code reads no clock, file or generator but torch's, and changes nothing but its arguments.
Python code that is not listed here is the user's, and `footprint` examines it line by line.
Compiled code cannot be examined, so it must be listed.
"""

import collections
import functools
import itertools
import operator
import re
import types
import typing
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from skestim.tensors import is_plain

_PYTHON_MODULES = (
    *("skestim", "abc", "collections", "contextlib", "enum", "functools", "typing"),
    *("weakref", "_weakrefset"),  # Their callbacks run whenever a tensor is freed.
    *("numpy._core", "threadpoolctl"),
    *(f"torch.nn.{name}" for name in ("attention", "functional", "init", "modules", "utils")),
    *(f"torch.autograd.{name}" for name in ("function", "grad_mode", "graph", "variable")),
    *(f"torch.{name}" for name in ("amp", "distributions", "functional", "overrides")),
    *(f"torch.{name}" for name in ("_jit_internal", "_tensor", "_VF", "nn.parameter")),
    # Once torch.compile has been used, these note each module that is made.
    *("torch._dynamo.mutation_guard", "torch._dynamo.utils"),
    *(f"torch.utils.{name}" for name in ("_contextlib", "_device", "_python_dispatch", "hooks")),
)

_PYTHON_FUNCTIONS = {
    function.__code__
    for function in (
        torch._assert,
        torch.cuda.is_available,
        torch.cuda.device_count,
        torch.autograd.grad,
    )
}

_BUILTINS = {
    "builtins": {
        *("abs", "all", "any", "callable", "divmod", "format", "isinstance", "issubclass", "iter"),
        *("len", "max", "min", "next", "pow", "repr", "round", "sorted", "sum"),
        *("delattr", "getattr", "hasattr", "setattr", "vars"),
    },
    "_functools": {"reduce"},
    "numpy": {"arange", "array", "asarray", "concatenate", "dot", "where", "zeros"},
    "torch": {
        *("get_default_dtype", "get_autocast_dtype", "is_autocast_enabled", "is_grad_enabled"),
        *("is_inference_mode_enabled", "_get_tracing_state", "_is_tracing"),
    },
}
_BUILTIN_MODULES = {
    *("math", "_operator"),
    *(f"torch._C.{name}" for name in ("_fft", "_linalg", "_nn", "_special")),
}

COMPUTED_NAMES = {
    *("delattr", "getattr", "hasattr", "setattr", "vars", "attrgetter", "methodcaller"),
    *("__dict__", "__getattr__", "__getattribute__", "__setattr__"),
}
"""Code with one of these names may reach attributes that it does not spell out."""

CONSTANTS = (
    *(type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes, range),
    *(slice, re.Pattern, np.number, np.bool_, np.str_, np.dtype, np.ufunc),
    *(torch.Size, torch.dtype, torch.device, torch.layout, torch.memory_format),
    *(torch.finfo, torch.iinfo, SDPBackend),
)
CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque, types.MappingProxyType)

LINKS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.MethodWrapperType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    collections.defaultdict: ("default_factory",),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    type(np.sum): ("__wrapped__",),
    **dict.fromkeys([types.MethodDescriptorType, types.WrapperDescriptorType], ("__objclass__",)),
}
"""The compiled types that only refer to other objects, with the attributes that do."""

_NAMED_LINKS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.MethodWrapperType)
_STATELESS = (
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.ClassMethodDescriptorType),
    *(types.GenericAlias, types.UnionType, operator.itemgetter, operator.attrgetter),
    type(vars(collections.namedtuple("Pair", "first"))["first"]),
)
_PRINTABLE = {*CONSTANTS, *_STATELESS}
_VISIBLE_STATE = {
    *(object, type, types.SimpleNamespace, collections.OrderedDict, typing.Generic, np.ndarray),
    *(*CONSTANTS, *CONTAINERS, *LINKS, *_STATELESS, weakref.ref),
    *(*torch.Tensor.__mro__, *torch.autograd.Function.__mro__),
    *torch.autograd.Variable.__mro__,
}
# A step may make these. One that outlasts the step would hide its position.
_ITERATORS = {
    *(enumerate, filter, map, reversed, super, zip),
    *(value for value in vars(itertools).values() if isinstance(value, type)),
}

_METADATA = {
    *("dim", "element_size", "get_device", "grad_fn", "itemsize", "nbytes", "ndim", "ndimension"),
    *("nelement", "numel", "register_hook", "requires_grad", "size", "stride", "type"),
    *("storage_offset", "_is_view", "__hash__", "__iter__", "__len__"),
}
# These return tensors, and yet read values with no kernel that a tape would show.
_HIDDEN_READS = {"apply_", "map_", "map2_"}
_FROM_PYTHON_DATA = {"tensor", "as_tensor", "asarray", "new", "new_tensor"}
_IMMUTABLE_TYPE = 1 << 8
_HAS_VISIBLE_STATE = weakref.WeakKeyDictionary[type, bool]()  # A class may enclose a fit's data.


@functools.cache
def is_known_module(name: str) -> bool:
    """Tell whether the Python code of a module is safe to call."""
    return name.startswith("namedtuple_") or any(
        name == known or name.startswith(f"{known}.") for known in _PYTHON_MODULES
    )


def is_known_code(code: types.CodeType, module: str) -> bool:
    """Tell whether a Python function of that module is safe to call."""
    return is_known_module(module) or (module.startswith("torch") and code in _PYTHON_FUNCTIONS)


def is_known_builtin(function: Any) -> bool:
    """Tell whether a compiled function, which is not a method, is safe to call."""
    module = function.__module__ or ""
    return (
        function.__qualname__.startswith("_VariableFunctionsClass.")  # torch's tensor functions.
        or module in _BUILTIN_MODULES
        or function.__name__ in _BUILTINS.get(module.partition(".")[0], ())
    )


def has_visible_state(cls: type) -> bool:
    """Tell whether all the state of a class's objects is in attributes, items and tensors."""
    if (answer := _HAS_VISIBLE_STATE.get(cls)) is None:
        answer = all(base in _VISIBLE_STATE or not is_compiled(base) for base in cls.__mro__)
        _HAS_VISIBLE_STATE[cls] = answer
    return answer


def hidden_value(value: Any) -> str | None:
    """Return what an object holds besides its attributes and items, as an enum holds its number."""
    cls = type(value)
    base: Any = next(filter(_PRINTABLE.__contains__, cls.__mro__), None)
    if base is not None:
        return base.__repr__(value)  # type: ignore[no-any-return]
    return value.__name__ if cls in _NAMED_LINKS else None


def is_known_class(cls: type) -> bool:
    """Tell whether a class is safe to call, given that its Python code is."""
    return (
        has_visible_state(cls)
        or cls in _ITERATORS
        or issubclass(cls, (BaseException, *CONSTANTS))
        or type(cls) is type(torch.FloatTensor)
    )


def is_compiled(cls: type) -> bool:
    """Tell whether a class was written in C or the like, and not in Python."""
    return bool(cls.__flags__ & _IMMUTABLE_TYPE) or isinstance(
        vars(cls).get("__new__"), types.BuiltinFunctionType
    )


def reveals_values(name: str, args: Any, result: Any) -> bool:
    """Tell whether a call of one of torch's functions has told Python anything but metadata."""
    if name in _HIDDEN_READS:
        return True
    if name in ("__getitem__", "__setitem__"):
        index = args[1] if isinstance(args[1], tuple) else args[1:2]
        return any(map(_lists_tensors, [*index, *args[2:]]))
    if name in _FROM_PYTHON_DATA:
        return any(map(_lists_tensors, args))
    if name == "tensor_split":
        return any(isinstance(argument, torch.Tensor) for argument in args[1:])
    is_test = name.startswith("is_") and name != "is_nonzero"
    return not (is_test or name in _METADATA or _has_no_values(result))


def _lists_tensors(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(
        isinstance(item, torch.Tensor) or _lists_tensors(item) for item in value
    )


def _has_no_values(result: Any) -> bool:
    if isinstance(result, torch.Tensor | torch.Size | torch.dtype | torch.device | torch.layout):
        return True
    if isinstance(result, list | tuple):
        return bool(result) and all(map(_has_no_values, result))
    return result is None or result is NotImplemented


# Their results have shapes that depend on values, and torch does not tag them so.
_UNTAGGED_DYNAMIC = {"_pack_padded_sequence", "_ctc_loss", "resize_", "resize_as_", "set_"}
READS_VALUES = "it reads a tensor's values"


class CannotCaptureError(Exception):
    """A replay would not be safe, or not worth its memory."""


def check_plain(tensor: Tensor) -> None:
    """Refuse a tensor that is not a plain strided view of one storage, such as a sparse one."""
    if not is_plain(tensor) or tensor.is_complex() or tensor.is_quantized:
        raise CannotCaptureError("it has tensors that are not plain and dense")


def check_replayable(operator: Any, args: Any) -> None:
    """Refuse a kernel that would not do the same again on other values."""
    name = operator.overloadpacket.__name__
    if operator.namespace not in ("aten", "skestim"):
        raise CannotCaptureError(f"it calls {operator}, which is not a kernel of torch's")
    if name == "mkldnn_rnn_layer":
        raise CannotCaptureError("its LSTM keeps what the backward pass needs only under autograd")
    if name == "_cudnn_rnn" and args[11] and args[12]:
        raise CannotCaptureError("the dropout between its RNN's layers has a generator of cuDNN's")
    if torch.Tag.data_dependent_output in operator.tags:
        raise CannotCaptureError(READS_VALUES)
    is_dynamic = torch.Tag.dynamic_output_shape in operator.tags or name in _UNTAGGED_DYNAMIC
    if name == "index":
        is_dynamic = any(i is not None and i.dtype in (torch.bool, torch.uint8) for i in args[1])
    if is_dynamic:
        raise CannotCaptureError(f"it has shapes that depend on the data, from {name}")
