"""What metrics remember. Each kind of state knows how to merge, so no metric has to."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from skestim.metrics.values import Coded, Values, tensor_of


@dataclass(frozen=True)
class State:
    """A summary of some rows."""

    def merged(self, other: Self) -> Self:
        """Return the summary of both. `other` is left as it is."""
        raise NotImplementedError

    @property
    def device(self) -> torch.device:
        return next(v.device for v in vars(self).values() if isinstance(v, Tensor | State))

    def to(self, device: torch.device) -> Self:
        moved = {k: v.to(device) for k, v in vars(self).items() if isinstance(v, Tensor | State)}
        return replace(self, **moved)


def _per_value(weights: Tensor, values: Tensor) -> Tensor:
    """Return a weight for each value, from weights for each value or for each row."""
    return weights if weights.ndim == values.ndim else weights[:, None].expand_as(values)


def _check_same_width(first: Tensor, second: Tensor) -> None:
    if first.shape != second.shape:
        raise ValueError(
            f"The number of columns changed between batches, from {first.numel()} to "
            f"{second.numel()}."
        )


@dataclass(frozen=True)
class Mean(State):
    """A weighted mean, by column."""

    weight: Tensor
    value: Tensor

    @classmethod
    def of(cls, values: Tensor, weights: Tensor) -> Self:
        # Scaling by a power of two and dividing last keeps a ratio of counts exact.
        weights = _per_value(weights, values)
        largest = weights.amax(dim=0)
        relative = weights / torch.where(largest > 0, largest, 1).log2().floor().exp2()
        mean = (values * relative).sum(dim=0) / relative.sum(dim=0).clamp(min=0.5)
        return cls(weights.sum(dim=0), mean)

    def merged(self, other: Self) -> Self:
        _check_same_width(self.value, other.value)
        return self.of(
            torch.stack([self.value, other.value]), torch.stack([self.weight, other.weight])
        )


class RootMeanSquare(Mean):
    """The root of a weighted mean of squares, by column. No square overflows or underflows."""

    @classmethod
    def of(cls, values: Tensor, weights: Tensor) -> Self:
        weights = _per_value(weights, values)
        total = weights.sum(dim=0)
        weighted = values * (weights / torch.where(total > 0, total, 1)).sqrt()
        scale = weighted.abs().amax(dim=0)
        scaled = weighted / torch.where(scale > 0, scale, 1)
        return cls(total, scale * scaled.square().sum(dim=0).sqrt())


@dataclass(frozen=True)
class Spread(State):
    """A weighted standard deviation, by column.

    The mean is kept as an offset from `pivot`, one of the values. A large mean then costs no
    precision, and a constant column has a spread of exactly zero.
    """

    pivot: Tensor
    offset: Mean
    deviation: RootMeanSquare

    @classmethod
    def of(cls, values: Tensor, weights: Tensor) -> Self:
        pivot = values.gather(0, _per_value(weights, values).argmax(dim=0, keepdim=True))[0]
        offset = Mean.of(values - pivot, weights)
        return cls(pivot, offset, RootMeanSquare.of(values - pivot - offset.value, weights))

    def merged(self, other: Self) -> Self:
        within = self.deviation.merged(other.deviation)
        weights = torch.stack([self.offset.weight, other.offset.weight])
        pivot = torch.where(weights[0] >= weights[1], self.pivot, other.pivot)
        means = torch.stack([part.pivot - pivot + part.offset.value for part in (self, other)])
        offset = Mean.of(means, weights)
        between = RootMeanSquare.of(means - offset.value, weights)
        return type(self)(
            pivot, offset, RootMeanSquare(within.weight, within.value.hypot(between.value))
        )


@dataclass(frozen=True)
class Pair(State):
    """Two states of the same rows."""

    first: Any
    second: Any

    def merged(self, other: Self) -> Self:
        return type(self)(self.first.merged(other.first), self.second.merged(other.second))


@dataclass(frozen=True)
class Sums(State):
    """Named sums over rows, which is what a user's own metric keeps."""

    sums: dict[str, Tensor]

    @property
    def device(self) -> torch.device:
        return next(iter(self.sums.values())).device

    def merged(self, other: Self) -> Self:
        return type(self)({name: total + other.sums[name] for name, total in self.sums.items()})

    def to(self, device: torch.device) -> Self:
        return type(self)({name: total.to(device) for name, total in self.sums.items()})


@dataclass(frozen=True)
class SumsByKey(State):
    """A row of sums for each key, such as a class. Keys may first appear in any batch."""

    keys: Sequence[Any]
    sums: Tensor

    @classmethod
    def of(cls, keys: Sequence[Any], codes: Tensor, values: Tensor) -> Self:
        sums = values.new_zeros((len(keys), values.shape[1]), dtype=torch.float64)
        return cls(keys, sums.index_add_(0, codes, values.double()))

    def merged(self, other: Self) -> Self:
        _check_same_width(self.sums[0], other.sums[0])
        if self.keys is other.keys or self.keys == other.keys:
            return type(self)(self.keys, self.sums + other.sums)
        keys = [*self.keys, *other.keys]
        position = {key: index for index, key in enumerate(dict.fromkeys(keys))}
        codes = torch.tensor([position[key] for key in keys], device=self.sums.device)
        return self.of(list(position), codes, torch.cat([self.sums, other.sums]))


@dataclass(frozen=True)
class Rows(State):
    """The rows themselves, for metrics that no smaller summary gives exactly."""

    blocks: list[tuple[Values, Values, Tensor | None]]

    @property
    def device(self) -> torch.device:
        return tensor_of(self.blocks[0][0]).device

    def merged(self, other: Self) -> Self:
        self.blocks.extend(other.blocks)
        return self

    def to(self, device: torch.device) -> Self:
        def moved(values: Any) -> Any:
            # Always a copy: the caller may write to the same tensor again.
            if isinstance(values, Coded):
                return values._replace(codes=moved(values.codes))
            return None if values is None else values.to(device, copy=True)

        return type(self)([(moved(y), moved(p), moved(w)) for y, p, w in self.blocks])
