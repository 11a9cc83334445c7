"""Limits are refused by name, and many fits leave nothing behind."""

import numpy as np
import pytest

from skestim import TorchClassifier, nn
from tests.support import Net, blobs, run_python

X, Y = blobs()


def nested(depth, wrap):
    tree = X
    for _ in range(depth):
        tree = wrap(tree)
    return tree


@pytest.mark.parametrize("wrap", [lambda tree: {"a": tree}, lambda tree: (tree,)])
def test_nesting(wrap):
    model = TorchClassifier(nn.MLP, max_epochs=1)
    assert model.fit(nested(32, wrap), Y).predict(nested(32, wrap)).shape == Y.shape
    with pytest.raises(ValueError, match="X nests more than 32 deep"):
        model.fit(nested(5000, wrap), Y)


def test_data_that_contains_itself():
    loop = {"rows": X}
    loop["again"] = loop
    with pytest.raises(ValueError, match="contain itself"):
        TorchClassifier().fit(loop, Y)


def test_classes():
    with pytest.raises(ValueError, match="1,000,001 classes.*regressor"):
        TorchClassifier(Net).fit(np.zeros((1_000_001, 1)), np.arange(1_000_001))


def test_ids():
    with pytest.raises(ValueError, match="largest id in X is 1,000,000,000,000"):
        TorchClassifier(nn.TextCNN).fit([[1, 2], [10**12]], [0, 1])


@pytest.mark.parametrize(
    ("arguments", "validation"),
    [
        ({"early_stopping": False, "patience": 3}, {}),
        ({"early_stopping": False, "validation_fraction": 0.2}, {}),
        ({"validation_fraction": 0.2}, {"X_val": X, "y_val": Y}),
    ],
)
def test_settings_of_early_stopping_are_not_ignored(arguments, validation):
    with pytest.raises(ValueError, match=f"{list(arguments)[-1]} would be ignored"):
        TorchClassifier(Net, **arguments).fit(X, Y, **validation)


@pytest.mark.slow
def test_two_hundred_fits_leak_no_memory_threads_or_files(tmp_path):
    code = """
        import gc, weakref
        import pandas as pd, psutil, torch
        from skestim import *
        from tests.support import Net, blobs, sequences

        X, y = blobs(400)
        table = pd.DataFrame(X, columns=list("abcd")).assign(y=y)
        table.to_parquet("rows.parquet")
        wide = {"module_params": {"hidden": 2000}, "max_epochs": 2}
        fits = [
            lambda: TorchClassifier(Net, model_dir="runs", metrics="roc_auc", **wide).fit(X, y),
            lambda: TorchRegressor(max_epochs=2).fit(table.astype(str), y).predict(table),
            lambda: TorchClassifier(nn.TextCNN, max_epochs=1).fit(sequences(400), y),
            lambda: BatchedGridSearchCV(TorchClassifier(Net, max_epochs=3), {}, cv=3).fit(X, y),
            lambda: Estimator(Net, heads.Classification(3)).train(
                parquet_input_fn("rows.parquet", feature_cols=list("abcd"), label_cols="y"), steps=3
            ),
        ]
        process = psutil.Process()
        for n_rounds in (10, 40):
            for fit in fits * n_rounds:
                fit()
            gc.collect()
            # pandas keeps up to 500 dead references to a frame's views, and then drops them.
            objects = [x for x in gc.get_objects() if type(x) is not weakref.ref or x() is not None]
            n_tensors = sum(issubclass(type(value), torch.Tensor) for value in objects)
            counts = process.num_threads(), process.num_fds(), n_tensors
            print(*counts, len(objects), process.memory_info().rss >> 20)
            del objects
    """
    before, after = np.array(run_python(code, cwd=tmp_path).split(), int).reshape(2, -1)
    assert (after[:3] <= before[:3]).all()
    assert after[3] - before[3] < 400  # Two objects a fit.
    assert after[4] - before[4] < 30  # Megabytes, where each table's model alone takes five.
