"""Read the ``run.json`` of formats 1 and 2, which described each setting by a text of its own.

Those texts are fixed for good: nothing here may change what `_described` returns.
"""

import re
import zlib
from collections.abc import Mapping
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator
from torch import nn

from skestim.arguments import signature_of
from skestim.checks import is_same
from skestim.storage.schema import BY_NAME
from skestim.tensors import to_numpy

MODEL = "model (module or its parameters)"
"""The entry of a run's identity that has its module, in every format."""
_FIXED = (str, int, float, tuple, np.ndarray, torch.Tensor, FunctionType)


def upgrade(run: dict[str, Any]) -> None:
    """Give a run the entries of format 3 that can be read off its texts."""
    identity = run["identity"]
    # Format 2 noted only the unusual scalings, and format 1 had none.
    run["scalings"] = dict(re.findall(r"(?:^{|, )(.*?): '(\w+)'", identity.pop("scale_target", "")))
    text = identity.get(MODEL, "")
    name = text.lstrip("['\"").partition("(")[0]
    if name == "TabularNet" and "plain_columns" not in text:
        name = "FirstTabularNet"
    identity[MODEL] = {"kind": f"nn.{name}" if f"nn.{name}" in BY_NAME else name, "text": text}


def differences(run: dict[str, Any], settings: dict[str, Any], model: dict[str, Any]) -> list[str]:
    """Return the names of the `settings` in which an upgraded run differs.

    `model` is the entry that format 3 has for the module.
    """
    stored, settings = dict(run["identity"]), dict(settings)
    del settings["recipe"]
    settings["warm_start_from"] = zlib.crc32(_described(settings["warm_start_from"]).encode())
    (module, params), old = settings.pop(MODEL), stored.pop(MODEL)
    shapes = {name: tuple(getattr(v, "shape", ())) for name, v in module.state_dict().items()}
    if model["layers"] is None:  # skestim's own modules need not print as they once did.
        ending = f", {_described(shapes)}], {_described(params)}]"
        is_same_model = old["kind"] == model["kind"] and old["text"].endswith(ending)
    else:
        is_same_model = old["text"] == _described([[repr(module), shapes], params])
    names = [n for n in stored | settings if _described(settings.get(n)) != stored.get(n, "None")]
    return names if is_same_model else [MODEL, *names]


def _described(value: Any, depth: int = 0) -> str:
    if depth > 8:
        return "..."
    inner = partial(_described, depth=depth + 1)
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        array = np.asarray(to_numpy(value) if isinstance(value, torch.Tensor) else value)
        if array.size <= 32 or array.dtype == object:
            return repr(array.tolist())
        return f"{array.shape} #{zlib.crc32(array.tobytes()):08x}"
    if isinstance(value, Mapping):
        return "{" + ", ".join(sorted(f"{k}: {inner(v)}" for k, v in value.items())) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(inner, value)) + "]"
    if isinstance(value, set | frozenset):
        return "{" + ", ".join(sorted(map(inner, value))) + "}"
    if isinstance(value, type):
        return value.__name__
    if isinstance(value, BaseEstimator):
        # Only what was changed, so that a release may add arguments.
        defaults = signature_of(type(value)).parameters
        given = value.get_params(deep=False).items()
        changed = {k: v for k, v in given if not is_same(v, defaults[k].default)}
        return type(value).__name__ + inner(changed)
    if isinstance(value, nn.Module):
        attributes = {k: v for k, v in vars(value).items() if isinstance(v, str | int | float)}
        return repr(value) + inner([{**attributes, "training": None}, value.state_dict()])
    if isinstance(value, partial):
        return inner([value.func, value.args, value.keywords])
    if isinstance(value, FunctionType):
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        # Lists and the like are left out: a function may be collecting in them.
        fixed = [item for item in captured if isinstance(item, _FIXED)]
        return value.__name__ + inner([value.__code__, value.__defaults__, fixed])
    if isinstance(value, CodeType):
        return inner([zlib.crc32(value.co_code), value.co_names, value.co_consts])
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))
