"""Gather rows of data in memory into batches on a device."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise, repeat
from typing import Any

import numpy as np
import torch

from skestim.inputs import ordering
from skestim.inputs.as_given import AS_GIVEN
from skestim.inputs.batch import (
    EMPTY,
    LOADED,
    AnyBatch,
    Batch,
    Format,
    HostLabels,
    ResidentData,
    Selection,
    fits_on,
)
from skestim.inputs.collated import Collated, moved
from skestim.inputs.examples import Examples
from skestim.inputs.labels import check_same_lengths, weights_by_output
from skestim.inputs.nested import Key, Tree, children, leaves, map_leaves
from skestim.inputs.parts import Dense, Part, Ragged, to_tensor
from skestim.inputs.reading import check_numeric
from skestim.inputs.schema import conformed
from skestim.runtime.accelerator import widest_float
from skestim.runtime.transfer import to_device
from skestim.tensors import to_numpy

# Dense rows are gathered for many batches at once. On the CPU the chunk should stay in the cache.
_CHUNK_VALUES_CPU = 1 << 17
_CHUNK_VALUES_DEVICE = 1 << 23
# Larger data is not worth a second copy on the host.
_COPIED_BYTES = 1 << 27


class Gatherer:
    """Makes batches of `examples` in `format`. It never casts or pads the data as a whole.

    Attributes
    ----------
    rows : ndarray
        The numbers of the rows in use.
    features, dtypes : tree of Part, tree of torch.dtype
        The inputs in the model's order, and the dtype in which it takes each.
    labels, weights : dict of Part
        Encoded, by output.
    lengths : ndarray or None
        The lengths of the rows, if they are sequences.
    is_collated : bool
        Whether the features are a batch already, which can only be taken whole.
    balanced : bool
        Whether bucketed sequences are cut into batches of equal total length.
    """

    def __init__(self, examples: Examples, format: Format, *, balanced: bool = False) -> None:
        self.format, self.balanced = format, balanced
        self.rows = examples.row_numbers()
        self.features = _padded_by(conformed(examples.features, format.schema), format.pad_id)
        self.dtypes = format.dtypes or map_leaves(
            lambda part: torch.int64 if part.is_integer else format.dtype, self.features
        )
        self.is_collated = isinstance(leaves(self.features)[0], Collated)
        if not self.is_collated:
            map_leaves(_check_feature, self.features, self.dtypes)

        self.labels: dict[Key, Part] = {}
        self.weights: dict[Key, Part] = {}
        self._as_given: Part | None = None
        self._loaded = examples.loaded if format.keeps_loaded and self.is_collated else None
        if format.encode_labels is not None:
            if examples.labels is None:
                raise ValueError("Training and evaluation need labels, and the input has none.")
            examples = format.mask_missing(examples)
            self.labels = format.encode_labels(examples.labels)
            self._as_given = self.labels.pop(AS_GIVEN, None)
            self.weights = weights_by_output(examples.weights, self.labels)
        self._narrowed = format.narrow_labels and format.narrow_labels(self.labels)
        self._resident: ResidentData | None = None

        self.lengths = self._sequence_lengths()
        if format.check_ids is not None:
            format.check_ids.of_rows(self.features, self.rows, self.gather)

    def _sequence_lengths(self) -> np.ndarray | None:
        """Return a column of lengths for each ragged input, or else for each ragged label."""
        inputs = [part for part in leaves(self.features) if isinstance(part, Ragged)]
        sequences = [part for part in self.labels.values() if isinstance(part, Ragged)]
        for labels in sequences if self.format.aligns_labels else ():
            if inputs and not any(np.array_equal(p.offsets, labels.offsets) for p in inputs):
                check_same_lengths(inputs[0], labels)
        ragged = inputs or sequences
        if ragged and self.format.n_members > 1:
            raise ValueError("An ensemble of several members takes no ragged rows.")
        return np.column_stack([part.lengths() for part in ragged]) if ragged else None

    def _parts(self) -> list[Part]:
        return leaves((self.features, self.labels, self.weights, self._as_given))

    def preload(self) -> None:
        """Prepare for many passes: move dense data to the device, once, if it fits."""
        device, parts = self.format.device, self._parts()
        in_memory = all(map(_is_in_memory, parts))
        if in_memory and fits_on(device, sum(part.values.nbytes for part in parts)):
            wide = widest_float(device)
            tensors = (
                map_leaves(self._send_all, self.features, self.dtypes),
                map_leaves(self._send_all, self._narrowed or self.labels),
                map_leaves(lambda part: self._send_all(part, wide), self.weights),
            )
            on_host = partial(host_labels, self.labels, self.weights)
            self._resident = ResidentData(tensors, self.dtypes, on_host)
            return

        def by_row(part: Part) -> Part:
            # A frame's values are column-major, and gathering rows is faster in row-major order.
            is_array = isinstance(part, Dense) and type(part.values) is np.ndarray
            is_small = is_array and part.values.nbytes <= _COPIED_BYTES
            return part.with_values(np.ascontiguousarray(part.values)) if is_small else part

        self.features, self.labels, self.weights = map_leaves(
            by_row, (self.features, self.labels, self.weights)
        )

    def _send_all(self, part: Part, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Put all rows on the device, cast to `dtype` unless that would take more memory."""
        values = part.values
        if not isinstance(values, torch.Tensor):
            values = to_tensor(np.require(values[:], requirements=["C", "W"]))
        if dtype is not None and dtype.itemsize <= values.itemsize:
            values = values.to(dtype)
        return values.detach().contiguous().to(self.format.device)

    def batches(
        self,
        sizes: list[int],
        rng: np.random.Generator | None,
        *,
        training: bool,
        first_row: int = 0,
    ) -> Iterator[AnyBatch]:
        """Yield each row once, in batches of the given sizes, shuffled if there is an `rng`.

        `first_row` is where these rows begin in a longer stream.
        """
        order = np.broadcast_to(self.rows, (self.format.n_members, self.rows.shape[-1]))
        if rng is not None:
            order = order.copy()
            rng.permuted(order, axis=1, out=order)
        shard, min_rows = self.format.shard, self.format.min_rows
        if self.lengths is not None:
            for rows in self.plan_ragged(order[0], sizes, rng, training=training):
                part = rows if shard is None else rows[shard.span(len(rows), min_rows)]
                yield self.gather(part)._replace(positions=first_row + part) if len(part) else EMPTY
        elif shard is None:
            yield from self._dense_batches(order, sizes)
        else:
            spans = [np.array(shard.span(size, min_rows), np.int64) for size in sizes]
            picks = np.concatenate(list(map(np.add, spans, accumulate(sizes, initial=0))))
            batches = self._dense_batches(
                order[:, picks], [len(span) for span in spans if len(span)]
            )
            yield from (next(batches) if len(span) else EMPTY for span in spans)

    def as_one_batch(self, *, training: bool, first_row: int) -> Iterator[Batch]:
        """Yield rows that were read as one batch. Only sequences may have to be split up."""
        if not self.is_collated:
            batches = self.batches([len(self.rows)], None, training=training, first_row=first_row)
            yield from (batch.gathered() for batch in batches)
        elif self.format.shard is None:
            yield self.gather(self.rows)
        else:
            raise ValueError(
                "Batches that are objects cannot be shared among processes. Pass the dataset "
                "in place of its loader, so that its items can be shared."
            )

    def _dense_batches(self, order: np.ndarray, sizes: list[int]) -> Iterator[AnyBatch]:
        if self._resident is not None:
            return self._selections(self._resident, order, sizes)
        if len(sizes) > 1 and all(isinstance(part, Dense) for part in self._parts()):
            return self._in_chunks(order, sizes)
        spans = pairwise(accumulate(sizes, initial=0))
        return (self.gather(order[:, start:end].ravel()) for start, end in spans)

    def plan_ragged(
        self,
        order: np.ndarray,
        sizes: list[int],
        rng: np.random.Generator | None,
        *,
        training: bool,
    ) -> list[np.ndarray]:
        """Return the rows of each batch of sequences."""
        assert self.lengths is not None
        if training and rng is None:
            batches = ordering.cut(order, sizes)
        else:
            batches = ordering.bucketed(order, sizes, self.lengths, rng, balanced=self.balanced)
        padding = self.format.allow_padding
        split = ordering.without_wasteful_padding if padding else ordering.without_padding
        return [rows for batch in batches for rows in split(batch, self.lengths)]

    def _selections(
        self, data: ResidentData, order: np.ndarray, sizes: list[int]
    ) -> Iterator[Selection]:
        for rows, chunk_sizes in _chunks(order, sizes, _CHUNK_VALUES_DEVICE):
            index = self._send(to_tensor(np.array(rows, np.int64))).split_with_sizes(chunk_sizes)
            on_host = (rows[a:b] for a, b in pairwise(accumulate(chunk_sizes, initial=0)))
            yield from map(Selection, chunk_sizes, repeat(data), index, on_host)

    def _in_chunks(self, order: np.ndarray, sizes: list[int]) -> Iterator[Batch]:
        n_values = _CHUNK_VALUES_CPU if self.format.device.type == "cpu" else _CHUNK_VALUES_DEVICE
        row_size = sum(part.row_size for part in self._parts())
        for rows, chunk_sizes in _chunks(order, sizes, n_values // row_size):
            chunk = self.gather(rows)
            yield from map(Batch, chunk_sizes, *(_split(tree, chunk_sizes) for tree in chunk[1:]))

    def gather(self, rows: np.ndarray) -> Batch:
        """Make one batch of the given rows; of all, if the features are collated already."""
        rows = self.rows if self.is_collated else rows

        def lengths(part: Part) -> torch.Tensor | None:
            return self._send(to_tensor(part.lengths(rows))) if isinstance(part, Ragged) else None

        labels, weights = host_labels(self.labels, self.weights, rows)
        host_copy = None
        if self.format.device.type != "cpu":
            host_copy, wide = (labels, weights), widest_float(self.format.device)
            if self._narrowed:
                labels = {key: _take_labels(part, rows) for key, part in self._narrowed.items()}
            labels, weights = map_leaves(
                lambda x: self._send(x, wide if x.dtype == torch.float64 else None),
                (labels, weights),
            )
        if self._as_given is not None:
            labels = {**labels, AS_GIVEN: moved(self._as_given.take(rows), self.format.device)}
        if self._loaded is not None:  # In a list, so that trees do not look into it.
            loaded: Tree = [moved(self._loaded, self.format.device)]
            labels = {**labels, LOADED: loaded}
        return Batch(
            len(rows),
            map_leaves(partial(self._take_feature, rows), self.features, self.dtypes),
            labels,
            weights,
            None if self.lengths is None else map_leaves(lengths, self.features),
            host_copy=host_copy,
        )

    def _take_feature(self, rows: np.ndarray, part: Part, dtype: torch.dtype) -> Any:
        values = part.take(rows)
        if not isinstance(values, torch.Tensor):
            return moved(values, self.format.device)
        if not values.is_sparse or self.format.keep_sparse or self.is_collated:
            return self._send(values, dtype)
        # Only the non-zero entries are sent, so the device needs no sparse support.
        dense = torch.zeros(values.shape, dtype=dtype, device=self.format.device)
        places = tuple(self._send(values.indices()))
        return dense.index_put_(places, self._send(values.values(), dtype))

    def _send(self, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        return to_device(tensor, self.format.device, dtype, self.format.failures)


def host_labels(labels: dict[Key, Part], weights: dict[Key, Part], rows: np.ndarray) -> HostLabels:
    """Take some rows of encoded labels and of their weights."""
    batch_labels, batch_weights = {}, {}
    for key, part in labels.items():
        batch_labels[key] = _take_labels(part, rows)
        weight = weights[key].take(rows) if key in weights else None
        if isinstance(part, Ragged):
            mask = to_tensor(part.mask(rows))
            weight = mask if weight is None else mask * weight.view(len(rows), -1)
        if weight is not None:
            batch_weights[key] = weight
    return batch_labels, batch_weights


def _take_labels(part: Part, rows: np.ndarray) -> torch.Tensor:
    if isinstance(part, Ragged):
        # Padding repeats a real label, on which every loss is finite.
        return replace(part, fill=part.values[0] if len(part.values) else 0).take(rows)
    return part.take(rows).to_dense()


def _chunks(
    order: np.ndarray, sizes: list[int], max_rows: int
) -> Iterator[tuple[np.ndarray, list[int]]]:
    """Yield the rows of several batches with their sizes. A batch has a block for each member."""
    n_members, bounds = len(order), [0, *accumulate(sizes)]
    per_chunk = max(1, max_rows // (n_members * max(sizes, default=1)))
    for first in range(0, len(sizes), per_chunk):
        edges = bounds[first : first + per_chunk + 1]
        spans = pairwise(edges) if n_members > 1 else [(edges[0], edges[-1])]
        rows = np.concatenate([order[:, a:b].ravel() for a, b in spans])
        yield rows, [n_members * size for size in sizes[first : first + per_chunk]]


def _is_in_memory(part: Part) -> bool:
    is_elsewhere = isinstance(part.values, np.memmap) or hasattr(part.values, "is_lazy")
    return isinstance(part, Dense) and not is_elsewhere


def _padded_by(features: Tree, pad_id: int | None) -> Tree:
    """Have the token ids, which are the only input or those of the usual name, padded by an id."""
    if pad_id is None:
        return features
    if isinstance(features, dict) and "input_ids" in features:
        return {**features, "input_ids": _padded_by(features["input_ids"], pad_id)}
    is_ids = isinstance(features, Ragged) and features.is_integer
    return replace(features, fill=pad_id) if is_ids else features


def _check_feature(part: Part, dtype: torch.dtype) -> None:
    check_numeric(part, "Encode it first, with TableEncoder or TokenEncoder.")
    if not dtype.is_floating_point and not part.is_integer and (to_numpy(part.values) % 1).any():
        raise ValueError(
            f"The module takes {part.name} as {dtype}, and it has values that are not whole. To "
            f"pass it as floats, fit with input_dtypes."
        )


def _split(tree: Tree, sizes: list[int]) -> Iterator[Tree]:
    if isinstance(tree, torch.Tensor):
        return iter(tree.split_with_sizes(sizes))
    if not tree:
        return repeat(tree, len(sizes))
    branches = children(tree)
    pieces = zip(*(_split(branch, sizes) for branch in branches.values()), strict=True)
    return pieces if isinstance(tree, tuple) else map(dict, map(zip, repeat(tree), pieces))
