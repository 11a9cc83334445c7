import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from skestim import TokenEncoder

TEXTS = ["The cat's hat, the end", None, "the END"]


def ids(encoder, X):
    return [row.tolist() for row in encoder.transform(X)]


@pytest.mark.parametrize(
    "container", [list, pd.Series, pl.Series, pa.array, lambda texts: pd.DataFrame({"text": texts})]
)
def test_ids_go_by_frequency(container):
    encoder = TokenEncoder().fit(container(TEXTS))
    assert list(encoder.vocabulary_) == ["the", "end", ",", "cat's", "hat"]
    assert ids(encoder, container(TEXTS)) == [[2, 5, 6, 4, 2, 3], [], [2, 3]]


def test_a_list_of_tokens_keeps_its_length():
    assert ids(TokenEncoder().fit([["New York", "!"]]), [["new york", "", "?"]]) == [[3, 1, 1]]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"min_count": 2}, [2, 1, 1, 1, 2, 3]),
        ({"max_tokens": 3}, [2, 1, 1, 1, 2, 1]),
        ({"max_length": 2}, [2, 3]),
        ({"tokenizer": str.split, "lowercase": False}, [4, 5, 7, 2, 6]),
    ],
)
def test_options(options, expected):
    assert ids(TokenEncoder(**options).fit(TEXTS), TEXTS)[0] == expected


@pytest.mark.parametrize(
    ("X", "message"),
    [
        ("one text", "single text"),
        (["a", 3], "Row 1"),
        (pd.DataFrame({"a": ["x"], "b": ["y"]}), "one column"),
    ],
)
def test_bad_input(X, message):
    with pytest.raises(ValueError, match=message):
        TokenEncoder().fit(X)
