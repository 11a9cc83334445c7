"""A simulated GPU, of the device type "sim". Its memory is the host's, and so are its kernels.

Like a real one, it refuses to mix its tensors with the CPU's, and it has a generator, streams,
pinned memory and graphs. It says nothing of speed, or of what a vendor's own kernels do.

torch loads it as it loads any other vendor's backend, through the entry point in `site`. So a
process that inherits `environment` has the device too, and none of its code knows of that.
"""

import os
from pathlib import Path

VARIABLE = "SIMULATED_DEVICE"
# Like CUDA it has float64, sparse tensors, graphs and pinned memory. Like MPS it has none of them.
KINDS = ("cuda", "mps")
SITE = Path(__file__).parent / "site"


def environment(kind):
    """Return the variables with which a new process has a simulated device."""
    paths = [str(SITE), str(SITE.parents[2]), os.environ.get("PYTHONPATH")]
    return {VARIABLE: kind, "PYTHONPATH": os.pathsep.join(filter(None, paths))}


def kind():
    """Return what the simulated device of this process is like, or None if it has none."""
    return os.environ.get(VARIABLE) or None
