"""Read X for `encode` that is, or holds, a pretrained model's tokenizer or image processor."""

from collections.abc import Mapping
from numbers import Number
from typing import Any

import pandas as pd
from torch.utils.data import Dataset, IterableDataset

from skestim import integrations
from skestim.checks import listing
from skestim.compat.features import read_input
from skestim.inputs.containers import Inputs
from skestim.inputs.frames import as_frame
from skestim.inputs.nested import Tree, child_name
from skestim.integrations import LABEL_NAMES
from skestim.tables.pretrained import Unencoded


def is_pretrained(encode: Any) -> bool:
    """Tell whether `encode` is or holds a library's encoder."""
    if isinstance(encode, str | bool):
        return False
    return any(
        map(integrations.is_encoder, encode.values() if isinstance(encode, dict) else [encode])
    )


def read_unencoded(X: Any, encode: Any, name: str) -> Tree:
    """Read the inputs that have such an encoder as they are, and any others as usual."""
    if not isinstance(encode, dict):
        return Unencoded.read(X, name)
    if (frame := as_frame(X, name)) is not None:
        X = _named_inputs(frame, list(encode), name)
    if not isinstance(X, Mapping | Inputs):
        raise TypeError(
            f"encode names its inputs, so {name} must be a frame, a dict or Inputs, and it is a "
            f"{type(X).__name__}."
        )
    readers = {key: Unencoded.read for key, x in encode.items() if integrations.is_encoder(x)}
    return {key: readers.get(key, read_input)(X[key], child_name(name, key)) for key in X.keys()}  # noqa: SIM118


def _named_inputs(frame: pd.DataFrame, names: list[str], name: str) -> dict[str, Any]:
    """Give each name its column, and the one name that is no column all the others."""
    inputs = {key: frame[[key]] for key in names if key in frame}
    others, rest = [key for key in names if key not in inputs], frame.drop(columns=list(inputs))
    if len(others) != (rest.shape[1] > 0):
        raise ValueError(
            f"encode has the names {listing(names)}, and {name} the columns {listing(frame)}. Name "
            f"each column of texts or images, and give one more name to all the other columns, as "
            f'in encode={{"text": tokenizer, "table": True}}.'
        )
    return inputs | dict.fromkeys(others, rest)


def split_items(X: Any, encode: Any, *, has_label: bool, name: str) -> tuple[Any, list[Any] | None]:
    """Return the inputs and labels of a dataset, or of a list of its items. Other X stays as it is.

    A tuple of texts is a pair, unless the caller knows that it `has_label`.
    """
    if isinstance(X, IterableDataset):
        raise TypeError(
            f"encode takes rows that can be indexed, and {name} is an IterableDataset. Encode its "
            f"items yourself, or in a collate_fn in loader_params."
        )
    is_items = isinstance(X, list | Dataset) or hasattr(type(X), "__getitems__")
    first = X[0] if is_items and len(X) else None
    if isinstance(first, tuple) and len(first) > 1:
        if has_label or not all(isinstance(field, str | None) for field in first):
            return _Field(X, 0 if len(first) == 2 else slice(-1)), _column(X, -1, has_label)
    elif isinstance(first, Mapping):
        label = next((key for key in LABEL_NAMES if key in first), None)
        keys = [key for key in first if key != label]
        if not isinstance(encode, dict):  # Such as the number of the row.
            keys = [key for key in keys if not isinstance(first[key], Number)] or keys
        labels = _column(X, label, has_label and label is not None)
        if len(keys) == 1 and not isinstance(encode, dict):
            return _Field(X, keys[0]), labels
        return pd.DataFrame([X[row] for row in range(len(X))], columns=keys), labels
    return X, None


def _column(items: Any, key: Any, is_wanted: bool) -> list[Any] | None:
    return [items[row][key] for row in range(len(items))] if is_wanted else None


class _Field:
    """One field of each item of a dataset, which is loaded only when it is asked for."""

    def __init__(self, items: Any, key: Any) -> None:
        self._items, self._key = items, key

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, row: int) -> Any:
        return self._items[row][self._key]
