"""Features, labels and weights that belong together, row by row."""

import hashlib
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from skestim.inputs.as_given import AsGiven
from skestim.inputs.containers import check_same_rows
from skestim.inputs.labels import read_weights, row_totals
from skestim.inputs.nested import Tree, children, leaves
from skestim.inputs.parts import Dense, Part, Ragged, Sparse
from skestim.inputs.reading import read_tree
from skestim.objects.sameness import Fingerprint
from skestim.tensors import to_numpy


@dataclass(frozen=True)
class Examples:
    """Three trees of parts with the same rows.

    Attributes
    ----------
    features, labels, weights : tree of Part
        Labels and weights may be `None`.
    rows : array or None
        The rows in use, if not all. Splitting off rows this way copies no data. A matrix gives
        each member of an ensemble its own rows.
    groups : array or None
        A number for each stored row, which rows that belong together share.
    loaded : any
        The batch as the user's loader has made it, if that is what these rows are.
    """

    features: Tree
    labels: Tree = None
    weights: Tree = None
    rows: np.ndarray | None = None
    groups: np.ndarray | None = field(default=None, kw_only=True)
    loaded: Any = field(default=None, kw_only=True)

    @classmethod
    def read(cls, X: Any, y: Any = None, sample_weight: Any = None, suffix: str = "") -> Self:
        """Read the user's containers. `suffix` is added to their names, as in ``X_val``."""
        if X is None:
            raise ValueError(f"X{suffix} is None.")
        features = read_tree(X, f"X{suffix}")
        if np.isscalar(sample_weight):
            sample_weight = np.full(len(leaves(features)[0]), sample_weight)
        weights = read_tree(sample_weight, f"sample_weight{suffix}", read_weights)
        examples = cls(features, read_tree(y, f"y{suffix}"), weights)
        check_same_rows({part.name: len(part) for part in examples.parts()})
        if not len(examples):
            raise ValueError(f"X{suffix} has no rows: found 0 sample(s), and at least 1 is needed.")
        return examples

    def __len__(self) -> int:
        return len(leaves(self.features)[0]) if self.rows is None else self.rows.shape[-1]

    @property
    def is_dense(self) -> bool:
        """Whether all features are dense arrays in memory."""
        return all(isinstance(part, Dense) for part in leaves(self.features))

    def n_independent(self) -> float:
        """Return how many groups are in use, or else rows. For an ensemble, by the mean member."""
        if self.groups is None:
            return len(self)
        by_member = np.atleast_2d(self.groups[self.row_numbers()])
        return float(np.mean([len(np.unique(groups)) for groups in by_member]))

    def parts(self) -> list[Part]:
        return leaves((self.features, self.labels, self.weights))

    def for_pass(self, seed: int) -> "Examples":
        """Return the rows as one pass has them. A subclass may vary them by the pass's seed."""
        return self

    def shown_labels(self) -> Tree:
        """Return labels that show what kind all of them are."""
        return self.labels

    def row_numbers(self) -> np.ndarray:
        return np.arange(len(self)) if self.rows is None else self.rows

    def subset(self, rows: np.ndarray) -> Self:
        return replace(self, rows=rows)

    def row_weights(self) -> np.ndarray | None:
        """Return the weight of each stored row, or `None` if all count once."""
        weights = None
        if isinstance(self.weights, Part):
            weights = row_totals(self.weights)
        elif self.weights is not None and all(
            children(self.weights).get(key) is not None for key in children(self.labels)
        ):
            weights = np.sum([row_totals(part) for part in leaves(self.weights)], axis=0)
        if self.rows is None:
            return weights
        in_use = np.zeros(len(leaves(self.features)[0]))
        for rows in np.atleast_2d(self.rows):
            in_use[rows] = 1 if weights is None else weights[rows]
        return in_use

    def check_some_weight(self) -> None:
        """Raise if all the weights are zero."""
        weights = None if self.weights is None else self.row_weights()
        if weights is not None and not weights.any():
            raise ValueError("All sample weights are zero. At least one weight must be positive.")

    def digest(self) -> str:
        """Fingerprint the data, whatever its container and memory layout."""
        digest = hashlib.sha256(self.row_numbers().tobytes())
        for part in sorted(self.parts(), key=lambda part: part.name):
            digest.update(repr(part.shape).encode())
            for values in _stored_arrays(part):
                step = max(1, (1 << 20) // max(values[:1].size, 1))
                for start in range(0, len(values), step):
                    block = values[start : start + step]
                    numeric = block.dtype.kind in "biuf"
                    digest.update(
                        np.ascontiguousarray(block, np.float64).data
                        if numeric
                        else repr(block.tolist()).encode()
                    )
        return digest.hexdigest()


def _stored_arrays(part: Part) -> list[np.ndarray]:
    if isinstance(part, AsGiven):
        return [np.array([Fingerprint(part.values).digest])]
    if isinstance(part, Sparse):
        return [part.values, part.matrix.indices, part.matrix.indptr]
    if isinstance(part, Ragged):
        return [part.values, part.offsets]
    assert isinstance(part, Dense)
    return [to_numpy(part.values)]
