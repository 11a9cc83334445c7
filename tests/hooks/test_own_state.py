"""A hook's own state is per fit, and what it refers to is shared."""

import copy
import queue
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV

from skestim import Estimator, SKCompat, TorchClassifier, heads
from skestim.hooks import Hook
from tests.support import Net, blobs

X, Y = blobs(48)


@dataclass
class Tracker:
    rows: list = field(default_factory=list)

    def log(self, run):
        self.rows.append(run.epoch)


class Meter:
    def __init__(self, tracker):
        self.count, self.tracker = 0, tracker


class Logging(Hook):
    def __init__(self, tracker=None):
        self.tracker = tracker or Tracker()
        self.losses, self.totals = [], {"epochs": np.zeros(1)}
        self.meters = {"epochs": Meter(self.tracker)}
        self.note = lambda run: self.losses.append(run.loss)

    def on_epoch_end(self, run):
        self.note(run)
        self.totals["epochs"] += 1
        self.meters["epochs"].count += 1
        self.meters["epochs"].tracker.log(run)


class Several(Hook):
    def __init__(self, *hooks):
        self.hooks = hooks

    def on_epoch_end(self, run):
        for hook in self.hooks:
            hook.on_epoch_end(run)


class Calling:
    def __init__(self, *functions):
        self.functions, self.n_calls = functions, 0

    def __call__(self, run):
        self.n_calls += 1
        for function in self.functions:
            function(run)


def classifier(hooks):
    return TorchClassifier(Net, hooks=hooks, max_epochs=2)


ROUTES = {
    "fit": classifier,
    "clone": lambda hooks: clone(classifier([hooks])),
    "deepcopy": lambda hooks: copy.deepcopy(classifier(hooks)),
    "core": lambda hooks: clone(
        SKCompat(Estimator(Net, heads.Classification(), hooks=hooks), max_epochs=2)
    ),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("nested", [False, True])
def test_own_state_is_per_fit_and_a_tracker_is_shared(route, nested):
    hook = Logging(tracker := Tracker())
    model = ROUTES[route](Several(hook) if nested else hook).fit(X, Y).fit(X, Y)
    used = model.hooks_[0].hooks[0] if nested else model.hooks_[0]
    assert tracker.rows == [1, 2, 1, 2]
    assert (len(used.losses), used.totals["epochs"], used.meters["epochs"].count) == (2, 2, 2)
    assert (hook.losses, hook.totals["epochs"], hook.meters["epochs"].count) == ([], 0, 0)


@pytest.mark.parametrize("route", ROUTES)
def test_the_object_behind_a_function_is_shared(route):
    tracker = Tracker()
    functions = [tracker.log, partial(Tracker.log, tracker), lambda run: tracker.log(run)]
    for function in functions:
        ROUTES[route](function).fit(X, Y)
    assert ROUTES[route](calling := Calling(*functions)).fit(X, Y).hooks_[0].n_calls == 2
    assert (tracker.rows, calling.n_calls) == ([1, 2] * 3 + [1, 1, 1, 2, 2, 2], 0)


def test_files_and_queues_are_shared_through_a_search(tmp_path):
    class Writing(Hook):
        def __init__(self, file):
            self.outputs, self.queue = {"file": file}, queue.Queue()

        def on_epoch_end(self, run):
            print(run.epoch, file=self.outputs["file"], end="")
            self.queue.put(run.epoch)

    with open(tmp_path / "log", "w") as file:
        hook, other = Writing(file), Logging(Tracker())
        GridSearchCV(classifier(hook), {"lr": [0.1]}, cv=2).fit(X, Y)
        GridSearchCV(classifier(None), {"hooks": [[hook, other]]}, cv=2, refit=False).fit(X, Y)
    assert (tmp_path / "log").read_text() == "12" * 5
    assert (hook.queue.qsize(), other.tracker.rows) == (10, [1, 2] * 2)


def test_a_copy_of_a_fitted_model_trains_on_with_its_own_hooks():
    model = classifier(Logging(tracker := Tracker())).fit(X, Y)
    twin = copy.deepcopy(model).partial_fit(X, Y)
    assert [len(own.hooks_[0].losses) for own in (model, twin)] == [2, 3]
    assert tracker.rows == [1, 2, 3]


class Tally:
    n = 0


def new_tally():
    return Tally()


class Tallying(Hook):
    def on_epoch_end(self, run):
        self.tally.n += 1


class Resetting(Tallying):
    def __init__(self):
        self.reset()

    def reset(self):
        self.tally = new_tally()


class Defaulting(Tallying):
    def __init__(self, tally=None):
        self.tally = tally or Tally()


@dataclass
class Declared(Tallying):
    tally: Tally = field(default_factory=Tally)


@dataclass(slots=True)
class Slotted(Tallying):
    tally: Tally = field(default_factory=Tally)


def equip(hook):
    hook.tally = Tally()


class Equipped(Tallying):
    def __init__(self):
        equip(self)


def counts(hook):
    """Return the tallies of two fits, and then that of the hook itself."""
    model = TorchClassifier(Net, max_epochs=2, hooks=hook)
    return [clone(model).fit(*blobs()).hooks_[0].tally.n for _ in range(2)] + [hook.tally.n]


@pytest.mark.parametrize("kind", [Resetting, Defaulting, Declared, Slotted, Equipped])
def test_what_a_hook_has_made_is_its_own_however_it_made_it(kind):
    assert counts(kind()) == [2, 2, 0]
    assert counts(copy.deepcopy(kind())) == [2, 2, 0]


@pytest.mark.parametrize("kind", [Defaulting, Declared, Slotted])
def test_an_argument_is_shared_although_the_hook_can_make_its_like(kind):
    assert counts(kind(Tally())) == [2, 4, 4]


@pytest.mark.parametrize("kind", [Resetting, Defaulting, Declared, Equipped])
def test_what_is_assigned_to_a_hook_is_shared_although_it_has_made_its_like(kind):
    hook = kind()
    hook.tally = Tally()
    assert counts(hook) == [2, 4, 4]


def test_what_a_hook_makes_anew_is_its_own():
    hook = Resetting()
    hook.reset()
    assert counts(hook) == [2, 2, 0]
