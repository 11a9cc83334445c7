"""The level of the outputs over the years, apart from their season."""

import numpy as np
import torch
from torch import Tensor, nn

from skestim.inputs.schema import Dates, clipped, unclipped
from skestim.tensors import matrix_product

_N_RAMPS = 32
# Under Adam, this acts as a factor on the learning rate. It is reached at three years of data:
# with less, the few months that come twice cannot show much more than a straight line.
_GAIN, _FULL_YEARS = 0.2, 3


class Drift(nn.Module):
    """Three kinds of piecewise-linear function of time: a level, a factor and a column's effect.

    The layers of the network see the season, and time only as a straight line. If they saw it in
    detail, they could take a season for a trend, or a change of level for a season. The functions
    here cannot do that, since what the season's waves explain of each ramp is taken out of it.
    """

    columns: Tensor
    knots: Tensor
    seasons: Tensor
    others: Tensor

    def __init__(
        self, n_members: int, n_outputs: int, dates: Dates, knots: np.ndarray, plain: np.ndarray
    ) -> None:
        super().__init__()
        self.gain = _GAIN * min((dates.years - 1) / (_FULL_YEARS - 1), 1)
        columns, dtype = [dates.time, *dates.waves], torch.get_default_dtype()
        self.register_buffer("columns", torch.tensor(columns))
        self.register_buffer("knots", torch.tensor(_spread(knots[0], knots[-1]), dtype=dtype))
        # By ramp, its regression on the waves and on a constant.
        self.register_buffer("seasons", torch.zeros(_N_RAMPS, len(columns)))
        self.register_buffer("others", torch.tensor(~np.isin(plain, columns), dtype=dtype))
        self.weight = nn.Parameter(torch.zeros(n_members, n_outputs + 2, _N_RAMPS))
        self.slopes = nn.Parameter(torch.zeros(n_members, n_outputs + 2, 1))
        self.mix = nn.Parameter(0.1 * torch.randn(n_members, 1, len(plain)))

    def start_from(self, features: np.ndarray) -> None:
        """Find what the season explains of each ramp in these rows."""
        x = torch.tensor(features[:, self.columns.tolist()].T, dtype=torch.float64)
        waves = torch.cat([x[1:], torch.ones_like(x[:1])])
        ramps = self._ramps(x[:1], self.knots.cpu().double())
        gram = waves @ waves.T + 1e-3 * torch.eye(len(waves))
        self.seasons.copy_(torch.linalg.solve(gram, waves @ ramps.T).T)

    def widen(self, low: float, high: float) -> None:
        """Spread the knots over a longer time. The functions keep their course."""
        old = self.knots.cpu().double()
        if low >= old[0] and high <= old[-1]:
            return
        new = torch.tensor(_spread(min(low, old[0].item()), max(high, old[-1].item())))
        heights = self._ramps(new.T, old)  # Of each old ramp at each new knot.
        shares = heights.diff(dim=1)
        self.weight.copy_(self.weight @ shares.to(self.weight))
        # A new ramp is, as far as the season goes, the mean of the old ones that it covers.
        covered = shares / shares.sum(dim=0).clamp(min=1)
        self.seasons.copy_(covered.T.to(self.seasons) @ self.seasons)
        self.knots.copy_(new)

    @staticmethod
    def _ramps(time: Tensor, knots: Tensor) -> Tensor:
        return ((time - knots[:-1]) / (knots[1:] - knots[:-1]).clamp(min=1e-6)).clamp(0, 1)

    def forward(self, x: Tensor, plain: Tensor, outputs: Tensor) -> Tensor:
        """Change `outputs`. All three are (members or 1, columns, rows)."""
        time, waves = x.index_select(1, self.columns).split([1, len(self.columns) - 1], dim=1)
        seasons = self.seasons[:, :-1] @ waves + self.seasons[:, -1:]
        ramps = (self._ramps(time, self.knots) - seasons).expand(len(self.weight), -1, -1)
        functions = matrix_product(self.weight * self.gain, ramps, self.slopes * time)
        factor, effect, levels = functions.split([1, 1, outputs.shape[1]], dim=1)
        column = matrix_product(self.mix * self.others, plain)
        return outputs * (1 + 0.5 * factor) + levels + effect * column  # type: ignore[no-any-return]


def _spread(low: float, high: float) -> np.ndarray:
    """Return a column of knots that are evenly spaced in time."""
    first, last = unclipped(np.array([low, high]))
    return clipped(np.linspace(first, last, _N_RAMPS + 1))[:, None]
