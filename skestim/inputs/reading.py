"""Read whatever container the user has into a tree of parts."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch.utils.data import DataLoader, Dataset

from skestim.checks import MAX_DEPTH
from skestim.inputs.containers import Inputs
from skestim.inputs.frames import as_frame, column_values, frame_values, records_as_frame
from skestim.inputs.nested import Tree, child_name
from skestim.inputs.parts import Dense, Part, Ragged, Sparse
from skestim.tensors import to_numpy

_BLOCK = 1 << 20  # Values checked at a time, so that no temporary is as large as the data.


def read_tree(
    data: Any, name: str, read: Callable[[Any, str], Any] | None = None, depth: int = 0
) -> Tree:
    """Apply `read`, by default `read_part`, to each array in `data`."""
    if data is None:
        return None
    if isinstance(data, np.ndarray):
        return (read or read_part)(data, name)
    if depth > MAX_DEPTH:
        raise ValueError(
            f"{name.partition('[')[0]} nests more than {MAX_DEPTH} deep. Does it contain itself?"
        )
    if isinstance(data, Mapping | Inputs) and not sparse.issparse(data):  # DOK is a dict too.
        if not (keys := data.keys()):
            raise ValueError(f"{name} is an empty dict.")
        return {key: read_tree(data[key], child_name(name, key), read, depth + 1) for key in keys}
    if isinstance(data, tuple) and not _is_tuple_of_rows(data):
        return tuple(read_tree(x, child_name(name, i), read, depth + 1) for i, x in enumerate(data))
    return (read or read_part)(data, name)


def _is_tuple_of_rows(data: tuple[Any, ...]) -> bool:
    """Tell ``((1, 2), (3, 4))``, a matrix, from ``(array, array)``, two inputs."""
    while data and isinstance(data[0], tuple):
        data = data[0]
    return not data or np.isscalar(data[0])


def read_part(data: Any, name: str) -> Part:
    """Read one array, frame, tensor, sparse matrix or list, copying it only if it must."""
    if isinstance(data, Part):
        return data
    if type(data) is np.ndarray and data.dtype != object:
        return Dense(name, _read_array(data, name))
    if isinstance(data, Dataset | DataLoader | Iterator) or callable(data):
        raise TypeError(
            f"{name} is a {type(data).__name__}, not data in memory. Streams go to the core: "
            f"Estimator(module, head).train(stream)."
        )
    if isinstance(data, torch.Tensor):
        return _read_tensor(data.detach(), name)
    if sparse.issparse(data):
        return _read_sparse(data, name)
    if (frame := as_frame(data, name)) is not None:
        return Dense(name, _read_array(frame_values(frame), name), frame)
    if isinstance(data, pd.Series):
        data = column_values(data)
    elif isinstance(data, np.ma.MaskedArray):
        data = np.ma.filled(data * 1.0, np.nan) if np.ma.is_masked(data) else data.data
    elif not isinstance(data, list | tuple | np.memmap):
        data = np.asarray(data)

    if isinstance(data, list | tuple) or (data.dtype == object and data.ndim == 1):
        if len(data) and _is_sequence(data[0]):
            return _read_rows(data, name)
        data = _from_list(data) if isinstance(data, list | tuple) else data
    return Dense(name, _read_array(data, name))


def read_table(data: Any, name: str) -> Part:
    """Read one input. A frame is kept as the part's values, since it may yet be encoded."""
    if isinstance(data, Part):
        return data
    frame = records_as_frame(data) if isinstance(data, list) else as_frame(data, name)
    return read_part(data, name) if frame is None else Dense(name, frame, frame)


def _is_sequence(row: Any) -> bool:
    return isinstance(row, list | tuple | range) or getattr(row, "ndim", 0) > 0


def _from_list(rows: Any) -> np.ndarray:
    values = np.asarray(rows)
    if values.dtype.kind == "U":
        # numpy writes numbers and NaN out as text when they stand beside a string.
        objects = np.asarray(rows, dtype=object)
        if pd.api.types.infer_dtype(objects.ravel(), skipna=False) != "string":
            return objects
    return values


def _read_array(values: np.ndarray, name: str) -> np.ndarray:
    if values.ndim == 0:
        raise ValueError(f"{name} must have one entry per row, got {values!r}.")
    if values.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: split {name} into real numbers.")
    if values.dtype == object:
        kind = pd.api.types.infer_dtype(values.ravel(), skipna=False)
        if kind in ("integer", "boolean", "floating", "mixed-integer-float", "decimal"):
            return values.astype({"integer": np.int64, "boolean": bool}.get(kind, np.float64))
    return values


def _read_tensor(tensor: torch.Tensor, name: str) -> Part:
    if tensor.is_nested:
        return _read_rows(np.fromiter(tensor.unbind(), dtype=object), name)
    if tensor.layout != torch.strided:
        entries = tensor.cpu().to_sparse_coo().coalesce()
        coordinates = tuple(entries.indices().numpy())
        return _read_sparse(sparse.coo_array((entries.values(), coordinates), tensor.shape), name)
    if tensor.is_cpu or tensor.ndim == 0 or tensor.is_complex():
        return Dense(name, _read_array(to_numpy(tensor), name))
    return Dense(name, tensor)


def _read_sparse(data: Any, name: str) -> Sparse:
    if data.ndim != 2:
        raise ValueError(f"{name} is sparse with {data.ndim} dimensions; it must have two.")
    matrix = sparse.csr_array(data)
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return Sparse(name, _read_array(matrix.data, name), matrix)


def _read_rows(rows: Any, name: str) -> Part:
    """Read a list of rows: dense if they have one length, and ragged otherwise.

    An object array of rows is always ragged: numpy would have made a matrix of anything else.
    """
    try:
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        if isinstance(rows[0], list | tuple | range):
            steps = _from_list([step for row in rows for step in row])
        else:
            arrays = [np.asarray(to_numpy(row)) for row in rows]
            # An empty row may have any dtype, and must not turn ids into floats.
            steps = np.concatenate([array for array in arrays if len(array)] or arrays)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"The rows of {name} must all be sequences, and may differ in length only: {error}"
        ) from error
    steps = _read_array(steps, name)
    if not isinstance(rows, np.ndarray) and (lengths == lengths[0]).all():
        return Dense(name, steps.reshape(len(rows), lengths[0], *steps.shape[1:]))
    return Ragged(name, steps, np.concatenate([[0], np.cumsum(lengths)]))


def check_numeric(part: Part, remedy: str) -> None:
    """Refuse a part that holds anything but numbers."""
    if part.is_numeric:
        return
    for position, value in np.ndenumerate(part.values):
        if not isinstance(value, int | float | np.number | np.bool_):
            shown = value.item() if isinstance(value, np.generic) else value
            raise ValueError(
                f"Found {shown!r} in {part.column_name(position[-1])}, which must hold numbers. "
                f"{remedy}"
            )
    raise ValueError(f"{part.name} mixes types of values, and must hold numbers. {remedy}")


def check_finite(part: Part, remedy: str) -> None:
    """Refuse a part that holds NaN or infinity, and say where."""
    values = part.values
    is_tensor = isinstance(values, torch.Tensor)
    if values.is_meta if is_tensor else values.dtype.kind != "f":
        return
    step = max(1, _BLOCK // max(part.row_size, 1)) if values.ndim > 1 else _BLOCK
    for start in range(0, len(values), step):
        block = values[start : start + step]
        if not (block.isfinite() if is_tensor else np.isfinite(block)).all():
            block = to_numpy(block)
            position = tuple(np.argwhere(~np.isfinite(block))[0])
            column = position[-1]
            if isinstance(part, Sparse):
                column = part.matrix.indices[start + column]
            problem = "NaN" if np.isnan(block[position]) else "infinity"
            raise ValueError(f"Found {problem} in {part.column_name(int(column))}. {remedy}")
