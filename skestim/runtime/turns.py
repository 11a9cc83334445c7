"""A lock on the global random generators, with which the fits of several threads take turns.

A plain lock would deadlock where the user's code within a fit waits for a fit in another thread. So
the holder *lends* its turn in two cases: a hook has run for long, whatever it waits on; or any code
has been blocked on other threads for two seconds. Time alone will not do for the second, since a
slow step would then lose its random numbers. Turns nest: the borrower puts the generators back
before the lender goes on.
"""

import math
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

_POLL_SECONDS = 0.05
_SECONDS_OF_WAITING = 2.0
_WAITING_MODULES = ("threading", "joblib.parallel")

ON_BEHALF_OF: ContextVar[int | None] = ContextVar("on_behalf_of", default=None)
"""In a thread that runs only while another one waits for it, the `caller` of that one."""


def caller() -> int:
    """Return a number that is the same for a thread and for those that run on its behalf."""
    return ON_BEHALF_OF.get() or threading.get_ident()


@dataclass(eq=False)
class _Turn:
    caller: int
    lent_from: float = math.inf
    waiting_since: float = math.inf
    thread: int = field(default_factory=threading.get_ident)

    def is_lent(self) -> bool:
        now, frame = time.monotonic(), sys._current_frames().get(self.thread)
        is_waiting = frame is not None and frame.f_globals.get("__name__") in _WAITING_MODULES
        self.waiting_since = min(self.waiting_since, now) if is_waiting else math.inf
        return now >= min(self.lent_from, self.waiting_since + _SECONDS_OF_WAITING)


class NoTurnError(TimeoutError):
    """A turn did not come in time."""


class Turns:
    """A lock that a caller may take again, and may lend."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._turns: list[_Turn] = []  # Only the caller of the last one may go on.
        self._n_waiting = 0

    @contextmanager
    def taken(self, timeout: float = math.inf) -> Iterator[None]:
        """Wait for a turn, and keep it for the block."""
        turn, deadline = _Turn(caller()), time.monotonic() + timeout
        with self._changed:
            self._n_waiting += 1
            try:
                while not self._is_free_for(turn.caller):
                    if time.monotonic() > deadline:
                        raise NoTurnError
                    self._changed.wait(_POLL_SECONDS)
            finally:
                self._n_waiting -= 1
            self._turns.append(turn)
        try:
            yield
        finally:
            with self._changed:
                self._turns.remove(turn)
                self._changed.notify_all()

    @contextmanager
    def lent(self, after_seconds: float) -> Iterator[None]:
        """Let others take turns once the block has lasted so long. The caller must have one."""
        who = caller()
        turn = [turn for turn in self._turns if turn.caller == who][-1]
        turn.lent_from = time.monotonic() + after_seconds
        try:
            yield
        finally:
            turn.lent_from = math.inf
            self.take_back()
            turn.waiting_since = math.inf

    def is_borrowed(self) -> bool:
        """Tell whether the caller has just taken its turn from another thread."""
        with self._changed:
            return len(self._turns) > 1 and self._turns[-2].caller != caller()

    def take_back(self) -> None:
        """Wait for any borrower of the caller's turn."""
        with self._changed:
            while self._turns[-1].caller != caller():
                self._changed.wait()

    def let_others_in(self) -> None:
        """Lend the caller's turn to any thread that is waiting, and wait to have it back."""
        if self._n_waiting:
            with self.lent(after_seconds=0), self._changed:
                self._changed.notify_all()
                self._changed.wait(_POLL_SECONDS)

    def _is_free_for(self, who: int) -> bool:
        return not self._turns or self._turns[-1].caller == who or self._turns[-1].is_lent()

    def _forget_other_threads(self) -> None:
        self._changed, self._n_waiting = threading.Condition(), 0
        self._turns = [turn for turn in self._turns if turn.caller == caller()]


TURNS = Turns()

if hasattr(os, "register_at_fork"):  # Of all threads, only the one that forks goes on.
    os.register_at_fork(after_in_child=TURNS._forget_other_threads)
