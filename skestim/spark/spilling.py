"""On an executor: write a partition to local files, and keep a sample to build a model from."""

from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from skestim.spark.columns import Columns

# All workers' samples together. Encoders and the scale of targets are learnt from them.
_SAMPLE_ROWS, _SAMPLE_BYTES = 100_000, 1 << 25
_GROUP_BYTES = 1 << 22


class Spill:
    """A partition on disk. Its batches have `Columns.names`, then a flag for held-out rows.

    Attributes
    ----------
    paths : dict
        The files of "training" and "validation" rows, for those that there are.
    class_totals : Counter
        The weight of each class among the training rows, for a lone label.
    row_bytes : float
    """

    def __init__(self, columns: Columns, classified: list[str], n_workers: int, seed: int) -> None:
        self._columns, self._classified, self._n_workers = columns, classified, n_workers
        self._rng = np.random.default_rng(seed)
        self.paths: dict[str, Path] = {}
        self.class_totals = Counter[Any]()
        self.row_bytes = 1.0
        self._drawn: list[pa.Table] = []
        self._draws = np.zeros(0)
        # A random sample may lack a rare class or the largest id, so a row with each is kept too.
        self._extra_rows: dict[Any, pa.Table] = {}
        self._largest: dict[str, int] = {}

    def write(self, batches: Iterable[pa.RecordBatch], folder: Path) -> None:
        with ExitStack() as stack:
            writers = {}
            for batch in batches:
                table = pa.Table.from_batches([batch]).rename_columns([*self._columns.names, ""])
                if (weight := self._columns.weight) and weight not in self._columns.lengths:
                    table = table.filter(table[weight].to_numpy() > 0)
                is_held, table = table[""], table.drop_columns("")
                parts = {
                    "training": table.filter(pc.invert(is_held)),
                    "validation": table.filter(is_held),
                }
                for role, rows in parts.items():
                    if not len(rows):
                        continue
                    self.row_bytes = max(self.row_bytes, rows.nbytes / len(rows))
                    if role not in writers:
                        self.paths[role] = folder / f"{role}.parquet"
                        writers[role] = stack.enter_context(
                            pq.ParquetWriter(self.paths[role], rows.schema)
                        )
                    writers[role].write_table(rows, max(int(_GROUP_BYTES / self.row_bytes), 1))
                    self._keep_extra_rows(rows)
                    if role == "training":
                        self._add_to_sample(rows)

    def samples(self) -> tuple[list[pa.Table], dict[Any, pa.Table]]:
        """Return the random sample, and a row for each class and for each column's largest id."""
        return self._drawn, self._extra_rows

    def _add_to_sample(self, rows: pa.Table) -> None:
        size = int(min(_SAMPLE_ROWS, _SAMPLE_BYTES / self.row_bytes) / self._n_workers) + 2
        draws = np.concatenate([self._draws, self._rng.random(len(rows))])
        kept = np.sort(np.argsort(draws)[:size])
        self._drawn, self._draws = [pa.concat_tables([*self._drawn, rows]).take(kept)], draws[kept]
        if len(self._classified) == 1 and self._classified[0] not in self._columns.lengths:
            weight = self._columns.weight
            labels = rows[self._classified[0]].to_pandas()
            weights = rows[weight].to_pandas() if weight else labels.notna()
            self.class_totals.update(weights.groupby(labels).sum().to_dict())

    def _keep_extra_rows(self, rows: pa.Table) -> None:
        for name in self._classified:
            values, row_indices = _flattened(rows[name])
            for label, first in zip(*np.unique(values, return_index=True), strict=True):
                if (name, label) not in self._extra_rows:
                    self._extra_rows[name, label] = rows.take([row_indices[first]])
        for name in self._columns.feature_names:
            if not pa.types.is_integer(_innermost(rows[name].type)):
                continue
            values, row_indices = _flattened(rows[name])
            if len(values) and values.max() > self._largest.get(name, -1):
                self._largest[name] = values.max()
                self._extra_rows[name,] = rows.take([row_indices[values.argmax()]])


def _innermost(kind: pa.DataType) -> pa.DataType:
    return _innermost(kind.value_type) if hasattr(kind, "value_field") else kind


def _flattened(column: pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray]:
    """Return the values that are not missing, at any depth of arrays, and the row of each."""
    values, row_indices = column.combine_chunks(), np.arange(len(column))
    while hasattr(values.type, "value_field"):
        row_indices = np.repeat(row_indices, pc.list_value_length(values).to_numpy())
        values = values.flatten()
    is_known = values.is_valid().to_numpy(zero_copy_only=False)
    return values.drop_null().to_numpy(zero_copy_only=False), row_indices[is_known]


def pooled_sample(samples: list[Any]) -> pa.Table:
    """Join all workers' `Spill.samples`. Add an extra row only for a new class or a larger id."""
    tables = [table for drawn, _ in samples for table in drawn]
    if not tables:
        raise ValueError("No row is left to train on: all are held out, or have a weight of zero.")
    drawn, seen = pa.concat_tables(tables), dict[str, set[Any]]()
    for (name, *label), row in (item for _, extras in samples for item in extras.items()):
        if name not in seen:
            seen[name] = set(_flattened(drawn[name])[0])
        values = _flattened(row[name])[0]
        is_new_class = bool(label) and label[0] not in seen[name]
        is_larger_id = not label and values.max() > max(seen[name], default=-1)
        if is_new_class or is_larger_id:
            seen[name].update(values)
            tables.append(row)
    return pa.concat_tables(tables)
