"""The step on other devices.

A step that runs on the meta device reads no value back and uses no stray CPU tensor.
"""

import gc

import joblib
import numpy as np
import pytest
import torch
from scipy import sparse

from skestim import Estimator, TorchClassifier, TorchRegressor, array_input_fn, heads, metrics, nn
from tests import simulator
from tests.support import (
    GPU,
    NO_GPU,
    Net,
    assert_same_weights,
    blobs,
    gpu_has_float64,
    plane,
    run_python,
    sequences,
)

X, Y = blobs()
TOKENS = sequences(120)
SCALED = heads.Regression(scale=True)
TASKS = {
    "classes": (Net, heads.Classification(), X, Y, None),
    "weighted": (Net, heads.Classification(class_weight="balanced"), X, Y, X[:, 0] ** 2),
    "torch loss": (
        Net,
        heads.Classification(loss=torch.nn.CrossEntropyLoss(torch.ones(3))),
        X,
        Y,
        None,
    ),
    "multilabel": (Net, heads.Multilabel(), X, X > 1, None),
    "ensemble": (nn.TabularNet, heads.Classification(), X, Y, X[:, 0] ** 2),
    "targets": (nn.MLP, SCALED, X, X[:, :2], None),
    "quantiles": (nn.MLP, heads.Quantile(scale=True), X, Y, None),
    "outputs": (nn.MLP, heads.Multi([heads.Classification(), heads.Poisson()]), X, (Y, Y), None),
    "text": (nn.TextCNN, heads.Classification(), TOKENS, Y, None),
    "tags": (nn.Recurrent, heads.Classification(), TOKENS, TOKENS, None),
    "images": (nn.ImageCNN, SCALED, X.reshape(-1, 1, 2, 2), Y, None),
}


def train(task, device, **arguments):
    module, head, *data = TASKS[task]
    core = Estimator(module, head, device=device, random_state=0, **arguments)
    return core.train(array_input_fn(*data, batch_size=32, shuffle=True), steps=6)


@pytest.mark.parametrize("task", TASKS)
def test_the_step_runs_on_the_meta_device(task):
    core = train(
        task, "meta", clip_norm=1.0, accumulate_steps=2, schedule="cosine", average_decay=0.9
    )
    assert core.global_step_ == 6
    assert all(weight.is_meta for weight in core.module_.parameters())


def test_the_meta_device_does_catch_a_value_read_back():
    class Reading(Net):
        def forward(self, x):
            return super().forward(x) * x.max().item()

    with pytest.raises(RuntimeError, match="meta"):
        Estimator(Reading, heads.Classification(), device="meta").train(array_input_fn(X, Y))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "task", ["classes", "weighted", "multilabel", "targets", "quantiles", "outputs"]
)
@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_the_gpu_gives_the_cpus_weights(task, optimizer):
    precision, atol = ("float64", 1e-6) if gpu_has_float64() else ("float32", 1e-4)
    settings = {"optimizer": optimizer, "precision": precision, "schedule": "cosine"}
    on_gpu, on_cpu = (train(task, device, **settings) for device in (GPU, "cpu"))
    assert_same_weights(on_gpu, on_cpu, atol=atol)
    assert on_gpu.history_[-1] == pytest.approx(on_cpu.history_[-1], rel=100 * atol)


@pytest.mark.gpu
@pytest.mark.parametrize("task", TASKS)
def test_every_task_evaluates_on_the_gpu_as_on_the_cpu(task):
    core, data = train(task, GPU), array_input_fn(*TASKS[task][2:])
    on_gpu = core.evaluate(data)
    assert core.set_params(device="cpu").evaluate(data) == pytest.approx(on_gpu, rel=1e-2, abs=1e-2)


@pytest.mark.gpu
def test_data_in_any_place_gives_the_same_model(tmp_path):
    np.save(tmp_path / "X.npy", X)
    on_gpu = torch.tensor(X, dtype=torch.float32, device=GPU)
    places = [X, on_gpu, np.load(tmp_path / "X.npy", "r"), sparse.csr_array(X)]
    model = TorchClassifier(Net, module_params={"dropout": 0.2}, max_epochs=2, random_state=0)
    state = torch.get_device_module(GPU).get_rng_state()
    results = [model.set_params(device=GPU).fit(data, Y).predict_proba(data) for data in places]
    np.testing.assert_allclose(results[1:], [results[0]] * 3, atol=1e-6)
    assert torch.equal(torch.get_device_module(GPU).get_rng_state(), state)


@pytest.mark.gpu
@pytest.mark.parametrize("n_columns", [50, 30_000])  # With many, the gradients are sparse too.
def test_sparse_rows_give_the_cpus_model_or_go_to_the_cpu(n_columns):
    rows = sparse.random_array((120, n_columns), density=5 / n_columns, rng=0).tocsr()
    model = TorchClassifier(nn.MLP, module_params={"dropout": 0}, max_epochs=2, random_state=0)
    expected = model.set_params(device="cpu").fit(rows, Y).predict_proba(rows)
    model.set_params(device="auto").fit(rows, Y)
    np.testing.assert_allclose(model.predict_proba(rows), expected, atol=1e-3)
    if simulator.kind() == "mps":
        with pytest.raises(ValueError, match="no sparse tensors"):
            model.set_params(device=GPU).fit(rows, Y)


@pytest.mark.gpu
def test_a_model_from_the_gpu_loads_where_there_is_none(tmp_path):
    features, y = plane()
    model = TorchRegressor(max_epochs=3, device=GPU).fit(features, y)
    joblib.dump(model, tmp_path / "model")
    code = """
        import sys, joblib
        from tests.support import plane
        model = joblib.load(sys.argv[1])
        print(model.score(*plane()))
        model.set_params(device="auto").partial_fit(*plane())
    """
    score = run_python(code, tmp_path / "model", env=NO_GPU)
    assert float(score) == pytest.approx(model.score(features, y), abs=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["accuracy", "f1", "roc_auc", "log_loss", "r2"])
@pytest.mark.parametrize("keep_on_cpu", [False, True])
def test_metrics_of_tensors_on_the_gpu(name, keep_on_cpu):
    y, p = torch.tensor([0, 1, 1, 0]), torch.tensor([0.0, 1, 0, 0])
    gc.collect()
    backend = torch.get_device_module(GPU)
    allocated = getattr(backend, "memory_allocated", None) or backend.current_allocated_memory
    before = allocated()
    metric = metrics.get(name, keep_on_cpu=keep_on_cpu).update(y.to(GPU), p.to(GPU))
    assert (allocated() == before) == (keep_on_cpu or not gpu_has_float64())
    assert metric.compute() == pytest.approx(metrics.get(name).update(y, p).compute())


@pytest.mark.gpu
@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_list_of_two_gpus():
    fits = [
        TorchClassifier(Net, device=device, precision="float64", max_epochs=3, random_state=0)
        for device in (["cuda:0", "cuda:1"], "cpu")
    ]
    assert_same_weights(*(model.fit(X, Y, X[:, 0] ** 2) for model in fits), atol=1e-6)
