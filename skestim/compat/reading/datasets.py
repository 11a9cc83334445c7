"""Read X that is a ``Dataset``, or the list of items that a splitter has made of one."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from skestim.compat.reading.dataset_checks import is_random
from skestim.compat.reading.item_forms import items_of
from skestim.compat.reading.labels import without_weightless_rows
from skestim.inputs.collated import (
    Collated,
    Fields,
)
from skestim.inputs.loading.loader import Loader
from skestim.inputs.loading.rows import (
    DatasetRows,
    Items,
    all_batches,
    first_batch,
    read_labels_of,
    unread,
)
from skestim.inputs.loading.scanning import SCAN_ROWS, joined, scan_labels
from skestim.inputs.named import check_same_rows
from skestim.inputs.nested import Tree, leaves, map_leaves
from skestim.inputs.parts import Dense
from skestim.inputs.reading import read_tree
from skestim.inputs.weights import read_weights
from skestim.tensors import to_numpy


@dataclass(frozen=True)
class DatasetReader:
    """Reads datasets for one estimator.

    Attributes
    ----------
    loader_params, module
        The estimator's arguments.
    inputs : tree or None
        The structure of the model's inputs, if that is settled.
    is_labelled : bool
        Whether labels are needed, from y or else from the items.
    is_seeded : bool
        Whether the estimator fixes what the dataset draws from Python's and numpy's generators.
    """

    loader_params: Any
    module: Any
    inputs: Tree
    is_labelled: bool
    is_seeded: bool

    def for_prediction(self, X: Any) -> DatasetRows:
        items = self._items(self._loader(X, "X"), None, has_y=True)
        features = Collated("X", None, items.loader.n_rows or 0)
        return DatasetRows(features, items=items, labels_from=None)

    def read(
        self,
        X: Any,
        read_y: Callable[[Tree], Tree] | None,
        sample_weight: Any,
        suffix: str,
        *,
        scans: bool,
    ) -> DatasetRows:
        """Load a few items and, if it `scans` and has no y, the labels of all."""
        loader = self._loader(X, f"X{suffix}")
        first = first_batch(loader, checks_order=read_y is not None or sample_weight is not None)
        items = self._items(loader, first[0], has_y=read_y is not None)
        unlabelled = DatasetRows(None, items=items, labels_from=None, first=first)
        features, n_rows = unlabelled.read(*first).features, loader.n_rows
        labels = some_labels = None
        if read_y is not None:
            labels = read_y(None)
            _warn_of_other_labels(labels, items.fields(first[0]).labels, first[1])
        elif not self.is_labelled:
            _check_no_target(items.fields(first[0]))
        else:
            read_labels_of(loader, items.fields(first[0]), len(first[1]))  # Fail before a scan.
            if scans:
                labels, some_labels, n_rows = scan_labels(items)
        if np.isscalar(sample_weight):
            sample_weight = None if n_rows is None else np.full(n_rows, sample_weight)
        weights = read_tree(sample_weight, f"sample_weight{suffix}", read_weights)
        sizes = {part.name: len(part) for part in leaves((labels, weights))}
        check_same_rows(sizes if n_rows is None else {loader.name: n_rows, **sizes})
        examples = replace(
            unlabelled,
            features=unread(features, n_rows or next(iter(sizes.values()), 0)),
            labels=labels,
            weights=weights,
            labels_from="y" if read_y else "items" if self.is_labelled else None,
            some_labels=some_labels,
        )
        return examples if loader.is_iterable else without_weightless_rows(examples)  # type: ignore[return-value]

    def as_arrays(self, X: Any, suffix: str, *, has_y: bool) -> tuple[Any, Any]:
        """Load all items, for a table encoder. Return the features, and labels if it needs some."""
        loader = self._loader(X, f"X{suffix}")
        if loader.has_sampler or loader.batching.get("drop_last"):
            raise ValueError(
                "A sampler or drop_last would be ignored: for the table encoder, the dataset is "
                "read into memory once. Give a module of your own, with encode=False."
            )
        if self.inputs is None and is_random(loader):
            warnings.warn(
                f"The items of {loader.name} are random, and are read into memory only once for "
                f"the table encoder. Augment with batch_transform, or give a module of your own.",
                stacklevel=2,
            )
        features, labels, items = [], [], None
        for batch, size in all_batches(loader, SCAN_ROWS):
            items = items or self._items(loader, batch, has_y=has_y)
            fields = items.fields(batch)
            features.append(read_tree(fields.features, loader.name))
            if self.is_labelled and not has_y:
                labels.append(read_labels_of(loader, fields, size))
        return map_leaves(joined, *features), map_leaves(joined, *labels) if labels else None

    def _loader(self, X: Any, name: str) -> Loader:
        dataset = X.to_numpy() if isinstance(X, pd.Series) else X
        return Loader(dataset, self.loader_params, name, is_seeded=self.is_seeded)

    def _items(self, loader: Loader, batch: Any, *, has_y: bool) -> Items:
        holds_labels = self.is_labelled and not has_y
        return items_of(loader, batch, self.module, self.inputs, holds_labels=holds_labels)


def _warn_of_other_labels(y: Tree, of_items: Any, rows: np.ndarray) -> None:
    """Warn if y has the labels of the items in another order. It may well recode them."""
    if not isinstance(y, Dense) or not isinstance(of_items, Tensor | np.ndarray):
        return
    theirs = np.ravel(to_numpy(of_items))
    if y.row_size != 1 or len(theirs) != len(rows) or rows.max() >= len(y):
        return
    all_ours = np.ravel(to_numpy(y.values))
    if theirs.dtype.kind == all_ours.dtype.kind == "f":
        theirs, all_ours = theirs.astype(np.float32), all_ours.astype(np.float32)
    pairs = set(zip(theirs.tolist(), all_ours[rows].tolist(), strict=True))
    n_theirs = len(set(theirs.tolist()))
    is_recoded = len(pairs) == n_theirs and (theirs.dtype.kind != "f" or n_theirs < len(rows))
    has_same_values = n_theirs > 1 and set(theirs.tolist()) <= set(all_ours.tolist())
    if has_same_values and not is_recoded and any(a != b for a, b in pairs):
        warnings.warn(
            f"{y.name} differs from the labels that the dataset's items hold, and is used in their "
            f"place. If it is in another order, or the dataset shuffles itself, leave it out.",
            stacklevel=2,
        )


def _check_no_target(fields: Fields) -> None:
    features, labels = fields
    if isinstance(labels, Tensor) and labels.shape == getattr(features, "shape", None):
        raise ValueError(
            "Each item has two fields of one shape, and a transformer would ignore the second. If "
            "it is a target, use TorchRegressor. Give two views as ((first, second),)."
        )
