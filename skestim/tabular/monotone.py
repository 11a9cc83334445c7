"""The default network for tables, with outputs that only rise or only fall with some columns.

From a constrained column to an output, every step keeps order: a product with a positive number,
a sum, or a clamp. Rounding keeps order too, so this holds for any weights and any row.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from skestim.inputs.nested import Tree, leaves
from skestim.inputs.schema import CLIP, Ids
from skestim.tabular.members import PiecewiseLinear
from skestim.tabular.network import TabularNet
from skestim.tabular.shrinkage import Sample
from skestim.tabular.trend import Trend
from skestim.tensors import matrix_product

# Under Adam, this acts as a factor on the learning rate.
_GAIN = 8.0
# How much the logarithms of the first weights vary. Hidden units must differ from the start, in
# which inputs they follow. Ramps and the linear path start smooth.
_WIDE_SPREAD, _NARROW_SPREAD = 2.0, 0.5


def _positive(weight: Tensor) -> Tensor:
    return F.softplus(weight * _GAIN)


def _initial_weight(shape: Sequence[int], total: float, spread: float) -> nn.Parameter:
    """Draw a weight. Its `_positive` has a median of about `total` over the last axis's size."""
    return nn.Parameter(torch.empty(*shape).normal_(math.log(total / shape[-1]), spread) / _GAIN)


def _saturated(x: Tensor) -> Tensor:
    """An S that is convex and then concave. `tanh` would not keep order in its last digit."""
    return torch.add(x.clamp(-2, 2), x.clamp(-0.6, 0.6), alpha=2) * 0.3


class PositiveLinear(nn.Module):
    """For each member, a linear layer with positive weights and no bias."""

    def __init__(
        self, n_members: int, n_in: int, n_out: int, total: float, spread: float = _WIDE_SPREAD
    ) -> None:
        super().__init__()
        self.weight = _initial_weight((n_members, n_out, n_in), total, spread)

    def forward(self, x: Tensor) -> Tensor:
        return matrix_product(_positive(self.weight), x)


class RisingRamps(PiecewiseLinear):
    """Piecewise-linear functions that never fall."""

    def __init__(self, n_members: int, knots: dict[int, np.ndarray], dim: int) -> None:
        super().__init__(n_members, list(knots), list(knots.values()), dim, gain=1)
        self.weight = _initial_weight(self.weight.shape, total=0.3, spread=_NARROW_SPREAD)

    def _heights(self) -> Tensor:
        return _positive(self.weight)


class MonotoneTrend(Trend):
    """A `Trend` whose slopes do not depend on the constrained columns, which would undo the order.

    The slope of a constrained column is taken with all other columns at their medians, and that
    of the free columns with the constrained ones at theirs.
    """

    free: Tensor
    columns: Tensor

    def __init__(self, knots: dict[int, np.ndarray], signs: Sequence[int | None]) -> None:
        super().__init__(len(signs), knots)
        self.register_buffer("free", _free(signs), persistent=False)
        self.register_buffer("columns", _constrained(signs), persistent=False)

    def _continued(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        n_rows, n_columns = x.shape
        # For each constrained column, a row in which it alone is out of range.
        ends = (self.columns[:, None] == torch.arange(n_columns, device=x.device)).to(x) * CLIP
        probes, distance = self._probes(torch.cat([x * self.free, ends, -ends]))
        outputs = function(torch.cat([x.clamp(self.low, self.high), probes]))
        _, rise = self._edge_and_rise(outputs[n_rows:])
        stretches = self._stretches(self._excess(x)).index_select(1, self.columns)
        beyond = torch.cat([stretches, -stretches], dim=1).clamp(min=0) @ rise[n_rows:]
        return torch.addcmul(outputs[:n_rows], rise[:n_rows], distance[:n_rows]) + beyond


class MonotoneNet(TabularNet):
    """The network that an estimator with ``monotonic_cst`` builds in place of `TabularNet`.

    A `TabularNet` reads the free columns. Besides a term of each output, it gives the biases of a
    small network with positive weights that reads the constrained columns, and a positive factor
    for each unit of that. So the free columns can shift, bend and multiply the effect of the
    constrained ones, and cannot reverse it.

    Parameters
    ----------
    signs : sequence of {-1, 0, 1, None}
        For each column. The network does not get those with `None`.
    of_classes : sequence of {-1, 0, 1}
        For each output, 0 unless it holds the logits of classes. With 1 the second of them rises,
        and with -1 the first.
    """

    recipe = replace(
        TabularNet.recipe,
        without_decay=(*TabularNet.recipe.without_decay, "ramps.*", "rising.*", "linear.*"),
    )
    column_signs: Tensor
    free: Tensor
    constrained: Tensor
    input_signs: Tensor
    output_signs: Tensor

    def __init__(
        self,
        n_features: Tree,
        n_outputs: Tree,
        *,
        signs: Sequence[int | None],
        of_classes: Sequence[int],
        n_members: int = 8,
        schema: Any = None,
        **others: Any,
    ) -> None:
        self.signs = tuple(signs)
        super().__init__(n_features, n_outputs, n_members=n_members, schema=schema, **others)
        self._add_signs("output_signs", _output_signs(leaves(n_outputs), of_classes))

    def _build(
        self, widths: list[int], knots: dict[int, np.ndarray], ids: list[Ids], dim: int
    ) -> None:
        signs, n_members, (*widths, n_outputs) = self.signs, self.n_members, widths
        constrained, width = _constrained(signs), max(widths[-1] // 3, 4)
        embedded = {column: knots[column] for column in knots if signs[column] and dim}
        inputs = [*np.repeat(list(embedded), dim), *constrained.tolist()]
        # The free columns give terms, two layers' biases, and factors for the units and the ramps.
        self._sizes = (n_outputs, width, width, 2 * width + dim * len(embedded))
        free_knots = {column: knots[column] for column in knots if signs[column] == 0}
        super()._build([*widths, sum(self._sizes)], free_knots, ids, dim)
        with torch.no_grad():
            self.output.bias[:, n_outputs : n_outputs + 2 * width].uniform_(-1, 1)
        self.ramps = RisingRamps(n_members, embedded, dim) if embedded else None
        self.rising = nn.ModuleList(
            [
                PositiveLinear(n_members, len(inputs), width, total=3),
                PositiveLinear(n_members, width, width, total=1),
                PositiveLinear(n_members, self._sizes[-1], n_outputs, total=0.1),
            ]
        )
        self.linear = PositiveLinear(n_members, len(constrained), n_outputs, 0.5, _NARROW_SPREAD)
        self.trend = MonotoneTrend(knots, signs) if knots else None
        # The state dict shows which constraints its weights are for, and cannot change them.
        self.register_buffer("column_signs", torch.tensor([sign or 0 for sign in signs]))
        self.register_buffer("free", _free(signs)[:, None], persistent=False)
        self.register_buffer("constrained", constrained, persistent=False)
        self._add_signs("input_signs", [signs[column] for column in inputs])

    @property
    def n_predicted(self) -> int:
        return self._sizes[0]

    @property
    def embedding_dim(self) -> int:
        ramps = self.ramps or self.embedding
        return 0 if ramps is None else ramps.weight.shape[2]

    def _add_signs(self, name: str, signs: Sequence[Any]) -> None:
        self.register_buffer(name, self.skip.new_tensor(signs)[:, None], persistent=False)

    def start_from(self, sample: Sample, baseline: np.ndarray, rng: np.random.Generator) -> None:
        others = self.output.bias.detach()[:, self._sizes[0] :, 0].cpu().numpy()
        super().start_from(sample, np.hstack([baseline, others]), rng)

    def set_floors(self, floors: np.ndarray) -> None:
        if len(floors) == self._sizes[0]:
            self.register_buffer("floors", self.skip.new_tensor(floors), persistent=False)

    def _outputs(self, x: Tensor) -> Tensor:
        x = x.contiguous()
        terms, *biases, factors = super()._outputs(x * self.free).split(self._sizes, dim=1)
        plain = x.index_select(1, self.constrained).expand(self.n_members, -1, -1)
        inputs = plain if self.ramps is None else torch.cat([self.ramps(x), plain], dim=1)
        inputs = inputs * self.input_signs
        ramps, plain = inputs.split([inputs.shape[1] - plain.shape[1], plain.shape[1]], dim=1)
        first, second, last = self.rising
        hidden = _saturated(first(inputs) + biases[0])
        units = torch.cat([_saturated(second(hidden) + biases[1]), hidden, ramps], dim=1)
        rise = last(units * (factors.sigmoid() * 2)) + self.linear(plain)
        return terms + rise * self.output_signs  # type: ignore[no-any-return]


def _free(signs: Sequence[int | None]) -> Tensor:
    return torch.tensor([float(sign == 0) for sign in signs])


def _constrained(signs: Sequence[int | None]) -> Tensor:
    return torch.tensor([column for column, sign in enumerate(signs) if sign])


def _output_signs(sizes: list[int], of_classes: Sequence[int]) -> list[int]:
    signs = []
    for size, direction in zip(sizes, of_classes, strict=True):
        if direction and size > 2:
            raise ValueError(
                f"monotonic_cst needs two classes, and y has {size}: their probabilities cannot "
                f"all rise. Fit one class against the rest, or a regressor if they are ordered."
            )
        signs += [-direction, +direction] if direction and size == 2 else [direction or 1] * size
    return signs
