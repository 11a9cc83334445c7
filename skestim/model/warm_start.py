"""Start a new module from other weights."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from sklearn.frozen import FrozenEstimator
from torch import Tensor, nn

from skestim.checks import check_choice, listing
from skestim.model.model import without_losses
from skestim.model.modules import named_tensors
from skestim.storage.checkpoint_files import newest_checkpoint, read_checkpoint
from skestim.storage.model_file import has_bare_weights

_SKIPS = {
    None: [],
    "extra": ["extra"],
    "missing": ["missing", "reshaped"],
    "both": ["extra", "missing", "reshaped"],
}
_PROBLEMS = {
    "missing": "lacks the module's weights",
    "extra": "has weights that the module lacks,",
    "reshaped": "has another shape for",
}


# Where Lightning, torch's tutorial and others keep the weights in a checkpoint.
_WEIGHT_ENTRIES = ("state_dict", "model_state_dict", "model", "model_state", "net")


class LeftOut:
    """The `warm_start_from` of a model that was saved without its starting weights or hooks."""

    def __repr__(self) -> str:
        return "<left out>"


def unfrozen(source: Any) -> Any:
    """Return the estimator inside a `FrozenEstimator`, or else `source` itself."""
    return source.estimator if isinstance(source, FrozenEstimator) else source


def core_of(source: Any) -> Any:
    """Return the core of `warm_start_from` if that is a fitted estimator, and otherwise `None`."""
    source = unfrozen(source)
    core = getattr(source, "estimator_", source)
    return core if hasattr(core, "head_") and hasattr(core, "module_") else None


def head_of(source: Any) -> Any:
    """Return the head of `warm_start_from`, if that is a fitted estimator."""
    return getattr(core_of(source), "head_", None)


def load_weights(module: nn.Module, source: Any, skip: Any) -> dict[str, list[str]]:
    """Copy weights into `module`, and report which were loaded, missing, extra or reshaped."""
    allowed = _SKIPS[check_choice("warm_start_skip", skip, _SKIPS)]
    current = module.state_dict()
    given = _without_prefix(weights_of(source), current)
    # A safetensors file has tied weights under one of their names.
    tensors = named_tensors(module, aliases=True)
    tied = {tensors[name]: values for name, values in given.items() if name in tensors}
    given = {
        **{name: tied[t] for name, t in tensors.items() if t in tied and name in current},
        **given,
    }
    shared = [name for name in current if name in given]
    loadable = [
        n for n in shared if getattr(given[n], "shape", None) == getattr(current[n], "shape", None)
    ]
    report = {
        "loaded": loadable,
        "missing": [name for name in current if name not in given],
        "extra": [name for name in given if name not in current],
        "reshaped": [name for name in shared if name not in loadable],
    }
    if not loadable:
        raise ValueError(
            f"warm_start_from has no weight that fits the module. It has {listing(given, 4)}, and "
            f"the module has {listing(current, 4)}."
        )
    _check_skipped(report, allowed)
    module.load_state_dict({name: given[name] for name in loadable}, strict=False)
    return report


def _without_prefix(given: Mapping[str, Any], current: Mapping[str, Any]) -> Mapping[str, Any]:
    """If no name fits, take the weights of the one part of a larger module that has these names."""
    if not given.keys().isdisjoint(current):
        return given
    prefixes = {name[: i + 1] for name in given for i, letter in enumerate(name) if letter == "."}
    counts = {prefix: sum(prefix + name in given for name in current) for prefix in prefixes}
    best = sorted(x for x in prefixes if counts[x] and counts[x] == max(counts.values()))
    if len(best) > 1:
        raise ValueError(
            f"warm_start_from has the module's weights several times, under {listing(best)}. Pass "
            f"a state dict of those that you mean, without the prefix."
        )
    return (
        {x.removeprefix(best[0]): given[x] for x in given if x.startswith(best[0])}
        if best
        else given
    )


def _check_skipped(report: dict[str, list[str]], allowed: list[str]) -> None:
    """Raise if weights are left out that `warm_start_skip` does not allow for."""
    problems = [
        f"{problem} {listing(report[kind])}"
        for kind, problem in _PROBLEMS.items()
        if report[kind] and kind not in allowed
    ]
    if problems:
        needed = next(
            name
            for name, kinds in _SKIPS.items()
            if all(k in kinds for k in _PROBLEMS if report[k])
        )
        raise ValueError(
            f"warm_start_from {'; and '.join(problems)}. To go on without them, set "
            f"warm_start_skip={needed!r}."
        )


def weights_of(source: Any) -> Mapping[str, Any]:
    """Return the state dict that `warm_start_from` stands for."""
    source = unfrozen(source)
    if isinstance(source, LeftOut):
        raise ValueError(
            "This estimator was saved with training_state=False, and lacks the starting weights, "
            "the factory or the hooks that it had. Set module and hooks as you want them, and "
            "warm_start_from to None."
        )
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        if has_bare_weights(path):
            return load_file(path)
        source = newest_checkpoint(path) if path.is_dir() else read_checkpoint(path)
    if isinstance(source, Mapping) and {"version", "module", "best"} <= source.keys():
        return without_losses(_final_weights(source))
    if isinstance(source, Mapping):
        entries = (source.get(name) for name in _WEIGHT_ENTRIES)
        source = next((entry for entry in entries if isinstance(entry, Mapping)), source)
    if hasattr(source, "get_params"):
        if not hasattr(source, "module_"):
            raise ValueError(
                "warm_start_from is an estimator that is not fitted. clone, and so every search, "
                "forgets a fit: wrap it in sklearn.frozen.FrozenEstimator."
            )
        source = source.module_
    if isinstance(source, nn.Module):
        return source.state_dict()
    if not isinstance(source, Mapping) or not any(isinstance(v, Tensor) for v in source.values()):
        raise TypeError(
            f"warm_start_from must be a state dict, the path of one or of a checkpoint, a module "
            f"or a fitted estimator, got {type(source).__name__}."
        )
    return source


def _final_weights(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return the weights that the run would have ended with: the best, or the averaged."""
    averaging = checkpoint["averaging"]
    averages = {} if averaging.get("holds_average", True) else averaging["other"]
    final = {**averages, **checkpoint["best"].get("weights", {})}
    return {name: final.get(name, value) for name, value in checkpoint["module"].items()}
