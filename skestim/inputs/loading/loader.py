"""Load the batches of a ``Dataset``, with the user's ``loader_params``."""

import copy
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from itertools import chain, count, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, get_worker_info

from skestim.checks import listing
from skestim.inputs import ordering
from skestim.inputs.batch import Shard
from skestim.inputs.collated import collate
from skestim.inputs.loading import samplers
from skestim.inputs.loading.workers import digest_of, warn_of_copied_generator
from skestim.runtime.randomness import fork_rng

_TRIED_ROWS, _MAX_DRAWS = 8, 100
_CPU = torch.device("cpu")
_OF_ESTIMATOR = {"batch_size": "batch_size", "shuffle": "shuffle", "generator": "random_state"}
_OF_BATCHING = ("collate_fn", "sampler", "batch_sampler", "drop_last")


class Job(NamedTuple):
    """A batch to load. Its own seed makes it the same in any worker, and after a resume."""

    rows: np.ndarray
    seed: int
    checks_order: bool = False


class Loader:
    """A dataset, and how to load it.

    Attributes
    ----------
    n_rows : int or None
    is_iterable : bool
        Whether it can only be read from start to end.
    batching : dict
        The parameters that decide what the batches hold.
    """

    def __init__(self, dataset: Any, params: Any, name: str, *, is_seeded: bool) -> None:
        self.dataset, self.name, params = dataset, name, _checked(params)
        self.batching = {key: params.pop(key) for key in _OF_BATCHING if key in params}
        self._params, self.n_workers = params, params.get("num_workers", 0)
        self.has_workers = bool(self.n_workers)
        self._begun: _Begun | None = None
        self.collate = self.batching.get("collate_fn", collate)
        self.is_iterable = isinstance(dataset, IterableDataset)
        self.has_sampler = not self.batching.keys().isdisjoint(["sampler", "batch_sampler"])
        is_plain = isinstance(dataset, list | np.ndarray) or type(dataset) is TensorDataset
        self.runs_users_code = not is_plain or self.has_sampler or self.collate is not collate
        self._seeds_python = is_seeded and self.runs_users_code
        try:
            self.n_rows: int | None = len(dataset)
        except (TypeError, NotImplementedError):
            self.n_rows = None
        if self.n_rows is None and not self.is_iterable:
            raise TypeError(f"{name} has no length. Give {type(dataset).__name__} a __len__.")
        if self.n_rows == 0:
            raise ValueError(f"{name} has no rows: found 0 sample(s), and at least 1 is needed.")
        if self.is_iterable and self.has_sampler:
            raise ValueError(f"{name} is an IterableDataset, which a sampler cannot index.")

    def _fork_rng(self, seed: int) -> AbstractContextManager[None]:
        return fork_rng(_CPU, seed, python=self._seeds_python)

    def batches_of_rows(self) -> Callable[[list[Job]], Iterable[Any]]:
        """Return a function that loads jobs. Persistent workers last as long as it does."""
        batches, pending = _Batches(self.dataset, self.collate, self._seeds_python), list[Job]()
        if not self.has_workers:
            return lambda jobs: map(batches.__getitem__, jobs)
        generator = torch.Generator()
        params = {**self._params, "in_order": True, "generator": generator}
        loader = DataLoader(batches, None, sampler=pending, collate_fn=_as_it_is, **params)  # type: ignore[arg-type,var-annotated]

        def load(jobs: list[Job]) -> Iterable[Any]:
            pending[:] = jobs
            generator.manual_seed(jobs[-1].seed)  # For a `worker_init_fn` to go by.
            return loader

        return load

    def spread_rows(self, n_rows: int) -> np.ndarray:
        """Return the numbers of a few rows from all over the dataset."""
        length = self.n_rows or 0
        return np.linspace(0, length - 1, min(length, n_rows), dtype=np.int64)

    def check_workers(self) -> None:
        """Warn if the workers copy a generator that the dataset draws from."""
        n_workers, load = self.n_workers, self.batches_of_rows()
        if not n_workers or not self.runs_users_code:
            return
        job, nothing = Job(self.spread_rows(_TRIED_ROWS), 0), np.zeros(0, np.int64)
        # Under one seed, the first worker's two batches differ only by a generator of its own.
        first, *others, second = map(digest_of, load([job] * (n_workers + 1)))
        if first != second:
            in_next_epoch, _ = map(digest_of, load([job, Job(nothing, 1)]))
            if first in (*others, in_next_epoch):
                warn_of_copied_generator(self.name)

    def peek(self, n_items: int, *, checks_order: bool) -> tuple[Any, int]:
        """Return an iterable's first batch, and its size. The next pass still has those items."""
        with self._fork_rng(0):
            rest = iter(self.dataset)
            items = list(islice(rest, n_items))
            if not items:
                raise self._no_items()
            self._begun = _Begun(chain(items, rest))
            if checks_order:
                _check_keeps_order(self.collate, items, self._seeds_python)
            return self.collate(list(map(copy.copy, items))), len(items)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_begun": None}

    def rewind(self) -> None:
        """Have the next pass start anew."""
        self._begun = None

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
        begun, self._begun = None if params.get("num_workers") else self._begun, None
        loader = DataLoader(
            begun or self.dataset,
            batch_size,
            collate_fn=_Share(self.collate, shard, in_order, self._seeds_python),
            drop_last=bool(self.batching.get("drop_last")) and not in_order,
            generator=torch.Generator().manual_seed(seed),
            **params,
        )
        with self._fork_rng(seed):
            batches = iter(loader)
        for number in count(1):
            with self._fork_rng(seed + number):
                batch = next(batches, None)
            if batch is None and number == 1:
                raise self._no_items()
            if batch is None:
                return
            yield batch

    def sampled(
        self, rows: np.ndarray, batch_size: int, min_rows: int
    ) -> Callable[[int, int], list[np.ndarray]]:
        """Return a function from a seed and an epoch to the sampler's batches of `rows`.

        A sampler knows all rows of the dataset. Those that are held out are passed over.
        """
        is_kept = np.zeros(self.n_rows or 0, bool)
        is_kept[rows] = True
        is_batched = "batch_sampler" in self.batching
        sampler = self.batching["batch_sampler" if is_batched else "sampler"]
        if callable(sampler):
            with self._fork_rng(0):
                sampler = sampler(self.dataset)

        def length_in(epoch: int) -> int:
            with self._fork_rng(0):
                return len(samplers.for_pass(sampler, 0, epoch))

        def draw(seed: int, epoch: int) -> list[np.ndarray]:
            with self._fork_rng(seed):
                own = samplers.for_pass(sampler, seed, epoch)
                drawn = list(islice(own, len(own)))
            batches = [np.array(x, np.int64) for x in (drawn if is_batched else [drawn])]
            if (last := max(batch.max(initial=0) for batch in batches)) >= len(is_kept):
                raise ValueError(
                    f"The sampler asks for row {last}, and {self.name} has {len(is_kept)}. In a "
                    f"search, each fit has only some of the rows. Give a function that makes the "
                    f"sampler for a dataset, as in sampler=lambda dataset: ..."
                )
            return [kept for batch in batches if len(kept := batch[is_kept[batch]])]

        n_rows = sum(map(len, draw(0, 0)))
        if not n_rows:
            raise ValueError(f"The sampler picks none of the training rows of {self.name}.")
        if is_batched:
            return draw

        def batches(seed: int, epoch: int) -> list[np.ndarray]:
            # Held-out rows take the same share of every epoch, so that a schedule can be planned.
            size = math.ceil(n_rows * length_in(epoch) / length_in(0))
            draws = (draw(seed + attempt, epoch) for attempt in range(_MAX_DRAWS))
            order = islice(chain.from_iterable(chain.from_iterable(draws)), size)
            return self.cut(np.fromiter(order, np.int64), batch_size, min_rows)

        return batches

    def cut(self, order: np.ndarray, batch_size: int, min_rows: int) -> list[np.ndarray]:
        """Cut rows into the batches of training."""
        if self.batching.get("drop_last"):
            if len(order) < batch_size:
                raise ValueError(
                    f"drop_last leaves nothing of {len(order)} rows. Lower batch_size."
                )
            order = order[: len(order) // batch_size * batch_size]
        return ordering.cut(order, ordering.batch_sizes(len(order), batch_size, min_rows))


def _checked(params: Any) -> dict[str, Any]:
    if not isinstance(params or {}, Mapping):
        raise TypeError(
            f'loader_params must be a dict such as {{"num_workers": 2}}, got {params!r}.'
        )
    if (params or {}).get("batch_size", 0) is None:
        raise ValueError("Batches that are made already go to the core: Estimator(...).train(X).")
    params = {name: value for name, value in (params or {}).items() if value is not None}
    known = list(inspect.signature(DataLoader.__init__).parameters)[2:]
    for name in params:
        if name in _OF_ESTIMATOR:
            raise ValueError(
                f"loader_params has {name}. Set the estimator's {_OF_ESTIMATOR[name]}."
            )
        if name not in known:
            raise ValueError(f"A DataLoader has no setting {name!r}. It has {listing(known, 20)}.")
    if "batch_sampler" in params and ("sampler" in params or params.get("drop_last")):
        raise ValueError("loader_params has a batch_sampler, which excludes sampler and drop_last.")
    return dict(params)


def _as_it_is(batch: Any) -> Any:
    return batch


class _Batches:
    """A dataset whose items are whole batches. To ``worker_init_fn`` it is the user's."""

    def __init__(
        self, dataset: Any, collate_fn: Callable[[list[Any]], Any], seeds_python: bool
    ) -> None:
        vars(self).update(_dataset=dataset, _collate=collate_fn, _seeds_python=seeds_python)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_dataset" not in vars(self):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, job: Job) -> Any:
        dataset, rows = self._dataset, job.rows.tolist()
        if not rows:
            return None
        if type(dataset) is TensorDataset and self._collate is collate:
            return tuple(tensor[torch.tensor(rows)] for tensor in dataset.tensors)
        # A worker's generators are its own, and would start alike in every epoch.
        python = self._seeds_python or get_worker_info() is not None
        with fork_rng(_CPU, job.seed, python=python):
            get_many = getattr(dataset, "__getitems__", None)
            items = get_many(rows) if get_many else [dataset[row] for row in rows]
            if job.checks_order:
                _check_keeps_order(self._collate, items, python)
            return self._collate(items)


class _Begun(IterableDataset[Any]):
    """A pass that has been looked into. A stream may not give its first items a second time."""

    def __init__(self, items: Iterator[Any]) -> None:
        self._items = items

    def __iter__(self) -> Iterator[Any]:
        return self._items


class _Share:
    """Collates one process's share of an iterable's batch."""

    def __init__(
        self, collate_fn: Any, shard: Shard | None, checks_order: bool, seeds_python: bool
    ) -> None:
        self._seeds_python = seeds_python
        self._collate, self._shard, self._checks_order = collate_fn, shard, checks_order

    def __call__(self, items: list[Any]) -> tuple[Any, range, int]:
        if self._checks_order:
            _check_keeps_order(self._collate, items, self._seeds_python)
            self._checks_order = False
        span = range(len(items)) if self._shard is None else self._shard.span(len(items), 2)
        return self._collate([items[i] for i in span]) if span else None, span, len(items)


def _check_keeps_order(collate_fn: Any, items: Any, seeds_python: bool) -> None:
    """Raise if the function sorts a batch, as many do by length. Its rows could not be matched."""

    def digest(*pair: Any) -> str:
        with fork_rng(_CPU, 0, python=seeds_python):
            return digest_of(collate_fn(list(map(copy.copy, pair))))

    if collate_fn is collate or not isinstance(items, list):
        return
    first, *others = items[:6]
    for other in others:
        if digest(first, other) == digest(other, first) != digest(first, first):
            raise ValueError(
                "collate_fn changes the order of the items, so that its rows cannot be matched "
                "with y, weights or predictions. Leave the sorting out: pack_padded_sequence needs "
                "none with enforce_sorted=False."
            )
