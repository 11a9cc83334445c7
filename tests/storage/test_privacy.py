"""No stored form shows a text or a number that only a few rows have."""

import pickle
import warnings
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.pipeline import make_pipeline

import skestim
from skestim import TableEncoder, TorchRegressor
from tests.golden.write import LATER_CASES, ROOT
from tests.support import Net

pytestmark = pytest.mark.filterwarnings("ignore:In most rows")


def customers(n_people):
    rng = np.random.default_rng(0)
    names = ["".join(rng.choice(list("bcdfgaeiou"), 9)) for _ in range(n_people)]
    people = pd.DataFrame(
        {
            "name": [f"{name} smith" for name in names],
            "email": [f"{name}@example.com" for name in names],
            "account": pd.Categorical([f"00{x}" for x in rng.integers(10**8, 10**9, n_people)]),
            "ssn": rng.integers(10**8, 10**9, n_people),
            "born": pd.to_datetime(rng.integers(-(10**9), 10**9, n_people), unit="s"),
        }
    )
    X = pd.concat([people] * 3, ignore_index=True).assign(x=rng.normal(size=3 * n_people))
    X["note"] = [f"call {name} about bill {i}" for i, name in enumerate(names * 3)]
    y = np.tile(rng.gamma(2, 1000, n_people), 3) + rng.random(len(X))
    numbers = [*people["ssn"], *people["born"].dt.as_unit("s").astype("int64"), *y]
    secrets = [
        text.encode() for text in (*names, *people["account"].str[2:], *people["ssn"].astype(str))
    ]
    return X, y, secrets + [np.float64(x).tobytes() for x in numbers]


def shown(secrets, content):
    return [secret for secret in secrets if secret in content]


@pytest.mark.parametrize("n_people", [40, 150])
def test_no_file_of_a_default_model_shows_anyone(n_people, tmp_path):
    X, y, secrets = customers(n_people)
    options = {"loss": "gamma", "max_epochs": 2, "model_dir": tmp_path / "runs", "warm_start": True}
    model = TorchRegressor(**options, random_state=0).fit(X[::2], y[::2]).fit(X, y)
    model.save(tmp_path / "model.safetensors")
    joblib.dump(model, tmp_path / "model.joblib")
    files = [path for path in Path(tmp_path).rglob("*") if path.is_file()]
    assert len(files) > 3
    assert not [path.name for path in files if shown(secrets, path.read_bytes())]
    pytest.importorskip("onnxruntime")
    model.to_onnx(tmp_path / "model.onnx", X)
    assert not shown(secrets, (tmp_path / "model.onnx").read_bytes())


def test_the_scaled_numbers_that_are_stored_are_no_rows_either():
    X, y, _ = customers(100)
    model = TorchRegressor(max_epochs=2, random_state=0).fit(X[["ssn", "x"]], y)
    scaled = model.encoder_.transform(X[["ssn", "x"]])[:, 0]
    # Among so many weights, a few have the same four bytes by chance.
    assert len(shown({value.tobytes() for value in scaled}, pickle.dumps(model))) < 4
    trend = model.module_.trend
    assert not np.isin(scaled, torch.cat([trend.low, trend.high])).any()


def test_rare_levels_still_decide_predictions():
    X, y, _ = customers(60)
    model = pickle.loads(pickle.dumps(TorchRegressor(random_state=0).fit(X[["account"]], y)))
    assert model.score(X[["account"]].astype(str), y) > 0.7


def test_a_pipeline_with_an_encoder_and_a_users_module_shows_no_text():
    X, y, secrets = customers(40)
    encoder = TableEncoder().set_output(transform="pandas")
    model = make_pipeline(encoder, TorchRegressor(Net, max_epochs=1))
    assert not shown(secrets, pickle.dumps(model.fit(X[["name", "email", "account"]], y)))


def test_common_levels_and_those_of_short_lists_keep_their_names():
    table = pd.DataFrame(
        {"x": ["oslo"] * 10 + [f"p{i}" for i in range(20)] * 2, "y": ["a"] * 49 + ["b"]}
    )
    names = TableEncoder().fit(table).get_feature_names_out().tolist()
    assert [name for name in names if "#" not in name] == ["x=oslo", "y=a", "y=b"]


def test_an_old_file_loses_its_words_when_it_is_saved_again(tmp_path):
    path, features = (
        ROOT / "v2" / "open_ended_table.safetensors",
        LATER_CASES["open_ended_table"][1],
    )
    model = skestim.load(path)
    model.save(tmp_path / "again")
    assert b'" bee "' in path.read_bytes().replace(b"\\", b"")
    assert b" bee " not in (tmp_path / "again").read_bytes()
    np.testing.assert_array_equal(
        skestim.load(tmp_path / "again").predict(features), model.predict(features)
    )


@pytest.mark.parametrize("n_first", [1, 5])
def test_the_rows_of_a_tiny_first_call_are_hidden_once_more_have_come(n_first):
    X, y, secrets = customers(40)
    X, model = X[["name", "ssn"]], TorchRegressor(random_state=0)
    with warnings.catch_warnings(action="ignore"):
        model.partial_fit(X[:n_first], y[:n_first] * 0).partial_fit(X, y * 0)
    assert not shown(secrets, pickle.dumps(model))
