"""Layers that the built-in modules share."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from skestim.checks import MAX_IDS, check_count
from skestim.inputs.nested import Tree, children, from_children, leaves, map_leaves
from skestim.inputs.schema import Schema

PADDING, UNKNOWN = 0, 1

# From this many columns on, a step updates only the weights of the columns that its batch holds.
_LAZY_COLUMNS = 20_000
_VECTOR_ROWS = 32


class Outputs(nn.Module):
    """The last layer: one tensor, or a dict or tuple of them, as `n_outputs` says."""

    def __init__(self, width: int, n_outputs: Tree) -> None:
        super().__init__()
        self.n_outputs = n_outputs
        self.linear = nn.Linear(width, sum(leaves(n_outputs)))

    def forward(self, hidden: Tensor) -> Tree:
        return split_outputs(self.linear(hidden), self.n_outputs)


def split_outputs(values: Tensor, n_outputs: Tree) -> Tree:
    """Cut the last axis into the outputs that `n_outputs` names."""
    if isinstance(n_outputs, int):
        return values
    sizes = children(n_outputs)
    pieces = values.split(list(sizes.values()), dim=-1)
    return from_children(dict(zip(sizes, pieces, strict=True)), n_outputs)


def in_name_order(tree: Tree) -> list[Any]:
    """Return the leaves, with named ones in the order of their names."""
    if not isinstance(tree, dict | tuple):
        return leaves(tree)
    return [leaf for _, part in sorted(children(tree).items()) for leaf in in_name_order(part)]


def layer_widths(n_features: Tree, hidden: int | Sequence[int], schema: Tree) -> list[int]:
    """Return the columns of all inputs together, and then the hidden widths."""
    schemas = leaves(schema)
    if any(None in part.shape for part in schemas):
        raise ValueError(
            "The rows of X differ in length, and a tabular network needs the same columns in "
            "each. For sequences use skestim.nn.TextCNN or skestim.nn.Recurrent."
        )
    sizes = hidden if isinstance(hidden, Sequence) else [hidden]
    if not sizes:
        raise ValueError("hidden needs at least one width.")
    n_columns = sum([math.prod(part.shape) for part in schemas] or leaves(n_features))
    return [n_columns, *(check_count("Each hidden width", size) for size in sizes)]


def side_by_side(inputs: tuple[Tree, ...], named: dict[str, Tree]) -> Tensor:
    """Join several inputs into one matrix."""
    parts = in_name_order((inputs, named))
    parts = [part if part.ndim == 2 else part.reshape(part.shape[0], -1) for part in parts]
    if len(parts) == 1:
        return parts[0]  # type: ignore[no-any-return]
    if any(part.is_sparse for part in parts):
        return torch.cat([part.to_sparse() for part in parts], dim=1)
    return torch.cat(parts, dim=1)


def in_whole_vectors(function: Callable[[Tensor], Tree], x: Tensor) -> Tree:
    """Call `function` on a matrix that is padded to whole SIMD vectors of rows.

    Kernels round leftover rows in another way, so a prediction would depend on its batch.
    """
    if torch.compiler.is_exporting() or x.is_sparse or not len(x) % _VECTOR_ROWS:
        return function(x)
    padded = F.pad(x, (0, 0, 0, -len(x) % _VECTOR_ROWS))
    return map_leaves(lambda result: result[: len(x)], function(padded))


class SparseLinear(nn.Module):
    """A linear layer that multiplies sparse rows without making them dense.

    It starts from the same weights as `torch.nn.Linear` would.
    """

    def __init__(self, n_features: int, width: int) -> None:
        super().__init__()
        linear = nn.Linear(n_features, width)
        self.weight = nn.Parameter(linear.weight.detach().T.contiguous())
        self.bias = linear.bias
        # As in `nn.Embedding`, this says that the weight's gradient is sparse.
        self.sparse = n_features >= _LAZY_COLUMNS

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_sparse and not self.sparse:
            return torch.addmm(self.bias, x, self.weight)
        x = x.to_sparse().coalesce()
        rows, columns = x.indices()
        starts = torch.searchsorted(rows, torch.arange(len(x), device=x.device))
        summed = F.embedding_bag(
            columns,
            self.weight,
            starts,
            mode="sum",
            sparse=self.sparse,
            per_sample_weights=x.values(),
        )
        return summed + self.bias


class TokenEmbedding(nn.Module):
    """Embeds token ids. Ids beyond the table, and in training a random share, count as unknown."""

    def __init__(self, n_tokens: int, width: int, word_dropout: float, std: float) -> None:
        super().__init__()
        self.table = nn.Embedding(max(n_tokens, UNKNOWN + 1), width)
        nn.init.normal_(self.table.weight, std=std)
        self.word_dropout = word_dropout

    def forward(self, ids: Tensor) -> Tensor:
        unknown = ids >= self.table.num_embeddings
        if self.training and self.word_dropout:
            unknown |= torch.rand(ids.shape, device=ids.device) < self.word_dropout
        return self.table(ids.masked_fill(unknown, UNKNOWN))  # type: ignore[no-any-return]


def check_schema(
    schema: Any, module: nn.Module, accepts: Callable[[Schema], bool], what: str
) -> None:
    """Refuse input that a built-in module is not made for."""
    if schema is not None and not (isinstance(schema, Schema) and accepts(schema)):
        raise ValueError(f"{type(module).__name__} takes {what}, and X is {schema}.")


def count_tokens(n_tokens: int | None, schema: Schema | None) -> int:
    """Return the size of the vocabulary, from the user or else from the data."""
    n_ids = (schema and schema.n_ids) or 0
    if not n_tokens and n_ids > MAX_IDS:
        raise ValueError(
            f"The largest id in X is {n_ids - 1:,}, and an embedding has a row for every id. "
            f"Number the tokens from 0, as TokenEncoder does: the limit is {MAX_IDS:,}."
        )
    n_tokens = n_tokens or n_ids
    if not n_tokens:
        raise ValueError("The number of token ids is not known. Set n_tokens in module_params.")
    return n_tokens


def step_mask(x: Tensor, lengths: Tensor | None) -> Tensor:
    """Mark the real steps. Without `lengths`, ids end at the last one that is not padding."""
    steps = torch.arange(x.shape[1], device=x.device)
    if lengths is None:
        if x.is_floating_point():
            return torch.ones(x.shape[:2], dtype=torch.bool, device=x.device)
        lengths = ((x != PADDING) * (steps + 1)).amax(dim=1)
    return steps < lengths[:, None]
