"""Data that stays on a GPU, and batches that hold only row indices into it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from skestim.inputs.batch import Batch, HostLabels
from skestim.inputs.nested import Tree, leaves, map_leaves
from skestim.runtime.accelerator import free_bytes

# The share of a GPU's free memory that the data may take. The rest is for the model.
_RESIDENT_SHARE = 0.4


def fits_on(device: torch.device, n_bytes: int) -> bool:
    """Tell whether data should be kept on a device, and not sent batch by batch."""
    if device.type in ("cpu", "meta"):
        return device.type == "meta"
    return n_bytes < _RESIDENT_SHARE * free_bytes(device)


@dataclass(frozen=True, eq=False)
class ResidentData:
    """All rows, on a device.

    Attributes
    ----------
    tensors : tuple
        The features, labels and weights.
    dtypes : tree of torch.dtype
        The model's dtype for each feature. Images of bytes, say, are cast batch by batch.
    host_labels : callable
        Takes row indices, and returns their `Batch.host_labels`.
    """

    tensors: Tree
    dtypes: Tree
    host_labels: Callable[[np.ndarray], HostLabels]

    @classmethod
    def stacked(cls, fits: list[Self]) -> Self | None:
        """Join the data of a stack's fits along a new first axis, if there is room for the copy."""
        trees = [fit.tensors for fit in fits]
        largest = max(sum(tensor.nbytes for tensor in leaves(tree)) for tree in trees)
        same_dtypes = len({tuple(tensor.dtype for tensor in leaves(tree)) for tree in trees}) == 1
        if not same_dtypes or not fits_on(leaves(trees[0])[0].device, len(fits) * largest):
            return None
        return replace(fits[0], tensors=map_leaves(lambda *x: pad_sequence([*x], True), *trees))

    def take(self, index: Any) -> Tree:
        """Return the `Batch.tensors` of some rows."""
        features, labels, weights = map_leaves(lambda tensor: tensor[index], self.tensors)
        return map_leaves(Tensor.to, features, self.dtypes), labels, weights, None


class Selection(NamedTuple):
    """A batch that is not gathered yet, so that a step can do that within its graph.

    Attributes
    ----------
    size : int
    data : ResidentData
    tensors : Tensor
        Its row indices, on the device.
    rows : ndarray
        The same indices on the host.
    """

    size: int
    data: ResidentData
    tensors: Tensor
    rows: np.ndarray

    @property
    def host_labels(self) -> HostLabels:
        return self.data.host_labels(self.rows)

    def gathered(self) -> Batch:
        return Batch(self.size, *self.data.take(self.tensors))._replace(host_copy=self.host_labels)


AnyBatch = Batch | Selection
