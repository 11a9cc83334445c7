"""Hold Ctrl-C back until a step is whole."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class Uninterrupted:
    """A block that Ctrl-C does not break into, while `watching`. A second Ctrl-C does.

    If `deferred`, the first Ctrl-C is only ever noted, in `pending`, for processes to agree on.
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
        """Take over the signal, unless the program handles it in a way of its own."""
        is_ours = (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )
        if not is_ours:
            yield
            return
        signal.signal(signal.SIGINT, self._on_signal)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if self.pending:  # It came after the last step.
            raise KeyboardInterrupt
