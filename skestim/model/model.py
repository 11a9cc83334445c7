"""A module together with its head and the description of its inputs."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm  # The only common base of the batch norms.

from skestim.heads import Head
from skestim.heads.base import Survey, checked_head
from skestim.inputs.batch import Batch, Format
from skestim.inputs.gathering import Gatherer
from skestim.inputs.nested import Key, Tree, child_name, children, from_children, map_leaves
from skestim.inputs.parts import Part, Ragged
from skestim.inputs.schema import Schema, schema_of
from skestim.model.calling import Call
from skestim.model.modules import build_module, copy_module
from skestim.runtime.accelerator import has_float64


@dataclass(frozen=True, eq=False)
class Model:
    """What training and prediction work on.

    Attributes
    ----------
    module : torch.nn.Module
    head : Head
        Fitted to the labels.
    schema : tree of Schema
    input_dtypes : any
        The estimator's argument of this name.
    """

    module: nn.Module
    head: Head
    schema: Tree
    input_dtypes: Any = None

    @classmethod
    def build(cls, module: Any, params: Any, head: Head, survey: Survey, input_dtypes: Any) -> Self:
        """Build a module whose sizes suit the data. This draws from torch's generator."""
        head = checked_head(head)._fitted(survey, None)
        examples, outputs = survey.examples, head._outputs()
        labels = head._labels_by_output(examples.labels)
        tags = [labels[key] for key, output in outputs.items() if output.per_step_]

        def describe(part: Part) -> Schema:
            tagged = any(_have_same_steps(part, tag) for tag in tags)
            return schema_of(part, complete=survey.complete, labels_per_step=tagged)

        schema = map_leaves(describe, examples.features)
        n_features = map_leaves(lambda part: part.n_features, schema)
        sizes = {"n_features": n_features, "n_outputs": head.n_outputs_, "schema": schema}
        model = cls(build_module(module, params, sizes), head, schema, input_dtypes)

        if any(nn.parameter.is_lazy(tensor) for tensor in model._tensors()):
            gatherer = Gatherer(survey.examples, model.format(labelled=False))
            with torch.no_grad():
                model.call.bind(model.module.eval(), gatherer.gather(gatherer.rows[:2]))()
        return model

    def covering(self, labels: Tree) -> Self:
        """Return a model that can be evaluated on `labels`, with classes that it has not seen."""
        return replace(self, head=self.head._covering(labels))

    def show_module_to_losses(self) -> None:
        """Give the module to each loss that has an argument for it."""
        for head in self.head._outputs().values():
            if head._loss.takes_module:
                head._loss.module = self.module

    def _tensors(self) -> chain[Tensor]:
        return chain(self.module.parameters(), self.module.buffers())

    @property
    def device(self) -> torch.device:
        return next((tensor.device for tensor in self._tensors()), torch.device("cpu"))

    @property
    def dtype(self) -> torch.dtype:
        floats = (tensor.dtype for tensor in self._tensors() if tensor.is_floating_point())
        return next(floats, torch.get_default_dtype())

    @cached_property
    def call(self) -> Call:
        return Call(self.module.forward, self.schema)

    @cached_property
    def n_members(self) -> int:
        """How many independent networks the module holds, as an ensemble.

        An ensemble has a leading member axis on every parameter. Its ``forward_members``
        takes a block of rows for each member, and its ``forward`` combines all members.
        """
        return int(self.module.n_members) if hasattr(self.module, "forward_members") else 1  # type: ignore[arg-type]

    @cached_property
    def takes_float_matrix(self) -> bool:
        if not isinstance(self.schema, Schema) or self.schema.sparse or None in self.schema.shape:
            return False
        return bool(self.format(labelled=False).dtypes.is_floating_point)

    @property
    def training_method(self) -> Any:
        return self.module if self.n_members == 1 else self.module.forward_members

    def outputs(self, method: Callable[..., Any], batch: Batch) -> dict[Key, Tensor]:
        """Call `training_method`, or a compiled form of it, and return each head's tensor."""
        outputs = self.head._pick(self.call.bind(method, batch)())
        return (
            outputs if batch.size != 1 else {k: with_row_axis(x, batch) for k, x in outputs.items()}
        )

    def format(
        self, *, labelled: bool = True, training: bool = False, by_member: bool = False
    ) -> Format:
        """Return the device, dtypes and layout that batches must have for this model."""
        first = next(self.module.parameters(), None)
        key = (labelled, training, by_member, first is None or (first.device, first.dtype))
        if key not in self._formats:
            self._formats[key] = self._format(labelled, training, by_member)
        return self._formats[key]

    @cached_property
    def _formats(self) -> dict[Any, Format]:
        return {}

    def _format(self, labelled: bool, training: bool, by_member: bool) -> Format:
        layers = list(self.module.modules())
        needs_pairs = training and any(isinstance(layer, _BatchNorm) for layer in layers)
        embeds = any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in layers)
        dtype = self.dtype

        def default_dtype(part: Schema) -> torch.dtype:
            return torch.int64 if part.integer and (embeds or None in part.shape) else dtype

        return Format(
            device=self.device,
            dtype=dtype,
            dtypes=_overridden(map_leaves(default_dtype, self.schema), self.input_dtypes, "X"),
            keep_sparse=bool(getattr(self.module, "accepts_sparse", False)),
            n_members=self.n_members if training or by_member else 1,
            min_rows=2 if needs_pairs else 1,
            # A module that cannot tell padding from data gets no padding outside training.
            allow_padding=training or self.call.knows_padding,
            schema=self.schema,
            encode_labels=self.head._encode if labelled else None,
            narrow_labels=None if has_float64(self.device) else self.head._narrow,
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return replace(self, module=copy_module(self.module), head=copy.deepcopy(self.head, memo))

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


def with_row_axis(output: Tensor, batch: Batch) -> Tensor:
    """Restore the batch axis of a single row, which a bare ``squeeze()`` in a module removes."""
    return output[None] if batch.size == 1 and output.shape[:1] != (1,) else output


def _have_same_steps(features: Part, labels: Part) -> bool:
    if isinstance(features, Ragged) and isinstance(labels, Ragged):
        return bool(np.array_equal(features.offsets, labels.offsets))
    return not isinstance(features, Ragged)


def _overridden(defaults: Tree, given: Any, name: str) -> Tree:
    """Apply `input_dtypes`: one dtype for all inputs, or a dict or tuple of dtypes by input."""
    if given is None:
        return defaults
    if not isinstance(given, dict | tuple | list):
        return map_leaves(lambda _: _torch_dtype(given), defaults)
    dtypes = children(tuple(given) if isinstance(given, list) else given)
    inputs = children(defaults)
    if unknown := [child_name(name, key) for key in dtypes if key not in inputs]:
        raise ValueError(f"input_dtypes has an entry for {unknown[0]}, and there is no such input.")
    result = {k: _overridden(v, dtypes.get(k), child_name(name, k)) for k, v in inputs.items()}
    return from_children(result, defaults)


def _torch_dtype(dtype: Any) -> torch.dtype:
    name = dtype if isinstance(dtype, str | torch.dtype) else np.dtype(dtype).name
    result = getattr(torch, str(name).removeprefix("torch."), None)
    if not isinstance(result, torch.dtype):
        raise ValueError(f"input_dtypes must hold dtypes such as torch.int64, got {dtype!r}.")
    return result
