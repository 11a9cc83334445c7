"""Sort fits into stacks, and train them all."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import ExitStack, closing
from typing import Any

from skestim.replay.captured import reason_of
from skestim.runtime.accelerator import free_bytes
from skestim.runtime.randomness import fork_rng
from skestim.runtime.torch_settings import TorchDefaults
from skestim.search.stacking.obstacles import obstacle, obstacle_in
from skestim.search.stacking.paused_fit import PausedFit, Structure
from skestim.search.stacking.stack import Stack

# On a CPU, a stack's step should stay in the cache.
_STACK_BYTES_CPU = 1 << 23
_STACK_SHARE_OF_GPU = 0.05
_MIN_FITS = 3
_STEPS_BETWEEN_REPORTS = 64


def train_together(fits: list[PausedFit], on_progress: Callable[[], None]) -> list[dict[str, Any]]:
    """Run every fit's loop to its end. Return the size of each stack, or why there was none."""
    report: list[dict[str, Any]] = []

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
