"""Watch and steer training."""

from skestim.training.hooks import Hook, Run
from skestim.training.reporting import TensorBoard

__all__ = ["Hook", "Run", "TensorBoard"]
