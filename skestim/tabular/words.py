"""A linear model of the words of a text, beside the layers of the default network."""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from skestim.inputs.schema import Ids
from skestim.tensors import matrix_product

# Far above a rare word's gradient, which Adam would otherwise blow up to a full step.
WordRule = partial(torch.optim.AdamW, eps=0.005, betas=(0.8, 0.95))
_GAIN, _MAX_SCORES = 10.0, 16
# At the rate that rare words need, one with this share of the commonest's rows would oscillate.
_FREQUENT = 0.3
_MIN_SQUARED_LENGTH = 20  # So that the one word of a short text does not count for a whole text.


class Words(nn.Module):
    """For each member, a few scores of a text's TF-IDF. They reach the first layer and the output.

    Rare words move slowly, so that stopping early acts like the penalty of a logistic regression.
    """

    idf: Tensor
    gains: Tensor
    to_outputs: Tensor

    def __init__(self, n_members: int, ids: Ids, n_hidden: int, n_outputs: int) -> None:
        super().__init__()
        self.start, self.width, n_scores = ids.start, ids.width, min(n_outputs, _MAX_SCORES)
        shares = np.maximum(ids.counts, 1) / ids.counts.max()
        idf = np.where(ids.counts > 0, 1 + np.log(1.5 / shares), 0)
        gains = _GAIN * idf * np.sqrt(np.minimum(_FREQUENT / shares, 1))
        dtype = torch.get_default_dtype()
        self.register_buffer("idf", torch.tensor(idf, dtype=dtype))
        self.register_buffer("gains", torch.tensor(np.tile(gains, (n_members, 1, 1)), dtype=dtype))
        self.weight = nn.Parameter(torch.zeros(n_members, n_scores, len(idf)))
        self.to_hidden = nn.Parameter(torch.zeros(n_members, n_hidden, n_scores))
        mixed = torch.randn(n_members, n_outputs, n_scores) / n_scores**0.5
        plain = torch.eye(n_outputs).repeat(n_members, 1, 1) if n_outputs == n_scores else mixed
        self.register_buffer("to_outputs", plain)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return what to add to the first layer's sums, and to the outputs."""
        ids = x[:, self.start : self.start + self.width].long()
        squares = self.idf.square().index_select(0, ids.flatten()).view(ids.shape)
        n_members, n_scores, _ = self.weight.shape
        places = ids.flatten(1)[:, None].expand(n_members, n_scores, -1)
        values = (self.weight * self.gains).gather(2, places)
        scores = torch.unflatten(values, 2, (self.width, -1)).sum(dim=2)
        scores = scores * squares.sum(dim=1, keepdim=True).add(_MIN_SQUARED_LENGTH).rsqrt()
        return matrix_product(self.to_hidden, scores), matrix_product(self.to_outputs, scores)
