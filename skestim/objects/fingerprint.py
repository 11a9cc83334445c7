"""Fingerprint the user's code, and the values that it works with."""

import dis
import hashlib
import inspect
import operator
import os
import sys
from collections import defaultdict, deque
from collections.abc import Iterable
from enum import Enum
from functools import lru_cache, partial
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator
from torch import Tensor, nn
from torch.distributions import Distribution, Transform
from torch.utils.data import DataLoader, Dataset, Sampler

from skestim.objects.references import ATOMS, attributes_of, gradient_hooks
from skestim.objects.user_code import is_users, members_of, names_in, package_of, variables_of

# Their code is taken to mean the same in every version.
_STABLE_PACKAGES = {"skestim", "torch", "numpy", "scipy", "sklearn", *sys.stdlib_module_names}
_PRINTED = (*ATOMS - {property, CodeType}, Enum, np.generic, np.dtype, os.PathLike, slice)
_PRINTED += (operator.itemgetter, operator.attrgetter, MethodDescriptorType)
# What these hold are settings. A library's other objects may hold a clock, or a process's id.
_SETTINGS = (nn.Module, Dataset, DataLoader, Sampler, Distribution, Transform)
_COMPUTED_NAMES = {"vars", "__dict__", "asdict"}
_CODE = (type, FunctionType, BuiltinFunctionType, ModuleType)
_PASSING_ATTRIBUTES = {"training", "_iterator", "_flat_weight_refs", "_compiled_call_impl"}


class Fingerprint:
    """Follows `values` to the functions, classes, globals and attributes that they may use.

    It does not depend on comments, docstrings, line numbers or files, nor on the process.

    Parameters
    ----------
    values : any
    without_weights : torch.nn.Module, optional
        A module whose parameters and buffers are left out.

    Attributes
    ----------
    code : dict
        A digest of each function's code, by its name.
    digest : str
        That of all the code and all the values.
    """

    def __init__(self, values: Any, without_weights: nn.Module | None = None) -> None:
        self._keys: set[str] = set()
        self._inputs: set[str] = set()
        self._outputs: set[str] = set()
        self._code: defaultdict[str, set[str]] = defaultdict(set)
        self._hash = hashlib.sha256()
        # The objects are kept, or else a later one could get the same `id`.
        self._seen: dict[int, tuple[int, Any]] = {}
        if without_weights is not None:
            weights = [*without_weights.parameters(), *without_weights.buffers()]
            self._seen = {id(weight): (place, weight) for place, weight in enumerate(weights)}
            values = [values, [(w.requires_grad, gradient_hooks(w)) for w in weights]]
        # Of an object such as parsed arguments, only the attributes that some code names count.
        self._unnamed: list[dict[str, Any]] = []
        queue = deque([values])
        while queue:
            queue += self._add(queue.popleft())
            if not queue:
                for attributes in self._unnamed:
                    reads_all = not self._keys.isdisjoint(_COMPUTED_NAMES)
                    names = attributes.keys() if reads_all else self._keys & attributes.keys()
                    queue += [(name, attributes.pop(name)) for name in sorted(names)]
        self.code = {name: _digest(sorted(digests)) for name, digests in self._code.items()}
        self.digest = self._hash.hexdigest()[:16]

    def may_steer(self, fit: Self) -> bool:
        """Tell whether this hook could change a fit: through its `Run`, or through shared state."""
        shared = (self._seen[key][1] for key in self._seen.keys() & fit._seen.keys())
        return (
            not self.code  # It is a library's, whose code is not read.
            or bool(self._keys & {"module", "stop"} or self._outputs & fit._inputs)
            or any(not isinstance(value, _CODE) for value in shared)
        )

    def _write(self, *labels: Any) -> None:
        self._hash.update(repr(labels).encode())

    def _add(self, value: Any) -> Iterable[Any]:
        """Take in what a value is by itself, and return its parts."""
        kind = type(value)
        if issubclass(kind, _PRINTED):
            self._write(value)
            return ()
        if issubclass(kind, tuple):  # Whether equal tuples are one object is up to Python.
            self._write("tuple", len(value))
            return value  # type: ignore[no-any-return]
        if id(value) in self._seen:
            self._write("as before", self._seen[id(value)][0])
            return ()
        self._seen[id(value)] = len(self._seen), value
        parts = list(self._parts(value))
        self._write(kind.__name__, len(parts))
        return parts

    def _parts(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if kind is FunctionType:
            return self._function(value)
        if issubclass(kind, type):
            return self._class(value)
        if issubclass(kind, ModuleType):
            if is_users(value):
                self._unnamed.append(_without_dunders(vars(value).items()))
            return [value.__name__]
        if issubclass(kind, Tensor | np.ndarray | pd.DataFrame | pd.Series):
            return [
                _digest_of_array(value),
                *(gradient_hooks(value) if isinstance(value, Tensor) else ()),
            ]
        if issubclass(kind, dict):
            return value.items()  # type: ignore[no-any-return]
        if issubclass(kind, set | frozenset):
            return sorted(repr(item) for item in value if isinstance(item, (*_PRINTED, tuple)))
        if issubclass(kind, list | deque):
            return value  # type: ignore[no-any-return]
        if kind is partial:
            return [value.func, value.args, value.keywords]
        if kind is MethodType:
            return [value.__func__, value.__self__]
        return self._object(value)

    def _function(self, function: FunctionType) -> list[Any]:
        code, variables = function.__code__, variables_of(function)
        if not is_users(function):
            # Of an installed package, one function counts, and not all that it calls.
            digest = "" if package_of(function) in _STABLE_PACKAGES else _digest_of_code(code)
            # A decorator or a factory may enclose the user's code, or data.
            enclosed = [v for v in variables.values() if _is_given_to_library(v)]
            return [function.__name__, digest, *enclosed, getattr(function, "__wrapped__", None)]
        names, digest = names_in(code), _digest_of_code(code)
        self._keys |= names.keys | (names.globals & _COMPUTED_NAMES)
        self._inputs |= variables.keys()
        self._outputs |= names.outputs
        self._code[code.co_qualname.rpartition("<locals>.")[2]].add(digest)
        inputs = [item for item in variables.items() if item[0] not in names.outputs]
        return [digest, function.__defaults__, function.__kwdefaults__, *inputs]

    def _class(self, cls: type) -> list[Any]:
        methods = [getattr(cls, name, None) for name in ("forward", "__call__")]
        members = [
            (name, member)
            for name, member in members_of(cls)
            if type(member) is FunctionType or not name.startswith(("__", "_abc_"))
        ]
        if issubclass(cls, torch.optim.Optimizer):
            # When the class is first used, torch puts a wrapper around `step` into it.
            steps = [cls.step, *(member for name, member in members if name == "step")]
            methods += dict.fromkeys(map(inspect.unwrap, steps))
            members = [(name, member) for name, member in members if name != "step"]
        methods = [
            m for m in methods if type(m) is FunctionType and package_of(m) not in _STABLE_PACKAGES
        ]
        return [cls.__name__, *methods, *sorted(members, key=lambda member: member[0])]

    def _object(self, value: Any) -> list[Any]:
        kind, attributes = type(value), attributes_of(value)
        if issubclass(kind, BaseEstimator):
            attributes = value.get_params(deep=False)
        elif issubclass(kind, nn.Module):  # The keys of hooks are counted through the process.
            hooks = {k: v for k, v in attributes.items() if k[0] == "_" and "_hooks" in k}
            attributes |= {k: list(v.values()) for k, v in hooks.items() if isinstance(v, dict)}
        elif not issubclass(kind, _SETTINGS):
            self._unnamed.append(attributes)
            if not callable(value):
                return [kind]
            # Such as a transform, a function of numpy's, or one in a cache.
            public = [(k, v) for k, v in attributes.items() if k[0] != "_" or k == "__wrapped__"]
            name = None if is_users(kind) else getattr(value, "__name__", None)
            return [kind, name, *public]
        kept = [item for item in attributes.items() if item[0] not in _PASSING_ATTRIBUTES]
        return [kind, *sorted((item for item in kept if item[1] is not None), key=lambda i: i[0])]


def _is_given_to_library(value: Any) -> bool:
    return type(value) is FunctionType or issubclass(type(value), _SETTINGS)


def _without_dunders(items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in items if not name.startswith("__")}


def _digest_of_array(array: Any) -> str:
    """Fingerprint a tensor, an array or a table."""
    if isinstance(array, Tensor):
        if nn.parameter.is_lazy(array) or array.is_meta or array.is_nested:
            return ""
        if array.layout != torch.strided:
            entries = array.detach().to_sparse().coalesce()
            return _digest_of_array(entries.indices()) + _digest_of_array(entries.values())
        values = (array.dequantize() if array.is_quantized else array).detach().cpu()
        # As bytes, since numpy lacks some of torch's dtypes.
        content = (
            torch.empty(values.numel(), dtype=values.dtype)
            .copy_(values.flatten())
            .view(torch.uint8)
            .numpy()
        )
        return _digest([tuple(array.shape), array.dtype, _digest_of_array(content)])
    if isinstance(array, np.ndarray) and array.dtype.kind in "biufc":
        digest = hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return _digest([array.shape, array.dtype.name, digest.hexdigest()])
    if isinstance(array, np.ndarray):
        return _digest(array.tolist())
    columns = pd.DataFrame(array).items()
    return _digest([(name, _digest_of_array(column.to_numpy())) for name, column in columns])


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


@lru_cache(maxsize=4096)
def _digest_of_code(code: CodeType) -> str:
    """Fingerprint the instructions, without what the layout of the source has put into them."""
    skipped = ("NOP", "EXTENDED_ARG", "PUSH_NULL")
    steps = [step for step in dis.get_instructions(code) if step.opname not in skipped]
    offsets = [step.offset for step in steps]

    def argument(step: dis.Instruction) -> Any:
        if step.opcode in dis.hasjrel:
            return int(np.searchsorted(offsets, step.argval))
        if step.opname == "KW_NAMES":
            return code.co_consts[step.arg or 0]
        if isinstance(step.argval, CodeType):
            return _digest_of_code(step.argval)
        return sorted(map(repr, step.argval)) if isinstance(step.argval, frozenset) else step.argval

    # Whether a call is compiled as a method's depends on what else its file or its cell imports.
    body = [(step.opname.replace("LOAD_METHOD", "LOAD_ATTR"), argument(step)) for step in steps]
    return _digest([code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], body])
