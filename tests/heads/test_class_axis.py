"""Logits with the classes on axis 1, and logits of minus infinity."""

import copy
import pickle

import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score, log_loss
from torch import nn
from torch.nn import functional as F

from skestim import TorchClassifier, heads, metrics
from tests.support import Tagger, assert_same_weights, blobs, sequences

N_STEPS = 12
PLAIN = {
    "optimizer": torch.optim.SGD,
    "lr": 0.5,
    "schedule": "constant",
    "batch_size": 100,
    "max_epochs": N_STEPS,
    "shuffle": False,
}


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def plainly_trained(module, X, y, loss):
    module = copy.deepcopy(module)
    optimizer = torch.optim.SGD(module.parameters(), lr=0.5)
    for _ in range(N_STEPS):
        optimizer.zero_grad()
        loss(module(X), y).backward()
        optimizer.step()
    return module


def images(*shape, n_classes=3):
    X = torch.randn(20, 3, *shape)
    return X, X[:, :n_classes].argmax(dim=1)


@pytest.mark.parametrize("shape", [(3, 3), (4, 3), (4, 5), (3,), (6,), (2, 3, 3)])
@pytest.mark.parametrize(
    "loss", [None, nn.CrossEntropyLoss(), lambda o, t: F.cross_entropy(o, t, reduction="none")]
)
def test_segmentation_is_a_plain_loop(shape, loss):
    (X, y), conv = images(*shape), [nn.Conv1d, nn.Conv2d, nn.Conv3d][len(shape) - 1](3, 3, 1)
    model = TorchClassifier(conv, loss=loss, metrics="accuracy", **PLAIN).fit(X, y)
    plain = plainly_trained(conv, X, y, F.cross_entropy)
    assert_same_weights(model, plain, 1e-5)
    assert model.step_report_ == "replayed"

    model, logits = pickle.loads(pickle.dumps(model)), plain(X).detach().movedim(1, -1)
    np.testing.assert_allclose(model.decision_function(X), logits, atol=1e-4)
    np.testing.assert_allclose(model.predict_proba(X[:1]), logits[:1].softmax(-1), atol=1e-4)
    np.testing.assert_array_equal(model.predict(X), logits.argmax(-1))
    results = model.evaluate(X, y, metrics=["f1_macro"])
    f1 = f1_score(y.ravel(), logits.argmax(-1).ravel(), average="macro")
    assert results["f1_macro"] == pytest.approx(f1)
    expected = log_loss(y.ravel(), logits.double().softmax(-1).reshape(-1, 3).numpy())
    assert results["loss"] == pytest.approx(expected, rel=1e-4)
    assert metrics.get("log_loss")(model, X, y, np.ones(20)) == pytest.approx(-expected, rel=1e-4)


def test_the_axis_is_kept_for_images_of_any_size():
    X, y = images(4, 5)
    model = TorchClassifier(lambda n_outputs: nn.Conv2d(3, n_outputs, 1), **PLAIN).fit(X, y)
    model.partial_fit(X, y)
    X, _ = images(3, 3)
    np.testing.assert_array_equal(model.predict(X), model.module_(X).argmax(1))


def test_class_weights_and_ignore_index():
    (X, y), conv = images(4, 5), nn.Conv2d(3, 3, 1)
    y[:, 0] = 255
    loss, weights = nn.CrossEntropyLoss(ignore_index=255), {0: 1, 1: 2, 2: 5}
    model = TorchClassifier(conv, loss=loss, class_weight=weights, **PLAIN).fit(X, y)
    plain_loss = nn.CrossEntropyLoss(torch.tensor([1.0, 2, 5]), ignore_index=255)
    assert_same_weights(model, plainly_trained(conv, X, y, plain_loss), 1e-5)
    assert model.score(X, y) == pytest.approx((model.predict(X) == y.numpy())[:, 1:].mean())


@pytest.mark.parametrize("has_channel", [False, True])
@pytest.mark.parametrize("n_logits", [1, 2])
@pytest.mark.parametrize("shape", [(4, 5), (2, 2)])
def test_masks_of_zeros_and_ones(has_channel, n_logits, shape):
    (X, y), conv = images(*shape, n_classes=2), nn.Conv2d(3, n_logits, 1)
    masks = (y[:, None] if has_channel else y).float()
    loss = nn.BCEWithLogitsLoss() if n_logits == 1 else nn.CrossEntropyLoss()
    model = TorchClassifier(conv, loss=loss, **PLAIN).fit(X, masks)
    target = y[:, None].float() if n_logits == 1 else y
    assert_same_weights(model, plainly_trained(conv, X, target, loss), 1e-5)
    assert model.predict(X).shape == masks.shape
    assert model.score(X, masks) == pytest.approx((model.predict(X) == masks.numpy()).mean())


def test_steps_of_zeros_and_ones_are_classes_under_cross_entropy():
    (X, y), conv = images(6, n_classes=2), nn.Conv1d(3, 2, 1)
    model = TorchClassifier(conv, loss=nn.CrossEntropyLoss(), **PLAIN).fit(X, y)
    assert_same_weights(model, plainly_trained(conv, X, y, F.cross_entropy), 1e-5)


def test_a_tagger_with_as_many_steps_as_classes_keeps_its_last_axis():
    X, linear = torch.randn(20, 3, 3), nn.Linear(3, 3)
    model = TorchClassifier(linear, loss=nn.CrossEntropyLoss(), **PLAIN).fit(X, X.argmax(-1))
    plain = plainly_trained(linear, X, X.argmax(-1), lambda o, t: F.cross_entropy(o.mT, t))
    assert_same_weights(model, plain, 1e-5)


class Transposed(Tagger):
    def forward(self, ids):
        return super().forward(ids).mT


@pytest.mark.parametrize("longest", [3, 6])
def test_ragged_rows_with_either_axis(longest):
    X = sequences(longest=longest)
    y = [[token % 3 for token in row] for row in X]
    settings = {**PLAIN, "batch_size": 8, "loss": nn.CrossEntropyLoss(), "random_state": 0}
    fits = [TorchClassifier(module, **settings).fit(X, y) for module in (Tagger, Transposed)]
    assert_same_weights(*fits, 1e-6)
    assert [row.tolist() for row in fits[1].predict(X)] == y


def test_an_axis_that_cannot_be_told_is_an_error():
    X, y = images(3)
    module = nn.Sequential(nn.Flatten(), nn.Linear(9, 9), nn.Unflatten(1, (3, 3)))
    with pytest.raises(ValueError, match=r"on axis 1.*or on the last axis.*movedim"):
        TorchClassifier(module, loss=nn.CrossEntropyLoss(), **PLAIN).fit(X, y)
    model = TorchClassifier(module, **PLAIN).fit(X, y)
    np.testing.assert_array_equal(model.predict(X), model.module_(X).argmax(-1))
    with pytest.raises(ValueError, match=r"\(rows, steps, 3\) or \(rows, 3, steps\)"):
        TorchClassifier(nn.Conv1d(3, 4, 1)).fit(*images(5))


class Masking(nn.Module):
    """Fills the logits of padding, which has the id 0."""

    def __init__(self, width, fill, transposed=False):
        super().__init__()
        self.table, self.fill, self.transposed = nn.Embedding(10, width), fill, transposed

    def forward(self, ids, lengths=None):
        logits = self.table(ids) + torch.where(ids == 0, self.fill, 0.0)[..., None]
        return logits.mT if self.transposed else logits


@pytest.mark.parametrize("is_ragged", [False, True])
@pytest.mark.parametrize(
    ("width", "transposed", "loss"),
    [
        (2, False, heads.Classification()),
        (2, True, nn.CrossEntropyLoss(label_smoothing=0.1)),
        (1, False, heads.Classification(loss=nn.BCEWithLogitsLoss())),
        (3, False, heads.Multilabel()),
    ],
)
def test_minus_infinity_at_padding_is_as_any_other_value(is_ragged, width, transposed, loss):
    X, weights = sequences(), None
    if not is_ragged:
        X = np.array([row + [0] * (9 - len(row)) for row in X])
        weights = X > 0
    y = [np.array(row)[:, None] % [2, 3, 4] == 0 if width == 3 else np.array(row) % 2 for row in X]
    y = y if is_ragged else np.array(y)
    settings = {**PLAIN, "loss": loss, "metrics": "accuracy", "patience": 3, "random_state": 0}
    found, expected = (
        TorchClassifier(Masking, module_params=params, **settings).fit(X, y, weights)
        for params in (
            {"width": width, "fill": fill, "transposed": transposed} for fill in (-torch.inf, 0.0)
        )
    )
    assert_same_weights(found, expected)
    for name in ("loss", "val_loss"):
        assert [row[name] for row in found.history_] == [row[name] for row in expected.history_]
    assert found.evaluate(X, y, weights)["loss"] == expected.evaluate(X, y, weights)["loss"]
    assert np.isfinite(np.concatenate(found.predict_proba(X))).all()


@pytest.mark.parametrize("is_multilabel", [False, True])
def test_minus_infinity_for_impossible_classes(is_multilabel):
    class Restricted(nn.Linear):
        def forward(self, x):
            return super().forward(x[:, :4]) + x[:, 4:].log()

    features, y = blobs()
    allowed = 1 - np.eye(3)[(y + 1) % 3]
    X, y = np.hstack([features, allowed]), np.eye(3)[y] if is_multilabel else y
    metric = "roc_auc" if is_multilabel else "top_k_accuracy"
    model = TorchClassifier(Restricted(4, 3), metrics=metric, patience=3, random_state=0, **PLAIN)
    assert model.fit(X, y).score(X, y) > 0.9
    assert np.isfinite(list(model.history_[-1].values())).all()
    assert model.predict_proba(X)[allowed == 0].max() < 1e-30
