"""Any callable that yields batches, as a source."""

import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sized
from itertools import chain
from typing import Any

import joblib
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from skestim.inputs.batch import Batch, Format
from skestim.inputs.collated import Collated, is_graph, split_fields
from skestim.inputs.datasets import DatasetInput
from skestim.inputs.examples import Examples
from skestim.inputs.gathering import Gatherer
from skestim.inputs.loading import samplers
from skestim.inputs.loading.loader import Loader
from skestim.inputs.loading.workers import StreamWatch
from skestim.inputs.nested import leaves, map_leaves
from skestim.inputs.source import DEFAULT_BATCH_SIZE, Feed, Source
from skestim.runtime.interrupts import interruptible
from skestim.tensors import to_numpy

_END = object()
_OF_WORKERS = ("num_workers", "worker_init_fn", "persistent_workers", "multiprocessing_context")


def as_source(input_fn: Any, *, training: bool) -> Source:
    """Accept an `input_fn`, a ``DataLoader`` or a ``Dataset``."""
    if isinstance(input_fn, Source):
        return input_fn
    if isinstance(input_fn, Dataset):
        shuffle = not isinstance(input_fn, IterableDataset)
        input_fn = DatasetInput(input_fn, DEFAULT_BATCH_SIZE, shuffle, None)
    if isinstance(input_fn, DatasetInput):
        return Stream(input_fn.for_training if training else input_fn.in_order)
    if isinstance(input_fn, DataLoader):
        return Stream(lambda: input_fn)
    if not callable(input_fn):
        raise TypeError(
            f"input_fn must be a callable that returns batches, got {type(input_fn).__name__}. "
            f"For data in memory, use array_input_fn(X, y)."
        )
    return Stream(input_fn)


class Stream(Source):
    """The user's own `input_fn`. It is called once for each pass."""

    runs_users_code = True

    def __init__(self, input_fn: Callable[[], Iterable[Any]]) -> None:
        self.input_fn = self.origin = input_fn
        self._n_batches: int | None = None
        self._first: Any = _END
        self._rest: Iterator[Any] | None = None
        self._loaders: tuple[DataLoader[Any], DataLoader[Any]] | None = None  # Given, and used.
        self._watch = StreamWatch("the loader's dataset")

    def _start(self) -> None:
        """Begin a pass, unless `sample` has begun one: an iterator may not be restartable."""
        if self._rest is not None:
            return
        with interruptible():
            batches = self.input_fn()
            try:
                self._n_batches = len(batches)  # type: ignore[arg-type]
            except TypeError:
                self._n_batches = None
            if isinstance(batches, DataLoader) and self.epoch is not None:
                batches = self._for_training(batches, self.epoch)
            rest = iter(batches)
            self._first = next(rest, _END)
        if self._first is _END:
            raise ValueError(
                "input_fn gave no batches. It is called again for every pass, and must return "
                "the data anew each time, not an iterator that is used up."
            )
        self._rest = rest

    def _for_training(self, given: DataLoader[Any], epoch: int) -> Iterable[Any]:
        """Return a loader's batches of one epoch, and see to it that its workers do not repeat."""
        if isinstance(given.dataset, IterableDataset):
            return self._watch(given, given.dataset, given.num_workers, self._n_batches)
        if self._loaders is None and given.num_workers and isinstance(given.dataset, Sized):
            params = {name: getattr(given, name) for name in _OF_WORKERS}
            params["collate_fn"] = list if given.batch_sampler is None else given.collate_fn
            Loader(given.dataset, params, "The loader's dataset", is_seeded=False).check_workers()
        if self._loaders is None or self._loaders[0] is not given:
            is_told = samplers.counts_epochs(samplers.sampler_of(given))
            self._loaders = given, samplers.with_copied_sampler(given) if is_told else given
        samplers.set_epoch(samplers.sampler_of(loader := self._loaders[1]), epoch)
        return loader

    def sample(self) -> Examples:
        self._start()
        return _read_batch(self._first)

    def identity(self) -> dict[str, Any]:
        # A stream may be random by design, so only rows that can be indexed identify it.
        batches = self.input_fn()
        rows = getattr(batches, "dataset", batches)
        if not isinstance(rows, list | tuple | Dataset) or isinstance(rows, IterableDataset):
            return {"data": None}
        n_rows = len(rows)  # type: ignore[arg-type]
        places = range(0, n_rows, max(1, n_rows // 16))
        first, again = (joblib.hash([_on_host(rows[i]) for i in places]) for _ in range(2))
        size = getattr(batches, "batch_size", None)
        return {"data": [n_rows, first if first == again else None], "batch_size": size}

    def fingerprint(self) -> dict[str, Any]:
        # The features are left out, since they may be augmented at random.
        labels = self.sample().labels
        return {"data": [self._n_batches, labels is not None and Examples(labels).digest()]}

    def close(self) -> None:
        self._first, self._rest = _END, None

    def open(self, format: Format, *, training: bool) -> Feed:
        checksum = 0

        def gathered() -> Iterator[Batch]:
            nonlocal checksum
            self._start()
            assert self._rest is not None
            batches = chain([self._first], self._rest)
            self.close()
            n_rows = checksum = 0
            for examples in map(_read_batch, batches):
                if format.shard is not None and examples.labels is not None:
                    checksum = zlib.crc32(Examples(examples.labels).digest().encode(), checksum)
                gatherer, size = Gatherer(examples, format), len(examples)
                if gatherer.is_collated and format.shard is not None:
                    raise ValueError(
                        "Batches that are objects cannot be shared among processes. Give the "
                        "dataset to a scikit-learn estimator, which shares its items."
                    )
                for batch in gatherer.batches([size], None, training=training, first_row=n_rows):
                    yield batch.gathered()
                n_rows += size

        def batches(seed: int) -> Generator[Batch, None, None]:
            yield from merge_single_rows(gathered()) if format.min_rows > 1 else gathered()

        return Feed(
            batches,
            self._n_batches,
            is_users_own=True,
            checksum=lambda: checksum,
            set_epoch=self.set_epoch,
        )


def _on_host(row: Any) -> Any:
    return map_leaves(to_numpy, tuple(row) if isinstance(row, list) else row)


def _read_batch(batch: Any) -> Examples:
    if isinstance(batch, Mapping) or (hasattr(batch, "to") and not hasattr(batch, "shape")):
        batch = [field for field in split_fields(batch, 1) if field is not None]
    elif isinstance(batch, tuple) and len(batch) == 1 and is_graph(batch[0]):
        return _read_batch(batch[0])
    if not isinstance(batch, tuple | list) or not 1 <= len(batch) <= 3:
        size = f" of {len(batch)}" if isinstance(batch, tuple | list) else ""
        raise TypeError(
            f"input_fn must yield (features, labels), (features, labels, weights) or, for "
            f"prediction, (features,), but it gave a {type(batch).__name__}{size}."
        )
    features, *rest = batch
    if (
        hasattr(features, "to")
        and not hasattr(features, "shape")
        and not isinstance(features, Mapping)
    ):
        n_rows = getattr(features, "num_graphs", None) or len(rest[0] if rest else features)
        batch = [Collated("X", features, n_rows), *rest]
    return Examples.read(*map(_uncollated, batch))


def _uncollated(data: Any) -> Any:
    """Read a list of tensors as a tuple of inputs: a ``DataLoader`` collates tuples to lists."""
    if isinstance(data, Mapping) and not hasattr(data, "shape"):
        return {key: _uncollated(value) for key, value in data.items()}
    is_collated = isinstance(data, list) and data and isinstance(data[0], torch.Tensor)
    if is_collated and len({part.shape[:1] for part in data}) == 1 and data[0].ndim:
        return tuple(data)
    return data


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
