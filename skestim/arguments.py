"""Call a function of the user's with the arguments that it names."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from skestim.checks import listing

_BY_POSITION = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def signature_of(function: Any) -> inspect.Signature:
    """Return a signature, whose annotations may name what is imported only for type checking."""
    if sys.version_info >= (3, 14):  # It evaluates annotations when they are asked for.
        import annotationlib

        return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
    return inspect.signature(function)


def parameters_of(function: Any) -> Mapping[str, inspect.Parameter]:
    """Return the parameters of a function, or of a module's ``forward``."""
    try:
        is_module = isinstance(function, nn.Module)
        return signature_of(function.forward if is_module else function).parameters
    except ValueError:  # It is compiled, and does not tell.
        return {}


class Arguments:
    """Which of the values on offer a function takes.

    Parameters
    ----------
    function : callable
    role : str
        What to call the function in an error message.
    offered : sequence of str
        The names that it may give its parameters.
    leading : sequence of str
        What its first parameters stand for if they have other names.

    Attributes
    ----------
    names : list of str
        What it takes, in its own order.
    """

    def __init__(
        self, function: Any, role: str, offered: Sequence[str], leading: Sequence[str] = ()
    ) -> None:
        parameters = list(parameters_of(function).values())
        self._by_position: list[str] = []
        self._by_name: list[str] = []
        spelt_out = {parameter.name for parameter in parameters}
        for place, parameter in enumerate(parameters):
            name, is_required = parameter.name, parameter.default is parameter.empty
            is_next = parameter.kind in _BY_POSITION and place == len(self._by_position)
            if parameter.kind is parameter.VAR_POSITIONAL:
                self._by_position += leading[place:]
            elif name in offered and (is_required or parameter.default is None or is_next):
                (self._by_position if is_next else self._by_name).append(name)
            elif is_next and place < len(leading) and leading[place] not in spelt_out:
                self._by_position.append(leading[place])
            elif is_required and parameter.kind is not parameter.VAR_KEYWORD:
                raise TypeError(
                    f"{role} has an argument named {name!r}, and there is no value for it. Its "
                    f"arguments may be {listing(offered, 10)}. Give any other a default."
                )
        if not parameters:
            self._by_position += leading
        self.names = self._by_position + self._by_name

    def call(self, function: Callable[..., Any], values: Mapping[str, Any]) -> Any:
        by_name = {name: values[name] for name in self._by_name}
        return function(*[values[name] for name in self._by_position], **by_name)


def unwrapped(function: Any) -> Any:
    """Return what stands behind any number of ``partial`` objects."""
    while hasattr(function, "func") and hasattr(function, "keywords"):
        function = function.func
    return function
