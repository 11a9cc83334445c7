"""Make X ready for the module: encoded where it has to be, and otherwise as it is."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import clone

from skestim.compat.layout import Layout, on_host
from skestim.compat.tables.encoder import TableEncoder
from skestim.inputs.frames import is_numeric
from skestim.inputs.nested import Tree, map_leaves, matched
from skestim.inputs.parts import Dense, Part
from skestim.inputs.reading import check_finite, check_numeric, read_part, read_table, read_tree


def read_features(X: Any, name: str = "X") -> Tree:
    """Read X into parts, with frames still as they are."""
    if X is None:
        raise ValueError(f"{name} is None.")
    features = read_tree(X, name, read_table)
    if isinstance(features, Part):
        Layout.check_matrix(features)
    return features


@dataclass(frozen=True)
class Input:
    """What `fit` has learnt of one input."""

    layout: Layout
    encoder: TableEncoder | None

    @classmethod
    def fit(
        cls, part: Part, weights: np.ndarray | None, encoder: TableEncoder | None, always: bool
    ) -> Self:
        """Fit a copy of `encoder` to a table: `always`, or only if it is not all numbers."""
        layout = Layout.of(part)
        if encoder is None or not isinstance(part, Dense) or not (always or _has_text(part)):
            return cls(layout, None)
        return cls(layout, clone(encoder)._fit(_as_table(part), weights))

    def prepare(self, part: Part, owner: str) -> Part:
        part = self.layout.match(part, owner)
        if self.encoder is not None:
            if not isinstance(part, Dense) or part.shape != self.layout.shape:
                raise ValueError(
                    f"{owner} was fitted on dense rows of shape {self.layout.shape}, and "
                    f"{part.name} is {type(part).__name__.lower()} with rows of {part.shape}."
                )
            return self.encoder._encode(_as_table(part), lazily=True)
        if isinstance(part, Dense) and part.frame is not None:
            part = read_part(part.frame.infer_objects(), part.name)
        check_numeric(part, "For tables with other columns, fit with encode=True.")
        check_finite(part, "Fill it in, or fit on a dense table with encode=True, which does.")
        return part


def _has_text(part: Dense) -> bool:
    if part.frame is None:
        return not part.is_numeric
    return not all(map(is_numeric, set(part.frame.infer_objects().dtypes)))


def _as_table(part: Dense) -> Dense:
    part = on_host(part)
    return part if len(part.shape) == 1 else part.with_values(part.values.reshape(len(part), -1))


def prepared(features: Tree, inputs: Tree, owner: str, name: str = "X") -> Tree:
    """Check and encode each input."""
    features = matched(features, inputs, name)
    return map_leaves(lambda part, fitted: fitted.prepare(part, owner), features, inputs)
