"""Estimate Shapley values within a budget of evaluations.

A row is compared with a few references, which are the same for all rows. The background's own rows
are explained in that way too, and their mean values, which ought to be zero, are subtracted. So a
row's values add up to its output less the mean output of the whole background, and the choice of
references matters only where groups interact.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from scipy.special import comb, roots_sh_legendre
from torch import Tensor

from skestim.tensors import to_numpy


class Groups(NamedTuple):
    """The columns of a matrix in groups, each of which stands for one thing, such as a category.

    Attributes
    ----------
    of_column : ndarray of int
        The group of each column. Groups are numbered from zero, and none is empty.
    is_code : ndarray of bool
        The columns, such as ids, in which a value between two others means nothing.
    """

    of_column: np.ndarray
    is_code: np.ndarray

    @property
    def size(self) -> int:
        """The number of groups."""
        return int(self.of_column.max()) + 1

    def sums(self, columns: np.ndarray, factors: np.ndarray | None = None) -> np.ndarray:
        """Add up the columns of each group, times their `factors`. Each is a row of `columns`."""
        factors = np.ones(len(columns)) if factors is None else factors
        entries = factors.astype(columns.dtype), self.of_column, np.arange(len(columns) + 1)
        return np.asarray(sparse.csc_array(entries) @ columns)


@dataclass(frozen=True)
class Function:
    """What is to be explained.

    Attributes
    ----------
    call : callable
        Takes a matrix, and returns one with a column for each output. Rows do not interact.
    device, dtype
        Those of the matrix that it takes.
    batch_size : int
        About the most rows that it is given at a time.
    """

    call: Callable[[Tensor], Tensor]
    device: torch.device
    dtype: torch.dtype
    batch_size: int

    def __call__(self, points: np.ndarray | Tensor) -> np.ndarray:
        """Return the outputs, in float64."""
        with torch.no_grad():
            batches = self.tensor(points).split(self.batch_size)
            return to_numpy(torch.cat([self.call(x) for x in batches])).astype(np.float64)

    def gradients(self, points: np.ndarray | Tensor, outputs: np.ndarray) -> Iterator[Tensor]:
        """Yield gradients for each column of `outputs`, which picks an output for each point.

        They are zero where the function has none.
        """
        x = self.tensor(points).detach().requires_grad_()
        values = self.call(x)
        for total in values.gather(1, torch.tensor(outputs).to(values.device)).sum(dim=0):
            gradient = None
            if total.requires_grad:
                (gradient,) = torch.autograd.grad(total, x, retain_graph=True, allow_unused=True)
            yield torch.zeros_like(x) if gradient is None else gradient.nan_to_num(0, 0, 0)

    def between(
        self, rows: np.ndarray, references: np.ndarray, shares: np.ndarray
    ) -> Iterator[tuple[slice, Tensor]]:
        """Yield some rows at a time with their points, of shape (n_rows, n_points, n_columns).

        `references` and `shares` have a row for each point. A share of 1 takes the row's value.
        """
        rest, parts, values = map(self.tensor, (references * (1 - shares), shares, rows))
        step = max(self.batch_size // len(shares), 1)
        for start in range(0, len(rows), step):
            some = slice(start, start + step)
            yield some, torch.addcmul(rest, parts, values[some, None])

    def tensor(self, values: np.ndarray | Tensor) -> Tensor:
        """Return values as the function takes them."""
        if isinstance(values, Tensor):
            return values
        return torch.tensor(np.ascontiguousarray(values), dtype=self.dtype).to(self.device)


class IntegratedGradients(NamedTuple):
    """Integrates gradients of the `pooled` groups, on straight lines from references to a row.

    Attributes
    ----------
    references : ndarray of shape (n_lines, n_columns)
    n_nodes : int
        The gradients on each line, for Gauss-Legendre quadrature.
    pooled : ndarray of bool, of shape (n_groups,)
    """

    references: np.ndarray
    n_nodes: int
    pooled: np.ndarray

    def integrate(
        self, function: Function, groups: Groups, rows: np.ndarray, outputs: np.ndarray
    ) -> np.ndarray:
        """Return a value for each of the `outputs` of each row, and for each pooled group."""
        n_lines, (nodes, weights) = len(self.references), roots_sh_legendre(self.n_nodes)
        times = np.tile(nodes, n_lines)[:, None]
        # Codes and the other groups do not move bit by bit. Each jumps, at a time of its own.
        jumps = np.random.default_rng(0).random((n_lines, groups.size)).repeat(len(nodes), axis=0)
        moves = self.pooled[groups.of_column] & ~groups.is_code
        shares = np.where(moves, times, (jumps < times)[:, groups.of_column])
        references = self.references.repeat(len(nodes), axis=0)
        weights = function.tensor(np.tile(weights, n_lines) / n_lines)
        starts, ends = function.tensor(references), function.tensor(rows)
        result = np.empty((*outputs.shape, rows.shape[1]))
        for some, points in function.between(rows, references, shares):
            picks, steps = outputs[some].repeat(len(shares), axis=0), ends[some, None] - starts
            for index, slopes in enumerate(function.gradients(points.flatten(0, 1), picks)):
                result[some, index] = to_numpy(weights @ slopes.reshape(steps.shape).mul_(steps))
        sums = groups.sums(result.reshape(-1, rows.shape[1]).T, moves)[self.pooled]
        return np.reshape(sums.T, (*outputs.shape, -1))


_N_PROBES = 8
_ROUNDING = 1e-4  # In standard deviations of an output.
_OUTLIER = 3  # Times the mean error of the groups.


def is_additive(function: Function, background: np.ndarray, groups: Groups) -> bool:
    """Tell whether the sum of two rows' outputs stays the same when they swap some groups."""
    rng = np.random.default_rng(0)
    first, second = (background[rng.choice(len(background), 8 * _N_PROBES)] for _ in range(2))
    swaps = (rng.random((len(first), groups.size)) < 0.5)[:, groups.of_column]
    points = [first, second, np.where(swaps, first, second), np.where(swaps, second, first)]
    a, b, c, d = map(function, points)
    return bool((np.abs(a + b - c - d) <= _ROUNDING * a.std(axis=0)).all())


def nonsmooth_groups(
    function: Function, background: np.ndarray, groups: Groups, most: int
) -> np.ndarray:
    """Mark the groups with an effect but no gradient, and up to `most` with misleading ones."""
    if groups.is_code.all():
        return np.ones(groups.size, bool)
    starts = background[np.random.default_rng(0).choice(len(background), _N_PROBES)]
    # Each group goes to its least and its greatest value, and to some in between.
    order = groups.sums(background.T, np.linspace(1, 2, background.shape[1])).argsort(axis=1)
    picks = order[:, np.linspace(0, len(background) - 1, _N_PROBES).astype(int)]
    ends = np.take_along_axis(background, picks[groups.of_column].T, axis=0)
    changes = _changes(function, groups, starts, ends)
    of_codes = _changes(function, groups, starts, np.where(groups.is_code, ends, starts))

    outputs = np.tile(np.arange(changes.shape[2]), (_N_PROBES, 1))
    steps = (ends - starts) * ~groups.is_code
    slopes = map(to_numpy, function.gradients(starts, outputs))
    expected = np.stack([groups.sums((slope * steps).T) for slope in slopes], axis=2)
    spread = function(background).std(axis=0)
    effects, of_codes, errors = (
        (np.abs(x) / np.where(spread > 0, spread, 1)).mean(axis=(1, 2))
        for x in (changes, of_codes, changes - expected)
    )
    is_nonsmooth = ~expected.any(axis=(1, 2)) | (of_codes > np.maximum(effects, effects.mean()) / 4)
    worst = np.argsort(-errors, kind="stable")[:most]
    worst = worst[errors[worst] > _OUTLIER * errors.mean()]
    # Each takes much of the budget, which pays only if they have most of the error.
    is_nonsmooth[worst] |= errors[worst].sum() > 2 / 3 * errors.sum()
    return np.asarray(is_nonsmooth & (errors > _ROUNDING))


def _changes(
    function: Function, groups: Groups, starts: np.ndarray, ends: np.ndarray
) -> np.ndarray:
    """Move each group alone from `starts` to `ends`. Return changes by group, row and output."""
    before, step = function(starts), max(function.batch_size // len(starts), 1)
    result = np.zeros((groups.size, *before.shape))
    moving = np.unique(groups.of_column[(starts != ends).any(axis=0)])
    for first in range(0, len(moving), step):
        some = moving[first : first + step]
        points = np.where(groups.of_column == some[:, None, None], ends, starts)
        result[some] = function(np.concatenate(points)).reshape(-1, *before.shape) - before
    return result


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
        n_players = int(self._players.max()) + 1
        self._gradients = None
        if pooled.any():
            for_coalitions = min(2 * budget // 3, 4 * _MIN_ORDERS * (n_players - 1))
            n_nodes = max((budget - for_coalitions) // _GRADIENT_COST, _MIN_LINES * _N_NODES)
            n_lines = 1 if additive else min(n_nodes // _N_NODES, len(background))
            starts = _representatives(background, groups, n_lines)
            self._gradients = IntegratedGradients(starts, n_nodes // n_lines, pooled)
            budget = for_coalitions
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
