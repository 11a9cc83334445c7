"""Forms of torch's functions for use under vmap, where torch's own are wrong or slow."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from skestim.replay.rules import CannotCaptureError
from skestim.runtime.modes import all_keywords
from skestim.tensors import matrix_product

# On a CPU, rows that are shorter than this take kernels that are several times as slow.
_VECTOR = 16
_PLAIN_CROSS_ENTROPY = {
    **dict.fromkeys(["weight", "size_average", "reduce"]),
    **{"ignore_index": -100, "label_smoothing": 0.0},
}


class StackedFunctions(TorchFunctionMode):
    """Calls the functions below in place of torch's."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _FORMS.get(func, func)(*args, **all_keywords(func, kwargs))


def _embedding(
    ids: Tensor, table: Tensor, padding_idx: int | None = None, **options: Any
) -> Tensor:
    """Vmap joins the fits' tables, and mishandles their ids."""
    if options.get("max_norm") is not None or options.get("scale_grad_by_freq"):
        raise CannotCaptureError("its embedding has max_norm or scale_grad_by_freq")
    # An id out of range would read another fit's rows. It must fail, as it does without a stack.
    is_valid = (ids >= 0) & (ids < len(table))
    rows = F.embedding(ids.where(is_valid, torch.iinfo(ids.dtype).max // 2), table)
    if padding_idx is None:
        return rows
    return torch.where((ids == padding_idx % len(table))[..., None], rows.detach(), rows)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if input.ndim < 2 or weight.ndim != 2:
        return F.linear(input, weight, bias)
    if input.is_cpu and input.ndim == 2 and (width := len(weight)) < _VECTOR:
        product = (input @ F.pad(weight.T, (0, _VECTOR - width)))[:, :width]
    else:  # Vmap makes a batched product of it.
        product = matrix_product(input, weight.T)
    return product if bias is None else product + bias


def _cross_entropy(
    input: Tensor, target: Tensor, reduction: str = "mean", **options: Any
) -> Tensor:
    is_plain = all(
        options[name] is value or (value is not None and options[name] == value)
        for name, value in _PLAIN_CROSS_ENTROPY.items()
    )
    has_classes = input.ndim == 2 and target.shape == input.shape[:1] and target.dtype == torch.long
    if not (is_plain and has_classes and input.is_cpu and input.shape[1] < _VECTOR):
        return F.cross_entropy(input, target, reduction=reduction, **options)
    # A target that is to be ignored fails here, and the fits then go on alone.
    losses = -input.T.log_softmax(dim=0).gather(0, target[None])[0]
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()


_FORMS: dict[Any, Any] = {
    F.embedding: _embedding,
    F.linear: _linear,
    F.cross_entropy: _cross_entropy,
}
