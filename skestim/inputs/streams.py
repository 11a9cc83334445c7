"""Sources that make their own batches: any callable that yields them, or a ``DataLoader``."""

import zlib
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from itertools import chain
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset

from skestim.inputs.batch import Batch, Format, merge_single_rows
from skestim.inputs.collated import read_stream_batch
from skestim.inputs.datasets import DatasetInput, digest_of_rows
from skestim.inputs.examples import Examples
from skestim.inputs.gathering import Gatherer
from skestim.inputs.loader import Loader, Seeding, WorkerCheck
from skestim.inputs.samplers import at_epoch
from skestim.inputs.source import DEFAULT_BATCH_SIZE, Feed, Identity, Source
from skestim.runtime.interrupts import interruptible

_END = object()
_WORKER_PARAMS = ("num_workers", "worker_init_fn", "persistent_workers", "multiprocessing_context")


def as_source(input_fn: object) -> Source:
    """Accept a `Source`, an `input_fn`, a ``DataLoader`` or a ``Dataset``."""
    if isinstance(input_fn, Source):
        return input_fn
    if isinstance(input_fn, Dataset):
        return DatasetInput(input_fn, DEFAULT_BATCH_SIZE, shuffle=True)
    if isinstance(input_fn, DataLoader):
        return Stream(lambda: input_fn)
    if not callable(input_fn):
        raise TypeError(
            f"input_fn must be a callable that returns batches, got {type(input_fn).__name__}. "
            f"For data in memory, use array_input_fn(X, y)."
        )
    return Stream(input_fn)


class BatchSource(Source):
    """A source that reads one batch after another. A subclass needs only `read`.

    Attributes
    ----------
    n_batches : int or None
        The length of a pass, if it is known. A schedule needs it to plan by epochs.
    """

    runs_users_code = True
    n_batches: int | None = None

    @abstractmethod
    def read(self) -> Iterator[Examples]:
        """Make one pass. For a random order, draw from torch's generator, which is seeded."""

    def sample(self) -> Examples:
        return next(self.read())

    def identity(self) -> Identity:
        return {"data": None}

    def fingerprint(self) -> Identity:
        # The features are left out, since they may be augmented at random.
        labels = self.sample().labels
        return {"data": [self.n_batches, labels is not None and Examples(labels).digest()]}

    def open(self, format: Format, *, training: bool) -> Feed:
        checksum = 0

        def gathered() -> Iterator[Batch]:
            nonlocal checksum
            n_rows = checksum = 0
            for examples in self.read():
                if format.shard is not None and examples.labels is not None:
                    checksum = zlib.crc32(Examples(examples.labels).digest().encode(), checksum)
                yield from Gatherer(examples, format).as_one_batch(
                    training=training, first_row=n_rows
                )
                n_rows += len(examples)

        def batches(seed: int) -> Generator[Batch, None, None]:
            yield from merge_single_rows(gathered()) if format.min_rows > 1 else gathered()

        return Feed(
            batches,
            self.n_batches,
            is_users_own=True,
            checksum=lambda: checksum,
            set_epoch=self.set_epoch,
        )


class Stream(BatchSource):
    """The user's own `input_fn`. It is called once for each pass."""

    def __init__(self, input_fn: Callable[[], Iterable[Any]]) -> None:
        self.input_fn = self.origin = input_fn
        self._first: Any = _END
        self._rest: Iterator[Any] | None = None
        self._loaders: tuple[DataLoader[Any], DataLoader[Any]] | None = None  # Given, and used.
        self._worker_check = WorkerCheck("the loader's dataset")

    def _start(self) -> None:
        """Begin a pass, unless `sample` has begun one: an iterator may not be restartable."""
        if self._rest is not None:
            return
        with interruptible():
            batches = self.input_fn()
            try:
                self.n_batches = len(batches)  # type: ignore[arg-type]
            except TypeError:
                self.n_batches = None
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
            return self._worker_check(given, given.dataset, given.num_workers, self.n_batches)
        if self._loaders is None and given.num_workers and isinstance(given.dataset, Sized):
            params = {name: getattr(given, name) for name in _WORKER_PARAMS}
            params["collate_fn"] = list if given.batch_sampler is None else given.collate_fn
            Loader(given.dataset, params, "The loader's dataset", Seeding.TORCH).check_workers()
        twin = self._loaders[1] if self._loaders and self._loaders[0] is given else None
        self._loaders = given, at_epoch(given, epoch, twin)
        return self._loaders[1]

    def read(self) -> Iterator[Examples]:
        self._start()
        assert self._rest is not None
        batches = chain([self._first], self._rest)
        self.close()
        return map(read_stream_batch, batches)

    def sample(self) -> Examples:
        self._start()
        return read_stream_batch(self._first)

    def identity(self) -> Identity:
        # A stream may be random by design, so only rows that can be indexed identify it.
        batches = self.input_fn()
        rows = getattr(batches, "dataset", batches)
        if not isinstance(rows, list | tuple | Dataset) or isinstance(rows, IterableDataset):
            return {"data": None}
        return {"data": digest_of_rows(rows), "batch_size": getattr(batches, "batch_size", None)}

    def close(self) -> None:
        self._first, self._rest = _END, None
