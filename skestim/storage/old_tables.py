"""Before format 3, an encoder kept rare levels, words and numbers as they were. Hash them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from skestim.privacy import FEW_LEVELS, number_hashes, text_hash


def hide_rare_values(fields: dict[str, Any]) -> None:
    """Upgrade the fields of any record in place, if they hold such values."""
    if isinstance(fields.get("grams"), tuple):
        fields["grams"] = np.array(list(map(text_hash, fields["grams"])), np.int64)
    if "n_hot" in fields:
        fields["category"] = _hidden(fields["category"], fields["counts"])
    for place, (values, counts) in fields.get("repeated", {}).items():
        if values.dtype.kind == "f":
            fields["repeated"][place] = np.array([number_hashes(values), counts.astype(np.int64)])


def hide_rare_levels(columns: list[Any]) -> None:
    """Upgrade an encoder's columns in place. It has not counted its levels, so all may be rare."""
    for index, column in enumerate(columns):
        if hasattr(column, "levels"):
            columns[index] = _hidden(column, [0] * len(column.levels))


def _hidden(category: Any, counts: Sequence[int]) -> Any:
    if category.hides_rare or (len(category.levels) <= FEW_LEVELS and not category.rare_share):
        return category
    return replace(category.with_rare_hidden(counts), hides_rare=True)
