"""Load the batches of a ``Dataset``, with the user's ``loader_params``."""

import copy
import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from enum import Enum
from itertools import chain, count, islice
from typing import Any, NamedTuple

import joblib
import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, get_worker_info

from skestim.checks import listing
from skestim.inputs import ordering
from skestim.inputs.batch import Shard
from skestim.inputs.collated import arrays_in, collate, collate_inputs, collate_stream_rows
from skestim.runtime import generators
from skestim.runtime.randomness import fork_rng

_TRIED_ROWS = 8
_ROUNDS = 4  # Workers take turns. Those that agree in so many batches are taken to repeat.
_CPU = torch.device("cpu")
_SET_BY_ESTIMATOR = {"batch_size": "batch_size", "shuffle": "shuffle", "generator": "random_state"}
_BATCHING_PARAMS = ("collate_fn", "sampler", "batch_sampler", "drop_last")
_OWN_COLLATES = (collate, collate_inputs, collate_stream_rows)

Collate = Callable[[list[Any]], Any]
Begun = dict[str, tuple[list[Any], Iterator[Any]]]
"""By an iterable's name: the first items of a pass, and the rest of it."""


class Seeding(Enum):
    """Which global generators get a seed of their own for each batch that is loaded."""

    NONE = "none"  # The dataset draws from the generators of the loop that reads it.
    TORCH = "torch"
    ALL = "torch, numpy and Python"

    def fork(self, seed: int) -> AbstractContextManager[None]:
        if self is Seeding.NONE:
            return nullcontext()
        return fork_rng(_CPU, seed, python=self is Seeding.ALL)


class BatchRequest(NamedTuple):
    """A batch to load. Its own seed makes it the same in any worker, and after a resume."""

    rows: np.ndarray
    seed: int
    checks_order: bool = False


class Loaded(NamedTuple):
    """A collated batch, and the numbers of its rows."""

    batch: Any
    rows: np.ndarray


class Loader:
    """A dataset, and how to load it. `default` collates its items if `params` name no function.

    Loaders that share their `begun` look into the same pass of an iterable, and so lose no items.

    Attributes
    ----------
    is_iterable : bool
        Whether it can only be read from start to end.
    batching : dict
        The parameters that decide what the batches hold.
    """

    def __init__(
        self,
        dataset: Any,
        params: Any,
        name: str,
        seeding: Seeding,
        default: Collate = collate,
        begun: Begun | None = None,
    ) -> None:
        self.dataset, self.name, self._begun = dataset, name, begun
        params = _checked_params(params)
        self.batching = {key: params.pop(key) for key in _BATCHING_PARAMS if key in params}
        self._params, self.n_workers = params, params.get("num_workers", 0)
        self.has_workers = bool(self.n_workers)
        self._peeked: _PeekedStream | None = None
        self.collate = self.batching.get("collate_fn", default)
        self.has_collate_fn = self.collate is not default
        self.is_iterable = isinstance(dataset, IterableDataset)
        self.has_sampler = not self.batching.keys().isdisjoint(["sampler", "batch_sampler"])
        is_plain = isinstance(dataset, list | np.ndarray) or type(dataset) is TensorDataset
        self.runs_users_code = not is_plain or self.has_sampler or self.has_collate_fn
        self.seeding = seeding if self.runs_users_code else Seeding.NONE
        if self.n_rows is None and not self.is_iterable:
            raise TypeError(f"{name} has no length. Give {type(dataset).__name__} a __len__.")
        if self.n_rows == 0:
            raise ValueError(f"{name} has no rows: found 0 sample(s), and at least 1 is needed.")
        if self.is_iterable and self.has_sampler:
            raise ValueError(f"{name} is an IterableDataset, which a sampler cannot index.")

    @property
    def n_rows(self) -> int | None:
        try:
            return len(self.dataset)
        except (TypeError, NotImplementedError):
            return None

    def batches_of_rows(self) -> Callable[[list[BatchRequest]], Iterable[Any]]:
        """Return a function that loads requests. Persistent workers last as long as it does."""
        batches, pending = (
            _BatchDataset(self.dataset, self.collate, self.seeding),
            list[BatchRequest](),
        )
        if not self.has_workers:
            return lambda requests: map(batches.__getitem__, requests)
        generator = torch.Generator()
        params = {**self._params, "in_order": True, "generator": generator}
        loader = DataLoader(batches, None, sampler=pending, collate_fn=_identity, **params)  # type: ignore[arg-type,var-annotated]

        def load(requests: list[BatchRequest]) -> Iterable[Any]:
            pending[:] = requests
            generator.manual_seed(requests[-1].seed)  # For a `worker_init_fn` to go by.
            return loader

        return load

    def _spread_rows(self, n_rows: int) -> np.ndarray:
        """Return the numbers of a few rows from all over the dataset."""
        length = self.n_rows or 0
        return np.linspace(0, length - 1, min(length, n_rows), dtype=np.int64)

    def check_workers(self) -> None:
        """Warn if the workers copy a generator that the dataset draws from."""
        if not self.has_workers or not self.runs_users_code:
            return
        n_workers, load = self.n_workers, self.batches_of_rows()
        request, nothing = BatchRequest(self._spread_rows(_TRIED_ROWS), 0), np.zeros(0, np.int64)
        # Under one seed, the first worker's two batches differ only by a generator of its own.
        first, *others, second = map(digest_of, load([request] * (n_workers + 1)))
        if first != second:
            in_next_epoch, _ = map(digest_of, load([request, BatchRequest(nothing, 1)]))
            if first in (*others, in_next_epoch):
                _warn_of_copied_generator(self.name)

    def _peek(self, n_items: int, checks_order: bool) -> tuple[Any, int]:
        """Return an iterable's first batch, and its size. The next pass still has those items."""
        with self.seeding.fork(0):
            begun = {} if self._begun is None else self._begun
            if self.name not in begun:
                rest = iter(self.dataset)
                begun[self.name] = list(islice(rest, n_items)), rest
            items, rest = begun[self.name]
            if not items:
                raise self._no_items()
            self._peeked = _PeekedStream(chain(items, rest))
            if checks_order:
                _check_keeps_order(self.collate, items, self.seeding)
            return self.collate(list(map(copy.copy, items))), len(items)

    def first_batch(self, n_items: int, *, checks_order: bool = False) -> Loaded:
        """Load a few items, from all over the dataset if it can be indexed."""
        if self.is_iterable:
            batch, size = self._peek(n_items, checks_order)
            return Loaded(batch, np.arange(size))
        rows = self._spread_rows(n_items)
        (batch,) = self.batches_of_rows()([BatchRequest(rows, 0, checks_order)])
        return Loaded(batch, rows)

    def all_batches(self, batch_size: int) -> Iterator[tuple[Any, int]]:
        """Yield every item once and in order, in batches, each with its size."""
        if self.is_iterable:
            return ((batch, n) for batch, _, n in self.stream(batch_size, 0, in_order=True))
        sizes = ordering.batch_sizes(self.n_rows or 0, batch_size)
        batches = ordering.cut(np.arange(sum(sizes)), sizes)
        requests = [BatchRequest(rows, seed) for seed, rows in enumerate(batches)]
        return zip(self.batches_of_rows()(requests), sizes, strict=True)

    def is_random(self) -> bool:
        """Tell whether the same rows give other items under another seed."""
        if self.is_iterable or self.has_workers or not self.runs_users_code:
            return False
        requests = [BatchRequest(self._spread_rows(_TRIED_ROWS), seed) for seed in range(2)]
        return len(set(map(digest_of, self.batches_of_rows()(requests)))) > 1

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_peeked": None, "_begun": None}

    def rewind(self) -> None:
        """Have the next pass start anew."""
        self._peeked = None

    def _no_items(self) -> ValueError:
        return ValueError(
            f"{self.name} gave no items. It is read again for every pass, so its __iter__ must "
            f"start anew each time."
        )

    def stream(
        self, batch_size: int, seed: int, *, in_order: bool, shard: Shard | None = None
    ) -> Iterator[tuple[Any, range, int]]:
        """Yield an iterable's batches: each with its places among the items of the whole batch."""
        # Workers take turns, and so would change the order.
        params = {} if in_order else self._params
        peeked = None if params.get("num_workers") else self._peeked
        self._peeked = None
        loader = DataLoader(
            peeked or self.dataset,
            batch_size,
            collate_fn=_CollateShard(self.collate, shard, in_order, self.seeding),
            drop_last=bool(self.batching.get("drop_last")) and not in_order,
            generator=torch.Generator().manual_seed(seed),
            **params,
        )
        with self.seeding.fork(seed):
            batches = iter(loader)
        for number in count(1):
            with self.seeding.fork(seed + number):
                batch = next(batches, None)
            if batch is None and number == 1:
                raise self._no_items()
            if batch is None:
                return
            yield batch

    def cut(self, order: np.ndarray, batch_size: int, min_rows: int) -> list[np.ndarray]:
        """Cut rows into the batches of training."""
        if self.batching.get("drop_last"):
            if len(order) < batch_size:
                raise ValueError(
                    f"drop_last leaves nothing of {len(order)} rows. Lower batch_size."
                )
            order = order[: len(order) // batch_size * batch_size]
        return ordering.cut(order, ordering.batch_sizes(len(order), batch_size, min_rows))


def _checked_params(params: Any) -> dict[str, Any]:
    if not isinstance(params or {}, Mapping):
        raise TypeError(
            f'loader_params must be a dict such as {{"num_workers": 2}}, got {params!r}.'
        )
    if (params or {}).get("batch_size", 0) is None:
        raise ValueError("Batches that are made already go to the core: Estimator(...).train(X).")
    params = {name: value for name, value in (params or {}).items() if value is not None}
    known = list(inspect.signature(DataLoader.__init__).parameters)[2:]
    for name in params:
        if name in _SET_BY_ESTIMATOR:
            raise ValueError(
                f"loader_params has {name}. Set the estimator's {_SET_BY_ESTIMATOR[name]}."
            )
        if name not in known:
            raise ValueError(f"A DataLoader has no setting {name!r}. It has {listing(known, 20)}.")
    if "batch_sampler" in params and ("sampler" in params or params.get("drop_last")):
        raise ValueError("loader_params has a batch_sampler, which excludes sampler and drop_last.")
    return dict(params)


def _identity(batch: Any) -> Any:
    return batch


class _BatchDataset:
    """A dataset whose items are whole batches. To ``worker_init_fn`` it is the user's."""

    def __init__(self, dataset: Any, collate_fn: Collate, seeding: Seeding) -> None:
        vars(self).update(_dataset=dataset, _collate=collate_fn, _seeding=seeding)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_dataset" not in vars(self):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, request: BatchRequest) -> Any:
        dataset, rows = self._dataset, request.rows.tolist()
        if not rows:
            return None
        is_tensors = type(dataset) is TensorDataset and self._collate in _OWN_COLLATES
        if is_tensors and not any(tensor.is_sparse for tensor in dataset.tensors):
            return dataset[torch.tensor(rows)]
        # A worker's generators are its own, and would start alike in every epoch.
        seeding = self._seeding if get_worker_info() is None else Seeding.ALL
        with seeding.fork(request.seed):
            get_many = getattr(dataset, "__getitems__", None)
            items = get_many(rows) if get_many else [dataset[row] for row in rows]
            if request.checks_order:
                _check_keeps_order(self._collate, items, seeding)
            return self._collate(items)


class _PeekedStream(IterableDataset[Any]):
    """A pass that has been looked into. A stream may not give its first items a second time."""

    def __init__(self, items: Iterator[Any]) -> None:
        self._items = items

    def __iter__(self) -> Iterator[Any]:
        return self._items


class _CollateShard:
    """Collates one process's share of an iterable's batch."""

    def __init__(
        self, collate_fn: Collate, shard: Shard | None, checks_order: bool, seeding: Seeding
    ) -> None:
        self._seeding = seeding
        self._collate, self._shard, self._checks_order = collate_fn, shard, checks_order

    def __call__(self, items: list[Any]) -> tuple[Any, range, int]:
        if self._checks_order:
            _check_keeps_order(self._collate, items, self._seeding)
            self._checks_order = False
        span = range(len(items)) if self._shard is None else self._shard.span(len(items), 2)
        return self._collate([items[i] for i in span]) if span else None, span, len(items)


def _check_keeps_order(collate_fn: Collate, items: Any, seeding: Seeding) -> None:
    """Raise if the function sorts a batch, as many do by length. Its rows could not be matched."""

    def digest(*pair: Any) -> str:
        with seeding.fork(0):
            return digest_of(collate_fn(list(map(copy.copy, pair))))

    if collate_fn in _OWN_COLLATES or not isinstance(items, list):
        return
    first, *others = items[:6]
    for other in others:
        if digest(first, other) == digest(other, first) != digest(first, first):
            raise ValueError(
                "collate_fn changes the order of the items, so that its rows cannot be matched "
                "with y, weights or predictions. Leave the sorting out: pack_padded_sequence needs "
                "none with enforce_sorted=False."
            )


def digest_of(batch: Any) -> str:
    """Return a fingerprint of a batch's values."""
    return str(joblib.hash(arrays_in(batch)))


def _warn_of_copied_generator(name: str) -> None:
    """Say that a dataset's random choices are the same in each worker or each epoch."""
    warnings.warn(
        f"{name} has a random generator of its own, and each worker gets a copy of that, so what "
        f"it draws comes again in each worker or epoch. If it draws, use the global generator of "
        f"torch, numpy or Python, or seed yours from get_worker_info().seed in a worker_init_fn.",
        stacklevel=2,
    )


class WorkerCheck:
    """Warns if the workers of an ``IterableDataset`` repeat each other, or the epoch before.

    Each has a copy of the dataset. Only the dataset's own code can mend that, and a fit would show
    no other sign of it.
    """

    def __init__(self, name: str) -> None:
        self._name, self._n_passes = name, 0
        self._first_start: list[str] = []

    def __call__(
        self, batches: Iterable[Any], dataset: Any, n_workers: int, n_batches: int | None
    ) -> Iterator[Any]:
        """Pass the batches on. `n_batches` is what one process would make, if that is known."""
        self._n_passes += 1
        if not n_workers or self._n_passes > 2:
            yield from batches
            return
        start, count = [], 0
        for count, batch in enumerate(batches, start=1):
            if count <= _ROUNDS * n_workers:
                start.append(digest_of(batch))
            if count == _ROUNDS * n_workers:
                self._check_start(start, dataset, n_workers)
            yield batch
        if count < _ROUNDS * n_workers:
            self._check_start(start, dataset, n_workers)
        # Each worker's last batch may be short, which makes a few more.
        if (
            n_batches
            and n_workers > 1
            and count >= max(n_workers * n_batches, n_batches + n_workers)
        ):
            self._warn_of_repeats(n_workers)

    def _check_start(self, start: list[str], dataset: Any, n_workers: int) -> None:
        has_generator = any(map(generators.is_own, getattr(dataset, "__dict__", {}).values()))
        if n_workers > 1 and start[0::n_workers] == start[1::n_workers]:
            self._warn_of_repeats(n_workers)
        elif has_generator and start == self._first_start:
            _warn_of_copied_generator(self._name)
        self._first_start = start

    def _warn_of_repeats(self, n_workers: int) -> None:
        if self._n_passes <= 2:
            warnings.warn(
                f"Each of the {n_workers} workers reads all of {self._name}, so an epoch is "
                f"{n_workers} times as long. Have __iter__ pick a worker's share by "
                f"torch.utils.data.get_worker_info(), or set num_workers to 0 or 1.",
                stacklevel=2,
            )
        self._n_passes = 3
