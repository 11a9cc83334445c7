"""Watch and steer training."""

import pkgutil

from skestim.hooks.protocol import Hook, Run, Validate

# These lie above this package, and are loaded when they are first used.
_INTEGRATIONS = {
    "OptunaPruning": "skestim.integrations.optuna",
    "TensorBoard": "skestim.integrations.tensorboard",
}

__all__ = ["Hook", "OptunaPruning", "Run", "TensorBoard", "Validate"]


def __getattr__(name: str) -> object:
    if name not in _INTEGRATIONS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(f"{_INTEGRATIONS[name]}:{name}")


def __dir__() -> list[str]:
    return __all__
