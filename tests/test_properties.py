"""Seeded random cases, for what must hold of every table and every stored model."""

import io
import pickle

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse

from skestim import Inputs, TableEncoder, TorchClassifier, TorchRegressor, nn
from tests.support import Net, assert_same_weights, sequences


def random_column(rng, n_rows):
    kind = rng.choice(["float", "int", "bool", "text", "date", "constant"])
    values = {
        "float": lambda: rng.standard_cauchy(n_rows) * 10.0 ** rng.integers(-30, 30),
        "int": lambda: rng.integers(-5, rng.choice([0, 10**6]), n_rows),
        "bool": lambda: rng.random(n_rows) < 0.3,
        "text": lambda: rng.choice(["Oslo", "São Paulo", "東京", "a b", "x,y"], n_rows),
        "date": lambda: pd.to_datetime(rng.integers(-(10**9), 2 * 10**9, n_rows), unit="s"),
        "constant": lambda: np.full(n_rows, 7),
    }[kind]()
    column = pd.Series(values)
    return column if kind == "bool" else column.mask(rng.random(n_rows) < rng.choice([0, 0, 0.3]))


def random_table(seed):
    rng = np.random.default_rng(seed)
    n_rows = rng.choice([3, 20, 200])
    return pd.DataFrame(
        {f"c{i}": random_column(rng, n_rows) for i in range(rng.integers(1, 7))}
    ), rng


@pytest.mark.parametrize("seed", range(60))
def test_an_encoded_table_is_bounded_and_depends_on_its_values_alone(seed):
    table, rng = random_table(seed)
    before, encoder = table.copy(), TableEncoder().fit(table)
    expected = encoder.transform(table)
    assert (np.abs(expected) <= 3).all()
    assert expected.shape == (len(table), len(encoder.get_feature_names_out()))
    pd.testing.assert_frame_equal(table, before)

    rows = rng.permutation(len(table))
    through_csv = pd.read_csv(
        io.StringIO(table.to_csv(index=False)), dtype=str, skip_blank_lines=False
    )
    same_tables = [
        table[table.columns[::-1]],
        table.astype(object),
        pl.from_pandas(table),
        through_csv,
    ]
    for same in same_tables:
        np.testing.assert_allclose(encoder.transform(same), expected, atol=1e-6)
    np.testing.assert_array_equal(encoder.transform(table.iloc[rows[:2]]), expected[rows[:2]])
    np.testing.assert_array_equal(TableEncoder().fit(table.iloc[rows]).transform(table), expected)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(encoder)).transform(table), expected)


@pytest.mark.parametrize("seed", range(20))
def test_rows_of_weight_zero_leave_no_trace_in_the_encoder(seed):
    table, rng = random_table(seed)
    kept = np.append(True, rng.random(len(table) - 1) < 0.7)
    weighted, dropped = (
        TableEncoder().fit(table, sample_weight=kept),
        TableEncoder().fit(table[kept]),
    )
    np.testing.assert_array_equal(weighted.transform(table), dropped.transform(table))


def random_fit(seed):
    table, rng = random_table(seed)
    n_rows = len(table)
    matrix = rng.normal(size=(n_rows, 4))
    inputs = [
        (None, {"n_members": 2, "hidden": 8}, table),
        (Net, {"dropout": 0.2, "norm": True}, matrix),
        (nn.MLP, {"hidden": 8}, sparse.csr_array(matrix)),
        (nn.MLP, {"hidden": 8}, Inputs(table=table, more=matrix)),
        (nn.Recurrent, {"hidden": 4}, np.fromiter(sequences(n_rows), dtype=object)),
        (nn.ImageCNN, {"channels": [2]}, np.tile(matrix, 4).reshape(-1, 4, 4)),
    ]
    labels = [
        (TorchClassifier, rng.choice(["no", "yes", "maybe"], n_rows)),
        (TorchClassifier, rng.random((n_rows, 3)) < 0.5),
        (TorchRegressor, 1e6 + matrix[:, 0]),
        (TorchRegressor, matrix[:, :2]),
    ]
    options = {
        "optimizer": ["adamw", "adam", "sgd"],
        "precision": ["auto", "float64", "float16"],
        "average_decay": [None, 0.9],
        "accumulate_steps": [1, 2],
        "schedule": ["auto", "plateau"],
        "random_state": [None, 0],
    }
    (module, params, X), (kind, y) = inputs[seed % 6], labels[rng.integers(4)]
    chosen = {name: values[rng.integers(len(values))] for name, values in options.items()}
    if module in (nn.Recurrent, nn.ImageCNN) or sparse.issparse(X):
        chosen["precision"] = "auto"  # Many CPUs lack float16 kernels for these.
    weights = rng.uniform(0.5, 2, n_rows) if rng.random() < 0.5 else None
    model = kind(module, module_params=params, max_epochs=2, **chosen)
    return model.fit(X, y, weights), X, y, weights


@pytest.mark.parametrize("seed", range(48))
def test_a_loaded_model_predicts_and_trains_on_as_the_original(seed):
    model, X, y, weights = random_fit(seed)
    joblib.dump(model, file := io.BytesIO(), compress=seed % 2)
    loaded = joblib.load(io.BytesIO(file.getvalue()))
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X))
    assert repr(loaded) == repr(model)
    for own in (model, loaded):
        own.partial_fit(X, y, sample_weight=weights)
    assert_same_weights(loaded, model)
    assert loaded.history_ == model.history_
