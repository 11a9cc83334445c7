"""A ``Dataset`` as examples and as a source. Its items are loaded batch by batch."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any, Literal

import joblib
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from skestim.inputs import ordering
from skestim.inputs.as_given import AsGiven, read_as_given
from skestim.inputs.batch import EMPTY, Batch, Format, HostLabels, merge_single_rows
from skestim.inputs.collated import (
    Collated,
    Fields,
    ItemLabels,
    arrays_in,
    collate_field,
    collate_stream_rows,
    is_ragged,
    is_text,
    read_collated,
    read_stream_batch,
    split_fields,
    stacked_labels,
)
from skestim.inputs.examples import Examples
from skestim.inputs.gathering import Gatherer, host_labels
from skestim.inputs.labels import weights_by_output
from skestim.inputs.loader import BatchRequest, Loaded, Loader, Seeding, WorkerCheck
from skestim.inputs.nested import Tree, children, from_children, leaves, map_leaves
from skestim.inputs.parts import Dense, Part, Ragged, Shape, Sparse
from skestim.inputs.reading import read_part, read_tree
from skestim.inputs.samplers import SampledBatches
from skestim.inputs.source import Feed, Identity, RowSource
from skestim.runtime.transfer import to_device
from skestim.tensors import to_numpy

SAMPLE_ROWS, SCAN_ROWS = 16, 64
# Beyond this many values, a scan keeps only the labels that show a new class.
_KEPT_VALUES = 1 << 24


@dataclass(frozen=True, eq=False)
class Unread(Part):
    """Stands for an input of a dataset. Its `values` are the part that a few rows have given."""

    n_rows: int

    def __len__(self) -> int:
        return self.n_rows

    @property
    def shape(self) -> Shape:
        return self.values.shape  # type: ignore[no-any-return]

    def take(self, rows: np.ndarray) -> Tensor:
        raise TypeError(f"{self.name} is a dataset, which is read by a DatasetSource.")


@dataclass(frozen=True)
class Items:
    """A dataset, and which fields of its batches are the model's inputs.

    Attributes
    ----------
    loader : Loader
    n_inputs : int
        How many fields of a tuple are inputs. The one after them is the label.
    is_named : bool
        Whether the model takes a dict of inputs. If not, it takes a dict's only entry.
    keyword : str or None
        The name that this entry must have, if it matters.
    label_form : {"read", "stacked", "listed"}
        Whether labels are read as y is, or else are passed on: as torch stacks them, or in a list.
    """

    loader: Loader
    n_inputs: int = 1
    is_named: bool = True
    keyword: str | None = None
    label_form: Literal["read", "stacked", "listed"] = "read"

    def fields(self, batch: Any) -> Fields:
        """Take a batch apart. Text in a dict, such as the path of an image, is left out."""
        # Several inputs come side by side, or else as one tuple in the first place.
        is_nested = self.n_inputs > 1 and n_nested_inputs(batch) == self.n_inputs
        features, labels = split_fields(batch, 1 if is_nested else self.n_inputs)
        if not isinstance(features, Mapping):
            return Fields(features, labels)
        inputs = {key: x for key, x in features.items() if not is_text(x)} or dict(features)
        if len(inputs) == 1 and not self.is_named:
            ((name, values),) = inputs.items()
            if self.keyword not in (None, name):
                raise ValueError(
                    f"The items of {self.loader.name} have the input {name!r}, but the model takes "
                    f"{self.keyword!r}."
                )
            return Fields(values, labels)
        # A stored model may take a mapping of the user's own class as its one input.
        mapping = batch if isinstance(batch, Mapping) else features
        return Fields(inputs if self.is_named or isinstance(mapping, dict) else mapping, labels)

    def labels(self, fields: Fields, n_rows: int) -> Tree:
        """Read the labels that a batch holds."""
        name = self.loader.name
        maker = "collate_fn" if self.loader.has_collate_fn else f"The dataset {name}"
        if fields.labels is None:
            raise ValueError(
                f"{maker} gives no labels, and there is no y. Have it give (features, labels), or "
                f'a dict with "labels", or an object with the attribute y; or else pass y.'
            )
        if self.label_form != "read":
            return self._passed_on(fields.labels, f"the labels of {name}", n_rows)
        labels = read_tree(fields.labels, f"the labels of {name}")
        for part in leaves(labels):
            if len(part) != n_rows:
                raise ValueError(
                    f"{maker} has given {len(part)} labels for {n_rows} items. There must be one "
                    f"for each item; those of a sequence go along a second axis."
                )
        return labels

    def as_loaded(self, batch: Any) -> Any:
        """Return a batch with its labels collated too."""
        if type(batch) in (dict, tuple) and self.label_form != "read":
            fields = {key: self._collated(field) for key, field in children(batch).items()}
            return from_children(fields, batch)
        return batch

    def _collated(self, labels: Any) -> Any:
        if not isinstance(labels, ItemLabels):
            return labels
        stacked = stacked_labels(labels) if self.label_form == "stacked" else None
        return list(labels) if stacked is None else stacked

    def _passed_on(self, labels: Any, name: str, n_rows: int) -> Part:
        labels = self._collated(labels)
        is_by_row = isinstance(labels, Tensor) and labels.shape[:1] == (n_rows,)
        if self.loader.has_collate_fn and not is_by_row:
            return Whole(name, labels, n_rows)
        return read_as_given(labels, name)


class Whole(AsGiven):
    """The labels that a ``collate_fn`` has made, which need not have an axis of rows."""

    def take(self, rows: np.ndarray) -> Any:
        return self.values


def n_nested_inputs(batch: Any) -> int | None:
    """Count the inputs of a batch of the form ``((a, b), label)`` or ``((a, b),)``."""
    is_short = isinstance(batch, tuple | list) and 0 < len(batch) <= 2
    return len(batch[0]) if is_short and isinstance(batch[0], tuple | list) else None


@dataclass(frozen=True)
class DatasetRows(Examples):
    """Examples whose features are `Unread`. `labels` has one for each row, or is `None`.

    Attributes
    ----------
    items : Items
    labels_from : {"y", "items", None}
        Where a batch gets its labels. `None` gives each row a zero.
    first : Loaded or None
        The loader's `first_batch`, if it has been loaded.
    some_labels : tree of Part, or None
        Labels that show all classes, where there are too many to keep one for each row.
    """

    items: Items = field(kw_only=True)
    labels_from: Literal["y", "items"] | None = field(kw_only=True)
    first: Loaded | None = None
    some_labels: Tree = None

    def read_batch(self, batch: Any, rows: np.ndarray, format: Format | None = None) -> Examples:
        """Read a batch, which holds the given rows, as examples."""
        fields, name = self.items.fields(batch), self.items.loader.name
        labels = weights = None
        if format is None or format.encode_labels is not None:
            labels, weights = self._labels_and_weights(fields, rows)
        pads = is_ragged(fields.features) or any(isinstance(x, Ragged) for x in leaves(labels))
        if pads or (format is not None and any(None in x.shape for x in leaves(format.schema))):
            features = read_tree(fields.features, name)
        else:
            features = read_collated(
                fields.features, name, len(rows), whole=not self.items.is_named
            )
        if self.items.keyword is not None and isinstance(features, Part):
            features = replace(features, keyword=self.items.keyword)
        keeps_batch = format is not None and format.keeps_loaded and self.labels_from != "y"
        loaded = self.items.as_loaded(batch) if keeps_batch else None
        return Examples(features, labels, weights, loaded=loaded)

    def _labels_and_weights(self, fields: Fields, rows: np.ndarray) -> tuple[Tree, Tree]:
        weights = map_leaves(lambda part: _rows_of(part, rows), self.weights)
        if self.labels_from == "y":
            return map_leaves(lambda part: _rows_of(part, rows), self.labels), weights
        if self.labels_from is None:
            return Dense("y", np.zeros(len(rows), np.float32)), weights
        return self.items.labels(fields, len(rows)), weights

    def shown_labels(self) -> Tree:
        assert self.first is not None
        return self.labels or self.some_labels or self.read_batch(*self.first).labels


def _rows_of(part: Part, rows: np.ndarray) -> Part:
    if rows.max() >= len(part):
        raise ValueError(f"{part.name} has {len(part)} rows, and the dataset has more.")
    if isinstance(part, AsGiven):
        return part.of_rows(rows)
    if isinstance(part, Sparse):
        return Dense(part.name, part.matrix[rows].toarray())
    if isinstance(part, Ragged):
        steps = [part.values[part.offsets[row] : part.offsets[row + 1]] for row in rows]
        return Ragged(part.name, np.concatenate(steps), np.append(0, part.lengths(rows).cumsum()))
    frame = getattr(part, "frame", None)
    return Dense(part.name, part.values[rows], None if frame is None else frame.iloc[rows])


def unread(features: Tree, n_rows: int) -> Tree:
    """Stand in for all rows of the inputs that a first batch has shown."""
    return map_leaves(lambda part: Unread(part.name, part, n_rows, keyword=part.keyword), features)


def scan_labels(items: Items) -> tuple[Tree, Tree, int]:
    """Load every item for its label. Return all labels or else some, and the number of rows."""
    kept: list[Tree] = []
    seen: set[Any] = set()
    n_values = n_rows = 0
    for batch, size in items.loader.all_batches(SCAN_ROWS):
        labels = items.labels(items.fields(batch), size)
        n_rows, n_known = n_rows + size, len(seen)
        for place, part in enumerate(leaves(labels)):
            if part.is_integer:
                seen.update((place, value) for value in np.unique(to_numpy(part.values)).tolist())
        if n_values < _KEPT_VALUES or len(seen) > n_known:
            kept.append(labels)
            n_values += sum(to_numpy(part.values).size for part in leaves(labels))
    labels = map_leaves(joined, *kept)
    # A function that pads has made each batch as long as it needs.
    if items.loader.has_collate_fn and _has_ragged(leaves(labels)):
        return None, map_leaves(_in_shape_of, labels, kept[0]), n_rows
    return (labels, None, n_rows) if len(leaves(labels)[0]) == n_rows else (None, labels, n_rows)


def _has_ragged(parts: Iterable[Part]) -> bool:
    return any(isinstance(part, Ragged) for part in parts)


def joined(*parts: Part) -> Part:
    """Join the batches of one input or label."""
    name = parts[0].name
    if not _has_ragged(parts) and len({part.shape for part in parts}) == 1:
        return Dense(name, np.concatenate([to_numpy(part.values) for part in parts]))
    ragged = [part if isinstance(part, Ragged) else part.as_ragged() for part in parts]  # type: ignore[attr-defined]
    rows = [row for part in ragged for row in np.split(part.values, part.offsets[1:-1])]
    return read_part(collate_field(rows), name)


def _in_shape_of(labels: Part, first: Part) -> Part:
    if not isinstance(labels, Ragged):
        return labels
    shape = [size or 1 for size in first.shape]
    return Dense(
        labels.name, np.resize(labels.values, (-(-len(labels.values) // shape[0]), *shape))
    )


# Small batches are loaded many at a time, which keeps the loading code in the CPU's caches.
_RUN_BATCHES, _RUN_VALUES = 32, 1 << 20

_Pass = Callable[[int], Iterable[tuple[Any, np.ndarray]]]
"""Takes a seed, and yields the collated batches of one pass, each with its row numbers."""


class DatasetSource(RowSource):
    """Batches of `DatasetRows`, in the order that the same rows would have as arrays."""

    _is_seeded = True

    def __init__(
        self, examples: DatasetRows, batch_size: int, shuffle: bool, random_state: int | None = None
    ) -> None:
        super().__init__(shuffle, random_state)
        self.examples, self.batch_size = examples, batch_size
        self._loader = loader = examples.items.loader
        self.origin = (loader.dataset, loader.batching)
        self.runs_users_code = loader.runs_users_code
        self._matches_rows = examples.labels_from == "y" or examples.weights is not None

    def rows_per_batch(self, n_rows: int) -> int:
        return self.batch_size

    def rewind(self) -> None:
        self._loader.rewind()

    @cached_property
    def _first(self) -> Loaded:
        return self.examples.first or self._loader.first_batch(SAMPLE_ROWS)

    def sample(self) -> Examples:
        return self.examples.read_batch(*self._first)

    def all_labels(self) -> Examples | None:
        examples = self.examples
        if examples.labels is not None:
            return Examples(examples.features, examples.labels, examples.weights, examples.rows)
        return examples.some_labels and Examples(examples.features, examples.some_labels)

    def identity(self) -> Identity:
        rows = joblib.hash([arrays_in(self._first.batch), self.examples.rows])
        return {**self.fingerprint(), "data": [len(self.examples), rows, self._labels_digest()]}

    def fingerprint(self) -> Identity:
        # The items are left out, since they may be augmented by a generator of their own.
        return {
            "data": [len(self.examples), self._labels_digest()],
            "batch_size": self.batch_size,
            "shuffle": bool(self.shuffle),
            "loader_params": self._loader.batching,
        }

    def _labels_digest(self) -> str:
        known = self.all_labels()
        return str(known and Examples(known.labels, None, known.weights, known.rows).digest())

    def open(self, format: Format, *, training: bool) -> Feed:
        loader, maker = self._loader, _BatchMaker(self.examples, format)
        open_loader = self._open_stream if loader.is_iterable else self._open_rows
        loaded, n_batches = open_loader(format, training)

        def batches(seed: int) -> Generator[Batch, None, None]:
            made = maker.batches(loaded(seed), training=training)
            if loader.is_iterable and format.min_rows > 1 and format.shard is None:
                made = merge_single_rows(made)
            loads_ahead = self._is_seeded and not (loader.is_iterable or loader.has_workers)
            yield from _prefetched(made) if loads_ahead else made

        return Feed(
            batches,
            n_batches,
            is_users_own=True,
            is_seeded=self._is_seeded,
            set_epoch=self.set_epoch,
        )

    def _row_numbers(self) -> np.ndarray:
        return self.examples.row_numbers()

    def _open_rows(self, format: Format, training: bool) -> tuple[_Pass, int]:
        loader, size = self._loader, self.batch_size
        load, shard = loader.batches_of_rows(), format.shard
        checks_order = self._matches_rows or format.encode_labels is None

        def in_order(seed: int, epoch: int) -> list[np.ndarray]:
            rows = self._row_numbers()
            if not training:
                return ordering.cut(rows, ordering.batch_sizes(len(rows), size))
            rng = self.rng(seed, training)
            return loader.cut(rows if rng is None else rng.permuted(rows), size, format.min_rows)

        if training:
            loader.check_workers()
        plan: Callable[[int, int], list[np.ndarray]] = in_order
        if training and loader.has_sampler:
            plan = SampledBatches(loader, self._row_numbers(), size, format.min_rows)
        is_checked = self.examples.first is not None or not checks_order

        def loaded(seed: int) -> Iterator[tuple[Any, np.ndarray]]:
            nonlocal is_checked
            batches = plan(seed, self.epoch or 0)
            if shard is not None:
                batches = [batch[shard.span(len(batch), format.min_rows)] for batch in batches]
            seeds = np.random.default_rng([seed, shard.rank if shard else 0, 1])
            requests = list(
                map(BatchRequest, batches, seeds.integers(1 << 62, size=len(batches)).tolist())
            )
            requests[0] = requests[0]._replace(checks_order=not is_checked)
            is_checked = True
            return zip(load(requests), batches, strict=True)

        return loaded, len(plan(0, self.epoch or 0))

    def _open_stream(self, format: Format, training: bool) -> tuple[_Pass, int | None]:
        loader, size, n_rows = self._loader, self.batch_size, len(self.examples)
        if training and self._matches_rows and loader.has_workers:
            raise ValueError(
                f"Workers change the order of an IterableDataset, so {loader.name} cannot be "
                f"matched with y or sample_weight. Put the labels into its items."
            )

        rounded = math.floor if training and loader.batching.get("drop_last") else math.ceil
        n_batches = rounded(n_rows / size) if n_rows else None
        checked = WorkerCheck(loader.name)

        def loaded(seed: int) -> Iterator[tuple[Any, np.ndarray]]:
            start = 0
            batches = loader.stream(size, seed, in_order=not training, shard=format.shard)
            n_workers = loader.n_workers if training else 0
            for batch, span, n in checked(batches, loader.dataset, n_workers, n_batches):
                yield batch, start + np.array(span, np.int64)
                start += n
            drops = training and loader.batching.get("drop_last")
            if self._matches_rows and start < n_rows and not drops:
                raise ValueError(f"{loader.name} has {start} items, and y or the weights {n_rows}.")

        return loaded, n_batches


class DatasetInput(DatasetSource):
    """A dataset that is given to the core. Its items are read as a stream's batches are."""

    _is_seeded = False  # As for a stream, the loop seeds the generators.

    def __init__(
        self, dataset: Dataset[Any], batch_size: int, shuffle: bool, random_state: int | None = None
    ) -> None:
        loader = Loader(dataset, None, "input_fn", Seeding.NONE, collate_stream_rows)
        features = Collated("X", None, loader.n_rows or 0)
        rows = _StreamRows(features, items=Items(loader), labels_from="items")
        super().__init__(rows, batch_size, shuffle, random_state)

    @cached_property
    def _first(self) -> Loaded:
        return self._loader.first_batch(self.batch_size)

    def identity(self) -> Identity:
        if self._loader.is_iterable:
            return {"data": None}
        return {"data": digest_of_rows(self._loader.dataset), "batch_size": self.batch_size}

    def fingerprint(self) -> Identity:
        labels = self.sample().labels
        data = [len(self.examples), labels is not None and Examples(labels).digest()]
        return {**super().fingerprint(), "data": data}

    def _row_numbers(self) -> np.ndarray:
        return np.arange(len(self._loader.dataset))  # It may grow from pass to pass.

    def close(self) -> None:
        vars(self).pop("_first", None)
        self.rewind()


class _StreamRows(DatasetRows):
    def read_batch(self, batch: Any, rows: np.ndarray, format: Format | None = None) -> Examples:
        return read_stream_batch(batch)


def digest_of_rows(rows: Any) -> list[int | str | None]:
    """Return the length of a list or a dataset, and a digest of some rows unless they vary."""

    def on_host(row: Any) -> Any:
        return map_leaves(to_numpy, tuple(row) if isinstance(row, list) else row)

    places = range(0, len(rows), max(1, len(rows) // 16))
    first, again = (joblib.hash([on_host(rows[i]) for i in places]) for _ in range(2))
    return [len(rows), first if first == again else None]


class _BatchMaker:
    """Brings loaded batches into a model's format.

    The first is read and checked as any examples are. Later ones that hold plain tensors in the
    same structure are only cast and sent.
    """

    def __init__(self, examples: DatasetRows, format: Format) -> None:
        self._examples, self._format = examples, replace(format, shard=None)  # It has its share.
        self._has_checked = False
        self._given: Any = None
        if format.encode_labels is not None and examples.labels_from == "y":
            labels = format.encode_labels(examples.labels)
            if all(isinstance(part, Dense) for part in labels.values()):
                self._given = labels, weights_by_output(examples.weights, labels)

    def batches(
        self, loaded: Iterable[tuple[Any, np.ndarray]], *, training: bool
    ) -> Iterator[Batch]:
        n_before = 0
        for batch, rows in loaded:
            if not len(rows):
                yield EMPTY
            elif self._has_checked and (made := self._cast_only(batch, rows)):
                yield made
            else:
                gatherer = Gatherer(
                    self._examples.read_batch(batch, rows, self._format), self._format
                )
                self._check_members(gatherer)
                is_plain = all(isinstance(x.values, Tensor) for x in leaves(gatherer.features))
                is_narrowed = self._format.narrow_labels is not None
                is_plain &= not is_narrowed and not self._format.keeps_loaded
                self._has_checked = gatherer.is_collated and is_plain
                yield from gatherer.as_one_batch(training=training, first_row=n_before)
            n_before += len(rows)

    def _check_members(self, gatherer: Gatherer) -> None:
        if gatherer.is_collated and self._format.n_members > 1:
            raise ValueError(
                "An ensemble needs its dataset read into memory, and the factory does not show "
                "that it builds one. Give it an argument n_members, or pass the module's class."
            )

    def _cast_only(self, batch: Any, rows: np.ndarray) -> Batch | None:
        """Make a batch of plain tensors with no checks. Return `None` for any other."""
        format, fields = self._format, self._examples.items.fields(batch)
        given, dtypes = children(fields.features), children(format.dtypes)
        if given.keys() != dtypes.keys() or not all(type(x) is Tensor for x in given.values()):
            return None
        if (labels := self._labels(fields, rows)) is None:
            return None
        features = map_leaves(self._send, format.dtypes, fields.features)
        made = Batch(len(rows), features, *labels)
        if format.device.type != "cpu":
            sent = map_leaves(lambda x: self._send(None, x), labels)
            made = Batch(len(rows), features, *sent)._replace(host_copy=labels)
        if format.check_ids is not None:
            in_order = map_leaves(lambda _, values: values, format.dtypes, fields.features)
            format.check_ids.of_batch(in_order, made)
        return made

    def _labels(self, fields: Fields, rows: np.ndarray) -> HostLabels | None:
        examples, format = self._examples, self._format
        if format.encode_labels is None:
            return {}, {}
        if self._given is not None and rows[-1] < len(examples):
            labels, weights = self._given
            return host_labels(labels, weights, rows)
        if examples.labels_from == "y" or examples.weights is not None:
            return None
        if examples.labels_from is None:
            return {None: torch.zeros(len(rows))}, {}
        is_plain = type(fields.labels) is Tensor and fields.labels.shape[:1] == rows.shape
        target = format.ready_target(fields.labels) if is_plain and fields.labels.is_cpu else None
        return None if target is None else ({None: target}, {})

    def _send(self, dtype: torch.dtype | None, tensor: Tensor) -> Tree:
        return to_device(tensor, self._format.device, dtype, self._format.failures)


def _prefetched(batches: Iterator[Batch]) -> Iterator[Batch]:
    """Yield the batches, loading several small ones at a time."""
    for first in batches:
        n_values = sum(
            x.numel() if isinstance(x, Tensor) else 1 << 17 for x in leaves(first.tensors)
        )
        yield from [first, *islice(batches, min(_RUN_VALUES // (n_values + 1), _RUN_BATCHES))]
