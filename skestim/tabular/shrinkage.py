"""Starting scales for columns, from trees, and the empirical-Bayes shrinkage of id embeddings.

Each member of an ensemble is told only what its own training rows show, so that its validation
rows stay new to it. What it is told is a scale for each column, and never a value for a row.
"""

from typing import NamedTuple

import numpy as np
from sklearn.linear_model import ridge_regression
from sklearn.tree import ExtraTreeRegressor

from skestim.inputs.schema import Ids

_N_TREES, _MIN_ROWS, _TREE_ROWS = 64, 100, 2000
# The columns' total variance at which trees begin to count, and count fully. A number has 0.5.
_VARIANCES = (4, 128)
_MAX_LINEAR_COLUMNS = 256
_PRIOR_COUNTS = (2, 50)
# In standard errors: how rough the target must be for a number's exact values to count.
_SIGNIFICANT = 3


class Sample(NamedTuple):
    """Some rows. `weights` has a row for each member, with zeros where it does not train."""

    features: np.ndarray
    targets: np.ndarray
    weights: np.ndarray


def log_scales(sample: Sample, rng: np.random.Generator) -> np.ndarray:
    """Return, by member, the logarithm of the scale that each column is to start from.

    Trees overlook weak columns that a network can use. So they count the more, the more the
    columns together vary, which is how much noise they could bring in.
    """
    variance = max(float(sample.features.var(axis=0).sum()), 1e-12)
    tree_share = np.interp(np.log(variance), np.log(_VARIANCES), [0, 1])
    if tree_share < 0.1 or len(sample.features) < _MIN_ROWS:
        return np.zeros((len(sample.weights), sample.features.shape[1]))
    return np.asarray(tree_share * np.log(_importances(sample, rng) + 1e-3))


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


def prior_strengths(sample: Sample, ids: list[Ids], plain: np.ndarray) -> np.ndarray:
    """Return, by member and group of ids, the rows at which an id's effect is shrunk by half.

    That is the variance of rows over that of the ids' effects, in what a linear model of the
    `plain` columns leaves unexplained.
    """
    result = np.empty((len(sample.weights), len(ids)))
    for member, weights in enumerate(sample.weights):
        rows = np.flatnonzero(weights)
        features, weights = sample.features[rows], weights[rows] / weights[rows].mean()
        x, y = (
            values - np.average(values, axis=0, weights=weights)
            for values in (features[:, plain[:_MAX_LINEAR_COLUMNS]], sample.targets[rows])
        )
        if x.size:
            y -= x @ ridge_regression(x, y, 10, sample_weight=weights).reshape(-1, x.shape[1]).T
        # A few outliers must not pass for effects.
        y = np.clip(y / max(np.sqrt(np.square(y).sum(axis=1).mean()), 1e-12), -3, 3)
        y = (y - y.mean(axis=0)) / max(np.sqrt(y.var(axis=0).sum()), 1e-12)
        result[member] = [_prior_count(g, features[:, g.columns], y, weights) for g in ids]
    return result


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
