"""Bring over what a trained module holds outside its state dict."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from skestim.objects.copying import deep_copy
from skestim.objects.fingerprint import Fingerprint
from skestim.objects.references import DERIVED

_OF_EVERY_MODULE = {*vars(nn.Module()), *DERIVED}


class Donor(NamedTuple):
    """The module of a fitted estimator in ``warm_start_from``.

    Attributes
    ----------
    trained : torch.nn.Module
    untrained : torch.nn.Module or None
        What its arguments make, if they are others than those of the new fit.
    is_redrawn : bool
        Whether that was built anew, so that whatever is random in it differs from `trained`.
    """

    trained: nn.Module
    untrained: nn.Module | None
    is_redrawn: bool


def copy_other_state(module: nn.Module, donor: Donor, unloaded: Collection[str]) -> None:
    """Copy plain attributes, and buffers that are not persistent, layer by layer.

    What a changed argument sets, such as a dropout rate, stays. A layer with weights that are
    `unloaded` is another in part, and takes only arrays of the shapes that it has.
    """
    layers = dict(module.named_modules())
    untrained = {} if donor.untrained is None else dict(donor.untrained.named_modules())
    # Whatever refers to a part of the donor is to refer to its counterpart.
    parts = layers | dict(module.named_parameters())
    donors_parts = [*donor.trained.named_modules(), *donor.trained.named_parameters()]
    memo = {id(part): parts.get(name, part) for name, part in donors_parts}
    for prefix, source in donor.trained.named_modules():
        layer = layers.get(prefix)
        if layer is None or type(layer).__name__ != type(source).__name__:
            continue
        is_whole = not any(not prefix or name.startswith(f"{prefix}.") for name in unloaded)
        own, at_first = _other_state(layer), _other_state(untrained.get(prefix, layer))
        for name, value in _other_state(source).items():
            fits = _are_like_arrays(value, own.get(name))
            if _differ(own.get(name), at_first.get(name)):
                # An argument has made the difference, or chance. An array that the donor has drawn
                # or learnt belongs with its weights.
                is_taken = fits and (not donor.is_redrawn or _differ(value, at_first.get(name)))
            else:
                is_taken = fits or is_whole
            if is_taken:
                twin, is_buffer = deep_copy(value, memo), name in source._buffers
                if is_buffer and twin is not None and twin.is_floating_point():
                    twin = twin.to(own[name].dtype if fits else next(module.parameters()).dtype)
                _put(layer, name, twin, is_buffer=is_buffer)


def _other_state(layer: nn.Module) -> dict[str, Any]:
    if isinstance(layer, torch.jit.ScriptModule):
        return {}
    # A function is code and not state, and belongs to the module that was built with it.
    attributes = {
        name: value
        for name, value in vars(layer).items()
        if name not in _OF_EVERY_MODULE and not callable(value)
    }
    names = layer._non_persistent_buffers_set
    return attributes | {name: buffer for name, buffer in layer._buffers.items() if name in names}


def _are_like_arrays(first: Any, second: Any) -> bool:
    are_arrays = all(isinstance(value, Tensor | np.ndarray) for value in (first, second))
    return are_arrays and first.shape == second.shape


def _differ(first: Any, second: Any) -> bool:
    return first is not second and Fingerprint(first).digest != Fingerprint(second).digest


def _put(layer: nn.Module, name: str, value: Any, *, is_buffer: bool) -> None:
    if is_buffer and not hasattr(layer, name):
        layer.register_buffer(name, value, persistent=False)
    elif not isinstance(getattr(layer, name, None), nn.Parameter):  # The donor's may be pruned.
        setattr(layer, name, value)
