"""What the benchmarks share. Import this first: it sets the number of threads."""

import os

for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ.setdefault(variable, "1")

import platform  # noqa: E402
import time  # noqa: E402
from importlib.metadata import version  # noqa: E402
from pathlib import Path  # noqa: E402

import torch  # noqa: E402


def print_machine(*packages, device="cpu"):
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "scikit-learn", *packages))
    print(
        f"{(names or [platform.machine()])[0]}, {torch.get_num_threads()} thread(s), {versions}\n"
    )
    if device != "cpu":
        name_of = getattr(torch.get_device_module(device), "get_device_name", str)
        print(name_of(torch.device(device)), "\n")


def best_times(contenders, rounds):
    """Time each function in turn, round after round, so that drift hits all alike."""
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(rounds):
        for name, run in contenders.items():
            start = time.perf_counter()
            run()
            best[name] = min(best[name], time.perf_counter() - start)
    return best


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)
