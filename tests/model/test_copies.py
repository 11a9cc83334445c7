"""A fit trains a whole copy of the caller's module, or says why there can be none."""

import copy
import functools
import logging
import queue
import sys
import threading
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.model_selection import cross_val_score
from torch import nn
from torch.nn.utils import parametrizations, prune

from skestim import TorchClassifier
from skestim.hooks import Hook
from tests.support import Net, assert_same_weights, blobs, built, weights_of

X, Y = blobs(48)
FEATURES, LABELS = torch.tensor(X, dtype=torch.float32), torch.tensor(Y)
SGD = {"optimizer": "sgd", "lr": 0.1, "weight_decay": 0, "schedule": "constant", "max_epochs": 3}
SGD |= {"optimizer_params": {"momentum": 0}, "batch_size": 48, "shuffle": False, "encode": False}
SGD |= {"device": "cpu"}
ROUTES = {
    "fit": lambda module: TorchClassifier(module, **SGD),
    "clone": lambda module: clone(TorchClassifier(module, **SGD)),
    "deepcopy": lambda module: copy.deepcopy(TorchClassifier(module, **SGD)),
    "factory": lambda module: clone(TorchClassifier(lambda: module, **SGD)),
    "partial": lambda module: clone(TorchClassifier(functools.partial(lambda m: m, module), **SGD)),
    "params": lambda module: clone(
        TorchClassifier(lambda inner: inner, module_params={"inner": module}, **SGD)
    ),
}


def trained_by_hand(module):
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        nn.functional.cross_entropy(module.train()(FEATURES), LABELS).backward()
        optimizer.step()
    return module


class Indirect(Net):
    """Calls its body through whatever `link` makes of it."""

    def __init__(self, link):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            super().__init__(4, 3, norm=True)
        self.held, self.use = link(self)

    def run_body(self, x):
        return self.body(x)

    def forward(self, x):
        return self.last(self.use(self.held, x))


def called(held, x):
    return held(x)


def recursive(net):
    def run(x, depth=1):
        return run(x, depth - 1) if depth else net.body(x)

    return run, called


def hooked(net):
    net.last.register_forward_hook(lambda _, __, output: output + net.body[0].bias[:3])
    return net.body, called


def scaled_by(view):
    return lambda held, x: held(x) * (1 + view)


class Slotted:
    __slots__ = ("function",)

    def __init__(self, function):
        self.function = function


LINKS = {
    "list": lambda net: ([lambda x: net.body(x)], lambda held, x: held[0](x)),
    "dict": lambda net: ({"a": (lambda x: net.body(x),)}, lambda held, x: held["a"][0](x)),
    "partial": lambda net: (functools.partial(lambda k, x: k * net.body(x), 2), called),
    "method": lambda net: (net.run_body, called),
    "made method": lambda net: (types.MethodType(lambda _, x: net.body(x), net), called),
    "default": lambda net: (lambda x, body=net.body: body(x), called),
    "keyword": lambda net: (lambda x, *, body=net.body: body(x), called),
    "decorated": lambda net: (torch.enable_grad()(lambda x: net.body(x)), called),
    "slots": lambda net: (Slotted(lambda x: net.body(x)), lambda held, x: held.function(x)),
    "weakref": lambda net: (weakref.ref(net), lambda held, x: held().body(x)),
    "proxy": lambda net: ([weakref.proxy(net.body)], lambda held, x: held[0](x)),
    "weak method": lambda net: (weakref.WeakMethod(net.run_body), lambda held, x: held()(x)),
    "builtin": lambda net: (net.body[0].bias.mul, lambda held, x: held(net.body(x))),
    "view": lambda net: (net.body[0].weight.t(), lambda held, x: net.body(x) + x @ held),
    "enclosed view": lambda net: (net.body, scaled_by(net.last.weight.data[1])),
    "view of a buffer": lambda net: (net.body, scaled_by(net.body[1].running_mean[:1])),
    "recursive": recursive,
    "forward hook": hooked,
}


@pytest.mark.parametrize(
    ("link", "route"),
    [(link, "clone") for link in LINKS] + [("list", route) for route in ROUTES if route != "clone"],
)
def test_the_copy_trains_and_the_original_is_untouched(link, route):
    module = Indirect(LINKS[link])
    before = weights_of(module)
    model = ROUTES[route](module).fit(X, Y)
    assert_same_weights(module, before)
    assert all(weight.grad is None for weight in module.parameters())
    assert_same_weights(model, trained_by_hand(module), atol=1e-5)


@pytest.mark.parametrize("link", ["list", "view", "builtin", "enclosed view", "view of a buffer"])
def test_a_class_may_refer_to_its_own_weights(link):
    model = TorchClassifier(Indirect, module_params={"link": LINKS[link]}, **SGD).fit(X, Y)
    assert_same_weights(model, trained_by_hand(Indirect(LINKS[link])), atol=1e-5)


def test_a_factory_that_borrows_weights_buffers_or_layers_leaves_them_alone():
    donor, norm, count = built(4, 3), nn.BatchNorm1d(4, affine=False), torch.zeros(())
    before = weights_of(donor)

    def tied():
        net = Net(4, 3)
        net.last.weight = donor.last.weight
        net.register_buffer("count", count)
        net.register_forward_pre_hook(lambda layer, _: layer.count.add_(1) and None)
        return net

    def hidden():
        net = Net(4, 3)
        net.register_forward_pre_hook(lambda _, inputs: norm(*inputs))
        return net

    assert TorchClassifier(tied, **SGD).fit(X, Y).module_.count >= 3
    for factory in (hidden, lambda: nn.Sequential(norm, Net(4, 3))):
        TorchClassifier(factory, **SGD).fit(X, Y)
    assert_same_weights(donor, before)
    assert (count, norm.num_batches_tracked, donor.last.weight.grad) == (0, 0, None)


def test_a_layer_with_no_weights_is_not_borrowed_either():
    dropout = nn.Dropout()

    def factory(layer=None):
        return nn.Sequential(layer or dropout, Net(4, 3))

    for module in (factory, functools.partial(lambda layer: factory(layer), dropout)):
        assert not TorchClassifier(module, **SGD).fit(X, Y).module_.training
        assert dropout.training


def test_a_layer_from_a_cache_is_not_trained_in_place():
    @functools.cache
    def pretrained():
        return built(4, 3)

    model = TorchClassifier(lambda: nn.Sequential(pretrained()), **SGD)
    assert_same_weights(clone(model).fit(X, Y), clone(model).fit(X, Y))
    assert_same_weights(pretrained(), built(4, 3))


class Caching(Net):
    def __init__(self):
        super().__init__(4, 3)
        self.scale = functools.cache(self.uncached_scale)

    def uncached_scale(self, width):
        return torch.ones(width)

    def forward(self, x):
        return super().forward(x * self.scale(4))


class Uncopyable(Net):
    def __deepcopy__(self, memo):
        raise RuntimeError("It cannot be copied.")


@pytest.mark.parametrize("module", [Caching, Uncopyable])
def test_a_module_that_is_all_new_need_not_be_copyable(module):
    model = TorchClassifier(module, **SGD | {"random_state": 0})
    assert_same_weights(clone(model).fit(X, Y), model.fit(X, Y))


def test_a_module_that_cannot_be_copied_may_borrow_no_weight():
    donor = built(4, 3)

    def tied():
        net = Uncopyable(4, 3)
        net.last.weight.data = donor.last.weight.data
        return net

    with pytest.raises(RuntimeError, match="cannot be copied"):
        TorchClassifier(tied, **SGD).fit(X, Y)


def test_a_new_module_shares_the_lists_and_generators_that_it_was_given():
    seen = []

    class Reporting(Net):
        def __init__(self, log=None):
            super().__init__(4, 3)
            self.log, self.rng = seen if log is None else log, torch.default_generator

        def forward(self, x):
            self.log.append(len(x))
            return super().forward(x)

    class Builder:
        def __init__(self):
            self.log = []

        def build(self):
            return Reporting(self.log)

    given, builder = [], Builder()
    for factory, log in [
        (Reporting, seen),
        (lambda: Reporting(), seen),
        (functools.partial(Reporting, log=given), given),
        (builder.build, builder.log),
    ]:
        module = TorchClassifier(factory, **SGD).fit(X, Y).module_
        assert module.log is log
        assert module.rng is torch.default_generator


SCRIPT = """
import functools, torch
from tests.support import Net

class Mine(Net):
    def forward(self, x):
        return self.last(self.features(x))

    def features(self, x):
        return {features}

    def never_called(self):
        return net

def helper(x):
    return net.body(x)

net, teacher = Mine(4, 3), Net(4, 3).requires_grad_(False)
net.body.requires_grad_(False)
parts, settings = [net.body], {{"net": net, "scale": 2}}
{more}
"""


def script(features, more=""):
    namespace = {}
    exec(SCRIPT.format(features=features, more=more), namespace)
    return namespace["net"]


@pytest.mark.parametrize(
    ("features", "more", "message"),
    [
        ("net.body(x)", "", "Mine.features .* through 'net'.*through self"),
        ("helper(x)", "", "helper .* through 'net'"),
        ("parts[0](x)", "", "through 'parts'"),
        ("settings['net'].body(x)", "", "through 'settings'"),
        ("self.f[0](x)", "net.f = [lambda x: net.body(x)]", "<lambda> .* through 'net'"),
        ("self.f(x)", "net.f = functools.cache(net.body)", "would share a .* cache"),
    ],
)
def test_a_way_back_that_cannot_be_rebound_is_an_error(features, more, message):
    for route in ("fit", "clone", "factory"):
        with pytest.raises(ValueError, match=message):
            ROUTES[route](script(features, more)).fit(X, Y)


def test_globals_that_are_no_part_of_the_module_are_fine():
    module = script("self.body(x) * settings['scale'] + teacher.body(x)")
    assert_same_weights(ROUTES["clone"](module).fit(X, Y), trained_by_hand(module), atol=1e-5)


def old_weight_norm(layer):
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return nn.utils.weight_norm(layer)


RECOMPUTED = {
    "weight_norm": old_weight_norm,
    "spectral_norm": nn.utils.spectral_norm,
    "prune": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
}
AWKWARD = {
    **{name: lambda net, change=change: change(net.last) for name, change in RECOMPUTED.items()},
    "parametrized": lambda net: parametrizations.weight_norm(net.last),
    "activations": lambda net: setattr(net, "kept", {"all": [net.body(FEATURES)]}),
    "lock": lambda net: setattr(net, "locks", [threading.Lock(), threading.RLock()]),
    "logger": lambda net: setattr(net, "log", logging.getLogger("net")),
    "file": lambda net: setattr(net, "log", types.SimpleNamespace(file=sys.__stderr__)),
    "python module": lambda net: setattr(net, "backend", np),
    "generators": lambda net: setattr(net, "rngs", [torch.Generator(), (n for n in range(3))]),
    "hook on a gradient": lambda net: net.last.weight.register_hook(lambda g: g * net.last.bias[0]),
    "hook after it": lambda net: net.last.bias.register_post_accumulate_grad_hook(
        lambda weight: weight.grad.neg_().any() and None
    ),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_modules_that_deepcopy_refuses_or_spoils(name):
    AWKWARD[name](module := built(4, 3))
    models = [ROUTES[route](module).fit(X, Y) for route in ("clone", "deepcopy", "params")]
    twin = copy.deepcopy(models[0])
    np.testing.assert_array_equal(twin.predict_proba(X), models[0].predict_proba(X))
    expected = trained_by_hand(module)
    for model in models:
        assert_same_weights(model, expected, atol=1e-5)


def test_lazy_recurrent_scripted_and_compiled_modules_clone():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.GRU(4, 3)

        def forward(self, x):
            return self.rnn(x[None])[0][0]

    lazy = nn.Sequential(nn.LazyBatchNorm1d(), nn.LazyLinear(3))
    seeded = TorchClassifier(lazy, **SGD, random_state=0)
    assert cross_val_score(seeded, X, Y, cv=2, error_score="raise").all()
    assert lazy[1].has_uninitialized_params()
    with warnings.catch_warnings(action="ignore"):
        scripted = nn.Sequential(torch.jit.script(nn.Linear(4, 3)))
    for module in (Recurrent(), scripted, torch.compile(Indirect(LINKS["list"]), backend="eager")):
        model = ROUTES["clone"](module).fit(X, Y)
        assert_same_weights(model, trained_by_hand(module), atol=1e-5)


def test_what_a_module_reports_to_is_shared_and_its_own_state_is_not():
    module, seen = built(4, 3), []
    module.queue, module.sizes = queue.Queue(), []
    module.last.weight.group = "head"

    def report(layer, inputs):
        seen.append(len(*inputs))
        module.sizes.append(len(*inputs))
        layer.queue.put(len(*inputs))

    module.register_forward_pre_hook(report)
    trained = ROUTES["clone"](module).fit(X, Y).module_
    assert seen[:3] == [48] * 3
    assert seen == trained.sizes == list(module.queue.queue)
    assert (module.sizes, trained.last.weight.group) == ([], "head")


class Failing(Hook):
    def on_epoch_end(self, run):
        raise RuntimeError("crash")


@pytest.mark.parametrize("name", RECOMPUTED)
def test_a_recomputed_weight_is_the_one_in_use(name, tmp_path):
    def check(model):
        layer = model.module_.last
        shown = layer.weight.detach().clone()
        torch.testing.assert_close(shown, (layer(torch.eye(16)) - layer.bias).t().detach())

    RECOMPUTED[name]((module := built(4, 3)).last)
    model = TorchClassifier(module, model_dir=tmp_path, **SGD)
    check(model.fit(X, Y))
    check(model.fit(X, Y, resume=True))
    check(clone(model).set_params(average_decay=0.9).fit(X, Y))
    check(model.fit(X, Y, X_val=X, y_val=(Y + 1) % 3))
    assert model.best_epoch_ == 1
    with pytest.raises(RuntimeError, match="crash"):
        model.set_params(hooks=Failing()).partial_fit(X, Y)
    check(model)
