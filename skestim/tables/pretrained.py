"""Inputs that a pretrained model's own tokenizer or image processor encodes."""

import copy
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from skestim import integrations
from skestim.inputs.as_given import AsGiven
from skestim.inputs.examples import Examples
from skestim.inputs.frames import as_frame
from skestim.inputs.nested import Tree
from skestim.inputs.parts import Dense, Part, Ragged, Shape, TokenIds
from skestim.integrations.protocols import (
    IGNORED_LABEL,
    WORD_STARTS,
    ImageProcessor,
    Task,
    Tokenizer,
    Tokens,
    Traits,
)
from skestim.tables.inputs import Input
from skestim.tables.layout import Layout
from skestim.tables.texts import as_strings

_MASKED_SHARE = 0.15  # As for BERT. Of those, a tenth stay, and a tenth become other tokens.


@dataclass(frozen=True, eq=False)
class Unencoded(AsGiven):
    """Texts, pairs of them, lists of words or images: a frame, or anything indexed by row."""

    @classmethod
    def read(cls, X: Any, name: str) -> "Unencoded":
        is_dict = hasattr(X, "keys") and not hasattr(X, "shape")
        if isinstance(X, str) or is_dict or not hasattr(X, "__len__"):
            raise TypeError(
                f"With this encode, {name} must be a list or a column of raw texts or images, even "
                f"of only one, and it is a {type(X).__name__}."
            )
        values = as_frame(X, name)
        if values is None:
            values = X.to_list() if hasattr(X, "to_list") else X
        return cls(name, values, len(values))

    @property
    def columns(self) -> tuple[Any, ...] | None:
        return tuple(self.values.columns) if isinstance(self.values, pd.DataFrame) else None

    @property
    def shape(self) -> Shape:
        return () if self.columns is None else (len(self.columns),)

    def rows(self, columns: tuple[Any, ...] | None = None) -> Sequence[Any]:
        """Return what each row has: of a frame, its cell or cells in these `columns`."""
        values = self.values
        if isinstance(values, pd.DataFrame):
            if missing := [name for name in columns or () if name not in values]:
                raise ValueError(f"{self.name} lacks the column {missing[0]!r}, which fit had.")
            values = values[list(columns or values)].to_numpy(dtype=object)
        is_column = getattr(values, "shape", ())[1:] == (1,)
        return values[:, 0] if is_column else values  # type: ignore[no-any-return]


def fit_pretrained(encoder: object, part: Unencoded, labels: Tree, traits: Traits) -> Input:
    """Return the input for a library's encoder, of which it keeps a copy."""
    encoder, layout = copy.deepcopy(encoder), Layout.of(part)
    library, rows = integrations.of(encoder), part.rows()
    tokenizer, first = library.tokenizer(encoder), rows[0]
    is_several = isinstance(first, list | tuple | np.ndarray)
    is_text = isinstance(first[0] if is_several and len(first) else first, str)
    if tokenizer is None or (not is_text and library.image_processor(encoder) is not None):
        return ImageInput(layout, None, encoder)
    has_tags = traits.labels_tokens or isinstance(labels, Ragged)
    form: Form = "texts"
    if is_several and (part.columns or (not has_tags and all(len(row) == 2 for row in rows))):
        form = "pairs"
    elif is_several:
        form = "tagged words" if has_tags else "words"
    limit = min(filter(None, [traits.max_tokens, tokenizer.max_tokens]), default=None)
    pad_ids = [traits.pad_id, tokenizer.pad_id, tokenizer.end_id, 0]
    return TokenizedInput(
        layout, None, encoder, form, limit, next(x for x in pad_ids if x is not None)
    )


Form = Literal["texts", "pairs", "words", "tagged words"]


@dataclass(frozen=True)
class TokenizedInput(Input):
    """Texts reach the module as the tokenizer's inputs by name, and are batched by length.

    Attributes
    ----------
    pretrained : object
        The library's tokenizer.
    form : str
        What a row is. Tagged words have a label each, and so an input for where each begins.
    limit : int or None
        The tokens that a row is cut to.
    pad_id : int
    """

    pretrained: object
    form: Form
    limit: int | None
    pad_id: int

    @property
    def tokenizer(self) -> Tokenizer:
        tokenizer = integrations.of(self.pretrained).tokenizer(self.pretrained)
        assert tokenizer is not None
        return tokenizer

    def uncut(self) -> Self:
        """Return the input for prompts. Their end matters most, so they are cut at the start."""
        return replace(self, limit=None)

    def prepare(self, part: Part, owner: str) -> Tree:
        return self._parts(self._tokens(part), part.name)

    def _tokens(self, part: Part) -> Tokens:
        assert isinstance(part, Unencoded)
        rows, tokenizer = part.rows(self.layout.columns), self.tokenizer
        cells = [rows[row] for row in range(len(part))]
        if self.form == "texts":
            tokens = tokenizer.texts(as_strings(cells, part.name), None, self.limit)
        elif any(isinstance(row, str) or not np.iterable(row) for row in cells):
            raise ValueError(f"Each row of {part.name} must be {self.form}, as it was in fit.")
        elif self.form != "pairs":
            tokens = tokenizer.words([as_strings(row, part.name) for row in cells], self.limit)
        elif all(len(row) == 2 for row in cells):
            first, second = (as_strings(texts, part.name) for texts in zip(*cells, strict=True))
            tokens = tokenizer.texts(first, second, self.limit)
        else:
            raise ValueError(
                f"A tokenizer takes one text or two for each row, and {part.name} has more. Pass "
                f'its column of texts, or give each input an encoder: encode={{"text": tokenizer}}.'
            )
        starts = tokens.pop(WORD_STARTS, None)
        for name, sequences in tokens.items():  # An empty text gets one token.
            blank = {"input_ids": self.pad_id, "attention_mask": 1}.get(name, 0)
            tokens[name] = [row or [blank] for row in sequences]
        if starts is None or self.form != "tagged words":
            return tokens
        if any(len(row) > len(kept) for row, kept in zip(cells, starts, strict=True)):
            warnings.warn(
                f"{part.name} has rows of more than {self.limit} tokens. The words after those get "
                f"no tag. Split such rows.",
                stacklevel=2,
            )
        return {WORD_STARTS: starts, **tokens}

    def _parts(self, tokens: Tokens, name: str) -> dict[str, Ragged]:
        parts = {key: _ragged(rows, f"the {key} of {name}") for key, rows in tokens.items()}
        ids, n_tokens = parts["input_ids"], self.tokenizer.n_tokens
        return parts | {
            "input_ids": TokenIds(ids.name, ids.values, ids.offsets, self.pad_id, n_tokens)
        }

    def labelled(self, examples: Examples, task: Task | None) -> Examples:
        """Encode the features, together with labels that depend on their tokens."""
        texts, labels = examples.features, examples.labels
        has_prompts = task is Task.NEXT_TOKEN and labels is not texts
        tokens = (self.uncut() if has_prompts else self)._tokens(texts)
        if task is not None and labels is not texts:
            tokens, labels = self._with_answers(tokens, labels, task)
        features = self._parts(tokens, texts.name)
        if WORD_STARTS in features:
            labels = _cut_tags(labels, features[WORD_STARTS], texts.rows(self.layout.columns))
        if labels is not texts:
            return replace(examples, features=features, labels=labels)
        if task is Task.SEQUENCE:
            raise ValueError(f"The module is {task.value}, and needs the texts to write as y.")
        examples = replace(examples, features=features, labels=features["input_ids"])
        if task is Task.NEXT_TOKEN:
            return examples
        return _MaskedTexts(**vars(examples), tokenizer=self.tokenizer)

    def _with_answers(self, tokens: Tokens, labels: Tree, task: Task) -> tuple[Tokens, Part]:
        """Encode the texts that a model is to write. A causal one reads them after its input."""
        if task is Task.MASKED_TOKEN or not isinstance(labels, Dense) or labels.is_numeric:
            raise ValueError(
                f"The module is {task.value}, and y must be "
                f"{'left out' if task is Task.MASKED_TOKEN else 'the texts that it is to write'}. "
                f"To predict a class or a number, load it with AutoModelForSequenceClassification."
            )
        if pd.isna(labels.values).any():
            raise ValueError(f"Found missing texts in {labels.name}. Drop those rows.")
        tokenizer = self.tokenizer
        texts = as_strings(labels.values.reshape(len(labels)), labels.name)
        answers = tokenizer.targets(texts, self.limit, follow=task is Task.NEXT_TOKEN)
        if task is Task.SEQUENCE:
            return tokens, _ragged(answers, labels.name)
        ids, targets, end = [], [], [] if tokenizer.end_id is None else [tokenizer.end_id]
        for prompt, answer in zip(tokens["input_ids"], answers, strict=True):
            answer = (answer + end)[: self.limit and self.limit - 1]
            prompt = prompt[self.limit and len(answer) - self.limit :]
            ids.append(prompt + answer)
            targets.append([IGNORED_LABEL] * len(prompt) + answer)
        fills = {
            name: [[int(name == "attention_mask")] * len(row) for row in ids] for name in tokens
        }
        return fills | {"input_ids": ids}, _ragged(targets, labels.name)

    def filled_in(self, features: dict[str, Ragged], predicted: Sequence[np.ndarray]) -> list[str]:
        """Return each text with the `predicted` token in place of each mask."""
        ids, tokenizer = features["input_ids"], self.tokenizer
        rows = zip(np.split(ids.values, ids.offsets[1:-1]), predicted, strict=True)
        return tokenizer.decode(
            [np.where(x == tokenizer.mask_id, new, x).tolist() for x, new in rows]
        )


def _ragged(rows: Sequence[Sequence[int]], name: str) -> Ragged:
    offsets = np.cumsum([0, *map(len, rows)])
    return Ragged(name, np.fromiter(chain.from_iterable(rows), np.int64, offsets[-1]), offsets)


def _cut_tags(tags: Tree, starts: Ragged, words: Sequence[Any]) -> Part:
    """Keep the tags of the words that are within the limit."""
    tags = tags.as_ragged() if isinstance(tags, Dense) and tags.shape else tags
    counts = [len(words[row]) for row in range(len(starts))]
    if not isinstance(tags, Ragged) or tags.lengths().tolist() != counts:
        raise ValueError("X has lists of words, so y must have a list with a tag for each word.")
    places = np.arange(len(tags.values)) - np.repeat(tags.offsets[:-1], counts)
    kept = places < np.repeat(starts.lengths(), counts)
    return Ragged(tags.name, tags.values[kept], starts.offsets)


@dataclass(frozen=True)
class _MaskedTexts(Examples):
    """Each pass of training hides other tokens, and all other passes hide the same."""

    tokenizer: Tokenizer = field(kw_only=True)

    def for_pass(self, seed: int) -> Examples:
        tokenizer, ids, rng = self.tokenizer, self.labels, np.random.default_rng(seed)
        if tokenizer.mask_id is None:
            raise ValueError(
                "The module is a masked language model, and its tokenizer has no mask."
            )
        is_word = ~np.isin(ids.values, tokenizer.special_ids)
        draws, ways = np.where(is_word, rng.random(len(is_word)), 1), rng.random(len(is_word))
        least = np.repeat(np.minimum.reduceat(draws, ids.offsets[:-1]), ids.lengths())
        is_hidden = is_word & ((draws < _MASKED_SHARE) | (draws == least))  # One in each text.
        others = rng.integers(tokenizer.n_tokens, size=len(is_word))
        shown = np.select(
            [~is_hidden | (ways < 0.1), ways < 0.2], [ids.values, others], tokenizer.mask_id
        )
        features = {**self.features, "input_ids": ids.with_values(shown)}
        labels = ids.with_values(np.where(is_hidden, ids.values, IGNORED_LABEL))
        return Examples(features, labels, self.weights, self.rows)


@dataclass(frozen=True)
class ImageInput(Input):
    """Images are read and processed batch by batch, by the library's `pretrained` processor."""

    pretrained: object

    def prepare(self, part: Part, owner: str) -> Tree:
        assert isinstance(part, Unencoded)
        processor = integrations.of(self.pretrained).image_processor(self.pretrained)
        assert processor is not None
        images = part.rows(self.layout.columns)
        first = processor([images[0]])
        return {
            key: Dense(f"the {key} of {part.name}", _Processed(processor, images, key, values))
            for key, values in first.items()
        }


class _Processed:
    """Stands in for the array of one of a processor's results. `first` is that of one image."""

    is_lazy = True

    def __init__(
        self, processor: ImageProcessor, images: Sequence[Any], key: str, first: np.ndarray
    ) -> None:
        self._processor, self._images, self._key = processor, images, key
        self.shape, self.dtype = (len(images), *first.shape[1:]), first.dtype
        self.nbytes = len(images) * first.nbytes

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        numbers = np.arange(len(self))[rows].tolist()
        return self._processor([self._images[row] for row in numbers])[self._key]
