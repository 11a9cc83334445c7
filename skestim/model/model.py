"""A module together with its head and the description of its inputs."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm  # The only common base of the batch norms.

from skestim import integrations
from skestim.heads import Head
from skestim.heads.base import DataSample, checked_head
from skestim.heads.choosing import head_for
from skestim.inputs.batch import LOADED, Batch, Format
from skestim.inputs.collated import Collated, moved
from skestim.inputs.gathering import Gatherer
from skestim.inputs.nested import Key, Tree, child_name, children, from_children, map_leaves
from skestim.inputs.parts import Part, Ragged
from skestim.inputs.schema import Schema, schema_of, without_keyword
from skestim.integrations.protocols import OwnTraining, Task, Traits
from skestim.model.calling import Call
from skestim.model.modules import build_module, members_of
from skestim.objects.copying import copy_whole
from skestim.runtime.accelerator import has_float64
from skestim.runtime.products import work_per_row
from skestim.runtime.randomness import DrawGuard

LOSS_PREFIX = "loss_"


class Trainable(nn.Module):
    """All that training changes. The module's weights keep their names, and the losses' follow.

    Those are named like ``loss_.scale``, or ``loss_.price.scale`` for one of several outputs.
    """

    def __init__(self, module: nn.Module, losses: dict[Key, nn.Module]) -> None:
        super().__init__()
        self.module = module
        distinct = list(dict.fromkeys(losses.values()))
        is_lone = None in losses or len(distinct) < len(losses)
        by_output = {str(key): loss for key, loss in losses.items()}
        self.losses = distinct[0] if is_lone else nn.ModuleDict(by_output)
        # Layers that came in evaluation mode, as a teacher's do, stay in it.
        self._switched = [layer for layer in self.losses.modules() if layer.training]

    @property
    def training(self) -> bool:
        return self.module.training

    @training.setter
    def training(self, mode: bool) -> None:
        pass  # It is the module's.

    def train(self, mode: bool = True) -> Self:
        self.module.train(mode)
        for layer in self._switched:
            layer.training = mode
        return self

    def named_modules(self, *args: Any, **options: Any) -> Iterator[tuple[str, nn.Module]]:
        yield from self.module.named_modules(*args, **options)
        yield from self.losses.named_modules(**{**options, "prefix": LOSS_PREFIX})

    def state_dict(self) -> dict[str, Any]:  # type: ignore[override]
        return {**self.module.state_dict(), **self.losses.state_dict(prefix=f"{LOSS_PREFIX}.")}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:  # type: ignore[override]
        of_module = without_losses(state_dict)
        self.module.load_state_dict(of_module)
        self.losses.load_state_dict(
            {name.partition(".")[2]: x for name, x in state_dict.items() if name not in of_module}
        )


def without_losses(weights: Mapping[str, Any]) -> dict[str, Any]:
    """Keep the module's own part of a `Trainable`'s weights."""
    return {name: x for name, x in weights.items() if not name.startswith(f"{LOSS_PREFIX}.")}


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
    def build(
        cls, module: Any, params: Any, head: Head, sample: DataSample, input_dtypes: Any
    ) -> Self:
        """Build a module whose sizes suit the data. This draws from torch's generator."""
        given, head = checked_head(head), head.fit_labels(sample.of_labels(), None)
        examples, outputs = sample.examples, head.output_heads()
        labels = head.labels_by_output(examples.labels)
        tags = [labels[key] for key, output in outputs.items() if output.per_step_]

        def describe(part: Part) -> Schema:
            tagged = any(_have_same_steps(part, tag) for tag in tags)
            schema = schema_of(
                part, examples.rows, complete=sample.complete, labels_per_step=tagged
            )
            # Beside other inputs, a dataset's integers are lengths or indices, and stay so.
            if isinstance(part, Collated) and part is not examples.features:
                dtype = getattr(part.values, "dtype", None)
                if dtype in (torch.int64, torch.int32, torch.bool):
                    return replace(schema, dtype=str(dtype))
            return schema

        schema = map_leaves(describe, examples.features)
        n_features = map_leaves(lambda part: part.n_features, schema)
        sizes = {"n_features": n_features, "n_outputs": head.n_outputs_, "schema": schema}
        built = build_module(module, params, sizes)
        if (suited := head_for(given, integrations.traits_of(built), examples.labels)) is not given:
            head = suited.fit_labels(sample.of_labels(), None)
        lone = head.output_heads().get(None)
        integrations.of(built).prepare(built, *lone.named_outputs() if lone else (None, "other"))
        model = cls(built, head, schema, input_dtypes)
        if head.is_raw and model.n_members > 1:
            raise ValueError("heads.Raw cannot train an ensemble. Give a module such as nn.MLP.")

        if any(nn.parameter.is_lazy(tensor) for tensor in model._tensors()):
            gatherer = Gatherer(sample.examples, model.format(labelled=False))
            with torch.no_grad():
                model.call.bind(model.module.eval(), gatherer.gather(gatherer.rows[:2]))()
        return model

    def covering(self, labels: Tree) -> Self:
        """Return a model that can be evaluated on `labels`, with classes that it has not seen."""
        return replace(self, head=self.head.covering(labels))

    @cached_property
    def trainable(self) -> nn.Module:
        """The module, together with any losses that learn."""
        heads = self.head.output_heads().items()
        losses = {key: head.loss_ for key, head in heads if head.loss_ is not None}
        return Trainable(self.module, losses) if losses else self.module

    @cached_property
    def computes_loss(self) -> bool:
        """Whether the module is to see the labels, because no loss does."""
        losses = [head.prepared_loss for head in self.head.output_heads().values()]
        return self.head.is_supervised and not any("target" in loss.takes for loss in losses)

    @cached_property
    def traits(self) -> Traits:
        return integrations.traits_of(self.module)

    @property
    def sees_labels(self) -> bool:
        """Whether `bind` passes labels to the module."""
        takes_by_name = self.head.is_raw and self.computes_loss
        return self.call.label_argument is not None or self.traits.has_own_step or takes_by_name

    @cached_property
    def own_training(self) -> OwnTraining | None:
        return integrations.of(self.module).own_training(self.module)

    @property
    def has_librarys_loss(self) -> bool:
        """Whether the loss is the module's own, in the manner of some library."""
        is_librarys = self.traits.task is not None or self.traits.has_own_step
        return is_librarys and self.head.has_module_loss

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
        return Call(self.module.forward, self.schema, computes_loss=self.computes_loss)

    @cached_property
    def n_members(self) -> int:
        return members_of(self.module)

    @cached_property
    def draw_guard(self) -> DrawGuard:
        return DrawGuard(self.device)

    @cached_property
    def work_per_row(self) -> float:
        return work_per_row(self.module)

    @cached_property
    def has_embeddings(self) -> bool:
        return any(isinstance(x, nn.Embedding | nn.EmbeddingBag) for x in self.module.modules())

    @cached_property
    def takes_float_matrix(self) -> bool:
        if not isinstance(self.schema, Schema) or self.schema.sparse or None in self.schema.shape:
            return False
        if self.head.is_raw:
            return False
        return bool(self.format(labelled=False).dtypes.is_floating_point)

    @property
    def training_method(self) -> Any:
        return self.module if self.n_members == 1 else self.module.forward_members

    def bind(self, method: Callable[..., Any], batch: Batch) -> Callable[[], Any]:
        """Give `method` a labelled batch: its features, and its labels if it `computes_loss`."""
        if self.traits.has_own_step:
            assert self.own_training is not None
            return partial(self.own_training.loss, self._as_loaded(batch), batch.size)
        if self.traits.task is Task.EMBED and self.head.estimator_type is None:
            return self.embedding(self.module, batch)
        if not self.sees_labels:
            return self.call.bind(method, batch)
        labels = integrations.of(self.module).labels(self.head.targets_of(batch, self.dtype))
        labels = moved(labels, self.device)
        if self.call.label_argument is None:  # The entries of a dict may be arguments.
            by_name = labels if isinstance(labels, dict) else {}
            return partial(self.call.bind(method, batch), **by_name)
        return self.call.bind(method, batch, labels)

    def _as_loaded(self, batch: Batch) -> object:
        """Return a batch as a torch loader would give it. Arrays count as a ``TensorDataset``."""
        if LOADED in batch.labels:
            return batch.labels[LOADED][0]
        if not self.head.takes_labels:
            return [batch.features]
        return [batch.features, self.head.targets_of(batch, self.dtype)]

    def embedding(self, module: nn.Module, batch: Batch) -> Callable[[], Any]:
        """Bind a batch to the ``embed`` of the module or a copy. A library's model needs none."""
        if self.traits.task is not None and not hasattr(module, "embed"):
            return self.call.bind(partial(integrations.of(module).embed, module), batch)
        if self.traits.has_own_step and not hasattr(module, "embed"):
            return self.call.bind(module, batch)
        embed: Any = module.embed
        return Call(embed, self.schema, computes_loss=self.computes_loss).bind(embed, batch)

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
        embeds = self.has_embeddings
        dtype, heads = self.dtype, self.head.output_heads().values()
        keyword = self.schema.keyword if isinstance(self.schema, Schema) else None
        given_dtypes = without_keyword(self.input_dtypes, keyword)

        def default_dtype(part: Schema) -> torch.dtype:
            if part.dtype is not None:
                return _torch_dtype(part.dtype)
            return torch.int64 if part.integer and (embeds or None in part.shape) else dtype

        return Format(
            device=self.device,
            dtype=dtype,
            dtypes=_overridden(map_leaves(default_dtype, self.schema), given_dtypes, "X"),
            keep_sparse=bool(getattr(self.module, "accepts_sparse", False)),
            n_members=self.n_members if training or by_member else 1,
            min_rows=2 if needs_pairs else 1,
            # A module that cannot tell padding from data gets no padding outside training.
            allow_padding=training or self.call.knows_padding,
            # A function may add up the rows of a batch, or compare them with each other.
            allow_larger=not labelled or not any(h.prepared_loss.is_users_own for h in heads),
            schema=self.schema,
            encode_labels=self.head.encode_parts if labelled else None,
            mask_missing=self.head.mask_missing,
            keeps_loaded=labelled and self.traits.has_own_step,
            aligns_labels=self.head.aligns_labels,
            pad_id=self.traits.pad_id
            if self.traits.task or isinstance(self.schema, dict)
            else None,
            ready_target=self.head.ready_target,
            narrow_labels=None if has_float64(self.device) else self.head.narrow_labels,
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return replace(self, module=copy_whole(self.module), head=copy.deepcopy(self.head, memo))

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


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
