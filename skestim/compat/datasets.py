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
from torch import Tensor, nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset

from skestim.arguments import parameters_of, unwrapped
from skestim.compat.labels import without_weightless_rows
from skestim.inputs.collated import (
    LABEL_NAMES,
    Collated,
    Fields,
    is_graph,
    is_text,
)
from skestim.inputs.loading.lazy import LazyDataset
from skestim.inputs.loading.loader import Job, Loader
from skestim.inputs.loading.rows import (
    SCAN_ROWS,
    DatasetRows,
    Items,
    all_batches,
    first_batch,
    joined,
    read_labels_of,
    scan_labels,
    unread,
)
from skestim.inputs.loading.workers import digest_of
from skestim.inputs.named import check_same_rows
from skestim.inputs.nested import Tree, leaves, map_leaves
from skestim.inputs.parts import Dense
from skestim.inputs.reading import read_tree
from skestim.inputs.weights import read_weights
from skestim.model.calling import DICT_ARGUMENTS
from skestim.model.modules import check_not_scripted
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


_TRIED_ROWS = 8


def is_random(loader: Loader) -> bool:
    """Tell whether the same rows give other items under another seed."""
    if loader.is_iterable or loader.has_workers or not loader.runs_users_code:
        return False
    jobs = [Job(loader.spread_rows(_TRIED_ROWS), seed) for seed in range(2)]
    return len(set(map(digest_of, loader.batches_of_rows()(jobs)))) > 1


def warn_of_frozen_fold(X: Any, *, is_seeded: bool) -> None:
    """Warn if X is the list that cross-validation has made of a dataset that augments."""
    if not isinstance(X, list):
        return
    # The estimator is given only the list. The dataset is an argument of the function that calls.
    for frame, _ in walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__name__", "").startswith("sklearn.model_selection."):
            whole = frame.f_locals.get("X")
            if not isinstance(whole, Dataset) or isinstance(whole, LazyDataset):
                return
            if is_random(Loader(whole, {"collate_fn": list}, "X", is_seeded=is_seeded)):
                warnings.warn(
                    "The dataset's items are random, and scikit-learn has loaded them into a list, "
                    "so each epoch has the same ones. Pass it as skestim.LazyDataset(dataset).",
                    stacklevel=2,
                )
            return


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
    """Return each class's label, as the datasets of torchvision and Hugging Face declare it."""
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    if isinstance(dataset, ConcatDataset):
        return ChainMap(*map(dict, map(_numbering, dataset.datasets)))
    if getattr(dataset, "target_transform", None) is not None:  # It may number them anew.
        return {}
    if isinstance(numbers := getattr(dataset, "class_to_idx", None), Mapping):
        return numbers
    names = getattr(dataset, "classes", None)
    if isinstance(features := getattr(dataset, "features", None), Mapping):
        names = next(
            (getattr(features[n], "names", None) for n in LABEL_NAMES if n in features), None
        )
    if not (isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)):
        return {}
    return {name: number for number, name in enumerate(names)}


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
