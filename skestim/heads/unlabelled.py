"""Training with no labels, where the input is its own target."""

from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from skestim.arguments import parameters_of
from skestim.heads.base import ModuleProbe
from skestim.heads.outputs import first_output, tensor_tree
from skestim.heads.single import SingleHead
from skestim.inputs.batch import Batch
from skestim.inputs.nested import Key, Tree, leaves

_TARGET = "target"


class Unlabelled(SingleHead):
    """The head of `TorchTransformer`.

    Its labels are a zero for each row, so that rows are split, weighted and counted as any others.
    The target of its loss is the features, as they were before any ``batch_transform``. A loss
    with an argument named ``labels`` gets y there instead.

    Attributes
    ----------
    n_embedded_ : int or None
        How many values the module's ``embed`` gives for a row, if it has that method.
    """

    estimator_type = None  # type: ignore[assignment]
    response_methods: ClassVar[list[str]] = []
    is_supervised = predicts_labels_ = False
    _unsaved = (*SingleHead._unsaved, "takes_labels")
    n_embedded_: int | None = None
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

    def _suit_output(self, probe: ModuleProbe, key: Key) -> None:
        self.n_embedded_ = probe.embedding_width()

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
        return batch.labels.get(_TARGET, given)

    def with_targets(self, batch: Batch, targets: Tree) -> Batch:
        rows = batch.labels[None].new_zeros(batch.size)
        return batch._replace(labels={None: rows, _TARGET: targets}, host_copy=None)
