import json
import shutil
import sys
from functools import cache
from itertools import product

import numpy as np
import pytest
import torch
from sklearn.model_selection import GridSearchCV
from torch.utils.data import DataLoader, TensorDataset

from skestim import Estimator, TorchClassifier, TorchRegressor, heads
from skestim.hooks import Hook
from tests.support import Net, assert_same_weights, blobs, built, run_python

X, Y = blobs(200)
WEIGHTS = np.arange(200) % 3 + 1


def model(**arguments):
    """Uses everything that has a state: 12 steps in each epoch."""
    settings = {
        "module_params": {"dropout": 0.3, "norm": True},
        "batch_size": 8,
        "accumulate_steps": 2,
        "max_epochs": 4,
        "early_stopping": True,
        "average_decay": 0.7,
        "random_state": 0,
    }
    return TorchClassifier(Net, **{**settings, **arguments})


@cache
def unbroken(**arguments):
    return model(**arguments).fit(X, Y, WEIGHTS)


class Crash(Hook):
    def __init__(self, step):
        self.step = step

    def on_batch_end(self, run):
        if run.global_step == self.step:
            raise RuntimeError("crash")


def crash(step, **arguments):
    with pytest.raises(RuntimeError, match="crash"):
        model(hooks=Crash(step), **arguments).fit(X, Y, WEIGHTS)


@pytest.fixture(scope="module")
def crashed(tmp_path_factory):
    crash(26, model_dir=(folder := tmp_path_factory.mktemp("runs")))
    return folder


@pytest.fixture
def runs(crashed, tmp_path):
    return shutil.copytree(crashed, tmp_path / "runs")


def checkpoints(folder):
    return sorted(path.name for path in folder.glob("*/step-*"))


VICTIMS = """
    import os, pathlib, random, resource, signal, sys, threading, time
    from skestim.hooks import Hook
    from tests.hooks.test_checkpoints import WEIGHTS, X, Y, model

    folder = pathlib.Path(sys.argv[1])
    die = lambda *_: os.kill(os.getpid(), signal.SIGKILL)

    class Fuse(Hook):
        def on_batch_end(self, run):
            if run.global_step == step and during == "anything":
                threading.Timer(random.Random(step).uniform(0, 0.005), die).start()
            elif run.global_step == step:
                # The next file cannot grow beyond this, and its attempt to is the end.
                signal.signal(signal.SIGXFSZ, die)
                resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
            elif run.global_step == step + 8:
                time.sleep(60)  # However late the timer is, the fit gets no further.

    for step, during in [(9, "anything"), (21, "writing"), (33, "anything")]:
        if not os.fork():
            settings = {"model_dir": folder, "checkpoint_steps": 5, "device": "cpu"}
            model(hooks=Fuse(), **settings).fit(X, Y, WEIGHTS, resume=True)
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.wait()[1]) == -signal.SIGKILL
        if during == "writing":
            assert [path.stat().st_size for path in folder.glob("*/*.partial")] == [5000]
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork and POSIX signals")
def test_a_killed_process_resumes_to_the_same_weights_bit_for_bit(tmp_path):
    run_python(VICTIMS, tmp_path)
    resumed = model(model_dir=tmp_path, hooks=Counting(), device="cpu")
    resumed, whole = resumed.fit(X, Y, WEIGHTS, resume=True), unbroken(device="cpu")
    assert_same_weights(resumed, whole)
    assert resumed.history_ == whole.history_
    assert 0 < resumed.hooks_[0].steps <= whole.global_step_ - 30
    assert len(list(tmp_path.iterdir())) == 1


class Counting(Hook):
    steps = 0

    def on_batch_end(self, run):
        self.steps += 1


@pytest.mark.parametrize(
    ("every", "steps", "arguments"),
    [(1, [3, 12, 13], {"max_epochs": 2}), (None, [3, 13, 38], {"schedule": "plateau", "lr": 0.5})],
)
def test_resuming_after_errors(tmp_path, every, steps, arguments):
    settings = {"model_dir": tmp_path, "checkpoint_steps": every, **arguments}
    for step in steps:
        with pytest.raises(RuntimeError, match="crash"):
            model(hooks=Crash(step), **settings).fit(X, Y, WEIGHTS, resume=True)
    resumed = model(**settings).fit(X, Y, WEIGHTS, resume=True)
    assert_same_weights(resumed, unbroken(**arguments))


def test_resuming_after_a_time_limit_and_after_the_end(tmp_path):
    assert model(model_dir=tmp_path, max_time=1e-9).fit(X, Y, WEIGHTS).global_step_ == 1
    assert_same_weights(model(model_dir=tmp_path).fit(X, Y, WEIGHTS, resume=True), unbroken())
    again = model(model_dir=tmp_path, hooks=Counting()).fit(X, Y, WEIGHTS, resume=True)
    assert_same_weights(again, unbroken())
    assert again.hooks_[0].steps == 0


def test_an_unseeded_fit_resumes_and_can_be_made_longer(tmp_path):
    first = model(model_dir=tmp_path, random_state=None, max_epochs=2).fit(X, Y)
    longer = model(model_dir=tmp_path, random_state=None, max_epochs=3).fit(X, Y, resume=True)
    assert (longer.history_[:2], len(longer.history_)) == (first.history_, 3)
    with pytest.raises(ValueError, match="past the end"):
        model(model_dir=tmp_path, random_state=None, max_epochs=1).fit(X, Y, resume=True)


def test_a_shuffled_data_loader_resumes_in_the_middle(tmp_path):
    loader = DataLoader(TensorDataset(torch.tensor(X), torch.tensor(Y)), 16, shuffle=True)
    settings = {"module_params": {"dropout": 0.3}, "random_state": 0}
    core = Estimator(
        Net, heads.Classification(3), model_dir=tmp_path, checkpoint_steps=4, **settings
    )
    with pytest.raises(RuntimeError, match="crash"):
        core.train(loader, epochs=3, hooks=Crash(22))
    whole = Estimator(Net, heads.Classification(3), **settings).train(loader, epochs=3)
    assert_same_weights(core.train(loader, epochs=3, resume=True), whole)


def test_a_setting_that_an_older_run_did_not_know_counts_as_unset(tmp_path):
    model = TorchClassifier(Net, model_dir=tmp_path, max_epochs=1).fit(X, Y)
    run = json.loads((path := model.checkpoint_dir_ / "run.json").read_text())
    del run["identity"]["clip_norm"]
    path.write_text(json.dumps(run))
    assert model.fit(X, Y, resume=True).checkpoint_dir_ == path.parent
    with pytest.raises(ValueError, match="other clip_norm"):
        model.set_params(clip_norm=1).fit(X, Y, resume=True)


def test_the_last_few_are_kept_and_run_no_code(tmp_path):
    fitted = model(model_dir=tmp_path, keep_checkpoints=2, metrics="confusion_matrix").fit(X, Y)
    assert checkpoints(tmp_path) == ["step-000000036.pt", "step-000000048.pt"]
    content = torch.load(fitted.checkpoint_dir_ / "step-000000048.pt", weights_only=True)
    assert content["history"] == fitted.history_


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-100],
        lambda data: b"",
        lambda data: data[:-9000] + b"!" * 999 + data[-8001:],
    ],
)
def test_a_damaged_checkpoint_is_passed_over(runs, damage):
    newest = max(runs.glob("*/step-*"))
    newest.write_bytes(damage(newest.read_bytes()))
    with pytest.warns(UserWarning, match=f"{newest.name} is damaged"):
        resumed = model(model_dir=runs).fit(X, Y, WEIGHTS, resume=True)
    assert_same_weights(resumed, unbroken())


@pytest.mark.parametrize(
    ("change", "data", "named"),
    [
        ({}, (X + (X[77, 2] == X), Y, WEIGHTS), "data"),
        ({}, (X, Y, WEIGHTS[::-1]), "data"),
        ({"module__hidden": 5}, (X, Y, WEIGHTS), "model"),
        ({"module__dropout": 0.1}, (X, Y, WEIGHTS), "model"),
        ({"class_weight": {0: 2}}, (X, Y, WEIGHTS), "head or loss"),
        ({"lr": 0.5}, (X, Y, WEIGHTS), "lr"),
        ({"batch_size": 9}, (X, Y, WEIGHTS), "batch_size"),
    ],
)
def test_another_run_is_refused(runs, change, data, named):
    before = checkpoints(runs)
    with pytest.raises(ValueError, match=f"Cannot resume.*other {named}"):
        model(model_dir=runs).set_params(**change).fit(*data, resume=True)
    assert checkpoints(runs) == before


def test_parallel_fits_in_one_directory_find_their_own(tmp_path):
    def search(**arguments):
        grid = {"lr": [0.01, 0.02, 0.02]}
        steps = lambda fitted, X, y: fitted.hooks_[0].steps + fitted.history_[-1]["loss"] / 100  # noqa: E731
        estimator = model(model_dir=tmp_path, max_epochs=2, hooks=Counting())
        result = GridSearchCV(estimator, grid, cv=2, n_jobs=2, scoring=steps, refit=False)
        return result.fit(X, Y, **arguments).cv_results_["mean_test_score"]

    first = search()
    assert [len(list(run.glob("step-*"))) for run in tmp_path.iterdir()] == [2] * 6
    np.testing.assert_allclose(search(resume=True), first - 12)


def test_partial_fits_share_a_folder(tmp_path):
    fitted = model(model_dir=tmp_path, early_stopping="auto")
    for rows in np.split(np.arange(200), 5):
        fitted.partial_fit(X[rows], Y[rows])
    assert (len(list(tmp_path.iterdir())), len(checkpoints(tmp_path))) == (1, 3)


@pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")
def test_no_room_is_a_clear_error_that_leaves_the_earlier_checkpoint(tmp_path):
    code = """
        import resource, sys
        from tests.hooks.test_checkpoints import WEIGHTS, X, Y, model

        def fill_the_disk(run):
            if run.epoch == 3:
                resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))

        try:
            fitting = model(model_dir=sys.argv[1], hooks=fill_the_disk, keep_checkpoints=1)
            fitting.fit(X, Y, WEIGHTS)
        except OSError as error:
            print(error)
    """
    message = run_python(code, tmp_path)
    assert f"Could not write a checkpoint in {tmp_path}" in message
    assert "File too large" in message
    assert [path.name for path in tmp_path.glob("*/*.p*")] == ["step-000000024.pt"]
    assert_same_weights(model(model_dir=tmp_path).fit(X, Y, WEIGHTS, resume=True), unbroken())


class Scaled:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, output, target):
        return self.factor * (output - target).abs()


def scaled_by(factor):
    return lambda output, target: factor * (output - target).abs()


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("loss", torch.nn.HuberLoss(delta=0.1), torch.nn.HuberLoss(delta=10)),
        ("loss", lambda o, t: (o - t) ** 2, lambda o, t: (o - t).abs()),
        ("loss", scaled_by(1), scaled_by(2)),
        ("loss", Scaled(1), Scaled(2)),
        ("warm_start_from", built(4, 1, seed=1), built(4, 1, seed=2)),
    ],
)
def test_settings_that_print_alike_are_told_apart(tmp_path, name, first, second):
    regressor = TorchRegressor(Net, model_dir=tmp_path, max_epochs=1, **{name: first})
    regressor.fit(X, Y, steps=np.int64(3)).fit(X, Y, steps=3, resume=True)
    with pytest.raises(ValueError, match=f"Cannot resume.*{name}"):
        regressor.set_params(**{name: second}).fit(X, Y, steps=3, resume=True)
    regressor.fit(X, Y, steps=3, resume="auto")
    assert len(list(tmp_path.iterdir())) == 2


def test_another_dataset_is_refused(tmp_path):
    def train(labels):
        core = Estimator(Net, heads.Classification(3), model_dir=tmp_path)
        core.train(TensorDataset(torch.tensor(X), torch.tensor(labels)), resume=True)

    train(Y)
    with pytest.raises(ValueError, match="other data"):
        train(2 - Y)


def test_what_a_hook_adds_to_the_history_does_not_spoil_checkpoints(tmp_path):
    settings = {"model_dir": tmp_path, "max_epochs": 1}
    model(hooks=lambda run: run.history[-1].update(mine=np.float32(1.5)), **settings).fit(X, Y)
    assert model(**settings).fit(X, Y, resume=True).history_[0]["mine"] == 1.5


def test_an_epoch_that_was_broken_off_reports_no_metrics_of_its_rest(tmp_path):
    settings = {"model_dir": tmp_path, "checkpoint_steps": 5, "metrics": "brier", "max_epochs": 2}
    crash(7, **settings)
    first, second = model(**settings).fit(X, Y, WEIGHTS, resume=True).history_
    assert ("brier" in first, "val_brier" in first, "brier" in second) == (False, True, True)


def test_the_first_checkpoint_of_a_process_is_no_change_to_the_audit(tmp_path):
    code = """
        import sys, warnings
        from skestim import TorchClassifier
        from tests.support import Net, blobs

        warnings.simplefilter("error")
        model = TorchClassifier(Net, batch_size=4, max_epochs=2, device="cpu", checkpoint_steps=15)
        print(model.set_params(model_dir=sys.argv[1]).fit(*blobs()).step_report_)
    """
    assert run_python(code, tmp_path) == "replayed\n"


@pytest.mark.parametrize("place", ["file", "file/runs", "s3://bucket/runs", 7])
def test_an_unusable_folder_is_refused_before_the_first_step(place, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises((OSError, ValueError), match="model_dir"):
        model(model_dir=place, hooks=Crash(1)).fit(X, Y)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_a_damaged_run_does_not_block_the_others(tmp_path):
    settings = {"model_dir": tmp_path, "max_epochs": 1}
    whole, other = (model(lr=lr, **settings).fit(X, Y) for lr in (0.01, 0.02))
    contents = [b"", b'{"identity', b"\xff\xfe\x00", b"[]", b'{"budget": 1}']
    for content, resume in product(contents, [True, "auto"]):
        (other.checkpoint_dir_ / "run.json").write_bytes(content)
        with pytest.warns(UserWarning, match="run.json is damaged, so that run is passed over"):
            resumed = model(lr=0.01, **settings).fit(X, Y, resume=resume)
        assert resumed.checkpoint_dir_ == whole.checkpoint_dir_
        assert_same_weights(resumed, whole)
    assert model(**settings).fit(X, Y).checkpoint_dir_.parent == tmp_path


def test_a_run_with_no_whole_checkpoint_starts_afresh_under_auto(tmp_path):
    whole = model(model_dir=tmp_path, max_epochs=2).fit(X, Y)
    for path in tmp_path.glob("*/step-*"):
        path.write_bytes(b"")
    with pytest.warns(UserWarning, match="Trying the one before it"):
        again = model(model_dir=tmp_path, max_epochs=2).fit(X, Y, resume="auto")
    assert_same_weights(again, whole)
