"""Delay Ctrl-C until the current step has finished."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class Uninterrupted:
    """Delays Ctrl-C to the end of its block, while `watching`. A second Ctrl-C raises at once.

    If `deferred`, the first Ctrl-C only sets `pending`, so that processes can stop together.
    """

    def __init__(self, *, deferred: bool = False) -> None:
        self._deferred = deferred
        self._inside = self.pending = False

    def __enter__(self) -> None:
        self._inside = True

    def __exit__(self, *error: object) -> None:
        self._inside = False
        if self.pending and not self._deferred:
            self.pending = False
            raise KeyboardInterrupt

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self.pending or not (self._inside or self._deferred):
            self.pending = False
            raise KeyboardInterrupt
        self.pending = True

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Handle SIGINT within the block, unless the program has installed a handler."""
        can_handle = (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )
        if not can_handle:
            yield
            return
        signal.signal(signal.SIGINT, self._on_signal)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if self.pending:  # It came after the last step.
            raise KeyboardInterrupt
