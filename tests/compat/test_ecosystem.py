"""The estimators inside scikit-learn's tools."""

import inspect

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import StackingClassifier
from sklearn.experimental import enable_halving_search_cv  # noqa: F401
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.inspection import partial_dependence, permutation_importance
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import (
    GridSearchCV,
    HalvingGridSearchCV,
    KFold,
    TunedThresholdClassifierCV,
    cross_validate,
)
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

from skestim import Estimator, SKCompat, TorchClassifier, TorchRegressor, heads, metrics
from tests.support import Net, assert_same_weights, blobs, linear, plane

GOOD = {"max_epochs": 20, "lr": 0.03, "random_state": 0}


def test_grid_search_in_two_processes_equals_the_serial_one():
    pipeline = make_pipeline(StandardScaler(), TorchClassifier(Net, **GOOD))
    grid = {"torchclassifier__module__hidden": [4, 8], "torchclassifier__lr": [0, 0.03]}
    serial, parallel = (
        GridSearchCV(pipeline, grid, cv=2, n_jobs=n_jobs, scoring="neg_log_loss").fit(*blobs())
        for n_jobs in (1, 2)
    )
    scores = [search.cv_results_["mean_test_score"] for search in (serial, parallel)]
    np.testing.assert_array_equal(*scores)
    assert len(set(scores[0])) == 4
    assert parallel.best_params_["torchclassifier__lr"] == 0.03
    hidden = parallel.best_params_["torchclassifier__module__hidden"]
    assert parallel.best_estimator_[-1].module_.last.in_features == hidden


def test_halving_search_over_epochs_in_two_processes():
    search = HalvingGridSearchCV(
        SKCompat(Estimator(Net, heads.Regression()), random_state=0),
        {"estimator__lr": [0, 1e-5, 0.03], "estimator__module__hidden": [16]},
        resource="max_epochs",
        min_resources=4,
        max_resources=12,
        cv=2,
        n_jobs=2,
    ).fit(*plane())
    assert search.best_params_["estimator__lr"] == 0.03
    assert len(search.best_estimator_.history_) == 12


def test_nested_parameters_do_not_change_the_callers_dict():
    params = {"hidden": 4}
    model = TorchClassifier(Net, module_params=params)
    model.set_params(module__dropout=0.1, optimizer__eps=1e-3)
    assert params == {"hidden": 4}
    assert clone(model).get_params()["module__dropout"] == 0.1
    assert (model.module_params["hidden"], model.optimizer_params) == (4, {"eps": 1e-3})


def test_cross_validate():
    scoring = {"r2": "r2", "rmse": metrics.get("rmse"), "theirs": "neg_root_mean_squared_error"}
    results = cross_validate(TorchRegressor(Net, **GOOD), *plane(), cv=3, scoring=scoring)
    assert results["test_r2"].min() > 0.95
    np.testing.assert_allclose(results["test_rmse"], results["test_theirs"])


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: CalibratedClassifierCV(model, cv=2),
        lambda model: StackingClassifier([("net", model)], LogisticRegression(), cv=2),
        lambda model: TunedThresholdClassifierCV(model, cv=2),
    ],
)
def test_meta_classifiers(wrap):
    X, y = blobs(n_classes=2)
    y = np.array(["no", "yes"])[y]
    assert wrap(TorchClassifier(Net, **GOOD)).fit(X, y).score(X, y) > 0.95


def test_transformed_target():
    X, y = plane()
    model = TransformedTargetRegressor(
        TorchRegressor(linear, **GOOD), func=np.log, inverse_func=np.exp
    )
    assert model.fit(X, np.exp(y)).score(X, np.exp(y)) > 0.95


def test_inspection_finds_the_true_effects():
    X, y = plane()
    frame = pd.DataFrame(X, columns=list("abcd"))
    model = TorchRegressor(Net, **GOOD).fit(frame, y)
    importance = permutation_importance(model, frame, y, n_repeats=2, random_state=0)
    assert importance.importances_mean.argsort().tolist() == [3, 2, 0, 1]
    dependence = partial_dependence(model, frame, ["b"], grid_resolution=5)
    slope = np.polyfit(dependence["grid_values"][0], dependence["average"][0], 1)[0]
    assert slope == pytest.approx(-2, abs=0.15)


@pytest.mark.parametrize("module", [None, Net])
def test_tfidf_in_front(module):
    texts, labels = ["good fine film", "bad dull film"] * 10, ["up", "down"] * 10
    pipeline = make_pipeline(TfidfVectorizer(), TorchClassifier(module, **GOOD)).fit(texts, labels)
    assert pipeline.predict(["good", "dull"]).tolist() == ["up", "down"]


def test_routed_weights_reach_fit_and_score():
    X, y = plane()
    weights = np.random.default_rng(0).exponential(size=len(X))
    train, test = next(KFold(2).split(X))
    direct = TorchRegressor(Net, **GOOD).fit(X[train], y[train], weights[train])
    with sklearn.config_context(enable_metadata_routing=True):
        model = TorchRegressor(Net, **GOOD).set_fit_request(sample_weight=True)
        model.set_score_request(sample_weight=True)
        for scoring in (None, metrics.get("r2")):
            params = {"sample_weight": weights}
            results = cross_validate(model, X, y, cv=KFold(2), params=params, scoring=scoring)
            expected = direct.score(X[test], y[test], weights[test])
            assert results["test_score"][0] == pytest.approx(expected)


def test_validation_rows_are_transformed_like_the_training_rows():
    (X, y), (X_val, y_val) = plane(), plane(30, seed=1)
    X, X_val = 100 * X + 7, 100 * X_val + 7
    scaler = StandardScaler().fit(X)
    direct = TorchRegressor(Net, **GOOD)
    direct.fit(scaler.transform(X), y, X_val=scaler.transform(X_val), y_val=y_val)
    with sklearn.config_context(enable_metadata_routing=True):
        model = TorchRegressor(Net, **GOOD).set_fit_request(X_val=True, y_val=True)
        pipeline = Pipeline(
            [("scale", StandardScaler()), ("net", model)], transform_input=["X_val"]
        )
        pipeline.fit(X, y, X_val=X_val, y_val=y_val)
    assert model.history_ == direct.history_
    assert model.history_[-1]["val_r2"] > 0.95


def test_flat_arguments_equal_the_core_in_a_wrapper():
    wrapped = SKCompat(Estimator(Net, heads.Regression(), lr=0.03, random_state=0), max_epochs=20)
    assert_same_weights(wrapped.fit(*plane()), TorchRegressor(Net, **GOOD).fit(*plane()))
    assert not hasattr(wrapped.estimator, "module_")


class StopAtThree:
    def __init__(self):
        self.events, self.estimators = [], []

    def setup(self, estimator, context):
        self.events.append("setup")

    def teardown(self, estimator, context):
        self.events.append("teardown")

    def on_fit_task_begin(self, estimator, context):
        self.events.append(context.task_name)

    def on_fit_task_end(self, estimator, context, *, fitted_estimator=None):
        self.estimators.append(fitted_estimator)
        return context.task_id == 2


def test_scikit_learns_callbacks():
    callbacks = pytest.importorskip("sklearn.callback")
    X, y = plane()
    callback = type("Callback", (StopAtThree, callbacks.FitCallback), {})()
    model = TorchRegressor(Net, schedule="constant", **GOOD).set_callbacks(callback).fit(X, y)
    assert callback.events == ["setup", "fit", "epoch", "epoch", "epoch", "teardown"]
    assert len(model.history_) == 3
    one_epoch = TorchRegressor(Net, schedule="constant", **{**GOOD, "max_epochs": 1}).fit(X, y)
    np.testing.assert_array_equal(callback.estimators[0].predict(X), one_epoch.predict(X))


def test_scikit_learns_scoring_monitor():
    callbacks = pytest.importorskip("sklearn.callback")
    X, y = plane()
    is_new = "scoring_train" in inspect.signature(callbacks.ScoringMonitor).parameters  # From 1.10.
    monitor = callbacks.ScoringMonitor(**{"scoring_train" if is_new else "scoring": "r2"})
    model = TorchRegressor(Net, **GOOD).set_callbacks(monitor).fit(X, y, X[:, 0] ** 2)
    rows = monitor.get_logs().train_scores if is_new else monitor.get_logs().data
    scores = [row["r2"] for row in rows if row["task_name"] == "epoch"]
    assert len(scores) == 20
    assert scores[-1] == pytest.approx(model.score(X, y, X[:, 0] ** 2))
