"""Keep an exponential moving average of the weights, with batch norm statistics of its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from skestim.core.batch_transform import BatchTransform
from skestim.core.progress import Progress
from skestim.inputs.batch import AnyBatch
from skestim.inputs.nested import leaves
from skestim.model.model import Model


class Averaging:
    """Keeps the average beside the weights that the optimizer moves.

    The module holds the average, except where it is `swapped`. The other weights are in `state`.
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
    def swapped(self) -> Iterator[None]:
        """Give the module the optimizer's weights for the block or, within another, the average."""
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


_MAX_BATCHES, _MAX_BYTES = 32, 1 << 28
_ENOUGH_BATCHES = 10  # Earlier statistics stand in for those that a part of the data lacks.


def tracking_layers(module: nn.Module) -> list[Any]:
    """Return the layers that keep running statistics as torch's norms do, in plain Python."""
    layers = [x for x in module.modules() if not isinstance(x, torch.jit.ScriptModule)]
    layers = [layer for layer in layers if getattr(layer, "track_running_stats", False)]
    return [x for x in layers if hasattr(x, "momentum") and hasattr(x, "num_batches_tracked")]


class NormStatistics:
    """Keeps batches from all over an epoch, and measures the statistics on them when it ends.

    Those that training leaves in a batch norm belong to the weights that the optimizer moves, and
    an average of them is not the statistics of the average.
    """

    def __init__(
        self, model: Model, transform: BatchTransform | None, *, has_own_step: bool
    ) -> None:
        self._model, self._transform, self._has_own_step = model, transform, has_own_step
        self._kept: list[AnyBatch] = []

    def sampling(self, batches: Iterator[AnyBatch]) -> Iterator[AnyBatch]:
        """Pass an epoch's batches on. A stream cannot be read again, so some are kept."""
        self._kept, stride, n_bytes = [], 1, 0
        for number, batch in enumerate(batches):
            if batch.size and not number % stride:
                self._kept.append(kept := batch.gathered().copy())
                tensors = [x for x in leaves(kept.tensors) if isinstance(x, Tensor)]
                n_bytes += sum(x.nbytes for x in tensors if not x.is_sparse)
                if len(self._kept) > _MAX_BATCHES or (n_bytes > _MAX_BYTES and self._kept[3:]):
                    self._kept, stride, n_bytes = self._kept[::2], 2 * stride, n_bytes // 2
            yield batch

    @torch.no_grad()
    def measure(self, progress: Progress, *, whole: bool, goes_on: bool) -> None:
        """Measure for the layers that are in training mode, and leave all in evaluation mode."""
        model, batches = self._model, self._kept
        self._kept = batches if goes_on else []
        layers = [layer for layer in tracking_layers(model.module) if layer.training]
        model.trainable.eval()
        if not (layers and batches):
            return
        # A call that goes on from another may have few rows, as may an epoch that is cut short.
        is_first = progress.epoch == progress.call["epoch"]
        is_a_part = progress.call["step"] > 0 if is_first else not whole
        n_rows = max(_ENOUGH_BATCHES - len(batches), 0) * batches[0].size if is_a_part else 0
        momenta = [layer.momentum for layer in layers]
        counts = {x: x.clone() for layer in layers if (x := layer.num_batches_tracked) is not None}
        try:
            for batch in self._transform(batches, progress) if self._transform else batches:
                n_rows += batch.size
                for layer in layers:
                    layer.training, layer.momentum = True, batch.size / n_rows
                model.bind(model.training_method, batch.gathered())()
        except (TypeError, NotImplementedError):
            if not self._has_own_step:  # That may train a module which cannot take the batches.
                raise
        finally:
            for layer, momentum in zip(layers, momenta, strict=True):
                layer.training, layer.momentum = False, momentum
            for count, before in counts.items():
                count.copy_(before)
