"""Add up the loss and the metrics of one pass over data."""

import math
from collections import defaultdict
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from skestim.heads import Head
from skestim.inputs.batch import Batch, widest_float
from skestim.inputs.nested import Key
from skestim.metrics.responses import first_method
from skestim.training.goals import Watched

# Metrics read values back from the device, so they are given many batches at a time.
_BUFFERED_VALUES = 1 << 20
# An addition in every step is felt, so losses wait too. But not long: each small tensor that is
# kept pins a large freed block of the heap.
_BUFFERED_LOSSES = 8


def weighted_total(losses: Tensor, weights: Tensor) -> Tensor:
    """Sum losses by their weights. Values that share a weight count as their mean."""
    if losses.ndim > weights.ndim:
        losses = losses.flatten(weights.ndim).mean(dim=-1)
    if losses.shape != weights.shape:
        raise ValueError(
            f"The loss has shape {tuple(losses.shape)}, and the weights, or the mask of ragged "
            f"labels, have shape {tuple(weights.shape)}. The loss must have a value for each step."
        )
    return (losses * weights).sum()


class Scorecard:
    """Running totals on the device. Adding a batch reads nothing back."""

    def __init__(
        self, head: Head, metrics: Watched, device: torch.device, sums: dict[Key, Any] | None = None
    ) -> None:
        self.head = head
        self.metrics = {name: (key, metric.fresh()) for name, (key, metric) in metrics.items()}
        self._sums: dict[Key, list[Any]] = {}
        for key in head._outputs():
            *totals, n_rows = (sums or {}).get(key, (torch.zeros(()), torch.zeros(()), 0))
            self._sums[key] = [
                *(x.to(device, widest_float(device), copy=True) for x in totals),
                n_rows,
            ]
        self._buffers: dict[Key, list[tuple[Tensor, Tensor, Tensor | None]]] = {
            key: [] for key, _ in metrics.values()
        }
        self._buffered = 0
        self._has_rows = False
        self._means: dict[tuple[Key, int], list[Tensor]] = defaultdict(list)

    def sums(self) -> dict[Key, list[Any]]:
        """Return, by output: the total loss, the weight of weighted rows, and the other rows."""
        for (key, n_rows), means in self._means.items():
            sums = self._sums[key]
            sums[0] += torch.stack(means).sum(dtype=sums[0].dtype) * n_rows
            sums[2] += len(means) * n_rows
        self._means.clear()
        return self._sums

    def add_mean_loss(self, key: Key, mean: Tensor, n_rows: int) -> None:
        means = self._means[key, n_rows]
        means.append(mean.detach())
        if len(means) == _BUFFERED_LOSSES:
            self.sums()

    def add_weighted_loss(self, key: Key, total: Tensor, weight: Tensor) -> None:
        sums = self._sums[key]
        sums[0].add_(total.detach())
        sums[1].add_(weight)

    def add_outputs(self, outputs: dict[Key, Tensor], batch: Batch) -> None:
        for key, buffer in self._buffers.items():
            buffer.append((outputs[key].detach(), batch.labels[key], batch.weights.get(key)))
            self._buffered += outputs[key].numel()

    def flush(self, at_least: int = _BUFFERED_VALUES) -> None:
        """Hand the buffered batches to the metrics, if there are enough of them."""
        if self._buffered < at_least:
            return
        for key, buffer in self._buffers.items():
            head = self.head._outputs()[key]
            for _, alike in groupby(buffer, key=_layout):
                columns = zip(*alike, strict=True)
                joined = [None if column[0] is None else torch.cat(column) for column in columns]
                arguments = {}
                for metric in (metric for own, metric in self.metrics.values() if own == key):
                    method = first_method(
                        metric.response_method, head._response_methods, "this head"
                    )
                    if method not in arguments:
                        arguments[method] = head._for_metrics(*joined, method)
                    metric.update(*arguments[method])
            buffer.clear()
        self._buffered, self._has_rows = 0, True

    def losses(self) -> dict[str, float]:
        """Read back the mean loss, and each output's if there are several."""
        means = {}
        for key, (total, weight, n_rows) in self.sums().items():
            if total.is_meta:
                means[key] = math.nan
            else:
                means[key] = total.item() / ((weight.item() + n_rows) or 1)
        loss = sum(self.head._loss_weight(key) * mean for key, mean in means.items())
        return {"loss": loss, **{f"{k}_loss": mean for k, mean in means.items() if k is not None}}

    def metric_values(self) -> dict[str, Any]:
        self.flush(at_least=1)
        if not self._has_rows:
            return {}
        return {name: metric.compute() for name, (_, metric) in self.metrics.items()}


def _layout(tensors: tuple[Tensor | None, ...]) -> list[Any]:
    return [None if tensor is None else (tensor.shape[1:], tensor.dtype) for tensor in tensors]
