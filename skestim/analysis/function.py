"""The function that is explained, its integrated gradients, and tests of how smooth it is."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from scipy.special import roots_sh_legendre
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
