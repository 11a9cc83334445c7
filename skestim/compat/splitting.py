"""Decide whether a fit stops early, and hold rows out for its validation."""

import copy
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from skestim.checks import check_choice, check_count, check_number, is_auto, listing, unless_auto
from skestim.inputs.examples import Examples
from skestim.inputs.nested import leaves
from skestim.recipe import Recipe
from skestim.tables.cells import folded
from skestim.tensors import to_numpy


@dataclass(frozen=True)
class Groups:
    """Each row's group.

    Attributes
    ----------
    codes : ndarray of int
        Numbered by first appearance, so that a split does not depend on how groups are named.
    values : ndarray
        As they were given, with one spelling for each group.
    """

    codes: np.ndarray
    values: np.ndarray

    @classmethod
    def read(cls, groups: Any, n_rows: int) -> Self:
        """Check the user's argument. `n_rows` is zero for a dataset that has no length."""
        values = np.asarray(pd.Series(groups) if isinstance(groups, list) else to_numpy(groups))
        if values.shape[1:] == (1,):
            values = values[:, 0]
        if values.ndim != 1 or (n_rows and len(values) != n_rows):
            got = repr(groups) if not values.ndim else f"the shape {values.shape}"
            raise ValueError(
                f"groups must have one value for each of the {n_rows} rows of X, as in "
                f'groups=X["customer"], and has {got}.'
            )
        codes, names = pd.factorize(values)
        if (codes < 0).any():
            raise ValueError(
                f"groups has {(codes < 0).sum()} missing values, the first in row "
                f"{codes.argmin()}. Give each such row a group, perhaps one of its own."
            )
        # Two spellings of one name are one group. If they are not, the split is still honest.
        keys = pd.Series([folded(x) if isinstance(x, str) else x for x in names], dtype=object)
        codes = pd.factorize(keys)[0][codes]
        return cls(codes, values[np.unique(codes, return_index=True)[1]][codes])

    def shared(self, first: np.ndarray, second: np.ndarray) -> str:
        """Spell out a few groups that have rows among both, or nothing if there is none."""
        rows = second[np.isin(self.codes[second], self.codes[first])]
        return listing(pd.unique(self.values[rows]), limit=3)


_MAX_SPLITS = 1000  # `LeavePOut` has billions.


class Split(NamedTuple):
    """Row numbers. Where the members of an ensemble have splits of their own, matrices."""

    training: np.ndarray
    validation: np.ndarray


def is_splitter(value: Any) -> bool:
    """Tell whether a value is one of scikit-learn's splitters, or a list of splits."""
    return isinstance(value, list | tuple) or (hasattr(value, "split") and type(value) is not str)


def split_rows(
    rows: np.ndarray, fraction: float, seed: int, classes: np.ndarray | None, n_members: int
) -> Split:
    """Hold out a share of the rows, stratified if there are `classes`."""
    held = _draw(rows, round(fraction * len(rows)), seed, classes, n_members)
    if not held:
        raise ValueError(
            f"Early stopping has no row to validate on, with n_samples={len(rows)} and a row of "
            f"each class to train on. Give X_val, or set early_stopping=False."
        )
    return _by_member([Split(np.setdiff1d(rows, x, assume_unique=True), x) for x in held], seed)


def split_groups(
    rows: np.ndarray,
    fraction: float,
    seed: int,
    classes: np.ndarray | None,
    n_members: int,
    groups: Groups,
) -> Split:
    """Hold out whole groups, with about that share of the rows."""
    codes = np.unique(groups.codes[rows], return_inverse=True)[1]
    sizes, rarest = np.bincount(codes), None
    if classes is not None:  # A group counts as of its rarest class.
        rank = np.argsort(np.argsort(np.bincount(classes[rows]), kind="stable"))
        np.minimum.at(rarest := np.full(len(sizes), len(rank)), codes, rank[classes[rows]])
    # A group with much of the data is always trained on.
    usual = np.flatnonzero(sizes <= 2 * max(fraction * len(rows), np.median(sizes)))
    n_held = round(min(fraction * len(rows) / sizes[usual].mean(), max(fraction, 0.5) * len(sizes)))
    held = _draw(usual, n_held, seed, rarest, n_members)
    held = held or _draw(np.arange(len(sizes)), 1, seed, rarest, n_members)
    if not held:
        kept = "one" if classes is None else "one of each class"
        raise ValueError(
            f"Early stopping has no group to validate on: groups has only {len(sizes)}, and {kept} "
            f"is needed to train on. Give X_val, or set early_stopping=False."
        )
    masks = (np.isin(codes, chosen) for chosen in held)
    return _by_member([Split(rows[~mask], rows[mask]) for mask in masks], seed)


def split_with(
    splitter: Any,
    X: Any,
    y: Any,
    groups: Groups | None,
    in_use: np.ndarray,
    seed: int,
    n_members: int,
) -> Split:
    """Take a splitter's last split or, for an ensemble, one for each member.

    `in_use` marks the rows that have weight.
    """
    if isinstance(splitter, type):
        raise ValueError(f"validation_fraction takes {splitter.__name__}(), and not the class.")
    name = "validation_fraction"
    name += "" if isinstance(splitter, list | tuple) else f"={type(splitter).__name__}"
    try:
        last, is_trained = deque[Split](maxlen=n_members), np.zeros(len(in_use), bool)
        for split in _splits(splitter, X, y, groups, np.arange(len(in_use)), seed):
            last.append(split)
            is_trained[split.training] = True
    except (ValueError, IndexError, TypeError) as error:
        raise ValueError(f"{name} cannot split these {len(in_use)} rows: {error}") from error
    if not last:
        raise ValueError(f"{name} gives no split.")
    # In time order, no split trains on the newest rows, and the earlier ones have far fewer rows.
    newest = [split for split in last if not is_trained[split.validation].any()]
    splits = [Split(*(rows[in_use[rows]] for rows in split)) for split in newest[-1:] or last]
    for split in splits:
        _check(split, groups, name)
    return _by_member(list(islice(cycle(splits), n_members)) if splits[1:] else splits, seed)


def _splits(
    splitter: Any, X: Any, y: Any, groups: Groups | None, rows: np.ndarray, seed: int
) -> Iterator[Split]:
    pairs: Iterable[Any] = splitter
    if len(folds := getattr(splitter, "test_fold", rows)) != len(rows):
        raise ValueError(f"its test_fold has {len(folds)} entries.")
    with warnings.catch_warnings():
        # `_check` says more, where it matters.
        warnings.filterwarnings("ignore", "The groups parameter is ignored")
        if hasattr(splitter, "split"):
            splitter = copy.deepcopy(splitter)
            if getattr(splitter, "random_state", 0) is None:
                splitter.random_state = seed % 2**32
            pairs = splitter.split(X, y, None if groups is None else groups.values)
    for pair in islice(pairs, _MAX_SPLITS):
        yield Split(*(np.unique(rows[np.asarray(x)]) if len(x) else rows[:0] for x in pair))


def _check(split: Split, groups: Groups | None, name: str) -> None:
    for side, rows in zip(("train", "validate"), split, strict=True):
        if not len(rows):
            raise ValueError(f"{name} leaves no row with any weight to {side} on.")
    if len(both := np.intersect1d(*split, assume_unique=True)):
        raise ValueError(f"{name} validates on rows that it trains on, such as row {both[0]}.")
    if groups is not None and (shared := groups.shared(*split)):
        raise ValueError(
            f"{name} puts the groups {shared} on both sides. Use a splitter that keeps groups "
            f"whole, such as GroupKFold, or give fit no groups. Under metadata routing, that is "
            f"set_fit_request(groups=False)."
        )


def _draw(
    items: np.ndarray, n_held: int, seed: int, classes: np.ndarray | None, n_members: int
) -> list[np.ndarray]:
    """Return the items that each member holds out. They overlap as little as they can.

    Unlike ``train_test_split``, this takes classes with a single item: each keeps one to train on.
    """
    order = np.random.default_rng(seed).permutation(items)
    train_only = np.zeros(len(order), bool)
    train_only[0] = True
    if classes is not None:
        order = order[np.argsort(classes[order], kind="stable")]
        train_only[1:] = classes[order[1:]] != classes[order[:-1]]
    candidates = order[~train_only]
    if not len(candidates):
        return []
    n_held = min(max(n_held, 1), len(candidates))
    starts = (np.arange(n_members)[:, None] + 0.5) / n_members
    places = (np.arange(n_held) + starts) * len(candidates) / n_held
    return list(np.sort(candidates[places.astype(np.int64)]))


def _by_member(splits: list[Split], seed: int) -> Split:
    """Stack the members' splits. All need as many rows, so one with fewer repeats some."""
    rng = np.random.default_rng(seed)

    def stacked(sides: tuple[np.ndarray, ...]) -> np.ndarray:
        is_small = max(rows[-1] for rows in sides) < 2**31
        result = np.empty((len(sides), max(map(len, sides))), np.int32 if is_small else np.int64)
        for filled, rows in zip(result, sides, strict=True):
            is_short = len(rows) < len(filled)
            filled[:] = np.resize(rng.permutation(rows), len(filled)) if is_short else rows
        return result if len(sides) > 1 else result[0]

    return Split(*map(stacked, zip(*splits, strict=True)))


_FEW_ROWS = 32


class FitSettings(NamedTuple):
    """`SKCompat`'s arguments of the same names. Not each estimator has the last two."""

    batch_size: int | str
    steps_per_epoch: int | None
    max_epochs: int | str
    shuffle: bool
    early_stopping: bool | str
    validation_fraction: Any
    patience: Any
    monitor: Any
    scoring: Any
    encode: Any
    class_weight: Any = None
    scale_target: Any = "auto"


def stops_early(
    settings: FitSettings,
    recipe: Recipe,
    n_rows: int,
    *,
    has_validation: bool,
    partial: bool = False,
    steps: int | None = None,
    is_asked_for: bool = False,
) -> bool:
    """Tell whether this fit stops early. With "auto" it does if validation `is_asked_for`."""
    choice = check_choice("early_stopping", settings.early_stopping, ["auto", True, False])
    if not is_auto(settings.patience):
        check_count("patience", settings.patience)
    if isinstance(fraction := settings.validation_fraction, Iterator):
        raise ValueError("validation_fraction is used up after one fit. Give its splits as a list.")
    if not is_auto(fraction) and not is_splitter(fraction):
        check_number("validation_fraction", fraction, high=1, above=True)
    if not partial:  # Settings that are meant for `fit` may stay set during `partial_fit`.
        _check_not_ignored(settings, has_validation)
    if not is_auto(choice):
        if choice and partial:
            raise ValueError(
                "partial_fit trains for one epoch, so early_stopping=True would be ignored. Use "
                "fit, or watch the val_ entries of history_ yourself."
            )
        return bool(choice)
    if partial:
        return False
    if not all(map(is_auto, (settings.patience, settings.validation_fraction, settings.monitor))):
        return True
    if has_validation or is_asked_for:
        return True
    epochs = check_count("max_epochs", unless_auto(settings.max_epochs, recipe.epochs))
    is_long = steps is None and epochs >= recipe.epochs_to_validate
    return is_long and n_rows >= recipe.rows_to_validate


def count_rows(examples: Examples, recipe: Recipe) -> int:
    """Return the number of rows. Where there are barely enough to validate, copies count once."""
    n_rows, parts = len(examples), leaves(examples.features)
    is_barely = recipe.rows_to_validate <= n_rows < _FEW_ROWS
    if not is_barely or not examples.is_dense:
        return n_rows
    tables = [np.asarray(to_numpy(part.values))[examples.row_numbers()].tolist() for part in parts]
    return len(set(map(repr, zip(*tables, strict=True))))


def _check_not_ignored(settings: FitSettings, has_validation: bool) -> None:
    if has_validation and not is_auto(settings.validation_fraction):
        raise ValueError("validation_fraction would be ignored: there are validation rows already.")
    for name in ("patience", "validation_fraction"):
        if not settings.early_stopping and not is_auto(getattr(settings, name)):
            raise ValueError(
                f"{name} would be ignored with early_stopping=False. Leave it unset; in a search, "
                f"give a list of grids."
            )
