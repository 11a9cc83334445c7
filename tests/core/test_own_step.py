"""batch_transform, train_step, other people's optimizers, and hooks that look into a step."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from torch import nn
from torch.nn import functional as F

from skestim import BatchedGridSearchCV, TorchClassifier, TorchRegressor, TorchTransformer
from skestim.hooks import Hook
from tests.plain import PLAIN, batches_of, cross_entropy, plain_loop, resumed, seeded
from tests.support import Net, assert_same_weights, blobs, built, weights_differ

X, Y = blobs(80)


def mixup(features, labels):
    soft = F.one_hot(labels, 3).float()
    return 0.7 * features + 0.3 * features.flip(0), 0.7 * soft + 0.3 * soft.flip(0)


@pytest.mark.parametrize("loss", [None, nn.CrossEntropyLoss(), lambda a, b: F.cross_entropy(a, b)])
def test_mixup_is_that_of_a_plain_loop_and_only_in_training(loss):
    net, settings = built(4, 3), {**PLAIN, "max_epochs": 6}
    model = TorchClassifier(net, loss=loss, batch_transform=mixup, metrics="accuracy", **settings)
    model.fit(X, Y, X_val=X, y_val=Y)
    expected = plain_loop(net, [mixup(*b) for b in batches_of(X, Y)], cross_entropy, epochs=6)
    assert_same_weights(model, expected, atol=1e-6)
    whole = cross_entropy(expected, *batches_of(X, Y, size=80)[0]).item()
    assert model.history_[-1]["val_loss"] == pytest.approx(whole, rel=1e-5)
    assert model.step_report_ == "replayed"


def test_soft_labels_count_by_the_weights_of_their_classes():
    net, weights = built(4, 3), torch.tensor([1.0, 5.0, 0.5])
    settings = {**PLAIN, "batch_size": 80, "class_weight": dict(enumerate(weights.tolist()))}
    model = TorchClassifier(net, batch_transform=mixup, **settings).fit(X, Y)

    def loss(net, x, y):
        return F.cross_entropy(net(x), y, weights, reduction="sum") / (y @ weights).sum()

    expected = plain_loop(net, [mixup(*batches_of(X, Y, size=80)[0])], loss)
    assert_same_weights(model, expected, atol=1e-6)


def test_soft_labels_of_one_logit_and_of_several_labels():
    def smooth(features, labels):
        return features, 0.1 + 0.8 * labels.float()

    def loss(net, x, y):
        return F.binary_cross_entropy_with_logits(net(x), smooth(x, y)[1].view(len(x), -1))

    for y, width in [(Y % 2, 1), (np.eye(3, dtype=int)[Y], 3)]:
        net = built(4, width)
        model = TorchClassifier(net, batch_transform=smooth, metrics="accuracy", **PLAIN).fit(X, y)
        assert_same_weights(model, plain_loop(net, batches_of(X, y), loss), atol=1e-6)


def test_a_transform_has_targets_in_their_own_units_and_may_add_rows():
    def mirror(features, labels):
        return torch.cat([features, -features]), torch.cat([labels, -labels])

    x = np.linspace(0.1, 1, 64)[:, None]
    model = TorchRegressor(Net, batch_transform=mirror, max_epochs=60, random_state=0)
    assert model.fit(x, 1000 * x[:, 0]).score(-x, -1000 * x[:, 0]) > 0.95


def test_a_random_transform_is_seeded_and_changes_no_data(tmp_path):
    def jitter(features, labels):
        return features.add_(torch.randn_like(features) * np.random.rand()), labels  # noqa: NPY002

    data = X.astype(np.float32)
    model = TorchClassifier(Net, batch_transform=jitter, **PLAIN).fit(data, Y)
    np.testing.assert_array_equal(data, X.astype(np.float32))
    assert_same_weights(resumed(model, tmp_path, data, Y), model)
    assert weights_differ(model, clone(model).set_params(batch_transform=None).fit(X, Y))
    assert clone(model).set_params(device=["cpu", "cpu"]).fit(X, Y).score(X, Y) > 0.8


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda x, y: x, r"must return \(features, labels\)"),
        (lambda x, y: (x, y / 2), "probability for each class"),
        (lambda x, y: (x, (y, y, 0.5)), "probability for each class"),
    ],
)
def test_what_a_transform_returns_is_checked(transform, message):
    with pytest.raises((TypeError, ValueError), match=message):
        TorchClassifier(Net, batch_transform=transform).fit(X, Y)


def adversarial(module, features, target, optimizer, loss_fn):
    features.requires_grad_()
    (slope,) = torch.autograd.grad(loss_fn(module(features), target), features)
    optimizer.zero_grad()
    loss = loss_fn(module(features.detach() + 0.3 * slope.sign()), target)
    loss.backward()
    optimizer.step()
    return loss


def test_an_adversarial_step_is_that_of_a_plain_loop(tmp_path):
    net, settings = built(4, 3), {**PLAIN, "optimizer": "adam", "clip_norm": 0.5}
    model = TorchClassifier(net, train_step=adversarial, metrics="accuracy", **settings).fit(X, Y)
    expected = copy.deepcopy(net)
    optimizer = torch.optim.Adam(expected.parameters(), 0.05)
    optimizer.register_step_pre_hook(
        lambda *_: nn.utils.clip_grad_norm_(expected.parameters(), 0.5) and None
    )
    for _ in range(3):
        losses = [adversarial(expected, *b, optimizer, F.cross_entropy) for b in batches_of(X, Y)]
    assert_same_weights(model, expected, atol=1e-6)
    assert model.history_[-1]["loss"] == pytest.approx(torch.stack(losses).mean().item(), rel=1e-5)
    assert model.history_[-1]["accuracy"] > 0.9
    assert model.step_report_ == "eager: it has a train_step"
    assert_same_weights(resumed(model, tmp_path, X, Y), model)
    assert_same_weights(
        pickle.loads(pickle.dumps(model)).partial_fit(X, Y), model.partial_fit(X, Y)
    )


def test_an_ordinary_step_has_the_schedule_weights_and_stopping_of_the_built_in_one():
    def ordinary(module, features, optimizer, loss_fn):
        optimizer.zero_grad()
        loss_fn(module(features)).backward()
        optimizer.step()

    settings = {"class_weight": {0: 3}, "early_stopping": True, "max_epochs": 4, "random_state": 0}
    model, weights = TorchClassifier(Net, **settings), np.arange(80) % 3 + 1
    stepped = clone(model).set_params(train_step=ordinary).fit(X, Y, weights)
    assert_same_weights(stepped, model.fit(X, Y, weights), atol=1e-5)
    assert stepped.history_[-1]["val_loss"] == pytest.approx(model.history_[-1]["val_loss"], 1e-4)
    searches = (
        search(stepped, {"lr": [1e-4, 0.1]}, cv=2) for search in (GridSearchCV, BatchedGridSearchCV)
    )
    np.testing.assert_equal(*(s.fit(X, Y).cv_results_["mean_test_score"] for s in searches))


class Gan(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator, self.critic = Net(4, 4), Net(4, 1)


def gan_step(module, features, optimizer):
    fake = module.generator(features.sin())
    losses = {
        "critic": lambda: (
            F.softplus(-module.critic(features)) + F.softplus(module.critic(fake.detach()))
        ),
        "generator": lambda: F.softplus(-module.critic(fake)),
    }
    for name, loss_of in losses.items():
        optimizer[name].zero_grad()
        (loss := loss_of().mean()).backward()
        optimizer[name].step()
    return loss


def test_a_gan_has_two_optimizers(tmp_path):
    gan = seeded(Gan)
    kinds = {"generator": torch.optim.Adam, "critic": partial(torch.optim.RMSprop, alpha=0.9)}
    settings = {**PLAIN, "optimizer": kinds, "param_groups": {"critic": {"lr": 0.01}}}
    model = TorchTransformer(gan, train_step=gan_step, **settings).fit(X)
    expected = copy.deepcopy(gan)
    optimizers = {
        "generator": kinds["generator"](expected.generator.parameters(), lr=0.05),
        "critic": kinds["critic"](expected.critic.parameters(), lr=0.01),
    }
    for (x,) in batches_of(X) * 3:
        gan_step(expected, x, optimizers)
    assert_same_weights(model, expected, atol=1e-6)
    assert_same_weights(resumed(model, tmp_path, X), model)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train_step": lambda module, batch: 0}, "argument named 'batch'"),
        ({"train_step": lambda module: None}, "must return its loss"),
        ({"train_step": lambda module: 0, "class_weight": {0: 2}}, "would be ignored"),
        ({"train_step": lambda module, optimizer: 0}, "changed no weight"),
        ({"accumulate_steps": 2}, "accumulate_steps"),
        ({"module": None}, "ensemble"),
        ({"device": ["cpu", "cpu"]}, "several processes"),
        ({"optimizer": {"body": "adam"}}, "No pattern in optimizer matches 'last.weight'"),
    ],
)
def test_what_a_step_cannot_do_is_refused(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        TorchClassifier(Net, train_step=adversarial).set_params(**settings).fit(X, Y)


def test_several_optimizers_need_no_step_of_the_users():
    net, kinds = built(4, 3), {"*.weight": torch.optim.Muon, "*": "adam"}
    model = TorchClassifier(net, **{**PLAIN, "optimizer": kinds}).fit(X, Y)
    expected = copy.deepcopy(net)
    optimizers = [
        kind([p for p in expected.parameters() if p.ndim == ndim], lr=0.05)
        for kind, ndim in [(torch.optim.Muon, 2), (torch.optim.Adam, 1)]
    ]
    for batch in batches_of(X, Y) * 3:
        expected.zero_grad()
        cross_entropy(expected, *batch).backward()
        for optimizer in optimizers:
            optimizer.step()
    assert_same_weights(model, expected, atol=1e-6)


class Sam(torch.optim.Optimizer):
    """It takes the gradients as given, and calls the closure once, at weights further up."""

    def __init__(self, params, lr=0.1, rho=0.2):
        super().__init__(params, {"lr": lr, "rho": rho})
        self.base = torch.optim.Adam(self.param_groups, lr=lr)

    @torch.no_grad()
    def step(self, closure):
        weights, rho = self.param_groups[0]["params"], self.param_groups[0]["rho"]
        norm = nn.utils.get_total_norm([weight.grad for weight in weights])
        starts = [weight.clone() for weight in weights]
        for weight in weights:
            weight.add_(weight.grad * rho / norm)
        with torch.enable_grad():
            closure()
        for weight, start in zip(weights, starts, strict=True):
            weight.copy_(start)
        self.base.step()


def test_an_optimizer_that_wraps_another_and_needs_gradients_first(tmp_path):
    net = built(4, 3)
    model = TorchClassifier(net, **{**PLAIN, "optimizer": Sam}).fit(X, Y)
    expected = copy.deepcopy(net)
    optimizer = Sam(expected.parameters(), lr=0.05)
    for batch in batches_of(X, Y) * 3:

        def closure(batch=batch):
            optimizer.zero_grad()
            cross_entropy(expected, *batch).backward()

        closure()
        optimizer.step(closure)
    assert_same_weights(model, expected, atol=1e-6)
    assert_same_weights(resumed(model, tmp_path, X, Y), model)


@pytest.mark.parametrize("name", ["AdamWScheduleFree", "SGDScheduleFree", "RAdamScheduleFree"])
def test_a_schedule_free_optimizer(name, tmp_path):
    kind, net = getattr(pytest.importorskip("schedulefree"), name), built(4, 3)
    settings = {**PLAIN, "optimizer": kind, "schedule": "auto"}
    model = TorchClassifier(net, **settings).fit(X, Y, X_val=X, y_val=Y)
    expected = copy.deepcopy(net)
    optimizer = kind(expected.parameters(), lr=0.05)
    for _ in range(3):
        optimizer.train()
        for batch in batches_of(X, Y):
            optimizer.zero_grad()
            cross_entropy(expected, *batch).backward()
            optimizer.step()
        optimizer.eval()
    assert_same_weights(model, expected, atol=1e-6)
    assert model.history_[-1]["val_loss"] == pytest.approx(model.evaluate(X, Y)["loss"])
    assert_same_weights(resumed(model, tmp_path, X, Y), model, atol=1e-6)
    halfway = pickle.loads(pickle.dumps(clone(model).set_params(max_epochs=2).fit(X, Y)))
    assert_same_weights(halfway.partial_fit(X, Y), model)
    if name == "AdamWScheduleFree":  # Processes take seconds to start, and treat all three alike.
        assert_same_weights(clone(model).set_params(device=["cpu"] * 2).fit(X, Y), model, atol=1e-4)


def test_a_hook_sees_the_batch_the_gradients_and_the_optimizer_and_changes_nothing():
    class Watch(Hook):
        def on_gradients(self, run):
            twin = copy.deepcopy(run.module)
            (expected,) = torch.autograd.grad(cross_entropy(twin, *run.batch), twin.last.bias)
            torch.testing.assert_close(run.module.last.bias.grad, expected)

        def on_batch_end(self, run):
            assert run.optimizer.param_groups[0]["lr"] == pytest.approx(run.lr)
            self.count = run.optimizer.state[run.module.last.bias]["step"].item()

    model = TorchClassifier(Net, clip_norm=0.01, batch_size=16, max_epochs=6, random_state=0)
    watched = clone(model).set_params(hooks=Watch()).fit(X, Y)
    assert_same_weights(watched, model.fit(X, Y))
    assert watched.hooks_[0].count == 30
    assert watched.step_report_ == "replayed"


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.RMSprop])
@pytest.mark.parametrize("option", ["lr", "weight_decay"])
def test_a_hook_sets_options_and_gradients_as_in_a_plain_loop(kind, option, tmp_path):
    class Steer(Hook):
        def on_gradients(self, run):
            run.module.last.weight.grad[0] = 0

        def on_epoch_end(self, run):
            if run.global_step % 5 == 0:
                run.optimizer.param_groups[0][option] += 0.01

    net, settings = built(4, 3), {**PLAIN, "optimizer": kind, "max_epochs": 5}
    model = TorchClassifier(net, hooks=[Steer()], **settings).fit(X, Y)
    expected = copy.deepcopy(net)
    optimizer = kind(expected.parameters(), lr=0.05)
    for _ in range(5):
        for batch in batches_of(X, Y):
            optimizer.zero_grad()
            cross_entropy(expected, *batch).backward()
            expected.last.weight.grad[0] = 0
            optimizer.step()
        optimizer.param_groups[0][option] += 0.01
    assert_same_weights(model, expected, atol=1e-4)
    assert_same_weights(resumed(model, tmp_path, X, Y), model, atol=1e-4)


def test_a_hook_sets_the_options_of_the_default_networks_optimizer():
    def set_all(name, run):
        for group in run.optimizer.param_groups:
            group[name] = 0.0

    model = TorchClassifier(schedule="constant", average_decay=None, random_state=0)
    model.set_params(early_stopping=False, max_epochs=1)
    halted = clone(model).set_params(max_epochs=3, hooks=partial(set_all, "lr")).fit(X, Y)
    assert_same_weights(halted, model.fit(X, Y))
    undecayed = clone(model).set_params(weight_decay=0.0).fit(X, Y)
    hook = type("Undecay", (Hook,), {"on_train_begin": lambda _, run: set_all("weight_decay", run)})
    assert_same_weights(model.set_params(hooks=hook()).fit(X, Y), undecayed)


def test_a_hook_steps_a_scheduler_after_each_batch():
    class EachBatch(Hook):
        def on_train_begin(self, run):
            self.scheduler = torch.optim.lr_scheduler.LambdaLR(
                run.optimizer, lambda step: step / 15
            )

        def on_batch_end(self, run):
            self.scheduler.step()

    net, shares = built(4, 3), iter(np.arange(15) / 15)
    model = TorchClassifier(net, hooks=EachBatch(), **PLAIN).fit(X, Y)
    expected = plain_loop(net, batches_of(X, Y), lambda *a: next(shares) * cross_entropy(*a))
    assert_same_weights(model, expected, atol=1e-6)


def test_max_time_brings_the_schedule_to_its_end_and_spare_time_changes_nothing():
    model = TorchClassifier(Net, lr=0.01, max_epochs=10**7, max_time=1, random_state=0).fit(X, Y)
    rates = [row["lr"] for row in model.history_]
    assert rates[-1] < max(rates) / 2 > 0.001
    model.set_params(max_epochs=3, max_time=1e4).fit(X, Y)
    assert_same_weights(model, clone(model).set_params(max_time=None).fit(X, Y))
