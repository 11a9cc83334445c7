"""Remember a step's Python state, and tell quickly whether it has changed."""

import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, UntypedStorage

from skestim.objects.references import memory_of
from skestim.replay.tracing import Line, Trace, located

Stashes = list[tuple[dict[str, Any], str]]


class Origin(NamedTuple):
    """The name by which the user's code reaches a value, and a line with that name."""

    name: str
    line: Line | None

    @property
    def within_step(self) -> str:
        return located(f"it changes {self.name}", self.line)

    @property
    def between_steps(self) -> str:
        return located(f"{self.name} is changed between steps", self.line)


class _Table:
    """Calls ``read(argument)`` to make again later, with what each has returned at first.

    They are kept in columns, which `map` goes through at the speed of C. An object for each row
    would also keep the garbage collector busy, in a search of many fits.
    """

    def __init__(self) -> None:
        self.reads: list[Callable[[Any], Any]] = []
        self.arguments: list[Any] = []
        self.results: list[Any] = []
        self.origins: list[Origin] = []

    def add(self, read: Callable[[Any], Any], argument: Any, origin: Origin) -> Any:
        self.reads.append(read)
        self.arguments.append(argument)
        self.origins.append(origin)
        self.results.append(result := read(argument))
        return result

    def remove(self, row: int) -> None:
        for column in vars(self).values():
            del column[row]

    def now(self) -> Iterator[Any]:
        return map(operator.call, self.reads, self.arguments)

    def changed(self, is_same: Callable[[Any, Any], bool]) -> list[int]:
        return [row for row, same in enumerate(map(is_same, self.now(), self.results)) if not same]


class Snapshot:
    """Things to read again later, each with what it was at first.

    Attributes
    ----------
    objects : table
        What must stay the same object, or an equal number.
    values : table
        What must stay equal.
    tensors : list of Tensor
    stashes : list of (dict, str)
        The attributes in which each call leaves a new tensor, and that no later call reads.
    """

    def __init__(self) -> None:
        self.objects, self.values = _Table(), _Table()
        self.tensors: list[Tensor] = []
        self.stashes: Stashes = []
        self._storages: list[UntypedStorage] = []

    def watch_tensor(self, tensor: Tensor, origin: Origin) -> None:
        """Note all about a dense tensor but its values. A replay sees those in its memory."""
        self.values.add(_describe_tensor, tensor, origin)
        self._storages.append(tensor.untyped_storage())  # Or new memory could get its address.

    def change(self) -> Origin | None:
        """Return something that is no longer as it was."""
        objects, values = self.objects, self.values
        if not all(map(operator.is_, objects.now(), objects.results)):
            for row in objects.changed(_is_same):
                return objects.origins[row]
        if list(values.now()) == values.results:
            return None
        return next((values.origins[row] for row in values.changed(operator.eq)), None)

    def accept_stashes(self, call: Trace) -> None:
        """After a `call`, find the tensors that it has replaced without looking at them."""
        objects, known = self.objects, set(map(memory_of, self.tensors))
        for row in reversed(objects.changed(_is_same)):
            read, name, old = objects.reads[row], objects.arguments[row], objects.results[row]
            attributes, new = getattr(read, "__self__", None), read(name)
            if not (isinstance(attributes, dict) and isinstance(old, Tensor)):
                continue
            # A replay leaves a copy of the values, with no gradient and no link to other tensors.
            if _is_bare(new) and memory_of(new) not in known and id(old) not in call.tensors:
                self.stashes.append((attributes, name))
                self.values.add(partial(_type_of, read), name, objects.origins[row])
                objects.remove(row)

    def accept_moves(self) -> None:
        """Take the memory that the tensors have now for what they should have."""
        values = self.values
        for row, read in enumerate(values.reads):
            if read is _describe_tensor:
                values.results[row] = read(values.arguments[row])


def _is_bare(value: Any) -> bool:
    """Tell whether this is a plain tensor that will have no ``grad``."""
    return type(value) is Tensor and not (
        value.retains_grad or (value.is_leaf and value.requires_grad)
    )


def _is_same(now: Any, before: Any) -> bool:
    is_constant = type(now) is type(before) and type(now) in (int, float, str, np.float64)
    return now is before or (is_constant and now == before)


def _type_of(read: Callable[[str], Any], name: str) -> type:
    return type(read(name))


def _describe_tensor(tensor: Any) -> tuple[Any, ...]:
    has_hooks = bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.requires_grad, has_hooks
