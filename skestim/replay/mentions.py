"""Read from bytecode which globals and attributes each line of a function mentions."""

import dis
from collections import defaultdict
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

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
def mentions_by_line(code: CodeType) -> dict[int, Mentions]:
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
