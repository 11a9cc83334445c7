"""Read a column of an Arrow table."""

from typing import Any

import numpy as np

from skestim.checks import import_extra
from skestim.inputs.parts import Dense, Part, Ragged


def read_column(table: Any, column: str) -> Part:
    """Read scalars as a dense part, and lists as a ragged one."""
    compute = import_extra("pyarrow.compute", "parquet")
    name, values, lengths = f"column {column!r}", table[column].combine_chunks(), []
    while True:
        if values.null_count:
            raise ValueError(f"Found missing values in {name}. Fill in or drop those rows.")
        if not hasattr(values.type, "value_field"):
            break
        lengths.append(compute.list_value_length(values).to_numpy())
        values = values.flatten()
    flat = values.to_numpy(zero_copy_only=False)
    if not lengths:
        return Dense(name, flat)
    if any(np.unique(inner).size > 1 for inner in lengths[1:]):
        raise ValueError(f"The lists in {name} may vary in their outermost length only.")
    steps = flat.reshape(
        int(lengths[0].sum()), *(int(inner.max(initial=0)) for inner in lengths[1:])
    )
    return Ragged(name, steps, np.concatenate([[0], np.cumsum(lengths[0], dtype=np.int64)]))
