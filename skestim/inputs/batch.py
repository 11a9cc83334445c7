"""A batch, the format in which a model wants it, and batches of data that stays on a GPU."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from skestim.inputs.as_given import AS_GIVEN
from skestim.inputs.examples import Examples
from skestim.inputs.nested import Key, Tree, leaves, map_leaves
from skestim.inputs.parts import Part
from skestim.runtime.accelerator import free_bytes
from skestim.runtime.transfer import Failures
from skestim.tensors import cloned

LOADED = "loaded"

HostLabels = tuple[dict[Key, torch.Tensor], dict[Key, torch.Tensor]]
"""A batch's labels and weights on the CPU, with all their digits. Metrics take these."""


class Batch(NamedTuple):
    """Some rows, as tensors on the model's device.

    Attributes
    ----------
    size : int
        The number of rows.
    features : tree of tensors
    labels : dict of tensors
        By output; a lone output has the key `None`. Empty for prediction. They may include
        `AS_GIVEN` and `LOADED`, which need not be tensors.
    weights : dict of tensors
        By output, for those that have any. Ragged labels always have weights per step, which
        are zero on padding, and boolean if they are nothing but that mask.
    lengths : tree of tensors, or None
        For each ragged feature, the lengths before padding.
    positions : array or None
        Where the rows stood in the input, if bucketing took them out of order.
    whole : tuple or None
        If this is one process's share: the rows of the whole batch, and whether it has weights.
    host_copy : tuple or None
        Its `host_labels`, if the batch is not on the CPU.
    """

    size: int
    features: Tree
    labels: dict[Key, torch.Tensor]
    weights: dict[Key, torch.Tensor]
    lengths: Tree = None
    positions: np.ndarray | None = None
    whole: tuple[int, bool] | None = None
    host_copy: HostLabels | None = None

    @property
    def tensors(self) -> Tree:
        """All its tensors, such that ``Batch(size, *tensors)`` is the batch again."""
        return self[1:5]

    @property
    def host_labels(self) -> HostLabels:
        if self.host_copy is None and (AS_GIVEN in self.labels or LOADED in self.labels):
            return {
                k: x for k, x in self.labels.items() if k not in (AS_GIVEN, LOADED)
            }, self.weights
        return self.host_copy or (self.labels, self.weights)

    def gathered(self) -> "Batch":
        return self

    def copy(self) -> "Batch":
        tensors, host_copy = map_leaves(cloned, (self.tensors, self.host_copy))
        return Batch(self.size, *tensors)._replace(host_copy=host_copy)


EMPTY = Batch(0, None, {}, {})
"""The share of a process that gets no row of a batch."""


def merge_single_rows(batches: Iterator[Batch]) -> Iterator[Batch]:
    """Join each batch of a single row with the batch before it, if their shapes allow."""
    held = next(batches)
    for batch in batches:
        pair = [(b.tensors, b.host_copy) for b in (held, batch)]
        if batch.size == 1 and held.size and batch.lengths is None and _can_join(held, batch):
            tensors, host_copy = map_leaves(lambda a, b: torch.cat([a, b]), *pair)
            held = Batch(held.size + 1, *tensors)._replace(host_copy=host_copy)
        else:
            yield held
            held = batch
    yield held


def _can_join(first: Batch, second: Batch) -> bool:
    return all(
        isinstance(a, torch.Tensor) and a.shape == (first.size, *b.shape[1:])
        for a, b in zip(leaves(first.tensors), leaves(second.tensors), strict=False)
    ) and len(leaves(first.tensors)) == len(leaves(second.tensors))


class Shard(NamedTuple):
    """One process's place among the processes that share each batch."""

    rank: int
    n_ranks: int

    def span(self, n_rows: int, min_rows: int = 1) -> range:
        """Return this rank's rows of a batch: none, or `min_rows` or more. Low ranks get most."""
        n_active = min(self.n_ranks, max(n_rows // min_rows, 1))
        each, rest = divmod(n_rows, n_active)
        start, end = (min(r * each + min(r, rest), n_rows) for r in (self.rank, self.rank + 1))
        return range(start, end)


class ChecksIds(Protocol):
    """Raises if features have an id that is outside its embedding."""

    def of_rows(
        self, features: Tree, rows: np.ndarray, gather: Callable[[np.ndarray], Batch]
    ) -> None: ...

    def of_batch(self, features: Tree, batch: Batch) -> None: ...


@dataclass(frozen=True)
class Format:
    """How a model takes its batches.

    Attributes
    ----------
    device : torch.device
    dtype : torch.dtype
        The dtype of floating-point features.
    dtypes : tree of torch.dtype, or None
        The dtype of each feature. By default integers are int64, and the rest `dtype`.
    keep_sparse : bool
        Whether sparse rows stay sparse. Otherwise each batch is made dense.
    n_members : int
        A batch has this many blocks of rows, one for each member of an ensemble.
    min_rows : int
        A last batch with fewer rows joins the one before it.
    allow_padding : bool
        Whether sequences of different lengths may share a batch.
    allow_larger : bool
        Whether batches outside training may have more rows than those within.
    schema : tree of Schema, or None
        The structure that the model was built for, to which features are brought.
    encode_labels : callable or None
        Turns labels into numbers, by output. `None` drops them, for prediction.
    mask_missing : callable
        Gives the labels that are missing from some `Examples` a weight of zero.
    aligns_labels : bool
        Whether a sequence of labels must be as long as one of its row's inputs.
    keeps_loaded : bool
        Whether the labels are to include, as `LOADED`, the batch that the user's loader has made.
    pad_id : int or None
        What ragged token ids are padded with, if the module knows padding by its id.
    ready_target : callable
        Returns the target for a tensor of labels that needs no encoding, and otherwise `None`.
    narrow_labels : callable or None
        Brings those numbers to float32, for a device that has no float64.
    shard : Shard or None
        Which share of each batch to make, if not all of it.
    failures : list or None
        Where to record that a fast method of transfer to the device has failed.
    check_ids : ChecksIds or None
        What is to see the features before a step does.
    """

    device: torch.device
    dtype: torch.dtype
    dtypes: Tree = None
    keep_sparse: bool = False
    n_members: int = 1
    min_rows: int = 1
    allow_padding: bool = True
    allow_larger: bool = True
    schema: Tree = None
    encode_labels: Callable[[Tree], dict[Key, Part]] | None = None
    mask_missing: Callable[[Examples], Examples] = lambda examples: examples
    aligns_labels: bool = True
    keeps_loaded: bool = False
    pad_id: int | None = None
    ready_target: Callable[[torch.Tensor], torch.Tensor | None] = lambda _: None
    narrow_labels: Callable[[dict[Key, Part]], dict[Key, Part]] | None = None
    shard: Shard | None = None
    failures: Failures | None = None
    check_ids: ChecksIds | None = None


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
