"""Scale the loss in float16 training."""

import torch
from torch import Tensor

_FIRST_SCALE = 2.0**12
# The scale doubles over 1000 steps without an overflow.
_GROWTH = 2 ** (1 / 1000)
_MIN_SCALE, _MAX_SCALE = 2.0**-8, 2.0**24


class LossScale:
    """Keeps float16 gradients from vanishing, by a factor on the loss that follows their size.

    A step whose gradients overflow is skipped, and halves the factor.
    """

    def __init__(self, state: dict[str, Tensor], device: torch.device) -> None:
        first = torch.tensor(_FIRST_SCALE, dtype=torch.float32)
        self.factor = state["factor"] = state.get("factor", first).to(device)

    def unscale(self, gradients: list[Tensor]) -> Tensor:
        """Take the factor out of the gradients. Return 1 if the step is to be skipped, or 0."""
        values = [g._values() if g.is_sparse else g for g in gradients]
        is_finite = torch.nn.utils.get_total_norm(values).isfinite()
        # At the smallest scale the cause is divergence and not overflow, so let NaN through.
        overflow = (~is_finite & (self.factor > _MIN_SCALE)).float()
        for value in values:
            value.div_(self.factor)
        self.factor.mul_(torch.where(is_finite, _GROWTH, 0.5)).clamp_(_MIN_SCALE, _MAX_SCALE)
        return overflow
