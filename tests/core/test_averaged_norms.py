"""Averaged weights come with running statistics that were measured with them."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.swa_utils import update_bn

from skestim import Estimator, TorchClassifier, heads
from skestim.hooks import Hook

X = np.random.default_rng(0).normal(500, 40, (640, 3)).astype(np.float32)
Y = (X[:, 0] > 500).astype(int)
SETTINGS = {"average_decay": 0.99, "batch_size": 32, "max_epochs": 5, "random_state": 0}


def normed():
    layers = [nn.BatchNorm1d(3), nn.Linear(3, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2)]
    return nn.Sequential(*layers)


def assert_statistics_fit(module, rows=X, tolerance=0.1, batch_size=32):
    update_bn(torch.tensor(rows).split(batch_size), fresh := copy.deepcopy(module))
    for layer, expected in [(module[0], fresh[0]), (module[2], fresh[2])]:
        errors = (layer.running_mean - expected.running_mean) / expected.running_var.sqrt()
        assert errors.abs().max() < tolerance
        torch.testing.assert_close(layer.running_var, expected.running_var, rtol=0.25, atol=0)
        assert layer.momentum == 0.1


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"average_decay": 0.9999},
        {"early_stopping": True},
        {"lr": 0.1, "schedule": "constant"},
        {"max_epochs": 2, "batch_size": 16},
    ],
)
def test_statistics_are_those_that_torch_measures(arguments):
    model = TorchClassifier(normed, **SETTINGS | arguments).fit(X, Y)
    assert_statistics_fit(model.module_, batch_size=model.batch_size)


def test_they_are_of_the_batches_as_they_are_trained_on():
    model = TorchClassifier(normed, batch_transform=lambda x, y: (x + 300, y), **SETTINGS)
    assert_statistics_fit(model.fit(X, Y).module_, X + 300)


def test_a_stream_is_read_only_once():
    batches = iter([(X[i : i + 32], Y[i : i + 32]) for i in range(0, 640, 32)])
    core = Estimator(normed, heads.Classification(2), average_decay=0.99)
    assert_statistics_fit(core.train(lambda: batches, epochs=1).module_)


def test_a_few_last_rows_do_not_decide_them():
    class Stop(Hook):
        def on_batch_end(self, run):
            if run.global_step == 161:
                run.stop()

    settings = SETTINGS | {"batch_size": 8, "lr": 1e-4}
    model = TorchClassifier(normed, hooks=Stop(), **settings).fit(X, Y)
    assert_statistics_fit(model.module_, tolerance=0.2, batch_size=8)
    odd = np.argsort(X[:, 0])[-8:]
    assert model.partial_fit(X[odd], Y[odd]).module_[0].running_mean[0] < 525 < X[odd, 0].min() - 50


def test_a_frozen_norm_keeps_its_own():
    (module := normed())[0].running_mean.fill_(123)
    model = TorchClassifier(module, freeze="0", **SETTINGS).fit(X, Y)
    assert model.module_[0].running_mean.tolist() == [123] * 3
