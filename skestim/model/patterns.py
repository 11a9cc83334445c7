"""Choose parameters by glob patterns over their names."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from skestim.checks import nearest
from skestim.model.modules import named_tensors


def matches_pattern(name: str, pattern: str) -> bool:
    """Tell whether a name matches `pattern`, or lies in a submodule that does."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def matching(pattern: Any, names: Collection[str], argument: str) -> list[str]:
    """Return the names that match `pattern`, and raise if there are none."""
    if not isinstance(pattern, str):
        raise TypeError(f'{argument} takes patterns such as "encoder.*", got {pattern!r}.')
    matches = [name for name in names if matches_pattern(name, pattern)]
    if not matches:
        raise ValueError(
            f"The pattern {pattern!r} in {argument} matches no parameter. The nearest names are "
            f"{nearest(pattern, names)}."
        )
    return matches


@contextmanager
def frozen(module: nn.Module, freeze: Any) -> Iterator[list[nn.Module]]:
    """Stop the gradients of the parameters that `freeze` names, for the length of the block.

    Yields the normalisation layers that are frozen whole. They must stay in evaluation mode, or
    their running statistics would move.
    """
    tensors = named_tensors(module, aliases=True)
    patterns = [freeze] if isinstance(freeze, str) else freeze or []
    chosen = {tensors[x] for pattern in patterns for x in matching(pattern, tensors, "freeze")}

    frozen_layers = []
    for layer in module.modules() if chosen else ():
        if getattr(layer, "track_running_stats", False):
            has_weights = bool(list(layer.parameters()))
            if chosen.issuperset(layer.parameters() if has_weights else layer.buffers()):
                frozen_layers.append(layer)
    stopped = [p for p in module.parameters() if p in chosen and p.requires_grad]
    try:
        for parameter in stopped:
            parameter.requires_grad_(False)
        yield frozen_layers
    finally:
        for parameter in stopped:
            parameter.requires_grad_(True)
