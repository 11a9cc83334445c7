"""Delay Ctrl-C until the current step has finished."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class Uninterrupted:
    """Delays Ctrl-C to the end of its block, while `watching`. A second Ctrl-C raises at once.

    If `deferred`, the first Ctrl-C only sets `pending`, so that processes can stop together.

    Python drops an exception that is raised in a finalizer, and torch may turn it into another.
    So `pending` stays set after Ctrl-C has been raised, and the next `check` raises it again.
    """

    def __init__(self, *, deferred: bool = False) -> None:
        self._deferred = deferred
        self._inside = self.pending = False

    def __enter__(self) -> None:
        self._inside = True

    def __exit__(self, *error: object) -> None:
        self._inside = False
        if self.pending and not self._deferred and error[0] is not KeyboardInterrupt:
            raise KeyboardInterrupt

    def check(self) -> None:
        if self.pending:
            raise KeyboardInterrupt

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        was_pending, self.pending = self.pending, True
        if was_pending or not (self._inside or self._deferred):
            raise KeyboardInterrupt

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Handle SIGINT within the block, unless the program has installed a handler."""
        before = signal.getsignal(signal.SIGINT)
        is_ours = isinstance(getattr(before, "__self__", None), Uninterrupted)
        if threading.current_thread() is not threading.main_thread() or not (
            is_ours or before is signal.default_int_handler
        ):
            yield
            return
        signal.signal(signal.SIGINT, self._on_signal)
        try:
            yield
        except Exception as error:
            if self.pending:
                raise KeyboardInterrupt from error
            raise
        finally:
            signal.signal(signal.SIGINT, before)
        self.check()  # It came after the last step.
