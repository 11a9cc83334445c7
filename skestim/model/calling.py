"""Pass a batch's features to a method of the module."""

import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from inspect import Parameter
from typing import Any, NamedTuple

import torch
from torch import nn

from skestim import integrations
from skestim.arguments import parameters_of, signature_of, unwrapped
from skestim.heads.outputs import by_name
from skestim.inputs.batch import Batch
from skestim.inputs.nested import Key, Tree, children, describe, leaves
from skestim.inputs.schema import Schema
from skestim.integrations import LABEL_NAMES
from skestim.integrations.protocols import IGNORED_LABEL, WORD_STARTS
from skestim.model.modules import check_not_scripted

_PADDING_ARGUMENTS = {"lengths": "lengths", "mask": "mask", "attention_mask": "mask"}
_BY_POSITION = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


class Arity(NamedTuple):
    """How many inputs a ``forward`` takes by position.

    Attributes
    ----------
    n_positions : float
        The most that it takes, apart from an optional argument for the labels. ``*args`` counts
        only without ``**kwargs``: a module that takes anything shows nothing of the data.
    n_required : int
        Those with no default, apart from the `fillable` ones.
    fillable : list of str
        Later arguments with no default that a `Call` can fill: padding, and the labels.
    """

    n_positions: float
    n_required: int
    fillable: list[str]


def arity_of(module: Any) -> Arity | None:
    """Read the signature of a module or its class. A factory shows none, and gives `None`."""
    check_not_scripted(module := unwrapped(module))
    cls = module if isinstance(module, type) else type(module)
    if not issubclass(cls, nn.Module):
        return None
    parameters = list(parameters_of(cls.forward).values())[1:]
    inputs = [p for p in parameters if p.kind in _BY_POSITION]
    required = [p.name for p in inputs if p.default is p.empty]
    fillable = [
        name
        for name in required[1:]
        if name in LABEL_NAMES or name.rpartition("_")[2] in _PADDING_ARGUMENTS
    ]
    n_positions = sum(p.default is p.empty or p.name not in LABEL_NAMES for p in inputs)
    kinds = {p.kind for p in parameters}
    has_no_limit = Parameter.VAR_POSITIONAL in kinds and Parameter.VAR_KEYWORD not in kinds
    return Arity(math.inf if has_no_limit else n_positions, len(required) - len(fillable), fillable)


class NamedInputs(dict[str, Any]):
    """Inputs that are passed as one argument. They can be read as attributes too."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The inputs {list(self)} have no attribute {name!r}.")
        return self[name]


class Call:
    """Passes `method` named inputs as keywords and a tuple as positional arguments.

    Where that does not fit its signature, a method of one argument gets the named inputs as a dict,
    and one that names a graph's attributes, such as ``x`` and ``edge_index``, gets those.

    A signature that names ``lengths``, ``mask`` or ``attention_mask`` gets that of the first
    ragged input; ``tokens_lengths`` and ``tokens_mask`` are those of the input ``tokens``.

    Of a tokenizer's inputs, a method gets those that it takes. If they say where words begin, it
    gets labels and gives outputs for tokens, and the caller has them for words.

    Attributes
    ----------
    padding : dict
        For each such argument, "lengths" or "mask", and the key of its input.
    knows_padding : bool
        Whether the method is told the padding of every ragged input.
    label_argument : str or None
        For a module that `computes_loss`, the argument by which it takes the labels.
    """

    def __init__(
        self, method: Callable[..., Any], schema: Tree, *, computes_loss: bool = False
    ) -> None:
        self._signature, self._schema = signature_of(method), schema
        self._name = getattr(method, "__name__", "forward")
        parameters = self._signature.parameters
        self._keyword = schema.keyword if isinstance(schema, Schema) else None
        # Of several views, `embed` may take just the first.
        self._n_taken = 1 if self._name == "embed" and self._takes_only_one() else None

        self._unused = self._unused_inputs(schema) if isinstance(schema, dict) else set()
        names = (
            [name for name in schema if name not in self._unused]
            if isinstance(schema, dict)
            else []
        )
        if self._keyword is not None and self._takes_by_name(self._keyword):
            names = [self._keyword]
        n_positional = 0 if names else len(list(children(schema))[: self._n_taken])
        fault = self._try_binding(n_positional, names, computes_loss)
        self._takes_dict = False
        if fault and names and parameters.keys().isdisjoint(names):
            self._takes_dict = self._try_binding(1, [], computes_loss) is None
        self._fault = None if self._takes_dict else fault
        self._is_by_name = bool(names) and not self._takes_dict
        # Whether a dataset's only input is wanted in its dict. The first call shows it.
        self._wants_dict = None if self._keyword and not names else False

    def _unused_inputs(self, schema: dict[str, Tree]) -> set[str]:
        """Return those of a tokenizer's results that the method has no argument for."""
        parameters, ids = self._signature.parameters, schema.get("input_ids")
        if not isinstance(ids, Schema) or ids.shape != (None,):
            return set()
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        is_optional = "input_ids" in parameters and not takes_any
        optional = [WORD_STARTS, *(["attention_mask", "token_type_ids"] if is_optional else [])]
        return {name for name in optional if name in schema and name not in parameters}

    def _takes_by_name(self, name: str) -> bool:
        parameters = self._signature.parameters
        if name in parameters:
            return parameters[name].kind is not Parameter.POSITIONAL_ONLY
        is_wrapper = any(p.kind is p.VAR_POSITIONAL for p in parameters.values())
        return not is_wrapper and self._try_binding(0, [name], computes_loss=True) is None

    def _takes_only_one(self) -> bool:
        parameters = self._signature.parameters.values()
        return [p.kind in _BY_POSITION and p.default is p.empty for p in parameters] == [True]

    def _try_binding(self, n_positional: int, names: list[str], computes_loss: bool) -> str | None:
        """Fill the arguments that these inputs leave open. Return why the whole does not bind."""
        inputs = children(self._schema)
        sequences = [key for key, part in inputs.items() if isinstance(part, Schema) and part.shape]
        ragged = [key for key in sequences if inputs[key].shape[0] is None]
        self.padding: dict[str, tuple[str, Key]] = {}
        self.label_argument: str | None = None
        self._no_labels: dict[str, None] = {}
        for name, parameter in list(self._signature.parameters.items())[n_positional:]:
            owner, _, kind = name.rpartition("_")
            key = None if owner == self._keyword else owner
            is_required = parameter.default is parameter.empty
            candidates = sequences if is_required else ragged
            if name in names:
                continue
            if computes_loss and name in LABEL_NAMES:
                self.label_argument = name
                self._no_labels = {name: None} if is_required else {}
            elif kind in ("lengths", "mask") and key in candidates:
                self.padding[name] = (kind, key)
            elif name in _PADDING_ARGUMENTS and candidates:
                self.padding[name] = (_PADDING_ARGUMENTS[name], (ragged or candidates)[0])
        covered = {key for _, key in self.padding.values()}
        self.knows_padding = bool(self.padding) and (len(ragged) <= 1 or covered >= set(ragged))
        self.knows_padding |= "attention_mask" not in self._unused and _has_own_masks(self._schema)
        keywords = dict.fromkeys([*names, *self.padding, *self._no_labels])
        try:
            self._signature.bind(*range(n_positional), **keywords)
        except TypeError as error:
            return str(error)
        return None

    def bind(
        self, method: Callable[..., Any], batch: Batch, labels: Tree = None
    ) -> Callable[[], Any]:
        """Return `method` with the batch's features as its arguments."""
        if not self._unused:
            return self._bind(method, batch, batch.features, labels)
        features = {name: x for name, x in batch.features.items() if name not in self._unused}
        if WORD_STARTS not in self._unused:
            return self._bind(method, batch, features, labels)
        starts = batch.features[WORD_STARTS]
        if labels is not None:
            blank = torch.full_like(features["input_ids"], IGNORED_LABEL)
            labels = blank.scatter_reduce(1, starts, labels, "amax")  # Padding points at token 0.
        bound = self._bind(method, batch, features, labels)
        return lambda: _of_words(bound(), starts)

    def _bind(
        self, method: Callable[..., Any], batch: Batch, features: Tree, labels: Tree
    ) -> Callable[[], Any]:
        extra: dict[str, Any] = self._padding_arguments(batch) if self.padding else {}
        if self.label_argument is not None:
            extra |= self._no_labels if labels is None else {self.label_argument: labels}
        # It is raised only now, since a `batch_transform` may have mended the structure.
        if (
            self._fault is not None
            and children(batch.features).keys() == children(self._schema).keys()
        ):
            return partial(method, **self._attributes(features), **extra)
        if isinstance(features, tuple):
            return partial(method, *features[: self._n_taken], **extra)
        if isinstance(features, dict):
            if self._takes_dict:
                return partial(self._with_dict, partial(method, **extra), features)
            named = {k: NamedInputs(x) if type(x) is dict else x for k, x in features.items()}
            return partial(method, **named, **extra)
        if self._keyword is not None and self._is_by_name:
            return partial(method, **{self._keyword: features}, **extra)
        if self._wants_dict is not False:
            return partial(self._bare_or_in_dict, partial(method, **extra), features)
        return partial(method, features, **extra)

    def _attributes(self, features: Tree) -> dict[str, object]:
        """Return the attributes of a graph that the method names, or say why X does not suit."""
        offered = integrations.of(features).attributes(features)
        names = [name for name in self._signature.parameters if name not in LABEL_NAMES]
        taken = {name: offered[name] for name in names if name in offered}
        with suppress(TypeError):
            self._signature.bind(**taken, **self._no_labels)
            if taken:
                return taken
        raise TypeError(
            f"X is {describe(self._schema)}, which does not suit the module's {self._shown()}: "
            f"{self._fault}. Named inputs are passed as keyword arguments, and a tuple by "
            f"position. The last field of a dataset's item is its label: give several inputs with "
            f"no label as ((first, second),), and weights as sample_weight."
        )

    def _with_dict(self, method: Callable[..., Any], features: dict[str, Any]) -> Any:
        try:
            return method(NamedInputs(features))
        except (TypeError, AttributeError, KeyError) as error:
            raise TypeError(
                f"X is {describe(features)}, which does not suit the module's {self._shown()}. It "
                f"has none of these names, and has failed on them as one dict: {error!r}. Named "
                f"inputs are passed as keyword arguments, and a tuple by position."
            ) from error

    def _bare_or_in_dict(self, method: Callable[..., Any], value: Any) -> Any:
        """Pass a dataset's only input. A signature cannot show whether it is wanted in its dict."""
        in_dict = NamedInputs({str(self._keyword): value})
        if self._wants_dict is not None:
            return method(in_dict if self._wants_dict else value)
        try:
            with warnings.catch_warnings():  # torch warns before it refuses a string as an index.
                warnings.filterwarnings("ignore", "Using a non-tuple sequence")
                result, self._wants_dict = method(value), False
        except Exception as error:
            try:
                result, self._wants_dict = method(in_dict), True
            except Exception:
                raise error from None
        return result

    def _shown(self) -> str:
        return f"{self._name}({', '.join(self._signature.parameters)})"

    def _padding_arguments(self, batch: Batch) -> dict[str, torch.Tensor]:
        arguments = {}
        for name, (kind, key) in self.padding.items():
            values = children(batch.features)[key]
            lengths = children(batch.lengths).get(key)
            if lengths is None:
                lengths = torch.full((batch.size,), values.shape[1], device=values.device)
            if kind == "mask":
                lengths = torch.arange(values.shape[1], device=values.device) < lengths[:, None]
            arguments[name] = lengths
        return arguments


def _has_own_masks(schema: Tree) -> bool:
    """Tell whether each ragged input comes with the mask of its padding, as a tokenizer's does."""
    if not isinstance(schema, dict):
        return False
    if getattr(schema.get("attention_mask"), "shape", None) == (None,):
        return True
    ragged = [x for x in schema.values() if any(None in part.shape for part in leaves(x))]
    return bool(ragged) and all(map(_has_own_masks, ragged))


def _of_words(returned: Any, starts: torch.Tensor) -> Any:
    """Keep the logits of each word's first token."""
    if isinstance(returned, torch.Tensor):
        if returned.ndim < 2:
            return returned
        rows = torch.arange(starts.shape[0], device=starts.device)
        return returned[rows[:, None], starts]
    if (entries := by_name(returned)) is not None:
        return {k: _of_words(x, starts) if k == "logits" else x for k, x in entries.items()}
    return tuple(_of_words(x, starts) if isinstance(x, torch.Tensor) else x for x in returned)
