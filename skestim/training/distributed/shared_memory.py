"""Add up tensors through memory that the processes share, where they run on one machine's CPU.

gloo would send them through TCP even there, which takes a tenth of a large network's step.
"""

import os
import tempfile
from contextlib import ExitStack, suppress
from typing import Self

import torch
from torch import Tensor

from skestim.training.distributed.replicas import Replicas

_FOLDER = "/dev/shm"
# Each process adds up everyone's values, so with many a ring has less to do.
_MAX_PROCESSES = 4
_MIN_VALUES = 1 << 16


class SharedSum:
    """Has two tables with a row for each process: one is filled while the other is still read."""

    def __init__(self, replicas: Replicas, tables: Tensor) -> None:
        self._replicas, self._tables = replicas, list(tables)
        self._total = torch.empty_like(tables[0, 0])

    @classmethod
    def open(cls, replicas: Replicas, n_values: int, like: Tensor) -> Self | None:
        """Return one for up to `n_values`, if it would gain and every process can map it."""
        if not like.is_cpu or replicas.size > _MAX_PROCESSES or n_values < _MIN_VALUES:
            return None
        size, path, tables = 2 * replicas.size * n_values, None, None
        with ExitStack() as stack:
            if not replicas.rank and os.path.isdir(_FOLDER):
                with suppress(OSError):
                    file = stack.enter_context(
                        tempfile.NamedTemporaryFile(prefix="skestim-", dir=_FOLDER)
                    )
                    os.posix_fallocate(file.fileno(), 0, size * like.itemsize)  # Or it fails later.
                    path = file.name
            path = replicas.first(path)
            if path is not None and os.access(path, os.W_OK):
                tables = torch.from_file(path, shared=True, size=size, dtype=like.dtype)
            (n_failed,) = replicas.add([tables is None])
        return (
            None if n_failed or tables is None else cls(replicas, tables.view(2, replicas.size, -1))
        )

    def __call__(self, pieces: list[Tensor]) -> Tensor:
        """Return the sum of all processes' flat `pieces`, end to end, until the next call."""
        self._tables.reverse()
        n_values = sum(map(len, pieces))
        rows, total = self._tables[0][:, :n_values], self._total[:n_values]
        torch.cat(pieces, out=rows[self._replicas.rank])
        self._replicas.add([0])  # Wait until all have written.
        torch.add(rows[0], rows[1], out=total)
        for row in rows[2:]:
            total += row
        return total
