"""Draw from the user's samplers under the fit's seed and epoch, and leave them unchanged."""

import copy
import math
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from skestim.inputs.loader import Loader

_MAX_DRAWS = 100


class SampledBatches:
    """The batches that a loader's ``sampler`` or ``batch_sampler`` makes of the training `rows`.

    A sampler knows all rows of the dataset. Those that are held out are passed over.
    """

    def __init__(self, loader: Loader, rows: np.ndarray, batch_size: int, min_rows: int) -> None:
        self._loader, self._batch_size, self._min_rows = loader, batch_size, min_rows
        self._is_kept = np.zeros(loader.n_rows or 0, bool)
        self._is_kept[rows] = True
        self._is_batched = "batch_sampler" in loader.batching
        self._sampler = loader.batching["batch_sampler" if self._is_batched else "sampler"]
        if callable(self._sampler):
            with loader.seeding.fork(0):
                self._sampler = self._sampler(loader.dataset)
        self._n_rows = sum(map(len, self._draw(0, 0)))
        if not self._n_rows:
            raise ValueError(f"The sampler picks none of the training rows of {loader.name}.")

    def __call__(self, seed: int, epoch: int) -> list[np.ndarray]:
        """Return the rows of each batch of one epoch."""
        if self._is_batched:
            return self._draw(seed, epoch)
        # Held-out rows take the same share of every epoch, so that a schedule can be planned.
        size = math.ceil(self._n_rows * self._length_in(epoch) / self._length_in(0))
        draws = (self._draw(seed + attempt, epoch) for attempt in range(_MAX_DRAWS))
        order = islice(chain.from_iterable(chain.from_iterable(draws)), size)
        return self._loader.cut(np.fromiter(order, np.int64), self._batch_size, self._min_rows)

    def _length_in(self, epoch: int) -> int:
        with self._loader.seeding.fork(0):
            return len(_sampler_for_pass(self._sampler, 0, epoch))

    def _draw(self, seed: int, epoch: int) -> list[np.ndarray]:
        with self._loader.seeding.fork(seed):
            sampler = _sampler_for_pass(self._sampler, seed, epoch)
            drawn = list(islice(sampler, len(sampler)))
        batches = [np.array(x, np.int64) for x in (drawn if self._is_batched else [drawn])]
        if (last := max(batch.max(initial=0) for batch in batches)) >= len(self._is_kept):
            raise ValueError(
                f"The sampler asks for row {last}, and {self._loader.name} has "
                f"{len(self._is_kept)}. In a search, each fit has only some of the rows. Give a "
                f"function that makes the sampler for a dataset, as in sampler=lambda dataset: ..."
            )
        return [kept for batch in batches if len(kept := batch[self._is_kept[batch]])]


def _nested_samplers(sampler: Any) -> Iterator[Any]:
    """Yield a sampler and those within it, such as the one that a ``BatchSampler`` draws from."""
    while sampler is not None:
        yield sampler
        sampler = getattr(sampler, "sampler", None)


def _copied_sampler(sampler: Any) -> Any:
    """Copy a sampler of the user's, so that it can be steered and theirs stays as it is."""
    twin = copy.copy(sampler)
    if getattr(sampler, "sampler", None) is not None:
        twin.sampler = _copied_sampler(sampler.sampler)
    return twin


def _counts_epochs(sampler: Any) -> bool:
    """Tell whether a sampler is to be told the epoch, as ``DistributedSampler`` is."""
    return any(hasattr(part, "set_epoch") for part in _nested_samplers(sampler))


def _set_epoch(sampler: Any, epoch: int) -> None:
    """Tell it to a sampler and to those within it."""
    for part in reversed(list(_nested_samplers(sampler))):
        if hasattr(part, "set_epoch"):
            part.set_epoch(epoch)


def _sampler_for_pass(sampler: Any, seed: int, epoch: int) -> Any:
    """Return a sampler that draws from `seed`, and knows the epoch."""
    generators = [getattr(part, "generator", None) for part in _nested_samplers(sampler)]
    if not (_counts_epochs(sampler) or any(isinstance(g, torch.Generator) for g in generators)):
        return sampler
    twin = _copied_sampler(sampler)
    for part, generator in zip(_nested_samplers(twin), generators, strict=True):
        if isinstance(generator, torch.Generator):
            part.generator = torch.Generator().manual_seed(seed)
    _set_epoch(twin, epoch)
    return twin


def at_epoch(loader: DataLoader[Any], epoch: int, twin: DataLoader[Any] | None) -> DataLoader[Any]:
    """Return a loader whose sampler knows the epoch: `twin`, a new twin, or the loader itself."""
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    if twin is None and not _counts_epochs(getattr(loader, name)):
        return loader
    if twin is None:  # It has workers and a sampler of its own.
        twin = copy.copy(loader)
        vars(twin).update({name: _copied_sampler(getattr(loader, name)), "_iterator": None})
    _set_epoch(getattr(twin, name), epoch)
    return twin
