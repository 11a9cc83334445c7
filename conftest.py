"""Settings for the tests and for the examples in docstrings."""

import gc
import os
import signal
import sys

import pytest

from tests import simulator

# Tests run side by side, and small networks are slower on threads that must share a core.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["MPLBACKEND"] = "Agg"
# A shell starts a background job with Ctrl-C ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Some images turn this off, and then every process compiles the package and the tests again.
sys.dont_write_bytecode = False
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Imports make a million objects that live to the end. See `pytest_collection_finish`.
gc.disable()


def pytest_addoption(parser):
    """Add `--simulate`."""
    parser.addoption("--simulate", choices=simulator.KINDS, help="add a simulated GPU of this kind")


def pytest_configure(config):
    """Give this process, and those that it starts, the simulated device."""
    if kind := config.getoption("simulate"):
        assert "torch" not in sys.modules, "torch finds its backends when it is first imported"
        os.environ.update(simulator.environment(kind))
        sys.path.append(str(simulator.SITE))


def pytest_ignore_collect(collection_path, config):
    """With `-m gpu`, import only the files that have such tests. Others need more packages."""
    if not config.getoption("markexpr").startswith("gpu"):
        return None
    files = collection_path.rglob("*.py") if collection_path.is_dir() else [collection_path]
    if not any(b"mark.gpu" in file.read_bytes() for file in files):
        return True
    return None


def pytest_collection_modifyitems(items):
    """Start the longest test first, so that no worker is left to finish it alone."""
    items.sort(key=lambda item: item.path.name != "test_install.py")


def pytest_collection_finish():
    """Collect garbage from here on, without looking through all that has been imported."""
    gc.freeze()
    gc.set_threshold(20_000)
    gc.enable()


def pytest_runtest_setup(item):
    """Skip the tests that need another device than this process has."""
    import torch

    if item.get_closest_marker("gpu") and not torch.accelerator.is_available():
        pytest.skip("needs a GPU, or --simulate")
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a real CUDA device")
    if (marker := item.get_closest_marker("simulated")) is not None:
        kinds = marker.args or simulator.KINDS
        if simulator.kind() not in kinds:
            pytest.skip(f"needs --simulate={kinds[0]}")


@pytest.fixture(autouse=True)
def _keeps_the_simulated_devices_rules():
    """Fail a test in which a real device would have crashed."""
    yield
    if simulator.kind():
        from tests.simulator.runtime import breaches

        broken, breaches[:] = set(breaches), []
        assert not broken
