"""Notice datasets that do not give what their user is likely to think."""

import inspect
import warnings
from collections import ChainMap
from collections.abc import Mapping
from traceback import walk_stack
from typing import Any

from torch.utils.data import ConcatDataset, Dataset, Subset

from skestim.inputs.collated import LABEL_NAMES
from skestim.inputs.loading.lazy import LazyDataset
from skestim.inputs.loading.loader import Job, Loader
from skestim.inputs.loading.workers import digest_of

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
