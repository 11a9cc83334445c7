"""Cells that are easy to misread: marks, codes, centuries, clocks, amounts, scripts."""

import enum
import ipaddress
import unicodedata
import uuid
from pathlib import PurePosixPath

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.metrics import roc_auc_score

from skestim import TableEncoder, TokenEncoder, TorchClassifier, TorchRegressor


def encoded(values, given=None, **options):
    encoder = TableEncoder(dtype=np.float64, **options).fit(pd.DataFrame({"x": values}))
    return encoder.transform(pd.DataFrame({"x": values if given is None else given}))


def n_distinct(values, **options):
    return len(np.unique(encoded(values, **options), axis=0))


@pytest.mark.parametrize("mark", ["None", "NA", "-", "n/a"])
@pytest.mark.parametrize("missing", [None, np.nan, ""])
def test_a_recurring_mark_is_a_level_beside_missing_values(mark, missing):
    values = pd.Series([mark, "Mild", "Severe", missing] * 10, dtype=object)
    assert n_distinct(values) == 4
    respelt = pd.Series([f" {mark.lower()}", "mild", "severe", "?"], dtype=object)
    np.testing.assert_array_equal(encoded(values, respelt), encoded(values)[:4])


def test_a_declared_mark_is_a_level_even_if_fit_saw_nothing_missing():
    values = pd.Categorical(["NA", "EU", "AS"] * 10)
    assert encoded(values, ["NA", None]).tolist() == [[0, 0, 1], [0, 0, 0]]


def test_a_lone_mark_is_the_missing_value():
    values = ["?", "a", "b"] * 10
    np.testing.assert_array_equal(encoded(values, [None, "a", "b"]), encoded(values)[:3])


@pytest.mark.parametrize(
    "codes",
    [
        ["071", "0071", "V20", "E88"],
        ["01", "001", "1", "0001"],
        ["12e345", "13e345", "ab12cd", "99e999"],
        [uuid.UUID(int=i) for i in range(4)],
        [ipaddress.ip_address(f"10.0.0.{i}") for i in range(4)],
        [PurePosixPath(f"/a/{i}") for i in range(4)],
        list(enum.Enum("Suit", "a b c d")),
        ["caf\udce9", "caf\udce8", "cafe", "\ud83d"],
        [b"caf\xe9", b"caf\xe8", b"cafe", b"tea"],
        [10**30 + i for i in range(4)],
        [10**400 + i for i in range(4)],
        [10**5000 + i for i in range(4)],
    ],
    ids=range(12),
)
def test_different_cells_stay_different(codes, tmp_path):
    values = pd.Series(codes * 10, dtype=object)
    assert n_distinct(values) == 4
    model = TorchRegressor(max_epochs=1).fit(values.to_frame("x"), np.arange(40))
    model.save(tmp_path / "model")


@pytest.mark.parametrize("form", ["%d/%m/%y", "%d-%b-%y", "%d %B %y", "%d.%m.%y"])
@pytest.mark.parametrize("years", [(1955, 1995), (1930, 2008), (1995, 2030), (2012, 2020)])
def test_two_digit_years_form_one_run(form, years):
    days = pd.Series(pd.date_range(f"{years[0]}-03-25", f"{years[1]}-03-25", freq="97D"))
    np.testing.assert_array_equal(encoded(days.dt.strftime(form), dayfirst=True), encoded(days))


def test_a_whole_century_of_two_digit_years_is_named():
    with pytest.warns(UserWarning, match="years in column 'x'.*centuries"):
        encoded([f"25/03/{year:02}" for year in range(100)], dayfirst=True)


def test_amounts_with_a_currency_and_a_multiplier():
    texts = ["$56.7M", "$1.2B", "$500K", "$900", "($3.5m)", "$2 million", "$1,200.5 bn"]
    numbers = [56.7e6, 1.2e9, 5e5, 900, -3.5e6, 2e6, 1200.5e9]
    np.testing.assert_allclose(encoded(texts), encoded(numbers))


HOURS = pd.Series(pd.date_range("2024-03-01", "2024-04-10", freq="7h", tz="Europe/Oslo"))


@pytest.mark.parametrize(
    "written",
    [
        lambda t: t,
        lambda t: t.astype(str),
        lambda t: t.astype(object),
        lambda t: t.astype(pd.ArrowDtype(pa.timestamp("us", "Europe/Oslo"))),
        lambda t: t.dt.tz_convert("dateutil/Europe/Oslo"),
    ],
)
def test_days_and_hours_follow_the_local_clock(written):
    winter, on_the_wall = HOURS < "2024-03-25", HOURS.dt.tz_localize(None)
    found = encoded(written(HOURS[winter]), written(HOURS))
    np.testing.assert_array_equal(found[:, 1:], encoded(on_the_wall[winter], on_the_wall)[:, 1:])


@pytest.mark.parametrize("zone", ["UTC", "Asia/Tokyo"])
def test_instants_in_another_zone_are_read_by_the_clock_of_fit(zone):
    elsewhere = HOURS.dt.tz_convert(zone)
    np.testing.assert_array_equal(encoded(HOURS, elsewhere), encoded(HOURS))
    np.testing.assert_array_equal(encoded(HOURS, elsewhere.astype(str)), encoded(HOURS))


@pytest.mark.parametrize("word", ["किताब", "مَدْرَسَة", "שָׁלוֹם", "ကျောင်း", "ភាសា", "nguyễn"])
def test_a_word_keeps_its_combining_marks(word):
    word = unicodedata.normalize("NFD", word)
    assert set(TokenEncoder().fit([f"{word} x"]).vocabulary_) == {word, "x"}
    texts = pd.DataFrame({"x": [f"{word} {i}" for i in range(20)]})
    report = TableEncoder(kinds={"x": "text"}).fit(texts).report_
    assert report.loc["x", "note"].split()[0] in ("1", "2")  # The word, and perhaps its stem.


def reviews(n_rows, n_words, seed=0):
    """Texts in which many words tell a little."""
    rng, words = np.random.default_rng(seed), np.random.default_rng(0)
    names = np.array(["".join(words.choice(list("abcdefghijklmnop"), 6)) for _ in range(1000)])
    shares, leanings = 1 / np.arange(10, 1010), words.normal(size=1000)
    drawn = rng.choice(1000, (n_rows, n_words), p=shares / shares.sum())
    scores = leanings[drawn].sum(axis=1)
    return [" ".join(row) for row in names[drawn]], scores > np.median(scores)


@pytest.mark.parametrize("n_words", [8, 100])
def test_text_in_a_table_is_as_good_as_text_alone(n_words):
    texts, y = reviews(1500, n_words)
    table = pd.DataFrame({"review": texts, "x": np.random.default_rng(0).normal(size=1500)})
    aucs = []
    for X in (texts, table):
        model = TorchClassifier(random_state=0).fit(X[:1000], y[:1000])
        aucs.append(roc_auc_score(y[1000:], model.predict_proba(X[1000:])[:, 1]))
    assert model.encoder_.report_.loc["review", "kind"] == "text"
    assert aucs[1] > aucs[0] - 0.02


def test_one_decisive_word_of_a_long_text_is_found():
    y = np.random.default_rng(1).random(600) < 0.3
    texts = [
        text + " refund" * int(is_so) for text, is_so in zip(reviews(600, 300)[0], y, strict=True)
    ]
    X = pd.DataFrame({"ticket": texts, "x": np.arange(600) % 7})
    model = TorchClassifier(random_state=0).fit(X[:400], y[:400])
    assert model.score(X[400:], y[400:]) > 0.95


def test_the_kind_text_reaches_a_users_module_as_topics():
    table = pd.DataFrame({"note": reviews(100, 8)[0]})
    encoder = TableEncoder(kinds={"note": "text"}).fit(table)
    assert all("topic" in name for name in encoder.get_feature_names_out())
    assert len(np.unique(encoder.transform(table), axis=0)) == 100


def test_labels_that_are_not_unicode_are_classes(tmp_path):
    y = np.array(["a\ud800", "b"] * 20, object)
    model = TorchClassifier(random_state=0).fit(X := np.arange(40)[:, None] % 2, y)
    model.save(tmp_path / "model")
    assert model.predict(X).tolist() == y.tolist()
