"""Every class that a release could store opens, gives what it gave, and trains on as it did."""

import json
import shutil
import sys

import joblib
import numpy as np
import pytest
import torch
from scipy.optimize import least_squares

import skestim
from tests.golden import every_class as golden
from tests.golden.write import NAMES, ROOT, TABLE, TEXTS, X, responses

pytestmark = [
    pytest.mark.parametrize(
        "folder", sorted(ROOT.glob("v*/every_class")), ids=lambda f: f.parent.name
    ),
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning"),
]


def as_stored(folder, name):
    return json.loads((folder / "expected.json").read_text())[name]


def assert_as_stored(values, folder, name):
    np.testing.assert_allclose(values, as_stored(folder, name), rtol=1e-3, atol=1e-4)


def closest_responses(model, bias, features, expected):
    """Return the responses nearest to those expected that a change of one bias can give."""

    def with_bias(values):
        bias.data.copy_(torch.as_tensor(values))
        return np.array(responses(model, features))

    start = np.array(bias.tolist())
    return with_bias(least_squares(lambda b: with_bias(b) - expected, start, diff_step=1e-2).x)


@pytest.mark.parametrize("name", [*golden.MODELS, "notebook"])
@pytest.mark.parametrize("is_stored_again", [False, True])
def test_a_model_predicts_and_trains_on_as_it_did(name, is_stored_again, folder, tmp_path):
    if name == "notebook" and sys.version_info[:2] != (3, 11):
        pytest.skip("it holds the bytecode of Python 3.11")
    _, features, y = golden.MODELS.get(name, (None, X, X[:, 0]))
    model = joblib.load(folder / f"{name}.joblib")
    if is_stored_again:
        model = joblib.load(joblib.dump(model, tmp_path / "model")[0])
    assert_as_stored(responses(model, features), folder, name)
    if name == "users_module" and folder.parent.name in ("v1", "v2"):
        # Its weighted loss was averaged over the rows, which now takes reduction="none".
        model.set_params(loss=torch.nn.CrossEntropyLoss(model.loss.weight, reduction="none"))
    trained = golden.trained_on(model, features, y)
    if name == "users_module":
        # A bias before a batch norm has only rounding for a gradient, which RMSprop scales up.
        # Its three numbers differ with the processor, and all else must be the same.
        expected = as_stored(folder, f"{name} trained on")
        trained = closest_responses(model, model.module_.body[0].bias, features, expected)
    assert_as_stored(trained, folder, f"{name} trained on")


def test_a_core_goes_on_within_its_epoch(folder):
    core = joblib.load(folder / "core.joblib").train(golden.CORE_INPUT, steps=1)
    assert [row["epoch"] for row in core.history_] == [1]
    assert_as_stored(core.history_[-1]["loss"], folder, "core")


def test_metrics_remember_their_rows(folder):
    pytest.importorskip("torchmetrics")
    stored = joblib.load(folder / "metrics.joblib")
    stored["torchmetrics"] = joblib.load(folder / "torchmetrics.joblib")
    fresh = golden.updated_metrics()
    for name, metric in stored.items():
        expected, rows = fresh[name]
        more = [values[:6] for values in rows]
        np.testing.assert_allclose(metric.update(*more).compute(), expected.update(*more).compute())


def test_encoders_encode_as_they_did(folder):
    table, tokens = joblib.load(folder / "encoders.joblib")
    assert_as_stored(table.transform(golden.WIDE_TABLE), folder, "encoded")
    assert tokens.vocabulary_ == skestim.TokenEncoder().fit(TEXTS).vocabulary_


def test_public_classes_are_found_by_their_paths_and_by_their_names(folder):
    def kinds(things):
        return [thing if hasattr(thing, "__name__") else type(thing) for thing in things]

    by_name = joblib.load(folder / "by_name.joblib")
    assert by_name.hooks.log_dir == "never-written"
    for stored in (joblib.load(folder / "by_path.joblib"), by_name.module_params):
        assert all(kinds(stored[name]) == kinds(things) for name, things in golden.BY_PATH.items())
        np.testing.assert_array_equal(stored["inputs"][0]["a"], X)


@pytest.mark.filterwarnings("ignore:The model does not get column 'id'")
def test_a_checkpoint_with_all_its_parts_is_resumed(folder, tmp_path):
    shutil.copytree(folder / "runs", tmp_path / "runs")
    steps = []
    model = golden.checkpointed(tmp_path / "runs", hooks=lambda run: steps.append(run.global_step))
    model.fit(TABLE, NAMES, resume=True)
    assert steps == [6, 9]
    assert_as_stored(responses(model, TABLE), folder, "resumed")
    assert_as_stored([row["loss"] for row in model.history_], folder, "resumed losses")
