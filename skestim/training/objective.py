"""What a step differentiates: the loss of its rows, over all outputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skestim.evaluation.scorecard import weighted_total
from skestim.inputs.batch import Batch
from skestim.inputs.nested import Key
from skestim.model.model import Model
from skestim.runtime.accelerator import widest_float

Weights = dict[Key, tuple[Tensor, Tensor]]
"""For the outputs that have any: the weights in the loss, and their sum."""

Losses = dict[Key, tuple[Tensor, Tensor | None]]
"""By output: the mean loss and `None`, or else the weighted sum of losses and that of weights."""


def add_losses(sums: Tensor, losses: Losses, n_rows: int) -> None:
    """Add a batch to `sums`, of shape ``(..., n_outputs, 2)``: the total loss and total weight."""
    for output_sums, (loss, weight) in zip(sums.unbind(-2), losses.values(), strict=True):
        output_sums[..., 0].add_(loss, alpha=n_rows if weight is None else 1)
        output_sums[..., 1].add_(n_rows if weight is None else weight)


def add_losses_on_cpu(sums: np.ndarray, losses: Losses, n_rows: int) -> None:
    """Do as `add_losses` does with floats, which is quicker, but cannot be replayed."""
    for index, (loss, weight) in enumerate(losses.values()):
        sums[index, 0] += loss.item() * (n_rows if weight is None else 1)
        sums[index, 1] += n_rows if weight is None else weight.item()


class Objective:
    """The loss of a model's outputs.

    A weighted loss is divided by the weight that a batch of its size has *on average*, over all
    rows so far, and not by its own weight. Otherwise a heavy row could outweigh only the rest of
    its batch, and with one row a batch the weights would cancel out. `mean_weights` has, by
    output, the total weight and the number of rows so far.
    """

    def __init__(self, model: Model, mean_weights: dict[Key, Tensor]) -> None:
        self._mean_weights = mean_weights
        # Scaling by the number of members gives each member the gradient of its own mean loss.
        self._outputs = [
            (key, head, model.head._loss_weight(key) * model.n_members)
            for key, head in model.head._outputs().items()
        ]

    def weigh(self, batch: Batch) -> Weights:
        result = {}
        for key, head, _ in self._outputs:
            weights = head._weights_in_loss(batch.labels[key], batch.weights.get(key))
            if weights is not None:
                result[key] = (weights, weights.sum(dtype=widest_float(weights.device)))
        return result

    def tally(self, batches: Sequence[Batch], weights: Sequence[Weights]) -> dict[Key, Tensor]:
        """Return, by output, the total weight and the number of rows of a step's batches."""
        result: dict[Key, Tensor] = {}
        for batch, by_output in zip(batches, weights, strict=True):
            for key, (_, total) in by_output.items():
                counts = torch.stack([total, torch.full_like(total, batch.size)])
                result[key] = result[key] + counts if key in result else counts
        return result

    def count(self, tally: dict[Key, Tensor]) -> None:
        """Take a step's weights into the average."""
        for key, counts in tally.items():
            if key in self._mean_weights:
                self._mean_weights[key].add_(counts)
            else:
                self._mean_weights[key] = counts

    def __call__(
        self, outputs: dict[Key, Tensor], batch: Batch, weights: Weights, n_rows: int
    ) -> tuple[Tensor, Losses]:
        """Return a batch's part in the loss of a step with `n_rows`, and each output's loss."""
        total: Any = None
        losses: Losses = {}
        for key, head, share in self._outputs:
            if key in weights:
                row_weights, weight = weights[key]
                output = head._masked(outputs[key], row_weights)
                loss = weighted_total(head._losses(output, batch.labels[key]), row_weights)
                losses[key] = (loss.detach(), weight)
                so_far, rows_so_far = self._mean_weights[key].unbind()
                loss = loss * (rows_so_far / torch.where(so_far > 0, so_far, 1))
                share /= n_rows
            else:
                loss = head._mean_loss(outputs[key], batch.labels[key])
                losses[key] = (loss.detach(), None)
                share *= batch.size / n_rows
            loss = loss if share == 1 else loss * share
            total = loss if total is None else total + loss
        return total, losses

    def inspect(self, outputs: dict[Key, Tensor], batch: Batch) -> None:
        """Refuse outputs that nothing can be learnt from."""
        if not any(output.requires_grad for output in outputs.values()):
            raise ValueError(
                "The module's output does not depend on any parameter that is being trained. "
                "Look for detach(), no_grad(), argmax() or numpy in its forward."
            )
        for key, head, _ in self._outputs:
            head._inspect(outputs[key], batch.labels[key])
