"""Checks of arguments, sizes and optional packages, with errors that say what to do."""

import difflib
import importlib
import math
from collections.abc import Collection, Iterable
from numbers import Integral, Real
from types import ModuleType
from typing import Any


def is_auto(value: Any) -> bool:
    """Tell whether an argument was left for skestim to choose."""
    return isinstance(value, str) and value == "auto"


def unless_auto(value: Any, default: Any) -> Any:
    """Return the user's value, or the default if there is none."""
    return default if is_auto(value) else value


def check_count(name: str, value: Any, minimum: int = 1) -> int:
    """Return `value`, which must be a whole number of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, got {value!r}.")
    return int(value)


def check_number(
    name: str, value: Any, low: float = 0, high: float = math.inf, *, above: bool = False
) -> float:
    """Return `value`, which must lie from `low` (or `above` it) up to, but not at, `high`."""
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not low <= number < high or (above and number == low):
        interval = f"{'(' if above else '['}{low:g}, {high:g})"
        raise ValueError(f"{name} must be a number in {interval}, got {value!r}.")
    return number


def check_choice(name: str, value: Any, choices: Collection[Any]) -> Any:
    """Return `value`, which must be one of `choices`."""
    if value not in list(choices):
        raise ValueError(f"{name} must be one of {listing(choices, limit=20)}, got {value!r}.")
    return value


def listing(items: Iterable[Any], limit: int = 8) -> str:
    """Spell out the first few items for an error message."""
    shown = [repr(item.item() if hasattr(item, "item") else item) for item in items]
    return ", ".join(shown[:limit]) + (f" and {len(shown) - limit} more" * (len(shown) > limit))


def nearest(name: str, known: Iterable[str]) -> str:
    """Spell out the known names that are most like `name`."""
    return listing(difflib.get_close_matches(name, list(known), n=4, cutoff=0))


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a module that needs one of skestim's extras."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{module} is needed here, and could not be imported. In a clone of skestim, install "
            f'it with: pip install ".[{extra}]"'
        ) from error


def is_same(first: Any, second: Any) -> bool:
    """Tell whether two values of an argument are alike, whatever their types."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(is_same(first[k], second[k]) for k in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(is_same, first, second))
    if hasattr(first, "shape") and hasattr(second, "shape"):
        return first is second or (first.shape == second.shape and bool((first == second).all()))
    return first is second or (first == second) is True


def first_line(error: BaseException) -> str:
    """Sum an error up for a report."""
    return f"{type(error).__name__}: " + str(error).partition("\n")[0]


MAX_DEPTH = 32
"""How deep dicts and tuples of inputs, labels or weights may nest."""

MAX_CLASSES = 1_000_000
"""The classes of one output."""

MAX_IDS = 1 << 28
"""The size of a vocabulary that is inferred from the largest id."""
