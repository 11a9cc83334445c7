"""What a step differentiates: the loss of its rows, over all outputs."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skestim.arguments import parameters_of
from skestim.heads.forward import Forward, Network
from skestim.heads.outputs import by_name, tensor_tree
from skestim.inputs.batch import Batch
from skestim.inputs.nested import Key, children, leaves

Weights = dict[Key, tuple[Tensor, Tensor]]
"""For the outputs that have any: the weights in the loss, and their sum."""

Losses = dict[Key, tuple[Tensor, Tensor | None]]
"""By output: the mean loss and `None`, or else the weighted sum of losses and that of weights."""


def weighted_total(losses: Tensor, weights: Tensor, *, adds_up: bool) -> Tensor:
    """Sum losses by their weights. Values that share a weight count as their sum or their mean."""
    if losses.ndim > weights.ndim:
        values = losses.flatten(weights.ndim)
        losses = values.sum(dim=-1) if adds_up else values.mean(dim=-1)
    if losses.shape != weights.shape:
        raise ValueError(
            f"The loss has shape {tuple(losses.shape)}, and the weights, or the mask of ragged "
            f"labels, have shape {tuple(weights.shape)}. The loss must have a value for each step, "
            f"and for each target if some are missing."
        )
    return (losses * weights).sum()


def by_sequence(weights: Tensor) -> Tensor:
    """Turn the weights of steps into those of rows, for a loss of whole sequences."""
    return weights.sum(dim=1) / (weights != 0).sum(dim=1).clamp(min=1)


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
    output, the total weight and the number of rows so far. But a loss of torch's is reduced as
    torch would reduce it over the step's rows: by the step's own weight, or not at all.
    """

    def __init__(self, model: Network, mean_weights: dict[Key, Tensor]) -> None:
        self._mean_weights, self._model = mean_weights, model
        self._uses_all = any(
            "outputs" in head.prepared_loss.takes or not head.response_methods or head.is_raw
            for head in model.head.output_heads().values()
        )
        # Scaling by the number of members gives each member the gradient of its own mean loss.
        self._outputs = [
            (key, head, model.head.loss_weight_of(key) * model.n_members)
            for key, head in model.head.output_heads().items()
        ]

    def weigh(self, batch: Batch) -> Weights:
        result = {}
        for key, head, _ in self._outputs:
            weights = head.weights_in_loss(batch.labels[key], batch.weights.get(key))
            if weights is not None:
                result[key] = (weights, head.total_weight(batch.labels[key], weights))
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
            if key not in self._mean_weights:
                self._mean_weights[key] = counts
            elif self._model.head.output_heads()[key]._divides_by_step:
                self._mean_weights[key].copy_(counts)
            else:
                self._mean_weights[key].add_(counts)

    def __call__(
        self, forward: Forward, batch: Batch, weights: Weights, n_rows: int
    ) -> tuple[Tensor, Losses]:
        """Return a batch's part in the loss of a step with `n_rows`, and each output's loss."""
        total: Any = None
        losses: Losses = {}
        for key, head, share in self._outputs:
            row_weights, weight = weights.get(key, (None, None))
            adds_up = head.prepared_loss.adds_up
            needs_values = weight is not None or adds_up
            loss = forward.losses(key, row_weights) if needs_values else forward.mean_loss(key)
            is_sum = head.prepared_loss.reduction == "sum"
            if row_weights is not None and loss.ndim == 1 and head.is_ragged:
                row_weights = by_sequence(row_weights)
                loss, weight = (loss * row_weights).sum(), row_weights.sum()
                losses[key] = (loss.detach(), weight)
                loss, share = loss / weight.clamp(min=1e-30), share * batch.size / n_rows
            elif row_weights is not None and loss.ndim:
                loss = weighted_total(loss, row_weights, adds_up=adds_up)
                losses[key] = (loss.detach(), weight)
                if not is_sum:
                    so_far, rows_so_far = self._mean_weights[key].unbind()
                    loss = loss * (rows_so_far / torch.where(so_far > 0, so_far, 1))
                share /= n_rows
            else:
                loss = loss.sum() / batch.size if loss.ndim else loss
                losses[key] = (loss.detach(), None)
                share *= batch.size / n_rows
            if is_sum:
                share *= n_rows / self._model.n_members
            loss = loss if share == 1 else loss * share
            total = loss if total is None else total + loss
        return total, losses

    def inspect(self, forward: Forward, batch: Batch) -> None:
        """Refuse outputs that nothing can be learnt from, and warn of a loss that goes unused."""
        heads = [head for _, head, _ in self._outputs]
        outputs = leaves(tensor_tree(forward.returned)) if self._uses_all else []
        if not any(x.requires_grad for x in [*forward.outputs.values(), *outputs]):
            raise ValueError(
                "The module's output does not depend on any parameter that is being trained. "
                "Look for detach(), no_grad(), argmax() or numpy in its forward."
            )
        entries = by_name(forward.returned) or {}
        is_unused = not self._uses_all and all(head.key_ != "loss" for head in heads)
        if is_unused and getattr(entries.get("loss"), "requires_grad", False):
            warnings.warn(
                'The module returns a "loss", which is not used. To train by it, set '
                'loss="module", or give a loss function that takes outputs.',
                stacklevel=2,
            )
        elif self._ignores_labels_argument:
            warnings.warn(
                "The module's forward takes labels, and does not get them, so any loss of its own "
                'is not used. To train by that, set loss="module".',
                stacklevel=2,
            )
        for key, head, _ in self._outputs:
            if not self._has_returned_only_loss(forward, key):
                head._inspect(forward.outputs[key], batch.labels[key])

    @property
    def _ignores_labels_argument(self) -> bool:
        module, (_, head, _) = self._model.module, self._outputs[0]
        is_known = self._model.traits.task is not None
        is_input = "labels" in children(self._model.schema)
        has_default = head.loss is None and bool(head.response_methods)
        return has_default and not (is_known or is_input) and "labels" in parameters_of(module)

    @torch.no_grad()
    def warn_if_rows_interact(self, forward: Forward, batch: Batch) -> None:
        """Warn of a loss that is not a mean over rows, which processes cannot share exactly."""
        half = batch.size // 2
        for key in (key for key, head, _ in self._outputs if head.prepared_loss.is_scalar and half):
            try:
                spans = [(0, half), (half, 2 * half), (0, 2 * half)]
                first, second, both = (forward.of_rows(*span).losses(key) for span in spans)
            except Exception:  # Its batches cannot be cut into rows here.
                continue
            if not torch.isclose((first + second) / 2, both, rtol=1e-4, atol=1e-7):
                warnings.warn(
                    "The loss is not a mean over rows. Each process computes it on its own share "
                    "of a batch, so the fit differs from that of one process.",
                    stacklevel=2,
                )

    def _has_returned_only_loss(self, forward: Forward, key: Key) -> bool:
        return self._uses_all and forward.outputs[key].numel() == 1
