"""Two real processes under torchrun, against one."""

import os
import pickle
import socket
import subprocess
import sys
from contextlib import chdir

import joblib
import numpy as np
import pandas as pd
import pytest
import torch

from skestim import TorchClassifier
from tests.core import cases
from tests.support import ROOT, Net, assert_same_weights


def torchrun(folder, *arguments, restarts=0):
    with socket.create_server(("127.0.0.1", 0)) as free:
        endpoint = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", f"--rdzv-endpoint={endpoint}", "--local-addr=127.0.0.1"]
    env = {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
    env |= {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"} if restarts else {}
    result = subprocess.run(
        [*command, f"--max-restarts={restarts}", *arguments],
        cwd=folder,
        env=os.environ | env,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert result.returncode == 0, result.stderr
    return result.stderr


@pytest.fixture(
    scope="module", params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.cuda])]
)
def job(request, tmp_path_factory):
    if request.param == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    folder = tmp_path_factory.mktemp("job")
    cases.write_parquet(folder)
    log = torchrun(folder, cases.__file__, request.param)
    results = [pickle.loads((folder / f"results-{rank}").read_bytes()) for rank in (0, 1)]
    return {"folder": folder, "log": log} | {n: [own[n] for own in results] for n in results[0]}


def models(job, case):
    for result in job[case]:
        if isinstance(result, Exception):
            raise result
    return job[case]


@pytest.mark.parametrize("case", cases.SAME_AS_ALONE)
@pytest.mark.filterwarnings("ignore:The loss has never depended")
def test_two_processes_train_the_model_of_one(case, job):
    first, second = models(job, case)
    with chdir(job["folder"]):
        alone = cases.SAME_AS_ALONE[case](device="cpu")
    assert_same_weights(first, second)
    assert_same_weights(first, alone, atol=1e-6)
    assert (first.history_, first.best_epoch_) == (second.history_, alone.best_epoch_)
    pd.testing.assert_frame_equal(pd.DataFrame(first.history_), pd.DataFrame(alone.history_))


def test_five_rows_in_batches_of_two(job):
    for model in models(job, "five rows"):
        assert (model.history_[0]["accuracy"], model.history_[0]["val_accuracy"]) == (0.8, 0.8)


def test_early_stopping_did_end_the_fit(job):
    assert len(models(job, "metrics and early stopping")[0].history_) < 30


def test_replicas_end_alike_with_no_seed_and_with_batch_norm_and_one_shows_progress(job):
    first, second = models(job, "unseeded")
    assert_same_weights(first, second)
    assert first.history_ == second.history_
    assert job["log"].count("epoch 1/4") == 1


def test_replicas_end_alike_whatever_their_forward_pass_changes(job):
    assert_same_weights(*models(job, "odd buffers"))


def test_each_parquet_row_is_read_by_one_process(job):
    first, second = models(job, "rows seen")
    assert [len(a) + len(b) for a, b in zip(first, second, strict=True)] == [15] * 6 + [7]
    assert sorted(np.concatenate(first + second)) == sorted(cases.X[:, 0])


def test_a_resumed_fit_is_the_unbroken_one_and_one_process_writes(job):
    for resumed, unbroken in models(job, "resumed"):
        assert_same_weights(resumed, unbroken)
        assert resumed.history_[-1] == unbroken.history_[-1]
    assert [path.name for path in job["folder"].glob("runs-*")] == ["runs-0"]


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("other data", "differ in their data"),
        ("other scale", "data before encoding"),
        ("other metrics", "differ in their metrics"),
        ("other stream", "different labels"),
        ("own sampler", "DistributedSampler"),
        ("diverges", "diverged"),
    ],
)
def test_every_process_gets_the_error(case, message, job):
    assert all(isinstance(error, ValueError) and message in str(error) for error in job[case])


def test_a_process_that_fails_and_lives_on_does_not_leave_the_other_waiting(job):
    assert "lost another process" in str(job["fails in one"][0])
    assert isinstance(job["fails in one"][1], KeyError)


def test_distributed_needs_a_launcher():
    with pytest.raises(ValueError, match="torchrun"):
        TorchClassifier(Net, distributed=True).fit(cases.X, cases.Y)


@pytest.mark.slow
def test_a_killed_process_is_restarted_and_reaches_the_unbroken_result(tmp_path):
    script = """
import os, signal, joblib
from tests.core.cases import X, Y, classifier

def die(run):
    if (run.rank, run.epoch, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (1, 3, "0"):
        os.kill(os.getpid(), signal.SIGKILL)
    print("epoch", run.epoch, file=open(f"epochs-{run.rank}", "a"))

model = classifier(distributed=True, model_dir="runs", hooks=die).fit(X, Y, resume=True)
joblib.dump(model.module_, f"module-{os.environ['RANK']}")
"""
    (tmp_path / "train.py").write_text(script)
    assert "exitcode: -9" in torchrun(tmp_path, "train.py", restarts=1)
    assert (tmp_path / "epochs-1").read_text().count("epoch 1") == 1
    alone = cases.classifier().fit(cases.X, cases.Y)
    assert_same_weights(joblib.load(tmp_path / "module-1"), alone, atol=1e-6)
