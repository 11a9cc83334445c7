"""Keep a warm fit from forgetting what its new rows do not show, by pseudo-rehearsal."""

from dataclasses import replace

import numpy as np

from skestim.analysis.background import Summary, as_matrix, groups_of
from skestim.analysis.calibration import observe
from skestim.inputs.arrays import evaluation_source
from skestim.inputs.examples import Examples
from skestim.inputs.parts import Dense
from skestim.inputs.schema import Encoded
from skestim.model.model import Model
from skestim.tables.inputs import Input

_MAX_DRAWS, _BATCH_SIZE = 16, 512
_MARGIN = 0.2  # In encoded units. Nearer to the range of the new rows, those speak for themselves.


def with_rehearsed_rows(new: Examples, model: Model, inputs: Input, summary: Summary) -> Examples:
    """Add to some encoded rows made-up earlier ones, with what the model predicts for them.

    Only those are added that lie outside the range of the new rows, such as another season or a
    level that they lack. Everywhere else, the new rows overrule what the model has learnt.
    """
    features, labels, head = new.features, new.labels, model.head.output_heads().get(None)
    is_table = isinstance(features, Encoded) and isinstance(features.values, np.ndarray)
    if not is_table or not isinstance(labels, Dense) or labels.shape or head is None:
        return new
    if not (head.picks_one_class or (head.keeps_order and head.response_names is None)):
        return new
    table = _unlike(as_matrix(features, np.unique(new.row_numbers())), features, inputs, summary)
    if not len(table):
        return new

    source = evaluation_source(Examples(features.with_values(table)), _BATCH_SIZE)
    predicted = observe(model, source, [None]).responses[None][:, 0]
    if head.picks_one_class:
        draws = np.random.default_rng(0).random((len(table), 1))
        answers = head.decode((predicted.cumsum(axis=1)[:, :-1] <= draws).sum(axis=1))
    else:
        answers = head.decode(predicted[:, 0])
    weights, rows = new.weights, new.row_numbers()
    if weights is not None:
        usual = np.full(len(table), weights.values[rows].mean())
        weights = weights.with_values(np.append(weights.values, usual))
    added = np.broadcast_to(len(features) + np.arange(len(table)), (*rows.shape[:-1], len(table)))
    return replace(
        new,
        features=features.with_values(np.vstack([features.values, table])),
        labels=labels.with_values(np.append(labels.values, answers)),
        weights=weights,
        rows=np.hstack([rows, added]),
        groups=None,
    )


def _unlike(new: np.ndarray, features: Encoded, inputs: Input, summary: Summary) -> np.ndarray:
    """Draw about as many rows from the summary as are new, and return those unlike the new ones."""
    groups = groups_of(inputs)[0]
    first = summary.rows(groups)
    n_draws = min(min(len(new), summary.n_rows) // len(first), _MAX_DRAWS)
    table = np.vstack([first, *(summary.rows(groups, seed) for seed in range(1, n_draws))])
    is_outside = (table < new.min(axis=0) - _MARGIN) | (table > new.max(axis=0) + _MARGIN)
    for ids in features.ids:  # These have no range. A level is absent or it is not.
        is_outside[:, ids.columns] = False
        if ids.width == 1 and not ids.is_ordered:
            is_outside[:, ids.start] = ~np.isin(table[:, ids.start], new[:, ids.start])
    return np.asarray(table[is_outside.any(axis=1)], features.values.dtype)
