"""One step of training. Nothing here reads a value back from the device."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from skestim.inputs.batch import Batch, widest_float
from skestim.inputs.nested import Key
from skestim.training.backward import Backward
from skestim.training.inference import with_row_axis
from skestim.training.model import Model
from skestim.training.optimizers import Optimizer
from skestim.training.scorecard import Scorecard, weighted_total

# For the outputs that have any: the weights, and their sum.
_Weights = dict[Key, tuple[Tensor, Tensor]]


class Step:
    """Updates a model from one batch, or from several whose gradients are accumulated.

    A weighted loss is divided by the weight that a batch of its size has *on average*, over all
    rows so far, and not by its own weight. Otherwise a heavy row could outweigh only the rest of
    its batch, and with one row a batch the weights would cancel out.
    """

    def __init__(
        self, model: Model, optimizer: Optimizer, mean_weights: dict[Key, list[Any]]
    ) -> None:
        self._model, self._optimizer, self._mean_weights = model, optimizer, mean_weights
        # The mean over all members' rows is scaled up, so that each gets the gradient of its own.
        self._outputs = [
            (key, head, model.head._loss_weight(key) * model.n_members)
            for key, head in model.head._outputs().items()
        ]
        self._heads_add_weights = any(head._adds_weights for _, head, _ in self._outputs)
        self._backward = Backward(model.device, model.dtype)
        self._inspected = False
        self._latest: Tensor | None = None
        device = model.device
        for sums in mean_weights.values():
            sums[0] = sums[0].to(device, widest_float(device))

    def __call__(self, batches: Sequence[Batch], card: Scorecard) -> None:
        n_rows = 0
        weighted = []
        for batch in batches:
            n_rows += batch.size
            has_weights = batch.weights or self._heads_add_weights
            weighted.append((batch, self._weights(batch) if has_weights else {}))
        self._card: Scorecard | None = card
        self._optimizer.step(self._differentiate, weighted, n_rows)

    def latest_loss(self) -> float:
        """Read back the loss of the latest step, for hooks."""
        return math.nan if self._latest is None else self._latest.item() / self._model.n_members

    def _weights(self, batch: Batch) -> _Weights:
        result = {}
        for key, head, _ in self._outputs:
            weights = head._weights_in_loss(batch.labels[key], batch.weights.get(key))
            if weights is not None:
                total = weights.sum(dtype=widest_float(weights.device))
                so_far, n_rows = self._mean_weights.get(key, (0, 0))
                self._mean_weights[key] = [so_far + total, n_rows + batch.size]
                result[key] = (weights, total)
        return result

    def _differentiate(self, batches: list[tuple[Batch, _Weights]], n_rows: int) -> Tensor:
        """Compute the gradients of a step with `n_rows` rows in all, and return its loss."""
        # An optimizer may ask for the gradients again; the batches are recorded once.
        card, self._card = self._card, None
        total: Any = None
        for batch, weights in batches:
            loss = self._loss(batch, weights, n_rows, card)
            self._backward(loss)
            total = loss if total is None else total + loss
        self._latest = total
        return total  # type: ignore[no-any-return]

    def _loss(self, batch: Batch, weights: _Weights, n_rows: int, card: Scorecard | None) -> Tensor:
        outputs = self._model.outputs(batch)
        if batch.size == 1:
            outputs = {key: with_row_axis(output, batch) for key, output in outputs.items()}
        if not self._inspected:
            self._inspect(outputs, batch)

        total: Any = None
        for key, head, share in self._outputs:
            if key in weights:
                own, weight = weights[key]
                loss = weighted_total(head._losses(outputs[key], batch.labels[key]), own)
                if card is not None:
                    card.add_weighted_loss(key, loss, weight)
                so_far, rows_so_far = self._mean_weights[key]
                loss = loss / torch.where(so_far > 0, so_far, 1)
                share *= rows_so_far / n_rows
            else:
                loss = head._mean_loss(outputs[key], batch.labels[key])
                if card is not None:
                    card.add_mean_loss(key, loss, batch.size)
                share *= batch.size / n_rows
            loss = loss if share == 1 else loss * share
            total = loss if total is None else total + loss
        if card is not None and card.metrics:
            card.add_outputs(outputs, batch)
        return total  # type: ignore[no-any-return]

    def _inspect(self, outputs: dict[Key, Tensor], batch: Batch) -> None:
        self._inspected = True
        if not any(output.requires_grad for output in outputs.values()):
            raise ValueError(
                "The module's output does not depend on any parameter that is being trained. "
                "Look for detach(), no_grad(), argmax() or numpy in its forward."
            )
        for key, head, _ in self._outputs:
            head._inspect(outputs[key], batch.labels[key])
