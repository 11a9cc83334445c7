"""`TableEncoder`, and the `Encoding` through which other packages use a fitted one."""

from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.utils.validation import check_is_fitted

from skestim.checks import check_choice, check_count, listing
from skestim.inputs.examples import Examples
from skestim.inputs.parts import Dense
from skestim.inputs.reading import read_table
from skestim.inputs.schema import Dates, Encoded, Ids
from skestim.storage import Stored
from skestim.tables.blocks import Block, Numbers, OneHot, Places, fit_numbers, scan
from skestim.tables.columns import Category, Column, Number
from skestim.tables.kinds import KINDS, KindInference
from skestim.tables.layout import Layout
from skestim.tables.numbers import exceeds_float64, integer_dtype
from skestim.tables.open_ended import OpenEnded, OpenEndedBlock
from skestim.tables.table import Table, check_columns_were_split, check_totals

_LARGE = 1 << 24


class TableEncoder(Stored, TransformerMixin, BaseEstimator):
    """Turn a table, as it was loaded, into a matrix that a network can learn from.

    Numbers are scaled robustly, also where they are held as text among blanks, ``?`` or ``n/a``.
    A missing number becomes the median, and is flagged. Dates, also as text, become their time,
    day of the year, day of the week and time of day. Categories are matched by value, whatever
    their case, padding or dtype, and are one-hot encoded. Empty and constant columns are left out,
    and so are row ids and free text, with a warning. `report_` shows how each column was read.

    The result has the numbers first, then the flags, then the categories. The encoder of a default
    model adds ids of levels and of repeated numbers, and features of text. A level that under ten
    rows have, in a column of over twelve, is kept as a hash, and is named like ``email=#3``.

    Parameters
    ----------
    kinds : dict, optional
        ``"number"``, ``"category"``, ``"date"``, ``"text"`` or ``"ignore"`` for the columns whose
        kind should not be inferred. In a column that is named here, what cannot be read counts as
        missing.
    max_categories : int, default=100
        The most frequent levels that are kept of each column. Other levels, and those first seen
        later, are all zeros. The default model tells the other levels apart by their ids.
    dayfirst : bool, optional
        Whether 01/02/2024 is in February. By default the values must show it. With `False`,
        20-01-18 is in 2020.
    decimal : {".", ","}, optional
        The decimal mark of numbers held as text. By default a comma that could be one is an error.
    keep_constant : bool, default=False
        Keep columns that are constant in the rows of `fit`, for when later rows will vary.
    dtype : numpy dtype, default=numpy.float32

    Attributes
    ----------
    report_ : pandas.DataFrame
        A row for each column: the ``kind`` that it is read as, and a ``note``.
    n_features_in_ : int
    feature_names_in_ : ndarray of str

    Examples
    --------
    >>> import pandas as pd
    >>> from skestim import TableEncoder
    >>> table = pd.DataFrame({"age": ["31", "?", "45"], "city": ["Oslo", " oslo", "Rome"]})
    >>> TableEncoder().fit(table).get_feature_names_out().tolist()
    ['age', 'age is missing', 'city=oslo', 'city=rome']
    """

    _unsaved = ("_encoding",)

    def __init__(
        self,
        *,
        kinds: dict[Any, str] | None = None,
        max_categories: int = 100,
        dayfirst: bool | None = None,
        decimal: str | None = None,
        keep_constant: bool = False,
        dtype: Any = np.float32,
    ) -> None:
        self.kinds = kinds
        self.max_categories = max_categories
        self.dayfirst = dayfirst
        self.decimal = decimal
        self.keep_constant = keep_constant
        self.dtype = dtype

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Learn how to read and scale each column.

        Parameters
        ----------
        X : frame or array of shape (n_rows, n_columns)
        y : ignored
        sample_weight : array of shape (n_rows,), optional
            Rows of weight zero take no part.

        Returns
        -------
        self
        """
        table = _table(X)
        examples = Examples.read(table, sample_weight=sample_weight)
        examples.check_some_weight()
        if examples.weights is not None and examples.weights.shape:
            raise ValueError("sample_weight must have one value per row.")
        return self._fit(table, examples.row_weights())

    def fit_transform(self, X: Any, y: Any = None, **fit_params: Any) -> np.ndarray:
        """Fit, and encode the same table without parsing it again."""
        table = _table(X)
        return np.asarray(self.fit(table, y, **fit_params)._encoding.encode(table).values)

    def transform(self, X: Any) -> np.ndarray:
        """Encode a table with the same columns. Named ones may come in any order.

        Named columns that the result does not depend on may be absent.

        Parameters
        ----------
        X : frame or array of shape (n_rows, n_columns)

        Returns
        -------
        ndarray of shape (n_rows, n_features_out)
        """
        check_is_fitted(self)
        table = _table(X)
        places = self._layout.places(table, type(self).__name__, self._encoding.unused)
        return np.asarray(self._encoding.encode(table, places).values)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the names of the result's columns."""
        check_is_fitted(self)
        names = self._encoding.names(self._layout.feature_names(input_features))
        return np.array(names or ["nothing"], dtype=object)

    @property
    def report_(self) -> pd.DataFrame:
        rows = [(column.kind, column.describe()) for column in self._columns]
        for index, column in enumerate(self._columns):
            if column.numbers and index in self._encoding.unused:
                rows[index] = ("ignore", "constant or empty")
            elif column.numbers and not self._encoding.numbers.has_values(index):
                rows[index] = (column.kind, "only whether it is missing")
        return pd.DataFrame(rows, index=self._layout.columns, columns=["kind", "note"])

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.categorical = True
        tags.transformer_tags.preserves_dtype = [np.dtype(self.dtype).name]
        return tags

    def _fit(
        self,
        table: Table,
        weights: np.ndarray | None,
        *,
        with_ids: bool = False,
        is_earlier: bool = False,
    ) -> Self:
        rows = slice(None) if weights is None or weights.all() else np.flatnonzero(weights)
        layout = Layout.of(table)
        columns = self._choose_columns(table, rows, self._inference(with_ids, is_earlier))
        seen = scan(table, columns, weights, keep=True)
        options = {"keep_constant": self.keep_constant, "is_earlier": is_earlier}
        self._learn(columns, *fit_numbers(table, columns, seen, with_ids=with_ids, **options))
        self._layout, self._constants = layout, seen.constants(self._varying)
        layout.annotate(self)
        return self

    def _learn(self, columns: list[Column], *numbers: Any) -> None:
        """Keep the columns, and the other arguments of `Numbers`."""
        self._columns = columns
        self._varying, self._flagged, self._scaling, self._missing_shares, self._repeated = numbers
        self._encoding = self._make_encoding()  # Now, so that `transform` changes nothing.

    def _inference(self, with_ids: bool, is_earlier: bool = False) -> KindInference:
        return KindInference(
            check_count("max_categories", self.max_categories),
            check_choice("dayfirst", self.dayfirst, [None, True, False]),
            check_choice("decimal", self.decimal, [None, ".", ","]),
            self.keep_constant,
            with_ids,
            is_earlier,
        )

    def _choose_columns(
        self, table: Table, rows: np.ndarray | slice, inference: KindInference
    ) -> list[Column]:
        # Integers that are too long for a float must be looked at column by column.
        has_int64 = table.is_matrix and table.values.dtype in (np.int64, np.uint64)
        if table.is_matrix and not self.kinds and not (has_int64 and exceeds_float64(table.values)):
            dtype = integer_dtype(table.values[:1])
            return [Number(self.decimal or ".", unit="", dtype=dtype)] * table.row_size
        titles, kinds = [raw.title for raw in table.raw], self.kinds or {}
        if unknown := [name for name in kinds if name not in titles]:
            raise ValueError(
                f"kinds names {listing(unknown)}, but the columns are {listing(titles, 20)}."
            )
        for name, kind in kinds.items():
            check_choice(f"kinds[{name!r}]", kind, KINDS)
        if not kinds:
            check_columns_were_split(table.as_frame(), table.name)
        check_totals(table)
        columns = []
        for raw in table.raw:
            column = inference.choose(raw, rows, kinds.get(raw.title))
            columns.append(column)
            raw.read(column, keep=True)  # At once, so that only one column's texts are held.
        return columns

    @cached_property
    def _encoding(self) -> "Encoding":
        return self._make_encoding()  # It is not stored, so a loaded encoder makes it again.

    def _make_encoding(self) -> "Encoding":
        numbers = Numbers(
            self._columns,
            self._varying,
            self._flagged,
            self._scaling,
            self._missing_shares,
            self._repeated,
        )
        return Encoding(self._columns, numbers, self.dtype)


def fitted_copy(
    encoder: TableEncoder, table: Table, weights: np.ndarray | None, **design: bool
) -> TableEncoder:
    """Fit a clone of `encoder`. `with_ids` and `is_earlier` are as for `KindInference`."""
    copy: TableEncoder = clone(encoder)
    return copy._fit(table, weights, **design)


def encoding_of(encoder: TableEncoder) -> "Encoding":
    """Return what a fitted encoder has learnt."""
    return encoder._encoding


class Encoding:
    """How the *columns* of a table become the *features* of a matrix.

    Attributes
    ----------
    columns : list of Column
        How each column is read.
    numbers : Numbers
        The first block of features, which may be empty.
    one_hot : OneHot
        The second block, which may be empty too.
    blocks : list of Block
        The blocks that have features, from left to right.
    width : int
        The number of features. If that is 0, `encode` gives one column of zeros.
    ids : tuple of Ids
        The features that are ids, for an embedding to look up.
    dates : dict of Dates
        By column, the features that are made of dates.
    unused : set of int
        The columns that no feature depends on.
    """

    def __init__(self, columns: list[Column], numbers: Numbers, dtype: Any) -> None:
        self.columns, self.numbers, self._dtype = columns, numbers, dtype
        self.one_hot = OneHot(columns)
        self.dates: dict[int, Dates] = numbers.dates()
        blocks: list[Block] = [numbers, self.one_hot, OpenEndedBlock(columns)]
        self.blocks = [block for block in blocks if block.width]
        self.width = 0
        self.ids: tuple[Ids, ...] = ()
        self.unused = set(range(len(columns)))
        for block in self.blocks:
            self.ids += tuple(block.groups(self.width))
            self.width += block.width
            self.unused.difference_update(block.sources)

    @cached_property
    def described(self) -> dict[str, Any]:
        """What a module's `Schema` says of the features."""
        # A network on an encoder from before format 3 knows dates only as numbers.
        dates = [x for i, x in self.dates.items() if getattr(self.columns[i], "is_local", False)]
        return {"knots": self.numbers.scaling.knots, "ids": self.ids, "dates": tuple(dates)}

    def names(self, titles: list[str]) -> list[str]:
        """Name each feature, given the names of all columns."""
        return [name for block in self.blocks for name in block.names(titles)]

    def origins(self) -> np.ndarray:
        """Return the column that each feature is made from."""
        return np.concatenate([block.origins() for block in self.blocks] or [np.zeros(1, int)])

    def levels(self) -> list[tuple[Category, np.ndarray, np.ndarray]]:
        """Return each category with its features, and those of them that an unknown level lacks."""
        found, origins = [], self.origins()
        for index, column in enumerate(self.columns):
            if isinstance(column, Category):
                found.append((column, features := np.flatnonzero(origins == index), features))
            elif isinstance(column, OpenEnded) and column.category.levels:
                features = np.flatnonzero(origins == index)
                found.append((column.category, features, features[: column.n_level_features]))
        return found

    def summary(self) -> list[Any]:
        """Return what tells apart two tables whose features are the same."""
        return [self.columns, self.numbers.scaling.centre, self.numbers.scaling.scale]

    def encode(
        self, table: Table, places: Places | None = None, *, lazily: bool = False
    ) -> Encoded:
        """Encode a table; `lazily`, a large array only as its rows are asked for."""
        described = self.described
        if lazily and table.is_matrix and table.values.size > _LARGE:
            return Encoded(table.name, _EncodedOnDemand(self, table), **described)
        result, start = np.zeros((len(table), max(self.width, 1)), self._dtype), 0
        for block in self.blocks:
            out = result[:, start : start + block.width]
            block.write(out, table, places or range(len(self.columns)))
            start += block.width
        return Encoded(table.name, result, **described)


class _EncodedOnDemand:
    """Stands in for an encoded array, so that a large or memory-mapped one is never held twice."""

    def __init__(self, encoding: Encoding, table: Table) -> None:
        self._encoding, self._table = encoding, table
        first = self[:1]
        self.shape, self.dtype = (len(table), first.shape[1]), first.dtype
        self.nbytes = len(table) * first.nbytes

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> np.ndarray:
        batch = Table(self._table.name, self._table.values[rows], is_batch=True)
        return np.asarray(self._encoding.encode(batch).values)


def _table(X: Any) -> Table:
    if sparse.issparse(X):
        raise TypeError("TableEncoder takes dense tables, and X is sparse.")
    table = read_table(X, "X")
    Layout.check_matrix(table)
    if not isinstance(table, Dense) or len(table.shape) != 1:
        raise ValueError(f"TableEncoder takes a table, and each row of X has shape {table.shape}.")
    return Table.of(table)
