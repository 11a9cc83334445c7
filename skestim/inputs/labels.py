"""Read `sample_weight` and `label_shapes`, and match them with each output's labels."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from skestim.checks import check_count
from skestim.inputs.nested import Key, Tree, child_name, children
from skestim.inputs.parts import Dense, Part, Ragged, Sparse
from skestim.inputs.reading import check_finite, check_numeric, read_part
from skestim.tensors import to_numpy


def read_weights(data: Any, name: str) -> Part:
    """Read one array of weights, as float64."""
    part = read_part(data, name)
    if isinstance(part, Sparse):
        raise ValueError(f"{name} cannot be sparse.")
    remedy = "Weights must be finite and not negative."
    check_numeric(part, remedy)
    part = part.with_values(np.asarray(to_numpy(part.values), np.float64))
    check_finite(part, remedy)
    if (part.values < 0).any():
        raise ValueError(f"Negative values in {name}. {remedy}")
    return part.with_values(part.values[:, 0]) if part.shape == (1,) else part


def given_by_output(weights: Tree, keys: list[Key]) -> dict[Key, Part]:
    """Give each output its weights. One array serves all; outputs not named have none."""
    if weights is None:
        return {}
    if isinstance(weights, Dense) and weights.shape and weights.columns and None not in keys:
        columns = zip(weights.columns, weights.values.T, strict=True)
        weights = {name: Dense(child_name(weights.name, name), values) for name, values in columns}
    given = dict.fromkeys(keys, weights) if isinstance(weights, Part) else children(weights)
    if unknown := [key for key in given if key not in keys]:
        outputs = "a single output" if None in keys else f"the outputs {keys}"
        raise ValueError(f"sample_weight has entries for {unknown}, but the model has {outputs}.")
    return {key: part for key, part in given.items() if part is not None}


def weights_by_output(weights: Tree, labels: dict[Key, Part]) -> dict[Key, Part]:
    """Give each output its weights, checked against its labels."""
    given = given_by_output(weights, list(labels))
    return {key: _matched_to_labels(part, labels[key]) for key, part in given.items()}


def _matched_to_labels(weights: Part, labels: Part) -> Part:
    if not weights.shape:
        return weights
    if isinstance(labels, Ragged):
        steps = weights.as_ragged() if isinstance(weights, Dense) else weights
        if isinstance(steps, Ragged) and len(steps.shape) == 1:
            check_same_lengths(steps, labels)
            return steps
    elif isinstance(weights, Ragged) and labels.shape[:1] == (weights.lengths().min(),):
        if len(weights.values) == len(labels) * weights.lengths().min():
            return Dense(weights.name, weights.values.reshape(len(labels), -1))
    elif weights.shape == labels.shape[: len(weights.shape)]:
        return weights.with_columns(labels.columns) if isinstance(weights, Dense) else weights
    raise ValueError(
        f"{weights.name} has shape {weights.shape} per row, and {labels.name} has shape "
        f"{labels.shape}. Give one weight per row, or one per step of the labels."
    )


def check_same_lengths(first: Ragged, second: Ragged) -> None:
    """Refuse two sets of sequences whose lengths differ in any row."""
    if not np.array_equal(first.offsets, second.offsets):
        row = int(np.flatnonzero(first.lengths() != second.lengths())[0])
        raise ValueError(
            f"Row {row} has {first.lengths()[row]} steps in {first.name} and "
            f"{second.lengths()[row]} in {second.name}. They must have the same lengths."
        )


def value_weights(labels: Part, weights: Part | None, rows: np.ndarray | None) -> np.ndarray:
    """Return a weight for each stored label value. Rows that are not in `rows` weigh nothing."""
    by_row = np.ones(len(labels))
    if rows is not None:
        by_row = np.zeros(len(labels))
        for member_rows in np.atleast_2d(rows):
            by_row[member_rows] = 1
    if weights is not None and not weights.shape:
        by_row = by_row * weights.values
    leading = np.repeat(by_row, labels.lengths()) if isinstance(labels, Ragged) else by_row
    if weights is not None and weights.shape:
        leading = (weights.values.T * leading).T
    return np.broadcast_to(leading.T, labels.values.shape[::-1]).T


def row_totals(weights: Part) -> np.ndarray:
    """Add up the weights within each row."""
    if isinstance(weights, Ragged):
        rows = np.repeat(np.arange(len(weights)), weights.lengths())
        return np.bincount(rows, weights.values, len(weights))
    return np.asarray(weights.values.reshape(len(weights), -1).sum(axis=1))


def shapes_by_label(label_shapes: Any, keys: list[Key]) -> dict[Key, tuple[int, ...]]:
    """Return the declared shape of one row, for each label that has one.

    `label_shapes` is one shape, a list with a shape for each label, or a dict of shapes by name.
    """
    if label_shapes is None:
        return {}
    if isinstance(label_shapes, Mapping):
        if unknown := [key for key in label_shapes if key not in keys]:
            labels = "y is a single array" if keys == [None] else f"the labels are {keys}"
            raise ValueError(f"label_shapes has entries for {unknown}, but {labels}.")
        given = dict(label_shapes)
    else:
        is_list = isinstance(label_shapes, Sequence) and any(
            not isinstance(size, Integral) for size in label_shapes
        )
        shapes = label_shapes if is_list else [label_shapes]
        if len(shapes) != len(keys):
            raise ValueError(
                f"label_shapes has {len(shapes)} shapes, and there are {len(keys)} labels. Give "
                f"one for each, or a dict by name."
            )
        given = dict(zip(keys, shapes, strict=True))
    return {key: _row_shape(shape) for key, shape in given.items() if shape is not None}


def _row_shape(shape: Any) -> tuple[int, ...]:
    sizes = list(shape) if isinstance(shape, Sequence) else [shape]
    if sizes[:1] == [-1]:
        sizes = sizes[1:]
    return tuple(check_count("Each size in label_shapes", size) for size in sizes)
