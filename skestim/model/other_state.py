"""What a trained module holds outside its state dict, for a warm start or a checkpoint."""

from collections.abc import Collection
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from skestim.objects.copying import deep_copy
from skestim.objects.fingerprint import Fingerprint
from skestim.objects.references import DERIVED
from skestim.tensors import tensors_in

PlainState = dict[str, dict[tuple[str, str], Any]]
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


def make_room_for_buffers(module: nn.Module, trained: nn.Module) -> None:
    """Give `module` the buffers that are still `None` in it, and that `trained` has filled."""
    layers = dict(module.named_modules())
    for name, buffer in trained.named_buffers():
        prefix, _, own_name = name.rpartition(".")
        # A norm that tracks no statistics has None for them on purpose.
        if (layer := layers.get(prefix)) is None or not getattr(layer, "track_running_stats", True):
            continue
        if own_name in layer._buffers and layer._buffers[own_name] is None:
            setattr(layer, own_name, buffer.detach().to("cpu", copy=True))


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


def plain_state(module: nn.Module) -> PlainState:
    """Return, by layer, as much of the other state as a checkpoint can hold."""
    state: PlainState = {"values": {}, "arrays": {}, "buffers": {}}
    for prefix, layer in module.named_modules():
        for name, value in _other_state(layer).items():
            with suppress(TypeError):
                if type(value) is np.ndarray:
                    state["arrays"][prefix, name] = torch.from_numpy(value.copy())
                else:
                    kind = "buffers" if name in layer._buffers else "values"
                    state[kind][prefix, name] = _plain(value, torch.device("cpu"))
    return state


def put_plain_state(module: nn.Module, state: PlainState) -> None:
    """Undo `plain_state`. What is equal stays as it is, since others may refer to it."""
    layers, now = dict(module.named_modules()), plain_state(module)
    for kind, stored in state.items():
        for (prefix, name), value in stored.items():
            is_new = (prefix, name) not in now[kind]
            if prefix in layers and (is_new or _differ(value, now[kind][prefix, name])):
                own = tensors_in(getattr(layers[prefix], name, None))
                device = next(chain(own, module.parameters())).device
                value = value.numpy() if kind == "arrays" else _plain(value, device)
                _put(layers[prefix], name, value, is_buffer=kind == "buffers")


def _plain(value: Any, device: torch.device) -> Any:
    """Return a value in types that ``torch.load`` reads safely, or raise a `TypeError`."""
    if isinstance(value, np.number | np.bool_):
        return value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is Tensor and not value.is_meta:
        return value.detach().to(device, copy=True)  # A view would bring all of its base.
    if type(value) in (list, tuple):
        return type(value)(_plain(item, device) for item in value)
    if type(value) is dict:
        return dict(_plain(item, device) for item in value.items())
    raise TypeError(f"A checkpoint cannot hold a {type(value).__name__}.")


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
    if isinstance(first, list | tuple) and type(first) is type(second):
        return 0 < len(first) == len(second) and all(map(_are_like_arrays, first, second))
    are_arrays = all(isinstance(value, Tensor | np.ndarray) for value in (first, second))
    return are_arrays and first.shape == second.shape


def _differ(first: Any, second: Any) -> bool:
    return first is not second and Fingerprint(first).digest != Fingerprint(second).digest


def _put(layer: nn.Module, name: str, value: Any, *, is_buffer: bool) -> None:
    if is_buffer and not hasattr(layer, name):
        layer.register_buffer(name, value, persistent=False)
    elif not isinstance(getattr(layer, name, None), nn.Parameter):  # The donor's may be pruned.
        setattr(layer, name, value)
