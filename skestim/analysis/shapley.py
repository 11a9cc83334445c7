"""Estimate Shapley values within a budget of evaluations.

A row is compared with a few references, which are the same for all rows. The background's own rows
are explained in that way too, and their mean values, which ought to be zero, are subtracted. So a
row's values add up to its output less the mean output of the whole background, and the choice of
references matters only where groups interact.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import comb

from skestim.analysis.function import (
    Function,
    Groups,
    IntegratedGradients,
    is_additive,
    nonsmooth_groups,
)


class Coalitions(NamedTuple):
    """Points between a row and some references, and the weight of each in each player's value.

    The last point is the row itself. The references alone are left out, as no row changes them.

    Attributes
    ----------
    present : ndarray of bool, of shape (n_points, n_players)
        The players that are as in the row. The others are as in the reference.
    references : ndarray of int, of shape (n_points,)
    weights : ndarray of shape (n_points, n_players)
    """

    present: np.ndarray
    references: np.ndarray
    weights: np.ndarray


def coalitions_within(budget: int, n_players: int, n_references: int) -> Coalitions:
    """Return all coalitions if the budget allows that, and otherwise sampled permutations."""
    if (2**n_players - 2) * n_references <= budget:
        return _all_coalitions(n_players, n_references)
    # Another reference does more for the estimate than another order for the same one.
    n_pairs = max(budget // (2 * (n_players - 1)), 1)
    n_references = min(n_pairs, n_references)
    return _sampled_permutations(n_players, n_references, n_pairs // n_references)


def _all_coalitions(n_players: int, n_references: int) -> Coalitions:
    present = (np.arange(1, 2**n_players - 1)[:, None] >> np.arange(n_players) & 1).astype(bool)
    others = present.sum(axis=1, keepdims=True) - present
    weights = np.where(present, 1, -1) / (n_players * comb(n_players - 1, others) * n_references)
    return _with_the_row(
        np.tile(present, (n_references, 1)),
        np.repeat(np.arange(n_references), len(present)),
        np.tile(weights, (n_references, 1)),
    )


def _sampled_permutations(n_players: int, n_references: int, n_orders: int) -> Coalitions:
    """Bring the players in one by one: in some orders for each reference, and in their reverse.

    An order and its reverse are exact together, unless more than two players interact.
    """
    rng, steps = np.random.default_rng(0), np.arange(1, n_players)[:, None]
    positions = rng.permuted(np.tile(np.arange(n_players), (n_references * n_orders, 1)), axis=1)
    positions = np.stack([positions, n_players - 1 - positions], axis=1).reshape(-1, 1, n_players)
    # A point counts for the player that has just come in, and against the one that is next.
    weights = ((positions == steps - 1).astype(float) - (positions == steps)) / len(positions)
    return _with_the_row(
        (positions < steps).reshape(-1, n_players),
        np.repeat(np.arange(n_references), 2 * n_orders * len(steps)),
        weights.reshape(-1, n_players),
        last=(positions == n_players - 1).mean(axis=(0, 1)),
    )


def _with_the_row(
    present: np.ndarray, references: np.ndarray, weights: np.ndarray, last: np.ndarray | None = None
) -> Coalitions:
    """Add the row itself, which counts for each player as often as that comes in `last`."""
    n_players = present.shape[1]
    return Coalitions(
        np.vstack([present, np.ones(n_players, bool)]),
        np.append(references, 0),
        np.vstack([weights, np.full(n_players, 1 / n_players) if last is None else last]),
    )


# Whatever the budget, so many groups are switched one by one; and more, if that is exact.
_FEW_GROUPS, _FEW_ADDITIVE_GROUPS = 16, 128
_MIN_ORDERS = 6  # With fewer, gradients give the better estimate.
_N_NODES, _MIN_LINES = 3, 2
_GRADIENT_COST = 3  # In evaluations.
_CHUNK_VALUES = 1 << 21


class Shapley:
    """The Shapley values of groups of columns, where absent groups come from a background's row.

    Each group is a *player*, which is switched from a reference's values to the row's. If the
    budget is too small for that, most groups are one player, the *pool*, and share its value by
    integrated gradients.

    Parameters
    ----------
    function : Function
    background : ndarray of shape (n_rows, n_columns)
    groups : Groups
    budget : int
        The evaluations to spend on a row.

    Attributes
    ----------
    baseline, spread : ndarray of shape (n_outputs,)
        The mean and the standard deviation of the outputs in the background.
    """

    def __init__(
        self, function: Function, background: np.ndarray, groups: Groups, budget: int
    ) -> None:
        self._function, self._background, self._groups = function, background, groups
        outputs = function(background)
        self.baseline, self.spread = outputs.mean(axis=0), (outputs - outputs[0]).std(axis=0)
        pooled, additive = np.zeros(groups.size, bool), False
        if groups.size > _FEW_GROUPS and budget < _MIN_ORDERS * groups.size:
            additive = is_additive(function, background, groups)
            if not additive or groups.size > max(_FEW_ADDITIVE_GROUPS, budget // 2):
                pooled = ~nonsmooth_groups(function, background, groups, budget // _MIN_ORDERS)
        self._players = np.where(pooled, (~pooled).sum(), (~pooled).cumsum() - 1)  # Pool last.
        n_players, self._gradients = int(self._players.max()) + 1, None
        if pooled.any():
            for_coalitions = min(2 * budget // 3, 4 * _MIN_ORDERS * (n_players - 1))
            n_nodes = max((budget - for_coalitions) // _GRADIENT_COST, _MIN_LINES * _N_NODES)
            n_lines = 1 if additive else min(n_nodes // _N_NODES, len(background))
            starts = _representatives(background, groups, n_lines)
            self._gradients, budget = (
                IntegratedGradients(starts, n_nodes // n_lines, pooled),
                for_coalitions,
            )
        self._coalitions = coalitions_within(0 if additive else budget, n_players, len(background))
        references = _representatives(background, groups, self._coalitions.references.max() + 1)
        self._references = references[self._coalitions.references]

    def explain(self, rows: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """Return values of shape (n_rows, n_groups), for the given output of each row."""
        distinct, places = np.unique(outputs, return_inverse=True)
        usual, result = self._of_background(distinct).mean(axis=0), []
        step = max(_CHUNK_VALUES // rows.shape[1], 1)
        for start in range(0, len(rows), step):
            some = slice(start, start + step)
            values = self._uncentred(rows[some], outputs[some, None])[:, 0]
            result.append(self._by_group(values - usual[places[some]]))
        return np.concatenate(result)

    def importances(self) -> np.ndarray:
        """Return the mean absolute value in the background, by output and group."""
        values = self._of_background(np.arange(len(self.baseline)))
        return np.asarray(np.abs(self._by_group(values - values.mean(axis=0))).mean(axis=0))

    def _of_background(self, outputs: np.ndarray) -> np.ndarray:
        return self._uncentred(self._background, np.tile(outputs, (len(self._background), 1)))

    def _uncentred(self, rows: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """Return, by row and output, the players' values and then those of the pooled groups."""
        function, coalitions = self._function, self._coalitions
        shares = coalitions.present[:, self._players[self._groups.of_column]]
        result = np.empty((*outputs.shape, coalitions.weights.shape[1]))
        for some, points in function.between(rows, self._references, shares):
            values = function(points.flatten(0, 1)).reshape(*points.shape[:2], -1).swapaxes(1, 2)
            result[some] = (
                values[np.arange(len(values))[:, None], outputs[some]] @ coalitions.weights
            )
        if self._gradients is None:
            return result
        integrals = self._gradients.integrate(function, self._groups, rows, outputs)
        return np.concatenate([result, integrals], axis=2)

    def _by_group(self, values: np.ndarray) -> np.ndarray:
        """Make the pooled groups add up to the pool's value, and put all groups in their order."""
        result = values[..., self._players]
        if self._gradients is not None:
            pool, parts = np.split(values[..., self._players.max() :], [1], axis=-1)
            sizes = np.abs(parts) + np.finfo(np.float32).tiny
            gap = (pool - parts.sum(axis=-1, keepdims=True)) / sizes.sum(axis=-1, keepdims=True)
            result[..., self._gradients.pooled] = parts + gap * sizes
        return result


def _representatives(rows: np.ndarray, groups: Groups, count: int) -> np.ndarray:
    """Choose rows one by one, so that the mean of those chosen stays near the mean of all."""
    if count >= len(rows):
        return rows
    centred = (rows - rows.mean(axis=0, dtype=np.float64)) * ~groups.is_code
    variances = np.bincount(groups.of_column, np.square(centred).mean(axis=0))
    centred /= np.sqrt(np.where(variances > 0, variances, 1))[groups.of_column]
    costs, chosen = np.square(centred).sum(axis=1), []
    for _ in range(count):
        chosen.append(best := costs.argmin())
        costs += 2 * centred @ centred[best]
        costs[best] = np.inf
    return rows[chosen]
