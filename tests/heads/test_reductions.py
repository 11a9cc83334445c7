"""A loss of torch's, with any weight and reduction, gives the gradients of a plain loop."""

import pickle
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from skestim import BatchedGridSearchCV, TorchClassifier, TorchRegressor
from skestim.hooks import Hook
from tests.plain import PLAIN, batches_of, plain_loop, resumed, seeded
from tests.support import Tagger, assert_same_weights, blobs, built

X, Y = blobs(88)  # The last batch is short.
WEIGHT = torch.tensor([0.2, 1.0, 5.0])
SLOW = PLAIN | {"max_epochs": 4}


class WeightedByMe(nn.CrossEntropyLoss):
    def __init__(self):
        super().__init__(WEIGHT)


ON_CLASSES = {
    "weight": nn.CrossEntropyLoss(WEIGHT),
    "smoothed": nn.CrossEntropyLoss(WEIGHT, label_smoothing=0.2),
    "sum": nn.CrossEntropyLoss(WEIGHT / 20, reduction="sum"),
    "ignored class": nn.CrossEntropyLoss(WEIGHT, ignore_index=1),
    "function": partial(F.cross_entropy, weight=WEIGHT),
    "summing function": partial(F.cross_entropy, weight=WEIGHT / 20, reduction="sum"),
    "subclass": WeightedByMe(),
    "margin": nn.MultiMarginLoss(weight=WEIGHT),
}


@pytest.mark.parametrize("compile", ["auto", False])
@pytest.mark.parametrize("case", ON_CLASSES)
def test_losses_on_classes(case, compile):
    net, loss = built(4, 3), ON_CLASSES[case]
    model = TorchClassifier(net, loss=loss, compile=compile, **SLOW).fit(X, Y, classes=[0, 1, 2])
    expected = plain_loop(net, batches_of(X, Y), lambda m, x, y: loss(m(x), y), epochs=4)
    assert_same_weights(model, expected, atol=1e-5)


def test_a_weighted_likelihood():
    net, loss = nn.Sequential(built(4, 3), nn.LogSoftmax(1)), nn.NLLLoss(WEIGHT)
    expected = plain_loop(net, batches_of(X, Y), lambda m, x, y: loss(m(x), y))
    assert_same_weights(TorchClassifier(net, loss=loss, **PLAIN).fit(X, Y), expected, atol=1e-5)


@pytest.mark.parametrize("case", ["weight", "sum"])
def test_accumulated_batches_are_one_batch(case):
    net, loss = built(4, 3), ON_CLASSES[case]
    model = TorchClassifier(net, loss=loss, **PLAIN | {"batch_size": 8, "accumulate_steps": 2})
    expected = plain_loop(net, batches_of(X, Y), lambda m, x, y: loss(m(x), y))
    assert_same_weights(model.fit(X, Y), expected, atol=1e-5)


@pytest.mark.parametrize("loss", [nn.MSELoss, nn.L1Loss, nn.HuberLoss])
@pytest.mark.parametrize("n_targets", [1, 3])
def test_summed_losses_on_numbers(loss, n_targets):
    net, loss, y = seeded(nn.Linear, 4, n_targets), loss(reduction="sum"), X[:, :n_targets] / 9
    model = TorchRegressor(net, loss=loss, scale_target=False, **PLAIN).fit(X / 9, y)
    expected = plain_loop(net, batches_of(X / 9, y), lambda m, x, y: loss(m(x), y))
    assert_same_weights(model, expected, atol=1e-5)


def test_a_divergence_by_the_batch():
    net = nn.Sequential(built(4, 3), nn.LogSoftmax(1))
    loss, shares = nn.KLDivLoss(reduction="batchmean"), 0.1 + 0.7 * np.eye(3)[Y]
    model = TorchRegressor(net, loss=loss, scale_target=False, **PLAIN).fit(X, shares)
    expected = plain_loop(net, batches_of(X, shares), lambda m, x, y: loss(m(x), y))
    assert_same_weights(model, expected, atol=1e-5)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_weights_of_several_labels(reduction):
    net, y = seeded(nn.Linear, 4, 3), np.float32(X[:, :3] > 1)
    loss = nn.BCEWithLogitsLoss(WEIGHT / 9, pos_weight=WEIGHT.flip(0), reduction=reduction)
    expected = plain_loop(net, batches_of(X, y), lambda m, x, y: loss(m(x), y))
    model = TorchClassifier(net, loss=loss, **PLAIN).fit(X, y.astype(int))
    assert_same_weights(model, expected, atol=1e-5)


@pytest.mark.parametrize("arguments", [{}, {"weight": WEIGHT}, {"reduction": "sum"}])
def test_padded_labels(arguments):
    rng = np.random.default_rng(0)
    ids = rng.integers(0, 9, (40, 6))
    tags = np.where(np.arange(6) < rng.integers(1, 7, (40, 1)), ids % 3, -100)
    net, loss = seeded(Tagger, 9, 3), nn.CrossEntropyLoss(**arguments)
    expected = plain_loop(net, batches_of(ids, tags), lambda m, x, y: loss(m(x).mT, y))
    assert_same_weights(TorchClassifier(net, loss=loss, **PLAIN).fit(ids, tags), expected, 1e-5)


@pytest.mark.parametrize(("case", "divisor"), [("weight", 1), ("sum", len(X))])
def test_the_reported_loss_is_torchs_on_all_rows(case, divisor):
    loss = ON_CLASSES[case]
    model = TorchClassifier(built(4, 3), loss=loss, **PLAIN | {"lr": 0}).fit(X, Y, X_val=X, y_val=Y)
    x, y = batches_of(X, Y, size=len(X))[0]
    expected = pytest.approx(loss(model.module_(x), y).item() / divisor, rel=1e-5)
    reported = [model.history_[-1][name] for name in ("loss", "val_loss")]
    assert [*reported, model.evaluate(X, Y)["loss"]] == [expected] * 3


def test_a_stack_and_a_resumed_fit_weigh_as_a_plain_fit_does(tmp_path):
    model = TorchClassifier(built(4, 3), loss=ON_CLASSES["weight"], **PLAIN | {"max_epochs": 8})
    assert_same_weights(resumed(model, tmp_path, X, Y), model.fit(X, Y), atol=1e-6)
    folds = [(np.arange(88), np.arange(88))] * 2
    search = BatchedGridSearchCV(model, {"lr": [0.05, 0.1]}, cv=folds, scoring="neg_log_loss")
    assert search.fit(X, Y).stacks_ == [{"n_fits": 4, "note": "stacked"}]
    expected = -model.evaluate(X, Y, metrics="log_loss")["log_loss"]
    assert search.cv_results_["mean_test_score"][0] == pytest.approx(expected, rel=1e-4)


def test_weights_for_other_classes_are_refused():
    with pytest.raises(ValueError, match="3 weights, and there are 2 classes"):
        TorchClassifier(built(4, 3), loss=ON_CLASSES["weight"]).fit(X, Y % 2)


class RootMeanSquare(nn.MSELoss):
    def forward(self, output, target):
        return super().forward(output, target).sqrt()


def wrapped(output, target, reduction="mean"):
    return F.cross_entropy(output, target, WEIGHT, reduction=reduction)


class Holds(Hook):
    def __init__(self, loss):
        self.loss = loss


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("is_held", [False, True])
def test_a_loss_of_the_users_keeps_a_reduction_that_is_no_mean_of_rows(reduction, is_held):
    net, loss, y = seeded(nn.Linear, 4, 1), RootMeanSquare(reduction=reduction), X[:, :1]
    hooks = Holds(loss) if is_held else None
    model = TorchRegressor(net, loss=loss, scale_target=False, hooks=hooks, **PLAIN).fit(X, y)
    expected = plain_loop(net, batches_of(X, y), lambda m, x, y: loss(m(x), y), epochs=4)
    assert_same_weights(pickle.loads(pickle.dumps(model)).partial_fit(X, y), expected, atol=1e-5)


def test_a_function_that_wraps_a_weighted_loss():
    net = built(4, 3)
    expected = plain_loop(net, batches_of(X, Y), lambda m, x, y: wrapped(m(x), y))
    model = TorchClassifier(net, loss=wrapped, **PLAIN)
    assert_same_weights(model.fit(X, Y), expected, atol=1e-5)
    with pytest.raises(ValueError, match=r'sample_weight cannot apply.*reduction="none"'):
        model.fit(X, Y, np.full(len(X), 2.0))
    model.set_params(loss=partial(wrapped, reduction="none"))
    by_row = plain_loop(net, batches_of(X, Y), lambda m, x, y: wrapped(m(x), y, "none").mean())
    assert_same_weights(model.fit(X, Y, np.full(len(X), 2.0)), by_row, atol=1e-5)


class SkipsLastClass(nn.Module):
    reduction = "mean"

    def forward(self, output, target):
        return F.cross_entropy(output, target, ignore_index=2, reduction=self.reduction)


@pytest.mark.parametrize("loss", [wrapped, SkipsLastClass()])
def test_a_first_batch_that_looks_like_a_mean_of_rows_decides_nothing(loss):
    first = np.flatnonzero(Y == 1)[:16]  # This class has a weight of one.
    order = [*first, *np.setdiff1d(np.arange(len(X)), first)]
    net, x, y = built(4, 3), X[order], Y[order]
    expected = plain_loop(net, batches_of(x, y), lambda m, x, y: loss(m(x), y))
    model = TorchClassifier(net, loss=loss, **PLAIN)
    assert_same_weights(model.fit(x, y), expected, atol=1e-5)
    with pytest.raises(ValueError, match="sample_weight cannot apply"):
        model.fit(x, y, np.ones(len(x)))


class WarmedUp(nn.CrossEntropyLoss):
    """A sum over the rows, and a penalty on the batch that starts at zero."""

    def __init__(self):
        super().__init__(reduction="sum")
        self.n_calls = 0

    def forward(self, output, target):
        self.n_calls += 1
        return super().forward(output, target) + (self.n_calls > 3) * output.square().mean()


def test_a_sum_of_the_users_is_called_as_it_is():
    net, loss = built(4, 3), WarmedUp()
    model = TorchClassifier(net, loss=loss, **PLAIN).fit(X / 9, Y)
    expected = plain_loop(net, batches_of(X / 9, Y), lambda m, x, y: loss(m(x), y))
    assert_same_weights(model, expected, atol=1e-5)


@pytest.mark.parametrize("weights", [None, np.ones(len(X))])
def test_a_sum_of_the_users_is_accumulated_and_reported_as_torchs_is(weights):
    def summed(output, target, reduction="sum"):
        return F.cross_entropy(output, target, reduction=reduction)

    settings = PLAIN | {"batch_size": 8, "accumulate_steps": 2}
    own, torchs = (
        TorchClassifier(built(4, 3), loss=loss, **settings).fit(X / 9, Y, weights)
        for loss in (summed, nn.CrossEntropyLoss(reduction="sum"))
    )
    assert_same_weights(own, torchs, atol=1e-5)
    assert own.history_[-1] == pytest.approx(torchs.history_[-1], rel=1e-4)
    assert own.evaluate(X, Y) == pytest.approx(torchs.evaluate(X, Y), rel=1e-4)


@pytest.mark.parametrize("weight", [None, WEIGHT])
def test_ignoring_the_last_class_needs_the_classes_and_says_so(weight):
    with pytest.raises(ValueError, match="ignore_index is the last"):
        TorchClassifier(built(4, 3), loss=nn.CrossEntropyLoss(weight, ignore_index=2)).fit(X, Y)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_root_of_the_mean_is_not_trained_as_another_loss_to_take_weights(reduction):
    model = TorchRegressor(nn.Linear(4, 1), loss=RootMeanSquare(reduction=reduction), **PLAIN)
    with pytest.raises(ValueError, match="sample_weight cannot apply"):
        model.fit(X, X[:, 0], np.ones(len(X)))
    rows = [X[: 2 + index % 3] for index in range(20)]
    with pytest.raises(ValueError, match="padding of labels"):
        model.fit(rows, [row[:, 0] for row in rows])


def test_a_wrapped_loss_gets_padded_labels_as_in_a_plain_loop():
    rng = np.random.default_rng(0)
    ids = rng.integers(0, 9, (40, 6))
    tags = np.where(np.arange(6) < rng.integers(1, 7, (40, 1)), ids % 3, -100)

    def loss(output, target, reduction="mean"):
        return wrapped(output.mT, target, reduction)

    net = seeded(Tagger, 9, 3)
    expected = plain_loop(net, batches_of(ids, tags), lambda m, x, y: loss(m(x), y))
    assert_same_weights(TorchClassifier(net, loss=loss, **PLAIN).fit(ids, tags), expected, 1e-5)


class Doubled(nn.MSELoss):
    def __init__(self, *, learns):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(2.0), requires_grad=learns)

    def forward(self, output, target):
        return super().forward(output * self.scale, target)


@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize("is_held", [False, True])
def test_a_mean_of_rows_takes_weights_whenever_they_come(learns, is_held):
    loss, y, weights = Doubled(learns=learns), X[:, 0], np.arange(len(X)) % 3
    hooks = Holds(loss) if is_held else None
    model = TorchRegressor(nn.Linear(4, 1), loss=loss, scale_target=False, hooks=hooks, **PLAIN)
    model.fit(X / 9, y)
    for fitted in (pickle.loads(pickle.dumps(model)), model):
        errors = (fitted.predict(X / 9) * fitted.loss_.scale.item() - y) ** 2
        for given in (None, weights, None):
            reported = fitted.evaluate(X / 9, y, sample_weight=given)["loss"]
            assert reported == pytest.approx(np.average(errors, weights=given), rel=1e-4)
    assert loss.reduction == "mean"


def test_a_loss_that_learns_is_summed_in_every_call():
    class Scaled(nn.MSELoss):
        def __init__(self):
            super().__init__(reduction="sum")
            self.scale = nn.Parameter(torch.ones(()))

        def forward(self, output, target):
            return super().forward(output * self.scale, target)

    net, loss, y = seeded(nn.Linear, 4, 1), Scaled(), X[:, :1] / 9
    model = TorchRegressor(net, loss=loss, scale_target=False, **PLAIN).fit(X / 9, y)
    model.partial_fit(X / 9, y)
    batches, also = batches_of(X / 9, y), [loss.scale]
    expected = plain_loop(net, batches, lambda m, x, y: loss(m(x), y), also=also, epochs=4)
    assert_same_weights(model, expected, atol=1e-5)


@pytest.mark.parametrize("function", [F.l1_loss, F.mse_loss])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_weights_of_values(function, reduction):
    def loss(output, target):
        return function(output, target, weight=WEIGHT.expand_as(output) / 9, reduction=reduction)

    net, y = seeded(nn.Linear, 4, 3), X[:, :3]
    model = TorchRegressor(net, loss=loss, scale_target=False, **SLOW).fit(X / 9, y)
    expected = plain_loop(net, batches_of(X / 9, y), lambda m, x, y: loss(m(x), y), epochs=4)
    assert_same_weights(model, expected, atol=1e-5)
    assert model.step_report_ == "replayed"


def test_a_loss_that_keeps_its_last_value_takes_weights_later():
    class Logged(nn.MSELoss):
        def forward(self, output, target):
            self.last = super().forward(output, target)
            return self.last

    y, weights = X[:, 0], np.arange(len(X)) % 3
    model = TorchRegressor(nn.Linear(4, 1), loss=Logged(), scale_target=False, **PLAIN)
    model.fit(X / 9, y, X_val=X / 9, y_val=y, sample_weight_val=weights)
    expected = np.average((model.predict(X / 9) - y) ** 2, weights=weights)
    assert model.history_[-1]["val_loss"] == pytest.approx(expected, rel=1e-4)


def test_a_step_of_the_users_reports_a_sum_over_the_number_of_rows():
    def step(module, features, optimizer, loss_fn):
        optimizer.zero_grad()
        (loss := loss_fn(module(features))).backward()
        optimizer.step()
        return loss

    own, built_in = (
        TorchClassifier(built(4, 3), loss=ON_CLASSES["sum"], train_step=each, **PLAIN).fit(X, Y)
        for each in (step, None)
    )
    assert own.history_[-1] == pytest.approx(built_in.history_[-1], rel=1e-4)
