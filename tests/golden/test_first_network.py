"""A fit that starts from the default network of 0.1.0 goes on with that network."""

import pickle
import shutil

import numpy as np
import pytest

import skestim
from tests.golden import every_class as golden
from tests.golden.write import CASES, NAMES, ROOT, TABLE, responses

pytestmark = pytest.mark.filterwarnings("ignore:The model does not get column 'id'")


def test_its_weights_start_a_new_fit():
    donor = skestim.load(ROOT / "v1" / "tabular_regressor.joblib")
    _, X, y = CASES["tabular_regressor"]
    model = skestim.TorchRegressor(donor.module_, warm_start_from=donor)
    model.set_params(lr=0, max_epochs=1).fit(X, y)
    np.testing.assert_allclose(responses(model, X), responses(donor, X), atol=1e-5)


def test_its_run_can_be_resumed_twice_and_then_trained_on(tmp_path):
    runs = shutil.copytree(ROOT / "v1" / "every_class" / "runs", tmp_path / "runs")
    model = golden.checkpointed(runs).fit(TABLE, NAMES, resume=True)
    again = golden.checkpointed(runs).fit(TABLE, NAMES, resume=True)
    np.testing.assert_array_equal(responses(again, TABLE), responses(model, TABLE))
    assert again.set_params(warm_start=True).fit(TABLE, NAMES).global_step_ > model.global_step_


def test_a_pickle_finds_each_class_where_a_release_had_it():
    for path in (ROOT / "class_paths.txt").read_text().split():
        module, _, name = path.rpartition(".")
        if not module.startswith("spark"):
            assert pickle.loads(f"cskestim.{module}\n{name}\n.".encode()).__name__ == name
