"""Gather rows of data in memory into batches on a device."""

from collections.abc import Iterator
from itertools import accumulate, pairwise, repeat

import numpy as np
import torch

from skestim.inputs import ordering
from skestim.inputs.batch import EMPTY, Batch, Format, widest_float
from skestim.inputs.examples import Examples
from skestim.inputs.nested import Key, Tree, children, leaves, map_leaves
from skestim.inputs.parts import Dense, Part, Ragged, to_tensor
from skestim.inputs.reading import check_numeric
from skestim.inputs.transfer import fits_on, moved, sent
from skestim.inputs.weights import check_same_lengths, weights_by_output
from skestim.tensors import to_numpy

# Dense rows are gathered for many batches at once. On the CPU the chunk should stay in the cache.
_CHUNK_VALUES_CPU = 1 << 17
_CHUNK_VALUES_DEVICE = 1 << 23
# Larger data is not worth a second copy on the host.
_COPIED_BYTES = 1 << 27


class Gatherer:
    """Makes batches of `examples` in `format`. It never casts or pads the data as a whole."""

    def __init__(self, examples: Examples, format: Format) -> None:
        self.format = format
        self.rows = examples.row_numbers()
        self.features = format.conform(examples.features) if format.conform else examples.features
        self.dtypes = format.dtypes or map_leaves(
            lambda part: torch.int64 if part.is_integer else format.dtype, self.features
        )
        map_leaves(_check_feature, self.features, self.dtypes)

        self.labels: dict[Key, Part] = {}
        self.weights: dict[Key, Part] = {}
        if format.encode_labels is not None:
            if examples.labels is None:
                raise ValueError("Training and evaluation need labels, and the input has none.")
            self.labels = format.encode_labels(examples.labels)
            self.weights = weights_by_output(examples.weights, self.labels)

        inputs = [part for part in leaves(self.features) if isinstance(part, Ragged)]
        sequences = [part for part in self.labels.values() if isinstance(part, Ragged)]
        for labels in sequences:
            if inputs and not any(np.array_equal(p.offsets, labels.offsets) for p in inputs):
                check_same_lengths(inputs[0], labels)
        ragged = inputs or sequences
        if ragged and format.n_members > 1:
            raise ValueError("A module that stacks several members takes no ragged rows.")
        self.lengths = np.column_stack([part.lengths() for part in ragged]) if ragged else None

    def _parts(self) -> list[Part]:
        return leaves((self.features, self.labels, self.weights))

    def settle(self) -> None:
        """Prepare for many passes: move dense data to the device, once, if it fits."""
        device = self.format.device
        dense = [part for part in self._parts() if isinstance(part, Dense)]
        resident = fits_on(device, sum(part.values.nbytes for part in dense))

        def settled(part: Part) -> Part:
            if not isinstance(part, Dense) or isinstance(part.values, np.memmap):
                return part
            if resident:
                return part.with_values(moved(part.values, device))
            if isinstance(part.values, np.ndarray) and part.values.nbytes <= _COPIED_BYTES:
                # A frame keeps columns together, and gathering is faster with rows together.
                return part.with_values(np.ascontiguousarray(part.values))
            return part

        self.features, self.labels, self.weights = map_leaves(
            settled, (self.features, self.labels, self.weights)
        )

    def batches(
        self,
        sizes: list[int],
        rng: np.random.Generator | None,
        *,
        training: bool,
        first_row: int = 0,
    ) -> Iterator[Batch]:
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
                own = rows if shard is None else rows[shard.span(len(rows), min_rows)]
                yield self.gather(own)._replace(positions=first_row + own) if len(own) else EMPTY
        elif shard is None:
            yield from self._dense_batches(order, sizes)
        else:
            spans = [np.array(shard.span(size, min_rows), np.int64) for size in sizes]
            own = np.concatenate(list(map(np.add, spans, accumulate(sizes, initial=0))))
            batches = self._dense_batches(order[:, own], [len(span) for span in spans if len(span)])
            yield from (next(batches) if len(span) else EMPTY for span in spans)

    def _dense_batches(self, order: np.ndarray, sizes: list[int]) -> Iterator[Batch]:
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
            batches = ordering.bucketed(order, sizes, self.lengths, rng)
        padding = self.format.allow_padding
        split = ordering.without_wasteful_padding if padding else ordering.without_padding
        return [rows for batch in batches for rows in split(batch, self.lengths)]

    def _in_chunks(self, order: np.ndarray, sizes: list[int]) -> Iterator[Batch]:
        on_cpu, n_members = self.format.device.type == "cpu", len(order)
        batch_values = n_members * sizes[0] * sum(part.row_size for part in self._parts())
        per_chunk = max(1, (_CHUNK_VALUES_CPU if on_cpu else _CHUNK_VALUES_DEVICE) // batch_values)
        bounds = [0, *accumulate(sizes)]
        for first in range(0, len(sizes), per_chunk):
            own = bounds[first : first + per_chunk + 1]
            spans = pairwise(own) if n_members > 1 else [(own[0], own[-1])]
            chunk = self.gather(np.concatenate([order[:, a:b].ravel() for a, b in spans]))
            chunk_sizes = [n_members * size for size in sizes[first : first + per_chunk]]
            trees = (chunk.features, chunk.labels, chunk.weights)
            yield from map(Batch, chunk_sizes, *(_split(tree, chunk_sizes) for tree in trees))

    def gather(self, rows: np.ndarray) -> Batch:
        """Make one batch of the given rows."""
        device = self.format.device
        wide = widest_float(device)

        def feature(part: Part, dtype: torch.dtype) -> torch.Tensor:
            values = sent(part.take(rows), device, dtype)
            return values.to_dense() if values.is_sparse and not self.format.keep_sparse else values

        def lengths(part: Part) -> torch.Tensor | None:
            return sent(to_tensor(part.lengths(rows)), device) if isinstance(part, Ragged) else None

        labels, weights = {}, {}
        for key, part in self.labels.items():
            weight = (
                sent(self.weights[key].take(rows), device, wide) if key in self.weights else None
            )
            if isinstance(part, Ragged):
                # Padding repeats a real label, on which every loss is finite.
                values = part.take(rows, fill=part.values[0] if len(part.values) else 0)
                mask = sent(to_tensor(part.mask(rows)), device)
                weight = mask if weight is None else mask * weight.view(len(rows), -1)
            else:
                values = part.take(rows).to_dense()
            labels[key] = sent(values, device, wide if values.dtype == torch.float64 else None)
            if weight is not None:
                weights[key] = weight
        return Batch(
            len(rows),
            map_leaves(feature, self.features, self.dtypes),
            labels,
            weights,
            None if self.lengths is None else map_leaves(lengths, self.features),
        )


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
    branches = children(tree)
    if not branches:
        return repeat(tree)
    pieces = zip(*(_split(branch, sizes) for branch in branches.values()), strict=True)
    return pieces if isinstance(tree, tuple) else map(dict, map(zip, repeat(tree), pieces))
