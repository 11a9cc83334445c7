"""Tell the user's code from that of libraries, and find the variables that it names.

`read_code` reads bytecode, since source text will not do: code from ``exec`` or a prompt has none,
and a file that was edited after its import has the wrong one.
"""

import dis
import hashlib
import sys
import sysconfig
from bisect import bisect_left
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


def is_ours(code: object) -> bool:
    """Tell whether it is one of skestim's own classes or functions."""
    return isinstance(code, type | FunctionType) and package_of(code) == "skestim"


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


class Code(NamedTuple):
    """What is known of a function's code, with that of the functions within it.

    Attributes
    ----------
    digest : str
        Comments, docstrings and the layout of lines do not change it. Checkpoints store it.
    globals, imports : set of str
    keys : set of str
        Attributes, and strings, which may be attributes or the keys of a dict.
    """

    digest: str
    globals: set[str]
    imports: set[str]
    keys: set[str]


@lru_cache(maxsize=4096)
def read_code(code: CodeType) -> Code:
    """Fingerprint the instructions, and list the names in them."""
    skipped = ("NOP", "EXTENDED_ARG", "PUSH_NULL")
    steps = [step for step in dis.get_instructions(code) if step.opname not in skipped]
    offsets, body = [step.offset for step in steps], []
    named, imports = set(), set()
    keys = {constant for constant in code.co_consts if isinstance(constant, str)}
    for step in steps:
        # Whether a call is compiled as a method's depends on what else its file or cell imports.
        name, value = step.opname.replace("LOAD_METHOD", "LOAD_ATTR"), step.argval
        if name in ("LOAD_GLOBAL", "LOAD_NAME"):
            named.add(value)
        elif name == "IMPORT_NAME":
            imports.add(value)
        elif "ATTR" in name:
            keys.add(value)
        elif name == "KW_NAMES":
            value = code.co_consts[step.arg or 0]
        elif step.opcode in dis.hasjrel:
            value = bisect_left(offsets, value)
        elif isinstance(value, frozenset):
            value = sorted(map(repr, value))
        elif isinstance(value, CodeType):
            inner = read_code(value)
            value = inner.digest
            named, imports, keys = named | inner.globals, imports | inner.imports, keys | inner.keys
        body.append((name, value))
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return Code(digest_of([arguments, body]), named, imports, keys)


def digest_of(plain: object) -> str:
    """Return a short hash of texts and numbers, which is the same in every process."""
    return hashlib.sha256(repr(plain).encode()).hexdigest()[:16]


def variables_of(function: FunctionType) -> dict[str, Any]:
    """Return a function's defaults and enclosed variables and, if it is the user's, its globals."""
    code, namespace = function.__code__, function.__globals__
    names = sorted(read_code(code).globals) if is_users(function) else []
    found = {name: namespace[name] for name in names if name in namespace}
    return found | given_to(function)


def given_to(function: FunctionType) -> dict[str, Any]:
    """Return what a function got when it was defined: its defaults and its enclosed variables."""
    code = function.__code__
    arguments, defaults = code.co_varnames[: code.co_argcount], function.__defaults__ or ()
    found = dict(zip(arguments[::-1], defaults[::-1], strict=False))
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            found[name] = cell.cell_contents
    return found | (function.__kwdefaults__ or {})


def imported_by(function: FunctionType) -> dict[str, ModuleType]:
    """Return the user's own modules that a function imports when it runs, such as its settings."""
    modules = {}
    for name in sorted(read_code(function.__code__).imports):
        with suppress(ImportError, ValueError):  # It is optional, or the import is a relative one.
            package = find_spec(name.partition(".")[0])
            if package and package.has_location and is_users_file(package.origin):
                modules[name] = import_module(name)
    return modules


def inits_of(cls: type) -> list[FunctionType]:
    """Return the constructors of a class and of its bases."""
    inits = [vars(base).get("__init__") for base in cls.__mro__]
    return [init for init in inits if isinstance(init, FunctionType)]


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
