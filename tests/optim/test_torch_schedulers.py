"""Classes from `torch.optim.lr_scheduler` as `schedule`, against a plain torch loop."""

import copy
import random
from collections import deque
from functools import partial

import joblib
import numpy as np
import pytest
import torch
from sklearn.model_selection import GridSearchCV
from torch.optim import lr_scheduler as lrs
from torch.optim.swa_utils import SWALR

import skestim
from skestim import BatchedGridSearchCV, TorchClassifier
from skestim.hooks import Hook
from tests.support import GPU, Net, assert_same_weights, blobs, built

X, Y = blobs(48)
BATCH, STEPS, EPOCHS, LR = 12, 4, 6, 0.05
GROUPS = {"last": {"lr": 0.02}}


class Halving(lrs.LRScheduler):
    """Has state that is not plain data."""

    def __init__(self, optimizer):
        self.factors = deque([1.0])
        super().__init__(optimizer)

    def get_lr(self):
        self.factors.append(self.factors[-1] / 2)
        return [rate * self.factors[-1] for rate in self.base_lrs]


class LateDecay(lrs.ExponentialLR):
    """Changes another option than the rate, but not at first."""

    def get_lr(self):
        for group in self.optimizer.param_groups if self.last_epoch == 2 else ():
            group["weight_decay"] = 0.5
        return super().get_lr()


class WarmThenCosine(lrs.SequentialLR):
    def __init__(self, optimizer):
        parts = [lrs.LinearLR(optimizer, total_iters=2), lrs.CosineAnnealingLR(optimizer, 4)]
        super().__init__(optimizer, parts, milestones=[2])


class Jitter(lrs.LRScheduler):
    def get_lr(self):
        return [rate * random.random() * torch.rand(()).item() for rate in self.base_lrs]


CYCLE = {"base_lr": 0.01, "max_lr": LR, "step_size_up": 5}
CASES = {
    "step": (lrs.StepLR, {"step_size": 2}),
    "multi_step": (lrs.MultiStepLR, {"milestones": [1, 4], "gamma": np.float64(0.5)}),
    "exponential": (partial(lrs.ExponentialLR, gamma=0.7), {}),
    "cosine": (lrs.CosineAnnealingLR, {"T_max": 4, "eta_min": 0.01}),
    "restarts": (lrs.CosineAnnealingWarmRestarts, {"T_0": 2, "T_mult": 2}),
    "lambda": (lrs.LambdaLR, {"lr_lambda": lambda epoch: 1 / (1 + epoch)}),
    "multiplicative": (lrs.MultiplicativeLR, {"lr_lambda": lambda epoch: 0.8}),
    "linear": (lrs.LinearLR, {"total_iters": 3}),
    "constant": (lrs.ConstantLR, {"total_iters": 3}),
    "polynomial": (lrs.PolynomialLR, {"power": 2, "total_iters": EPOCHS}),
    "swa": (SWALR, {"swa_lr": 0.01, "anneal_epochs": 3}),
    "one_cycle": (lrs.OneCycleLR, {"max_lr": LR, "total_steps": STEPS * EPOCHS}),
    "cyclic": (lrs.CyclicLR, CYCLE),
    "cyclic_rates": (lrs.CyclicLR, {**CYCLE, "cycle_momentum": False, "mode": "triangular2"}),
    "plateau": (lrs.ReduceLROnPlateau, {"patience": 0, "threshold": 0.7, "cooldown": 1}),
    "halving": (Halving, {}),
    "late_decay": (LateDecay, {"gamma": 0.9}),
    "sequential": (WarmThenCosine, {}),
}
STATEFUL = ["multi_step", "one_cycle", "cyclic_rates", "plateau", "halving", "late_decay"]


def classifier(schedule, params=None, **more):
    settings = {"lr": LR, "batch_size": BATCH, "max_epochs": EPOCHS, "shuffle": False} | more
    settings.setdefault("module", built(4, 3).double())
    return TorchClassifier(
        schedule=schedule, schedule_params=params, device="cpu", random_state=0, **settings
    )


def plain_loop(schedule, params, kind=torch.optim.AdamW, last_lr=None, thaw=0, metric=None):
    """Return the module, and the rate of the last group in each step."""
    module, rates = built(4, 3).double(), []
    groups = [{"params": module.parameters()}]
    if last_lr is not None:
        groups = [{"params": module.last.parameters(), "lr": last_lr}]
        groups += [{"params": module.body.parameters()}]
    optimizer = kind(groups, lr=LR, weight_decay=0)
    scheduler = schedule(optimizer, **params)
    per_step = isinstance(scheduler, lrs.OneCycleLR | lrs.CyclicLR)
    for epoch in range(EPOCHS):
        module.body.requires_grad_(epoch >= thaw)
        losses = []
        for x, y in zip(torch.tensor(X).split(BATCH), torch.tensor(Y).split(BATCH), strict=True):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(module(x), y)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            rates.append(optimizer.param_groups[-1]["lr"])
            if per_step:
                scheduler.step()
        if isinstance(scheduler, lrs.ReduceLROnPlateau):
            scheduler.step(metric(module) if metric else np.mean(losses))
        elif not per_step:
            scheduler.step()
    return module, rates


def assert_like_plain_loop(model, *arguments, **options):
    module, rates = plain_loop(*arguments, **options)
    assert len(set(rates)) > 1
    assert [row["lr"] for row in model.history_] == pytest.approx(rates[STEPS - 1 :: STEPS])
    assert_same_weights(model, module, atol=1e-9)
    return rates


class Rates(Hook):
    def __init__(self):
        self.seen = []

    def on_batch_end(self, run):
        self.seen.append(run.lr)


@pytest.mark.parametrize("case", CASES)
def test_weights_and_rates_are_those_of_a_plain_loop(case):
    model = classifier(*CASES[case], hooks=Rates()).fit(X, Y)
    rates = assert_like_plain_loop(model, *CASES[case])
    assert model.hooks_[0].seen == pytest.approx(rates)


@pytest.mark.parametrize("case", ["step", "cyclic_rates", "halving", "one_cycle"])
def test_the_step_is_replayed(case):
    model = classifier(*CASES[case], max_epochs=40 if case != "one_cycle" else EPOCHS).fit(X, Y)
    assert model.step_report_.startswith("replayed")


@pytest.mark.parametrize(
    ("case", "kind"), [("cyclic", torch.optim.SGD), ("one_cycle", torch.optim.RMSprop)]
)
def test_other_optimizers_cycle_their_momentum(case, kind):
    model = classifier(*CASES[case], optimizer=kind).fit(X, Y)
    assert_like_plain_loop(model, *CASES[case], kind=kind)


@pytest.mark.parametrize(
    ("schedule", "params"),
    [
        CASES["cosine"],
        (lrs.ReduceLROnPlateau, {"patience": 0, "threshold": 0.9, "min_lr": [0.015, 0.001]}),
        (lrs.LambdaLR, {"lr_lambda": [lambda epoch: 0.5**epoch, lambda epoch: 1 + epoch]}),
    ],
)
def test_each_group_has_its_own_rate(schedule, params):
    model = classifier(schedule, params, param_groups=GROUPS).fit(X, Y)
    assert_like_plain_loop(model, schedule, params, last_lr=0.02)


@pytest.mark.parametrize("cycle_momentum", [True, False])
def test_unfrozen_layers_join_their_group_though_its_options_equal_anothers(cycle_momentum):
    class Thaw(Hook):
        def on_epoch_begin(self, run):
            run.module.body.requires_grad_(run.epoch > 2)

    params = {"max_lr": [0.1, 0.01], "cycle_momentum": cycle_momentum}
    model = classifier(lrs.OneCycleLR, params, lr="auto", param_groups={"last": {}}, hooks=Thaw())
    whole = params | {"total_steps": STEPS * EPOCHS}
    assert_like_plain_loop(model.fit(X, Y), lrs.OneCycleLR, whole, last_lr=LR, thaw=2)


def test_one_cycle_peaks_at_lr_and_lasts_one_call():
    model = classifier(lrs.OneCycleLR).fit(X, Y)
    assert_like_plain_loop(model, *CASES["one_cycle"])
    with pytest.raises(ValueError, match=r"ends after 24 steps.*schedule__total_steps"):
        model.partial_fit(X, Y)
    with pytest.warns(UserWarning, match=r"lr=0\.05 is ignored"):
        classifier(lrs.OneCycleLR, {"max_lr": 0.3}).fit(X, Y)


@pytest.mark.parametrize("monitor", ["accuracy", "loss"])
def test_plateau_follows_the_validation_metric_on_its_own_sign(monitor):
    X_val, y_val = blobs(30, seed=1)

    def metric(module):
        output, y = module(torch.tensor(X_val)).detach(), torch.tensor(y_val)
        if monitor == "loss":
            return torch.nn.functional.cross_entropy(output, y)
        return (output.argmax(1) == y).double().mean()

    params = {"patience": 1, "threshold": 0.9, "factor": 0.5}
    model = classifier(lrs.ReduceLROnPlateau, params, monitor=monitor, early_stopping=False)
    model.fit(X, Y, X_val=X_val, y_val=y_val)
    params["mode"] = "min" if monitor == "loss" else "max"
    assert_like_plain_loop(model, lrs.ReduceLROnPlateau, params, metric=metric)


@pytest.mark.parametrize("case", [*STATEFUL, "sequential", "swa"])
def test_partial_fit_goes_on_also_after_saving(case, tmp_path):
    model, path = classifier(*CASES[case]), tmp_path / "model"
    for epoch in range(EPOCHS):
        model.partial_fit(X, Y, classes=[0, 1, 2])
        if epoch == 1:
            joblib.dump(model, path)
            model = joblib.load(path)
        if epoch == 3:
            model.save(path)
            model = skestim.load(path, trusted=[Net, Halving, LateDecay, WarmThenCosine])
    assert_like_plain_loop(model, *CASES[case])


@pytest.mark.parametrize("stop", [8, 14])
@pytest.mark.parametrize("case", [*STATEFUL, "jitter", "filled_in"])
def test_a_resumed_fit_equals_an_unbroken_one(case, stop, tmp_path):
    class Crash(Hook):
        def on_batch_begin(self, run):
            if run.global_step == stop + 1:
                raise OSError("power cut")

    cases = CASES | {"jitter": (Jitter, {}), "filled_in": (lrs.OneCycleLR, {})}
    make = partial(classifier, *cases[case], module=built(4, 3, dropout=0.2), shuffle=True)
    saving = {"model_dir": tmp_path, "checkpoint_steps": 2}
    with pytest.raises(OSError, match="power cut"):
        make(**saving, hooks=Crash()).fit(X, Y)
    resumed, unbroken = make(**saving, hooks=Rates()).fit(X, Y, resume=True), make().fit(X, Y)
    assert len(resumed.hooks_[0].seen) == STEPS * EPOCHS - stop
    assert_same_weights(resumed, unbroken)
    assert [row["lr"] for row in resumed.history_] == [row["lr"] for row in unbroken.history_]


def test_changed_settings_take_effect_and_a_warm_fit_starts_anew():
    model = classifier(lrs.ExponentialLR, {"gamma": 0.5}, lr=0.08, max_epochs=2, warm_start=True)
    model.fit(X, Y).fit(X, Y).partial_fit(X, Y)
    model.set_params(lr=0.8).partial_fit(X, Y)
    model.set_params(schedule=lrs.StepLR, schedule__step_size=1).partial_fit(X, Y)
    assert [row["lr"] for row in model.history_] == [0.08, 0.04, 0.08, 0.04, 0.02, 0.1, 0.8]


def test_a_failed_call_leaves_the_scheduler_where_it_was():
    model = classifier(*CASES["cyclic"]).partial_fit(X, Y, classes=[0, 1, 2])
    twin = copy.deepcopy(model)
    with pytest.raises(ZeroDivisionError):
        model.set_params(hooks=lambda run: 1 / 0).partial_fit(X, Y)
    assert_same_weights(model.set_params(hooks=None).partial_fit(X, Y), twin.partial_fit(X, Y))


def test_a_batched_search_has_the_scores_of_a_plain_one():
    model = classifier(lrs.CosineAnnealingWarmRestarts, max_epochs=16)
    search = {"param_grid": {"schedule__T_0": np.array([2, 9])}, "cv": 2, "scoring": "neg_log_loss"}
    plain, batched = (s(model, **search).fit(X, Y) for s in (GridSearchCV, BatchedGridSearchCV))
    scores = plain.cv_results_["mean_test_score"]
    assert scores[0] != scores[1]
    assert batched.cv_results_["mean_test_score"] == pytest.approx(scores)
    assert "scheduler of torch's" in str(batched.stacks_)


def test_two_processes_give_the_weights_of_a_plain_loop():
    model = classifier(*CASES["one_cycle"]).set_params(device=["cpu", "cpu"])
    assert_like_plain_loop(model.fit(X, Y), *CASES["one_cycle"])


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["cosine", "cyclic_rates", "one_cycle"])
def test_a_gpu_follows_the_rates_of_each_group(case):
    settings = {"module": built(4, 3), "lr": "auto", "optimizer": "sgd"}
    schedule, params = CASES[case]
    params = params | ({} if case == "cosine" else {"max_lr": [0.02, LR]})
    groups = GROUPS if case == "cosine" else {"last": {}}
    model = classifier(schedule, params, param_groups=groups, **settings).set_params(device=GPU)
    module, _ = plain_loop(schedule, params, torch.optim.SGD, last_lr=0.02)
    assert_same_weights(model.fit(X, Y), module.float(), atol=1e-4)


def test_a_replay_sees_what_a_schedulers_function_changes():
    shared = {"scale": 1.0}

    class Scaled(Net):
        def forward(self, x):
            return super().forward(x) * shared["scale"]

    def scale_fn(step):
        shared["scale"] = 1.0 if step < 18 else 0.5
        return 1.0

    params = CASES["cyclic_rates"][1] | {"scale_fn": scale_fn, "scale_mode": "iterations"}
    make = partial(classifier, lrs.CyclicLR, params, module=Scaled)
    assert_same_weights(make().fit(X, Y), make(compile=False).fit(X, Y), atol=1e-6)


def instance():
    return lrs.StepLR(torch.optim.SGD(built(4, 3).parameters()), 1)


@pytest.mark.parametrize(
    ("schedule", "params", "message"),
    [
        (lrs.StepLR, {}, "StepLR needs 'step_size' in schedule_params"),
        (lrs.StepLR, {"step_size": 1, "gama": 1}, "no setting 'gama'. It has 'step_size', 'gamma'"),
        (instance, {}, "instance.*Give the class StepLR"),
        (lrs.SequentialLR, {}, "needs instances.*subclass"),
        (lrs.ChainedScheduler, {}, "needs instances.*subclass"),
        (partial(lrs.StepLR, 3), {}, "arguments by name"),
        (lambda optimizer: lrs.StepLR(optimizer, 3), {}, "give its class"),
        (lrs.ReduceLROnPlateau, {"mode": "max"}, "monitor 'loss' needs 'min'"),
        (lrs.CosineAnnealingLR, {"T_max": 3, "eta_min": [0.0]}, "one eta_min for all groups"),
        (lrs.OneCycleLR, {"max_lr": [0.1, 0.2]}, "an entry for each pattern"),
    ],
)
def test_mistakes_are_explained(schedule, params, message):
    with pytest.raises((TypeError, ValueError), match=message):
        classifier(schedule() if schedule is instance else schedule, params).fit(X, Y)


@pytest.mark.parametrize(
    ("schedule", "params", "message"),
    [
        (lrs.LambdaLR, {"lr_lambda": lambda step: step / 20}, "epoch 1, .*count epochs"),
        (lrs.PolynomialLR, {"total_iters": 2}, "epoch 3, "),
        (lambda done: float(done < 0.5), None, "epoch 4, "),
    ],
)
def test_an_epoch_at_rate_zero_is_announced(schedule, params, message):
    with pytest.warns(UserWarning, match=f"rate at zero for all of {message}"):
        classifier(schedule, params, max_epochs=6).fit(X, Y)
