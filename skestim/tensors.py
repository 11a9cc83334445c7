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


def is_plain(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor is a strided view of one storage, and of no special class."""
    is_torchs = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return is_torchs and tensor.layout == torch.strided and not tensor.is_nested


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
    """Return ``bias + left @ right`` for stacks of matrices.

    From torch 2.13, a GPU hands a ``bmm`` of inner size 1 to Triton, which fails without a C
    compiler. The backward pass has one too if the result has a single row or a single column. So
    a GPU multiplies these by broadcasting, which takes more memory and would slow a CPU down.
    """
    (n_rows, inner), n_columns = left.shape[-2:], right.shape[-1]
    on_gpu = not left.is_cpu
    if on_gpu and inner == 1:
        result = left * right
    elif on_gpu and n_rows == 1 and torch.is_grad_enabled():
        result = (left.mT * right).sum(dim=-2, keepdim=True)
    elif on_gpu and n_columns == 1 and torch.is_grad_enabled():
        result = (left * right.mT).sum(dim=-1, keepdim=True)
    elif bias is not None and left.ndim == 3:
        return torch.baddbmm(bias, left, right)
    else:
        result = left @ right
    return result if bias is None else result + bias
