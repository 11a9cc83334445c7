"""Train in float32 or float64, or mostly in 16 bits."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from skestim.checks import check_choice
from skestim.inputs.batch import Batch
from skestim.inputs.nested import Key

Forward = Callable[[Batch], dict[Key, Tensor]]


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
_FIRST_SCALE = 2.0**12
# The scale doubles over this many sound steps.
_GROWTH = 2 ** (1 / 1000)
_MIN_SCALE, _MAX_SCALE = 2.0**-8, 2.0**24


def resolve_precision(precision: Any) -> Precision:
    """Read the `precision` argument."""
    name = str(precision).removeprefix("torch.")
    return _PRECISIONS[check_choice("precision", _SHORT_NAMES.get(name, name), _PRECISIONS)]


def mixed(forward: Forward, device: torch.device, dtype: torch.dtype | None) -> Forward:
    """Run `forward` under autocast. Its outputs, and so the loss, are in float32."""
    if dtype is None or device.type == "meta":
        return forward

    def run(batch: Batch) -> dict[Key, Tensor]:
        with torch.autocast(device.type, dtype, cache_enabled=False):
            outputs = forward(batch)
        return {key: output.float() for key, output in outputs.items()}

    return run


class LossScale:
    """Keeps float16 gradients from vanishing, by a factor on the loss that follows their size.

    `torch.amp.GradScaler` would read from the device to skip a step whose gradients overflow.
    Here that step is taken with gradients of zero.
    """

    def __init__(self, memory: dict[str, Tensor], device: torch.device) -> None:
        first = torch.tensor(_FIRST_SCALE, dtype=torch.float32)
        self.factor = memory["factor"] = memory.get("factor", first).to(device)

    def unscale(self, gradients: list[Tensor]) -> None:
        values = [g._values() if g.is_sparse else g for g in gradients]
        is_sound = torch.nn.utils.get_total_norm(values).isfinite()
        # At the smallest scale it is no overflow, and must show as the divergence that it is.
        inverse = torch.where(
            is_sound | (self.factor > _MIN_SCALE), is_sound / self.factor, torch.nan
        )
        for value in values:
            value.nan_to_num_(0, 0, 0).mul_(inverse)
        self.factor.mul_(torch.where(is_sound, _GROWTH, 0.5)).clamp_(_MIN_SCALE, _MAX_SCALE)
