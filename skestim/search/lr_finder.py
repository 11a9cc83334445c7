"""`find_lr`: train briefly at ever greater rates, and see where the loss falls."""

import math
import warnings
from contextlib import suppress
from typing import Any

import numpy as np
from scipy.ndimage import gaussian_filter1d
from sklearn.base import clone
from sklearn.pipeline import Pipeline

from skestim.checks import check_count, check_number, import_extra
from skestim.compat.predictor import core_settings
from skestim.compat.skcompat import SKCompat
from skestim.hooks import Hook, Run
from skestim.inputs.nested import leaves

_SMOOTHING = 0.04  # The width of the window, as a share of the steps.
_DIVERGED = 4  # A loss this many times the first one ends the test.
# What would stop the test, change its rates, or leave a trace of it.
_CORE_SETTINGS = {
    "schedule": "constant",
    "schedule_params": None,
    "average_decay": None,
    "max_time": None,
    "model_dir": None,
    "checkpoint_steps": None,
    "verbose": False,
}
_FIT_SETTINGS = {"early_stopping": False, "patience": "auto", "validation_fraction": "auto"}


class RangeTest:
    """The result of `find_lr`.

    Attributes
    ----------
    lrs_, losses_ : ndarray
        The rate of each step, and its loss.
    suggestion_ : float
        The rate at which the smoothed loss has made half of its fall to its lowest.
    """

    def __init__(self, lrs: np.ndarray, losses: np.ndarray) -> None:
        self.lrs_, self.losses_ = lrs, losses
        smoothed = self._smoothed()
        lowest = int(smoothed.argmin())
        halfway = (np.median(smoothed[: max(lowest // 3, 1)]) + smoothed[lowest]) / 2
        above = np.flatnonzero(smoothed[:lowest] > halfway)
        self.suggestion_ = float(lrs[above[-1] + 1 if len(above) else lowest])

    def _smoothed(self) -> np.ndarray:
        # A loss that has exploded would spread back over those before it.
        losses = np.minimum(self.losses_, self.losses_[: len(self.losses_) // 2 + 1].max())
        return np.asarray(gaussian_filter1d(losses, _SMOOTHING * len(losses), mode="reflect"))

    def plot(self, ax: Any = None) -> Any:
        """Draw the loss against the rate. This needs the extra ``plot``.

        Parameters
        ----------
        ax : matplotlib Axes, optional

        Returns
        -------
        ax : matplotlib Axes
        """
        if ax is None:
            ax = import_extra("matplotlib.pyplot", "plot").subplots(layout="constrained")[1]
        ax.plot(self.lrs_, self._smoothed(), color="C0", label="smoothed")
        low, high = ax.get_ylim()
        ax.plot(self.lrs_, self.losses_, color="C0", alpha=0.25, label="each step")
        label = f"suggestion, {self.suggestion_:.2g}"
        ax.axvline(self.suggestion_, color="0.5", linestyle=":", label=label)
        ax.set(xscale="log", xlabel="learning rate", ylabel="loss")
        ax.set_ylim(min(low, self.losses_.min()), high + (high - low) / 4)
        ax.legend(frameon=False)
        return ax

    def __repr__(self) -> str:
        return f"RangeTest(suggestion_={self.suggestion_:.2g})"


class _Ended(Exception):
    """The rates are used up, or the loss has diverged."""


def find_lr(
    estimator: SKCompat | Pipeline,
    X: Any,
    y: Any = None,
    *,
    min_lr: float = 1e-6,
    max_lr: float = 10.0,
    steps: int = 100,
    **fit_params: Any,
) -> RangeTest:
    """Run the learning-rate range test, on a clone. The estimator stays as it is.

    Parameters
    ----------
    estimator : skestim estimator, or a Pipeline that ends in one
        Its schedule, hooks and early stopping do not apply. Groups of parameters keep the ratios
        of their rates.
    X, y : data as for ``fit``
    min_lr, max_lr : float, default=1e-6 and 10
    steps : int, default=100
        The rate grows by the same factor in each. The test ends earlier if the loss diverges.
    **fit_params : dict
        For ``fit``, such as ``sample_weight``.

    Returns
    -------
    result : RangeTest
        It has ``suggestion_``, ``lrs_``, ``losses_`` and ``plot()``.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from skestim import TorchClassifier, find_lr, nn
    >>> result = find_lr(TorchClassifier(nn.MLP, random_state=0), *load_digits(return_X_y=True))
    >>> 1e-4 < result.suggestion_ < 0.1
    True
    """
    low = check_number("min_lr", min_lr, above=True)
    high = check_number("max_lr", max_lr, low, above=True)
    sweep = _Sweep(np.geomspace(low, high, check_count("steps", steps, minimum=10)))
    trial = clone(estimator)
    model, prefix = trial, ""
    while isinstance(model, Pipeline):
        prefix, model = f"{prefix}{model.steps[-1][0]}__", model[-1]
    if not isinstance(model, SKCompat):
        raise TypeError(
            f"find_lr takes an estimator of skestim's that has fit, or a Pipeline that ends in "
            f"one, got {type(model).__name__}."
        )
    core = core_settings(model)
    if core.distributed or isinstance(core.device, list | tuple):
        raise ValueError("find_lr runs in one process. Give the estimator a single device.")
    core.set_params(**_CORE_SETTINGS, hooks=_Sweeping(sweep))
    model.set_params(**_FIT_SETTINGS)
    with suppress(_Ended):
        trial.fit(X, y, **{f"{prefix}steps": steps + 1}, **fit_params)
    if len(sweep.losses) < 10:
        raise ValueError(f"The loss has diverged at once, from min_lr={min_lr}. Lower that.")
    result = RangeTest(sweep.lrs[: len(sweep.losses)], np.array(sweep.losses))
    if result.suggestion_ == result.lrs_[0]:
        warnings.warn(
            "The loss has not fallen at any rate, so the suggestion means little.", stacklevel=2
        )
    return result


class _Sweep:
    """The rates to try, and the losses so far. The fit's copy of the hook shares it."""

    def __init__(self, lrs: np.ndarray) -> None:
        self.lrs = lrs
        self.losses: list[float] = []
        self.shares: list[float] = []


class _Sweeping(Hook):
    def __init__(self, sweep: _Sweep) -> None:
        self.sweep = sweep

    def on_batch_begin(self, run: Run) -> None:
        sweep = self.sweep
        groups = [group for each in leaves(run.optimizer) for group in each.param_groups]
        if not sweep.shares:
            sweep.shares = [group["lr"] / run.lr if run.lr else 1 for group in groups]
        for group, share in zip(groups, sweep.shares, strict=True):
            group["lr"] = share * float(sweep.lrs[len(sweep.losses)])

    def on_batch_end(self, run: Run) -> None:
        losses, loss = self.sweep.losses, run.loss
        if not math.isfinite(loss):
            raise _Ended
        losses.append(loss)
        start = max(map(abs, losses[:10]))
        if len(losses) == len(self.sweep.lrs) or loss - losses[0] > (_DIVERGED - 1) * start:
            raise _Ended
