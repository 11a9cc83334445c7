"""Train in float32 or float64, or mostly in 16 bits."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch

from skestim.checks import check_choice


class Precision(NamedTuple):
    """The dtype of the weights, and that of the forward pass. `None` leaves each as it is."""

    weights: torch.dtype | None = None
    compute: torch.dtype | None = None


_PRECISIONS = {
    "auto": Precision(),
    "float32": Precision(torch.float32),
    "float64": Precision(torch.float64),
    "bfloat16": Precision(torch.float32, torch.bfloat16),
    "float16": Precision(torch.float32, torch.float16),
}
_SHORT_NAMES = {"fp32": "float32", "fp64": "float64", "bf16": "bfloat16", "fp16": "float16"}


def resolve_precision(precision: Any) -> Precision:
    """Read the `precision` argument."""
    name = str(precision).removeprefix("torch.")
    return _PRECISIONS[check_choice("precision", _SHORT_NAMES.get(name, name), _PRECISIONS)]


def autocast(device: torch.device, dtype: torch.dtype | None) -> AbstractContextManager[Any]:
    """Return the context for a forward pass in `dtype`, which does nothing if that is `None`."""
    if dtype is None or device.type == "meta":
        return nullcontext()
    return torch.autocast(device.type, dtype, cache_enabled=False)
