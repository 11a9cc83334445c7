"""Hold rows out for validation."""

import numpy as np

from skestim.checks import check_choice, check_count, check_number, is_auto
from skestim.compat.settings import FitSettings
from skestim.nn.recipe import Recipe


def split_rows(
    rows: np.ndarray, fraction: float, seed: int, classes: np.ndarray | None, n_members: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the training rows and the validation rows, stratified if there are `classes`.

    Unlike ``train_test_split``, this takes classes with a single row: each class keeps one to
    train on. For an ensemble, both are matrices by member, and validation sets overlap little.
    """
    order = np.random.default_rng(seed).permutation(rows)
    train_only = np.zeros(len(order), bool)
    train_only[0] = True
    if classes is not None:
        order = order[np.argsort(classes[order], kind="stable")]
        train_only[1:] = classes[order[1:]] != classes[order[:-1]]
    candidates = order[~train_only]
    if not len(candidates):
        raise ValueError(
            f"Early stopping has no row to validate on, with n_samples={len(rows)} and a row of "
            f"each class to train on. Give X_val, or set early_stopping=False."
        )
    n_held = min(max(round(fraction * len(rows)), 1), len(candidates))
    dtype = np.int32 if rows.max() < 2**31 else np.int64
    kept = np.empty((n_members, len(rows) - n_held), dtype)
    held = np.empty((n_members, n_held), dtype)
    for member in range(n_members):
        places = (np.arange(n_held) + (member + 0.5) / n_members) * len(candidates) / n_held
        held[member] = np.sort(candidates[places.astype(np.int64)])
        kept[member] = np.setdiff1d(rows, held[member], assume_unique=True)
    return (kept, held) if n_members > 1 else (kept[0], held[0])


def stops_early(
    settings: FitSettings,
    recipe: Recipe,
    n_rows: int,
    *,
    has_validation: bool,
    partial: bool = False,
    steps: int | None = None,
) -> bool:
    """Tell whether this fit stops early."""
    choice = check_choice("early_stopping", settings.early_stopping, ["auto", True, False])
    if not is_auto(settings.patience):
        check_count("patience", settings.patience)
    if not is_auto(settings.validation_fraction):
        check_number("validation_fraction", settings.validation_fraction, high=1, above=True)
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
    return has_validation or (n_rows >= recipe.rows_to_validate and steps is None)


def _check_not_ignored(settings: FitSettings, has_validation: bool) -> None:
    if has_validation and not is_auto(settings.validation_fraction):
        raise ValueError("validation_fraction would be ignored: there are validation rows already.")
    for name in ("patience", "validation_fraction"):
        if not settings.early_stopping and not is_auto(getattr(settings, name)):
            raise ValueError(
                f"{name} would be ignored with early_stopping=False. Leave it unset; in a search, "
                f"give a list of grids."
            )
