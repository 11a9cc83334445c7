"""Watch one call for anything that a replay of its kernels would leave out.

The rules err on the safe side: a module that is wrongly suspected only runs more slowly.
"""

import dis
import gc
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import FrameType
from typing import Any

import numpy as np
import torch

_TRUSTED_PACKAGES = {
    *("torch", "skestim", "abc", "collections", "contextlib", "functools", "typing"),
    *("weakref", "_weakrefset"),  # Their callbacks run whenever a tensor is freed.
}
_ASSIGNMENTS = {"STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR", "DELETE_GLOBAL"}
_ITEM_ASSIGNMENTS = {"STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR"}
# These read a tensor's values without running a kernel.
_HIDDEN_READS = {"tolist", "numpy", "__dlpack__"}
_PURE_BUILTINS = {
    *("abs", "all", "any", "callable", "divmod", "getattr", "hasattr", "id", "isinstance", "iter"),
    *("len", "max", "min", "pow", "round", "sorted", "sum"),
}
# Functions of torch's that change Python's state for their caller.
_STATE_CHANGERS = ("register_", "add_module", "load_state_dict", "__setitem__", "append", "step")
_CONTAINERS = (list, dict, set, np.ndarray)
_READING_METHODS = {"copy", "count", "get", "index", "items", "keys", "values"}
_MAX_VALUES = 2000


def running_tool() -> str | None:
    """Name a debugger or a profiler, if one is running. It could not see into a replay."""
    # From Python 3.12, most such tools have a slot of `sys.monitoring` and no trace function.
    monitoring: Any = getattr(sys, "monitoring", None)
    slots = {slot for slot in range(6) if monitoring and monitoring.get_tool(slot)}
    if sys.gettrace() is not None or (slots and monitoring.DEBUGGER_ID in slots):
        return "a debugger is running"
    if slots:
        slots -= {monitoring.COVERAGE_ID, monitoring.OPTIMIZER_ID}
    return "a profiler is running" if slots or sys.getprofile() is not None else None


@contextmanager
def no_collecting() -> Iterator[None]:
    """Keep the garbage collector from running finalizers within the block."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Watch:
    """Looks for side effects in code outside torch and skestim. `objection` names the first."""

    def __init__(self) -> None:
        self.objection: str | None = None
        self._sees_container = False
        self._container_changer: str | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        if (tool := running_tool()) is not None:
            self.objection = tool
            yield
            return
        # A GPU's backward pass would otherwise run in a thread that is not watched, and finalizers
        # would be taken for a part of the call.
        with torch.autograd.set_multithreading_enabled(False), no_collecting():
            sys.setprofile(self._on_event)
            try:
                yield
            finally:
                sys.setprofile(None)
        # A list or dict that the call has made itself may be changed freely.
        if self._sees_container and self._container_changer:
            self.objection = self.objection or f"{self._container_changer} changes a container"

    def _on_event(self, frame: FrameType, event: str, callee: Any) -> None:
        if self.objection or event not in ("call", "c_call"):
            return
        if event == "c_call" and callee.__name__ in _HIDDEN_READS:
            self.objection = "it reads a tensor's values"
        elif not _is_trusted(frame):
            problem = self._in_code(frame) if event == "call" else self._in_builtin(frame, callee)
            self.objection = problem and f"{frame.f_code.co_qualname} {problem}"
        elif event == "call" and frame.f_code.co_name.startswith(_STATE_CHANGERS):
            caller = frame.f_back
            if caller is not None and not _is_trusted(caller):
                self.objection = f"{caller.f_code.co_qualname} calls {frame.f_code.co_name}"

    def _in_code(self, frame: FrameType) -> str | None:
        code = frame.f_code
        for instruction in dis.get_instructions(code):
            is_nonlocal = (
                instruction.opname == "STORE_DEREF" and instruction.argval in code.co_freevars
            )
            if is_nonlocal or instruction.opname in _ASSIGNMENTS:
                return f"assigns to {instruction.argval}"
            if instruction.opname in _ITEM_ASSIGNMENTS:
                self._container_changer = code.co_qualname
        for value in _within_reach(frame):
            self._sees_container |= isinstance(value, _CONTAINERS)
            if _is_random(value) or isinstance(value, Iterator):
                return "draws from a generator that is not torch's"
        return None

    def _in_builtin(self, frame: FrameType, function: Any) -> str | None:
        name, owner = function.__name__, getattr(function, "__self__", None)
        package = _package(getattr(function, "__module__", None))
        if isinstance(owner, _CONTAINERS):
            if name not in _READING_METHODS:
                self._container_changer = frame.f_code.co_qualname
            return None
        is_pure = (
            package in ("torch", "math")
            or (package == "builtins" and name in _PURE_BUILTINS)
            or isinstance(owner, torch.Tensor | tuple | str | int | float)
        )
        return None if is_pure else f"calls {name}"


def _is_trusted(frame: FrameType) -> bool:
    package = _package(frame.f_globals.get("__name__"))
    return package in _TRUSTED_PACKAGES or package.startswith("namedtuple_")


def _package(module_name: str | None) -> str:
    return (module_name or "").partition(".")[0]


def _is_random(value: Any) -> bool:
    """Recognise numpy's generators and their methods. A profile function misses their calls."""
    kinds = (np.random.Generator, np.random.RandomState, np.random.BitGenerator)
    is_method = "cython" in type(value).__name__ or type(value).__name__ == "method"
    return value is np.random or isinstance(
        getattr(value, "__self__", None) if is_method else value, kinds
    )


def _within_reach(frame: FrameType) -> Iterator[Any]:
    """Yield what a call can get at through its arguments and the names in its code."""
    names = frame.f_code.co_names
    # A comprehension's own iterator is the argument ".0".
    pending = [value for name, value in frame.f_locals.items() if not name.startswith(".")]
    pending += [frame.f_globals[name] for name in names if name in frame.f_globals]
    seen = set[int]()
    while pending and len(seen) < _MAX_VALUES:
        value = pending.pop()
        if id(value) in seen or isinstance(value, torch.Tensor):
            continue
        seen.add(id(value))
        yield value
        if isinstance(value, dict | list | tuple):
            pending += value.values() if isinstance(value, dict) else value
        for owner in (value, *type(value).__mro__):
            attributes: Mapping[str, Any] = getattr(owner, "__dict__", {})
            pending += [attributes[name] for name in names if name in attributes]
        if isinstance(value, torch.nn.Module):
            pending += [child for name, child in value.named_children() if name in names]
