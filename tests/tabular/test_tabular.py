import numpy as np
import pytest
import torch
from scipy import sparse
from sklearn.ensemble import HistGradientBoostingRegressor

from skestim import TorchClassifier, TorchRegressor, nn
from tests.support import assert_same_weights, blobs, plane

SMALL = {"n_members": 4, "hidden": 8}


def test_a_step_function_is_learnt_as_well_as_by_boosting():
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(1200, 3))
    y = np.floor(8 * X[:, 0]) % 2 + X[:, 1] * X[:, 2] + rng.normal(scale=0.1, size=1200)
    ours, theirs = (
        model.fit(X[:900], y[:900]).score(X[900:], y[900:])
        for model in (TorchRegressor(random_state=0), HistGradientBoostingRegressor(random_state=0))
    )
    assert ours > max(theirs - 0.05, 0.8)


def test_the_output_is_the_mean_of_the_members():
    X, y = blobs()
    model = TorchClassifier(module_params=SMALL, max_epochs=3).fit(X, y)
    rows = torch.tensor(model.encoder_.transform(X[:10]))
    members = model.module_.forward_members(rows.repeat(4, 1)).view(4, 10, 3).detach()
    assert not torch.equal(members[0], members[1])
    np.testing.assert_allclose(model.predict_outputs(X[:10]), members.mean(dim=0), atol=1e-5)


class Constants(torch.nn.Module):
    """Each member predicts one number, and notes the rows that it gets."""

    def __init__(self, n_members=4):
        super().__init__()
        self.n_members = n_members
        self.values = torch.nn.Parameter(torch.zeros(n_members))
        self.rows = {mode: [[] for _ in range(n_members)] for mode in (True, False)}

    def forward(self, x):
        return self.values.mean().expand(len(x))

    def forward_members(self, x):
        for seen, rows in zip(self.rows[self.training], x.view(self.n_members, -1), strict=True):
            seen += rows.int().tolist()
        return self.values.repeat_interleave(len(x) // self.n_members)


def test_each_member_validates_on_its_own_rows_and_trains_on_the_rest():
    model = TorchRegressor(Constants, validation_fraction=0.25, max_epochs=1, batch_size=7)
    rows = model.fit(np.arange(101)[:, None], np.arange(101)).module_.rows
    validated = [seen[:25] for seen in rows[False]]  # The rest is the pass for the intervals.
    for trained, held in zip(rows[True], validated, strict=True):
        assert sorted(trained + held) == list(range(101))
    assert len({row for held in validated for row in held}) == 100


def test_each_member_follows_its_own_gradient_and_is_kept_at_its_own_best_epoch():
    y = np.random.default_rng(0).normal(1, 2, size=12)
    settings = {"optimizer": "sgd", "lr": 0.1, "schedule": "constant", "scale_target": False}
    model = TorchRegressor(
        Constants, validation_fraction=0.25, max_epochs=9, random_state=0, **settings
    )
    module = model.fit(np.arange(12)[:, None], y).module_
    best_epochs = set()
    for value, trained, held in zip(module.values, *module.rows.values(), strict=True):
        # With full batches, each epoch closes a fifth of the gap to the mean of the training rows.
        path = y[trained].mean() * (1 - 0.8 ** np.arange(1, 10))
        best_epochs.add(best := np.abs(path - y[held[:3]].mean()).argmin())
        assert value.item() == pytest.approx(path[best], abs=1e-5)
    assert len(best_epochs) > 1


def test_with_x_val_the_ensemble_is_validated_as_a_whole():
    (X, y), (X_val, y_val) = plane(), plane(seed=1)
    model = TorchRegressor(module_params=SMALL, max_epochs=8).fit(X, y, X_val=X_val, y_val=y_val)
    assert model.history_[model.best_epoch_ - 1]["val_r2"] == pytest.approx(
        model.score(X_val, y_val), abs=1e-5
    )


def test_members_can_monitor_a_metric_and_use_weights():
    X, y = blobs(200, n_classes=2)
    wrong = np.arange(200) % 2 == 0
    model = TorchClassifier(
        module_params=SMALL, monitor="roc_auc", scoring="roc_auc", max_epochs=20, random_state=0
    )
    assert model.fit(X, y ^ wrong, np.where(wrong, 0.01, 1)).score(X, y) > 0.95


def test_resuming_keeps_each_members_best(tmp_path):
    X, y = plane()
    settings = {"module_params": SMALL, "max_epochs": 10, "random_state": 0}
    TorchRegressor(
        model_dir=tmp_path, hooks=lambda run: run.epoch == 6 and run.stop(), **settings
    ).fit(X, y)
    resumed = TorchRegressor(model_dir=tmp_path, **settings).fit(X, y, resume=True)
    assert_same_weights(resumed, TorchRegressor(**settings).fit(X, y))


@pytest.mark.parametrize(
    "params", [{"n_members": 1}, {"embedding_dim": 0, "dropout": 0.1}, {"hidden": (32, 16)}]
)
def test_size_and_ensemble_are_ordinary_parameters(params):
    X, y = plane()
    model = TorchRegressor(random_state=0).set_params(
        **{f"module__{k}": v for k, v in params.items()}
    )
    assert model.fit(X, y).score(X, y) > 0.95


def test_the_embedding_does_not_grow_with_wide_tables():
    def size(n_columns):
        X = np.random.default_rng(0).normal(size=(20, n_columns))
        module = TorchRegressor(max_epochs=1).fit(X, X[:, 0]).module_
        return module.layers[0].weight.shape[2] - n_columns

    assert [size(n) for n in (10, 64, 200, 300)] == [40, 256, 200, 0]


def test_sparse_data_gets_the_plain_network():
    X, y = blobs()
    assert isinstance(TorchClassifier(max_epochs=1).fit(sparse.csr_array(X), y).module_, nn.MLP)
    with pytest.raises(ValueError, match="nn.MLP"):
        TorchClassifier(nn.TabularNet).fit(sparse.csr_array(X), y)


@pytest.mark.parametrize("scoring", ["f1", "roc_auc"])
def test_scoring_does_not_steer_members_whose_rows_lack_a_rare_class(scoring):
    X, _ = blobs()
    y, settings = np.arange(120) < 3, {"module_params": SMALL, "max_epochs": 4, "random_state": 0}
    scored = TorchClassifier(scoring=scoring, **settings).fit(X, y)
    assert_same_weights(scored, TorchClassifier(**settings).fit(X, y))
