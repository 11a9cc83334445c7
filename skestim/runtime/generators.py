"""The random generators of numpy, Python and torch, which the user's objects may hold."""

import json
import random
from typing import Any

import numpy as np
import torch

Generator = np.random.Generator | np.random.RandomState | random.Random | torch.Generator

_GLOBAL_IDS = {
    id(random.gauss.__self__),  # type: ignore[attr-defined]
    id(np.random.rand.__self__),  # type: ignore[attr-defined]
    id(torch.default_generator),
}


def is_global(value: object) -> bool:
    """Tell whether it is one of the generators that a fit seeds."""
    return id(value) in _GLOBAL_IDS


def is_own(value: object) -> bool:
    """Tell whether it is any other generator that has a state."""
    is_stateless = isinstance(value, random.SystemRandom)
    return isinstance(value, Generator) and not (is_global(value) or is_stateless)


def state_of(generator: Generator) -> str:
    """Return a generator's state, as JSON."""
    state: Any
    if isinstance(generator, np.random.Generator):
        state = generator.bit_generator.state
    elif isinstance(generator, np.random.RandomState):
        state = generator.get_state(legacy=False)
    elif isinstance(generator, random.Random):
        state = generator.getstate()
    else:
        state = generator.get_state()
    return json.dumps(state, default=lambda array: array.tolist())


def put_state(generator: Generator, text: str) -> None:
    """Undo `state_of`."""
    state = json.loads(text)
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif isinstance(generator, random.Random):
        version, numbers, next_normal = state
        generator.setstate((version, tuple(numbers), next_normal))
    else:
        generator.set_state(torch.tensor(state, dtype=torch.uint8, device="cpu"))
