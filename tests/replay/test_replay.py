"""A replayed step gives the eager step's result, or steps aside.

The same tests run on a GPU, where the replay is a graph.
"""

import cProfile
import itertools
import random
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import skestim
from skestim import Estimator, TorchClassifier, array_input_fn, heads
from skestim.hooks import Hook
from tests import simulator
from tests.support import (
    GPU,
    REPLAY,
    Annealed,
    Net,
    assert_same_weights,
    blobs,
    gpu_has_float64,
    sequences,
)

X, Y = blobs(200)


@pytest.fixture(params=["cpu", pytest.param(GPU, marks=pytest.mark.gpu)])
def device(request):
    return request.param


def train(module, device, head=None, data=(X, Y), epochs=10, **arguments):
    core = Estimator(
        module, head or heads.Classification(), device=device, random_state=0, **REPLAY | arguments
    )
    return core.train(array_input_fn(*data, batch_size=16, shuffle=True), epochs=epochs)


def assert_same_fit(first, second, device):
    assert_same_weights(first, second, atol=0 if device == "cpu" else 1e-3)
    if device == "cpu":
        assert first.history_ == second.history_


class Layers(Net):
    """Uses lists, dicts, slices and literals of its own, which are no state."""

    def forward(self, x):
        parts = []
        for shift in (0, 1):
            parts.append(torch.tensor(1.0, device=x.device).add_(shift) if x.is_cpu else shift)
        x[:, 0] = x[:, 1]
        return super().forward(x.mul_(0.5) + sum(parts))


class Attention(nn.Module):
    def __init__(self, n_outputs):
        super().__init__()
        self.table, self.unused = nn.Embedding(10, 8), nn.Linear(1, 1)
        self.norm, self.last = nn.LayerNorm(8), nn.Linear(8, n_outputs)

    def forward(self, ids):
        x = self.norm(self.table(ids))
        return self.last(F.gelu((x @ x.mT).softmax(dim=-1) @ x).mean(dim=1))


SAFE = {
    "plain": {"module": Net},
    "dropout and batch norm": {"module": Net, "module_params": {"dropout": 0.3, "norm": True}},
    "changes its input": {"module": Layers},
    "changes between epochs": {"module": Annealed},
    "attention": {"module": Attention, "data": (abs(X).astype(int), Y)},
    "images": {"module": skestim.nn.ImageCNN, "data": (X.reshape(-1, 1, 2, 2), Y)},
    "ensemble": {"module": skestim.nn.TabularNet, "module_params": {"n_members": 2}},
    "weights": {
        "module": Net,
        "head": heads.Classification(class_weight="balanced"),
        "data": (X, Y, X[:, 0] ** 2),
    },
    "outputs": {
        "module": skestim.nn.MLP,
        "head": heads.Multi([heads.Classification(), heads.Quantile(scale=True)]),
        "data": (X, (Y, X[:, 0])),
    },
    **{
        loss: {"module": Net, "head": heads.Regression(loss=loss), "data": (X, X[:, 0])}
        for loss in ("mse", "mae", "huber")
    },
    "multilabel": {"module": Net, "head": heads.Multilabel(), "data": (X, X > 1)},
    "a schedule of one's own": {"module": Net, "schedule": lambda done: max(1 - done, 0.1)},
    "own loss": {
        "module": Net,
        "head": heads.Regression(loss=lambda output, target: (output - target).abs().sum(dim=1)),
        "data": (X, X[:, :2]),
    },
    "all options": {
        "module": Net,
        "accumulate_steps": 2,
        "clip_norm": 0.1,
        "average_decay": 0.9,
        "schedule": "cosine",
        "freeze": "body",
        "metrics": ["accuracy", "log_loss"],
    },
    "another optimizer": {"module": Net, "optimizer": torch.optim.RMSprop},
    "bfloat16": {"module": Net, "precision": "bfloat16"},
    "float16": {"module": Net, "precision": "float16"},
}


@pytest.mark.parametrize("case", SAFE)
@pytest.mark.filterwarnings("ignore:The loss has never depended")
def test_a_replay_gives_the_eager_fit(case, device, capfd):
    # The short last batch comes once an epoch, so it takes ten for that to be replayed too.
    is_long = case in ("plain", "dropout and batch norm", "changes between epochs", "weights")
    arguments = {"device": device, "epochs": 10 if is_long else 3, **SAFE[case]}
    replayed, eager = train(**arguments), train(compile=False, **arguments)
    if (case, simulator.kind()) != ("float16", "mps"):  # Its fused kernels cannot skip a step.
        assert (replayed.step_report_, eager.step_report_) == ("replayed", "eager: compile=False")
    assert_same_fit(replayed, eager, device)
    assert not capfd.readouterr().err


CALLS = []


class Counting(Net):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * (2 if self.calls > 50 else 1)


class Logging(Net):
    def forward(self, x):
        log = CALLS
        log.append(1)
        return super().forward(x) * (2 if len(log) > 50 else 1)


class Branching(Net):
    def forward(self, x):
        return super().forward(x) * (2 if x.max() > 6.5 else 1)


class Listing(Net):
    def forward(self, x):
        return super().forward(x) * (2 if x.max().tolist() > 6.5 else 1)


class Masking(Net):
    def forward(self, x):
        return super().forward(x) + len(x[x > 6])


class PythonRandom(Net):
    def forward(self, x):
        return super().forward(x) * (2 if random.random() < 0.05 else 1)


class NumpyRandom(Net):
    def __init__(self, n_features, n_outputs):
        super().__init__(n_features, n_outputs)
        self.rng = np.random.default_rng(0)

    def forward(self, x):
        return super().forward(x) * (2 if self.rng.random() < 0.05 else 1)


class Iterating(Net):
    def __init__(self, n_features, n_outputs):
        super().__init__(n_features, n_outputs)
        self.steps = itertools.count()

    def forward(self, x):
        return super().forward(x) * (2 if next(self.steps) > 50 else 1)


class Reseeding(Net):
    def forward(self, x):
        noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
        return super().forward(x + noise.to(x.device))


class Registering(Net):
    def __init__(self, n_features, n_outputs):
        super().__init__(n_features, n_outputs)
        self.register_buffer("mean", torch.zeros(n_features))

    def forward(self, x):
        self.register_buffer("mean", 0.9 * self.mean + 0.1 * x.mean(dim=0))
        return super().forward(x - self.mean)


class Checking(Net):
    def forward(self, x):
        return (
            super().forward(x)
            * torch.linalg.cholesky(x.T @ x + torch.eye(4, device=x.device))[0, 0].tanh()
        )


UNSAFE = {
    Registering: "changes mean",
    Checking: "reads a tensor's values",
    Counting: "changes calls",
    Logging: "changes CALLS",
    Branching: "reads a tensor's values",
    Listing: "reads a tensor's values",
    Masking: "shapes that depend on the data",
    PythonRandom: "uses random.random",
    NumpyRandom: "uses rng",
    Iterating: "uses steps",
    Reseeding: "uses torch.Generator",
}


@pytest.mark.parametrize("module", UNSAFE)
def test_an_unsafe_module_runs_eagerly_and_is_called_once_a_step(module, device):
    fits = []
    for compile in ("replay", False):
        random.seed(0)
        CALLS.clear()
        fits.append(train(module, device, epochs=5, compile=compile))
        assert len(CALLS) == (65 if module is Logging else 0)
    assert UNSAFE[module] in fits[0].step_report_
    assert_same_fit(*fits, device)


def test_a_replay_that_differs_is_not_trusted(device):
    class Aliased(Net):
        """numpy moves the counter in its tensor's memory, and no kernel shows that."""

        def __init__(self, n_features, n_outputs):
            super().__init__(n_features, n_outputs)
            self.count = np.zeros(1)

        def forward(self, x):
            np.add(self.count, 0.01, out=self.count)
            return super().forward(x) + torch.full((), float(self.count[0]), device=x.device)

    assert train(Aliased, device).step_report_.startswith("eager")


def test_an_optimizer_that_replaces_the_weights_memory(device):
    class Descent(torch.optim.Optimizer):
        def __init__(self, parameters, lr=0.1):
            super().__init__(parameters, {"lr": lr})

        def step(self, closure):
            closure()
            for weight in self.param_groups[0]["params"]:
                weight.data = weight.data - 0.1 * weight.grad

    expected = train(Net, device, optimizer="sgd", lr=0.1)
    assert_same_weights(train(Net, device, optimizer=Descent), expected, atol=1e-5)


def test_a_stream_that_sets_what_the_module_reads(device):
    shared = {}

    class Reading(Net):
        def forward(self, x):
            return super().forward(x) / shared["passes"]

    def input_fn():
        shared["passes"] += 1
        return [(X[start : start + 10], Y[start : start + 10]) for start in range(0, 200, 10)]

    fits = []
    for compile in ("replay", False):
        shared["passes"] = 0
        core = Estimator(
            Reading, heads.Classification(3), compile=compile, device=device, random_state=0
        )
        fits.append(core.train(input_fn, epochs=3))
    assert_same_fit(*fits, device)


def test_float16_does_not_hide_gradients_that_are_never_finite(device):
    def loss(output, target):
        return torch.where(output > 0, output.sqrt(), 0).sum(dim=1)

    with pytest.raises(ValueError, match="diverged"):
        train(Net, device, heads.Classification(loss=loss), precision="float16")


def test_a_schedule_that_sets_what_the_module_reads(device):
    shared = {}

    def schedule(done):
        shared["temperature"] = 2 - done
        return 1

    class Reading(Net):
        def forward(self, x):
            return super().forward(x) / round(shared["temperature"])

    fits = [train(Reading, device, schedule=schedule, compile=c) for c in ("replay", False)]
    assert_same_fit(*fits, device)


def test_a_profiler_sees_every_step():
    with cProfile.Profile() as profile:
        core = train(Net, "cpu")
    assert core.step_report_ == "eager: a profiler is running"
    calls = [entry.callcount for entry in profile.getstats() if entry.code is Net.forward.__code__]
    assert calls == [core.global_step_]


@pytest.mark.skipif(sys.version_info < (3, 12), reason="sys.monitoring is new in Python 3.12")
def test_a_debugger_that_uses_sys_monitoring_is_noticed():
    sys.monitoring.use_tool_id(sys.monitoring.DEBUGGER_ID, "a debugger")
    try:
        assert train(Net, "cpu").step_report_ == "eager: a debugger is running"
    finally:
        sys.monitoring.free_tool_id(sys.monitoring.DEBUGGER_ID)
    assert train(Net, "cpu").step_report_ == "replayed"


def test_ragged_rows_run_eagerly(device):
    core = train(skestim.nn.TextCNN, device, data=(sequences(200), Y))
    assert core.step_report_ == "eager: its rows are ragged"


class Tempered(Net):
    temperature = 1.0

    def forward(self, x):
        return super().forward(x) / self.temperature


@pytest.mark.parametrize("event", ["on_epoch_end", "on_batch_end"])
def test_a_hook_that_changes_the_module_takes_effect(event, device):
    def cool(self, run):
        run.module.temperature = 1 + run.global_step // 40

    hook = type("Cool", (Hook,), {event: cool})()
    fits = [train(Tempered, device, hooks=hook, compile=compile) for compile in ("replay", False)]
    assert fits[0].step_report_ == "replayed"
    assert_same_fit(*fits, device)


def test_a_hook_on_the_module_that_records_sees_every_step(device):
    seen = []

    def module(n_features, n_outputs):
        net = Net(n_features, n_outputs)
        net.last.register_forward_hook(lambda *_: seen.append(1))
        return net

    assert train(module, device).global_step_ == len(seen)


@pytest.mark.parametrize("precision", ["bfloat16", "fp16"])
def test_16_bits_train_as_well_and_keep_float32_weights(precision, device):
    seen = set()

    class Noting(Net):
        def forward(self, x):
            output = super().forward(x)
            seen.add((self.training, output.dtype))
            return output

    settings = {"device": device, "max_epochs": 20, "random_state": 0}
    model = TorchClassifier(Noting, precision=precision, **settings).fit(X, Y)
    expected = TorchClassifier(Net, **settings).fit(X, Y).predict_proba(X)
    np.testing.assert_allclose(model.predict_proba(X), expected, atol=0.02)
    half = torch.bfloat16 if precision == "bfloat16" else torch.float16
    assert seen == {(True, half), (False, torch.float32)}


@pytest.mark.parametrize("factor", [1e-7, 1e3])
def test_float16_gradients_neither_vanish_nor_overflow(factor, device):
    def loss(output, target):
        return factor * F.cross_entropy(output, target, reduction="none")

    model = TorchClassifier(Net, loss=loss, precision="float16", device=device, random_state=0)
    assert model.set_params(optimizer__eps=1e-20, max_epochs=20).fit(X, Y).score(X, Y) > 0.97


@pytest.mark.parametrize("optimizer", ["adamw", "sgd", torch.optim.RMSprop])
def test_a_float16_step_that_overflows_is_skipped(optimizer, device):
    def loss(output, target):
        return F.mse_loss(output, target, reduction="none") * torch.where(target > 50, 1e30, 1e-2)

    def trained(targets):
        core = Estimator(
            Net,
            heads.Regression(loss=loss),
            optimizer=optimizer,
            weight_decay=0.5,
            precision="float16",
            device=device,
            random_state=0,
        )
        return core.train(lambda: [(X[:8], np.full(8, target)) for target in targets])

    good = [1.0] * 12
    assert_same_weights(trained([*good, 99.0]), trained(good))
    # Adam's count of steps has not moved either.
    assert_same_weights(trained([1.0, 99.0, 2.0]), trained([1.0, 2.0]), atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "device", ["cpu", pytest.param(GPU, marks=[pytest.mark.gpu, pytest.mark.cuda])]
)
def test_torch_compile_gives_the_eager_fit_and_a_plain_module(device):
    compiled = train(Net, device, compile=True)
    assert (compiled.step_report_, type(compiled.module_)) == ("compiled", Net)
    assert_same_weights(compiled, train(Net, device, compile=False), atol=1e-4)


def test_running_out_of_memory_names_the_remedy():
    class Greedy(Net):
        def forward(self, x):
            if len(x) > 100:
                raise torch.OutOfMemoryError("Tried to allocate 80 GiB.")
            return super().forward(x)

    model = TorchClassifier(Greedy, max_epochs=1, batch_size=50).fit(X, Y)
    with pytest.raises(torch.OutOfMemoryError, match=r"(?s)Lower batch_size.*80 GiB"):
        model.fit(X, Y, batch_size=200)
    for method, arguments in [(model.predict, [X]), (model.score, [X, Y])]:
        with pytest.raises(torch.OutOfMemoryError, match="fewer rows"):
            method(*arguments)


@pytest.mark.gpu
def test_a_gpu_that_is_really_full_leaves_the_estimator_usable():
    class Wide(Net):
        def forward(self, x):
            return super().forward(x) + x.new_zeros(1 << 40 if len(x) > 100 else 1)[0]

    model = TorchClassifier(Wide, device=GPU, max_epochs=1)
    with pytest.raises(torch.OutOfMemoryError, match="Lower batch_size"):
        model.fit(X, Y, batch_size=200)
    assert model.fit(X, Y, batch_size=50).global_step_ == 4


def test_a_stream_gives_the_model_of_the_same_rows_in_memory(device):
    batches = [(X[start : start + 20], Y[start : start + 20]) for start in range(0, 200, 20)]
    fits = [
        Estimator(Net, heads.Classification(3), device=device, random_state=0, **REPLAY).train(
            data, epochs=5
        )
        for data in (lambda: batches, array_input_fn(X, Y, batch_size=20))
    ]
    assert fits[0].step_report_ == "replayed"
    assert_same_fit(*fits, device)


@pytest.mark.parametrize("method", ["predict", "predict_proba", "decision_function"])
@pytest.mark.parametrize("module", [Net, None])
def test_a_few_rows_are_predicted_as_they_are_among_many(method, module, device):
    model = TorchClassifier(module, max_epochs=2, device=device).fit(X, Y * 10)
    respond = getattr(model, method)
    np.testing.assert_allclose(respond(X[::-1][:3]), respond(X)[::-1][:3], atol=1e-5)
    if device == "cpu" or gpu_has_float64():
        model.module_.double()
        np.testing.assert_allclose(respond(X[:1]), respond(X)[:1], atol=1e-9)
