"""Follow one call: which lines of the user's code it runs, and what it asks of tensors."""

import gc
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from traceback import walk_stack
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from skestim.objects.user_code import is_users_file
from skestim.replay.known import (
    READS_VALUES,
    CannotCaptureError,
    is_known_code,
    is_known_module,
    reveals_values,
)
from skestim.runtime.modes import all_keywords
from skestim.tensors import tensors_in

# These say that a name or an item is absent. Others may depend on a tensor's values.
_LOOKUP_ERRORS = (AttributeError, GeneratorExit, KeyError, StopIteration)
_CALLER_OF_STEP = f"{__package__}.replayer"


class Line(NamedTuple):
    """A line of the user's code."""

    code: CodeType
    number: int

    def __str__(self) -> str:
        code = self.code
        return f"{Path(code.co_filename).name}, line {self.number}, in {code.co_qualname}"


def located(reason: str, line: Line | None) -> str:
    """Add to a reason the line that caused it, if there is one."""
    return reason if line is None else f"{reason} ({line})"


def users_line(frames: Iterable[tuple[FrameType, int]], *, installed: bool = True) -> Line | None:
    """Return the innermost line of the user's within a step. `frames` go from the inside out.

    If there is none, a line of an `installed` package will do, as of a model from a library.
    """
    lines = []
    for frame, number in frames:
        if (module := _module_of(frame)) == _CALLER_OF_STEP:
            break
        if not (is_known_module(module) or module.partition(".")[0] == "torch"):
            lines.append(Line(frame.f_code, number))
    written = [line for line in lines if is_users_file(line.code.co_filename)]
    return next(iter(written or lines * installed), None)


def _is_helper(code: CodeType, module: str) -> bool:
    """Tell whether code is torch's or Python's, and so as safe as the known code that calls it."""
    package = module.partition(".")[0]
    is_pythons = package in sys.stdlib_module_names and not is_users_file(code.co_filename)
    return package == "torch" or is_pythons


def _module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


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


def untraced(function: Callable[[], None]) -> None:
    """Call a function that a `Trace` is not to follow, since it is declared safe to replay."""
    function()


class Trace(TorchFunctionMode):
    """What one call has run. Given `allowed` lines, it stops the call before it runs any other.

    Attributes
    ----------
    lines : set of Line
        The lines of the user's code, which is all code that is not known to be safe.
    library_code : dict
        The other code objects, by their ids.
    tensors : set of int
        The ids of the tensors that torch's functions were given.
    why_unsafe : str or None
        The first thing that the call did which a replay could not repeat.
    """

    def __init__(self, allowed: set[Line] | None = None) -> None:
        super().__init__()
        self.lines: set[Line] = set()
        self.library_code: dict[int, CodeType] = {}
        self.tensors: set[int] = set()
        self.why_unsafe: str | None = None
        self._allowed = allowed
        self._callers: dict[CodeType, Line | None] = {}
        self._is_within_torch = self._is_paused = False

    @contextmanager
    def following(self) -> Iterator[None]:
        """Follow the block."""
        if (tool := running_tool()) is not None:
            self.why_unsafe = tool
            yield
            return
        # A GPU's backward pass would otherwise run in a thread that is not followed, and
        # finalizers would be taken for a part of the call.
        with torch.autograd.set_multithreading_enabled(False), no_collecting(), self:
            sys.settrace(self._on_call)
            try:
                yield
            finally:
                if sys.gettrace() == self._on_call:  # The call may have started a debugger.
                    sys.settrace(None)

    def to_blame(self, line: Line) -> Line:
        """For a line of an installed package, return the user's line that has led there, if any."""
        return self._callers.get(line.code) or line

    def _note_unsafe(self, reason: str, frame: FrameType) -> None:
        self.why_unsafe = self.why_unsafe or located(reason, users_line(walk_stack(frame)))

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        code, module, caller = frame.f_code, _module_of(frame), frame.f_back
        if self._is_paused:
            return None
        is_for_library = caller is not None and caller.f_trace is None
        # torch imports some of its parts when it first needs them. And from 2.13, some of its
        # kernels are Python code, which a tape records as it does any kernel.
        is_import = is_for_library and module.startswith("importlib")
        if is_import or module.startswith("torch._native") or code is untraced.__code__:
            self._is_paused = True
            return self._on_paused_frame
        if is_known_code(code, module) or (is_for_library and _is_helper(code, module)):
            self.library_code[id(code)] = code
            return None
        if not is_users_file(code.co_filename):
            self._callers.setdefault(code, users_line(walk_stack(caller), installed=False))
        if self._is_within_torch:  # There, a mode is not told of its reads of tensors.
            self._note_unsafe("its code is called back by one of torch's functions", frame)
        return self._on_line

    def _on_paused_frame(self, frame: FrameType, event: str, _: Any) -> Any:
        self._is_paused = event != "return"
        return self._on_paused_frame

    def _on_line(self, frame: FrameType, event: str, detail: Any) -> Any:
        if event == "line":
            self.lines.add(line := Line(frame.f_code, frame.f_lineno))
            if self._allowed is not None and line not in self._allowed:
                raise CannotCaptureError(located("some batches take another way through it", line))
        elif event == "exception" and not issubclass(detail[0], _LOOKUP_ERRORS):
            self._note_unsafe(f"it catches a {detail[0].__name__}", frame)
        return self._on_line

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = all_keywords(func, kwargs)
        if self._is_paused:
            return func(*args, **kwargs)
        self._is_within_torch = True
        try:
            result = func(*args, **kwargs)
        finally:
            self._is_within_torch = False
        arguments = (*args, *kwargs.values())
        self.tensors.update(map(id, tensors_in(arguments)))
        name = getattr(func, "__name__", "")
        if reveals_values(func.__self__.__name__ if name == "__get__" else name, arguments, result):
            self._note_unsafe(READS_VALUES, sys._getframe())
        return result
