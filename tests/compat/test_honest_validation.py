"""Validation that would flatter a model is mended, or is named."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.model_selection import ShuffleSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler

from skestim import TableEncoder, TorchClassifier, TorchRegressor, nn
from tests.support import Net


@pytest.mark.parametrize("copied", ["one class", "all rows"])
@pytest.mark.parametrize("form", [np.asarray, pd.DataFrame, sparse.csr_array])
def test_copies_of_a_row_stay_on_one_side(form, copied):
    """y is noise, so only a leak gets the validation loss below that of a coin."""
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(200, 40)), np.arange(200) < (40 if copied == "one class" else 100)
    rows = (
        np.r_[:200, np.tile(np.arange(40), 3)] if copied == "one class" else np.r_[:200, :200, :200]
    )
    options = {"early_stopping": True, "validation_fraction": 0.4, "max_epochs": 30, "lr": 0.01}
    model = TorchClassifier(nn.MLP, **options, random_state=0).fit(form(X[rows]), y[rows])
    assert min(row["val_loss"] for row in model.history_) > 0.6


@pytest.mark.parametrize("noise", [0, 0.2])
@pytest.mark.parametrize("sizes", [(50,), (7, 7)])
def test_a_table_of_few_distinct_rows_is_learnt_whole(sizes, noise):
    rng = np.random.default_rng(0)
    cells = rng.integers(sizes, size=(800, len(sizes)))
    truth = (rng.random(sizes) < 0.5)[tuple(cells.T)]
    X = pd.DataFrame(cells).astype("category")
    model = TorchClassifier(random_state=0).fit(X, truth ^ (rng.random(800) < noise))
    assert model.score(X, truth) > 0.93


@pytest.mark.parametrize("n_rows", [6, 12, 15, 20])
def test_a_tiny_table_of_noise_is_not_sure(n_rows):
    rng = np.random.default_rng(0)
    model = TorchClassifier(random_state=0).fit(rng.normal(size=(n_rows, 4)), np.arange(n_rows) % 2)
    assert model.predict_proba(rng.normal(size=(200, 4))).max(axis=1).mean() < 0.8


def test_balanced_weights_leave_classes_of_one_row_little():
    X = np.random.default_rng(0).normal(size=(900, 3))
    y = np.where(X[:, 0] > 0, "a", "b").astype(object)
    y[:6] = [f"rare{i}" for i in range(6)]
    model = TorchClassifier(class_weight="balanced", random_state=0).fit(X[:600], y[:600])
    assert np.median(model.predict_proba(X[600:])[:, 2:].sum(axis=1)) < 0.1


@pytest.mark.parametrize(
    ("scaler", "centre", "spread"),
    [
        (StandardScaler(), 1000, 100),
        (StandardScaler(), 0, 0.01),
        (MinMaxScaler(), 5, 2),
        (make_column_transformer((StandardScaler(), [0]), remainder="passthrough"), 1000, 100),
    ],
)
def test_an_x_val_that_missed_the_transforms_is_named(scaler, centre, spread):
    X = np.random.default_rng(0).normal(centre, spread, (200, 3))
    pipeline, y = make_pipeline(scaler, TorchRegressor(max_epochs=1)), X[:, 0]
    with pytest.warns(UserWarning, match="X_val are on another scale.*transform_input"):
        pipeline.fit(X[:150], y[:150], torchregressor__X_val=X[150:], torchregressor__y_val=y[150:])


def test_an_x_val_of_later_rows_is_not():
    X = np.column_stack([np.arange(200), np.random.default_rng(0).normal(size=200)])
    model = TorchRegressor(max_epochs=1).fit(X[:150], X[:150, 1], X_val=X[150:], y_val=X[150:, 1])
    assert "val_loss" in model.history_[0]


def visits():
    rng = np.random.default_rng(0)
    who = rng.integers(60, size=300)
    traits = pd.DataFrame(rng.normal(size=(60, 2))[who], columns=["height", "weight"])
    return who, traits.assign(patient_id=who, x=rng.normal(size=300)), rng.normal(size=300)


@pytest.mark.parametrize("columns", [["patient_id"], ["height", "weight"]])
@pytest.mark.parametrize("module", [None, Net])
def test_an_id_that_repeats_across_the_split_is_named(module, columns):
    who, X, y = visits()
    X, model = X[[*columns, "x"]], TorchRegressor(module, early_stopping=True, max_epochs=1)
    with pytest.warns(UserWarning, match=f"share their '{columns[0]}'.*pass groups"):
        model.fit(X, y)
    model.fit(X, y, groups=who)
    model.set_params(encode=TableEncoder(kinds=dict.fromkeys(columns, "number"))).fit(X, y)
    model.set_params(encode="auto", validation_fraction=ShuffleSplit(8)).fit(X, y)


@pytest.mark.parametrize(
    "declared",
    [
        lambda y: pd.Categorical(y, ["low", "high"], ordered=True),
        lambda y: pd.Series(pd.Categorical(y, ["none", "low", "high"], ordered=True)),
        lambda y: pl.Series(y, dtype=pl.Enum(["low", "high"])),
    ],
)
def test_a_constraint_follows_the_order_that_y_declares(declared):
    X = pd.DataFrame({"debt": np.random.default_rng(0).normal(size=200)})
    y = np.where(X["debt"] > 0, "high", "low")
    model = TorchClassifier(monotonic_cst={"debt": 1}, random_state=0).fit(X, declared(y))
    assert model.score(X, y) > 0.9
    assert model.partial_fit(X, y).score(X, y) > 0.9
