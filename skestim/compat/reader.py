"""Read an estimator's X, y and weights, whether they are in memory or in a dataset."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from skestim.compat.datasets import DatasetReader, is_dataset
from skestim.compat.features import prepared, read_features
from skestim.compat.known import Known
from skestim.compat.labels import read_labels, with_text_read, without_weightless_rows
from skestim.compat.unencoded import is_pretrained, read_unencoded, split_items
from skestim.heads import Head
from skestim.inputs.as_given import read_as_given
from skestim.inputs.datasets import DatasetRows
from skestim.inputs.examples import Examples
from skestim.inputs.nested import Tree, leaves
from skestim.inputs.parts import Part
from skestim.inputs.source import DEFAULT_BATCH_SIZE
from skestim.integrations.protocols import Task
from skestim.model.calling import arity_of
from skestim.tables.pretrained import ImageInput, TokenizedInput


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
    encode : any
        The estimator's argument.
    known : Known
    layouts : tree of Layout, or None
        Those of the model's inputs, once they are settled.
    takes_pairs : bool
        Whether a tuple of two texts is one input.
    """

    owner: str
    head: Head
    module: Any
    loader_params: Any
    encodes: bool
    is_seeded: bool
    encode: Any
    known: Known
    layouts: Tree = None
    takes_pairs: bool = True

    @property
    def _datasets(self) -> DatasetReader:
        return DatasetReader(
            self.loader_params,
            self.module,
            self.layouts,
            self.head.takes_labels,
            self.is_seeded,
            self.head.is_raw,
            self.known.begun,
        )

    def labelled(
        self, X: Any, y: Any, sample_weight: Any, suffix: str = "", *, scans: bool = False
    ) -> Examples:
        """Read data whose tables are not yet encoded. `scans` is as for `DatasetReader.read`."""
        ignores_y = self.head.language_task is not None and self.head.output_heads()[None].embeds
        y = y if self.head.takes_labels and not ignores_y else None
        if is_pretrained(self.encode):
            examples = self._unencoded(X, y, sample_weight, suffix)
        else:
            examples = self._labelled(X, y, sample_weight, suffix, scans=scans)
        if isinstance(examples, DatasetRows):
            return examples
        return without_weightless_rows(examples)

    def _labels(self, y: Any, features: Tree, suffix: str) -> Tree:
        name = f"y{suffix}"
        if not self.head.takes_labels:
            return np.zeros(len(leaves(features)[0]), "f4")
        if self.head.is_raw and y is not None:
            return read_as_given(y, name)
        labels = read_labels(y, name, features, self.owner)
        return labels if self.head.language_task else with_text_read(labels, self.head)

    def _unencoded(self, X: Any, y: Any, sample_weight: Any, suffix: str) -> Examples:
        """Read the raw texts or images of a pretrained model."""
        if self.loader_params:
            raise ValueError("loader_params would be ignored: encode makes the batches.")
        has_label = y is None and self.head.takes_labels
        X, labels = split_items(X, self.encode, has_label=has_label, name=f"X{suffix}")
        features, y = read_unencoded(X, self.encode, f"X{suffix}"), labels if y is None else y
        is_own_target = y is None and self.head.language_task is not None
        labels = features if is_own_target else self._labels(y, features, suffix)
        return Examples.read(features, labels, sample_weight, suffix)

    def _labelled(
        self, X: Any, y: Any, sample_weight: Any, suffix: str, *, scans: bool
    ) -> Examples:
        def read_y(features: Tree) -> Tree:
            return self._labels(y, features, suffix)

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
        return Examples.read(features, read_y(features), sample_weight, suffix)

    def n_rows(self, X: Any) -> int:
        """Count the rows of X. For a dataset with no length, return enough for a first batch."""
        return len(self.unlabelled(X)) or DEFAULT_BATCH_SIZE

    def unlabelled(self, X: Any) -> Examples:
        if is_pretrained(self.encode):
            X, _ = split_items(X, self.encode, has_label=not self.takes_pairs, name="X")
            return Examples.read(read_unencoded(X, self.encode, "X"))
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


def encoded(
    examples: Examples, inputs: Tree, owner: str, name: str = "X", task: Task | None = None
) -> Examples:
    """Check and encode the features. Those of a dataset reach the module as they are.

    The labels of a language model, of this `task`, come from the tokenizer too.
    """
    if isinstance(inputs, TokenizedInput) and examples.labels is not None:
        return inputs.labelled(examples, task)
    if not isinstance(examples, DatasetRows):
        features = prepared(examples.features, inputs, owner, name)
        if isinstance(examples.features, Part) and examples.features.keyword is not None:
            features = replace(features, keyword=examples.features.keyword)
        if isinstance(inputs, ImageInput) and len(features) == 1:  # Any module may take that.
            ((keyword, part),) = features.items()
            features = replace(part, keyword=keyword)
        return replace(examples, features=features)
    if any(fitted.encoder is not None for fitted in leaves(inputs)):
        raise ValueError(f"{owner} encodes a table, so {name} must be a table, and not a dataset.")
    return examples
