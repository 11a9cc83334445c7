"""Let ``module__hidden`` stand for an entry of ``module_params``, in grids and `set_params`."""

from typing import Any, Self

from sklearn.base import BaseEstimator

from skestim.exporting import Exportable
from skestim.storage import Stored

_PREFIXES = ("module", "optimizer", "schedule")


class Parametrised(Exportable, Stored, BaseEstimator):
    """Base class of skestim's estimators."""

    def _prefixes(self) -> list[str]:
        return [prefix for prefix in _PREFIXES if f"{prefix}_params" in vars(self)]

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters; with `deep`, also those named like ``module__hidden``."""
        params: dict[str, Any] = super().get_params(deep)
        for prefix in self._prefixes() if deep else ():
            if isinstance(entries := params[f"{prefix}_params"], dict):
                params |= {f"{prefix}__{name}": value for name, value in entries.items()}
        return params

    def set_params(self, **params: Any) -> Self:
        """Set parameters. ``module__x``, ``optimizer__x`` and ``schedule__x`` are accepted."""
        for prefix in self._prefixes():
            names = [name for name in params if name.startswith(f"{prefix}__")]
            entries = {name.partition("__")[2]: params.pop(name) for name in names}
            if not entries:
                continue
            given = params.get(f"{prefix}_params", getattr(self, f"{prefix}_params")) or {}
            if any(
                name not in given or given[name] is not value for name, value in entries.items()
            ):
                # A new dict: the old one is the caller's.
                params[f"{prefix}_params"] = {**given, **entries}
        super().set_params(**params)
        return self
