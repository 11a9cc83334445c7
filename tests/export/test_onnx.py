"""Exported models, served by onnxruntime."""

import json
import unicodedata

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn.exceptions import NotFittedError

from skestim import (
    Estimator,
    TableEncoder,
    TorchClassifier,
    TorchRegressor,
    array_input_fn,
    heads,
    nn,
)
from tests.support import Net, blobs, run_python, sequences

X, Y = blobs()
NAMES = np.array(["ant", "bee", "cat"])[Y]
TOKENS = sequences(120)


def served(model, folder, **inputs):
    model.to_onnx(folder / "model.onnx")
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def test_a_raw_table_is_served_without_torch(tmp_path):
    towns = np.array(["Oslo", "Bad  Gießen", None, "São (SP)"])[np.arange(120) % 4]
    days = pd.Timestamp("1895-12-25 06:00") + pd.to_timedelta(np.arange(120) * 365.6, "D")
    table = pd.DataFrame(
        {
            "size": np.where(np.arange(120) % 7, X[:, 0], np.nan),
            "cat": towns,  # Also the name of an operator.
            "code": pd.Categorical(Y * 7 - 7),
            "sold": days,
            "same": "x",
        }
    )
    model = TorchClassifier(max_epochs=5, random_state=0).fit(table, NAMES)
    model.to_onnx(tmp_path / "model.onnx")
    new = table.assign(
        cat=[" OSLO", "bad giessen", "n/a", "Rome", "são (sp) ", "Bad Gießen"] * 20,
        code=["07", "-7.0", "0", "70"] * 30,
    )
    np.savez(
        tmp_path / "rows.npz",
        size=new["size"],
        cat=new["cat"].to_numpy(str),
        code=new.code.to_numpy(str),
        sold=(days - pd.Timestamp(0)).total_seconds(),
    )
    code = """
        import json, sys, numpy as np, onnxruntime
        session = onnxruntime.InferenceSession("model.onnx")
        results = session.run(None, dict(np.load("rows.npz")))
        assert "torch" not in sys.modules
        classes = session.get_modelmeta().custom_metadata_map["probabilities_classes"]
        print(json.dumps([*(values.tolist() for values in results), json.loads(classes)]))
    """
    labels, probabilities, classes = json.loads(run_python(code, cwd=tmp_path, bare=True))
    assert (labels, classes) == (model.predict(new).tolist(), ["ant", "bee", "cat"])
    np.testing.assert_allclose(probabilities, model.predict_proba(new), atol=1e-5)
    assert b"skestim/" not in (tmp_path / "model.onnx").read_bytes()


PRICES = 5e5 + 1e4 * X[:, :2]
DENSE = {
    "own module": (TorchClassifier(Net), X.astype("f"), Y * 10),
    "booleans": (TorchClassifier(nn.MLP), X, Y > 0),
    "multilabel": (TorchClassifier(Net), X.astype("f"), (X > 1).astype(int)),
    "scaled targets": (TorchRegressor(), X, PRICES),
    "quantiles": (TorchRegressor(Net, loss="quantile"), X.astype("f"), PRICES[:, 0]),
    "counts": (TorchRegressor(Net, loss="poisson"), X.astype("f"), Y),
    "images": (TorchClassifier(nn.ImageCNN), np.tile(X.astype("f"), 16).reshape(-1, 8, 8), NAMES),
    "sparse": (TorchClassifier(), sparse.random_array((120, 20_000), density=1e-3, dtype="f"), Y),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", DENSE)
def test_dense_inputs(case, tmp_path):
    if case == "images" and torch.__version__ < "2.13":
        pytest.skip("torch's exporter has no adaptive max pooling")
    model, rows, y = DENSE[case]
    model.set_params(max_epochs=3, random_state=0).fit(rows, y)
    results = served(model, tmp_path, X=rows.toarray() if sparse.issparse(rows) else rows)
    expected = model.predict(rows)
    if hasattr(model, "predict_proba"):
        np.testing.assert_array_equal(results["predictions"], expected)
        np.testing.assert_allclose(results["probabilities"], model.predict_proba(rows), atol=1e-5)
    else:
        np.testing.assert_allclose(results["predictions"], expected, rtol=1e-5)
    assert results["predictions"].dtype == (object if y is NAMES else expected.dtype)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "params", "y"),
    [
        (nn.TextCNN, {}, NAMES),
        (nn.Recurrent, {"cell": "gru"}, NAMES),
        (nn.Recurrent, {"bidirectional": True}, TOKENS),
    ],
)
def test_padded_sequences(module, params, y, tmp_path):
    if module is nn.Recurrent and torch.__version__ < "2.13":
        pytest.skip("torch's exporter fixes an RNN's number of steps")
    model = TorchClassifier(module, module_params=params, max_epochs=2).fit(TOKENS, y)
    ids = np.array([row + [0] * (20 - len(row)) for row in TOKENS])
    results = served(model, tmp_path, X=ids, X_lengths=np.array([len(row) for row in TOKENS]))
    for own, theirs in zip(model.predict_proba(TOKENS), results["probabilities"], strict=True):
        np.testing.assert_allclose(theirs[: len(own)], own, atol=1e-5)


@pytest.mark.slow
def test_the_core_with_named_inputs_and_outputs(tmp_path):
    inputs = {"left": X[:, :1].astype("f"), "right": X[:, 1:].astype("f")}
    head = heads.Multi({"kind": heads.Classification(), "price": heads.Regression(scale=True)})
    core = Estimator(nn.MLP, head).train(array_input_fn(inputs, {"kind": NAMES, "price": PRICES}))
    results, (expected,) = served(core, tmp_path, **inputs), core.predict(array_input_fn(inputs))
    assert list(results) == ["kind_predictions", "kind_probabilities", "price_predictions"]
    assert results["kind_predictions"].tolist() == expected["predictions"]["kind"].tolist()
    np.testing.assert_allclose(results["price_predictions"], expected["predictions"]["price"], 1e-6)


@pytest.mark.slow
def test_segmentation_and_a_constant_target(tmp_path):
    images = np.random.default_rng(0).normal(size=(9, 3, 3, 3)).astype("f")
    model = TorchClassifier(torch.nn.Conv2d(3, 3, 1), max_epochs=2).fit(images, images.argmax(1))
    expected = model.module_(torch.tensor(images)).softmax(1).movedim(1, -1).detach()
    np.testing.assert_allclose(served(model, tmp_path, X=images)["probabilities"], expected, 1e-4)

    model = TorchRegressor(Net, max_epochs=1).fit(X, np.column_stack([Y, 0 * Y + 7200]))
    assert (served(model, tmp_path, X=X.astype("f"))["predictions"][:, 1] == 7200).all()


class Branching(Net):
    def forward(self, x):
        return super().forward(x) * (2 if x.max() > 6 else 1)


class Noisy(Net):
    def forward(self, x):
        return super().forward(x + torch.randn_like(x))


@pytest.mark.parametrize(
    ("module", "message"), [(Branching, "cannot be exported"), (Noisy, "differ from the model's")]
)
def test_what_cannot_be_exported_leaves_the_file_as_it_was(module, message, tmp_path):
    (path := tmp_path / "model.onnx").write_text("earlier")
    with pytest.raises(ValueError, match=message):
        TorchClassifier(module, max_epochs=1).fit(X, Y).to_onnx(path, X)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


def test_other_spellings_are_served_as_they_are_predicted(tmp_path):
    rows = np.arange(120)
    table = pd.DataFrame(
        {
            "paid": np.where(Y % 2, "Yes", "No"),
            "power": pd.Categorical(np.array(["mW", "MW", "None", None])[rows % 4]),
            "opens": [f"{row % 24}:30" for row in rows],
            "version": 2,
        }
    )
    model = TorchClassifier(max_epochs=5, random_state=0).fit(table, NAMES)
    model.to_onnx(tmp_path / "model.onnx")
    model.to_onnx(tmp_path / "model.onnx", table.drop(columns="version"))
    feed = {
        "paid": np.where(Y % 2, "true", "0").astype(object),
        "power": np.array([" mW", "MW", "None", ""], object)[rows % 4],
        "opens": (rows % 24) * 3600.0 + 1800,
        "version": np.full(120, 2.0),
    }
    served = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, feed)
    np.testing.assert_allclose(served[-1], model.predict_proba(table), atol=1e-5)


def test_a_head_that_decodes_numbers_is_named(tmp_path):
    class Logarithm(heads.Regression):
        encode_labels, decode = staticmethod(np.log), staticmethod(np.exp)

    model = TorchRegressor(loss=Logarithm(), max_epochs=1).fit(np.eye(3), [1.0, 2.0, 3.0])
    with pytest.raises(ValueError, match=r"Logarithm\.decode"):
        model.to_onnx(tmp_path / "model.onnx")


def test_an_estimator_that_is_not_fitted(tmp_path):
    with pytest.raises(NotFittedError):
        TorchClassifier().to_onnx(tmp_path / "model.onnx")


def test_many_levels_texts_exact_values_and_trends_are_exported(tmp_path):
    rng = np.random.default_rng(0)
    words = np.array(["Straße", "café", "red", "Reed", "x1", "a", "none", "green-ish", "TREE"])
    table = pd.DataFrame(
        {
            "shop": [f"S{number}" for number in rng.integers(130, size=900)],
            "note": [", ".join(row) for row in rng.choice(words, (900, 4))],
            "price": rng.integers(50, size=900) / 10,
            "size": rng.choice(["S", "M"], 900),
        }
    )
    y = table["price"] + table["note"].str.count("red") + table["shop"].str[-1].astype(int)
    model = TorchRegressor(module_params={"n_members": 2, "hidden": 8}, random_state=0)
    model.fit(table, y + rng.normal(size=50)[(10 * table["price"]).round().astype(int)])
    assert {"shop id", "note word 0", "price id"} < set(model.encoder_.get_feature_names_out())
    rows = table[:40].copy()
    rows.loc[:3, "shop"] = ["s7 ", "S999", "", "S12"]
    rows.loc[:3, "note"] = ["None", "STRASSE\ntrees", "", "unheard of"]
    rows.loc[:3, "price"] = [7.5, np.nan, 0.25, -1]

    model.to_onnx(tmp_path / "model.onnx")
    session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "model.onnx")
    served = session.run(None, {name: column.to_numpy() for name, column in rows.items()})[0]
    np.testing.assert_allclose(served, model.predict(rows), atol=1e-3)


def test_a_table_of_one_number_is_served(tmp_path):
    model = TorchRegressor(max_epochs=2, random_state=0).fit(X[:, :1], X[:, 0])
    rows = np.linspace(-20, 20, 9)[:, None]
    found = served(model, tmp_path, X=rows)["predictions"]
    np.testing.assert_allclose(found, model.predict(rows), rtol=1e-4, atol=1e-4)


def test_the_only_input_of_a_datasets_dicts_keeps_its_name(tmp_path):
    items = [{"image": x, "label": y} for x, y in zip(X, Y, strict=True)]
    model = TorchClassifier(Net, max_epochs=1).fit(items)
    model.to_onnx(tmp_path / "model.onnx", {"image": X})
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert [port.name for port in session.get_inputs()] == ["image"]


def as_fed(table):
    return {name: column.to_numpy() for name, column in table.items()}


@pytest.mark.filterwarnings("ignore:.*known from fit")
def test_any_spelling_is_served_as_it_is_predicted(tmp_path):
    towns = [
        "İzmir",
        "\u0131spir",
        "Straße 1",
        "ΟΔΟΣ",
        "ガス",
        "서울",
        "Việt",
        "ﬁne",
        "ǅ",
        "a b",
        "किताब",
    ]
    codes = ["7", "-7", "0", "0.5", "1e3", "12E6", "0.33333334", "1" * 22, "071", "0071", "True"]
    levels = [*towns, *codes, "None", "NA", None]
    # In the second column, levels are rare and so are hashed.
    table = pd.DataFrame(
        {"a": np.resize(levels, 300), "b": np.resize([*levels, *map(str, range(99, 130))], 300)}
    )
    table["note"] = [
        " ".join(np.roll(towns, i % 11)[: 2 + i % 3]) + f", no {i}" for i in range(300)
    ]
    model = TorchRegressor(max_epochs=3, random_state=0).fit(table, np.arange(300) % 25)
    model.to_onnx(tmp_path / "model.onnx")

    texts = [
        *towns,
        *codes,
        "none",
        "na",
        "?",
        "",
        " ",
        "+007.0",
        "-0",
        ".50",
        "1000",
        "\uff17",
        "\u22127",
    ]
    texts += ["ｶﾞｽ", "Vie\u0302\u0323t", "Viê\u0323t", "a\u00a0\n b", "00" + "1" * 22, "1e999", "😀"]
    texts += [unicodedata.normalize(form, x) for x in texts for form in ("NFD", "NFKD")]
    texts += [change(x) for x in texts for change in (str.upper, str.title, "\u3000{}\t".format)]
    rows = pd.DataFrame(dict.fromkeys(table, texts), dtype=object)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    differs = ~np.isclose(session.run(None, as_fed(rows))[0], model.predict(rows), atol=1e-4)
    assert not rows["a"][differs].tolist()
    blank = rows[rows["a"] == ""][:1]
    np.testing.assert_allclose(session.run(None, as_fed(blank))[0], model.predict(blank), atol=1e-4)


def test_integers_are_taken_as_they_are_unless_x_shows_floats(tmp_path):
    rows = np.arange(120)
    table = pd.DataFrame({"n": rows % 40, "small": (rows % 7).astype("u1"), "flag": rows % 2 == 0})
    table["zip"] = rows % 5 * 1000
    model = TorchRegressor(encode=TableEncoder(kinds={"zip": "category"}), max_epochs=3)
    found = served(model.fit(table, X[:, 0]), tmp_path, **as_fed(table))
    np.testing.assert_allclose(found["predictions"], model.predict(table), atol=1e-5)
    table["n"] = np.where(rows % 9, table["n"], np.nan)
    model.to_onnx(tmp_path / "model.onnx", table)
    (found,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, as_fed(table))
    np.testing.assert_allclose(found, model.predict(table), atol=1e-5)


def test_the_local_clock_and_the_season_are_served(tmp_path):
    times = pd.Series(pd.date_range("2021-01-01", "2024-01-01", freq="67h", tz="America/New_York"))
    y = times.dt.hour + times.dt.month + times.dt.year
    model = TorchRegressor(max_epochs=3, random_state=0).fit(times.to_frame("t"), y)
    later = pd.Series(pd.date_range("2023-11-04", periods=400, freq="11h", tz="UTC"))
    found = served(model, tmp_path, t=later.dt.as_unit("s").astype("int64").to_numpy(float))
    np.testing.assert_allclose(found["predictions"], model.predict(later.to_frame("t")), atol=1e-3)
    with pytest.raises(ValueError, match="several offsets from UTC"):
        model.fit(times.astype(str).to_frame("t"), y).to_onnx(tmp_path / "model.onnx")
