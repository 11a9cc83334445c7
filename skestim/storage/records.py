"""What pickle, joblib and skops get of an estimator."""

import copy
import os
from typing import Any, ClassVar, NoReturn, Self, SupportsIndex

import numpy as np

from skestim.storage import model_file, pickling, upgrades
from skestim.storage.plain_data import NotPlainError
from skestim.storage.schema import FORMAT_VERSION, StoredModelError, arguments_of, check_version

_PLAIN_STATE = "skestim_plain_file"


def dump(value: Any) -> dict[str, Any]:
    """Return the record of an estimator, or of a part of one.

    It holds the file that ``save`` would write. Only a model with code of the user's own in it
    becomes a pickle, in which skestim's objects are still records of their kinds.
    """
    try:
        content = model_file.write(value, _refuse)
    except NotPlainError:
        return {"version": FORMAT_VERSION, **pickling.dump(value)}
    return {"version": FORMAT_VERSION, "file": np.frombuffer(content, np.uint8)}


def _refuse(code: Any, place: str) -> NoReturn:
    raise NotPlainError(place)


def load(record: dict[str, Any]) -> Any:
    """Undo `dump`, of this release or of an earlier one."""
    check_version(version := record.get("version"), "This model")
    if version == 1:
        return pickling.load(record, upgrades.Version1Unpickler)
    if version not in range(2, FORMAT_VERSION + 1):
        raise StoredModelError("This stored model is damaged: it has no format version.")
    if "file" in record:
        return model_file.read(np.asarray(record["file"]).tobytes(), list)
    return pickling.load(record)


class Stored:
    """Base class of the objects that are stored in skestim's format, whoever stores them."""

    _unsaved: ClassVar[tuple[str, ...]] = ()  # Attributes that no copy is to have.

    def save(self, path: str | os.PathLike[str], *, training_state: bool = True) -> None:
        """Write one safetensors file, with no pickle in it, for `skestim.load` to read.

        The file is written whole or not at all. Classes and functions of your own are stored by
        their import paths, and are used at loading only if the caller trusts them.

        Parameters
        ----------
        path : path
        training_state : bool, default=True
            Without it, the file is about the size of the weights. It has no optimizer state,
            hooks or starting weights, so its model predicts and scores, but does not train on.

        Raises
        ------
        TypeError
            If the model holds something that only a pickle can store, such as a lambda.
        """
        model_file.save(self if training_state else self._for_serving(), path)

    def _for_serving(self) -> Self:
        """Return a twin that has only what it needs to predict and to score."""
        raise TypeError(
            f"training_state=False is for an estimator, such as a search's best_estimator_, and "
            f"this is a {type(self).__name__}."
        )

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return load, (dump(self),)

    def _stored_attributes(self) -> dict[str, Any]:
        return self.__getstate__() if self._has_own_state() else self._saved_attributes()

    def _saved_attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in self._unsaved}

    def _has_own_state(self) -> bool:
        return type(self).__getstate__ is not Stored.__getstate__

    def __getstate__(self) -> dict[str, Any]:
        """Return plain data for skops, which audits the user's code that is listed beside it."""
        if self._has_own_state():  # A subclass asks for the attributes, in order to change them.
            return self._saved_attributes()
        code: dict[int, Any] = {}

        def name_of(value: Any, place: str) -> int:
            code.setdefault(id(value), value)
            return list(code).index(id(value))

        content = np.frombuffer(model_file.write(self, name_of), np.uint8)
        return {_PLAIN_STATE: content, "code": list(code.values())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if _PLAIN_STATE in state:
            state = vars(model_file.read(state[_PLAIN_STATE].tobytes(), lambda _: state["code"]))
        # An estimator from an earlier release gets the defaults of arguments added since.
        arguments = arguments_of(type(self))
        defaults = {name: a.default for name, a in arguments.items() if a.default is not a.empty}
        vars(self).update(defaults | state)

    # Copies would otherwise go through `__reduce_ex__`, and lose their device.
    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(self._stored_attributes(), memo))
        return twin


load.__module__ = "skestim.storage"  # The name under which pickles call it.
