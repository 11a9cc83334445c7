"""Datasets, losses, transforms and steps of the user's give on a GPU what they give on the CPU."""

import numpy as np
import pytest
import torch
from sklearn.base import clone
from torch.utils.data import TensorDataset

from skestim import TorchClassifier, TorchRegressor, TorchTransformer
from skestim.hooks import Hook
from tests.compat.test_transformer import Autoencoder
from tests.core.test_own_step import adversarial, mixup
from tests.heads.test_any_loss import Centres, InDict, WithHidden, scalar
from tests.plain import PLAIN
from tests.support import GPU, Net, assert_same_weights, blobs

pytestmark = pytest.mark.gpu

X, Y = blobs(96)
PRICES = 1000 * X[:, 0] + 5e4
FLOATS = torch.tensor(X).float()


class Halve(Hook):
    def on_gradients(self, run):
        assert run.batch[0].device == run.module.last.bias.grad.device
        run.module.last.bias.grad /= 2

    def on_epoch_end(self, run):
        run.optimizer.param_groups[0]["lr"] /= 2


def mirror(features, labels):
    return -features, 1e5 - labels


@pytest.mark.parametrize(
    ("model", "data"),
    [
        (TorchClassifier(Net), (TensorDataset(FLOATS, torch.tensor(Y)),)),
        (TorchClassifier(Net, class_weight="balanced"), (TensorDataset(FLOATS), Y)),
        (TorchRegressor(Net), (TensorDataset(FLOATS, torch.tensor(PRICES)),)),
        (TorchRegressor(Net, batch_transform=mirror, metrics="mae"), (X, PRICES)),
        (TorchClassifier(Net, batch_transform=mixup, class_weight={0: 2}), (X, Y)),
        (TorchClassifier(Net, batch_transform=mixup, metrics="accuracy"), (X, Y)),
        (TorchClassifier(Net, loss=scalar), (X, Y)),
        (TorchClassifier(InDict, loss="module"), (X, Y)),
        (TorchClassifier(WithHidden, loss=Centres), (X, Y)),
        (TorchClassifier(Net, train_step=adversarial, metrics="accuracy"), (X, Y)),
        (TorchClassifier(Net, hooks=Halve()), (X, Y)),
        (TorchTransformer(Autoencoder), (X,)),
    ],
)
def test_a_fit_is_that_of_the_cpu(model, data):
    settings = {**PLAIN, "lr": 0.01, "max_epochs": 5, "early_stopping": True}
    on_cpu, on_gpu = (
        clone(model).set_params(**settings, device=d).fit(*data) for d in ("cpu", GPU)
    )
    assert_same_weights(on_gpu, on_cpu, atol=1e-3)
    assert on_gpu.history_[-1] == pytest.approx(on_cpu.history_[-1], rel=1e-3, abs=1e-4)
    assert on_gpu.score(*data) == pytest.approx(on_cpu.score(*data), abs=1e-3)


def test_samples_are_drawn_on_the_device():
    model = TorchRegressor(Net, module_params={"dropout": 0.5}, device=GPU).initialize(X)
    samples = model.predict_samples(X[:4], 400, random_state=0)
    np.testing.assert_allclose(samples.mean(axis=0), model.predict(X[:4]), atol=0.15)
