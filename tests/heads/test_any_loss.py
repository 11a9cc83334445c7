"""Losses as people write them for a plain torch loop."""

import copy
import pickle

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from torch import distributions, nn
from torch.nn import functional as F

import skestim
from skestim import BatchedGridSearchCV, TorchClassifier, TorchRegressor, heads
from tests.plain import PLAIN, batches_of, cross_entropy, plain_loop, resumed, seeded
from tests.support import Net, Tagger, assert_same_weights, blobs, built, plane, sequences

X, Y = blobs(80)
NUMBERS = plane(80)[1]


class WithHidden(Net):
    def forward(self, x):
        hidden = self.body(x)
        return self.last(hidden), hidden


class Named(Net):
    def forward(self, x):
        hidden = self.body(x)
        return {"scores": self.last(hidden), "hidden": hidden}


class Centres(nn.Module):
    """Cross-entropy, and a pull of each row's hidden units towards a centre for its class."""

    def __init__(self, pull=0.1):
        super().__init__()
        self.pull, self.centres = pull, nn.Parameter(torch.randn(3, 16))

    def forward(self, outputs, target):
        logits, hidden = outputs
        distance = (hidden - self.centres[target]).square().mean()
        return F.cross_entropy(logits, target) + self.pull * distance


def scalar(output, target):
    return F.cross_entropy(output, target)


def sparse_hidden(outputs, target):
    return F.cross_entropy(outputs[0], target) + outputs[1].abs().mean()


@pytest.mark.parametrize(
    ("kind", "loss", "by_hand"),
    [
        (Net, scalar, cross_entropy),
        (Net, lambda target, output: scalar(output, target), cross_entropy),
        (Net, lambda outputs, labels: scalar(outputs, labels), cross_entropy),
        (WithHidden, sparse_hidden, lambda net, x, y: sparse_hidden(net(x), y)),
        (
            Named,
            lambda outputs, y: scalar(outputs["scores"], y) + outputs["hidden"].mean(),
            lambda net, x, y: scalar(net(x)["scores"], y) + net(x)["hidden"].mean(),
        ),
        (
            WithHidden,
            lambda pred, y, features, outputs: (
                scalar(pred, y) + (outputs[1] * features[:, :1]).std()
            ),
            lambda net, x, y: scalar(net(x)[0], y) + (net(x)[1] * x[:, :1]).std(),
        ),
        (
            Net,
            lambda output, target, *, module: scalar(output, target) + module.last.weight.norm(),
            lambda net, x, y: cross_entropy(net, x, y) + net.last.weight.norm(),
        ),
    ],
)
def test_a_loss_gets_what_it_names(kind, loss, by_hand):
    net = seeded(kind, 4, 3)
    model = TorchClassifier(net, loss=loss, **PLAIN).fit(X, Y)
    expected = plain_loop(net, batches_of(X, Y), by_hand)
    assert_same_weights(model, expected, atol=1e-6)
    losses = [by_hand(expected, x, y).item() for x, y in batches_of(X, Y)]
    assert model.evaluate(X, Y)["loss"] == pytest.approx(np.mean(losses), rel=1e-5)


def test_a_scalar_loss_is_replayed_and_stacked():
    model = TorchClassifier(Net, loss=scalar, **{**PLAIN, "max_epochs": 15})
    assert clone(model).fit(X, Y).step_report_ == "replayed"
    grid = {"lr": [0.01, 0.03, 0.1]}
    batched, plain = (
        search(model, grid, cv=2, scoring="neg_log_loss").fit(X, Y).cv_results_["mean_test_score"]
        for search in (BatchedGridSearchCV, GridSearchCV)
    )
    np.testing.assert_allclose(batched, plain, rtol=1e-4)


def test_the_members_of_the_default_model_stop_by_a_scalar_loss_as_by_one_per_row():
    X, y = plane(200)
    settings = {"scale_target": False, "max_epochs": 8, "random_state": 0}
    whole = TorchRegressor(loss=lambda a, b: (a - b).square().mean(), **settings).fit(X, y)
    by_row = TorchRegressor(loss=lambda a, b: (a - b).square(), **settings).fit(X, y)
    np.testing.assert_allclose(whole.predict(X), by_row.predict(X), atol=1e-3)


@pytest.mark.parametrize(
    ("settings", "weights", "cause"),
    [({}, np.arange(80.0), "sample_weight"), ({"class_weight": {0: 2}}, None, "class_weight")],
)
def test_a_scalar_loss_refuses_weights(settings, weights, cause):
    with pytest.raises(ValueError, match=f"single number.*{cause} cannot apply"):
        TorchClassifier(Net, loss=scalar, **settings).fit(X, Y, weights)


def test_a_scalar_loss_gets_padding_as_torch_ignores_it():
    tokens = sequences(32)
    tags = [[token % 3 for token in row] for row in tokens]
    net = seeded(Tagger, 10, 3)

    def loss(output, target):
        return F.cross_entropy(output.flatten(0, 1), target.flatten())

    def padded(rows, value):
        return nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, value)

    batches = [(padded(tokens[i : i + 16], 0), padded(tags[i : i + 16], -100)) for i in (0, 16)]
    model = TorchClassifier(net, loss=loss, **PLAIN).fit(tokens, tags)
    expected = plain_loop(net, batches, lambda net, x, y: loss(net(x), y))
    assert_same_weights(model, expected, atol=1e-6)


def test_an_unknown_argument_is_named_and_the_earlier_fit_stays():
    model = TorchClassifier(Net, **PLAIN).fit(X, Y)
    before = model.predict_proba(X)
    with pytest.raises(TypeError, match=r"'hidden'.*'outputs'"):
        model.set_params(loss=lambda output, target, hidden: output).fit(X, Y)
    np.testing.assert_array_equal(model.predict_proba(X), before)


def test_a_loss_learns_in_a_copy():
    net, loss = seeded(WithHidden, 4, 3), seeded(Centres)
    before, twin = loss.centres.clone(), copy.deepcopy(loss)
    model = TorchClassifier(net, loss=loss, **{**PLAIN, "max_epochs": 2}).fit(X, Y)
    model = pickle.loads(pickle.dumps(model)).partial_fit(X, Y)
    expected = plain_loop(
        net, batches_of(X, Y), lambda net, x, y: twin(net(x), y), also=twin.parameters()
    )
    assert_same_weights(model, expected, atol=1e-6)
    assert_same_weights(model.loss_, twin, atol=1e-6)
    assert torch.equal(loss.centres, before)
    assert loss.centres.grad is None


def test_a_loss_class_is_seeded_searched_saved_and_resumed(tmp_path):
    model = TorchClassifier(WithHidden, loss=Centres, **{**PLAIN, "optimizer": "adam"})
    state = torch.get_rng_state()
    search = GridSearchCV(model, {"loss__pull": [0.5, 2.0]}, cv=2).fit(X, Y)
    best = search.best_estimator_
    assert torch.equal(torch.get_rng_state(), state)
    assert best.loss_.pull == search.best_params_["loss__pull"]
    best.save(tmp_path / "model")
    loaded = skestim.load(tmp_path / "model", trusted=[WithHidden, Centres])
    in_two = clone(best).set_params(device=["cpu", "cpu"]).fit(X, Y)
    for other, atol in [(resumed(best, tmp_path / "runs", X, Y), 0), (loaded, 0), (in_two, 1e-3)]:
        assert_same_weights(other, best, atol)
        assert_same_weights(other.loss_, best.loss_, atol)


def test_a_loss_has_its_own_rate_and_can_be_frozen():
    loss = seeded(Centres)
    for settings in ({"param_groups": {"loss_": {"lr": 0}}}, {"freeze": "loss_.centres"}):
        model = TorchClassifier(WithHidden, loss=loss, **PLAIN, **settings).fit(X, Y)
        assert_same_weights(model.loss_, loss)


def test_loss_settings_reach_functions_and_heads_but_not_instances():
    def huber(output, target, delta=1.0):
        return F.huber_loss(output, target, delta=delta)

    net = built(4, 1)
    model = TorchRegressor(net, loss=huber, **PLAIN).set_params(loss__delta=0.2).fit(X, NUMBERS)
    by_hand = plain_loop(net, batches_of(X, NUMBERS), lambda net, x, y: huber(net(x)[:, 0], y, 0.2))
    assert_same_weights(model, by_hand, atol=1e-6)
    bands = TorchRegressor(loss=heads.Quantile()).set_params(loss__quantiles=[0.2, 0.8])
    assert bands.loss.quantiles == [0.2, 0.8]
    with pytest.raises(ValueError, match="'delta' would be ignored"):
        model.set_params(loss=nn.HuberLoss()).fit(X, NUMBERS)
    with pytest.raises(ValueError, match="no setting 'delta'"):
        model.set_params(loss=nn.MSELoss).fit(X, NUMBERS)


def test_a_loss_that_holds_the_callers_module_is_refused():
    class Penalty(nn.Module):
        def __init__(self, net):
            super().__init__()
            self.net = net

        def forward(self, output, target):
            return scalar(output, target) + self.net.last.weight.norm()

    net = built(4, 3)
    with pytest.raises(ValueError, match="argument named module"):
        clone(TorchClassifier(net, loss=Penalty(net))).fit(X, Y)


def test_one_loss_covers_several_outputs():
    class Two(Net):
        def forward(self, x):
            first, second = super().forward(x).split(1, dim=1)
            return {"a": first, "b": second}

    class Uncertainty(nn.Module):
        def __init__(self):
            super().__init__()
            self.logs = nn.Parameter(torch.zeros(2))

        def forward(self, outputs, target):
            errors = torch.stack([F.mse_loss(outputs[key], target[key]) for key in "ab"])
            return (errors / self.logs.exp() + self.logs).sum()

    net, twin, y = seeded(Two, 4, 2), Uncertainty(), {"a": NUMBERS / 3, "b": X[:, 0] / 3}
    model = TorchRegressor(net, loss=Uncertainty, **PLAIN).fit(X / 4, y)
    expected = plain_loop(
        net,
        batches_of(X / 4, y["a"][:, None], y["b"][:, None]),
        lambda net, x, a, b: twin(net(x), {"a": a, "b": b}),
        also=twin.parameters(),
    )
    assert_same_weights(model, expected, atol=1e-6)
    assert_same_weights(model.loss_, twin, atol=1e-6)
    assert "a_loss" not in model.history_[-1]


class InDict(Net):
    def forward(self, x, labels=None):
        logits = super().forward(x)
        if labels is None:
            return {"logits": logits}
        return {"loss": 2 * scalar(logits, labels), "logits": logits + 9 * F.one_hot(labels, 3)}


class InTuple(Net):
    def forward(self, x, y):
        logits = super().forward(x)
        return (logits,) if y is None else (2 * scalar(logits, y), logits)


class Alone(Net):
    def forward(self, x, target=None):
        logits = super().forward(x)
        return logits if target is None else 2 * scalar(logits, target)


@pytest.mark.parametrize(
    ("kind", "loss"),
    [
        (InDict, "module"),
        (InDict, lambda outputs: outputs["loss"]),
        (InTuple, "module"),
        (Alone, "module"),
    ],
)
def test_a_module_returns_its_own_loss(kind, loss):
    model = TorchClassifier(seeded(kind, 4, 3), loss=loss, **PLAIN).fit(X, Y)
    expected = plain_loop(built(4, 3), batches_of(X, Y), lambda *a: 2 * cross_entropy(*a))
    assert_same_weights(model, expected, atol=1e-6)
    # Labels that the module is shown must not help its metrics.
    wrong = model.evaluate(X, (Y + 1) % 3)
    assert wrong["accuracy"] == np.mean(model.predict(X) == (Y + 1) % 3)


def test_a_returned_loss_that_goes_unused_draws_a_warning():
    class Penalised(Net):
        def forward(self, x):
            return {"logits": super().forward(x), "loss": self.last.weight.norm()}

    with pytest.warns(UserWarning, match='loss="module"'):
        TorchClassifier(Penalised, **PLAIN).fit(X, Y)
    with pytest.raises(ValueError, match="must return its loss"):
        TorchClassifier(Net, loss="module").fit(X, Y)


class Gaussian(Net):
    def forward(self, x):
        mean, spread = super().forward(x).unbind(dim=1)
        return distributions.Normal(mean, F.softplus(spread) + 0.5)


@pytest.mark.parametrize("loss", [None, lambda output, target: -output.log_prob(target).mean()])
def test_a_distribution_is_trained_by_its_likelihood(loss):
    net = seeded(Gaussian, 4, 2)
    model = TorchRegressor(net, loss=loss, **PLAIN).fit(X, NUMBERS)
    expected = plain_loop(net, batches_of(X, NUMBERS), lambda net, x, y: -net(x).log_prob(y).mean())
    assert_same_weights(model, expected, atol=1e-5)
    predicted = expected(torch.tensor(X).float())
    np.testing.assert_allclose(model.predict(X), predicted.mean.detach(), atol=1e-4)
    np.testing.assert_allclose(
        model.predict_outputs(X)["stddev"], predicted.stddev.detach(), atol=1e-4
    )


def test_a_classifier_takes_a_categorical():
    class Categorical(Net):
        def forward(self, x):
            return distributions.Categorical(probs=super().forward(x).softmax(dim=1))

    model = TorchClassifier(seeded(Categorical, 4, 3), **PLAIN).fit(X, Y)
    assert_same_weights(model, plain_loop(built(4, 3), batches_of(X, Y), cross_entropy), atol=1e-5)


def cox(output, target):
    at_risk = target[None, :] >= target[:, None]
    return (output.view(-1).exp() * at_risk).sum(dim=1).log().mean() - output.mean()


@pytest.mark.parametrize(
    "loss",
    [
        lambda output, target: (output[..., 0] - target[..., 0]).square(),
        lambda output, target: (output.squeeze(1) - target.squeeze(1)).square(),
        lambda output, target: (output.squeeze() - target.sum(dim=1)).square(),
        lambda output, target: (output - target).abs().sum(-1) / (1 + target.abs().sum(-1)),
        lambda output, target: (output - target).abs().mean() + output.squeeze().diff().std(),
        lambda output, target: (output - output.T - (target - target.T)).square().mean(),
        lambda output, target: ((target - target.T) * output.view(-1)).mean(),
        lambda output, target: (output.cumsum(0) - target.cumsum(0)).abs().mean(),
    ],
)
def test_a_loss_that_is_written_for_columns_gets_them(loss):
    net = built(4, 1)
    model = TorchRegressor(net, loss=loss, **PLAIN).fit(X / 4, NUMBERS)
    batches = batches_of(X / 4, NUMBERS[:, None])
    expected = plain_loop(net, batches, lambda net, x, y: loss(net(x), y).mean())
    assert_same_weights(model, expected, atol=1e-5)


@pytest.mark.parametrize(
    "loss",
    [
        cox,
        lambda output, target: (target.roll(1, -1) - output.squeeze()).square().mean(),
        lambda output, target: (output - target.flip(-1)[:, None]).square().mean(),
        lambda output, target: (output.squeeze().diff() - target.diff()).square().mean(),
        lambda output, target: torch.stack([output.flatten(), target]).var(dim=0).mean(),
        lambda output, target: output.squeeze().tanh().sum(-1) / target.abs().sum(-1),
        lambda output, target: (output.squeeze() - target).square().mean(),
        lambda output, target: (output - target.unsqueeze(1)).square().mean(),
        lambda output, target: (output[:, 0] - target).square(),
        lambda outputs, target: F.mse_loss(outputs.view(-1), target),
        lambda output, target: F.l1_loss(input=output.squeeze(1), target=target),
        lambda output, target: torch.where(target > 0, 2, 1) * (output[:, 0] - target).abs(),
        lambda output, target: torch.where(target > 0, output[:, 0] - target, 0).square().sum(),
        lambda output, target: -torch.dot(output.flatten().tanh(), target),
        lambda output, target: output[target.argsort()].logcumsumexp(0).sum() - output.sum(),
        lambda output, target: output[:, 0][torch.sort(target)[1]].diff(dim=0).relu().sum(),
        lambda output, target: -(F.softmax(target, -1) * output[:, 0].log_softmax(-1)).sum(),
        lambda output, target: (output[:, 0].cumsum(-1) - target.cumsum(dim=-1)).abs().mean(),
    ],
)
def test_a_loss_that_shapes_its_own_arguments_gets_the_target_as_it_is(loss):
    net = built(4, 1)
    model = TorchRegressor(net, loss=loss, **PLAIN).fit(X / 4, NUMBERS)
    batches = batches_of(X / 4, NUMBERS)
    expected = plain_loop(net, batches, lambda net, x, y: loss(net(x), y).mean())
    assert_same_weights(model, expected, atol=1e-5)
    assert pickle.loads(pickle.dumps(model)).evaluate(X, NUMBERS) == model.evaluate(X, NUMBERS)


@pytest.mark.parametrize("shaped", [lambda output: output, torch.flatten])
def test_a_loss_is_called_once_for_each_batch(shaped):
    sizes = []

    def loss(output, target):
        sizes.append(len(target))
        return (shaped(output) - target).square().mean()

    settings = {**PLAIN, "max_epochs": 1, "batch_size": len(X) - 1, "compile": False}
    TorchRegressor(Net, loss=loss, **settings).fit(X / 4, NUMBERS)
    assert sizes == [len(X) - 1, 1]


def test_a_loss_that_names_outputs_gets_all_and_is_told_so():
    model = TorchClassifier(WithHidden(4, 3), loss=lambda outputs, y: scalar(outputs, y))
    with pytest.raises(TypeError, match="Name it output to get the first alone"):
        model.fit(X, Y)


def test_a_loss_of_one_logit_may_shape_its_own_arguments():
    def hinge(output, target):
        return (1 - (2 * target - 1) * output.view(-1)).relu().mean()

    net = built(4, 1)
    model = TorchClassifier(net, loss=hinge, **PLAIN).fit(X, Y % 2)
    expected = plain_loop(net, batches_of(X, Y % 2), lambda net, x, y: hinge(net(x), y))
    assert_same_weights(model, expected, atol=1e-6)


def test_a_mean_does_not_hide_a_broadcast_and_pairs_of_rows_are_none():
    def ranking(output, target):
        output, target = output.view(-1), target.view(-1)
        return (F.softplus(output - output[:, None]) * (target[:, None] > target)).mean()

    with pytest.raises(ValueError, match=r"\(16, 1\) and \(16,\) broadcast"):
        TorchRegressor(Net, loss=lambda a, b: (a - b.view(-1)).mean(), **PLAIN).fit(X, NUMBERS)
    model = TorchRegressor(Net, loss=ranking, **PLAIN)
    assert model.fit(X, NUMBERS).history_[-1]["loss"] < model.history_[0]["loss"]
    with pytest.warns(UserWarning, match="not a mean over rows"):
        model.set_params(device=["cpu", "cpu"]).fit(X, NUMBERS)


def test_a_teacher_within_a_loss_stays_in_evaluation_mode():
    class Distil(nn.Module):
        def __init__(self):
            super().__init__()
            self.teacher = built(4, 3, seed=1, dropout=0.5, norm=True).eval()

        def forward(self, output, features):
            with torch.no_grad():
                taught = self.teacher(features).softmax(dim=1)
            return F.cross_entropy(output, taught)

    net, loss = built(4, 3), Distil()
    model = TorchClassifier(net, loss=loss, **PLAIN).fit(X, Y)
    expected = plain_loop(net, batches_of(X), lambda net, x: loss(net(x), x))
    assert_same_weights(model, expected, atol=1e-6)


def test_a_penalty_on_slopes_is_validated_too():
    def smooth(output, target, features, module):
        features = features.detach().requires_grad_()
        (slopes,) = torch.autograd.grad(module(features).sum(), features, create_graph=True)
        return scalar(output, target) + slopes.square().mean()

    model = TorchClassifier(Net, loss=smooth, **PLAIN).fit(X, Y, X_val=X, y_val=Y)
    x, y = batches_of(X, Y, size=80)[0]
    expected = smooth(model.module_(x), y, x, model.module_).item()
    assert model.history_[-1]["val_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("kind", "loss", "message"),
    [
        (Net, lambda y_true, y_pred: scalar(y_true, y_pred), "named y_true"),
        (InDict, None, 'loss="module"'),
    ],
)
def test_what_differs_from_a_plain_loop_is_announced(kind, loss, message):
    with pytest.warns(UserWarning, match=message):
        TorchClassifier(kind, loss=loss, **PLAIN).fit(X, Y)
