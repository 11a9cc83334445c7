"""A joblib backend that collects a search's tasks, so that they can be run together.

scikit-learn's own `fit` therefore does all else: splitting, routing, scoring, ranking, refitting.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import joblib
import sklearn
from joblib.parallel import ParallelBackendBase

from skestim.runtime.global_settings import global_settings, using_settings
from skestim.search.progress import SearchProgress
from skestim.search.waves import MAX_WAVE, Report, Task, run_tasks

# The backend reports this many workers, so that `pre_dispatch` holds no task back.
_ALL_AT_ONCE = 10_000
# Enough for a full stack on a CPU, and few enough for workers to even their loads out.
_TASKS_PER_CHUNK = 32


@dataclass
class _Job:
    task: Task
    on_done: Callable[[Any], None]
    result: Any = None


class Collector(ParallelBackendBase):
    """Runs the tasks when the first result is asked for, here or on `n_jobs` workers.

    With `n_gpus`, the chunks of tasks are dealt out to the GPUs in turn.
    """

    def __init__(self, n_jobs: int | None, n_gpus: int, verbose: bool) -> None:
        super().__init__(nesting_level=0)
        self.report: Report = []
        self._n_jobs, self._n_gpus, self._verbose = n_jobs, n_gpus, verbose
        self._pending: list[_Job] = []

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Serve joblib's next call. Later ones, as in the refit, get the caller's backend."""
        self._config = joblib.parallel_config(backend=self)
        with self._config:
            yield

    def start_call(self) -> None:
        self._config.unregister()

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        return _ALL_AT_ONCE

    def submit(self, func: Task, callback: Any = None) -> _Job:
        self._pending.append(job := _Job(func, callback))
        return job

    def retrieve_result(self, out: _Job, timeout: float | None = None) -> Any:
        if out.result is None:
            jobs, self._pending = self._pending, []
            with closing(SearchProgress(len(jobs), self._verbose)) as progress:
                results = self._run([job.task for job in jobs], progress)
            for job, result in zip(jobs, results, strict=True):
                job.result = result
                job.on_done(job)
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
        for chunk_results, report in joblib.Parallel(n_jobs, return_as="generator", batch_size=1)(
            joblib.delayed(_run_with_settings)(
                settings, chunk, max_bytes, index % self._n_gpus if self._n_gpus > 1 else None
            )
            for index, chunk in enumerate(chunks)
        ):
            results += chunk_results
            self.report += report
            progress.show(len(results))
        return results


def _run_with_settings(settings: dict[str, Any], *arguments: Any) -> tuple[list[Any], Report]:
    with using_settings(settings):
        return run_tasks(*arguments)
