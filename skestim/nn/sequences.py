"""Networks for sequences: a recurrent one, and a convolutional one for text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from skestim.checks import check_choice
from skestim.inputs.nested import Tree
from skestim.inputs.schema import Schema
from skestim.layers import Outputs, TokenEmbedding, check_schema, count_tokens, step_mask
from skestim.recipe import Recipe

_CELLS = {"lstm": nn.LSTM, "gru": nn.GRU}


class Recurrent(nn.Module):
    """An LSTM or GRU over token ids or over vectors. Results do not depend on padding.

    With a label for each row it classifies whole sequences. With a label for each step it tags
    them, or predicts the next token if that is what the labels are.

    Parameters
    ----------
    n_outputs : int, or dict or tuple of int
    n_tokens : int, optional
        The size of the vocabulary; by default the largest id in the training data plus one.
    n_features : int, optional
        The values per step, for sequences of vectors.
    embedding_dim : int, default=64
    hidden : int, default=128
    n_layers : int, default=1
    cell : {"lstm", "gru"}, default="lstm"
    bidirectional : bool, default=False
        Whether each step also sees those after it. That helps a tagger, and would show a model
        of the next token its answer.
    dropout : float, default=0.3
    word_dropout : float, default=0.1
        The share of tokens that training replaces with the unknown token.
    per_step : bool, optional
        Whether there is an output for each step; by default, if the labels are sequences.
    schema : Schema, optional
        Filled in by the estimator.
    """

    recipe = Recipe(
        lr=1e-2,
        clip_norm=1.0,
        max_batch_size=32,
        epochs=15,
        min_steps=600,
        max_epochs=200,
        patience=5,
        rows_to_validate=50_000,  # For the same reason as in TextCNN.
    )

    def __init__(
        self,
        n_outputs: Tree,
        *,
        n_tokens: int | None = None,
        n_features: int | None = None,
        embedding_dim: int = 64,
        hidden: int = 128,
        n_layers: int = 1,
        cell: str = "lstm",
        bidirectional: bool = False,
        dropout: float = 0.3,
        word_dropout: float = 0.1,
        per_step: bool | None = None,
        schema: Schema | None = None,
    ) -> None:
        super().__init__()
        check_schema(
            schema,
            self,
            lambda x: len(x.shape) in (1, 2) and not x.sparse,
            "one sequence of token ids, numbers or vectors per row",
        )
        self.per_step = bool(schema and schema.labels_per_step) if per_step is None else per_step
        self.embedding = None
        if n_tokens or (schema and schema.integer and len(schema.shape) == 1):
            n_tokens = count_tokens(n_tokens, schema)
            self.embedding = TokenEmbedding(n_tokens, embedding_dim, word_dropout, std=0.3)
            width = embedding_dim
        else:
            width = 1 if schema and len(schema.shape) == 1 else n_features or 1

        make = _CELLS[check_choice("cell", cell, _CELLS)]
        self.forwards, self.backwards = nn.ModuleList(), nn.ModuleList()
        for _ in range(n_layers):
            self.forwards.append(make(width, hidden, batch_first=True))
            if bidirectional:
                self.backwards.append(make(width, hidden, batch_first=True))
            width = hidden * (1 + bidirectional)
        self.dropout = nn.Dropout(dropout)
        self.output = Outputs(width, n_outputs)

    def embed(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Return the last layer's states: for each step, or their maximum over the sequence."""
        mask = step_mask(x, lengths)
        if self.embedding is not None:
            states = self.dropout(self.embedding(x))
        else:
            states = x.reshape(*x.shape[:2], -1)
        for depth, forwards in enumerate(self.forwards):
            inputs = self.dropout(states) if depth else states
            states = forwards(inputs)[0]
            if self.backwards:
                backwards = self.backwards[depth](_reversed(inputs, mask))[0]
                states = torch.cat([states, _reversed(backwards, mask)], dim=2)
        # States lie above -1, so the maximum never picks padding.
        pooled: Tensor = (
            states if self.per_step else states.masked_fill(~mask[..., None], -1).amax(1)
        )
        return pooled

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tree:
        return self.output(self.dropout(self.embed(x, lengths)))


def _reversed(steps: Tensor, mask: Tensor) -> Tensor:
    """Reverse each sequence, and leave its padding at the end.

    torch's packed sequences would do the same, but need the lengths on the host.
    """
    position = torch.arange(mask.shape[1], device=mask.device)
    source = torch.where(mask, mask.sum(dim=1, keepdim=True) - 1 - position, position)
    return steps.gather(1, source[..., None].expand(-1, -1, steps.shape[2]))


@dataclass(frozen=True)
class TextRecipe(Recipe):
    """Dozens of classes need a higher rate, at which a few would be learnt by heart."""

    def learning_rate(self, module: nn.Module, *, constant: bool) -> float:
        outputs = [x.linear.out_features for x in module.modules() if isinstance(x, Outputs)]
        factor = math.sqrt(max(outputs, default=1) / 8)
        return super().learning_rate(module, constant=constant) * min(max(factor, 1), 2.5)


class TextCNN(nn.Module):
    """Convolutions of several widths over token embeddings, max-pooled and concatenated.

    Results do not depend on padding, and a text may be shorter than a filter.

    Parameters
    ----------
    n_outputs : int, or dict or tuple of int
    n_tokens : int, optional
        The size of the vocabulary; by default the largest id in the training data plus one.
        Larger ids are read as the unknown token.
    embedding_dim : int, default=64
    filter_widths : sequence of int, default=(2, 3, 4)
    n_filters : int, default=64
        For each width.
    dropout : float, default=0.5
    word_dropout : float, default=0.4
        The share of tokens that training replaces with the unknown token.
    schema : Schema, optional
        Filled in by the estimator.
    """

    # A short schedule on all rows does better than stopping by the loss, which rises from
    # overconfidence while accuracy still improves. So only large data has rows held out.
    recipe = TextRecipe(
        lr=3e-3,
        max_batch_size=64,
        epochs=4,
        min_steps=300,
        max_epochs=100,
        patience=3,
        rows_to_validate=50_000,
    )

    def __init__(
        self,
        n_outputs: Tree,
        *,
        n_tokens: int | None = None,
        embedding_dim: int = 64,
        filter_widths: Sequence[int] = (2, 3, 4),
        n_filters: int = 64,
        dropout: float = 0.5,
        word_dropout: float = 0.4,
        schema: Schema | None = None,
    ) -> None:
        super().__init__()
        check_schema(
            schema,
            self,
            lambda x: x.integer and len(x.shape) == 1 and not x.sparse and not x.labels_per_step,
            "one sequence of token ids per row, as TokenEncoder makes them, and one label for it",
        )
        n_tokens = count_tokens(n_tokens, schema)
        self.embedding = TokenEmbedding(n_tokens, embedding_dim, word_dropout, std=0.1)
        self.filter_widths = tuple(filter_widths)
        self.filters = nn.ModuleList(nn.Conv1d(embedding_dim, n_filters, w) for w in filter_widths)
        self.dropout = nn.Dropout(dropout)
        self.output = Outputs(n_filters * len(filter_widths), n_outputs)

    def embed(self, ids: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Return the strongest response of each filter."""
        mask = step_mask(ids, lengths)[:, None]
        vectors = self.embedding(ids).transpose(1, 2) * mask
        strongest = []
        for width, filters in zip(self.filter_widths, self.filters, strict=True):
            # One window starts at each real token; past the end there are only zeros.
            padded = F.pad(vectors, (0, width - 1))
            strongest.append((filters(padded).relu() * mask).max(dim=2).values)
        return torch.cat(strongest, dim=1)

    def forward(self, ids: Tensor, lengths: Tensor | None = None) -> Tree:
        return self.output(self.dropout(self.embed(ids, lengths)))
