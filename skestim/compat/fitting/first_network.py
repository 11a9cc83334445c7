"""Let a fit go on with the default network of 0.1.0, where it starts from one."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from skestim.checks import is_auto
from skestim.estimator import Estimator
from skestim.model.warm_start import weights_of
from skestim.nn.tabular import FirstTabularNet, TabularNet
from skestim.storage.checkpoint_files import read_runs


def module_to_fit(params: dict[str, Any], previous: Estimator | None, resume: bool | str) -> Any:
    """Return the core's `module` argument."""
    if params["module"] is not TabularNet:
        return params["module"]
    if previous is not None:
        is_first = isinstance(previous.module_, TabularNet) and previous.module_._is_plain
    elif params["warm_start_from"] is not None:
        weights = weights_of(params["warm_start_from"])
        is_first = _is_first(weights.__contains__) and weights["layers.0.weight"].ndim == 3
    elif resume and not is_auto(resume) and params["model_dir"] is not None:
        modules = saved_modules(params["model_dir"])
        is_first = bool(modules) and all(_is_first(module.__contains__) for module in modules)
    else:
        is_first = False
    return FirstTabularNet if is_first else TabularNet


def saved_modules(model_dir: Any) -> list[str]:
    """Return the description of the module of each run in a folder."""
    runs = read_runs(Path(model_dir))[0].values()
    return [run["identity"].get("model (module or its parameters)", "") for run in runs]


def as_first(core: Estimator) -> None:
    """Note in a trained core, whose module 0.1.0 has built as `TabularNet`, what that is now."""
    built_from = core._state.built_from | {"module": FirstTabularNet}
    core._state = replace(core._state, built_from=built_from)


def _is_first(has_weight: Callable[[str], bool]) -> bool:
    return has_weight("layers.0.weight") and not has_weight("plain_columns")
