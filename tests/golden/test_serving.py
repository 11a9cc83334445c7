"""Files for serving open, and score as they did."""

import json

import pytest

import skestim
from tests.golden.serving import NAMES, ROOT, case


@pytest.mark.parametrize("folder", sorted(ROOT.glob("v*/serving")), ids=lambda f: f.parent.name)
@pytest.mark.parametrize("name", NAMES)
def test_a_model_scores_as_it_did(name, folder):
    _, *data = case(name)
    model = skestim.load(folder / f"{name}.safetensors", trusted=["transformers"])
    expected = json.loads((folder / "expected.json").read_text())[name]
    assert model.set_params(scoring="loss").score(*data) == pytest.approx(expected, rel=1e-4)
