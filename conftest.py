"""Settings for the tests and for the examples in docstrings."""

import os

import pytest

# Tests run side by side, and small networks are slower on threads that must share a core.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["MPLBACKEND"] = "Agg"


def pytest_runtest_setup(item):
    """Skip the tests marked `gpu` where there is none."""
    import torch

    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
