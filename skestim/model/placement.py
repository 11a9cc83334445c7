"""Tell whether a device suits a model."""

import math

import torch
from torch import nn

from skestim.inputs.nested import leaves
from skestim.model.model import Model
from skestim.model.modules import named_tensors, sparse_tables
from skestim.runtime.accelerator import (
    graph_class,
    has_float64,
    has_sparse_tensors,
    is_accelerator,
)

# Multiplications per row. With fewer, a CPU finishes a step before a GPU has launched its kernels.
_MIN_WORK_WITHOUT_GRAPHS = 1 << 21
_USUAL_LENGTH = 64


def suited_device(model: Model, device: torch.device, *, is_chosen: bool) -> torch.device:
    """Return `device`, or else the CPU if that is better and the user has left the choice open."""
    if not is_accelerator(device):
        return device
    problem = _missing_support(model, device)
    if problem is not None and is_chosen:
        raise ValueError(problem)
    is_laptop_gpu = not has_float64(device) and graph_class(device) is None
    is_slower = is_laptop_gpu and _work_per_row(model) < _MIN_WORK_WITHOUT_GRAPHS
    return torch.device("cpu") if not is_chosen and (problem or is_slower) else device


def _missing_support(model: Model, device: torch.device) -> str | None:
    """Say what the model needs and the device does not have."""
    format = model.format(labelled=False)
    dtypes = [tensor.dtype for tensor in named_tensors(model.module).values()]
    if torch.float64 in [*dtypes, *leaves(format.dtypes)] and not has_float64(device):
        return (
            f"The model has weights, buffers or input_dtypes in float64, and {device.type} has no "
            f'float64. Set device="cpu", or use float32, as with precision="float32".'
        )
    has_sparse_rows = format.keep_sparse and any(part.sparse for part in leaves(model.schema))
    if (has_sparse_rows or sparse_tables(model.module)) and not has_sparse_tensors(device):
        return (
            f"The model has sparse rows or sparse gradients, and {device.type} has no sparse "
            f'tensors. Set device="cpu".'
        )
    return None


def _work_per_row(model: Model) -> int:
    """Guess at the multiplications: each weight is used once for each step or pixel of a row."""
    layers = list(model.module.modules())
    tables = {layer.weight for layer in layers if isinstance(layer, nn.Embedding | nn.EmbeddingBag)}
    n_weights = sum(weight.numel() for weight in model.module.parameters() if weight not in tables)
    positions = [1]
    for part in leaves(model.schema):
        shape = [_USUAL_LENGTH if size is None else size for size in part.shape]
        is_ids = tables and part.integer
        # Of several axes, the shortest is taken for the channels.
        positions.append(math.prod(shape if is_ids else sorted(shape)[1:]))
    return n_weights * max(positions)
