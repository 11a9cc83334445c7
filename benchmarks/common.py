"""What the benchmarks share. Import this first: it sets the threads and frees numpy's kernels.

Each library gets one thread or, with THREADS=all, its default number.
"""

import os

for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    if os.environ.get("THREADS") == "all":
        os.environ.pop(variable, None)
    else:
        os.environ.setdefault(variable, "1")
# Some images set these, which would hold scikit-learn to slower kernels than the processor has.
for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(variable, None)

import time  # noqa: E402
from importlib.metadata import version  # noqa: E402

import numpy as np  # noqa: E402
import torch  # noqa: E402
from threadpoolctl import threadpool_info  # noqa: E402


def print_machine(*packages, device="cpu"):
    from skestim.runtime.products import is_numpy_faster  # Not in a peer's own process.

    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "scikit-learn", *packages))
    print(f"{torch.cpu.get_capabilities()['cpu_name']}, {torch.get_num_threads()} thread(s)")
    print(versions)
    libraries = [x for x in threadpool_info() if x["user_api"] == "blas"]
    kernels = sorted({f"{x['internal_api']} {x.get('architecture', '')}" for x in libraries})
    print(f"Kernels: torch {torch.backends.cpu.get_cpu_capability()}, {', '.join(kernels)}")
    print(f"skestim's large products are {'numpy' if is_numpy_faster() else 'torch'}'s.\n")
    if device != "cpu":
        name_of = getattr(torch.get_device_module(device), "get_device_name", str)
        print(name_of(torch.device(device)), "\n")


def times(contenders, rounds):
    """Time each function in turn, round after round, so that drift hits all alike."""
    seconds = {name: np.zeros(rounds) for name in contenders}
    for number in range(rounds):
        for name, run in contenders.items():
            start = time.perf_counter()
            run()
            seconds[name][number] = time.perf_counter() - start
    return seconds


def cell(values, reference=None, digits=0):
    """Give the median, half the interquartile range, and the median ratio within a round."""
    low, median, high = np.quantile(values, [0.25, 0.5, 0.75])
    text = f"{median:,.{digits}f}"
    if len(values) > 1:
        text += f" ± {(high - low) / 2 / median:.0%}"
    if reference is not None and reference is not values:
        text += f" ({np.median(values / reference):.2f}x)"
    return text


def column(seconds, unit, digits=0):
    """Return each contender's cell, in multiples of `unit` seconds, against the first one."""
    scaled = {name: own / unit for name, own in seconds.items()}
    first = next(iter(scaled.values()))
    return {name: cell(own, first, digits) for name, own in scaled.items()}


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)


def print_columns(columns):
    """Print the results of `column`, by their titles."""
    names = next(iter(columns.values()))
    print_table(["", *columns], [[name, *(x[name] for x in columns.values())] for name in names])
