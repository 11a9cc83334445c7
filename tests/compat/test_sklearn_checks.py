"""scikit-learn's own estimator checks."""

import pytest
from sklearn.utils import get_tags
from sklearn.utils.estimator_checks import (
    check_estimator,
    check_sample_weight_equivalence_on_dense_data,
    check_sample_weight_equivalence_on_sparse_data,
)

from skestim import Estimator, SKCompat, TableEncoder, TorchClassifier, TorchRegressor, heads
from tests.support import Net

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

EQUIVALENCE = [
    check_sample_weight_equivalence_on_dense_data,
    check_sample_weight_equivalence_on_sparse_data,
]
EXPECTED_FAILURES = {
    check.__name__: "Repeated rows fall into other batches, and float32 rounds beyond 1e-7."
    for check in EQUIVALENCE
}


def estimators(core=None, **fitting):
    core = core or {}
    return [
        TorchClassifier(**core, **fitting),
        TorchRegressor(**core, **fitting),
        SKCompat(Estimator(Net, heads.Classification(), **core), **fitting),
        SKCompat(Estimator(Net, heads.Regression(), **core), **fitting),
    ]


NAMES = ["classifier", "regressor", "compat-classifier", "compat-regressor"]


def assert_passes(estimator, expected_failures):
    results = check_estimator(estimator, expected_failed_checks=expected_failures, on_fail=None)
    failed = {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}
    assert not failed
    assert sum(result["status"] == "passed" for result in results) > 40


@pytest.mark.parametrize("estimator", estimators({"lr": 0.02}, max_epochs=15), ids=NAMES)
def test_checks_with_a_small_budget(estimator):
    assert_passes(estimator, EXPECTED_FAILURES)


@pytest.mark.slow
@pytest.mark.parametrize("estimator", estimators(), ids=NAMES)
def test_checks_at_the_defaults(estimator):
    assert_passes(estimator, EXPECTED_FAILURES)


@pytest.mark.parametrize("check", EQUIVALENCE)
@pytest.mark.parametrize(
    "estimator", estimators({"precision": "float64"}, batch_size=1000, max_epochs=30), ids=NAMES
)
def test_weights_equal_repeated_rows_with_full_batches_in_float64(estimator, check):
    check(type(estimator).__name__, estimator)


@pytest.mark.parametrize("estimator", estimators(), ids=NAMES)
def test_no_tag_excuses_a_check(estimator):
    tags = get_tags(estimator)
    assert not tags.non_deterministic
    assert not (tags.classifier_tags or tags.regressor_tags).poor_score


def test_table_encoder():
    assert_passes(TableEncoder(), {})
