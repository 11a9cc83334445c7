"""Delay Ctrl-C to a moment at which nothing is half done.

Within `delayed`, the first Ctrl-C is only noted, and `check` raises it. Code of the user's that may
wait for long is made `interruptible` again. A second Ctrl-C does not wait for `check`.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from functools import wraps
from traceback import walk_stack
from types import FrameType
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_R = TypeVar("_R")


class _When(Enum):
    AT_ONCE = auto()
    AT_CHECK = auto()
    AS_AGREED = auto()


class _State(threading.local):
    """Signals reach only the main thread, so that of any other stays as it is."""

    when = _When.AT_ONCE
    # Python drops an exception that is raised in a finalizer, and torch may turn it into another.
    # So a press still counts after it has been raised, and the next `check` raises it again.
    n_presses = 0


_state = _State()


def is_pending() -> bool:
    """Tell whether Ctrl-C has been pressed."""
    return _state.n_presses > 0


def check() -> None:
    """Raise Ctrl-C, if it has been pressed."""
    if _state.n_presses and _state.when is not _When.AS_AGREED:
        raise KeyboardInterrupt


@contextmanager
def _raising(when: _When) -> Iterator[None]:
    before = _state.when
    _state.when = before if before is _When.AS_AGREED else when
    try:
        yield
    finally:
        _state.when = before


@contextmanager
def delayed(*, until_agreed: bool = False) -> Iterator[None]:
    """Have Ctrl-C wait for `check`; or for the caller to raise it, when all processes do."""
    with watched(), _raising(_When.AS_AGREED if until_agreed else _When.AT_CHECK):
        yield


@contextmanager
def interruptible() -> Iterator[None]:
    """Undo `delayed` for the block."""
    with _raising(_When.AT_ONCE):
        yield


def interruptibly(items: Iterator[_R]) -> Iterator[_R]:
    """Yield the items, and let Ctrl-C in before and while each is made."""
    while True:
        check()
        with _raising(_When.AT_ONCE):
            try:
                item = next(items)
            except StopIteration:
                return
        yield item


@contextmanager
def watched() -> Iterator[None]:
    """Handle SIGINT within the block, unless the program has a handler of its own."""
    is_first = (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )
    if is_first:
        signal.signal(signal.SIGINT, _on_signal)
    try:
        yield
    except Exception as error:
        if is_pending():
            raise KeyboardInterrupt from error
        raise
    finally:
        was_pressed = is_first and _stop_watching()
    if was_pressed:  # It came after the last `check`.
        raise KeyboardInterrupt


def _stop_watching() -> bool:
    try:
        if signal.getsignal(signal.SIGINT) is _on_signal:  # A hook may have installed another.
            signal.signal(signal.SIGINT, signal.default_int_handler)
        return is_pending()
    finally:
        _state.n_presses = 0


def with_ctrl_c_watched(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Make a function run within `watched`."""

    @wraps(function)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        with watched():
            return function(*args, **kwargs)

    return wrapper


def _on_signal(number: int, frame: FrameType | None) -> None:
    _state.n_presses += 1
    is_due = _state.when is _When.AT_ONCE or _state.n_presses > 1
    if _state.n_presses > 2 or (is_due and not _is_switching(frame)):
        raise KeyboardInterrupt


def _is_switching(frame: FrameType | None) -> bool:
    """Tell whether a context is being entered or left, or a module imported.

    An exception there would leave a mode of torch's on, a lock taken, or half of a module.
    """
    return any(
        caller.f_code.co_name in ("__enter__", "__exit__")
        or caller.f_globals.get("__name__") in ("contextlib", "importlib._bootstrap")
        for caller, _ in walk_stack(frame)
    )
