"""Intervals and sets of classes."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from torch import nn
from torch.utils.data import TensorDataset

import skestim
from skestim import TorchClassifier, TorchRegressor, heads
from tests.support import Echo, Net


def noisy(n_rows, seed):
    """The noise is five times as great in one region, which the mean does not show."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(n_rows, 3)), columns=["a", "b", "c"])
    X["region"] = rng.choice(["calm", "wild"], n_rows)
    return X, 100 + 2 * X["a"] + rng.normal(size=n_rows) * np.where(X["region"] == "wild", 2.5, 0.5)


def inside(intervals, y):
    return (intervals[..., 0] <= np.asarray(y)) & (np.asarray(y) <= intervals[..., 1])


@pytest.fixture(scope="module", params=[None, Net], ids=["default", "user"])
def fitted(request):
    params = {"validation_fraction": 0.25} if request.param else {"max_epochs": 10}
    return TorchRegressor(request.param, random_state=0, **params).fit(*noisy(2000, 0))


@pytest.mark.parametrize("coverage", [0.5, 0.9])
def test_intervals_cover_new_rows_and_follow_the_noise(fitted, coverage):
    X, y = noisy(4000, 1)
    intervals, predicted = fitted.predict_interval(X, coverage), fitted.predict(X)
    assert intervals.shape == (4000, 2)
    assert inside(intervals, predicted).all()
    assert inside(intervals, y).mean() == pytest.approx(coverage, abs=0.04)
    is_wild, widths = X["region"] == "wild", np.diff(intervals)[:, 0]
    assert 3 < widths[is_wild].mean() / widths[~is_wild].mean() < 6
    assert inside(intervals, y)[is_wild].mean() == pytest.approx(coverage, abs=0.1)


def test_intervals_are_narrower_than_a_constant_band(fitted):
    X, y = noisy(4000, 1)
    intervals = fitted.predict_interval(X)
    constant = np.quantile(abs(y - fitted.predict(X)), inside(intervals, y).mean())
    assert np.diff(intervals).mean() < 0.9 * 2 * constant


def test_intervals_survive_storage_and_do_not_depend_on_other_rows(fitted, tmp_path):
    X, _ = noisy(50, 1)
    expected = fitted.predict_interval(X)
    fitted.save(tmp_path / "model")
    for twin in (
        skestim.load(tmp_path / "model", trusted=[Net]),
        pickle.loads(pickle.dumps(fitted)),
    ):
        np.testing.assert_array_equal(twin.predict_interval(X), expected)
    np.testing.assert_allclose(fitted.predict_interval(X.iloc[7:8, ::-1]), expected[7:8], rtol=1e-5)
    with pytest.raises(NotFittedError):
        clone(fitted).predict_interval(X)


def test_a_model_keeps_no_held_out_rows():
    X = np.random.default_rng(0).normal(size=(3000, 50))
    model = TorchRegressor(Net, max_epochs=1, early_stopping=False).fit(X, X[:, 0])
    before = len(pickle.dumps(model))
    assert len(pickle.dumps(model.conformalize(X, X[:, 0]))) - before < 3 * 8 * len(X)


def echo(kind=TorchRegressor, **params):
    scaling = {"scale_target": False} if kind is TorchRegressor else {}
    return kind(Echo, lr=0, max_epochs=1, **scaling, **params)


def test_the_width_is_the_conformal_quantile_worked_out_on_paper():
    X, errors = np.zeros((19, 1)), np.arange(1, 20) * (-1.0) ** np.arange(19)
    model = echo().fit(X, errors, X_val=X, y_val=errors)
    # The ceil(20 * coverage)-th smallest of 1 to 19.
    for coverage, reach in {0.5: 10, 0.51: 11, 0.9: 18, 0.95: 19}.items():
        assert model.predict_interval([[5.0]], coverage).tolist() == [[5 - reach, 5 + reach]]
    with pytest.raises(
        ValueError, match="0.96 needs 24 held-out rows.* had 19. Ask for at most 0.95"
    ):
        model.predict_interval(X, 0.96)
    # Ten rows of weight 3 and nine of 1 are worth 39² / 99 rows. So 0.5 becomes 20.8 of 39.
    model.conformalize(X, errors, sample_weight=np.where(abs(errors) <= 10, 3, 1))
    assert model.predict_interval([[0.0]], 0.5).tolist() == [[-7, 7]]


def test_rows_that_repeat_their_group_count_as_one():
    groups = np.repeat(np.arange(20), 10)
    model = echo(validation_fraction=0.5).fit(np.zeros((200, 1)), groups + 1.0, groups=groups)
    with pytest.raises(ValueError, match="had 100, which by their weights and groups are worth 10"):
        model.predict_interval([[0.0]], 0.95)


@pytest.mark.parametrize("coverage", [0, 1, 90, "0.9", float("nan")])
def test_a_coverage_is_between_0_and_1(fitted, coverage):
    with pytest.raises(ValueError, match=r"coverage must be a number in \(0, 1\)"):
        fitted.predict_interval(noisy(5, 1)[0], coverage)


def test_a_model_that_learns_by_heart_is_scored_on_rows_that_it_has_not_seen():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(2400, 10)), rng.normal(size=2400)
    boldness = skestim.metrics.custom("boldness", lambda y, p: p.std())
    model = TorchRegressor(monitor=boldness, random_state=0).fit(X[:400], y[:400])
    assert model.score(X[:400], y[:400]) > 0.6
    assert inside(model.predict_interval(X[400:]), y[400:]).mean() > 0.87


def test_the_default_model_is_less_sure_far_from_its_rows():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 1)) + 0.05 * rng.normal(size=(600, 2))
    model = TorchRegressor(random_state=0).fit(X, np.sin(2 * X).sum(axis=1))
    usual, unusual = np.diff(model.predict_interval([[1.0, 1.0], [1.5, -1.5]]))[:, 0]
    assert unusual > 3 * usual


def test_intervals_of_counts_stay_above_zero():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 2))
    y = rng.poisson(np.exp(X[:, 0]))
    model = TorchRegressor(loss="poisson", max_epochs=10, random_state=0).fit(X[:1000], y[:1000])
    intervals = model.predict_interval(X[1000:])
    assert intervals.min() == 0
    assert inside(intervals, y[1000:]).mean() == pytest.approx(0.9, abs=0.04)


class Summed(nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return x.sum(dim=1) + self.bias


@pytest.mark.parametrize("kind", ["dataset", "ragged", "sparse", "targets", "outputs", "quantiles"])
def test_other_inputs_and_targets(kind):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1600, 4)).astype(np.float32)
    y = X.sum(axis=1) + rng.normal(size=1600)
    model = TorchRegressor(Net, max_epochs=10, validation_fraction=0.4, random_state=0)
    train, test, y_train = X[:1000], X[1000:], y[:1000]
    if kind == "dataset":
        train, y_train = TensorDataset(torch.tensor(train), torch.tensor(y_train)), None
        test = TensorDataset(torch.tensor(test))
    elif kind == "ragged":
        rows = [np.append(row, np.zeros(i % 5, np.float32)) for i, row in enumerate(X)]
        train, test = rows[:1000], rows[1000:]
        model.set_params(module=Summed, scale_target=False)
    elif kind == "sparse":
        train, test = scipy.sparse.csr_array(train), scipy.sparse.csr_array(test)
        model.set_params(module=skestim.nn.SparseNet)
    elif kind == "quantiles":
        model.set_params(loss=heads.Quantile([0.25, 0.75]))
    elif kind == "targets":
        y = np.column_stack([y, 1000 * y])
        y_train = y[:1000]
    else:
        y_train = {"size": y_train, "cost": 1000 * y_train}
        model.set_params(module=None)
    intervals = model.fit(train, y_train).predict_interval(test)
    if kind == "outputs":
        intervals = intervals["cost"] / 1000
    assert intervals.shape == (*y[1000:].shape, 2)
    np.testing.assert_allclose(inside(intervals, y[1000:]).mean(axis=0), 0.9, atol=0.05)


def test_more_training_drops_scores_that_no_longer_hold():
    (X, y), (X_more, y_more) = noisy(300, 0), noisy(300, 1)
    model = TorchRegressor(Net, max_epochs=2, early_stopping=False, warm_start=True).fit(X, y)

    def has_intervals():
        try:
            return model.predict_interval(X).shape == (300, 2)
        except ValueError as error:
            if "conformalize(X, y)" not in str(error):
                raise
            return False

    assert not has_intervals()
    model.set_params(early_stopping=True).fit(X, y)  # It has trained on what it now holds out.
    assert not has_intervals()
    model = clone(model).fit(X, y).fit(X, y)
    assert has_intervals()
    model.set_params(early_stopping="auto").partial_fit(X, y)
    assert not has_intervals()
    model.partial_fit(X, y, X_val=X_more, y_val=y_more)
    assert has_intervals()


def test_conformalize_follows_data_that_have_changed(fitted):
    model = pickle.loads(pickle.dumps(fitted))
    (X, y), (X_new, y_new) = noisy(1000, 2), noisy(2000, 3)
    assert inside(model.predict_interval(X_new), y_new + 3).mean() < 0.5
    model.conformalize(X, y + 3)
    assert inside(model.predict_interval(X_new), y_new + 3).mean() == pytest.approx(0.9, abs=0.03)
    np.testing.assert_array_equal(model.predict(X), fitted.predict(X))


def test_sets_worked_out_on_paper():
    logits = np.log(np.tile([0.6, 0.3, 0.1], (9, 1)))
    y = list("aaaaabbbc")
    model = echo(TorchClassifier).fit(logits, y, X_val=logits, y_val=y)
    new = np.log([[0.6, 0.3, 0.1], [0.05, 0.15, 0.8], [0.32, 0.33, 0.35]])
    assert model.predict_set(new, 0.5).astype(int).tolist() == [[1, 0, 0], [0, 0, 1], [0, 0, 1]]
    assert model.predict_set(new, 0.8).astype(int).tolist() == [[1, 1, 0], [0, 0, 1], [1, 1, 1]]
    assert model.predict_set(new, 0.9).astype(int).tolist() == [[1, 1, 1], [0, 1, 1], [1, 1, 1]]
    assert model.conformalize(logits, [*y[:-1], "new"]).predict_set(new, 0.9).all()


def test_sets_of_the_default_model_cover_new_rows():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(4000, 5))
    y = (2 * X + rng.gumbel(size=X.shape)).argmax(axis=1)
    model = TorchClassifier(max_epochs=10, random_state=0).fit(X[:1500], y[:1500])
    sets = model.predict_set(X[1500:])
    assert sets[np.arange(2500), y[1500:]].mean() == pytest.approx(0.9, abs=0.025)
    assert sets[np.arange(2500), model.predict(X[1500:])].all()
    assert sets.sum(axis=1).mean() < 2.5


def test_each_task_has_its_own_method():
    assert not hasattr(TorchClassifier(), "predict_interval")
    assert not hasattr(TorchRegressor(), "predict_set")
    assert not hasattr(skestim.TorchTransformer(Net), "conformalize")
    X = np.random.default_rng(0).normal(size=(40, 3))
    with pytest.raises(ValueError, match="several labels per row"):
        TorchClassifier(max_epochs=1).fit(X, (X > 0).astype(int)).predict_set(X)
