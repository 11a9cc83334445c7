"""History, hooks, schedules, progress and Ctrl-C."""

import os
import pty
import signal
import time

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import f1_score, log_loss
from sklearn.model_selection import GridSearchCV

from skestim import Estimator, TorchClassifier, TorchRegressor, array_input_fn, heads
from skestim.hooks import Hook, TensorBoard
from tests.support import Echo, Net, assert_same_weights, blobs, start_python

X, Y = blobs()
SETTINGS = {"module_params": {"dropout": 0.3, "norm": True}, "batch_size": 40, "random_state": 0}


def test_history_has_training_and_validation_metrics():
    X_val, y_val = blobs(50, seed=1)
    model = TorchClassifier(Net, lr=0, metrics=["f1_macro", "log_loss"], batch_size=7, max_epochs=2)
    history = pd.DataFrame(model.fit(X, Y, X_val=X_val, y_val=y_val).history_)
    assert history["epoch"].tolist() == [1, 2]
    for prefix, (features, y) in {"": (X, Y), "val_": (X_val, y_val)}.items():
        np.testing.assert_allclose(
            history[f"{prefix}f1_macro"], f1_score(y, model.predict(features), average="macro")
        )
        for name in ("loss", "log_loss"):
            np.testing.assert_allclose(
                history[prefix + name], log_loss(y, model.predict_proba(features)), 1e-5
            )


class Recording(Hook):
    def __init__(self):
        self.events = []

    def on_train_begin(self, run):
        self.events.append(f"({run.last_step}")

    def on_epoch_begin(self, run):
        self.events.append(f"[{run.epoch}")

    def on_batch_begin(self, run):
        self.events.append("<")

    def on_batch_end(self, run):
        self.events.append(f"{run.global_step}>")

    def on_epoch_end(self, run):
        self.events.append(f"{len(run.history)}]")

    def on_train_end(self, run):
        self.events.append(")")


def test_hooks_are_called_in_order_on_copies():
    hook = Recording()
    model = TorchClassifier(Net, hooks=[hook], batch_size=60, max_epochs=2).fit(X, Y)
    assert " ".join(model.hooks_[0].events) == "(4 [1 < 1> < 2> 1] [2 < 3> < 4> 2] )"
    assert hook.events == []
    assert model.partial_fit(X, Y).hooks_[0].events[-9:-7] == [")", "(6"]


@pytest.mark.parametrize(
    ("event", "steps"),
    [("on_epoch_begin", 6), ("on_batch_begin", 4), ("on_batch_end", 4), ("on_epoch_end", 6)],
)
def test_a_hook_can_stop_training(event, steps):
    hook = type("Stop", (Hook,), {event: lambda self, run: run.global_step >= 4 and run.stop()})()
    assert TorchClassifier(Net, hooks=hook, **SETTINGS).fit(X, Y).global_step_ == steps


def test_a_misspelt_hook_is_refused():
    with pytest.raises(TypeError, match="on_epoch_ended would never be called"):
        TorchClassifier(Net, hooks=type("H", (Hook,), {"on_epoch_ended": print})()).fit(X, Y)


class Meddling(Hook):
    def on_batch_end(self, run):
        run.module.eval()(torch.randn(5, 4))

    on_epoch_end = on_batch_begin = on_batch_end

    def on_train_begin(self, run):
        run.module(torch.randn(5, 4))


def test_the_error_of_a_hook_is_not_hidden_by_the_progress_bar():
    class Failing(Hook):
        def on_train_begin(self, run):
            raise ConnectionError

    with pytest.raises(ConnectionError):
        TorchClassifier(Net, hooks=Failing(), verbose=True).fit(X, Y)


def test_watching_does_not_change_a_fit(tmp_path):
    plain = TorchClassifier(Net, max_epochs=3, early_stopping=False, **SETTINGS).fit(X, Y)
    watching = {"hooks": Meddling(), "metrics": "roc_auc", "verbose": True, "model_dir": tmp_path}
    watched = TorchClassifier(Net, max_epochs=3, early_stopping=False, **watching, **SETTINGS)
    assert_same_weights(watched.fit(X, Y, X_val=X, y_val=Y), plain)


def rates(schedule, steps=20, **params):
    """The rate of each step, as the movement that it causes under a gradient of one."""
    positions = [0.0]

    class Watch(Hook):
        def on_batch_end(self, run):
            positions.append(run.module.bias.item())

    head = heads.Regression(loss=lambda output, target: output)
    core = Estimator(Echo, head, optimizer="sgd", lr=1.0, precision="float64")
    core.set_params(schedule=schedule, schedule_params=params)
    core.train(
        array_input_fn(np.zeros((8, 1)), np.zeros(8), batch_size=1), steps=steps, hooks=Watch()
    )
    return -np.diff(positions)


def torchs_rates(scheduler, steps=20, **options):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    schedule, result = scheduler(optimizer, **options), []
    for _ in range(steps):
        result.append(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()
    return result


def test_schedules():
    schedulers = torch.optim.lr_scheduler
    cosine = torchs_rates(schedulers.CosineAnnealingLR, 16, T_max=16)
    one_cycle = torchs_rates(
        schedulers.OneCycleLR, max_lr=1.0, total_steps=20, cycle_momentum=False
    )
    for actual, expected in [
        (rates("auto"), np.ones(20)),
        (rates("cosine", warmup=0.2), [0.25, 0.5, 0.75, 1, *cosine]),
        (rates("one_cycle"), one_cycle),
        (rates("step"), [1] * 10 + [0.1] * 5 + [0.01] * 5),
        (rates(lambda done: 1 - done, steps=4), [1, 0.75, 0.5, 0.25]),
    ]:
        np.testing.assert_allclose(actual, expected, atol=1e-12)


def test_the_rate_falls_on_a_plateau():
    model = TorchRegressor(Echo, lr=0.1, schedule="plateau", max_epochs=6, early_stopping=False)
    model.set_params(schedule__patience=2, scale_target=False).fit(
        [[0]], [9], X_val=[[0]], y_val=[0]
    )
    assert [row["lr"] for row in model.history_] == [0.1, 0.1, 0.1, 0.05, 0.05, 0.025]


def test_a_schedule_needs_a_length():
    with pytest.raises(ValueError, match="needs the length of training"):
        Estimator(Net, heads.Regression(), schedule="cosine").train(
            lambda: iter([(X, Y)]), epochs=2
        )


def test_a_time_limit_ends_a_fit_that_then_predicts():
    class Slow(Net):
        def forward(self, x):
            time.sleep(0.02)
            return super().forward(x)

    model = TorchClassifier(Slow, max_time=0.01, max_epochs=1000).fit(X, Y)
    assert (model.global_step_, model.predict(X).shape) == (1, Y.shape)


class Interrupting(Net):
    """Gets a real Ctrl-C in the middle of its fifth step."""

    def forward(self, x):
        self.calls = getattr(self, "calls", 0) + 1
        if self.calls == 5:
            signal.raise_signal(signal.SIGINT)
        return super().forward(x)


@pytest.fixture
def ctrl_c():
    """Python's usual handler, which a process that was started in the background lacks."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_keeps_the_last_whole_step():
    model = TorchClassifier(Interrupting, schedule="constant", **SETTINGS)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, Y)
    assert_same_weights(
        model, TorchClassifier(Net, schedule="constant", **SETTINGS).fit(X, Y, steps=5)
    )
    model.set_params(warm_start=True).fit(X, Y, steps=3)
    assert_same_weights(
        model, TorchClassifier(Net, schedule="constant", **SETTINGS).fit(X, Y, steps=8)
    )


@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_stops_a_search():
    scored = []
    search = GridSearchCV(
        TorchClassifier(Interrupting), {"lr": [0.1, 0.2]}, scoring=lambda *_: scored.append(1) or 0
    )
    with pytest.raises(KeyboardInterrupt):
        search.fit(X, Y)
    assert scored == []


def test_quiet_by_default_and_a_line_an_epoch_in_a_log(capfd):
    model = TorchClassifier(Net, max_epochs=2, metrics="accuracy").fit(X, Y)
    assert capfd.readouterr() == ("", "")
    model.set_params(verbose=True).fit(X, Y)
    log = capfd.readouterr().err
    assert "\r" not in log
    assert [line[:9] for line in log.splitlines()] == ["epoch 1/2", "epoch 2/2", "Stopped a"]
    assert f"accuracy={model.history_[1]['accuracy']:.4g}" in log.splitlines()[1]


def test_a_bar_in_a_terminal():
    import termios

    code = """
        from skestim import TorchClassifier
        from tests.support import Net, blobs
        TorchClassifier(Net, max_epochs=2, early_stopping=True, verbose=True).fit(*blobs())
    """
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    start_python(code, stderr=terminal).communicate(timeout=120)
    shown = os.read(screen, 1 << 16).decode().strip().split("\r")[-2]
    assert shown.startswith("epoch 2/2 100%|")
    assert "val_accuracy=" in shown


def test_tensorboard_gets_the_history(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    model = TorchClassifier(Net, hooks=TensorBoard(tmp_path), max_epochs=2)
    model.fit(X, Y).fit(X, Y).partial_fit(X, Y)
    assert len(list(tmp_path.iterdir())) == 2
    events = EventAccumulator(model.hooks_[0].run_dir_).Reload().Scalars("loss")
    assert [(e.step, pytest.approx(e.value)) for e in events] == [
        (row["global_step"], row["loss"]) for row in model.history_
    ]


def test_a_hook_may_hold_an_open_file(tmp_path):
    class Logging(Hook):
        def __init__(self, file):
            self.file = file

        def on_epoch_end(self, run):
            print(run.epoch, file=self.file)

    with open(tmp_path / "log", "w") as file:
        TorchClassifier(Net, hooks=Logging(file), max_epochs=2).fit(X, Y)
    assert (tmp_path / "log").read_text() == "1\n2\n"
