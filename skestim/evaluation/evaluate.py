"""Measure a model on labelled data."""

from contextlib import closing
from functools import partial
from typing import Any

import torch
from torch import Tensor

from skestim.distributed.replicas import Replicas
from skestim.evaluation.goals import Goal, Watched
from skestim.evaluation.scorecard import Scorecard, weighted_total
from skestim.inputs.batch import Batch, HostLabels
from skestim.inputs.nested import Key, map_leaves
from skestim.inputs.source import Feed
from skestim.model.inference import Inference, check_finite
from skestim.runtime.backlog import Backlog


def evaluate(
    inference: Inference, feed: Feed, metrics: Watched, *, loss: bool = True
) -> dict[str, Any]:
    """Return the loss and the metrics of one pass."""
    evaluation, backlog = Evaluation(inference, metrics, loss=loss), Backlog(inference.model.device)
    evaluation.run(feed, backlog)
    backlog.drain()
    return evaluation.results(Replicas())[0]


class Evaluation:
    """One pass. The device makes the outputs and their losses, and the host does the rest.

    With a `member_goal`, each member of a stacked module is run on its own rows, and scored.
    """

    def __init__(
        self,
        inference: Inference,
        metrics: Watched,
        member_goal: Goal | None = None,
        *,
        loss: bool = True,
    ) -> None:
        model = inference.model
        self._inference, self._goal, self._has_loss = inference, member_goal, loss
        self._heads = model.head._outputs()
        self._card, self._member_cards = Scorecard(model.head, metrics), []
        if member_goal is not None:
            n_members = model.n_members
            self._member_cards = [
                Scorecard(model.head, member_goal.metrics) for _ in range(n_members)
            ]

    @torch.no_grad()
    def run(self, feed: Feed, backlog: Backlog) -> None:
        """Make the pass. Its `results` are there once the backlog has been drained."""
        method = "forward" if self._goal is None else "forward_members"
        with closing(feed.batches(0)) as batches:
            for batch in (batch.gathered() for batch in batches if batch.size):
                outputs = self._inference.outputs(batch, method)
                losses = self._batch_losses(outputs, batch) if self._has_loss else []
                tensors = [*(outputs[key] for key in self._heads), *losses]
                backlog.add(tensors, partial(self._add, batch.host_labels))

    def results(self, replicas: Replicas) -> tuple[dict[str, Any], list[float]]:
        """Return the results of all rows, and each member's score."""
        card, *member_cards = (own.pooled(replicas) for own in (self._card, *self._member_cards))
        results = (card.losses() if self._has_loss else {}) | card.metric_values()
        if self._goal is None:
            return results, []
        return results, [self._goal.score(c.losses() | c.metric_values()) for c in member_cards]

    def _batch_losses(self, outputs: dict[Key, Tensor], batch: Batch) -> list[Tensor]:
        # A user's loss has only ever been run in the module's own dtype.
        dtype = self._inference.model.dtype
        return [
            head.row_losses(
                outputs[key].to(dtype) if head._loss.is_users_own else outputs[key],
                batch.labels[key],
            )
            for key, head in self._heads.items()
        ]

    def _add(self, host_labels: HostLabels, tensors: list[Tensor]) -> None:
        outputs = dict(zip(self._heads, tensors, strict=False))
        check_finite(outputs, self._heads)
        labels, weights = map_leaves(lambda x: x.to(tensors[0].device), host_labels)
        losses = {
            key: (own.double(), head._weights_in_loss(labels[key], weights.get(key)))
            for (key, head), own in zip(self._heads.items(), tensors[len(outputs) :], strict=False)
        }
        rows = (outputs, losses, (labels, weights))
        _add_rows(self._card, *rows)
        size = len(tensors[0]) // (len(self._member_cards) or 1)
        for start, card in enumerate(self._member_cards):
            own = slice(start * size, (start + 1) * size)
            _add_rows(card, *map_leaves(lambda tensor, own=own: tensor[own], rows))


def _add_rows(
    card: Scorecard,
    outputs: dict[Key, Tensor],
    losses: dict[Key, tuple[Tensor, Tensor | None]],
    labels: HostLabels,
) -> None:
    for key, (own, weights) in losses.items():
        if weights is None:
            card.add_loss(key, own.mean().item() * len(own), len(own))
        else:
            # A label that training did not see has an infinite loss.
            own = torch.where(weights > 0, own, 0) if own.shape == weights.shape else own
            card.add_loss(key, weighted_total(own, weights).item(), weights.sum().item())
    card.add_outputs(labels, [outputs[key] for key in card.scored_outputs])
    card.flush()
