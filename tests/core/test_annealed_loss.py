"""Early stopping compares weights by one and the same loss, also while that is annealed."""

import numpy as np
import pytest
import torch
from torch import nn

from skestim import TorchRegressor
from skestim.hooks import Hook
from tests.plain import PLAIN
from tests.support import Echo, assert_same_weights

X, Y = np.zeros((32, 1)), np.ones(32)
SETTINGS = PLAIN | {"scale_target": False, "max_epochs": 12, "early_stopping": True}


class Penalised(nn.Module):
    """The squared error, and a term that no weights can lower."""

    def __init__(self):
        super().__init__()
        self.beta = 0.0

    def forward(self, output, target):
        return (output - target).square() + self.beta


class Anneal(Hook):
    def __init__(self, loss, rate):
        self.loss, self.rate = loss, rate

    def on_epoch_begin(self, run):
        self.loss.beta = self.rate * run.epoch


def by_attribute(rate):
    return {"module": Echo, "loss": (loss := Penalised()), "hooks": Anneal(loss, rate)}


def by_closure(rate):
    state = {"beta": 0.0}

    def anneal(run):
        state["beta"] += rate

    return {
        "module": Echo,
        "loss": lambda output, target: (output - target).square() + state["beta"],
        "hooks": anneal,
    }


def by_buffer(rate):
    (module := Echo()).register_buffer("beta", torch.zeros(()))
    return {
        "module": module,
        "loss": lambda output, target, module: (output - target).square() + module.beta,
        "hooks": lambda run: run.module.beta.add_(rate),
    }


def by_frozen_parameter(rate):
    (module := Echo()).beta = nn.Parameter(torch.zeros(()), requires_grad=False)
    return by_buffer(rate) | {"module": module}


def fitted(arguments, y_val):
    model = TorchRegressor(**SETTINGS | arguments, patience=3)
    return model.fit(X, Y, X_val=X, y_val=y_val * Y)


@pytest.mark.parametrize("annealing", [by_attribute, by_closure, by_buffer, by_frozen_parameter])
@pytest.mark.parametrize("rate", [1.0, -1.0])
@pytest.mark.parametrize(("y_val", "best_epoch"), [(1.0, 12), (0.57, 4)])
def test_the_fit_stops_where_it_would_with_no_annealing(annealing, rate, y_val, best_epoch):
    # After n epochs the bias is 1 - 0.81 ** n, which is 0.57 for n = 4.
    model, expected = fitted(annealing(rate), y_val), fitted({"module": Echo}, y_val)
    assert model.best_epoch_ == expected.best_epoch_ == best_epoch
    assert len(model.history_) == len(expected.history_)
    assert_same_weights({"bias": model.module_.bias}, {"bias": expected.module_.bias}, atol=1e-6)


@pytest.mark.parametrize("loss", ["mse", lambda output, target: (output - target).square()])
def test_a_buffer_that_changes_the_predictions_belongs_to_the_weights(loss):
    class Drifting(Echo):
        def __init__(self):
            super().__init__()
            self.register_buffer("offset", torch.zeros(()))

        def forward(self, x):
            return super().forward(x) + self.offset

    def drift(run):
        run.module.offset.fill_(5.0 * run.epoch**2)

    model = fitted({"module": Drifting, "loss": loss, "hooks": drift}, 1.0)
    assert (model.best_epoch_, len(model.history_)) == (1, 4)
