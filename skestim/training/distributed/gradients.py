"""Add up the gradients of all processes."""

from collections import defaultdict

import torch
from torch import Tensor

from skestim.inputs.parts import sparse_tensor
from skestim.training.distributed.replicas import Replicas


def summed(
    replicas: Replicas, loss: Tensor, gradients: list[Tensor | None], parameters: list[Tensor]
) -> tuple[Tensor, list[Tensor | None]]:
    """Return the whole batch's loss and gradients. One that no process has stays `None`."""
    is_sparse = [gradient is not None and gradient.is_sparse for gradient in gradients]
    is_dense = [gradient is not None and not gradient.is_sparse for gradient in gradients]
    counts = replicas.add([*is_dense, *is_sparse])
    result: list[Tensor | None] = [None] * len(parameters)

    # One message for each dtype, with the loss at the end of the first.
    by_dtype: dict[torch.dtype, dict[int, Tensor]] = defaultdict(dict)
    for index, (gradient, parameter) in enumerate(zip(gradients, parameters, strict=True)):
        if counts[index]:
            own = torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
            by_dtype[parameter.dtype][index] = own
        elif counts[len(parameters) + index]:
            result[index] = _sparse_sum(replicas, gradient, parameter)
    by_dtype[parameters[0].dtype][-1] = loss.to(parameters[0].dtype)
    for tensors in by_dtype.values():
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors.values()])
        replicas.add_in_place(flat)
        pieces = flat.split([tensor.numel() for tensor in tensors.values()])
        for (index, tensor), piece in zip(tensors.items(), pieces, strict=True):
            if index < 0:
                loss = piece[0]
            else:
                result[index] = piece.view(tensor.shape)
    return loss, result


def _sparse_sum(replicas: Replicas, gradient: Tensor | None, parameter: Tensor) -> Tensor:
    own = None if gradient is None else gradient.coalesce()
    gathered = replicas.gather(None if own is None else (own.indices(), own.values()))
    indices, values = zip(*filter(None, gathered), strict=True)
    total = sparse_tensor(torch.cat(indices, dim=1), torch.cat(values), parameter.shape)
    return total.to(parameter.device).coalesce()
