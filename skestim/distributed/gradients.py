"""Add up the gradients of all processes."""

from collections import defaultdict

import torch
from torch import Tensor

from skestim.distributed.replicas import Replicas
from skestim.tensors import sparse_tensor

_LOSS = -1


class GradientSum:
    """Sums the loss and the gradients over processes. A gradient that none has stays `None`."""

    def __init__(self, replicas: Replicas, parameters: list[Tensor]) -> None:
        self._replicas, self._parameters = replicas, parameters

    def __call__(
        self, loss: Tensor, gradients: list[Tensor | None]
    ) -> tuple[Tensor, list[Tensor | None]]:
        parameters = self._parameters
        is_sparse = [gradient is not None and gradient.is_sparse for gradient in gradients]
        is_dense = [gradient is not None and not gradient.is_sparse for gradient in gradients]
        counts = self._replicas.add([*is_dense, *is_sparse])

        sums: dict[int, Tensor] = {}
        messages: dict[torch.dtype, dict[int, Tensor]] = defaultdict(dict)
        for index, (gradient, parameter) in enumerate(zip(gradients, parameters, strict=True)):
            if counts[index]:
                dense = torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
                messages[parameter.dtype][index] = dense
            elif counts[len(parameters) + index]:
                sums[index] = self._sparse_sum(gradient, parameter)
        messages[parameters[0].dtype][_LOSS] = loss.to(parameters[0].dtype)
        for tensors in messages.values():
            pieces = [tensor.reshape(-1) for tensor in tensors.values()]
            self._replicas.add_in_place(flat := torch.cat(pieces))
            totals = flat.split(list(map(len, pieces)))
            for (index, tensor), total in zip(tensors.items(), totals, strict=True):
                sums[index] = total.view(tensor.shape)
        return sums[_LOSS], [sums.get(index) for index in range(len(parameters))]

    def _sparse_sum(self, gradient: Tensor | None, parameter: Tensor) -> Tensor:
        local = None if gradient is None else gradient.coalesce()
        parts = self._replicas.gather(None if local is None else (local.indices(), local.values()))
        indices, values = zip(*filter(None, parts), strict=True)
        total = sparse_tensor(torch.cat(indices, dim=1), torch.cat(values), parameter.shape)
        return total.to(parameter.device).coalesce()
