"""The inputs of an exported model: their names, and how X is converted to them."""

import math
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from skestim.export import strings, tables
from skestim.inputs.nested import Tree, children, from_children
from skestim.inputs.parts import Dense, Part
from skestim.inputs.reading import read_part
from skestim.inputs.schema import Schema, conformed
from skestim.integrations.protocols import WORD_STARTS
from skestim.model.model import Model
from skestim.tables.cells import verbatim
from skestim.tables.columns import Column, Date, Ignored, Number
from skestim.tables.inputs import Input, TextInput
from skestim.tables.numbers import integer_dtype
from skestim.tables.pretrained import ImageInput, TokenizedInput
from skestim.tables.table import Table
from skestim.tensors import to_numpy

Arrays = dict[str, np.ndarray]

_TOKENIZED = ("input_ids", "attention_mask", "token_type_ids")
_WORDS = ("a", "good", "bad", "film", "the", "is", "not", "very")


class Port(ABC):
    """The inputs of the graph that stand for one array or table of X.

    Attributes
    ----------
    categories : dict
        For each input that is looked up as strings, its column.
    integers : dict
        The dtype of each input of a table that takes integers or booleans.
    is_ragged : bool
    keyword : str or None
        As in `Schema`.
    """

    is_ragged = False

    def __init__(self, name: str, dtype: torch.dtype, keyword: str | None) -> None:
        self.name, self.dtype, self.keyword = name, dtype, keyword
        self.categories: dict[str, Column] = {}
        self.integers: dict[str, str] = {}

    @property
    def ragged_axes(self) -> dict[str, str]:
        """The name of each input's second axis, if that may have any length."""
        return {self.name: f"{self.name}_steps"} if self.is_ragged else {}

    def follow(self, part: Part) -> None:  # noqa: B027
        """Take any dtypes that are free from the user's example."""

    @abstractmethod
    def random_rows(self, n_rows: int, rng: np.random.Generator) -> Any:
        """Return example rows, as a user would pass them to ``predict``."""

    @abstractmethod
    def arrays(self, part: Part) -> Arrays:
        """Return what a server would pass for these rows."""

    @abstractmethod
    def features(self, inputs: dict[str, Tensor]) -> tuple[Tree, Tree]:
        """Return what the module gets, and the lengths of sequences."""


class _Plain(Port):
    """Numbers that reach the module as they are."""

    def __init__(self, name: str, dtype: torch.dtype, schema: Schema, takes_lengths: bool) -> None:
        super().__init__(name, dtype, schema.keyword)
        self._schema, self.is_ragged = schema, None in schema.shape
        self._lengths = f"{name}_lengths" if self.is_ragged and takes_lengths else None

    def random_rows(self, n_rows: int, rng: np.random.Generator) -> Any:
        def values(*shape: Any) -> np.ndarray:
            if self.dtype.is_floating_point:
                return rng.normal(size=shape)
            return rng.integers(self._schema.n_ids or 1, size=shape)

        if self.is_ragged:
            lengths = np.full(n_rows, n_rows + 4)
            if self._lengths is not None:  # Only then can the module tell padding from steps.
                lengths -= np.arange(n_rows)
            return np.fromiter((values(n, *self._schema.shape[1:]) for n in lengths), dtype=object)
        rows, columns = values(n_rows, *self._schema.shape), self._schema.columns
        return rows if columns is None else pd.DataFrame(rows, columns=columns)

    def arrays(self, part: Part) -> Arrays:
        if isinstance(part, Dense) and part.values is part.frame:
            part = read_part(part.frame, part.name)
        part = conformed(part, self._schema)
        result = {self.name: to_numpy(part.take(np.arange(len(part))).to_dense().to(self.dtype))}
        if self._lengths is not None:
            result[self._lengths] = part.lengths().astype(np.int64)
        return result

    def features(self, inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor | None]:
        return inputs[self.name], inputs.get(self._lengths or "")


class _Tokens(_Plain):
    """One of a tokenizer's results, which may have any length that the others have."""

    def __init__(self, name: str, dtype: torch.dtype, schema: Schema, limit: int | None) -> None:
        super().__init__(name, dtype, replace(schema, shape=(None,)), takes_lengths=False)
        self._limit = limit

    @property
    def ragged_axes(self) -> dict[str, str]:
        return {self.name: "tokens"}

    def random_rows(self, n_rows: int, rng: np.random.Generator) -> Any:
        length = min(n_rows + 4, self._limit or math.inf)
        if not self.name.endswith("attention_mask"):
            n_ids = self._schema.n_ids or (2 if self.name.endswith("input_ids") else 1)
            return rng.integers(n_ids, size=(n_rows, int(length)))
        return (np.arange(length) < length - np.arange(n_rows)[:, None] % 3).astype(np.int64)


class _Pretrained(Port):
    """Texts or images. The file takes what their tokenizer or processor makes of them."""

    def __init__(self, prefix: str, dtypes: Tree, fitted: TokenizedInput | ImageInput) -> None:
        super().__init__(prefix, torch.int64, None)
        self._dtypes, self._fitted = dtypes, fitted

    @property
    def ragged_axes(self) -> dict[str, str]:
        keys = self._dtypes if isinstance(self._fitted, TokenizedInput) else ()
        units = {key: "words" if key == WORD_STARTS else "tokens" for key in keys}
        return {self.name + key: self.name + unit for key, unit in units.items()}

    def random_rows(self, n_rows: int, rng: np.random.Generator) -> Any:
        fitted, rows = self._fitted, list[Any]()
        for row in range(n_rows):
            if isinstance(fitted, ImageInput):
                rows.append(rng.integers(256, size=(32, 32, 3), dtype=np.uint8))
                continue
            words = rng.choice(_WORDS, 2 + row % 3 * (n_rows % 2 + 1)).tolist()
            texts = {"texts": " ".join(words), "pairs": (words[0], " ".join(words[1:]))}
            rows.append(texts.get(fitted.form, words))
        return rows

    def arrays(self, part: Part) -> Arrays:
        parts = self._fitted.prepare(part, "The model")
        dtypes = (
            self._dtypes if isinstance(self._dtypes, dict) else dict.fromkeys(parts, self._dtypes)
        )
        rows = np.arange(len(part))
        return {self.name + k: to_numpy(parts[k].take(rows).to(x)) for k, x in dtypes.items()}

    def features(self, inputs: dict[str, Tensor]) -> tuple[Tree, Tree]:
        if not isinstance(self._dtypes, dict):  # The only input of the model.
            return next(iter(inputs.values())), None
        return {key: inputs[self.name + key] for key in self._dtypes}, dict.fromkeys(self._dtypes)


class _Table(Port):
    """An input that passes through the encoder: one matrix of numbers, or one input per column."""

    def __init__(self, name: str, dtype: torch.dtype, fitted: Input, is_only: bool) -> None:
        super().__init__(name, dtype, fitted.layout.keyword)
        assert fitted.encoding is not None
        self._layout, self._encoding = fitted.layout, fitted.encoding
        columns, titles = self._encoding.columns, fitted.layout.columns
        self._is_matrix = titles is None and all(column.kind == "number" for column in columns)
        prefix = "" if is_only and titles else f"{name}_"
        self._names = {
            index: f"{prefix}{titles[index] if titles else index}"
            for index, column in enumerate(columns)
            if not isinstance(column, Ignored)
        }
        if not self._encoding.width:
            raise ValueError(
                f"No column of {name} reaches the model, so it has no input to export."
            )
        for index, port in self._names.items():
            column = columns[index]
            if isinstance(column, Date) and len(column.offsets) > 1:
                raise ValueError(
                    f"The dates of {port!r} had several offsets from UTC, and an ONNX file gets "
                    f"only instants. Fit on a column with a time zone, as tz_convert gives it."
                )
            if tables.has_levels(column):
                self.categories[port], column = column, strings.category_of(column)
            if dtype_in_fit := getattr(column, "dtype", None):
                self.integers[self.name if self._is_matrix else port] = dtype_in_fit

    def follow(self, part: Part) -> None:
        assert isinstance(part, Dense)
        if self._is_matrix:
            dtypes = {self.name: integer_dtype(to_numpy(part.values)[:1])}
        else:
            table, dtypes = Table.of(part), {}
            for index, place in self._places(part).items():
                name = self._names[index]
                if name in self.categories or isinstance(self._encoding.columns[index], Number):
                    dtypes[name] = integer_dtype(table.arrays[place]) if place >= 0 else None
        self.integers = {name: dtype for name, dtype in dtypes.items() if dtype}

    def _places(self, part: Part) -> dict[int, int]:
        places = self._layout.places(part, "The model", self._encoding.unused)
        return {index: places[index] if places else index for index in self._names}

    def random_rows(self, n_rows: int, rng: np.random.Generator) -> Any:
        width, columns = math.prod(size or 1 for size in self._layout.shape), []
        for index in range(width):
            dtype = self.integers.get(self.name if self._is_matrix else self._names.get(index, ""))
            columns.append(tables.random_column(self._encoding, index, dtype, n_rows, rng))
        if self._is_matrix:
            return np.column_stack(columns).reshape(n_rows, *self._layout.shape)
        return pd.DataFrame(dict(zip(self._layout.columns or range(width), columns, strict=True)))

    def arrays(self, part: Part) -> Arrays:
        places = self._places(part)
        if self._is_matrix:
            dtype = self.integers.get(self.name, np.float64)
            return {self.name: np.asarray(to_numpy(part.values), dtype)}
        assert isinstance(part, Dense)
        table, result = Table.of(part), {}
        for index, place in places.items():
            if (name := self._names[index]) in self.integers:
                result[name] = np.asarray(table.arrays[place], self.integers[name])
            elif name in self.categories:
                cells = table.arrays[place]
                result[name] = np.array(["" if pd.isna(c) else verbatim(c) for c in cells], object)
            elif index in self._encoding.unused:
                result[name] = np.zeros(len(table))
            else:
                result[name] = self._encoding.numbers.read(table, place, index)[0].astype(float)
        return result

    def features(self, inputs: dict[str, Tensor]) -> tuple[Tensor, None]:
        if self._is_matrix:
            numbers = [inputs[self.name].flatten(1)]
        else:
            numbers = [inputs[n][:, None] for n in self._names.values() if n not in self.categories]
        categories = [inputs[name] for name in self.categories]
        return tables.encoded(self._encoding, numbers, categories).to(self.dtype), None


def ports_of(model: Model, inputs: Tree) -> Tree:
    """Return a tree of `Port` like X. `inputs` is a tree of `Input`, or `None` for the core."""
    if isinstance(inputs, TextInput):
        raise ValueError(
            "A model that was fitted on raw texts cannot be exported to ONNX, which has no "
            "operator for its n-grams. Fit it on a vectorizer's output, and export that model."
        )

    # A library's model takes texts of any length, also if it has only had those of one.
    takes_tokens = model.traits.inner_task is not None and not model.call.padding

    def port(schema: Tree, dtype: Tree, fitted: Tree, name: str | None) -> Tree:
        if isinstance(fitted, TokenizedInput | ImageInput):
            return _Pretrained("" if name is None else f"{name}_", dtype, fitted)
        if isinstance(schema, Schema):
            if fitted is None or fitted.encoder is None:
                name = name or schema.keyword or "X"
                if takes_tokens and name.endswith(_TOKENIZED) and len(schema.shape) == 1:
                    return _Tokens(name, dtype, schema, model.traits.max_tokens)
                return _Plain(name, dtype, schema, model.call.knows_padding)
            return _Table(name or "X", dtype, fitted, is_only=name is None)
        branches = {}
        for key, branch in children(schema).items():
            is_named = name is None and isinstance(key, str)
            branch_name = key if is_named else f"{name or 'X'}_{key}"
            branches[key] = port(branch, dtype[key], fitted and fitted[key], branch_name)
        return from_children(branches, schema)

    return port(model.schema, model.format(labelled=False).dtypes, inputs, None)
