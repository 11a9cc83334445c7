import numpy as np
import pytest
import torch
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn
from torch.nn import functional as F

from skestim import TorchClassifier, TorchRegressor, find_lr
from tests.plain import PLAIN, batches_of, seeded
from tests.support import Net, blobs, plane


def test_the_losses_are_those_of_a_plain_loop_with_rising_rates():
    (X, y), module = plane(64), seeded(nn.Linear, 4, 1)
    model = TorchRegressor(module, scale_target=False, **PLAIN)
    result = find_lr(model, X, y, min_lr=1e-4, max_lr=100, steps=40)
    np.testing.assert_allclose(result.lrs_, np.geomspace(1e-4, 100, 40)[: len(result.lrs_)])
    assert 25 < len(result.lrs_) < 40  # It has diverged.
    for lr, loss, (x, target) in zip(
        result.lrs_, result.losses_, batches_of(X, y) * 10, strict=False
    ):
        expected = F.mse_loss(module(x)[:, 0], target)
        assert loss == pytest.approx(expected.item(), rel=1e-2, abs=1e-4)
        module.zero_grad()
        expected.backward()
        torch.optim.SGD(module.parameters(), lr).step()
    assert 0.01 < result.suggestion_ < 1  # Gradient descent diverges above about 1.


@pytest.mark.parametrize("module", [None, Net])
def test_it_changes_nothing_and_suggests_a_rate_that_trains(module, tmp_path):
    X, y = blobs(600)
    model = TorchClassifier(module, max_epochs=3, model_dir=tmp_path, random_state=0)
    pipeline, before = make_pipeline(StandardScaler(), model), model.get_params()
    state = torch.get_rng_state()
    result = find_lr(pipeline, X, y)
    assert (model.get_params(), list(tmp_path.iterdir())) == (before, [])
    assert torch.equal(torch.get_rng_state(), state)
    assert not hasattr(model, "module_")
    model.set_params(lr=result.suggestion_)
    assert pipeline.fit(X, y).score(X, y) > 0.95


def test_the_plot_marks_the_suggestion():
    pytest.importorskip("matplotlib").use("agg")
    result = find_lr(TorchClassifier(Net, random_state=0), *blobs(), steps=30)
    ax = result.plot()
    assert ax.get_xscale() == "log"
    assert ax.lines[-1].get_xdata()[0] == result.suggestion_


def test_other_estimators_are_refused():
    with pytest.raises(TypeError, match="StandardScaler"):
        find_lr(StandardScaler(), *blobs())
