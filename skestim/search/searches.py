"""`BatchedGridSearchCV` and `BatchedRandomizedSearchCV`.

A joblib backend collects a search's tasks, so that they can be run together. scikit-learn's own
`fit` therefore does all else: splitting, routing, scoring, ranking, refitting.
"""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any, Self

import joblib
import sklearn
from joblib.parallel import ParallelBackendBase
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV
from tqdm import tqdm

from skestim.core import docstrings
from skestim.core.params import SHARES_MODULES
from skestim.hooks.reporting import SECONDS_BETWEEN_LOG_LINES, open_bar
from skestim.runtime.accelerator import accelerator_type, device_count
from skestim.runtime.torch_settings import global_settings, using_settings
from skestim.search.waves import MAX_WAVE, Report, Task, run_tasks
from skestim.storage import Stored

_SHARED = """\
Fits that run the same kernels are trained as one stacked model, each with its own rows, seed,
learning rate, decay, schedule and stopping. All others are trained one by one. Scores equal
scikit-learn's up to rounding, except that a stack makes random draws of its own.

The arguments and results are scikit-learn's. With ``verbose=1`` there is a progress bar.
Fits wait for each other in memory, within scikit-learn's ``working_memory`` for each worker.
With several GPUs and no ``n_jobs``, there is a worker for each.

Attributes
----------
stacks_ : list of dict
    A row for each stack, and for each fit that was trained alone: ``n_fits``, and a ``note``
    that is "stacked" or else says why not, in words that may change."""


class Batched(Stored):
    """Runs a search's `fit` with its tasks collected."""

    estimator: Any
    n_jobs: int | None
    verbose: int

    def fit(self, X: Any, y: Any = None, **params: Any) -> Self:
        """Fit and score every candidate on every split, and refit the best.

        Parameters
        ----------
        X, y : data with one entry per row
        **params : dict
            For the estimator's ``fit``, the scorer and the splitter, as in scikit-learn.

        Returns
        -------
        self
        """
        backend = CollectingBackend(self.n_jobs, _count_gpus(self.estimator), bool(self.verbose))
        with backend.collecting():
            super().fit(X, y, **params)  # type: ignore[misc]
        self.stacks_ = backend.report
        return self


def _count_gpus(estimator: Any) -> int:
    """Return the number of GPUs that the fits may be spread over."""
    params = estimator.get_params() if hasattr(estimator, "get_params") else {}
    devices = [str(value) for name, value in params.items() if name.split("__")[-1] == "device"]
    kind = accelerator_type()
    return device_count(kind) if kind and {"auto", kind}.intersection(devices) else 0


@docstrings.documented(shared=_SHARED)
class BatchedGridSearchCV(Batched, GridSearchCV):
    """scikit-learn's ``GridSearchCV``, with its fits trained together.

    {shared}

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from skestim import BatchedGridSearchCV, TorchClassifier, nn
    >>> model = TorchClassifier(nn.MLP, max_epochs=20, random_state=0)
    >>> search = BatchedGridSearchCV(model, {"lr": [0, 0.01]}).fit(*load_iris(return_X_y=True))
    >>> search.best_params_, search.stacks_
    ({'lr': 0.01}, [{'n_fits': 10, 'note': 'stacked'}])
    """


@docstrings.documented(shared=_SHARED)
class BatchedRandomizedSearchCV(Batched, RandomizedSearchCV):
    """scikit-learn's ``RandomizedSearchCV``, with its fits trained together.

    {shared}
    """


class SearchProgress:
    """A bar in a terminal or a notebook, and now and then a line in a log file."""

    def __init__(self, n_fits: int, verbose: bool) -> None:
        self._n_fits, self._verbose = n_fits, verbose
        self._started = self._logged = time.monotonic()
        self._bar = open_bar(n_fits, f"{n_fits} fits") if verbose else None

    def show(self, n_done: float) -> None:
        """Take note of the fits that are done. Those under way count by their share."""
        if self._bar is not None:
            self._bar.update(max(n_done - self._bar.n, 0))
        elif self._verbose:
            now, is_last = time.monotonic(), n_done >= self._n_fits
            if is_last or now - self._logged > SECONDS_BETWEEN_LOG_LINES:
                self._logged, self._verbose = now, not is_last
                elapsed = tqdm.format_interval(now - self._started)
                line = f"{n_done / self._n_fits:.0%} of {self._n_fits} fits, {elapsed}"
                print(line, file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


# The backend reports this many workers, so that `pre_dispatch` holds no task back.
_ALL_AT_ONCE = 10_000
# Enough for a full stack on a CPU, and few enough for workers to even their loads out.
_TASKS_PER_CHUNK = 32


@dataclass
class _Future:
    on_done: Callable[[Any], None]
    result: Any = None


class CollectingBackend(ParallelBackendBase):
    """Runs the tasks when the first result is asked for, here or on `n_jobs` workers.

    With `n_gpus`, the chunks of tasks are dealt out to the GPUs in turn.
    """

    def __init__(self, n_jobs: int | None, n_gpus: int, verbose: bool) -> None:
        super().__init__(nesting_level=0)
        self.report: Report = []
        self._n_jobs, self._n_gpus, self._verbose = n_jobs, n_gpus, verbose
        self._pending: list[_Future] = []
        self._tasks: list[Task] = []

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Serve joblib's next call. Later ones, as in the refit, get the caller's backend."""
        self._config = joblib.parallel_config(backend=self)
        token = SHARES_MODULES.set(True)
        try:
            with self._config:
                yield
        finally:
            SHARES_MODULES.reset(token)

    def start_call(self) -> None:
        self._config.unregister()

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        return _ALL_AT_ONCE

    def submit(self, func: Task, callback: Any = None) -> _Future:
        future = _Future(callback)
        self._tasks.append(func)
        self._pending.append(future)
        return future

    def retrieve_result(self, out: _Future, timeout: float | None = None) -> Any:
        if out.result is None:
            futures, tasks, self._pending, self._tasks = self._pending, self._tasks, [], []
            SHARES_MODULES.set(False)  # The tasks are made, and the refit gets a clone of its own.
            with closing(SearchProgress(len(futures), self._verbose)) as progress:
                results = self._run(tasks, progress)
            for future, result in zip(futures, results, strict=True):
                future.result = result
                future.on_done(future)
        return out.result

    def _run(self, tasks: list[Task], progress: SearchProgress) -> list[Any]:
        n_jobs = self._n_gpus if self._n_jobs is None and self._n_gpus > 1 else self._n_jobs
        n_workers = joblib.effective_n_jobs(n_jobs)
        max_bytes = sklearn.get_config()["working_memory"] * 2**20
        if n_workers == 1:
            results, report = run_tasks(tasks, max_bytes, on_progress=progress.show)
            self.report += report
            return results

        per_round = n_workers * (MAX_WAVE if self._n_gpus else _TASKS_PER_CHUNK)
        size = math.ceil(len(tasks) / (n_workers * math.ceil(len(tasks) / per_round)))
        chunks = [tasks[start : start + size] for start in range(0, len(tasks), size)]
        results, settings = [], global_settings()
        calls = (
            joblib.delayed(_run_with_settings)(settings, chunk, max_bytes, self._gpu_of(index))
            for index, chunk in enumerate(chunks)
        )
        parallel = joblib.Parallel(n_jobs, return_as="generator", batch_size=1)
        for chunk_results, report in parallel(calls):
            results += chunk_results
            self.report += report
            progress.show(len(results))
        return results

    def _gpu_of(self, chunk: int) -> int | None:
        return chunk % self._n_gpus if self._n_gpus > 1 else None


def _run_with_settings(settings: dict[str, Any], *arguments: Any) -> tuple[list[Any], Report]:
    with using_settings(settings):
        return run_tasks(*arguments)
