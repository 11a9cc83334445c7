"""What a module and its loss hold outside their state dict, for a warm start or a checkpoint."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from skestim.heads.losses import Loss
from skestim.model.model import LOSS_PREFIX, Model
from skestim.objects.copying import deep_copy
from skestim.objects.references import DERIVED
from skestim.objects.sameness import Fingerprint
from skestim.runtime import generators
from skestim.tensors import tensors_in

PlainState = dict[str, dict[tuple[str, str], Any]]
_FIXED_LOSS = f"{LOSS_PREFIX}["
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


def plain_state(model: Model) -> PlainState:
    """Return, by layer, as much of the module's and the losses' other state as a file can hold."""
    state: PlainState = {"values": {}, "arrays": {}, "buffers": {}, "generators": {}}
    for prefix, layer in _holders(model).items():
        buffers = dict(getattr(layer, "_buffers", {}).items())
        is_fixed_loss = prefix.startswith(_FIXED_LOSS)  # No state dict has its buffers.
        for name, value in (_other_state(layer) | (buffers if is_fixed_loss else {})).items():
            with suppress(TypeError):
                if generators.is_own(value):
                    state["generators"][prefix, name] = generators.state_of(value)
                elif type(value) is np.ndarray:
                    state["arrays"][prefix, name] = torch.from_numpy(value.copy())
                else:
                    kind = "buffers" if name in buffers else "values"
                    state[kind][prefix, name] = _plain(value, torch.device("cpu"))
    return state


def put_plain_state(model: Model, state: PlainState) -> None:
    """Undo `plain_state`. What is equal stays as it is, since others may refer to it."""
    for loss in _fixed_losses(model).values():
        loss.gather_state()
    layers, now = _holders(model), plain_state(model)
    for kind, stored in state.items():
        for (prefix, name), value in stored.items():
            is_new = (prefix, name) not in now[kind]
            if prefix not in layers or not (is_new or _differ(value, now[kind][prefix, name])):
                continue
            own: Any = getattr(layers[prefix], name, None)
            if kind == "generators":
                if not is_new:
                    generators.put_state(own, value)
                continue
            device = next((tensor.device for tensor in tensors_in(own)), model.device)
            value = value.numpy() if kind == "arrays" else _plain(value, device)
            # A hook may hold the very data that a loss holds.
            if not (prefix.startswith(LOSS_PREFIX) and _overwrite(own, value)):
                _put(layers[prefix], name, value, is_buffer=kind == "buffers")


def _fixed_losses(model: Model) -> dict[str, Loss]:
    """Return the losses that have no weights to train, and yet may change."""
    return {
        f"{_FIXED_LOSS}{key}]": head.prepared_loss
        for key, head in model.head.output_heads().items()
        if head.loss_ is None and head.prepared_loss.name is None and head.prepared_loss.may_change
    }


def _holders(model: Model) -> dict[str, Any]:
    """Return the layers of the module and of the losses, and the losses that are no modules."""
    holders: dict[str, Any] = dict(model.trainable.named_modules())
    for prefix, loss in _fixed_losses(model).items():
        is_module = isinstance(loss.in_use, nn.Module)
        holders.update(
            loss.in_use.named_modules(prefix=prefix) if is_module else {prefix: loss.in_use}
        )
    return holders


def _overwrite(own: Any, value: Any) -> bool:
    """Give a dict, a list or an array the content of another, and tell if that could be done."""
    if type(own) is not type(value):
        return False
    if isinstance(own, dict):
        own.clear()
        own.update(value)
    elif isinstance(own, list):
        own[:] = value
    elif isinstance(own, Tensor | np.ndarray) and own.shape == value.shape:
        (own.detach() if isinstance(own, Tensor) else own)[...] = value
    else:
        return False
    return True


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


def _other_state(layer: object) -> dict[str, Any]:
    if isinstance(layer, torch.jit.ScriptModule):
        return {}
    # A function is code and not state, and belongs to the module that was built with it.
    attributes = {
        name: value
        for name, value in getattr(layer, "__dict__", {}).items()
        if name not in _OF_EVERY_MODULE and not callable(value)
    }
    if not isinstance(layer, nn.Module):
        return attributes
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
