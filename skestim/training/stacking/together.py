"""Sort fits into stacks, and train them all."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

import torch

from skestim.runtime.accelerator import free_bytes
from skestim.training.capture.captured import reason_of
from skestim.training.randomness import borrowed_generators
from skestim.training.stacking.member import Member
from skestim.training.stacking.obstacles import obstacle, obstacle_in
from skestim.training.stacking.stack import Stack

# On a CPU, a stack's step should stay in the cache.
_STACK_BYTES_CPU = 1 << 23
_STACK_SHARE_OF_GPU = 0.05
_MIN_MEMBERS = 3
_STEPS_BETWEEN_REPORTS = 64


def train_together(members: list[Member], on_progress: Callable[[], None]) -> list[dict[str, Any]]:
    """Run every member's loop to its end. Return the size of each stack, or why there was none."""
    report: list[dict[str, Any]] = []

    def train_alone(member: Member, reason: str, *, begun: bool = True) -> None:
        member.finish_alone(begun=begun)
        report.append({"n_fits": 1, "note": reason})
        on_progress()

    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for device in {member.loop.model.device for member in members}:
            stack.enter_context(borrowed_generators(device, 0))
        groups = defaultdict(list)
        for member in members:
            stack.callback(member.close)
            if (reason := obstacle(member.loop)) is not None:
                train_alone(member, reason, begun=False)
            elif (reason := member.begin() or obstacle_in(member.tape)) is not None:
                train_alone(member, reason)
            else:
                groups[member.structure].append(member)

        for group in (part for alike in groups.values() for part in _cut_to_memory(alike)):
            is_enough = len(group) >= _MIN_MEMBERS
            reason = _train_stacked(group, on_progress) if is_enough else "too few fits are like it"
            if reason is None:
                report.append({"n_fits": len(group), "note": "stacked"})
            else:
                for member in group:
                    train_alone(member, reason)
    return report


def _cut_to_memory(members: list[Member]) -> list[list[Member]]:
    """Cut a group into even parts, each sorted so that batches of one size lie side by side."""
    tape = members[0].tape
    on_cpu = tape.device.type == "cpu"
    room = _STACK_BYTES_CPU if on_cpu else _STACK_SHARE_OF_GPU * free_bytes(tape.device)
    n_parts = min(math.ceil(len(members) * sum(tape.sizes) / room), len(members))
    members = sorted(members, key=lambda member: len(member.loop.plan.feed.examples or ()))
    size = math.ceil(len(members) / n_parts)
    return [members[start : start + size] for start in range(0, len(members), size)]


def _train_stacked(members: list[Member], on_progress: Callable[[], None]) -> str | None:
    """Train the members, and stack them anew when a third have ended. Say why, if that failed."""
    check = True
    while len(members) >= _MIN_MEMBERS:
        start = time.perf_counter()
        try:
            with closing(Stack(members)) as stack:
                stack.assemble(check=check)
                n_steps = 0
                while 3 * len(stack.active) > 2 * len(members):
                    stack.step()
                    n_steps += 1
                    if not n_steps % _STEPS_BETWEEN_REPORTS:
                        on_progress()
        except Exception as error:
            # Alone, a member that is at fault will meet its error again, and the others will not.
            return reason_of(error)
        finally:
            for member in members:
                member.seconds += (time.perf_counter() - start) / len(members)
        members, check = [member for member in members if member.request is not None], False
    for member in members:
        member.finish_alone()
    return None
