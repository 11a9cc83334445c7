"""A recipe's update rules, kernels of a user's, and hooks that drive torch's optimizer."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

from skestim import BatchedGridSearchCV, Recipe, TorchClassifier
from skestim.hooks import Hook
from tests.plain import PLAIN, batches_of, cross_entropy, resumed
from tests.support import assert_same_weights, blobs, built, run_python, weights_of

X, Y = blobs(80)
SETTINGS = PLAIN | {"lr": 0.01, "max_epochs": 5, "device": "cpu"}


def plain_loop(net, *optimizers, hook=None):
    hook, run = hook or Hook(), SimpleNamespace(module=net, optimizer=optimizers[0])
    hook.on_train_begin(run)
    for run.epoch in range(1, SETTINGS["max_epochs"] + 1):
        for batch in batches_of(X, Y):
            net.zero_grad()
            cross_entropy(net, *batch).backward()
            for optimizer in optimizers:
                optimizer.step()
            hook.on_batch_end(run)
        hook.on_epoch_end(run)
    return net


def with_recipe(**arguments):
    def make():
        return built(4, 3)

    make.recipe = Recipe(**arguments)
    return make


class Momentum(torch.optim.Optimizer):
    stacks = True

    def __init__(self, params, lr=0.1, weight_decay=0.0, share=0.3):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "share": share})

    def step(self):
        for group in self.param_groups:
            self.kernel(group, [self.state[p] for p in group["params"]], group["lr"])(None)

    @staticmethod
    def kernel(group, states, lr):
        pairs = [
            (weight, state.setdefault("mean", torch.zeros_like(weight)))
            for weight, state in zip(group["params"], states, strict=True)
        ]

        @torch.no_grad()
        def update(skip):
            for weight, mean in pairs:
                mean.lerp_(weight.grad, group["share"])
                weight.sub_(lr * (mean + group["weight_decay"] * weight))

        return update


class Twice(Momentum):
    """It inherits a kernel that does not do as its step."""

    def step(self):
        super().step()
        super().step()


@pytest.mark.parametrize("kind", [torch.optim.RMSprop, torch.optim.Rprop, Momentum, Twice])
def test_an_update_rule_takes_its_parameters_from_adamw(kind, tmp_path):
    make = with_recipe(update_rules={"*.weight": kind}, weight_decay=0.1)
    model = TorchClassifier(make, **SETTINGS | {"optimizer": "auto"}).fit(X, Y)
    net, decay = make(), {} if kind is torch.optim.Rprop else {"weight_decay": 0.1}
    weights, biases = ([p for p in net.parameters() if p.ndim == ndim] for ndim in (2, 1))
    plain_loop(net, kind(weights, 0.01, **decay), torch.optim.AdamW(biases, 0.01, weight_decay=0.1))
    assert_same_weights(model, net, atol=1e-6)
    assert (model.step_report_ == "replayed") == (kind is not Twice)
    assert_same_weights(resumed(model, tmp_path, X, Y), model)


def test_a_kernel_of_the_users_is_stacked():
    def note(model, X, y):
        stacked[model.lr] = weights_of(model)
        return 0

    make = with_recipe(update_rules={"*.weight": Momentum}, weight_decay=0.1)
    model = TorchClassifier(make, **SETTINGS | {"optimizer": "auto", "max_epochs": 7})
    stacked, rows = {}, np.arange(80)
    search = BatchedGridSearchCV(
        model, {"lr": [0.01, 0.02, 0.03]}, scoring=note, cv=[(rows, rows)], refit=False
    )
    assert search.fit(X, Y).stacks_ == [{"n_fits": 3, "note": "stacked"}]
    for lr, weights in stacked.items():
        assert_same_weights(model.set_params(lr=lr).fit(X, Y), weights, atol=1e-5)


class RollsBack(Hook):
    def on_epoch_end(self, run):
        if run.epoch == 1:
            self.saved = copy.deepcopy(run.optimizer.state_dict())
        if run.epoch == 3:
            run.optimizer.load_state_dict(self.saved)
        run.optimizer.param_groups[0]["lr"] *= 0.5


class Forgets(Hook):
    def on_epoch_end(self, run):
        if run.epoch == 3:
            run.optimizer.state.clear()


class Maximizes(Hook):
    def on_epoch_end(self, run):
        run.optimizer.param_groups[0]["maximize"] = run.epoch == 3


class ShrinksAfterEachUpdate(Hook):
    def on_train_begin(self, run):
        bias = run.module.last.bias.detach()
        run.optimizer.register_step_post_hook(lambda *_: bias.mul_(0.9))


class Cycles(Hook):
    def on_train_begin(self, run):
        self.scheduler = lr_scheduler.OneCycleLR(run.optimizer, 0.05, total_steps=26)

    def on_batch_end(self, run):
        self.scheduler.step()


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.SGD])
@pytest.mark.parametrize("hook", [RollsBack, Forgets, Maximizes, ShrinksAfterEachUpdate, Cycles])
def test_a_hook_drives_the_optimizer_as_in_a_plain_loop(hook, kind):
    net = built(4, 3)
    model = TorchClassifier(net, hooks=hook(), **SETTINGS | {"optimizer": kind}).fit(X, Y)
    assert_same_weights(model, plain_loop(net, kind(net.parameters(), 0.01), hook=hook()), 1e-6)


def test_a_hooks_scheduler_outlasts_unfreezing():
    class Thaws(Cycles):
        def on_epoch_end(self, run):
            run.module.requires_grad_(True)

    net = built(4, 3)
    net.body.requires_grad_(False)
    model = TorchClassifier(net, hooks=Thaws(), **SETTINGS | {"optimizer": "adam"}).fit(X, Y)
    plain_loop(net, torch.optim.Adam(net.parameters(), 0.01), hook=Thaws())
    assert_same_weights(model, net, atol=1e-6)


def test_a_hook_reaches_the_rate_of_a_sparse_embedding():
    def halt(run):
        for group in run.optimizer.param_groups:
            group["lr"] = 0.0

    def make():
        return torch.nn.EmbeddingBag(9, 3, sparse=True), torch.nn.Linear(3, 3)

    ids, settings = abs(X).astype(int), SETTINGS | {"optimizer": "adam", "max_epochs": 1}
    model = TorchClassifier(lambda: torch.nn.Sequential(*make()), **settings).fit(ids, Y)
    expected = weights_of(model)
    assert_same_weights(model.set_params(max_epochs=2, hooks=halt).fit(ids, Y), expected)


def test_a_list_by_pattern_covers_the_parameters_without_decay():
    make = with_recipe(weight_decay=0.5, without_decay=("*.bias",))
    factors = [lambda epoch: 0.5**epoch, lambda epoch: 1 + epoch]
    model = TorchClassifier(make, **SETTINGS | {"optimizer": "adamw"}, param_groups={"last": {}})
    model.set_params(schedule=lr_scheduler.LambdaLR, schedule_params={"lr_lambda": factors})
    net = make()
    groups = [
        {"params": [weight], "weight_decay": 0.5 if weight.ndim == 2 else 0}
        for weight in (*net.last.parameters(), *net.body.parameters())
    ]
    optimizer = torch.optim.AdamW(groups, 0.01)
    scheduler = lr_scheduler.LambdaLR(optimizer, [factors[0]] * 2 + [factors[1]] * 2)
    hook = type("Steps", (Hook,), {"on_epoch_end": lambda *_: scheduler.step()})()
    assert_same_weights(model.fit(X, Y), plain_loop(net, optimizer, hook=hook), atol=1e-6)


def test_a_scheduler_drives_several_optimizers():
    net, kinds = built(4, 3), {"body": torch.optim.RMSprop, "last": torch.optim.Adam}
    model = TorchClassifier(net, **SETTINGS | {"optimizer": kinds, "lr": "auto"})
    model.set_params(schedule=lr_scheduler.ExponentialLR, schedule_params={"gamma": 0.5})
    model.set_params(param_groups={"last": {"lr": 0.02}}).fit(X, Y)
    optimizers = [kinds["body"](net.body.parameters()), kinds["last"](net.last.parameters(), 0.02)]
    schedulers = [lr_scheduler.ExponentialLR(optimizer, 0.5) for optimizer in optimizers]
    hook = type("Steps", (Hook,), {"on_epoch_end": lambda *_: [s.step() for s in schedulers]})()
    assert_same_weights(model, plain_loop(net, *optimizers, hook=hook), atol=1e-6)


def test_what_a_hook_would_do_in_vain_is_refused():
    def add_group(run):
        run.optimizer.add_param_group({"params": [torch.ones(1, requires_grad=True)]})

    model = TorchClassifier(built(4, 3), **SETTINGS)
    with pytest.raises(ValueError, match="argument param_groups"):
        model.set_params(hooks=add_group).fit(X, Y)
    with pytest.raises(ValueError, match="scheduler would overwrite it"):
        model.set_params(hooks=RollsBack(), schedule=lr_scheduler.LinearLR).fit(X, Y)


def test_a_plain_fit_does_not_wait_for_torchs_compiler_to_be_imported():
    code = """
        import sys
        from skestim import TorchClassifier
        from tests.support import blobs
        had_it = "torch._dynamo" in sys.modules
        TorchClassifier(max_epochs=1, hooks=lambda run: run.lr).fit(*blobs())
        print(had_it, "torch._dynamo" in sys.modules)
    """
    assert run_python(code).split() == ["False", "False"]
