"""Prove that a step's Python code will ask for the same kernels in every call.

It will if it reads no tensor's values, calls only what is known to be safe, and leaves all the
state that it can reach as it found it. The next call then starts where this one did. That holds
until someone else changes the state, which the proof's `Footprint` shows.
"""

from collections.abc import Callable, Iterable
from typing import Any

from skestim.checks import first_line
from skestim.replay.footprint import Footprint
from skestim.replay.tracing import Trace


class Proof:
    """Follows real calls of a function, since a dry run could not undo their effects in Python.

    It takes two in a row: the first shows which state matters, and the second must keep it.

    Attributes
    ----------
    holds : bool
    objection : str or None
        Why it never will.
    doubt : str
        Why the latest call has settled nothing, if it has not.
    """

    trace: Trace
    footprint: Footprint

    def __init__(self, roots: Iterable[Any]) -> None:
        self.holds = False
        self.objection: str | None = None
        self.doubt = "its code takes another way in each step"
        self.n_calls = 0
        self._roots = list(roots)

    @property
    def is_settled(self) -> bool:
        return self.holds or self.objection is not None

    def follow(self, call: Callable[[], Any]) -> Any:
        """Make the call, and return its result."""
        is_second = self.n_calls > 0 and self.is_current()
        self.n_calls += 1
        with (trace := Trace()).following():
            result = call()
        if is_second and trace.objection is not None:
            self.objection = trace.objection
        elif is_second and trace.lines == self.trace.lines and self.footprint.covers(trace):
            self.objection = self.footprint.objection or self._side_effect(trace)
            self.holds = self.objection is None
        else:
            try:
                self.footprint = Footprint(self._roots, trace)
            except Exception as error:  # The step itself has succeeded, and must stand.
                self.objection = f"its state could not be examined ({first_line(error)})"
        self.trace = trace
        return result

    def is_current(self) -> bool:
        """Tell whether the state is still as the latest call has left it."""
        if (change := self.footprint.change()) is not None:
            self.doubt = change.between_steps
        return change is None

    def _side_effect(self, trace: Trace) -> str | None:
        self.footprint.accept_stashes(trace)
        return None if (change := self.footprint.change()) is None else change.within_step
