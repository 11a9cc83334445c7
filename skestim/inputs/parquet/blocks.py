"""Batches of Parquet files, which are read a block at a time."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace
from typing import Any

from skestim.inputs import ordering
from skestim.inputs.batch import Format, Shard
from skestim.inputs.examples import Examples
from skestim.inputs.gathering import Gatherer
from skestim.inputs.parquet.files import ParquetFiles, prefetched
from skestim.inputs.resident import AnyBatch
from skestim.inputs.source import Feed, InputFn

BUFFER_ROWS = 65_536


class BlockInput(InputFn):
    """Batches each block like data in memory. Each process reads only its share of the rows."""

    def __init__(
        self,
        files: ParquetFiles,
        convert: Callable[[Any], Examples],
        batch_size: int,
        buffer_rows: int = BUFFER_ROWS,
        prefetch: int = 1,
        shuffle: bool = False,
        random_state: int | None = None,
    ) -> None:
        super().__init__(shuffle, random_state)
        self.files, self.convert, self.prefetch = files, convert, prefetch
        self.batch_size, self.buffer_rows = batch_size, buffer_rows

    def open(self, format: Format, *, training: bool) -> Feed:
        shard, min_rows = format.shard or Shard(0, 1), format.min_rows
        files, n_batches = self._shard_rows(shard, min_rows)
        cycle = self._shard_sizes(shard, min_rows)
        block_rows = sum(cycle) * max(1, self.buffer_rows // 2 // sum(cycle))
        format = replace(format, shard=None)

        def batches(seed: int) -> Generator[AnyBatch, None, None]:
            if files is None:
                return
            rng = self.rng(seed + shard.rank, training)
            # The reading thread has its own generator, so that its timing cannot change the order.
            mixing = None if rng is None else rng.spawn(1)[0]
            tables = files.tables(block_rows, 0 if rng is None else block_rows, mixing)
            with closing(prefetched(map(self.convert, tables), self.prefetch)) as blocks:
                for index, block in enumerate(blocks):
                    sizes = ordering.cycled_sizes(len(block), cycle, min_rows)
                    yield from Gatherer(block, format).batches(
                        sizes, rng, training=training, first_row=index * block_rows
                    )

        return Feed(batches, n_batches)

    def _shard_sizes(self, shard: Shard, min_rows: int) -> list[int]:
        """Return this process's batch sizes, as a cycle that repeats."""
        return [len(shard.span(self.batch_size, min_rows)) or min_rows]

    def _shard_rows(self, shard: Shard, min_rows: int) -> tuple[ParquetFiles | None, int]:
        """Return the rows that this process reads, and the number of batches in a pass."""
        n_full, rest = divmod(self.files.n_rows, self.batch_size)
        full, last = shard.span(self.batch_size, min_rows), shard.span(rest, min_rows)
        start, end = n_full * full.start + last.start, n_full * full.stop + last.stop
        return self.files.part(start, end, shard.n_ranks), n_full + (rest >= min_rows or not n_full)
