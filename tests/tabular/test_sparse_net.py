import numpy as np
import pytest
import torch
from scipy import sparse
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import OneHotEncoder

from skestim import Inputs, TorchClassifier, TorchRegressor, load, nn


def keywords(n_rows, n_columns, n_classes, seed=0):
    """One of a class's five columns is set, and five others of any that there are."""
    telling = np.random.default_rng(0).choice(n_columns, (n_classes, 5), replace=False)
    rng = np.random.default_rng(seed)
    y = rng.integers(n_classes, size=n_rows)
    own = telling[y, rng.integers(5, size=n_rows)]
    columns = np.column_stack([own, rng.integers(n_columns, size=(n_rows, 5))]).ravel()
    entries = (np.ones(len(columns)), (np.arange(n_rows).repeat(6), columns))
    return sparse.csr_array(entries, shape=(n_rows, n_columns)), y


def test_a_million_columns_are_learnt_with_a_bounded_number_of_weights():
    model = TorchClassifier(max_epochs=4, random_state=0).fit(*keywords(2000, 1_000_000, 20))
    assert sum(weight.numel() for weight in model.module_.parameters()) < 17_000_000
    assert model.score(*keywords(500, 1_000_000, 20, seed=1)) > 0.97


def test_columns_that_share_their_weights_are_learnt():
    model = TorchClassifier(random_state=0)
    model.partial_fit(keywords(20, 1_000_000, 20)[0][:, ::-1], np.arange(20))
    model.partial_fit(*keywords(5000, 1_000_000, 20))
    assert model.score(*keywords(500, 1_000_000, 20, seed=1)) > 0.97


@pytest.mark.parametrize("n_columns", [40, 300_000])
def test_gradients_are_those_of_finite_differences(n_columns):
    torch.manual_seed(0)
    net = nn.SparseNet(n_columns, 2, hidden=(14, 3)).double()
    x = torch.zeros(8, n_columns, dtype=torch.float64)
    x[:, [0, 3, -2, -1]] = torch.randn(8, 4, dtype=torch.float64)
    for method in (net.forward, net.forward_members):
        for tensor in (net.table.weight, x.requires_grad_()):
            (gradient,) = torch.autograd.grad(method(x).sin().sum(), tensor)
            step = 1e-7 * torch.randn(tensor.shape).double() * (x != 0 if tensor is x else 1)
            with torch.no_grad():
                before = method(x).sin().sum()
                tensor += step
                change = method(x).sin().sum() - before
            assert change == pytest.approx(float((gradient.to_dense() * step).sum()), rel=1e-3)


def test_the_units_of_columns_do_not_matter():
    X, y = keywords(200, 300, 3)
    X.data[:] = 1
    scaled = X * 10.0 ** (np.arange(300) % 6)
    model = TorchClassifier(max_epochs=5, random_state=0)
    expected = model.fit(X, y).predict_proba(X)
    np.testing.assert_allclose(model.fit(scaled, y).predict_proba(scaled), expected, atol=1e-4)


def test_an_interaction_is_learnt():
    levels = np.random.default_rng(0).integers([4, 4, 100], size=(1500, 3))
    X, y = OneHotEncoder().fit_transform(levels), (levels[:, 0] + levels[:, 1]) % 2
    model = TorchClassifier(random_state=0).fit(X[:1000], y[:1000])
    assert isinstance(model.module_, nn.SparseNet)
    assert model.score(X[1000:], y[1000:]) > 0.97


def test_many_labels_and_many_targets_are_learnt():
    (X, y), (new, truth) = keywords(800, 2000, 20), keywords(300, 2000, 20, seed=1)
    labels, targets = np.eye(20, dtype=int), np.random.default_rng(0).normal(size=(20, 12))
    for model, peer, values in [
        (TorchClassifier(random_state=0), OneVsRestClassifier(LogisticRegression()), labels),
        (TorchRegressor(random_state=0), Ridge(), targets),
    ]:
        ours, theirs = (m.fit(X, values[y]).score(new, values[truth]) for m in (model, peer))
        assert ours > theirs - 0.05


def test_a_table_beside_the_matrix():
    X, y = keywords(600, 3000, 2)
    price = np.random.default_rng(0).normal(1e5, 1e4, (600, 1))
    inputs, target = Inputs(words=X, price=price), y + price[:, 0] / 2e4
    model = TorchRegressor(random_state=0).fit(inputs[:400], target[:400])
    assert model.score(inputs[400:], target[400:]) > 0.75  # Either input alone explains half.


def test_a_checkpoint_of_the_earlier_default_resumes(tmp_path):
    X, y = keywords(100, 300, 2)
    settings = {"max_epochs": 3, "random_state": 0}
    TorchClassifier(nn.MLP, model_dir=tmp_path, hooks=lambda run: run.stop(), **settings).fit(X, y)
    resumed = TorchClassifier(model_dir=tmp_path, **settings).fit(X, y, resume=True)
    expected = TorchClassifier(nn.MLP, **settings).fit(X, y)
    np.testing.assert_array_equal(resumed.predict_proba(X), expected.predict_proba(X))


@pytest.mark.gpu
@pytest.mark.parametrize("n_columns", [300, 300_000])
def test_a_gpu_gives_the_cpus_model(n_columns):
    X, y = keywords(120, n_columns, 3)
    model = TorchClassifier(max_epochs=2, random_state=0)
    expected = model.set_params(device="cpu").fit(X, y).predict_proba(X)
    model.set_params(device="auto").fit(X, y)
    np.testing.assert_allclose(model.predict_proba(X), expected, atol=1e-3)


def test_a_large_table_is_updated_as_by_torchs_sparse_adam():
    X, y = keywords(64, 100_000, 2)
    options = {"lr": 0.01, "betas": (0.8, 0.9), "eps": 0.01}
    module = nn.SparseNet(100_000, 2)
    settings = {"max_epochs": 2, "freeze": ["weights.*", "biases.*"], "random_state": 0}
    ours, torchs = (
        TorchClassifier(module, optimizer=kind, optimizer_params=options, **settings).fit(X, y)
        for kind in ("adam", torch.optim.SparseAdam)
    )
    assert not torch.equal(ours.module_.table.weight, module.table.weight)
    torch.testing.assert_close(ours.module_.table.weight, torchs.module_.table.weight)


def test_a_model_of_many_rows_is_stored_and_trains_on(tmp_path):
    X, y = keywords(20_000, 300, 2)
    TorchClassifier(max_epochs=1, random_state=0).fit(X, y).save(tmp_path / "model")
    model = load(tmp_path / "model").partial_fit(X[:100], y[:100])
    assert model.module_.n_members == 2
    assert model.score(X, y) > 0.9
