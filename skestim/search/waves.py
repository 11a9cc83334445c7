"""Run a search's tasks in one process: pause each where its training begins, and train together.

The tasks that are paused at one time, as many as memory allows, are a *wave*. Its fits are sorted
into stacks.
"""

import math
import threading
import time
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from contextlib import ExitStack, closing
from typing import Any

import torch

from skestim.core.loop import RUNNER, Loop
from skestim.replay.replayer import reason_of
from skestim.runtime import interrupts
from skestim.runtime.accelerator import current_gpu, free_bytes, is_accelerator
from skestim.runtime.randomness import fork_rng
from skestim.runtime.torch_settings import TorchDefaults
from skestim.runtime.turns import ON_BEHALF_OF, caller
from skestim.search.stacking.obstacles import obstacle, obstacle_in
from skestim.search.stacking.paused_fit import PausedFit, Structure
from skestim.search.stacking.stack import Stack

MAX_WAVE = 128
# Weights, gradients, two moments, and the best weights or a dry run's copy.
_COPIES_OF_WEIGHTS = 6
# On a CPU, a stack's step should stay in the cache.
_STACK_BYTES_CPU = 1 << 23
_STACK_SHARE_OF_GPU = 0.05
_MIN_FITS = 3
_STEPS_BETWEEN_REPORTS = 64

Task = Callable[[], list[dict[str, Any]]]
Report = list[dict[str, Any]]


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


def run_tasks(
    tasks: list[Task],
    max_bytes: float,
    gpu: int | None = None,
    on_progress: Callable[[float], None] = lambda n_done: None,
) -> tuple[list[Any], Report]:
    """Use up the list of tasks. Return each one's result, and a report of the stacks."""
    gpu = current_gpu() if gpu is None else gpu  # The current GPU is set per thread.
    fibers = [Fiber(task, gpu) for task in tasks]
    tasks.clear()  # A task that has ended holds its fitted model.
    unstarted, report = deque(fibers), []
    waiting: list[Fiber] = []

    def resume(fiber: Fiber, failure: BaseException | None = None) -> None:
        fiber.resume(failure)
        if fiber.error is not None:
            raise fiber.error
        if fiber.loop is not None:
            waiting.append(fiber)

    def train(wave: list[Fiber]) -> None:
        n_done = len(fibers) - len(unstarted) - len(waiting) - len(wave)
        fits = [PausedFit(fiber.loop) for fiber in wave if fiber.loop is not None]

        def show_progress() -> None:
            interrupts.check()
            on_progress(n_done + sum(map(_share_done, fits)))

        with interrupts.delayed():
            report.extend(_train_wave(fits, show_progress))
        for fiber, fit in zip(wave, fits, strict=True):
            fiber.idle_seconds -= fit.seconds
            resume(fiber, fit.error)

    # Each task sets the process's warning filters, and they do not end in the order they began.
    with warnings.catch_warnings(), interrupts.watched(), ExitStack() as cleanup:
        for fiber in fibers:
            cleanup.callback(fiber.close)
        while unstarted or waiting:
            loops = [fiber.loop for fiber in waiting if fiber.loop is not None]
            if loops and obstacle(loops[-1]) is not None:
                train([waiting.pop()])
            elif unstarted and _has_room(loops, max_bytes):
                resume(unstarted.popleft())
            else:
                wave, waiting = waiting, []
                train(wave)
            interrupts.check()
            on_progress(len(fibers) - len(unstarted) - len(waiting))
    return list(map(_timed_result, fibers)), report


def _has_room(loops: list[Loop], max_bytes: float) -> bool:
    """Tell whether memory allows one more waiting fit of the same size as the last."""
    if not loops:
        return True
    bytes_per_fit, device = _bytes_held(loops[-1]), loops[-1].model.device
    if is_accelerator(device) and len(loops) * bytes_per_fit > free_bytes(device):
        return False
    return len(loops) < MAX_WAVE and (len(loops) + 1) * bytes_per_fit <= max_bytes


def _bytes_held(loop: Loop) -> int:
    examples = loop.plan.feed.examples
    data = sum(part.values.nbytes for part in examples.parts()) if examples else 0
    weights = sum(weight.nbytes for weight in loop.model.module.parameters())
    return int(data + _COPIES_OF_WEIGHTS * weights)


def _share_done(fit: PausedFit) -> float:
    loop = fit.loop
    if fit.request is None:
        return float(bool(loop.progress.step or fit.error))
    return loop.progress.step / loop.last_step if loop.last_step else 0.0


def _timed_result(fiber: Fiber) -> Any:
    """Return a task's result, without the time spent waiting for other fits in ``fit_time``."""
    for result in fiber.result:
        if isinstance(result, dict) and "fit_time" in result:
            result["fit_time"] = max(result["fit_time"] - fiber.idle_seconds, 0.0)
    return fiber.result


def _train_wave(fits: list[PausedFit], on_progress: Callable[[], None]) -> Report:
    """Run every fit's loop to its end. Return the size of each stack, or why there was none."""
    report: Report = []

    def train_alone(fit: PausedFit, reason: str, *, begun: bool = True) -> None:
        if begun:
            fit.step.stack_report = None  # Its stack may have failed on the way.
        fit.finish_alone(begun=begun)
        report.append({"n_fits": 1, "note": reason})
        on_progress()

    with ExitStack() as cleanup:
        cleanup.enter_context(TorchDefaults())
        seeds_python = any(fit.loop.config.seeds_python for fit in fits)
        for device in {fit.loop.model.device for fit in fits}:
            cleanup.enter_context(fork_rng(device, 0, python=seeds_python))
        groups, known = defaultdict(list), dict[Hashable, Structure]()
        for fit in fits:
            cleanup.callback(fit.close)
            if (reason := obstacle(fit.loop)) is not None:
                train_alone(fit, reason, begun=False)
            elif (reason := fit.begin(known) or obstacle_in(fit.structure.tape)) is not None:
                train_alone(fit, reason)
            else:
                groups[fit.structure].append(fit)

        for group in (part for similar in groups.values() for part in _cut_to_memory(similar)):
            is_enough = len(group) >= _MIN_FITS
            reason = _train_stacked(group, on_progress) if is_enough else "too few fits are like it"
            if reason is None:
                report.append({"n_fits": len(group), "note": "stacked"})
            else:
                for fit in group:
                    train_alone(fit, reason)
    return report


def _cut_to_memory(fits: list[PausedFit]) -> list[list[PausedFit]]:
    """Split a group evenly to suit memory, sorted so that equal batch sizes are adjacent."""
    tape = fits[0].structure.tape
    on_cpu = tape.device.type == "cpu"
    room = _STACK_BYTES_CPU if on_cpu else _STACK_SHARE_OF_GPU * free_bytes(tape.device)
    n_parts = min(math.ceil(len(fits) * sum(tape.sizes) / room), len(fits))
    fits = sorted(fits, key=lambda fit: len(fit.loop.plan.feed.examples or ()))
    size = math.ceil(len(fits) / n_parts)
    return [fits[start : start + size] for start in range(0, len(fits), size)]


def _train_stacked(fits: list[PausedFit], on_progress: Callable[[], None]) -> str | None:
    """Train the fits, restacking whenever a third have ended. Return why that failed, if so."""
    check = True
    while len(fits) >= _MIN_FITS:
        start = time.perf_counter()
        try:
            with closing(Stack(fits)) as stack:
                stack.assemble(check=check)
                n_steps = 0
                while 3 * len(stack.active) > 2 * len(fits):
                    stack.step()
                    n_steps += 1
                    if not n_steps % _STEPS_BETWEEN_REPORTS:
                        on_progress()
        except Exception as error:
            # The fits go on alone. One that caused the error will raise it again there.
            return reason_of(error)
        finally:
            for fit in fits:
                fit.seconds += (time.perf_counter() - start) / len(fits)
        fits, check = [fit for fit in fits if fit.request is not None], False
    for fit in fits:
        fit.finish_alone()
    return None
