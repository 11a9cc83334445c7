"""Read an estimator's X, y and weights, whether they are in memory or in a dataset."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from skestim.compat.datasets import DatasetReader, is_dataset
from skestim.compat.features import prepared, read_features
from skestim.compat.labels import read_labels, with_text_read, without_weightless_rows
from skestim.heads import Head
from skestim.inputs.datasets import DatasetRows
from skestim.inputs.examples import Examples
from skestim.inputs.nested import Tree, leaves
from skestim.inputs.parts import Part
from skestim.inputs.source import DEFAULT_BATCH_SIZE
from skestim.model.calling import arity_of


@dataclass(frozen=True)
class Reader:
    """Reads data for the estimator named `owner`.

    Attributes
    ----------
    owner : str
    head : Head
    module, loader_params
        The estimator's arguments.
    encodes : bool
        Whether X passes through a table encoder, which needs a dataset's rows in memory.
    is_seeded : bool
        As for `DatasetReader`.
    layouts : tree of Layout, or None
        Those of the model's inputs, once they are settled.
    """

    owner: str
    head: Head
    module: Any
    loader_params: Any
    encodes: bool
    is_seeded: bool
    layouts: Tree = None

    @property
    def _datasets(self) -> DatasetReader:
        return DatasetReader(
            self.loader_params, self.module, self.layouts, self.head.takes_labels, self.is_seeded
        )

    def labelled(
        self, X: Any, y: Any, sample_weight: Any, suffix: str = "", *, scans: bool = False
    ) -> Examples:
        """Read data whose tables are not yet encoded. `scans` is as for `DatasetReader.read`."""
        y = y if self.head.takes_labels else None

        def read_y(features: Tree) -> Tree:
            return with_text_read(read_labels(y, f"y{suffix}", features, self.owner), self.head)

        # A second field would be the missing label, the twin of y, or a second input.
        has_twin = getattr(y, "ndim", 0) > 1 and _is_last_field(X, y)
        arity = None if hasattr(X, "shape") else arity_of(self.module)
        expects_fields = y is None or has_twin or (arity is not None and arity.n_required > 1)
        if takes_dataset(X, self.loader_params, self.layouts, expects_fields):
            if not self.encodes:
                read = None if y is None else read_y
                return self._datasets.read(X, read, sample_weight, suffix, scans=scans)
            X, labels = self._datasets.as_arrays(X, suffix, has_y=y is not None)
            y = labels if y is None else y
        elif self.loader_params and self.layouts is None:
            raise ValueError(
                f"loader_params would be ignored: it is for a Dataset, a list or an array, and X "
                f"is a {type(X).__name__}."
            )
        features = read_features(X, f"X{suffix}")
        labels = (
            read_y(features) if self.head.takes_labels else np.zeros(len(leaves(features)[0]), "f4")
        )
        return without_weightless_rows(Examples.read(features, labels, sample_weight, suffix))

    def n_rows(self, X: Any) -> int:
        """Count the rows of X. For a dataset with no length, return enough for a first batch."""
        return len(self.unlabelled(X)) or DEFAULT_BATCH_SIZE

    def unlabelled(self, X: Any) -> Examples:
        if takes_dataset(X, self.loader_params, self.layouts, False):
            if not self.encodes:
                return self._datasets.for_prediction(X)
            X, _ = self._datasets.as_arrays(X, "", has_y=True)
        return Examples.read(read_features(X))


def takes_dataset(X: Any, loader_params: Any, layouts: Tree, expects_fields: bool) -> bool:
    """Tell whether X is to be read as a dataset."""
    row_ndim = len(leaves(layouts)[0].shape) if layouts is not None else None
    # Arrays that a fitted model is given need the loader only for its `collate_fn`.
    if layouts is not None and "collate_fn" not in (loader_params or ()):
        loader_params = None
    return is_dataset(X, loader_params, expects_fields=expects_fields, row_ndim=row_ndim)


def _is_last_field(X: Any, y: Any) -> bool:
    is_tuples = isinstance(X, list) and X and isinstance(X[0], tuple) and X[0]
    return bool(is_tuples) and getattr(X[0][-1], "shape", None) == y.shape[1:]


def encoded(examples: Examples, inputs: Tree, owner: str, name: str = "X") -> Examples:
    """Check and encode the features. Those of a dataset reach the module as they are."""
    if not isinstance(examples, DatasetRows):
        features = prepared(examples.features, inputs, owner, name)
        if isinstance(examples.features, Part) and examples.features.keyword is not None:
            features = replace(features, keyword=examples.features.keyword)
        return replace(examples, features=features)
    if any(fitted.encoder is not None for fitted in leaves(inputs)):
        raise ValueError(f"{owner} encodes a table, so {name} must be a table, and not a dataset.")
    return examples
