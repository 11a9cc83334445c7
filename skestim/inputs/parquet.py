"""`parquet_input_fn`: batches of Parquet files, which are read a block of rows at a time."""

import copy
import glob
import math
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import pandas as pd

from skestim.checks import check_count, import_extra, listing
from skestim.inputs import ordering
from skestim.inputs.batch import AnyBatch, Format, Shard
from skestim.inputs.examples import Examples
from skestim.inputs.frames import frame_values
from skestim.inputs.gathering import Gatherer
from skestim.inputs.labels import read_weights, shapes_by_label
from skestim.inputs.nested import Tree, child_name
from skestim.inputs.parts import Dense, Part, Ragged
from skestim.inputs.reading import check_finite, check_numeric
from skestim.inputs.source import DEFAULT_BATCH_SIZE, Feed, Identity, InputFn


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


_Columns = str | Sequence[str]
_SAMPLE_ROWS = 1024


def parquet_input_fn(
    paths: Any,
    *,
    feature_cols: _Columns | Mapping[str, _Columns],
    label_cols: _Columns | None = None,
    weight_col: str | None = None,
    label_shapes: Any = None,
    ragged_cols: Sequence[str] = (),
    batch_size: int = DEFAULT_BATCH_SIZE,
    shuffle: bool = False,
    shuffle_buffer: int = BUFFER_ROWS,
    prefetch: int = 1,
    random_state: int | None = None,
) -> Callable[[], Iterable[Any]]:
    """Make an `input_fn` of Parquet files, in memory that does not grow with them.

    Parameters
    ----------
    paths : path, or list of paths
        Files, directories or glob patterns.
    feature_cols : str, list of str, or dict of these
        Columns of numbers or of lists of numbers, which are laid side by side in one matrix.
        A dict gives named inputs.
    label_cols : str or list of str, optional
        Several columns are matched by name with the outputs of a `heads.Multi`. Any other head
        takes them as the columns of one matrix.
    weight_col : str, optional
        A weight per row, or a list with a weight per step.
    label_shapes : shape, or list or dict of shapes, optional
        The shape of each label, with or without a leading -1. See `Estimator`.
    ragged_cols : list of str, default=()
        List columns whose lengths vary. Those that vary in the first 1,024 rows are found
        without this. A ragged column must be an input on its own.
    batch_size : int, default=32
    shuffle : bool, default=False
        Whether to read row groups in random order, and to mix their rows in a buffer.
    shuffle_buffer : int, default=65536
        The rows held at a time.
    prefetch : int, default=1
        How many blocks of half a buffer a thread reads ahead.
    random_state : int, optional
        As for `array_input_fn`.

    Returns
    -------
    input_fn : callable
    """
    features = (
        {name: _as_list(columns) for name, columns in feature_cols.items()}
        if isinstance(feature_cols, Mapping)
        else _as_list(feature_cols)
    )
    labels = [] if label_cols is None else _as_list(label_cols)
    groups = features.values() if isinstance(features, dict) else [features]
    columns = [column for group in groups for column in group]
    if not columns:
        raise ValueError("feature_cols is empty.")
    files = ParquetFiles(paths, columns + labels + ([weight_col] if weight_col else []))
    return ParquetInput(
        files,
        _Converter(files, features, labels, weight_col, label_shapes, ragged_cols),
        check_count("batch_size", batch_size),
        check_count("shuffle_buffer", shuffle_buffer),
        check_count("prefetch", prefetch, minimum=0),
        shuffle,
        random_state,
    )


def _as_list(columns: _Columns) -> list[str]:
    return [columns] if isinstance(columns, str) else list(columns)


class _Converter:
    """Turns an Arrow table into examples."""

    def __init__(
        self,
        files: ParquetFiles,
        features: list[str] | dict[str, list[str]],
        labels: list[str],
        weight: str | None,
        label_shapes: Any,
        ragged: Sequence[str],
    ) -> None:
        self.features, self.labels, self.weight = features, labels, weight
        self.shapes = shapes_by_label(label_shapes, list(labels))
        first = next(files.tables(_SAMPLE_ROWS))
        self.row_shapes: dict[str, tuple[int | None, ...]] = {}
        for column in files.columns:
            part = read_column(first, column)
            varies = isinstance(part, Ragged) and (column in ragged or np.ptp(part.lengths()) > 0)
            fixed = isinstance(part, Ragged) and not varies
            length = int(part.lengths()[0]) if isinstance(part, Ragged) else None
            self.row_shapes[column] = (length, *part.shape[1:]) if fixed else part.shape
        self.sample = self(first)

    def __call__(self, table: Any) -> Examples:
        if isinstance(self.features, dict):
            features: Tree = {
                name: self._side_by_side(table, columns, child_name("X", name))
                for name, columns in self.features.items()
            }
        else:
            features = self._side_by_side(table, self.features, "X")
        weights = None
        if self.weight:
            weights = read_weights(self._column(table, self.weight), self.weight)
        return Examples(features, self._labels(table), weights)

    def _column(self, table: Any, column: str) -> Part:
        part = read_column(table, column)
        shape = self.row_shapes[column]
        if isinstance(part, Ragged) and shape[0] is not None:
            if (odd := part.lengths()[part.lengths() != shape[0]]).size:
                raise ValueError(
                    f"Column {column!r} has lists of {shape[0]} values at first, and later one of "
                    f"{odd[0]}. If it holds sequences, name it in ragged_cols."
                )
            part = Dense(part.name, part.values.reshape(len(part), *shape))
        declared = self.shapes.get(column)
        if declared is not None and part.row_size != math.prod(declared):
            raise ValueError(
                f"Column {column!r} has {part.row_size} values per row, but label_shapes gives it "
                f"the shape {declared}, which has {math.prod(declared)}."
            )
        return part

    def _side_by_side(self, table: Any, columns: list[str], name: str) -> Part:
        parts = [self._column(table, column) for column in columns]
        for part in parts:
            check_numeric(part, "Encode it before it is written, for instance with TableEncoder.")
            check_finite(part, "Fill in or drop those rows.")
            if isinstance(part, Ragged):
                if len(parts) > 1:
                    raise ValueError(
                        f"The lists in {part.name} vary in length, so they cannot stand beside "
                        f"other columns. Give feature_cols as a dict of named inputs."
                    )
                return Ragged(name, part.values, part.offsets)
        if len(parts) == 1 and parts[0].shape:
            return Dense(name, parts[0].values)
        names = [
            f"{column}[{index}]" if part.shape else column
            for column, part in zip(columns, parts, strict=True)
            for index in range(part.row_size)
        ]
        values = np.hstack([part.values.reshape(len(part), -1) for part in parts])
        return Dense(name, values, pd.DataFrame(columns=names))  # A frame of names, to match by.

    def _labels(self, table: Any) -> Tree:
        parts = {column: self._column(table, column) for column in self.labels}
        if len(parts) <= 1:
            return next(iter(parts.values()), None)
        if any(part.shape for part in parts.values()) or self.shapes:
            return parts
        frame = pd.DataFrame({column: part.values for column, part in parts.items()})
        return Dense("y", frame_values(frame), frame)


class ParquetInput(BlockInput):
    """The source behind `parquet_input_fn`."""

    convert: _Converter

    def __init__(self, files: ParquetFiles, convert: _Converter, *batching: Any) -> None:
        super().__init__(files, convert, *batching)
        shapes, labels = convert.shapes, convert.labels
        self.label_shapes = shapes.get(labels[0]) if len(labels) == 1 else shapes or None

    def sample(self) -> Examples:
        return self.convert.sample

    def identity(self) -> Identity:
        sizes = [path.stat().st_size for path in self.files.paths]
        return {
            "data": [self.convert.sample.digest(), self.files.n_rows, sizes],
            "batch_size": self.batch_size,
            "shuffle": self.buffer_rows if self.shuffle else False,
        }
