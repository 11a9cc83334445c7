import numpy as np
import pytest
import torch

from skestim import BatchedGridSearchCV, TorchRegressor
from skestim.tabular.muon import Muon
from tests.support import assert_same_weights, plane

TINY = {"module_params": {"n_members": 2, "hidden": 4}, "max_epochs": 6, "random_state": 0}


@pytest.mark.parametrize("shape", [(6, 10), (10, 6), (6, 40), (40, 6)])
def test_each_matrix_of_a_stack_moves_as_under_torchs_muon(shape):
    torch.manual_seed(0)
    ours = torch.nn.Parameter(torch.randn(3, *shape))
    theirs = [torch.nn.Parameter(matrix.clone()) for matrix in ours.detach()]
    optimizer = Muon([ours], lr=0.1, weight_decay=0.3)
    # Our steps are half as long again, with the same decay.
    reference = torch.optim.Muon(
        theirs, 0.15, 0.2, momentum=0.9, ns_steps=3, adjust_lr_fn="match_rms_adamw"
    )
    for _ in range(4):
        ours.grad = torch.randn_like(ours)
        for matrix, gradient in zip(theirs, ours.grad, strict=True):
            matrix.grad = gradient.clone()
        optimizer.step()
        reference.step()
    torch.testing.assert_close(ours, torch.stack(theirs), atol=0.01, rtol=0)  # It uses bfloat16.


def test_a_skipped_step_leaves_no_trace():
    weight, state = torch.nn.Parameter(torch.ones(2, 3, 3)), {}
    weight.grad = torch.full_like(weight, torch.inf)
    group = {"params": [weight], "weight_decay": 0.1}
    Muon.kernel(group, [state], torch.tensor(0.1))(torch.ones(1))
    assert (weight == 1).all()
    assert not state["momentum_buffer"].any()


def test_a_replay_gives_the_plain_loops_weights():
    X, y = plane()
    replayed = TorchRegressor(**TINY).fit(X, y)
    assert replayed.step_report_ == "replayed"
    assert_same_weights(replayed, TorchRegressor(**TINY, compile=False).fit(X, y))


def test_options_of_adamw_choose_adamw_for_all_weights():
    X, y = plane()
    adamw = TorchRegressor(**TINY, optimizer="adamw").fit(X, y)
    assert_same_weights(TorchRegressor(**TINY, optimizer_params={"eps": 1e-8}).fit(X, y), adamw)
    assert not np.allclose(TorchRegressor(**TINY).fit(X, y).predict(X), adamw.predict(X))


def test_a_stack_gives_each_fits_own_result():
    X, y = plane()
    model = TorchRegressor(**TINY, batch_size=8, precision="float64")
    search = BatchedGridSearchCV(
        model, {"lr": [0.01, 0.02, 0.03, 0.04]}, cv=[(np.arange(80), np.arange(80, 100))]
    )
    scores = search.fit(X, y).cv_results_["mean_test_score"]
    assert search.stacks_ == [{"n_fits": 4, "note": "stacked"}]
    for lr, score in zip([0.01, 0.02, 0.03, 0.04], scores, strict=True):
        alone = model.set_params(lr=lr).fit(X[:80], y[:80]).score(X[80:100], y[80:100])
        assert score == pytest.approx(alone, abs=1e-6)
