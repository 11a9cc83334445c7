"""Add up the loss and the metrics of one pass over data."""

import math
from collections import defaultdict
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from skestim.heads import Head
from skestim.inputs.batch import Batch, widest_float
from skestim.inputs.nested import Key
from skestim.inputs.source import Feed
from skestim.metrics import Metric
from skestim.metrics.responses import first_method
from skestim.training.inference import Inference

# Metrics read values back from the device, so they are given many batches at a time.
_BUFFERED_VALUES = 1 << 20

Watched = dict[str, tuple[Key, Metric]]
"""Metrics by the name that they are reported under, each with the output that it is of."""


def watched(head: Head, *specs: Any) -> Watched:
    """Read `metrics` arguments: a metric, a list, or a dict by output or else by name."""
    result: Watched = {}
    heads = head._outputs()
    for spec in specs:
        by_output = isinstance(spec, Mapping) and None not in heads
        for key, own in (spec if by_output else dict.fromkeys(heads, spec)).items():
            if key not in heads:
                raise ValueError(
                    f"There are metrics for {key!r}, but the outputs are {list(heads)}."
                )
            for name, item in _named_items(own):
                metric = heads[key]._metric(item)
                first_method(metric.response_method, heads[key]._response_methods, "this head")
                add_watched(result, {_prefixed(key, name or metric.name): (key, metric)})
    return result


def add_watched(result: Watched, more: Watched) -> Watched:
    """Add metrics, of which some may be there already."""
    for name, (key, metric) in more.items():
        if name in ("loss", "epoch", "global_step", "lr") or (
            name in result and repr(result[name][1]) != repr(metric)
        ):
            raise ValueError(
                f"The name {name!r} is taken. Give the metric another: metrics.get(..., name=...)."
            )
        result[name] = (key, metric)
    return result


def _named_items(spec: Any) -> list[tuple[str | None, Any]]:
    if isinstance(spec, Mapping):
        return list(spec.items())
    items = spec if isinstance(spec, list | tuple) else [] if spec is None else [spec]
    return [(None, item) for item in items]


def _prefixed(key: Key, name: str) -> str:
    return name if key is None else f"{key}_{name}"


def _by_head(head: Head, spec_of: Any) -> Any:
    specs = {key: spec_of(own) for key, own in head._outputs().items()}
    return specs.get(None, specs)


def recorded_metrics(head: Head, metrics: Any) -> Watched:
    """Return the metrics that the user asked for, on the estimator and on its heads."""
    return watched(head, _by_head(head, lambda own: own.metrics), metrics)


def with_defaults(head: Head, metrics: Watched) -> Watched:
    """Add each head's default metric."""
    defaults = _by_head(head, lambda own: own._default_metric if own.predicts_labels_ else None)
    return {**watched(head, defaults), **metrics}


@dataclass(frozen=True)
class Goal:
    """One number for which greater is better: the mean score of some metrics, or minus the loss."""

    metrics: Watched

    @classmethod
    def of(cls, head: Head, scoring: Any, recorded: Watched) -> Self:
        """Read a `scoring` or `monitor` argument, which may name one of the `recorded` metrics."""
        if isinstance(scoring, list | tuple):
            raise ValueError("scoring and monitor take one metric. List the others in metrics.")
        if isinstance(scoring, str):
            scoring = scoring.removeprefix("val_")
            if scoring == "loss":
                return cls({})
            if scoring in recorded:
                return cls({scoring: recorded[scoring]})
        return cls(with_defaults(head, {}) if scoring is None else watched(head, scoring))

    def score(self, results: Mapping[str, Any]) -> float:
        if not self.metrics:
            return -float(results["loss"])
        scores = []
        for name, (_, metric) in self.metrics.items():
            if not isinstance(results[name], float):
                raise ValueError(f"{name} is not a single number, so it cannot be a score.")
            scores.append(results[name] if metric.greater_is_better else -results[name])
        return float(np.mean(scores))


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
        # Even one addition per step is felt, so these are added up later, many at a time.
        self._means[key, n_rows].append(mean.detach())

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


@torch.no_grad()
def evaluate(
    inference: Inference, feed: Feed, metrics: Watched, *, loss: bool = True
) -> dict[str, Any]:
    """Return the loss and the metrics of one pass."""
    model = inference.model
    card, dtype = Scorecard(model.head, metrics, model.device), model.dtype
    with closing(feed.batches(0)) as batches:
        for batch in batches:
            outputs = inference.outputs(batch)
            for key, head in model.head._outputs().items() if loss else ():
                output, target = outputs[key], batch.labels[key]
                # The user's loss has only ever been run in the module's own dtype.
                losses = head._losses(
                    output.to(dtype) if head._loss.is_users_own else output, target
                )
                losses = losses.to(widest_float(losses.device))
                weights = head._weights_in_loss(target, batch.weights.get(key))
                if weights is None:
                    card.add_mean_loss(key, losses.mean(), batch.size)
                else:
                    card.add_weighted_loss(key, weighted_total(losses, weights), weights.sum())
            card.add_outputs(outputs, batch)
            card.flush()
    return {**(card.losses() if loss else {}), **card.metric_values()}
