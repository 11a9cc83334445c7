"""The gradients of many fits at once: one fit's objective, under `torch.vmap`."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from skestim.core.step import Backward
from skestim.heads.forward import Forward
from skestim.heads.objective import Objective
from skestim.inputs.batch import Batch
from skestim.inputs.nested import Key, Tree
from skestim.model.model import Model
from skestim.replay.known import CannotCaptureError
from skestim.runtime.modes import all_keywords
from skestim.runtime.products import fast_products
from skestim.tensors import matrix_product


class _Forward(nn.Module):
    """The training method as a module, which is what `functional_call` takes."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.module, self._model = model.module, model

    def forward(self, batch: Batch) -> Forward:
        model = self._model
        return Forward(model, batch, model.bind(model.training_method, batch)())


@contextmanager
def _swapped_constants(heads: dict[Key, Any], constants: dict[Key, Any]) -> Iterator[None]:
    """Give the heads other constants for the length of the block."""
    before = {key: head.device_constants for key, head in heads.items()}
    try:
        for key, head in heads.items():
            head.device_constants = constants[key]
        yield
    finally:
        for key, head in heads.items():
            head.device_constants = before[key]


class StackedResults(NamedTuple):
    """What a pass gives, with the fits on axis 0. `written` has the buffers that it has changed."""

    losses: dict[Key, Tensor]
    weights: dict[Key, Tensor]
    outputs: dict[Key, Tensor]
    written: dict[Any, Tensor]
    gradients: tuple[Tensor, ...]


class StackedGradients:
    """Computes all fits' gradients. `tensors` are their `PausedFit.tensors`, stacked on axis 0.

    It changes none of them, so that a fit can repeat alone a step that has failed in the stack.
    """

    def __init__(
        self, model: Model, tensors: dict[Any, Tensor], trained: list[str], written: set[Any]
    ) -> None:
        # A copy, since the fit that owns the model validates and ends independently of the stack.
        self.model = copy.deepcopy(model)
        vars(self.model)["call"] = model.call
        for key, head in self.model.head.output_heads().items():
            original = model.head.output_heads()[key]  # It has these on the device already.
            head.prepared_loss, head.device_constants = (
                original.prepared_loss,
                original.device_constants,
            )
        self._forward, self._backward = _Forward(self.model), Backward(model.device, model.dtype)
        self._tensors, self._trained, self._written = tensors, trained, written
        self._work_per_row = model.work_per_row

    def __call__(self, inputs: Tree, start: int, end: int, size: int) -> StackedResults:
        """Run the fits from `start` to `end`, each on a batch of `size` rows."""
        tensors = {name: tensor[start:end].detach() for name, tensor in self._tensors.items()}
        written = {
            name: tensor.clone() for name, tensor in tensors.items() if name in self._written
        }
        trained = [tensors[name].requires_grad_() for name in self._trained]
        losses_of_all = torch.vmap(self._loss_of_one_fit, (0, 0, None), randomness="different")
        with fast_products((end - start) * size * self._work_per_row):
            values = list((tensors | written).values())
            totals, losses, weights, outputs = losses_of_all(values, inputs, size)
            self._backward(totals.sum())
        # Accumulating gives each gradient memory of its own, in the layout of its weight.
        gradients: Any = tuple([weight.grad for weight in trained])
        return StackedResults(losses, weights, outputs, written, gradients)

    def _loss_of_one_fit(self, values: list[Tensor], inputs: Tree, size: int) -> Tree:
        heads, module_tensors, means = self.model.head.output_heads(), {}, {}
        constants = {key: dict(head.device_constants) for key, head in heads.items()}
        for name, value in zip(self._tensors, values, strict=True):
            if isinstance(name, str):
                module_tensors[f"module.{name}"] = value
            elif name[0] == "mean weight":
                means[name[1]] = value
            else:
                constants[name[0]][name[1]] = value
        objective, batch = Objective(self.model, means), Batch(size, *inputs)
        with _swapped_constants(heads, constants):
            row_weights = objective.weigh(batch)
            objective.count(objective.tally([batch], [row_weights]))
            with StackedFunctions():
                forward = functional_call(self._forward, module_tensors, (batch,))
                total, losses = objective(forward, batch, row_weights, size)
        weight_sums = {key: weight for key, (_, weight) in losses.items() if weight is not None}
        by_output = {key: loss for key, (loss, _) in losses.items()}
        return total, by_output, weight_sums, forward.outputs


# On a CPU, rows that are shorter than this take kernels that are several times as slow.
_VECTOR = 16
_PLAIN_CROSS_ENTROPY = {
    **dict.fromkeys(["weight", "size_average", "reduce"]),
    **{"ignore_index": -100, "label_smoothing": 0.0},
}


class StackedFunctions(TorchFunctionMode):
    """Calls the functions below in place of torch's, which are wrong or slow under vmap."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _REPLACEMENTS.get(func, func)(*args, **all_keywords(func, kwargs))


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


_REPLACEMENTS: dict[Any, Any] = {
    F.embedding: _embedding,
    F.linear: _linear,
    F.cross_entropy: _cross_entropy,
}
