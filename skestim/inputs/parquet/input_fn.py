"""`parquet_input_fn`: batches of data that is larger than memory."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from skestim.checks import check_count
from skestim.inputs.examples import Examples
from skestim.inputs.frames import frame_values
from skestim.inputs.label_shapes import shapes_by_label
from skestim.inputs.nested import Tree, child_name
from skestim.inputs.parquet.blocks import BUFFER_ROWS, BlockInput
from skestim.inputs.parquet.files import ParquetFiles, read_column
from skestim.inputs.parts import Dense, Part, Ragged
from skestim.inputs.reading import check_finite, check_numeric
from skestim.inputs.source import DEFAULT_BATCH_SIZE, Identity
from skestim.inputs.weights import read_weights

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
