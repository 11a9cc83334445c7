"""The arguments of an estimator: how they are set by name, cloned and exported."""

import copy
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, Self
from weakref import WeakKeyDictionary

from sklearn.base import BaseEstimator
from torch import Tensor, nn

from skestim import integrations
from skestim.core.hook_links import named_by_losses
from skestim.heads.base import losses_in
from skestim.hooks.protocol import copied
from skestim.objects.copying import copy_whole, deep_copy
from skestim.objects.references import by_id, changeable_parts, is_a, walk
from skestim.runtime.turns import caller
from skestim.storage import Stored

EXPORTERS: dict[str, Callable[[Any, Any, Any], None]] = {}
_PREFIXES = ("module", "optimizer", "schedule", "loss", "loader")
_PARAM_NAMES = WeakKeyDictionary[type, list[str]]()


SHARES_MODULES = ContextVar("shares_modules", default=False)
"""Whether clones go only into a search's fits, and so need no copy of the user's modules."""
_HOLDING_MODULES = ("module", "module_params", "warm_start_from")


class _Cloned(NamedTuple):
    """An argument that scikit-learn's ``clone`` is to take as it is."""

    value: Any

    def __sklearn_clone__(self) -> Any:
        return self.value


class Parametrised(Stored, BaseEstimator):
    """Base class of skestim's estimators.

    ``module__hidden`` stands for an entry of ``module_params``, in grids and `set_params`.
    """

    def to_onnx(self, path: str | os.PathLike[str], X: Any = None) -> None:
        """Write the fitted model as one ONNX file, to be served without torch or skestim.

        It holds the encoding of X, the module, the softmax, the labels and the scaling of y. It
        is written only if onnxruntime gives this estimator's results with it. This needs the
        extra ``onnx``.

        Parameters
        ----------
        path : path
        X : data as for ``predict``, optional
            The rows to check it on. By default they are made up.
        """
        EXPORTERS["onnx"](self, path, X)

    @classmethod
    def _get_param_names(cls) -> list[str]:
        # scikit-learn would read the long signature again, several times for each fit of a search.
        if cls not in _PARAM_NAMES:
            _PARAM_NAMES[cls] = super()._get_param_names()
        return _PARAM_NAMES[cls]

    @contextmanager
    def _showing_to_hooks(self, unfinished: Callable[[], dict[str, Any]]) -> Iterator[None]:
        """Within the block, show this thread the `unfinished` attributes, and others the old."""
        self._unfinished = caller(), unfinished
        try:
            yield
        finally:
            self.__dict__.pop("_unfinished", None)

    def _visible_attributes(self) -> dict[str, Any]:
        """Return the attributes as this thread is to see them."""
        if "_unfinished" not in vars(self):
            return self.__dict__
        attributes = dict(vars(self))
        trainer, unfinished = attributes.pop("_unfinished", (None, dict))
        return attributes | unfinished() if trainer == caller() else attributes

    def _saved_attributes(self) -> dict[str, Any]:
        attributes = dict(self._visible_attributes())
        return {name: value for name, value in attributes.items() if name not in self._unsaved}

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(self._visible_attributes())
        return twin

    def _prefixes(self) -> list[str]:
        return [prefix for prefix in _PREFIXES if f"{prefix}_params" in vars(self)]

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters; with `deep`, also those named like ``module__hidden``."""
        params: dict[str, Any] = super().get_params(deep)
        for prefix in self._prefixes() if deep else ():
            if isinstance(entries := params[f"{prefix}_params"], dict):
                params |= {f"{prefix}__{name}": value for name, value in entries.items()}
        return params

    def set_params(self, **params: Any) -> Self:
        """Set parameters. An entry of a dict such as ``module_params`` is ``module__x``."""
        for prefix in self._prefixes():
            if hasattr(params.get(prefix, vars(self).get(prefix)), "set_params"):
                continue  # A head has parameters of its own.
            names = [name for name in params if name.startswith(f"{prefix}__")]
            entries = {name.partition("__")[2]: params.pop(name) for name in names}
            if not entries:
                continue
            given = params.get(f"{prefix}_params", getattr(self, f"{prefix}_params")) or {}
            if any(
                name not in given or given[name] is not value for name, value in entries.items()
            ):
                # A new dict: the old one is the caller's.
                params[f"{prefix}_params"] = {**given, **entries}
        super().set_params(**params)
        return self

    def __sklearn_clone__(self) -> Self:
        template = self
        # Each fit copies the loss, with the hooks that hold it. Until then they must stay linked.
        losses = losses_in([vars(self).get("loss"), vars(self).get("head")])
        shared = by_id(losses)
        if losses and vars(self).get("hooks"):
            shared |= changeable_parts(losses) | named_by_losses(losses)
        if SHARES_MODULES.get() and not hasattr(vars(self).get("module"), "set_params"):
            parts = walk([vars(self).get(name) for name in _HOLDING_MODULES])
            shared |= by_id(part for part in parts if is_a(part, nn.Module | Tensor))
        if copies := self._copy_modules_and_hooks(shared) | self._shared_encoders():
            template = copy.copy(self)
            template.__dict__.update({name: _Cloned(value) for name, value in copies.items()})
        return BaseEstimator.__sklearn_clone__(template)  # type: ignore[no-any-return]

    def _shared_encoders(self) -> dict[str, Any]:
        """Return `encode` if it is a library's, which is large, and which each fit copies."""
        encode = vars(self).get("encode")
        return {"encode": encode} if integrations.is_encoder(encode) else {}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        self._copy_modules_and_hooks(memo)
        copied(getattr(self, "hooks_", []), memo)
        twin.__dict__.update(deep_copy(self._stored_attributes(), memo))
        return twin

    def _copy_modules_and_hooks(self, memo: dict[int, Any]) -> dict[str, Any]:
        """Copy the arguments that `copy.deepcopy` would get wrong."""
        attributes, copies = vars(self), dict[str, Any]()
        for name in (*_HOLDING_MODULES, "loss"):
            value = attributes.get(name)
            if name == "loss" and losses_in(value):
                copies[name] = deep_copy(value, memo)
            elif isinstance(value, nn.Module | partial) or (isinstance(value, dict) and value):
                copies[name] = copy_whole(value, memo)
        if isinstance(hooks := attributes.get("hooks"), list | tuple):
            copies["hooks"] = type(hooks)(copied(list(hooks), memo))
        elif hooks is not None:
            copies["hooks"] = copied([hooks], memo)[0]
        return copies
