"""A plain multilayer perceptron."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from skestim.inputs.nested import Tree, leaves
from skestim.layers import Outputs, SparseLinear, in_whole_vectors, layer_widths, side_by_side
from skestim.recipe import Recipe


class MLP(nn.Module):
    """Linear layers with ReLU between them, for tables, be they dense or sparse.

    Several inputs are laid side by side. Sparse rows are multiplied sparsely; from 20,000
    columns on, a step also updates only the weights of the columns in its batch.

    Parameters
    ----------
    n_features, n_outputs : int, or dict or tuple of int
    hidden : int or sequence of int, default=(128, 128)
        The width of each hidden layer.
    dropout : float, default=0.0
    schema : Schema, optional
        Filled in by the estimator.
    """

    accepts_sparse = True
    recipe = Recipe(lr=3e-3, weight_decay=0.01, min_steps=400, max_epochs=200, encode=True)

    def __init__(
        self,
        n_features: Tree,
        n_outputs: Tree,
        *,
        hidden: int | Sequence[int] = (128, 128),
        dropout: float = 0.0,
        schema: Any = None,
    ) -> None:
        super().__init__()
        widths = layer_widths(n_features, hidden, schema)
        self.layers = nn.Sequential()
        for n_in, n_out in pairwise(widths):
            sparse = not self.layers and any(part.sparse for part in leaves(schema))
            self.layers.extend([(SparseLinear if sparse else nn.Linear)(n_in, n_out), nn.ReLU()])
            if dropout:
                self.layers.append(nn.Dropout(dropout))
        self.output = Outputs(widths[-1], n_outputs)

    def embed(self, /, *inputs: Tree, **named: Tree) -> Tensor:
        """Return the last hidden layer."""
        x = side_by_side(inputs, named)
        return self.layers(x) if self.training else in_whole_vectors(self.layers, x)  # type: ignore[no-any-return]

    def forward(self, /, *inputs: Tree, **named: Tree) -> Tree:
        hidden = self.embed(*inputs, **named)
        return self.output(hidden) if self.training else in_whole_vectors(self.output, hidden)
