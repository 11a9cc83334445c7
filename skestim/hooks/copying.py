"""Copy a hook's own state, and share what it merely refers to."""

import inspect
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from functools import partial
from traceback import walk_stack
from types import FunctionType, MethodType
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import pandas as pd
import torch

from skestim.objects.copying import deep_copy, holds_uncopyable
from skestim.objects.references import ATOMS, BOUND_BUILTINS, attributes_of
from skestim.objects.user_code import inits_of, is_users, members_of, read_code, variables_of

_FUNCTIONS = (FunctionType, MethodType, partial, *BOUND_BUILTINS)
# Not their subclasses: a tracker may be one.
_CONTAINERS = (list, set, frozenset, deque, dict, OrderedDict, defaultdict, Counter)
_DATA = (
    *(bytearray, np.ndarray, pd.DataFrame, pd.Series, torch.Tensor, torch.nn.Module),
    *(random.Random, np.random.RandomState, np.random.Generator, torch.Generator),
)
# All that a hook has been given, as an argument or as an attribute, by its id.
_GIVEN = WeakValueDictionary[int, Any]()


def note_given(arguments: Iterable[Any]) -> None:
    """Remember a hook's arguments, to tell them later from what the hook has made itself."""
    for value in arguments:
        if type(value) in _CONTAINERS or type(value) is tuple:
            note_given(value.values() if isinstance(value, dict) else value)
        elif type(value).__weakrefoffset__:
            _GIVEN[id(value)] = value


def note_assigned(hook: object, hook_class: type, name: str, value: object) -> None:
    """Count ``hook.name = value`` as an argument, unless a hook's own code is at work."""
    # Copying and unpickling fill slots by assignment, too.
    if type(value) in ATOMS or inspect.ismemberdescriptor(getattr(type(hook), name, None)):
        return
    callers = walk_stack(sys._getframe(2))  # From the caller of `__setattr__` outwards.
    if not any(isinstance(frame.f_locals.get("self"), hook_class) for frame, _ in callers):
        note_given([value])


def copy_hook(hook: Any, hook_class: type, memo: dict[int, Any], losses: Iterable[Any]) -> Any:
    """Copy a hook with its data, the objects that it has made, and the hooks and losses within it.

    A function, a method or a partial has no state of its own, and is returned as it is.
    """
    if isinstance(hook, _FUNCTIONS):
        return memo.setdefault(id(hook), hook)
    for value in _referents(hook, hook_class, {id(hook), *map(id, losses)}):
        memo.setdefault(id(value), value)
    return deep_copy(hook, memo)


def _referents(owner: Any, hook_class: type, own: set[int]) -> Iterator[Any]:
    """Yield what `owner` refers to and does not own. `own` collects the ids of the rest."""
    named = _class_names(type(owner))
    # Only of hooks is it known what they were given. For other objects, names have to tell.
    inits = [] if isinstance(owner, hook_class) else inits_of(type(owner))
    arguments = {name for init in inits for name in inspect.getargs(init.__code__).args}

    def visit(value: Any, made: set[str]) -> Iterator[Any]:
        if type(value) in ATOMS or id(value) in own or isinstance(value, _DATA):
            return
        if type(value) in _CONTAINERS or isinstance(value, tuple):
            own.add(id(value))
            for item in [*value, *value.values()] if isinstance(value, dict) else value:
                yield from visit(item, made)
        elif isinstance(value, _FUNCTIONS):
            if not any(part is owner for part in _bound_to(value)):
                yield value
        elif isinstance(value, hook_class) or _is_made(value, made):
            own.add(id(value))
            yield from _referents(value, hook_class, own)
        else:
            yield value

    for name, value in attributes_of(owner).items():
        yield from visit(value, set() if name.strip("_") in arguments else named)


def _is_made(value: Any, class_names: set[str]) -> bool:
    """Tell whether a hook has made an object itself, and it is no queue or writer."""
    if type(value).__name__ not in class_names or id(value) in _GIVEN:
        return False
    return is_users(type(value)) or not holds_uncopyable(value)


def _class_names(cls: type) -> set[str]:
    """Return the names of the classes that a class's code, and what that calls, may make."""
    pending, seen, names = (
        [*inits_of(cls), *(member for _, member in members_of(cls))],
        set(),
        set(),
    )
    while pending:
        if isinstance(value := pending.pop(), type):
            names.add(value.__name__)
        elif isinstance(value, FunctionType) and value not in seen:
            seen.add(value)
            names |= read_code(value.__code__).globals | read_code(value.__code__).keys
            pending += variables_of(value).values()
    return names


def _bound_to(function: Any) -> list[Any]:
    if isinstance(function, partial):
        return [*_bound_to(function.func), *function.args, *function.keywords.values()]
    if isinstance(function, FunctionType):
        return list(variables_of(function).values())
    return [getattr(function, "__self__", None)]
