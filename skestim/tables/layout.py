"""Check that X is laid out at prediction as it was in `fit`."""

import warnings
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

import numpy as np

from skestim.checks import listing
from skestim.inputs.frames import column_places, has_names, is_named
from skestim.inputs.parts import RAGGED_FROM_THE_START, Dense, Part, Ragged, Shape

_Part = TypeVar("_Part", bound=Part)


@dataclass(frozen=True)
class Layout:
    """The shape of one row of an input, and its column names if it has any.

    `keyword` is the name that a model's only input had in the items of a dataset.
    """

    shape: Shape
    columns: tuple[Any, ...] | None
    keyword: str | None = field(default=None, compare=False)

    @classmethod
    def of(cls, part: Part) -> Self:
        if 0 in part.shape:
            raise ValueError(
                f"{part.name} has 0 feature(s) (shape={(len(part), *part.shape)}) while a "
                f"minimum of 1 is required."
            )
        return cls(part.shape, part.columns, part.keyword)

    @staticmethod
    def check_matrix(part: Part) -> None:
        """Refuse one dimension, which could be one row as well as one column."""
        if part.shape:
            return
        if not part.is_numeric:
            raise ValueError(
                f"{part.name} has one dimension, and is not numbers. For texts, set encode to your "
                f"model's tokenizer, use the default module, or put TokenEncoder or "
                f"TfidfVectorizer in front. Reshape your data to a table if it is one column, or "
                f"one row, as X.iloc[[0]] does."
            )
        raise ValueError(
            f"Expected a 2D array, and {part.name} is a 1D array. Reshape your data with "
            f"reshape(-1, 1) if it is one column, or reshape(1, -1) if it is one row."
        )

    def match(self, part: _Part, owner: str) -> _Part:
        """Return `part` with its columns in this layout's order, or say how it differs."""
        places = self.places(part, owner)
        if places is None or not isinstance(part, Dense) or part.frame is None:
            return part
        frame = part.frame.iloc[:, places].set_axis(list(self.columns or ()), axis=1)
        return Dense(part.name, frame, frame)  # type: ignore[return-value]

    def places(self, part: Part, owner: str, optional: Container[int] = ()) -> list[int] | None:
        """Return where `part` has each of this layout's columns, or `None` if all are in place.

        Named columns at the `optional` positions may be absent, and are then at -1.
        """
        columns = part.columns
        if columns is not None and self.columns is not None:
            if columns == self.columns:
                return None
            if places := column_places(columns, self.columns, part.name, optional):
                return places
        self._check_shape(part, owner)
        self._warn_of_positions(part, owner)
        return None

    def _check_shape(self, part: Part, owner: str) -> None:
        shape = part.shape
        if self.shape[:1] == (None,) and shape:
            shape = (None, *shape[1:])
        if len(self.shape) == 1 == len(shape) and None not in shape and shape != self.shape:
            raise ValueError(
                f"{part.name} has {shape[0]} features, but {owner} is expecting {self.shape[0]} "
                f"features as input."
            )
        # The module alone knows whether it takes longer sequences or larger images.
        varies = isinstance(part, Ragged) and len(shape) == 1 and self.shape != shape
        if len(shape) != len(self.shape) or varies:
            remedy = f" {RAGGED_FROM_THE_START}" if isinstance(part, Ragged) else ""
            raise ValueError(
                f"Each row of {part.name} has shape {shape}, but {owner} was fitted on rows of "
                f"shape {self.shape}.{remedy}"
            )

    def _warn_of_positions(self, part: Part, owner: str) -> None:
        columns = part.columns
        if is_named(self.columns) and not is_named(columns):
            warnings.warn(
                f"{part.name} does not have valid feature names, but {owner} was fitted with "
                f"feature names. Its columns are taken by position.",
                stacklevel=5,
            )
        elif columns and self.columns and self.columns != tuple(range(len(columns))):
            warnings.warn(
                f"{part.name} has the columns {listing(columns, 3)}, but {owner} was fitted on "
                f"{listing(self.columns, 3)}. They are taken by position.",
                stacklevel=5,
            )

    def annotate(self, estimator: Any) -> None:
        """Set the attributes by which scikit-learn knows an estimator's input."""
        for name in ("n_features_in_", "feature_names_in_"):
            vars(estimator).pop(name, None)
        if self.shape and self.shape[0] is not None:
            estimator.n_features_in_ = self.shape[0]
        if has_names(self.columns):
            estimator.feature_names_in_ = np.array(self.columns, dtype=object)

    def feature_names(self, given: Any) -> list[str]:
        """Return the input's names for ``get_feature_names_out``, checking any that are `given`."""
        n_columns = self.shape[0] or 0
        names = list(self.columns or ()) if has_names(self.columns) else None
        if given is None:
            return names or [f"x{index}" for index in range(n_columns)]
        if names is not None and list(given) != names:
            raise ValueError("input_features is not equal to feature_names_in_.")
        if len(given) != n_columns:
            raise ValueError(f"input_features should have length equal to {n_columns}.")
        return list(given)
