"""The processes that train one model, and the communication between them."""

import atexit
import os
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from skestim import storage
from skestim.inputs.batch import EMPTY, AnyBatch, Batch, Shard
from skestim.inputs.source import Feed
from skestim.model.modules import put_weights
from skestim.runtime.accelerator import is_accelerator
from skestim.tensors import sparse_tensor

# A process that dies is noticed at once. This is for a machine that falls silent.
TIMEOUT = timedelta(minutes=10)
_LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_Value = TypeVar("_Value")


class PeerLostError(RuntimeError):
    """Another process of the same fit has failed or has ended."""


class Replicas:
    """A process's rank and collectives. Without process groups, it is the only process.

    Counts and objects go through `control`, on the host. Tensors on a GPU go through `data`.
    """

    def __init__(self, control: Any = None, data: Any = None) -> None:
        self._control, self._data = control, data or control
        self.rank = 0 if control is None else dist.get_rank(control)
        self.size = 1 if control is None else dist.get_world_size(control)

    @property
    def shard(self) -> Shard | None:
        return Shard(self.rank, self.size) if self.size > 1 else None

    def gather(self, value: _Value) -> list[_Value]:
        """Return every process's value, by rank. Their tensors arrive on the CPU."""
        if self.size == 1:
            return [value]
        records: list[Any] = [None] * self.size
        self._communicate(dist.all_gather_object, records, storage.dump(value), group=self._control)
        return list(map(storage.load, records))

    def pooled(self, values: Generator[_Value, None, None]) -> Iterator[_Value]:
        """Yield the values of all processes, in one order, while each has only one in memory."""
        with closing(values):
            while some := [x for x in self.gather(next(values, None)) if x is not None]:
                yield from some

    def first(self, value: _Value) -> _Value:
        """Return the value of rank 0."""
        shared = self.gather(None if self.rank else value)[0]
        return shared if self.rank else value  # type: ignore[return-value]

    def add(self, counts: list[int]) -> list[int]:
        """Sum lists of integers over all processes, element by element."""
        if self.size == 1:
            return counts
        total = torch.tensor(counts, dtype=torch.int64, device="cpu")
        # Summing at rank 0 takes a tenth of the time of gloo's ring all-reduce.
        if self.rank:
            self._communicate(dist.send, total, group=self._control, group_dst=0)
            self._communicate(dist.recv, total, group=self._control, group_src=0)
        else:
            received = torch.empty_like(total)
            for rank in range(1, self.size):
                self._communicate(dist.recv, received, group=self._control, group_src=rank)
                total += received
            for rank in range(1, self.size):
                self._communicate(dist.send, total, group=self._control, group_dst=rank)
        return total.tolist()

    def add_in_place(self, tensor: Tensor) -> None:
        self._communicate(dist.all_reduce, tensor, group=self._data)

    def copy_from_first(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            buffer = tensor.detach().contiguous()
            self._communicate(dist.broadcast, buffer, group=self._data, group_src=0)
            tensor.detach().copy_(buffer)

    def in_lockstep(self, batches: Generator[AnyBatch, None, None]) -> Generator[Batch, None, None]:
        """Yield equally many batches in every process, each marked with the global batch size."""
        with closing(batches):
            while True:
                local = next(batches, None)
                batch = (local or EMPTY).gathered()
                n_active, total, n_weighted = self.add(
                    [local is not None, batch.size, len(batch.weights)]
                )
                if not n_active:
                    return
                if total:
                    yield batch._replace(whole=(total, bool(n_weighted)))

    def _communicate(self, collective: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        try:
            collective(*args, **kwargs)
            return
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
        finally:
            kwargs.clear()  # A traceback must not keep the group, and its connections, alive.
        raise PeerLostError(
            f"Process {self.rank} of {self.size} has lost another process of this fit, which has "
            f"failed or was killed: look for its error. With a model_dir, resume=True goes on from "
            f"the last checkpoint. torch says: {reason}"
        )

    def close(self, *, has_failed: bool = False) -> None:
        """Destroy the groups, so that processes still waiting for this one fail at once."""
        control, data, self._control, self._data = self._control, self._data, None, None
        if control is None:
            return
        has_own_data = data is not control
        dist.destroy_process_group(control)
        # Its connections close when it is freed. That comes first, since to destroy a group of
        # NCCL's is to wait for the others, and they may be waiting on this one.
        del control
        if has_own_data:
            if has_failed:
                data.abort()  # The others may be in a collective that this one will never join.
            dist.destroy_process_group(data)


def local_rank() -> int:
    """Return which of this machine's processes this is."""
    return int(os.environ.get("LOCAL_RANK", 0))


@contextmanager
def joined(device: torch.device) -> Iterator[Replicas]:
    """Join the other processes of the launcher, in groups that last for one call."""
    if not dist.is_initialized():
        if missing := [name for name in _LAUNCHER_VARIABLES if name not in os.environ]:
            raise ValueError(
                f"distributed=True needs a launcher, and {missing[0]} is not set. Start the script "
                f"with torchrun; or set distributed=False, with a list of devices if you like."
            )
        dist.init_process_group("gloo", timeout=TIMEOUT)
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    with torch.accelerator.device_index(device.index if is_accelerator(device) else None):
        replicas = Replicas(dist.new_group(backend="gloo", timeout=TIMEOUT), _data_group(device))
        has_failed = False
        try:
            yield replicas
        except Exception:
            has_failed = True
            raise
        finally:
            replicas.close(has_failed=has_failed)


def _data_group(device: torch.device) -> Any:
    """Return a group of the GPU's own backend. Without one, as on Windows, gloo does it all."""
    backend = dist.Backend.default_device_backend_map.get(device.type, "gloo")
    if backend == "gloo" or not dist.is_backend_available(backend):
        return None
    return dist.new_group(backend=backend, timeout=TIMEOUT)


_ADVICE = (
    "Each must pass the same settings and all of the same data, in the same order: skestim shards "
    "the rows itself, so leave out any DistributedSampler, and seed any split or shuffle."
)


def check_same_fit(replicas: Replicas, identity: dict[str, str]) -> None:
    """Refuse processes that differ in their data or settings."""
    first, *others = replicas.gather(identity)
    for rank, other in enumerate(others, start=1):
        if differences := [name for name in first | other if first.get(name) != other.get(name)]:
            raise ValueError(
                f"Processes 0 and {rank} differ in their {', '.join(differences)}. {_ADVICE}"
            )


def check_same_pass(replicas: Replicas, feed: Feed) -> None:
    """Refuse processes that have read different batches from a stream."""
    if replicas.size > 1 and feed.checksum and len(set(replicas.gather(feed.checksum()))) > 1:
        raise ValueError(f"The processes have read different labels from their streams. {_ADVICE}")


def check_own_gpus(replicas: Replicas, device: torch.device) -> None:
    """Refuse processes that share a GPU, which NCCL cannot serve."""
    properties = getattr(getattr(torch, device.type, None), "get_device_properties", None)
    uuid = str(properties(device).uuid) if properties else None
    gpus = [gpu for gpu in replicas.gather(uuid) if gpu is not None]
    if len(set(gpus)) < len(gpus):
        raise ValueError(
            'Two processes have the same GPU. Start one for each GPU, with device="auto".'
        )


def broadcast_parameters(replicas: Replicas, module: nn.Module) -> None:
    """Give every process the weights and running statistics of the first."""
    if replicas.size == 1:
        return
    replicas.copy_from_first(list(module.parameters()))
    # Buffers are sent as objects, since they may have any dtype and differ in size by process.
    stored = module.state_dict().keys()
    local = {n: b for n, b in module.named_buffers() if n in stored and b.layout == torch.strided}
    first = replicas.first(local)
    put_weights(module, {n: b for n, b in first.items() if not b.cpu().equal(local[n].cpu())})


_LOSS = -1


class GradientSum:
    """Sums the loss and the gradients over processes. A gradient that none has stays `None`."""

    def __init__(self, replicas: Replicas, parameters: list[Tensor]) -> None:
        self._replicas, self._parameters = replicas, parameters

    def __call__(
        self, loss: Tensor, gradients: list[Tensor | None]
    ) -> tuple[Tensor, list[Tensor | None]]:
        parameters = self._parameters
        is_sparse = [gradient is not None and gradient.is_sparse for gradient in gradients]
        is_dense = [gradient is not None and not gradient.is_sparse for gradient in gradients]
        counts = self._replicas.add([*is_dense, *is_sparse])

        sums: dict[int, Tensor] = {}
        messages: dict[torch.dtype, dict[int, Tensor]] = defaultdict(dict)
        for index, (gradient, parameter) in enumerate(zip(gradients, parameters, strict=True)):
            if counts[index]:
                dense = torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
                messages[parameter.dtype][index] = dense
            elif counts[len(parameters) + index]:
                sums[index] = self._sparse_sum(gradient, parameter)
        messages[parameters[0].dtype][_LOSS] = loss.to(parameters[0].dtype)
        for tensors in messages.values():
            pieces = [tensor.reshape(-1) for tensor in tensors.values()]
            self._replicas.add_in_place(flat := torch.cat(pieces))
            totals = flat.split(list(map(len, pieces)))
            for (index, tensor), total in zip(tensors.items(), totals, strict=True):
                sums[index] = total.view(tensor.shape)
        return sums[_LOSS], [sums.get(index) for index in range(len(parameters))]

    def _sparse_sum(self, gradient: Tensor | None, parameter: Tensor) -> Tensor:
        local = None if gradient is None else gradient.coalesce()
        parts = self._replicas.gather(None if local is None else (local.indices(), local.values()))
        indices, values = zip(*filter(None, parts), strict=True)
        total = sparse_tensor(torch.cat(indices, dim=1), torch.cat(values), parameter.shape)
        return total.to(parameter.device).coalesce()
