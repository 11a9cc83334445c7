"""The scores of a search."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, Self

import pandas as pd
from sklearn.utils.validation import check_is_fitted

from skestim.checks import check_choice
from skestim.plot.figures import panels


class SearchDisplay:
    """A search's scores against one parameter, with a line for each value of another.

    Each point is the best candidate with those values. Its bar is one standard deviation over
    the folds. Of a halving search, each candidate's last round is shown.

    Parameters
    ----------
    cv_results : dict
        A search's ``cv_results_``.
    score_name : str, default="score"
        Which scorer to show, if there were several.

    Attributes
    ----------
    figure_ : matplotlib Figure
    ax_ : matplotlib Axes
    """

    def __init__(self, cv_results: Mapping[str, Any], *, score_name: str = "score") -> None:
        self.cv_results = cv_results
        self.score_name = score_name

    @classmethod
    def from_search(
        cls,
        search: Any,
        *,
        x: str | None = None,
        hue: str | None = None,
        score_name: str | None = None,
        ax: Any = None,
    ) -> Self:
        """Draw a fitted search; by default with the scorer that chose its best candidate.

        The other arguments are those of `plot`.
        """
        check_is_fitted(search, "cv_results_")
        scorers = _scorers(search.cv_results_)
        chosen = score_name or (search.refit if search.refit in scorers else scorers[0])
        return cls(search.cv_results_, score_name=chosen).plot(ax, x=x, hue=hue)

    def plot(self, ax: Any = None, *, x: str | None = None, hue: str | None = None) -> Self:
        """Draw the scores.

        Parameters
        ----------
        ax : matplotlib Axes, optional
        x : str, optional
            The parameter on the horizontal axis; by default the one with the most values.
        hue : str, optional
            The parameter that has a line for each value; by default the next, if it has few.

        Returns
        -------
        self
        """
        name = check_choice("score_name", self.score_name, _scorers(self.cv_results))
        candidates = pd.DataFrame(list(self.cv_results["params"]), dtype=object).map(_plottable)
        varied = list(candidates.nunique().sort_values(ascending=False, kind="stable").index)
        if not varied:
            raise ValueError("The search has no parameters to draw.")
        x = check_choice("x", x or next(p for p in [*varied, hue] if p != hue), varied)
        few = (p for p in varied if p != x and 1 < candidates[p].nunique() <= 6)
        hue = check_choice("hue", hue or next(few, None), [*varied, None])
        table = candidates.assign(
            _mean=self.cv_results[f"mean_test_{name}"], _std=self.cv_results[f"std_test_{name}"]
        )
        table = table.drop_duplicates(varied, keep="last").dropna(subset="_mean")

        self.ax_ = panels(1, scale=1.4)[0] if ax is None else ax
        table["_x"] = _place_on_axis(self.ax_, table[x])
        for value, group in table.groupby(hue, sort=False) if hue else [(None, table)]:
            best = group.loc[group.groupby("_x")["_mean"].idxmax()]
            style = {"marker": "o", "capsize": 3, "label": str(value) if hue else None}
            self.ax_.errorbar(best["_x"], best["_mean"], best["_std"], **style)
        winner = table.loc[table["_mean"].idxmax()]
        self.ax_.plot(winner["_x"], winner["_mean"], "k*", markersize=13, label="best", zorder=3)
        self.ax_.set(xlabel=x, ylabel=f"mean test {name}")
        self.ax_.legend(title=hue, frameon=False)
        self.figure_ = self.ax_.figure
        return self


def _scorers(cv_results: Mapping[str, Any]) -> list[str]:
    return [key.removeprefix("mean_test_") for key in cv_results if key.startswith("mean_test_")]


def _plottable(value: Any) -> Any:
    if isinstance(value, Real) and not isinstance(value, bool):
        return "not set" if value != value else value
    return getattr(value, "__name__", str(value))


def _place_on_axis(ax: Any, values: pd.Series) -> pd.Series:
    """Set the horizontal axis up for a parameter's values, and return where each lies."""
    distinct = list(values.unique())
    if any(isinstance(value, str) for value in distinct):
        ax.set_xticks(range(len(distinct)), map(str, distinct))
        return values.map(distinct.index).astype(float)
    if min(distinct) > 0 and max(distinct) >= 8 * min(distinct):
        ax.set_xscale("log")
    if len(distinct) <= 8:
        ax.set_xticks(distinct, [f"{value:.3g}" for value in distinct])
        ax.set_xticks([], minor=True)
    return values.astype(float)
