"""Measure a model on labelled data."""

from contextlib import closing
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from skestim.inputs.batch import Batch, widest_float
from skestim.inputs.nested import Key, map_leaves
from skestim.inputs.source import Feed
from skestim.training.distributed.replicas import Replicas
from skestim.training.goals import Goal, Watched
from skestim.training.inference import Inference
from skestim.training.model import Model
from skestim.training.scorecard import Scorecard, weighted_total

# By output: the losses, and their weights if they have any.
_Losses = dict[Key, tuple[Tensor, Tensor | None]]


@torch.no_grad()
def evaluate(
    inference: Inference, feed: Feed, metrics: Watched, replicas: Replicas, *, loss: bool = True
) -> dict[str, Any]:
    """Return the loss and the metrics of one pass."""
    model = inference.model
    card = Scorecard(model.head, metrics, model.device)
    with closing(feed.batches(0)) as batches:
        for batch in filter(attrgetter("size"), batches):
            outputs = inference.outputs(batch)
            _add(card, outputs, _losses(model, outputs, batch) if loss else {}, batch)
    card = card.pooled(replicas)
    return {**(card.losses() if loss else {}), **card.metric_values()}


@torch.no_grad()
def evaluate_members(
    inference: Inference, feed: Feed, metrics: Watched, replicas: Replicas, goal: Goal
) -> tuple[dict[str, Any], list[float]]:
    """Run each member on its own rows. Return the results of all together, and each one's score."""
    model = inference.model
    pooled = Scorecard(model.head, metrics, model.device)
    cards = [Scorecard(model.head, goal.metrics, model.device) for _ in range(model.n_members)]
    with closing(feed.batches(0)) as batches:
        for batch in filter(attrgetter("size"), batches):
            outputs = inference.outputs(batch, "forward_members")
            losses = _losses(model, outputs, batch)
            _add(pooled, outputs, losses, batch)
            size = batch.size // len(cards)
            for member, card in enumerate(cards):
                own_outputs, own_losses, labels, weights = map_leaves(
                    lambda tensor, start=member * size, size=size: tensor[start : start + size],
                    (outputs, losses, batch.labels, batch.weights),
                )
                _add(card, own_outputs, own_losses, Batch(size, None, labels, weights))
    pooled, *cards = (card.pooled(replicas) for card in (pooled, *cards))
    scores = [goal.score(card.losses() | card.metric_values()) for card in cards]
    return pooled.losses() | pooled.metric_values(), scores


def _losses(model: Model, outputs: dict[Key, Tensor], batch: Batch) -> _Losses:
    result = {}
    for key, head in model.head._outputs().items():
        # A user's loss has only ever been run in the module's own dtype.
        output = outputs[key].to(model.dtype) if head._loss.is_users_own else outputs[key]
        losses = head._losses(output, batch.labels[key]).to(widest_float(output.device))
        result[key] = (losses, head._weights_in_loss(batch.labels[key], batch.weights.get(key)))
    return result


def _add(card: Scorecard, outputs: dict[Key, Tensor], losses: _Losses, batch: Batch) -> None:
    for key, (own, weights) in losses.items():
        if weights is None:
            card.add_loss(key, own.mean(), None, batch.size)
        else:
            # A label that training did not see has an infinite loss.
            own = torch.where(weights > 0, own, 0) if own.shape == weights.shape else own
            card.add_loss(key, weighted_total(own, weights), weights.sum(), batch.size)
    card.add_outputs(outputs, batch)
    card.flush()
