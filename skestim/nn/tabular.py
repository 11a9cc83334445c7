"""The built-in network for tables."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from skestim.checks import check_count, check_number
from skestim.inputs.nested import Tree, leaves
from skestim.inputs.schema import Schema
from skestim.nn.layers import (
    in_name_order,
    in_whole_vectors,
    layer_widths,
    side_by_side,
    split_outputs,
)
from skestim.nn.recipe import Recipe

# Wide tables get smaller embeddings, so that all of them together have no more values than this.
_MAX_EMBEDDED_VALUES = 256
_BINS_PER_VALUE = 8
# Under Adam, this acts as a lower learning rate for the embedding.
_EMBEDDING_GAIN = 0.3


@dataclass(frozen=True)
class _TabularRecipe(Recipe):
    """Batch size and epochs follow the data: ten times the rows take seven times the work."""

    def batch_size(self, n_rows: int) -> int:
        # Batches of equal size: at this learning rate, a last one of a few rows would do harm.
        target = min(3.2 * math.sqrt(n_rows), self.max_batch_size)
        return math.ceil(n_rows / max(round(n_rows / target), 1))

    def n_epochs(self, n_rows: int, steps_per_epoch: int) -> int:
        return math.ceil(170 / math.pow(max(n_rows, 30), 1 / 6))


class TabularNet(nn.Module):
    """The default network for dense tables: an ensemble of small MLPs, trained as one.

    Each number enters as it is, and through a few learnt piecewise-linear functions whose knots
    lie at its quantiles. The members run side by side in batched products. Under early stopping
    without ``X_val``, each validates on its own share of the rows and is kept at its own best
    epoch, so that no row is lost to training. The output is the members' mean.

    Parameters
    ----------
    n_features, n_outputs : int, or dict or tuple of int
    n_members : int, default=12
        Time grows in proportion.
    hidden : int or sequence of int, default=(96, 96, 96)
        The width of each member's hidden layers.
    embedding_dim : int, default=4
        The piecewise-linear functions for each number; fewer if there are over 64 numbers, and
        none if there are over 256, or if X did not pass through the table encoder.
    dropout : float, default=0.0
    schema : Schema, optional
        Filled in by the estimator.
    """

    _recipe = _TabularRecipe(
        lr=0.05,
        constant_lr=0.01,
        betas=(0.9, 0.95),
        weight_decay=0.05,
        without_decay=("embedding.*", "layers.*.bias"),
        warmup=0.1,
        # The schedule's last epochs are often the best, so members are stopped late.
        patience=60,
        max_batch_size=512,
        rows_to_validate=64,
        validation_fraction=1 / 12,
        tabular=True,
    )

    def __init__(
        self,
        n_features: Tree,
        n_outputs: Tree,
        *,
        n_members: int = 12,
        hidden: int | Sequence[int] = (96, 96, 96),
        embedding_dim: int = 4,
        dropout: float = 0.0,
        schema: Any = None,
    ) -> None:
        super().__init__()
        self.n_members = check_count("n_members", n_members)
        self.n_outputs = n_outputs
        self.dropout = check_number("dropout", dropout, high=1)
        widths = layer_widths(n_features, hidden, schema)
        schemas = in_name_order(schema)
        if any(part.sparse or part.labels_per_step for part in schemas):
            raise ValueError(
                "TabularNet takes dense rows with one label each, or one for each output. For "
                "sparse X use skestim.nn.MLP; give several columns of classes as a dict."
            )
        columns, knots = _knots(schemas)
        dim = min(
            check_count("embedding_dim", embedding_dim, minimum=0),
            _MAX_EMBEDDED_VALUES // max(len(columns), 1),
        )
        self.embedding = (
            PiecewiseLinear(n_members, columns, knots, dim) if columns and dim else None
        )
        widths[0] += len(columns) * dim
        pairs = pairwise([*widths, sum(leaves(n_outputs))])
        self.layers = nn.ModuleList(MemberLinear(n_members, n_in, n_out) for n_in, n_out in pairs)

    def forward(self, /, *inputs: Tree, **named: Tree) -> Tree:
        x = side_by_side(inputs, named)
        outputs = in_whole_vectors(lambda rows: self._outputs(rows.T[None]).mean(dim=0).T, x)
        return split_outputs(outputs, self.n_outputs)

    def forward_members(self, /, *inputs: Tree, **named: Tree) -> Tree:
        """Run each member on its own rows: the first member's come first, and so on."""
        x = side_by_side(inputs, named).unflatten(0, (self.n_members, -1))
        return split_outputs(self._outputs(x.mT).mT.flatten(0, 1), self.n_outputs)

    def _outputs(self, x: Tensor) -> Tensor:
        """Go from (members or 1, columns, rows) to (members, outputs, rows).

        With the rows last, the embedding needs no copy between its two products.
        """
        x = x.contiguous()
        shared = x.expand(self.n_members, -1, -1)
        x = shared if self.embedding is None else torch.cat([self.embedding(x), shared], dim=1)
        *hidden, last = self.layers
        for layer in hidden:
            x = F.silu(layer(x))
            if self.dropout:
                x = F.dropout(x, self.dropout, self.training)
        # Without this bound, a member can be hundreds of deviations off on an unusual row.
        return last(x * (x * x).mean(dim=1, keepdim=True).add(1).rsqrt())  # type: ignore[no-any-return]


def _knots(schemas: list[Schema]) -> tuple[list[int], list[np.ndarray]]:
    """Return the columns that have knots, counted across all inputs, and those knots."""
    by_column: dict[int, np.ndarray] = {}
    start = 0
    for schema in schemas:
        by_column |= {start + column: knots for column, knots in schema.knots.items()}
        start += math.prod(size or 1 for size in schema.shape)
    return list(by_column), list(by_column.values())


class MemberLinear(nn.Module):
    """A linear layer for each member, on (members, features, rows)."""

    def __init__(self, n_members: int, n_in: int, n_out: int) -> None:
        super().__init__()
        bound = n_in**-0.5
        self.weight = nn.Parameter(torch.empty(n_members, n_out, n_in).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(n_members, n_out, 1).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, self.weight, x)


class PiecewiseLinear(nn.Module):
    """For each member and chosen column, `dim` functions that start at zero.

    Each is a weighted sum of ramps, and each ramp rises from -1 to 1 between two knots.
    """

    columns: Tensor
    slopes: Tensor
    shifts: Tensor

    def __init__(
        self, n_members: int, columns: list[int], knots: list[np.ndarray], dim: int
    ) -> None:
        super().__init__()
        edges = np.array(knots)
        n_bins = min(_BINS_PER_VALUE * dim, edges.shape[1] - 1)
        edges = edges[:, np.linspace(0, edges.shape[1] - 1, n_bins + 1).round().astype(int)]
        spans = np.diff(edges)
        # Between repeated knots there is no ramp.
        slopes = np.divide(2, spans, out=np.zeros_like(spans), where=spans > 1e-6)
        shifts = -slopes * (edges[:, :-1] + spans / 2)
        dtype = torch.get_default_dtype()
        self.register_buffer("columns", torch.tensor(columns))
        self.register_buffer("slopes", torch.tensor(slopes[..., None], dtype=dtype))
        self.register_buffer("shifts", torch.tensor(shifts[..., None], dtype=dtype))
        self.weight = nn.Parameter(torch.zeros(n_members, len(columns), dim, n_bins))

    def forward(self, x: Tensor) -> Tensor:
        numbers = x.index_select(1, self.columns)[:, :, None]
        ramps = torch.addcmul(self.shifts, self.slopes, numbers).clamp(-1, 1)
        weight = self.weight * _EMBEDDING_GAIN
        if len(ramps) == len(weight):
            return (weight @ ramps).flatten(1, 2)
        return torch.einsum("mcdb,cbr->mcdr", weight, ramps[0]).flatten(1, 2)
