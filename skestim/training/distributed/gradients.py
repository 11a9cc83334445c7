"""Add up the gradients of all processes."""

from collections import defaultdict

import torch
from torch import Tensor

from skestim.tensors import sparse_tensor
from skestim.training.distributed.replicas import Replicas
from skestim.training.distributed.shared_memory import SharedSum

_LOSS = -1


class GradientSum:
    """Returns the whole batch's loss and gradients. One that no process has stays `None`."""

    def __init__(self, replicas: Replicas, parameters: list[Tensor]) -> None:
        self._replicas, self._parameters = replicas, parameters
        self._shared: dict[torch.dtype, tuple[int, SharedSum | None]] = {}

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
                own = torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
                messages[parameter.dtype][index] = own
            elif counts[len(parameters) + index]:
                sums[index] = self._sparse_sum(gradient, parameter)
        messages[parameters[0].dtype][_LOSS] = loss.to(parameters[0].dtype)
        for tensors in messages.values():
            pieces = [tensor.reshape(-1) for tensor in tensors.values()]
            totals = self._dense_sum(pieces).split(list(map(len, pieces)))
            for (index, tensor), total in zip(tensors.items(), totals, strict=True):
                sums[index] = total.view(tensor.shape)
        # A copy, because L-BFGS compares the losses of several calls.
        return sums[_LOSS].clone(), [sums.get(index) for index in range(len(parameters))]

    def _dense_sum(self, pieces: list[Tensor]) -> Tensor:
        n_values, dtype = sum(map(len, pieces)), pieces[0].dtype
        if n_values > self._shared.get(dtype, (0,))[0]:
            self._shared[dtype] = n_values, SharedSum.open(self._replicas, n_values, pieces[0])
        if (shared := self._shared[dtype][1]) is not None:
            return shared(pieces)
        flat = torch.cat(pieces)
        self._replicas.add_in_place(flat)
        return flat

    def _sparse_sum(self, gradient: Tensor | None, parameter: Tensor) -> Tensor:
        own = None if gradient is None else gradient.coalesce()
        gathered = self._replicas.gather(None if own is None else (own.indices(), own.values()))
        indices, values = zip(*filter(None, gathered), strict=True)
        total = sparse_tensor(torch.cat(indices, dim=1), torch.cat(values), parameter.shape)
        return total.to(parameter.device).coalesce()
