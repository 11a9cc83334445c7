"""Pretrained models, Lightning and labels of any kind give on a GPU what they give on the CPU."""

import numpy as np
import pytest
from sklearn.base import clone
from torch import nn

import skestim
from skestim import TorchClassifier, TorchRegressor, heads, hooks
from tests.core.test_long_fits import parts
from tests.heads import test_partial_labels as partial
from tests.heads import test_raw_labels as raw
from tests.plain import PLAIN, seeded
from tests.support import GPU, Net, assert_same_weights, blobs

pytestmark = pytest.mark.gpu

X, Y = blobs(96)


def on_both(model, *data):
    model = clone(model).set_params(early_stopping=True, validation_fraction=0.25, random_state=0)
    on_cpu, on_gpu = (clone(model).set_params(device=d).fit(*data) for d in ("cpu", GPU))
    assert next(on_gpu.module_.parameters()).device.type == GPU
    assert_same_weights(on_gpu, on_cpu, atol=1e-3)
    assert on_gpu.history_[-1] == pytest.approx(on_cpu.history_[-1], rel=1e-3, abs=1e-4)
    assert on_gpu.score(*data) == pytest.approx(on_cpu.score(*data), abs=1e-3)
    return on_cpu, on_gpu


@pytest.mark.parametrize("case", ["dict", "tuple", "boxes"])
def test_raw_labels_are_on_the_device(case):
    y, loss = raw.CASES[case]
    on_both(TorchRegressor(seeded(nn.Linear, 4, 4), loss=heads.Raw(loss), **PLAIN), raw.X, y)


@pytest.mark.parametrize("compile", ["auto", "replay"])
@pytest.mark.parametrize(
    ("model", "data"),
    [
        (TorchClassifier(Net), (partial.X, partial.SHARES)),
        (TorchClassifier(Net), (partial.X, partial.with_gaps(partial.FLAGS))),
        (TorchRegressor(Net), (partial.X, partial.with_gaps(partial.TARGETS))),
        (TorchClassifier(Net, loss=parts, hooks=hooks.Validate(steps=2)), (X, Y)),
    ],
)
def test_partial_labels_parts_and_validation_by_steps(model, data, compile):
    on_both(clone(model).set_params(**PLAIN, compile=compile), *data)


@pytest.mark.parametrize("task", ["classes", "numbers", "causal", "masked", "sequence"])
def test_hugging_faces_models(task, tmp_path):
    from tests.integrations import tiny

    numbers = np.arange(48.0) % 6
    estimator, module, y = {
        "classes": (TorchClassifier, tiny.bert(), tiny.Y),
        "numbers": (TorchRegressor, tiny.bert(num_labels=1), numbers),
        "causal": (TorchClassifier, tiny.gpt(), None),
        "masked": (TorchClassifier, tiny.bert("ForMaskedLM"), None),
        "sequence": (TorchClassifier, tiny.t5(), tiny.COUNTS),
    }[task]
    on_cpu, on_gpu = on_both(estimator(module, encode=tiny.tokenizer(), **PLAIN), tiny.TEXTS, y)
    on_gpu.save(tmp_path / "model", training_state=False)
    expected = on_cpu.predict(tiny.TEXTS[:4]).tolist()
    for model in (on_gpu, skestim.load(tmp_path / "model", "transformers")):
        assert model.predict(tiny.TEXTS[:4]).tolist() == pytest.approx(expected, abs=1e-2)


def test_a_lightning_module():
    from tests.integrations.test_lightning import Lit

    on_both(TorchClassifier(seeded(Lit, lr=0.01, schedule="step"), max_epochs=3), X, Y)


def test_the_range_test():
    found = [
        skestim.find_lr(TorchClassifier(Net, device=device, random_state=0), X, Y, max_lr=0.1)
        for device in ("cpu", GPU)
    ]
    np.testing.assert_allclose(found[1].losses_, found[0].losses_, atol=1e-2)
