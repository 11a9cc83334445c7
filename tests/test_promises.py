"""Each promise, against each kind of input and each way of running a step in this process.

Several processes are held to them in `tests/core`, and Spark in `tests/engines`.
"""

import pickle
import random

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from scipy import sparse
from sklearn.base import clone
from sklearn.model_selection import KFold
from sklearn.utils import _safe_indexing
from torch.utils.data import DataLoader, TensorDataset

from skestim import (
    BatchedGridSearchCV,
    Estimator,
    Inputs,
    TableEncoder,
    TorchClassifier,
    TorchRegressor,
    heads,
    nn,
)
from tests.support import Net, assert_same_weights, blobs, sequences, weights_of

X, Y = blobs(64)
TABLE = pd.DataFrame(X, columns=list("abcd")).assign(town=np.array(["Oslo", "Rome", "?"])[Y])
TINY = {"hidden": 4, "dropout": 0.2}
INPUTS = {
    "array": (TorchClassifier(Net, module_params={**TINY, "norm": True}), X, Y),
    "tensor": (TorchRegressor(Net, module_params=TINY), torch.tensor(X), X[:, :2]),
    "pandas": (TorchClassifier(module_params={**TINY, "n_members": 2}), TABLE, TABLE.town + "!"),
    "polars": (TorchRegressor(nn.MLP, module_params=TINY), pl.from_pandas(TABLE), X[:, 0]),
    "sparse": (TorchClassifier(module_params=TINY), sparse.csr_array(X), X > 0),
    "ragged": (TorchClassifier(nn.TextCNN, module_params={"n_filters": 2}), sequences(64), Y),
    "named": (TorchClassifier(nn.MLP, module_params=TINY), Inputs(a=X, b=TABLE), Inputs(c=Y, d=Y)),
}
WAYS = {
    "eager": {"compile": False, "max_epochs": 2, "batch_size": 16},
    "replayed": {"max_epochs": 4, "batch_size": 8},  # A stack needs 30 steps.
    "bfloat16": {"precision": "bfloat16", "max_epochs": 2, "batch_size": 8},
}


@pytest.fixture(params=[(kind, way) for kind in INPUTS for way in WAYS], ids="-".join)
def case(request):
    kind, way = request.param
    model, X, y = INPUTS[kind]
    settings = {"random_state": 0, "device": "cpu", **WAYS[way]}
    return clone(model).set_params(**settings), X, y


def outputs(model, X):
    values = model.predict_outputs(X)
    return np.hstack(list(values.values())) if isinstance(values, dict) else values


def world(X, y):
    """Return all of the caller's that a fit might touch."""
    generators = (
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),  # noqa: NPY002
        random.getstate(),
    )
    modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.get_num_threads()
    data = [own.tolist() if torch.is_tensor(own) else own for own in (X, y)]
    return generators, modes, torch.get_default_dtype(), joblib.hash(data)


def test_divergence_is_an_error_that_changes_nothing(case):
    model, X, y = case
    weights, history = weights_of(model.fit(X, y)), list(model.history_)
    for warm_start in (False, True):
        with pytest.raises(ValueError, match="diverged"):
            model.set_params(lr=1e20, warm_start=warm_start).fit(X, y)
        assert_same_weights(model, weights)
        assert model.history_ == history


def test_nothing_of_the_callers_changes(case):
    model, X, y = case
    # Libraries cache things on their objects at the first use.
    clone(model).set_params(max_epochs=1).fit(X, y)
    before = world(X, y)
    model.fit(X, y).score(X, y)
    search = BatchedGridSearchCV(model, {"lr": [0.01, 0.02]}, cv=KFold(2), error_score="raise")
    if model.precision == model.compile == "auto":  # Each fold has half the steps.
        search.set_params(estimator__max_epochs=8)
    assert isinstance(search.fit(X, y).score(X, y), float)
    assert world(X, y) == before


def test_one_seed_fixes_the_fit_however_it_is_watched_or_stored(case, tmp_path, capsys):
    model, X, y = case
    watched = clone(model).set_params(
        metrics="r2" if isinstance(model, TorchRegressor) else "accuracy",
        hooks=lambda run: torch.rand(3),
        model_dir=tmp_path,
        checkpoint_steps=5,
        verbose=True,
    )
    assert_same_weights(watched.fit(X, y), model.fit(X, y))
    loaded = pickle.loads(pickle.dumps(model))
    for own in (model, loaded):
        own.set_params(warm_start=True).fit(X, y)
    assert_same_weights(loaded, model)


def test_batching_is_invisible(case):
    model, X, y = case
    rows = np.random.default_rng(0).permutation(64)
    model.fit(X, y)
    pieces = [outputs(model, _safe_indexing(X, own)) for own in np.split(rows, [1, 8])]
    np.testing.assert_allclose(np.concatenate(pieces), outputs(model, X)[rows], atol=1e-5)


def test_evaluating_a_data_loader_leaves_the_generator_alone():
    loader = DataLoader(TensorDataset(torch.tensor(X), torch.tensor(Y)), 16)
    core = Estimator(Net, heads.Classification(3)).train(loader)
    before = torch.get_rng_state()
    assert core.evaluate(loader)["global_step"] == len(list(core.predict(loader))) == 4
    assert torch.equal(torch.get_rng_state(), before)


def test_a_regressor_never_predicts_minus_infinity():
    class Logarithm(Net):
        def forward(self, x):
            return super().forward(x) + x[:, :1].abs().log()

    with pytest.raises(ValueError, match="NaN or infinity"):
        TorchRegressor(Logarithm, max_epochs=1).fit(X, Y).predict(0 * X)


def test_an_encoder_that_is_given_wins_over_that_of_the_donor():
    donor = TorchClassifier(Net, encode=True, max_epochs=1).fit(X, Y)
    model = TorchClassifier(Net, encode=TableEncoder(), warm_start_from=donor, max_epochs=1)
    expected = TableEncoder().fit_transform(X + 9)
    np.testing.assert_array_equal(model.fit(X + 9, Y).encoder_.transform(X + 9), expected)


def test_a_hook_sees_the_run_and_no_more():
    with pytest.raises(AttributeError, match="no 'plan'"):
        TorchClassifier(Net, hooks=lambda run: run.plan).fit(X, Y)
