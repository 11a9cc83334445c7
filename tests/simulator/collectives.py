"""A backend of collectives for the device. As with NCCL, to shut a group down is a collective."""

import os
import sys
from datetime import timedelta

import torch.distributed as dist

from tests.simulator.memory import on_host

_PATIENCE = timedelta(seconds=20)


class Group(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._store, self._host = store, dist.ProcessGroupGloo(store, rank, size, timeout)

    @property
    def group_name(self):
        return "simccl"

    def getBackendName(self):
        return "simccl"

    def allreduce(self, tensors, options):
        return self._host.allreduce(list(map(on_host, tensors)), options)

    def broadcast(self, tensors, options):
        return self._host.broadcast(list(map(on_host, tensors)), options)

    def abort(self):
        self._store.set(f"left {self.rank()}", "")
        self._host = None

    def shutdown(self):
        if self._host is None:
            return
        self._store.set(f"left {self.rank()}", "")
        try:
            self._store.wait([f"left {rank}" for rank in range(self.size())], _PATIENCE)
        except dist.DistError:
            print("sim error: a real device would wait here for ever", file=sys.stderr, flush=True)
            os._exit(1)


def install():
    dist.Backend.register_backend("simccl", Group, devices=["sim"])
