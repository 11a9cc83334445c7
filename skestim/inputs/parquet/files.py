"""Read Parquet files as a stream of Arrow tables, in bounded memory."""

import copy
import glob
import os
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from skestim.checks import import_extra, listing
from skestim.inputs.parts import Dense, Part, Ragged


def read_column(table: Any, column: str) -> Part:
    """Read scalars as a dense part, and lists as a ragged one."""
    compute = import_extra("pyarrow.compute", "parquet")
    name, values, lengths = f"column {column!r}", table[column].combine_chunks(), []
    while True:
        if values.null_count:
            raise ValueError(f"Found missing values in {name}. Fill in or drop those rows.")
        if not hasattr(values.type, "value_field"):
            break
        lengths.append(compute.list_value_length(values).to_numpy())
        values = values.flatten()
    flat = values.to_numpy(zero_copy_only=False)
    if not lengths:
        return Dense(name, flat)
    if any(np.unique(inner).size > 1 for inner in lengths[1:]):
        raise ValueError(f"The lists in {name} may vary in their outermost length only.")
    steps = flat.reshape(
        int(lengths[0].sum()), *(int(inner.max(initial=0)) for inner in lengths[1:])
    )
    return Ragged(name, steps, np.concatenate([[0], np.cumsum(lengths[0], dtype=np.int64)]))


_Item = TypeVar("_Item")


def prefetched(items: Iterator[_Item], ahead: int) -> Generator[_Item, None, None]:
    """Yield `items`, with up to `ahead` more being made. The thread ends with the generator."""
    if not ahead:
        yield from items
        return
    pool = ThreadPoolExecutor(1, thread_name_prefix="skestim-prefetch")
    try:
        pending = deque(pool.submit(next, items, None) for _ in range(ahead))
        while (item := pending.popleft().result()) is not None:
            pending.append(pool.submit(next, items, None))
            yield item
    finally:
        pool.shutdown(cancel_futures=True)


_READ_ROWS = 2048
_READ_BYTES = 1 << 18
# When shuffling, this many row groups are read side by side, so that sorted files mix.
_OPEN_GROUPS = 8


class _Group(NamedTuple):
    """A row group of a file, and the rows of it that are read."""

    path: Path
    number: int
    rows: range


class ParquetFiles:
    """The chosen columns of a set of Parquet files. Every file must have them all."""

    def __init__(self, paths: Any, columns: list[str]) -> None:
        import_extra("pyarrow", "parquet")
        self.paths = _find_files(paths)
        self.columns = list(dict.fromkeys(columns))
        self.n_rows = 0
        self._groups: list[_Group] = []
        for path in self.paths:
            with self._open(path) as file:
                names, metadata = file.schema_arrow.names, file.metadata
            if missing := [column for column in self.columns if column not in names]:
                raise ValueError(
                    f"{path} has no column {listing(missing)}. It has {listing(names, limit=20)}."
                )
            self.n_rows += metadata.num_rows
            self._groups += [
                _Group(path, index, range(metadata.row_group(index).num_rows))
                for index in range(metadata.num_row_groups)
            ]
        if not self.n_rows:
            raise ValueError(f"There are no rows in {listing(map(str, self.paths))}.")

    @property
    def _pa(self) -> Any:
        return import_extra("pyarrow", "parquet")

    @contextmanager
    def _open(self, path: Path) -> Iterator[Any]:
        parquet = import_extra("pyarrow.parquet", "parquet")
        try:
            with parquet.ParquetFile(
                path, buffer_size=_READ_BYTES, pre_buffer=False, page_checksum_verification=True
            ) as file:
                yield file
        except (self._pa.ArrowException, OSError) as error:
            raise ValueError(f"{path} is damaged, or is not a Parquet file: {error}") from error

    def part(self, start: int, end: int, n_parts: int) -> Self:
        """Return rows `start` to `end`, after dealing the row groups round-robin to `n_parts`."""
        part, first = copy.copy(self), 0
        part.n_rows, part._groups = end - start, []
        for group in (group for rank in range(n_parts) for group in self._groups[rank::n_parts]):
            if rows := group.rows[max(start - first, 0) : max(end - first, 0)]:
                part._groups.append(group._replace(rows=rows))
            first += len(group.rows)
        return part

    def _read_group(self, path: Path, number: int, rows: range) -> Iterator[Any]:
        first = 0
        with self._open(path) as file:
            for piece in file.iter_batches(_READ_ROWS, [number], self.columns, use_threads=False):
                if len(wanted := piece[max(rows.start - first, 0) : rows.stop - first]):
                    yield self._pa.Table.from_batches([wanted])
                if (first := first + len(piece)) >= rows.stop:
                    break

    def _pieces(self, rng: np.random.Generator | None) -> Iterator[Any]:
        order = range(len(self._groups)) if rng is None else rng.permutation(len(self._groups))
        waiting = (self._read_group(*self._groups[i]) for i in order)
        readers = list(islice(waiting, 1 if rng is None else _OPEN_GROUPS))
        while readers:
            reader = readers.pop(0)
            if (piece := next(reader, None)) is not None:
                yield piece
                readers.append(reader)
            else:
                readers.extend(islice(waiting, 1))

    def tables(
        self, n_rows: int, keep: int = 0, rng: np.random.Generator | None = None
    ) -> Iterator[Any]:
        """Yield every row once, in tables of `n_rows` and a last one of what is left.

        With an `rng`, each table is drawn at random, and `keep` more rows stay behind to be mixed
        with those that are read next.
        """
        pieces, held = [], 0
        for piece in self._pieces(rng):
            pieces.append(piece)
            held += len(piece)
            # Two rows more, so that the last table is never a single row.
            while held >= n_rows + keep + 2:
                buffer = self._joined(pieces, rng)
                yield buffer.slice(0, n_rows)
                pieces, held = [buffer.slice(n_rows)], held - n_rows
        if pieces:
            yield self._joined(pieces, rng)

    def _joined(self, pieces: list[Any], rng: np.random.Generator | None) -> Any:
        try:
            table = self._pa.concat_tables(pieces, promote_options="permissive")
        except self._pa.ArrowException as error:
            raise ValueError(f"The files disagree on the type of a column: {error}") from error
        return table if rng is None else table.take(rng.permutation(len(table)))


def _find_files(paths: Any) -> list[Path]:
    files: list[Path] = []
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = Path(given)
        if path.is_dir():
            # Names that start with "." or "_" are bookkeeping, such as Spark's _SUCCESS.
            matches = [
                file
                for file in path.rglob("*")
                if file.is_file() and all(p[0] not in "._" for p in file.relative_to(path).parts)
            ]
        else:
            matches = (
                [path] if path.exists() else list(map(Path, glob.glob(str(path), recursive=True)))
            )
        if not matches:
            raise FileNotFoundError(f"There is no Parquet file at {path}.")
        files += sorted(matches)
    if not files:
        raise ValueError("paths is empty.")
    return files
