"""The default network for texts and for sparse matrices."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from skestim.checks import check_count, check_number
from skestim.heads import Head
from skestim.inputs.nested import Tree, leaves
from skestim.inputs.schema import Schema
from skestim.layers import in_name_order, layer_widths, side_by_side, split_outputs
from skestim.recipe import Recipe
from skestim.tensors import matrix_product, sparse_tensor

# Training holds about five copies: the weights, two moments, and the best weights twice over.
_MAX_WEIGHTS = 1 << 24
# From this many weights on, a step updates only those of the columns that its batch holds.
_LAZY_WEIGHTS = 1 << 22


class ColumnTable(nn.Module):
    """For each member of an ensemble, a linear layer without a bias. It starts at zero.

    A column's weights are a *slot* of the table. If there are too few, half of them go to the
    columns of the largest `rms`. The other columns share the rest, with other partners in each
    member, so that the members' mean tells them apart. Columns are first multiplied by `scales`.
    """

    ranks: Tensor
    scales: Tensor

    def __init__(self, n_members: int, width: int, scales: np.ndarray, rms: np.ndarray) -> None:
        super().__init__()
        # The shapes do not depend on the values, so that another model's weights fit.
        n_slots = min(len(rms), max(_MAX_WEIGHTS // (n_members * width), 1))
        self.weight = nn.Parameter(torch.zeros(n_members, n_slots, width))
        ranks = np.empty(len(rms), np.int32)
        ranks[np.argsort(-rms, kind="stable")] = np.arange(len(rms))
        self.register_buffer("ranks", torch.from_numpy(ranks))
        # With mixed signs, the partners in a slot do not add up to a common signal.
        signs = 1 - 2 * torch.randint(2, (len(rms),)) * (self.ranks >= n_slots)
        self.register_buffer("scales", torch.tensor(scales, dtype=self.weight.dtype) * signs)
        # As in `nn.Embedding`, this says that the weight's gradient is sparse.
        self.sparse = self.weight.numel() >= _LAZY_WEIGHTS

    def forward(self, x: Tensor, *, by_member: bool = False) -> Tensor:
        """Return (members, rows, width). If `by_member`, x has a block of rows for each member."""
        n_members = len(self.weight)
        members = torch.arange(n_members, device=x.device)[:, None]
        if torch.compiler.is_exporting():
            slots = self._slots(torch.arange(len(self.ranks)), members)
            return (x * self.scales) @ self.weight.flatten(0, 1)[slots]

        x = x.to_sparse().coalesce()
        (rows, columns), n_rows = x.indices(), len(x)
        values = x.values() * self.scales.index_select(0, columns)
        if by_member:
            member_of_row = members.expand(-1, n_rows // n_members).flatten()
            slots = self._slots(columns, member_of_row.index_select(0, rows))
        else:
            slots = self._slots(columns, members).flatten()
            rows, values = (rows + members * n_rows).flatten(), values.repeat(n_members)
            n_rows *= n_members
        sums: Tensor = _Product.apply(self.weight, values, rows, slots, n_rows, self.sparse)  # type: ignore[no-untyped-call]
        return sums.view(n_members, -1, sums.shape[1])

    def _slots(self, columns: Tensor, members: Tensor) -> Tensor:
        """Return the rows of the table, with the members' slots laid end to end."""
        n_slots = self.weight.shape[1]
        if n_slots == len(self.ranks):
            return columns + members * n_slots
        n_own = n_slots // 2
        ranks = self.ranks.index_select(0, columns) - n_own
        n_shared = ranks.new_full((), n_slots - n_own)
        shared = (ranks + members * (ranks // n_shared)) % n_shared
        return torch.where(ranks < 0, ranks, shared) + (n_own + members * n_slots)


class _Product(torch.autograd.Function):
    """`F.embedding_bag` for a weight with a member axis, and with a quicker backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        weight: Tensor,
        values: Tensor,
        rows: Tensor,
        slots: Tensor,
        n_rows: int,
        sparse: bool,
    ) -> Tensor:
        ctx.save_for_backward(weight, values, rows, slots)
        ctx.sparse = sparse
        starts = torch.searchsorted(rows, torch.arange(n_rows, device=rows.device))
        return _sums(weight.flatten(0, 1), slots, values, starts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight, values, rows, slots = ctx.saved_tensors
        table, gradient = weight.flatten(0, 1), gradient.to(weight.dtype).contiguous()
        of_values = (table[slots] * gradient[rows]).sum(dim=1) if ctx.needs_input_grad[1] else None

        # The transposed product, which gives each slot that is in use once.
        slots, order = slots.int().sort(stable=True)
        used, counts = slots.unique_consecutive(return_counts=True)
        rows, values, used = rows.index_select(0, order), values.index_select(0, order), used.long()
        sums = _sums(gradient, rows, values, counts.cumsum(0) - counts)
        if ctx.sparse:
            members = used // weight.shape[1]
            indices = torch.stack([members, used - members * weight.shape[1]])
            of_weight = sparse_tensor(indices, sums, weight.shape, is_coalesced=True)
        else:
            of_weight = torch.zeros_like(table).index_copy_(0, used, sums).view_as(weight)
        return of_weight, of_values, None, None, None, None


def _sums(table: Tensor, indices: Tensor, factors: Tensor, starts: Tensor) -> Tensor:
    """Add up rows of `table` times `factors`, from each of `starts` to the next."""
    table, factors = table.detach(), factors.detach()
    return F.embedding_bag(indices, table, starts, mode="sum", per_sample_weights=factors)


# Each kind of weight is multiplied by its gain, and so learns at its own pace under one rate.
_LINEAR_GAIN = 10.0
_INPUT_GAIN = 5.0
_HIDDEN_GAIN = 1.5
_BIAS_GAIN = 5.0
# At the rate that rare columns need, a column with a larger root mean square would oscillate.
_MAX_RMS = 0.15
# The hidden layer starts small, since what it adds at random would have to be unlearnt.
_STD = 0.05


@dataclass(frozen=True, kw_only=True)
class SparseRecipe(Recipe):
    """`eps` is given for cross-entropy, and follows the curvature of another loss."""

    def for_head(self, head: Head) -> Self:
        flatness = min(output.flatness for output in head.output_heads().values())
        return self if self.eps is None else replace(self, eps=self.eps / flatness)


class SparseNet(nn.Module):
    """The default network for texts and sparse matrices: a linear model plus a small MLP.

    Rare columns move slowly, so that stopping early acts like the penalty of a logistic or ridge
    regression, with its strength chosen on validation rows. As in `TabularNet`, each member of
    the ensemble validates on rows of its own, and the output is the members' mean.

    Columns are scaled, so counts need no preparation. The first layer has at most 2²⁴ weights:
    where that is too few, the rarest columns share theirs.

    Parameters
    ----------
    n_features, n_outputs : int, or dict or tuple of int
    n_members : int, default=4
        Time grows in proportion. As the default module, it has 2 from 20,000 rows on.
    hidden : int or sequence of int, default=16
        The width of each hidden layer.
    dropout : float, default=0.0
        After each hidden layer.
    schema : Schema, optional
        Filled in by the estimator.

    Examples
    --------
    >>> from skestim import TorchClassifier
    >>> texts = ["a fine film", "a dull film", "fine acting", "dull acting"]
    >>> model = TorchClassifier(random_state=0).fit(texts, ["good", "bad"] * 2)
    >>> type(model.module_).__name__, model.predict(["so dull"]).tolist()
    ('SparseNet', ['bad'])
    """

    accepts_sparse = True
    recipe = SparseRecipe(
        lr=0.025,
        constant_lr=0.015,
        betas=(0.8, 0.95),
        # Far above a rare column's gradient, which Adam would otherwise blow up to a full step.
        eps=0.05,
        # Noisy labels are best fitted by a few small steps, which only a slow start offers.
        warmup=0.3,
        validation_fraction=0.15,
        patience=5,
        epochs=25,
        min_steps=1000,
        max_epochs=60,
        rows_to_validate=24,
        # A class that has just lost one of its few rows looks worse with every epoch.
        class_rows_to_validate=5,
        encode=True,
        takes_texts=True,
    )

    def __init__(
        self,
        n_features: Tree,
        n_outputs: Tree,
        *,
        n_members: int = 4,
        hidden: int | Sequence[int] = 16,
        dropout: float = 0.0,
        schema: Any = None,
    ) -> None:
        super().__init__()
        self.n_members = check_count("n_members", n_members)
        self.n_outputs = n_outputs
        self.dropout = check_number("dropout", dropout, high=1)
        n_columns, *widths = layer_widths(n_features, hidden, schema)
        n_linear = sum(leaves(n_outputs))
        schemas = in_name_order(schema) or [Schema((n_columns,))]
        scales, rms = np.concatenate(list(map(_scaling, schemas)), axis=1)
        self.table = ColumnTable(n_members, n_linear + widths[0], scales, rms)
        nn.init.normal_(self.table.weight[..., n_linear:], std=_STD / _INPUT_GAIN)
        widths.append(n_linear)
        self.weights = nn.ParameterList(
            torch.randn(n_members, n_in, n_out) / (math.sqrt(n_in) * _HIDDEN_GAIN)
            for n_in, n_out in pairwise(widths)
        )
        self.biases = nn.ParameterList(torch.zeros(n_members, 1, width) for width in widths)

    def embed(self, /, *inputs: Tree, **named: Tree) -> Tensor:
        """Return the members' last hidden layers, side by side."""
        return self._hidden(self.table(side_by_side(inputs, named))).transpose(0, 1).flatten(1)

    def forward(self, /, *inputs: Tree, **named: Tree) -> Tree:
        outputs = self._outputs(self.table(side_by_side(inputs, named)))
        return split_outputs(outputs.mean(dim=0), self.n_outputs)

    def forward_members(self, /, *inputs: Tree, **named: Tree) -> Tree:
        """Run each member on its own rows: the first member's come first, and so on."""
        outputs = self._outputs(self.table(side_by_side(inputs, named), by_member=True))
        return split_outputs(outputs.flatten(0, 1), self.n_outputs)

    def _hidden(self, sums: Tensor) -> Tensor:
        first, *biases, _ = self.biases
        hidden = sums[..., -first.shape[-1] :] * _INPUT_GAIN + first * _HIDDEN_GAIN
        hidden = F.dropout(hidden.relu(), self.dropout, self.training)
        for weight, bias in zip(self.weights, biases, strict=False):
            hidden = matrix_product(hidden, weight, bias) * _HIDDEN_GAIN
            hidden = F.dropout(hidden.relu(), self.dropout, self.training)
        return hidden

    def _outputs(self, sums: Tensor) -> Tensor:
        weight, bias = self.weights[-1], self.biases[-1]
        linear = sums[..., : bias.shape[-1]] * _LINEAR_GAIN + bias * _BIAS_GAIN
        return matrix_product(self._hidden(sums), weight * _HIDDEN_GAIN, linear)


def _scaling(schema: Schema) -> np.ndarray:
    """Return a factor for each column, and the column's root mean square after it."""
    if schema.magnitudes is None:  # A dense table, which the encoder has standardised.
        return np.full((2, math.prod(size or 1 for size in schema.shape)), _MAX_RMS)
    peaks, rms = schema.magnitudes.astype(np.float64)
    # Counts and amounts come down to the size of flags, and then rows get a length of about 1.
    scales = 1 / np.maximum(peaks, 1)
    scales /= math.sqrt(np.square(rms * scales).sum()) or 1
    scales /= np.maximum(rms * scales / _MAX_RMS, 1)
    return np.stack([scales, rms * scales])
