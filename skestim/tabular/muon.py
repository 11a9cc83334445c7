"""Muon, for weights that are stacks of matrices, in kernels that can be replayed.

`torch.optim.Muon` takes single matrices only, and computes in bfloat16, which most CPUs emulate.
"""

from typing import Any

import torch
from torch import Tensor

from skestim.tensors import matrix_product

_MOMENTUM = 0.9
# A quintic that takes singular values to about 1 in few steps, from Jordan et al. (2024).
_A, _B, _C = 3.4445, -4.775, 2.0315
_N_STEPS = 3
# This makes the update of one weight about as large as Adam's, so that both can have one rate.
_SIZE = 0.3


def orthogonalized(matrices: Tensor) -> Tensor:
    """Bring the singular values of each matrix in the last two axes near to 1."""
    is_tall = matrices.shape[-2] > matrices.shape[-1]
    x = matrices.reshape(-1, *matrices.shape[-2:])
    x = x.mT if is_tall else x
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).add(1e-7)
    for _ in range(_N_STEPS):
        gram = matrix_product(x, x.mT)
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C), x, beta=_A)
    return (x.mT if is_tall else x).reshape(matrices.shape)


class Muon:
    """Steps along the orthogonalized momentum. It is used as a `FusedGroup` is."""

    def __init__(
        self,
        weight_decay: float,
        lr: Tensor,
        parameters: list[Tensor],
        states: list[dict[str, Any]],
    ) -> None:
        self._decay, self._lr, self._parameters = weight_decay, lr, parameters
        self._momenta = [
            state.setdefault("momentum_buffer", torch.zeros_like(parameter))
            for parameter, state in zip(parameters, states, strict=True)
        ]

    @torch.no_grad()
    def step(self, skip: Tensor | None = None) -> None:
        """Update the parameters, unless `skip` is 1."""
        lr = self._lr if skip is None else self._lr * (1 - skip.reshape(()))
        for parameter, momentum in zip(self._parameters, self._momenta, strict=True):
            if (gradient := parameter.grad) is None:
                continue
            if skip is not None:
                gradient = torch.where(skip.bool(), momentum, gradient)
            momentum.lerp_(gradient, 1 - _MOMENTUM)
            size = _SIZE * max(parameter.shape[-2:]) ** 0.5
            update = orthogonalized(gradient.lerp(momentum, _MOMENTUM))
            parameter.addcmul_(update.add(parameter, alpha=self._decay / size), lr, value=-size)
