"""Rules of real devices. On the simulation, to break one fails the test: see `runtime.breaches`."""

import threading
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.data import TensorDataset

from skestim import BatchedGridSearchCV, TorchClassifier, TorchRegressor
from skestim.hooks import Hook
from tests import simulator
from tests.support import (
    GPU,
    REPLAY,
    REPLAYS_BY_DEFAULT,
    Net,
    assert_same_weights,
    blobs,
    plane,
    run_python,
    start_python,
)

pytestmark = pytest.mark.gpu

X, Y = blobs(192)
needs_graphs = pytest.mark.skipif(simulator.kind() == "mps", reason="needs graphs and streams")


def classifier(module=Net, **arguments):
    settings = {"batch_size": 16, "max_epochs": 3, "early_stopping": False, "random_state": 0}
    return TorchClassifier(module, **settings | {"device": GPU} | REPLAY | arguments)


def test_replay_is_the_default_only_on_a_kind_of_device_where_it_has_run():
    default, replayed = classifier(compile="auto").fit(X, Y), classifier().fit(X, Y)
    assert replayed.step_report_ == "replayed"
    if REPLAYS_BY_DEFAULT:
        assert default.step_report_ == "replayed"
    else:
        assert default.step_report_.startswith("eager: replay has not been tested")
        assert 'compile="replay"' in default.step_report_
    assert_same_weights(default, replayed, atol=1e-5)


@pytest.mark.simulated("cuda")
def test_an_untested_device_gets_stacks_and_the_fused_optimizer_and_no_graph(sim):
    model = classifier(compile="auto", max_epochs=6)
    search = BatchedGridSearchCV(model, {"lr": [0.01, 0.03]}, cv=2)
    sim.faults["_fused_adamw_"] = 1000
    assert search.fit(X, Y).stacks_ == [{"n_fits": 4, "note": "stacked"}]
    assert not sim.counts["graphs"]
    assert 1000 - sim.faults["_fused_adamw_"] >= search.best_estimator_.global_step_


@needs_graphs
def test_a_graph_outlives_one_that_a_hook_has_made_stale():
    class LowersDropout(Hook):
        def on_epoch_begin(self, run):
            if run.epoch == 14:
                run.module.body[3].p = 0.1

    # The last batch is short, and so has a graph of its own.
    model = partial(classifier, module_params={"dropout": 0.3}, batch_size=50, max_epochs=22)
    replayed = model(hooks=LowersDropout()).fit(X, Y)
    assert replayed.step_report_ == "replayed"
    assert_same_weights(replayed, model(hooks=LowersDropout(), compile=False).fit(X, Y), atol=1e-4)


@needs_graphs
def test_a_graph_outlives_those_of_other_fits():
    def fit_others(run):
        for _ in range(20 * (run.epoch < 3)):  # More in all than there are streams.
            assert classifier(max_epochs=1).fit(X, Y).step_report_ == "replayed"

    assert_same_weights(classifier(hooks=fit_others).fit(X, Y), classifier().fit(X, Y), atol=1e-5)


@needs_graphs
def test_fits_of_a_search_that_have_ended_leave_their_streams_to_the_others():
    def is_replayed(model, X, y):
        return float(model.step_report_ == "replayed")

    grid = {"module__hidden": range(2, 20)}  # No three fits are alike.
    search = BatchedGridSearchCV(
        classifier(max_epochs=5), grid, cv=2, scoring=is_replayed, refit=False
    )
    assert search.fit(X, Y).cv_results_["mean_test_score"].all()


@pytest.mark.cuda
def test_captures_do_not_disturb_a_thread_that_predicts():
    served, is_done, outcomes = classifier().fit(X, Y), threading.Event(), []
    expected = served.predict_proba(X)

    def serve():
        while not is_done.is_set():
            try:
                outcomes.append(np.allclose(served.predict_proba(X), expected))
            except Exception as error:
                outcomes.append(error)

    (thread := threading.Thread(target=serve)).start()
    try:
        reports = {classifier(max_epochs=1).fit(X, Y).step_report_ for _ in range(5)}
    finally:
        is_done.set()
        thread.join()
    assert (reports, set(outcomes)) == ({"replayed"}, {True})


WAITING = {
    "eigvalsh": lambda x: torch.linalg.eigvalsh(x.T @ x),
    "svdvals": torch.linalg.svdvals,
    "matrix_exp": lambda x: torch.linalg.matrix_exp(x.T @ x / 999)[0],
    "normal": lambda x: torch.normal(x, x.abs() / 99),
}


@pytest.mark.cuda
@pytest.mark.parametrize("kernel", WAITING)
def test_a_kernel_that_waits_for_the_host_fails_its_capture_and_nothing_else(kernel):
    function = WAITING[kernel]

    class Waiting(Net):
        def forward(self, x):
            return super().forward(x + function(x) / 99)

    model = partial(classifier, Waiting, module_params={"dropout": 0.2})
    assert_same_weights(model().fit(X, Y), model(compile=False).fit(X, Y), atol=1e-4)
    assert classifier().fit(X, Y).step_report_ == "replayed"
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    torch.empty(1 << 28, device="cuda").record_stream(torch.cuda.Stream())
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= before


@pytest.mark.simulated("cuda")
def test_the_allocator_is_not_left_capturing(sim):
    sim.faults["capture"] = 3
    assert "capture is out of order" in classifier().fit(X, Y).step_report_
    assert not sim.state.open_pools
    assert classifier().fit(X, Y).step_report_ == "replayed"


TABLE = pd.DataFrame({"size": X[:, 0], "shop": [f"shop {row % 60}" for row in range(192)]})
NARROW = {
    "one target": ({}, X),
    "one column": ({}, X[:, :1]),
    "one row a batch": ({"batch_size": 1, "max_epochs": 1, "early_stopping": False}, X[:24]),
    "one unit": ({"module_params": {"hidden": (1, 1), "embedding_dim": 1}}, X),
    "ids": ({}, TABLE),
    "constraints": ({"monotonic_cst": [1, 0, 0, 0]}, X),
    "sparse rows": ({}, sparse.csr_array(X)),
}


@pytest.mark.parametrize("case", NARROW)
def test_the_default_regressor_needs_no_c_compiler(case):
    arguments, features = NARROW[case]
    if case == "sparse rows" and simulator.kind() == "mps":
        pytest.skip("needs sparse tensors")
    settings = {"max_epochs": 2, "batch_size": 16, "random_state": 0, **REPLAY, **arguments}
    on_gpu, on_cpu = (
        TorchRegressor(**settings, device=device).fit(features, X[: features.shape[0], 0])
        for device in (GPU, "cpu")
    )
    assert on_gpu.step_report_ == on_cpu.step_report_
    np.testing.assert_allclose(on_gpu.predict(features), on_cpu.predict(features), atol=0.02)


@pytest.mark.parametrize("n_columns", [1, 4])
@pytest.mark.parametrize("module", [Net, None])
def test_a_search_of_regressors_is_stacked_with_no_c_compiler(module, n_columns):
    features, y = plane(240)
    model = TorchRegressor(module, device=GPU, batch_size=12, max_epochs=2, random_state=0)
    folds = [(np.arange(210), np.arange(210, 240))]
    search = BatchedGridSearchCV(model, {"lr": [0.01, 0.02, 0.03]}, cv=folds, refit=False)
    assert {row["note"] for row in search.fit(features[:, :n_columns], y).stacks_} == {"stacked"}


@pytest.mark.simulated("cuda")
def test_a_users_product_that_goes_to_triton_is_replayed(sim):
    class Pairs(Net):
        def forward(self, x):
            return super().forward(torch.bmm(x[:, :, None], x[:, None]).mean(dim=1))

    sim.quirks.add("a C compiler")
    assert classifier(Pairs).fit(X, Y).step_report_ == "replayed"


class Window(nn.Module):
    def __init__(self, n_outputs, kind=nn.GRU, is_packed=False):
        super().__init__()
        self.rnn = kind(1, 4, num_layers=2, dropout=0.5, batch_first=True)
        self.last, self.is_packed = nn.Linear(4, n_outputs), is_packed

    def forward(self, x):
        steps = x[..., None]
        if self.is_packed:
            steps = pack_padded_sequence(steps, [x.shape[1]] * len(x), batch_first=True)
        state = self.rnn(steps)[1]
        return self.last((state[0] if isinstance(state, tuple) else state)[-1])


WINDOWS = np.random.default_rng(0).normal(size=(64, 48)).astype(np.float32)


@pytest.mark.parametrize(("kind", "is_packed"), [(nn.GRU, False), (nn.LSTM, True)])
def test_an_rnn_is_explained_as_on_the_cpu(kind, is_packed):
    module = partial(Window, kind=kind, is_packed=is_packed)
    model = TorchRegressor(module, max_epochs=1, device=GPU).fit(WINDOWS, WINDOWS[:, -1])
    on_gpu = model.explain(WINDOWS[:1]).values
    on_cpu = model.set_params(device="cpu").explain(WINDOWS[:1]).values
    np.testing.assert_allclose(on_gpu, on_cpu, atol=2e-3)


def test_an_rnn_is_warned_of_targets_out_of_reach():
    model = TorchRegressor(Window, loss=lambda output, target: (output - target).abs(), device=GPU)
    with pytest.warns(UserWarning, match="has not standardised"):
        model.set_params(max_epochs=1, random_state=0).fit(WINDOWS, 1e5 + 1e4 * WINDOWS[:, -1])


def test_a_loss_may_differentiate_an_rnn_in_validation():
    def with_slopes(output, target, features, module):
        x = features.detach().requires_grad_()
        (slopes,) = torch.autograd.grad(module(x).sum(), x)
        return nn.functional.cross_entropy(output, target) + slopes.abs().mean()

    model, y = classifier(Window, loss=with_slopes, max_epochs=1), WINDOWS[:, -1] > 0
    on_gpu = model.fit(WINDOWS, y).evaluate(WINDOWS, y)["loss"]
    assert on_gpu == pytest.approx(
        model.set_params(device="cpu").evaluate(WINDOWS, y)["loss"], 1e-2
    )


def test_a_step_that_overflows_in_float16_is_skipped():
    large = torch.tensor(100 * X, dtype=torch.float32)
    model = classifier(precision="float16").fit(large, Y)
    assert np.isfinite(model.predict_proba(large)).all()
    assert ("cannot skip" in model.step_report_) == (simulator.kind() == "mps")


def test_an_expanded_tensor_in_a_batch_does_not_end_the_replay():
    def collate(items):
        rows, labels = map(torch.stack, zip(*items, strict=True))
        return {"x": rows, "places": torch.arange(4.0).expand(len(rows), -1)}, labels

    class Placed(Net):
        def forward(self, x, places):
            return super().forward(x + places)

    data = TensorDataset(torch.tensor(X).float(), torch.tensor(Y))
    model = classifier(lambda: Placed(4, 3), loader_params={"collate_fn": collate})
    assert model.fit(data).step_report_ == "replayed"


@pytest.mark.simulated("cuda")
def test_a_card_that_this_torch_cannot_run_is_passed_over():
    code = """
        import pytest
        from skestim import TorchClassifier
        from tests.simulator import runtime
        from tests.support import Net, blobs

        runtime.quirks.add("an old card")
        with pytest.warns(UserWarning, match="cannot run on sim:0.*no kernel image.*passes over"):
            model = TorchClassifier(Net, max_epochs=2).fit(*blobs())
        with pytest.raises(ValueError, match="cannot run on sim:0.*Install a build"):
            TorchClassifier(Net, device="sim").fit(*blobs())
        print(next(model.module_.parameters()).device)
    """
    assert run_python(code) == "cpu\n"


@pytest.mark.simulated("cuda")
def test_a_process_that_fails_does_not_leave_the_others_waiting(tmp_path):
    code = """
        import sys, traceback, torch.distributed as dist
        from skestim.hooks import Hook
        from tests.gpu.test_device_rules import X, Y, assert_same_weights, classifier

        def fail(self, run):
            if (run.rank, run.epoch) == (1, 2):
                raise KeyError

        store, rank = sys.argv[1:]
        for failing in ["none", "on_batch_end", "on_gradients"]:
            dist.init_process_group("gloo", store + failing, rank=int(rank), world_size=2)
            hook = type("Fails", (Hook,), {failing: fail})()
            try:
                model = classifier(distributed=True, hooks=hook).fit(X, Y)
            except Exception as error:
                print(failing, type(error).__name__)
                traceback.print_exc()
            else:
                assert_same_weights(model, classifier().fit(X, Y), atol=1e-5)
            dist.destroy_process_group()
    """
    ranks = [start_python(code, (tmp_path / "store").as_uri(), rank) for rank in (0, 1)]
    outputs, errors = zip(*(process.communicate(timeout=120) for process in ranks), strict=True)
    assert [process.returncode for process in ranks] == [0, 0], errors
    for output, error in zip(outputs, ["PeerLostError", "KeyError"], strict=True):
        assert output == f"on_batch_end {error}\non_gradients {error}\n", errors
