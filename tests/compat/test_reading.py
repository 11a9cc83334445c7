"""A column is read rightly, or there is a message that names it."""

import datetime
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.model_selection import cross_val_score

from skestim import TableEncoder, TorchClassifier, TorchRegressor
from skestim.inputs import frames
from skestim.nn import MLP
from tests.support import Net, blobs

RNG = np.random.default_rng(0)
AMOUNTS = RNG.integers(10, 2000, 60) / 2
FRACTIONS = RNG.integers(1, 100, 60) / 100
FLAGS = RNG.random(60) < 0.4
MINUTES = RNG.integers(24 * 60, size=60)
CLOCKS = [datetime.time(*divmod(minutes, 60)) for minutes in MINUTES]


def table(column):
    return pd.DataFrame({"x": column})


def fitted(column, **options):
    return TableEncoder(**options).fit(table(column))


def encoded(column, **options):
    return TableEncoder(**options).fit_transform(table(column))


def words(yes, no):
    return [yes if flag else no for flag in FLAGS]


@pytest.mark.parametrize(
    ("messy", "clean"),
    [
        (["(346)", "512", "7"], [-346, 512, 7]),
        (["$(1,346.50)", "-$512", "\N{EN DASH}7"], [-1346.5, -512, -7]),
        (["1,23,456", "12,345", "7"], [123456, 12345, 7]),
        (["12 kg", "51.5 kg", "7KG", "?"], [12, 51.5, 7, None]),
        (["1 year", "2 years", "10 years"], [1, 2, 10]),
        (["-3.5 °C", "20 °C", "0"], [-3.5, 20, 0]),
        ([f"{amount} m²" for amount in AMOUNTS], AMOUNTS),
        ([f"{amount} km/h" for amount in AMOUNTS], AMOUNTS),
        ([*map(str, range(200)), "007"], [*range(200), 7]),
        ([f"{clock:%H:%M}" for clock in CLOCKS], MINUTES * 60),
        ([f"{clock:%I:%M %p}" for clock in CLOCKS], MINUTES * 60),
        (CLOCKS, MINUTES * 60),
        (["99-12-31", "00-01-18", "01-02-03"], ["1999-12-31", "2000-01-18", "2001-02-03"]),
        (["March 1st, 2020", "2nd May 2021"], ["2020-03-01", "2021-05-02"]),
        (["Yes", "TRUE", "no", "N", "y"], ["yes", "yes", "no", "no", "yes"]),
    ],
)
def test_text_is_read_as_what_it_means(messy, clean):
    np.testing.assert_array_equal(encoded(messy), encoded(clean))


@pytest.mark.parametrize(
    ("at_fit", "later"),
    [
        (words("Yes", "No"), FLAGS),
        (words("Yes", "No"), FLAGS.astype(float)),
        (words("Y", "N"), words("true", "false")),
        (FLAGS, words("Yes", "No")),
        (words("TRUE", "FALSE"), words("y", "n")),
        (FRACTIONS, [f"{share:.0%}" for share in FRACTIONS]),
        (FRACTIONS * 100, [f"{share:.0%}" for share in FRACTIONS]),
        ([f"{amount} kg" for amount in AMOUNTS], AMOUNTS),
        ([f"{clock:%H:%M}" for clock in CLOCKS], pd.to_timedelta(MINUTES, "min")),
        (words("00184", "20121"), words(184, 20121)),
        (pd.to_datetime(words("2020-01-18", "2021-03-02")), words(20200118, 20210302)),
    ],
)
def test_another_spelling_at_prediction_gives_the_same_features(at_fit, later):
    encoder = pickle.loads(pickle.dumps(fitted(at_fit)))
    rows = [encoder.transform(table(later[i : i + 1])) for i in range(60)]
    for result in (encoder.transform(table(later)), np.vstack(rows)):
        np.testing.assert_allclose(result, encoded(at_fit), atol=1e-6)


@pytest.mark.parametrize("repeats", [2, 20])
@pytest.mark.parametrize(
    "column",
    [
        pd.Categorical(["038.1", "038.10", "250"]),
        pd.Categorical(["mW", "MW", "kW"]),
        pd.Categorical(["None", None, "NA"]),
        pd.Categorical(["Yes", "True", "No"]),
        pd.Categorical([1234567.1, 1234567.2, 3]),
        ["038.1", "038.10", "250.0"],
        ["00184", "00185", "20121"],
        ["36 months", "60 months", "12 months"],
        ["1.6 TDI", "2.0 TSI", "1.4 TSI"],
        ["1 poor", "2 fair", "3 good"],
        ["1st", "2nd", "3rd"],
        ["50-", "55-", "60-"],
        ["n", "0", "s"],
        10**18 + np.arange(3),
        -(10**18) - np.arange(3),
        pd.array([2**63 + 1, 2**63 + 2, 7], dtype="UInt64"),
        [10**25, 10**25 + 1, 10**25 + 2],
        [str(10**18 + index) for index in range(3)],
    ],
)
def test_three_categories_stay_three(column, repeats):
    data = table(column).iloc[[0, 1, 2] * repeats]
    encoder = TableEncoder().fit(data)
    assert encoder.report_.loc["x", "kind"] == "category"
    for given in (data, data.astype(object)):
        result = encoder.transform(given)[:3]
        np.testing.assert_array_equal(result @ result.T, np.eye(3))


def test_integers_too_long_for_a_float_are_never_lost_in_silence():
    accounts = 10**18 + np.arange(60) % 3
    matrix = np.column_stack([accounts, MINUTES])
    expected = np.hstack([encoded(MINUTES), encoded(pd.Categorical(accounts))])
    np.testing.assert_array_equal(TableEncoder().fit_transform(matrix), expected)
    with pytest.warns(UserWarning, match="does not get column 'x'.*no value occurs twice"):
        fitted(10**18 + np.arange(60))
    with pytest.raises(ValueError, match="column 'x'.*too many digits"):
        fitted(accounts, kinds={"x": "number"})


@pytest.mark.parametrize("library", [pl.DataFrame, pa.table])
def test_a_missing_value_does_not_round_the_long_codes_beside_it(library):
    codes = [10**18, 10**18 + 1, None, 10**18 + 2]
    features = TableEncoder().fit_transform(library({"x": codes * 5}))
    np.testing.assert_array_equal(features[:4] @ features[:4].T, np.eye(4))


def test_long_codes_that_were_rounded_to_one_float_get_a_warning():
    rows = [[10**18 + index % 3, amount] for index, amount in enumerate(AMOUNTS.tolist())]
    with pytest.warns(UserWarning, match="does not get column 0 .*equal as floats"):
        TableEncoder().fit(rows)
    with pytest.warns(UserWarning, match="does not get column 'x'.*equal as floats"):
        fitted([np.nan, *(code for code, _ in rows)])


def test_long_integers_that_a_float_tells_apart_are_amounts():
    nanoseconds = 17 * 10**17 + MINUTES * 60 * 10**9 + (np.arange(60) == 0)
    np.testing.assert_allclose(encoded(nanoseconds), encoded(MINUTES), atol=1e-5)


def test_a_declared_category_that_fit_did_not_see_is_not_taken_for_its_twin():
    column = pd.Categorical(["038.1", "250", "038.10"])
    assert fitted(column[:2]).transform(table(column)).tolist() == [[1, 0], [0, 1], [0, 0]]


def test_dates_that_could_start_with_the_year_or_the_day():
    column = ["20-01-18", "20-03-25", "21-02-14"]
    with pytest.warns(UserWarning, match="column 'x'.*with the day or with the year"):
        encoded(column)
    for dayfirst, clean in [
        (False, ["2020-01-18", "2020-03-25", "2021-02-14"]),
        (True, ["2018-01-20", "2025-03-20", "2014-02-21"]),
    ]:
        np.testing.assert_array_equal(encoded(column, dayfirst=dayfirst), encoded(clean))


@pytest.mark.parametrize(
    ("column", "kind", "message"),
    [
        (["12 kg", "51.5 lb"], None, "different units: 'kg', 'lb'"),
        ([f"{n} {'g' if n % 3 else 'kg'}" for n in range(40)], None, "different units"),
        (["$12", "€51", "$3"], None, "different units"),
        (["59:30", "1:02:10"], None, "mix hours with minutes"),
        (["A-1", "B-2", "?"], "number", "can be read as a number"),
        (["soon", "never"], "date", "can be read as a date"),
    ],
)
def test_columns_that_are_refused(column, kind, message):
    with pytest.raises(ValueError, match=f"column 'x'.*{message}"):
        fitted(column, kinds=kind and {"x": kind})


def test_another_unit_at_prediction_is_refused():
    with pytest.raises(ValueError, match="column 'x'.*'kg', 'lb'"):
        fitted(["12 kg", "51.5 kg"]).transform(table(["30 lb"]))


@pytest.mark.parametrize(
    ("column", "kind", "message"),
    [
        ([f"a note on row {i}" for i in range(40)], None, "no value occurs twice"),
        ([f"a note on row {i}" for i in range(40)], "category", "no value occurs twice"),
        ([f"name {max(i, 5)}" for i in range(40)], None, "occurs only once"),
        (["a", "A"] * 5, None, "several spellings"),
        ([f"lot {i}" for i in range(40)] + ["1"], "number", "most of the column"),
        (["950", "1.2k", "3.4k"], None, "taken to be in 'k'"),
        (["25%", "0.3", "40%"], None, "taken to be in '%'"),
    ],
)
def test_fit_says_once_what_it_loses(column, kind, message):
    model = TorchRegressor(MLP, encode=TableEncoder(kinds=kind and {"x": kind}), max_epochs=1)
    with pytest.warns(UserWarning, match=f"column 'x'.*{message}") as warned:
        model.fit(table(column), np.arange(len(column)))
    assert len(warned) == 1


@pytest.mark.parametrize(
    ("at_fit", "later", "message"),
    [
        (["north", "south"], ["N", "S"], "No value of column 'x'.*'N', 'S'.*'north', 'south'"),
        (words("north", "south"), ["N"], "No value of column 'x'"),
        (words("north", "south"), ["N", "S", "north"], "Most of column 'x' of X is not known"),
        (words("north", "south"), [None] * 20, "Most of column 'x' of X is missing"),
        ([None, *AMOUNTS], ["?"] * 19 + ["1"], "Most of column 'x' of X is missing"),
        (AMOUNTS, ["12 kg"], "column 'x'.*had no unit in fit"),
        (AMOUNTS, ["yes"], "'yes' in column 'x'"),
        (FRACTIONS, ["0.5%", "0.6%"], "Percentages in column 'x'"),
        ([f"{share:.0%}" for share in FRACTIONS], FRACTIONS, "column 'x'.*taken to be in '%'"),
        (["19:12", "07:30"], [1912], "column 'x'.*taken to be in seconds"),
    ],
)
def test_prediction_says_what_it_loses(at_fit, later, message):
    encoder = fitted(at_fit)
    with pytest.warns(UserWarning, match=message):
        encoder.transform(table(later))


def test_what_is_to_be_expected_gives_no_warning():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "surname": [f"name {rank}" for rank in rng.zipf(1.4, 300)],
            "region": rng.choice(["north", "south"], 300),
            "rare": np.arange(300) == 7,
            "gaps": np.where(rng.random(300) < 0.7, np.nan, rng.normal(size=300)),
        }
    )
    X.loc[3, "region"] = "east"
    model = TorchRegressor(Net, max_epochs=1)
    cross_val_score(model, X, np.arange(300), cv=10, error_score="raise")
    row = X[:1].assign(surname="new", region=None, rare=None)
    assert np.isfinite(model.fit(X, np.arange(300)).predict(row)).all()


def test_a_row_of_totals():
    shops = pd.DataFrame({"shop": ["a", "b", "c", "Total"], "sales": [1.5, 2, 4, 7.5]})
    with pytest.warns(UserWarning, match="row of totals: in column 'sales'"):
        TableEncoder().fit(shops)
    TableEncoder().fit(shops.assign(sales=[1.5, 2, 4, 3]))


YEARS = pd.DataFrame({"age": AMOUNTS, 2022: FRACTIONS, 2023: MINUTES})


@pytest.mark.parametrize("module", [None, Net])
@pytest.mark.parametrize("columns", [["age", 2022, 2023], [2022, 2023]])
def test_columns_are_matched_by_name_however_it_is_spelt(module, columns):
    X = YEARS[columns]
    model = TorchRegressor(module, max_epochs=1).fit(X, AMOUNTS)
    for spell in (str, lambda title: f" {title}".upper()):
        later = X[columns[-1:] + columns[:-1]].rename(columns=spell)
        np.testing.assert_array_equal(model.predict(later), model.predict(X))
    with pytest.raises(ValueError, match="Missing: 2022.*Unseen at fit time: '2024'"):
        model.predict(X.rename(columns={2022: "2024"}).rename(columns=str))


def test_years_that_are_all_new_are_not_matched_in_silence():
    encoder = TableEncoder().fit(YEARS[[2022, 2023]])
    with pytest.warns(UserWarning, match="'2024', '2025'.*2022, 2023.*by position"):
        encoder.transform(YEARS[[2022, 2023]].set_axis(["2024", "2025"], axis=1))


def test_one_column_does_not_stand_for_two():
    encoder = TableEncoder().fit(pd.DataFrame({"ab": AMOUNTS, "AB": MINUTES}))
    for title in ("ab", "Ab"):
        with pytest.raises(ValueError, match="Missing: .*'AB'"):
            encoder.transform(pd.DataFrame({title: AMOUNTS}))


MIXED = pd.DataFrame(
    {
        "amount": np.where(FLAGS, AMOUNTS, np.nan),
        "paid": FLAGS,
        "region": pd.Series(words("north", "south")).mask(MINUTES < 100),
        "size": pd.Categorical(MINUTES % 3),
        "count": pd.array(MINUTES, "Int64"),
        "day": pd.to_datetime(MINUTES, unit="D", utc=True),
        "wait": pd.to_timedelta(MINUTES, "min"),
    }
)


def test_columns_that_the_model_does_not_get_may_be_absent():
    X = MIXED.assign(id=np.arange(60), note="as given", version=2)[
        ["id", *MIXED, "note", "version"]
    ]
    with pytest.warns(UserWarning, match="does not get column 'id' of X: a row id"):
        TableEncoder().fit(X)
    model = TorchRegressor(encode=TableEncoder(kinds={"id": "ignore"}), max_epochs=1)
    np.testing.assert_array_equal(model.fit(X, AMOUNTS).predict(MIXED), model.predict(X))
    np.testing.assert_array_equal(model.encoder_.transform(MIXED), model.encoder_.transform(X))
    with pytest.raises(ValueError, match="Missing: 'paid'\\.$"):
        model.predict(MIXED.drop(columns="paid"))


@pytest.mark.parametrize(("module", "X"), [(None, MIXED), (Net, YEARS)])
def test_records_are_read_as_the_frame(module, X):
    model = TorchRegressor(module, max_epochs=1).fit(X, AMOUNTS)
    for rows in (X, X[:1]):
        np.testing.assert_array_equal(model.predict(rows.to_dict("records")), model.predict(rows))


def test_any_number_of_rows_is_encoded_alike():
    encoder = TableEncoder().fit(MIXED)
    whole = encoder.transform(MIXED)
    for size in (1, 16, 17):
        pieces = [encoder.transform(MIXED[i : i + size]) for i in range(0, 60, size)]
        np.testing.assert_array_equal(np.vstack(pieces), whole)


def test_columns_come_out_of_a_frame_alike_without_pandas_private_method():
    private, public = frames.column_arrays(MIXED), frames._public_column_arrays(MIXED)
    for first, second in zip(private, public, strict=True):
        assert type(first) is type(second)
        pd.testing.assert_series_equal(pd.Series(first), pd.Series(second))


def test_text_is_parsed_once_in_a_fit():
    class Counted(str):
        n_read = 0

        def __str__(self):
            Counted.n_read += 1
            return super().__str__()

    X = table(pd.Series([Counted(amount) for amount in AMOUNTS], dtype=object))
    TorchRegressor(max_epochs=1).fit(X, AMOUNTS)
    assert Counted.n_read == len(set(AMOUNTS))


@pytest.mark.parametrize("twin", ["yes ", "Yes"])
def test_labels_that_differ_only_in_spelling(twin):
    y = np.array(["yes", "no", twin] * 20)
    for labels in (y, pd.Series(y, dtype="category"), {"first": FLAGS, "second": y}):
        with pytest.warns(UserWarning, match=f"'yes', {twin!r}, which count as different classes"):
            TorchClassifier(max_epochs=1).fit(MIXED, labels)
    assert len(TorchClassifier(max_epochs=1).fit(MIXED, ["a", "A"] * 30).classes_) == 2


def test_targets_with_a_unit():
    model = TorchRegressor(max_epochs=1).fit(MIXED, -AMOUNTS)
    for form in ("({})", "-{} kg"):
        assert model.score(MIXED, list(map(form.format, AMOUNTS))) == model.score(MIXED, -AMOUNTS)
    with pytest.raises(ValueError, match="1 kg"):
        model.fit(MIXED, ["1 kg", "2 lb"] * 30)


@pytest.mark.parametrize("encode", [5, "yes", None])
def test_an_unknown_encode_is_refused(encode):
    with pytest.raises(ValueError, match="encode must be one of"):
        TorchClassifier(Net, encode=encode).fit(*blobs())
