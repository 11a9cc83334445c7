"""With `heads.Raw` or the module's own loss, labels reach the loss as the user gave them."""

import pickle
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.model_selection import GridSearchCV
from torch import nn
from torch.nn import functional as F

import skestim
from skestim import TorchClassifier, TorchRegressor, TorchTransformer, heads
from tests.plain import PLAIN, batches_of, plain_loop, resumed, seeded
from tests.support import assert_same_weights, plane

X, Y = plane(48)
ROWS = [slice(start, start + 16) for start in (0, 16, 32)]
FEATURES = torch.tensor(X).float()
EVENTS, TIMES = Y > 2, np.exp(-Y / 3)


def cox(risk, time, event):
    at_risk = time[None] >= time[:, None]
    total = torch.logsumexp(risk[None].masked_fill(~at_risk, -1e9), dim=1)
    return ((total - risk) * event).sum() / event.sum()


def of_records(output, rows):
    time, event = (torch.tensor(np.array(rows[name])) for name in ("time", "event"))
    return cox(output[:, 0], time, event)


def of_dict(output, target):
    return cox(output[:, 0], target["time"], target["event"])


def of_tuple(output, target):
    return cox(output[:, 0], *target)


def of_boxes(output, target):
    misses = [
        (row - y["boxes"]).abs().sum(1) * y["labels"] for row, y in zip(output, target, strict=True)
    ]
    return torch.cat(misses).mean()


def of_letters(output, target):
    log_probabilities = output.reshape(-1, 1, 4).repeat(1, 6, 1).cumsum(1).log_softmax(2)
    lengths = [len(row) for row in target]
    return F.ctc_loss(
        log_probabilities.transpose(0, 1), torch.cat(target), [6] * len(target), lengths
    )


def of_names(output, target):
    same = torch.tensor([[a == b for a in target] for b in target])
    return (torch.cdist(output, output + 1) * (2.0 * same - 1)).mean()


RECORDS = np.array(list(zip(EVENTS, TIMES, strict=True)), [("event", "?"), ("time", "f8")])
BOXES = [
    {"boxes": FEATURES[: 1 + row % 3] + row, "labels": torch.arange(1 + row % 3) + 7}
    for row in range(48)
]
CASES = {
    "structured array": (RECORDS, of_records),
    "frame": (pd.DataFrame(RECORDS, index=np.arange(48)[::-1]), of_records),
    "dict": ({"time": torch.tensor(TIMES), "event": torch.tensor(EVENTS)}, of_dict),
    "tuple": ((torch.tensor(TIMES), torch.tensor(EVENTS)), of_tuple),
    "boxes": (BOXES, of_boxes),
    "ctc": ([torch.tensor([1, 3, 2][: 1 + row % 3]) for row in range(48)], of_letters),
    "texts": ([f"person {row % 5}" for row in range(48)], of_names),
}


def rows_of(y, rows):
    if isinstance(y, dict):
        return {name: values[rows] for name, values in y.items()}
    return tuple(values[rows] for values in y) if isinstance(y, tuple) else y[rows]


class WithLoss(nn.Linear):
    def __init__(self, loss):
        super().__init__(4, 4)
        self.loss = loss

    def forward(self, x, labels=None):
        output = super().forward(x)
        return output if labels is None else {"loss": self.loss(output, labels), "logits": output}


WAYS = list(product(CASES, [False, True], [TorchRegressor, TorchClassifier]))
WAYS.remove(("texts", True, TorchClassifier))  # Those are classes, which it numbers.


@pytest.mark.parametrize(("case", "is_own", "estimator"), WAYS)
def test_any_labels_train_as_in_a_plain_loop(case, is_own, estimator):
    y, loss = CASES[case]
    module = seeded(WithLoss, loss)
    batches = [(FEATURES[rows], rows_of(y, rows)) for rows in ROWS]
    expected = plain_loop(module, batches, lambda module, x, y: loss(module(x), y))
    model = estimator(module, loss="module" if is_own else heads.Raw(loss), **PLAIN).fit(X, y)
    assert_same_weights(model, expected, atol=1e-5)
    np.testing.assert_allclose(model.predict(X), expected(FEATURES).detach(), atol=1e-4)
    losses = [loss(expected(x), y).item() for x, y in batches]
    assert model.score(X, y) == pytest.approx(-np.mean(losses), rel=1e-4)


@pytest.mark.parametrize("case", ["structured array", "boxes", "texts"])
def test_they_are_validated_searched_saved_and_resumed(case, tmp_path):
    y, loss = CASES[case]
    model = TorchRegressor(seeded(nn.Linear, 4, 4), loss=heads.Raw(loss), **PLAIN)
    search = GridSearchCV(model, {"lr": [0, 0.02]}, cv=2, error_score="raise").fit(X, y)
    assert search.best_params_ == {"lr": 0.02}

    model.set_params(early_stopping=True, validation_fraction=0.25, shuffle=True).fit(X, y)
    assert np.isfinite([row["val_loss"] for row in model.history_]).all()
    assert_same_weights(resumed(model, tmp_path, X, y), model)
    model.save(tmp_path / "model")
    for loaded in (pickle.loads(pickle.dumps(model)), skestim.load(tmp_path / "model", [loss])):
        assert loaded.score(X, y) == model.score(X, y)


def test_a_dataset_of_boxes_needs_no_collate_fn():
    module = seeded(nn.Linear, 4, 4)
    model = TorchRegressor(module, loss=heads.Raw(of_boxes), **PLAIN)
    dataset = torch.utils.data.StackDataset(FEATURES, BOXES)
    expected = TorchRegressor(module, loss=heads.Raw(of_boxes), **PLAIN).fit(X, BOXES)
    assert_same_weights(model.fit(dataset), expected, atol=1e-6)


def test_a_loss_that_works_in_place_leaves_y_alone():
    def loss(output, target):
        return sum(
            (row - y["boxes"].mul_(2)).pow(2).mean() for row, y in zip(output, target, strict=True)
        )

    y = [{"boxes": torch.ones(1, 4)} for _ in X]
    TorchRegressor(nn.Linear(4, 4), loss=heads.Raw(loss), max_epochs=1).fit(X, y)
    assert all((row["boxes"] == 1).all() for row in y)


@pytest.mark.parametrize("estimator", [TorchRegressor, TorchClassifier])
def test_the_modules_loss_gets_integers_that_are_not_renumbered(estimator):
    class Wide(nn.Linear):
        def forward(self, x, labels=None):
            logits = super().forward(x)
            return logits if labels is None else (F.cross_entropy(logits, labels), logits)

    module, y = seeded(Wide, 4, 10), np.where(Y > 3, 9, 4)
    expected = plain_loop(module, batches_of(X, y), lambda module, x, y: module(x, y)[0])
    model = estimator(module, loss="module", **PLAIN).fit(X, y)
    assert_same_weights(model, expected, atol=1e-6)
    if estimator is TorchClassifier:
        assert model.predict(X).tolist() == expected(FEATURES).argmax(1).tolist()


def test_a_listwise_loss_takes_queries_of_different_lengths():
    class Ranker(nn.Linear):
        def forward(self, x, mask):
            return super().forward(x).squeeze(-1).masked_fill(~mask, -1e4)

    def listnet(output, target):
        return -(target * output.log_softmax(1)).sum(1)

    queries = [FEATURES[start : start + 3 + start % 4] for start in range(32)]
    relevance, module = [(query[:, 0] > 0).float() for query in queries], seeded(Ranker, 4, 1)

    def loss_of(module, queries, relevance):
        scores = [module(x, torch.ones(len(x), dtype=torch.bool)) for x in queries]
        return (
            sum(listnet(s[None], y[None])[0] for s, y in zip(scores, relevance, strict=True)) / 32
        )

    expected = plain_loop(module, [(queries, relevance)], loss_of)
    model = TorchRegressor(module, loss=listnet, **PLAIN | {"batch_size": 32})
    assert_same_weights(model.fit(queries, relevance), expected, atol=1e-6)


def test_metric_learning_takes_texts_as_labels():
    class Encoder(nn.Linear):
        embed = nn.Linear.forward

    y, module = CASES["texts"][0], seeded(Encoder, 4, 3)
    batches = [(FEATURES[rows], y[rows]) for rows in ROWS]
    expected = plain_loop(module, batches, lambda module, x, y: of_names(module(x), y))
    model = TorchTransformer(module, loss=heads.Raw(of_names), **PLAIN).fit(X, y)
    np.testing.assert_allclose(model.transform(X), expected(FEATURES).detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "y", "message"),
    [
        ({"metrics": "r2"}, BOXES, "only the loss"),
        ({}, BOXES[:-1], "47"),
        ({}, iter(BOXES), "an entry for each row"),
    ],
)
def test_what_cannot_be_done_is_refused(settings, y, message):
    model = TorchRegressor(nn.Linear(4, 4), loss=heads.Raw(of_boxes), **settings)
    with pytest.raises((ValueError, TypeError), match=message):
        model.fit(X, y)
