"""Files for serving, trust by package, and files that others have written."""

import argparse
import json
from http import HTTPStatus

import numpy as np
import pytest
import safetensors.torch
import torch
from sklearn.base import clone
from torch import nn

import skestim
from skestim import Estimator, SKCompat, TorchClassifier, array_input_fn, heads
from skestim.hooks import Hook
from tests.plain import seeded
from tests.support import Net, assert_same_weights, blobs, built

X, Y = blobs(96)
SHORT = {"max_epochs": 2, "random_state": 0}


def wide():
    return nn.Sequential(nn.Linear(4, 500), nn.ReLU(), nn.Linear(500, 500), nn.Linear(500, 3))


class Hoarder(Hook):
    def on_train_end(self, run):
        self.weights = [weight.detach().clone() for weight in run.module.parameters()]


@pytest.mark.parametrize(
    "model",
    [
        TorchClassifier(seeded(wide), **SHORT),
        TorchClassifier(lambda: wide(), average_decay=0.9, early_stopping=True, **SHORT),
        TorchClassifier(wide, warm_start_from=seeded(wide), hooks=Hoarder(), **SHORT),
        TorchClassifier(early_stopping=True, **SHORT),
        SKCompat(Estimator(seeded(wide), heads.Classification()), max_epochs=2),
    ],
)
def test_a_file_for_serving_is_the_size_of_the_weights(model, tmp_path):
    model, path = clone(model).fit(X, Y), tmp_path / "model"
    model.save(path, training_state=False)
    n_bytes = sum(weight.nbytes for weight in model.module_.state_dict().values())
    assert n_bytes < path.stat().st_size < n_bytes + 50_000
    loaded = skestim.load(path, trusted=False)
    assert (loaded.predict_proba(X) == model.predict_proba(X)).all()
    assert (loaded.score(X, Y), loaded.history_) == (model.score(X, Y), model.history_)
    with pytest.raises(ValueError, match="training_state=False"):
        loaded.set_params(warm_start=True).fit(X, Y)
    assert model.set_params(warm_start=True).fit(X, Y).global_step_ > loaded.global_step_


def test_the_core_is_saved_for_serving(tmp_path):
    data = array_input_fn(X, Y)
    core = Estimator(seeded(wide), heads.Classification(n_classes=3)).train(data, steps=2)
    core.save(tmp_path / "core", training_state=False)
    assert (tmp_path / "core").stat().st_size < 1.1e6
    assert skestim.load(tmp_path / "core").evaluate(data) == core.evaluate(data)


def test_a_served_model_keeps_its_sets_and_starts_another_fit(tmp_path):
    model = TorchClassifier(Net, early_stopping=True, validation_fraction=0.5, **SHORT).fit(X, Y)
    model.save(tmp_path / "model", training_state=False)
    loaded = skestim.load(tmp_path / "model", [Net])
    assert (loaded.predict_set(X, 0.8) == model.predict_set(X, 0.8)).all()
    assert_same_weights(clone(loaded).fit(X, Y), model)
    assert_same_weights(TorchClassifier(Net, warm_start_from=loaded).initialize(X), model)


def test_it_is_not_fitted_anew_from_weights_that_have_seen_the_data(tmp_path):
    TorchClassifier(seeded(wide), **SHORT).fit(X, Y).save(tmp_path / "m", training_state=False)
    with pytest.raises(ValueError, match="lacks the starting weights"):
        clone(skestim.load(tmp_path / "m")).fit(X, Y)


@pytest.mark.parametrize(
    ("trusted", "opens"), [("tests", True), ("tests.support", True), ("test", False), ([], False)]
)
def test_a_package_is_trusted_by_its_whole_name(trusted, opens, tmp_path):
    model = TorchClassifier(Net, **SHORT).fit(X, Y)
    model.save(tmp_path / "model")
    if opens:
        assert_same_weights(skestim.load(tmp_path / "model", trusted), model)
    else:
        with pytest.raises(ValueError, match=r"trusted=\['tests.support.Net'\]"):
            skestim.load(tmp_path / "model", trusted)


def test_trust_does_not_reach_what_a_package_has_only_imported(tmp_path, monkeypatch):
    def stand_in(output, target):
        return nn.functional.cross_entropy(output, target)

    stand_in.__qualname__ = "alias"
    monkeypatch.setitem(globals(), "alias", stand_in)
    TorchClassifier(Net, loss=stand_in, **SHORT).fit(X, Y).save(tmp_path / "model")
    monkeypatch.setitem(globals(), "alias", json.dumps)
    with pytest.raises(ValueError, match=r"json\.dumps"):
        skestim.load(tmp_path / "model", "tests")


def test_an_enum_that_is_imported_needs_no_trust(tmp_path):
    module = nn.Linear(4, 3)
    module.status = HTTPStatus.OK
    TorchClassifier(module, **SHORT).fit(X, Y).save(tmp_path / "model")
    assert skestim.load(tmp_path / "model").module_.status is HTTPStatus.OK


def test_load_says_what_a_file_of_weights_is(tmp_path):
    model = TorchClassifier(Net, model_dir=tmp_path / "runs", **SHORT).fit(X, Y)
    torch.save(model.module_.state_dict(), tmp_path / "weights.pt")
    safetensors.torch.save_file(model.module_.state_dict(), tmp_path / "weights")
    for path, what in [
        (max(model.checkpoint_dir_.glob("*.pt")), "a checkpoint"),
        (model.checkpoint_dir_, "a folder"),
        (tmp_path / "weights.pt", "torch.save"),
        (tmp_path / "weights", "a file of weights"),
    ]:
        with pytest.raises(ValueError, match=f"{what}.*warm_start_from"):
            skestim.load(path)
        assert_same_weights(TorchClassifier(Net, warm_start_from=path).initialize(X, y=Y), model)


@pytest.mark.parametrize("entry", ["model_state_dict", "state_dict", "model"])
@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod."])
def test_others_checkpoints_are_a_warm_start(entry, prefix, tmp_path):
    module = built(4, 3, seed=5)
    checkpoint = {
        entry: {prefix + name: weight for name, weight in module.state_dict().items()},
        "optimizer_state_dict": torch.optim.Adam(module.parameters()).state_dict(),
        "loss": np.float64(0.3),
        "args": argparse.Namespace(lr=0.1),
    }
    torch.save(checkpoint, tmp_path / "last.pt")
    model = TorchClassifier(Net, warm_start_from=tmp_path / "last.pt").initialize(X, y=Y)
    assert_same_weights(model, module)


def test_a_checkpoint_with_two_copies_of_the_module_is_ambiguous():
    both = nn.ModuleDict({"student": built(4, 3), "teacher": built(4, 3, seed=1)})
    with pytest.raises(ValueError, match="student.*teacher"):
        TorchClassifier(Net, warm_start_from=both).initialize(X)
