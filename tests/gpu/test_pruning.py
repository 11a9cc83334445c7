import pytest

from skestim import TorchClassifier
from skestim.hooks import OptunaPruning
from tests.support import GPU, Net, assert_same_weights, blobs

optuna = pytest.importorskip("optuna")
pytestmark = pytest.mark.gpu


def fitted(pruner=None):
    study = optuna.create_study(pruner=pruner)
    hook = pruner and OptunaPruning(study.ask())
    model = TorchClassifier(
        Net, hooks=hook, max_epochs=6, early_stopping=True, device=GPU, random_state=0
    )
    return model.fit(*blobs()), study


def test_a_watched_fit_is_the_same_fit():
    (model, study), (plain, _) = fitted(optuna.pruners.NopPruner()), fitted()
    assert_same_weights(model, plain)
    assert model.step_report_ == plain.step_report_
    losses = [row["val_loss"] for row in plain.history_]
    assert list(study.trials[0].intermediate_values.values()) == losses


def test_the_device_trains_on_after_a_pruned_fit():
    before, _ = fitted()
    with pytest.raises(optuna.TrialPruned):
        fitted(optuna.pruners.ThresholdPruner(upper=0.0, n_warmup_steps=4))
    assert_same_weights(fitted()[0], before)
