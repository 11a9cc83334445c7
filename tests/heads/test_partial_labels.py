"""Soft labels, and targets that are missing among several."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import softmax
from sklearn.metrics import f1_score, r2_score, roc_auc_score
from sklearn.model_selection import GridSearchCV
from torch import nn
from torch.nn import functional as F

from skestim import Inputs, TorchClassifier, TorchRegressor
from tests.plain import PLAIN, batches_of, cross_entropy, plain_loop, resumed, seeded
from tests.support import Net, assert_same_weights, plane

X = plane(400)[0]
SHARES = softmax(2 * X[:, :3], axis=1)
TARGETS = np.column_stack([X[:, 0] - X[:, 1], 1000 + 50 * X[:, 2]])
IS_KNOWN = np.random.default_rng(1).random((400, 2)) > 0.3
FLAGS = (X[:, :2] + 0.5 * X[:, 2:] > 0) * 1.0


def with_gaps(values):
    return np.where(IS_KNOWN, values, np.nan)


def test_soft_labels_train_as_in_a_plain_loop(tmp_path):
    module = seeded(nn.Linear, 4, 3)
    model = TorchClassifier(module, **PLAIN).fit(X, SHARES)
    assert_same_weights(model, plain_loop(module, batches_of(X, SHARES), cross_entropy), atol=1e-6)
    assert model.classes_.tolist() == [0, 1, 2]
    assert model.score(X, SHARES.argmax(1)) == np.mean(model.predict(X) == SHARES.argmax(1))
    assert_same_weights(resumed(model, tmp_path, X, SHARES), model)


def test_soft_labels_are_distilled_by_torchs_divergence():
    def loss_of(module, x, y):
        return F.kl_div(module(x).log_softmax(1), y, reduction="batchmean")

    module = seeded(nn.Linear, 4, 3)
    expected = plain_loop(module, batches_of(X, SHARES), loss_of)
    model = TorchClassifier(module, loss=nn.KLDivLoss(reduction="batchmean"), **PLAIN)
    assert_same_weights(model.fit(X, SHARES), expected, atol=1e-6)
    loss = loss_of(expected, *batches_of(X, SHARES, size=400)[0]).item()
    assert model.evaluate(X, SHARES)["loss"] == pytest.approx(loss, rel=1e-4)


def test_the_default_model_learns_the_shares_of_named_classes():
    shares = pd.DataFrame(SHARES, columns=["owl", "cat", "dog"])
    model = TorchClassifier(early_stopping=True, max_epochs=40, random_state=0).fit(X, shares)
    assert model.classes_.tolist() == ["cat", "dog", "owl"]
    assert np.abs(model.predict_proba(X) - shares[model.classes_]).mean(axis=None) < 0.04
    in_set = model.predict_set(X, 0.9)
    assert 0.85 < (in_set * shares[model.classes_].to_numpy()).sum(axis=1).mean() < 0.97


def test_soft_labels_are_searched():
    model = TorchClassifier(Net, **PLAIN)
    search = GridSearchCV(model, {"lr": [0, 0.1]}, cv=2, error_score="raise").fit(X, SHARES)
    assert search.best_params_ == {"lr": 0.1}


@pytest.mark.parametrize(
    ("estimator", "y", "loss"),
    [
        (TorchRegressor, X[:, :2] + 1, F.mse_loss),
        (TorchClassifier, FLAGS, F.binary_cross_entropy_with_logits),
    ],
)
def test_a_missing_target_has_no_gradient(estimator, y, loss):
    def loss_of(module, x, y):
        known = ~y.isnan()
        return loss(module(x)[known], y[known])

    module = seeded(nn.Linear, 4, 2)
    settings = PLAIN | {"batch_size": 400}
    settings |= {"scale_target": False} if estimator is TorchRegressor else {}
    expected = plain_loop(module, batches_of(X, with_gaps(y), size=400), loss_of)
    model = estimator(module, **settings).fit(X, with_gaps(y))
    assert_same_weights(model, expected, atol=1e-6)


@pytest.mark.parametrize("module", [None, Net])
def test_missing_numbers_are_left_out_of_scores_and_intervals(module):
    y = pd.DataFrame(with_gaps(TARGETS), columns=["a", "b"]).astype("Float64")
    model = TorchRegressor(module, early_stopping=True, max_epochs=30, random_state=0).fit(X, y)
    predicted = np.asarray(model.predict(X))
    columns = zip(TARGETS.T, predicted.T, IS_KNOWN.T, strict=True)
    scores = [r2_score(true[known], guess[known]) for true, guess, known in columns]
    assert model.score(X, y) == pytest.approx(np.mean(scores))
    assert r2_score(TARGETS, predicted) > 0.9
    low, high = np.moveaxis(model.predict_interval(X, 0.9), -1, 0)
    assert np.mean((low <= TARGETS) & (high >= TARGETS)) > 0.8
    assert (np.mean(high - low, axis=0) < TARGETS.std(axis=0)).all()


def test_missing_flags_are_left_out_of_metrics():
    y = with_gaps(FLAGS)
    model = TorchClassifier(Net, **PLAIN).fit(X, y, X_val=X, y_val=y)
    predicted, scores = model.predict(X), model.predict_proba(X)
    assert model.score(X, y) == pytest.approx(
        np.mean(((predicted == FLAGS) | ~IS_KNOWN).all(axis=1)[IS_KNOWN.any(axis=1)])
    )
    results = model.evaluate(X, y, metrics=["roc_auc", "f1_macro"])
    for name, metric, values in (
        ("roc_auc", roc_auc_score, scores),
        ("f1_macro", f1_score, predicted),
    ):
        columns = zip(FLAGS.T, values.T, IS_KNOWN.T, strict=True)
        expected = np.mean([metric(true[known], x[known]) for true, x, known in columns])
        assert results[name] == pytest.approx(expected, rel=1e-5)


def test_one_of_several_outputs_may_be_missing():
    class Two(nn.Linear):
        def forward(self, x):
            output = super().forward(x)
            return {"sign": output[:, :2], "size": output[:, 2:]}

    signs = np.where(X[:, 0] > 0, "plus", "minus").astype(object)
    sizes = np.where(X[:, 1] > 0, "big", "small").astype(object)
    y = Inputs(
        sign=np.where(IS_KNOWN[:, 0], signs, None), size=np.where(IS_KNOWN[:, 1], sizes, None)
    )
    model = TorchClassifier(seeded(Two, 4, 4), **PLAIN | {"lr": 0.5}).fit(X, y)
    predicted = model.predict(X)
    assert model.classes_["sign"].tolist() == ["minus", "plus"]
    assert np.mean(predicted["sign"] == signs) > 0.95
    assert np.mean(predicted["size"] == sizes) > 0.95


def test_a_dataset_may_have_missing_targets():
    module, y = seeded(nn.Linear, 4, 2), with_gaps(TARGETS)
    dataset = torch.utils.data.StackDataset(torch.tensor(X).float(), torch.tensor(y))
    expected = TorchRegressor(module, **PLAIN).fit(X, y)
    assert_same_weights(TorchRegressor(module, **PLAIN).fit(dataset), expected, atol=1e-5)


@pytest.mark.parametrize(
    "y", [with_gaps(TARGETS)[:, 0], np.c_[TARGETS[:, 0], np.full(400, np.nan)]]
)
def test_a_lone_target_or_a_whole_one_may_not_be_missing(y):
    with pytest.raises(ValueError, match="NaN"):
        TorchRegressor(Net).fit(X, y)
