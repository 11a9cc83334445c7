"""Decide which rows share a batch."""

from collections.abc import Iterator

import numpy as np

# Sequences are sorted by length within pools of this many batches. Sorting all rows at once
# would pad less, but would give the same batches in every epoch.
_POOL_BATCHES = 32
# A batch is cut in two if padding would make it this many times its real size...
_MAX_PADDING = 8
# ...and larger than this many steps.
_SMALL_BATCH_STEPS = 1 << 14


def batch_sizes(n_rows: int, batch_size: int, min_rows: int = 1) -> list[int]:
    """Cut `n_rows` into full batches and a last short one."""
    return cycled_sizes(n_rows, [batch_size], min_rows)


def cycled_sizes(n_rows: int, cycle: list[int], min_rows: int = 1) -> list[int]:
    """Cut `n_rows` into batches whose sizes repeat `cycle`, and a last short one."""
    n_rounds, rest = divmod(n_rows, sum(cycle))
    sizes = cycle * n_rounds
    for size in cycle:
        if sizes and 0 < rest < min_rows:
            sizes[-1] += rest
        elif rest > 0:
            sizes.append(min(size, rest))
        rest -= size
    return sizes


def sizes_for_steps(n_rows: int, n_steps: int, min_rows: int = 1) -> list[int]:
    """Cut `n_rows` into exactly `n_steps` batches."""
    if n_steps > n_rows:
        raise ValueError(f"steps_per_epoch={n_steps} is more than the {n_rows} rows to train on.")
    sizes = batch_sizes(n_rows, -(-n_rows // n_steps), min_rows)
    if len(sizes) == n_steps:
        return sizes
    size, longer = divmod(n_rows, n_steps)
    return [size + 1] * longer + [size] * (n_steps - longer)


def cut(order: np.ndarray, sizes: list[int]) -> list[np.ndarray]:
    """Cut `order` into pieces of the given sizes."""
    return np.split(order, np.cumsum(sizes[:-1], dtype=np.int64))


def bucketed(
    order: np.ndarray,
    sizes: list[int],
    lengths: np.ndarray,
    rng: np.random.Generator | None,
    *,
    balanced: bool = False,
) -> list[np.ndarray]:
    """Cut `order` into batches of similar length, which `rng`, if given, shuffles.

    If `balanced`, there are as many batches as `sizes`, but each has about the same total length.
    """
    batches: list[np.ndarray] = []
    start = 0
    for first in range(0, len(sizes), _POOL_BATCHES):
        pool_sizes = sizes[first : first + _POOL_BATCHES]
        pool = order[start : start + sum(pool_sizes)]
        pool = pool[np.lexsort(lengths[pool].T)]
        if balanced:
            pool_sizes = _balanced_sizes(lengths[pool].sum(axis=1), len(pool_sizes))
        batches += cut(pool, pool_sizes)
        start += len(pool)
    return batches if rng is None else [batches[i] for i in rng.permutation(len(batches))]


def _balanced_sizes(lengths: np.ndarray, n_batches: int) -> list[int]:
    """Cut sorted rows into runs of about equal total length, and of two rows or more."""
    least = min(2, len(lengths) // n_batches)  # Batch normalisation needs two.
    totals = np.concatenate([[0], np.cumsum(lengths)])
    sizes, end = [], len(lengths)
    for n_left in range(n_batches - 1, 0, -1):  # From the longest, which may exceed their share.
        start = np.searchsorted(totals, totals[end] * n_left / (n_left + 1))
        start = np.clip(start, least * n_left, end - least)
        sizes.append(int(end - start))
        end = start
    return [int(end), *reversed(sizes)]


def without_wasteful_padding(batch: np.ndarray, lengths: np.ndarray) -> Iterator[np.ndarray]:
    """Split long sequences from short ones until no piece of the batch is mostly padding."""
    batch_lengths = lengths[batch]
    padded = len(batch) * batch_lengths.max(axis=0)
    wasteful = padded > np.maximum(_MAX_PADDING * batch_lengths.sum(axis=0), _SMALL_BATCH_STEPS)
    if not wasteful.any():
        yield batch
        return
    wasteful_lengths = batch_lengths[:, wasteful.argmax()]
    is_long = wasteful_lengths > wasteful_lengths.max() // 2
    yield from without_wasteful_padding(batch[~is_long], lengths)
    yield from without_wasteful_padding(batch[is_long], lengths)


def without_padding(batch: np.ndarray, lengths: np.ndarray) -> Iterator[np.ndarray]:
    """Split a batch, sorted by length, into runs of one length."""
    changes = np.diff(lengths[batch], axis=0).any(axis=1)
    yield from np.split(batch, np.flatnonzero(changes) + 1)
