"""What a module is told about its input before it is built."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from skestim.inputs.nested import Tree, map_leaves, matched
from skestim.inputs.parts import Dense, Part, Shape, Sparse, TokenIds

CLIP = 3.0
"""An encoded number x is clipped smoothly, to x / sqrt(1 + (x / CLIP)²)."""


def clipped(values: np.ndarray) -> np.ndarray:
    """Clip scaled numbers smoothly."""
    return np.asarray(values / np.sqrt(1 + np.square(values / CLIP)))


def unclipped(values: np.ndarray) -> np.ndarray:
    """Undo `clipped`."""
    return np.asarray(values / np.sqrt(np.maximum(1 - np.square(values / CLIP), 1e-12)))


@dataclass(frozen=True, eq=False)
class Ids:
    """Adjacent columns of an encoded table that hold ids of one vocabulary, with 0 for none.

    Attributes
    ----------
    start, width : int
    counts : ndarray
        How many rows had each id in `fit`.
    is_ordered : bool
        Whether the ids stand for the values of a number, in order.
    is_text : bool
        Whether they stand for the words of a text, for a layer that weighs them as TF-IDF does.
    may_cross : bool
        Whether they are levels that may be paired with those of other categories.
    """

    start: int
    width: int
    counts: np.ndarray
    is_ordered: bool = False
    is_text: bool = False
    may_cross: bool = False

    @property
    def columns(self) -> range:
        return range(self.start, self.start + self.width)


@dataclass(frozen=True)
class Dates:
    """The columns of an encoded table that are made of one column of dates.

    Attributes
    ----------
    time : int
        The point in time.
    cycles : tuple of int
        The day of the week and the time of day, if they vary.
    waves : tuple of int
        Sines and cosines of the season, if the dates span over a year.
    years : float
        Their span in `fit`, if there are waves, and otherwise 0.
    """

    time: int
    cycles: tuple[int, ...]
    waves: tuple[int, ...]
    years: float

    def shifted(self, start: int) -> "Dates":
        cycles, waves = (tuple(start + i for i in part) for part in (self.cycles, self.waves))
        return Dates(start + self.time, cycles, waves, self.years)


@dataclass(frozen=True, eq=False)
class Encoded(Dense):
    """A table after encoding, with the `knots`, `ids` and `dates` of its `Schema`."""

    knots: dict[int, np.ndarray] = field(default_factory=dict)
    ids: tuple[Ids, ...] = ()
    dates: tuple[Dates, ...] = ()


@dataclass(frozen=True)
class Schema:
    """The layout of one input. Nested inputs have a dict or tuple of these.

    Attributes
    ----------
    shape : tuple
        The shape of one row, with `None` for a length that varies.
    integer : bool
        Whether the input holds integers.
    n_ids : int or None
        For integers, the largest plus one: the size of an embedding that covers them. `None`
        for other data, and for streams, which cannot be looked at in advance.
    sparse : bool
        Whether the input is a sparse matrix.
    columns : tuple or None
        The names of the columns, if the module gets a frame's columns as they are.
    knots : dict
        For an encoded table, quantiles of each column that is a number with many values.
    labels_per_step : bool
        Whether the labels are sequences, with one label for each step of this input.
    dtype : str or None
        The dtype that the module gets, if a dataset has settled it.
    ids : tuple of Ids
        For a table that was encoded for the default network, its columns of ids.
    dates : tuple of Dates
        For such a table, its columns that are made of dates.
    magnitudes : ndarray or None
        For a sparse matrix, two rows: each column's largest absolute value, and its root mean
        square.
    keyword : str or None
        The name that a model's only input had in the items of a dataset.
    """

    shape: Shape
    integer: bool = False
    n_ids: int | None = None
    sparse: bool = False
    columns: tuple[Any, ...] | None = None
    knots: dict[int, np.ndarray] = field(default_factory=dict, repr=False, compare=False)
    labels_per_step: bool = False
    dtype: str | None = field(default=None, repr=False)
    ids: tuple[Ids, ...] = field(default=(), repr=False, compare=False)
    magnitudes: np.ndarray | None = field(default=None, repr=False, compare=False)
    keyword: str | None = field(default=None, repr=False, compare=False)
    dates: tuple[Dates, ...] = field(default=(), repr=False, compare=False)

    @property
    def n_features(self) -> int | None:
        """The width of a first layer.

        That is the columns of a table, the values per step of a sequence, the channels of an
        image, or the number of ids in ragged sequences of ids.
        """
        if self.shape == (None,):
            return self.n_ids if self.integer else 1
        if len(self.shape) > 2:
            return self.shape[0]
        return self.shape[-1] if self.shape else 1


def schema_of(
    part: Part, rows: np.ndarray | None, *, complete: bool, labels_per_step: bool
) -> Schema:
    """Describe a part, which is either `complete` or the first batch of a stream.

    `rows` are those that are trained on, if not all.
    """
    known = complete and part.is_integer and len(part.values)
    n_ids = int(part.values.max()) + 1 if known and not hasattr(part.values, "is_lazy") else None
    n_ids = part.n_ids if isinstance(part, TokenIds) else n_ids
    knots, ids = (part.knots, part.ids) if isinstance(part, Encoded) else ({}, ())
    return Schema(
        part.shape,
        part.is_integer,
        n_ids,
        isinstance(part, Sparse),
        part.columns,
        knots,
        labels_per_step,
        ids=ids,
        dates=part.dates if isinstance(part, Encoded) else (),
        magnitudes=part.magnitudes(rows) if isinstance(part, Sparse) else None,
        keyword=part.keyword,
    )


def without_keyword(tree: Tree, keyword: str | None) -> Tree:
    """Take a model's only input out of its dict, if that has just the entry named `keyword`."""
    is_wrapped = keyword is not None and isinstance(tree, dict) and list(tree) == [keyword]
    return tree[keyword] if is_wrapped else tree


def conformed(features: Tree, schema: Tree) -> Tree:
    """Order inputs and columns as in the schema, and make ragged what it says is ragged."""

    def conform(part: Part, schema: Schema) -> Part:
        if not isinstance(part, Dense):
            return part
        is_ragged = schema.shape[:1] == (None,) and part.shape
        return part.as_ragged() if is_ragged else part.with_columns(schema.columns)

    if schema is None:
        return features
    if isinstance(schema, Schema):
        features = without_keyword(features, schema.keyword)
    return map_leaves(conform, matched(features, schema, "X"), schema)
