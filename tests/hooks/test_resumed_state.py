"""A resumed fit has what the module, the loss and the hooks had done before the break."""

import argparse
import random
import signal

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune
from torch.optim import lr_scheduler

from skestim import TorchClassifier
from skestim.hooks import Hook
from tests.plain import PLAIN
from tests.support import Net, assert_same_weights, blobs

X, Y = blobs(64)  # Four steps make an epoch.


class CrashError(Exception):
    pass


def crash():
    raise CrashError


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


# How a fit is broken off: by what, in which event, at which step, and with which checkpoints.
BREAKS = {
    "Ctrl-C within a step": (press_ctrl_c, "on_gradients", 5, None),
    "Ctrl-C in a hook after a step": (press_ctrl_c, "on_batch_end", 6, None),
    "Ctrl-C in a hook after an epoch": (press_ctrl_c, "on_epoch_end", 8, None),
    "Ctrl-C in a hook before an epoch": (press_ctrl_c, "on_epoch_begin", 8, None),
    "crash after a checkpoint": (crash, "on_batch_end", 7, 6),
}


def assert_resumes_as_if_unbroken(make_arguments, breaks, root):
    def model(before=(), after=(), **more):
        arguments = {"module": Net, **PLAIN, **make_arguments(), **more}
        hooks = [*before, *arguments.get("hooks", []), *after]
        return TorchClassifier(**arguments | {"hooks": hooks})

    def breaking(action, event, step):
        (armed := root / "armed").touch()  # A variable would make it another hook each time.

        def break_once(self, run):
            if run.global_step == step and armed.exists():
                armed.unlink()
                action()

        return type("Break", (Hook,), {event: break_once})()

    unbroken = model().fit(X, Y)
    for how in breaks:
        action, event, step, every = BREAKS[how]
        # The order of the hooks matters only within one event.
        is_shared = any(event in vars(type(hook)) for hook in make_arguments().get("hooks", []))
        for place in ["before", "after"] if is_shared else ["after"]:
            folder = root / f"{how} {place}"
            stored = {"model_dir": folder, "checkpoint_steps": every}
            stored[place] = [breaking(action, event, step)]
            with pytest.raises((KeyboardInterrupt, CrashError)):
                model(**stored).fit(X, Y)
            assert list(folder.glob("*/step-*.pt"))
            assert_same_weights(model(**stored).fit(X, Y, resume=True), unbroken)


def lower_the_rate(self, run):
    for group in run.optimizer.param_groups:
        group["lr"] *= 0.9


def shrink_the_weights(self, run):
    for weight in run.module.parameters():
        weight.detach().mul_(0.9)


@pytest.mark.parametrize(
    "event", ["on_train_begin", "on_epoch_begin", "on_batch_end", "on_epoch_end"]
)
def test_what_a_hook_changes_is_changed_just_once(event, tmp_path):
    changes = [lower_the_rate, shrink_the_weights]
    hooks = [type("Change", (Hook,), {event: change})() for change in changes]
    assert_resumes_as_if_unbroken(lambda: {"hooks": hooks}, BREAKS, tmp_path)


class WarmsUp(Hook):
    def on_train_begin(self, run):
        run.optimizer.param_groups[0]["lr"] = 0.001

    def on_epoch_begin(self, run):
        run.optimizer.param_groups[0]["lr"] = 0.1 / run.epoch


class FreezesForAnEpoch(Hook):
    def __init__(self, first):
        self.first = first

    def on_train_begin(self, run):
        next(run.module.parameters()).requires_grad_(not self.first)

    def on_epoch_end(self, run):
        if run.epoch == 1:
            next(run.module.parameters()).requires_grad_(self.first)


class EachBatch(Hook):
    def __init__(self, kind, **arguments):
        self.kind, self.arguments = kind, arguments

    def on_train_begin(self, run):
        self.scheduler = self.kind(run.optimizer, **self.arguments)

    def on_batch_end(self, run):
        self.scheduler.step()


STEERING = {
    "sets the rate twice": WarmsUp(),
    "unfreezes": FreezesForAnEpoch(first=True),
    "freezes": FreezesForAnEpoch(first=False),
    "linear": EachBatch(lr_scheduler.LinearLR, total_iters=16),
    "lambda": EachBatch(lr_scheduler.LambdaLR, lr_lambda=lambda step: 1 / (step + 2)),
    "milestones": EachBatch(lr_scheduler.MultiStepLR, milestones=[3, 10]),
    "one cycle": EachBatch(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=17),
}


@pytest.mark.parametrize(
    ("optimizer", "how"),
    [("adamw", "Ctrl-C within a step"), ("sgd", "Ctrl-C in a hook after an epoch")],
)
@pytest.mark.parametrize("case", STEERING)
def test_a_hook_steers_on_from_where_it_was(case, optimizer, how, tmp_path):
    arguments = {"hooks": [STEERING[case]], "optimizer": optimizer}
    assert_resumes_as_if_unbroken(lambda: arguments, [how], tmp_path)


def test_another_hook_has_its_effect_on_a_resumed_run(tmp_path):
    class SetsRate(Hook):
        def __init__(self, lr):
            self.lr = lr

        def on_train_begin(self, run):
            run.optimizer.param_groups[0]["lr"] = self.lr

    model = TorchClassifier(Net, **PLAIN, model_dir=tmp_path, hooks=SetsRate(0.1)).fit(X, Y)
    model.set_params(max_epochs=4, hooks=SetsRate(0.01)).fit(X, Y, resume=True)
    assert [row["lr"] for row in model.history_] == pytest.approx([0.1, 0.1, 0.1, 0.01])


def test_a_resume_leaves_the_callers_settings_alone(tmp_path):
    def fit(settings):
        def make():
            (net := Net(4, 3)).settings = settings
            return net

        model = TorchClassifier(make, **PLAIN | vars(settings), model_dir=tmp_path)
        return model.fit(X, Y, resume=True)

    fit(argparse.Namespace(max_epochs=2))
    assert len(fit(settings := argparse.Namespace(max_epochs=3)).history_) == 3
    assert settings.max_epochs == 3


def test_a_module_that_was_pruned_in_training_is_refused_or_starts_afresh(tmp_path):
    def prunes(run):
        prune.l1_unstructured(run.module, "weight", 0.2)

    model = TorchClassifier(lambda: nn.Linear(4, 3), **PLAIN, model_dir=tmp_path, hooks=prunes)
    expected = model.fit(X, Y).predict_proba(X)
    with pytest.raises(ValueError, match="as pruning does"):
        model.fit(X, Y, resume=True)
    with pytest.warns(UserWarning, match="as pruning does"):
        np.testing.assert_array_equal(model.fit(X, Y, resume="auto").predict_proba(X), expected)


class Smoothed:
    def __init__(self):
        self.share, self.settings = 0.0, {"share": 0.0}

    def __call__(self, output, target):
        share = self.share + self.settings["share"]
        return F.cross_entropy(output, target, label_smoothing=share)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.n_calls = 0
        self.register_buffer("mean", torch.zeros(3))

    def forward(self, output, target):
        self.n_calls += 1
        self.mean.lerp_(output.detach().mean(dim=0), 0.1)
        return F.cross_entropy(output - self.mean, target, label_smoothing=self.n_calls / 50)


class AnnealsLoss(Hook):
    def __init__(self, loss):
        self.loss = loss

    def on_epoch_begin(self, run):
        self.loss.share += 0.1


class AnnealsSettings(Hook):
    def __init__(self, settings):
        self.settings = settings

    def on_epoch_end(self, run):
        self.settings["share"] += 0.1


LOSSES = {
    "counts its calls": lambda: {"loss": Counting()},
    "is annealed": lambda: {"loss": (loss := Smoothed()), "hooks": [AnnealsLoss(loss)]},
    "shares a dict": lambda: {
        "loss": (loss := Smoothed()),
        "hooks": [AnnealsSettings(loss.settings)],
    },
}


@pytest.mark.parametrize("case", LOSSES)
def test_a_loss_goes_on_from_its_state(case, tmp_path):
    assert_resumes_as_if_unbroken(LOSSES[case], ["crash after a checkpoint"], tmp_path)


STATES = {
    "numpy": (lambda: np.random.default_rng(0), np.random.Generator.random),
    "Philox": (lambda: np.random.Generator(np.random.Philox(0)), np.random.Generator.random),
    "RandomState": (lambda: np.random.RandomState(0), np.random.RandomState.normal),
    "Python": (lambda: random.Random(0), lambda state: state.gauss(0, 1)),
    "torch": (lambda: torch.Generator().manual_seed(0), lambda g: torch.rand((), generator=g)),
}


@pytest.mark.parametrize("case", STATES)
def test_a_module_goes_on_from_its_generator(case, tmp_path):
    make, next_of = STATES[case]

    class Shifted(Net):
        def __init__(self, n_features, n_outputs):
            super().__init__(n_features, n_outputs)
            self.state = make()

        def forward(self, x):
            return super().forward(x + next_of(self.state))

    assert_resumes_as_if_unbroken(lambda: {"module": Shifted}, ["Ctrl-C within a step"], tmp_path)
