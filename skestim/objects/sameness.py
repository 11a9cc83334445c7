"""Tell whether two values are the same, in any process.

`describe` goes by a value's name and arguments, which use does not change. `Fingerprint` goes by
all that it holds, and by its code.
"""

import hashlib
import inspect
import os
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from enum import Enum
from functools import partial
from numbers import Number
from types import CodeType, FunctionType, GeneratorType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator
from torch import Tensor, nn
from torch.distributions import Distribution, Transform
from torch.utils.data import DataLoader, Dataset, Sampler

from skestim.arguments import signature_of
from skestim.checks import is_same
from skestim.objects.references import ATOMS, DERIVED, attributes_of, gradient_hooks, is_a, reduced
from skestim.objects.user_code import (
    KNOWN_PACKAGES,
    digest_of,
    given_to,
    imported_by,
    inits_of,
    is_users,
    members_of,
    package_of,
    read_code,
    variables_of,
)
from skestim.runtime import generators

_MAX_DEPTH = 8
_SCALARS = (str, Number, Enum)
# Not lists and the like: a function or an object may be collecting in them.
_CONSTANTS = (*_SCALARS, tuple, np.ndarray, Tensor, FunctionType)
_PRINTED = (*ATOMS - {property, CodeType}, Enum, np.generic, np.dtype, os.PathLike)
# Their pickles leave out settings, or are whole files.
_BY_ATTRIBUTES = (nn.Module, Dataset, DataLoader, Sampler, Distribution, Transform, BaseEstimator)
_PASSING_ATTRIBUTES = {"training", "_iterator", "_unfinished", *DERIVED}


def describe(value: Any, depth: int = 0) -> str:
    """Describe a setting as text. `repr` alone could not tell two losses or two lambdas apart."""
    if value is None or type(value) in (bool, int, float, str):
        return repr(value)
    if depth > _MAX_DEPTH:
        return "..."
    inner = partial(describe, depth=depth + 1)
    if isinstance(value, Tensor | np.ndarray | np.generic):
        is_plain = isinstance(value, np.generic) or value.dtype == object
        return inner(value.tolist()) if is_plain else _digest_of_array(value)
    if isinstance(value, Mapping):
        return "{" + ", ".join(sorted(f"{k}: {inner(v)}" for k, v in value.items())) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(inner, value)) + "]"
    if isinstance(value, set | frozenset):
        return "{" + ", ".join(sorted(map(inner, value))) + "}"
    if isinstance(value, type):
        return value.__name__
    if isinstance(value, partial):
        return inner([value.func, value.args, value.keywords])
    if isinstance(value, FunctionType):
        name = read_code(value.__code__).digest if value.__name__ == "<lambda>" else value.__name__
        return name + inner(_of_types(given_to(value), _CONSTANTS))
    if isinstance(value, BaseEstimator):
        # Only what was changed, so that a release may add arguments.
        defaults = signature_of(type(value)).parameters
        given = value.get_params(deep=False).items()
        changed = {k: v for k, v in given if not is_same(v, defaults[k].default)}
        return type(value).__name__ + inner(changed)
    if isinstance(value, nn.Module):
        attributes = _of_types(vars(value), _SCALARS) | {"training": None}
        return inner([describe_layers(value), attributes, value.state_dict()])
    arguments = _of_types(_arguments_of(value), _CONSTANTS)
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value)) + (inner(arguments) if arguments else "")


def describe_layers(module: nn.Module) -> str:
    """Fingerprint the class of each layer, and the numbers and texts that it was built with."""
    layers = [
        [name, type(layer), {k: v for k, v in _arguments_of(layer).items() if _is_literal(v)}]
        for name, layer in module.named_modules()
    ]
    return digest_of(describe(layers))


def _is_literal(value: Any) -> bool:
    return all(map(_is_literal, value)) if type(value) is tuple else isinstance(value, _SCALARS)


def _arguments_of(value: Any) -> dict[str, Any]:
    """Return the attributes that are named like arguments of the object's constructor."""
    attributes, arguments = attributes_of(value), {}
    for init in map(inspect.unwrap, inits_of(type(value))):
        # A library's defaults are left out, so that a release may add arguments.
        defaults = {} if is_users(init) else given_to(init)
        for name in (attributes.keys() - {"device"}) & set(inspect.getargs(init.__code__).args):
            if name not in defaults or not is_same(attributes[name], defaults[name]):
                arguments[name] = attributes[name]
    return arguments


def _of_types(values: dict[str, Any], kinds: tuple[type, ...]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if isinstance(value, kinds)}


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
        self.code = {name: digest_of(sorted(digests)) for name, digests in self._code.items()}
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
        """Return what pickle would store of a value, except where that is no guide."""
        if type(value) is FunctionType:
            return self._function(value)
        if is_a(value, type):
            return self._class(value)
        if is_a(value, ModuleType):
            members = vars(value).items() if is_users(value) else ()
            return [value.__name__, *(item for item in members if not item[0].startswith("__"))]
        if type(value) is MethodType:
            return [value.__func__, value.__self__]
        if type(value) is GeneratorType and (frame := value.gi_frame) is not None:
            code = read_code(frame.f_code)
            named = map(frame.f_globals.get, sorted(code.globals))
            return [code.digest, frame.f_lasti, *frame.f_locals.items(), *named]
        if is_a(value, Tensor):
            return [_digest_of_array(value), *gradient_hooks(value)]
        if type(value) in (np.ndarray, np.memmap):
            return [_digest_of_array(value)]
        if is_a(value, dict | MappingProxyType):
            factory = value.default_factory if is_a(value, defaultdict) else None
            return [*value.items(), *attributes_of(value).items(), factory]
        if is_a(value, set | frozenset):  # Their order differs between processes.
            return sorted(value, key=describe)
        if is_a(value, list | deque):
            return value  # type: ignore[no-any-return]
        if is_a(value, torch.jit.ScriptModule):  # Its code and its attributes are compiled.
            return [_digest_of_script(value), *value.children(), *value.parameters(False)]
        if type(value) is torch.jit.ScriptFunction:
            self._code[str(value.name)].add(digest := _digest_of_script(value))
            return [digest]
        if is_a(value, _BY_ATTRIBUTES) or is_users(type(value)):
            return [type(value), *_lasting_attributes(value)]
        maker, *parts = reduced(value)
        return [type(value), getattr(maker, "__name__", maker), *parts]

    def _function(self, function: FunctionType) -> list[Any]:
        code, variables = function.__code__, variables_of(function)
        if not is_users(function):
            # Of an installed package, one function counts, and not all that it calls. The code of
            # the known ones is taken to mean the same in every version.
            digest = "" if package_of(function) in KNOWN_PACKAGES else read_code(code).digest
            # A decorator or a factory may enclose the user's code, or data.
            enclosed = [v for v in variables.values() if is_a(v, (FunctionType, *_BY_ATTRIBUTES))]
            return [function.__name__, digest, *enclosed, getattr(function, "__wrapped__", None)]
        self._code[code.co_qualname.rpartition("<locals>.")[2]].add(read_code(code).digest)
        named = variables | imported_by(function)
        return [read_code(code).digest, *vars(function).items(), *named.items()]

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


def _lasting_attributes(value: Any) -> list[tuple[str, Any]]:
    """Return an object's attributes in order, less those that using it sets."""
    attributes = attributes_of(value)
    if is_a(value, nn.Module):  # The keys of hooks are counted through the process.
        hooks = {k: v for k, v in attributes.items() if k[0] == "_" and "_hooks" in k}
        attributes |= {k: list(v.values()) for k, v in hooks.items() if isinstance(v, dict)}
    passing = {*_PASSING_ATTRIBUTES, *getattr(type(value), "_unsaved", ())}
    names = sorted(attributes.keys() - passing)
    return [(name, attributes[name]) for name in names if attributes[name] is not None]


def _digest_of_array(array: Any) -> str:
    if not isinstance(array, Tensor):
        if array.dtype.kind not in "biufc":
            return digest_of(array.tolist())
        digest = hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return digest_of([array.shape, array.dtype.name, digest.hexdigest()])
    if nn.parameter.is_lazy(array) or array.is_meta or array.is_nested:
        return ""
    if array.layout != torch.strided:
        entries = array.detach().to_sparse().coalesce()
        return _digest_of_array(entries.indices()) + _digest_of_array(entries.values())
    values = (array.dequantize() if array.is_quantized else array).detach().cpu()
    # As bytes, since numpy lacks some of torch's dtypes.
    content = torch.empty(values.numel(), dtype=values.dtype).copy_(values.flatten())
    digest_of_bytes = _digest_of_array(content.view(torch.uint8).numpy())
    return digest_of([tuple(array.shape), array.dtype, digest_of_bytes])


def _digest_of_script(script: Any) -> str:
    """Fingerprint TorchScript, with the functions that it calls. A container has no code."""
    graph = script.inlined_graph.str() if hasattr(script, "inlined_graph") else ""
    # Classes of one name are numbered through the process, and comments have the source's place.
    return digest_of(re.sub(r"___torch_mangle_\d+\.| # .*", "", graph))
