"""Try a new module on a few rows before training, without leaving a trace in it."""

import sys
from contextlib import nullcontext, suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.func import functional_call

from skestim import integrations
from skestim.heads.base import Origin
from skestim.heads.outputs import with_row_axis
from skestim.inputs.batch import Batch
from skestim.inputs.examples import Examples
from skestim.inputs.gathering import Gatherer
from skestim.inputs.nested import Key, leaves
from skestim.model.ids import with_checked_ids
from skestim.model.model import Model
from skestim.objects.copying import copy_whole
from skestim.objects.user_code import is_ours
from skestim.runtime.modes import differentiable_rnns

_MAX_ROWS = 64
# Large rows go two at a time, since the user's own batches may be no larger.
_BATCH_VALUES = 1 << 14


class Probe:
    """The `ModuleProbe` of a model. The caller forks the generators.

    It calls a copy of the module in evaluation mode. Nothing is copied until it is needed.
    """

    def __init__(
        self, model: Model, examples: Examples, origin: Origin, *, has_own_step: bool
    ) -> None:
        self._model, self._examples = model, examples
        self.origin, self.has_own_step = origin, has_own_step
        self.trained = [name for name, p in model.module.named_parameters() if p.requires_grad]
        is_whole = len(self.trained) == len(list(model.module.parameters()))
        self.is_plain = is_whole and is_ours(type(model.module))
        self.ends_in_linear = integrations.of(model.module).last_layer(model.module) is not None

    @cached_property
    def batches(self) -> list[Batch]:
        gatherer = Gatherer(self._examples, self._model.format())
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
        parameters = self._module.named_parameters()
        return {name: weight.detach() for name, weight in parameters if weight.is_floating_point()}

    def returned(self, batch: Batch) -> dict[Key, Tensor | Distribution]:
        return self._model.head.split_outputs(self._call(batch))

    def _call(self, batch: Batch, weights: dict[str, Tensor] | None = None) -> Any:
        buffers = {name: buffer.clone() for name, buffer in self._module.named_buffers()}

        def forward(*args: Any, **kwargs: Any) -> Any:
            tensors = self.weights | buffers | (weights or {})
            return functional_call(self._module, tensors, args, kwargs)

        # A compiled part would be compiled once more.
        may_compile = "torch._dynamo" in sys.modules
        eagerly = torch.compiler.set_stance("force_eager") if may_compile else nullcontext()
        with eagerly, differentiable_rnns(self._model.device):
            # A copy, since the module may write into its input.
            return with_checked_ids(self._model, self._model.call.bind(forward, batch.copy()))

    def outputs(self, batch: Batch, weights: dict[str, Tensor] | None = None) -> dict[Key, Tensor]:
        outputs = self._model.head.pick_outputs(self._call(batch, weights))
        return {key: with_row_axis(output, batch) for key, output in outputs.items()}

    @torch.no_grad()
    def embedding_width(self) -> int | None:
        batch = self.batches[0]
        is_librarys = self._model.traits.task is not None  # It is large, and keeps no state.
        module: Any = (self._model.module if is_librarys else self._module).eval()
        is_implied = is_librarys or self._model.traits.has_own_step
        if not is_implied and not callable(getattr(module, "embed", None)):
            if self.has_own_step:  # It may train for the module's own sake, as a GAN's does.
                return None
            raise TypeError(
                f"{type(module).__name__} has no method embed, which transform calls. Give it one, "
                f"with the same arguments as forward, that returns a vector for each row."
            )
        try:
            result = with_checked_ids(self._model, self._model.embedding(module, batch))
        except NotImplementedError:
            if self._model.traits.has_own_step:  # It need not have a `forward`.
                return None
            raise
        if not isinstance(result, Tensor) or len(with_row_axis(result, batch)) != batch.size:
            got = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise ValueError(f"embed must return a tensor with {batch.size} rows here, got {got}.")
        return result.numel() // batch.size

    @cached_property
    def _module(self) -> nn.Module:
        module = self._model.module
        with suppress(Exception):  # A module that was built from its class need not be copyable.
            module = copy_whole(module)
        for layer in module.eval().modules():
            # A batch norm that has seen no rows would normalise nothing in evaluation mode.
            if (n_batches := getattr(layer, "num_batches_tracked", None)) is not None:
                layer.training = not n_batches
        return module
