"""`TableEncoder`."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from skestim.checks import check_choice, check_count, listing
from skestim.compat.layout import Layout, on_host
from skestim.compat.tables.columns import DATE_PARTS, Category, Column, Date, Ignored, Number
from skestim.compat.tables.kinds import KINDS, Reading, check_columns_were_split
from skestim.compat.tables.scaling import Scaling
from skestim.inputs.examples import Examples
from skestim.inputs.frames import is_numeric
from skestim.inputs.parts import Dense
from skestim.inputs.reading import read_table
from skestim.inputs.schema import Encoded
from skestim.storage import Stored

_BLOCK_VALUES = 1 << 18
_LARGE = 1 << 24
# Quantiles are taken from a sample of about this many values, but of no fewer rows than this.
_SAMPLE_VALUES, _SAMPLE_ROWS = 1 << 20, 1000


class TableEncoder(Stored, TransformerMixin, BaseEstimator):
    """Turn a table, as it was loaded, into a matrix that a network can learn from.

    Numbers are scaled robustly, also where they are held as text among blanks, ``?`` or ``n/a``.
    A missing number becomes the median, and is flagged. Dates, also as text, become their time,
    day of the year, day of the week and time of day. Categories are matched by value, whatever
    their case, padding or dtype, and are one-hot encoded. Empty and constant columns and row ids
    are left out. `report_` shows how each column was read.

    The result has the numbers first, then the flags, then the categories.

    Parameters
    ----------
    kinds : dict, optional
        ``"number"``, ``"category"``, ``"date"`` or ``"ignore"`` for the columns whose kind should
        not be inferred. In a column that is named here, what cannot be read counts as missing.
    max_categories : int, default=100
        The most frequent levels that are kept of each column. Other levels, and those first seen
        later, are all zeros.
    dayfirst : bool, optional
        Whether 01/02/2024 is in February. By default the values must show it.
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
        table = _dense(X)
        examples = Examples.read(table, sample_weight=sample_weight)
        examples.check_some_weight()
        if examples.weights is not None and examples.weights.shape:
            raise ValueError("sample_weight must have one value per row.")
        return self._fit(table, examples.row_weights())

    def transform(self, X: Any) -> np.ndarray:
        """Encode a table with the same columns. Named ones may come in any order.

        Parameters
        ----------
        X : frame or array of shape (n_rows, n_columns)

        Returns
        -------
        ndarray of shape (n_rows, n_features_out)
        """
        check_is_fitted(self)
        return np.asarray(self._encode(self._layout.match(_dense(X), type(self).__name__)).values)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the names of the result's columns."""
        check_is_fitted(self)
        names = self._layout.feature_names(input_features)
        numbers = [
            f"{names[index]} {part}" if isinstance(column, Date) else names[index]
            for index, column in self._numeric(self._columns)
            for part in (DATE_PARTS if isinstance(column, Date) else [""])
        ]
        levels = [
            f"{names[index]} is missing" if level is None else f"{names[index]}={level}"
            for index, column in self._categorical()
            for level in column.levels
        ]
        flags = [f"{numbers[index]} is missing" for index in self._flagged]
        kept = [numbers[index] for index in self._varying]
        return np.array([*kept, *flags, *levels] or ["nothing"], dtype=object)

    @property
    def report_(self) -> pd.DataFrame:
        rows = [(column.kind, column.describe()) for column in self._columns]
        start = 0
        for index, column in self._numeric(self._columns):
            slots = range(start, start := start + _width(column))
            if not np.isin(slots, self._varying).any():
                note = "only whether it is missing" if slots[0] in self._flagged else None
                rows[index] = (column.kind, note) if note else ("ignore", "constant or empty")
        return pd.DataFrame(rows, index=self._layout.columns, columns=["kind", "note"])

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.categorical = True
        tags.transformer_tags.preserves_dtype = [np.dtype(self.dtype).name]
        return tags

    def _fit(self, table: Dense, weights: np.ndarray | None) -> Self:
        rows = np.arange(len(table)) if weights is None else np.flatnonzero(weights)
        layout = Layout.of(table)
        columns = self._choose_columns(table, rows)
        width = sum(_width(column) for _, column in self._numeric(columns))

        n_sampled = max(_SAMPLE_ROWS, _SAMPLE_VALUES // max(width, 1))
        counted, sampled = np.zeros(len(table), bool), np.zeros(len(table), bool)
        counted[rows] = True
        sampled[np.random.default_rng(0).permutation(rows)[:n_sampled]] = True
        low, high = np.full(width, np.nan), np.full(width, np.nan)
        missing, sample = np.zeros(width, bool), []
        for block, values in self._numbers(table, columns):
            sample.append(values[sampled[block]])
            values = values[counted[block]]
            low = np.fmin(low, np.fmin.reduce(values, axis=0, initial=np.nan))
            high = np.fmax(high, np.fmax.reduce(values, axis=0, initial=np.nan))
            missing |= np.isnan(values).any(axis=0)

        # A date's parts are all missing together, and need one flag.
        firsts = np.cumsum([0, *(_width(column) for _, column in self._numeric(columns))])[:-1]
        self._flagged = firsts[(missing & (self.keep_constant | ~np.isnan(low)))[firsts]]
        self._varying = np.flatnonzero((high > low) | self.keep_constant)
        self._scaling = Scaling.fit(
            np.concatenate(sample)[:, self._varying],
            np.ones(sampled.sum()) if weights is None else weights[sampled],
            low[self._varying],
            high[self._varying],
        )
        self._layout, self._columns = layout, columns
        layout.annotate(self)
        return self

    def _choose_columns(self, table: Dense, rows: np.ndarray) -> list[Column]:
        reading = Reading(
            check_count("max_categories", self.max_categories),
            check_choice("dayfirst", self.dayfirst, [None, True, False]),
            check_choice("decimal", self.decimal, [None, ".", ","]),
            self.keep_constant,
        )
        if table.frame is None and table.is_numeric and not self.kinds:
            return [Number(self.decimal or ".")] * table.row_size
        frame, kinds = _frame(table), self.kinds or {}
        if unknown := [name for name in kinds if name not in frame.columns]:
            raise ValueError(
                f"kinds names {listing(unknown)}, but the columns are {listing(frame.columns, 20)}."
            )
        if not kinds:
            check_columns_were_split(frame, table.name)
        return [
            reading.choose(
                column if len(rows) == len(frame) else column.iloc[rows],
                table.column_name(index),
                check_choice(f"kinds[{name!r}]", kinds[name], KINDS) if name in kinds else None,
            )
            for index, (name, column) in enumerate(frame.items())
        ]

    @staticmethod
    def _numeric(columns: list[Column]) -> list[tuple[int, Number | Date]]:
        return [
            (i, column) for i, column in enumerate(columns) if isinstance(column, Number | Date)
        ]

    def _categorical(self) -> list[tuple[int, Category]]:
        return [
            (i, column) for i, column in enumerate(self._columns) if isinstance(column, Category)
        ]

    def _summary(self) -> list[Any]:
        return [self._columns, self._scaling.centre, self._scaling.scale]

    def _usual_range(self, index: int) -> tuple[float, float]:
        """Return the centre and the scale of a column's numbers, or of its dates in seconds."""
        slot = sum(_width(column) for i, column in self._numeric(self._columns) if i < index)
        for place in np.flatnonzero(self._varying == slot):
            return self._scaling.centre[place], self._scaling.scale[place]
        return 0, 1

    def _numbers(self, table: Dense, columns: list[Column]) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield the unscaled numbers in blocks of rows, so that no float64 copy is ever whole."""
        numeric = self._numeric(columns)
        sources = [index for index, column in numeric for _ in range(_width(column))]
        is_array = table.frame is None and table.is_numeric
        dtypes = [table.values.dtype] * len(columns) if is_array else list(_frame(table).dtypes)
        plain = [
            isinstance(columns[i], Number)
            and isinstance(dtypes[i], np.dtype)
            and is_numeric(dtypes[i])
            for i in sources
        ]
        plain_sources = [index for index, is_plain in zip(sources, plain, strict=True) if is_plain]
        others = set(sources).difference(plain_sources)
        parsed = [
            column.read(_frame(table).iloc[:, index], table.column_name(index))
            for index, column in numeric
            if index in others
        ]
        step = max(64, _BLOCK_VALUES // max(len(sources), 1))
        for start in range(0, len(table), step):
            block = slice(start, min(start + step, len(table)))
            values = np.empty((block.stop - start, len(sources)))
            if is_array:
                values[:, plain] = table.values[block, plain_sources]
            elif plain_sources:
                values[:, plain] = (
                    _frame(table).iloc[block].iloc[:, plain_sources].to_numpy(np.float64)
                )
            if parsed:
                values[:, np.logical_not(plain)] = np.hstack([column[block] for column in parsed])
            if (infinite := np.isinf(values)).any():
                name = table.column_name(sources[infinite.any(axis=0).argmax()])
                raise ValueError(f"Found infinity in {name}. Replace it with NaN or a number.")
            yield block, values

    def _encode(self, table: Dense, *, lazily: bool = False) -> Encoded:
        """Encode a table; `lazily`, a large array only as its rows are asked for."""
        if lazily and table.frame is None and table.is_numeric and table.values.size > _LARGE:
            return Encoded(table.name, _EncodedOnDemand(self, table), knots=self._scaling.knots)
        n_numbers, start = len(self._varying), len(self._varying) + len(self._flagged)
        categorical = self._categorical()
        width = start + sum(len(column.levels) for _, column in categorical)
        result = np.zeros((len(table), max(width, 1)), self.dtype)
        for block, values in self._numbers(table, self._columns):
            result[block, :n_numbers] = self._scaling.apply(values[:, self._varying])
            result[block, n_numbers:start] = np.isnan(values[:, self._flagged])
        for index, column in categorical:
            levels = column.read(_frame(table).iloc[:, index], table.column_name(index))
            known = np.flatnonzero(levels >= 0)
            result[known, start + levels[known]] = 1
            start += len(column.levels)
        return Encoded(table.name, result, knots=self._scaling.knots)


class _EncodedOnDemand:
    """Stands in for an encoded array, so that a large or memory-mapped one is never held twice."""

    def __init__(self, encoder: TableEncoder, table: Dense) -> None:
        self._encoder, self._table = encoder, table
        first = self[:1]
        self.shape, self.dtype = (len(table), first.shape[1]), first.dtype
        self.nbytes = len(table) * first.nbytes

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> np.ndarray:
        part = self._table.with_values(self._table.values[rows])
        return np.asarray(self._encoder._encode(part).values)


def _width(column: Column) -> int:
    return len(DATE_PARTS) if isinstance(column, Date) else int(not isinstance(column, Ignored))


def _frame(table: Dense) -> pd.DataFrame:
    return pd.DataFrame(table.values, copy=False) if table.frame is None else table.frame


def _dense(X: Any) -> Dense:
    if sparse.issparse(X):
        raise TypeError("TableEncoder takes dense tables, and X is sparse.")
    table = read_table(X, "X")
    Layout.check_matrix(table)
    if not isinstance(table, Dense) or len(table.shape) != 1:
        raise ValueError(f"TableEncoder takes a table, and each row of X has shape {table.shape}.")
    return on_host(table)
