"""The settings of the default network that are worth a search."""

from typing import Any

import numpy as np
from scipy.stats import loguniform

from skestim.integrations.optuna import suggest
from skestim.tabular.network import TabularNet

_RECIPE = TabularNet.recipe
assert _RECIPE.lr is not None
# Both kinds of range are drawn from evenly in the logarithm.
_RATES = {
    "lr": (_RECIPE.lr / 2, _RECIPE.lr * 2),
    "weight_decay": (_RECIPE.weight_decay / 5, _RECIPE.weight_decay * 5),
}
_COUNTS = {"max_epochs": (20, 80), "module__embedding_dim": (3, 8)}
_CHOICES = {"module__dropout": (0.0, 0.1)}


def search_space(trial: Any = None, *, prefix: str = "") -> dict[str, Any]:
    """Suggest what to tune in the default model for tables, in ranges around its defaults.

    These are ``lr``, ``weight_decay``, ``max_epochs``, ``module__embedding_dim`` and
    ``module__dropout``.

    Parameters
    ----------
    trial : Optuna trial, optional
        It is asked for a value of each parameter.
    prefix : str, default=""
        What goes before each name, such as ``"torchregressor__"`` for a step of a ``Pipeline``.

    Returns
    -------
    space : dict
        With a trial, its values, for ``set_params``. With none, distributions and lists, for
        ``RandomizedSearchCV`` and `BatchedRandomizedSearchCV`.

    Examples
    --------
    >>> from sklearn.model_selection import RandomizedSearchCV
    >>> from skestim import TorchRegressor, search_space
    >>> search = RandomizedSearchCV(TorchRegressor(), search_space() | {"loss": ["mse", "huber"]})
    """
    rates, counts, choices = (
        {prefix + name: values for name, values in group.items()}
        for group in (_RATES, _COUNTS, _CHOICES)
    )
    if trial is not None:
        return suggest(trial, rates, counts, choices)
    return {
        **{name: loguniform(*ends) for name, ends in rates.items()},
        **{name: _log_spaced_integers(*ends) for name, ends in counts.items()},
        **{name: list(values) for name, values in choices.items()},
    }


def _log_spaced_integers(low: int, high: int) -> list[int]:
    """Stand in for a log-uniform distribution of integers, which scipy lacks."""
    return sorted({round(value) for value in np.geomspace(low, high, 8)})
