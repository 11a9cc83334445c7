"""Find all the objects that a value refers to."""

import copyreg
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterable
from enum import Enum
from functools import partial
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

import torch
from torch import Tensor, nn

from skestim.objects.user_code import (
    KNOWN_PACKAGES,
    defaults_of,
    is_users,
    members_of,
    names_in,
    package_of,
    variables_of,
)

ATOMS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, CodeType, property}
    | {torch.dtype, torch.device}
)
"""The types that hold nothing and cannot change."""
BOUND_BUILTINS = (BuiltinMethodType, MethodWrapperType)
WEAK: tuple[type[Any], ...] = (weakref.ref, *weakref.ProxyTypes)
CLOSED = (FunctionType, CellType, Tensor, *BOUND_BUILTINS, *WEAK)
"""What these refer to, `copy.deepcopy` does not copy. For a tensor, that is its hooks."""
GRADIENT_HOOKS = {
    "_backward_hooks": "register_hook",
    "_post_accumulate_grad_hooks": "register_post_accumulate_grad_hook",
}

_UNCHANGING = (*ATOMS, type, ModuleType, tuple, frozenset, Enum, FunctionType, *BOUND_BUILTINS)
_DICTS, _SEQUENCES = (dict, OrderedDict), (list, tuple, set, frozenset)
REGISTRIES = ("_parameters", "_buffers", "_modules")
DERIVED = ("_flat_weights", "_flat_weight_refs", "_compiled_call_impl")
"""What torch works out again from a module's other attributes."""
_NOT_EXTRA = {*REGISTRIES, *DERIVED}
_USUALLY_EMPTY = {name for name, value in vars(nn.Module()).items() if not value}
_MAX_NAMED_ITEMS = 1000


class References:
    """The objects that can be reached from `root`, other than through classes and globals.

    The search does not enter the objects whose ids are in `known`.

    Attributes
    ----------
    objects : dict
        Each object by its id. All else here holds ids.
    held, holders : dict of lists
        What each object refers to directly, and what refers to it.
    uncopyable : list
        The locks, open files and other objects that refuse to be copied.
    """

    def __init__(self, root: Any, known: Collection[int] = ()) -> None:
        self.objects: dict[int, Any] = {}
        self.held: defaultdict[int, list[int]] = defaultdict(list)
        self.holders: defaultdict[int, list[int]] = defaultdict(list)
        self.uncopyable: list[int] = []
        stack = [(root, 0)]
        while stack:
            value, holder = stack.pop()
            if (key := id(value)) in known:
                continue
            self.held[holder].append(key)
            self.holders[key].append(holder)
            if key in self.objects:
                continue
            self.objects[key] = value
            if (parts := _parts(value)) is None:
                self.uncopyable.append(key)
            else:
                stack += [(part, key) for part in parts if type(part) not in ATOMS]

    def of_type(self, kinds: Any) -> list[int]:
        """Return the instances of `kinds`. Unlike `isinstance`, a weak proxy does not fool it."""
        return [key for key, value in self.objects.items() if issubclass(type(value), kinds)]

    def spread(
        self,
        start: Iterable[int],
        links: dict[int, list[int]],
        passes: Callable[[Any], bool] = lambda _: True,
    ) -> set[int]:
        """Return `start`, and all that `links` lead to from there through objects that pass."""
        found = set(stack := list(start))
        while stack:
            for key in links.get(stack.pop(), ()):
                if key not in found and key in self.objects and passes(self.objects[key]):
                    found.add(key)
                    stack.append(key)
        return found


def _parts(value: Any) -> Iterable[Any] | None:
    """Return what a value refers to directly, or `None` if it cannot be copied."""
    kind = type(value)
    if kind in _DICTS:
        return [*value, *value.values()]
    if kind in _SEQUENCES:
        return value  # type: ignore[no-any-return]
    if issubclass(kind, Tensor):
        return [*vars(value).values(), *gradient_hooks(value)]
    has_own_copy = hasattr(kind, "__deepcopy__")
    if issubclass(kind, nn.Module) and (has_own_copy or kind.__getstate__ in _PLAIN_STATES):
        return [*map(vars(value).get, REGISTRIES), *extras_of(value)]
    if kind in ATOMS or issubclass(kind, type | ModuleType):
        return ()
    if kind is FunctionType:
        return [*(value.__closure__ or ()), *defaults_of(value), *vars(value).values()]
    if kind is CellType:
        return [value.cell_contents] if value != CellType() else []
    if kind is MethodType:
        return value.__self__, value.__func__
    if issubclass(kind, BOUND_BUILTINS):
        return [value.__self__]
    if issubclass(kind, WEAK):
        return [referent(value)]
    if has_own_copy:
        return list(getattr(value, "__dict__", {}).values())
    try:
        reduce = copyreg.dispatch_table.get(kind)
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    except Exception:
        return None
    if isinstance(reduced, str):
        return ()
    return [*reduced[1:3], *(list(items) for items in reduced[3:5] if items is not None)]


_PLAIN_STATES = (nn.Module.__getstate__, nn.RNNBase.__getstate__)


def holds_objects(params: Any) -> bool:
    """Tell whether a dict of arguments has anything in it that would need to be copied."""
    values = params.values() if isinstance(params, dict) else [params]
    items = (item for value in values for item in (value if type(value) is tuple else [value]))
    return any(type(item) not in ATOMS and not isinstance(item, type) for item in items)


def holds_foreign_code(value: Any) -> bool:
    """Tell whether a value holds code that is not of Python, skestim or what it is built on."""
    parts = References(value).objects.values()
    code = (part if isinstance(part, type | FunctionType) else type(part) for part in parts)
    return any(package_of(part) not in KNOWN_PACKAGES or is_users(part) for part in code)


def changeable_parts(value: Any) -> dict[int, Any]:
    """Return by id what `value` holds, itself included, less code and what cannot change."""
    objects = References(value).objects
    return {key: part for key, part in objects.items() if not issubclass(type(part), _UNCHANGING)}


def named_state(callables: Collection[Any]) -> dict[int, Any]:
    """Return by id what these get at as globals or enclosed variables, and so cannot be copied."""
    members = [member for value in callables for _, member in members_of(type(value))]
    functions = [value for value in (*callables, *members) if type(value) is FunctionType]
    named = [value for function in functions for value in variables_of(function).values()]
    return changeable_parts(tuple(named))


def extras_of(layer: nn.Module) -> list[Any]:
    """Return the objects that a layer holds besides its parameters, buffers and submodules."""
    return [
        part
        for name, part in vars(layer).items()
        if (name not in _USUALLY_EMPTY or part)
        and name not in _NOT_EXTRA
        and type(part) not in ATOMS
    ]


def gradient_hooks(tensor: Tensor) -> list[Any]:
    """Return the hooks on a tensor's gradient."""
    return [
        hook for name in GRADIENT_HOOKS for hook in (getattr(tensor, name, None) or {}).values()
    ]


def memory_of(tensor: Tensor) -> int:
    """Return a number that is the same for a tensor and its views, and for no other."""
    try:
        return tensor.untyped_storage().data_ptr() or id(tensor)
    except (RuntimeError, ValueError):  # It is sparse or lazy.
        return id(tensor)


def attributes_of(value: Any) -> dict[str, Any]:
    """Return an object's attributes, slots included, whatever its ``__getstate__`` does."""
    try:
        state: Any = object.__getstate__(value)
    except TypeError:
        return {}
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else dict(state or {})


def referent(weak: Any) -> Any:
    """Return what a weak reference or proxy stands for, or `None` if that is gone."""
    try:
        return weak() if issubclass(type(weak), weakref.ref) else weak.__reduce_ex__.__self__
    except (ReferenceError, AttributeError):
        return None


def named_by_code(values: Iterable[Any], wanted: Collection[int]) -> tuple[str, str] | None:
    """Find a function that gets at a `wanted` object by a name, and return it with that name.

    The search starts with the functions among `values`, and with what calling the others runs. It
    follows only the attributes and keys that the code spells out, since a global such as a dict of
    settings may hold much that is not used.
    """
    values = list(values)
    classes = dict.fromkeys(type(value) for value in values if callable(value))
    members = [member for cls in classes for member in members_of(cls)]
    stack = [value for value in values if type(value) is FunctionType]
    stack += [member for name, member in members if name in ("forward", "__call__")]
    seen = set()
    while stack:
        if type(function := stack.pop()) is not FunctionType or function in seen:
            continue
        seen.add(function)
        keys = names_in(function.__code__).keys if is_users(function) else frozenset()
        named = [
            *variables_of(function).items(),
            *(("a default", value) for value in defaults_of(function)),
        ]
        named += [(name, member) for name, member in members if name in keys]
        visited = set()
        while named:
            name, value = named.pop()
            if id(value) in wanted:
                return function.__qualname__, name
            if type(value) is FunctionType:
                stack.append(value)
            elif type(value) not in ATOMS and id(value) not in visited:
                visited.add(id(value))
                named += [(name, part) for part in _named_parts(value, keys)]
    return None


def _named_parts(value: Any, keys: frozenset[str]) -> Iterable[Any]:
    kind = type(value)
    if issubclass(kind, WEAK):
        return [referent(value)]
    if issubclass(kind, dict) and (named := [value[key] for key in keys if key in value]):
        return named
    if issubclass(kind, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return items if len(items) <= _MAX_NAMED_ITEMS else ()
    if issubclass(kind, nn.Module):
        return [*value.modules(), *value.parameters(), *value.buffers()]
    if kind is partial:
        return [value.func, *value.args, *value.keywords.values()]
    if issubclass(kind, (MethodType, *BOUND_BUILTINS)):
        return [value.__self__, getattr(value, "__func__", None)]
    if issubclass(kind, type | ModuleType) and not is_users(value):
        return ()
    return [part for name, part in getattr(value, "__dict__", {}).items() if name in keys]
