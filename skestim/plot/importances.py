"""The columns that matter most."""

from typing import Any, Self

import numpy as np

from skestim.checks import check_count
from skestim.plot.figures import amount_format, bar_panel, shortened
from skestim.plot.reading import last_step, names_after, names_of, vector


class ImportanceDisplay:
    """A bar for each of the most important columns.

    Parameters
    ----------
    importances : array-like of shape (n_features,)
        An estimator's ``feature_importances_``, or the like.
    feature_names : array-like of shape (n_features,), optional
        By default the index of a series, or else x0, x1 and so on.

    Attributes
    ----------
    figure_ : matplotlib Figure
    ax_ : matplotlib Axes
    """

    def __init__(self, importances: Any, *, feature_names: Any = None) -> None:
        self.importances = importances
        self.feature_names = feature_names

    @classmethod
    def from_estimator(cls, estimator: Any, *, max_features: int = 20, ax: Any = None) -> Self:
        """Draw the importances of a fitted estimator, or of the one in a pipeline or a search.

        In a pipeline, the columns are those that the last step gets. The other arguments are
        those of `plot`.
        """
        model, before = last_step(estimator, "feature_importances_")
        names = getattr(model, "feature_names_in_", None)
        names = names_after(before) if names is None else names
        display = cls(model.feature_importances_, feature_names=names)
        return display.plot(ax, max_features=max_features)

    def plot(self, ax: Any = None, *, max_features: int = 20) -> Self:
        """Draw the bars, with the longest at the top.

        Parameters
        ----------
        ax : matplotlib Axes, optional
        max_features : int, default=20
            How many columns to show at most.

        Returns
        -------
        self
        """
        values = vector("importances", self.importances)
        names = names_of(self.importances, self.feature_names)
        if not np.isfinite(values).all():
            raise ValueError("importances must be finite, and some are NaN or infinite.")
        shown = np.argsort(-values, kind="stable")[: check_count("max_features", max_features)]

        self.ax_ = ax = bar_panel(ax, [shortened(names[column]) for column in shown])
        bars = ax.barh(range(len(shown)), values[shown], height=0.7, color="C0")
        style = amount_format(values)
        ax.bar_label(bars, [format(value, style) for value in values[shown]], padding=3)
        ax.axvline(0, color="0.3", linewidth=0.8)
        ax.margins(x=0.2)
        label = "importance"
        if len(shown) < len(values):
            label += f" (the top {len(shown)} of {len(values):,} columns)"
        ax.set_xlabel(label)
        self.figure_ = ax.figure
        return self
