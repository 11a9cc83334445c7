"""Move the scaling of targets into a library's model between fits, as it may be shipped alone."""

import copy
from dataclasses import replace

import torch
from torch import nn

from skestim import integrations
from skestim.model.model import Model


def in_units_of_labels(model: Model) -> Model:
    """Change the module's last layer to predict the labels, and return a model that expects it."""
    layer = integrations.of(model.module).last_layer(model.module)
    if layer is None or layer.weight.is_meta or layer.weight.itemsize < 4:
        return model
    head = copy.copy(model.head)
    if (scaling := head.hand_over_scaling(with_offset=layer.bias is not None)) is None:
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
def _transform(layer: nn.Linear, offset: torch.Tensor, scale: torch.Tensor) -> None:
    layer.weight.copy_(layer.weight.cpu() * scale.reshape(-1, 1))
    if layer.bias is not None:
        layer.bias.copy_(layer.bias.cpu().double() * scale + offset)
