import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import skestim
from skestim import TorchClassifier, TorchRegressor, nn
from tests.support import Net

QUICK = {"max_epochs": 3, "random_state": 0}


def topics(n_rows, n_classes, seed=0, noise=0.0):
    """Each text has two of its topic's eight words among five common ones."""
    letters = np.random.default_rng(0).choice(list("abcdefghijklmnopqrstuvwxyz"), (1500, 6))
    words = np.array(["".join(row) for row in letters])
    rng = np.random.default_rng(seed)
    y = rng.integers(n_classes, size=n_rows)
    own = 1000 + 8 * y[:, None] + rng.integers(8, size=(n_rows, 2))
    ids = rng.permuted(np.hstack([own, rng.zipf(1.3, (n_rows, 5)) % 1000]), axis=1)
    y = np.where(rng.random(n_rows) < noise, rng.integers(n_classes, size=n_rows), y)
    return [" ".join(row) for row in words[ids]], y


TEXTS, Y = topics(90, 3)


@pytest.fixture(scope="module")
def fitted():
    return TorchClassifier(**QUICK).fit(TEXTS, Y)


@pytest.mark.parametrize("in_front", [[], [TfidfVectorizer()]])
@pytest.mark.parametrize(("n_classes", "noise"), [(2, 0.4), (30, 0.1)])
def test_texts_are_classified_about_as_well_as_by_logistic_regression(n_classes, noise, in_front):
    train, (texts, y) = topics(400, n_classes, 1, noise), topics(2000, n_classes, 2, noise)
    peer = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(*train)
    model = make_pipeline(*in_front, TorchClassifier(random_state=0)).fit(*train)
    # With two classes the peer's fixed penalty happens to suit the noise, and it is just ahead.
    assert model.score(texts, y) > peer.score(texts, y) - 0.02
    assert log_loss(y, model.predict_proba(texts)) < log_loss(y, peer.predict_proba(texts)) + 0.03


def test_numbers_are_predicted_as_well_as_by_ridge_regression():
    (texts, y), (new, truth) = topics(300, 10, 1, 0.1), topics(1000, 10, 2, 0.1)
    peer = make_pipeline(TfidfVectorizer(), Ridge()).fit(texts, 1e4 + y)
    model = TorchRegressor(random_state=0).fit(texts, 1e4 + y)
    assert model.score(new, 1e4 + truth) > peer.score(new, 1e4 + truth) - 0.01


def test_random_labels_give_no_confidence():
    model = TorchClassifier(random_state=0).fit(*topics(200, 2, 1, noise=1.0))
    texts, y = topics(1000, 2, 2, noise=1.0)
    assert log_loss(y, model.predict_proba(texts)) < np.log(2) + 0.03


def test_misspelt_words_are_recognised():
    model = TorchClassifier(random_state=0).fit(TEXTS, Y)
    assert model.score([text.upper().replace(" ", "s ") + "s" for text in TEXTS], Y) > 0.9


def test_one_text_of_each_class_is_enough():
    texts = topics(60, 60)[0]
    assert TorchClassifier(max_epochs=30, random_state=0).fit(texts, texts).score(texts, texts) == 1


CONTAINERS = {
    "tuple": tuple,
    "array": np.array,
    "objects": lambda texts: np.array(texts, dtype=object),
    "series": lambda texts: pd.Series(texts, index=np.arange(len(texts))[::-1]),
    "frame": lambda texts: pd.DataFrame({"review": texts}),
    "column": lambda texts: np.array(texts)[:, None],
    "polars": lambda texts: pytest.importorskip("polars").Series(texts),
    "polars frame": lambda texts: pytest.importorskip("polars").DataFrame({"review": texts}),
    "arrow": lambda texts: pytest.importorskip("pyarrow").chunked_array([texts]),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_container_gives_the_same_model(container, fitted):
    X, expected = CONTAINERS[container](TEXTS), fitted.predict_proba(TEXTS)
    np.testing.assert_array_equal(fitted.predict_proba(X), expected)
    model = TorchClassifier(**QUICK).fit(X, Y)
    np.testing.assert_array_equal(model.predict_proba(TEXTS), expected)
    np.testing.assert_allclose(model.predict_proba(X[:1]), expected[:1], atol=1e-6)


@pytest.mark.parametrize(
    "cells",
    [
        ["North East", "South West", "Far North"] * 30,
        [f"{number}.5" for number in range(90)],
        pd.date_range("2020-01-01", periods=90).strftime("%A %d %B %Y").tolist(),
        pd.Categorical(TEXTS[:30] * 3),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_other_columns_of_strings_stay_tables(cells):
    model = TorchClassifier(max_epochs=1).fit(pd.DataFrame({"cell": cells}), Y)
    assert isinstance(model.module_, nn.TabularNet)


def test_a_column_of_texts_without_spaces_is_read():
    rng = np.random.default_rng(0)
    noise = ["".join(map(chr, row)) for row in rng.integers(0x4E00, 0x4F00, (150, 8))]
    y = np.arange(150) % 2
    table = pd.DataFrame({"text": [a + ("很好", "太差")[k] for a, k in zip(noise, y, strict=True)]})
    assert (
        TorchClassifier(random_state=0).fit(table[:100], y[:100]).score(table[100:], y[100:]) > 0.9
    )


@pytest.mark.parametrize("missing", [None, np.nan, pd.NA])
def test_a_missing_text_is_an_empty_one(missing, fitted):
    model = TorchClassifier(**QUICK).fit([missing, *TEXTS[1:]], Y)
    expected = TorchClassifier(**QUICK).fit(["", *TEXTS[1:]], Y).predict_proba([""])
    for X in ([missing], pd.Series([missing]), pd.DataFrame({"text": [missing]})):
        np.testing.assert_array_equal(model.predict_proba(X), expected)


def test_what_is_not_a_column_of_texts_is_refused(fitted):
    with pytest.raises(ValueError, match="single text"):
        fitted.predict(TEXTS[0])
    with pytest.raises(ValueError, match="Row 1 of X is not a text"):
        fitted.predict(["one", ["two", "words"]])
    with pytest.raises(ValueError, match="one column of texts"):
        fitted.predict(np.ones((2, 3)))
    with pytest.raises(ValueError, match="Every text in X is empty"):
        TorchClassifier().fit([" ", None], [0, 1])
    with pytest.raises(ValueError, match="Reshape your data"):
        TorchClassifier().fit(["1.5", "2"], [0, 1])
    with pytest.raises(ValueError, match="TokenEncoder"):
        TorchClassifier(Net).fit(TEXTS, Y)
    with pytest.raises(ValueError, match="review"):
        TorchClassifier(**QUICK).fit(pd.DataFrame({"review": TEXTS}), Y).predict(
            pd.DataFrame({"title": TEXTS})
        )


def test_a_stored_model_trains_on_and_holds_no_word(tmp_path):
    model = TorchClassifier(**QUICK).fit(TEXTS, Y)
    model.save(tmp_path / "saved")
    joblib.dump(model, tmp_path / "dumped")
    expected = model.partial_fit(TEXTS, Y).predict_proba(TEXTS)
    for name, load in {"saved": skestim.load, "dumped": joblib.load}.items():
        loaded = load(tmp_path / name).partial_fit(TEXTS, Y)
        np.testing.assert_array_equal(loaded.predict_proba(TEXTS), expected)
        assert TEXTS[0].split()[0].encode() not in (tmp_path / name).read_bytes()


def test_partial_fit_learns_words_that_the_first_call_lacked():
    model = TorchClassifier(random_state=0).partial_fit(["aa bb", "cc dd"], [0, 1], [0, 1, 2])
    for _ in range(8):
        model.partial_fit(TEXTS, Y)
    assert model.score(*topics(200, 3, seed=1)) > 0.9


def test_rows_of_no_weight_leave_no_trace(fitted):
    weights = np.repeat([1, 0], [90, 10])
    model = TorchClassifier(**QUICK).fit([*TEXTS, *["other words"] * 10], [*Y, *Y[:10]], weights)
    np.testing.assert_allclose(model.predict_proba(TEXTS), fitted.predict_proba(TEXTS), atol=1e-5)


def test_validation_texts_and_searches():
    texts, y = topics(60, 3, seed=1)
    model = TorchClassifier(**QUICK).fit(TEXTS, Y, X_val=texts, y_val=y)
    best = model.history_[model.best_epoch_ - 1]["val_loss"]
    assert best == pytest.approx(log_loss(y, model.predict_proba(texts)), abs=1e-5)
    search = GridSearchCV(TorchClassifier(max_epochs=8), {"lr": [1e-9, 0.02]}, cv=2).fit(TEXTS, Y)
    assert search.best_params_ == {"lr": 0.02}


def test_a_fit_resumes_and_another_starts_from_its_weights(tmp_path, fitted):
    def stop(run):
        run.stop()

    TorchClassifier(model_dir=tmp_path, hooks=stop, **QUICK).fit(TEXTS, Y)
    model = TorchClassifier(model_dir=tmp_path, **QUICK).fit(TEXTS, Y, resume=True)
    np.testing.assert_array_equal(model.predict_proba(TEXTS), fitted.predict_proba(TEXTS))
    model = TorchClassifier(warm_start_from=fitted, lr=0.0, **QUICK).fit(*topics(30, 3, seed=1))
    np.testing.assert_array_equal(model.predict_proba(TEXTS), fitted.predict_proba(TEXTS))


def test_export_is_refused(tmp_path, fitted):
    pytest.importorskip("onnxruntime")
    with pytest.raises(ValueError, match="raw texts"):
        fitted.to_onnx(tmp_path / "model.onnx")
