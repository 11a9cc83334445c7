"""Watch and steer training."""

from skestim.hooks.protocol import Hook, Run
from skestim.hooks.reporting import TensorBoard

__all__ = ["Hook", "Run", "TensorBoard"]
