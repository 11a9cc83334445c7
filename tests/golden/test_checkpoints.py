"""A released version's checkpoints of a user's module go on to the weights that they would have."""

import json
import shutil

import numpy as np
import pytest

from tests.golden import large_run
from tests.golden.checkpoints import ROOT, SETTINGS, parameters_of, trained


@pytest.mark.filterwarnings("ignore:.*was written with Python")
@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("folder", sorted(ROOT.glob("v*/checkpoints")), ids=lambda f: f.parent.name)
def test_a_checkpoint_is_resumed(folder, name, tmp_path):
    runs = shutil.copytree(folder / name, tmp_path / name)
    model = trained(name, runs, resume=True)
    assert model.checkpoint_dir_.name == "run"
    expected = json.loads((folder / "expected.json").read_text())[name]
    np.testing.assert_allclose(parameters_of(model), expected, atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*was written with Python")
def test_a_run_on_a_large_table_goes_on_with_its_own_batches(tmp_path):
    runs, steps = shutil.copytree(large_run.FOLDER, tmp_path / "runs"), []
    model = large_run.model(runs, hooks=lambda run: steps.append(run.global_step))
    model.fit(large_run.X, large_run.Y, resume=True)
    assert model.checkpoint_dir_.name == "run"
    assert steps[:2] == [3 * 72, 4 * 72]  # 36,667 rows for each member, in batches of 510.
