"""Read X that is a ``Dataset``, or the list of items that a splitter has made of one."""

import inspect
import warnings
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from traceback import walk_stack
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset

from skestim import integrations
from skestim.compat.labels import without_weightless_rows
from skestim.inputs.collated import (
    Collated,
    Fields,
    ItemLabels,
    collate,
    collate_field,
    collate_inputs,
    is_library_item,
    is_ragged,
    stacked_labels,
)
from skestim.inputs.containers import LazyDataset, check_same_rows
from skestim.inputs.datasets import (
    SAMPLE_ROWS,
    SCAN_ROWS,
    DatasetRows,
    Items,
    joined,
    n_nested_inputs,
    scan_labels,
    unread,
)
from skestim.inputs.labels import read_weights
from skestim.inputs.loader import Begun, Loaded, Loader, Seeding
from skestim.inputs.nested import Tree, leaves, map_leaves
from skestim.inputs.parts import Dense
from skestim.inputs.reading import read_tree
from skestim.model.calling import Arity, arity_of
from skestim.tensors import to_numpy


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
        return is_library_item(row)
    first = row[0]
    if isinstance(first, Mapping) or is_library_item(first):
        return True
    if not isinstance(row, tuple) or not _is_array(first):
        return False
    shapes = [np.shape(x) if not isinstance(x, tuple | Mapping) else None for x in row]
    if len(set(shapes)) > 1 or None in shapes:
        return True
    if row_ndim is not None:
        return row_ndim == np.ndim(first)
    return expects_fields or (len(row) == 1 and isinstance(first, Tensor))


def _is_array(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def items_of(
    loader: Loader, first: Loaded, y: Tree, arity: Arity | None, *, needs_label: bool
) -> Items:
    """Tell a new model's inputs from the label, in a dataset's first batch.

    The last field of a tuple is the label, and a dict has it by name. All else is input. If the
    model does not need that label, the last field is an input where ``forward`` requires it.
    """
    batch = first.batch
    n_fields = len(batch) if isinstance(batch, tuple | list) else 1
    n_inputs = max(n_fields - 1, 1)
    if arity is not None and n_fields > 1:
        n_given = n_nested_inputs(batch) or n_inputs
        if not needs_label and _requires_last_field(arity, n_given, first, y):
            n_inputs = n_fields
        elif n_inputs > max(arity.n_positions, 1):
            n_inputs = 1  # Reading the batch then says that it has too many fields.
    elif arity is None and n_fields == 3 and _may_end_in_label_and_weight(batch):
        raise ValueError(
            f"The items of {loader.name} have 3 fields, which may be (x, label, weight) or two "
            f"inputs and a label, and a factory does not show how many inputs its module takes. "
            f"Give two inputs as ((first, second), label), and weights as sample_weight."
        )
    items = Items(loader, n_inputs)
    features = items.fields(batch).features
    if isinstance(features, dict) and len(features) == 1:
        ((name, values),) = features.items()
        if not isinstance(values, Mapping | tuple):
            return Items(loader, is_named=False, keyword=name)
    return items


def _may_end_in_label_and_weight(batch: Any) -> bool:
    """Tell whether the second of three fields is a single value, or the third a single float."""
    _, second, third = batch

    third = collate_field(third) if isinstance(third, ItemLabels) else third

    def is_single(values: Any) -> bool:
        return isinstance(values, Tensor | np.ndarray) and values.ndim == 1

    if is_single(second) and not is_ragged(second):
        return True
    return is_single(third) and to_numpy(third).dtype.kind == "f"


def _requires_last_field(arity: Arity, n_given: int, first: Loaded, y: Tree) -> bool:
    """Tell whether ``forward`` requires more than the `n_given` inputs before the last field."""
    batch, rows = first
    if arity.n_required > n_given:
        return True
    # skestim can fill the next argument, such as ``mask``, and so could the last field.
    if arity.n_required + len(arity.fillable) <= n_given or is_ragged(tuple(batch)):
        return False
    last = batch[-1]
    if not isinstance(last, Tensor | np.ndarray) or not isinstance(y, Dense):
        return False
    if np.prod(last.shape[1:]) != y.row_size:
        return True
    if rows.max() < len(y) and not np.array_equal(*_flat(last, to_numpy(y.values)[rows])):
        raise ValueError(
            f"The last field of the items differs from {y.name}, so it may be another label or "
            f"the argument {arity.fillable[0]!r} of forward. If it is an input, give items as "
            f"((first, second),). If not, leave it out."
        )
    return False


def _flat(first: Any, second: Any) -> tuple[np.ndarray, np.ndarray]:
    """Flatten two arrays of labels, in one precision if both are floats."""
    first, second = np.ravel(to_numpy(first)), np.ravel(to_numpy(second))
    if first.dtype.kind == second.dtype.kind == "f":
        return first.astype(np.float32), second.astype(np.float32)
    return first, second


def warn_of_frozen_fold(X: Any, *, is_seeded: bool) -> None:
    """Warn if X is the list that cross-validation has made of a dataset that augments."""
    if not isinstance(X, list):
        return
    # The estimator is given only the list, which shows nothing of where it came from. Without
    # this look at the caller's argument, the augmentation would be lost in silence.
    for frame, _ in walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__name__", "").startswith("sklearn.model_selection."):
            whole = frame.f_locals.get("X")
            if not isinstance(whole, Dataset) or isinstance(whole, LazyDataset):
                return
            if Loader(whole, {"collate_fn": list}, "X", _seeding(is_seeded)).is_random():
                warnings.warn(
                    "The dataset's items are random, and scikit-learn has loaded them into a list, "
                    "so each epoch has the same ones. Pass it as skestim.LazyDataset(dataset).",
                    stacklevel=2,
                )
            return


def _seeding(is_seeded: bool) -> Seeding:
    return Seeding.ALL if is_seeded else Seeding.TORCH


def check_same_numbering(X: Any, X_val: Any) -> None:
    """Raise if two datasets say that their labels stand for different classes."""
    numbers, others = _numbering(X), _numbering(X_val)
    names = {number: name for name, number in numbers.items()}
    for name, number in others.items():
        if numbers.get(name, number) != number or names.get(number, name) != name:
            in_X = f"the label {numbers[name]}" if name in numbers else "no label"
            raise ValueError(
                f"X_val numbers its classes in another way than X: {name!r} has the label {number} "
                f"there, and {in_X} in X. If they are folders, see that both have the same ones. "
                f"Or else give y_val."
            )


def _numbering(dataset: Any) -> Mapping[Any, int]:
    """Return each class's label, if the dataset lists its classes."""
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    if isinstance(dataset, ConcatDataset):
        return ChainMap(*map(dict, map(_numbering, dataset.datasets)))
    return integrations.class_numbers(dataset)


@dataclass(frozen=True)
class DatasetReader:
    """Reads datasets for one estimator.

    Attributes
    ----------
    loader_params, module
        The estimator's arguments.
    inputs : tree or None
        The `Layout` of each of the model's inputs, if that is settled.
    is_labelled : bool
        Whether labels are needed, from y or else from the items.
    is_seeded : bool
        Whether the estimator fixes what the dataset draws from Python's and numpy's generators.
    is_raw : bool
        Whether the labels of items are passed on as they are.
    begun : dict or None
        As for a `Loader`.
    """

    loader_params: Any
    module: Any
    inputs: Tree
    is_labelled: bool
    is_seeded: bool
    is_raw: bool
    begun: Begun | None

    def for_prediction(self, X: Any) -> DatasetRows:
        loader = self._loader(X, "X")
        items = Items(loader) if self.inputs is None else self._fitted_items(loader)
        return DatasetRows(Collated("X", None, loader.n_rows or 0), items=items, labels_from=None)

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
        matches_rows = read_y is not None or sample_weight is not None
        first = loader.first_batch(SAMPLE_ROWS, checks_order=matches_rows)
        labels, some_labels = None if read_y is None else read_y(None), None
        items = self._items(loader, first, labels, has_y=read_y is not None)
        unlabelled = DatasetRows(None, items=items, labels_from=None, first=first)
        features, n_rows = unlabelled.read_batch(*first).features, loader.n_rows
        fields = items.fields(first.batch)
        if read_y is not None:
            _warn_of_other_labels(labels, fields.labels, first.rows)
        elif not self.is_labelled:
            _check_no_target(fields)
        else:
            items.labels(fields, len(first.rows))  # Fail before a scan.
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
        if self.inputs is None and loader.is_random():
            warnings.warn(
                f"The items of {loader.name} are random, and are read into memory only once for "
                f"the table encoder. Augment with batch_transform, or give a module of your own.",
                stacklevel=2,
            )
        features, labels, items = [], [], None
        for batch, size in loader.all_batches(SCAN_ROWS):
            items = items or self._items(loader, Loaded(batch, np.arange(size)), None, has_y=has_y)
            fields = items.fields(batch)
            features.append(read_tree(fields.features, loader.name))
            if self.is_labelled and not has_y:
                labels.append(items.labels(fields, size))
        X = map_leaves(joined, *features)
        X = replace(X, keyword=items.keyword) if items and items.keyword else X
        return X, map_leaves(joined, *labels) if labels else None

    def _loader(self, X: Any, name: str) -> Loader:
        dataset = X.to_numpy() if isinstance(X, pd.Series) else X
        default = collate_inputs if self.is_raw else collate
        return Loader(
            dataset, self.loader_params, name, _seeding(self.is_seeded), default, self.begun
        )

    def _items(self, loader: Loader, first: Loaded, y: Tree, *, has_y: bool) -> Items:
        if self.inputs is not None:
            items = self._fitted_items(loader)
        else:
            needs_label = self.is_labelled and not has_y
            items = items_of(loader, first, y, arity_of(self.module), needs_label=needs_label)
        if not self.is_raw:
            return items
        labels = items.fields(first.batch).labels
        stacks = isinstance(labels, ItemLabels) and stacked_labels(labels) is not None
        return replace(items, label_form="stacked" if stacks else "listed")

    def _fitted_items(self, loader: Loader) -> Items:
        if isinstance(self.inputs, dict):
            return Items(loader)
        if isinstance(self.inputs, tuple):
            return Items(loader, len(self.inputs), is_named=False)
        # If `forward` has several arguments, an input of another name may be meant for another.
        arity = arity_of(self.module)
        needs_name = arity is not None and arity.n_positions > 1
        return Items(loader, is_named=False, keyword=self.inputs.keyword if needs_name else None)


def _warn_of_other_labels(y: Tree, of_items: Any, rows: np.ndarray) -> None:
    """Warn if y has the labels of the items in another order. It may well recode them."""
    if not isinstance(y, Dense) or y.row_size != 1 or not isinstance(of_items, Tensor | np.ndarray):
        return
    theirs, all_ours = _flat(of_items, y.values)
    if len(theirs) != len(rows) or rows.max() >= len(y):
        return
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
