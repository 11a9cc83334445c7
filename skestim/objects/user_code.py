"""Tell the user's code from that of libraries, and find what it refers to by name."""

import dis
import sys
import sysconfig
from contextlib import suppress
from functools import cached_property, lru_cache, partialmethod
from importlib import import_module
from importlib.util import find_spec
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

KNOWN_PACKAGES = {"skestim", "torch", "numpy", "scipy", "sklearn", *sys.stdlib_module_names}
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib"), "<frozen ")


def package_of(code: type | FunctionType | ModuleType) -> str:
    """Return the name of the top-level package that defines a class, a function or a module."""
    if isinstance(code, FunctionType):  # `functools.wraps` gives it the `__module__` of another.
        name = code.__globals__.get("__name__")
    else:
        name = code.__name__ if isinstance(code, ModuleType) else code.__module__
    return str(name).partition(".")[0]


def is_users(code: type | FunctionType | ModuleType) -> bool:
    """Tell whether code is neither Python's nor part of an installed package."""
    if package_of(code) in ("torch", "skestim"):
        return False
    if isinstance(code, FunctionType):
        return is_users_file(code.__code__.co_filename)
    if isinstance(code, ModuleType):
        return code.__name__ == "__main__" or is_users_file(vars(code).get("__file__"))
    if code.__module__ == "builtins":  # Which is also what `exec` calls a namespace with no name.
        return any(isinstance(member, FunctionType) for member in vars(code).values())
    return code.__module__ not in sys.modules or is_users(sys.modules[code.__module__])


def is_users_file(path: str | None) -> bool:
    """Tell the same by the path of a source file."""
    if path is None or path.startswith(_STANDARD_LIBRARY):
        return False
    return "site-packages" not in path and "dist-packages" not in path


class Names(NamedTuple):
    """The names in a function's code, and in that of the functions within it.

    Attributes
    ----------
    globals : frozenset of str
    keys : frozenset of str
        Attributes, and strings, which may be attributes or the keys of a dict.
    imports : frozenset of str
    """

    globals: frozenset[str]
    keys: frozenset[str]
    imports: frozenset[str]


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    """Read the names off the bytecode."""
    loaded, keys, imports = set(), set(), set()
    for this in dis.get_instructions(code):
        name = this.argval
        if this.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            loaded.add(name)
        elif "ATTR" in this.opname or this.opname == "LOAD_METHOD":
            keys.add(name)
        elif this.opname == "IMPORT_NAME":
            imports.add(name)
    keys |= {constant for constant in code.co_consts if isinstance(constant, str)}
    inner = [names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    by_kind = zip((loaded, keys, imports), *inner, strict=True)
    return Names(*(frozenset().union(*sets) for sets in by_kind))


def variables_of(function: FunctionType) -> dict[str, Any]:
    """Return the enclosed variables of a function and, if it is the user's, its globals."""
    code, namespace = function.__code__, function.__globals__
    names = sorted(names_in(code).globals) if is_users(function) else []
    found = {name: namespace[name] for name in names if name in namespace}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            found[name] = cell.cell_contents
    return found


def imported_by(function: FunctionType) -> dict[str, ModuleType]:
    """Return the user's own modules that a function imports when it runs, such as its settings."""
    modules = {}
    for name in sorted(names_in(function.__code__).imports):
        with suppress(ImportError, ValueError):  # It is optional, or the import is a relative one.
            package = find_spec(name.partition(".")[0])
            if package and package.has_location and is_users_file(package.origin):
                modules[name] = import_module(name)
    return modules


def defaults_of(function: FunctionType) -> list[Any]:
    """Return the default values of a function's arguments."""
    return [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]


def members_of(cls: type) -> list[tuple[str, Any]]:
    """Return what the user has defined in a class and its bases, with methods as functions."""
    bases = filter(is_users, cls.__mro__)
    return [(name, _function_of(member)) for base in bases for name, member in vars(base).items()]


def _function_of(member: Any) -> Any:
    if isinstance(member, staticmethod | classmethod):
        return member.__func__
    if isinstance(member, cached_property | partialmethod):
        return member.func
    return member.fget if isinstance(member, property) else member
