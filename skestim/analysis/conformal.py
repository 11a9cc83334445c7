"""Conformal prediction: intervals and sets from the errors on held-out rows."""

import math
import warnings
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.special import ndtri
from scipy.stats import rankdata
from sklearn import config_context
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import lasso_path

from skestim.privacy import coarse


@dataclass(frozen=True, eq=False)
class Scores:
    """The distribution of a score that is greater the more wrong a prediction is.

    Attributes
    ----------
    values : ndarray
        In ascending order, so that they do not tell which row had which.
    shares : ndarray
        The share of all weight that lies at or before each value.
    n_rows : float
        How many independent rows of equal weight they are worth.
    classes : ndarray or None
        The true class that each value is of, for a classifier.
    """

    values: np.ndarray
    shares: np.ndarray
    n_rows: float
    classes: np.ndarray | None = None

    @classmethod
    def of(
        cls,
        scores: np.ndarray,
        weights: np.ndarray,
        groups: np.ndarray,
        classes: np.ndarray | None = None,
    ) -> Self:
        order = np.flatnonzero(weights)[np.argsort(scores[weights > 0], kind="stable")]
        scores, weights, groups = scores[order], weights[order] / weights.sum(), groups[order]
        # Rows of a group count for less, as far as they have like scores: the design effect.
        ranks = rankdata(scores)
        terms = weights * (ranks - weights @ ranks)
        by_row, by_group = np.square(terms).sum(), np.square(np.bincount(groups, terms)).sum()
        effect = max(by_group / by_row, 1) if ranks[0] < ranks[-1] else 1
        n_rows = float(1 / np.square(weights).sum() / effect)
        return cls(scores, np.cumsum(weights), n_rows, None if classes is None else classes[order])

    @property
    def typical(self) -> float:
        """The upper quartile."""
        return float(self.values.take(np.searchsorted(self.shares, 0.75), mode="clip"))

    def bounds_by_class(self, coverage: float, n_classes: int) -> np.ndarray:
        """Return each class's own bound. One with too few rows cannot be ruled out at all."""
        if self.classes is None:
            raise ValueError(
                "This model is from an earlier release, and lacks the errors of each class. Give "
                "rows that it has not trained on to conformalize(X, y)."
            )
        bounds, weights = np.full(n_classes, np.inf), np.diff(self.shares, prepend=0)
        effect = 1 / np.square(weights).sum() / self.n_rows
        for label in np.unique(self.classes[(self.classes < n_classes) & (weights > 0)]):
            own = weights[is_own := self.classes == label] / weights[is_own].sum()
            scores = Scores(self.values[is_own], own.cumsum(), 1 / np.square(own).sum() / effect)
            if scores._level(coverage) <= 1:
                bounds[label] = scores.bound(coverage)
        return bounds

    def _level(self, coverage: float) -> float:
        # The new row counts as one more, and it may be the worst.
        return coverage * (self.n_rows + 1) / self.n_rows - 1e-9

    def bound(self, coverage: float) -> float:
        """Return what a new row's score stays within, with a probability of `coverage`."""
        if (level := self._level(coverage)) > 1:
            n_rows = round(self.n_rows)
            worth = f", which by their weights and groups are worth {n_rows}"
            worth = "" if n_rows == len(self.values) else worth
            raise ValueError(
                f"coverage={coverage} needs {math.ceil(coverage / (1 - coverage) - 1e-6)} held-out "
                f"rows, and the model had {len(self.values)}{worth}. Ask for at most "
                f"{math.floor(1e4 * self.n_rows / (self.n_rows + 1) + 1e-6) / 1e4}, or hold out "
                f"more rows."
            )
        return float(self.values.take(np.searchsorted(self.shares, level), mode="clip"))


_KNOTS = np.array([0, 0.02, 0.125, 0.25, 0.375, 0.5, 0.625, 0.75, 0.875, 0.98, 1])
_MAX_RAMPS, _MAX_ROWS, _MAX_VALUES = 64, 4000, 1 << 22
_PENALTY = 0.4  # As a share of the lasso's penalty that would keep all pure noise out.
# Below 1, bands follow the noise a little less than fully, which makes them narrower on average.
_POWER = 0.9
# The lasso's result does not depend on it. Making one for each call would take as long as solving.
_SEEDED = np.random.RandomState(0)


@dataclass(frozen=True, eq=False)
class Noise:
    """The size of an error up to a factor. Its logarithm is a sum of ramps.

    Each ramp rises by its height while its column goes from low to high, and is level elsewhere.
    """

    columns: np.ndarray
    low: np.ndarray
    high: np.ndarray
    heights: np.ndarray
    offset: float = 0.0

    def __call__(self, table: np.ndarray) -> np.ndarray:
        return np.asarray(np.exp(self.heights @ self._ramps(table) + self.offset))

    def _ramps(self, table: np.ndarray) -> np.ndarray:
        """Return a matrix with a row for each ramp, and a column for each row of the table."""
        ramps = table.T[self.columns] - self.low[:, None]
        ramps /= (self.high - self.low)[:, None]
        return np.asarray(ramps.clip(0, 1, out=ramps))

    @classmethod
    def fit(
        cls, table: np.ndarray, errors: np.ndarray, weights: np.ndarray, folds: np.ndarray
    ) -> tuple["Noise", np.ndarray]:
        """Fit to absolute errors. Return also each row's size, as learnt without the row's fold.

        The table's first column is the prediction. A row of fold -1 is never left out.
        """
        n_rows = min(_MAX_ROWS, _MAX_VALUES // (len(_KNOTS) * table.shape[1]))
        rows = np.random.default_rng(0).permutation(np.flatnonzero(weights))[:n_rows]
        knots = np.sort(table[rows], axis=0)[(_KNOTS * (len(rows) - 1)).round().astype(int)].T
        means = table[rows].mean(axis=0)[:, None]
        knots = means + coarse(knots - means)  # They are stored, and were the values of rows.
        columns, places = np.nonzero(np.diff(knots) > 0)
        low, high = knots[columns, places], knots[columns, places + 1]
        ramps = cls(columns, low, high, np.zeros(0))._ramps(table[rows]).astype(np.float32)
        centres = ramps.mean(axis=1)
        ramps -= centres[:, None]
        # Errors follow the prediction more often than any one feature, and rare values seldom.
        gains = np.where(columns == 0, 2, 1) / (np.sqrt(np.vecdot(ramps, ramps) / len(rows)) + 0.1)
        ramps *= gains.astype(np.float32)[:, None]

        def without(fold: int | None) -> "Noise":
            used_weights = weights[rows] * (folds[rows] != fold)
            heights = _POWER * gains * _heights(ramps, errors[rows], used_weights)
            kept = np.flatnonzero(heights)
            return cls(
                columns[kept], low[kept], high[kept], heights[kept], -float(centres @ heights)
            )

        sizes = np.ones(len(table))
        for fold in np.unique(folds[folds >= 0]):
            sizes[folds == fold] = without(fold)(table[folds == fold])
        return without(None), sizes


def _heights(ramps: np.ndarray, errors: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Fit the errors' logarithms, which is robust. Then take a Newton step towards their mean."""
    counts = (errors > 0) & (weights > 0)
    if np.count_nonzero(weights) < 20 or not ramps.size or not counts.any():
        return np.zeros(len(ramps))
    weights = weights / weights.sum()
    logs = np.log(errors + 0.3 * np.median(errors[counts]))
    fitted = _lasso(ramps, logs, weights, _PENALTY / 2) @ ramps
    ratios = errors / np.exp(fitted)
    ratios /= weights @ ratios.clip(max=np.quantile(ratios[counts], 0.98))
    return _lasso(ramps, fitted + ratios.clip(max=5), weights, _PENALTY)


def _lasso(ramps: np.ndarray, y: np.ndarray, weights: np.ndarray, penalty: float) -> np.ndarray:
    y = y - weights @ y
    alpha = penalty * np.sqrt((weights @ y**2) * 2 * np.log(len(ramps) + 1) * (weights @ weights))
    result = np.zeros(len(ramps), np.float32)
    slopes = np.abs(ramps @ (weights * y).astype(np.float32))
    chosen = np.argsort(-slopes, kind="stable")[:_MAX_RAMPS]
    if slopes.max() > alpha > 0:
        roots = np.sqrt(weights * len(y), dtype=np.float32)
        x, y = ramps[chosen] * roots, y.astype(np.float32) * roots
        # Any heights give valid intervals, so a rough solution will do.
        with (
            warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
            config_context(skip_parameter_validation=True),
        ):
            path = lasso_path(
                x.T,
                y,
                alphas=[alpha],
                precompute=x @ x.T,
                Xy=x @ y,
                tol=1e-3,
                check_input=False,
                random_state=_SEEDED,
            )
        result[chosen] = path[1][:, 0]
    return result


_N_FOLDS = 4
# Members share their data and so their mistakes. They are further off than they are apart.
_SPREAD_FACTOR = 1.5


class Rows(NamedTuple):
    """Labelled rows. `table` has the prediction, and then any features."""

    table: np.ndarray
    errors: np.ndarray
    weights: np.ndarray

    @property
    def mean_error(self) -> float:
        return float(self.errors @ self.weights / (self.weights.sum() or 1))


@dataclass(frozen=True, eq=False)
class Band:
    """Errors as multiples of the local noise.

    Attributes
    ----------
    noise : Noise
    scores : Scores
    is_nonnegative, is_nonpositive : bool
        Whether no target was below zero, so that no interval need be; or above it.
    """

    noise: Noise
    scores: Scores
    is_nonnegative: bool
    is_nonpositive: bool = False

    @classmethod
    def fit(
        cls,
        held_out: Rows,
        groups: np.ndarray,
        trained: Rows | None,
        *,
        is_nonnegative: bool,
        is_nonpositive: bool,
    ) -> Self:
        """Score the held-out rows. Some `trained` rows may help to show where the noise is."""
        table, errors, weights = held_out.table, held_out.errors, held_out.weights
        folds = np.unique(groups, return_inverse=True)[1] % _N_FOLDS
        # A model that knows its training rows by heart shows nothing of their noise.
        if trained is not None and 2 * trained.mean_error > held_out.mean_error:
            table, weights = np.vstack([table, trained.table]), np.append(weights, trained.weights)
            errors = np.append(errors, trained.errors * held_out.mean_error / trained.mean_error)
            folds = np.append(folds, np.full(len(trained.table), -1))
        noise, sizes = Noise.fit(table, errors, weights, folds)
        scores = Scores.of((errors / sizes)[folds >= 0], held_out.weights, groups)
        return cls(noise, scores, is_nonnegative, is_nonpositive)

    def moved(self, places: np.ndarray) -> Self:
        """Return the band for a table whose features have moved to these places."""
        columns = np.append(0, 1 + places)[self.noise.columns]
        return replace(self, noise=replace(self.noise, columns=columns))

    def around(
        self,
        table: np.ndarray,
        spread: np.ndarray,
        coverage: float,
        factor: np.ndarray | float = 1,
        variance: np.ndarray | float = 0,
    ) -> np.ndarray:
        """Return the lower and upper ends. `spread` is the deviation of an ensemble's members.

        The errors are taken to be greater by a `factor`, and by a further `variance`.
        """
        deviations, bound = ndtri((1 + coverage) / 2), self.scores.bound(coverage)
        reach = np.maximum(bound * self.noise(table), _SPREAD_FACTOR * deviations * spread)
        reach = np.hypot(factor * reach, deviations * np.sqrt(variance))
        limits = 0 if self.is_nonnegative else -np.inf, 0 if self.is_nonpositive else np.inf
        centre = table[:, 0].clip(*limits)
        return np.column_stack([centre - reach, centre + reach]).clip(*limits)


def class_scores(
    probabilities: np.ndarray, classes: np.ndarray, weights: np.ndarray, groups: np.ndarray
) -> Scores:
    """Score the true classes. One that the model does not know has the worst score."""
    scores = np.pad(_scores(probabilities), [(0, 0), (0, 1)], constant_values=np.inf)
    of_truth = scores[np.arange(len(scores)), classes.clip(max=scores.shape[1] - 1)]
    return Scores.of(of_truth, weights, groups, classes.astype(np.int32))


def class_sets(
    probabilities: np.ndarray, scores: Scores, coverage: float, *, by_class: bool
) -> np.ndarray:
    """Mark the classes that are in each row's set."""
    if by_class:
        return _scores(probabilities) <= scores.bounds_by_class(coverage, probabilities.shape[1])
    return _scores(probabilities) <= scores.bound(coverage)


def _scores(probabilities: np.ndarray) -> np.ndarray:
    # The likeliest class has the least score there is, so that no set is empty.
    is_likeliest = probabilities == probabilities.max(axis=1, keepdims=True)
    return np.where(is_likeliest, -1.0, -probabilities.astype(np.float64))
