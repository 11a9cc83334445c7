"""A process that `launch` or Spark has started: join the others, do a job, and say how it went."""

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
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
import torch.distributed as dist

from skestim.files import write_whole
from skestim.training.distributed.replicas import TIMEOUT, PeerLostError


class Outcome(NamedTuple):
    """What a job has returned or raised, and its warnings by message and category."""

    value: Any
    error: BaseException | None
    warnings: list[tuple[str, type[Warning]]]
    was_interrupted: bool = False


def attempt(job: Callable[[], Any], rank: int) -> Outcome:
    """Run a job. An error is made fit for sending, with its traceback as a note."""
    with warnings.catch_warnings(record=True) as caught:
        try:
            value, error = job(), None
        except Exception as raised:
            value, error = None, _portable(raised)
            error.add_note(f"In training process {rank}:\n{traceback.format_exc()}")
    return Outcome(value, error, [(str(found.message), found.category) for found in caught])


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


def loopback_interface() -> str:
    """Return the name of the network interface that stays within this machine."""
    return next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "lo")


def global_settings() -> dict[str, Any]:
    """Return what a new process would not inherit, and a fit can depend on."""
    return {
        "dtype": torch.get_default_dtype(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "warn_only": torch.is_deterministic_algorithms_warn_only_enabled(),
        "matmul": torch.backends.cuda.matmul.fp32_precision,
        "cudnn": (torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic),
        "generators": (random.getstate(), np.random.get_state()),  # noqa: NPY002
    }


def _adopt(settings: dict[str, Any]) -> None:
    torch.set_default_dtype(settings["dtype"])
    if settings["deterministic"]:
        torch.use_deterministic_algorithms(True, warn_only=settings["warn_only"])
    torch.backends.cuda.matmul.fp32_precision = settings["matmul"]
    torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic = settings["cudnn"]
    random.setstate(settings["generators"][0])
    np.random.set_state(settings["generators"][1])  # noqa: NPY002


def main() -> None:
    """Do the job that `launch` sends."""
    folder, rank, size, device = sys.argv[1:]
    payload = [pickle.load(sys.stdin.buffer)]
    threading.Thread(target=_end_with_parent, daemon=True).start()

    def job() -> Any:
        settings, own = pickle.loads(payload.pop())
        _adopt(settings)
        # A file, because a TCP store would listen on every interface.
        store = dist.FileStore(os.path.join(folder, "store"), int(size))
        dist.init_process_group(
            "gloo", store=store, rank=int(rank), world_size=int(size), timeout=TIMEOUT
        )
        result = own(torch.device(device))
        return None if int(rank) else result

    outcome = attempt(job, int(rank))
    write_whole(Path(folder, f"outcome-{rank}"), partial(cloudpickle.dump, tuple(outcome)))
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(outcome.error is not None)


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # The pipe closes however the parent ends.
    os._exit(1)
