"""A head and a metric that a user has written, with public names alone."""

import pickle
from typing import ClassVar

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, brier_score_loss
from sklearn.model_selection import GridSearchCV
from torch.nn import functional as F

from skestim import (
    BatchedGridSearchCV,
    Estimator,
    SKCompat,
    TorchClassifier,
    TorchRegressor,
    heads,
    metrics,
)
from tests.support import Net, assert_same_weights, blobs, plane

X, Y = blobs()
NAMES = np.array(["ant", "bee", "cat"])[Y]
SETTINGS = {"max_epochs": 8, "batch_size": 16, "random_state": 0}


class Softmax(heads.SingleHead):
    estimator_type, default_metric = "classifier", "accuracy"
    response_methods: ClassVar = ["predict", "predict_proba"]

    def learn_labels(self, y, sample_weight):
        self.classes_ = np.unique(y)

    @property
    def n_outputs_(self):
        return len(self.classes_)

    def encode_labels(self, y):
        return np.searchsorted(self.classes_, y)

    def row_losses(self, output, target):
        return F.cross_entropy(output, target, reduction="none")

    def response(self, output, method):
        return output.argmax(dim=1) if method == "predict" else output.softmax(dim=1)

    def decode(self, predictions):
        return self.classes_[predictions]


class Centred(heads.SingleHead):
    def __init__(self, power=2):
        self.power = power

    def learn_labels(self, y, sample_weight):
        self.mean_ = np.average(y, weights=sample_weight)

    def row_losses(self, output, target):
        return (self.response(output, "predict") - target).abs() ** self.power

    def response(self, output, method):
        return output[:, 0] + self.constant("mean_", output)


def test_a_classifiers_head_gives_the_built_in_ones_fit():
    weights = X[:, 0] ** 2
    model = TorchClassifier(Net, loss=Softmax(), **SETTINGS).fit(X, NAMES, weights)
    expected = TorchClassifier(Net, **SETTINGS).fit(X, NAMES, weights)
    assert model.step_report_ == "replayed"
    assert_same_weights(model, expected, atol=1e-5)
    np.testing.assert_array_equal(model.predict(X), expected.predict(X))
    assert model.score(X, NAMES) == accuracy_score(NAMES, model.predict(X))
    more = (X[Y > 0], NAMES[Y > 0])
    loaded = pickle.loads(pickle.dumps(model)).partial_fit(*more)
    assert loaded.classes_.tolist() == ["ant", "bee", "cat"]
    assert_same_weights(loaded, expected.partial_fit(*more), atol=1e-5)


def test_each_fit_of_a_stack_keeps_what_its_head_has_learnt():
    features, y = plane(150)
    model = SKCompat(Estimator(Net, Centred(), precision="float64"), **SETTINGS)
    plain, batched = (
        kind(model, {"estimator__head__power": [1, 2]}, cv=3).fit(features, y + 100)
        for kind in (GridSearchCV, BatchedGridSearchCV)
    )
    assert batched.stacks_ == [{"n_fits": 3, "note": "stacked"}] * 2
    np.testing.assert_allclose(*(s.cv_results_["mean_test_score"] for s in (plain, batched)))
    assert batched.best_score_ > 0.5


def test_mistakes_in_a_head_are_named():
    class Broadcasting(heads.SingleHead):
        def row_losses(self, output, target):
            return (output - target) ** 2

    with pytest.raises(ValueError, match="broadcast"):
        TorchRegressor(Net, loss=Broadcasting()).fit(*plane())
    with pytest.raises(ValueError, match=r"Broadcasting\.encode_labels"):
        SKCompat(Estimator(Net, Broadcasting())).fit(X, NAMES)


class Hits(metrics.Metric):
    name = "hits"

    def batch_sums(self, y_true, y_pred, sample_weight):
        return {"hits": (sample_weight * (y_true == y_pred)).sum(), "all": sample_weight.sum()}

    def from_sums(self, sums):
        return sums["hits"] / sums["all"]


class SquaredMiss(Hits):
    name, greater_is_better, response_method = "miss", False, "predict_proba"

    def batch_sums(self, y_true, y_pred, sample_weight):
        misses = (F.one_hot(y_true.long(), y_pred.shape[1]) - y_pred).square().sum(dim=1)
        return {"hits": sample_weight @ misses, "all": sample_weight.sum()}


@pytest.mark.parametrize("y", [NAMES, 10 * Y + 5])
def test_a_metric_of_sums_is_exact_over_batches_and_is_a_scorer(y):
    model = TorchClassifier(Net, metrics=[Hits()], scoring=SquaredMiss(), lr=1e-3, **SETTINGS)
    predicted, weights = model.fit(X, y).predict(X), X[:, 0] ** 2
    accuracy = accuracy_score(y, predicted, sample_weight=weights)
    assert 0 < accuracy < 1
    assert 0 < model.history_[-1]["hits"] < 1
    assert model.evaluate(X, y, weights)["hits"] == pytest.approx(accuracy)
    assert Hits()(model, X, y, weights) == pytest.approx(accuracy)
    halves = [Hits().update(y[s], predicted[s], weights[s]) for s in (slice(7), slice(7, None))]
    assert pickle.loads(pickle.dumps(halves[0])).merge(halves[1]).compute() == pytest.approx(
        accuracy
    )
    brier = brier_score_loss(y, model.predict_proba(X))
    assert model.score(X, y) == pytest.approx(-brier, rel=1e-5)
    assert SquaredMiss()(model, X, y) == pytest.approx(-brier, rel=1e-5)
