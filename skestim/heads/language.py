"""The head of a language model, whose loss is its own."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from sklearn.utils import Tags
from torch import Tensor

from skestim.heads.losses import OF_MODULE, Loss
from skestim.heads.single import SingleHead
from skestim.inputs.examples import Examples
from skestim.inputs.nested import Tree
from skestim.inputs.parts import Part
from skestim.integrations.protocols import IGNORED_LABEL, Task
from skestim.metrics.values import Values
from skestim.tensors import to_numpy


class Language(SingleHead):
    """Labels are ids of the module's vocabulary, with -100 for none, and reach it as they are.

    Its loss is a mean over the tokens that it predicts, so each batch counts by their number.
    Metrics get the likeliest id of each token, and so never hold the logits.

    Parameters
    ----------
    task : str
        The name of a `Task`.
    metrics : list, default="perplexity"
    """

    estimator_type = None  # type: ignore[assignment]
    loss = OF_MODULE
    predicts_labels_ = per_step_ = aligns_labels = False
    adds_weights = _divides_by_step = scores_with_labels = True
    padding_ = (IGNORED_LABEL,)
    n_outputs_: Any = None

    def __init__(self, task: str, *, metrics: Any = "perplexity") -> None:
        self.task = task
        self.metrics = metrics

    @property
    def language_task(self) -> Task:  # type: ignore[override]
        return Task[self.task]

    @cached_property
    def prepared_loss(self) -> Loss:
        return Loss(OF_MODULE, {}, as_is=True)

    def set_tags(self, tags: Tags) -> None:
        super().set_tags(tags)
        tags.target_tags.required = False

    def row_losses(self, output: Tensor, target: Tensor) -> Tensor:
        raise NotImplementedError("The module computes its own loss.")

    def _learn_layout(self, labels: Part, features: Tree) -> None:
        self.label_shape_, self.label_columns_ = (None,), None

    def _shaped(self, labels: Part) -> Part:
        if len(labels.shape) != 1 or not labels.is_integer:
            raise ValueError(
                f"The module is {self.language_task.value}, so {labels.name} must have a sequence "
                f"of token ids for each row. For texts, set encode to its tokenizer. To predict a "
                f"class or a number, load it as AutoModelForSequenceClassification does."
            )
        return labels.with_values(to_numpy(labels.values))

    def _numbers(self, labels: Part) -> Part:
        return labels.with_values(labels.values.astype(np.int64, copy=False))

    def mask_missing(self, examples: Examples) -> Examples:
        return examples

    def _plain(self, target: Tensor, dtype: torch.dtype, weights: Tensor | None = None) -> Tensor:
        if weights is None or weights.shape != target.shape:
            return target
        return target.masked_fill(weights == 0, IGNORED_LABEL)

    def weights_in_loss(self, target: Tensor, weights: Tensor | None) -> Tensor:
        counted = self._plain(target, target.dtype, weights) != IGNORED_LABEL
        if self.language_task is Task.NEXT_TOKEN:  # Nothing predicts the first token.
            counted = counted & (torch.arange(target.shape[1], device=target.device) > 0)
        return counted

    def _spread(self, loss: Tensor, target: Tensor, weights: Tensor | None) -> Tensor:
        # A batch with no token to predict has a loss of NaN.
        return torch.where(self.weights_in_loss(target, weights), loss, 0)

    def _inspect(self, output: Tensor, target: Tensor) -> None:
        pass

    def response(self, output: Tensor, method: str) -> Tensor:
        return output.argmax(dim=-1)

    def _scored(self, output: Tensor, target: Tensor) -> Tensor:
        if output.ndim != 3:
            raise ValueError('This metric needs the module to return "logits" beside its loss.')
        ids = output.argmax(dim=-1)
        ids = ids.roll(1, dims=1) if self.language_task is Task.NEXT_TOKEN else ids
        return ids[:, -target.shape[1] :]  # A learnt prompt comes before the text.

    def metric_arguments(
        self, output: Tensor, target: Tensor, weights: Tensor | None, method: str
    ) -> tuple[Values, Values, None]:
        counted = self.weights_in_loss(target, weights)
        return target[counted], output[counted], None
