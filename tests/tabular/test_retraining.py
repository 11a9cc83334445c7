"""A default model that trains on learns what is new in its table, and keeps what it knew."""

import copy

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import root_mean_squared_error as rmse

from skestim import Inputs, TorchRegressor
from tests.support import Net

OLD = {"Oslo": 100, "Rome": 120, "Paris": 140, "Bonn": 110}
NEW = {"Lima": 200, "Kyiv": 60}


def month(stores, seed=0, n_rows=400):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"store": rng.choice(list(stores), n_rows), "price": rng.normal(size=n_rows)})
    return X, X["store"].map(stores) - 5 * X["price"] + rng.normal(0, 2, n_rows)


def retrained(model, X, y, how):
    if how == "warm_start":
        return model.set_params(warm_start=True).fit(X, y)
    for _ in range(40):
        model.partial_fit(X, y)
    return model


HOW = pytest.mark.parametrize("how", ["warm_start", "partial_fit"])


@HOW
def test_new_levels_are_learnt(how):
    model = retrained(TorchRegressor(random_state=0).fit(*month(OLD)), *month(OLD | NEW, 1), how)
    X, y = month(OLD | NEW, 2)
    assert rmse(y, model.predict(X)) < 4


def test_levels_that_the_new_rows_lack_are_kept():
    model = TorchRegressor(random_state=0).fit(*month(OLD))
    retrained(model, *month(NEW, 1), "warm_start")
    X, y = month(OLD | NEW, 2)
    assert rmse(y, model.predict(X)) < 6


def test_a_level_that_has_changed_is_learnt_anew():
    changed = OLD | {"Oslo": 160}
    model = TorchRegressor(random_state=0).fit(*month(OLD))
    X, y = month(changed, 2)
    assert rmse(y, retrained(model, *month(changed, 1), "warm_start").predict(X)) < 4


@HOW
@pytest.mark.parametrize(
    ("before", "off", "on"),
    [(0, 0, 1), (7.5, 7.5, 9), ("no", "no", "yes"), ("web", "web", "shop"), (np.nan, "a", "b")],
)
def test_a_column_that_begins_to_vary_is_learnt(before, off, on, how):
    X, y = month(OLD)
    model = TorchRegressor(random_state=0).fit(X.assign(promo=before), y)
    is_on = np.arange(len(X)) % 2 == 0
    X, y = X.assign(promo=np.where(is_on, on, off)), y + 20 * is_on
    assert rmse(y, retrained(model, X, y, how).predict(X)) < 4


def wide_table(seed, shift, n_rows=900):
    """Every kind of column. With a `shift`, each has something new."""
    rng = np.random.default_rng(seed)
    words = np.array([f"word{chr(97 + i)}" for i in range(12 + shift)])
    return pd.DataFrame(
        {
            "same": rng.integers(1 + shift, size=n_rows),
            "few": rng.choice(list("abcdefgh")[: 3 + shift], n_rows),
            "nearly_many": rng.integers(98 + 9 * shift, size=n_rows).astype(str).astype(object)
            + "x",
            "many": pd.Categorical(rng.integers(150 + 9 * shift, size=n_rows)),
            **{f"more{i}": pd.Categorical(rng.integers(110, size=n_rows)) for i in range(4)},
            "code": rng.integers(50 + 9 * shift, size=n_rows),
            "size": np.where(rng.random(n_rows) < 0.1 * shift, np.nan, rng.normal(size=n_rows)),
            "day": pd.Timestamp("2020") + pd.to_timedelta(rng.integers(900, size=n_rows), "D"),
            "note": [" ".join(rng.choice(words, 6)) for _ in range(n_rows)],
            "empty": rng.normal(size=n_rows) if shift else np.nan,
        }
    )


@pytest.mark.filterwarnings("ignore:Most of")
@pytest.mark.parametrize("case", ["plain", "constrained", "two inputs", "float64"])
def test_growing_changes_no_prediction(case, tmp_path):
    def given(X):
        return Inputs(b=X.iloc[:, :4], a=X.iloc[:, 4:]) if case == "two inputs" else X

    X, later = wide_table(0, 0), wide_table(1, 2)
    y = X["size"] + X["many"].cat.codes % 3 + X["note"].str.contains("worda")
    options = {"constrained": {"monotonic_cst": {"size": 1}}, "float64": {"precision": "float64"}}
    model = TorchRegressor(max_epochs=3, random_state=0, **options.get(case, {})).fit(given(X), y)
    before, grown = model.predict(given(X)), copy.deepcopy(model)
    grown.set_params(lr=1e-12, weight_decay=0).partial_fit(given(later), y)
    sizes = [sum(x.numel() for x in m.module_.parameters()) for m in (model, grown)]
    assert sizes[1] > sizes[0]
    # A few rows had a level that was too rare to be known, and now is.
    assert np.quantile(np.abs(grown.predict(given(X)) - before), 0.98) < 0.01
    loaded = joblib.load(joblib.dump(grown, tmp_path / "model")[0])
    np.testing.assert_array_equal(loaded.predict(given(later)), grown.predict(given(later)))
    assert np.isfinite(loaded.partial_fit(given(later), y).explain(given(later[:2]))).all(axis=None)


def test_a_retraining_that_fails_changes_nothing():
    model = TorchRegressor(max_epochs=2, random_state=0).fit(*month(OLD))
    names, X = model.encoder_.get_feature_names_out().tolist(), month(OLD)[0]
    before = model.predict(X)
    with pytest.raises(ZeroDivisionError):
        model.set_params(hooks=lambda run: 1 / 0).partial_fit(*month(NEW))
    assert model.encoder_.get_feature_names_out().tolist() == names
    np.testing.assert_array_equal(model.predict(X), before)


def test_a_users_module_names_a_column_that_it_cannot_learn():
    X, y = month(OLD)
    model = TorchRegressor(Net, max_epochs=1).fit(X.assign(promo=0), y)
    with pytest.warns(UserWarning, match="'promo' were constant or empty"):
        model.partial_fit(X.assign(promo=np.arange(len(X)) % 2), y)


def test_a_warm_fit_on_one_month_keeps_the_season_and_follows_the_level():
    days = pd.Series(pd.date_range("2021-01-01", "2024-07-31"))
    truth = 100 + 20 * np.sin(2 * np.pi * days.dt.day_of_year / 365.25) + 15 * (days >= "2024")
    X = pd.DataFrame({"date": days}).loc[days.index.repeat(3)]
    y = truth[X.index] + np.random.default_rng(0).normal(0, 3, len(X))
    past, later = X["date"] < "2024", X["date"] >= "2024-02"
    model = TorchRegressor(random_state=0).fit(X[past], y[past])
    retrained(model, X[~past & ~later], y[~past & ~later], "warm_start")
    assert rmse(y[later], model.predict(X[later])) < 9  # 15 without, and 14 with no season.
    assert model.predict_interval(X[later]).shape == (later.sum(), 2)


def test_a_model_that_began_without_a_season_says_when_it_could_have_one():
    X, y = pd.DataFrame({"date": pd.date_range("2022", periods=500)}), np.arange(500.0)
    model = TorchRegressor(max_epochs=1).fit(X[:200], y[:200]).partial_fit(X[200:300], y[200:300])
    with pytest.warns(UserWarning, match="'date' now span over a year"):
        model.partial_fit(X[300:], y[300:])


def test_a_change_of_level_outlasts_the_month_that_shows_it():
    days, rng = pd.date_range("2021", periods=920), np.random.default_rng(1)
    y = 100 + 20 * np.sin(days.day_of_year.to_numpy() / 58.1) + rng.normal(0, 3, 920)
    X, y[800:] = pd.DataFrame({"date": days}), y[800:] + 25
    model = TorchRegressor(warm_start=True, random_state=0).fit(X[:800], y[:800])
    assert rmse(y[840:], model.fit(X[800:840], y[800:840]).predict(X[840:])) < 8


@pytest.mark.parametrize("filled", [[2.0, 3.0, 5.0], ["a", "b", "c"]])
def test_rows_are_still_predicted_in_which_a_column_is_as_empty_as_it_was(filled):
    X, y = month(OLD)
    model = TorchRegressor(warm_start=True, random_state=0).fit(X.assign(extra=np.nan), y)
    which = np.arange(len(X)) % 3
    model.fit(X.assign(extra=np.take(filled, which)), y + 30 * which)
    assert rmse(y, model.predict(X.assign(extra=np.nan))) < 5


@pytest.mark.parametrize("constant", [0.0, "web", np.nan])
def test_a_column_that_the_model_does_not_use_may_be_absent(constant):
    X, y = month(OLD)
    model = TorchRegressor(warm_start=True, max_epochs=2).fit(X.assign(same=constant), y)
    assert model.fit(X[:5], y[:5]).predict_interval(X).shape == (len(X), 2)
