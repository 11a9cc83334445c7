"""Steer a sampler of the user's through a copy, so that theirs stays as it is."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader


def _nested(sampler: Any) -> Iterator[Any]:
    """Yield a sampler and those within it, such as the one that a ``BatchSampler`` draws from."""
    while sampler is not None:
        yield sampler
        sampler = getattr(sampler, "sampler", None)


def _copied(sampler: Any) -> Any:
    twin = copy.copy(sampler)
    if getattr(sampler, "sampler", None) is not None:
        twin.sampler = _copied(sampler.sampler)
    return twin


def counts_epochs(sampler: Any) -> bool:
    """Tell whether a sampler is to be told the epoch, as ``DistributedSampler`` is."""
    return any(hasattr(part, "set_epoch") for part in _nested(sampler))


def set_epoch(sampler: Any, epoch: int) -> None:
    """Tell it to a sampler and to those within it."""
    for part in reversed(list(_nested(sampler))):
        if hasattr(part, "set_epoch"):
            part.set_epoch(epoch)


def for_pass(sampler: Any, seed: int, epoch: int) -> Any:
    """Return a sampler that draws from `seed`, and knows the epoch."""
    generators = [getattr(part, "generator", None) for part in _nested(sampler)]
    if not (counts_epochs(sampler) or any(isinstance(g, torch.Generator) for g in generators)):
        return sampler
    twin = _copied(sampler)
    for part, generator in zip(_nested(twin), generators, strict=True):
        if isinstance(generator, torch.Generator):
            part.generator = torch.Generator().manual_seed(seed)
    set_epoch(twin, epoch)
    return twin


def sampler_of(loader: DataLoader[Any]) -> Any:
    """Return the sampler that a loader draws from."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def with_copied_sampler(loader: DataLoader[Any]) -> DataLoader[Any]:
    """Return a twin of a loader, with workers and a sampler of its own."""
    twin, name = copy.copy(loader), "sampler" if loader.batch_sampler is None else "batch_sampler"
    vars(twin).update({name: _copied(sampler_of(loader)), "_iterator": None})
    return twin
