"""How much further off a prediction may be for a row that is later, or has an unknown level.

Held-out rows do not show that, so the model is asked how much such a column has mattered.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from skestim.analysis.background import Summary, as_matrix, is_table, with_starts
from skestim.inputs.examples import Examples
from skestim.inputs.nested import Tree, leaves
from skestim.inputs.schema import clipped, unclipped
from skestim.tables.inputs import Input

_N_STEPS, _N_LEVELS = 8, 16
# Held-out rows share their days' luck with training rows. Later ones do not, and err by this more.
_LATER = 0.3
_SLOPE_DOUBT = 0.25  # The share of a steady trend by which it may be off.
_SELDOM = 0.1  # If more rows of `fit` had an unknown level, the held-out ones stand for such rows.

Predict = Callable[[np.ndarray], np.ndarray]
"""From a matrix of features to one with a column for each target."""


class Doubt(NamedTuple):
    """For each row, a factor on the usual error, and for each target a variance to add to that."""

    factor: np.ndarray
    variance: np.ndarray


def time_features(fitted: Input) -> dict[int, np.ndarray]:
    """Return the features that are points in time, each with the range that was trained on."""
    if (encoding := fitted.encoding) is None:
        return {}
    knots, times = encoding.numbers.scaling.knots, (x.time for x in encoding.dates.values())
    return {time: unclipped(knots[time][[0, -1]]) for time in times if time in knots}


def _times(inputs: Tree) -> dict[int, np.ndarray]:
    pairs = with_starts(inputs)
    return {start + i: ends for fitted, start in pairs for i, ends in time_features(fitted).items()}


def _distances(table: np.ndarray, times: dict[int, np.ndarray]) -> np.ndarray:
    """Return how far each row's dates are beyond their ranges, as a share of those."""
    values = unclipped(table[:, list(times)].astype(np.float64))
    low, high = np.reshape(list(times.values()), (-1, 2)).T
    return np.asarray(np.maximum(values - high, low - values).clip(min=0) / (high - low + 1e-12))


def can_be_novel(examples: Examples, inputs: Tree) -> bool:
    """Tell whether these are tables with dates or categories."""
    if not examples.is_dense or not all(map(is_table, leaves(inputs))):
        return False
    encodings = filter(None, (fitted.encoding for fitted in leaves(inputs)))
    return any(encoding.dates or encoding.levels() for encoding in encodings)


def mean_distance(examples: Examples, inputs: Tree) -> float:
    """Return how far some rows are beyond the dates that were trained on, as a share of those."""
    if not can_be_novel(examples, inputs) or not (times := _times(inputs)):
        return 0.0
    table = as_matrix(examples.features, np.unique(examples.row_numbers()))
    return float(_distances(table, times).max(axis=1).mean())


def doubt_of(
    table: np.ndarray,
    predict: Predict,
    n_targets: int,
    inputs: Tree,
    summary: Summary | None,
    reached: float,
) -> Doubt:
    """Probe the model. The held-out rows have `reached` that mean distance in time."""
    factor, variance = np.ones(len(table)), np.zeros((len(table), n_targets))
    distances = _distances(table, times := _times(inputs))
    if (rows := np.flatnonzero(distances.any(axis=1))).size:
        steps = _steps_in_time(table[rows], distances[rows] > 0, times, predict)
        distance = distances[rows].max(axis=1, keepdims=True)
        variance[rows] = np.maximum(_drift(steps, distance) - _drift(steps, reached), 0)
        factor[rows] += _LATER * np.maximum(_onset(distance[:, 0]) - _onset(reached), 0)
    if summary is None:
        return Doubt(factor, variance)
    for fitted, start in with_starts(inputs):
        for category, features, marks in fitted.encoding.levels() if fitted.encoding else ():
            rows = np.flatnonzero(~table[:, start + marks].any(axis=1))
            if category.rare_share < _SELDOM and rows.size:
                variance[rows] += _over_levels(table[rows], start + features, summary, predict)
    return Doubt(factor, variance)


def _steps_in_time(
    table: np.ndarray, is_beyond: np.ndarray, times: dict[int, np.ndarray], predict: Predict
) -> np.ndarray:
    """Move each row through the time that was trained on, and return its prediction's steps."""
    columns, probe, course = list(times), table.copy(), []
    first, last = np.transpose(list(times.values()))
    for moments in clipped(np.linspace(first, last, _N_STEPS + 1)):
        probe[:, columns] = np.where(is_beyond, moments, table[:, columns])
        course.append(predict(probe))
    return np.diff(course, axis=0)


def _onset(distance: np.ndarray | float) -> np.ndarray:
    """Rise from 0 to 1 just beyond the range."""
    return np.asarray(np.minimum(distance * 32, 1))


def _drift(steps: np.ndarray, distance: np.ndarray | float) -> np.ndarray:
    """Return the variance of a random walk with such steps, whose slope is uncertain too."""
    n_steps = distance * _N_STEPS
    walk = steps.var(axis=0) * n_steps * (1 + n_steps / _N_STEPS)
    return np.asarray(walk + np.square(_SLOPE_DOUBT * steps.mean(axis=0) * n_steps))


def _over_levels(
    table: np.ndarray, features: np.ndarray, summary: Summary, predict: Predict
) -> np.ndarray:
    """Return the mean square of the change in the prediction, if rows had a known level."""
    own, probe, squares = predict(table), table.copy(), []
    slices = ((np.arange(_N_LEVELS) + 0.5) / _N_LEVELS * len(summary.slices)).astype(int)
    for level in summary.slices[slices][:, features]:
        probe[:, features] = level
        squares.append(np.square(predict(probe) - own))
    return np.asarray(np.mean(squares, axis=0))
