"""Let a search take over the loops of the fits that it has started."""

from collections.abc import Callable
from contextvars import ContextVar

from skestim.training.loop import Loop

RUNNER: ContextVar[Callable[[Loop], None]] = ContextVar("runner", default=Loop.run)


def run_loop(loop: Loop) -> None:
    """Run a loop to its end, or wait until whoever has set `RUNNER` has done so."""
    RUNNER.get()(loop)
