"""Make figures, and write their labels. matplotlib is imported only when one is drawn."""

import math
from datetime import datetime
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from skestim.checks import import_extra

_PANEL_INCHES = (4.2, 3.2)
_PANELS_IN_A_ROW = 3
_WIDE_INCHES = 8


def panels(count: int, scale: float = 1) -> np.ndarray:
    """Return the axes of a new figure, in rows."""
    n_rows = -(-count // _PANELS_IN_A_ROW)
    n_columns = -(-count // n_rows)
    width, height = _PANEL_INCHES
    figure = _figure(scale * width * n_columns, scale * height * n_rows)
    return np.array([figure.add_subplot(n_rows, n_columns, index + 1) for index in range(count)])


def wide_panel(height: float) -> Any:
    """Return the axes of a new figure that has room for labels."""
    return _figure(_WIDE_INCHES, height).add_subplot()


def bar_panel(ax: Any, labels: list[str]) -> Any:
    """Give `ax`, or new axes, a line for each label, from the top down."""
    ax = wide_panel(1 + 0.3 * len(labels)) if ax is None else ax
    ax.set_yticks(range(len(labels)), labels)
    ax.set_ylim(len(labels) - 0.4, -0.6)
    ax.tick_params(axis="y", length=0)
    ax.spines[["top", "right", "left"]].set_visible(False)
    ax.locator_params(axis="x", nbins=5)
    write_in_full(ax.xaxis)
    return ax


def write_in_full(axis: Any) -> None:
    """Write 2,500,000 at a tick, and not 2.5 with a factor or an offset in a corner."""

    def text(value: float, _: Any) -> str:
        is_zero = abs(value) < 1e-9 * np.ptp(axis.get_view_interval())  # As 0.1 * 3 - 0.3 is.
        return "0" if is_zero else f"{value:,.12g}"

    axis.set_major_formatter(text)


def show_dates(axis: Any, zone: Any) -> None:
    """Give an axis of dates labels that do not run into each other."""
    dates = import_extra("matplotlib.dates", "plot")
    axis.set_major_locator(locator := dates.AutoDateLocator(zone))
    axis.set_major_formatter(dates.ConciseDateFormatter(locator, zone))


def _figure(width: float, height: float) -> Any:
    pyplot = import_extra("matplotlib.pyplot", "plot")
    return pyplot.figure(figsize=(width, height), layout="constrained")


def shortened(name: Any, width: int = 36) -> str:
    """Return one line for matplotlib. The middle is cut, since names often differ at an end."""
    text = " ".join(str(name).split())
    if len(text) > width:
        text = f"{text[: width // 2]}…{text[-(width // 2) + 1 :]}"
    return text.replace("$", r"\$")  # Two of them would enclose a formula.


def cell_text(value: Any) -> str:
    """Write a value from the user's table."""
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return "missing"
    if isinstance(value, datetime | np.datetime64):
        return f"{pd.Timestamp(value):%Y-%m-%d %H:%M}".removesuffix(" 00:00")
    if isinstance(value, Real) and not isinstance(value, bool):
        # A year has no comma.
        return f"{value:,.0f}" if 1e4 <= abs(float(value)) < 1e15 else f"{value:.4g}"
    return shortened(value, 24)


def amount_format(amounts: np.ndarray) -> str:
    """Return one format for all, which shows the largest to three digits or more."""
    largest = float(np.abs(amounts).max(initial=0)) or 1
    if not 1e-5 <= largest < 1e15:
        return ".3g"
    return f",.{max(2 - math.floor(math.log10(largest)), 0)}f"
