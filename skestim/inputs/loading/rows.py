"""The rows of a ``Dataset`` as examples, of which only a few are loaded."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from torch import Tensor

from skestim.inputs.batch import Format
from skestim.inputs.collated import (
    Fields,
    collate_field,
    is_ragged,
    is_text,
    read_collated,
    split_fields,
)
from skestim.inputs.examples import Examples
from skestim.inputs.loading.loader import Loaded, Loader
from skestim.inputs.nested import Tree, leaves, map_leaves
from skestim.inputs.parts import Dense, Part, Ragged, Shape, Sparse
from skestim.inputs.reading import read_part, read_tree
from skestim.tensors import to_numpy

SAMPLE_ROWS, SCAN_ROWS = 16, 64
# Beyond this many values, a scan keeps only the labels that show a new class.
_KEPT_VALUES = 1 << 24


@dataclass(frozen=True, eq=False)
class Unread(Part):
    """Stands for an input of a dataset. Its `values` are the part that a few rows have given."""

    n_rows: int

    def __len__(self) -> int:
        return self.n_rows

    @property
    def shape(self) -> Shape:
        return self.values.shape  # type: ignore[no-any-return]

    def take(self, rows: np.ndarray) -> Tensor:
        raise TypeError(f"{self.name} is a dataset, which is read by a DatasetSource.")


@dataclass(frozen=True)
class Items:
    """A dataset, and which fields of its batches are the model's inputs.

    Attributes
    ----------
    loader : Loader
    n_inputs : int
        How many fields of a tuple are inputs. The one after them is the label.
    is_named : bool
        Whether the model takes a dict of inputs. If not, it takes a dict's only entry.
    keyword : str or None
        The name of that entry, for a model that is yet to be built.
    """

    loader: Loader
    n_inputs: int = 1
    is_named: bool = True
    keyword: str | None = None

    def fields(self, batch: Any) -> Fields:
        """Take a batch apart. Text in a dict, such as the path of an image, is left out."""
        # Several inputs come side by side, or else as one tuple in the first place.
        is_nested = self.n_inputs > 1 and n_nested_inputs(batch) == self.n_inputs
        features, labels = split_fields(batch, 1 if is_nested else self.n_inputs)
        if not isinstance(features, Mapping):
            return Fields(features, labels)
        inputs = {key: x for key, x in features.items() if not is_text(x)} or dict(features)
        if len(inputs) == 1 and not self.is_named:
            return Fields(next(iter(inputs.values())), labels)
        # A stored model may take a mapping of the user's own class as its one input.
        mapping = batch if isinstance(batch, Mapping) else features
        return Fields(inputs if self.is_named or isinstance(mapping, dict) else mapping, labels)

    def labels(self, fields: Fields, n_rows: int) -> Tree:
        """Read the labels that a batch holds."""
        name = self.loader.name
        maker = "collate_fn" if self.loader.has_collate_fn else f"The dataset {name}"
        if fields.labels is None:
            raise ValueError(
                f"{maker} gives no labels, and there is no y. Have it give (features, labels), or "
                f'a dict with "labels", or an object with the attribute y; or else pass y.'
            )
        labels = read_tree(fields.labels, f"the labels of {name}")
        for part in leaves(labels):
            if len(part) != n_rows:
                raise ValueError(
                    f"{maker} has given {len(part)} labels for {n_rows} items. There must be one "
                    f"for each item; those of a sequence go along a second axis."
                )
        return labels


def n_nested_inputs(batch: Any) -> int | None:
    """Count the inputs of a batch of the form ``((a, b), label)`` or ``((a, b),)``."""
    is_short = isinstance(batch, tuple | list) and 0 < len(batch) <= 2
    return len(batch[0]) if is_short and isinstance(batch[0], tuple | list) else None


@dataclass(frozen=True)
class DatasetRows(Examples):
    """Examples whose features are `Unread`. `labels` has one for each row, or is `None`.

    Attributes
    ----------
    items : Items
    labels_from : {"y", "items", None}
        Where a batch gets its labels. `None` gives each row a zero.
    first : Loaded or None
        The loader's `first_batch`, if it has been loaded.
    some_labels : tree of Part, or None
        Labels that show all classes, where there are too many to keep one for each row.
    """

    items: Items = field(kw_only=True)
    labels_from: Literal["y", "items"] | None = field(kw_only=True)
    first: Loaded | None = None
    some_labels: Tree = None

    def read_batch(self, batch: Any, rows: np.ndarray, format: Format | None = None) -> Examples:
        """Read a batch, which holds the given rows, as examples."""
        fields, name = self.items.fields(batch), self.items.loader.name
        labels = weights = None
        if format is None or format.encode_labels is not None:
            labels, weights = self._labels_and_weights(fields, rows)
        pads = is_ragged(fields.features) or any(isinstance(x, Ragged) for x in leaves(labels))
        if pads or (format is not None and any(None in x.shape for x in leaves(format.schema))):
            features = read_tree(fields.features, name)
        else:
            features = read_collated(
                fields.features, name, len(rows), whole=not self.items.is_named
            )
        if self.items.keyword is not None and isinstance(features, Part):
            features = replace(features, keyword=self.items.keyword)
        return Examples(features, labels, weights)

    def _labels_and_weights(self, fields: Fields, rows: np.ndarray) -> tuple[Tree, Tree]:
        weights = map_leaves(lambda part: _rows_of(part, rows), self.weights)
        if self.labels_from == "y":
            return map_leaves(lambda part: _rows_of(part, rows), self.labels), weights
        if self.labels_from is None:
            return Dense("y", np.zeros(len(rows), np.float32)), weights
        return self.items.labels(fields, len(rows)), weights

    def shown_labels(self) -> Tree:
        assert self.first is not None
        return self.labels or self.some_labels or self.read_batch(*self.first).labels


def _rows_of(part: Part, rows: np.ndarray) -> Part:
    if rows.max() >= len(part):
        raise ValueError(f"{part.name} has {len(part)} rows, and the dataset has more.")
    if isinstance(part, Sparse):
        return Dense(part.name, part.matrix[rows].toarray())
    if isinstance(part, Ragged):
        steps = [part.values[part.offsets[row] : part.offsets[row + 1]] for row in rows]
        return Ragged(part.name, np.concatenate(steps), np.append(0, part.lengths(rows).cumsum()))
    frame = getattr(part, "frame", None)
    return Dense(part.name, part.values[rows], None if frame is None else frame.iloc[rows])


def unread(features: Tree, n_rows: int) -> Tree:
    """Stand in for all rows of the inputs that a first batch has shown."""
    return map_leaves(lambda part: Unread(part.name, part, n_rows), features)


def scan_labels(items: Items) -> tuple[Tree, Tree, int]:
    """Load every item for its label. Return all labels or else some, and the number of rows."""
    kept: list[Tree] = []
    seen: set[Any] = set()
    n_values = n_rows = 0
    for batch, size in items.loader.all_batches(SCAN_ROWS):
        labels = items.labels(items.fields(batch), size)
        n_rows, n_known = n_rows + size, len(seen)
        for place, part in enumerate(leaves(labels)):
            if part.is_integer:
                seen.update((place, value) for value in np.unique(to_numpy(part.values)).tolist())
        if n_values < _KEPT_VALUES or len(seen) > n_known:
            kept.append(labels)
            n_values += sum(to_numpy(part.values).size for part in leaves(labels))
    labels = map_leaves(joined, *kept)
    # A function that pads has made each batch as long as it needs.
    is_padded = items.loader.has_collate_fn and _has_ragged(leaves(labels))
    if is_padded:
        return None, map_leaves(_in_shape_of, labels, kept[0]), n_rows
    return (labels, None, n_rows) if len(leaves(labels)[0]) == n_rows else (None, labels, n_rows)


def _has_ragged(parts: Iterable[Part]) -> bool:
    return any(isinstance(part, Ragged) for part in parts)


def joined(*parts: Part) -> Part:
    """Join the batches of one input or label."""
    name = parts[0].name
    if not _has_ragged(parts) and len({part.shape for part in parts}) == 1:
        return Dense(name, np.concatenate([to_numpy(part.values) for part in parts]))
    ragged = [part if isinstance(part, Ragged) else part.as_ragged() for part in parts]  # type: ignore[attr-defined]
    rows = [row for part in ragged for row in np.split(part.values, part.offsets[1:-1])]
    return read_part(collate_field(rows), name)


def _in_shape_of(labels: Part, first: Part) -> Part:
    if not isinstance(labels, Ragged):
        return labels
    shape = [size or 1 for size in first.shape]
    return Dense(
        labels.name, np.resize(labels.values, (-(-len(labels.values) // shape[0]), *shape))
    )
