"""Run a job in a process for each of this machine's devices, with no launcher."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from skestim.core.replicas import PeerLostError
from skestim.core.worker import Outcome, agreed, inheritance, loopback_interface

_POLL_SECONDS = 0.02
# After one process has failed, the others get this long to say why.
_GRACE_SECONDS = 3
# Collecting garbage finds nothing while torch is imported, and takes a third of that time.
_WORKER_CODE = """
import gc
gc.disable()
from skestim.core.worker import main
gc.freeze()
gc.enable()
main()
"""


def run_everywhere(job: Callable[[torch.device], Any], devices: list[torch.device]) -> Outcome:
    """Call `job` with each device, in one process group, and return the outcome of the first.

    An error in any process is raised here. Ctrl-C is passed on. No process outlives the call.
    """
    try:
        payload = cloudpickle.dumps((inheritance(), job))
    except (pickle.PicklingError, TypeError) as error:
        raise TypeError(
            f"A list of devices sends the data, the module and the hooks to other processes, and "
            f"something cannot be sent: {error}. Use torchrun and distributed=True instead."
        ) from error
    with tempfile.TemporaryDirectory(prefix="skestim-") as folder, ExitStack() as cleanup:
        workers = []
        for rank in range(len(devices)):
            workers.append(_start(rank, devices, folder))
            cleanup.callback(_end, workers[-1])
        for worker in workers:
            _send(worker, len(payload).to_bytes(8))
            _send(worker, payload)
        try:
            _wait(workers)
        except KeyboardInterrupt:
            for worker in workers:
                _send(worker, b"!")
            _wait(workers)
            outcome = _read_outcome(folder, 0)
            if outcome is None or outcome.error is not None:
                raise
            return outcome._replace(was_interrupted=True)
        outcomes = [_read_outcome(folder, rank) for rank in range(len(workers))]
        lost = [_lost_outcome(i, worker) for i, worker in enumerate(workers) if not outcomes[i]]
        return agreed([*filter(None, outcomes), *lost])


def _start(rank: int, devices: list[torch.device], folder: str) -> subprocess.Popen[bytes]:
    loopback = loopback_interface()
    environment = {
        **{f"{backend}_SOCKET_IFNAME": loopback for backend in ("GLOO", "NCCL") if loopback},
        **os.environ,
        "OMP_NUM_THREADS": str(max(torch.get_num_threads() // len(devices), 1)),
        "PYTHONPATH": os.pathsep.join(path or os.getcwd() for path in sys.path),
    }
    arguments = [folder, rank, len(devices), devices[rank]]
    # In a new session, the worker gets Ctrl-C only from its parent, and not from the terminal too.
    return subprocess.Popen(
        [sys.executable, "-c", _WORKER_CODE, *map(str, arguments)],
        stdin=subprocess.PIPE,
        env=environment,
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )


def _send(worker: subprocess.Popen[bytes], message: bytes) -> None:
    assert worker.stdin is not None
    with suppress(OSError):  # It has died already, which `_wait` will find.
        worker.stdin.write(message)
        worker.stdin.flush()


def _end(worker: subprocess.Popen[bytes]) -> None:
    worker.kill()
    worker.wait()
    with suppress(OSError):
        worker.stdin.close()  # type: ignore[union-attr]


def _wait(workers: list[subprocess.Popen[bytes]]) -> None:
    deadline = float("inf")
    while None in (codes := [worker.poll() for worker in workers]) and time.monotonic() < deadline:
        if any(codes):
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        time.sleep(_POLL_SECONDS)


def _read_outcome(folder: str, rank: int) -> Outcome | None:
    path = Path(folder, f"outcome-{rank}")
    return Outcome(*pickle.loads(path.read_bytes())) if path.exists() else None


def _lost_outcome(rank: int, worker: subprocess.Popen[bytes]) -> Outcome:
    if (code := worker.returncode) is None:
        return Outcome(None, PeerLostError(f"Training process {rank} did not answer."), [])
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with {code}"
    error = RuntimeError(
        f"Training process {rank} {how}. If memory ran out, note that each process holds all the "
        f"data. With a model_dir, resume=True goes on from the last checkpoint."
    )
    return Outcome(None, error, [])
