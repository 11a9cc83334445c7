"""Describe a kernel call by where its tensors lie in memory, so that it can be run again."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage


class Place(NamedTuple):
    """Where a tensor lies: its block, which is a storage's number on the tape, and its layout."""

    block: int
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def within(self, storage: UntypedStorage) -> Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        return tensor.set_(storage, self.offset, self.shape, self.strides)


class Scalar(NamedTuple):
    """A number that a GPU's kernel takes as a tensor on the CPU."""

    value: Any
    dtype: torch.dtype


class Kernel(NamedTuple):
    """One call of an operator, with a `Place` for each tensor."""

    operator: Any
    args: list[Any]
    kwargs: dict[str, Any]
    results: list[Place | None]
    in_place: bool

    def blocks(self) -> list[int]:
        return list(blocks_in([self.args, list(self.kwargs.values()), self.results]))


def layout_of(tensor: Tensor) -> tuple[torch.dtype, int, tuple[int, ...], tuple[int, ...]]:
    """Return the fields of a tensor's `Place`, without the block."""
    return tensor.dtype, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride()


def bound(value: Any, tensor_at: Callable[[Place], Tensor]) -> Any:
    """Put tensors back into a kernel's arguments."""
    if isinstance(value, Place):
        return tensor_at(value)
    if isinstance(value, Scalar):
        return torch.tensor(value.value, dtype=value.dtype, device="cpu")
    if isinstance(value, dict):
        return {name: bound(item, tensor_at) for name, item in value.items()}
    return [bound(item, tensor_at) for item in value] if isinstance(value, list) else value


def blocks_in(value: Any) -> Iterator[int]:
    """Yield the blocks of the places among a kernel's arguments."""
    if isinstance(value, Place):
        yield value.block
    elif isinstance(value, list):
        for item in value:
            yield from blocks_in(item)
