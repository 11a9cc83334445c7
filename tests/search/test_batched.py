"""Batched searches against scikit-learn's own."""

import enum
import operator
import os
import pickle
import signal
import threading
import time

import numpy as np
import pandas as pd
import pytest
import sklearn
import torch
from scipy.stats import loguniform
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.exceptions import FitFailedWarning
from sklearn.feature_selection import SelectKBest
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    KFold,
    RandomizedSearchCV,
    cross_val_score,
)
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

import skestim
from skestim import (
    BatchedGridSearchCV,
    BatchedRandomizedSearchCV,
    Estimator,
    Inputs,
    SKCompat,
    TorchClassifier,
    TorchRegressor,
    heads,
)
from tests.support import (
    GPU,
    Annealed,
    Net,
    assert_same_weights,
    blobs,
    gpu_has_float64,
    linear,
    plane,
    sequences,
)

# With batches of 16, some folds have a batch more than others.
X, Y = blobs(145)
X = X + np.random.default_rng(1).normal(size=X.shape)
WEIGHTS = np.random.default_rng(2).uniform(0.1, 2, len(X))
RATES = {"lr": [0.003, 0.03]}
SETTINGS = {"max_epochs": 5, "batch_size": 16, "precision": "float64", "random_state": 0}


def classifier(module=Net, **arguments):
    return TorchClassifier(module, **{**SETTINGS, "scoring": "log_loss", **arguments})


def compared(model, grid, data=(X, Y), fit_params=None, atol=1e-8, **arguments):
    """Return a batched search, after checking that its scores are the plain search's."""
    # The reference takes plain steps on the CPU, which is also quickest for such short fits.
    eager = {name: False for name in model.get_params() if name.endswith("compile")}
    on_cpu = {"device": "cpu"} if getattr(model, "device", None) == GPU else {}
    searches = {
        GridSearchCV: clone(model).set_params(**eager, **on_cpu),
        BatchedGridSearchCV: model,
    }
    plain, batched = (
        search(each, grid, **{"cv": 3, "refit": False, **arguments}).fit(*data, **fit_params or {})
        for search, each in searches.items()
    )
    assert batched.cv_results_.keys() == plain.cv_results_.keys()
    # With more rounding, two candidates that are the same fit no longer tie.
    compares_ranks = not on_cpu
    for name, expected in plain.cv_results_.items():
        if name.startswith("split") or (name.startswith("rank") and compares_ranks):
            np.testing.assert_allclose(batched.cv_results_[name], expected, 0, atol, err_msg=name)
    assert not compares_ranks or batched.best_params_ == plain.best_params_
    return batched


def notes(search):
    return {row["note"] for row in search.stacks_}


GRIDS = {
    "rate and decay": [{"lr": [0.003], "weight_decay": [0, 0.5]}, {"lr": [0.03]}],
    "coupled decay": {"optimizer": ["adam", "sgd"], "weight_decay": [0, 0.1]},
    "momentum": {"optimizer": ["sgd"], "optimizer__momentum": [0.5, 0.9]},
    "seeds": {"random_state": [0, 1]},
    "schedules": {"schedule": ["constant", "cosine", "one_cycle", "plateau"]},
    "lengths": {"max_epochs": [5, 6, 9]},
    "early stopping": {"lr": [0.01, 0.3], "patience": [1, 3], "max_epochs": [30]},
    "clipping": {"clip_norm": [None, 0.01, 1.0]},
    "averaging": {"average_decay": [None, 0.9]},
    "groups": {"param_groups": [{"last.*": {"lr": lr}} for lr in (0.0, 0.1)]},
    "frozen": {"freeze": [None, "body"]},
    "structures": {"module__hidden": [4, 8], "batch_size": [12, 16]},
    "batch norm": {**RATES, "module__norm": [True], "optimizer": ["sgd"]},
    "class weights": {"class_weight": ["balanced", {0: 5}]},
    "torch losses": {"loss": [nn.CrossEntropyLoss(torch.tensor([w, 1, 1])) for w in (0.2, 5.0)]},
    "monitored metric": {**RATES, "metrics": [["f1_macro"]], "monitor": ["accuracy"]},
}


@pytest.mark.parametrize("device", ["cpu", pytest.param(GPU, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("grid", GRIDS)
def test_scores_equal_the_plain_searchs(grid, device):
    model, atol = classifier(device=device), 1e-8 if device == "cpu" else 1e-5
    if device != "cpu" and not gpu_has_float64():
        model, atol = model.set_params(precision="float32"), 1e-3
    search = compared(model, GRIDS[grid], atol=atol)
    assert notes(search) == {"stacked"}


def test_float32_scores_are_equal_within_its_rounding():
    search = compared(classifier(precision="auto", early_stopping=True), RATES, atol=1e-4)
    assert search.stacks_ == [{"n_fits": 6, "note": "stacked"}]


def test_groups_of_very_unequal_size_weights_and_several_scorers():
    groups = np.repeat([0, 1, 2], [15, 40, 90])
    search = compared(
        classifier(max_epochs=12),
        RATES,
        fit_params={"groups": groups, "sample_weight": WEIGHTS},
        cv=GroupKFold(3),
        scoring={"loss": "neg_log_loss", "f1": "f1_macro"},
        refit="loss",
        return_train_score=True,
    )
    assert search.stacks_ == [{"n_fits": 6, "note": "stacked"}]


def test_metadata_routing():
    with sklearn.config_context(enable_metadata_routing=True):
        model = classifier().set_fit_request(sample_weight=True)
        model.set_score_request(sample_weight=True)
        assert notes(compared(model, RATES, fit_params={"sample_weight": WEIGHTS})) == {"stacked"}


def test_each_fold_scales_its_own_targets():
    features, y = plane(145)
    y = np.sort(1000 * y)
    search = compared(TorchRegressor(Net, **SETTINGS), {"loss": ["mse", "huber"]}, (features, y))
    assert [row["n_fits"] for row in search.stacks_] == [3, 3]


def test_named_inputs_and_outputs():
    head = heads.Multi({"kind": heads.Classification(), "size": heads.Regression()})
    model = SKCompat(Estimator(skestim.nn.MLP, head, precision="float64"), max_epochs=8)
    data = Inputs(a=X[:, :1], b=X[:, 1:]), Inputs(kind=Y, size=X[:, 0])
    grid = {"estimator__lr": [0.001, 0.01], "random_state": [0]}
    assert notes(compared(model, grid, data, cv=KFold(3))) == {"stacked"}


def test_the_default_network_on_a_raw_table():
    table = pd.DataFrame(X).assign(kind=np.array(["a", "b"])[Y % 2])
    model = classifier(None, module_params={"n_members": 2, "hidden": 8})
    assert notes(compared(model, {"lr": [0.003, 0.01]}, (table, Y), atol=1e-6)) == {"stacked"}


def test_nothing_leaks_from_earlier_steps():
    rng = np.random.default_rng(0)
    noise, y = rng.normal(size=(120, 2000)), rng.permutation(120) % 2
    model = make_pipeline(
        SelectKBest(k=20), StandardScaler(), classifier(scoring=None, max_epochs=8)
    )
    search = compared(model, {"torchclassifier__lr": [0.01, 0.03]}, (noise, y))
    assert notes(search) == {"stacked"}
    assert search.best_score_ < 0.65  # Columns that are chosen on all rows give 0.85.


def test_wrappers_that_fit_once_several_times_or_not_at_all():
    wrapped = TransformedTargetRegressor(
        TorchRegressor(Net, **SETTINGS | {"max_epochs": 8}), transformer=StandardScaler()
    )
    assert notes(compared(wrapped, {"regressor__lr": [0.01]}, plane())) == {"stacked"}
    calibrated = CalibratedClassifierCV(classifier(max_epochs=10), cv=2)
    assert len(compared(calibrated, {"estimator__lr": [0.01]}).stacks_) == 2
    either = compared(
        Pipeline([("last", classifier())]),
        {"last": [classifier(), LogisticRegression()]},
        scoring="accuracy",
    )
    assert either.stacks_ == [{"n_fits": 3, "note": "stacked"}]


def test_a_randomized_search_and_its_best_estimator():
    plain, batched = (
        search(classifier(), {"lr": loguniform(1e-3, 0.1)}, n_iter=2, cv=3, random_state=0).fit(
            X, Y
        )
        for search in (RandomizedSearchCV, BatchedRandomizedSearchCV)
    )
    assert batched.best_score_ == pytest.approx(plain.best_score_, abs=1e-8)
    assert_same_weights(batched.best_estimator_, plain.best_estimator_)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(batched)).predict(X), plain.predict(X))


def test_a_member_that_diverges_does_not_touch_the_others():
    with pytest.warns(FitFailedWarning, match="diverged"):
        search = compared(classifier(optimizer="sgd"), {"lr": [0.01, 1e20, 0.1]}, error_score=-9)
    assert search.cv_results_["mean_test_score"][1] == -9
    assert notes(search) == {"stacked"}
    n_threads = threading.active_count()
    with pytest.raises(ValueError, match="diverged"):
        search.set_params(error_score="raise").fit(X, Y)
    assert threading.active_count() == n_threads


class Scattered(nn.Embedding):
    """Has rows for 0, 2 and 4, and none for 3, which is not found out before a step has it."""

    def forward(self, ids):
        return super().forward(ids // 2 + 4 * (ids % 2))


def test_a_member_that_raises_within_a_stacked_step_fails_alone():
    def module(n_outputs):
        return nn.Sequential(Scattered(5, 4), nn.Flatten(), nn.Linear(8, n_outputs))

    ids = 2 * np.column_stack([Y, Y])
    ids[100] = 3  # In a stack, the first row of the next member's table.
    folds = [(np.delete(np.arange(145), row), np.arange(20)) for row in (0, 100, 100)]
    with pytest.warns(FitFailedWarning, match="out of range"):
        search = compared(
            classifier(module, shuffle=False),
            RATES,
            (ids, Y),
            cv=folds,
            error_score=-9,
            refit=False,
        )
    failed = [search.cv_results_[f"split{i}_test_score"][0] == -9 for i in range(3)]
    assert failed == [True, False, False]


def test_a_stacked_step_that_fails_leaves_no_trace_in_the_other_fits():
    def module(n_outputs):
        return nn.Sequential(Scattered(5, 4), nn.Flatten(), nn.BatchNorm1d(8), linear(8, 3))

    ids = 2 * np.column_stack([Y, Y])
    ids[144] = 3  # In the last batch of the last fold, which is longer than the others'.
    folds = [(rows, np.arange(20)) for rows in (np.r_[:100], np.r_[:100], np.r_[:101, 144])]
    model = classifier(module, shuffle=False, optimizer="sgd")
    with pytest.warns(FitFailedWarning, match="out of range"):
        compared(
            model,
            RATES,
            (ids, Y),
            {"sample_weight": WEIGHTS},
            cv=folds,
            error_score=-9,
            refit=False,
        )


class Summed(nn.Module):
    """Autograd gives both parameters the same tensor as their gradient."""

    def __init__(self):
        super().__init__()
        self.p, self.q = nn.Parameter(torch.randn(4, 3)), nn.Parameter(torch.randn(4, 3))

    def forward(self, x):
        return x @ (self.p + self.q)


def tied():
    net = nn.Sequential(linear(4, 4), nn.Tanh(), linear(4, 4), nn.Tanh(), linear(4, 3))
    net[2].weight = net[0].weight
    return net


@pytest.mark.parametrize("module", [Summed, tied])
def test_gradients_that_share_memory_and_tied_weights(module):
    model = classifier(module, optimizer="sgd", clip_norm=0.1, weight_decay=0.1)
    assert notes(compared(model, RATES)) == {"stacked"}


class Clamping(Net):
    def forward(self, x):
        output = super().forward(x)
        if output.requires_grad:
            output.register_hook(lambda gradient: gradient.clamp(-0.3, 0.3))
        return output


class Branching(Net):
    def forward(self, x):
        return super().forward(x) * (2 if x.max() > 6.5 else 1)


class Stateful(Net):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * min(self.calls / 20, 1)


class Listed(Net):
    """Reaches its weights by a way that stacking cannot replace."""

    def __init__(self, n_features, n_outputs, dropout=0.0):
        super().__init__(n_features, n_outputs, dropout=dropout)
        self.kept = (self.last.bias,)

    def forward(self, x):
        return super().forward(x) + 3 * self.kept[0]


class Warming(Net):
    def __init__(self, n_features, n_outputs):
        super().__init__(n_features, n_outputs)
        self.steps = torch.zeros(())

    def forward(self, x):
        return super().forward(x) * (self.steps.add_(self.training) / 50).clamp(max=1)


def masked(n_features, n_outputs):
    net = Net(n_features, n_outputs, dropout=0.1)
    net.last.weight.register_hook(lambda gradient: gradient.clamp(-0.5, 0.5))
    return net


ALONE = {
    "neither a parameter nor a buffer": {"module": Warming, "device": "cpu"},
    "weights have hooks": {"module": masked},
    "leaves a part of its code out": {"module": Clamping},
    "temperature is changed between steps": {"module": Annealed},
    "reaches last.bias": {"module": Listed, "module_params": {"dropout": 0.1}},
    "reads a tensor's values": {"module": Branching},
    "changes calls": {"module": Stateful},
    "a way that a stack cannot follow": {"module": Listed},
    "hooks": {"hooks": lambda run: None},
    "not plain": {"optimizer": torch.optim.RMSprop},
    "sets accumulate_steps": {"accumulate_steps": 2},
    "sets batch_transform": {"batch_transform": lambda x, y: (2 * x, y)},
    "too short": {"max_epochs": 1},
    "no faster": {"module_params": {"hidden": 4096, "dropout": 0.5}, "device": "cpu"},
}


@pytest.mark.parametrize("reason", ALONE)
def test_what_cannot_be_stacked_is_fitted_one_by_one(reason):
    (note,) = notes(compared(classifier(**ALONE[reason]), {"lr": [0.03]}, atol=1e-12))
    assert reason in note


def test_an_embeddings_padding_is_not_trained_in_any_member():
    def module(n_outputs):
        return nn.Sequential(
            nn.Embedding(5, 4, padding_idx=0), nn.Flatten(), nn.Linear(8, n_outputs)
        )

    ids = np.column_stack([Y + 1, np.arange(145) < 100])
    assert notes(compared(classifier(module, shuffle=False), RATES, (ids, Y))) == {"stacked"}


def test_candidates_that_differ_only_on_a_short_batch():
    class Centring(Net):
        def __init__(self, n_features, n_outputs, min_rows):
            super().__init__(n_features, n_outputs)
            self.min_rows = min_rows

        def forward(self, x):
            return super().forward(
                x - x.mean(0) if self.training and len(x) >= self.min_rows else x
            )

    assert len(compared(classifier(Centring), {"module__min_rows": [1, 8]}).stacks_) == 2


class Level(enum.IntEnum):
    LOW, HIGH = 1, 2


class Choosing(Net):
    """Its setting matters for short batches only, which no check of gradients sees."""

    def __init__(self, n_features, n_outputs, use, setting):
        super().__init__(n_features, n_outputs)
        self.use, self.hooks = use, [setting, None]

    def forward(self, x):
        return super().forward([x, self.use(x, self.hooks[0])][len(x) < 16])


@pytest.mark.parametrize(
    ("use", "settings"),
    [
        (operator.mul, list(Level)),
        (lambda x, act: act(x), [torch.Tensor.relu, torch.Tensor.tanh]),
        (lambda x, pick: x * pick([1, 2]), list(map(operator.itemgetter, [0, 1]))),
    ],
)
def test_candidates_whose_difference_is_easy_to_miss(use, settings):
    search = compared(
        classifier(Choosing, module_params={"use": use}), {"module__setting": settings}
    )
    assert search.stacks_ == [{"n_fits": 3, "note": "stacked"}] * 2


def test_ragged_rows_are_fitted_one_by_one():
    model = classifier(skestim.nn.TextCNN, max_epochs=5)
    assert notes(compared(model, {"lr": [0.01]}, (sequences(145), Y), atol=0)) == {
        "its rows are ragged"
    }


def test_dropout_is_repeatable_and_leaves_the_global_generator_alone():
    model = classifier(module_params={"dropout": 0.3})
    search = BatchedGridSearchCV(model, RATES, cv=3, refit=False)
    state = torch.get_rng_state()
    first = search.fit(X, Y).cv_results_["mean_test_score"]
    assert torch.equal(state, torch.get_rng_state())
    torch.rand(3)
    np.testing.assert_array_equal(search.fit(X, Y).cv_results_["mean_test_score"], first)
    compared(search.estimator, RATES, atol=0.1)


def test_groups_are_cut_to_the_working_memory():
    with sklearn.config_context(working_memory=0.04):
        search = compared(classifier(), {"lr": [0.001, 0.003, 0.01, 0.03]})
    assert [row["n_fits"] for row in search.stacks_] == [4, 4, 4]


def test_fit_times_are_each_fits_share():
    search, start = BatchedGridSearchCV(classifier(), RATES, cv=3, refit=False), time.perf_counter()
    seconds = 3 * search.fit(X, Y).cv_results_["mean_fit_time"].sum()
    assert 0 < seconds < time.perf_counter() - start


def test_worker_processes():
    search = BatchedGridSearchCV(classifier(), RATES, cv=3, n_jobs=2, refit=False).fit(X, Y)
    assert search.stacks_ == [{"n_fits": 3, "note": "stacked"}] * 2
    expected = compared(classifier(), RATES).cv_results_["mean_test_score"]
    np.testing.assert_allclose(search.cv_results_["mean_test_score"], expected, atol=1e-8)


def test_nested_in_cross_validation():
    plain, batched = (
        cross_val_score(search(classifier(max_epochs=10), RATES, cv=2), X, Y, cv=2)
        for search in (GridSearchCV, BatchedGridSearchCV)
    )
    np.testing.assert_allclose(batched, plain, atol=1e-8)


def test_progress_in_a_log(capsys):
    BatchedGridSearchCV(classifier(max_epochs=1), RATES, cv=3, verbose=1).fit(X, Y)
    assert capsys.readouterr().err.count("100% of 6 fits") == 1


def test_ctrl_c_stops_the_search_and_leaves_no_thread():
    n_threads = threading.active_count()
    search = BatchedGridSearchCV(classifier(max_epochs=3000), RATES)
    (timer := threading.Timer(1, os.kill, [os.getpid(), signal.SIGINT])).start()
    with pytest.raises(KeyboardInterrupt):
        search.fit(X, Y)
    timer.join()
    assert not hasattr(search, "cv_results_")
    assert threading.active_count() == n_threads
    assert classifier().fit(X, Y).global_step_ == 50


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("is_search", [False, True])
def test_ctrl_c_that_lands_in_a_finalizer_is_not_lost(is_search):
    class Interrupting:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    def metric(y_true, y_pred):
        if pending and threading.current_thread() is threading.main_thread():
            pending.clear()
        return 0.0

    pending, model = [Interrupting()], classifier(metrics=[skestim.metrics.custom("zero", metric)])
    model = BatchedGridSearchCV(model, RATES, refit=False) if is_search else model
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, Y)


@pytest.mark.gpu
def test_a_search_is_spread_over_the_gpus():
    def gpu(model, X, y):
        return next(model.module_.parameters()).device.index

    n_gpus = torch.accelerator.device_count()
    model, grid = classifier(device=GPU, precision="auto"), {"random_state": range(2 * n_gpus)}
    search = BatchedGridSearchCV(model, grid, scoring=gpu, cv=3, refit=False).fit(X, Y)
    assert set(search.cv_results_["split0_test_score"]) == set(range(n_gpus))
