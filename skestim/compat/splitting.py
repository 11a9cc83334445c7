"""Hold rows out for validation."""

import numpy as np


def split_rows(
    rows: np.ndarray, fraction: float, seed: int, classes: np.ndarray | None, n_members: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the training rows and the validation rows, stratified if there are `classes`.

    Unlike ``train_test_split``, this takes classes with a single row: each class keeps one to
    train on. Several members get a row each in both results, and share few validation rows.
    """
    order = np.random.default_rng(seed).permutation(rows)
    spared = np.zeros(len(order), bool)
    spared[0] = True
    if classes is not None:
        order = order[np.argsort(classes[order], kind="stable")]
        spared[1:] = classes[order[1:]] != classes[order[:-1]]
    candidates = order[~spared]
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
