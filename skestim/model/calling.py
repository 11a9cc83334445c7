"""Pass a batch's features to a method of the module."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from skestim.arguments import signature_of
from skestim.inputs.batch import Batch
from skestim.inputs.collated import LABEL_NAMES, is_graph
from skestim.inputs.nested import Key, Tree, children, describe
from skestim.inputs.schema import Schema

DICT_ARGUMENTS = ("batch", "inputs", "features", "data", "sample")
_PADDING_ARGUMENTS = {"lengths": "lengths", "mask": "mask", "attention_mask": "mask"}


class Call:
    """Passes `method` named inputs as keywords and a tuple as positional arguments.

    A method of one argument with a name such as ``batch`` gets the dict of named inputs. One that
    names a graph's attributes, such as ``x`` and ``edge_index``, gets those.

    A signature that names ``lengths``, ``mask`` or ``attention_mask`` gets that of the first
    ragged input; ``tokens_lengths`` and ``tokens_mask`` are those of the input ``tokens``.

    Attributes
    ----------
    label_argument : str or None
        For a module that `computes_loss`, the argument by which it takes the labels.
    """

    def __init__(
        self, method: Callable[..., Any], schema: Tree, *, computes_loss: bool = False
    ) -> None:
        signature = signature_of(method)
        inputs = children(schema)
        named = schema if isinstance(schema, dict) else {}
        parameters = signature.parameters
        self._required = [
            n
            for n, p in parameters.items()
            if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD
        ]
        self._names, self._structure = list(parameters), inputs.keys()
        takes_one = len(self._required) == 1 and self._required[0] in DICT_ARGUMENTS
        self._takes_dict = bool(named) and takes_one and named.keys().isdisjoint(parameters)
        named = {} if self._takes_dict else named
        positional = [] if named else [None] if self._takes_dict else list(inputs)
        # Of several views, `embed` may take just the first.
        self._n_taken = None
        if (
            getattr(method, "__name__", None) == "embed"
            and len(parameters) == len(self._required) == 1
        ):
            self._n_taken, positional = 1, positional[:1]
        sequences = [k for k, part in inputs.items() if isinstance(part, Schema) and part.shape]
        ragged = [key for key in sequences if inputs[key].shape[0] is None]

        self.padding: dict[str, tuple[str, Key]] = {}
        self.label_argument: str | None = None
        self._no_labels: dict[str, None] = {}
        for name, parameter in list(signature.parameters.items())[len(positional) :]:
            owner, _, kind = name.rpartition("_")
            candidates = sequences if parameter.default is parameter.empty else ragged
            if name in named:
                continue
            if computes_loss and name in LABEL_NAMES:
                self.label_argument = name
                self._no_labels = {name: None} if parameter.default is parameter.empty else {}
            elif kind in ("lengths", "mask") and owner in candidates:
                self.padding[name] = (kind, owner)
            elif name in _PADDING_ARGUMENTS and candidates:
                self.padding[name] = (_PADDING_ARGUMENTS[name], (ragged or candidates)[0])
        covered = {key for _, key in self.padding.values()}
        self.knows_padding = bool(self.padding) and (len(ragged) <= 1 or covered >= set(ragged))
        self._fault = None
        try:
            signature.bind(*positional, **named, **self.padding, **self._no_labels)
        except TypeError as error:  # It is raised later: a `batch_transform` may mend it.
            self._fault = (
                f"X is {describe(schema)}, which does not suit the module's "
                f"{method.__name__}({', '.join(signature.parameters)}): {error}. Named inputs are "
                f"passed as keyword arguments, and a tuple by position."
            )

    def bind(
        self, method: Callable[..., Any], batch: Batch, labels: Tree = None
    ) -> Callable[[], Any]:
        """Return `method` with the batch's features as its arguments."""
        features = batch.features
        extra: dict[str, Any] = self._padding_arguments(batch) if self.padding else {}
        if self.label_argument is not None:
            extra |= self._no_labels if labels is None else {self.label_argument: labels}
        if self._fault is not None and children(features).keys() == self._structure:
            if not is_graph(features) or not all(hasattr(features, n) for n in self._required):
                raise TypeError(self._fault)
            names = [name for name in self._names if name in features and name not in LABEL_NAMES]
            features = {name: features[name] for name in names}
        if isinstance(features, dict) and not self._takes_dict:
            return partial(method, **features, **extra)
        arguments = features[: self._n_taken] if isinstance(features, tuple) else [features]
        return partial(method, *arguments, **extra)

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
