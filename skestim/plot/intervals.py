"""Prediction intervals beside what came true."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
from pandas.api import types

from skestim.analysis.wrappers import predict_interval, unwrap
from skestim.checks import check_choice
from skestim.plot.figures import cell_text, shortened, show_dates, wide_panel, write_in_full
from skestim.plot.reading import as_table, vector

_MAX_TICKS = 12


class IntervalDisplay:
    """A band of prediction intervals, with the actual values and the share of them that it holds.

    Parameters
    ----------
    intervals : array-like of shape (n_rows, 2)
        The lower and upper ends, as from an estimator's ``predict_interval``.
    y_pred, y_true : array-like of shape (n_rows,), optional
        The predictions and the actual values. The latter may be NaN, as for days to come.
    x : array-like of shape (n_rows,), optional
        Numbers, dates or categories to draw the rows along. By default the rows stand side by
        side, in the order of their predictions.
    coverage : float, optional
        The share of the actual values that the intervals are meant to hold.

    Attributes
    ----------
    coverage_ : float or None
        The share that they do hold, if there are actual values.
    figure_ : matplotlib Figure
    ax_ : matplotlib Axes
    """

    def __init__(
        self,
        intervals: Any,
        *,
        y_pred: Any = None,
        y_true: Any = None,
        x: Any = None,
        coverage: float | None = None,
    ) -> None:
        self.intervals = intervals
        self.y_pred = y_pred
        self.y_true = y_true
        self.x = x
        self.coverage = coverage

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any,
        y: Any = None,
        *,
        coverage: float = 0.9,
        x: Any = None,
        output: Any = None,
        ax: Any = None,
    ) -> Self:
        """Draw the intervals of a fitted regressor, or of the one within any wrappers.

        Parameters
        ----------
        estimator : estimator
        X : data as for ``predict``
            Rows that the model has not trained on, or the coverage will flatter it.
        y : actual values, optional
        coverage : float, default=0.9
        x : column name or array-like, optional
            What to draw the rows along: a column of X, or a value for each row.
        output : int or name, optional
            Which to draw of several targets, by position, or of several outputs, by key.
        ax : matplotlib Axes, optional

        Returns
        -------
        display : IntervalDisplay
        """
        head = unwrap(estimator, "predict_interval").model.estimator_.head_
        if x is not None and types.is_scalar(x):
            table = as_table(X)
            x = table[check_choice("x", x, table.columns)]
        intervals, y_pred = predict_interval(estimator, X, coverage), estimator.predict(X)
        if isinstance(intervals, Mapping | tuple):
            keys = intervals if isinstance(intervals, Mapping) else range(len(intervals))
            key = check_choice("output", output, keys)
            intervals, y_pred, y = intervals[key], y_pred[key], None if y is None else y[key]
            head, output = head.output_heads()[key], None
        y_pred = _central(head, y_pred)
        if intervals.ndim == 3:
            intervals, y_pred, y = _one_target(head, output, intervals, y_pred, y)
        elif output is not None:
            raise ValueError("output would be ignored: the model has a single target.")
        if np.isinf(intervals).any():  # They reach as far as anything that is drawn.
            drawn = np.append(intervals, [] if y is None else np.asarray(y, float))
            intervals = intervals.clip(*np.sort(drawn[np.isfinite(drawn)])[[0, -1]])
        return cls(intervals, y_pred=y_pred, y_true=y, x=x, coverage=coverage).plot(ax)

    def plot(self, ax: Any = None) -> Self:
        """Draw the intervals.

        Parameters
        ----------
        ax : matplotlib Axes, optional

        Returns
        -------
        self
        """
        rows = self._rows()
        is_known = rows["actual"].notna()
        rows["inside"] = rows["actual"].between(rows["low"], rows["high"])
        rows["outside"] = is_known & ~rows["inside"]
        self.coverage_ = float(rows["inside"][is_known].mean()) if is_known.any() else None

        self.ax_ = ax = wide_panel(4.5) if ax is None else ax
        rows = _placed(ax, rows, getattr(self.x, "name", None))
        self._draw_band(rows)
        size = float(np.clip(60 / np.sqrt(len(rows)), 1, 5))
        for side, marker, color, edge in (("inside", "o", "0.2", 0), ("outside", "x", "C3", 1)):
            if len(some := rows[rows[side]]):
                style = {"color": color, "markersize": size, "markeredgewidth": edge}
                ax.plot(some["place"], some["actual"], marker, **style, label=f"actual, {side}")
        if self.coverage_ is not None:
            ax.set_title(f"{self.coverage_:.1%} of {is_known.sum():,} actual values are inside")
        ax.set_ylabel(shortened(getattr(self.y_true, "name", None) or "target"))
        write_in_full(ax.yaxis)
        ax.legend(loc="best" if len(rows) < 5000 else "upper left", markerscale=5 / size)
        self.figure_ = ax.figure
        return self

    def _rows(self) -> pd.DataFrame:
        """Return all that is known of each row, matched by position."""
        ends = np.asarray(self.intervals, float)
        if ends.shape[1:] != (2,) or not len(ends):
            raise ValueError(
                f"intervals must have shape (n_rows, 2), got {ends.shape}. Of several targets, "
                f"pick one."
            )
        if not (np.isfinite(ends).all() and (ends[:, 0] <= ends[:, 1]).all()):
            raise ValueError("Each interval must be two finite numbers, with the lower one first.")
        rows = pd.DataFrame(ends, columns=["low", "high"])
        rows = rows.assign(predicted=ends.mean(axis=1), actual=np.nan)
        for column, name in (("predicted", "y_pred"), ("actual", "y_true")):
            if (values := getattr(self, name)) is not None:
                rows[column] = vector(name, values, len(rows))
        if self.x is not None:
            if len(x := _as_series(self.x)) != len(rows):
                raise ValueError(f"x has {len(x)} values, and there are {len(rows)} intervals.")
            rows["x"] = x
        return rows

    def _draw_band(self, rows: pd.DataFrame) -> None:
        """Join the rows up if they make a curve or a time series, and otherwise draw bars."""
        ax, place = self.ax_, rows["place"]
        label = "interval" if self.coverage is None else f"{100 * self.coverage:g}% interval"
        is_smooth = rows["predicted"].diff().abs().mean() <= rows["predicted"].std() / 3
        is_series = types.is_datetime64_any_dtype(place) and len(rows) > 1
        is_joined = place.is_unique and (is_smooth or is_series)
        if is_joined:
            style = {"color": "C0", "alpha": 0.25, "linewidth": 0, "label": label}
            ax.fill_between(place, rows["low"], rows["high"], **style)
        else:
            width = np.clip(300 / place.nunique(), 2, 12)
            style = {"color": "C0", "alpha": 0.25, "linewidth": width, "label": label, "zorder": 1}
            ax.vlines(place, rows["low"], rows["high"], **style)
        if self.y_pred is not None:
            shape = "-" if is_joined else "_"
            style = {"color": "C0", "linewidth": 1.2, "zorder": 2.5 if is_joined else 1.5}
            ax.plot(place, rows["predicted"], shape, **style, label="prediction")


def _central(head: Any, predictions: Any) -> Any:
    """Return the predictions or, of quantiles, the median if that is among them."""
    if (levels := getattr(head, "levels_", None)) is None:
        return predictions
    levels = np.ravel(levels).tolist()
    if 0.5 not in levels:
        return None
    return predictions if len(levels) == 1 else predictions[..., levels.index(0.5)]


def _one_target(head: Any, output: Any, intervals: Any, y_pred: Any, y: Any) -> list[Any]:
    """Pick a column of y, by its position or by the name that it had in the fit."""
    names = list(getattr(head, "label_columns_", None) or ())
    positions = range(intervals.shape[1])
    output = 0 if output is None and len(positions) == 1 else output
    check_choice("output", output, [*names, *positions])
    index = names.index(output) if output in names else output
    if y is not None:
        y = as_table(y)
        y = y[names[index]] if names and names[index] in y.columns else y.iloc[:, index]
    if y_pred is not None:
        y_pred = np.asarray(y_pred).reshape(len(intervals), -1)[:, index]
    return [intervals[:, index], y_pred, y]


def _as_series(values: Any) -> pd.Series:
    """Return one column with no index, with dates of any kind as timestamps."""
    if np.ndim(values) != 1:
        raise ValueError("x must have a value for each row. Only from_estimator takes a name.")
    is_pandas = isinstance(values, pd.Series | pd.Index | pd.Categorical)
    series = pd.Series(values if is_pandas else list(np.asarray(values))).reset_index(drop=True)
    if isinstance(series.dtype, pd.PeriodDtype):
        return series.dt.to_timestamp()
    return pd.to_datetime(series) if types.infer_dtype(series) == "date" else series


def _placed(ax: Any, rows: pd.DataFrame, name: Any) -> pd.DataFrame:
    """Set the horizontal axis up, and return the rows in order, each with its place."""
    if "x" not in rows:
        ax.set_xlabel("rows, in the order of their predictions")
        ax.locator_params(axis="x", integer=True, min_n_ticks=1)
        return rows.sort_values("predicted", kind="stable").assign(place=range(len(rows)))
    x, label = rows["x"], "" if name is None else shortened(name, 48)
    is_date = types.is_datetime64_any_dtype(x)
    has_scale = is_date or types.is_any_real_numeric_dtype(x)
    if not has_scale or x.nunique() <= min(_MAX_TICKS, len(x) // 2):
        ax.set_xlabel(label)
        return _grouped(ax, rows)
    if n_missing := x.isna().sum():
        label += f" (missing, and not shown: {n_missing:,} of {len(x):,} rows)"
    ax.set_xlabel(label)
    if is_date:
        show_dates(ax.xaxis, x.dt.tz)
    elif x.abs().max() >= 1e4:  # A year has no comma.
        ax.locator_params(axis="x", nbins=6)
        write_in_full(ax.xaxis)
    rows = rows.dropna(subset="x").sort_values("x", kind="stable")
    return rows.assign(place=rows["x"] if is_date else rows["x"].astype(float))


def _grouped(ax: Any, rows: pd.DataFrame) -> pd.DataFrame:
    """Put the rows of each category side by side, in the order of their predictions."""
    codes, levels = pd.factorize(rows["x"], sort=True, use_na_sentinel=False)
    sizes = np.bincount(codes)
    starts, every = sizes.cumsum() - sizes - 0.5, -(-len(levels) // _MAX_TICKS)
    labels = [cell_text(level) for level in levels[::every]]
    tilt = {"rotation": 30, "ha": "right"} if len(labels) * max(map(len, labels)) > 50 else {}
    ax.set_xticks((starts + sizes / 2)[::every], labels, **tilt)
    if every == 1:
        for start in starts[1:]:
            ax.axvline(start, color="0.8", linewidth=0.8, zorder=0)
    return rows.iloc[np.lexsort([rows["predicted"], codes])].assign(place=range(len(rows)))
