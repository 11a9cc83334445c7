"""Bring data to a device."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skestim.inputs.batch import widest_float
from skestim.inputs.parts import to_tensor

# The share of a GPU's free memory that the data may take. The rest is for the model.
_RESIDENT_SHARE = 0.4


def free_bytes(device: torch.device) -> int:
    """Return the memory that is left on a GPU, with what torch has only cached."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return torch.mps.recommended_max_memory() if device.type == "mps" else 0


def fits_on(device: torch.device, n_bytes: int) -> bool:
    """Tell whether data should be kept on a device, and not sent batch by batch."""
    return device.type == "meta" or n_bytes < _RESIDENT_SHARE * free_bytes(device)


def moved(values: Any, device: torch.device) -> Tensor:
    """Put a whole array on a device."""
    if not isinstance(values, Tensor):
        values = to_tensor(np.require(values[:], requirements=["C", "W"]))
    result: Tensor = values.to(
        device, widest_float(device) if values.dtype == torch.float64 else None
    )
    return result


def sent(batch: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Send a batch. To a GPU it goes from pinned memory, while earlier steps are still running."""
    if device.type != "cuda" or not batch.is_cpu or batch.is_sparse:
        return batch.to(device, dtype)
    pinned = torch.empty(batch.shape, dtype=dtype or batch.dtype, device="cpu", pin_memory=True)
    pinned.copy_(batch)
    copying, computing = _copy_stream(device), torch.cuda.current_stream(device)
    with torch.cuda.stream(copying):
        result = pinned.to(device, non_blocking=True)
    computing.wait_stream(copying)
    result.record_stream(computing)
    return result


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
