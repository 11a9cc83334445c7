"""Scale the numbers of a table robustly, and find the quantiles that a network's knots lie at."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from skestim.inputs.schema import clipped, unclipped
from skestim.privacy import FEW_ROWS, coarse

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
        cls,
        values: np.ndarray,
        weights: np.ndarray,
        low: np.ndarray,
        high: np.ndarray,
        *,
        blurs_knots: bool = True,
        blurs_centre: bool = True,
        centre: np.ndarray | float = np.nan,
    ) -> Self:
        """Learn from a sample of rows, and from the extremes of all rows.

        What is blurred does not give away the number of any one row. A `centre` is used where it
        is not NaN.
        """
        lower, middle, upper = _weighted_quantiles(values, weights, [0.25, 0.5, 0.75])
        many = ((values > low) & (values < high)).any(axis=0)
        if blurs_centre:
            middle = np.where(many, middle + (lower - middle + upper - middle) / 10, middle)
            if len(values) < FEW_ROWS:  # As in a first call of `partial_fit`.
                middle = np.where(many, middle, coarse(middle))
        centre = np.where(np.isnan(centre), middle, centre)
        # Where most values are the same, the range is the only scale there is.
        scale = np.where(upper > lower, upper - lower, (high - low) / (1 + many))
        scale = np.where(scale > 0, scale, np.fmax(np.abs(centre), 1))
        scaling = cls(np.nan_to_num(centre), scale, {})
        if many.sum() <= _MAX_COLUMNS_WITH_KNOTS:
            scaled = scaling.apply(values)
            for column in np.flatnonzero(many).tolist():
                knots = _knots(scaled[:, column], weights)
                scaling.knots[column] = blurred(knots) if blurs_knots else knots
        return scaling

    def apply(self, values: np.ndarray) -> np.ndarray:
        """Scale values. Missing ones become 0, the median."""
        with np.errstate(over="ignore"):
            scaled = clipped(np.clip((values - self.centre) / self.scale, -FAR, FAR))
        scaled[np.isnan(scaled)] = 0
        return np.asarray(scaled)


def blurred(knots: np.ndarray) -> np.ndarray:
    """Round knots along the first axis. The first and the last move outwards."""
    values = unclipped(knots)
    rounded = coarse(values)
    low, high = coarse(values[0], np.floor), coarse(values[-1], np.ceil)
    return clipped(
        np.where(values == values[0], low, np.where(values == values[-1], high, rounded))
    )


def _knots(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return quantiles with half the mass on the rows, and half spread over the distinct values.

    Otherwise one common value, such as zero, would take most of the knots.
    """
    distinct, codes = np.unique(values, return_inverse=True)
    mass = np.bincount(codes, weights) / weights.sum() + 1 / len(distinct)
    return _weighted_quantiles(distinct[:, None], mass, np.linspace(0, 1, _N_KNOTS).tolist())[:, 0]


def _weighted_quantiles(values: np.ndarray, weights: np.ndarray, levels: list[float]) -> np.ndarray:
    """Return weighted quantiles by column, ignoring NaN."""
    order = np.argsort(values, axis=0)
    ordered = np.take_along_axis(values, order, axis=0)
    passed = np.cumsum(weights[order] * ~np.isnan(ordered), axis=0)
    # The margin keeps rounding from choosing between two neighbours.
    rows = [(passed < level * passed[-1] * (1 - 1e-10)).sum(axis=0) for level in levels]
    return np.take_along_axis(ordered, np.array(rows), axis=0)
