"""Copy modules, losses and hooks, with `copy.deepcopy` and a memo that knows what to share.

A copy has its own version of all that the original holds. It shares what cannot be copied, and
what its functions merely enclose. Whatever refers to a part of the original refers to the copy's.
"""

import copy
import sys
import weakref
from collections import Counter, deque
from collections.abc import Callable, Collection
from functools import partial
from types import BuiltinFunctionType, CellType, FunctionType, MethodType
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from numpy.lib.array_utils import byte_bounds
from torch import Tensor, nn

from skestim.objects.references import (
    BOUND_BUILTINS,
    GRADIENT_HOOKS,
    UNCHANGING,
    WEAK,
    Uncopyable,
    by_id,
    empty_tables,
    is_a,
    memory_of,
    named_by_code,
    parts_of,
    referent,
    walk,
)
from skestim.runtime.generators import is_global
from skestim.runtime.torch_settings import TorchDefaults

T = TypeVar("T")

_REFERRING = (FunctionType, CellType, *BOUND_BUILTINS, *WEAK)
_CONTAINERS = (dict, list, tuple, set, frozenset, deque, partial, MethodType)
_LAYERS = (nn.Module, nn.Parameter)
# From Python 3.14, to ask for the annotations is to evaluate them.
_ANNOTATIONS = "__annotate__" if sys.version_info >= (3, 14) else "__annotations__"

if sys.version_info >= (3, 14):
    # Its `deepcopy` shares these without a look at the memo. Have it look, as earlier ones do. With
    # any memo but ours, they are still shared.
    for _kind in (FunctionType, BuiltinFunctionType, weakref.ref):
        copy._deepcopy_dispatch[_kind] = lambda value, memo: value  # type: ignore[attr-defined]
        copy._atomic_types -= {_kind}  # type: ignore[attr-defined]


def deep_copy(value: T, memo: dict[int, Any]) -> T:
    """Copy any value. `memo` has the copies so far by the ids of their originals."""
    return _Copier(value, memo).run()


def copy_whole(value: T, memo: dict[int, Any] | None = None, borrowed: Collection[int] = ()) -> T:
    """Copy a module, or a value with modules in it. Raise if the copy would use the original.

    The objects whose ids are `borrowed` are shared, as enclosed variables are, unless they lead to
    layers or weights.
    """
    copier = _Copier(value, {} if memo is None else memo, borrowed)
    result = copier.run()
    layers = [part for part in copier.held.values() if is_a(part, nn.Module)]
    tables = [table for layer in layers for table in (layer._parameters, layer._buffers)]
    originals = by_id([*layers, *(weight for table in tables for weight in table.values())])
    parts = list(walk([result])) if layers else []
    for part in (part for part in parts if id(part) in originals):
        raise ValueError(
            f"The module cannot be copied: its copy would share a {type(part).__name__} with it, "
            f"through a cache or another object that copying leaves as it is. Keep layers in plain "
            f"attributes, lists or dicts, and put functools.cache on the method in its class."
        )
    called = [part for part in parts if callable(part) and not is_a(part, type)]
    for function, name, part in named_by_code(called, ("forward", "__call__")):
        if id(part) in originals:
            raise ValueError(
                f"The module cannot be copied: {function.__qualname__} gets at a part of it "
                f"through {name!r}, so the copy that is trained would use the original. Reach "
                f"layers through self, or through the module that a forward hook is given."
            )
    return result


def holds_uncopyable(value: Any) -> bool:
    """Tell whether a value is a lock or a file, or holds one as a queue or a writer does."""
    return any(part is Uncopyable for part in walk([value], _is_copied_by_parts))


def _is_copied_by_parts(value: Any) -> bool:
    return not (is_a(value, _REFERRING) or hasattr(type(value), "__deepcopy__"))


def _is_view_of_leaf(view: Tensor, base: Tensor) -> bool:
    return base.is_leaf and memory_of(base) == memory_of(view)  # Moving a module parts the two.


class _Copier(dict[int, Any], Generic[T]):
    """A memo that answers for some objects itself, at the moment when `copy.deepcopy` asks."""

    def __init__(self, root: T, memo: dict[int, Any], borrowed: Collection[int] = ()) -> None:
        super().__init__(memo)
        self._root, self._memo, self._borrowed = root, memo, borrowed
        self.held = self._within([root], self._is_own)
        referring = [part for part in self.held.values() if not self._is_own(part)]
        enclosed = self._within(referring, lambda _: True)
        # A layer is never shared, even if it is merely enclosed.
        layers = [part for part in enclosed.values() if is_a(part, _LAYERS)]
        own = self.held | self._within(layers, self._is_own)
        self._objects = enclosed | own
        memory = {key: memory_of(x) for key, x in self._objects.items() if is_a(x, Tensor)}
        self._n_views = Counter(memory.values())
        self._tensors = {memory[key]: own[key] for key in memory if key in own}
        self._parts = {k for k, x in own.items() if self._is_own(x) and not is_a(x, UNCHANGING)}
        self._parts.update(key for key in memory if memory[key] in self._tensors)

    def _within(self, roots: list[Any], enters: Callable[[Any], bool]) -> dict[int, Any]:
        found = walk(roots, lambda value: id(value) not in self._memo and enters(value))
        return by_id(value for value in found if id(value) not in self._memo)

    def _is_own(self, value: Any) -> bool:
        return not (is_a(value, _REFERRING) or id(value) in self._borrowed or is_global(value))

    def run(self) -> T:
        with TorchDefaults():
            result: T = self._copy(self._root)
        for key, layer in self._objects.items():
            if is_a(layer, torch.jit.ScriptModule) and key in self:
                for weight in (weight for weight in self[key].parameters() if not weight.is_leaf):
                    weight.detach_().requires_grad_()  # TorchScript clones them with a history.
        # The ids in a memo are good only while their objects live.
        alive = [*self._memo.get(id(self._memo), ()), self.pop(id(self), None), self._objects]
        self._memo.update({**self, id(self._memo): alive})
        return result

    def _copy(self, value: Any) -> Any:
        return copy.deepcopy(value, self)

    def get(self, key: int, default: Any = None) -> Any:
        """Return the copy of the object with this id, or `default` to have `deepcopy` make it."""
        if key in self:
            return self[key]
        value = self._objects.get(key, ())
        if type(value) is tuple:
            return default
        if self._is_shared(value):
            return value
        if is_a(value, nn.Module):
            for table in map(vars(value).get, empty_tables(vars(value))):
                self.setdefault(id(table), type(table)())  # Far quicker than `deepcopy` makes it.
        if is_a(value, Tensor):
            return self._tensor(value)
        if is_a(value, (MethodType, *_REFERRING)):
            return self._rebound(value)
        return self._view_of_tensor(value, default) if type(value) is np.ndarray else default

    def _is_shared(self, value: Any) -> bool:
        if id(value) not in self._parts:
            return self._parts.isdisjoint(map(id, walk([value])))
        if id(Uncopyable) not in self._objects or is_a(value, _CONTAINERS):
            return False
        if value is self._root:
            return any(part is Uncopyable for part in parts_of(value))
        # A queue is of no use with its lock shared and its items copied.
        return holds_uncopyable(value) and not any(is_a(x, _LAYERS) for x in walk([value]))

    def _rebound(self, value: Any) -> Any:
        """Make a function, a method or a weak reference refer to the copy."""
        if is_a(value, WEAK):
            target = referent(value)
            if id(target.__self__ if isinstance(target, MethodType) else target) not in self.held:
                return value  # Nothing would keep a copy alive.
            is_proxy = type(value) not in (weakref.ref, weakref.WeakMethod)
            return (weakref.proxy if is_proxy else type(value))(self._copy(target))
        if isinstance(value, MethodType):
            return MethodType(self._copy(value.__func__), self._copy(value.__self__))
        if isinstance(value, BOUND_BUILTINS):
            return getattr(self._copy(value.__self__), value.__name__)
        if isinstance(value, CellType):
            cell = self[id(value)] = CellType()
            cell.cell_contents = self._copy(value.cell_contents)
            return cell
        cells = tuple(map(self._copy, value.__closure__ or ()))
        if id(value) not in self:  # One that encloses itself has been copied by now.
            twin = self[id(value)] = FunctionType(value.__code__, value.__globals__, closure=cells)
            for name in ("__name__", "__qualname__", "__module__", "__doc__", _ANNOTATIONS):
                setattr(twin, name, getattr(value, name))
            for name in ("__defaults__", "__kwdefaults__", "__dict__"):
                setattr(twin, name, self._copy(getattr(value, name)))
        return self[id(value)]

    def _tensor(self, tensor: Tensor) -> Tensor:
        """Copy a tensor with its hooks. Tensors that share memory still do so as copies."""
        result: Tensor
        base, is_plain = tensor._base, type(tensor) in (Tensor, nn.Parameter)
        if isinstance(tensor, nn.UninitializedBuffer):
            result = nn.UninitializedBuffer(device=tensor.device, dtype=tensor.dtype)  # type: ignore[call-arg]
        elif not tensor.is_leaf:
            result = tensor.detach().clone()
            # As in `self.layer.weight.t()`, through which the weight is trained.
            if base is not None and id(base) in self._parts and _is_view_of_leaf(tensor, base):
                place = tensor.shape, tensor.stride(), tensor.storage_offset()
                result = self._copy(base).as_strided(*place)
        elif is_plain:
            has_views = self._n_views[memory_of(tensor)] > 1
            result = self._copy(tensor.detach()) if has_views else tensor.detach().clone()
            if type(tensor) is nn.Parameter:
                result = nn.Parameter(result, requires_grad=False)
            result.requires_grad_(tensor.requires_grad)
        else:
            result = tensor.__deepcopy__(self)
        self[id(tensor)] = result
        for name in vars(tensor).keys() - vars(result).keys():
            vars(result)[name] = self._copy(vars(tensor)[name])
        for name, register in GRADIENT_HOOKS.items():
            if tensor.is_leaf and (hooks := getattr(tensor, name, None)):
                result.requires_grad_(True)  # A frozen weight takes no hook, but keeps its own.
                for hook in hooks.values():
                    getattr(result, register)(self._copy(hook))
                result.requires_grad_(tensor.requires_grad)
        return result

    def _view_of_tensor(self, array: np.ndarray, default: Any) -> Any:
        """Copy an array that shares a tensor's memory, as `Tensor.numpy` makes one."""
        for tensor in self._tensors.values():
            if memory_of(tensor) == id(tensor) or not (tensor.is_cpu and tensor.is_contiguous()):
                continue
            start, end = (bound - tensor.data_ptr() for bound in byte_bounds(array))
            if 0 <= start < end <= tensor.nbytes:
                memory = self._copy(tensor).detach().reshape(-1).view(torch.uint8).numpy()
                offset = array.ctypes.data - tensor.data_ptr()
                twin = np.ndarray(array.shape, array.dtype, memory, offset, array.strides)
                return self.setdefault(id(array), twin)
        return default
