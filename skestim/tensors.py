"""Make and convert tensors."""

import warnings
from typing import Any

import numpy as np
import torch


def to_numpy(values: np.ndarray | torch.Tensor) -> np.ndarray:
    """Bring values to the host."""
    if not isinstance(values, torch.Tensor):
        return values
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)


def flattened(result: Any) -> list[Any]:
    """Return a kernel's results in one list."""
    if isinstance(result, list | tuple):
        return [value for item in result for value in flattened(item)]
    return [result]


def tensors_in(value: Any) -> list[torch.Tensor]:
    """Return the tensors among a kernel's arguments or results."""
    return [item for item in flattened(value) if isinstance(item, torch.Tensor)]


def sparse_tensor(
    indices: torch.Tensor, values: torch.Tensor, shape: Any, *, is_coalesced: bool = False
) -> torch.Tensor:
    """Make a sparse tensor of entries that are known to be sound."""
    options: dict[str, Any] = {"is_coalesced": is_coalesced, "check_invariants": False}
    if torch.__version__ >= "2.13":
        return torch.sparse_coo_tensor(indices, values, shape, **options)
    # Earlier versions warn that the checks are off even when that was asked for.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return torch.sparse_coo_tensor(indices, values, shape, **options)


def cloned(value: Any) -> Any:
    """Copy a tensor. Any other input is passed on as it is."""
    return value.clone() if isinstance(value, torch.Tensor) else value


def matrix_product(
    left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """Return ``bias + left @ right`` for stacks of matrices, with no ``bmm`` of inner size 1.

    From torch 2.13, a GPU hands that to Triton, which fails without a C compiler. The backward
    pass of a product has such a ``bmm`` if the result has a single row or a single column.
    """
    (n_rows, inner), n_columns = left.shape[-2:], right.shape[-1]
    if inner == 1:
        result = left * right
    elif n_rows == 1 and torch.is_grad_enabled():
        result = (left.mT * right).sum(dim=-2, keepdim=True)
    elif n_columns == 1 and torch.is_grad_enabled():
        result = (left * right.mT).sum(dim=-1, keepdim=True)
    elif bias is not None and left.ndim == 3:
        return torch.baddbmm(bias, left, right)
    else:
        result = left @ right
    return result if bias is None else result + bias
