"""Run the GPU's tests and benchmarks, and write what they print to a file.

This installs nothing, needs no network, and by default ends within eight minutes.
"""

import argparse
import os
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]


def run(arguments, deadline):
    """Return what a Python command has printed, and whether it has succeeded in time."""
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    process = subprocess.Popen(
        [sys.executable, "-u", *arguments],
        cwd=ROOT,
        env={**os.environ, "PYTHONPATH": paths},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    try:
        return process.communicate(timeout=deadline - time.monotonic())[0], not process.returncode
    except subprocess.TimeoutExpired as error:
        process.kill()
        return (error.output or b"").decode() + "\nIt was stopped: the time was up.\n", False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu.md")
    parser.add_argument("--epochs", help="in place of each workload's own, for a quick look")
    parser.add_argument("--seconds", type=float, default=460, help="the limit for all of it")
    arguments = parser.parse_args()
    if (gpu := torch.accelerator.current_accelerator(check_available=True)) is None:
        sys.exit(f"torch {torch.__version__} sees no GPU.")

    workers = ["-n", str(min(os.cpu_count(), 4)), "--dist=loadgroup"] if find_spec("xdist") else []
    options = ["--device", gpu.type, *(["--epochs", arguments.epochs] if arguments.epochs else [])]
    # Each has a share of the time, and whatever those before it have left.
    parts = {
        "Tests": (0.45, ["-m", "pytest", "-m", "gpu", "-q", "--tb=short", *workers]),
        "Fits": (0.55, ["benchmarks/speed.py", "small", "medium", "--rounds", "3", *options]),
        "Search": (1, ["benchmarks/search.py", "small", "--jobs", "1", "--rounds", "1", *options]),
    }
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    start, failed = time.monotonic(), []
    with arguments.out.open("w", encoding="utf-8") as file:
        for title, (share, command) in parts.items():
            output, is_fine = run(command, start + share * arguments.seconds)
            failed += [] if is_fine else [title]
            for target in (file, sys.stdout):
                print(f"## {title}\n\n```\n{output.strip()}\n```\n", file=target, flush=True)
    print(f"Written to {arguments.out}, after {time.monotonic() - start:.0f} seconds.")
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
