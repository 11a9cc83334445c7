"""Digits that float32 does not have, on a GPU with float64 and on one without."""

import numpy as np
import pytest
import torch
from sklearn.metrics import mean_absolute_error, r2_score

from skestim import Estimator, TorchClassifier, TorchRegressor, array_input_fn, heads, nn
from tests import simulator
from tests.support import GPU, Net, blobs, gpu_has_float64, plane

pytestmark = pytest.mark.gpu

X, Y = plane(256)
SETTINGS = {"max_epochs": 8, "batch_size": 32, "optimizer": "sgd", "random_state": 0}
needs_a_gpu_without_float64 = pytest.mark.skipif(
    simulator.kind() != "mps" and not torch.mps.is_available(), reason="needs a GPU like MPS"
)


def device_of(model):
    return next(model.module_.parameters()).device.type


@pytest.mark.parametrize(("offset", "unit"), [(1e9, 1), (0, 1e60), (1.7e12, 1e3)])
@pytest.mark.parametrize("loss", ["mse", "quantile"])
def test_targets_keep_their_digits(offset, unit, loss):
    y = offset + unit * Y
    on_gpu, on_cpu = (
        TorchRegressor(Net, loss=loss, metrics=["mae"], device=device, **SETTINGS).fit(X, y)
        if loss == "mse"
        else TorchRegressor(Net, loss=heads.Quantile(0.5), device=device, **SETTINGS).fit(X, y)
        for device in (GPU, "cpu")
    )
    predictions = on_gpu.predict(X)
    assert predictions.dtype == np.float64
    np.testing.assert_allclose(predictions, on_cpu.predict(X), rtol=0, atol=1e-3 * unit)
    assert on_gpu.history_[-1] == pytest.approx(on_cpu.history_[-1], rel=1e-3)
    if loss == "mse":
        assert on_gpu.score(X, y) == pytest.approx(r2_score(y, predictions), abs=1e-6)
        assert on_gpu.score(X, y) > 0.95


@pytest.mark.parametrize("loss", ["mse", torch.nn.HuberLoss()])
@pytest.mark.parametrize("end", [torch.nn.Identity(), torch.nn.Softplus()])
def test_targets_are_scaled_as_on_the_cpu(loss, end):
    def module():
        return torch.nn.Sequential(Net(4, 1), end)

    y, settings = 3e5 + 2e4 * Y, {**SETTINGS, "optimizer": "adamw", "lr": 0.05}
    fits = [TorchRegressor(module, loss=loss, device=d, **settings).fit(X, y) for d in (GPU, "cpu")]
    np.testing.assert_allclose(*(model.predict(X) for model in fits), rtol=1e-3)
    assert fits[0].score(X, y) > 0.5


def test_targets_of_a_stream_and_of_sequences_keep_their_digits():
    steps = [X[start : start + 1 + start % 3] for start in range(200)]
    targets = [1e9 + rows.sum(axis=1) for rows in steps]
    batches = [(X[start : start + 32], 1e9 + Y[start : start + 32]) for start in range(0, 256, 32)]
    for data, true in [(array_input_fn(steps, targets), targets), (lambda: batches, [1e9 + Y])]:
        core = Estimator(Net, heads.Regression(scale=True), device=GPU, lr=0.03, random_state=0)
        results = core.train(data, epochs=10).evaluate(data, metrics="mae")
        predicted = np.hstack([np.hstack(batch["predictions"]) for batch in core.predict(data)])
        assert results["r2"] > 0.9
        assert results["mae"] == pytest.approx(
            mean_absolute_error(np.hstack(true), predicted), 1e-3
        )


def test_features_labels_and_weights_may_come_in_float64():
    data = [torch.tensor(X), torch.tensor(X[:, :2] > 0).double(), torch.tensor(X[:, 0] ** 2)]
    fits = [TorchClassifier(Net, device=device, **SETTINGS).fit(*data) for device in (GPU, "cpu")]
    np.testing.assert_allclose(*(model.predict_proba(X[:5]) for model in fits), atol=1e-4)
    assert fits[0].score(*data) == pytest.approx(fits[1].score(*data), abs=0.02)


IN_FLOAT64 = [
    {"module": Net, "precision": "float64"},
    {"module": Net(4, 1).double()},
    {"module": lambda: torch.nn.Sequential(Net(4, 1)).double(), "input_dtypes": torch.float64},
]


@needs_a_gpu_without_float64
@pytest.mark.parametrize("arguments", IN_FLOAT64)
def test_a_model_in_float64_goes_to_the_cpu_or_is_told_why_it_cannot_stay(arguments):
    model = TorchRegressor(**arguments, **SETTINGS).fit(X, Y)
    assert device_of(model) == "cpu"
    with pytest.raises(ValueError, match=r'has no float64. Set device="cpu"'):
        model.set_params(device=GPU).predict(X)
    with pytest.raises(ValueError, match=r'has no float64. Set device="cpu"'):
        model.fit(X, Y)


def test_auto_takes_the_gpu_unless_it_is_a_laptops_and_the_network_is_small():
    features, y = blobs(16)
    images = np.zeros((16, 3, 32, 32), np.float32)
    small = TorchClassifier(Net, max_epochs=1).fit(features, y)
    assert device_of(small) == (GPU if gpu_has_float64() else "cpu")
    small.predict(features)
    assert device_of(small) == (GPU if gpu_has_float64() else "cpu")
    wide = TorchClassifier(nn.MLP, module_params={"hidden": (2048, 2048)}, max_epochs=1)
    assert device_of(wide.fit(features, y)) == GPU
    assert device_of(TorchClassifier(nn.ImageCNN, max_epochs=1).fit(images, y)) == GPU
