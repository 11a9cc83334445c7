"""For every kind of input, an epoch has each row once, with its own label and weight."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from scipy import sparse
from torch.utils.data import DataLoader, TensorDataset

from skestim import Estimator, Inputs, array_input_fn, heads, parquet_input_fn


def memory_map(X, folder):
    np.save(folder / "X.npy", X)
    return np.load(folder / "X.npy", mmap_mode="r")


def in_memory(convert):
    return lambda X, y, w, folder, **options: array_input_fn(convert(X, folder), y, w, **options)


def from_parquet(X, y, w, folder, **options):
    for index, rows in enumerate(np.array_split(np.arange(len(X)), 3)):
        table = pa.table({"a": X[rows, 0], "b": X[rows, 1], "y": y[rows], "w": w[rows]})
        pq.write_table(table, folder / f"{index}.parquet", row_group_size=7)
    columns = {"feature_cols": ["a", "b"], "label_cols": "y", "weight_col": "w"}
    return parquet_input_fn(folder, shuffle_buffer=20, **columns, **options)


def dataset(X, y, w):
    return TensorDataset(*map(torch.tensor, (X, y, w)))


def of_varied_length(X):
    return [[row[0]] * (1 + int(row[0]) % 7) for row in X.tolist()]


KINDS = {
    "array": in_memory(lambda X, _: X),
    "fortran": in_memory(lambda X, _: np.asfortranarray(X)),
    "tensor": in_memory(lambda X, _: torch.tensor(X)),
    "pandas": in_memory(lambda X, _: pd.DataFrame(X)),
    "polars": in_memory(lambda X, _: pl.DataFrame(X, orient="row")),
    "memory map": in_memory(memory_map),
    "tuple": in_memory(lambda X, _: (X, X[:, 1])),
    "deep dict": in_memory(lambda X, _: {"a": {"b": (X, X)}, "c": X}),
    "Inputs": in_memory(lambda X, _: Inputs(a=sparse.coo_array(X), b=of_varied_length(X))),
    "sparse": in_memory(lambda X, _: sparse.csc_matrix(X)),
    "sparse tensor": in_memory(lambda X, _: torch.tensor(X).to_sparse()),
    "ragged lists": in_memory(lambda X, _: of_varied_length(X)),
    "ragged arrays": in_memory(lambda X, _: [np.array(row) for row in of_varied_length(X)]),
    "parquet": from_parquet,
    "Dataset": lambda X, y, w, _, **options: array_input_fn(dataset(X, y, w), **options),
    "DataLoader": lambda X, y, w, _, **options: lambda: DataLoader(dataset(X, y, w), **options),
}


def first_values(tree):
    """Each input's first value, which in every row of these data is the row's number."""
    if isinstance(tree, dict | tuple):
        parts = [first_values(part) for part in (tree.values() if isinstance(tree, dict) else tree)]
        assert all(torch.equal(part, parts[0]) for part in parts)
        return parts[0]
    return tree.reshape(len(tree), -1)[:, 0].double()


class RowNumber(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.zero = torch.nn.Parameter(torch.zeros(()))

    def forward(self, *inputs, **named):
        return first_values((*inputs, *named.values())) + self.zero


# Rows, batch size and shuffling: single rows, a short last batch, a last single row, one batch.
CASES = [(3, 1, False), (47, 7, True), (41, 20, False), (33, 200, True)]


def input_of(kind, case, folder):
    n_rows, batch_size, shuffle = case
    options = {"batch_size": batch_size, "shuffle": shuffle}
    rows = np.arange(1.0, n_rows + 1)
    X = np.column_stack([rows, rows])
    return KINDS[kind](X, 10 * rows, rows / 4, folder, **options), rows, options


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("kind", KINDS)
def test_called_directly(kind, case, tmp_path):
    input_fn, rows, options = input_of(kind, case, tmp_path)
    batches = [[first_values(part) for part in batch] for batch in input_fn()]
    seen, labels, weights = (torch.cat(column) for column in zip(*batches, strict=True))
    assert (sorted(seen.tolist()) if options["shuffle"] else seen.tolist()) == rows.tolist()
    assert torch.equal(labels, 10 * seen)
    assert torch.equal(weights, seen / 4)
    assert max(len(batch[0]) for batch in batches) == min(options["batch_size"], len(rows))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("kind", KINDS)
def test_in_training_and_prediction(kind, case, tmp_path):
    input_fn, rows, options = input_of(kind, case, tmp_path)
    seen = []

    def loss(output, target):
        assert torch.equal(target, 10 * output)
        seen.extend(output.tolist())
        return output

    core = Estimator(RowNumber, heads.Regression(loss=loss), lr=0).train(input_fn, epochs=2)
    epochs = seen[: len(rows)], seen[len(rows) :]
    assert sorted(epochs[0]) == sorted(epochs[1]) == rows.tolist()
    if len(rows) > 20:
        assert (epochs[0] != epochs[1]) == options["shuffle"]
    for row in core.history_:
        assert row["loss"] == pytest.approx(np.average(rows, weights=rows))
    if not options["shuffle"] or kind != "DataLoader":
        predicted = np.concatenate([batch["predictions"] for batch in core.predict(input_fn)])
        assert predicted.tolist() == rows.tolist()


def test_many_chunks_of_wide_rows():
    rows = np.arange(3001)
    batches = list(array_input_fn(np.tile(rows[:, None], 200), rows, batch_size=50, shuffle=True)())
    assert all(torch.equal(features[:, -1], labels) for features, labels in batches)
    assert sorted(torch.cat([labels for _, labels in batches]).tolist()) == rows.tolist()


@pytest.mark.parametrize(("steps", "sizes"), [(3, [4, 4, 2]), (6, [2, 2, 2, 2, 1, 1]), (1, [10])])
def test_the_batch_size_can_come_from_steps_per_epoch(steps, sizes):
    assert [len(x) for (x,) in array_input_fn(np.ones((10, 1)), steps_per_epoch=steps)()] == sizes


@pytest.mark.parametrize("kind", ["array", "parquet", "DataLoader"])
@pytest.mark.parametrize(("norm", "sizes"), [(False, [4, 4, 1]), (True, [4, 5])])
def test_a_last_single_row_joins_the_batch_before_only_for_batch_norm(kind, norm, sizes, tmp_path):
    seen = []

    def loss(output, target):
        seen.append(len(output))
        return output

    module = torch.nn.Sequential(torch.nn.Linear(2, 1), *[torch.nn.BatchNorm1d(1)] * norm)
    input_fn = KINDS[kind](np.eye(9, 2), np.ones(9), np.ones(9), tmp_path, batch_size=4)
    Estimator(module, heads.Regression(loss=loss)).train(input_fn)
    assert seen == sizes
