"""Fingerprint the user's code, and the values that it works with."""

import copyreg
import dis
import hashlib
import inspect
import operator
import os
import re
from collections import defaultdict, deque
from collections.abc import Iterable
from enum import Enum
from functools import lru_cache, partial
from types import (
    CodeType,
    FunctionType,
    GeneratorType,
    MappingProxyType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator
from torch import Tensor, nn
from torch.distributions import Distribution, Transform
from torch.utils.data import DataLoader, Dataset, Sampler

from skestim.objects.references import ATOMS, attributes_of, gradient_hooks
from skestim.objects.user_code import (
    KNOWN_PACKAGES,
    imported_by,
    is_users,
    members_of,
    names_in,
    package_of,
    variables_of,
)
from skestim.runtime import generators

_PRINTED = (*ATOMS - {property, CodeType}, Enum, np.generic, np.dtype, os.PathLike, slice)
_PRINTED += (operator.itemgetter, operator.attrgetter, MethodDescriptorType)
_SETTINGS = (nn.Module, Dataset, DataLoader, Sampler, Distribution, Transform)
_PASSING_ATTRIBUTES = {
    "training",
    "_iterator",
    "_flat_weight_refs",
    "_compiled_call_impl",
    "_unfinished",
}


class Fingerprint:
    """Follows `values` to all that they hold, and the user's functions to their globals.

    Whatever is within reach counts, used or not: two fits may seem to differ, but not to be equal.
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
        self._code: defaultdict[str, set[str]] = defaultdict(set)
        self._hash = hashlib.sha256()
        # The objects are kept, or else a later one could get the same `id`.
        self._seen: dict[int, tuple[int, Any]] = {}
        if without_weights is not None:
            weights = [*without_weights.parameters(), *without_weights.buffers()]
            self._seen = {id(weight): (place, weight) for place, weight in enumerate(weights)}
            values = [values, [(w.requires_grad, gradient_hooks(w)) for w in weights]]
        queue = deque([values])
        while queue:
            queue += self._add(queue.popleft())
        self.code = {name: _digest(sorted(digests)) for name, digests in self._code.items()}
        self.digest = self._hash.hexdigest()[:16]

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
        if generators.is_global(value):  # The fit seeds them.
            return ()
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
            members = vars(value).items() if is_users(value) else ()
            return [value.__name__, *(item for item in members if not item[0].startswith("__"))]
        if issubclass(kind, Tensor):
            return [_digest_of_array(value), *gradient_hooks(value)]
        if issubclass(kind, np.ma.MaskedArray):
            return [value.data, value.mask]
        if issubclass(kind, np.ndarray):
            return [_digest_of_array(value)]
        if issubclass(kind, pd.DataFrame | pd.Series):
            return [_digest_of_array(value), value.index.to_numpy()]
        if issubclass(kind, dict | MappingProxyType):
            factory = value.default_factory if issubclass(kind, defaultdict) else None
            return [*value.items(), *attributes_of(value).items(), factory]
        if kind is GeneratorType and (frame := value.gi_frame) is not None:
            place = [_digest_of_code(frame.f_code), frame.f_lasti]
            names = sorted(names_in(frame.f_code).globals)
            return [*place, *frame.f_locals.items(), *map(frame.f_globals.get, names)]
        if issubclass(kind, set | frozenset):
            printed = [item for item in value if isinstance(item, (*_PRINTED, tuple))]
            return [*sorted(map(repr, printed)), *(value - set(printed))]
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
            # Of an installed package, one function counts, and not all that it calls. The code of
            # the known ones is taken to mean the same in every version.
            digest = "" if package_of(function) in KNOWN_PACKAGES else _digest_of_code(code)
            # A decorator or a factory may enclose the user's code, or data.
            enclosed = [v for v in variables.values() if _is_given_to_library(v)]
            return [function.__name__, digest, *enclosed, getattr(function, "__wrapped__", None)]
        digest = _digest_of_code(code)
        self._code[code.co_qualname.rpartition("<locals>.")[2]].add(digest)
        defaults = [function.__defaults__, function.__kwdefaults__]
        variables |= imported_by(function)
        return [digest, *defaults, *vars(function).items(), *variables.items()]

    def _class(self, cls: type) -> list[Any]:
        methods = [getattr(cls, name, None) for name in ("forward", "__call__")]
        members = [
            (name, member)
            for name, member in members_of(cls)
            if (type(member) is FunctionType or not name.startswith(("__", "_abc_")))
            and name != "__annotate_func__"
        ]
        if issubclass(cls, torch.optim.Optimizer):
            # When the class is first used, torch puts a wrapper around `step` into it.
            steps = [cls.step, *(member for name, member in members if name == "step")]
            methods += dict.fromkeys(map(inspect.unwrap, steps))
            members = [(name, member) for name, member in members if name != "step"]
        methods = [
            m for m in methods if type(m) is FunctionType and package_of(m) not in KNOWN_PACKAGES
        ]
        return [cls.__name__, *methods, *sorted(members, key=lambda member: member[0])]

    def _object(self, value: Any) -> list[Any]:
        kind, attributes = type(value), attributes_of(value)
        if issubclass(kind, torch.jit.ScriptModule):  # Its code and its attributes are compiled.
            return [_digest_of_script(value), *value.children(), *value.parameters(False)]
        if kind is torch.jit.ScriptFunction:
            self._code[value.name].add(digest := _digest_of_script(value))
            return [digest]
        if issubclass(kind, nn.Module):  # The keys of hooks are counted through the process.
            hooks = {k: v for k, v in attributes.items() if k[0] == "_" and "_hooks" in k}
            attributes |= {k: list(v.values()) for k, v in hooks.items() if isinstance(v, dict)}
        elif issubclass(kind, BaseEstimator):  # skestim's would be written as a file to be pickled.
            unsaved = getattr(value, "_unsaved", ())
            attributes = {k: v for k, v in attributes.items() if k not in unsaved}
        elif not (issubclass(kind, _SETTINGS) or is_users(kind)):
            return [kind, *_as_pickled(value)]
        kept = [item for item in attributes.items() if item[0] not in _PASSING_ATTRIBUTES]
        return [kind, *sorted((item for item in kept if item[1] is not None), key=lambda i: i[0])]


def _as_pickled(value: Any) -> list[Any]:
    """Return the state of a library's object. A file or a lock has none to compare."""
    try:
        reduce = copyreg.dispatch_table.get(type(value))
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    except Exception:
        return []
    if isinstance(reduced, str):  # It is known by its name, and may wrap a function.
        return [reduced, getattr(value, "__wrapped__", None)]
    return [*reduced[1:3], *(list(items) for items in reduced[3:5] if items is not None)]


def _is_given_to_library(value: Any) -> bool:
    return type(value) is FunctionType or issubclass(type(value), _SETTINGS)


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


def _digest_of_script(script: Any) -> str:
    """Fingerprint TorchScript, with the functions that it calls. A container has no code."""
    graph = script.inlined_graph.str() if hasattr(script, "inlined_graph") else ""
    # Classes of one name are numbered through the process, and comments have the source's place.
    return _digest(re.sub(r"___torch_mangle_\d+\.| # .*", "", graph))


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
