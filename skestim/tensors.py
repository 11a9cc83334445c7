"""Bring a tensor to numpy."""

import numpy as np
import torch


def to_numpy(values: np.ndarray | torch.Tensor) -> np.ndarray:
    """Bring values to the host."""
    if not isinstance(values, torch.Tensor):
        return values
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
