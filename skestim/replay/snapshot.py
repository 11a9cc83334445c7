"""Remember a step's Python state, and tell quickly whether it has changed."""

import operator
from collections.abc import Callable
from functools import cached_property, partial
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


class _Watched(NamedTuple):
    """Something to `read` again, and its `value` at first. `attributes` is the dict that has it."""

    read: Callable[[], Any]
    value: Any
    origin: Origin
    attributes: dict[str, Any] | None = None


class Snapshot:
    """Things to read again later, each with what it was at first.

    Attributes
    ----------
    tensors : list of Tensor
    stashes : list of (dict, str)
        The attributes in which each call leaves a new tensor, and that no later call reads.
    """

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.stashes: Stashes = []
        self._objects: list[_Watched] = []
        self._values: list[_Watched] = []
        self._storages: list[UntypedStorage] = []

    def watch_object(self, read: Callable[[], Any], origin: Origin, attributes: Any = None) -> Any:
        """Return what `read` returns, which must stay the same object or an equal number."""
        self._objects.append(watched := _Watched(read, read(), origin, attributes))
        return watched.value

    def watch_value(self, read: Callable[[], Any], origin: Origin) -> None:
        """Note what `read` returns, which must stay equal."""
        self._values.append(_Watched(read, read(), origin))

    def watch_tensor(self, tensor: Tensor, origin: Origin) -> None:
        """Note all about a dense tensor but its values. A replay sees those in its memory."""
        self.watch_value(partial(_describe_tensor, tensor), origin)
        self._storages.append(tensor.untyped_storage())  # Or new memory could get its address.

    def change(self) -> Origin | None:
        """Return something that is no longer as it was."""
        object_reads, objects, value_reads, values = self._columns
        are_same = all(map(operator.is_, map(operator.call, object_reads), objects))
        if are_same and list(map(operator.call, value_reads)) == values:
            return None
        return next((watched.origin for watched in self._changed()), None)

    def accept_stashes(self, call: Trace) -> None:
        """After a `call`, find the tensors that it has replaced without looking at them."""
        known = set(map(memory_of, self.tensors))
        for watched in self._changed():
            old, new, attributes = watched.value, watched.read(), watched.attributes
            if not (isinstance(old, Tensor) and type(new) is Tensor) or attributes is None:
                continue
            # A replay leaves a copy of the values, with no gradient and no link to other tensors.
            has_gradient = new.retains_grad or (new.is_leaf and new.requires_grad)
            if not (has_gradient or memory_of(new) in known or id(old) in call.tensors):
                self.stashes.append((attributes, watched.origin.name))
                self._objects = [other for other in self._objects if other is not watched]
                self.watch_value(partial(_type_of, watched.read), watched.origin)
        vars(self).pop("_columns", None)

    def accept_moves(self) -> None:
        """Take the memory that the tensors have now for what they should have."""
        self._values = [
            x._replace(value=x.read()) if getattr(x.read, "func", None) is _describe_tensor else x
            for x in self._values
        ]
        vars(self).pop("_columns", None)

    @cached_property
    def _columns(self) -> list[list[Any]]:
        """The reads and what they must return, in lists that `map` goes through at C's speed."""
        return [[x[i] for x in group] for group in (self._objects, self._values) for i in (0, 1)]

    def _changed(self) -> list[_Watched]:
        changed = [x for x in self._objects if not _is_same(x.read(), x.value)]
        return changed + [x for x in self._values if x.read() != x.value]


def _is_same(now: Any, before: Any) -> bool:
    is_constant = type(now) is type(before) and type(now) in (int, float, str, np.float64)
    return now is before or (is_constant and now == before)


def _type_of(read: Callable[[], Any]) -> type:
    return type(read())


def _describe_tensor(tensor: Any) -> tuple[Any, ...]:
    has_hooks = bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.requires_grad, has_hooks
