"""Bring numbers of any size and with any outliers to a range that a network can learn from."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from skestim.inputs.schema import CLIP

FAR = 1e9  # Scaled values are cut off here first, so that their squares are finite.
_N_KNOTS = 33
_MAX_COLUMNS_WITH_KNOTS = 256


@dataclass(frozen=True)
class Scaling:
    """Subtracts the median, divides by the interquartile range, and clips smoothly.

    `knots` has scaled quantiles by column, for those with more than two values.
    """

    centre: np.ndarray
    scale: np.ndarray
    knots: dict[int, np.ndarray]

    @classmethod
    def fit(
        cls, values: np.ndarray, weights: np.ndarray, low: np.ndarray, high: np.ndarray
    ) -> Self:
        """Learn from a sample of rows, and from the extremes of all rows."""
        lower, centre, upper = weighted_quantiles(values, weights, [0.25, 0.5, 0.75])
        many = ((values > low) & (values < high)).any(axis=0)
        # Where most values are the same, the range is the only scale there is.
        scale = np.where(upper > lower, upper - lower, (high - low) / (1 + many))
        scale = np.where(scale > 0, scale, np.fmax(np.abs(centre), 1))
        scaling = cls(np.nan_to_num(centre), scale, {})
        if many.sum() <= _MAX_COLUMNS_WITH_KNOTS:
            scaled = scaling.apply(values)
            scaling.knots.update(
                {int(i): _knots(scaled[:, i], weights) for i in np.flatnonzero(many)}
            )
        return scaling

    def apply(self, values: np.ndarray) -> np.ndarray:
        """Scale values. Missing ones become 0, the median."""
        with np.errstate(over="ignore"):
            scaled = np.clip((values - self.centre) / self.scale, -FAR, FAR)
        scaled /= np.sqrt(1 + np.square(scaled / CLIP))
        scaled[np.isnan(scaled)] = 0
        return np.asarray(scaled)


def _knots(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return quantiles with half the mass on the rows, and half spread over the distinct values.

    Otherwise one common value, such as zero, would take most of the knots.
    """
    distinct, codes = np.unique(values, return_inverse=True)
    mass = np.bincount(codes, weights) / weights.sum() + 1 / len(distinct)
    return weighted_quantiles(distinct[:, None], mass, np.linspace(0, 1, _N_KNOTS).tolist())[:, 0]


def weighted_quantiles(values: np.ndarray, weights: np.ndarray, levels: list[float]) -> np.ndarray:
    """Return weighted quantiles by column, ignoring NaN."""
    order = np.argsort(values, axis=0)
    ordered = np.take_along_axis(values, order, axis=0)
    passed = np.cumsum(weights[order] * ~np.isnan(ordered), axis=0)
    # The margin keeps rounding from choosing between two neighbours.
    rows = [(passed < level * passed[-1] * (1 - 1e-10)).sum(axis=0) for level in levels]
    return np.take_along_axis(ordered, np.array(rows), axis=0)
