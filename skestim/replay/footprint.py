"""Find all the Python state that a call can read or change.

The search starts at the module and the loss. It follows the globals, closures and attributes that
the lines of a `Trace` mention, and every item of a container.
"""

import builtins
import dis
import operator
import sys
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, partial
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from skestim.objects.references import GRADIENT_HOOKS, REGISTRIES
from skestim.replay import known
from skestim.replay.snapshot import Origin, Snapshot
from skestim.replay.tracing import Line, Trace, located
from skestim.tensors import is_plain

# The state is compared again and again, so there must not be much of it.
_MAX_ITEMS = 50_000
_MAX_ARRAY_BYTES = 1 << 16
# torch reads these by computed names, or from compiled code.
_ALWAYS_READ = {"forward", "backward", "training"}
_GLOBAL_HOOKS = [
    hooks
    for name, hooks in vars(nn.modules.module).items()
    if name.startswith("_global_") and isinstance(hooks, dict)
]
_HOOK_TABLES = {"its hooks", *(name for name in vars(nn.Module()) if name.endswith("_hooks"))}
_PLAIN_CONTAINERS = (dict, OrderedDict, list, set)
# Python adds these to a class when an instance is first pickled, or its annotations are read.
_CACHES_IN_CLASSES = (
    "__slotnames__",
    "__annotations__",
    "__annotations_cache__",
    "__annotate_func__",
)
_ABSENT = object()
_TENSOR_MODULES = ("math", "torch")


class Footprint(Snapshot):
    """The state within reach of the lines of `trace`, as it is now.

    Attributes
    ----------
    why_unsafe : str or None
        The first thing in it that is not known to be safe.
    outline : list
        All of the state but the values of tensors, and but the code of its functions.
    code : list
        That code. A step does the same on states that are equal in both.
    """

    def __init__(self, roots: Iterable[Any], trace: Trace) -> None:
        super().__init__()
        self.why_unsafe: str | None = None
        self.outline: list[Any] = []
        self.code: list[CodeType] = []
        self._seen: dict[int, tuple[int, Any]] = {}  # By id: its number, and the object itself.
        self._items: list[Any] = []
        self._to_blame = trace.to_blame
        self._read_names(trace)

        self._pending = [(root, Origin(type(root).__name__, None)) for root in roots]
        self._pending += [(hooks, Origin("a global hook", None)) for hooks in _GLOBAL_HOOKS]
        while self._pending:
            self._visit(*self._pending.pop())
        self._seen.clear()
        for code, numbers in self._unreached.items():
            line = self._to_blame(Line(code, min(numbers)))
            self._note_unsafe(f"it runs {code.co_qualname}, whose state cannot be seen", line)

    def covers(self, call: Trace) -> bool:
        """Tell whether the library code of another call with the same lines has no other names."""
        return all(self._names.issuperset(code.co_names) for code in call.library_code.values())

    def _read_names(self, trace: Trace) -> None:
        self._ran = defaultdict[CodeType, list[int]](list)
        self._lines: dict[str, Line] = {}  # For each name, a line that assigns or mentions it.
        self._users_names: set[str] = set()
        for line in sorted(trace.lines, key=lambda line: (line.code.co_filename, line.number)):
            self._ran[line.code].append(line.number)
            mentions, line = _mentions_by_line(line.code)[line.number], trace.to_blame(line)
            names = {*mentions.attributes, *(path[0] for path in mentions.paths)}
            self._users_names |= mentions.attributes | (names & known.COMPUTED_NAMES)
            self._lines |= dict.fromkeys((names | mentions.variables) - self._lines.keys(), line)
            self._lines |= dict.fromkeys(mentions.assigned, line)
        self._unreached, self._library_code = dict(self._ran), trace.library_code
        library_names = (code.co_names for code in trace.library_code.values())
        self._names = self._users_names.union(_ALWAYS_READ, *library_names)
        self._computes_names = not self._users_names.isdisjoint(known.COMPUTED_NAMES)

    def _note_unsafe(self, reason: str, line: Line | None) -> None:
        self.why_unsafe = self.why_unsafe or located(reason, line)

    def _note_unsafe_value(self, origin: Origin, why: str = "is not known to be safe") -> None:
        self._note_unsafe(f"it uses {origin.name}, which {why}", origin.line)

    def _named(self, name: str, owner: Origin) -> Origin:
        return Origin(name, self._lines.get(name, owner.line))

    def _follow(self, read: Callable[[Any], Any], argument: Any, origin: Origin) -> None:
        self._pending.append((self.objects.add(read, argument, origin), origin))

    def _visit(self, value: Any, origin: Origin) -> None:
        cls: Any = type(value)
        if value is _ABSENT or (
            issubclass(cls, known.CONSTANTS) and not hasattr(value, "__dict__")
        ):
            self.outline.append(value)
        elif cls in _PLAIN_CONTAINERS and not value:  # Most are torch's tables of hooks.
            self.outline.append(cls)
            self.values.add(len, value, origin)
        elif id(value) in self._seen:
            self.outline.append(self._seen[id(value)][0])
        else:
            self._seen[id(value)] = len(self._seen), value
            if cls is FunctionType:
                self._visit_function(value, origin)
            elif issubclass(cls, type):
                self._visit_class(value, origin)
            elif issubclass(cls, ModuleType):
                self._visit_module(value, origin)
            elif issubclass(cls, BuiltinFunctionType | np.ufunc):
                self._visit_builtin(value, origin)
            elif known.has_visible_state(cls):
                self._visit_object(value, origin)
            else:
                self._note_unsafe_value(origin)

    def _visit_builtin(self, function: Any, origin: Origin) -> None:
        self.outline.append((function.__name__, getattr(function, "__module__", None)))
        owner = getattr(function, "__self__", None)
        if isinstance(function, np.ufunc) or known.is_known_builtin(function):
            return
        if owner is None or isinstance(owner, ModuleType):
            self._note_unsafe_value(origin)
        else:
            self._pending.append((owner, origin))

    def _visit_object(self, value: Any, origin: Origin) -> None:
        cls = type(value)
        if known.is_compiled(cls):
            self._pending.append((cls, origin))
        else:
            self._follow(type, value, origin)
        self.outline.append(known.hidden_value(value))
        if issubclass(cls, known.CONTAINERS):
            self._visit_items(value, origin)
        elif issubclass(cls, Tensor):
            self._visit_tensor(value, origin)
        elif issubclass(cls, np.ndarray):
            self._visit_array(value, origin)
        elif issubclass(cls, weakref.ref):
            self._follow(operator.call, value, origin)
        for base in cls.__mro__:
            self._pending += [(getattr(value, name), origin) for name in known.LINKS.get(base, ())]
            for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
                if isinstance(slot, MemberDescriptorType):
                    self._follow(partial(_slot, value), name, self._named(name, origin))
        if cls.__dictoffset__:
            self._visit_attributes(object.__getattribute__(value, "__dict__"), origin)

    def _visit_attributes(
        self, attributes: dict[str, Any], origin: Origin, *, every: bool = False
    ) -> None:
        self.values.add(len, attributes, origin)  # A new attribute may hide one of the class's.
        read = attributes.get
        for name, value in attributes.items():
            if name in REGISTRIES and type(value) in (dict, OrderedDict):
                self.objects.add(read, name, origin)
                self._visit_attributes(value, origin, every=True)
            elif every or self._computes_names or name in self._names:
                self.outline.append(name)
                self._follow(read, name, self._named(name, origin))

    def _visit_items(self, container: Any, origin: Origin) -> None:
        self.outline.append(len(items := _items(container)))
        if not items:
            self.values.add(len, container, origin)
        elif len(items) + len(self._items) > _MAX_ITEMS:
            self._note_unsafe_value(origin, "is too large to watch")
        else:
            self._items += items  # This keeps their ids from being reused.
            self.values.add(_item_ids, container, origin)
            # torch numbers all hooks in one sequence, so their keys differ between equal copies.
            is_torchs = origin.name in _HOOK_TABLES and type(container) is OrderedDict
            self._pending += [(x, origin) for x in (container.values() if is_torchs else items)]

    def _visit_tensor(self, tensor: Tensor, origin: Origin) -> None:
        self.tensors.append(tensor)
        self.outline.append((tensor.dtype, tensor.device, tensor.requires_grad))
        # A tape refuses the other kinds of tensor.
        if is_plain(tensor):
            self.watch_tensor(tensor, origin)
            self.outline.append((tensor.shape, tensor.stride()))
        tables = (getattr(tensor, name) for name in GRADIENT_HOOKS)
        self._pending += [(x, Origin("its hooks", None)) for x in tables if x is not None]

    def _visit_array(self, array: np.ndarray, origin: Origin) -> None:
        owner: Any = array
        while isinstance(owner, np.ndarray):
            owner = owner.base
        if array.nbytes > _MAX_ARRAY_BYTES or isinstance(owner, Tensor):
            self._note_unsafe_value(origin, "is an array that cannot be watched: make it a buffer")
            return
        self.values.add(_describe_array, array, origin)
        if array.dtype == object:
            self._pending += [(item, origin) for item in array.flat]
        else:
            self.outline.append(_describe_array(array))

    def _visit_class(self, cls: type, origin: Origin) -> None:
        self.outline.append((cls.__module__, cls.__qualname__))
        if not known.is_known_class(cls):
            self._note_unsafe_value(origin)
        for base in (*cls.__mro__, *type(cls).__mro__):
            if known.is_compiled(base) or known.is_known_module(base.__module__):
                continue
            attributes = vars(base)
            self.values.add(_count_members, attributes, origin)
            for name, value in attributes.items():
                is_special = name.startswith("__") and name.endswith("__")
                is_method = isinstance(value, FunctionType | staticmethod | classmethod)
                if is_method if is_special else self._computes_names or name in self._names:
                    self._follow(attributes.get, name, self._named(name, origin))

    def _visit_module(self, module: ModuleType, origin: Origin) -> None:
        """Visit a module that the code passes around, so that any of its names may be meant."""
        self.outline.append(name := module.__name__)
        if self._computes_names and not (name in _TENSOR_MODULES or name.startswith("torch.nn")):
            self._note_unsafe_value(origin)
        for name in sorted(self._users_names & vars(module).keys()):
            self._follow(vars(module).get, name, self._named(name, origin))

    def _visit_function(self, function: FunctionType, origin: Origin) -> None:
        code = function.__code__
        self.outline.append(CodeType)
        self.code.append(code)
        if vars(function) or code in self._ran:
            self._visit_attributes(vars(function), origin)
        if code not in self._ran and id(code) not in self._library_code:
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._follow(_contents, cell, self._named(name, origin))
        if code in self._ran:
            self.objects.add(function.__getattribute__, "__code__", origin)
            defaults = Origin(f"a default argument of {code.co_name}", self._first_line(code))
            for name in ("__defaults__", "__kwdefaults__"):
                self._follow(function.__getattribute__, name, defaults)
            self._visit_code(code, function)

    def _first_line(self, code: CodeType) -> Line:
        return self._to_blame(Line(code, self._ran[code][0]))

    def _visit_code(self, code: CodeType, function: FunctionType) -> None:
        """Visit the globals of the code of `function`, or of a function that is nested in it."""
        self._unreached.pop(code, None)
        for number in self._ran[code]:
            line, mentions = self._to_blame(Line(code, number)), _mentions_by_line(code)[number]
            for path in mentions.paths:
                self._visit_path(function, path, line)
            for name in mentions.imports:
                origin = Origin(name, line)
                if name not in sys.modules:  # It is a relative import.
                    self._note_unsafe_value(origin)
                    continue
                self._pending += [(sys.modules[n], origin) for n in (name, name.partition(".")[0])]
        for nested in code.co_consts:
            if isinstance(nested, CodeType) and nested in self._ran:
                self._visit_code(nested, function)

    def _visit_path(self, function: FunctionType, path: list[str], line: Line) -> None:
        """Go down a path such as ``np.random.rand`` for as long as it leads through modules."""
        names: Mapping[str, Any] = function.__globals__
        for depth, name in enumerate(path, start=1):
            origin = Origin(".".join(path[:depth]), line)
            value = self.objects.add(names.get, name, origin)
            if depth == 1 and name not in names:
                value = vars(builtins).get(name)
            if not isinstance(value, ModuleType):
                break
            names = vars(value)
        self._pending.append((value, origin))


def _count_members(attributes: Mapping[str, Any]) -> int:
    return len(attributes) - sum(map(attributes.__contains__, _CACHES_IN_CLASSES))


def _slot(owner: Any, name: str) -> Any:
    return getattr(owner, name, _ABSENT)


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


def _items(container: Any) -> list[Any]:
    """List the items without running the methods of a subclass."""
    if isinstance(container, dict):
        # An OrderedDict keeps its order apart from the dict's.
        kind: Any = OrderedDict if isinstance(container, OrderedDict) else dict
        return [*kind.keys(container), *kind.values(container)]
    if type(container) is MappingProxyType:
        return [*container.keys(), *container.values()]
    kind = next(kind for kind in known.CONTAINERS if isinstance(container, kind))
    return list(kind.__iter__(container))


def _item_ids(container: Any) -> list[int]:
    return list(map(id, _items(container)))


def _describe_array(array: np.ndarray) -> tuple[Any, ...]:
    return array.shape, array.dtype.str, array.tobytes()


_GLOBALS = {"LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL"}
_LOOKUPS = {"LOAD_ATTR", "LOAD_METHOD"}


class Mentions(NamedTuple):
    """The names in one line.

    Attributes
    ----------
    paths : list of list of str
        Each global, with the attributes that are looked up on it, as in ``np.random.rand``.
    imports : list of str
    attributes : set of str
    variables : set of str
        Those that it shares with an enclosing function.
    assigned : set of str
        The names that it assigns to.
    """

    paths: list[list[str]]
    imports: list[str]
    attributes: set[str]
    variables: set[str]
    assigned: set[str]


@lru_cache(1024)
def _mentions_by_line(code: CodeType) -> dict[int, Mentions]:
    """Return the `Mentions` of each line number."""
    lines = defaultdict[int, Mentions](lambda: Mentions([], [], set(), set(), set()))
    path, number = None, code.co_firstlineno
    for instruction in dis.get_instructions(code):
        operation, name = instruction.opname, instruction.argval
        if operation == "EXTENDED_ARG":
            continue
        number = (instruction.positions and instruction.positions.lineno) or number
        line = lines[number]
        if operation in _LOOKUPS and path is not None:
            path.append(name)
        elif operation in _GLOBALS:
            line.paths.append(path := [name])
        else:
            path = None

        if operation == "IMPORT_NAME":
            line.imports.append(name)
        elif operation == "MATCH_CLASS":  # The attributes of a pattern are not among the names.
            line.attributes.add("getattr")
        elif instruction.opcode in dis.hasfree:
            line.variables.add(name)
        elif instruction.opcode in dis.hasname and operation not in _GLOBALS:
            line.attributes.add(name)
        if operation.startswith(("STORE_", "DELETE_")) and "FAST" not in operation:
            line.assigned.add(name)
    return lines
