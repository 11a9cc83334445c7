"""Warn where workers give the same again, because each has a copy of the dataset.

Only the dataset's own code can mend that, and a fit would show no other sign of it.
"""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import joblib

from skestim.inputs.collated import arrays_in
from skestim.runtime import generators

_ROUNDS = 4  # Workers take turns. Those that agree in so many batches are taken to repeat.


def digest_of(batch: Any) -> str:
    """Return a fingerprint of a batch's values."""
    return str(joblib.hash(arrays_in(batch)))


def warn_of_copied_generator(name: str) -> None:
    """Say that a dataset's random choices are the same in each worker or each epoch."""
    warnings.warn(
        f"{name} has a random generator of its own, and each worker gets a copy of that, so what "
        f"it draws comes again in each worker or epoch. If it draws, use the global generator of "
        f"torch, numpy or Python, or seed yours from get_worker_info().seed in a worker_init_fn.",
        stacklevel=2,
    )


class StreamWatch:
    """Follows the first passes that workers make over an ``IterableDataset``."""

    def __init__(self, name: str) -> None:
        self._name, self._n_passes = name, 0
        self._first_start: list[str] = []

    def __call__(
        self, batches: Iterable[Any], dataset: Any, n_workers: int, n_batches: int | None
    ) -> Iterator[Any]:
        """Pass the batches on. `n_batches` is what one process would make, if that is known."""
        self._n_passes += 1
        if not n_workers or self._n_passes > 2:
            yield from batches
            return
        start, count = [], 0
        for count, batch in enumerate(batches, start=1):
            if count <= _ROUNDS * n_workers:
                start.append(digest_of(batch))
            if count == _ROUNDS * n_workers:
                self._check_start(start, dataset, n_workers)
            yield batch
        if count < _ROUNDS * n_workers:
            self._check_start(start, dataset, n_workers)
        # Each worker's last batch may be short, which makes a few more.
        if (
            n_batches
            and n_workers > 1
            and count >= max(n_workers * n_batches, n_batches + n_workers)
        ):
            self._warn_of_repeats(n_workers)

    def _check_start(self, start: list[str], dataset: Any, n_workers: int) -> None:
        has_generator = any(map(generators.is_own, getattr(dataset, "__dict__", {}).values()))
        if n_workers > 1 and start[0::n_workers] == start[1::n_workers]:
            self._warn_of_repeats(n_workers)
        elif has_generator and start == self._first_start:
            warn_of_copied_generator(self._name)
        self._first_start = start

    def _warn_of_repeats(self, n_workers: int) -> None:
        if self._n_passes <= 2:
            warnings.warn(
                f"Each of the {n_workers} workers reads all of {self._name}, so an epoch is "
                f"{n_workers} times as long. Have __iter__ pick a worker's share by "
                f"torch.utils.data.get_worker_info(), or set num_workers to 0 or 1.",
                stacklevel=2,
            )
        self._n_passes = 3
