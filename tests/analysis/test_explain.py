"""`explain` and `feature_importances_` on all kinds of models and tables."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.feature_selection import RFE, SelectFromModel
from sklearn.inspection import PartialDependenceDisplay, permutation_importance
from torch import nn
from torch.utils.data import TensorDataset

import skestim
from skestim import (
    Estimator,
    Inputs,
    SKCompat,
    TableEncoder,
    TorchClassifier,
    TorchRegressor,
    TorchTransformer,
    heads,
)
from tests.golden.write import CASES, ROOT
from tests.support import Net, blobs, linear, plane

QUICK = {"max_epochs": 2, "random_state": 0}
SMALL = {"n_members": 2, "hidden": 16}


def raw_table(n_rows=400):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "noise": rng.normal(size=n_rows),
            "area": np.where(rng.random(n_rows) < 0.1, np.nan, rng.uniform(30, 130, n_rows)),
            "country": "NO",
            "city": rng.choice(np.array(["Oslo", "Bergen", "Hamar", None]), n_rows),
            "rooms": rng.integers(1, 5, n_rows),
            "floor": pd.Categorical(rng.choice(["low", "high"], n_rows)),
            "sold": pd.Timestamp("2020") + pd.to_timedelta(rng.integers(0, 999, n_rows), "D"),
            "advert": [f"a {a} flat, number {b}" for a, b in rng.integers(0, 15, (n_rows, 2))],
        }
    ).set_axis([f"flat {i}" for i in range(n_rows)])
    return X, X["area"].fillna(80) + 40 * (X["city"] == "Oslo") + 10 * X["rooms"]


@pytest.fixture(scope="module")
def prices():
    X, y = raw_table()
    return TorchRegressor(module_params=SMALL, random_state=0).fit(X, y), X, y


def test_a_raw_table_is_explained_by_its_own_columns(prices):
    model, X, _ = prices
    reasons = model.explain(X.iloc[:50, ::-1].drop(columns="country"))
    assert reasons.columns.tolist() == [*X.columns, "baseline"]
    assert reasons.index.equals(X.index[:50])
    np.testing.assert_allclose(reasons.sum(axis=1), model.predict(X[:50]), rtol=1e-5)
    assert (reasons["country"] == 0).all()
    in_oslo = X["city"] == "Oslo"
    assert (reasons["city"] - 40 * (in_oslo - in_oslo.mean())).abs().mean() < 2
    assert reasons["baseline"].iloc[0] == pytest.approx(model.predict(X).mean(), abs=0.5)


def test_importances_rank_the_columns_and_change_nothing(prices):
    model, X, _ = prices
    before = pickle.dumps(model)
    importances = pd.Series(model.feature_importances_, X.columns)
    assert importances.sum() == pytest.approx(1)
    assert importances.nlargest(3).index.tolist() == ["area", "city", "rooms"]
    assert importances["country"] == 0 == importances.min()
    sizes = model.explain(X).abs().mean().drop("baseline")
    np.testing.assert_allclose(importances, sizes / sizes.sum(), atol=0.02)
    assert pickle.dumps(model) == before


def test_reasons_survive_saving(prices, tmp_path):
    model, X, _ = prices
    model.save(tmp_path / "model")
    for copy in (skestim.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        pd.testing.assert_frame_equal(copy.explain(X[:3]), model.explain(X[:3]), check_exact=True)
    with pytest.raises(NotFittedError):
        clone(model).explain(X)
    assert not hasattr(clone(model), "feature_importances_")


@pytest.mark.parametrize("n_rows", [1, 2, 9, 100])
def test_a_saved_model_holds_no_value_of_a_row(n_rows, tmp_path):
    X, y = plane(n_rows)
    TorchRegressor(linear, **QUICK).fit(X := X.astype(np.float32), y).save(tmp_path / "model")
    content = (tmp_path / "model").read_bytes()
    assert not any(value.tobytes() in content for value in X.ravel())


def test_other_containers(prices):
    model, X, _ = prices
    expected = model.explain(X[:3]).reset_index(drop=True)
    records = X[:3].astype(object).where(X[:3].notna(), None).to_dict("records")
    for rows in (records, pl.DataFrame(records)):
        pd.testing.assert_frame_equal(model.explain(rows), expected, atol=1e-3)


def test_names_of_columns():
    X, y = plane()
    frame = pd.DataFrame(X[:, :2], columns=["baseline", 7])
    model = SKCompat(Estimator(linear, heads.Regression()), **QUICK)
    assert model.fit(X[:, :2], y).explain(X[:1, :2]).columns.tolist() == ["x0", "x1", "baseline"]
    assert model.fit(frame, y).explain(frame).columns.tolist() == ["baseline", 7, "baseline_"]


@pytest.mark.parametrize(
    "arguments",
    [{"loss": "poisson"}, {"precision": "float64"}, {"encode": TableEncoder(kinds={0: "ignore"})}],
)
def test_rows_sum_to_the_prediction(arguments):
    X, y = plane()
    model = TorchRegressor(Net, **arguments, **QUICK).fit(X, 1000 * np.abs(y))
    tolerance = 1e-12 if "precision" in arguments else 1e-5
    np.testing.assert_allclose(model.explain(X).sum(axis=1), model.predict(X), rtol=tolerance)


def test_classes():
    X, y = blobs()
    names = np.array(["a", "b", "c"])
    two = TorchClassifier(Net, **QUICK).fit(X, names[y % 2])
    np.testing.assert_allclose(two.explain(X).sum(axis=1), two.predict_proba(X)[:, 1], atol=1e-6)
    three = TorchClassifier(Net, lr=0.1, **QUICK).fit(X, names[y])
    probabilities, reasons = three.predict_proba(X), three.explain(X)
    np.testing.assert_allclose(reasons.sum(axis=1), probabilities.max(axis=1), atol=1e-6)
    of_b, is_b = three.explain(X, output="b"), three.predict(X) == "b"
    np.testing.assert_allclose(of_b.sum(axis=1), probabilities[:, 1], atol=1e-6)
    assert 0 < is_b.mean() < 1
    np.testing.assert_allclose(reasons[is_b], of_b[is_b], atol=1e-6)
    with pytest.raises(ValueError, match="one of 'a', 'b', 'c', got 1"):
        three.explain(X, output=1)


def test_targets_quantiles_labels_and_outputs():
    X, y = plane()
    Y = pd.DataFrame({"low": y, "high": 1000 * X[:, 0]})

    def check(model, output, expected):
        np.testing.assert_allclose(model.explain(X, output=output).sum(axis=1), expected, atol=1e-3)
        assert model.feature_importances_.sum() == pytest.approx(1)

    model = TorchRegressor(Net, **QUICK).fit(X, Y)
    check(model, "high", model.predict(X)[:, 1])
    with pytest.raises(ValueError, match="one of 'low', 'high', got None"):
        model.explain(X)
    check(model.set_params(loss="quantile").fit(X, Y), ("low", 0.9), model.predict(X)[:, 0, 2])
    check(model.fit(X, y), None, model.predict(X)[:, 1])
    model = TorchClassifier(Net, **QUICK).fit(X, (Y > 0).to_numpy())
    check(model, 1, model.predict_proba(X)[:, 1])
    model = TorchClassifier(module_params=SMALL, loss={"size": heads.Regression()}, **QUICK)
    model.fit(X, {"size": y, "sign": np.where(y > 0, "plus", "minus")})
    check(model, "size", model.predict(X)["size"])
    check(model, "sign", model.predict_proba(X)["sign"][:, 1])
    check(model, ("sign", "minus"), model.predict_proba(X)["sign"][:, 0])


class Ratings(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.linear = nn.Embedding(4, 1), nn.Linear(2, 1)

    def forward(self, user, film):
        return self.users(user) + self.linear(film)


def test_several_inputs_with_ids():
    X, y = plane(256)
    user, film = np.arange(256) // 2 % 4, pd.DataFrame(X[:, :2], columns=["age", "cost"])
    model = TorchRegressor(Ratings, scale_target=False, **QUICK).fit(
        Inputs(user=user, film=film), y
    )
    reasons = model.explain({"film": film, "user": user})
    assert reasons.columns.tolist() == ["user", "film__age", "film__cost", "baseline"]
    effects = model.module_.users.weight.detach().numpy()[user, 0]
    np.testing.assert_allclose(reasons["user"], effects - effects.mean(), atol=1e-5)
    assert model.feature_importances_.shape == (3,)


def test_the_baseline_follows_the_rows_of_partial_fit_and_of_a_warm_start():
    X, y = plane(400)
    X[200:] += 5
    model = TorchRegressor(linear, scale_target=False, warm_start=True, **QUICK)
    first = model.partial_fit(X[:10], y[:10]).feature_importances_
    for rows in np.array_split(np.arange(10, 400), 3):
        model.partial_fit(X[rows], y[rows])
    assert not np.allclose(model.feature_importances_, first)
    assert model.explain(X[:1])["baseline"].item() == pytest.approx(model.predict(X).mean(), 1e-4)
    baseline = model.fit(X[200:], y[200:]).explain(X[:1])["baseline"].item()
    assert baseline == pytest.approx(model.predict(X[200:]).mean(), 1e-4)


def test_a_constant_model_favours_no_column():
    X, _ = plane()
    model = TorchRegressor(Net, **QUICK).fit(X, np.full(len(X), 0.1))
    np.testing.assert_array_equal(model.feature_importances_, [0.25] * 4)


def test_one_row_may_have_nearly_all_the_weight():
    X, y = plane()
    weights = np.append(1e12, np.full(len(X) - 1, 1e-40))
    model = TorchRegressor(Net, scale_target=False, **QUICK).fit(X, y, weights)
    np.testing.assert_allclose(model.explain(X[:1]).iloc[0, :-1], 0, atol=1e-5)


def test_features_are_selected():
    X = np.random.default_rng(0).normal(size=(200, 5))
    y = np.abs(X[:, 1]) + X[:, 3] / 2
    model = TorchRegressor(Net, lr=0.03, max_epochs=15, random_state=0)
    for selector in (SelectFromModel(model), RFE(model, n_features_to_select=2, step=2)):
        assert selector.fit(X, y).get_support(indices=True).tolist() == [1, 3]


def test_listing_attributes_does_not_run_the_module():
    model, calls = TorchRegressor(Net, **QUICK).fit(*plane()), []
    model.module_.register_forward_hook(lambda *_: calls.append(1))
    assert "feature_importances_" in dir(model)
    assert "predict_proba" not in dir(model)
    assert not calls


def test_without_a_summary_a_background_serves():
    X, y = (values.astype(np.float32) for values in plane())
    dataset = TensorDataset(torch.tensor(X), torch.tensor(y))
    model = TorchRegressor(Net, **QUICK).fit(dataset)
    assert not hasattr(model, "feature_importances_")
    with pytest.raises(ValueError, match="no summary.*background="):
        model.explain(X)
    with pytest.raises(ValueError, match="background is a dataset"):
        model.explain(X, background=dataset)
    reasons = model.explain(X, background=X)
    np.testing.assert_allclose(reasons.sum(axis=1), model.predict(X), atol=1e-5)
    np.testing.assert_allclose(reasons["baseline"], model.predict(X).mean(), atol=1e-5)


def test_a_model_of_the_first_release():
    model = skestim.load(ROOT / "v1" / "tabular_regressor.joblib")
    X = CASES["tabular_regressor"][1]
    assert not hasattr(model, "feature_importances_")
    reasons = model.explain(X, output=1, background=X)
    np.testing.assert_allclose(reasons.sum(axis=1), model.predict(X)[:, 1], rtol=1e-4, atol=1e-5)


def flattening(n_outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(4, n_outputs))


@pytest.mark.parametrize(
    ("module", "X"),
    [
        (flattening, np.ones((8, 1, 2, 2))),
        (skestim.nn.TextCNN, [[1, 2, 3], [2, 1]] * 4),
        (None, ["good film", "bad film"] * 4),
        (linear, sparse.eye_array(8, format="csr")),
    ],
)
def test_what_is_not_a_table(module, X):
    model = TorchClassifier(module, **QUICK).fit(X, [0, 1] * 4)
    assert not hasattr(model, "feature_importances_")
    with pytest.raises(ValueError, match="Only a model of dense tables"):
        model.explain(X)


def test_bad_arguments(prices):
    model, X, _ = prices
    with pytest.raises(ValueError, match="would be ignored"):
        model.explain(X, output=0)
    with pytest.raises(ValueError, match="max_evals must be a whole number"):
        model.explain(X, max_evals=0)
    with pytest.raises(ValueError, match="columns of background.*Missing: 'area'"):
        model.explain(X, background=X.drop(columns="area"))
    assert not hasattr(TorchTransformer(Net), "explain")


def test_shap_on_a_raw_table(prices):
    import shap

    model, X, _ = prices
    peer = shap.KernelExplainer(model.predict, X[10:20], keep_index=True)
    expected = peer.shap_values(X[:3], l1_reg=False, silent=True)
    reasons = model.explain(X[:3], background=X[10:20], max_evals=2**8 * 10)
    np.testing.assert_allclose(reasons.iloc[:, :-1], expected, atol=1e-3)


def test_partial_dependence_on_a_raw_table(prices):
    model, X, _ = prices
    features = ["area", "rooms", "city", "floor"]
    rows = X[:100].dropna(subset=features)  # scikit-learn makes no grid of missing values.
    display = PartialDependenceDisplay.from_estimator(
        model, rows, features, categorical_features=features[1:], grid_resolution=5
    )
    area, rooms, city, floor = (
        pd.Series(result["average"][0], result["grid_values"][0]) for result in display.pd_results
    )
    assert np.polyfit(area.index, area, 1)[0] == pytest.approx(1, abs=0.1)
    assert rooms[4] - rooms[1] == pytest.approx(30, abs=3)
    assert city["Oslo"] - city["Hamar"] == pytest.approx(40, abs=4)
    assert floor["high"] == pytest.approx(floor["low"], abs=2)


def test_permutation_importance_on_a_raw_table(prices):
    model, X, y = prices
    result = permutation_importance(model, X, y, n_repeats=2, random_state=0)
    ranked = pd.Series(result.importances_mean, X.columns).nlargest(3)
    assert ranked.index.tolist() == ["area", "city", "rooms"]
