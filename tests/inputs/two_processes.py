"""Run a function in both processes of a group. Forked, they need not import torch again."""

import sys

import pytest

from tests.support import run_python

CODE = """
    import importlib, multiprocessing, sys
    import torch.distributed as dist

    module, name, store = sys.argv[1:]
    function = getattr(importlib.import_module(module), name)

    def run(rank):
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
        function()
        dist.destroy_process_group()

    context = multiprocessing.get_context("fork")
    other = context.Process(target=run, args=[1], daemon=True)
    other.start()
    run(0)
    other.join()
    sys.exit(other.exitcode)
"""


def in_two_processes(function, folder):
    if sys.platform != "linux":
        pytest.skip("Forking after torch is imported is safe only on Linux.")
    run_python(CODE, function.__module__, function.__name__, folder / "store")
