"""A model's predictions for a table, as Arrow columns."""

from typing import Any

import numpy as np
import pyarrow as pa

from skestim.compat.skcompat import SKCompat
from skestim.spark.columns import Columns

_RESPONSES = {"prediction": "predict", "probability": "predict_proba"}
_EXACT_IN_A_DOUBLE = 2**53


def predicted(model: SKCompat, columns: Columns, table: pa.Table) -> pa.StructArray:
    """Return ``prediction`` and, if there is one, ``probability``; for several labels, structs."""
    methods = [method for method in _RESPONSES.values() if hasattr(model, method)]
    responses, fields = model._respond_all(columns.X(table), methods), {}
    for name, method in _RESPONSES.items():
        values = responses.get(method)
        if columns.labels_as_matrix and isinstance(values, np.ndarray):
            values = dict(zip(columns.labels, np.moveaxis(values, 1, 0), strict=True))
        if values is not None:
            fields[name] = values
    return _to_arrow(fields, _has_huge_classes(model))


def _has_huge_classes(model: SKCompat) -> bool:
    heads = model.estimator_.head_.output_heads().values()
    classes = [head.classes_ for head in heads if hasattr(head, "classes_")]
    return any(c.dtype.kind in "iu" and np.abs(c).max() > _EXACT_IN_A_DOUBLE for c in classes)


def _to_arrow(values: Any, keep_integers: bool) -> pa.Array:
    if isinstance(values, dict):
        fields = [_to_arrow(field, keep_integers) for field in values.values()]
        return pa.StructArray.from_arrays(fields, list(map(str, values)))
    if isinstance(values, list):
        offsets = np.cumsum([0, *map(len, values)], dtype=np.int32)
        return pa.ListArray.from_arrays(offsets, _to_arrow(np.concatenate(values), keep_integers))
    if values.ndim > 1:
        offsets = np.arange(len(values) + 1, dtype=np.int32) * values.shape[1]
        inner = _to_arrow(values.reshape(-1, *values.shape[2:]), keep_integers)
        return pa.ListArray.from_arrays(offsets, inner)
    # Spark's evaluators take doubles only.
    if values.dtype.kind == "f" or (values.dtype.kind in "iu" and not keep_integers):
        return pa.array(values.astype(np.float64))
    return pa.array(values, pa.string() if values.dtype.kind in "OU" and not len(values) else None)
