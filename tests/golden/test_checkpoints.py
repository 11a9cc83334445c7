"""A released version's checkpoints of a user's module go on to the weights that they would have."""

import json
import shutil

import numpy as np
import pytest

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
