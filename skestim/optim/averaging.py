"""An exponential moving average of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn


class Averaging:
    """Keeps the average beside the weights that the optimizer moves.

    The module holds the average, except within `raw_weights`. The other weights are in `state`.
    """

    def __init__(self, module: nn.Module, decay: float | None, state: dict[str, Any]) -> None:
        self._module, self._decay, self._state = module, decay, state
        if decay is None:
            state.clear()
            return
        live = self._tensors()
        if not state:
            state.update(count=0, holds_average=True, other=live)
        state["other"] = {k: state["other"][k].detach().to(v, copy=True) for k, v in live.items()}
        if not state["holds_average"]:  # A checkpoint from the middle of an epoch.
            self._swap()

    def _tensors(self) -> dict[str, Tensor]:
        return {k: v for k, v in self._module.named_parameters() if v.is_floating_point()}

    @torch.no_grad()
    def _swap(self) -> None:
        other = self._state["other"]
        for name, tensor in self._tensors().items():
            held = tensor.clone()
            tensor.copy_(other[name])
            other[name] = held
        self._state["holds_average"] = not self._state["holds_average"]

    @contextmanager
    def raw_weights(self) -> Iterator[None]:
        """Give the module the optimizer's weights for the length of the block."""
        if self._decay is None:
            yield
            return
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def update(self) -> None:
        """Move the average towards the weights after a step."""
        assert self._decay is not None
        self._state["count"] += 1
        # As in Adam, the correction keeps the untrained weights out of the average.
        newest = min((1 - self._decay) / (1 - self._decay ** self._state["count"]), 1)
        averages, weights = self._state["other"], self._tensors()
        get_ema_multi_avg_fn(1 - newest)(
            [averages[k] for k in weights], list(weights.values()), None
        )
