"""Layers with weights for each member of an ensemble, on (members or 1, features, rows)."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from skestim.inputs.schema import Ids
from skestim.tensors import matrix_product

_BINS_PER_VALUE = 8
# A level counts half when it has this many rows, unless the targets show better.
USUAL_SHRINKAGE = 10


class MemberLinear(nn.Module):
    """A linear layer for each member."""

    def __init__(self, n_members: int, n_in: int, n_out: int, gain: float = 1.0) -> None:
        super().__init__()
        bound = gain * n_in**-0.5
        self.weight = nn.Parameter(torch.empty(n_members, n_out, n_in).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(n_members, n_out, 1).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        return matrix_product(self.weight, x, self.bias)


class PiecewiseLinear(nn.Module):
    """For each member and chosen column, `dim` functions that start at zero.

    Each is a weighted sum of ramps, and each ramp rises from -1 to 1 between two knots. Under
    Adam, `gain` acts as a factor on the learning rate.
    """

    columns: Tensor
    slopes: Tensor
    shifts: Tensor

    def __init__(
        self, n_members: int, columns: list[int], knots: list[np.ndarray], dim: int, gain: float
    ) -> None:
        super().__init__()
        edges, self.gain = np.array(knots), gain
        n_bins = min(_BINS_PER_VALUE * dim, edges.shape[1] - 1)
        chosen = np.linspace(0, edges.shape[1] - 1, n_bins + 1).round().astype(int)
        edges = edges.take(chosen, axis=1)  # In C order, which the ramps then have too.
        spans = np.diff(edges)
        # Between repeated knots there is no ramp.
        slopes = np.divide(2, spans, out=np.zeros_like(spans), where=spans > 1e-6)
        shifts = -slopes * (edges[:, :-1] + spans / 2)
        dtype = torch.get_default_dtype()
        self.register_buffer("columns", torch.tensor(columns))
        self.register_buffer("slopes", torch.tensor(slopes[..., None], dtype=dtype))
        self.register_buffer("shifts", torch.tensor(shifts[..., None], dtype=dtype))
        self.weight = nn.Parameter(torch.zeros(n_members, len(columns), dim, n_bins))

    @staticmethod
    def of(
        n_members: int, knots: dict[int, np.ndarray], dim: int, gain: float
    ) -> "PiecewiseLinear | None":
        """Return the functions of the columns that have `knots`, if there are to be any."""
        if not knots or not dim:
            return None
        return PiecewiseLinear(n_members, list(knots), list(knots.values()), dim, gain)

    def forward(self, x: Tensor) -> Tensor:
        numbers = x.index_select(1, self.columns).unsqueeze(2)
        # One `addcmul` would take three times as long: it is not vectorised for such shapes.
        ramps = F.hardtanh_((numbers * self.slopes).add_(self.shifts))
        weight = self._heights()
        if len(ramps) == len(weight):
            return matrix_product(weight, ramps).flatten(1, 2)
        n_members, _, dim, _ = weight.shape
        by_column = matrix_product(weight.transpose(0, 1).flatten(1, 2), ramps[0])
        return torch.unflatten(by_column, 1, (n_members, dim)).transpose(0, 1).flatten(1, 2)

    def _heights(self) -> Tensor:
        return self.weight * self.gain


class IdEmbedding(nn.Module):
    """For each member and each group of `Ids`, the sum of `dim` learnt values for each id.

    The values start at zero, and are multiplied by `gains`. So those of rare ids stay small.
    """

    columns: Tensor
    offsets: Tensor
    groups: Tensor
    gains: Tensor

    def __init__(self, n_members: int, ids: list[Ids], dim: int) -> None:
        super().__init__()
        group_of = [index for index, group in enumerate(ids) for _ in group.columns]
        starts = np.cumsum([0, *(len(group.counts) for group in ids)])
        dtype = torch.get_default_dtype()
        self.register_buffer("columns", torch.tensor([c for group in ids for c in group.columns]))
        self.register_buffer("offsets", torch.tensor(starts[group_of, None]))
        self.register_buffer("groups", torch.eye(len(ids))[:, group_of].contiguous())
        self.register_buffer("gains", torch.zeros(n_members, 1, starts[-1], dtype=dtype))
        self.weight = nn.Parameter(torch.zeros(n_members, dim, starts[-1]))
        # Without evidence, a number's exact value is taken to tell nothing.
        usual = [np.inf if group.is_ordered else USUAL_SHRINKAGE for group in ids]
        self.shrink(ids, np.tile(usual, (n_members, 1)))

    def shrink(self, ids: list[Ids], halves: np.ndarray) -> None:
        """Set the gains. `halves` has, by member and group, the rows at which an id counts half."""
        gains = [
            group.counts / (group.counts + half[:, None])
            for group, half in zip(ids, halves.T, strict=True)
        ]
        self.gains.copy_(torch.tensor(0.5 * np.hstack(gains)[:, None]))

    def forward(self, x: Tensor) -> Tensor:
        ids = x.index_select(1, self.columns).long() + self.offsets
        n_members, dim, _ = self.weight.shape
        places = ids.flatten(1)[:, None].expand(n_members, dim, -1)
        values = self.weight.gather(2, places) * self.gains.gather(2, places[:, :1])
        by_column = torch.unflatten(values, 2, (len(self.columns), -1))
        return matrix_product(self.groups, by_column).flatten(1, 2)
