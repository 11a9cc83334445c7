"""partial_fit, warm starts and early stopping."""

import numpy as np
import pytest

from skestim import TorchClassifier, TorchRegressor, metrics
from tests.support import Echo, Net, assert_same_weights, blobs, plane, weights_differ, weights_of

SETTINGS = {"module_params": {"dropout": 0.2}, "random_state": 0}


def test_partial_fits_add_up_to_a_fit_with_a_constant_rate():
    X, y = plane()
    whole = TorchRegressor(Net, max_epochs=3, schedule="constant", **SETTINGS).fit(X, y)
    parts = TorchRegressor(Net, **SETTINGS)
    for _ in range(3):
        parts.partial_fit(X, y)
    assert_same_weights(parts, whole)
    assert parts.history_ == whole.history_


def test_a_warm_fit_goes_on_with_a_new_schedule():
    X, y = plane()
    model = TorchRegressor(Net, max_epochs=3, warm_start=True, **SETTINGS).fit(X, y).fit(X, y)
    rates, losses = ([row[name] for row in model.history_] for name in ("lr", "loss"))
    assert rates[:3] == rates[3:]
    assert rates[0] > rates[2]
    assert losses[3] < losses[0]


def test_classes_can_be_named_in_advance():
    X, y = blobs()
    model = TorchClassifier(Net).partial_fit(X[y == 0], y[y == 0], classes=[2, 0, 1])
    assert model.partial_fit(X, y).predict_proba(X).shape == (len(X), 3)
    with pytest.raises(ValueError, match="labels 3, which are not among.*classes="):
        model.partial_fit(X, y + 1)
    with pytest.raises(ValueError, match="not the same as"):
        model.partial_fit(X, y, classes=[0, 1, 2, 3])


def test_learning_one_row_at_a_time():
    X, y = blobs(200)
    model = TorchClassifier(random_state=0)
    for row in range(len(X)):
        model.partial_fit(X[[row]], y[[row]], classes=[0, 1, 2])
    assert model.score(X, y) > 0.9


def test_changed_settings_take_effect():
    X, y = blobs()
    model = TorchClassifier(Net, batch_size=60, **SETTINGS).partial_fit(X, y)
    before = weights_of(model)
    model.set_params(lr=0, batch_size=40, metrics="accuracy").partial_fit(X, y)
    assert_same_weights(model, before)
    assert (model.global_step_, "accuracy" in model.history_[-1]) == (2 + 3, True)

    after = weights_of(model.set_params(lr=0.1, freeze="body", optimizer="sgd").partial_fit(X, y))
    assert {name for name in after if (after[name] != before[name]).any()} == {
        "last.weight",
        "last.bias",
    }
    assert (
        weights_of(model.set_params(freeze=None).partial_fit(X, y))["body.0.bias"]
        != before["body.0.bias"]
    ).any()


@pytest.mark.parametrize(
    "change",
    [
        {"module__hidden": 3},
        {"encode": True},
        {"scale_target": False},
        {"loss": "poisson"},
        {"early_stopping": True},
    ],
)
def test_a_change_that_cannot_take_effect_is_refused(change):
    X, y = blobs()
    model = TorchRegressor(Net).partial_fit(X, y)
    with pytest.raises(ValueError, match="afresh|ignored"):
        model.set_params(**change).partial_fit(X, y)


def drifting(**arguments):
    """Each epoch is one step that takes the prediction from 0 halfway to 8: 4, 6, 7, 7.5."""
    settings = {"optimizer": "sgd", "lr": 0.25, "schedule": "constant", "scale_target": False}
    model = TorchRegressor(Echo, **{"max_epochs": 4, **settings, **arguments})
    return model.fit([[0.0]], [8.0], X_val=[[0.0]], y_val=[6.0])


def test_the_best_epoch_is_restored_though_patience_lasts():
    model = drifting(patience=10)
    assert [row["val_loss"] for row in model.history_] == [4, 0, 1, 2.25]
    assert (model.best_epoch_, model.predict([[0.0]])[0]) == (2, 6)


def test_patience_ends_training():
    assert len(drifting(patience=2, max_epochs=50).history_) == 4


def test_without_early_stopping_validation_is_only_recorded():
    model = drifting(early_stopping=False)
    assert (model.history_[1]["val_loss"], model.predict([[0.0]])[0]) == (0, 7.5)


@pytest.mark.parametrize("argument", ["monitor", "scoring"])
@pytest.mark.parametrize(("greater_is_better", "epoch"), [(True, 4), (False, 1)])
def test_any_metric_can_be_monitored(argument, greater_is_better, epoch):
    height = metrics.custom("height", lambda y, p: p.mean(), greater_is_better=greater_is_better)
    assert drifting(**{argument: height}).best_epoch_ == epoch


class Counting(Net):
    def __init__(self, n_features, n_outputs):
        super().__init__(n_features, n_outputs)
        self.rows = {True: set(), False: set()}

    def forward(self, x):
        self.rows[self.training].update(x[:, 0].int().tolist())
        return super().forward(x)


def test_held_out_rows_are_stratified_and_never_trained_on():
    y = np.array([0] * 80 + [1] * 20 + [2])
    model = TorchClassifier(Counting, validation_fraction=0.2, max_epochs=2, warm_start=True)
    X = np.arange(101)[:, None]
    rows = model.fit(X, y).fit(X, y).module_.rows
    assert rows[True].isdisjoint(rows[False])
    assert rows[True] | rows[False] == set(range(101))
    assert np.bincount(y[list(rows[False])]).tolist() == [16, 4]


def test_without_early_stopping_every_row_is_trained_on():
    model = TorchRegressor(Counting, early_stopping=False, max_epochs=1)
    assert len(model.fit(np.arange(2000)[:, None], np.ones(2000)).module_.rows[True]) == 2000


def test_steps_and_batch_size_in_the_call():
    X, y = blobs()
    model = TorchClassifier(Net, random_state=0).fit(X, y, batch_size=50, steps=7)
    assert [row["global_step"] for row in model.history_] == [3, 6, 7]
    assert model.batch_size == "auto"
    assert weights_differ(model, TorchClassifier(Net, random_state=0).fit(X, y, steps=7))


def test_targets_far_from_those_of_the_first_call_get_a_warning():
    model = TorchRegressor(Net).partial_fit([[0.0], [1.0]], [0.0, 1.0])
    with pytest.warns(UserWarning, match="far outside"):
        model.partial_fit([[1.0]], [5000.0])
