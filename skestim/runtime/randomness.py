"""Derive every random choice from one seed, and leave the global generators as they were."""

# ruff: noqa: NPY002

import math
import os
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from enum import IntEnum
from typing import Any, TypeVar

import numpy as np
import torch

from skestim.checks import check_count
from skestim.runtime.accelerator import is_accelerator
from skestim.runtime.turns import TURNS, NoTurnError

_R = TypeVar("_R")
_SECONDS_FOR_FIRST_TURN, _SECONDS_FOR_LATER_TRIES = 3.0, 0.1

# The open blocks of `keep_python_rngs` in all threads, and the states from before the first.
_KEEPERS: set[object] = set()
_KEPT: list[Any] = []

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_KEEPERS.clear)


class Purpose(IntEnum):
    """What a seed is for. Each purpose has its own, so its draws do not affect the others."""

    INITIALISATION = 0
    ORDER = 1
    DROPOUT = 2
    SPLIT = 3
    VALIDATION = 4
    HOOKS = 5
    STEPS = 6
    BATCH_TRANSFORM = 7


def resolve_seed(random_state: Any) -> int:
    """Return the seed that `random_state` stands for. `None` takes one from the system."""
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(1 << 31, dtype=np.int64))
    if random_state is None or isinstance(random_state, np.random.Generator):
        return int(np.random.default_rng(random_state).integers(1 << 63))
    return check_count("random_state", random_state, minimum=0)


def is_seeded(random_state: Any, distributed: bool, device: Any) -> bool:
    """Tell whether a fit fixes what the user's code draws. Several processes must draw alike."""
    return random_state is not None or distributed or isinstance(device, list | tuple)


def derive(seed: int, purpose: Purpose, epoch: int = 0) -> int:
    """Return the seed for one purpose in one epoch."""
    return int(np.random.SeedSequence([seed, purpose, epoch]).generate_state(1, np.uint64)[0] >> 1)


def get_rng_states(device: torch.device) -> dict[str, torch.Tensor]:
    """Return the states of the CPU's generator and, for an accelerator, of the device's."""
    states = {"cpu": torch.get_rng_state()}
    if is_accelerator(device):
        states[device.type] = torch.get_device_module(device).get_rng_state(device)
    return states


def set_rng_states(device: torch.device, states: dict[str, torch.Tensor]) -> None:
    """Undo what was drawn since `get_rng_states`."""
    torch.set_rng_state(states["cpu"])
    if device.type != "cpu" and device.type in states:
        torch.get_device_module(device).set_rng_state(states[device.type], device)


def seed_rngs(device: torch.device, seed: int) -> None:
    """Seed the generators of the CPU and `device`. `torch.manual_seed` would seed every GPU."""
    torch.default_generator.manual_seed(seed)
    if is_accelerator(device):
        with torch.accelerator.device_index(device.index):
            torch.get_device_module(device).manual_seed(seed)


def seed_python_rngs(seed: int) -> None:
    """Seed the global generators of Python and numpy.

    That is ten times as quick as reading their states. So a fit seeds them wherever the user's
    code is about to run, and neither checkpoints nor hooks have to keep their states.
    """
    random.seed(seed)
    np.random.seed(seed % (1 << 32))


@contextmanager
def keep_python_rngs() -> Iterator[None]:
    """Restore the global generators of Python and numpy once the last such block has ended."""
    with TURNS.taken():
        if not _KEEPERS:
            _KEPT[:] = random.getstate(), np.random.get_state(legacy=False)
        _KEEPERS.add(keeper := object())
    try:
        yield
    finally:
        with TURNS.taken():
            _KEEPERS.discard(keeper)
            if not _KEEPERS:
                random.setstate(_KEPT[0])
                np.random.set_state(_KEPT[1])


@contextmanager
def fork_rng(device: torch.device, seed: int, *, python: bool) -> Iterator[None]:
    """Take a turn with torch's global generators, seed them for the block, and restore them.

    With `python`, do the same with those of Python and numpy. Other threads draw from these
    without taking turns, and would get repeated numbers, so that is only for the user's code.
    """
    with TURNS.taken(), keep_python_rngs() if python else nullcontext():
        states = get_rng_states(device)
        try:
            seed_rngs(device, seed)
            if python:
                seed_python_rngs(seed)
            yield
        finally:
            TURNS.take_back()
            set_rng_states(device, states)


class DrawGuard:
    """Keeps a module that samples as it predicts from taking the numbers of another thread's fit.

    Its first call has a turn, and shows whether it draws. Only then do later calls take turns.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._draws: bool | None = None
        self._timeout = _SECONDS_FOR_FIRST_TURN

    def __call__(self, predict: Callable[[], _R]) -> _R:
        if self._draws is False:
            return predict()
        with ExitStack() as stack:
            try:
                stack.enter_context(TURNS.taken(math.inf if self._draws else self._timeout))
            except NoTurnError:  # The fit may be waiting for this very prediction.
                self._timeout = _SECONDS_FOR_LATER_TRIES
                return predict()
            if TURNS.is_borrowed():
                stack.enter_context(fork_rng(self._device, resolve_seed(None), python=False))
            before = get_rng_states(self._device)
            result = predict()
            after = get_rng_states(self._device)
            self._draws = self._draws or not all(map(torch.equal, before.values(), after.values()))
            return result
