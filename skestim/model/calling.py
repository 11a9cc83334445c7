"""Pass a batch's features to a method of the module."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from skestim.inputs.batch import Batch
from skestim.inputs.nested import Key, Tree, children, describe
from skestim.inputs.schema import Schema

_PADDING_ARGUMENTS = {"lengths": "lengths", "mask": "mask", "attention_mask": "mask"}


class Call:
    """Passes `method` named inputs as keywords and a tuple as positional arguments.

    A signature that names ``lengths``, ``mask`` or ``attention_mask`` gets that of the first
    ragged input; ``tokens_lengths`` and ``tokens_mask`` are those of the input ``tokens``.
    """

    def __init__(self, method: Callable[..., Any], schema: Tree) -> None:
        signature = inspect.signature(method)
        inputs = children(schema)
        named = schema if isinstance(schema, dict) else {}
        positional = [] if named else list(inputs)
        sequences = [k for k, part in inputs.items() if isinstance(part, Schema) and part.shape]
        ragged = [key for key in sequences if inputs[key].shape[0] is None]

        self.padding: dict[str, tuple[str, Key]] = {}
        for name, parameter in list(signature.parameters.items())[len(positional) :]:
            owner, _, kind = name.rpartition("_")
            candidates = sequences if parameter.default is parameter.empty else ragged
            if name in named:
                continue
            if kind in ("lengths", "mask") and owner in candidates:
                self.padding[name] = (kind, owner)
            elif name in _PADDING_ARGUMENTS and candidates:
                self.padding[name] = (_PADDING_ARGUMENTS[name], (ragged or candidates)[0])
        covered = {key for _, key in self.padding.values()}
        self.knows_padding = bool(self.padding) and (len(ragged) <= 1 or covered >= set(ragged))
        try:
            signature.bind(*positional, **named, **self.padding)
        except TypeError as error:
            raise TypeError(
                f"X is {describe(schema)}, which does not suit the module's "
                f"{method.__name__}({', '.join(signature.parameters)}): {error}. Named inputs are "
                f"passed as keyword arguments, and a tuple by position."
            ) from None

    def bind(self, method: Callable[..., Any], batch: Batch) -> Callable[[], Any]:
        """Return `method` with the batch's features as its arguments."""
        features = batch.features
        extra = self._padding_arguments(batch) if self.padding else {}
        if isinstance(features, dict):
            return partial(method, **features, **extra)
        return partial(method, *features if isinstance(features, tuple) else [features], **extra)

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
