"""What a graph can hold, how a wrong one is told from rounding, and what happens when it fails."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from skestim import BatchedGridSearchCV, Estimator, TorchClassifier, array_input_fn, heads
from tests.support import GPU, REPLAY, Net, assert_same_weights, blobs

pytestmark = pytest.mark.gpu

X, Y = blobs(192)
STEPS = np.stack([X, X[:, ::-1], -X], axis=1)


def train(module=Net, device=GPU, data=X, loss=None, **arguments):
    head = heads.Classification(loss=loss)
    core = Estimator(module, head, device=device, random_state=0, **REPLAY | arguments)
    return core.train(array_input_fn(data, Y, batch_size=16, shuffle=True), epochs=3)


def assert_is_eager_fit(core, **arguments):
    assert_same_weights(core, train(compile=False, **arguments), atol=1e-4)


class Transformer(nn.Module):
    def __init__(self, n_outputs, dropout):
        super().__init__()
        self.first, self.last = nn.Linear(4, 16), nn.Linear(16, n_outputs)
        self.layer = nn.TransformerEncoderLayer(16, 2, 16, dropout, batch_first=True)

    def forward(self, x):
        return self.last(self.layer(self.first(x)).mean(dim=1))


class Recurrent(nn.Module):
    def __init__(self, n_outputs, kind, **options):
        super().__init__()
        self.rnn = kind(4, 8, num_layers=2, batch_first=True, **options)
        self.last = nn.Linear(8, n_outputs)

    def forward(self, x):
        return self.last(self.rnn(x)[0][:, -1])


@pytest.mark.parametrize(
    "module",
    [
        partial(Transformer, dropout=0.0),
        partial(Transformer, dropout=0.3),
        partial(Recurrent, kind=nn.LSTM),
        partial(Recurrent, kind=nn.GRU),
    ],
)
def test_fused_attention_and_rnns_are_replayed(module):
    arguments = {"module": module, "data": STEPS, "optimizer": "sgd"}
    core = train(**arguments)
    assert core.step_report_ == "replayed"
    assert_is_eager_fit(core, **arguments)


def test_dropout_within_an_rnn_is_not_replayed():
    core = train(partial(Recurrent, kind=nn.LSTM, dropout=0.5), data=STEPS)
    assert core.step_report_.startswith("eager")


WEIGHTS = torch.tensor([1.0, 5.0, 0.2])


def in_a_closure(weights):
    return lambda output, target: (
        F.cross_entropy(output, target, reduction="none") * weights[target]
    )


class InAnAttribute(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = WEIGHTS

    def forward(self, output, target):
        return F.cross_entropy(output, target, self.weights, reduction="none")


LOSSES = {
    "partial": partial(F.cross_entropy, weight=WEIGHTS),
    "closure": in_a_closure(WEIGHTS),
    "global": lambda output, target: -(output.log_softmax(1) * WEIGHTS).gather(1, target[:, None]),
    "literal": lambda out, target: F.cross_entropy(
        out, target, torch.tensor([1, 5, 0.2]), reduction="none"
    ),
    "in float64": in_a_closure(WEIGHTS.double()),
    "attribute": InAnAttribute(),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_a_loss_may_hold_tensors_on_the_cpu(loss):
    core = train(loss=LOSSES[loss], optimizer="sgd")
    assert core.step_report_ == "replayed"
    torchs = nn.CrossEntropyLoss(WEIGHTS, reduction="mean" if loss == "partial" else "none")
    expected = train(device="cpu", loss=torchs, optimizer="sgd")
    assert_same_weights(core, expected, atol=1e-4)
    data = array_input_fn(X, Y)
    assert core.evaluate(data) == pytest.approx(expected.evaluate(data), rel=1e-3)


def test_a_loss_may_hold_tensors_on_the_gpu_and_run_on_the_cpu():
    core, data = train(loss=in_a_closure(WEIGHTS.to(GPU))), array_input_fn(X, Y)
    expected = core.evaluate(data)
    assert core.set_params(device="cpu").evaluate(data) == pytest.approx(expected, rel=1e-3)


def test_losses_that_hold_different_tensors_are_not_taken_for_one():
    losses = [in_a_closure(torch.tensor([1.0, 1.0, weight])) for weight in (1.0, 9.0)]
    scores = [
        BatchedGridSearchCV(
            TorchClassifier(Net, batch_size=16, max_epochs=4, device=device, random_state=0),
            {"loss": losses},
            scoring="neg_log_loss",
            cv=3,
            refit=False,
        ).fit(X, Y)
        for device in (GPU, "cpu")
    ]
    assert scores[0].stacks_ == [{"n_fits": 3, "note": "stacked"}] * 2
    np.testing.assert_allclose(*(s.cv_results_["mean_test_score"] for s in scores), atol=1e-4)


def test_a_tensor_on_the_cpu_that_changes_is_not_frozen():
    weights = WEIGHTS.clone()

    def schedule(done):
        weights.fill_(1 if done < 0.5 else 3)
        return 1

    arguments = {"loss": in_a_closure(weights), "schedule": schedule, "optimizer": "sgd"}
    core = train(**arguments)
    assert core.step_report_ == "eager: it reads a tensor on the CPU that changes"
    assert_is_eager_fit(core, **arguments)


class Positions(Net):
    def forward(self, x):
        scale = torch.tensor(0.5) * x.mean() * 0.1
        return super().forward(x[:, [3, 2, 1, 0]] + torch.arange(4).sin().to(x.device) * scale)


class NoiseFromTheCpu(Net):
    def forward(self, x):
        return super().forward(x + 1e-4 * torch.randn(x.shape).to(x.device))


@pytest.mark.parametrize(
    ("module", "report"), [(Positions, "replayed"), (NoiseFromTheCpu, "random numbers on the CPU")]
)
def test_work_on_the_cpu_is_frozen_only_if_it_is_constant(module, report):
    core = train(module)
    assert report in core.step_report_
    assert_is_eager_fit(core, module=module)


def test_a_module_that_mixes_devices_is_told_what_to_move():
    class Masked(Net):
        mask = torch.ones(4)

        def forward(self, x):
            return super().forward(x * self.mask)

    with pytest.raises(RuntimeError, match="register_buffer"):
        train(Masked)


@pytest.mark.parametrize("drift", [1e-3, 1e-9])
def test_a_number_that_drifts_is_not_taken_for_rounding(drift):
    class Drifting(Net):
        def __init__(self, n_features, n_outputs):
            super().__init__(n_features, n_outputs)
            self.factor = np.ones(1)

        def forward(self, x):
            np.add(self.factor, drift, out=self.factor)
            return super().forward(x) * float(self.factor[0])

    assert "changes factor" in train(Drifting).step_report_


class FaintNoise(Net):
    def forward(self, x):
        return super().forward(x + 1e-3 * torch.randn_like(x))


@pytest.mark.simulated("cuda")
@pytest.mark.parametrize("quirk", ["frozen noise", "spent noise"])
def test_a_graph_that_repeats_its_noise_is_not_trusted(quirk, sim):
    assert train(FaintNoise).step_report_ == "replayed"
    sim.quirks.add(quirk)
    core = train(FaintNoise)
    assert core.step_report_ == "eager: its replay drew other random numbers"
    assert_is_eager_fit(core, module=FaintNoise)


@pytest.mark.simulated("cuda")
@pytest.mark.parametrize("norm", [False, True])
def test_sums_that_vary_in_their_last_bits_are_rounding(norm, sim):
    # Before a batch norm, the gradient of a bias is nothing but rounding, and Adam scales it up.
    sim.quirks.add("atomics")
    assert train(module_params={"norm": norm}).step_report_ == "replayed"


@pytest.mark.simulated("cuda")
def test_a_graph_that_is_off_by_a_little_more_than_rounding_is_not_trusted(sim):
    sim.quirks.update(["atomics", "skewed graphs"])
    assert train().step_report_ == "eager: its replay gave another result"


FAULTS = {
    "a capture": ("capture", 5),
    "the first launch of a graph": ("replay", 0),
    "a later launch": ("replay", 10),
    "pinning": ("pinning", 0),
    "pinning, later": ("pinning", 2),
    "the fused kernel": ("_fused_adamw_", 0),
    "the fused kernel, later": ("_fused_adamw_", 4),
    "the fused kernel, in the dry run": ("_fused_adamw_", 8),
}


@pytest.mark.simulated("cuda")
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fast_path_that_fails_steps_aside_and_says_why(fault, sim):
    arguments = {"module_params": {"dropout": 0.3}, "schedule": "cosine", "weight_decay": 0.1}
    expected = train(**arguments)
    name, sim.faults[FAULTS[fault][0]] = FAULTS[fault]
    core = train(**arguments)
    assert core.step_report_.startswith("eager: ")
    assert f"{name} is out of order" in core.step_report_
    assert_same_weights(core, expected, atol=1e-6)
    assert core.history_ == [pytest.approx(row) for row in expected.history_]


@pytest.mark.simulated("cuda")
@pytest.mark.parametrize("name", ["capture", "replay", "pinning", "_fused_adamw_"])
def test_a_stack_outlasts_a_fast_path_that_fails(name, sim):
    def score(model, X, y):
        reports.add(model.step_report_)
        return model.score(X, y)

    model = TorchClassifier(Net, batch_size=16, max_epochs=5, scoring="log_loss", random_state=0)
    model.set_params(**REPLAY)
    search = BatchedGridSearchCV(model, {"lr": [0.01, 0.03]}, cv=2, scoring=score, refit=False)
    reports = set()
    expected = search.fit(X, Y).cv_results_["mean_test_score"]
    assert reports == {"replayed"}
    reports, sim.faults[name] = set(), 0
    np.testing.assert_allclose(search.fit(X, Y).cv_results_["mean_test_score"], expected, atol=1e-5)
    assert all(f"{name} is out of order" in report for report in reports)
