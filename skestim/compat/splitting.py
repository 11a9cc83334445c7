"""Hold rows out for validation."""

import numpy as np


def split_rows(
    rows: np.ndarray, fraction: float, seed: int, classes: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the training rows and the validation rows, stratified if there are `classes`.

    Unlike ``train_test_split``, this takes classes with a single row: each class keeps one to
    train on.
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
    held = candidates[((np.arange(n_held) + 0.5) * len(candidates) / n_held).astype(np.int64)]
    return np.setdiff1d(rows, held, assume_unique=True), np.sort(held)
