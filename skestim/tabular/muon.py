"""Muon, for weights that are stacks of matrices, in kernels that can be replayed.

`torch.optim.Muon` takes single matrices only, and computes in bfloat16, which most CPUs emulate.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from skestim.runtime.products import fast_products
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
    if x.shape[2] >= 2 * x.shape[1]:
        x = matrix_product(_all_steps(matrix_product(x, x.mT)), x)
    else:
        for _ in range(_N_STEPS):
            x = matrix_product(_one_step(matrix_product(x, x.mT)), x)
    return (x.mT if is_tall else x).reshape(matrices.shape)


def _one_step(gram: Tensor) -> Tensor:
    """Return the factor by which a Newton-Schulz step multiplies a matrix, from its Gram matrix."""
    factor = torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C)
    factor.diagonal(dim1=1, dim2=2).add_(_A)
    return factor


def _all_steps(gram: Tensor) -> Tensor:
    """Return the product of all steps' factors, which takes no product with a wide matrix."""
    product = factor = _one_step(gram)
    for _ in range(_N_STEPS - 1):
        gram = matrix_product(matrix_product(factor, gram), factor)
        factor = _one_step(gram)
        product = matrix_product(factor, product)
    return product


class Muon(torch.optim.Optimizer):
    """Steps along the orthogonalized Nesterov momentum, with decoupled weight decay.

    Parameters
    ----------
    params : iterable of tensors or of groups
        Matrices, or stacks of them in the last two axes.
    lr : float, default=0.001
        It moves a weight about as far as Adam's does.
    weight_decay : float, default=0.0
    """

    stacks = True

    def __init__(self, params: ParamsT, lr: float = 1e-3, weight_decay: float = 0.0) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have a gradient."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            if parameters := group["params"]:
                states = [self.state[parameter] for parameter in parameters]
                self.kernel(group, states, parameters[0].new_full((), group["lr"]))(None)
        return loss

    @staticmethod
    def kernel(
        group: dict[str, Any], states: list[dict[str, Any]], lr: Tensor
    ) -> Callable[[Tensor | None], None]:
        """Return the update of one group, as `skestim.optim.fused.HasKernel` describes it."""
        for parameter, state in zip(group["params"], states, strict=True):
            if "momentum_buffer" not in state:
                state["momentum_buffer"] = torch.zeros_like(parameter)
        return partial(_update, group, [state["momentum_buffer"] for state in states], lr)


@torch.no_grad()
def _update(group: dict[str, Any], momenta: list[Tensor], lr: Tensor, skip: Tensor | None) -> None:
    lr = lr if skip is None else lr * (1 - skip.reshape(()))
    for parameter, momentum in zip(group["params"], momenta, strict=True):
        if (gradient := parameter.grad) is None:
            continue
        if skip is not None:
            gradient = torch.where(skip.bool(), momentum, gradient)
        momentum.lerp_(gradient, 1 - _MOMENTUM)
        size = _SIZE * max(parameter.shape[-2:]) ** 0.5
        work = parameter.numel() * min(parameter.shape[-2:]) if parameter.is_cpu else 0
        with fast_products(work):
            update = orthogonalized(gradient.lerp(momentum, _MOMENTUM))
        decay = group["weight_decay"] / size
        parameter.addcmul_(update.add(parameter, alpha=decay), lr, value=-size)
