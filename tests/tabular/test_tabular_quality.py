"""What the default model learns from tables that are hard for a network."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import RidgeCV
from sklearn.metrics import log_loss, roc_auc_score

from skestim import TorchClassifier, TorchRegressor
from skestim.inputs.schema import Ids
from skestim.tabular.shrinkage import Sample, log_scales, prior_strengths, residuals_of

QUICK = {"module_params": {"n_members": 4, "hidden": (48, 48)}, "random_state": 0}


def r2_on_last_quarter(X, y, **settings):
    n = 3 * len(y) // 4
    model = TorchRegressor(**QUICK, **settings).fit(X[:n], y[:n])
    assert model.step_report_ == "replayed"
    return model.score(X[n:], y[n:])


def test_the_regressor_is_replayed_at_its_full_size():
    X = np.random.default_rng(0).normal(size=(3000, 20))
    assert TorchRegressor(max_epochs=4, random_state=0).fit(X, X[:, 0]).step_report_ == "replayed"


def made_up_words(rng, n):
    return ["".join(rng.choice(list("abcdefghijklmnopqrstuvwxyz"), 8)) for _ in range(n)]


def test_an_interaction_is_found_among_hundreds_of_irrelevant_columns():
    X = np.random.default_rng(0).normal(size=(3000, 200))
    y = X[:, 7] * X[:, 150] > 0
    model = TorchClassifier(**QUICK).fit(X[:2000], y[:2000])
    assert roc_auc_score(y[2000:], model.predict_proba(X[2000:])[:, 1]) > 0.9


def test_hundreds_of_weak_columns_are_all_used():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2400, 300))
    y = X @ rng.normal(size=300) / 300**0.5 + rng.normal(scale=0.5, size=2400)
    linear = RidgeCV().fit(X[:1800], y[:1800]).score(X[1800:], y[1800:])
    assert r2_on_last_quarter(X, y) > linear - 0.08


@pytest.mark.parametrize(("n", "margin"), [(60, 0.03), (20, 0.1)])
def test_a_few_rows_of_noise_give_the_class_shares(n, margin):
    excess = []
    for seed in range(3):
        rng = np.random.default_rng(seed)
        X, y = rng.normal(size=(n + 2000, 10)), rng.random(n + 2000) < 0.3
        proba = TorchClassifier(random_state=seed).fit(X[:n], y[:n]).predict_proba(X[n:])
        excess.append(log_loss(y[n:], proba) - log_loss(y[n:], np.full(2000, y[:n].mean())))
    assert np.mean(excess) < margin


@pytest.mark.parametrize(("n_different", "validates"), [(24, True), (12, False)])
def test_copies_do_not_make_a_few_rows_enough_to_validate(n_different, validates):
    numbers = np.arange(24) % n_different
    X = pd.DataFrame({"x": numbers, "side": np.where(numbers % 2, "left", None)})
    model = TorchRegressor(**QUICK, max_epochs=2).fit(X, numbers)
    assert ("val_loss" in model.history_[-1]) == validates


def test_the_probabilities_of_a_rare_class_add_up_to_its_share():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(6000, 6))
    odds = np.exp(np.column_stack([X[:, 0], -X[:, 0], X[:, 1] - 4]))
    true = odds / odds.sum(axis=1, keepdims=True)
    y = (rng.random((6000, 1)) > true.cumsum(axis=1)).sum(axis=1)
    proba = TorchClassifier(**QUICK).fit(X[:3000], y[:3000]).predict_proba(X[3000:])
    assert proba[:, 2].mean() == pytest.approx(np.mean(y[:3000] == 2), rel=0.2)
    assert np.abs(proba - true[3000:]).mean() < 0.025


def test_members_whose_rows_lack_a_class_can_monitor_the_auc():
    X = np.random.default_rng(0).normal(size=(400, 5))
    y = np.arange(400) < 6
    X[y, 0] += 3
    model = TorchClassifier(monitor="roc_auc", random_state=0).fit(X, y)
    assert roc_auc_score(y, model.predict_proba(X)[:, 1]) > 0.9


@pytest.mark.parametrize(
    ("shape", "expected"), [(lambda x: x, [-5, 15, 20]), (lambda x: np.clip(x, 3, 7), [3, 7, 7])]
)
def test_a_trend_is_followed_beyond_the_training_range_if_there_is_one(shape, expected):
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 10, size=(800, 3))
    y = shape(X[:, 0]) + np.sin(X[:, 1]) + rng.normal(scale=0.3, size=800)
    model = TorchRegressor(**QUICK).fit(X, y)
    rows = np.array([[x, np.pi, 5] for x in (-5, 15, 20, 5)])
    np.testing.assert_allclose(model.predict(rows), [*expected, 5], atol=1)
    assert model.predict(rows)[3] == model.predict(rows[3:])[0]
    among_usual = model.predict(np.vstack([X[:50], rows]))
    np.testing.assert_array_equal(among_usual, np.r_[model.predict(X[:50]), model.predict(rows)])
    assert abs(model.predict([[1e12, np.pi, 5]])[0]) < 40


def test_the_training_range_grows_with_later_rows():
    x = np.random.default_rng(0).uniform(0, 3, size=(600, 1))
    model = TorchRegressor(**QUICK, warm_start=True).fit(x / 3, x[:, 0] / 3)
    model.fit(x, 1 - np.abs(x[:, 0] - 1))
    assert model.predict([[2.0]])[0] == pytest.approx(0, abs=0.2)


def test_a_thousand_levels_are_told_apart():
    rng = np.random.default_rng(0)
    shop, x = rng.integers(1000, size=8000), rng.normal(size=8000)
    y = rng.normal(size=1000)[shop] + x + rng.normal(scale=0.5, size=8000)
    # Without the shops it is 0.44, and with their true effects 0.89.
    assert r2_on_last_quarter(pd.DataFrame({"shop": pd.Categorical(shop), "x": x}), y) > 0.8


def test_the_exact_values_of_a_number_are_told_apart():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.integers(300, size=4000) / 10, rng.normal(size=4000)])
    y = rng.normal(size=300)[(10 * X[:, 0]).round().astype(int)] + X[:, 1]
    assert r2_on_last_quarter(X, y + rng.normal(scale=0.5, size=4000)) > 0.8


def test_misspelt_levels_are_understood():
    rng = np.random.default_rng(0)
    jobs, job = made_up_words(rng, 20), rng.integers(20, size=1600)
    typos = zip(
        job, rng.integers(8, size=1600), rng.choice(list("etaoinshrdlu"), 1600), strict=True
    )
    texts = [jobs[j][:i] + letter + jobs[j][i + 1 :] for j, i, letter in typos]
    X = pd.DataFrame({"job": texts, "x": rng.normal(size=1600)})
    assert r2_on_last_quarter(X, rng.normal(size=20)[job]) > 0.9


@pytest.mark.parametrize("n_telling", [0, 30])
def test_free_text_is_read_and_does_no_harm_where_it_tells_nothing(n_telling):
    rng = np.random.default_rng(0)
    words, chosen = np.array(made_up_words(rng, 400)), rng.integers(400, size=(2400, 10))
    X = pd.DataFrame({"note": list(map(" ".join, words[chosen])), "x": rng.normal(size=2400)})
    signal = X["x"] + (chosen < n_telling).sum(axis=1)
    y = signal + rng.normal(scale=0.5, size=2400)
    assert r2_on_last_quarter(X, y) > 1 - 0.25 / y.var() - 0.08


def test_a_member_starts_from_nothing_that_its_validation_rows_show():
    rng = np.random.default_rng(0)
    features = np.column_stack([rng.integers(1, 41, size=400), rng.normal(size=(400, 50))])
    targets = features[:, 1:2] + rng.normal(size=41)[features[:, :1].astype(int)]
    weights = 1.0 * (np.arange(400) % 4 != np.arange(4)[:, None])
    ids = [Ids(0, 1, np.full(41, 10))]

    def evidence(targets):
        sample = Sample(features, targets, weights)
        scales = log_scales(sample, np.random.default_rng(0))
        residuals = [residuals_of(sample, member, np.arange(1, 51)) for member in range(4)]
        return np.hstack([scales, [prior_strengths(features, ids, own) for own in residuals]])

    before = evidence(targets)
    for member in range(4):
        after = evidence(np.where(weights[member, :, None], targets, rng.normal(size=(400, 1))))
        np.testing.assert_array_equal(after[member], before[member])
        assert not np.array_equal(after[member - 2], before[member - 2])


SCRIPTS = {
    "hindi": (["नदी", "किताब", "पानी", "सड़क", "दिन", "रात", "पेड़", "गाँव"], ["मिला", "मेला"], " "),
    "chinese": (list("山水天地人日月火木金土雨"), ["好", "差"], ""),
    "emoji": (
        ["river", "book", "water", "road", "day", "night", "tree", "town"],
        ["👍", "👎"],
        " ",
    ),
}


def notes(script, labels, rng):
    filler, telling, space = SCRIPTS[script]
    return [space.join(rng.permutation([*rng.choice(filler, 6), telling[y]])) for y in labels]


@pytest.mark.parametrize("script", SCRIPTS)
def test_text_in_any_script_is_read(script):
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=300)
    X = pd.DataFrame({"note": notes(script, y, rng), "noise": rng.normal(size=300)})
    model = TorchClassifier(max_epochs=10, **QUICK).fit(X[:200], y[:200])
    assert model.score(X[200:], y[200:]) > 0.95
    with pytest.warns(UserWarning, match="No value of column 'note'"):
        model.predict(X[:20].assign(note=[f"привет {'ж' * row}" for row in range(20)]))


@pytest.mark.parametrize("first", [10**10, 10**18])
def test_codes_too_large_for_a_float_stay_apart(first):
    rng = np.random.default_rng(0)
    stores = rng.integers(100, size=1200)
    X, y = pd.DataFrame({"store": first + stores}), rng.normal(size=100)[stores]
    model = TorchRegressor(**QUICK).fit(X[:900], y[:900])
    assert model.score(X[900:], y[900:]) > 0.9


def test_all_those_scripts_and_codes_are_exported(tmp_path):
    pytest.importorskip("onnxruntime")
    rng = np.random.default_rng(0)
    labels, stores = rng.integers(2, size=(3, 900)), rng.integers(50, size=(2, 900))
    texts = {script: notes(script, own, rng) for script, own in zip(SCRIPTS, labels, strict=True)}
    X = pd.DataFrame(texts).assign(store=10**10 + stores[0], account=10**18 + stores[1])
    y = labels.sum(axis=0) + rng.normal(scale=0.5, size=50)[stores].sum(axis=0)
    model = TorchRegressor(**QUICK, max_epochs=10).fit(X[:800], y[:800])
    for name in X:  # Each column counts, so none can be exported wrongly unnoticed.
        shuffled = X[800:].assign(**{name: X[name][:100].to_numpy()})
        assert np.abs(model.predict(shuffled) - model.predict(X[800:])).max() > 0.2
    model.to_onnx(tmp_path / "model.onnx", X[800:])  # It raises if the file predicts otherwise.


@pytest.mark.parametrize("n_positives", [1, 2])
def test_a_class_of_a_row_or_two_is_not_ruled_out(n_positives, tmp_path):
    X, y = np.random.default_rng(0).normal(size=(800, 5)), np.arange(400) < n_positives
    model = TorchClassifier(**QUICK).fit(X[:400], y)
    share = np.median(model.predict_proba(X[400:])[:, 1])
    assert y.mean() / 4 < share < y.mean() * 4
    loaded = pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(loaded.predict_proba(X), model.predict_proba(X))
    if n_positives == 1:  # Both have the same graph.
        pytest.importorskip("onnxruntime")
        model.to_onnx(tmp_path / "model.onnx")


def test_a_wild_value_in_an_irrelevant_column_leaves_the_trend():
    X = np.random.default_rng(0).uniform(0, 10, (600, 2))
    model = TorchRegressor(**QUICK).fit(X, 2 * X[:, 0])
    np.testing.assert_allclose(model.predict([[20, 5], [20, -999]]), 40, rtol=0.2)


def test_a_trend_in_time_goes_on_past_new_year():
    X = pd.DataFrame({"day": pd.date_range("2020-07-01", periods=230)})
    y = np.arange(230) + np.random.default_rng(0).normal(size=230)
    model = TorchRegressor(**QUICK).fit(X[:180], y[:180])
    np.testing.assert_allclose(model.predict(X[180:]), y[180:], rtol=0.15)


def test_a_class_that_the_first_batch_lacks_is_learnt_from_later_ones():
    X = np.random.default_rng(1).normal(size=(1200, 4))
    y = X[:, :3].argmax(axis=1)
    first = np.flatnonzero(y < 2)[:100]
    model = TorchClassifier(random_state=0).partial_fit(X[first], y[first], classes=[0, 1, 2])
    for start in range(200, 700, 100):
        model.partial_fit(X[start : start + 100], y[start : start + 100])
    assert model.score(X[700:], y[700:]) > 0.85


def test_a_lone_column_of_names_that_repeat_is_a_table():
    names = [f"{first} {last} Ltd" for first in "abcdefgh" for last in "klmnopqrst"] * 5
    model = TorchRegressor(module_params={"embedding_dim": 2}, max_epochs=1)
    model.fit(pd.DataFrame({"firm": names}), np.arange(400.0))
    assert model.encoder_.report_["kind"].tolist() == ["category"]


def test_pairs_of_levels_are_learnt_among_many_large_categories(tmp_path):
    rng = np.random.default_rng(0)
    first, second = rng.integers(150, size=(2, 900))[:, pair := rng.integers(900, size=4000)]
    others = rng.integers(150, size=(3, 4000))
    X = pd.DataFrame(np.vstack([first, second, others]).T, columns=list("abcde")).astype("category")
    y = (rng.random(900) < 0.5)[pair]
    model = TorchClassifier(random_state=0, max_epochs=10).fit(X[:3000], y[:3000])
    assert model.score(X[3000:], y[3000:]) > 0.85
    model.to_onnx(tmp_path / "model.onnx", X[3000:3100])  # It checks the file against the model.


def test_a_few_telling_columns_are_found_among_thousands_in_few_rows():
    rng = np.random.default_rng(0)
    y, X = np.arange(280) % 2, rng.normal(size=(280, 2000))
    X[:, :5] += 1.5 * y[:, None]
    assert TorchClassifier(random_state=0).fit(X[:80], y[:80]).score(X[80:], y[80:]) > 0.85
