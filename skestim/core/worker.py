"""A process that `launch` or Spark has started: join the others, do a job, and say how it went."""

import _thread
import os
import pickle
import random
import socket
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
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


class Outcome(NamedTuple):
    """What a job has returned or raised, and its warnings by message and category."""

    value: Any
    error: BaseException | None
    warnings: list[tuple[str, type[Warning]]]
    was_interrupted: bool = False


def attempt(job: Callable[[], Any], rank: int) -> Outcome:
    """Run a job. An error is made picklable, with its traceback as a note."""
    with warnings.catch_warnings(record=True) as caught:
        try:
            value, error = job(), None
        except Exception as raised:
            value, error = None, _portable(raised)
            error.add_note(f"In training process {rank}:\n{traceback.format_exc()}")
    return Outcome(value, error, [(str(record.message), record.category) for record in caught])


def agreed(outcomes: list[Outcome]) -> Outcome:
    """Return the first process's outcome, with its warnings issued here, or raise the cause."""
    errors = [outcome.error for outcome in outcomes if outcome.error is not None]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, PeerLostError))
    for message, category in outcomes[0].warnings:
        warnings.warn(message, category, stacklevel=2)
    return outcomes[0]


def _portable(error: Exception) -> Exception:
    try:
        return pickle.loads(cloudpickle.dumps(error))  # type: ignore[no-any-return]
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")


def loopback_interface() -> str | None:
    """Return the name of the network interface that stays within this machine, if gloo has one."""
    return next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None)


def inheritance() -> Any:
    """Return what a new process would not inherit, and a fit can depend on."""
    return global_settings(), random.getstate(), np.random.get_state()  # noqa: NPY002


def main() -> None:
    """Do the job that `launch` sends."""
    folder, rank, size, device = sys.argv[1:]
    # On Windows, no library can be loaded while a thread waits on the standard input itself.
    pipe = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    payload = [pipe.read(int.from_bytes(pipe.read(8)))]
    threading.Thread(target=_follow_parent, args=(pipe,), daemon=True).start()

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

    outcome = attempt(job, int(rank))
    write_whole(Path(folder, f"outcome-{rank}"), partial(cloudpickle.dump, tuple(outcome)))
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(outcome.error is not None)


def _follow_parent(pipe: IO[bytes]) -> None:
    """Take each byte as Ctrl-C, which Windows cannot send to one process."""
    while pipe.read(1):
        _thread.interrupt_main()
    os._exit(1)  # The pipe closes however the parent ends.
