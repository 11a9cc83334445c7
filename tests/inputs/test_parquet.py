import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from skestim import Estimator, array_input_fn, heads, nn, parquet_input_fn
from tests.support import Net, Tagger, assert_same_weights, blobs, sequences

X, Y = blobs(300)


@pytest.fixture
def path(tmp_path):
    table = pa.table(
        {
            "first": X[:, 0],
            "rest": X[:, 1:].tolist(),
            "y": Y,
            "name": np.array(list("abc"))[Y],
            "holes": [None, *X[1:, 0]],
            "tokens": sequences(300),
        }
    )
    pq.write_table(table, tmp_path / "data.parquet", row_group_size=70)
    return tmp_path / "data.parquet"


def test_files_train_the_same_model_as_arrays(path):
    def train(input_fn):
        return Estimator(Net, heads.Classification(3), schedule="cosine", random_state=0).train(
            input_fn, epochs=2
        )

    files = parquet_input_fn(
        path, feature_cols=["first", "rest"], label_cols="y", shuffle_buffer=100
    )
    assert_same_weights(train(files), train(array_input_fn(X, Y)))


def test_named_inputs_and_several_labels(path):
    head = heads.Multi(
        {"first": heads.Regression(), "name": heads.Classification(classes=list("abc"))}
    )
    features = {"u": "first", "v": ["rest"]}
    files = parquet_input_fn(
        [path], feature_cols=features, label_cols=["name", "first"], shuffle=True
    )
    results = Estimator(nn.MLP, head, random_state=0).train(files, epochs=20).evaluate(files)
    assert min(results["name_accuracy"], results["first_r2"]) > 0.95


def test_lists_of_varying_length_are_sequences(path):
    files = parquet_input_fn(path, feature_cols="tokens", label_cols="tokens", shuffle_buffer=64)
    core = Estimator(Tagger(10, 10), heads.Classification(10), lr=0.3).train(files, epochs=5)
    assert [row.tolist() for b in core.predict(files) for row in b["predictions"]] == sequences(300)


def test_label_shapes(path):
    def loss(output, target):
        assert target.shape[1:] == (3, 1)
        return (output[:, 0] - target[:, 0, 0]) ** 2

    columns = {"feature_cols": "first", "label_cols": ["rest"]}
    files = parquet_input_fn(path, **columns, label_shapes=[[-1, 3, 1]])
    assert Estimator(Net(1, 6), heads.Regression(loss=loss)).train(files).global_step_ == 10
    with pytest.raises(ValueError, match="'rest' has 3 values per row.*has 4"):
        parquet_input_fn(path, **columns, label_shapes=[[2, 2]])
    with pytest.raises(ValueError, match="'rest'.* size 3 .* size 6"):
        Estimator(Net(1, 6), heads.Regression()).train(parquet_input_fn(path, **columns))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (["first", "frist"], r"data\.parquet has no column 'frist'"),
        (["name"], "column 'name', which must hold numbers"),
        (["holes"], "missing values in column 'holes'"),
        (["first", "tokens"], "column 'tokens' vary in length"),
    ],
)
def test_bad_columns_are_named(path, columns, message):
    with pytest.raises(ValueError, match=message):
        parquet_input_fn(path, feature_cols=columns)


def test_a_length_that_changes_late(tmp_path):
    pq.write_table(pa.table({"ids": [[1, 2]] * 5000 + [[1]]}), tmp_path / "a.parquet")
    with pytest.raises(ValueError, match="ragged_cols"):
        list(parquet_input_fn(tmp_path, feature_cols="ids")())
    assert (
        len(
            list(
                parquet_input_fn(
                    tmp_path, feature_cols="ids", ragged_cols=["ids"], batch_size=5001
                )()
            )
        )
        == 1
    )


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-50], lambda data: data[:4] + bytes(900) + data[904:]]
)
def test_a_damaged_file_is_named(tmp_path, damage):
    for name in "abc":
        pq.write_table(pa.table({"x": np.arange(3000.0)}), tmp_path / f"{name}.parquet")
    (tmp_path / "c.parquet").write_bytes(damage((tmp_path / "c.parquet").read_bytes()))
    with pytest.raises(ValueError, match=r"c\.parquet is damaged"):
        list(parquet_input_fn(tmp_path / "*.parquet", feature_cols="x")())
    with pytest.raises(FileNotFoundError, match="absent"):
        parquet_input_fn(tmp_path / "absent", feature_cols="x")


def test_files_sorted_by_label_are_mixed(tmp_path):
    for label in range(4):
        pq.write_table(pa.table({"y": np.full(20_000, label)}), tmp_path / f"{label}.parquet")
    (tmp_path / "_SUCCESS").touch()
    files = parquet_input_fn(
        tmp_path, feature_cols="y", shuffle=True, shuffle_buffer=16_000, batch_size=200
    )
    assert np.mean([len(torch.unique(x)) == 4 for (x,) in files()]) > 0.9


def test_no_thread_outlives_training(path):
    files = parquet_input_fn(path, feature_cols="first", label_cols="y", shuffle_buffer=64)
    before = threading.active_count()
    Estimator(Net, heads.Classification(3)).train(files, steps=2)
    assert threading.active_count() == before


def test_feature_columns_are_matched_by_name(path):
    first, second = (
        parquet_input_fn(path, feature_cols=columns, label_cols="y")
        for columns in (["first", "rest"], ["rest", "first"])
    )
    core = Estimator(Net, heads.Classification(3)).train(first)
    assert core.evaluate(second) == core.evaluate(first)
