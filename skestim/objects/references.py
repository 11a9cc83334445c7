"""Find what a value holds, as pickle's reducers tell it, and what its code gets at by name."""

import copyreg
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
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
    inits_of,
    is_users,
    members_of,
    package_of,
    read_code,
    variables_of,
)

ATOMS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, CodeType, property}
    | {torch.dtype, torch.device}
)
"""The types that hold nothing and cannot change."""
BOUND_BUILTINS = (BuiltinMethodType, MethodWrapperType)
WEAK: tuple[type[Any], ...] = (weakref.ref, *weakref.ProxyTypes)
GRADIENT_HOOKS = {
    "_backward_hooks": "register_hook",
    "_post_accumulate_grad_hooks": "register_post_accumulate_grad_hook",
}
REGISTRIES = ("_parameters", "_buffers", "_modules")
_TABLES = [name for name, part in vars(nn.Module()).items() if isinstance(part, dict | set)]
DERIVED = ("_flat_weights", "_flat_weight_refs", "_compiled_call_impl")
"""What torch works out again from a module's other attributes."""

UNCHANGING = (*ATOMS, type, ModuleType, tuple, frozenset, Enum, FunctionType, *BOUND_BUILTINS)
_MAX_NAMED_ITEMS = 1000


class Uncopyable:
    """Stands for the parts of a lock, an open file or another object that pickle refuses."""


def is_a(value: object, kinds: Any) -> bool:
    """Do as `isinstance` does, without being fooled by a weak proxy."""
    return issubclass(type(value), kinds)


def walk(roots: Iterable[Any], enters: Callable[[Any], bool] | None = None) -> Iterator[Any]:
    """Yield the roots and all that they hold, once each. Only what it `enters` is looked into."""
    seen: dict[int, Any] = {}  # The objects are kept, or else a later one could get the same id.
    stack = list(roots)
    while stack:
        if type(value := stack.pop()) not in ATOMS and id(value) not in seen:
            seen[id(value)] = value
            yield value
            if enters is None or enters(value):
                stack += parts_of(value)


def by_id(values: Iterable[Any]) -> dict[int, Any]:
    """Return the values as a memo of `copy.deepcopy` has those that it is to share."""
    return {id(value): value for value in values}


def parts_of(value: Any) -> Iterable[Any]:
    """Return what a value refers to directly, other than through its class or a global."""
    kind: Any = type(value)
    if kind in (dict, OrderedDict):
        return [*value, *value.values()] if value else ()
    if kind in (list, tuple, set, frozenset):
        return value  # type: ignore[no-any-return]
    if issubclass(kind, Tensor):
        return [*vars(value).values(), *gradient_hooks(value)]
    if issubclass(kind, type | ModuleType):
        return ()
    if kind is FunctionType:
        return [*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__, vars(value)]
    if kind is CellType:
        return [value.cell_contents] if value != CellType() else []
    if issubclass(kind, (MethodType, *BOUND_BUILTINS)):
        return [value.__self__, getattr(value, "__func__", None)]
    if issubclass(kind, WEAK):
        return [referent(value)]
    if hasattr(kind, "__deepcopy__") or kind.__getstate__ is nn.Module.__getstate__:
        attributes = getattr(value, "__dict__", {})
        skipped = {*DERIVED, *empty_tables(attributes)}
        return [part for name, part in attributes.items() if name not in skipped]
    return reduced(value)[1:]


def empty_tables(attributes: dict[str, Any]) -> list[str]:
    """Name a layer's tables of hooks and weights that hold nothing. They are most of its parts."""
    plain = [name for name in _TABLES if type(attributes.get(name)) in (dict, OrderedDict, set)]
    return [name for name in plain if not attributes[name]]


def reduced(value: Any) -> Sequence[Any]:
    """Return what pickle stores of an object: how it is made, and then what it is made of."""
    try:
        reduce = copyreg.dispatch_table.get(type(value))
        result = reduce(value) if reduce else value.__reduce_ex__(4)
    except Exception:
        return [None, Uncopyable]
    if isinstance(result, str):  # It is known by its name, and may wrap a function.
        return [result, getattr(value, "__wrapped__", None)]
    return [*result[:3], *(list(items) for items in result[3:5] if items is not None)]


def changeable_parts(values: Iterable[Any]) -> dict[int, Any]:
    """Return the values and what they hold, less code and whatever else cannot change."""
    return by_id(part for part in walk(values) if not is_a(part, UNCHANGING))


def holds_foreign_code(value: Any) -> bool:
    """Tell whether a value holds code that is not of Python, skestim or what it is built on."""
    code = (part if isinstance(part, type | FunctionType) else type(part) for part in walk([value]))
    return any(package_of(part) not in KNOWN_PACKAGES or is_users(part) for part in code)


def named_by_code(
    values: Iterable[Any], methods: Sequence[str] | None = None
) -> Iterator[tuple[FunctionType, str, Any]]:
    """Yield what code gets at by name: the function, the name of its variable, and the object.

    The code is that of the functions among `values`, of these `methods` of the classes and other
    objects (by default, all), and of whatever it calls. Only the attributes and keys that the code
    spells out are followed, since a global such as a dict of settings may hold much that is unused.
    """
    values = list(values)
    classes = dict.fromkeys(value if is_a(value, type) else type(value) for value in values)
    members = [member for cls in classes for member in members_of(cls)]
    functions = values + [member for name, member in members if not methods or name in methods]
    seen = set()
    while functions:
        if type(function := functions.pop()) is not FunctionType or function in seen:
            continue
        seen.add(function)
        keys = read_code(function.__code__).keys if is_users(function) else set()
        named = [*variables_of(function).items(), *(item for item in members if item[0] in keys)]
        visited = set()
        while named:
            name, value = named.pop()
            if type(value) not in ATOMS and id(value) not in visited:
                visited.add(id(value))
                yield function, name, value
                is_built = is_a(value, type) and "__init__" in (methods or ())
                functions += inits_of(value) if is_built else [value]
                named += [(name, part) for part in _spelt_out(value, keys)]


def _spelt_out(value: Any, keys: set[str]) -> Iterable[Any]:
    """Return the parts of a value that code with these attributes and strings may use."""
    if is_a(value, dict):
        value = [value[key] for key in keys if key in value] or list(value.values())
    if is_a(value, list | tuple):
        return value if len(value) <= _MAX_NAMED_ITEMS else ()
    if is_a(value, nn.Module):
        return layers_and_weights(value)
    if type(value) is partial:
        return [value.func, *value.args, *value.keywords.values()]
    if is_a(value, (MethodType, *BOUND_BUILTINS, *WEAK)):
        return parts_of(value)
    if is_a(value, type | ModuleType) and not is_users(value):
        return ()
    return [part for name, part in getattr(value, "__dict__", {}).items() if name in keys]


def layers_and_weights(module: nn.Module) -> list[nn.Module | Tensor]:
    """Return a module, its submodules, its parameters and its buffers."""
    return [*module.modules(), *module.parameters(), *module.buffers()]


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
        return weak() if is_a(weak, weakref.ref) else weak.__reduce_ex__.__self__
    except (ReferenceError, AttributeError):
        return None
