"""Starting scales for columns, dates and words, and the empirical-Bayes shrinkage of id embeddings.

Each member of an ensemble is told only what its own training rows show, so that its validation
rows stay new to it. What it is told is a scale for each column, and never a value for a row.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc
from sklearn.linear_model import ridge_regression
from sklearn.tree import ExtraTreeRegressor

from skestim.inputs.schema import Dates, Ids

_N_TREES, _MIN_ROWS, _TREE_ROWS = 64, 20, 2000
# By the columns' total variance, the power of the trees' importances. A number has 0.5.
_VARIANCES, _TREE_POWERS = (4, 32, 128), (0, 0.6, 2)
_MAX_LINEAR_COLUMNS = 256
_PRIOR_COUNTS = (2, 50)
# In standard errors: how rough the target must be for a number's exact values to count.
_SIGNIFICANT = 3
# A squared z-score that chance hardly gives a word, and the mean excess in a text that tells much.
_DECISIVE, _TELLING_TEXT = 20, 0.25
# The p-value at which a part of a date counts, and its scale if it does not.
_CLEARLY, _MUTED = 1e-7, 1e-3


class Sample(NamedTuple):
    """Some rows. `weights` has a row for each member, with zeros where it does not train."""

    features: np.ndarray
    targets: np.ndarray
    weights: np.ndarray


def log_scales(sample: Sample, rng: np.random.Generator) -> np.ndarray:
    """Return, by member, the logarithm of the scale that each column is to start from.

    Trees count the more, the more the columns together vary, which is how much noise they could
    bring in. They overlook weak columns that a network can use, so each column keeps a floor:
    half the mean importance for a number, and next to nothing for a rare flag.
    """
    variances = sample.features.var(axis=0)
    power = np.interp(np.log(max(variances.sum(), 1e-12)), np.log(_VARIANCES), _TREE_POWERS)
    # Copies count once, as a row with a weight does.
    if power < 0.1 or len({row.tobytes() for row in sample.features}) < _MIN_ROWS:
        return np.zeros((len(sample.weights), sample.features.shape[1]))
    floors = 1e-3 + 2 * np.minimum(variances, 0.5) ** 2
    return np.asarray(power * np.log(_importances(sample, rng) + floors))


def _importances(sample: Sample, rng: np.random.Generator) -> np.ndarray:
    """Return, by member, how much each column helps random trees, as a multiple of the mean.

    A tree grows on the rows that half of the members have in common, and reports to those. Later
    trees draw their columns by the importances so far, which brings out interactions.
    """
    features, targets, weights = sample
    n_members, n_columns = len(weights), features.shape[1]
    totals = np.full((n_members, n_columns), 1e-12)
    # The choice of columns passes on what earlier trees saw, so the halves stay as they are.
    for members in np.array_split(np.arange(n_members), min(n_members, 2)):
        weight, total = weights[members].min(axis=0), totals[members[0]].copy()
        shared, n_trees = np.flatnonzero(weight), _N_TREES // 2
        for index in range(n_trees * bool(len(shared))):
            rows, columns = rng.permutation(shared)[:_TREE_ROWS], np.arange(n_columns)
            if index >= n_trees // 4:
                drawn = np.argsort(-np.log(total) - rng.gumbel(size=n_columns))
                columns = drawn[: max(n_columns // 5, 20)]
            tree = ExtraTreeRegressor(
                max_features=0.5, min_samples_leaf=5, max_depth=8, random_state=rng.integers(2**31)
            ).fit(features[np.ix_(rows, columns)], targets[rows], weight[rows])
            total[columns] += tree.feature_importances_
        totals[members] = total
    return np.asarray(totals / totals.mean(axis=1, keepdims=True))


class Residuals(NamedTuple):
    """A member's rows, their standardised residuals, and the share of variance that those are."""

    rows: np.ndarray
    values: np.ndarray
    weights: np.ndarray
    share: float


def residuals_of(sample: Sample, member: int, columns: np.ndarray) -> Residuals:
    """Return what a linear model of some columns leaves of the targets."""
    rows = np.flatnonzero(weights := sample.weights[member])
    weights = weights[rows] / weights[rows].mean()
    x, y = (
        values - np.average(values, axis=0, weights=weights)
        for values in (
            sample.features[rows][:, columns[:_MAX_LINEAR_COLUMNS]],
            sample.targets[rows],
        )
    )
    total = max(np.square(y).sum(), 1e-12)
    if x.size:
        y -= x @ ridge_regression(x, y, 10, sample_weight=weights).reshape(-1, x.shape[1]).T
    share = min(np.square(y).sum() / total, 1)
    # A few outliers must not pass for effects.
    y = np.clip(y / max(np.sqrt(np.square(y).sum(axis=1).mean()), 1e-12), -3, 3)
    y = (y - y.mean(axis=0)) / max(np.sqrt(y.var(axis=0).sum()), 1e-12)
    return Residuals(rows, y, weights, share)


def prior_strengths(features: np.ndarray, ids: list[Ids], residuals: Residuals) -> list[float]:
    """Return, by group of ids, the rows at which an id's effect is shrunk by half.

    That is the variance of the residuals over that of the ids' effects on them.
    """
    rows, values, weights, _ = residuals
    return [_prior_count(x, features[:, x.columns][rows], values, weights) for x in ids]


def _prior_count(
    group: Ids, codes: np.ndarray, residuals: np.ndarray, weights: np.ndarray
) -> float:
    rows, slots = np.nonzero(codes)
    codes = np.unique(codes[rows, slots], return_inverse=True)[1]
    if not len(codes) or codes.max() < 2:
        return np.inf if group.is_ordered else _PRIOR_COUNTS[1]
    weights = weights[rows]
    totals = np.bincount(codes, weights)
    means = np.array([np.bincount(codes, weights * y[rows]) for y in residuals.T]) / totals
    noise, effect = np.bincount(codes, weights**2) / totals**2, 1.0
    if group.is_ordered:
        # What a value shares with its neighbours, the network can learn from the number itself.
        means = means[:, 1:-1] - (means[:, :-2] + means[:, 2:]) / 2
        noise, effect = noise[1:-1] + (noise[:-2] + noise[2:]) / 4, 1.5
    excess = np.square(means).sum(axis=0) / noise - 1
    if group.is_ordered and excess.sum() < _SIGNIFICANT * np.sqrt(4 * len(excess)):
        return np.inf
    return float(np.clip((effect / noise).sum() / max(excess.sum(), 1e-12), *_PRIOR_COUNTS))


def date_scales(sample: Sample, dates: Sequence[Dates], plain: np.ndarray) -> np.ndarray:
    """Return, by member, what to add to the logarithms of the scales of the features of dates.

    A part of a date starts muted unless the targets clearly differ with it, since a network would
    otherwise learn its noise by heart. Training brings back a part that matters in other ways.
    """
    result = np.zeros((len(sample.weights), len(plain)))
    of_dates = [column for x in dates for column in (x.time, *x.cycles, *x.waves)]
    # One member's rows decide for all. So clear a verdict tells nothing of any one row.
    rows, residuals, *_ = residuals_of(sample, 0, np.setdiff1d(plain, of_dates))
    for group in dates:
        for part in filter(None, [(group.time,), *zip(group.cycles), group.waves]):
            chance = min(_chance(sample.features[rows, column], residuals) for column in part)
            result[:, plain.searchsorted(part)] = 0 if chance < _CLEARLY else np.log(_MUTED)
        if group.years:  # The detail of time is left to the `Drift`.
            result[:, plain.searchsorted(group.time)] += np.log(0.3 if group.years < 2 else 0.03)
        if group.years < 2:  # A season that came once may be luck, so half the members doubt it.
            result[1::2, plain.searchsorted(group.waves)] = np.log(_MUTED)
    return result


def _chance(values: np.ndarray, residuals: np.ndarray) -> float:
    """Return the p-value of the residuals' differences between ranges of the values."""
    chances = [1.0]
    for n_bins in (2, 8, 32):
        if (bins := _bins(values, n_bins)).any():
            sums = np.array([np.bincount(bins, y) for y in residuals.T])
            statistic = (np.square(sums) / np.bincount(bins)).sum()
            chances.append(chdtrc(bins.max(), statistic))
    return min(chances)


def _bins(values: np.ndarray, n_bins: int) -> np.ndarray:
    edges = np.quantile(values, np.arange(1, n_bins) / n_bins)
    return np.unique(np.searchsorted(edges, values), return_inverse=True)[1]


def word_gains(ids: np.ndarray, n_words: int, residuals: Residuals) -> np.ndarray:
    """Return a factor on each word's weight, which acts on its rate as a square.

    It follows what the text and the word tell of the targets, so that one word which decides a
    long text is learnt first. Where the other columns tell much, all words are slow: they would
    take what those have yet to learn, and learn it by heart.
    """
    ids = ids[residuals.rows]
    rows, words = np.nonzero(ids)[0], ids[ids > 0]
    counts = np.bincount(words, minlength=n_words)
    squares = sum(np.square(np.bincount(words, y[rows], n_words)) for y in residuals.values.T)
    # A squared z-score, which is about 1 for a word that tells nothing.
    scores = squares / np.maximum(counts * (1 - counts / len(ids)), 1)
    excess = (scores.clip(max=_DECISIVE) - 1)[counts > 1].sum() / max((counts > 1).sum(), 1)
    usual = np.clip(excess / _TELLING_TEXT, 0.02, 1) * np.sqrt(1 + scores / 10)
    decisive = np.maximum(scores - _DECISIVE, 0) / 10
    return np.asarray(np.sqrt(usual * residuals.share**8 + decisive))
