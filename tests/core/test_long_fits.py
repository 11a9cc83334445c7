"""Watch and debug a fit: validation by steps, parts of a loss, the last line, unused weights."""

import numpy as np
import pytest
import torch
from sklearn.base import clone
from torch import nn
from torch.nn import functional as F

from skestim import TorchClassifier, TorchRegressor, hooks
from tests.plain import PLAIN, batches_of, cross_entropy, plain_loop, resumed, seeded
from tests.support import Net, assert_same_weights, blobs, built, plane

X, Y = blobs(160)
WRONG = {"X_val": X[:40], "y_val": np.where(np.arange(40) % 2, Y[:40], (Y[:40] + 1) % 3)}


def loss_on(module, X, y):
    return cross_entropy(module, torch.tensor(X).float(), torch.tensor(y)).item()


def after_steps(module, n_steps):
    return plain_loop(module, (batches_of(X, Y) * 9)[:n_steps], cross_entropy, epochs=1)


def test_validation_by_steps_scores_the_weights_of_those_steps():
    module = built(4, 3)
    model = TorchClassifier(module, hooks=hooks.Validate(steps=4), **PLAIN | {"max_epochs": 2})
    history = model.fit(X, Y, **WRONG).history_
    assert [row["global_step"] for row in history] == [4, 8, 10, 12, 16, 20]
    for row in history:
        expected = loss_on(after_steps(module, row["global_step"]), *WRONG.values())
        assert row["val_loss"] == pytest.approx(expected, rel=1e-5)


def test_it_stops_within_an_epoch_and_keeps_the_best_step(capsys):
    module = built(4, 3)
    settings = PLAIN | {"early_stopping": True, "patience": 2, "max_epochs": 9, "verbose": True}
    model = TorchClassifier(module, hooks=[hooks.Validate(steps=3)], **settings).fit(X, Y, **WRONG)
    best = min(model.history_, key=lambda row: row["val_loss"])
    assert model.history_[-3] == best
    assert_same_weights(model, after_steps(module, best["global_step"]), atol=1e-6)
    last_line = "".join(capsys.readouterr()).splitlines()[-1]
    assert "val_loss has not improved for 2 validations" in last_line
    assert f"epoch {best['epoch']}, step {best['global_step']}." in last_line


@pytest.mark.parametrize("more", [{}, {"average_decay": 0.9}, {"accumulate_steps": 3}])
def test_watching_changes_nothing(more):
    model = TorchClassifier(built(4, 3, dropout=0.3, norm=True), **PLAIN | more | {"shuffle": True})
    watched = clone(model).set_params(hooks=hooks.Validate(steps=3))
    assert_same_weights(watched.fit(X, Y, **WRONG), model.fit(X, Y, **WRONG))
    assert watched.history_[-1] == pytest.approx(model.history_[-1])


@pytest.mark.parametrize("at_step", [6, 7, 10])
@pytest.mark.parametrize("module", [None, Net])
def test_it_resumes(module, at_step, tmp_path):
    settings = {"max_epochs": 3, "batch_size": 16, "random_state": 0}
    model = TorchClassifier(module, hooks=[hooks.Validate(steps=3)], **settings).fit(X, Y)
    again = resumed(model, tmp_path, X, Y, at_step=at_step)
    assert_same_weights(again, model)
    for name in ("global_step", "val_loss"):
        assert [row[name] for row in again.history_] == [row[name] for row in model.history_]


def test_it_needs_rows_to_validate_on():
    with pytest.raises(ValueError, match="Validate"):
        TorchClassifier(Net, hooks=hooks.Validate(steps=3), early_stopping=False).fit(X, Y)


def parts(output, target):
    fit, size = F.cross_entropy(output, target), output.pow(2).mean()
    return {"loss": fit + 0.1 * size, "fit": fit, "size": size}


class WithParts(nn.Linear):
    def forward(self, x, labels=None):
        logits = super().forward(x)
        return logits if labels is None else {**parts(logits, labels), "logits": logits}


@pytest.mark.parametrize("loss", [parts, "module"])
def test_the_parts_of_a_loss_are_recorded(loss, tmp_path):
    module = seeded(WithParts, 4, 3)
    model = TorchClassifier(module, loss=loss, **PLAIN).fit(X, Y, X_val=X[:32], y_val=Y[:32])
    expected = plain_loop(module, batches_of(X, Y), lambda module, x, y: module(x, y)["loss"])
    assert_same_weights(model, expected, atol=1e-6)
    row = model.history_[-1]
    assert row["loss"] == pytest.approx(row["fit"] + 0.1 * row["size"])
    assert row["val_fit"] == pytest.approx(loss_on(expected, X[:32], Y[:32]), rel=1e-5)
    assert resumed(model, tmp_path, X, Y).history_[0]["fit"] == pytest.approx(
        model.history_[0]["fit"]
    )


def test_parts_are_recorded_in_a_long_fit_at_defaults():
    history = TorchClassifier(Net, loss=parts, max_epochs=60, random_state=0).fit(X, Y).history_
    for row in history:
        assert row["loss"] == pytest.approx(row["fit"] + 0.1 * row["size"], rel=1e-4)


def test_a_dict_needs_a_loss():
    with pytest.raises(ValueError, match='"loss"'):
        TorchClassifier(Net, loss=lambda output, target: {"total": output.sum()}).fit(X, Y)


@pytest.mark.parametrize(
    ("settings", "line"),
    [
        ({}, "Stopped at epoch 3, step 30: the epochs are done. Kept the last weights."),
        ({"hooks": lambda run: run.stop()}, "epoch 1, step 10: a hook has asked for it."),
        ({"max_time": 1e-9}, "max_time is up"),
    ],
)
def test_the_last_line_says_why_a_fit_has_stopped(settings, line, capsys):
    TorchClassifier(Net, verbose=True, **PLAIN | settings).fit(X, Y)
    assert line in "".join(capsys.readouterr()).splitlines()[-1]


def test_tensorboard_gets_the_loss_of_steps(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    module, board = built(4, 3), hooks.TensorBoard(tmp_path, steps=5)
    model = TorchClassifier(module, hooks=[board, hooks.Validate(steps=4)], **PLAIN)
    log = events.EventAccumulator(str(model.fit(X, Y, **WRONG).hooks_[0].run_dir_)).Reload()
    assert [event.step for event in log.Scalars("step/loss")] == [1, 5, 10, 15, 20, 25, 30]
    expected = loss_on(after_steps(module, 4), X[64:80], Y[64:80])
    assert log.Scalars("step/loss")[1].value == pytest.approx(expected, rel=1e-5)
    assert [event.step for event in log.Scalars("val_loss")][:3] == [4, 8, 10]


class Forgetful(Net):
    def forward(self, x):
        return self.last(self.body(x).detach())


@pytest.mark.parametrize("optimizer", ["adamw", "sgd", torch.optim.RMSprop])
@pytest.mark.parametrize("max_epochs", [1, 80])
def test_weights_that_got_no_gradient_are_named(optimizer, max_epochs):
    model = TorchRegressor(Forgetful, optimizer=optimizer, lr=0.01, max_epochs=max_epochs)
    with pytest.warns(UserWarning, match="body.0.weight.*gradient|gradient.*body.0.weight"):
        model.fit(*plane())
    model.set_params(freeze="body").fit(*plane())
