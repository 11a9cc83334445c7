"""Give a target that is missing, among several of a row, a weight of zero."""

from dataclasses import replace

import numpy as np
import pandas as pd

from skestim.inputs.examples import Examples
from skestim.inputs.labels import weights_by_output
from skestim.inputs.nested import Key, from_children
from skestim.inputs.parts import Dense, Part
from skestim.tensors import to_numpy


def without_missing(
    examples: Examples, labels: dict[Key, Part], stand_ins: dict[Key, object]
) -> Examples:
    """Return examples in which a real label of no weight stands in for each missing one.

    `labels` are theirs by output. `stand_ins` are for an output that these rows have no label of.
    """
    gaps = {key: _gaps(part) for key, part in labels.items()}
    if all(gap is None for gap in gaps.values()):
        return examples
    labels, weights = dict(labels), weights_by_output(examples.weights, labels)
    for key, gap in gaps.items():
        if gap is None:
            continue
        part = labels[key]
        labels[key] = _filled(part, gap, stand_ins.get(key))
        given = weights[key].values if key in weights else np.ones(len(part))
        known = ~gap[:, 0] if part.shape == (1,) else ~gap
        weights[key] = Dense(f"the weights of {part.name}", (known.T * given.T).T)
    if None in labels:
        return replace(examples, labels=labels[None], weights=weights[None])
    template = examples.labels if isinstance(examples.labels, tuple) else {}
    by_output = {key: weights.get(key) for key in labels}
    return replace(
        examples, labels=from_children(labels, template), weights=from_children(by_output, template)
    )


def _gaps(part: Part) -> np.ndarray | None:
    if not isinstance(part, Dense) or getattr(part.values, "is_meta", False):
        return None
    values = to_numpy(part.values)
    gaps = pd.isna(values) if values.dtype.kind in "fO" else None
    return gaps if gaps is not None and gaps.any() else None


def _filled(part: Part, gaps: np.ndarray, stand_in: object) -> Part:
    """Fill each column with a middling label, on which every loss is finite."""
    values = to_numpy(part.values).reshape(len(part), -1).copy()
    for number, (column, is_gap) in enumerate(
        zip(values.T, gaps.reshape(values.shape).T, strict=True)
    ):
        known = column[~is_gap]
        if len(known):
            column[is_gap] = np.sort(known)[len(known) // 2]
        elif stand_in is not None:
            column[:] = np.resize(np.asarray(stand_in), values.shape[1])[number]
        else:
            raise ValueError(f"Every value in {part.column_name(number)} is missing, or NaN.")
    if values.dtype == object:
        values = np.array(values.tolist())
    return part.with_values(values.reshape(gaps.shape))
