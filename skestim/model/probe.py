"""Try a new module on a few rows before training, without leaving a trace in it."""

import sys
from contextlib import nullcontext, suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call

from skestim.heads import Classification
from skestim.heads.outputs import with_row_axis
from skestim.inputs.batch import Batch
from skestim.inputs.examples import Examples
from skestim.inputs.gathering import Gatherer
from skestim.inputs.nested import Key, leaves, map_leaves
from skestim.model.calling import Call
from skestim.model.ids import with_checked_ids
from skestim.model.model import Model
from skestim.model.modules import copy_module
from skestim.runtime.modes import differentiable_rnns

_MAX_ROWS = 64
# Large rows go two at a time, since the user's own batches may be no larger.
_BATCH_VALUES = 1 << 14


class Probe:
    """Calls a copy of the model's module in evaluation mode. The caller forks the generators.

    Nothing is copied or gathered until it is needed.
    """

    def __init__(self, model: Model, examples: Examples) -> None:
        self.model, self._examples = model, examples
        # These are known to end in a linear layer, with its outputs on the last axis.
        self.is_built_in = type(model.module).__module__.startswith("skestim.")

    @cached_property
    def batches(self) -> list[Batch]:
        """Labelled rows from all over the training data."""
        gatherer = Gatherer(self._examples, self.model.format())
        if gatherer.is_collated:
            return [gatherer.gather(gatherer.rows)]
        rows = np.atleast_2d(gatherer.rows)[0]
        steps = 1 if gatherer.lengths is None else gatherer.lengths.max()
        row_size = steps * sum(part.row_size for part in leaves(gatherer.features))
        size = max(_BATCH_VALUES // max(row_size, 1), 2)
        rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), _MAX_ROWS, 8 * size), dtype=int)]
        return list(map(gatherer.gather, np.array_split(rows, max(len(rows) // size, 1))))

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        """The parameters, as new leaves of the autograd graph. Even frozen ones have gradients."""
        parameters = self._module.named_parameters()
        return {name: p.detach().requires_grad_(p.is_floating_point()) for name, p in parameters}

    @cached_property
    def _module(self) -> nn.Module:
        module = self.model.module
        with suppress(Exception):  # A module that was built from its class need not be copyable.
            module = copy_module(module)
        for layer in module.eval().modules():
            # A batch norm that has seen no rows would normalise nothing in evaluation mode.
            if (n_batches := getattr(layer, "num_batches_tracked", None)) is not None:
                layer.training = not n_batches
        return module

    def __call__(self, batch: Batch, weights: dict[str, Tensor] | None = None) -> dict[Key, Tensor]:
        """Return each head's tensor, computed with `weights` in place of some of the module's."""
        outputs = self.model.head.pick_outputs(self.returned(batch, weights))
        return {key: with_row_axis(output, batch) for key, output in outputs.items()}

    @torch.no_grad()
    def embedding_width(self) -> int:
        """Return how many values the module's ``embed`` gives for a row."""
        batch = self.batches[0]
        module: Any = self._module.eval()
        if not callable(getattr(module, "embed", None)):
            raise TypeError(
                f"{type(module).__name__} has no method embed, which transform calls. Give it one, "
                f"with the same arguments as forward, that returns a vector for each row."
            )
        embed = Call(module.embed, self.model.schema).bind(module.embed, batch)
        result = with_checked_ids(self.model, embed)
        if not isinstance(result, Tensor) or len(with_row_axis(result, batch)) != batch.size:
            got = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise ValueError(f"embed must return a tensor with {batch.size} rows here, got {got}.")
        return result.numel() // batch.size

    def returned(self, batch: Batch, weights: dict[str, Tensor] | None = None) -> Any:
        """Return all that the module returns."""
        buffers = {name: buffer.clone() for name, buffer in self._module.named_buffers()}

        def forward(*args: Any, **kwargs: Any) -> Any:
            tensors = self.weights | buffers | (weights or {})
            return functional_call(self._module, tensors, args, kwargs)

        # A compiled part would be compiled once more, and would hide its operations from autograd.
        may_compile = "torch._dynamo" in sys.modules
        eagerly = torch.compiler.set_stance("force_eager") if may_compile else nullcontext()
        with eagerly, differentiable_rnns(self.model.device):
            return with_checked_ids(self.model, self.model.call.bind(forward, batch))


@torch.no_grad()
def learn_class_axes(probe: Probe) -> None:
    """Set ``class_axis_`` in the heads of a new model."""
    for key, head in probe.model.head.output_heads().items():
        if not isinstance(head, Classification) or not head.per_step_ or probe.is_built_in:
            continue
        try:
            batch = max(probe.batches, key=lambda batch: batch.labels[key].shape[1])
            output = probe(batch)[key]
        except Exception:  # The first step meets the same fault, and reports it.
            return
        axes = head._class_axes(output, batch.labels[key])
        axis = _unchanged_axis(probe, batch, key, output) if len(axes) > 1 else (*axes, -1)[0]
        if axis is None and head.prepared_loss.torch_name is not None:
            raise ValueError(
                f"{head._output_name.capitalize()} has shape {tuple(output.shape)}, so the classes "
                f"could be on axis 1, as {head.prepared_loss.torch_name} takes them, or on the "
                f"last axis. Leave loss unset and return them on the last axis, if need be with "
                f"movedim(1, -1)."
            )
        head.class_axis_ = axis or -1


def _unchanged_axis(probe: Probe, batch: Batch, key: Key, output: Tensor) -> int | None:
    """Give the module a step more or less. Of two axes, that of the classes keeps its size."""
    size = output.shape[1]
    for axis in range(1, max(x.ndim for x in leaves(batch.features))):
        for new_size in (size + 1, size - 1):
            with suppress(Exception):  # This axis has channels, or the module takes one size only.
                shape = probe(_resized(batch, axis, size, new_size))[key].shape
                if (shape[1] == size) != (shape[-1] == size):
                    return 1 if shape[1] == size else -1
    return None


def _resized(batch: Batch, axis: int, size: int, new_size: int) -> Batch:
    def resize(x: Tensor) -> Tensor:
        if x.shape[axis : axis + 1] != (size,):
            return x
        return torch.cat([x, x], axis).narrow(axis, 0, new_size).contiguous()

    lengths = map_leaves(lambda n: torch.where(n == size, new_size, n), batch.lengths)
    return batch._replace(features=map_leaves(resize, batch.features), lengths=lengths)
