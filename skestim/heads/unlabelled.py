"""Training with no labels, where the input is its own target."""

from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional as F

from skestim.arguments import parameters_of
from skestim.heads.outputs import first_output, tensor_tree
from skestim.heads.single import SingleHead
from skestim.inputs.as_given import AS_GIVEN
from skestim.inputs.batch import Batch
from skestim.inputs.examples import Examples
from skestim.inputs.nested import Key, Tree, leaves
from skestim.inputs.parts import Part


class Unlabelled(SingleHead):
    """The head of `TorchTransformer`.

    Its labels are a zero for each row, so that rows are split, weighted and counted as any others.
    The target of its loss is the features, as they were before any ``batch_transform``. A loss
    with an argument named ``labels`` gets y there instead, with texts as numbers.

    Attributes
    ----------
    label_names_ : ndarray or None
        The text that each number stands for. Texts that come later get the numbers after these.
    """

    estimator_type = None  # type: ignore[assignment]
    response_methods: ClassVar[list[str]] = []
    is_supervised = predicts_labels_ = False
    _unsaved = (*SingleHead._unsaved, "takes_labels")
    embeds = True
    label_names_: np.ndarray | None = None
    _named_losses: ClassVar = {"mse": F.mse_loss, "mae": F.l1_loss}

    def __init__(self, *, loss: Any = None) -> None:
        self.loss = loss

    @property
    def n_outputs_(self) -> Any:
        return None

    @cached_property
    def takes_labels(self) -> bool:
        loss = self.prepared_loss
        return loss.name is None and "labels" in parameters_of(loss.fn)

    def learn_labels(self, y: np.ndarray, sample_weight: np.ndarray) -> None:
        if y.dtype.kind in "OU":
            self.label_names_ = np.unique(y.astype(str))

    def _numbers(self, labels: Part) -> Part:
        if self.label_names_ is not None:
            if pd.isna(labels.values).any():
                raise ValueError(f"Found missing labels in {labels.name}. Drop those rows.")
            texts = np.append(self.label_names_, labels.values.astype(str))
            numbers = pd.factorize(texts)[0][len(self.label_names_) :]
            labels = labels.with_values(numbers.reshape(labels.values.shape))
        return super()._numbers(labels)

    def mask_missing(self, examples: Examples) -> Examples:
        return examples

    def row_losses(self, output: Tensor, target: Any) -> Tensor:
        if not isinstance(target, Tensor) or target.numel() != output.numel():
            got = tuple(target.shape) if isinstance(target, Tensor) else "several inputs"
            raise ValueError(
                f"The loss {self.prepared_loss.name!r} compares the module's output with its "
                f"input, but the output has shape {tuple(output.shape)}, and the input {got}. "
                f"Give a loss function, which may take outputs and features."
            )
        return self.prepared_loss(output, target.reshape(output.shape).to(output.dtype))

    def split_outputs(self, output: Any) -> dict[Key, Any]:
        return {None: first_output(output, ["outputs"])}

    def pick_outputs(self, output: Any) -> dict[Key, Tensor]:
        if not (tensors := leaves(tensor_tree(output))):
            raise ValueError(f"The module returned {type(output).__name__}, with no tensor in it.")
        return {None: tensors[0]}

    def _inspect(self, output: Tensor, target: Tensor) -> None:
        pass

    def targets_of(self, batch: Batch, dtype: torch.dtype) -> Tree:
        given = self._plain(batch.labels[None], dtype) if self.takes_labels else batch.features
        return batch.labels.get(AS_GIVEN, given)

    def with_targets(self, batch: Batch, targets: Tree) -> Batch:
        rows = batch.labels[None].new_zeros(batch.size)
        return batch._replace(labels={None: rows, AS_GIVEN: targets}, host_copy=None)
