import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.model_selection import GridSearchCV, KFold
from torch import nn
from torch.nn import functional as F

import skestim
from skestim import (
    Estimator,
    Inputs,
    TorchClassifier,
    TorchRegressor,
    array_input_fn,
    heads,
    metrics,
)
from tests.support import Echo, Tagger, sequences

GOOD = {"max_epochs": 20, "lr": 0.1, "random_state": 0}


def parity(rows):
    return [["odd" if token % 2 else "even" for token in row] for row in rows]


@pytest.mark.parametrize(
    "container", [list, lambda rows: [np.array(row) for row in rows], pd.Series]
)
def test_results_come_in_order_and_at_their_own_lengths(container):
    rows = [[2, 3], [5, 4], [3, 3, 2, 4, 5]]
    model = TorchClassifier(Tagger, batch_size=2, **GOOD).fit(
        container(rows), container(parity(rows))
    )
    asked = [rows[2], [], rows[0], rows[1]]
    assert [tags.tolist() for tags in model.predict(container(asked))] == parity(asked)
    assert [p.shape for p in model.predict_proba(container(rows))] == [(2, 2), (2, 2), (5, 2)]
    assert [len(logits) for logits in model.predict_outputs(container(rows))] == [2, 2, 5]


def test_rows_that_happen_to_have_one_length_are_still_sequences():
    rows = sequences()
    model = TorchClassifier(Tagger, **GOOD).fit(rows, parity(rows))
    (tags,) = model.predict([[2, 3]])
    assert tags.tolist() == ["even", "odd"]
    assert (
        model.score([[2, 3], [4, 4]], [["even", "odd"], ["odd", "even"]], [[1, 1], [1, 5]]) == 7 / 8
    )


@pytest.mark.parametrize("batch_size", [1, 2])
def test_padding_is_masked_out_of_loss_and_metrics(batch_size):
    class Padded(Echo):
        def forward(self, x, mask):
            return super().forward(x)

    logits, tags = [[2.0], [1.0, -3.0, 0.5]], [[1], [1, 0, 0]]
    data = array_input_fn(logits, tags, batch_size=batch_size)
    core = Estimator(Padded, heads.Classification(), lr=0, metrics="accuracy").train(data)
    loss = F.binary_cross_entropy_with_logits(
        torch.tensor([2, 1, -3, 0.5]), torch.tensor([1.0, 1, 0, 0])
    )
    for results in (core.evaluate(data), core.history_[0]):
        assert (results["accuracy"], results["loss"]) == (0.75, pytest.approx(loss.item()))
    count = metrics.custom("count", lambda y, p: len(y))
    assert core.evaluate(data, metrics=count)["count"] == 4


def test_the_gradient_is_that_of_the_real_tokens():
    rows, module = sequences(8), Tagger(10, 10)
    model = TorchClassifier(module, optimizer="sgd", lr=1.0).partial_fit(
        rows, rows, classes=range(10)
    )
    tokens = torch.tensor([token for row in rows for token in row])
    F.cross_entropy(module(tokens), tokens).backward()
    torch.testing.assert_close(
        model.module_.table.weight, module.table.weight - module.table.weight.grad
    )


@pytest.mark.parametrize("ragged", [True, False])
def test_weights_per_step(ragged):
    rows = [[0.0, 0.0, 0.0], [0.0, 0.0] if ragged else [0.0, 0.0, 0.0]]
    y, weights = [[1, 100, 1], [5, -7, 0][: len(rows[1])]], [[1, 0, 2], [1, 0, 0][: len(rows[1])]]
    model = TorchRegressor(Echo, scale_target=False, max_epochs=200, lr=0.1).fit(rows, y, weights)
    np.testing.assert_allclose(model.predict(rows)[0], 2, atol=1e-3)


class MeanOfTokens(Tagger):
    def forward(self, ids):
        return self.table(ids).mean(dim=1)


def test_a_module_that_ignores_padding_predicts_without_any():
    rows = sequences()
    model = TorchClassifier(MeanOfTokens, **GOOD).fit(rows, [row[0] % 2 for row in rows])
    one_by_one = np.concatenate([model.predict_proba([row]) for row in rows])
    np.testing.assert_allclose(model.predict_proba(rows), one_by_one, atol=1e-6)


def test_lengths_and_masks_reach_a_signature_that_names_them():
    class Named(nn.Module):
        def __init__(self):
            super().__init__()
            self.zero = nn.Parameter(torch.zeros(()))

        def forward(self, a, b, lengths, b_mask):
            assert (a.dtype, b.dtype) == (torch.int64, torch.float32)
            return torch.stack([lengths, b_mask.sum(dim=1)], dim=1) + self.zero

    a, b = sequences(seed=1), [np.ones((len(row), 3)) for row in sequences(seed=2)]
    expected = [[len(first), len(second)] for first, second in zip(a, b, strict=True)]
    model = TorchRegressor(Named, lr=0, scale_target=False, max_epochs=1).fit(
        Inputs(a=a, b=b), expected
    )
    assert model.predict(Inputs(b=b, a=a)).tolist() == expected


class Measuring(MeanOfTokens):
    def forward(self, ids, mask):
        self.sizes = [*getattr(self, "sizes", []), ids.numel()]
        return super().forward(ids)


@pytest.mark.parametrize("shuffle", [True, False])
def test_one_very_long_sequence_does_not_lengthen_the_others(shuffle):
    rows = [*sequences(500), [2] * 50_000]
    model = TorchClassifier(Measuring, batch_size=256, shuffle=shuffle, max_epochs=1)
    model.fit(rows, np.arange(501) % 2).predict(rows)
    assert max(model.module_.sizes) == 50_000


def test_bucketing_pads_little():
    rows = sequences(900, longest=100)
    model = TorchClassifier(Measuring, batch_size=32, max_epochs=1).fit(rows, np.arange(900) % 2)
    assert sum(model.module_.sizes) < 1.1 * sum(map(len, rows))


def test_tags_of_the_wrong_length_name_their_row():
    with pytest.raises(ValueError, match="Row 1 has 3 steps in X and 1 in y"):
        TorchClassifier(Tagger).fit([[1, 2], [1, 2, 3]], [[0, 1], [0]])


def test_ragged_rows_are_refused_by_the_tabular_network():
    with pytest.raises(ValueError, match="differ in length"):
        TorchClassifier().fit([[1.0, 2], [1, 2, 3]], [0, 1])


@pytest.mark.parametrize(
    "scoring", [None, metrics.get("f1", average="macro"), metrics.get("log_loss")]
)
def test_a_search_over_taggers(scoring):
    rows = sequences()
    search = GridSearchCV(
        TorchClassifier(Tagger, **GOOD), {"lr": [0, 0.1]}, cv=KFold(2), scoring=scoring
    )
    assert search.fit(rows, parity(rows)).best_params_ == {"lr": 0.1}
    assert search.best_estimator_.score(rows, parity(rows)) == 1


def test_dtypes_follow_the_fit():
    numbers = TorchRegressor(skestim.nn.Recurrent, max_epochs=1).fit([[0.5], [1, 2]], [0, 1])
    assert numbers.predict([[1, 2]]) == numbers.predict([[1.0, 2.0]])
    ids = TorchClassifier(Tagger, max_epochs=1).fit([[0], [1, 2]], [[0], [1, 0]])
    np.testing.assert_equal(ids.predict_proba([[1.0, 2.0]]), ids.predict_proba([[1, 2]]))
    with pytest.raises(ValueError, match="not whole"):
        ids.predict([[1.5]])


def test_tags_may_follow_any_of_the_inputs():
    class Second(Tagger):
        def forward(self, question, words):
            return self.table(words)

    words, data = sequences(), Inputs(question=sequences(seed=1), words=sequences())
    model = TorchClassifier(Second(10, 2), **GOOD).fit(data, parity(words))
    assert [tags.tolist() for tags in model.predict(data)] == parity(words)


def test_a_dataset_of_rows_that_differ_in_length():
    rows = sequences()
    dataset = torch.utils.data.Subset([(row, torch.tensor(row)) for row in rows], range(len(rows)))
    data = array_input_fn(dataset, shuffle=True, random_state=0)
    module = Tagger(10, 10)
    first, second = (
        Estimator(module, heads.Classification(10), lr=0.5, random_state=0).train(data, epochs=8)
        for _ in range(2)
    )
    assert first.history_ == second.history_
    assert [tags.tolist() for batch in first.predict(data) for tags in batch["predictions"]] == rows
