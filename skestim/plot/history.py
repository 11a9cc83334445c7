"""Learning curves."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd

from skestim.analysis.wrappers import unwrap
from skestim.checks import check_choice, listing
from skestim.plot.figures import panels


class HistoryDisplay:
    """Learning curves: the loss and the metrics by epoch, in training and validation.

    Parameters
    ----------
    history : list of dict
        An estimator's ``history_``.
    best_epoch : int, optional
        An epoch to mark.

    Attributes
    ----------
    figure_ : matplotlib Figure
    axes_ : ndarray of matplotlib Axes
        One for each quantity.
    """

    def __init__(
        self, history: Sequence[Mapping[str, Any]], *, best_epoch: int | None = None
    ) -> None:
        self.history = history
        self.best_epoch = best_epoch

    @classmethod
    def from_estimator(cls, estimator: Any, *, metrics: Any = None, ax: Any = None) -> Self:
        """Draw the history of a fitted estimator, or of the one in a pipeline or a search.

        The other arguments are those of `plot`.
        """
        estimator = unwrap(estimator, "history_").model
        return cls(estimator.history_, best_epoch=estimator.best_epoch_).plot(ax, metrics=metrics)

    def plot(self, ax: Any = None, *, metrics: str | Sequence[str] | None = None) -> Self:
        """Draw the curves.

        Parameters
        ----------
        ax : matplotlib Axes or sequence of them, optional
            One for each quantity. A single one shows the loss, unless `metrics` names another.
        metrics : str or list of str, optional
            What to draw, such as ``["loss", "accuracy", "lr"]``. By default all but ``lr``.

        Returns
        -------
        self
        """
        table = _by_epoch(pd.DataFrame(self.history)).select_dtypes("float")
        known = list(dict.fromkeys(name.removeprefix("val_") for name in table))
        names = [metrics] if isinstance(metrics, str) else metrics
        if names is None:
            names = [name for name in known if name != "lr"]
            if ax is not None:
                names = names[: np.size(ax)]
        names = [check_choice("Each of metrics", name, known) for name in names]
        self.axes_ = panels(len(names)) if ax is None else np.ravel(ax)
        if len(self.axes_) != len(names):
            raise ValueError(f"There are {len(self.axes_)} axes for {listing(names)}.")

        for axes, name in zip(self.axes_, names, strict=True):
            curves = [(name, "training", "C0"), (f"val_{name}", "validation", "C1")]
            for column, label, color in curves:
                if column in table:
                    values = table[column].dropna()
                    marker = "o" if len(values) < 15 else ""
                    axes.plot(values, label=label, color=color, marker=marker)
            if self.best_epoch is not None:
                axes.axvline(self.best_epoch, color="0.5", linestyle=":", label="best epoch")
            axes.set(xlabel="epoch", ylabel=name)
            axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
            axes.legend(frameon=False)
        self.figure_ = self.axes_[0].figure
        return self


def _by_epoch(rows: pd.DataFrame) -> pd.DataFrame:
    """Index the rows by their epoch. One from within an epoch gets a fraction."""
    if not rows["epoch"].duplicated().any():
        return rows.set_index("epoch")
    ends = rows.groupby("epoch")["global_step"].max()
    return rows.set_index(np.interp(rows["global_step"], [0, *ends], [0, *ends.index]))
