"""Predict several times with dropout on: Monte Carlo dropout."""

from dataclasses import replace
from typing import Any

import numpy as np

from skestim.inputs.nested import Tree, leaves, map_leaves
from skestim.inputs.source import Source
from skestim.model.inference import responses
from skestim.model.model import Model
from skestim.model.modules import copy_module
from skestim.objects.references import holds_foreign_code
from skestim.runtime.randomness import fork_rng


def sampled_responses(
    model: Model, source: Source, method: str, n_samples: int, seed: int, *, is_seeded: bool
) -> Tree:
    """Return the responses of several passes, on a new first axis."""
    # A copy, since other threads may be predicting, and training mode may change buffers.
    model = replace(model, module=copy_module(model.module).train())
    for layer in model.module.modules():
        if getattr(layer, "track_running_stats", False):
            layer.eval()
    with fork_rng(model.device, seed, python=is_seeded and holds_foreign_code(model.module)):
        passes = [
            next(responses(model, source, [method], lazily=False, keeps_mode=True))[method]
            for _ in range(n_samples)
        ]
    samples = map_leaves(_stacked, *passes)
    arrays = [x for part in leaves(samples) for x in (part if isinstance(part, list) else [part])]
    if n_samples > 1 and all((array == array[0]).all() for array in arrays):
        raise ValueError(
            "All samples are the same, since the module has no dropout, nor anything else that is "
            "random in training. The built-in modules take module__dropout."
        )
    return samples


def _stacked(*passes: Any) -> Any:
    if isinstance(passes[0], list):  # Sequences of different lengths.
        return [np.stack(rows) for rows in zip(*passes, strict=True)]
    return np.stack(passes)
