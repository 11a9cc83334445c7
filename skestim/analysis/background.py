"""Make the background data of Shapley values: a summary of the encoded training table."""

import math
from itertools import accumulate

import numpy as np

from skestim.analysis.function import Groups
from skestim.analysis.summary import Summary
from skestim.inputs.examples import Examples
from skestim.inputs.nested import Tree, leaves
from skestim.tables.inputs import Input, TextInput
from skestim.tensors import to_numpy

# The summary is of a sample of about this many values, but of no fewer rows than this.
_SAMPLE_VALUES, _SAMPLE_ROWS = 1 << 20, 256
_ENOUGH_ROWS = 2000  # Later calls of `partial_fit` leave the summary as it is.


def is_table(fitted: Input) -> bool:
    """Tell whether an input has columns, or is a single one."""
    shape = fitted.layout.shape
    return len(shape) <= 1 and None not in shape and not isinstance(fitted, TextInput)


def groups_of(inputs: Tree) -> tuple[Groups, np.ndarray]:
    """Group the matrix's columns. Also return which of the user's columns each group is."""
    origins, codes = [], []
    starts = accumulate((math.prod(fitted.layout.shape) for fitted in leaves(inputs)), initial=0)
    for fitted, start in zip(leaves(inputs), starts, strict=False):
        if (encoding := fitted.encoding) is None:
            columns = np.arange(math.prod(fitted.layout.shape))
            is_code = np.zeros(len(columns), bool)
        else:
            columns = encoding.origins()
            # The mean of several days of the week is no day.
            is_code = np.array([column.kind == "date" for column in encoding.columns])[columns]
            is_code[[column for ids in encoding.ids for column in ids.columns]] = True
        origins.append(start + columns)
        codes.append(is_code)
    used, of_column = np.unique(np.concatenate(origins), return_inverse=True)
    return Groups(of_column, np.concatenate(codes)), used


def as_matrix(features: Tree, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
    """Put some rows of encoded tables side by side, as floats that hold their values exactly."""
    parts = [np.asarray(to_numpy(part.values[rows])) for part in leaves(features)]
    parts = [part.reshape(len(part), -1) for part in parts]
    dtype = np.float32 if all(np.can_cast(p.dtype, np.float32) for p in parts) else np.float64
    return np.hstack(parts, dtype=dtype) if parts[1:] else parts[0].astype(dtype, copy=False)


def summarise(examples: Examples, inputs: Tree, earlier: Summary | None = None) -> Summary | None:
    """Summarise encoded rows, with any `earlier` ones. Return `None` if they are not a table."""
    if not examples.is_dense or not all(map(is_table, leaves(inputs))):
        return earlier
    if earlier is None and len(examples) < 2:  # The summary of one row would be that row.
        return None
    if earlier is not None and earlier.n_rows >= _ENOUGH_ROWS:
        return earlier
    groups, n_rows = groups_of(inputs)[0], len(examples)
    rows = slice(None) if examples.rows is None else examples.rows
    weights = examples.row_weights()
    n_sampled = max(_SAMPLE_VALUES // len(groups.of_column), _SAMPLE_ROWS)
    if n_rows > n_sampled:
        rows = np.sort(np.random.default_rng(0).choice(examples.row_numbers(), n_sampled, False))
    table = as_matrix(examples.features, rows)
    weights = None if weights is None else weights[rows].astype(np.float64)
    summary = (Summary.of if earlier is None else earlier.with_rows)(table, weights, groups, n_rows)
    _scatter_words(summary.slices, examples.features)
    return summary


def _scatter_words(slices: np.ndarray, features: Tree) -> None:
    """Move each word of a text to another slice, so that no text is kept."""
    start = 0
    for part in leaves(features):
        for ids in getattr(part, "ids", ()):
            for shift, column in enumerate(ids.columns):
                slices[:, start + column] = np.roll(slices[:, start + column], shift)
        start += part.row_size
