"""Copy a hook's own state, and share what it merely refers to."""

import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from functools import partial
from types import FunctionType, MethodType
from typing import Any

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


def copy_hook(hook: Any, hook_class: type, memo: dict[int, Any]) -> Any:
    """Copy a hook with its data, the objects that its ``__init__`` made, and the hooks within it.

    A function, a method or a partial has no state of its own, and is returned as it is.
    """
    if isinstance(hook, _FUNCTIONS):
        return memo.setdefault(id(hook), hook)
    for value in _referents(hook, hook_class, {id(hook)}):
        memo.setdefault(id(value), value)
    return deep_copy(hook, memo)


def refer_to(hooks: list[Any], value: Any) -> bool:
    """Tell whether the hooks can get at `value`: through what they hold, or by a global name."""
    # skestim's own hooks change nothing, and may hold the whole estimator.
    hooks = [hook for hook in hooks if not getattr(hook, "_reports", False)]
    held = References(hooks).objects
    methods = [member for hook in hooks for _, member in members_of(type(hook))]
    return id(value) in held or named_by_code([*held.values(), *methods], {id(value)}) is not None


def _referents(owner: Any, hook_class: type, own: set[int]) -> Iterator[Any]:
    """Yield what `owner` refers to and does not own. `own` collects the ids of the rest."""
    inits = [vars(base).get("__init__") for base in type(owner).__mro__]
    codes = [init.__code__ for init in inits if isinstance(init, FunctionType)]
    named = {name for code in codes for name in names_in(code).globals | names_in(code).keys}
    named.update(name for code in codes for name in code.co_freevars)
    arguments = {
        name for c in codes for name in c.co_varnames[: c.co_argcount + c.co_kwonlyargcount]
    }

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
        elif isinstance(value, hook_class) or (type(value).__name__ in made and _can_copy(value)):
            own.add(id(value))
            yield from _referents(value, hook_class, own)
        else:
            yield value

    for name, value in attributes_of(owner).items():
        # `__init__` has made an object if it names its class, unless that is for a default.
        yield from visit(value, set() if name.strip("_") in arguments else named)


def _can_copy(value: Any) -> bool:
    """Tell a meter from a queue or a writer, which is of no use with only some parts copied."""
    return is_users(type(value)) or not References(value).uncopyable


def _bound_to(function: Any) -> list[Any]:
    if isinstance(function, partial):
        return [*_bound_to(function.func), *function.args, *function.keywords.values()]
    if isinstance(function, FunctionType):
        return list(variables_of(function).values())
    return [getattr(function, "__self__", None)]
