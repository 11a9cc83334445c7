"""numpy's products, on any processor: the tests say that it is one on which those are faster."""

import copy
import threading

import numpy as np
import pytest
import torch
from threadpoolctl import OpenBLASController, ThreadpoolController, threadpool_limits
from torch import nn
from torch.utils.checkpoint import checkpoint

from skestim import BatchedGridSearchCV, TorchRegressor
from skestim.hooks import Hook
from skestim.runtime import products
from tests.support import assert_same_weights

pytestmark = pytest.mark.skipif(
    {x["internal_api"] for x in ThreadpoolController().select(user_api="blas").info()}
    != {"openblas"},
    reason="numpy has another BLAS",
)

RNG = np.random.default_rng(0)
X = RNG.normal(size=(1024, 128)).astype(np.float32)
Y = np.tanh(X[:, 0] * X[:, 1]) + X[:, 2]
PLAIN = {
    **{"optimizer": "sgd", "lr": 0.05, "schedule": "constant", "batch_size": 512, "shuffle": False},
    **{"max_epochs": 8, "early_stopping": False, "scale_target": False, "random_state": 0},
}


@pytest.fixture
def processor(monkeypatch):
    def pretend(*, is_amd=True, kernel="SkylakeX"):
        monkeypatch.setattr(torch.cpu, "get_capabilities", {"sse4a": is_amd}.copy)
        monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: True)
        monkeypatch.setattr(OpenBLASController, "_get_architecture", lambda _: kernel)
        products._faster_libraries.cache_clear()
        products._faster_libraries()

    with threadpool_limits(1):
        yield pretend
    products._faster_libraries.cache_clear()


@pytest.fixture
def shapes(processor, monkeypatch):
    """The shapes of the products that numpy has been given."""
    seen, bound_product = [], products.bound_product

    def counted(out, *others):
        seen.append(tuple(out.shape))
        return bound_product(out, *others)

    monkeypatch.setattr(products, "bound_product", counted)
    processor()
    return seen


def wide():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(128, 256), nn.Tanh(), nn.Linear(256, 64), nn.Linear(64, 1))


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(128, 512), nn.Linear(512, 1)
        self.attention = nn.MultiheadAttention(64, 2, batch_first=True)

    def forward(self, x):
        steps = checkpoint(self.first, x, use_reentrant=False).unflatten(1, (8, 64))
        return self.last(self.attention(steps, steps, steps)[0].flatten(1))


@pytest.mark.parametrize(
    ("settings", "n_threads", "is_used"),
    [
        ({}, (1, 1), True),
        ({"kernel": "Cooperlake"}, (1, 1), True),
        ({"kernel": "Haswell"}, (1, 1), False),
        ({"is_amd": False}, (1, 1), False),
        ({}, (2, 1), False),
        ({}, (1, 2), False),
    ],
)
def test_the_processor_and_the_threads_decide(processor, shapes, settings, n_threads, is_used):
    processor(**settings)
    before = torch.get_num_threads()
    torch.set_num_threads(n_threads[0])
    try:
        with threadpool_limits(n_threads[1], user_api="blas"):
            TorchRegressor(wide(), **PLAIN | {"max_epochs": 1}).fit(X, Y)
    finally:
        torch.set_num_threads(before)
    assert bool(shapes) == is_used


@pytest.mark.parametrize(
    "settings", [{"batch_size": 16}, {"precision": "float64"}, {"precision": "bfloat16"}]
)
def test_small_steps_and_other_precisions_stay_with_torch(shapes, settings):
    TorchRegressor(wide(), **PLAIN | {"max_epochs": 1, **settings}).fit(X[:512], Y[:512])
    assert shapes == []


@pytest.mark.parametrize("make", [wide, Attending])
def test_a_fit_and_its_predictions_are_those_of_a_plain_loop(shapes, make):
    module = make()
    model = TorchRegressor(copy.deepcopy(module), **PLAIN, compile=False).fit(X, Y)
    assert (len(next(module.parameters())), 128) in shapes  # The first weight's gradient.
    optimizer, (features, y) = torch.optim.SGD(module.parameters(), 0.05), map(torch.tensor, (X, Y))
    for rows in torch.arange(len(X)).split(512) * 8:
        optimizer.zero_grad()
        nn.functional.mse_loss(module(features[rows])[:, 0], y[rows]).backward()
        optimizer.step()
    shapes.clear()
    np.testing.assert_allclose(model.predict(X), module(features).detach()[:, 0], atol=1e-4)
    assert shapes


class Watcher(Hook):
    def on_gradients(self, run):
        pass


@pytest.mark.parametrize(
    "model",
    [TorchRegressor(wide(), **PLAIN), TorchRegressor(max_epochs=4, random_state=0)],
    ids=["a module", "the default"],
)
def test_replayed_eager_and_watched_fits_have_the_same_bits(processor, model):
    processor()
    replayed = copy.deepcopy(model).fit(X, Y)
    assert replayed.step_report_ == "replayed"
    for settings in ({"compile": False}, {"hooks": Watcher()}):
        assert_same_weights(replayed, copy.deepcopy(model).set_params(**settings).fit(X, Y))


def test_a_stack_gives_each_fits_own_result(processor):
    processor()
    module = nn.Sequential(nn.Linear(128, 96), nn.Tanh(), nn.Linear(96, 1))
    model = TorchRegressor(module, **PLAIN | {"batch_size": 64, "max_epochs": 3})
    rates, split = np.linspace(0.01, 0.05, 12).tolist(), (np.arange(768), np.arange(768, 1024))
    search = BatchedGridSearchCV(model, {"lr": rates}, cv=[split], refit=False).fit(X, Y)
    assert search.stacks_ == [{"n_fits": 12, "note": "stacked"}]
    alone = model.set_params(lr=0.05).fit(X[:768], Y[:768]).score(X[768:], Y[768:])
    assert search.cv_results_["mean_test_score"][-1] == pytest.approx(alone, abs=1e-5)


def test_every_layout_and_factor_gives_torchs_result(shapes):
    torch.manual_seed(0)
    a, b, bias = torch.randn(3, 96, 96), torch.randn(3, 96, 96), torch.randn(96)
    layouts = [a, a.mT, a[:1].expand(3, -1, -1), a[:, 1:], a[:, ::2], a[..., :1].expand_as(a)]
    for left in layouts:
        for options in ({}, {"beta": -2, "alpha": 0.5}, {"beta": 0}):
            added = bias * torch.nan if options.get("beta") == 0 else bias
            with products.fast_products(1e9):
                found = torch.baddbmm(added, left, b, **options), left[0] @ left[0].T
            expected = torch.baddbmm(added, left, b, **options), left[0] @ left[0].T
            torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-5)
    assert (3, 95, 96) in shapes


def test_faults_are_reported_as_without_it(shapes):
    with products.fast_products(1e9), pytest.raises(RuntimeError, match="cannot be multiplied"):
        torch.ones(128, 128) @ torch.ones(127, 128)
    with np.errstate(over="raise", invalid="raise"), pytest.raises(ValueError, match="lr"):
        TorchRegressor(wide(), **PLAIN | {"lr": 1e12}, compile=False).fit(X, Y)
    assert shapes


def test_other_threads_keep_torchs_products(shapes):
    square = torch.ones(128, 128)
    with products.fast_products(1e9):
        thread = threading.Thread(target=torch.mm, args=(square, square))
        thread.start()
        thread.join()
    assert shapes == []


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # The compiler gives it.
def test_a_compiled_part_of_a_module_is_still_compiled(shapes):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    @torch.compile(backend=backend)
    def gate(x):
        x = x @ torch.eye(256)
        return x.sigmoid() if x.isfinite().all() else x  # This breaks the graph.

    class Gate(nn.Module):
        def forward(self, x):
            return gate(x)

    gated, plain = wide(), wide()
    gated[1], plain[1] = Gate(), nn.Sigmoid()
    found, expected = (TorchRegressor(x, **PLAIN, compile=False).fit(X, Y) for x in (gated, plain))
    np.testing.assert_allclose(found.predict(X), expected.predict(X), atol=1e-5)
    assert graphs
    assert shapes
