"""Pause a fit where its training begins, whatever estimators it is wrapped in."""

import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from skestim.runtime.turns import ON_BEHALF_OF, caller
from skestim.training.loop import RUNNER, Loop


class Fiber:
    """Runs `task` in a thread, but only while `resume` waits for it: nothing runs side by side.

    Attributes
    ----------
    loop : Loop or None
        The training loop that the paused task needs to have run. `None` once the task has ended.
    result, error
        What the task returned or raised.
    idle_seconds : float
        How long the task has been paused.
    """

    def __init__(self, task: Callable[[], Any], gpu: int | None) -> None:
        self.loop: Loop | None = None
        self.result: Any = None
        self.error: BaseException | None = None
        self.idle_seconds = 0.0
        self._failure: BaseException | None = None
        self._is_abandoned = False
        self._go, self._paused = threading.Semaphore(0), threading.Semaphore(0)
        self._thread = threading.Thread(
            target=self._run, args=(task, gpu, caller()), name="skestim-search", daemon=True
        )

    def resume(self, failure: BaseException | None = None) -> None:
        """Run the task until it pauses again or ends. A `failure` is raised where it had paused."""
        self.loop, self._failure = None, failure
        if self._thread.ident is None:
            self._thread.start()
        else:
            self._go.release()
        self._paused.acquire()

    def close(self) -> None:
        """End the task as Ctrl-C would, unless it has ended, and wait for its thread."""
        self._is_abandoned = True
        self._go.release()
        if self._thread.ident is not None:
            self._thread.join()

    def _run(self, task: Callable[[], Any], gpu: int | None, parent: int) -> None:
        try:
            RUNNER.set(self._wait_for)
            ON_BEHALF_OF.set(parent)  # It may have the turn, if the search is within another fit.
            if gpu is not None:
                torch.accelerator.set_device_index(gpu)
            self.result = task()
        except BaseException as error:
            self.error = error
        finally:
            self._paused.release()

    def _wait_for(self, loop: Loop) -> None:
        if not self._is_abandoned:
            self.loop, start = loop, time.perf_counter()
            self._paused.release()
            self._go.acquire()
            self.idle_seconds += time.perf_counter() - start
        if self._is_abandoned:
            raise KeyboardInterrupt
        if self._failure is not None:
            raise self._failure
