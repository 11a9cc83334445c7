"""Intervals, sets and reasons through wrappers, and for rows unlike those that were held out."""

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import TransformedTargetRegressor
from sklearn.decomposition import PCA
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import skestim
from skestim import TorchClassifier, TorchRegressor, plot

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(50, 10, (900, 2)), columns=["area", "age"], index=np.arange(900) + 7)
Y = np.exp(X["area"] / 10 + RNG.normal(0, 0.2, 900))
QUICK = {"max_epochs": 10, "random_state": 0}


def logged(model, sign=1):
    return TransformedTargetRegressor(
        model, func=lambda y: sign * np.log(y), inverse_func=lambda y: np.exp(sign * y)
    )


def scaled(model):
    return make_pipeline(StandardScaler(), model)


@pytest.mark.parametrize(
    "wrapped",
    [
        lambda model: GridSearchCV(scaled(logged(model)), {}, cv=2),
        lambda model: logged(scaled(scaled(model)), sign=-1),
    ],
)
def test_intervals_and_reasons_are_in_the_units_of_y(wrapped):
    model = FrozenEstimator(wrapped(TorchRegressor(**QUICK)).fit(X[:500], Y[:500]))
    low, high = skestim.predict_interval(model, X[500:], coverage=0.8).T
    assert 0.73 < np.mean((low <= Y[500:]) & (Y[500:] <= high)) < 0.9
    reasons = skestim.explain(model, X[:20])
    assert reasons.columns.tolist() == ["area", "age", "baseline"]
    assert reasons.index.equals(X.index[:20])
    np.testing.assert_allclose(reasons.sum(axis=1), model.predict(X[:20]), rtol=1e-4)
    assert (np.sign(reasons["area"]) == np.sign(X["area"][:20] - 50)).mean() > 0.85

    figures = pytest.importorskip("matplotlib.pyplot")
    drawn = plot.IntervalDisplay.from_estimator(model, X[500:], Y[500:], coverage=0.8)
    np.testing.assert_array_equal(drawn.intervals[:, 0], low)
    one = plot.ExplanationDisplay.from_estimator(model, X, row=0)
    assert one.baseline + one.contributions.sum() == pytest.approx(model.predict(X[:1])[0], 1e-4)
    assert plot.ImportanceDisplay.from_estimator(model).importances.argmax() == 0
    figures.close("all")


def test_what_cannot_be_reached_is_named():
    with pytest.raises(TypeError, match="Ridge has no predict_interval"):
        skestim.predict_interval(scaled(Ridge()).fit(X, Y), X)
    mixed = TransformedTargetRegressor(TorchRegressor(**QUICK), transformer=PCA()).fit(X, X)
    with pytest.raises(ValueError, match="mixes the targets"):
        skestim.predict_interval(mixed, X)


def test_sets_by_class_cover_a_rare_class():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(6000, 2))
    y = (X[:, 0] + rng.normal(size=6000) > 2.2).astype(int)
    y[:3] = 2
    model = scaled(TorchClassifier(**QUICK)).fit(X[:2000], y[:2000])
    usual, by_class = (skestim.predict_set(model, X[2000:], by_class=x) for x in (False, True))
    assert usual[y[2000:] == 1, 1].mean() < 0.5
    assert 0.82 < by_class[y[2000:] == 1, 1].mean() < 0.97
    assert by_class[y[2000:] == 0, 0].mean() > 0.88
    assert by_class[:, 2].all()


@pytest.mark.filterwarnings("ignore:.*known from fit")
@pytest.mark.parametrize("n_shops", [5, 120])
def test_an_unknown_level_widens_the_interval(n_shops):
    rng = np.random.default_rng(0)
    levels, shop = rng.normal(0, 50, n_shops), rng.integers(n_shops, size=1500)
    X = pd.DataFrame({"shop": pd.Categorical(shop), "x": rng.normal(size=1500)})
    model = TorchRegressor(random_state=0).fit(X, levels[shop] + rng.normal(size=1500))
    known, unknown = model.predict_interval(pd.DataFrame({"shop": [0, 999], "x": 0.0}))
    assert np.ptp(known) < 30
    assert np.mean((unknown[0] < levels) & (levels < unknown[1])) >= 0.8


@pytest.mark.parametrize("sign", [1, -1])
def test_intervals_keep_to_the_sign_of_the_target(sign):
    x = np.linspace(0, 1, 200)[:, None]
    y = sign * (10 * x[:, 0] + np.random.default_rng(0).random(200))
    model = TorchRegressor(random_state=0).fit(x, y)
    assert sign * model.predict([[-1]]) < 0
    intervals = sign * model.predict_interval([[-1], [0]])
    assert intervals.min() == 0
    assert (np.ptp(intervals, axis=1) > 0).all()
