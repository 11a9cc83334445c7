import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score, train_test_split
from torch import nn

from skestim import Inputs, TorchClassifier, TorchRegressor
from tests.support import Net, assert_same_weights, blobs, plane, sequences

GOOD = {"max_epochs": 8, "lr": 0.03, "random_state": 0}


class Two(nn.Module):
    def __init__(self, n_features, n_outputs):
        super().__init__()
        sizes = n_features if isinstance(n_features, tuple) else (n_features["a"], n_features["b"])
        self.net = Net(sum(sizes), n_outputs)

    def forward(self, a, b):
        return self.net(torch.cat([a, b], dim=1))


X, Y = blobs()
A, B = X[:, :1], X[:, 1:]


@pytest.mark.parametrize(
    "nested",
    [{"a": A, "b": B}, {"b": pd.DataFrame(B), "a": torch.tensor(A)}, (A, B), Inputs(a=A, b=B)],
)
def test_nested_inputs_equal_one_matrix(nested):
    model = pickle.loads(pickle.dumps(TorchClassifier(Two, **GOOD).fit(nested, Y)))
    expected = TorchClassifier(Net, **GOOD).fit(X, Y)
    np.testing.assert_allclose(model.predict_proba(nested), expected.predict_proba(X), atol=1e-6)
    assert model.score(nested, Y) == expected.score(X, Y)


def test_the_built_in_network_takes_nested_inputs_in_any_order():
    text = pd.DataFrame({"kind": np.array(list("xyz"))[Y]})
    first = TorchClassifier(**GOOD).fit({"a": A[:, 0], "b": text}, Y)
    assert first.score({"b": text, "a": A[:, 0]}, Y) > 0.98
    assert_same_weights(TorchClassifier(**GOOD).fit({"b": text, "a": A[:, 0]}, Y), first)


@pytest.mark.parametrize("build", [lambda **parts: TorchClassifier(Two).fit(parts, Y[:10]), Inputs])
def test_differing_row_counts_are_listed(build):
    with pytest.raises(ValueError, match=r"a('\])? has 10, (X\[')?b('\])? has 9"):
        build(a=A[:10], b=B[:9])


def test_inputs_that_do_not_suit():
    with pytest.raises(TypeError, match=r"\['a', 'b'\].*forward\(x\)"):
        TorchClassifier(Net(4, 3)).fit({"a": A, "b": B}, Y)
    model = TorchClassifier(Two, max_epochs=1).fit({"a": A, "b": B}, Y)
    with pytest.raises(ValueError, match=r"\['a', 'c'\], but the model takes .*\['a', 'b'\]"):
        model.predict({"a": A, "c": B})
    with pytest.raises(ValueError, match=r"X\['b'\] has 1 features, but .* expecting 3"):
        model.predict({"a": A, "b": A})


def test_scikit_learn_splits_inputs():
    data = Inputs(
        rows=np.arange(120),
        frame=pd.DataFrame(X, index=np.arange(120)[::-1]),
        deep={"s": sequences(120)},
    )
    _, part, _, labels = train_test_split(data, Y, random_state=0)
    rows = part["rows"]
    np.testing.assert_array_equal(part["frame"], X[rows])
    np.testing.assert_array_equal(labels, Y[rows])
    assert part["deep"]["s"] == [sequences(120)[row] for row in rows]


def test_a_search_over_inputs_as_x_y_and_weights():
    features, y = plane()
    labels = Inputs(up=y, down=-y)
    search = GridSearchCV(TorchRegressor(**GOOD), {"lr": [0, 0.01]}, cv=2, n_jobs=2)
    search.fit(
        Inputs(a=features[:, :1], b=features[:, 1:]), labels, sample_weight=Inputs(up=np.ones(120))
    )
    assert search.best_params_ == {"lr": 0.01}
    assert search.best_score_ > 0.8


def test_named_class_labels_need_a_splitter():
    labels = Inputs(kind=Y, first=Y == 0)
    assert cross_val_score(TorchClassifier(**GOOD), X, labels, cv=KFold(2)).min() > 0.85
    with pytest.raises((TypeError, ValueError)):
        cross_val_score(TorchClassifier(**GOOD), X, labels, cv=2)


class Spy(nn.Module):
    def __init__(self, embeds):
        super().__init__()
        self.layer = nn.Embedding(1, 2) if embeds else nn.Linear(1, 2, bias=False)

    def forward(self, ids, x):
        self.seen = ids, x
        return x * self.layer.weight.reshape(1, 2)


@pytest.mark.parametrize(
    ("embeds", "input_dtypes", "dtype"),
    [
        (True, None, torch.int64),
        (False, None, torch.float32),
        (False, {"ids": np.int64}, torch.int64),
        (True, {"ids": "float64"}, torch.float64),
    ],
)
def test_large_ids_stay_distinct_beside_floats(embeds, input_dtypes, dtype):
    data = {"ids": np.array([16777216, 16777217]), "x": np.ones((2, 1))}
    model = TorchClassifier(Spy(embeds), input_dtypes=input_dtypes, shuffle=False, max_epochs=1)
    ids, x = model.fit(data, [0, 1], X_val=data, y_val=[0, 1]).module_.seen
    assert (ids.dtype, x.dtype) == (dtype, torch.float32)
    assert dtype == torch.float32 or ids.tolist() == [16777216, 16777217]


@pytest.mark.parametrize("module", [None, Net])
def test_columns_are_matched_by_name(module):
    frame = pd.DataFrame(X, columns=list("abcd"))
    model = TorchClassifier(module, **GOOD).fit(frame, Y)
    np.testing.assert_array_equal(
        model.predict_proba(frame[list("dbca")]), model.predict_proba(frame)
    )
    with pytest.raises(ValueError, match=r"Missing: 'a'\. Unseen at fit time: 'e'"):
        model.predict(frame.rename(columns={"a": "e"}))
    with pytest.warns(UserWarning, match="taken by position"):
        np.testing.assert_array_equal(model.predict(X), model.predict(frame))
