"""Deep copies that are whole.

`copy.deepcopy` shares functions and weak references, which then lead back to the original. It drops
the hooks on gradients, and it refuses locks, files and tensors that have a history. Here it is
given a memo that has the right answer for each of these.
"""

import copy
import sys
import weakref
from collections import defaultdict, deque
from functools import partial
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from numpy.lib.array_utils import byte_bounds
from torch import Tensor, nn

from skestim.objects.references import (
    BOUND_BUILTINS,
    CLOSED,
    GRADIENT_HOOKS,
    WEAK,
    References,
    memory_of,
    named_by_code,
    referent,
)
from skestim.runtime.torch_settings import TorchDefaults

_CONTAINERS = (dict, list, tuple, set, frozenset, deque, partial, MethodType)
# From Python 3.14, to ask for the annotations is to evaluate them.
_ANNOTATIONS = "__annotate__" if sys.version_info >= (3, 14) else "__annotations__"
_UNCHANGING = (type, ModuleType, tuple, frozenset, FunctionType, *BOUND_BUILTINS, *WEAK)

if sys.version_info >= (3, 14):
    # Its `deepcopy` shares these without a look at the memo. Have it look, as earlier ones do. With
    # any memo but ours, they are still shared.
    for _kind in (FunctionType, BuiltinFunctionType, weakref.ref):
        copy._deepcopy_dispatch[_kind] = lambda value, memo: value  # type: ignore[attr-defined]
        copy._atomic_types -= {_kind}  # type: ignore[attr-defined]


def copy_whole(value: Any, memo: dict[int, Any] | None = None) -> Any:
    """Copy a module, or a value with modules in it. Raise if the copy would use the original."""
    copier = _Copier(value, {} if memo is None else memo)
    result = copier.run()
    if not (originals := copier.layers_and_weights()):
        return result
    reached = References(result).objects
    for key in originals & reached.keys():
        raise ValueError(
            f"The module cannot be copied: its copy would share a {type(reached[key]).__name__} "
            f"with it, through a cache or another object that copying leaves as it is. Keep layers "
            f"in plain attributes, lists or dicts, or pass a class that builds all of its own."
        )
    if (found := named_by_code(reached.values(), originals)) is not None:
        raise ValueError(
            f"The module cannot be copied: {found[0]} gets at a part of it through {found[1]!r}, "
            f"so the copy that is trained would use the original. Reach layers through self, or "
            f"through the module that a forward hook is given."
        )
    return result


def deep_copy(value: Any, memo: dict[int, Any]) -> Any:
    """Copy any value. As with `copy.deepcopy`, `memo` has the copies so far by their originals' id.

    A function is copied only if it encloses a module, or a part of `value`. An object that cannot
    be copied, such as a file or a queue, is shared.
    """
    return _Copier(value, memo).run()


class _Copier(dict[int, Any]):
    """A memo that makes some copies itself, at the moment when `copy.deepcopy` asks for them."""

    def __init__(self, root: Any, memo: dict[int, Any]) -> None:
        super().__init__(memo)
        self._root, self._memo = root, memo
        self._graph = graph = References(root, known=memo)
        objects, closed = graph.objects, set(graph.of_type(CLOSED))

        # The root's own parts, as opposed to what its functions merely enclose.
        links = {key: held for key, held in graph.held.items() if key not in closed}
        self._owned = graph.spread([id(root)], links)
        weights = graph.of_type(nn.Module | nn.Parameter)
        parts = self._owned | graph.spread(weights, links)
        memory = {key: memory_of(objects[key]) for key in graph.of_type(Tensor)}
        copied = {memory[key] for key in parts & memory.keys()}
        parts.update(key for key in memory if memory[key] in copied)  # Views go with their tensors.
        self._parameters = defaultdict(list)
        for key in graph.of_type(nn.Parameter):
            self._parameters[memory[key]].append(objects[key])
        needed = graph.spread(parts.difference(graph.of_type(_UNCHANGING)), graph.holders)
        # A queue is of no use with its lock shared and its items copied.
        whole = graph.spread(graph.uncopyable, graph.holders, _is_copied_by_parts)
        whole -= {id(root), *graph.of_type(_CONTAINERS)}
        whole -= graph.spread(weights, graph.holders)

        self._shared = (objects.keys() - needed) | whole | {*graph.uncopyable}
        self._shared.update(graph.of_type(ModuleType))
        self._tensors = [objects[key] for key in parts & memory.keys()]
        self._made_here = closed.union(graph.of_type(MethodType | np.ndarray))

    def run(self) -> Any:
        with TorchDefaults():
            result = self._copy(self._root)
        for key in self._graph.of_type(torch.jit.ScriptModule):  # It clones weights with a history.
            for weight in self[key].parameters() if key in self else ():
                if not weight.is_leaf:
                    weight.detach_().requires_grad_()
        # The ids in a memo are good only while their objects live.
        alive = [*self._memo.get(id(self._memo), ()), self.pop(id(self), None), self._graph.objects]
        self._memo.update({**self, id(self._memo): alive})
        return result

    def layers_and_weights(self) -> set[int]:
        """Return the ids of the root's modules, and of their parameters and buffers."""
        layers = [self._graph.objects[key] for key in self._graph.of_type(nn.Module)]
        owned = [layer for layer in layers if id(layer) in self._owned]
        tables = [table for layer in owned for table in (layer._parameters, layer._buffers)]
        weights = [weight for table in tables for weight in table.values() if weight is not None]
        return set(map(id, owned + weights))

    def get(self, key: int, default: Any = None) -> Any:
        if key in self:
            return self[key]
        if key in self._shared:
            return self._graph.objects[key]
        if key not in self._made_here:
            return default
        value = self._graph.objects[key]
        if issubclass(type(value), WEAK):
            return self._weak(value)
        if isinstance(value, MethodType):
            return MethodType(self._copy(value.__func__), self._copy(value.__self__))
        if isinstance(value, BOUND_BUILTINS):
            return getattr(self._copy(value.__self__), value.__name__)
        if isinstance(value, Tensor):
            return self._tensor(value)
        if isinstance(value, np.ndarray):
            return self._view_of_tensor(value, default)
        return self._cell(value) if isinstance(value, CellType) else self._function(value)

    def _copy(self, value: Any) -> Any:
        return copy.deepcopy(value, self)

    def _weak(self, weak: Any) -> Any:
        target = referent(weak)
        if id(target.__self__ if isinstance(target, MethodType) else target) not in self._owned:
            return weak  # Nothing would keep a copy alive.
        make: Any = type(weak) if type(weak) in (weakref.ref, weakref.WeakMethod) else weakref.proxy
        return make(self._copy(target))

    def _cell(self, cell: CellType) -> CellType:
        result = self[id(cell)] = CellType()
        result.cell_contents = self._copy(cell.cell_contents)
        return result

    def _function(self, function: FunctionType) -> FunctionType:
        cells = tuple(map(self._copy, function.__closure__ or ()))
        if id(function) not in self:  # One that encloses itself has been copied by now.
            result = FunctionType(function.__code__, function.__globals__, closure=cells)
            self[id(function)] = result
            for name in ("__name__", "__qualname__", "__module__", "__doc__", _ANNOTATIONS):
                setattr(result, name, getattr(function, name))
            for name in ("__defaults__", "__kwdefaults__", "__dict__"):
                setattr(result, name, self._copy(getattr(function, name)))
        return self[id(function)]  # type: ignore[no-any-return]

    def _tensor(self, tensor: Tensor) -> Tensor:
        result: Tensor
        if isinstance(tensor, nn.UninitializedBuffer):
            result = nn.UninitializedBuffer(device=tensor.device, dtype=tensor.dtype)  # type: ignore[call-arg]
        elif (base := self._viewed_parameter(tensor)) is not None:  # As in `self.layer.weight.t()`.
            offset = tensor.storage_offset() - base.storage_offset()
            weight = self._copy(base) if tensor.requires_grad else self._copy(base).detach()
            result = weight.as_strided(tensor.shape, tensor.stride(), offset)
        elif type(tensor) is nn.Parameter and len(self._parameters[memory_of(tensor)]) > 1:
            # Unlike parameters, plain tensors that share memory still do so as copies.
            result = nn.Parameter(self._copy(tensor.detach()), tensor.requires_grad)
        else:
            result = tensor.__deepcopy__(self) if tensor.is_leaf else tensor.detach().clone()
        self[id(tensor)] = result
        vars(result).update(
            {k: self._copy(v) for k, v in vars(tensor).items() if k not in vars(result)}
        )
        for name, register in GRADIENT_HOOKS.items():
            if tensor.is_leaf and (hooks := getattr(tensor, name, None)):
                result.requires_grad_(True)  # A frozen weight takes no hook, but keeps its own.
                for hook in hooks.values():
                    getattr(result, register)(self._copy(hook))
                result.requires_grad_(tensor.requires_grad)
        return result

    def _view_of_tensor(self, array: np.ndarray, default: Any) -> Any:
        """Copy an array that shares a tensor's memory, as `Tensor.numpy` makes one."""
        for tensor in self._tensors if type(array) is np.ndarray else ():
            if memory_of(tensor) == id(tensor) or not (tensor.is_cpu and tensor.is_contiguous()):
                continue
            start, end = (bound - tensor.data_ptr() for bound in byte_bounds(array))
            if 0 <= start < end <= tensor.nbytes:
                memory = self._copy(tensor).detach().reshape(-1).view(torch.uint8).numpy()
                offset = array.ctypes.data - tensor.data_ptr()
                self[id(array)] = np.ndarray(
                    array.shape, array.dtype, memory, offset, array.strides
                )
                return self[id(array)]
        return default

    def _viewed_parameter(self, view: Tensor) -> Tensor | None:
        """Find the parameter that a tensor is a view of. `deepcopy` would set the two apart."""
        if isinstance(view, nn.Parameter):
            return None
        for weight in self._parameters.get(memory_of(view), ()):
            first = view.storage_offset() - weight.storage_offset()
            last = first + sum(
                (n - 1) * step for n, step in zip(view.shape, view.stride(), strict=True)
            )
            if view.dtype == weight.dtype and 0 <= first <= last < weight.numel():
                return weight  # type: ignore[no-any-return]
        return None


def _is_copied_by_parts(value: Any) -> bool:
    return not (issubclass(type(value), CLOSED) or hasattr(type(value), "__deepcopy__"))
