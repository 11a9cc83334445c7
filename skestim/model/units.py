"""Move the scaling of targets into a library's model between fits, as it may be shipped alone."""

import copy
from dataclasses import replace

import torch

from skestim import integrations
from skestim.integrations.protocols import LastLayer
from skestim.model.model import Model


def in_units_of_labels(model: Model) -> Model:
    """Change the module's last layer to predict the labels, and return a model that expects it."""
    layer = integrations.of(model.module).last_layer(model.module)
    if layer is None or layer.linear.weight.is_meta or layer.linear.weight.itemsize < 4:
        return model
    head = copy.copy(model.head)
    can_shift = layer.linear.bias is not None or layer.input_bias is not None
    if (scaling := head.hand_over_scaling(with_offset=can_shift)) is None:
        return model
    _transform(layer, *map(torch.tensor, scaling))
    return replace(model, head=head)


def in_units_of_training(model: Model) -> Model:
    """Undo `in_units_of_labels`, in the module itself."""
    head = copy.copy(model.head)
    layer = integrations.of(model.module).last_layer(model.module)
    if layer is None or (scaling := head.take_back_scaling()) is None:
        return model
    offset, scale = map(torch.tensor, scaling)
    _transform(layer, -offset / scale, 1 / scale)
    return replace(model, head=head)


@torch.no_grad()
def _transform(layer: LastLayer, offset: torch.Tensor, scale: torch.Tensor) -> None:
    """Multiply the layer's output by `scale`, and then add `offset`."""
    linear, input_bias = layer
    weight = linear.weight.cpu().double() * scale.reshape(-1, 1)
    linear.weight.copy_(weight)
    if linear.bias is not None:
        linear.bias.copy_(linear.bias.cpu().double() * scale + offset)
    elif input_bias is not None:
        input_bias.copy_(input_bias.cpu() + weight.pinverse() @ offset.reshape(-1))
