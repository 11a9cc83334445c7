"""Keep a warm fit from forgetting what its new rows do not show, by pseudo-rehearsal."""

from dataclasses import replace

import numpy as np

from skestim.analysis.background import Summary, as_matrix, groups_of
from skestim.analysis.calibration import observe
from skestim.inputs.arrays import evaluation_source
from skestim.inputs.examples import Examples
from skestim.inputs.parts import Dense
from skestim.inputs.schema import Encoded, Ids
from skestim.model.model import Model
from skestim.tables.inputs import Input

_MAX_DRAWS, _BATCH_SIZE = 16, 512
_MARGIN = 0.2  # In encoded units. Nearer to the range of the new rows, those speak for themselves.
_BY_CHANCE = 6


def with_rehearsed_rows(new: Examples, model: Model, inputs: Input, summary: Summary) -> Examples:
    """Add to some encoded rows made-up earlier ones, with what the model predicts for them.

    Only those are added that are unlike the new rows, such as another season or a level that they
    lack. Everywhere else, the new rows overrule what the model has learnt.
    """
    features, labels, head = new.features, new.labels, model.head.output_heads().get(None)
    is_table = isinstance(features, Encoded) and isinstance(features.values, np.ndarray)
    if not is_table or not isinstance(labels, Dense) or labels.shape or head is None:
        return new
    if not (head.picks_one_class or (head.keeps_order and head.response_names is None)):
        return new
    used = np.unique(new.row_numbers())
    table, drawn = as_matrix(features, used), _drawn(summary, inputs, len(new))
    if not len(earlier := drawn[_are_unlike(drawn, table, features.ids)].astype(table.dtype)):
        return new

    def predict(rows: np.ndarray) -> np.ndarray:
        source = evaluation_source(Examples(features.with_values(rows)), _BATCH_SIZE)
        return observe(model, source, [None]).responses[None][:, 0]

    if head.picks_one_class:
        draws = np.random.default_rng(0).random((len(earlier), 1))
        answers = head.decode((predict(earlier).cumsum(axis=1)[:, :-1] <= draws).sum(axis=1))
    else:
        answers = head.decode(predict(earlier)[:, 0])
    if not head.picks_one_class and (times := [dates.time for dates in features.dates]):
        # Half of them are moved to the present. Or else a new level would pass for a season.
        now = np.random.default_rng(0).choice(len(table), len(earlier[::2]))
        earlier[::2, times] = table[now][:, times]
        drawn[:, times] = np.resize(table[:, times], (len(drawn), len(times)))
        known = ~_are_unlike(table, drawn, features.ids)
        answers[::2] = head.decode(predict(earlier[::2])[:, 0])
        if known.any():
            expected = head.decode(predict(table[known])[:, 0])
            answers[::2] = _corrected(answers[::2], expected, labels.values[used[known]])
    weights, rows = new.weights, new.row_numbers()
    if weights is not None:
        usual = np.full(len(earlier), weights.values[rows].mean())
        weights = weights.with_values(np.append(weights.values, usual))
    added = len(features) + np.arange(len(earlier))
    added = np.broadcast_to(added, (*rows.shape[:-1], len(earlier)))
    return replace(
        new,
        features=features.with_values(np.vstack([features.values, earlier])),
        labels=labels.with_values(np.append(labels.values, answers)),
        weights=weights,
        rows=np.hstack([rows, added]),
        groups=None,
    )


def _drawn(summary: Summary, inputs: Input, n_rows: int) -> np.ndarray:
    """Make up about as many earlier rows as there are new ones."""
    first = summary.rows(groups := groups_of(inputs)[0])
    n_draws = min(min(n_rows, summary.n_rows) // len(first), _MAX_DRAWS)
    return np.vstack([first, *(summary.rows(groups, seed) for seed in range(1, n_draws))])


def _are_unlike(rows: np.ndarray, others: np.ndarray, groups: tuple[Ids, ...]) -> np.ndarray:
    """Mark the rows that have a level which the others lack, or a number beyond their range."""
    low, high = others.min(axis=0), others.max(axis=0)
    is_outside = (rows < low - _MARGIN) | (rows > high + _MARGIN)
    # Beyond the range of a few rows lie some others by chance.
    is_outside &= (is_outside.mean(axis=0) > _BY_CHANCE / len(others)) | (low == high)
    for ids in groups:  # These have no range.
        is_outside[:, ids.columns] = False
        if ids.width == 1 and not ids.is_ordered:
            is_outside[:, ids.start] = ~np.isin(rows[:, ids.start], others[:, ids.start])
    return np.asarray(is_outside.any(axis=1))


def _corrected(values: np.ndarray, expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Move predictions by the mean error of others, or by a factor if they are amounts."""
    if min(values.min(), expected.min(), actual.mean()) > 0:
        return np.asarray(values * actual.mean() / expected.mean())
    return np.asarray(values + actual.mean() - expected.mean())
