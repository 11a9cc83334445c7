"""Add up the loss and the metrics of one pass over data."""

import math
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from skestim.heads import Head
from skestim.inputs.batch import Batch, widest_float
from skestim.inputs.nested import Key
from skestim.metrics.responses import first_method
from skestim.training.distributed.replicas import Replicas
from skestim.training.goals import Watched

# Metrics read values back from the device, so they are given many batches at a time.
_BUFFERED_VALUES = 1 << 20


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
        # By output: the total loss, the weight of weighted rows, and the number of other rows.
        self.sums: dict[Key, list[Any]] = {}
        self._on_cpu = device.type == "cpu"
        for key in head._outputs():
            *totals, n_rows = (sums or {}).get(key, (0.0, 0.0, 0))
            totals = list(map(float, totals))
            if not self._on_cpu:
                totals = [
                    torch.full((), x, dtype=widest_float(device), device=device) for x in totals
                ]
            self.sums[key] = [*totals, n_rows]
        self._buffers: dict[Key, list[tuple[Tensor, Tensor, Tensor | None]]] = {
            key: [] for key, _ in metrics.values()
        }
        self._buffered = 0
        self._has_rows = False

    def add_step(self, batch: Batch, losses: dict[Key, Any], outputs: dict[Key, Tensor]) -> None:
        """Add the results of `Objective`. Outputs are copied, since a replay overwrites them."""
        for key, (loss, weight) in losses.items():
            self.add_loss(key, loss, weight, batch.size)
        if self._buffers:
            self.add_outputs({key: outputs[key].detach().clone() for key in self._buffers}, batch)

    def add_loss(self, key: Key, loss: Any, weight: Any, n_rows: int) -> None:
        """Add the mean loss of `n_rows`, or else a weighted sum of losses with that of weights."""
        sums = self.sums[key]
        if self._on_cpu:  # There is no device to wait for, and floats add faster than tensors.
            loss, weight = float(loss), weight if weight is None else float(weight)
        if weight is None:
            sums[0] += loss * n_rows
            sums[2] += n_rows
        else:
            sums[0] += loss
            sums[1] += weight

    def add_outputs(self, outputs: dict[Key, Tensor], batch: Batch) -> None:
        for key, buffer in self._buffers.items():
            buffer.append((outputs[key], batch.labels[key], batch.weights.get(key)))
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

    def pooled(self, replicas: Replicas) -> "Scorecard":
        """Return a card of the rows of all processes."""
        if replicas.size == 1:
            return self
        self.flush(at_least=1)
        states = {name: metric._state for name, (_, metric) in self.metrics.items()}
        card = Scorecard(self.head, self.metrics, torch.device("cpu"))
        for sums, own in replicas.gather((self.sums, states)):
            for key, (total, weight, n_rows) in sums.items():
                so_far = card.sums[key]
                card.sums[key] = [
                    so_far[0] + float(total),
                    so_far[1] + float(weight),
                    so_far[2] + n_rows,
                ]
            for name, state in own.items():
                if state is not None:
                    card.metrics[name][1]._absorb(state)
                    card._has_rows = True
        return card

    def losses(self) -> dict[str, float]:
        """Read back the mean loss, and each output's if there are several."""
        means = {}
        for key, (total, weight, n_rows) in self.sums.items():
            is_meta = getattr(total, "is_meta", False)
            means[key] = math.nan if is_meta else float(total) / ((float(weight) + n_rows) or 1)
        loss = sum(self.head._loss_weight(key) * mean for key, mean in means.items())
        return {"loss": loss, **{f"{k}_loss": mean for k, mean in means.items() if k is not None}}

    def metric_values(self) -> dict[str, Any]:
        self.flush(at_least=1)
        if not self._has_rows:
            return {}
        return {name: metric.compute() for name, (_, metric) in self.metrics.items()}


def _layout(tensors: tuple[Tensor | None, ...]) -> list[Any]:
    return [None if tensor is None else (tensor.shape[1:], tensor.dtype) for tensor in tensors]
