"""Learn where a model's errors are large."""

import warnings
from dataclasses import dataclass

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import lasso_path

_KNOTS = np.array([0, 0.02, 0.125, 0.25, 0.375, 0.5, 0.625, 0.75, 0.875, 0.98, 1])
_MAX_RAMPS, _MAX_ROWS, _MAX_VALUES = 64, 4000, 1 << 22
_PENALTY = 0.4  # As a share of the lasso's penalty that would keep all pure noise out.
# Below 1, bands follow the noise a little less than fully, which makes them narrower on average.
_POWER = 0.9


@dataclass(frozen=True, eq=False)
class Noise:
    """The size of an error up to a factor. Its logarithm is a sum of ramps.

    Each ramp rises by its height while its column goes from low to high, and is level elsewhere.
    """

    columns: np.ndarray
    low: np.ndarray
    high: np.ndarray
    heights: np.ndarray
    offset: float = 0.0

    def __call__(self, table: np.ndarray) -> np.ndarray:
        return np.asarray(np.exp(self._ramps(table) @ self.heights + self.offset))

    def _ramps(self, table: np.ndarray) -> np.ndarray:
        return np.asarray(((table[:, self.columns] - self.low) / (self.high - self.low)).clip(0, 1))

    @classmethod
    def fit(
        cls, table: np.ndarray, errors: np.ndarray, weights: np.ndarray, folds: np.ndarray
    ) -> tuple["Noise", np.ndarray]:
        """Fit to absolute errors. Return also each row's size, as learnt without the row's fold.

        The table's first column is the prediction. A row of fold -1 is never left out.
        """
        n_rows = min(_MAX_ROWS, _MAX_VALUES // (len(_KNOTS) * table.shape[1]))
        rows = np.random.default_rng(0).permutation(np.flatnonzero(weights))[:n_rows]
        knots = np.sort(table[rows], axis=0)[(_KNOTS * (len(rows) - 1)).round().astype(int)].T
        columns, places = np.nonzero(np.diff(knots) > 0)
        low, high = knots[columns, places], knots[columns, places + 1]
        ramps = cls(columns, low, high, np.zeros(0))._ramps(table[rows])
        centres = ramps.mean(axis=0)
        # Errors follow the prediction more often than any one feature, and rare values seldom.
        gains = np.where(columns == 0, 2, 1) / (ramps.std(axis=0) + 0.1)
        ramps = ((ramps - centres) * gains).astype(np.float32)

        def without(fold: int | None) -> "Noise":
            used = folds[rows] != fold
            heights = (
                _POWER * gains * _heights(ramps[used], errors[rows[used]], weights[rows[used]])
            )
            kept = np.flatnonzero(heights)
            return cls(
                columns[kept], low[kept], high[kept], heights[kept], -float(centres @ heights)
            )

        sizes = np.ones(len(table))
        for fold in np.unique(folds[folds >= 0]):
            sizes[folds == fold] = without(fold)(table[folds == fold])
        return without(None), sizes


def _heights(ramps: np.ndarray, errors: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Fit the errors' logarithms, which is robust. Then take a Newton step towards their mean."""
    if len(errors) < 20 or not ramps.size or not errors.any():
        return np.zeros(ramps.shape[1])
    weights = weights / weights.sum()
    logs = np.log(errors + 0.3 * np.median(errors[errors > 0]))
    fitted = ramps @ _lasso(ramps, logs, weights, _PENALTY / 2)
    ratios = errors / np.exp(fitted)
    ratios /= weights @ ratios.clip(max=np.quantile(ratios[ratios > 0], 0.98))
    return _lasso(ramps, fitted + ratios.clip(max=5), weights, _PENALTY)


def _lasso(x: np.ndarray, y: np.ndarray, weights: np.ndarray, penalty: float) -> np.ndarray:
    y = y - weights @ y
    alpha = penalty * np.sqrt((weights @ y**2) * 2 * np.log(x.shape[1] + 1) * (weights @ weights))
    result, slopes = np.zeros(x.shape[1], np.float32), np.abs((weights * y).astype(x.dtype) @ x)
    chosen = np.argsort(-slopes, kind="stable")[:_MAX_RAMPS]
    if slopes.max() > alpha > 0:
        roots = np.sqrt(weights * len(y))
        x = np.asfortranarray(x[:, chosen] * roots[:, None])
        # Any heights give valid intervals, so a rough solution will do.
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            path = lasso_path(
                x, y * roots, alphas=[alpha], tol=1e-3, check_input=False, random_state=0
            )
        result[chosen] = path[1][:, 0]
    return result
