"""What a release has stored still opens, and what it made public is still there."""

import json
import shutil

import numpy as np
import pytest
import torch
from sklearn.pipeline import Pipeline

import skestim
from skestim.storage import upgrades
from skestim.storage.kinds import RETIRED_FIELDS
from tests.golden.write import (
    CASES,
    LATER_CASES,
    ROOT,
    ROWS,
    WITH_RANGES,
    X,
    checkpointed,
    ranges_and_reasons,
    responses,
    schema,
    signatures,
)

pytestmark = [
    pytest.mark.parametrize("folder", sorted(ROOT.glob("v*")), ids=lambda folder: folder.name),
    # One file holds a Pipeline, and scikit-learn warns if its own version has changed.
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning"),
]


def stored(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


def case(name, folder):
    if name in LATER_CASES and folder.name == "v1":
        pytest.skip("version 1 could not hold it")
    return skestim.load(folder / f"{name}.joblib"), *(CASES | LATER_CASES)[name][1:]


@pytest.mark.parametrize("name", CASES | LATER_CASES)
def test_a_model_predicts_as_it_did_and_trains_on(name, folder):
    model, features, y = case(name, folder)
    expected = stored(folder, "expected")[name]
    np.testing.assert_allclose(responses(model, features), expected, rtol=1e-4, atol=1e-5)
    if isinstance(model, Pipeline):
        model, features = model[-1], model[0].transform(features)
    model = getattr(model, "best_estimator_", model)
    n_steps = model.global_step_
    assert model.set_params(warm_start=True).fit(features, y).global_step_ > n_steps


@pytest.mark.parametrize("name", WITH_RANGES)
def test_a_model_gives_the_ranges_and_reasons_that_it_gave(name, folder):
    model, features, _ = case(name, folder)
    expected = stored(folder, "expected")[f"{name}: ranges and reasons"]
    np.testing.assert_allclose(ranges_and_reasons(model, features), expected, rtol=1e-3, atol=1e-4)


def test_files_without_a_pickle_predict_as_they_did(folder):
    paths = sorted(folder.glob("*.safetensors"))
    assert paths or folder.name == "v1"
    for path in paths:
        found, expected = (
            responses(skestim.load(path), (CASES | LATER_CASES)[path.stem][1]),
            stored(folder, "expected"),
        )
        np.testing.assert_allclose(found, expected[path.stem], rtol=1e-4, atol=1e-5)


def test_a_checkpoint_is_resumed(folder, tmp_path):
    shutil.copytree(folder / "runs", tmp_path / "runs")
    first_steps = []
    model = checkpointed(tmp_path / "runs", hooks=lambda run: first_steps.append(run.global_step))
    model.fit(X, X[:, 0], ROWS + 1, resume=True)
    assert first_steps == [6, 9]
    np.testing.assert_allclose(
        responses(model, X), stored(folder, "expected")["resumed"], atol=1e-4
    )


def test_a_checkpoint_has_the_fields_that_the_manual_names(folder):
    content = torch.load(next(folder.glob("runs/run/*.pt")), weights_only=True)
    manual = (ROOT.parents[1] / "docs" / "saving.md").read_text()
    assert f"v{content['version']}" == folder.name
    assert all(f"`{field}`" in manual for field in content)


def test_no_public_name_or_argument_is_gone(folder):
    released, now = stored(folder, "names"), signatures()
    assert all(map(upgrades.named, released["stored classes"]))
    for kind, fields in released.get("schema", {}).items():
        assert set(fields.split()) <= {*schema()[kind].split(), *RETIRED_FIELDS}, kind
    for name, arguments in released["signatures"].items():
        assert set(arguments.split()) <= set(now[name].split()), name
        positional = [argument for argument in arguments.split() if argument[0] != "*"]
        still = [argument for argument in now[name].split() if argument[0] != "*"]
        assert still[: len(positional)] == positional, name
