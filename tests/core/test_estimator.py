"""The core, against plain torch loops."""

import copy
import itertools

import numpy as np
import pytest
import torch
from sklearn.exceptions import NotFittedError
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from skestim import Estimator, TorchClassifier, array_input_fn, heads
from tests.support import (
    Echo,
    Net,
    assert_same_weights,
    blobs,
    built,
    linear,
    plane,
    weights_of,
)

X, Y = (torch.tensor(values) for values in blobs(50))
X = X.float()


def plain_loop(module, optimizer, epochs=3, after_backward=lambda module: None):
    for _ in range(epochs):
        for features, labels in zip(X.split(16), Y.split(16), strict=True):

            def closure(features=features, labels=labels):
                optimizer.zero_grad()
                loss = F.cross_entropy(module(features), labels)
                loss.backward()
                after_backward(module)
                return loss

            optimizer.step(closure)
    return module


def trained(module, epochs=3, **arguments):
    core = Estimator(module, heads.Classification(), **arguments)
    return core.train(array_input_fn(X, Y, batch_size=16), epochs=epochs)


@pytest.mark.parametrize(
    ("given", "kind", "params"),
    [
        ("adamw", torch.optim.AdamW, {}),
        ("adamw", torch.optim.AdamW, {"betas": (0.8, 0.9), "eps": 1e-4}),
        ("adamw", torch.optim.AdamW, {"amsgrad": True}),
        ("adam", torch.optim.Adam, {}),
        ("sgd", torch.optim.SGD, {}),
        ("sgd", torch.optim.SGD, {"momentum": 0.9}),
        ("sgd", torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
        ("sgd", torch.optim.SGD, {"momentum": 0.9, "dampening": 0.5}),
        (torch.optim.RMSprop, torch.optim.RMSprop, {}),
        (torch.optim.Adagrad, torch.optim.Adagrad, {}),
    ],
)
def test_weights_equal_those_of_a_plain_loop(given, kind, params):
    module = built(4, 3)
    settings = {"lr": 0.01, "weight_decay": 0.1}
    core = trained(module, 1, optimizer=given, optimizer_params=params, **settings)
    core.train(array_input_fn(X, Y, batch_size=16), epochs=2)
    plain_loop(module, kind(module.parameters(), **settings, **params))
    assert_same_weights(core, module, atol=1e-6)


def test_the_classifier_equals_a_plain_loop_too():
    module = built(4, 3, norm=True)
    settings = {"batch_size": 16, "shuffle": False, "schedule": "constant", "max_epochs": 3}
    model = TorchClassifier(module, optimizer="sgd", lr=0.1, **settings).fit(X, Y)
    assert_same_weights(model, plain_loop(module, torch.optim.SGD(module.parameters(), 0.1)), 1e-6)


def test_an_optimizer_that_asks_for_gradients_again():
    module = built(4, 3)
    core = trained(module, 1, optimizer=torch.optim.LBFGS, lr=0.1, optimizer_params={"max_iter": 3})
    plain_loop(module, torch.optim.LBFGS(module.parameters(), lr=0.1, max_iter=3), epochs=1)
    assert_same_weights(core, module, atol=1e-6)


class SometimesUnused(Net):
    def __init__(self):
        super().__init__(4, 3)
        self.extra = nn.Parameter(torch.ones(3))

    def forward(self, x):
        return super().forward(x) * (self.extra if len(x) == 2 else 1)


def test_a_parameter_without_a_gradient_stays_as_it_is():
    module = SometimesUnused()
    core = trained(module, lr=0.01, weight_decay=0.1)
    plain_loop(module, torch.optim.AdamW(module.parameters(), lr=0.01, weight_decay=0.1))
    assert_same_weights(core, module, atol=1e-6)


def test_without_torchs_fused_kernel_its_public_optimizer_takes_over(monkeypatch):
    monkeypatch.delattr(torch, "_fused_adamw_")
    module = built(4, 3)
    core = trained(module, lr=0.01, weight_decay=0.1)
    assert core.step_report_.startswith("eager: the fused optimizer failed")
    plain_loop(module, torch.optim.AdamW(module.parameters(), lr=0.01, weight_decay=0.1))
    assert_same_weights(core, module, atol=1e-6)


def test_clipping():
    module = built(4, 3)
    core = trained(module, optimizer="sgd", lr=0.1, clip_norm=0.5)
    plain_loop(
        module,
        torch.optim.SGD(module.parameters(), 0.1),
        after_backward=lambda module: nn.utils.clip_grad_norm_(module.parameters(), 0.5),
    )
    assert_same_weights(core, module, atol=1e-6)


def test_settings_by_parameter_group():
    module = built(4, 3)
    groups = {"*.bias": {"weight_decay": 0}, "body": {"lr": 1e-3}}
    core = trained(module, lr=0.01, weight_decay=0.5, param_groups=groups)
    same = [
        {"params": [module.body[0].bias, module.last.bias], "weight_decay": 0},
        {"params": [module.body[0].weight], "lr": 1e-3},
        {"params": [module.last.weight]},
    ]
    plain_loop(module, torch.optim.AdamW(same, lr=0.01, weight_decay=0.5))
    assert_same_weights(core, module, atol=1e-6)


@pytest.mark.parametrize("weights", [None, np.arange(50) % 4])
def test_accumulated_batches_equal_one_large_batch(weights):
    def train(batch_size, accumulate_steps):
        core = Estimator(built(4, 3), heads.Classification(), optimizer="sgd")
        core.set_params(accumulate_steps=accumulate_steps, schedule="cosine")
        return core.train(array_input_fn(X, Y, weights, batch_size=batch_size), epochs=3)

    small, large = train(7, 3), train(21, 1)
    assert small.global_step_ == large.global_step_ == 9
    assert_same_weights(small, large, atol=1e-6)


def test_the_average_of_the_weights_is_used_and_does_not_steer():
    module, decay, steps = built(4, 3), 0.8, []
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    optimizer.register_step_post_hook(lambda *_: steps.append(weights_of(module)))
    core = trained(module, 1, optimizer="sgd", lr=0.1, average_decay=decay)
    core.train(array_input_fn(X, Y, batch_size=16), epochs=2)
    plain_loop(module, optimizer)
    shares = decay ** np.arange(len(steps))[::-1]
    expected = {
        name: sum(share * step[name] for share, step in zip(shares, steps, strict=True))
        / shares.sum()
        for name in steps[0]
    }
    assert_same_weights(core, expected, atol=1e-6)


def dropping():
    return Estimator(Net, heads.Classification(3), module_params={"dropout": 0.3}, random_state=0)


def generated():
    for rows in torch.randperm(50).split(16):
        yield X[rows], Y[rows]


INPUTS = {
    "arrays": array_input_fn(X, Y, batch_size=16, shuffle=True),
    "loader": lambda: DataLoader(TensorDataset(X, Y), batch_size=16, shuffle=True),
    "generator": generated,
}


@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.parametrize("calls", [[3, 3, 3, 1], [4, 6], [1] * 10])
def test_training_continues_where_it_stopped(kind, calls):
    whole, parts = dropping().train(INPUTS[kind], steps=10), dropping()
    for steps in calls:
        parts.train(INPUTS[kind], steps=steps)
    assert parts.global_step_ == 10
    assert_same_weights(parts, whole)
    assert [row["global_step"] for row in whole.history_] == [4, 8, 10]
    assert [row["loss"] for row in parts.history_] == [row["loss"] for row in whole.history_]


def test_max_steps_is_a_total():
    core = dropping().train(INPUTS["arrays"], max_steps=5)
    assert core.train(INPUTS["arrays"], max_steps=7).global_step_ == 7
    before = weights_of(core)
    assert core.train(INPUTS["arrays"], max_steps=6).global_step_ == 7
    assert_same_weights(core, before)
    with pytest.raises(ValueError, match="not both"):
        core.train(INPUTS["arrays"], steps=1, max_steps=9)


def test_an_endless_iterator_loses_no_batch():
    class Recording(Echo):
        def forward(self, x):
            seen.append(int(x))
            return super().forward(x)

    seen = []
    stream = ((np.full((1, 1), index), np.zeros(1)) for index in itertools.count())
    core = Estimator(Recording, heads.Regression())
    core.train(lambda: stream, steps=3).train(lambda: stream, steps=3)
    assert seen == list(range(6))


@pytest.mark.parametrize(
    ("input_fn", "message"),
    [
        (lambda: [], "gave no batches"),
        (lambda once=iter([(X, Y)]): once, "anew each time"),  # noqa: B008
        (lambda: [X], "must yield"),
        (lambda: [(X,)], "needs labels"),
        (lambda: [(X, Y), (X, Y + 1)], "labels 3, which are not among"),
        (lambda: [(X, Y), (X, Y[:9])], "X has 50, y has 9"),
        (X, "array_input_fn"),
    ],
)
def test_a_bad_input_fn_leaves_the_estimator_untrained(input_fn, message):
    core = dropping()
    with pytest.raises((TypeError, ValueError), match=message):
        core.train(input_fn, steps=3)
    with pytest.raises(NotFittedError):
        core.predict(array_input_fn(X))


def test_an_error_in_the_middle_undoes_the_call():
    def failing():
        yield X, Y
        raise OSError("the network is down")

    core = dropping().set_params(module__norm=True).train(INPUTS["arrays"], steps=3)
    twin = copy.deepcopy(core)
    with pytest.raises(OSError, match="network"):
        core.train(failing)
    assert_same_weights(
        core.train(INPUTS["arrays"], steps=3), twin.train(INPUTS["arrays"], steps=3)
    )


def test_the_loss_is_a_mean_over_rows_and_not_over_batches():
    data = array_input_fn(np.zeros((5, 1)), [1, 1, 1, 1, 6], batch_size=4)
    core = Estimator(Echo, heads.Regression(loss="mae"), lr=0).train(data)
    assert core.history_[0]["loss"] == core.evaluate(data)["loss"] == 2.0


def test_evaluate_does_not_depend_on_the_batch_size():
    core = dropping().train(INPUTS["arrays"], steps=5)
    weights = np.arange(50) % 3
    results = [core.evaluate(array_input_fn(X, Y, weights, batch_size=n)) for n in (1, 7, 64)]
    losses = F.cross_entropy(core.module_(X), Y, reduction="none").detach()
    assert list(results[0]) == ["loss", "accuracy", "global_step"]
    assert results[0]["loss"] == pytest.approx(np.average(losses, weights=weights))
    assert results[1:] == [pytest.approx(results[0])] * 2


def test_predict_is_lazy_and_in_order():
    read = []

    def batches():
        for features in X.split(16):
            read.append(len(features))
            yield (features,)

    core = dropping().train(INPUTS["arrays"])
    results = core.predict(batches)
    first = next(results)
    assert read == [16]
    assert torch.is_grad_enabled()
    assert list(first) == ["predictions", "probabilities", "scores"]
    expected = core.module_(X).argmax(1)
    np.testing.assert_array_equal(
        np.concatenate([b["predictions"] for b in (first, *results)]), expected
    )
    shuffled = core.predict(INPUTS["arrays"])
    np.testing.assert_array_equal(np.concatenate([b["predictions"] for b in shuffled]), expected)


def test_a_stream_must_name_its_classes():
    with pytest.raises(ValueError, match="n_classes=3"):
        Estimator(Net, heads.Classification()).train(generated)
    names = np.array(["a", "b", "c"])
    core = Estimator(Net, heads.Classification(classes=names), lr=0.05, random_state=0)
    assert (
        core.train(lambda: [(X, names[Y])], steps=30).evaluate(lambda: [(X, names[Y])])["accuracy"]
        > 0.9
    )


def test_lazy_modules_and_float64():
    features, y = plane()
    core = Estimator(nn.LazyLinear(1), heads.Regression(), lr=0.1, precision="float64")
    core.train(array_input_fn(features, y), epochs=100)
    assert core.module_.weight.dtype == torch.float64
    np.testing.assert_allclose(core.module_.weight.detach()[0], [1, -2, 0.5, 0], atol=1e-3)


def test_a_module_that_cuts_its_gradient():
    class Detached(Net):
        def forward(self, x):
            return super().forward(x).detach()

    with pytest.raises(ValueError, match="does not depend on any parameter"):
        trained(Detached)


def test_sizes_that_the_user_sets_win():
    core = Estimator(linear, heads.Classification(), module_params={"n_outputs": 1})
    assert core.train(array_input_fn(X, Y > 0)).module_.out_features == 1
