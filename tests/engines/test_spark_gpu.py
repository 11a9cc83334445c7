"""Spark's own scheduling of GPUs, on a cluster of one executor that has the simulated device."""

import json

import pytest

from tests import simulator
from tests.support import run_python

pytest.importorskip("pyspark")
pytestmark = pytest.mark.engines

CODE = """
    import os, sys
    import pandas as pd, torch
    from pyspark.sql import SparkSession
    from skestim import TorchRegressor
    from skestim.spark import SparkEstimator
    from tests.support import Net, plane, tf32_flags

    class Telling(Net):
        def forward(self, x):
            # The simulated device has one index, but notes which was asked for.
            is_tf32 = tf32_flags()[1] == "tf32"
            told = 100 * x.is_cpu + 10 * is_tf32 + torch.get_device_module().requested_index
            return super().forward(x) * self.training + told

    os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1")
    settings = {
        "spark.driver.host": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.worker.resource.gpu.amount": "1",
        "spark.worker.resource.gpu.discoveryScript": sys.argv[1],
        "spark.executor.resource.gpu.amount": "1",
        "spark.task.resource.gpu.amount": "1",
        "spark.executorEnv.CUDA_VISIBLE_DEVICES": "3,5,7",
    }
    builder = SparkSession.builder.master("local-cluster[1,1,1024]").config(map=settings)
    with builder.getOrCreate() as spark:
        X, y = plane(20)
        data = spark.createDataFrame(pd.DataFrame(X, columns=list("abcd")).assign(y=y))
        model = TorchRegressor(Telling, max_epochs=1, scale_target=False, device="cpu")
        stage = SparkEstimator(model, feature_cols=list("abcd"), label_cols="y", num_workers=1)
        fitted = stage.fit(data)
        fitted.estimator_.set_params(device="auto")
        torch.backends.cudnn.conv.fp32_precision = "ieee"
        print({row.prediction for row in fitted.transform(data).collect()})
"""


def test_transform_runs_on_the_tasks_gpu_with_the_drivers_settings(tmp_path):
    script = tmp_path / "gpus.sh"
    script.write_text(f"#!/bin/sh\necho '{json.dumps({'name': 'gpu', 'addresses': ['7']})}'\n")
    script.chmod(0o700)
    env = {**simulator.environment("cuda"), "SPARK_WORKER_DIR": str(tmp_path)}
    assert run_python(CODE, script, env=env, cwd=tmp_path).split()[-1] == "{2.0}"
