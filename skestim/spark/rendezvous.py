"""Make the tasks of a barrier stage a torch process group."""

import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from pyspark import BarrierTaskContext, TaskContext

from skestim.core.launch import loopback_interface
from skestim.core.replicas import TIMEOUT
from skestim.runtime.accelerator import accelerator_type, device_count
from skestim.runtime.devices import resolve_device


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


def task_gpu(context: TaskContext | None) -> int | None:
    """Return torch's index of the GPU that Spark has given a task, if it has given one."""
    gpus = context and context.resources().get("gpu")
    if not gpus or (kind := accelerator_type()) is None:
        return None
    # Spark names a GPU as NVIDIA's driver does, and torch counts only those that are visible.
    address, visible = gpus.addresses[0], os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    if address in visible:
        return visible.index(address)
    return int(address) if address.isdigit() and device_count(kind) > 1 else 0
