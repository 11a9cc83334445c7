"""Copy a hook's own state, and share what it merely refers to."""

import inspect
import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from types import FunctionType, MethodType
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import pandas as pd
import torch

from skestim.objects.copying import deep_copy
from skestim.objects.references import (
    ATOMS,
    BOUND_BUILTINS,
    References,
    attributes_of,
    named_by_code,
)
from skestim.objects.user_code import is_users, members_of, names_in, variables_of

_FUNCTIONS = (FunctionType, MethodType, partial, *BOUND_BUILTINS)
# Not their subclasses: a tracker may be one.
_CONTAINERS = (list, set, frozenset, deque, dict, OrderedDict, defaultdict, Counter)
_DATA = (
    *(bytearray, np.ndarray, pd.DataFrame, pd.Series, torch.Tensor, torch.nn.Module),
    *(random.Random, np.random.RandomState, np.random.Generator, torch.Generator),
)
# All that has been passed to the constructor of a hook, by its id.
_GIVEN = WeakValueDictionary[int, Any]()


def note_given(arguments: Iterable[Any]) -> None:
    """Remember a hook's arguments, to tell them later from what the hook has made itself."""
    for value in arguments:
        if type(value) in _CONTAINERS or type(value) is tuple:
            note_given(value.values() if isinstance(value, dict) else value)
        elif type(value).__weakrefoffset__:
            _GIVEN[id(value)] = value


def copy_hook(hook: Any, hook_class: type, memo: dict[int, Any], losses: Iterable[Any]) -> Any:
    """Copy a hook with its data, the objects that it has made, and the hooks and losses within it.

    A function, a method or a partial has no state of its own, and is returned as it is.
    """
    if isinstance(hook, _FUNCTIONS):
        return memo.setdefault(id(hook), hook)
    for value in _referents(hook, hook_class, {id(hook), *map(id, losses)}):
        memo.setdefault(id(value), value)
    return deep_copy(hook, memo)


def refer_to(hooks: list[Any], wanted: Collection[int]) -> bool:
    """Tell whether the hooks get at an object with one of these ids, also by a global name."""
    # skestim's own hooks change nothing, and may hold the whole estimator.
    hooks = [hook for hook in hooks if not getattr(hook, "_reports", False)]
    graph = References(hooks)
    beside_estimators = graph.spread([id(hooks)], graph.held, lambda x: not hasattr(type(x), "fit"))
    held = [graph.objects[key] for key in beside_estimators]
    methods = [member for hook in hooks for _, member in members_of(type(hook))]
    return not beside_estimators.isdisjoint(wanted) or bool(named_by_code(held + methods, wanted))


def _referents(owner: Any, hook_class: type, own: set[int]) -> Iterator[Any]:
    """Yield what `owner` refers to and does not own. `own` collects the ids of the rest."""
    named = _class_names(type(owner))
    # Only of hooks is it known what they were given. For other objects, names have to tell.
    inits = [] if isinstance(owner, hook_class) else _inits(type(owner))
    arguments = {name for init in inits for name in inspect.getargs(init.__code__).args}

    def visit(value: Any, made: set[str]) -> Iterator[Any]:
        if type(value) in ATOMS or id(value) in own or isinstance(value, _DATA):
            return
        is_made = type(value).__name__ in made and id(value) not in _GIVEN
        if type(value) in _CONTAINERS or isinstance(value, tuple):
            own.add(id(value))
            for item in [*value, *value.values()] if isinstance(value, dict) else value:
                yield from visit(item, made)
        elif isinstance(value, _FUNCTIONS):
            if not any(part is owner for part in _bound_to(value)):
                yield value
        elif isinstance(value, hook_class) or (is_made and _can_copy(value)):
            own.add(id(value))
            yield from _referents(value, hook_class, own)
        else:
            yield value

    for name, value in attributes_of(owner).items():
        yield from visit(value, set() if name.strip("_") in arguments else named)


def _inits(cls: type) -> list[FunctionType]:
    inits = [vars(base).get("__init__") for base in cls.__mro__]
    return [init for init in inits if isinstance(init, FunctionType)]


def _class_names(cls: type) -> set[str]:
    """Return the names of the classes that a class's code, and what that calls, may make."""
    pending, seen, names = [*_inits(cls), *(member for _, member in members_of(cls))], set(), set()
    while pending:
        if isinstance(value := pending.pop(), type):
            names.add(value.__name__)
        elif isinstance(value, FunctionType) and value not in seen:
            seen.add(value)
            names |= names_in(value.__code__).globals | names_in(value.__code__).keys
            pending += variables_of(value).values()
    return names


def _can_copy(value: Any) -> bool:
    """Tell a meter from a queue or a writer, which is of no use with only some parts copied."""
    return is_users(type(value)) or not References(value).uncopyable


def _bound_to(function: Any) -> list[Any]:
    if isinstance(function, partial):
        return [*_bound_to(function.func), *function.args, *function.keywords.values()]
    if isinstance(function, FunctionType):
        return list(variables_of(function).values())
    return [getattr(function, "__self__", None)]
