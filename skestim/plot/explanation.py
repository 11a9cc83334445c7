"""The columns that matter most to a model, and the reasons for one prediction."""

from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.utils import _safe_indexing

from skestim.analysis.wrappers import explain, unwrap
from skestim.checks import check_count, listing
from skestim.inputs.containers import Inputs
from skestim.inputs.nested import map_leaves
from skestim.plot.figures import amount_format, bar_panel, cell_text, shortened
from skestim.plot.reading import as_table, names_of, vector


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
        inner = unwrap(estimator, "feature_importances_")
        display = cls(inner.model.feature_importances_, feature_names=inner.feature_names())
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


class ExplanationDisplay:
    """A waterfall that leads from the baseline to one row's prediction, column by column.

    Parameters
    ----------
    contributions : array-like of shape (n_features,)
        A row of an estimator's ``explain``, less its last entry.
    baseline : float
        That last entry.
    feature_names : array-like of shape (n_features,), optional
        By default the index of a series, or else x0, x1 and so on.
    feature_values : array-like of shape (n_features,), optional
        The row's own values, to write beside the names.
    output_name : str, default="prediction"
        What the contributions add up to.

    Attributes
    ----------
    figure_ : matplotlib Figure
    ax_ : matplotlib Axes
    """

    def __init__(
        self,
        contributions: Any,
        *,
        baseline: float,
        feature_names: Any = None,
        feature_values: Any = None,
        output_name: str = "prediction",
    ) -> None:
        self.contributions = contributions
        self.baseline = baseline
        self.feature_names = feature_names
        self.feature_values = feature_values
        self.output_name = output_name

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any,
        *,
        row: int | None = None,
        output: Any = None,
        max_features: int = 10,
        ax: Any = None,
    ) -> Self:
        """Explain one row with a fitted estimator, or with the one in a pipeline or a search.

        In a pipeline, the columns and their values are those that the last step gets.

        Parameters
        ----------
        estimator : estimator
        X : data as for the estimator's ``explain``
        row : int, optional
            The position of the row. It is needed if X has more than one.
        output : optional
            As for the estimator's ``explain``.
        max_features, ax
            As for `plot`.

        Returns
        -------
        display : ExplanationDisplay
        """
        inner, X = unwrap(estimator, "explain"), _one_row(X, row)
        cells = inner.features(X)
        output, output_name = _named_output(inner.model, cells, output)
        reasons = explain(estimator, X, output=output).iloc[0]
        names, is_nested = list(reasons.index[:-1]), isinstance(cells, dict | tuple | Inputs)
        values = None if is_nested else _values(as_table(cells), names)
        display = cls(
            reasons.to_numpy()[:-1],
            baseline=float(reasons.iloc[-1]),
            feature_names=names,
            feature_values=values,
            output_name=output_name,
        )
        return display.plot(ax, max_features=max_features)

    def plot(self, ax: Any = None, *, max_features: int = 10) -> Self:
        """Draw the contributions, with the largest at the top.

        Parameters
        ----------
        ax : matplotlib Axes, optional
        max_features : int, default=10
            How many bars to show at most. If there are more columns, the last pools the rest.

        Returns
        -------
        self
        """
        labels, steps = self._steps(check_count("max_features", max_features))
        totals = self.baseline + np.cumsum([0, *steps])
        style, lines = amount_format(steps), np.arange(len(steps) + 2)

        self.ax_ = ax = bar_panel(ax, ["baseline", *labels, "prediction"])
        colors = np.where(steps < 0, "C0", "C1")
        bars = ax.barh(lines[1:-1], steps, left=totals[:-1], height=0.7, color=colors)
        ax.bar_label(bars, [format(step, f"+{style}") for step in steps], padding=3)
        ax.vlines(totals, lines[:-1], lines[1:], color="0.6", linewidth=0.8, zorder=0)
        for line, total in ((0, totals[0]), (lines[-1], totals[-1])):
            ax.plot(total, line, "o", color="0.15")
            point, offset = (total, line), {"xytext": (7, 0), "textcoords": "offset points"}
            ax.annotate(format(total, style), point, **offset, va="center", weight="bold")
        ax.use_sticky_edges = False  # Or else a bar could begin at the very edge.
        ax.margins(x=0.25)
        ax.set_xlabel(shortened(self.output_name, 60))
        self.figure_ = ax.figure
        return self

    def _steps(self, max_features: int) -> tuple[list[str], np.ndarray]:
        """Return the label and the length of each bar."""
        amounts = vector("contributions", self.contributions)
        if not np.isfinite([*amounts, self.baseline]).all():
            raise ValueError("contributions and baseline must be finite.")
        names = names_of(self.contributions, self.feature_names)
        cells = None if self.feature_values is None else list(self.feature_values)
        if cells is not None and len(cells) != len(names):
            raise ValueError(f"There are {len(cells)} feature_values for {len(names)} columns.")
        order = np.argsort(-np.abs(amounts), kind="stable")
        n_shown = max_features if len(order) <= max_features else max_features - 1
        shown, rest = order[:n_shown], order[n_shown:]
        labels = [
            shortened(names[i], 28) + ("" if cells is None else f" = {cell_text(cells[i])}")
            for i in shown
        ]
        if not len(rest):
            return labels, amounts[shown]
        pooled = f"{len(rest):,} other columns"
        return [*labels, pooled], np.append(amounts[shown], amounts[rest].sum())


def _named_output(model: Any, X: Any, output: Any) -> tuple[Any, str]:
    """Settle the class here, and not in ``explain``, so that the axis can name it."""
    classes = getattr(model, "classes_", None)
    if not isinstance(classes, np.ndarray):
        return output, "prediction" if output is None else f"prediction for {listing([output])}"
    if output is None and (predicted := model.predict(X)).ndim == 1:
        output = classes[1] if len(classes) == 2 else predicted[0]
    return output, "probability" if output is None else f"probability of {listing([output])}"


def _one_row(X: Any, row: int | None) -> Any:
    if isinstance(X, dict | tuple):
        return map_leaves(lambda table: _one_row(table, row), X)
    n_rows = X.shape[0] if hasattr(X, "shape") else len(X)
    if row is None and n_rows != 1:
        raise ValueError(
            f"One row is explained, and X has {n_rows}. Give its position as row, or a table of "
            f"that row alone, such as X.iloc[[3]]."
        )
    if check_count("row", row or 0, minimum=-n_rows) >= n_rows:
        raise ValueError(f"row is a position, and {row} is beyond the {n_rows} rows of X.")
    return _safe_indexing(X, [(row or 0) % n_rows])


def _values(table: pd.DataFrame, names: list[Any]) -> list[Any] | None:
    """Return the only row's cells in the order of `names`, by position if it has other names."""
    if table.columns.is_unique and set(names) <= set(table.columns):
        table = table[names]
    return list(table.astype(object).iloc[0]) if table.shape[1] == len(names) else None
