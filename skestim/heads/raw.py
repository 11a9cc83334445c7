"""A head that knows nothing of the task, and leaves the labels to the loss."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skestim.heads.losses import OF_MODULE, Loss
from skestim.heads.outputs import tensor_tree
from skestim.heads.single import SingleHead
from skestim.inputs.as_given import AS_GIVEN, AsGiven, read_as_given
from skestim.inputs.batch import Batch
from skestim.inputs.examples import Examples
from skestim.inputs.nested import Key, Tree, leaves
from skestim.inputs.parts import Dense, Part
from skestim.metrics import Metric


class Raw(SingleHead):
    """Any labels and any output, as in a plain loop: ``loss(module(x), y)``.

    y is anything with a length. A batch of an array of numbers is a tensor of the same dtype, and
    that of a dict or tuple has the same keys. Any other batch is some rows of y as they are: a
    list, a structured array or a frame. Tensors in it are on the device.

    ``predict`` returns what the module returns, and ``score`` the negated loss.

    Parameters
    ----------
    loss : callable, class or "module", default="module"
        It returns one number, a loss for each row, or a dict with the entry "loss". Its ``output``
        is all that the module returns.

    Examples
    --------
    >>> import numpy as np
    >>> from torch import nn
    >>> from skestim import TorchRegressor, heads
    >>> def loss(output, target):
    ...     return (output[:, 0] - output.new_tensor([len(words) for words in target])) ** 2
    >>> model = TorchRegressor(nn.Linear(2, 1), loss=heads.Raw(loss), max_epochs=1)
    >>> model.fit(np.eye(2), [["one"], ["two", "words"]]).predict(np.eye(2)).shape
    (2, 1)
    """

    estimator_type = None  # type: ignore[assignment]
    is_raw = True
    predicts_labels_ = per_step_ = aligns_labels = False
    n_outputs_: Any = None

    def __init__(self, loss: Any = OF_MODULE) -> None:
        self.loss = loss

    @cached_property
    def prepared_loss(self) -> Loss:
        if self.loss_ is not None:
            return Loss(self.loss_, {}, is_copy=True, as_is=True)
        return Loss(self.loss, {}, as_is=True)

    def row_losses(self, output: Tensor, target: Tensor) -> Tensor:
        raise NotImplementedError("The loss is called with all that the module returns.")

    def fit_labels(self, sample: Any, previous: Any, key: Key = None) -> Any:
        if key is not None:
            raise ValueError("Raw takes all of y, and cannot be one of several heads.")
        return super().fit_labels(sample, previous)

    def _own_labels(self, labels: Tree) -> Part:
        return self.encode_parts(labels)[None]

    def _learn_layout(self, labels: Part, features: Tree) -> None:
        self.label_shape_, self.label_columns_ = labels.shape, None

    def _shaped(self, labels: Part) -> Part:
        return labels

    def labels_by_output(self, labels: Tree) -> dict[Key, Part]:
        return {None: self._own_labels(labels)}

    def encode_parts(self, labels: Tree) -> dict[Key, Part]:
        if labels is None:
            raise ValueError("Training needs labels, and the input has none.")
        part = read_as_given(labels, "y")
        if isinstance(part, AsGiven):
            return {None: Dense(part.name, np.zeros(len(part), np.float32)), AS_GIVEN: part}
        return {None: part}

    def mask_missing(self, examples: Examples) -> Examples:
        return examples

    def strata_of(self, labels: Tree) -> None:
        return None

    def pick_outputs(self, output: Any) -> dict[Key, Tensor]:
        if not (tensors := leaves(tensor_tree(output))):
            raise ValueError(f"The module returned {type(output).__name__}, with no tensor in it.")
        return {None: next((tensor for tensor in tensors if tensor.ndim), tensors[0])}

    def split_outputs(self, output: Any) -> dict[Key, Any]:
        return {None: output}

    def _inspect(self, output: Tensor, target: Tensor) -> None:
        self.prepared_loss.warn_of_surprises()

    def targets_of(self, batch: Batch, dtype: torch.dtype) -> Tree:
        return batch.labels.get(AS_GIVEN, batch.labels[None])

    def with_targets(self, batch: Batch, targets: Tree) -> Batch:
        rows = batch.labels[None].new_zeros(batch.size)
        return batch._replace(labels={None: rows, AS_GIVEN: targets}, host_copy=None)

    def make_metric(self, metric: Any) -> Metric:
        made = super().make_metric(metric)
        if not made.is_of_loss:
            raise ValueError(
                f"The metric {made.name!r} compares predictions with labels, and here only the "
                f"loss knows what those mean. Return it as a named part of the loss, or give a "
                f"search a scorer from sklearn.metrics.make_scorer."
            )
        return made
