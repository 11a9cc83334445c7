"""The values of `explain` beside Shapley values that are found in other ways."""

import itertools
import math

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from skestim import TorchClassifier, TorchRegressor


class Formula(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.scale = function, nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.scale * self.function(x)


def model_of(function, X, **arguments):
    return TorchRegressor(Formula(function), **arguments).initialize(X)


def normal(n_rows, n_columns, seed=0):
    return np.random.default_rng(seed).normal(1, 1, (n_rows, n_columns)).astype(np.float32)


def by_definition(predict, rows, background):
    """Evaluate every coalition with every row of the background."""
    n = rows.shape[1]
    worth = {}
    for present in itertools.product([False, True], repeat=n):
        mixed = np.where(present, rows[:, None], background).reshape(-1, n)
        worth[present] = predict(mixed).reshape(len(rows), -1).mean(axis=1)
    values = np.zeros(rows.shape)
    for present, column in itertools.product(worth, range(n)):
        if not present[column]:
            joined = (*present[:column], True, *present[column + 1 :])
            share = 1 / (n * math.comb(n - 1, sum(present)))
            values[:, column] += share * (worth[joined] - worth[present])
    return values


def relative_error(values, expected):
    return np.linalg.norm(np.asarray(values)[:, :-1] - expected) / np.linalg.norm(expected)


def interacting(x):
    return x[:, 0] * x[:, 1] + torch.tanh(x[:, 1] * x[:, 2] - x[:, 3]) + x[:, 4].square()


@pytest.mark.parametrize("n_columns", [1, 2, 7, 40, 300])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_linear_module_has_its_coefficients_times_the_distance_from_the_mean(n_columns, weighted):
    X = np.exp(normal(301, n_columns))
    weights = np.random.default_rng(1).exponential(size=301) ** 3 if weighted else None
    model = TorchRegressor(nn.Linear(n_columns, 1), scale_target=False, max_epochs=1)
    model.set_params(early_stopping=True).fit(X, X[:, 0], weights)
    coefficients = model.module_.weight.detach().numpy()
    reasons = model.explain(X[:20])
    expected = coefficients * (X[:20] - np.average(X, axis=0, weights=weights))
    np.testing.assert_allclose(reasons.iloc[:, :-1], expected, atol=1e-4)
    mean = np.average(model.predict(X), weights=weights)
    np.testing.assert_allclose(reasons["baseline"], mean, atol=1e-4)


@pytest.mark.parametrize(
    ("n_columns", "term"),
    [
        (5, lambda x: torch.sin(2 * x) + (x > 1)),
        (100, lambda x: torch.sin(2 * x) + (x > 1)),
        (200, lambda x: torch.sin(2 * x) + x.square()),
        (200, torch.floor),
        (200, lambda x: torch.from_numpy(np.abs(x.detach().numpy()))),
    ],
)
def test_an_additive_module_has_each_term_less_its_mean(n_columns, term):
    X = normal(400, n_columns)
    model, terms = model_of(lambda x: term(x).sum(dim=1), X), term(torch.tensor(X)).numpy()
    given = model.explain(X[:10], background=X[:50]).iloc[:, :-1]
    np.testing.assert_allclose(given, terms[:10] - terms[:50].mean(axis=0), atol=1e-3)
    assert relative_error(model.explain(X[:10]), terms[:10] - terms.mean(axis=0)) < 0.02


def test_enough_evaluations_give_the_exact_values():
    X = normal(30, 6)
    model = model_of(interacting, X)
    reasons = model.explain(X[:5], background=X[10:], max_evals=2**6 * 20)
    expected = by_definition(model.predict, X[:5], X[10:])
    np.testing.assert_allclose(reasons.iloc[:, :-1], expected, atol=1e-5)
    np.testing.assert_allclose(reasons["x5"], 0, atol=1e-6)


def test_the_estimate_improves_with_the_budget():
    X = normal(300, 6)
    model = model_of(interacting, X)
    expected = by_definition(model.predict, X[:10], X)
    errors = [relative_error(model.explain(X[:10], max_evals=n), expected) for n in (1, "auto")]
    assert errors[1] < min(errors[0], 0.05)


def test_a_wide_table_with_a_few_columns_that_interact_and_one_of_ids():
    X = normal(300, 150)
    X[:, 5] = np.arange(300) % 3
    slopes, levels = torch.linspace(-0.1, 0.1, 144), torch.tensor([0.0, 2.0, -1.0])

    def few(x):
        return interacting(x) + levels[x[:, 5].long()]

    model = model_of(lambda x: few(x) + x[:, 6:] @ slopes, X)
    reasons = model.explain(X[:10], max_evals=300)
    expected = np.hstack(
        [
            by_definition(lambda x: few(torch.tensor(x)).numpy(), X[:10, :6], X[:, :6]),
            (X[:10, 6:] - X[:, 6:].mean(axis=0)) * slopes.numpy(),
        ]
    )
    assert relative_error(reasons, expected) < 0.1
    np.testing.assert_allclose(reasons.iloc[:, 5:-1], expected[:, 5:], atol=0.03)
    np.testing.assert_allclose(reasons.sum(axis=1), model.predict(X[:10]), atol=1e-5)


def test_a_wide_classifier_agrees_with_shap():
    import shap

    X, slopes = normal(60, 30) - 1, torch.linspace(-0.4, 0.4, 30)
    model = TorchClassifier(Formula(lambda x: x @ slopes)).initialize(X)
    peer = shap.KernelExplainer(lambda x: model.predict_proba(x)[:, 1], X[20:])
    expected = peer.shap_values(X[:4], nsamples=1000, l1_reg=False, silent=True)
    for max_evals, bound in ((150, 0.2), (3000, 0.1)):  # By gradients, and by orders.
        reasons = model.explain(X[:4], background=X[20:], max_evals=max_evals)
        assert relative_error(reasons, expected) < bound
        np.testing.assert_allclose(reasons["baseline"], peer.expected_value, atol=1e-6)


def test_the_baseline_follows_correlated_columns():
    rng = np.random.default_rng(0)
    size = rng.normal(size=2000)
    X = pd.DataFrame({"a": size, "b": -size + 0.3 * rng.normal(size=2000)})
    X["kind"] = np.array(["mid", "small", "big"])[(size < -0.5) + 2 * (size > 0.5)]
    model = model_of(lambda x: x[:, 0] * (x[:, 2:] @ torch.tensor([1.0, 0, -1]) - x[:, 1]), X)
    predictions = model.predict(X)
    shuffled = model.predict(X.assign(a=rng.permutation(size)))
    error = model.explain(X[:1])["baseline"].item() - predictions.mean()
    assert abs(error) < 0.05 * abs(shuffled.mean() - predictions.mean())


@pytest.mark.parametrize("n_columns", [6, 150])
def test_a_row_has_the_same_values_in_any_company(n_columns):
    X = normal(200, n_columns)
    model = model_of(lambda x: interacting(x) + torch.tanh(x.mean(dim=1) * 5 - 5), X)
    reasons = model.explain(X[:40])
    pd.testing.assert_frame_equal(model.explain(X[:40]), reasons, check_exact=True)
    np.testing.assert_allclose(model.explain(X[[33, 2]]), reasons.iloc[[33, 2]], atol=1e-5)
