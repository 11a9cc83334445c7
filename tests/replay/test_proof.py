"""What is replayed, what is not and why, and what happens when the state changes meanwhile."""

import collections
import dataclasses
import enum
import functools
import logging
import math
import pickle
import time

import numpy as np
import pytest
import torch
from sklearn.base import clone
from torch import nn
from torch.nn import functional as F

import skestim
from skestim import TorchClassifier, TorchRegressor
from skestim.hooks import Hook
from tests.support import GPU, Net, assert_same_weights, blobs, built

X, Y = blobs(200)


def fit(module=Net, **arguments):
    settings = {"batch_size": 10, "max_epochs": 4, "device": "cpu", "random_state": 0}
    return TorchClassifier(module, **settings | arguments).fit(X, Y)


PLAIN = {"optimizer": "sgd", "lr": 0.1, "schedule": "constant", "shuffle": False, "device": "cpu"}
PLAIN |= {"batch_size": 5, "max_epochs": 3}


def plain_loop(net, loss, before_epoch=lambda epoch: None):
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for epoch in (1, 2, 3):
        before_epoch(epoch)
        for x, y in zip(torch.tensor(X).float().split(5), torch.tensor(Y).split(5), strict=True):
            optimizer.zero_grad()
            loss(net(x), y).mean().backward()
            optimizer.step()


def same_as_eager(module=Net, **arguments):
    default, eager = (fit(module, compile=c, **arguments) for c in ("auto", False))
    assert_same_weights(default, eager)
    return default


def with_forward(change, **attributes):
    """Return a module whose input goes through ``change(self, x)``."""

    class Changed(Net):
        def __init__(self, n_features, n_outputs):
            super().__init__(n_features, n_outputs)
            for name, make in attributes.items():
                setattr(self, name, make())

        def forward(self, x):
            return super().forward(change(self, x))

    return Changed


class Mode(enum.Enum):
    PLAIN = 1


@dataclasses.dataclass(frozen=True)
class Config:
    gain: float = 0.5
    mode: Mode = Mode.PLAIN

    @property
    def twice(self):
        return 2 * self.gain


Halves = collections.namedtuple("Halves", "left right")


def guarded(self, x):
    if x.ndim != 2:
        print(np.random.default_rng().random())
        raise ValueError(f"Got {x.shape}.")
    assert x.shape[1] == 4
    return x


def importing(self, x):
    import torch.nn.functional as functional

    return functional.relu(x)


@torch.no_grad()
def decorated(self, x):
    return x.clamp(-3, 3)


def transformer():
    return nn.TransformerEncoderLayer(2, 1, 4, batch_first=True)


def old_weight_norm():
    with pytest.warns(FutureWarning):
        return nn.utils.weight_norm(nn.Linear(4, 4))


ORDINARY = {
    "a branch that is not taken": with_forward(guarded),
    "an import": with_forward(importing),
    "a decorator": with_forward(decorated),
    "numpy's and math's functions": with_forward(
        lambda self, x: x * np.pi / np.sqrt(np.prod(x.shape[1:])) * math.log(2)
    ),
    "a dataclass and an enum": with_forward(
        lambda self, x: x * self.config.twice if self.config.mode is Mode.PLAIN else x,
        config=Config,
    ),
    "a named tuple": with_forward(lambda self, x: Halves(x, -x).right),
    "a partial": with_forward(
        lambda self, x: self.act(x), act=lambda: functools.partial(F.elu, alpha=0.5)
    ),
    "a function by its name": with_forward(
        lambda self, x: getattr(F, self.act)(x), act=lambda: "elu"
    ),
    "a layer made on the spot": with_forward(lambda self, x: nn.Softplus()(x)),
    "a distribution": with_forward(
        lambda self, x: torch.distributions.Normal(x, x.exp(), validate_args=False).rsample().tanh()
    ),
    "torch's questions": with_forward(
        lambda self, x: x * (torch.is_tensor(x) and not torch.jit.is_scripting())
    ),
    "torch's checks": with_forward(
        lambda self, x: torch._assert(x.ndim == 2, "") or x + torch.cuda.is_available()
    ),
    "a gradient": with_forward(
        lambda self, x: torch.autograd.grad(x.requires_grad_().sin().sum(), x)[0]
    ),
    "finfo and einsum": with_forward(
        lambda self, x: torch.einsum("ij->ij", x).clamp(min=torch.finfo(x.dtype).min)
    ),
    "things that it does not use": with_forward(
        lambda self, x: x, rng=np.random.default_rng, log=lambda: logging.getLogger("net")
    ),
    "a transformer": with_forward(
        lambda self, x: self.layer(x.view(-1, 2, 2)).flatten(1), layer=transformer
    ),
    "the old weight_norm": with_forward(lambda self, x: self.layer(x), layer=old_weight_norm),
}


@pytest.mark.parametrize("case", ORDINARY)
def test_ordinary_modules_are_replayed(case):
    assert same_as_eager(ORDINARY[case]).step_report_ == "replayed"


def listed_factors(output, target):
    factors = torch.tensor([1.0 + 9 * c for c in target])
    return F.cross_entropy(output, target, reduction="none") * factors


def counting(self, x):
    self.calls.update(["step"])
    return x * min(self.calls["step"] / 50, 1)


def noisy(self, x):
    return x + self.noise()


def timed(self, x):
    return x * (time.time() > 0)


def normal():
    return functools.partial(np.random.default_rng(0).normal, 0, 0.1)


@pytest.mark.parametrize(
    ("arguments", "function", "reason"),
    [
        ({"loss": listed_factors}, listed_factors, "reads a tensor's values"),
        ({"module": with_forward(counting, calls=collections.Counter)}, counting, "changes calls"),
        ({"module": with_forward(noisy, noise=normal)}, noisy, "uses noise"),
        ({"module": with_forward(timed)}, timed, "uses time.time"),
    ],
)
def test_the_report_names_the_line_that_stands_in_the_way(arguments, function, reason):
    report, line = same_as_eager(**arguments).step_report_, function.__code__.co_firstlineno + 1
    assert report.startswith(f"eager: it {reason}")
    assert report.endswith(f"(test_proof.py, line {line}, in {function.__name__})")


class Tracker(Hook):
    def on_train_begin(self, run):
        self.rows = []

    def on_batch_end(self, run):
        last = run.module.last
        self.rows.append((run.loss, last.weight.grad, getattr(run.module, "hidden", None)))


class Keeping(Net):
    def forward(self, x):
        self.hidden = self.body(x)
        return self.last(self.hidden)


@pytest.mark.parametrize("device", ["cpu", pytest.param(GPU, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("module", [Net, Keeping])
def test_a_tracker_sees_the_eager_values_and_keeps_the_fast_path(module, device):
    default, eager = (
        fit(module, hooks=Tracker(), device=device, compile=c) for c in ("replay", False)
    )
    assert default.step_report_ == "replayed"
    torch.testing.assert_close(default.hooks_[0].rows, eager.hooks_[0].rows, rtol=1e-3, atol=1e-4)


def test_a_hook_that_sees_the_module_last_leaves_no_gradients_in_it():
    class Last(Hook):
        def on_train_end(self, run):
            self.gradient = run.module.last.weight.grad

    model = fit(hooks=Last())
    assert model.hooks_[0].gradient is None
    assert model.module_.last.weight.grad is None


def test_a_hook_at_the_end_of_short_epochs_keeps_the_fast_path():
    assert fit(hooks=lambda run: None, batch_size=50).step_report_ == "replayed"


class Focal(nn.Module):
    def __init__(self):
        super().__init__()
        self.gamma = 0.0

    def forward(self, output, target):
        losses = F.cross_entropy(output, target, reduction="none")
        return losses * (1.001 - (-losses).exp()) ** self.gamma


class Anneal(Hook):
    def __init__(self, loss, name):
        self.loss, self.name = loss, name

    def on_epoch_begin(self, run):
        setattr(self.loss, self.name, run.epoch / 10)


@pytest.mark.parametrize("cloned", [False, True])
@pytest.mark.parametrize("kind", ["an object", "a closure"])
@pytest.mark.parametrize(
    ("make", "name"), [(Focal, "gamma"), (nn.CrossEntropyLoss, "label_smoothing")]
)
def test_a_loss_that_a_hook_anneals_sees_the_new_value(make, name, kind, cloned):
    loss, net = make(), built(4, 3)

    class Closing(Hook):
        def on_epoch_begin(self, run):
            setattr(loss, name, run.epoch / 10)

    hook = Anneal(loss, name) if kind == "an object" else Closing()
    model = TorchClassifier(net, loss=loss, hooks=hook, **PLAIN)
    model = (clone(model) if cloned else model).fit(X, Y)
    assert model.step_report_ == "replayed"
    assert getattr(loss, name) == (0 if kind == "an object" else 0.3)
    assert getattr(loss, "reduction", "mean") == "mean"
    plain_loop(net, loss, lambda epoch: setattr(loss, name, epoch / 10))
    assert_same_weights(model, net, atol=1e-5)


class Scaled:
    def __init__(self, settings):
        self.settings = settings

    def __call__(self, output, target):
        return F.cross_entropy(output, target, reduction="none") * self.settings["gain"]


class Halve(Hook):
    def __init__(self, held):
        self.held = held

    def on_epoch_end(self, run):
        getattr(self.held, "settings", self.held)["gain"] /= 2


@pytest.mark.parametrize("held", ["the loss", "its dict", "a dict that it encloses"])
def test_what_a_hook_and_a_loss_both_hold_stays_one_thing(held):
    settings, net = {"gain": 1.0}, built(4, 3)
    loss = Scaled(settings) if "encloses" not in held else lambda *x: Scaled(settings)(*x)
    hook = Halve(loss if held == "the loss" else settings)
    model = clone(TorchClassifier(net, loss=loss, hooks=hook, **PLAIN))
    for _ in range(3):
        model.partial_fit(X, Y)
    assert settings["gain"] == (1 / 8 if "encloses" in held else 1)
    plain_loop(net, loss, lambda epoch: settings.update(gain=2 / 2**epoch))
    assert_same_weights(model, net, atol=1e-5)


def test_a_hook_that_gets_at_the_callers_module_is_warned_of():
    net = built(4, 3)
    for hook in (lambda run: net.last.weight.data.clamp_(-1, 1), Anneal(net.last, "gain")):
        with pytest.warns(UserWarning, match="run.module"):
            fit(net, hooks=hook)


def test_a_hook_that_changes_the_class_of_a_layer_takes_effect():
    def swap(run):
        run.module.body[2].__class__ = nn.SiLU

    same_as_eager(hooks=swap)


def test_a_kept_tensor_with_a_gradient_is_not_replayed():
    class Retaining(Net):
        def forward(self, x):
            self.hidden = self.body(x)
            self.hidden.retain_grad()
            return self.last(self.hidden)

    model = fit(Retaining, hooks=lambda run: run.module.hidden.grad.norm())
    assert model.step_report_.startswith("eager: it changes hidden")


def test_the_report_names_the_users_line_and_not_a_librarys():
    def seeded(self, x):
        return x * (torch.initial_seed() > 0)

    assert fit(with_forward(seeded)).step_report_.endswith("<locals>.seeded)")


def test_a_loss_keeps_its_own_state_to_itself_if_no_hook_refers_to_it():
    class Counting:
        calls = 0

        def __call__(self, output, target):
            self.calls += 1
            return F.cross_entropy(output, target, reduction="none")

    fit(loss=(loss := Counting()), hooks=Tracker())
    assert loss.calls == 0


@pytest.mark.parametrize("cloned", [False, True])
def test_a_loss_that_reaches_the_callers_weights_is_told_how_to_reach_the_copy(cloned):
    net = built(4, 3)

    def penalised(output, target, module):
        penalty = 0.01 * module.last.weight.abs().sum()
        return F.cross_entropy(output, target, reduction="none") + penalty

    wrong = TorchClassifier(net, loss=lambda output, target: penalised(output, target, net))
    with pytest.raises(ValueError, match=r"last.weight.*loss\(output, target, module\)"):
        (clone(wrong) if cloned else wrong).fit(X, Y)
    assert net.last.weight.grad is None

    model = TorchClassifier(net, loss=penalised, **PLAIN)
    model = (clone(model) if cloned else model).fit(X, Y)
    plain_loop(net, functools.partial(penalised, module=net))
    assert_same_weights(model, net, atol=1e-5)
    assert model.step_report_ == "replayed"
    expected = penalised(net(torch.tensor(X).float()), torch.tensor(Y), net).mean().item()
    assert pickle.loads(pickle.dumps(model)).evaluate(X, Y)["loss"] == pytest.approx(expected, 1e-4)


def test_a_loss_with_parameters_of_another_module_is_warned_of():
    teacher = nn.Linear(3, 3)
    with pytest.warns(UserWarning, match="not trained.*requires_grad"):
        fit(loss=lambda output, target: F.cross_entropy(teacher(output), target, reduction="none"))


def test_a_value_that_changes_in_every_step_is_named():
    class Warm(Hook):
        def on_batch_begin(self, run):
            run.module.body[3].p = run.global_step / 200

    report = same_as_eager(hooks=Warm()).step_report_
    assert report.startswith("eager: p is changed between steps")


@pytest.mark.parametrize("n_rows", [100, 600])
def test_an_audit_warns_of_a_change_that_comes_unannounced(n_rows):
    settings = {"gain": 1.0}

    class Meddling(skestim.metrics.Metric):
        def batch_sums(self, y_true, y_pred, sample_weight):
            settings["gain"] = 2.0
            return {"n": torch.ones(())}

        def from_sums(self, sums):
            return 0.0

    # Metrics are given their batches once there are a million values: here, after 64 steps.
    module = with_forward(lambda self, x: x * settings["gain"], last=lambda: nn.Linear(16, 1 << 14))
    model = TorchRegressor(module, metrics=[Meddling()], batch_size=1, max_epochs=1, device="cpu")
    with pytest.warns(RuntimeWarning, match="settings is changed between steps.*compile=False"):
        model.fit(blobs(n_rows)[0], np.eye(n_rows, 1 << 14))
    assert model.step_report_.startswith("eager: an audit found")


def test_an_audit_warns_of_a_change_that_no_footprint_shows():
    def switch(run):
        torch.set_default_dtype(torch.float64)

    module = with_forward(lambda self, x: x + torch.tensor(0.1).double().mul(1e8).frac().float())
    try:
        with pytest.warns(RuntimeWarning, match="gave another result"):
            fit(module, hooks=switch, max_epochs=30)
    finally:
        torch.set_default_dtype(torch.float32)
