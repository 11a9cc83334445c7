"""`scale_target="auto"` keeps a model's meaning, or warns. Any other warning fails a test."""

import copy
import pickle
import threading
from functools import partial

import numpy as np
import pytest
import torch
from sklearn.metrics import r2_score
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import weight_norm

from skestim import Estimator, TorchRegressor, array_input_fn, heads
from tests.support import Net, assert_same_weights, blobs, built, plane

X, Y = plane(160)
Z = (Y - Y.mean()) / Y.std()
PRICES = 300_000 + 50_000 * Z
FIT = {"max_epochs": 40, "lr": 0.02, "random_state": 0}
NUDGE = {"max_epochs": 1, "lr": 1e-4, "random_state": 0}


class Ending(Net):
    def __init__(self, end, n_outputs=1):
        super().__init__(4, n_outputs)
        self.end = end

    def forward(self, x):
        return self.end(super().forward(x), x)


def ending(end):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return Ending(end)


def called(module):
    return module(torch.tensor(X).float()).detach().numpy().ravel()


def trained_on(y):
    """Return a linear layer with the least-squares weights."""
    solution = np.linalg.lstsq(np.column_stack([X, np.ones(len(X))]), y)[0]
    layer = nn.Linear(4, 1)
    layer.load_state_dict(
        {"weight": torch.tensor(solution[None, :4]), "bias": torch.tensor(solution[4:])}
    )
    return layer


def test_a_fresh_instance_is_good_on_prices():
    module = nn.Sequential(*built(4, 1).body, built(4, 1).last)
    model = TorchRegressor(module, **FIT).fit(X, PRICES)
    assert model.score(X, PRICES) > 0.95
    assert model.step_report_ == "replayed"
    assert_same_weights(model, TorchRegressor(module, scale_target=True, **FIT).fit(X, PRICES))


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


@pytest.mark.parametrize(
    "end",
    [
        lambda o: o * 1,
        lambda o: o + 0,
        lambda o: -(-o / 1),
        lambda o: torch.einsum("ij->ij", o) @ torch.eye(1),
        lambda o: torch.where(o > 0, o, o),
        lambda o: o.relu() - (-o).relu(),
        lambda o: Doubled.apply(o) / 2,
    ],
)
@pytest.mark.parametrize("y", [PRICES, 5 + Z])
def test_equal_functions_get_equal_treatment(end, y):
    plain = TorchRegressor(ending(lambda o, x: o), **NUDGE).fit(X, y)
    model = TorchRegressor(ending(lambda o, x: end(o)), **NUDGE).fit(X, y)
    np.testing.assert_allclose(model.predict(X), plain.predict(X), rtol=1e-5)


@pytest.mark.parametrize(
    "arguments",
    [
        {"module": ending(lambda o, x: 3 * o + 1)},
        {"module": ending(lambda o, x: 30 * o)},
        {"module": Net, "freeze": "last"},
        {"module": nn.Sequential(built(4, 8), nn.LayerNorm(8), weight_norm(nn.Linear(8, 1)))},
    ],
)
def test_any_module_that_can_shift_its_output_fits_prices(arguments):
    assert TorchRegressor(**arguments, **FIT).fit(X, PRICES).score(X, PRICES) > 0.9


@pytest.mark.parametrize("end", [nn.Identity(), nn.Softplus()])
def test_a_learnt_factor_changes_nothing(end):
    class WithFactor(Ending):
        def __init__(self):
            super().__init__(lambda o, x: self.factor * end(o))
            self.factor = nn.Parameter(torch.ones(()))

    model = TorchRegressor(WithFactor, **FIT).fit(X, PRICES)
    assert model.score(X, PRICES) > 0.9
    assert (model.predict(-100 * X).min() >= 0) == isinstance(end, nn.Softplus)


def test_an_exposure_of_zero_stays_a_prediction_of_zero():
    features = np.column_stack([np.arange(len(X)) % 4, X[:, 1:]])
    y = 1e5 * features[:, 0] * (3 + X[:, 1])
    model = TorchRegressor(ending(lambda o, x: o * x[:, :1]), **FIT).fit(features, y)
    assert model.score(features, y) > 0.9
    assert not model.predict(features[::4]).any()


@pytest.mark.parametrize("end", [F.softplus, torch.exp, torch.abs, lambda o: (o + o).relu()])
@pytest.mark.parametrize("y", [PRICES, PRICES / 1e5, PRICES / 1e9])
def test_an_output_that_is_positive_stays_so_and_fits(end, y):
    module = ending(lambda output, x: end(output))
    module.last.bias.data.fill_(0.5)
    model = TorchRegressor(module, **FIT).fit(X, y)
    assert model.score(X, y) > 0.8
    ratios = model.predict(X) / called(model.module_)
    np.testing.assert_allclose(ratios, ratios[0], rtol=1e-4)


@pytest.mark.parametrize(
    ("end", "y"),
    [
        (lambda o, x: 600_000 * o.sigmoid(), PRICES),
        (lambda o, x: 300_000 + 50_000 * o, PRICES),
        (lambda o, x: 300_000 * o, PRICES),
        (lambda o, x: o.tanh(), Z / 5),
        (lambda o, x: o.clamp(-20, 20), Y),
        (lambda o, x: o + x[:, :1], Y),
        (lambda o, x: F.elu(o) + 1, PRICES / 1e5),
    ],
)
def test_an_output_in_the_targets_units_is_the_prediction(end, y):
    model = TorchRegressor(ending(end), **FIT).fit(X, y)
    np.testing.assert_allclose(model.predict(X), called(model.module_), rtol=1e-4, atol=1e-5)
    assert model.score(X, y) > 0.8
    assert model.set_params(warm_start=True).fit(X, y).score(X, y) > 0.8


def test_chance_does_not_make_a_new_module_look_trained():
    features, y = blobs()
    for seed in range(20):
        settings = {**NUDGE, "random_state": seed, "batch_size": 120}
        fits = [TorchRegressor(Net, scale_target=how, **settings) for how in ("auto", True)]
        assert_same_weights(*(model.fit(features, y) for model in fits))


def test_a_line_without_a_bias_goes_through_the_origin():
    model = TorchRegressor(nn.Linear(4, 1, bias=False), **FIT).fit(X, Y)
    assert model.predict(np.zeros((1, 4))) == 0


def with_bias_at(value):
    module = built(4, 1)
    module.last.bias.data.fill_(value)
    return module


@pytest.mark.parametrize(
    ("arguments", "y"),
    [
        ({"module": ending(lambda o, x: o.tanh())}, 5 + Z),
        ({"module": ending(lambda o, x: o + x[:, :1])}, PRICES),
        ({"module": ending(lambda o, x: F.softplus(o))}, 2000 + 10 * Z),
        ({"module": ending(lambda o, x: F.softplus(o))}, -PRICES),
        ({"module": with_bias_at(300_000)}, PRICES),
        ({"module": Net, "loss": lambda o, t: (o - t) ** 2}, PRICES),
        ({"module": Net, "loss": lambda o, t: (o - t) ** 2}, PRICES / 1e9),
        ({"module": trained_on(PRICES)}, PRICES / 1000),
        ({"module": nn.Linear(4, 1), "warm_start_from": trained_on(Y)}, PRICES),
    ],
)
def test_what_cannot_be_known_draws_one_warning(arguments, y):
    with pytest.warns(UserWarning, match="scale_target") as caught:
        TorchRegressor(**arguments, **NUDGE).fit(X, y)
    assert len(caught) == 1
    TorchRegressor(**arguments, scale_target=False, **NUDGE).fit(X, y)


@pytest.mark.parametrize("y", [PRICES, Y, 1000 * Z, 1000 * (Z + 2 * np.sin(99 * Z))])
@pytest.mark.parametrize("is_standardised", [False, True])
@pytest.mark.parametrize("way", ["instance", "factory", "state dict", "frozen"])
def test_trained_weights_keep_their_units(y, is_standardised, way):
    layer = trained_on((y - y.mean()) / y.std() if is_standardised else y)
    arguments = {
        "instance": {"module": layer},
        "factory": {"module": lambda: copy.deepcopy(layer)},
        "state dict": {"module": partial(nn.Linear, 4, 1), "warm_start_from": layer.state_dict()},
        "frozen": {"module": layer, "freeze": "bias"},
    }[way]
    model = TorchRegressor(**arguments, **NUDGE).fit(X, y)
    assert model.score(X, y) == pytest.approx(r2_score(y, called(trained_on(y))), abs=0.01)


@pytest.mark.parametrize("loss", ["mse", "poisson", nn.HuberLoss(), heads.Quantile(0.5)])
@pytest.mark.parametrize("scale_target", ["auto", False])
def test_an_earlier_fit_is_fine_tuned_in_its_own_units(loss, scale_target, tmp_path):
    y = PRICES if scale_target else 6 + Z
    first = TorchRegressor(Net, loss=loss, scale_target=scale_target, model_dir=tmp_path, **FIT)
    expected = first.fit(X, y).predict(X)
    for source in (first, first.module_, tmp_path):
        second = TorchRegressor(Net, loss=loss, warm_start_from=source, **NUDGE).fit(X, y)
        np.testing.assert_allclose(second.predict(X), expected, atol=0.05 * y.std())


@pytest.mark.parametrize("loss", [nn.HuberLoss(), nn.SmoothL1Loss(beta=100), F.huber_loss])
@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_a_loss_with_a_threshold_fits_prices(loss, optimizer):
    model = TorchRegressor(Net, loss=loss, optimizer=optimizer, **FIT).fit(X, PRICES)
    assert model.score(X, PRICES) > 0.95
    assert model.step_report_ == "replayed"


@pytest.mark.parametrize(("delta", "expected"), [(3000, 301_000), (1e6, 325_000)])
def test_a_threshold_stays_in_the_targets_units(delta, expected):
    # With three rows in four at 300,000, the minimum lies delta / 3 above that, or at the mean.
    y, settings = np.tile([3e5, 3e5, 3e5, 4e5], 8), {**FIT, "max_epochs": 300, "batch_size": 32}
    model = TorchRegressor(Net, loss=nn.HuberLoss(delta=delta), **settings).fit(0 * X[:32], y)
    assert model.predict(0 * X[:1]) == pytest.approx(expected, abs=100)


def test_each_output_is_decided_by_itself():
    def end(output, x):
        return {"price": output[:, 0], "share": output[:, 1].sigmoid()}

    y = {"price": PRICES, "share": 1 / (1 + np.exp(-Z))}
    model = TorchRegressor(partial(Ending, end, n_outputs=2), **FIT).fit(X, y)
    assert model.score(X, y) > 0.95
    np.testing.assert_allclose(model.predict(X)["share"], model.predict_outputs(X)["share"])


@pytest.mark.parametrize("loss", ["mse", "poisson", "quantile", nn.HuberLoss()])
@pytest.mark.parametrize("module", [None, Net])
def test_a_constant_target_is_predicted(loss, module):
    model = TorchRegressor(module, loss=loss, **NUDGE).fit(X, np.full(len(X), 7200))
    assert (pickle.loads(pickle.dumps(model)).predict(X) == 7200).all()


def test_a_constant_column_among_several():
    y = np.column_stack([PRICES, np.full(len(X), 7200)])
    predicted = TorchRegressor(Net, **FIT).fit(X, y).predict(X)
    assert r2_score(PRICES, predicted[:, 0]) > 0.95
    assert (predicted[:, 1] == 7200).all()


@pytest.mark.parametrize(("first", "y"), [(7200, 7200 + Z), (0, PRICES)])
def test_a_target_that_begins_as_a_constant_is_learnt_later(first, y):
    model = TorchRegressor(Net, **FIT)
    for _ in range(2):
        assert (model.partial_fit(X[:8], np.full(8, first)).predict(X) == first).all()
    for _ in range(30):
        model.partial_fit(X, y)
    assert model.score(X, y) > 0.9


def test_a_stream_that_begins_with_a_constant_is_learnt():
    core = Estimator(Net, heads.Regression(scale=True), lr=0.02, random_state=0)
    core.train(lambda: [(X[:1], Y[:1]), (X, Y)], epochs=100)
    assert core.evaluate(array_input_fn(X, Y))["r2"] > 0.8


@pytest.mark.parametrize("is_copyable", [True, False])
def test_the_probe_leaves_no_trace(is_copyable):
    class Counting(Net):
        def __init__(self):
            super().__init__(4, 1, dropout=0.5, norm=True)
            self.register_buffer("n_calls", torch.zeros(()))
            self.lock = None if is_copyable else threading.Lock()

        def forward(self, x):
            self.n_calls += 1
            return super().forward(x + 0.1 * torch.randn_like(x))

    fits = [TorchRegressor(Counting, scale_target=how, **NUDGE) for how in ("auto", True)]
    assert_same_weights(*(model.fit(X, PRICES) for model in fits))


def test_a_bounded_output_that_covers_only_the_mean_is_warned_of():
    features = np.random.default_rng(0).normal(size=(200, 4))
    model = TorchRegressor(nn.Sequential(nn.Linear(4, 1), nn.Tanh()), max_epochs=1)
    with pytest.warns(UserWarning, match="scale_target"):
        model.fit(features, 3 * features[:, 0])
