import numpy as np
import pytest
from sklearn.utils.class_weight import compute_sample_weight

from skestim import Estimator, TorchClassifier, TorchRegressor, array_input_fn, heads
from tests.support import Echo, Net, assert_same_weights, blobs, linear

QUICK = {"max_epochs": 3, "random_state": 0}
X4, WEIGHTS = np.arange(4.0)[:, None], [0, 0, 1, 1]


@pytest.mark.parametrize("module", [None, linear])
def test_rows_of_weight_zero_are_ignored(module):
    first, second = (
        TorchRegressor(module, batch_size=2, shuffle=False, **QUICK).fit(X4, y, WEIGHTS)
        for y in ([0, 0, 1, 2], [1e30, -5, 1, 2])
    )
    assert np.isfinite(first.predict(X4)).all()
    np.testing.assert_array_equal(first.predict(X4), second.predict(X4))


def test_a_batch_of_weight_zero_in_the_core():
    first, second = (
        Estimator(linear, heads.Regression(), random_state=0).train(
            array_input_fn(X4, y, WEIGHTS, batch_size=2), epochs=3
        )
        for y in ([0, 0, 1, 2], [900, -5, 1, 2])
    )
    assert_same_weights(first, second)


@pytest.mark.parametrize("batch_size", [1, 4, 100])
def test_weights_count_across_batches(batch_size):
    y, weights = np.tile([0.0, 1.0], 10), np.tile([9, 1], 10)
    model = TorchRegressor(Echo, batch_size=batch_size, max_epochs=100, lr=0.02, random_state=0)
    assert model.fit(np.zeros((20, 1)), y, weights).predict([[0]])[0] == pytest.approx(
        0.1, abs=0.01
    )


@pytest.mark.parametrize("factor", [1, 1e-60, 1e60])
def test_equal_weights_of_any_size_change_nothing(factor):
    X, y = blobs()
    settings = {"optimizer": "sgd", **QUICK}
    weighted = TorchClassifier(Net, **settings).fit(X, y, np.full(len(X), factor))
    assert_same_weights(weighted, TorchClassifier(Net, **settings).fit(X, y), atol=1e-6)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, -1, 1, 1], "Negative values in sample_weight"),
        ([0, 0, 0, 0], "weights are zero"),
        ([1, np.nan, 1, 1], "NaN in sample_weight"),
        ([1, 1], "sample_weight has 2"),
        (np.ones((4, 2)), "one weight per row"),
        ({"a": [1, 1, 1, 1]}, "a single output"),
    ],
)
def test_bad_weights(weights, message):
    with pytest.raises(ValueError, match=message):
        TorchRegressor(linear).fit(X4, X4[:, 0], weights)


@pytest.mark.parametrize("class_weight", [{"cat": 3.0}, "balanced"])
def test_class_weight_equals_sample_weight(class_weight):
    X, index = blobs()
    y = np.array(["cat", "dog", "dog"])[index]
    by_class = TorchClassifier(Net, class_weight=class_weight, **QUICK).fit(X, y)
    by_row = TorchClassifier(Net, **QUICK).fit(X, y, compute_sample_weight(class_weight, y))
    assert_same_weights(by_class, by_row, atol=1e-6)


def test_class_weight_with_an_unknown_key():
    with pytest.raises(ValueError, match="'dgo'"):
        TorchClassifier(class_weight={"dgo": 2}).fit(X4, ["cat", "dog"] * 2)


def test_class_weight_that_would_be_ignored():
    with pytest.raises(ValueError, match="class_weight would be ignored"):
        TorchClassifier(class_weight="balanced").fit(X4, np.eye(4, dtype=int))
    with pytest.raises(ValueError, match="needs all the data"):
        TorchClassifier(class_weight="balanced").partial_fit(X4, [0, 1, 1, 1])
