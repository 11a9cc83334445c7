import pytest


@pytest.fixture
def sim():
    """The simulated device's counts, faults and quirks, which start and end empty."""
    from tests.simulator import runtime

    runtime.counts.clear()
    yield runtime
    runtime.faults.clear()
    runtime.quirks.clear()
