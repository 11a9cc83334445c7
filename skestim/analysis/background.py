"""The background data of Shapley values: a summary of the training table, with no row of it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Self

import numpy as np

from skestim.analysis.shapley import Groups
from skestim.inputs.examples import Examples
from skestim.inputs.nested import Tree, leaves
from skestim.privacy import FEW_ROWS
from skestim.tables.inputs import Input
from skestim.tensors import to_numpy

_N_ROWS = 128  # The most rows that are drawn, and the most slices.
_MIN_SLICES, _MAX_VALUES = 32, 1 << 14  # Wide tables have fewer slices.
_SAMPLED_ROWS = 384  # These show how the groups depend on each other.
_MAX_FACTORS, _SLICES_PER_CLUSTER, _MIN_CLUSTER_ROWS = 32, 8, 4


@dataclass(frozen=True, eq=False)
class Summary:
    """The distribution of each group of columns, and a Gaussian mixture as their copula.

    Attributes
    ----------
    slices : ndarray of shape (n_slices, n_columns)
        Each group is sorted on its own, and cut into slices of equal weight. These are their
        means, so a column has the mean that it had in the table.
    centres : ndarray of shape (n_clusters, n_groups)
    shares : ndarray of shape (n_clusters,)
    factors : ndarray of shape (n_factors, n_groups)
        ``factors.T @ factors`` is the covariance within the clusters, or a sketch of it.
    n_rows : int
    weight : float
        The number of rows that have been summarised, and their total weight.
    """

    slices: np.ndarray
    centres: np.ndarray
    shares: np.ndarray
    factors: np.ndarray
    n_rows: int
    weight: float

    @classmethod
    def of(cls, table: np.ndarray, weights: np.ndarray | None, groups: Groups, n_rows: int) -> Self:
        """Summarise a table that stands for `n_rows` rows, of which there are at least two."""
        n_slices = min(max(_MAX_VALUES // table.shape[1], _MIN_SLICES), _N_ROWS)
        # No slice is to be one person's. A power of two goes evenly into the rows that are drawn.
        n_slices = min(n_slices, n_rows // 2, 1 << max((n_rows // FEW_ROWS).bit_length() - 1, 2))
        columns, is_plain = table.T.copy(), groups.size == table.shape[1]
        n_few = min(len(table), _SAMPLED_ROWS)
        few = np.arange(n_few) * len(table) // n_few
        if is_plain and weights is None:  # Sorting is several times as quick as finding an order.
            sample, shares = table[few][:, np.argsort(groups.of_column)], None
            columns.sort(axis=1)
        else:
            keys = groups.sums(columns, None if is_plain else _loadings(table[few], groups))
            sample, order = keys[:, few].T, keys.argsort(axis=1)[groups.of_column]
            shares = None if weights is None else (weights / weights.sum())[order]
            columns = columns.take(order + len(table) * np.arange(len(order))[:, None])
        slices = _slice_means(columns, shares, n_slices, groups.is_code)
        sample_weights = np.ones(len(few)) if weights is None else weights[few]
        return cls(
            slices.T.astype(table.dtype, order="C"),
            *_mixture(_standardised(sample)[0], sample_weights / sample_weights.sum(), n_slices),
            n_rows,
            float(len(table) if weights is None else weights.sum()),
        )

    def with_rows(
        self, table: np.ndarray, weights: np.ndarray | None, groups: Groups, n_rows: int
    ) -> Self:
        """Return a summary of the rows so far together with these."""
        earlier = self.rows(groups)
        weights = np.ones(len(table)) if weights is None else weights
        weights = np.append(np.full(len(earlier), self.weight / len(earlier)), weights)
        return self.of(np.vstack([earlier, table]), weights, groups, self.n_rows + n_rows)

    def moved(self, places: np.ndarray, row: np.ndarray, before: Tree, inputs: Tree) -> Self:
        """Return the summary for `inputs` that have grown. Their new features are as in `row`."""
        (groups, used), kept = groups_of(inputs), groups_of(before)[1]

        def widened(values: np.ndarray, places: np.ndarray, width: int) -> np.ndarray:
            result = np.zeros((len(values), width), values.dtype)
            result[:, places] = values
            return result

        centres, factors = (
            widened(x, used.searchsorted(kept), groups.size) for x in (self.centres, self.factors)
        )
        slices = widened(self.slices, places, len(row)) + row.astype(self.slices.dtype)
        return replace(self, slices=slices, centres=centres, factors=factors)

    def rows(self, groups: Groups, seed: int = 0) -> np.ndarray:
        """Draw synthetic rows, in which all slices are used equally often."""
        repeats, rng = _N_ROWS // len(self.slices), np.random.default_rng(seed)
        n_rows = repeats * len(self.slices)
        # Orthogonal draws and their mirror images have the covariance with no error of sampling.
        draws = np.linalg.qr(rng.normal(size=(-(-n_rows // 2), len(self.factors))))[0]
        noise = draws @ self.factors * np.sqrt(len(draws))
        noise = np.stack([noise, -noise], axis=1).reshape(-1, groups.size)[:n_rows]
        clusters = np.searchsorted(self.shares.cumsum(), (np.arange(n_rows) + 0.5) / n_rows)
        ranks = (self.centres[clusters] + noise).argsort(axis=0, kind="stable").argsort(axis=0)
        return np.take_along_axis(self.slices, ranks[:, groups.of_column] // repeats, axis=0)


def _standardised(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return columns with a mean of 0 and a deviation of 1, and what they were divided by."""
    centred = np.subtract(values, values[0], dtype=np.float64)
    centred -= centred.mean(axis=0)
    deviations = np.sqrt(np.einsum("ij,ij->j", centred, centred) / len(values))
    deviations[deviations == 0] = 1
    return (centred / deviations).astype(np.float32), deviations


def _loadings(sample: np.ndarray, groups: Groups) -> np.ndarray:
    """Return the first principal component. A group is sorted by its part in that.

    This puts the levels of a category in an order which correlates with the other columns.
    """
    sample, deviations = _standardised(sample)
    loadings = start = np.random.default_rng(0).random(len(deviations), np.float32) + 1
    for _ in range(6):
        loadings = sample.T @ (sample @ loadings)
        loadings /= np.abs(loadings).max() or 1
    # The small term tells apart levels that the sample lacks. Codes do little but break ties.
    return np.asarray((loadings + 1e-2 * start) / deviations * np.where(groups.is_code, 1e-3, 1))


def _slice_means(
    columns: np.ndarray, shares: np.ndarray | None, n_slices: int, is_code: np.ndarray
) -> np.ndarray:
    """Cut each row of `columns` into slices of equal weight. A code has its slice's middle."""
    n_values, offsets = columns.shape[1], np.arange(len(columns))[:, None]
    cuts = np.arange(2 * n_slices) / (2 * n_slices)  # The start and the middle of each slice.
    if shares is None:
        places = (cuts * n_values).astype(int) + n_values * offsets
        before, weighted, unit = cuts * n_values % 1, columns, n_values
    else:
        # With the number of its column added to each share, one search serves all columns.
        starts = (shares.cumsum(axis=1) - shares + offsets).ravel()
        places = np.searchsorted(starts, cuts + offsets, side="right") - 1
        before, weighted, unit = cuts + offsets - starts[places], columns * shares, 1
    firsts, values = places[:, ::2].ravel(), columns.take(places)
    sums = np.add.reduceat(weighted.ravel(), firsts, dtype=np.float64)
    sums[:-1][firsts[:-1] == firsts[1:]] = 0  # For an empty range, `reduceat` gives a value.
    # Part of a slice's first value belongs to the slice before it.
    sums = sums.reshape(-1, n_slices) + np.diff((before * values)[:, ::2], append=0)
    means, middles = sums * n_slices / unit, values[:, 1::2]
    # A slice of equal values has to keep that very value, which a module may use as an index.
    is_level = np.abs(means - middles) <= 1e-9 * np.abs(means).max(axis=1, keepdims=True)
    return np.asarray(np.where(is_level | is_code[:, None], middles, means))


def _mixture(
    sample: np.ndarray, weights: np.ndarray, n_slices: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the centres, shares and factors of clusters, after two rounds of k-means."""
    weights = np.maximum(weights, 1e-20, dtype=np.float32)  # No cluster is to weigh nothing.
    n_clusters = max(n_slices // _SLICES_PER_CLUSTER, 1)
    centres = sample[np.arange(n_clusters) * len(sample) // n_clusters]
    for _ in range(2):
        nearness = sample @ centres.T - np.square(centres).sum(axis=1) / 2
        # The centre of very few rows would be as good as a row.
        sizes = np.bincount(clusters := nearness.argmax(axis=1))
        kept = np.flatnonzero(sizes >= min(_MIN_CLUSTER_ROWS, sizes.max()))
        if len(kept) < len(sizes):
            clusters = nearness[:, kept].argmax(axis=1)
        members = (clusters == np.arange(len(kept))[:, None]) * weights
        shares = members.sum(axis=1)
        centres = members @ sample / shares[:, None]
    rest = (sample - centres[clusters]) * np.sqrt(weights)[:, None]
    most = min(max(n_slices // 2, 1), _MAX_FACTORS)
    if sample.shape[1] <= most:
        rest = rest.astype(np.float64)
        factors = np.linalg.cholesky(rest.T @ rest + 1e-6 * np.eye(rest.shape[1])).T
    else:
        sketch = np.random.default_rng(0).standard_normal((most, len(rest)), np.float32)
        factors = sketch @ rest / most**0.5
    return centres.astype(np.float16), shares, factors.astype(np.float16, order="C")


# The summary is of a sample of about this many values, but of no fewer rows than this.
_SAMPLE_VALUES, _SAMPLE_ROWS = 1 << 20, 256
_ENOUGH_ROWS = 2000  # Later calls of `partial_fit` leave the summary as it is.


def is_table(fitted: Input) -> bool:
    """Tell whether an input has columns, or is a single one."""
    shape = fitted.layout.shape
    return len(shape) <= 1 and None not in shape and type(fitted) is Input


def groups_of(inputs: Tree) -> tuple[Groups, np.ndarray]:
    """Group the matrix's columns. Also return which of the user's columns each group is."""
    origins, codes = [], []
    starts = accumulate((math.prod(fitted.layout.shape) for fitted in leaves(inputs)), initial=0)
    for fitted, start in zip(leaves(inputs), starts, strict=False):
        if (encoding := fitted.encoding) is None:
            columns = np.arange(math.prod(fitted.layout.shape))
            is_code = np.zeros(len(columns), bool)
        else:
            columns = encoding.origins()
            # The mean of several days of the week is no day.
            is_code = np.array([column.kind == "date" for column in encoding.columns])[columns]
            is_code[[dates.time for dates in encoding.dates.values()]] = False
            is_code[[column for ids in encoding.ids for column in ids.columns]] = True
        origins.append(start + columns)
        codes.append(is_code)
    used, of_column = np.unique(np.concatenate(origins), return_inverse=True)
    return Groups(of_column, np.concatenate(codes)), used


def as_matrix(features: Tree, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
    """Put some rows of encoded tables side by side, as floats that hold their values exactly."""
    parts = [np.asarray(to_numpy(part.values[rows])) for part in leaves(features)]
    parts = [part.reshape(len(part), -1) for part in parts]
    dtype = np.float32 if all(np.can_cast(p.dtype, np.float32) for p in parts) else np.float64
    return np.hstack(parts, dtype=dtype) if parts[1:] else parts[0].astype(dtype, copy=False)


def summarise(examples: Examples, inputs: Tree, earlier: Summary | None = None) -> Summary | None:
    """Summarise encoded rows, with any `earlier` ones. Return `None` if they are not a table."""
    if not examples.is_dense or not all(map(is_table, leaves(inputs))):
        return earlier
    if earlier is None and len(examples) < 2:  # The summary of one row would be that row.
        return None
    if earlier is not None and earlier.n_rows >= _ENOUGH_ROWS:
        return earlier
    groups, n_rows = groups_of(inputs)[0], len(examples)
    rows = slice(None) if examples.rows is None else examples.rows
    weights = examples.row_weights()
    n_sampled = max(_SAMPLE_VALUES // len(groups.of_column), _SAMPLE_ROWS)
    if n_rows > n_sampled:
        rows = np.sort(np.random.default_rng(0).choice(examples.row_numbers(), n_sampled, False))
    table = as_matrix(examples.features, rows)
    weights = None if weights is None else weights[rows].astype(np.float64)
    summary = (Summary.of if earlier is None else earlier.with_rows)(table, weights, groups, n_rows)
    _scatter(summary.slices, inputs)
    return summary


def _scatter(slices: np.ndarray, inputs: Tree) -> None:
    """Part the words of each text and the parts of each date, which would spell out a row."""
    rng = np.random.default_rng(0)
    for fitted, start in with_starts(inputs):
        if (encoding := fitted.encoding) is None:
            continue
        words = [[column] for ids in encoding.ids if ids.width > 1 for column in ids.columns]
        seasons = [part for x in encoding.dates.values() for part in (*zip(x.cycles), x.waves)]
        for columns in (start + np.array(part, int) for part in words + seasons if part):
            # Sorting first leaves no way back.
            values = slices[:, columns]
            slices[:, columns] = rng.permutation(values[np.lexsort(values.T)])


def with_starts(inputs: Tree) -> Iterator[tuple[Input, int]]:
    """Yield each input, and where its features begin in the matrix."""
    start = 0
    for fitted in leaves(inputs):
        yield fitted, start
        start += fitted.width
