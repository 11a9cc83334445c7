"""Measure a model on labelled data."""

import math
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from skestim.core.replicas import Replicas
from skestim.core.scorecard import Scorecard
from skestim.heads import Head
from skestim.heads.forward import Forward
from skestim.heads.goals import Goal, Watched, of_outputs
from skestim.heads.objective import by_sequence, weighted_total
from skestim.inputs.batch import Batch, HostLabels
from skestim.inputs.nested import Key, map_leaves
from skestim.inputs.source import Feed
from skestim.metrics.values import spread_over
from skestim.model.inference import Inference, check_finite, check_rows, over_feed
from skestim.runtime.modes import differentiable_rnns
from skestim.runtime.transfer import ReadQueue


def evaluate(inference: Inference, feed: Feed, metrics: Watched, *, loss: bool) -> dict[str, Any]:
    """Return the loss and the metrics of one pass."""
    evaluation = Evaluation(inference, metrics, loss=loss, strict=True)
    read_queue = ReadQueue(inference.model.device)
    evaluation.run(feed, read_queue)
    read_queue.drain()
    return evaluation.logged | evaluation.results(Replicas())[0]


def needs_loss(head: Head, metrics: Watched) -> bool:
    """Tell whether these metrics come from the pass that computes the loss."""
    heads = head.output_heads()
    return any(x.is_of_loss or heads[key].scores_with_labels for key, x in metrics.values())


class Evaluation:
    """One pass over data. The device computes outputs and losses, and the host adds them up.

    With a `member_goal`, each member of an ensemble is run on its own rows, and scored. `strict`
    is as for a `Scorecard`.

    Attributes
    ----------
    logged : dict
        What the module's own validation code has recorded, under its own names.
    """

    def __init__(
        self,
        inference: Inference,
        metrics: Watched,
        member_goal: Goal | None = None,
        *,
        loss: bool = True,
        strict: bool = False,
    ) -> None:
        model = inference.model
        self._inference, self._goal, self._heads = inference, member_goal, model.head.output_heads()
        self._has_loss = loss or needs_loss(model.head, metrics)
        self._has_metrics = bool(of_outputs(metrics))
        self._scorecard, self._by_member = Scorecard(model.head, metrics, strict=strict), []
        if member_goal is not None:
            n_members = model.n_members
            self._by_member = [
                Scorecard(model.head, member_goal.metrics, warns=False) for _ in range(n_members)
            ]

    def run(self, feed: Feed, read_queue: ReadQueue) -> None:
        """Make the pass. Its `results` are there once the queue has been drained."""

        def queue(batch: Batch) -> None:
            outputs, losses, parts = self._measure(batch)
            tensors = [*outputs.values(), *losses, *parts.values()]
            read_queue.add(tensors, partial(self._add, batch.host_labels, [*outputs], [*parts]))

        own = self._inference.model.own_training if self._has_loss else None
        with nullcontext({}) if own is None else own.validating() as self.logged:
            for _ in over_feed(feed, queue):
                pass

    def results(self, replicas: Replicas) -> tuple[dict[str, Any], list[float]]:
        """Return the results of all rows, and each member's score."""
        whole, *members = (local.pooled(replicas) for local in (self._scorecard, *self._by_member))
        results = (whole.losses() if self._has_loss else {}) | whole.metric_values()
        if self._goal is None:
            return results, []
        scores = [self._goal.score(m.losses() | m.metric_values()) for m in members]
        if any(map(math.isnan, scores)):  # Such as an AUC on rows of one class.
            scores = [self._goal.score(results)] * len(members)
        return results, scores

    def _measure(self, batch: Batch) -> tuple[dict[Key, Tensor], list[Tensor], dict[str, Tensor]]:
        """Return the outputs that are to be checked and scored, the losses, and their parts."""
        model, heads = self._inference.model, self._heads.values()
        name = "forward" if self._goal is None else "forward_members"
        if not self._has_loss:
            return self._inference.outputs(batch, name), [], {}
        outputs: dict[Key, Tensor] | None = None
        if model.sees_labels or model.head.is_raw:
            if not self._has_metrics:
                outputs = {}
            elif not any(head.scores_with_labels for head in heads):
                outputs = self._inference.outputs(batch.copy(), name)  # What it predicts unaided.
        method = model.module if self._goal is None else model.training_method
        returned = self._inference.run(model.bind(method, batch), batch)
        if outputs is None and any(head.response_methods for head in heads):
            check_rows(model.head.pick_outputs(returned), batch)
        # A loss that has the module may differentiate it, for a penalty on its slopes.
        has_module = any("module" in head.prepared_loss.takes for head in self._heads.values())
        rnns = differentiable_rnns(model.device) if has_module else nullcontext()
        with torch.set_grad_enabled(has_module), rnns:
            forward = Forward(model, batch, returned)
            losses = [self._by_row(forward, batch, key).detach() for key in self._heads]
        return forward.scored() if outputs is None else outputs, losses, forward.part_sums()

    def _by_row(self, forward: Forward, batch: Batch, key: Key) -> Tensor:
        """Return an output's losses. One number for a batch counts for each of its labels."""
        losses, shape = forward.losses(key), batch.labels[key].shape
        if losses.ndim or not self._by_member:
            return losses if losses.ndim else losses.expand(shape)
        size = batch.size // len(self._by_member)
        blocks = (forward.of_rows(start, start + size) for start in range(0, batch.size, size))
        return torch.cat([block.losses(key).expand(size, *shape[1:]) for block in blocks])

    def _add(
        self, host_labels: HostLabels, keys: list[Key], names: list[str], tensors: list[Tensor]
    ) -> None:
        outputs = dict(zip(keys, tensors, strict=False))
        check_finite(outputs, self._heads)
        parts = tensors[len(tensors) - len(names) :]
        self._scorecard.add_parts(zip(names, (sums.tolist() for sums in parts), strict=True))
        labels, weights = map_leaves(lambda x: x.to(tensors[0].device), host_labels)
        losses = {
            key: (loss.double(), head.weights_in_loss(labels[key], weights.get(key)))
            for (key, head), loss in zip(self._heads.items(), tensors[len(outputs) :], strict=False)
        }
        rows = (outputs, losses, (labels, weights))
        _add_rows(self._scorecard, *rows)
        for member, scorecard in enumerate(self._by_member):
            size = len(tensors[0]) // len(self._by_member)
            block = slice(member * size, (member + 1) * size)
            _add_rows(scorecard, *map_leaves(lambda tensor, block=block: tensor[block], rows))


def _add_rows(
    scorecard: Scorecard,
    outputs: dict[Key, Tensor],
    losses: dict[Key, tuple[Tensor, Tensor | None]],
    labels: HostLabels,
) -> None:
    for key, (loss, weights) in losses.items():
        head = scorecard.head.output_heads()[key]
        adds_up = head.prepared_loss.adds_up and not head.prepared_loss.is_scalar
        if weights is None:
            total = loss.sum() if adds_up else loss.mean() * len(loss)
            scorecard.add_loss(key, total.item(), len(loss))
        elif loss.ndim == 1 and head.is_ragged:
            weights = by_sequence(weights)
            scorecard.add_loss(key, (loss * weights).sum().item(), weights.sum().item())
        else:
            # A label that training did not see has an infinite loss, and padding may have NaN.
            if loss.shape[: weights.ndim] == weights.shape:
                loss = torch.where(spread_over(weights, loss.shape) > 0, loss, 0)
            total = weighted_total(loss, weights, adds_up=adds_up)
            scorecard.add_loss(key, total.item(), head.total_weight(labels[0][key], weights).item())
    scorecard.add_outputs(labels, [outputs[key] for key in scorecard.scored_outputs])
    scorecard.flush()
