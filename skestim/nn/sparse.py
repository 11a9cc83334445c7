"""The default network for texts and for sparse matrices."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from skestim.checks import check_count, check_number
from skestim.inputs.nested import Tree, leaves
from skestim.inputs.schema import Schema
from skestim.nn.column_table import ColumnTable
from skestim.nn.layers import in_name_order, layer_widths, side_by_side, split_outputs
from skestim.nn.recipe import Recipe
from skestim.tensors import matrix_product

# Each kind of weight is multiplied by its gain, and so learns at its own pace under one rate.
_LINEAR_GAIN = 10.0
_INPUT_GAIN = 5.0
_HIDDEN_GAIN = 1.5
_BIAS_GAIN = 5.0
# At the rate that rare columns need, a column with a larger root mean square would oscillate.
_MAX_RMS = 0.15
# The hidden layer starts small, since what it adds at random would have to be unlearnt.
_STD = 0.05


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
    _recipe = Recipe(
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
        tabular=True,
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
