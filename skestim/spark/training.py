"""On an executor: fit one model together with the other tasks, each on its own partition."""

import ipaddress
import os
import socket
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle
import pyarrow as pa
import torch
import torch.distributed as dist
from pyspark import BarrierTaskContext

from skestim.compat.predictor import core_settings
from skestim.compat.skcompat import BlockFit, SKCompat
from skestim.core.launch import loopback_interface, outcome_of
from skestim.core.replicas import TIMEOUT, Replicas
from skestim.inputs import ordering
from skestim.inputs.batch import Shard
from skestim.inputs.examples import Examples
from skestim.inputs.parquet import BUFFER_ROWS, BlockInput, ParquetFiles
from skestim.runtime.devices import resolve_device
from skestim.runtime.torch_settings import global_settings, using_settings
from skestim.spark.columns import Columns
from skestim.spark.model import predicted, task_gpu
from skestim.spark.spilling import Spill, pooled_sample

_BUFFER_BYTES = 1 << 26
_CHUNK_BYTES = 1 << 26


@dataclass(frozen=True)
class PartitionFit:
    """The function that each task runs. `classified` are the label columns that hold classes."""

    model: SKCompat
    columns: Columns
    classified: list[str]
    stops_early: bool
    settings: dict[str, Any] = field(default_factory=global_settings)

    def __call__(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Yield this task's pickled `Outcome`, in pieces. That of rank 0 has the fitted model."""
        context = BarrierTaskContext.get()
        rank = context.partitionId()
        outcome = outcome_of(lambda: self._run(batches, context), rank)
        for _ in batches:  # Spark waits until its rows have been read.
            pass
        payload = cloudpickle.dumps(tuple(outcome))
        for start in range(0, len(payload), _CHUNK_BYTES):
            piece = pa.array([payload[start : start + _CHUNK_BYTES]], pa.binary())
            yield pa.record_batch({"rank": pa.array([rank], pa.int32()), "piece": piece})

    def _run(self, batches: Iterator[pa.RecordBatch], context: BarrierTaskContext) -> Any:
        rank, n_workers = context.partitionId(), len(context.getTaskInfos())
        with tempfile.TemporaryDirectory(prefix="skestim-") as folder:
            spill = Spill(self.columns, self.classified, n_workers, seed=rank)
            try:
                spill.write(batches, Path(folder))
            finally:
                # Wait before starting the process group, so that slow input cannot time it out.
                succeeded = context.allGather("" if sys.exception() else "ok")
            if not all(succeeded):
                return None
            with process_group(context), using_settings(self.settings):
                result = self._fit(spill, context)
        return None if rank else result

    def _fit(self, spill: Spill, context: BarrierTaskContext) -> tuple[SKCompat, pa.DataType]:
        files = {role: ParquetFiles(path, self.columns.names) for role, path in spill.paths.items()}
        local = ({role: f.n_rows for role, f in files.items()}, spill.class_totals, spill.samples())
        replicas = Replicas(dist.group.WORLD)
        counts, totals, samples = zip(*replicas.gather(local), strict=True)
        table, model = pooled_sample(list(samples)), self.model
        core = core_settings(model)
        given = {"device": core.device, "distributed": False}
        core.set_params(device=task_device(context, core.device), distributed=True)
        class_weight = getattr(model, "class_weight", None)
        if isinstance(class_weight, str):
            model.set_params(class_weight=_balanced(sum(totals, Counter())))

        n_rows = sum(count.get("training", 0) for count in counts)
        fit = BlockFit(model, *self.columns.labelled(table), n_rows)

        def convert(block: pa.Table) -> Examples:
            return fit.read(*self.columns.labelled(block))

        def source(role: str) -> _Partition:
            rows = min(BUFFER_ROWS, int(_BUFFER_BYTES / spill.row_bytes))
            blocks = (files.get(role), convert, fit.batch_size, rows, 1, model.shuffle)
            return _Partition(fit.sample, [count.get(role, 0) for count in counts], *blocks)

        validation = source("validation") if any("validation" in c for c in counts) else None
        if validation is None and self.stops_early:
            raise ValueError("Early stopping has no row to validate on. Hold more rows out.")
        fit.train(source("training"), validation, replicas, stops_early=self.stops_early)
        result_type = predicted(model, self.columns, table.slice(0, 1)).type

        for estimator in (core, model.estimator_):
            estimator.set_params(**given)
        if class_weight is not None:
            model.set_params(class_weight=class_weight)
        return model, result_type


def _balanced(totals: Counter[Any]) -> dict[Any, float]:
    return {label: totals.total() / len(totals) / total for label, total in totals.items()}


class _Partition(BlockInput):
    """A task's rows, if it has any. `sample` represents all rows, and is the same in every task."""

    complete = True

    def __init__(self, sample: Examples, rows_by_rank: list[int], *blocks: Any) -> None:
        super().__init__(*blocks)
        self._sample, self._rows_by_rank = sample, rows_by_rank

    def sample(self) -> Examples:
        return self._sample

    def identity(self) -> dict[str, Any]:
        return {"data": [self._sample.digest(), self._rows_by_rank], "batch_size": self.batch_size}

    def _shard_sizes(self, shard: Shard, min_rows: int) -> list[int]:
        # Partitions are equally long, so the tasks take turns with the rows that do not divide.
        size, n_ranks = self.batch_size, shard.n_ranks
        firsts = ((shard.rank - step * size) % n_ranks for step in range(n_ranks))
        return [max(len(range(first, size, n_ranks)), min_rows) for first in firsts]

    def _shard_rows(self, shard: Shard, min_rows: int) -> tuple[ParquetFiles | None, int]:
        n_batches = 0
        for rank, n_rows in enumerate(self._rows_by_rank):
            cycle = self._shard_sizes(shard._replace(rank=rank), min_rows)
            n_batches = max(n_batches, len(ordering.cycled_sizes(n_rows, cycle, min_rows)))
        return self.files, n_batches


def _hosts(context: BarrierTaskContext) -> list[str]:
    return [task.address.rpartition(":")[0].strip("[]") for task in context.getTaskInfos()]


@contextmanager
def process_group(context: BarrierTaskContext) -> Iterator[None]:
    """Start the default group, and leave the process as it was: Spark will use it again."""
    hosts, rank = _hosts(context), context.partitionId()
    family, *_, (address, *_) = socket.getaddrinfo(hosts[0], None, type=socket.SOCK_STREAM)[0]
    # If the store opened the socket itself, it would listen on every interface.
    server = None if rank else socket.create_server((address, 0), family=family)
    port = int(context.allGather(str(server.getsockname()[1]) if server else "")[0])
    store = dist.TCPStore(
        str(address),
        port,
        len(hosts),
        not rank,
        TIMEOUT,
        master_listen_fd=server and server.detach(),  # type: ignore[arg-type]
    )
    is_local = ipaddress.ip_address(address).is_loopback and "GLOO_SOCKET_IFNAME" not in os.environ
    loopback = loopback_interface() if is_local else None
    if loopback:
        os.environ["GLOO_SOCKET_IFNAME"] = loopback
    try:
        dist.init_process_group(
            "gloo", store=store, rank=rank, world_size=len(hosts), timeout=TIMEOUT
        )
        try:
            yield
        finally:
            dist.destroy_process_group()
    finally:
        if loopback:
            del os.environ["GLOO_SOCKET_IFNAME"]


def task_device(context: BarrierTaskContext, device: object) -> torch.device:
    """Return the GPU that Spark has given this task, or else a device by its rank on its host."""
    hosts, rank, gpu = _hosts(context), context.partitionId(), task_gpu(context)
    return resolve_device(device, hosts[:rank].count(hosts[rank]) if gpu is None else gpu)
