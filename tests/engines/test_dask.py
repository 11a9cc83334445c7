"""Searches on a real Dask cluster, through joblib."""

import os

import joblib
import numpy as np
import pytest
from sklearn.model_selection import GridSearchCV

from skestim import BatchedGridSearchCV, TorchClassifier
from tests.support import Net, blobs

distributed = pytest.importorskip("distributed")
pytestmark = pytest.mark.engines

X, Y = blobs(200)
GRID = {"lr": [0.001, 0.003, 0.01, 0.03]}


@pytest.fixture(scope="module")
def cluster():
    # Two threads in a worker share torch's generator, which fits must take turns with.
    options = {"n_workers": 2, "threads_per_worker": 2, "host": "127.0.0.1"}
    with (
        distributed.LocalCluster(dashboard_address="127.0.0.1:0", **options) as cluster,
        distributed.Client(cluster),
    ):
        yield


@pytest.mark.parametrize(("kind", "dropout"), [(GridSearchCV, 0.3), (BatchedGridSearchCV, 0)])
def test_scores_equal_the_serial_searchs(kind, dropout, cluster):
    class Local(Net):
        """Cannot be imported, like a class of a notebook."""

    def process(model, X, y):
        return os.getpid()

    model = TorchClassifier(
        Local, module_params={"dropout": dropout}, max_epochs=8, precision="float64", random_state=0
    )
    options = {"scoring": {"loss": "neg_log_loss", "process": process}, "refit": "loss", "cv": 3}
    expected = GridSearchCV(model, GRID, **options).fit(X, Y).cv_results_["mean_test_loss"]
    with joblib.parallel_config(backend="dask"):
        search = kind(model, GRID, **options).fit(X, Y)
    np.testing.assert_allclose(search.cv_results_["mean_test_loss"], expected, atol=1e-8)
    assert os.getpid() not in search.cv_results_["split0_test_process"]
    assert search.score(X, Y) > -0.2
    if kind is BatchedGridSearchCV:
        assert search.stacks_ == [{"n_fits": 3, "note": "stacked"}] * 4
