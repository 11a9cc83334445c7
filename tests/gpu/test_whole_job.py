"""A messy table, a Pipeline, a search, joblib, and a load with no GPU."""

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from skestim import BatchedGridSearchCV, TorchClassifier, TorchRegressor
from tests.support import GPU, NO_GPU, REPLAYS_BY_DEFAULT, Net, blobs, plane, run_python

pytestmark = pytest.mark.gpu


def messy_table():
    X, y = blobs(150)
    rng = np.random.default_rng(1)
    columns = {
        "id": [f"row {number}" for number in range(150)],
        "length": np.where(rng.random(150) < 0.1, np.nan, X[:, 0]),
        "mass": 4000 + 500 * X[:, 1],
        "island": np.where(rng.random(150) < 0.1, None, np.where(X[:, 2] > 2, "north", "south")),
        "day": (pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 99, 150), "D")).astype(
            str
        ),
        "region": "the same",
    }
    return pd.DataFrame(columns), np.array(["a", "b", "c"])[y]


def searched(kind, device, compile):
    without_id = make_column_transformer(("drop", ["id"]), remainder="passthrough")
    # Without dropout, whose noise differs between devices.
    network = {"n_members": 3, "hidden": 16, "dropout": 0.0}
    model = TorchClassifier(module_params=network, scoring="log_loss", random_state=0)
    model.set_params(device=device, max_epochs=8, batch_size=20, compile=compile)
    pipeline = make_pipeline(without_id.set_output(transform="pandas"), model)
    return kind(pipeline, {"torchclassifier__lr": [0.002, 0.02]}, cv=2).fit(*messy_table())


@pytest.fixture(scope="module")
def on_cpu():
    return searched(GridSearchCV, "cpu", False)


@pytest.fixture(scope="module")
def on_gpu():
    """Each search, with each kind of step."""
    kinds = [GridSearchCV, BatchedGridSearchCV]
    return {(k, step): searched(k, GPU, step) for k in kinds for step in ("auto", "replay")}


def test_the_whole_job_gives_the_cpus_result(on_gpu, on_cpu):
    for (kind, step), search in on_gpu.items():
        assert search.best_params_ == on_cpu.best_params_
        scores = [each.cv_results_["mean_test_score"] for each in (search, on_cpu)]
        np.testing.assert_allclose(*scores, atol=2e-3)
        report = search.best_estimator_[-1].step_report_
        assert (report == "replayed") == (step == "replay" or REPLAYS_BY_DEFAULT), report
        assert next(search.best_estimator_[-1].module_.parameters()).device.type == GPU
        if kind is BatchedGridSearchCV:
            assert search.stacks_ == [{"n_fits": 4, "note": "stacked"}]


def test_its_searches_load_where_there_is_no_gpu(on_gpu, on_cpu, tmp_path):
    X, _ = messy_table()
    joblib.dump((list(on_gpu.values()), X), tmp_path / "searches")
    code = """
        import sys, joblib, numpy
        searches, X = joblib.load(sys.argv[1] + "/searches")
        numpy.save(sys.argv[1] + "/loaded.npy", [search.predict_proba(X) for search in searches])
    """
    run_python(code, tmp_path, env=NO_GPU)
    expected = [on_cpu.predict_proba(X)] * len(on_gpu)
    np.testing.assert_allclose(np.load(tmp_path / "loaded.npy"), expected, atol=5e-3)


def test_a_fit_that_is_resumed_on_the_gpu_is_the_unbroken_one(tmp_path):
    def fail(run):
        if run.epoch == 3:
            raise ConnectionError

    X, y = plane(200)
    settings = {"module_params": {"dropout": 0.2}, "early_stopping": True, "random_state": 0}
    model = TorchRegressor(Net, **settings, batch_size=16, max_epochs=4, device=GPU)
    expected = model.fit(X, y).history_
    with pytest.raises(ConnectionError):
        model.set_params(model_dir=tmp_path, checkpoint_steps=5, hooks=fail).fit(X, y)
    resumed = model.set_params(hooks=None).fit(X, y, resume=True).history_
    assert resumed == [pytest.approx(row, rel=1e-4) for row in expected]


def test_tf32_does_not_make_the_export_refuse_a_good_model(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    X, y = plane()
    model = TorchRegressor(Net, input_dtypes=torch.float32, device=GPU, max_epochs=20).fit(X, y)
    X, expected = 30 * X, model.predict(30 * X)
    before, torch.backends.cuda.matmul.fp32_precision = (
        torch.backends.cuda.matmul.fp32_precision,
        "tf32",
    )
    try:
        model.to_onnx(tmp_path / "model.onnx", X)
    finally:
        torch.backends.cuda.matmul.fp32_precision = before
    assert (model.device, next(model.module_.parameters()).device.type) == (GPU, GPU)
    session = runtime.InferenceSession(tmp_path / "model.onnx")
    (served,) = session.run(None, {session.get_inputs()[0].name: X.astype(np.float32)})
    np.testing.assert_allclose(served, expected, atol=1e-3)
