from functools import cache

import numpy as np
import pytest
import torch
from scipy import sparse

from skestim import TorchClassifier, nn
from tests.support import Net, blobs

QUICK = {"max_epochs": 3, "random_state": 0}
X, Y = blobs()
X = np.where(X > 1, X, 0)


@cache
def dense_probabilities(module):
    return TorchClassifier(module, encode=False, **QUICK).fit(X[:60], Y[:60]).predict_proba(X[:60])


@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("format", ["csr", "csc", "coo", "lil", "dok", "bsr", "dia"])
@pytest.mark.parametrize("module", [Net, nn.MLP])
def test_every_format_gives_the_dense_model(module, format, kind):
    given = getattr(sparse, f"{format}_{kind}")(X[:60])
    expected = dense_probabilities(module)
    model = TorchClassifier(module, **QUICK).fit(given, Y[:60])
    np.testing.assert_allclose(model.predict_proba(given), expected, atol=1e-5)
    np.testing.assert_allclose(model.predict_proba(X[:60]), expected, atol=1e-5)


def test_repeated_and_unsorted_entries_are_summed_in_a_copy():
    matrix = sparse.csr_array(([1.0, 2, 3, 4], [1, 0, 1, 0], [0, 3, 4]), shape=(2, 2))
    model = TorchClassifier(**QUICK).fit(matrix, [0, 1])
    np.testing.assert_allclose(
        model.predict_proba(matrix), model.predict_proba([[2, 4], [4, 0]]), atol=1e-6
    )
    assert matrix.indices.tolist() == [1, 0, 1, 0]


def test_nan_is_found_by_column():
    with pytest.raises(ValueError, match="NaN in column 7 of X"):
        TorchClassifier().fit(sparse.csr_array(([1, np.nan], ([0, 1], [2, 7]))), [0, 1])


def wide(n_rows, n_columns):
    """Column 0 or 1 tells the class, and one more column a row is noise."""
    y = np.arange(n_rows) % 2
    noise = np.random.default_rng(0).integers(2, n_columns, n_rows)
    coordinates = (np.tile(np.arange(n_rows), 2), np.concatenate([y, noise]))
    return sparse.csr_array((np.ones(2 * n_rows), coordinates), shape=(n_rows, n_columns)), y


@pytest.mark.parametrize(
    "arguments",
    [{}, {"clip_norm": 1.0}, {"optimizer": "sgd", "lr": 0.5}, {"optimizer": torch.optim.RMSprop}],
)
def test_wide_data_is_learnt(arguments):
    matrix, y = wide(300, 30_000)
    model = TorchClassifier(module_params={"hidden": 2}, max_epochs=10, random_state=0, **arguments)
    assert model.fit(matrix[:200], y[:200]).score(matrix[200:], y[200:]) > 0.9


def test_data_that_could_never_be_dense():
    matrix, y = wide(100_000, 2_000_000)  # 800 GB as float32.
    model = TorchClassifier(module_params={"hidden": 4}, batch_size=20_000, max_epochs=1)
    assert model.fit(matrix, y).predict(matrix).shape == y.shape


def test_a_users_module_gets_small_dense_batches():
    class Measuring(Net):
        def forward(self, x):
            sizes.append(x.numel())
            return super().forward(x)

    sizes = []
    matrix, y = wide(500, 100_000)
    TorchClassifier(Measuring, module_params={"hidden": 2}, max_epochs=1).fit(matrix, y).predict(
        matrix
    )
    assert max(sizes) < 5_000_000


def test_sparse_labels():
    labels = X[:, :3] > 2
    dense = TorchClassifier(Net, **QUICK).fit(X, labels)
    model = TorchClassifier(Net, **QUICK).fit(X, sparse.csr_array(labels))
    np.testing.assert_array_equal(model.predict_proba(X), dense.predict_proba(X))
    assert model.score(X, sparse.csr_array(labels)) == dense.score(X, labels)
