"""Linear models of many rare features, beside the layers of the default network."""

from functools import partial
from itertools import combinations_with_replacement

import numpy as np
import torch
from torch import Tensor, nn

from skestim.inputs.schema import Ids
from skestim.tabular.shrinkage import Residuals, word_gains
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

    columns: Tensor
    idf: Tensor
    gains: Tensor
    to_outputs: Tensor

    def __init__(
        self, n_members: int, columns: list[int], counts: np.ndarray, n_hidden: int, n_outputs: int
    ) -> None:
        super().__init__()
        n_scores = min(n_outputs, _MAX_SCORES)
        self.register_buffer("columns", torch.tensor(columns))
        self.register_buffer("idf", torch.zeros(len(counts)))
        self.register_buffer("gains", torch.zeros(n_members, 1, len(counts)))
        self._weigh(counts)
        self.weight = nn.Parameter(torch.zeros(n_members, n_scores, len(counts)))
        self.to_hidden = nn.Parameter(torch.zeros(n_members, n_hidden, n_scores))
        mixed = torch.randn(n_members, n_outputs, n_scores) / n_scores**0.5
        plain = torch.eye(n_outputs).repeat(n_members, 1, 1) if n_outputs == n_scores else mixed
        self.register_buffer("to_outputs", plain)

    def _weigh(self, counts: np.ndarray) -> None:
        shares = np.maximum(counts, 1) / counts.max(initial=1)
        idf = np.where(counts > 0, 1 + np.log(1.5 / shares), 0)
        self.idf.copy_(torch.tensor(idf))
        self.gains.copy_(torch.tensor(_GAIN * idf * np.sqrt(np.minimum(_FREQUENT / shares, 1))))

    def start_from(self, x: Tensor, residuals: list[Residuals]) -> None:
        """Suit each word's rate to what it tells of each member's residuals in the rows `x`."""
        words = self._ids(x)[0].T.cpu().numpy()
        gains = np.array([word_gains(words, len(self.idf), own) for own in residuals])
        self.gains.mul_(self.gains.new_tensor(gains)[:, None])

    def _ids(self, x: Tensor) -> Tensor:
        return x.index_select(1, self.columns).long()

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return what to add to the first layer's sums, and to the outputs."""
        ids = self._ids(x)
        squares = self.idf.square().index_select(0, ids.flatten()).view(ids.shape)
        n_members, n_scores, _ = self.weight.shape
        places = ids.flatten(1)[:, None].expand(n_members, n_scores, -1)
        values = (self.weight * self.gains).gather(2, places)
        scores = torch.unflatten(values, 2, (ids.shape[1], -1)).sum(dim=2)
        scores = scores * squares.sum(dim=1, keepdim=True).add(_MIN_SQUARED_LENGTH).rsqrt()
        return matrix_product(self.to_hidden, scores), matrix_product(self.to_outputs, scores)


_MIN_CROSSED, _MAX_CROSSED = 5, 8
_N_BUCKETS, _MAX_ID = 1 << 15, 1 << 15


class Crosses(Words):
    """Feature crosses: each pair of a row's levels counts as a word, if it recurs in `fit`.

    A pair is hashed to a bucket, which knows the one pair that it is for.
    """

    pairs: Tensor
    owners: Tensor

    def __init__(self, n_members: int, columns: list[int], n_hidden: int, n_outputs: int) -> None:
        super().__init__(n_members, columns, np.zeros(_N_BUCKETS), n_hidden, n_outputs)
        pairs = list(combinations_with_replacement(range(len(columns)), 2))
        self.register_buffer("pairs", torch.tensor(pairs).T.contiguous())
        self.register_buffer("owners", torch.full((_N_BUCKETS,), -1))

    def _keys(self, x: Tensor) -> Tensor:
        levels = super()._ids(x)
        first, second = (levels.index_select(1, side) for side in self.pairs)
        numbers = (self.pairs[0] * _MAX_CROSSED + self.pairs[1])[:, None]
        return (numbers * _MAX_ID + first) * _MAX_ID + second

    @staticmethod
    def _buckets(keys: Tensor) -> Tensor:
        prime, n_buckets = (keys.new_full((), n) for n in (2**31 - 1, _N_BUCKETS - 1))
        return keys * 2_654_435 % prime % n_buckets + 1

    def start_from(self, x: Tensor, residuals: list[Residuals]) -> None:
        keys, counts = np.unique(self._keys(x).cpu().numpy(), return_counts=True)
        order = np.argsort(-counts, kind="stable")[: (counts > 1).sum()]
        buckets = self._buckets(torch.tensor(keys[order])).numpy()
        buckets, commonest = np.unique(buckets, return_index=True)
        self.owners[buckets] = self.owners.new_tensor(keys[order[commonest]])
        self._weigh(np.bincount(buckets, counts[order[commonest]], _N_BUCKETS))
        super().start_from(x, residuals)

    def _ids(self, x: Tensor) -> Tensor:
        buckets = self._buckets(keys := self._keys(x))
        return buckets * (self.owners.index_select(0, buckets.flatten()).view(keys.shape) == keys)


def word_layers(n_members: int, ids: list[Ids], n_hidden: int, n_outputs: int) -> list[Words]:
    """Return crosses if there are enough categories of many levels, and a layer for each text."""
    sizes, crossed = (n_hidden, n_outputs), [group.start for group in ids if group.may_cross]
    layers: list[Words] = []
    if len(crossed) >= _MIN_CROSSED:
        layers.append(Crosses(n_members, crossed[:_MAX_CROSSED], *sizes))
    return layers + [Words(n_members, [*x.columns], x.counts, *sizes) for x in ids if x.is_text]
