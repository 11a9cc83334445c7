"""Describe a run in a way that is the same in every process, and differs for every other run."""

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
from skestim.inputs.batch import Batch
from skestim.inputs.nested import leaves
from skestim.tensors import to_numpy

_MAX_DEPTH = 8


def described_module(module: nn.Module) -> list[Any]:
    """Describe a module's structure. Its weights are left out: they differ with the seed."""
    shapes = {name: tuple(getattr(v, "shape", ())) for name, v in module.state_dict().items()}
    return [repr(module), shapes]


def batch_digest(batch: Batch, n_batches: int | None) -> int:
    """Fingerprint a pass by its length and by the start of its first batch."""
    digest = n_batches or 0
    for tensor in leaves((batch.features, batch.host_labels[0])):
        if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
            values = tensor.values() if tensor.is_sparse else tensor
            digest = zlib.crc32(values.flatten()[:4096].cpu().float().numpy().tobytes(), digest)
    return digest


def described(value: Any, depth: int = 0) -> str:
    """Describe a setting as text. `repr` alone could not tell two losses or two lambdas apart."""
    if depth > _MAX_DEPTH:
        return "..."
    inner = partial(described, depth=depth + 1)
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


_FIXED = (str, int, float, tuple, np.ndarray, torch.Tensor, FunctionType)
