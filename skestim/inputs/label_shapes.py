"""Read the `label_shapes` argument."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from skestim.checks import check_count
from skestim.inputs.nested import Key


def shapes_by_label(label_shapes: Any, keys: list[Key]) -> dict[Key, tuple[int, ...]]:
    """Return the declared shape of one row, for each label that has one.

    `label_shapes` is one shape, a list with a shape for each label, or a dict of shapes by name.
    """
    if label_shapes is None:
        return {}
    if isinstance(label_shapes, Mapping):
        if unknown := [key for key in label_shapes if key not in keys]:
            labels = "y is a single array" if keys == [None] else f"the labels are {keys}"
            raise ValueError(f"label_shapes has entries for {unknown}, but {labels}.")
        given = dict(label_shapes)
    else:
        is_list = isinstance(label_shapes, Sequence) and any(
            not isinstance(size, Integral) for size in label_shapes
        )
        shapes = label_shapes if is_list else [label_shapes]
        if len(shapes) != len(keys):
            raise ValueError(
                f"label_shapes has {len(shapes)} shapes, and there are {len(keys)} labels. Give "
                f"one for each, or a dict by name."
            )
        given = dict(zip(keys, shapes, strict=True))
    return {key: _row_shape(shape) for key, shape in given.items() if shape is not None}


def _row_shape(shape: Any) -> tuple[int, ...]:
    sizes = list(shape) if isinstance(shape, Sequence) else [shape]
    if sizes[:1] == [-1]:
        sizes = sizes[1:]
    return tuple(check_count("Each size in label_shapes", size) for size in sizes)
