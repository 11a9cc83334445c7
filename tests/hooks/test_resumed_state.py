"""A resumed fit has what the module, the loss and the hooks had done before the break."""

import random
import signal
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from skestim import TorchClassifier
from skestim.hooks import Hook
from tests.plain import PLAIN
from tests.support import Net, assert_same_weights, blobs

X, Y = blobs(64)  # Four steps make an epoch.
SETTINGS = PLAIN | {"max_epochs": 4}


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


def assert_resumes_as_if_unbroken(make_arguments, how, folder, *, breaks_first=False):
    action, event, step, every = BREAKS[how]
    pending = [action]

    def break_once(self, run):
        if run.global_step == step and pending:
            pending.pop()()

    def model(**more):
        arguments = {"module": Net, **SETTINGS, **make_arguments(), **more}
        own, breaking = arguments.get("hooks", []), type("Break", (Hook,), {event: break_once})()
        hooks = [breaking, *own] if breaks_first else [*own, breaking]
        return TorchClassifier(**arguments | {"hooks": hooks})

    stored = {"model_dir": folder, "checkpoint_steps": every}
    with pytest.raises((KeyboardInterrupt, CrashError)):
        model(**stored).fit(X, Y)
    assert list(folder.glob("*/step-*.pt"))
    assert_same_weights(model(**stored).fit(X, Y, resume=True), model().fit(X, Y))


def lower_the_rate(self, run):
    for group in run.optimizer.param_groups:
        group["lr"] *= 0.9


def shrink_the_weights(self, run):
    for weight in run.module.parameters():
        weight.detach().mul_(0.9)


@pytest.mark.parametrize("breaks_first", [False, True])
@pytest.mark.parametrize("how", BREAKS)
@pytest.mark.parametrize("event", ["on_epoch_begin", "on_batch_end", "on_epoch_end"])
def test_what_a_hook_changes_is_changed_just_once(event, how, breaks_first, tmp_path):
    changes = [lower_the_rate, shrink_the_weights]
    hooks = [type("Change", (Hook,), {event: change})() for change in changes]
    assert_resumes_as_if_unbroken(
        lambda: {"hooks": hooks}, how, tmp_path, breaks_first=breaks_first
    )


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
    assert_resumes_as_if_unbroken(LOSSES[case], "crash after a checkpoint", tmp_path)


@dataclass
class Count:
    value: int = 0


def counted(count):
    count.value += 1
    return count.value / 10


STATES = {
    "numpy": (lambda: np.random.default_rng(0), np.random.Generator.random),
    "Philox": (lambda: np.random.Generator(np.random.Philox(0)), np.random.Generator.random),
    "RandomState": (lambda: np.random.RandomState(0), np.random.RandomState.normal),
    "Python": (lambda: random.Random(0), lambda state: state.gauss(0, 1)),
    "torch": (lambda: torch.Generator().manual_seed(0), lambda g: torch.rand((), generator=g)),
    "namespace": (lambda: SimpleNamespace(value=0), counted),
    "dataclass": (Count, counted),
}


@pytest.mark.parametrize("case", STATES)
def test_a_module_goes_on_from_its_generator_or_its_settings(case, tmp_path):
    make, next_of = STATES[case]

    class Shifted(Net):
        def __init__(self, n_features, n_outputs):
            super().__init__(n_features, n_outputs)
            self.state = make()

        def forward(self, x):
            return super().forward(x + next_of(self.state))

    assert_resumes_as_if_unbroken(lambda: {"module": Shifted}, "Ctrl-C within a step", tmp_path)
