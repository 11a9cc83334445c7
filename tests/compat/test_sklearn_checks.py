"""scikit-learn's own estimator checks."""

import pytest
import torch
from sklearn.base import is_regressor
from sklearn.utils import get_tags
from sklearn.utils.estimator_checks import (
    check_estimator,
    check_methods_sample_order_invariance,
    check_methods_subset_invariance,
    check_sample_weight_equivalence_on_dense_data,
    check_sample_weight_equivalence_on_sparse_data,
)

from skestim import Estimator, SKCompat, TableEncoder, TorchClassifier, TorchRegressor, heads
from skestim.nn import MLP
from tests.support import Net, plane

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

EQUIVALENCE = [
    check_sample_weight_equivalence_on_dense_data,
    check_sample_weight_equivalence_on_sparse_data,
]
EXPECTED_FAILURES = {
    check.__name__: "Repeated rows fall into other batches, and float32 rounds beyond 1e-7."
    for check in EQUIVALENCE
}
INVARIANCE = [check_methods_subset_invariance, check_methods_sample_order_invariance]


def expected_failures(estimator):
    if type(estimator) is not SKCompat:
        return EXPECTED_FAILURES
    reason = "A user's float32 module rounds a row by its place in the batch, beyond 1e-7."
    missed = INVARIANCE if is_regressor(estimator) else [check_methods_sample_order_invariance]
    return EXPECTED_FAILURES | {check.__name__: reason for check in missed}


def estimators(core=None, network=None, **fitting):
    core = core or {}
    return [
        TorchClassifier(module_params=network, **core, **fitting),
        TorchRegressor(module_params=network, **core, **fitting),
        SKCompat(Estimator(Net, heads.Classification(), **core), **fitting),
        SKCompat(Estimator(Net, heads.Regression(), **core), **fitting),
    ]


SMALL = {"hidden": (16, 16)}
NAMES = ["classifier", "regressor", "compat-classifier", "compat-regressor"]


def assert_passes(estimator, expected_failures):
    results = check_estimator(estimator, expected_failed_checks=expected_failures, on_fail=None)
    failed = {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}
    assert not failed
    assert sum(result["status"] == "passed" for result in results) > 40


@pytest.mark.parametrize("estimator", estimators({"lr": 0.03}, SMALL, max_epochs=6), ids=NAMES)
def test_checks_with_a_small_budget(estimator):
    assert_passes(estimator, expected_failures(estimator))


@pytest.mark.slow
@pytest.mark.parametrize("estimator", estimators(), ids=NAMES)
def test_checks_at_the_defaults(estimator):
    assert_passes(estimator, expected_failures(estimator))


@pytest.mark.parametrize("check", EQUIVALENCE)
@pytest.mark.parametrize(
    "estimator", estimators({"precision": "float64"}, batch_size=1000, max_epochs=30), ids=NAMES
)
def test_weights_equal_repeated_rows_with_full_batches_in_float64(estimator, check):
    check(type(estimator).__name__, estimator)


@pytest.mark.parametrize("check", INVARIANCE)
@pytest.mark.parametrize(
    "estimator",
    [
        TorchRegressor(max_epochs=5),
        TorchRegressor(MLP, max_epochs=5),
        TorchRegressor(Net, precision="float64", max_epochs=5),
        SKCompat(Estimator(Net, heads.Classification(), precision="float64"), max_epochs=5),
    ],
    ids=["default", "mlp", "float64-regressor", "float64-classifier"],
)
def test_predictions_do_not_depend_on_the_batch(estimator, check):
    check(type(estimator).__name__, estimator)


def test_predicting_runs_a_module_once():
    calls = []

    class Counted(Net):
        def forward(self, x):
            calls.append(x.dtype)
            return super().forward(x)

    X, y = plane(8)
    model = TorchRegressor(Counted, max_epochs=1).fit(X, y)
    calls.clear()
    assert model.predict(X).dtype == "float64"
    model.score(X, y)
    assert calls == [torch.float32] * 2


@pytest.mark.parametrize("estimator", estimators(), ids=NAMES)
def test_no_tag_excuses_a_check(estimator):
    tags = get_tags(estimator)
    assert not tags.non_deterministic
    assert not (tags.classifier_tags or tags.regressor_tags).poor_score


def test_table_encoder():
    assert_passes(TableEncoder(), {})
