"""A head and a metric that a user has written, with public names alone."""

import pickle
from typing import ClassVar

import numpy as np
import pytest
import torch
from sklearn.metrics import accuracy_score, brier_score_loss, f1_score, log_loss, r2_score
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


def test_a_classifiers_head_gets_the_built_in_ones_split_and_sets():
    settings = {**SETTINGS, "early_stopping": True, "validation_fraction": 0.3}
    model = TorchClassifier(Net, loss=Softmax(), **settings).fit(X, NAMES)
    expected = TorchClassifier(Net, **settings).fit(X, NAMES)
    assert_same_weights(model, expected, atol=1e-5)
    np.testing.assert_array_equal(model.predict_set(X), expected.predict_set(X))


def test_a_split_keeps_the_shares_of_a_heads_strata():
    class ByClaim(Centred):
        def strata(self, y):
            return y > 0

        def learn_labels(self, y, sample_weight):
            super().learn_labels(y, sample_weight)
            self.n_claims_ = np.count_nonzero(y * sample_weight)

    y = np.arange(len(X)) % 10 == 0
    for seed in range(8):
        model = TorchRegressor(Net, loss=ByClaim(), validation_fraction=0.25, max_epochs=1)
        model.set_params(random_state=seed).fit(X, y * 1.0)
        assert model.estimator_.head_.n_claims_ == 0.75 * y.sum()


class Angle(heads.SingleHead):
    n_outputs_ = 2

    def row_losses(self, output, target):
        return (output - torch.stack([target.sin(), target.cos()], dim=1)).square().sum(dim=1)

    def response(self, output, method):
        return torch.atan2(output[:, 0], output[:, 1]) % (2 * np.pi)

    def residuals(self, y, predictions):
        return (y - predictions + np.pi) % (2 * np.pi) - np.pi


class Logarithm(heads.SingleHead):
    def encode_labels(self, y):
        return np.log(y)

    def decode(self, predictions):
        return np.exp(predictions)

    def row_losses(self, output, target):
        return (output[:, 0] - target).square()


def noisy_line():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(4000, 2))
    return features, 0.5 * features[:, 0] + 0.1 * rng.normal(size=4000)


def test_intervals_go_by_a_heads_residuals():
    features, angles = noisy_line()
    model = TorchRegressor(Net, loss=Angle(), validation_fraction=0.4, max_epochs=10, lr=0.02)
    model.set_params(random_state=0).fit(features[:2000], angles[:2000] % (2 * np.pi))
    low, high = model.predict_interval(features[2000:]).T
    assert np.mean((angles[2000:] - low) % (2 * np.pi) <= high - low) == pytest.approx(
        0.9, abs=0.03
    )
    assert np.mean(high - low) == pytest.approx(2 * 1.645 * 0.1, rel=0.25)


def test_intervals_are_decoded():
    features, logs = noisy_line()
    model = TorchRegressor(Net, loss=Logarithm(), validation_fraction=0.4, max_epochs=10, lr=0.02)
    model.set_params(random_state=0).fit(features[:2000], np.exp(logs[:2000]))
    low, high = np.log(model.predict_interval(features[2000:]).T)
    assert np.mean((low <= logs[2000:]) & (logs[2000:] <= high)) == pytest.approx(0.9, abs=0.03)
    np.testing.assert_allclose(np.exp((low + high) / 2), model.predict(features[2000:]), rtol=1e-5)


class LogRegression(heads.Regression):
    encode_labels, decode = Logarithm.encode_labels, Logarithm.decode


@pytest.mark.parametrize("head", [Logarithm(), LogRegression()])
def test_metrics_are_in_the_labels_own_units(head):
    features, logs = (values[:300] for values in noisy_line())
    y = np.exp(3 * logs)
    model = TorchRegressor(Net, loss=head, lr=0.02, **SETTINGS).fit(features, y)
    errors = model.predict(features) - y
    assert np.median(np.abs(errors) / y) < 0.3
    assert model.score(features, y) == pytest.approx(r2_score(y, y + errors), rel=1e-5)
    assert model.evaluate(features, y, metrics="mae")["mae"] == pytest.approx(np.abs(errors).mean())


def test_a_classifiers_metrics_get_its_labels():
    def of_bees(y_true, y_pred):
        return f1_score(y_true, y_pred, labels=["bee"], average="macro")

    model = TorchClassifier(Net, loss=Softmax(), lr=1e-3, **SETTINGS).fit(X, NAMES)
    some, names = X[Y > 0], NAMES[Y > 0]
    results = model.evaluate(some, names, metrics=[metrics.custom("bees", of_bees), "log_loss"])
    assert results["bees"] == pytest.approx(of_bees(names, model.predict(some)))
    expected = log_loss(names, model.predict_proba(some), labels=model.classes_)
    assert results["log_loss"] == pytest.approx(expected, rel=1e-5)


def test_a_head_gets_the_classes_of_a_fit():
    model = TorchClassifier(Net, loss=Softmax(), **SETTINGS)
    model.partial_fit(X[Y > 0], NAMES[Y > 0], classes=["ant", "bee", "cat"])
    expected = TorchClassifier(Net, **SETTINGS)
    expected.partial_fit(X[Y > 0], NAMES[Y > 0], classes=["ant", "bee", "cat"])
    assert_same_weights(model.partial_fit(X, NAMES), expected.partial_fit(X, NAMES), atol=1e-5)
    with pytest.raises(ValueError, match="class_weight.*needs an argument of this name"):
        TorchClassifier(Net, loss=Softmax(), class_weight="balanced").fit(X, NAMES)


def test_the_default_network_takes_an_ordinal_head():
    class Ordinal(heads.SingleHead):
        estimator_type, default_metric = "classifier", "accuracy"
        encode_labels, decode = Softmax.encode_labels, Softmax.decode

        def learn_labels(self, y, sample_weight):
            self.classes_ = np.unique(y)
            self.n_outputs_ = len(self.classes_) - 1

        def row_losses(self, output, target):
            is_above = target[:, None] > torch.arange(self.n_outputs_)
            return F.binary_cross_entropy_with_logits(output, is_above.float(), reduction="none")

        def response(self, output, method):
            return (output > 0).sum(dim=1)

    grades = np.digitize(X[:, 0], np.quantile(X[:, 0], [0.3, 0.6, 0.99])) * 10
    model = TorchClassifier(loss=Ordinal(), random_state=0).fit(X, grades)
    assert model.score(X, grades) == accuracy_score(grades, model.predict(X)) > 0.8


def test_intervals_keep_to_the_sign_of_the_labels():
    features, line = noisy_line()
    model = TorchRegressor(Net, loss=Centred(), validation_fraction=0.4, max_epochs=2)
    assert model.fit(features, np.abs(line)).predict_interval(features).min() == 0


def test_intervals_of_a_root_cover_targets_of_zero():
    class Root(Logarithm):
        encode_labels, decode = staticmethod(np.sqrt), staticmethod(np.square)

    features, line = noisy_line()
    y = line.clip(min=0)
    model = TorchRegressor(Net, loss=Root(), validation_fraction=0.4, max_epochs=10, lr=0.02)
    model.set_params(random_state=0).fit(features[:2000], y[:2000])
    low, high = model.predict_interval(features[2000:]).T
    assert np.mean((low <= y[2000:]) & (y[2000:] <= high)) > 0.87


class Pinball(heads.Regression):
    def __init__(self, level=0.9):
        super().__init__()
        self.level = level

    def row_losses(self, output, target):
        errors = target - output[:, 0]
        return torch.maximum(self.level * errors, (self.level - 1) * errors)


@pytest.mark.parametrize("scale_target", ["auto", True])
def test_a_subclass_of_regression_trains_by_its_own_losses(scale_target):
    features, y = plane()
    model = TorchRegressor(Net, loss=Pinball(), scale_target=scale_target, **SETTINGS)
    expected = TorchRegressor(Net, loss=heads.Quantile(0.9), **SETTINGS)
    assert_same_weights(*(m.fit(features, 1000 * y) for m in (model, expected)), atol=1e-5)


def test_a_subclass_of_classification_trains_by_its_own_losses():
    def smoothed(output, target):
        return F.cross_entropy(output, target, label_smoothing=0.5, reduction="none")

    class Smoothed(heads.Classification):
        row_losses = staticmethod(smoothed)

        def __init__(self):
            super().__init__()

    fits = (TorchClassifier(Net, loss=loss, **SETTINGS) for loss in (Smoothed(), smoothed))
    assert_same_weights(*(m.fit(X, Y, classes=range(4)) for m in fits), atol=1e-5)


def test_a_head_that_predicts_something_else_fits_and_has_no_intervals():
    class WithDeviation(heads.SingleHead):
        n_outputs_ = 2
        default_metric = metrics.custom("spread", lambda y, pred: float(pred[:, 1].mean()))

        def row_losses(self, output, target):
            return F.gaussian_nll_loss(output[:, 0], target, output[:, 1].exp(), reduction="none")

    model = TorchRegressor(Net, loss=WithDeviation(), patience=2, **SETTINGS).fit(*plane())
    with pytest.raises(ValueError, match="do not have the shape of the labels"):
        model.predict_interval(X)


def test_a_head_learns_from_the_trained_module():
    class Unbiased(Centred):
        def finish(self, batches):
            errors = [target - self.response(output, "predict") for output, target, _ in batches]
            self.mean_ += torch.cat(errors).mean().item()

    features, y = plane()
    model = TorchRegressor(Net, loss=Unbiased(power=1), patience=2, **SETTINGS).fit(features, y**2)
    assert model.predict(features).mean() == pytest.approx((y**2).mean(), rel=1e-5)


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
