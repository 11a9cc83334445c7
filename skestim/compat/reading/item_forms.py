"""Tell a dataset from data in memory, and an item's features from its label."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from skestim.arguments import parameters_of
from skestim.inputs.collated import (
    LABEL_NAMES,
    is_graph,
    is_text,
)
from skestim.inputs.loading.loader import Loader
from skestim.inputs.loading.rows import (
    Items,
)
from skestim.inputs.nested import Tree
from skestim.model.calling import DICT_ARGUMENTS
from skestim.model.modules import check_not_scripted
from skestim.nn.recipe import unwrapped


def is_dataset(X: Any, loader_params: Any, *, expects_fields: bool, row_ndim: int | None) -> bool:
    """Tell whether X is a dataset, or a list of the items of one.

    A tuple of like arrays may also be a matrix. It is an item if the caller `expects_fields`, or if
    each has as many axes as the `row_ndim` of a fitted model.
    """
    if isinstance(X, DataLoader):
        raise TypeError(
            "X is a DataLoader. Pass its dataset, with the estimator's batch_size and shuffle, and "
            "its other settings in loader_params."
        )
    if isinstance(X, Dataset) or hasattr(type(X), "__getitems__"):
        return True
    if loader_params and isinstance(X, list | np.ndarray | Tensor | pd.Series):
        return True
    is_indexed = isinstance(X, list) or (
        type(X).__module__ != "builtins"
        and all(hasattr(type(X), name) for name in ("__getitem__", "__len__"))
        and not any(hasattr(X, name) for name in ("shape", "keys", "__array__"))
    )
    return is_indexed and len(X) > 0 and _is_item(X[0], expects_fields, row_ndim)


def _is_item(row: Any, expects_fields: bool, row_ndim: int | None) -> bool:
    if isinstance(row, Mapping):  # A table's record holds single values.
        return any(map(_is_array, row.values()))
    if not isinstance(row, tuple | list) or not row:
        return is_graph(row)
    first = row[0]
    if isinstance(first, Mapping) or is_graph(first):
        return True
    if not isinstance(row, tuple) or not _is_array(first):
        return False
    shapes = [np.shape(x) if not isinstance(x, tuple | Mapping) else None for x in row]
    if len(set(shapes)) > 1 or None in shapes:
        return True
    if row_ndim is not None:
        return row_ndim == np.ndim(first)
    return expects_fields or (len(row) == 1 and isinstance(first, Tensor))


def takes_several_inputs(module: Any) -> bool:
    """Tell whether ``forward`` must be given more than one input."""
    return len(_positions(module)[0]) > 1


def _is_array(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def items_of(loader: Loader, batch: Any, module: Any, inputs: Tree, *, holds_labels: bool) -> Items:
    """Decide which fields are features: by a fitted model's `inputs`, or else by ``forward``."""
    required, n_positions = _positions(module)
    if inputs is not None:
        n_inputs = len(inputs) if isinstance(inputs, tuple) else 1
        return Items(loader, n_inputs, not isinstance(inputs, dict))
    n_fields = len(batch) if isinstance(batch, tuple | list) else 1
    n_inputs = n_fields - 1 if 1 < n_fields - 1 <= n_positions else 1
    if len(required) >= n_fields and not holds_labels:
        n_inputs = n_fields
    first = batch[0] if isinstance(batch, tuple | list) else batch
    if isinstance(first, tuple | list) and len(first) == len(required):
        n_inputs = len(first)
    whole = isinstance(first, Mapping) and len(required) == 1 and required[0] not in first
    if isinstance(first, dict) and not n_positions:  # A factory's module gets a lone input so.
        whole = sum(key not in LABEL_NAMES and not is_text(x) for key, x in first.items()) == 1
    elif isinstance(first, dict):
        whole = whole and required[0] not in DICT_ARGUMENTS
    return Items(loader, max(n_inputs, 1), whole)


def _positions(module: Any) -> tuple[list[str], int]:
    """Return the inputs that ``forward`` must be given, and how many it can take by position."""
    check_not_scripted(module := unwrapped(module))
    cls = module if isinstance(module, type) else type(module)
    if not issubclass(cls, nn.Module):
        return [], 0
    _, *parameters = parameters_of(cls.forward).values()
    inputs = [
        p
        for p in parameters
        if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) and p.name not in LABEL_NAMES
    ]
    padding = ("lengths", "mask")
    required = [p.name for p in inputs if p.default is p.empty and not p.name.endswith(padding)]
    return required, len(inputs)
