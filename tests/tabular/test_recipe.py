"""A recipe is all that the core knows of a kind of module, the default one included."""

import pickle
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import skestim
from skestim import (
    Estimator,
    Recipe,
    SKCompat,
    TorchClassifier,
    TorchRegressor,
    heads,
)
from skestim.nn import SparseNet, TabularNet
from tests.support import Net, assert_same_weights, plane

X, Y = plane(200)
TABLE = pd.DataFrame(X).rename(columns=str).assign(shop=[f"shop {i % 70}" for i in range(200)])
QUICK = {"max_epochs": 3, "random_state": 0}


def carrying(recipe, factory):
    factory.recipe = recipe
    return factory


@pytest.mark.parametrize(
    ("kind", "loss", "y"), [(TorchClassifier, None, Y > 0), (TorchRegressor, "gamma", np.exp(Y))]
)
@pytest.mark.parametrize("arguments", [{}, {"n_members": 3, "hidden": 8}])
def test_a_factory_with_the_recipe_gives_the_default_model(kind, loss, y, arguments):
    def factory(n_features, n_outputs, schema):
        return TabularNet(n_features, n_outputs, schema=schema, **arguments)

    model = kind(carrying(TabularNet.recipe, factory), loss=loss, **QUICK).fit(TABLE, y)
    default = kind(module_params=arguments, loss=loss, **QUICK).fit(TABLE, y)
    assert model.history_ == default.history_
    wider = TABLE.assign(**{"0": 2 * X[:, 0]})
    assert_same_weights(model.partial_fit(wider, y), default.partial_fit(wider, y))
    np.testing.assert_array_equal(model.predict(TABLE), default.predict(TABLE))


def test_a_factory_with_the_recipe_gives_the_default_model_for_texts():
    def factory(n_features, n_outputs, schema):
        return SparseNet(n_features, n_outputs, schema=schema)

    texts, y = [f"{word} film {i}" for i in range(20) for word in ("fine", "dull")], [0, 1] * 20
    model = TorchClassifier(carrying(SparseNet.recipe, factory), **QUICK).fit(texts, y)
    assert_same_weights(model, TorchClassifier(**QUICK).fit(texts, y))


def test_a_factory_that_would_make_another_model_is_told_so():
    def factory(n_features, n_outputs):
        return TabularNet(n_features, n_outputs)

    with pytest.warns(UserWarning, match="factory.recipe = TabularNet.recipe"):
        TorchRegressor(factory, **QUICK).fit(X, Y)
    TorchRegressor(carrying(Recipe(), factory), **QUICK).fit(X, Y)
    with pytest.raises(TypeError, match="schema"):
        TorchRegressor(carrying(TabularNet.recipe, factory), **QUICK).fit(X, Y)


def test_a_recipe_fills_in_what_is_auto_and_no_more():
    recipe = Recipe(lr=0.05, weight_decay=0.3, clip_norm=0.5, max_batch_size=16, max_epochs=2)
    module = carrying(recipe, partial(Net, hidden=5))
    settings = {"weight_decay": 0.3, "clip_norm": 0.5, "batch_size": 16, "max_epochs": 2}
    for given, lr in [("auto", 0.05), (0.01, 0.01)]:
        expected = TorchRegressor(partial(Net, hidden=5), lr=lr, random_state=0, **settings)
        model = TorchRegressor(module, lr=given, random_state=0)
        assert_same_weights(model.fit(X, Y), expected.fit(X, Y))


def test_a_recipe_sets_the_starting_weights_from_the_training_rows_alone():
    class LeastSquares(Recipe):
        def initialize(self, module, data):
            rows = np.flatnonzero(data.weights)
            solution = np.linalg.lstsq(data.features(rows), data.targets(rows))[0]
            module.weight.copy_(torch.tensor(solution))

    module = carrying(LeastSquares(), partial(nn.Linear, 4, 1, bias=False))
    core = Estimator(module, heads.Regression(), lr=0)
    model = SKCompat(core, max_epochs=1, validation_fraction=[(range(150), range(150, 200))])
    expected = np.linalg.lstsq(X[:150], Y[:150])[0]
    np.testing.assert_allclose(model.fit(X, Y).module_.weight.detach()[0], expected, rtol=1e-5)


class Bag(nn.Module):
    recipe = Recipe(lr=0.1, rows_to_validate=10, validation_fraction=0.05, patience=4, epochs=12)

    def __init__(self, n_features, n_outputs, size=3):
        super().__init__()
        self.n_members = size
        self.members = nn.ModuleList(Net(n_features, n_outputs, hidden=size) for _ in range(size))

    def forward(self, x):
        return torch.stack([member(x) for member in self.members]).mean(dim=0)

    def forward_members(self, x):
        blocks = zip(self.members, x.chunk(self.n_members), strict=True)
        return torch.cat([member(block) for member, block in blocks])


class WithTrunk(Bag):
    def __init__(self, n_features, n_outputs):
        super().__init__(n_features, n_outputs)
        self.trunk = nn.Linear(n_features, n_features)

    def forward(self, x):
        return super().forward(self.trunk(x))

    def forward_members(self, x):
        return super().forward_members(self.trunk(x))


@pytest.mark.parametrize(("module", "is_apart"), [(Bag, True), (WithTrunk, False)])
def test_members_are_kept_at_their_own_best_epochs_unless_they_share_weights(module, is_apart):
    seen = []

    def keep(run):
        seen.append([member.last.weight.detach().clone() for member in run.module.members])

    y = Y + 3 * np.random.default_rng(0).normal(size=len(Y))
    model = TorchRegressor(module, hooks=keep, max_epochs=12, random_state=0).fit(X, y)
    epochs = {
        next(epoch for epoch, kept in enumerate(seen) if torch.equal(kept[i], member.last.weight))
        for i, member in enumerate(model.module_.members)
    }
    assert (len(epochs) > 1) == is_apart
    assert model.predict_interval(X, coverage=0.8).shape == (200, 2)


def test_a_recipe_is_stored_with_the_module_that_carries_it(tmp_path):
    module = nn.Linear(4, 1)
    module.recipe = replace(TabularNet.recipe, lr=0.07, update_rules={}, averaged_share=None)
    model = TorchRegressor(module, **QUICK).fit(X, Y)
    model.save(tmp_path / "model")
    for loaded in (skestim.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert loaded.module.recipe == module.recipe


def test_an_ensemble_takes_a_dataset_as_it_takes_arrays():
    dataset = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    model, expected = TorchRegressor(Bag, **QUICK).fit(dataset), TorchRegressor(Bag, **QUICK)
    assert_same_weights(model, expected.fit(X, Y))
    intervals = model.predict_interval(dataset, coverage=0.8)
    np.testing.assert_allclose(intervals, expected.predict_interval(X, coverage=0.8))


@pytest.mark.parametrize("early_stopping", [True, False])
def test_a_factory_must_show_its_ensemble_to_take_a_dataset(early_stopping):
    dataset = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    hiding = carrying(Bag.recipe, lambda: Bag(4, 1))
    with pytest.raises(ValueError, match="argument n_members"):
        TorchRegressor(hiding, early_stopping=early_stopping, **QUICK).fit(dataset)
    showing = carrying(Bag.recipe, lambda n_members=3: Bag(4, 1, n_members))
    model = TorchRegressor(showing, early_stopping=early_stopping, **QUICK).fit(dataset)
    assert model.score(dataset) > 0.5


def test_a_fit_that_only_gets_worse_ends_halfway_with_the_weights_of_a_whole_one():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(300, 20)), rng.normal(size=300)
    stopped = TorchRegressor(random_state=0).fit(X, y)
    assert len(stopped.history_) == 20
    for setting in ({"max_epochs": 40}, {"patience": 60}):
        whole = TorchRegressor(**setting, random_state=0).fit(X, y)
        assert len(whole.history_) == 40
        np.testing.assert_array_equal(stopped.predict(X), whole.predict(X))


def test_an_interaction_is_still_found_after_a_long_plateau():
    bits = np.random.default_rng(0).integers(2, size=(1500, 10))
    y = bits[:, :4].sum(axis=1) % 2
    model = TorchClassifier(random_state=0).fit(bits[:1000], y[:1000])
    assert model.score(bits[1000:], y[1000:]) > 0.95


@pytest.mark.parametrize(
    ("n_rows", "batch_size", "n_epochs"),
    [(10_000, 323, 22), (100_000, 1011, 15), (200_000, 1429, 9), (1_000_000, 2050, 6)],
)
def test_large_tables_get_larger_batches_and_fewer_epochs(n_rows, batch_size, n_epochs):
    assert TabularNet.recipe.batch_size(n_rows) == batch_size
    assert TabularNet.recipe.n_epochs(n_rows, n_rows // batch_size) == n_epochs
