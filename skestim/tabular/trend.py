"""Carry a network's trend on beyond the range of its training rows."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from skestim.inputs.schema import CLIP
from skestim.tables.scaling import blurred

# In ranges of a column: each of the two stretches that show the trend, and how far it is followed.
_STRETCH, _REACH = 0.25, 2.0


def _unclipped(x: Tensor) -> Tensor:
    x = x.clamp(-CLIP, CLIP)
    return x * (1 - (x / CLIP).square()).clamp(min=1e-6).rsqrt()


def _clipped(x: Tensor) -> Tensor:
    return x * (1 + (x / CLIP).square()).rsqrt()


class Trend(nn.Module):
    """Continues a function in a straight line from the edge of the range of its numbers.

    A row outside is moved to the edge, and then two stretches further in. The line has the
    lesser of the slopes on those stretches, and is level if they disagree. So a function that
    flattens out or turns is not carried on. This takes no part in training.
    """

    low: Tensor
    high: Tensor

    def __init__(self, n_columns: int, knots: dict[int, np.ndarray]) -> None:
        super().__init__()
        largest = torch.finfo(torch.float32).max
        edges = np.tile([-largest, largest], (n_columns, 1))
        for column, quantiles in knots.items():
            if quantiles[-1] > quantiles[0]:
                edges[column] = quantiles[[0, -1]]
        for name, edge in zip(("low", "high"), edges.T, strict=True):
            self.register_buffer(name, torch.tensor(edge, dtype=torch.get_default_dtype()))

    def probe_by_years(self, years: dict[int, float]) -> None:
        """Make the stretches of dates with these spans a year long, if two such fit their range."""
        stretches = torch.full_like(self.low, _STRETCH)
        for column, span in years.items():
            stretches[column] = min(max(1 / span, _STRETCH), 0.5)
        self.register_buffer("stretches", stretches)

    def widen(self, x: Tensor) -> None:
        """Take more training rows into the range."""
        extremes = torch.stack([x.amin(dim=0), x.amax(dim=0)]).double().numpy()
        low, high = self.low.new_tensor(extremes)
        lower, higher = self.low.new_tensor(blurred(extremes))
        self.low.copy_(torch.where(low < self.low, lower, self.low))
        self.high.copy_(torch.where(high > self.high, higher, self.high))

    def forward(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Apply `function`, which takes and returns a matrix with a row for each row of `x`."""
        # Looking at values is free on a CPU, but would stall a GPU, and cannot be exported.
        if x.device.type != "cpu" or torch.compiler.is_compiling():
            return self._continued(function, x)
        edge = x.clamp(self.low, self.high)
        if torch.equal(edge, x):
            return function(x)
        # A continued row costs three, so those are picked out unless they are the most.
        outside = (edge != x).any(dim=1)
        if 2 * outside.sum() > len(x):
            return self._continued(function, x)
        return function(edge).index_put((outside,), self._continued(function, x[outside]))

    def _continued(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        probes, distance = self._probes(x)
        return torch.addcmul(*self._edge_and_rise(function(probes)), distance)

    def _probes(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the rows at the edge and one and two stretches in, and how many they are out."""
        edge, excess = x.clamp(self.low, self.high), self._excess(x)
        distance = self._stretches(excess.abs()).amax(dim=1, keepdim=True)
        start, step = _unclipped(edge), excess / distance.clamp(min=1e-9)
        inside = [torch.where(edge != x, _clipped(start - n * step), x) for n in (1, 2)]
        return torch.cat([edge, *inside]), distance

    @staticmethod
    def _edge_and_rise(outputs: Tensor) -> tuple[Tensor, Tensor]:
        """From the outputs for `_probes`, return those at the edge, and their rise in a stretch."""
        at_edge, near, far = outputs.unflatten(0, (3, -1)).unbind()
        outer, inner = at_edge - near, near - far
        rise = torch.minimum(outer, inner).clamp(min=0) + torch.maximum(outer, inner).clamp(max=0)
        return at_edge, rise

    def _excess(self, x: Tensor) -> Tensor:
        """Return how far each value is beyond the range, without the encoder's clipping."""
        edge, limit = x.clamp(self.low, self.high), _REACH * self._span()
        excess = torch.where(edge != x, _unclipped(x) - _unclipped(edge), 0)
        # Each column has its own limit, so that a wild one leaves the others their trends.
        return excess.clamp(-limit, limit)

    def _stretches(self, excess: Tensor) -> Tensor:
        return excess / self._span().clamp(min=1e-6) / getattr(self, "stretches", _STRETCH)

    def _span(self) -> Tensor:
        return _unclipped(self.high) - _unclipped(self.low)
