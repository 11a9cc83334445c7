"""Tables as people load them give what the cleaned table gives."""

import datetime
import io

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.pipeline import make_pipeline

from skestim import TableEncoder, TorchClassifier, TorchRegressor
from tests.support import Net

N = 60
RNG = np.random.default_rng(0)
HOLES = np.arange(N) % 7 == 3
NUMBERS = pd.Series(RNG.integers(1, 4_000_000, N) / 2).mask(HOLES)
WHOLE = pd.Series(RNG.integers(-5, 50, N)).mask(HOLES)
FLAGS = pd.Series(RNG.integers(2, size=N)).mask(HOLES)
KINDS = pd.Series(RNG.choice(["new york", "oslo", "rome"], N)).mask(HOLES)
DAYS = pd.Series(pd.Timestamp("2021-03-01") + pd.to_timedelta(RNG.integers(900, size=N), "D")).mask(
    HOLES
)
TIMES = DAYS + pd.to_timedelta(RNG.integers(24 * 60, size=N), "min")
IN_UTC = TIMES.dt.tz_localize("UTC")


def text(column, spell=str, missing="?"):
    return pd.Series(
        [missing if pd.isna(value) else spell(value) for value in column], dtype=object
    )


def dates(column, form):
    return text(column, lambda value: value.strftime(form))


SAME = {
    **{
        f"missing as {mark!r}": (NUMBERS, text(NUMBERS, missing=mark))
        for mark in ("", " ", " ?", "n/a", "N/A", "-", None)
    },
    "padded numbers": (NUMBERS, text(NUMBERS, " {} ".format)),
    "thousands": (NUMBERS, text(NUMBERS, "{:,}".format)),
    "currency": (NUMBERS, text(NUMBERS, "${:,.2f}".format)),
    "percent": (WHOLE, text(WHOLE, "{:.0f} %".format)),
    "brackets": (WHOLE, text(WHOLE, lambda v: f"({-v:.0f})" if v < 0 else f"{v:.0f}")),
    "a ledger": (WHOLE, text(WHOLE, lambda v: f"${-v:.2f}-" if v < 0 else f"${v:.2f}")),
    "brackets with a currency": (-NUMBERS, text(NUMBERS, "(\u20b9{:,.2f})".format)),
    "durations as text": (TIMES - DAYS.min(), text(TIMES - DAYS.min())),
    "scientific": (NUMBERS, text(NUMBERS, "{:.10E}".format)),
    "objects": (WHOLE, text(WHOLE, int, None)),
    "numbers among text": (WHOLE, text(WHOLE, int)),
    "nullable": (WHOLE, WHOLE.astype("Int64")),
    "arrow numbers": (WHOLE, WHOLE.astype("int32[pyarrow]")),
    "decimals": (
        NUMBERS,
        NUMBERS.astype("double[pyarrow]").astype(pd.ArrowDtype(pa.decimal128(12, 1))),
    ),
    "durations": (WHOLE, pd.to_timedelta(WHOLE, unit="s")),
    "nullable booleans": (FLAGS, FLAGS.astype("boolean")),
    "booleans as objects": (FLAGS, text(FLAGS, bool, None)),
    "booleans as text": (FLAGS, text(FLAGS, lambda value: str(bool(value)).upper())),
    "case and padding": (KINDS, text(KINDS, lambda v: RNG.choice([v.title(), f" {v.upper()}  "]))),
    "wide letters": (KINDS, text(KINDS, lambda value: value.replace("o", "\uff4f"))),
    "bytes": (KINDS, text(KINDS, str.encode)),
    "categorical": (
        KINDS,
        KINDS.astype(pd.CategoricalDtype(["rome", "unused", "oslo", "new york"])),
    ),
    "arrow text": (KINDS, KINDS.astype(pd.ArrowDtype(pa.string()))),
    **{
        form: (DAYS, dates(DAYS, form))
        for form in (
            "%Y-%m-%d",
            "%Y/%m/%d",
            "%d/%m/%Y",
            "%m/%d/%y",
            "%d.%m.%Y",
            "%d %b %Y",
            "%B %d, %Y",
            "%d-%b-%y",
            "%d%b%Y",
            "%y-%m-%d",
            "%d-%m-%y",
            "%d.%m.%y",
            "%Y%m%dT%H%M%S",
        )
    },
    **{form: (TIMES, dates(TIMES, form)) for form in ("%Y-%m-%dT%H:%M:%SZ", "%m/%d/%Y %I:%M %p")},
    "date objects": (DAYS, text(DAYS, datetime.datetime.date, None)),
    "arrow dates": (DAYS, DAYS.astype("date32[pyarrow]")),
    "periods": (DAYS, DAYS.dt.to_period("D")),
    "seconds": (TIMES, TIMES.astype("datetime64[s]")),
}


@pytest.mark.parametrize("case", SAME)
def test_a_messy_column_is_read_as_the_clean_one(case):
    clean, messy = (pd.DataFrame({"x": column}) for column in SAME[case])
    expected = TableEncoder().fit_transform(clean)
    assert len(np.unique(expected, axis=0)) > 2
    for fitted_on, given in [(messy, messy), (clean, messy), (messy, clean)]:
        np.testing.assert_array_equal(TableEncoder().fit(fitted_on).transform(given), expected)


TABLE = pd.DataFrame(
    {
        "n": NUMBERS,
        "flag": FLAGS.astype("boolean"),
        "kind": KINDS.astype("category"),
        "day": DAYS,
        "time": IN_UTC.dt.tz_convert("Asia/Tokyo"),
    }
)


@pytest.mark.parametrize(
    "convert",
    [
        pl.from_pandas,
        pa.Table.from_pandas,
        lambda table: pd.read_csv(io.StringIO(table.to_csv(index=False))),
        lambda table: pd.read_csv(io.StringIO(table.to_csv(index=False)), dtype_backend="pyarrow"),
        lambda table: table.astype(str),
    ],
)
def test_any_kind_of_table_gives_the_same_model(convert):
    y = KINDS.fillna("none")
    expected = TorchClassifier(max_epochs=2, random_state=0).fit(TABLE, y).predict_proba(TABLE)
    model = TorchClassifier(max_epochs=2, random_state=0).fit(convert(TABLE), y)
    np.testing.assert_array_equal(model.predict_proba(convert(TABLE)), expected)


def test_rows_are_encoded_one_by_one_as_together():
    table = TABLE.assign(day=dates(DAYS, "%d/%m/%Y"), n=text(NUMBERS))
    encoder = TableEncoder().fit(table)
    rows = [pd.read_csv(io.StringIO(table[i : i + 1].to_csv(index=False))) for i in range(15)]
    np.testing.assert_array_equal(
        np.vstack(list(map(encoder.transform, rows))), encoder.transform(table)[:15]
    )


def test_values_worked_out_on_paper():
    table = pd.DataFrame({"x": [0, 1, 2, 3, 10, None], "kind": [*"aabbb", None]})
    encoder = TableEncoder().fit(table)
    assert encoder.get_feature_names_out().tolist() == [
        "x",
        "x is missing",
        "kind is missing",
        "kind=a",
        "kind=b",
    ]
    # The median is 2 and the quartiles are 1 and 3, so 10 scales to 4 and is clipped to 4 / (5/3).
    np.testing.assert_allclose(encoder.transform(table)[4:], [[2.4, 0, 0, 0, 1], [0, 1, 1, 0, 0]])


@pytest.mark.parametrize("module", [None, Net])
def test_what_training_did_not_see_gives_a_finite_prediction(module):
    model = TorchRegressor(module, max_epochs=2).fit(TABLE.dropna(), np.arange(N)[~HOLES])
    with pytest.warns(UserWarning, match="No value of column 'kind'"):
        assert np.isfinite(model.predict(TABLE.assign(kind="paris", n=[1e300, None] * 30))).all()


def test_categories_are_matched_by_value_across_dtypes():
    encoder = TableEncoder(kinds={"zip": "category"}).fit(pd.DataFrame({"zip": [2134, 90210] * 2}))
    for column in (
        ["02134", "90210 "],
        [2134.0, 90210.0],
        pd.Categorical([2134, 90210], [90210, 2134]),
    ):
        assert encoder.transform(pd.DataFrame({"zip": column})).tolist() == [[1, 0], [0, 1]]


def test_times_without_a_zone_are_in_the_zone_of_the_fit():
    local = pd.DataFrame({"x": IN_UTC.dt.tz_convert("Asia/Tokyo")})
    encoder, wall = TableEncoder().fit(local), local["x"].dt.tz_localize(None)
    for column in (wall, text(wall)):
        np.testing.assert_array_equal(
            encoder.transform(pd.DataFrame({"x": column})), encoder.transform(local)
        )


def test_the_report_says_how_each_column_was_read():
    table = TABLE.assign(
        n=text(NUMBERS),
        day=dates(DAYS, "%d/%m/%Y"),
        empty=None,
        same="a",
        one=1.0,
        customerID=np.arange(N),
        name=[f"n{i}" for i in range(N)],
        year=np.arange(N),
        zip=[10, 20] * 30,
    )
    encoder = TableEncoder(kinds={"zip": "category", "flag": "ignore"})
    with pytest.warns(UserWarning, match="does not get column '(customerID|name)'") as warned:
        model = TorchClassifier(encode=encoder, max_epochs=1).fit(table, [0, 1] * 30)
    assert len(warned) == 2
    report = model.encoder_.report_
    assert report["kind"].to_dict() == {
        "n": "number",
        "kind": "category",
        "day": "date",
        "time": "date",
        "year": "number",
        "zip": "category",
        **dict.fromkeys(["flag", "empty", "same", "one", "customerID", "name"], "ignore"),
    }
    assert report.loc[["n", "day", "customerID"], "note"].tolist() == [
        "read from text",
        "day first",
        "a row id",
    ]
    assert not hasattr(encoder, "report_")


@pytest.mark.parametrize(
    ("column", "message", "options", "clean"),
    [
        (
            ["01/02/2024", "03/04/2024"],
            "order of day and month",
            {"dayfirst": True},
            ["2024-02-01", "2024-04-03"],
        ),
        (["1,5", "2,25", "3"], "decimal commas", {"decimal": ","}, [1.5, 2.25, 3]),
        (["1.234,5", "2,25", "3"], "decimal commas", {"decimal": ","}, [1234.5, 2.25, 3]),
        (["1,500", "2,250", "3"], "decimals or thousands", {"decimal": "."}, [1500, 2250, 3]),
        (["1,2", "2,3"], "decimal commas", {"kinds": {"x": "category"}}, ["a", "b"]),
    ],
)
def test_ambiguous_columns_are_named_and_can_be_settled(column, message, options, clean):
    with pytest.raises(ValueError, match=f"column 'x' of X.*{message}"):
        TorchRegressor().fit(pd.DataFrame({"x": column}), np.arange(len(column)))
    np.testing.assert_array_equal(
        TableEncoder(**options).fit_transform(pd.DataFrame({"x": column})),
        TableEncoder().fit_transform(pd.DataFrame({"x": clean})),
    )


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pd.DataFrame({"x": ["13/02/2024", "02/13/2024"]}), "'x'.*mix both orders"),
        (pd.read_csv(io.StringIO("a;b\n1;x\n2;y")), "'a;b'.*semicolons.*sep=';'"),
        (pd.read_csv(io.StringIO("a\tb\n1\tx\n2\ty")), "tabs"),
        (pd.read_csv(io.StringIO("a;b;c\n1,5;x;2\n2,5;y;3")), "semicolons"),
        (pd.read_csv(io.StringIO("a;b\nx;1,5\ny;2,5")), "semicolons"),
        (pd.DataFrame([[1, 2], [3, 4]], columns=["a", "a"]), "duplicate column names: 'a'"),
        (pd.DataFrame({"x": [1, np.inf]}), "infinity in column 'x'"),
        (pd.DataFrame({"x": [[1], [2, 3]]}), "column 'x'.*is a list"),
    ],
)
def test_tables_that_are_refused(table, message):
    with pytest.raises((TypeError, ValueError), match=message):
        TorchRegressor().fit(table, [0, 1])


def test_stray_text_among_numbers():
    table = pd.DataFrame({"x": text(NUMBERS, missing="pending")})
    with pytest.warns(UserWarning, match="'pending' in column 'x' of X cannot be read as a number"):
        result = TableEncoder().fit_transform(table)
    np.testing.assert_array_equal(result, TableEncoder().fit_transform(NUMBERS.to_frame()))
    encoder = TableEncoder(kinds={"x": "number"}).fit(table)
    np.testing.assert_array_equal(encoder.transform(table), result)
    for wrong, message in [(["a", "b", "c"], "not numbers"), (["1", "2", "3,5"], "decimal commas")]:
        with pytest.raises(ValueError, match=f"column 'x'.*{message}"):
            TableEncoder().fit(NUMBERS.to_frame("x")).transform(pd.DataFrame({"x": wrong}))


def test_many_levels_give_few_columns():
    names = pd.Series(np.arange(200_000) // 2).map("user {}".format)
    with pytest.warns(UserWarning, match="most rows, column 'user'.*max_categories"):
        encoder = TableEncoder().fit(names.to_frame("user"))
    assert encoder.transform(names[:4].to_frame("user")).shape == (4, 100)


@pytest.mark.filterwarnings("ignore:The model does not get column")
@pytest.mark.parametrize("column", [np.arange(400), [f"row {i}" for i in range(400)]])
@pytest.mark.parametrize("name", ["id", "instant"])
def test_row_ids_are_not_memorised(column, name):
    table, noise = pd.DataFrame({name: column}), np.random.default_rng(0).normal(size=400)
    assert TorchRegressor(random_state=0).fit(table, noise).score(table, noise) < 0.1


def test_as_a_step_of_a_pipeline():
    pipeline = make_pipeline(TableEncoder(), TorchClassifier(Net, random_state=0)).set_output(
        transform="pandas"
    )
    assert pipeline.fit(TABLE, KINDS == "oslo").score(TABLE, KINDS == "oslo") == 1
    assert "kind=oslo" in pipeline[-1].feature_names_in_


def test_text_in_y():
    clean = np.arange(N) / 2
    first, second = (
        TorchRegressor(max_epochs=1, random_state=0).fit(TABLE, y)
        for y in (clean, text(clean, " {}".format))
    )
    assert first.score(TABLE, clean) == second.score(TABLE, text(clean))
    with pytest.raises(ValueError, match="NaN in y"):
        first.fit(TABLE, text(NUMBERS))
    with pytest.warns(UserWarning, match=r"'\?', which counts as a class"):
        TorchClassifier(max_epochs=1).fit(TABLE, text(KINDS))


def test_a_large_array_is_encoded_batch_by_batch_to_the_same_values(tmp_path):
    X = np.random.default_rng(0).integers(256, size=(20_000, 900), dtype=np.uint8)
    settings = {"encode": True, "model_dir": tmp_path, "early_stopping": False, "random_state": 0}
    lazy, whole = (
        TorchRegressor(Net, **settings).fit(data, X[:, 0], steps=3) for data in (X, pd.DataFrame(X))
    )
    np.testing.assert_array_equal(lazy.predict(X), whole.predict(pd.DataFrame(X)))


def test_one_row_with_a_stray_is_predicted_with_a_warning():
    encoder = TableEncoder().fit(NUMBERS.to_frame("x"))
    with pytest.warns(UserWarning, match="'pending'"):
        assert encoder.transform(pd.DataFrame({"x": ["pending"]})).tolist() == [[0, 1]]


def test_every_new_year_is_the_same_day_of_the_year():
    encoder = TableEncoder().fit(DAYS.to_frame("x"))
    result = encoder.transform(pd.DataFrame({"x": [f"{year}-01-01" for year in range(2020, 2028)]}))
    assert len(set(result[:, list(encoder.get_feature_names_out()).index("x day of year")])) == 1


def test_fractions_as_categories_and_among_decimal_commas():
    encoder = TableEncoder(kinds={"x": "category"}).fit(pd.DataFrame({"x": [0.1, 7.5]}))
    for column in (np.float32([0.1, 7.5]), [".10", "7.50"]):
        assert encoder.transform(pd.DataFrame({"x": column})).tolist() == [[1, 0], [0, 1]]
    np.testing.assert_array_equal(
        TableEncoder(decimal=",").fit_transform(pd.DataFrame({"x": ["1,5", 1.234, "9"]})),
        TableEncoder().fit_transform(pd.DataFrame({"x": [1.5, 1.234, 9]})),
    )


def test_rows_of_another_shape_are_not_cut_to_fit():
    model = TorchClassifier(max_epochs=1).fit(np.eye(4).reshape(4, 2, 2), [0, 1] * 2)
    with pytest.raises(ValueError, match=r"shape \(2, 2\)"):
        model.predict(np.ones((1, 3, 3)))
