"""Small inputs on which wrappers of this kind go wrong."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.exceptions import NotFittedError
from sklearn.metrics import accuracy_score, r2_score
from sklearn.model_selection import GridSearchCV, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

from skestim import Estimator, SKCompat, TorchClassifier, TorchRegressor, heads
from tests.support import (
    Echo,
    Net,
    assert_same_weights,
    blobs,
    built,
    linear,
    plane,
    weights_differ,
    weights_of,
)

QUICK = {"max_epochs": 3, "random_state": 0}
GOOD = {"max_epochs": 30, "lr": 0.03, "random_state": 0}


@pytest.mark.parametrize("module", [None, linear])
def test_flat_and_column_targets_give_the_same_model(module):
    x = np.linspace(-1, 1, 100)[:, None]
    flat = TorchRegressor(module, random_state=0).fit(x, 2 * x[:, 0])
    column = TorchRegressor(module, random_state=0).fit(x, 2 * x)
    assert_same_weights(flat, column)
    assert flat.score(x, 2 * x[:, 0]) > 0.99
    assert (flat.predict(x).shape, column.predict(x).shape) == ((100,), (100, 1))


def test_fewer_rows_than_a_batch_are_trained_on():
    X, y = blobs(10)
    start = built(4, 3)
    assert weights_differ(TorchClassifier(start, batch_size=64, max_epochs=1).fit(X, y), start)


class Squeezing(Net):
    def forward(self, x):
        return super().forward(x).squeeze()


@pytest.mark.parametrize("module", [None, Net, Squeezing])
def test_one_row_to_predict(module):
    X, y = blobs(17)
    classifier = TorchClassifier(module, batch_size=16, **QUICK).fit(X, y)
    assert classifier.predict(X[:1]).shape == (1,)
    assert classifier.predict_proba(X[:1]).shape == (1, 3)
    assert TorchRegressor(module, batch_size=16, **QUICK).fit(X, y).predict(X[:1]).shape == (1,)


@pytest.mark.parametrize("given_as", ["instance", "factory", "parameter"])
def test_the_callers_module_is_copied(given_as):
    module = built(4, 3, norm=True)
    before = weights_of(module)
    arguments = {
        "instance": {"module": module},
        "factory": {"module": lambda: module},
        "parameter": {
            "module": lambda body: nn.Sequential(body),
            "module_params": {"body": module},
        },
    }[given_as]
    twice = TorchClassifier(**arguments, **QUICK).fit(*blobs(seed=1)).fit(*blobs(seed=2))
    assert_same_weights(twice, TorchClassifier(**arguments, **QUICK).fit(*blobs(seed=2)))
    assert_same_weights(module, before)
    assert module.training


def test_a_tensor_that_the_module_wraps_is_not_trained_in_place():
    vectors = torch.ones(3, 4)

    def module():
        layer = nn.Linear(4, 3)
        layer.weight = nn.Parameter(vectors)
        return layer

    TorchClassifier(module, **QUICK).fit(*blobs())
    assert (vectors == 1).all()


def test_an_instance_keeps_its_weights():
    module = built(4, 3)
    assert_same_weights(TorchClassifier(module, lr=0, **QUICK).fit(*blobs()), module)


def test_a_clone_is_not_fitted():
    X, y = blobs()
    twin = clone(TorchClassifier(Net, **QUICK).fit(X, y))
    for call in (
        twin.predict,
        twin.predict_proba,
        twin.predict_outputs,
        lambda X: twin.score(X, y),
    ):
        with pytest.raises(NotFittedError):
            call(X)


def test_predictions_ignore_dropout_and_shuffling():
    X, y = blobs()
    model = TorchClassifier(Net, module_params={"dropout": 0.5}, **QUICK).fit(X, y)
    np.testing.assert_array_equal(model.predict_proba(X), model.predict_proba(X))
    expected = model.module_(torch.tensor(X, dtype=torch.float32)).softmax(1).detach()
    np.testing.assert_allclose(model.predict_proba(X), expected, atol=1e-6)


@pytest.mark.parametrize("logits", [[0, math.log(3)], [math.log(3)]])
def test_probabilities_of_two_classes(logits):
    X = np.array([logits, logits])
    model = TorchClassifier(Echo, lr=0, **QUICK).fit(X, ["a", "b"])
    np.testing.assert_allclose(model.predict_proba(X), [[0.25, 0.75]] * 2, rtol=1e-6)
    np.testing.assert_allclose(model.decision_function(X), [math.log(3)] * 2, rtol=1e-6)


def test_extreme_logits_give_a_finite_loss_and_gradient():
    model = TorchClassifier(Echo, optimizer="sgd").partial_fit([[200.0, 0.0]], [1], classes=[0, 1])
    assert model.history_[0]["loss"] == 200
    assert model.module_.bias.isfinite()


@pytest.mark.parametrize(
    ("last", "n_outputs", "name"),
    [([nn.Softmax(dim=1)], 2, "softmax"), ([nn.Sigmoid(), nn.Flatten(0)], 1, "sigmoid")],
)
def test_a_module_that_returns_probabilities_is_refused(last, n_outputs, name):
    with pytest.raises(ValueError, match=f"ends in a {name}.*return logits"):
        TorchClassifier(nn.Sequential(nn.Linear(4, n_outputs), *last)).fit(*blobs(n_classes=2))


@pytest.mark.parametrize(
    "labels",
    [
        np.array([10, 30], np.int16),
        np.array([-1.0, 1.0]),
        np.array(["b", "a"]),
        np.array(["b", "a"], object),
        np.array([True, False]),
    ],
)
def test_labels_come_back_as_they_were_given(labels):
    X, index = blobs(n_classes=2)
    model = TorchClassifier(Net, **GOOD).fit(X, labels[index])
    predicted = model.predict(X)
    assert predicted.dtype == labels.dtype
    assert accuracy_score(labels[index], predicted) > 0.95
    np.testing.assert_array_equal(model.classes_, np.sort(labels))
    np.testing.assert_array_equal(model.classes_[model.predict_proba(X).argmax(1)], predicted)


def test_a_class_that_training_lacked_counts_as_wrong():
    X, index = blobs()
    y = np.array([10, 20, 30])[index]
    model = TorchClassifier(Net, **GOOD).fit(X[y != 20], y[y != 20])
    assert model.classes_.tolist() == [10, 30]
    assert model.score(X, y) == pytest.approx(accuracy_score(y, model.predict(X)))
    assert model.evaluate(X, y)["loss"] == math.inf


def test_one_class():
    X, _ = blobs()
    model = TorchClassifier(Net, **QUICK).fit(X, ["only"] * len(X))
    np.testing.assert_array_equal(model.predict_proba(X[:2]), [[1], [1]])
    assert model.predict(X[:1]).tolist() == ["only"]


def test_multilabel_thresholds_each_label():
    X = torch.tensor([[0.9, 0.2, 0.8]] * 2).logit()
    model = TorchClassifier(Echo, lr=0, **QUICK).fit(X, [[1, 0, 1], [0, 1, 1]])
    assert model.predict(X[:1]).tolist() == [[1, 0, 1]]
    np.testing.assert_allclose(model.predict_proba(X[:1]), [[0.9, 0.2, 0.8]], rtol=1e-6)
    assert model.score(X, [[1, 0, 1], [0, 0, 1]]) == 0.5


@pytest.mark.parametrize(
    "model", [TorchClassifier(Net), SKCompat(Estimator(Net, heads.Classification()))]
)
def test_folds_are_stratified(model):
    X, y = blobs()
    X, y = X[np.argsort(y)], np.sort(y)
    pipeline = make_pipeline(StandardScaler(), clone(model).set_params(**QUICK))
    folds = cross_validate(pipeline, X, y, cv=3, return_indices=True)["indices"]["test"]
    assert is_classifier(pipeline)
    assert all(set(y[fold]) == {0, 1, 2} for fold in folds)


def test_a_regression_head_makes_a_regressor():
    model = SKCompat(Estimator(Net, heads.Regression()))
    assert is_regressor(model)
    assert not hasattr(model, "predict_proba")


def read_only(X):
    X = X.copy()
    X.flags.writeable = False
    return X


CONTAINERS = {
    "float32": lambda X: X.astype(np.float32),
    "float16": lambda X: X.astype(np.float16),
    "longdouble": lambda X: X.astype(np.longdouble),
    "big-endian": lambda X: X.astype(">f8"),
    "bool": lambda X: X.astype(bool),
    "int": lambda X: X.astype(int),
    "uint16": lambda X: X.astype(np.uint16),
    "object": lambda X: X.astype(object),
    "read-only": read_only,
    "reversed": lambda X: X[::-1, ::-1].copy()[::-1, ::-1],
    "fortran": np.asfortranarray,
    "masked": np.ma.masked_invalid,
    "lists": lambda X: X.tolist(),
    "tuples": lambda X: tuple(map(tuple, X.tolist())),
    "rows": list,
    "tensor": lambda X: torch.tensor(X, requires_grad=True),
    "bfloat16": lambda X: torch.tensor(X).bfloat16(),
    "pandas": lambda X: pd.DataFrame(X, index=np.arange(len(X))[::-1]),
    "nullable": lambda X: pd.DataFrame(X).astype({0: "Int8", 1: "boolean", 2: "double[pyarrow]"}),
    "polars": pl.DataFrame,
    "arrow": lambda X: pa.table(list(X.T), names=list("abcd")),
}


@pytest.mark.parametrize("module", [None, Net])
@pytest.mark.parametrize("container", CONTAINERS)
def test_the_container_does_not_change_the_model(container, module):
    X, y = blobs(40)
    X = (X > 1).astype(np.float64)
    expected = TorchClassifier(module, **QUICK).fit(X, y).predict_proba(X)
    given = CONTAINERS[container](X)
    actual = TorchClassifier(module, **QUICK).fit(given, y).predict_proba(given)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    "container",
    [
        list,
        tuple,
        torch.tensor,
        pl.Series,
        pa.array,
        pd.Categorical,
        lambda y: pd.array(y, "Int64"),
    ],
)
def test_the_container_of_y_does_not_change_the_model(container):
    X, y = blobs(40)
    expected = TorchClassifier(Net, **QUICK).fit(X, y)
    assert_same_weights(TorchClassifier(Net, **QUICK).fit(X, container(y)), expected)


def test_a_module_that_changes_its_input_leaves_the_data_alone():
    class InPlace(Net):
        def forward(self, x):
            x += self.last.bias.sum()
            return super().forward(x)

    X, y = blobs()
    X = X.astype(np.float32)
    original = X.copy()
    TorchClassifier(InPlace, shuffle=False, **QUICK).fit(X, y).predict(X)
    np.testing.assert_array_equal(X, original)


@pytest.mark.parametrize(("unit", "offset"), [(5e4, 5e5), (1e-3, 1e9), (1e200, 0), (1e-200, 0)])
def test_the_unit_of_the_target_does_not_matter(unit, offset):
    X, y = plane()
    plain = TorchRegressor(Net, **GOOD).fit(X, y).score(X, y)
    model = TorchRegressor(Net, **GOOD).fit(X, y * unit + offset)
    assert plain > 0.99
    assert model.score(X, y * unit + offset) == pytest.approx(plain, abs=1e-3)
    assert model.predict(X).dtype == np.float64


def test_scores_equal_those_of_scikit_learn():
    X, y = plane()
    y, weights = np.column_stack([y, 1000 * X[:, 0]]), np.arange(len(X)) % 3
    model = TorchRegressor(Net, **QUICK).fit(X, y)
    # Rows without weight are not run, and float32 rounds the rest by their place in the batch.
    run = weights > 0
    expected = r2_score(y[run], model.predict(X[run]), sample_weight=weights[run])
    assert type(model.score(X, y)) is float
    assert model.score(X, y, weights) == pytest.approx(expected, abs=1e-12)


def test_a_regressor_that_casts_its_input_still_predicts():
    class Casting(Net):
        def forward(self, x):
            return super().forward(x.float())

    X, y = plane()
    assert TorchRegressor(Casting, **GOOD).fit(X, y).score(X, y) > 0.99


def test_a_search_by_an_error_prefers_less_of_it():
    search = GridSearchCV(TorchRegressor(Net, scoring="rmse", **QUICK), {"lr": [0, 0.1]}, cv=2)
    assert search.fit(*plane()).best_params_ == {"lr": 0.1}
    assert search.best_score_ < 0


@pytest.mark.parametrize(
    "model", [TorchRegressor(Net), SKCompat(Estimator(Net, heads.Regression()))]
)
def test_each_candidate_has_its_own_batch_size(model):
    search = GridSearchCV(
        clone(model).set_params(max_epochs=1),
        {"batch_size": [10, 30]},
        scoring=lambda fitted, X, y: fitted.global_step_,
        cv=2,
    )
    assert search.fit(*plane(120)).cv_results_["mean_test_score"].tolist() == [6, 2]


@pytest.mark.parametrize(("value", "called"), [(np.nan, "NaN"), (np.inf, "infinity")])
def test_values_that_are_not_finite_are_named(value, called):
    X, y = plane()
    frame = pd.DataFrame(X, columns=list("abcd"))
    model = TorchRegressor(Net, **QUICK).fit(frame, y)
    spoilt = frame.copy()
    spoilt.loc[5, "c"] = value
    with pytest.raises(ValueError, match=f"{called} in column 'c' of X"):
        model.predict(spoilt)
    with pytest.raises(ValueError, match=f"{called} in column 2 of X"):
        model.fit(spoilt.to_numpy(), y)
    with pytest.raises(ValueError, match=f"{called} in column 'c' of X_val"):
        model.fit(frame, y, X_val=spoilt, y_val=y)
    with pytest.raises(ValueError, match=f"{called} in y"):
        model.fit(frame, spoilt["c"])


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (["a", None, "b"], "missing labels in y"),
        (["a", np.nan, "b"], "missing labels in y"),
        ([0, np.nan, 1], "NaN.* in y"),
        (["a", 1, "b"], "y mixes types"),
        ([0.5, 1, 2], "continuous"),
        ([0, 1], "X has 3, y has 2"),
        (None, "requires y"),
    ],
)
def test_bad_labels(y, message):
    with pytest.raises(ValueError, match=message):
        TorchClassifier(Net).fit(np.ones((3, 2)), y)


def test_no_rows():
    with pytest.raises(ValueError, match="X has no rows"):
        TorchClassifier(Net).fit(np.ones((0, 2)), [])


@pytest.mark.parametrize("module", [None, Net, linear])
@pytest.mark.parametrize("method", ["fit", "warm fit", "partial_fit"])
def test_divergence_is_an_error_that_leaves_the_earlier_fit(module, method):
    X, y = blobs()
    model, twin = (TorchClassifier(module, **QUICK).fit(X, y) for _ in range(2))
    model.set_params(lr=1e20, warm_start=method == "warm fit")
    with pytest.raises(ValueError, match="diverged"):
        getattr(model, method.split()[-1])(X, y)
    np.testing.assert_array_equal(model.predict_proba(X), twin.predict_proba(X))
    assert model.history_ == twin.history_
    assert_same_weights(model.set_params(lr="auto").partial_fit(X, y), twin.partial_fit(X, y))


def test_a_failed_first_fit_leaves_nothing():
    model = TorchClassifier(Net, lr=1e20)
    before = dict(vars(model))
    with pytest.raises(ValueError, match="diverged"):
        model.fit(*blobs())
    assert vars(model) == before


@pytest.mark.parametrize("kind", [TorchClassifier, TorchRegressor])
def test_threads_predict_the_serial_results(kind):
    X, y = blobs(400)
    model = kind(Net, module_params={"dropout": 0.5, "norm": True}, **QUICK).fit(X, y)
    parts = np.split(X, 40)
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(
            list(pool.map(model.predict_outputs, parts)), list(map(model.predict_outputs, parts))
        )


def seeded_fit(seed):
    model = TorchClassifier(Net, module_params={"dropout": 0.3}, early_stopping=True, max_epochs=5)
    return model.set_params(random_state=seed).fit(*blobs())


def test_one_seed_fixes_the_model():
    first = seeded_fit(0)
    torch.rand(3), np.random.rand(3)  # noqa: NPY002
    assert_same_weights(seeded_fit(0), first)
    assert weights_differ(seeded_fit(1), first)
    assert weights_differ(seeded_fit(None), seeded_fit(None))


@pytest.mark.parametrize("seed", [0, None])
def test_the_global_generators_do_not_move(seed):
    before = torch.get_rng_state(), np.random.get_state()  # noqa: NPY002
    seeded_fit(seed).predict(blobs()[0])
    assert torch.equal(torch.get_rng_state(), before[0])
    np.testing.assert_equal(np.random.get_state(), before[1])  # noqa: NPY002


def test_seeded_fits_in_threads_equal_serial_ones():
    with ThreadPoolExecutor(4) as pool:
        for seed, threaded in enumerate(pool.map(seeded_fit, range(4))):
            assert_same_weights(threaded, seeded_fit(seed))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_fitting_with_gradients_turned_off(mode):
    with mode():
        model = seeded_fit(0)
        assert not torch.is_grad_enabled()
    assert_same_weights(model, seeded_fit(0))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batch_size": 0}, "batch_size must be a whole number"),
        ({"batch_size": 8, "steps_per_epoch": 2}, "not both"),
        ({"max_epochs": 1.5}, "max_epochs must be a whole number"),
        ({"lr": -1}, "lr must be a number"),
        ({"optimizer": "adamm"}, "optimizer must be one of"),
        ({"optimizer_params": {"momentum": 0.9}}, "AdamW has no setting 'momentum'"),
        ({"schedule": "cos"}, "schedule must be one of"),
        ({"schedule_params": {"gamma": 1}}, "no setting 'gamma'"),
        ({"validation_fraction": 1}, "validation_fraction must be a number"),
        ({"module_params": {"hiden": 3}}, "Cannot build Net.*hiden"),
        ({"module": built(4, 3), "module_params": {"hidden": 3}}, "would be ignored"),
        ({"module": built(4, 5)}, r"3 classes.*\(16, 5\)"),
        ({"module": nn.ReLU()}, "nothing to train"),
        ({"loss": "mse"}, "loss must be one of"),
        ({"loss_weights": {"a": 1}}, "y is a single array"),
        ({"scoring": "acuracy"}, "nearest are 'accuracy'"),
        ({"precision": "float8"}, "precision must be one of"),
        ({"device": "gpu"}, "device must be"),
        ({"device": "cuda:99"}, "not available"),
        ({"checkpoint_steps": 5}, "need a model_dir"),
        ({"warm_start_skip": "both"}, "would be ignored"),
        ({"random_state": "0"}, "random_state must be"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        TorchClassifier(**{"module": Net, "max_epochs": 1, **arguments}).fit(*blobs())


def test_an_instance_with_a_lambda_over_itself_and_lazy_layers():
    class Indirect(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Sequential(nn.LazyBatchNorm1d(), nn.LazyLinear(1))
            self.call = lambda x: self.layer(x)

        def forward(self, x):
            return self.call(x)

    module = Indirect()
    assert TorchRegressor(module, **GOOD).fit(*plane()).score(*plane()) > 0.95
    assert module.layer[1].has_uninitialized_params()


def test_predicting_in_float64_does_not_change_the_function():
    class Threshold(Echo):
        def forward(self, x):
            return super().forward(10 * (x > 0.1))

    X = np.full((3, 1), 0.1)
    assert not TorchRegressor(Threshold, lr=0, **QUICK).fit(X, np.zeros(3)).predict(X).any()


def test_the_encoders_settings_reach_the_default_model():
    table = pd.DataFrame({"kind": list("aaaaaabbbbbbcd") * 3, "size": np.arange(42.0)})
    model = TorchClassifier(max_epochs=1).set_params(encode__max_categories=2)
    fitted = clone(model).fit(table, np.arange(42) % 2)
    assert fitted.encoder_.max_categories == model.get_params()["encode__max_categories"] == 2
    with pytest.raises(ValueError, match="encode=False"):
        TorchClassifier(encode=False).set_params(encode__max_categories=2)
