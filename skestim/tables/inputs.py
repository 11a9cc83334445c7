"""What a fit has learnt of one input: its layout, and how it is encoded."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from skestim.inputs.frames import is_numeric
from skestim.inputs.nested import Tree
from skestim.inputs.parts import Dense, Part
from skestim.inputs.reading import check_finite, check_numeric, read_part
from skestim.tables.encoder import Encoding, TableEncoder, encoding_of, fitted_copy
from skestim.tables.layout import Layout
from skestim.tables.table import Table
from skestim.tables.texts import NgramEncoder, Texts, as_strings, cells_of


@dataclass(frozen=True)
class Input:
    """What `fit` has learnt of one input."""

    layout: Layout
    encoder: TableEncoder | None

    @property
    def shown_encoder(self) -> object:
        """What ``encoder_`` is: the table encoder, or a pretrained model's own."""
        return getattr(self, "pretrained", self.encoder)

    @classmethod
    def fit(
        cls,
        part: Part,
        weights: np.ndarray | None,
        encoder: TableEncoder | None,
        always: bool,
        **design: bool,
    ) -> Self:
        """Fit a copy of `encoder` to a table: `always`, or only if it is not all numbers."""
        if isinstance(part, Texts):
            Layout.check_matrix(part)
        layout = Layout.of(part)
        if encoder is None or not isinstance(part, Dense) or not (always or has_text(part)):
            return cls(layout, None)
        return cls(layout, fitted_copy(encoder, Table.of(part), weights, **design))

    @property
    def encoding(self) -> Encoding | None:
        """What the encoder has learnt, if there is one."""
        return None if self.encoder is None else encoding_of(self.encoder)

    @property
    def width(self) -> int:
        """The number of features, if the input is a table."""
        if (encoding := self.encoding) is not None:
            return max(encoding.width, 1)
        return math.prod(size or 1 for size in self.layout.shape)

    def prepare(self, part: Part, owner: str) -> Tree:
        if isinstance(part, Texts):
            Layout.check_matrix(part)
        if (encoding := self.encoding) is not None:
            places = self.layout.places(part, owner, encoding.unused)
            if not isinstance(part, Dense) or (places is None and part.shape != self.layout.shape):
                raise ValueError(
                    f"{owner} was fitted on dense rows of shape {self.layout.shape}, and "
                    f"{part.name} is {type(part).__name__.lower()} with rows of {part.shape}."
                )
            return encoding.encode(Table.of(part), places, lazily=True)
        part = self.layout.match(part, owner)
        if isinstance(part, Dense) and part.frame is not None:
            part = read_part(part.frame.infer_objects(), part.name)
        check_numeric(part, "For tables with other columns, fit with encode=True.")
        check_finite(part, "Fill it in, or fit on a dense table with encode=True, which does.")
        return part


def has_text(part: Part) -> bool:
    """Tell whether an input holds anything but numbers."""
    if not isinstance(part, Dense) or part.frame is None:
        return not part.is_numeric
    return not all(map(is_numeric, set(part.frame.infer_objects().dtypes)))


@dataclass(frozen=True)
class TextInput(Input):
    """Texts reach the module as sparse rows of n-grams."""

    ngrams: NgramEncoder

    @classmethod
    def of(cls, part: Dense, weights: np.ndarray | None, **design: bool) -> Self:
        """Learn the n-grams of the rows that have some weight."""
        texts = as_strings(cells_of(part), part.name)
        used = texts if weights is None else [texts[row] for row in np.flatnonzero(weights)]
        if not any(map(str.strip, used)):
            raise ValueError(f"Every text in {part.name} is empty or missing.")
        return cls(Layout.of(part), None, NgramEncoder.fit(used, **design))

    def prepare(self, part: Part, owner: str) -> Part:
        if part.columns is not None and self.layout.columns is not None:
            part = self.layout.match(part, owner)
        if not isinstance(part, Dense) or not (isinstance(part, Texts) or part.shape == (1,)):
            raise ValueError(
                f"{owner} was fitted on one column of texts, and {part.name} has rows of shape "
                f"{part.shape}."
            )
        texts = as_strings(cells_of(part), part.name)
        return read_part(self.ngrams.transform(texts), part.name)
