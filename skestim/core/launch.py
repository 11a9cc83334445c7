"""Run a job in a process for each device, with no launcher, and bring back how it went."""

import _thread
import os
import pickle
import random
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import cloudpickle
import numpy as np
import torch
import torch.distributed as dist

from skestim.core.replicas import TIMEOUT, PeerLostError
from skestim.runtime.torch_settings import global_settings, using_settings
from skestim.storage.files import write_whole

_POLL_SECONDS = 0.02
# After one process has failed, the others get this long to say why.
_GRACE_SECONDS = 3
# Collecting garbage finds nothing while torch is imported, and takes a third of that time.
_WORKER_CODE = """
import gc
gc.disable()
from skestim.core.launch import main
gc.freeze()
gc.enable()
main()
"""


class Outcome(NamedTuple):
    """What a job has returned or raised, and its warnings by message and category."""

    value: Any
    error: BaseException | None
    warnings: list[tuple[str, type[Warning]]]
    was_interrupted: bool = False


def run_on_devices(job: Callable[[torch.device], Any], devices: list[torch.device]) -> Outcome:
    """Call `job` with each device, in one process group, and return the outcome of the first.

    An error in any process is raised here. Ctrl-C is passed on. No process outlives the call.
    """
    try:
        payload = cloudpickle.dumps((_process_state(), job))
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
        return first_or_raise([*filter(None, outcomes), *lost])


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


def outcome_of(job: Callable[[], Any], rank: int) -> Outcome:
    """Run a job. An error is made picklable, with its traceback as a note."""
    with warnings.catch_warnings(record=True) as caught:
        try:
            value, error = job(), None
        except Exception as raised:
            value, error = None, _picklable(raised)
            error.add_note(f"In training process {rank}:\n{traceback.format_exc()}")
    return Outcome(value, error, [(str(record.message), record.category) for record in caught])


def first_or_raise(outcomes: list[Outcome]) -> Outcome:
    """Return the first process's outcome, with its warnings issued here, or raise the cause."""
    errors = [outcome.error for outcome in outcomes if outcome.error is not None]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, PeerLostError))
    for message, category in outcomes[0].warnings:
        warnings.warn(message, category, stacklevel=2)
    return outcomes[0]


def _picklable(error: Exception) -> Exception:
    try:
        return pickle.loads(cloudpickle.dumps(error))  # type: ignore[no-any-return]
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")


def loopback_interface() -> str | None:
    """Return the name of the network interface that stays within this machine, if gloo has one."""
    return next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None)


def _process_state() -> Any:
    """Return what a new process would not inherit, and a fit can depend on."""
    return global_settings(), random.getstate(), np.random.get_state()  # noqa: NPY002


def main() -> None:
    """In a worker: join the process group, do the job that the parent sends, and report."""
    folder, rank, size, device = sys.argv[1:]
    # On Windows, no library can be loaded while a thread waits on the standard input itself.
    pipe = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    payload = [pipe.read(int.from_bytes(pipe.read(8)))]
    threading.Thread(target=_listen_to_parent, args=(pipe,), daemon=True).start()

    def job() -> Any:
        (settings, python_rng, numpy_rng), sent_job = pickle.loads(payload.pop())
        random.setstate(python_rng)
        np.random.set_state(numpy_rng)  # noqa: NPY002
        # A file, because a TCP store would listen on every interface.
        store = dist.FileStore(os.path.join(folder, "store"), int(size))
        dist.init_process_group(
            "gloo", store=store, rank=int(rank), world_size=int(size), timeout=TIMEOUT
        )
        with using_settings(settings):
            result = sent_job(torch.device(device))
        return None if int(rank) else result

    outcome = outcome_of(job, int(rank))
    write_whole(Path(folder, f"outcome-{rank}"), partial(cloudpickle.dump, tuple(outcome)))
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(outcome.error is not None)


def _listen_to_parent(pipe: IO[bytes]) -> None:
    """Take each byte as Ctrl-C, which Windows cannot send to one process."""
    while pipe.read(1):
        _thread.interrupt_main()
    os._exit(1)  # The pipe closes however the parent ends.
