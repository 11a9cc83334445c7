"""Values worked out on paper, bad input, and metrics inside estimators."""

import numpy as np
import pytest
import torch
import torchmetrics
from sklearn import metrics as sk
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score

from skestim import TorchClassifier, TorchRegressor, metrics
from tests.support import Echo, Net, blobs, plane

QUICK = {"max_epochs": 2, "random_state": 0}


def test_weighted_accuracy():
    assert metrics.get("accuracy").update([1, 1], [1, 0], [3, 1]).compute() == 0.75


def test_scores_are_not_taken_for_logits_batch_by_batch():
    assert metrics.get("roc_auc").update([0], [0.9]).update([1], [1.5]).compute() == 1


def test_a_class_that_is_absent_does_not_count_in_a_macro_average():
    X, y = blobs()
    model = TorchClassifier(Net, scoring="f1_macro", lr=0.05, max_epochs=30, random_state=0).fit(
        X, y
    )
    rows = (y < 2) & (model.predict(X) == y)
    assert model.score(X[rows], y[rows]) == 1


def test_perplexity_leaves_out_masked_tokens():
    probabilities = np.array([[[0.5, 0.5], [0.125, 0.875]], [[0.25, 0.75], [1, 0]]])
    metric = metrics.get("perplexity").update([[1, 0], [0, -1]], probabilities)
    assert metric.compute() == pytest.approx(4)
    other = metrics.get("perplexity", ignore_label=1).update(
        [[1, 0], [0, 1]], probabilities, [1, 0]
    )
    assert other.compute() == pytest.approx(8)


def test_labels_name_the_columns_when_some_are_absent():
    probabilities = [[0.5, 0.25, 0.25]]
    assert metrics.get("log_loss", labels=["c", "a", "b"]).update(
        ["c"], probabilities
    ).compute() == np.log(2)
    with pytest.raises(ValueError, match="labels="):
        metrics.get("log_loss").update(["c"], probabilities).compute()


def test_rows_are_copied_and_reset_forgets_them():
    y, scores = torch.tensor([0, 1]), torch.tensor([0.1, 0.9])
    metric = metrics.get("roc_auc").update(y, scores)
    scores.neg_()
    assert metric.compute() == 1
    assert metric.reset().update(y, scores).compute() == 0
    with pytest.raises(ValueError, match="no rows"):
        metric.reset().compute()


@pytest.mark.parametrize(
    ("name", "batch", "message"),
    [
        ("mse", ([1, 2], [[1, 2], [3, 4]]), "one prediction for each"),
        ("mse", ([1, 2], [1]), "numbers of rows differ"),
        ("mse", ([1], [np.nan]), "y_pred contains NaN"),
        ("mse", ([1], [1], [-1]), "negative"),
        ("mse", ([[1, 2]], [[1, 2]]), "columns changed"),
        ("rmsle", ([1], [-2]), "above -1"),
        ("accuracy", ([1], [0.7]), "continuous"),
        ("accuracy", (["a"], [1]), "mix text and numbers"),
        ("log_loss", ([1], [1.5]), "outside"),
        ("log_loss", ([1], [[0.9, 0.9]]), "sum to 1"),
        ("perplexity", ([5], [[0.5, 0.5]]), "y_true has 5"),
    ],
)
def test_a_bad_batch_is_refused_and_leaves_no_trace(name, batch, message):
    metric = metrics.get(name).update([0, 1], [1, 1])
    before = metric.compute()
    with pytest.raises(ValueError, match=message):
        metric.update(*batch)
    assert metric.compute() == before


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: metrics.get("rmes"), "nearest are 'rmse'"),
        (lambda: metrics.get("f1", avg="macro"), "no option 'avg'. It has 'average'"),
        (lambda: metrics.get(sk.f1_score), "metrics.custom"),
        (lambda: metrics.get("f1").update([0, 1, 2], [0, 1, 2]).compute(), "average"),
        (lambda: metrics.get("mae").update([1], [1], [0]).compute(), "weights are zero"),
        (lambda: metrics.get("mse").merge(metrics.get("rmse")), "different metrics"),
        (lambda: metrics.get("f1").merge(metrics.get("f1", average="macro")), "different metrics"),
        (lambda: metrics.custom("m", lambda y, p: 0).update([1], [1], [1]), "would ignore them"),
    ],
)
def test_misuse(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def problem(n_classes):
    X, index = blobs(n_classes=n_classes)
    return X + np.random.default_rng(1).normal(size=X.shape) * 2, np.array(["a", "b", "c"])[index]


@pytest.mark.parametrize(
    ("ours", "theirs", "n_classes"),
    [
        ("log_loss", "neg_log_loss", 3),
        ("brier", "neg_brier_score", 3),
        ("roc_auc", "roc_auc", 2),
        ("roc_auc", "roc_auc_ovr", 3),
        ("balanced_accuracy", "balanced_accuracy", 3),
        ("binary_accuracy", "accuracy", 2),
        (metrics.get("top_k_accuracy", k=2), "top_k_accuracy", 3),
        (metrics.get("recall", pos_label="a"), sk.make_scorer(sk.recall_score, pos_label="a"), 2),
        (metrics.custom("auc", sk.roc_auc_score, response_method="predict_proba"), "roc_auc", 2),
        *[
            (name, name, 3)
            for name in ("f1_weighted", "matthews_corrcoef", "neg_log_loss", "roc_auc_ovo_weighted")
        ],
        (sk.make_scorer(sk.fbeta_score, beta=2, pos_label="b"),) * 2 + (2,),
    ],
)
def test_as_score_as_monitor_and_as_scorer(ours, theirs, n_classes):
    X, y = problem(n_classes)
    model = TorchClassifier(Net, scoring=ours, **QUICK).fit(X, y, X_val=X, y_val=y)
    expected = sk.get_scorer(theirs)(model, X, y)
    metric = metrics.get(ours)
    recorded = [row[f"val_{metric.name}"] for row in model.history_]
    assert model.score(X, y) == pytest.approx(expected, abs=1e-6)
    assert (max(recorded) if metric.greater_is_better else -min(recorded)) == pytest.approx(
        expected, abs=1e-6
    )
    np.testing.assert_allclose(
        cross_val_score(LogisticRegression(), X, y, scoring=metric, cv=2),
        cross_val_score(LogisticRegression(), X, y, scoring=theirs, cv=2),
    )


@pytest.mark.parametrize("name", ["neg_median_absolute_error", "explained_variance"])
def test_scikit_learns_names_for_regression(name):
    (X, y), weights = plane(), np.arange(1, 121)
    model = TorchRegressor(Net, scoring=name, **QUICK).fit(X, y)
    expected = sk.get_scorer(name)(model, X, y, sample_weight=weights)
    assert model.score(X, y, weights) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("kind", "metric", "theirs", "data"),
    [
        (
            TorchClassifier,
            torchmetrics.F1Score("multiclass", num_classes=3, average="macro"),
            "f1_macro",
            problem(3),
        ),
        (TorchClassifier, torchmetrics.AUROC("binary"), "roc_auc", problem(2)),
        (TorchRegressor, torchmetrics.MeanAbsoluteError(), "neg_mean_absolute_error", plane()),
    ],
)
def test_torchmetrics_objects(kind, metric, theirs, data):
    model = kind(Net, scoring=metric, **QUICK).fit(*data)
    assert model.score(*data) == pytest.approx(sk.get_scorer(theirs)(model, *data), abs=1e-6)
    assert metric.update_count == 0
    with pytest.raises(ValueError, match="would ignore them"):
        model.score(*data, np.ones(120))


@pytest.mark.parametrize("metric", [torchmetrics.R2Score(), torchmetrics.PearsonCorrCoef()])
def test_torchmetrics_objects_over_several_batches(metric):
    y_true, y_pred = torch.randn(2, 30, generator=torch.Generator().manual_seed(0))
    first, second = metrics.get(metric), metrics.get(metric)
    second = first if metric.full_state_update else second  # Such objects cannot merge.
    first.update(y_true[:10], y_pred[:10]).compute()
    first.update(y_true[10:20], y_pred[10:20])
    if second.update(y_true[20:], y_pred[20:]) is not first:
        first.merge(second)
    assert first.compute() == pytest.approx(metric.clone()(y_pred, y_true).item(), abs=1e-5)


def test_a_matrix_is_recorded_but_is_no_score():
    X, y = problem(3)
    model = TorchClassifier(Net, metrics="confusion_matrix", **QUICK).fit(X, y)
    assert np.sum(model.history_[0]["confusion_matrix"]) == len(X)
    expected = sk.confusion_matrix(y, model.predict(X))
    np.testing.assert_array_equal(model.evaluate(X, y)["confusion_matrix"], expected)
    with pytest.raises(ValueError, match="not a single number"):
        model.set_params(scoring="confusion_matrix").score(X, y)


def test_two_metrics_cannot_share_a_name():
    two = [metrics.get("top_k_accuracy", k=k) for k in (1, 2)]
    with pytest.raises(ValueError, match="is taken"):
        TorchClassifier(Net, metrics=two).fit(*blobs())
    model = TorchClassifier(Net, metrics={"top1": two[0], "top2": two[1]}, **QUICK).fit(*blobs())
    assert model.history_[0]["top1"] < model.history_[0]["top2"]


def test_a_scorer_knows_the_classes_that_a_fold_lacks():
    X, y = problem(2)
    rows = (y == "a") & (LogisticRegression().fit(X, y).predict(X) == "a")
    assert metrics.get("f1")(LogisticRegression().fit(X, y), X[rows], y[rows]) == 0


def test_a_scorer_counts_steps_as_score_does():
    logits = np.random.default_rng(0).normal(size=(20, 6, 3))
    tags = (logits + logits[::-1]).argmax(axis=2)
    model = TorchClassifier(Echo, **QUICK).fit(logits, tags)
    assert metrics.get("accuracy")(model, logits, tags) == model.score(logits, tags)


def test_among_several_scorers_with_weights():
    scoring = {"ours": metrics.get("r2"), "theirs": "r2"}
    search = GridSearchCV(
        TorchRegressor(Net, **QUICK), {"lr": [0.01]}, scoring=scoring, refit=False
    )
    results = search.fit(*plane(), sample_weight=np.arange(120)).cv_results_
    assert results["mean_test_ours"] == pytest.approx(results["mean_test_theirs"])


@pytest.mark.parametrize("name", ["roc_auc", "average_precision"])
def test_the_positive_one_of_the_labels_one_and_two(name):
    X, y = problem(2)
    y = 1 + (y == "b")
    model = TorchClassifier(Net, scoring=name, **QUICK).fit(X, y)
    assert model.score(X, y) == pytest.approx(sk.get_scorer(name)(model, X, y))
