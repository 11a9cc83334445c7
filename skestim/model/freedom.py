"""Prove from the autograd graph that training can scale or shift an output at will.

Only operations that are known to keep that freedom are followed. Any other ends the proof.
"""

from collections.abc import Collection
from enum import IntEnum
from functools import cache
from typing import Any

from torch import Tensor


class Freedom(IntEnum):
    """What other weights could do to an output, and so what may be done to its target."""

    NONE = 0
    SCALE = 1
    """They could multiply it by any positive number."""
    AFFINE = 2
    """They could also add any number."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These move, pick or average the values of their first argument.
_KEEP_ALL = _names(
    "Alias Clone ToCopy View UnsafeView ReshapeAlias Squeeze Unsqueeze Expand Repeat T Transpose "
    "Permute Flip Select Slice Split SplitWithSizes Unbind Index IndexSelect Gather Embedding "
    "EmbeddingBag Neg Mean Sum Max Min Amax Amin Sort AdaptiveAvgPool2D AvgPool2D "
    "MaxPool2DWithIndices UpsampleNearest1D UpsampleNearest2D UpsampleNearest3D UpsampleLinear1D "
    "UpsampleBilinear2D UpsampleBicubic2D UpsampleTrilinear3D"
)
# These keep the range of their result when it is multiplied, but not when it is shifted.
_KEEP_SCALE = _names("Relu LeakyRelu Abs Softplus Pow Cumsum")
_PRODUCTS = _names("Mul Mm Bmm Mv Dot WeightNormInterface")
_BIAS_FIRST = _names("Addmm Baddbmm Addmv")
_BIAS_LAST = _names(
    "Linear Convolution NativeLayerNorm NativeGroupNorm NativeBatchNorm CudnnBatchNorm"
)


def freedom_of(output: Tensor, trained: Collection[Tensor]) -> Freedom:
    """Return what training the leaves in `trained` can provably do to `output`."""
    trained_ids = set(map(id, trained))

    @cache
    def of(node: Any) -> Freedom:
        if node is None:  # An input or a constant.
            return Freedom.NONE
        if hasattr(node, "variable"):
            return Freedom.AFFINE if id(node.variable) in trained_ids else Freedom.NONE
        name, args = node.name().partition("Backward")[0], [n for n, _ in node.next_functions]
        if name in _KEEP_ALL:
            return of(args[0])
        if name in _KEEP_SCALE or (name == "Div" and not any(args[1:])):
            return product(args[0])
        if name == "Exp":
            return Freedom.SCALE if of(args[0]) == Freedom.AFFINE else Freedom.NONE
        if name in ("Cat", "Stack"):
            return min(map(of, args))
        if name in ("Add", "Sub") and len(args) == 2:
            return _sum(of(args[0]), of(args[1]))
        if name in _PRODUCTS:
            return product(*args)
        if name in _BIAS_FIRST:
            return _sum(of(args[0]), product(*args[1:]))
        if name in _BIAS_LAST:
            return product(args[1]) if args[2] is None else _sum(of(args[2]), product(args[1]))
        return Freedom.NONE

    def product(*factors: Any) -> Freedom:
        return Freedom.SCALE if any(map(of, reversed(factors))) else Freedom.NONE

    try:
        return of(output.grad_fn)
    except RecursionError:
        return Freedom.NONE


def _sum(first: Freedom, second: Freedom) -> Freedom:
    return max(first, second) if first and second else Freedom.NONE
