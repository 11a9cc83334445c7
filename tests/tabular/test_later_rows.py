"""The default model on rows that come after those of its fit."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import root_mean_squared_error as rmse
from sklearn.model_selection import TimeSeriesSplit

from skestim import TorchRegressor
from tests.support import Net

NOISE = 4


def series(start, end, *, trend=0, season=0, peak=80):
    days = pd.Series(pd.date_range(start, end))
    truth = 100 + trend * np.arange(len(days)) / 365.25
    truth = truth + season * np.cos(2 * np.pi * (days.dt.day_of_year - peak) / 365.25)
    y = truth + np.random.default_rng(0).normal(0, NOISE, len(days))
    return pd.DataFrame({"date": days}), y, truth


def covered(intervals, y):
    return np.mean((intervals[:, 0] <= y) & (y <= intervals[:, 1]))


@pytest.mark.parametrize(
    ("start", "trend", "season", "peak"),
    [
        ("2022-11-01", 0, 20, 20),
        ("2022-09-01", 25, 20, 200),
        ("2022-01-01", 30, 0, 0),
        ("2020-01-01", -10, 15, 300),
    ],
)
def test_trend_and_season_come_apart(start, trend, season, peak):
    X, y, truth = series(start, "2024-03-31", trend=trend, season=season, peak=peak)
    past = X["date"] < "2024"
    model = TorchRegressor(random_state=0).fit(X[past], y[past])
    assert rmse(truth[~past], model.predict(X[~past])) < 1.5 * NOISE
    assert covered(model.predict_interval(X[~past]), y[~past]) > 0.8


def test_intervals_widen_with_the_distance():
    X, y, _ = series("2021-01-01", "2023-12-31")
    y += np.random.default_rng(1).normal(0, 1, len(y)).cumsum()
    model = TorchRegressor(random_state=0).fit(X, y)
    dates = pd.to_datetime(["2023-06-01", "2024-06-01", "2025-06-01"])
    inside, near, far = np.ptp(model.predict_interval(pd.DataFrame({"date": dates})), axis=1)
    assert 1.5 * inside < near < 0.8 * far


def test_a_timestamp_that_says_nothing_costs_little():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(1500, 3)), columns=list("abc"))
    y = np.sin(2 * X["a"]) + X["b"] * X["c"] + rng.normal(0, 0.3, 1500)
    stamps = pd.Timestamp("2020") + pd.to_timedelta(rng.integers(10**8, size=1500), unit="s")
    without, stamped = (
        rmse(y[600:], TorchRegressor(random_state=0).fit(x[:600], y[:600]).predict(x[600:]))
        for x in (X, X.assign(stamp=stamps))
    )
    assert stamped < 1.07 * without


def test_the_time_between_two_dates_is_learnt():
    rng = np.random.default_rng(0)
    ordered = pd.Timestamp("2020") + pd.to_timedelta(rng.integers(1200, size=1200), unit="D")
    days = rng.integers(200, size=1200)
    X = pd.DataFrame({"ordered": ordered, "sent": ordered + pd.to_timedelta(days, unit="D")})
    assert TorchRegressor(random_state=0).fit(X[:900], days[:900]).score(X[900:], days[900:]) > 0.95


def stores():
    days = pd.date_range("2022-01-01", periods=200)
    parts = [
        pd.DataFrame({"date": days[180 * (s == "new") :], "store": s}) for s in ("a", "b", "new")
    ]
    X = pd.concat(parts).sort_values("date", ignore_index=True)
    y = X["store"].map({"a": 100, "b": 150, "new": 400})
    return X, y + np.random.default_rng(0).normal(0, 5, len(X))


@pytest.mark.filterwarnings("ignore:.*known from fit")
@pytest.mark.parametrize("splitter", [TimeSeriesSplit(), [(range(350), range(350, 420))]])
def test_a_split_by_time_ends_by_learning_from_the_newest_rows(splitter, tmp_path):
    X, y = stores()
    model = TorchRegressor(validation_fraction=splitter, random_state=0, model_dir=tmp_path)
    predicted = model.fit(X, y).predict(X)
    assert rmse(y, predicted) < 12
    assert all("val_loss" in row for row in model.history_)
    assert covered(model.predict_interval(X), y) > 0.85
    np.testing.assert_allclose(model.fit(X, y, resume=True).predict(X), predicted, rtol=1e-4)


@pytest.mark.parametrize("module", [None, Net])
@pytest.mark.parametrize("form", ["%Y-%m-%d", "%d %b %Y"])
def test_a_split_by_time_of_unsorted_dates_in_text_is_named(form, module):
    X, y, _ = series("2023-01-01", "2023-06-30")
    X = X.assign(date=X["date"].dt.strftime(form))
    model = TorchRegressor(module, validation_fraction=TimeSeriesSplit(), max_epochs=1)
    model.fit(X, y)
    with pytest.warns(UserWarning, match="not sorted by 'date'"):
        model.fit(X.sample(frac=1, random_state=0), y)


def test_a_split_by_time_keeps_to_constraints():
    X, y, _ = series("2023-01-01", "2023-06-30", trend=50)
    options = {"validation_fraction": TimeSeriesSplit(), "monotonic_cst": {"date": 1}}
    assert (np.diff(TorchRegressor(**options, max_epochs=3).fit(X, y).predict(X)) >= 0).all()
