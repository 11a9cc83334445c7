"""The large network of `speed.py` in two one-thread processes under torchrun, against one.

The time is that of a whole `fit`. Starting Python and importing torch are not in it.
"""

import common  # isort: skip

import argparse
import os
import subprocess
import sys
import time

import speed

WORK = speed.WORKLOADS["large"]._replace(epochs=4)


def time_a_fit():
    X, y = speed.make_data(WORK)
    model = speed.skestim_model(WORK, "cpu", distributed=True)
    model.fit(X[:2048], y[:2048])  # The first call connects and allocates.
    start = time.perf_counter()
    model.fit(X, y)
    if os.environ["RANK"] == "0":
        print(time.perf_counter() - start)


def launched(n_processes):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={n_processes}"]
    result = subprocess.run([*command, __file__], stdout=subprocess.PIPE, text=True, check=True)
    return float(result.stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    common.print_machine()
    rounds = [[launched(1), launched(2)] for _ in range(arguments.rounds)]
    one, two = map(min, zip(*rounds, strict=True))
    common.print_table(
        ["Processes", "Seconds", "Speed"],
        [[1, f"{one:.1f}", ""], [2, f"{two:.1f}", f"{one / two:.2f}x"]],
    )


if __name__ == "__main__":
    time_a_fit() if "RANK" in os.environ else main()
