"""The interface between data and the loops that train, evaluate and predict."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from skestim.inputs.batch import AnyBatch, Batch, Format
from skestim.inputs.examples import Examples
from skestim.inputs.nested import Key, Tree, children, from_children
from skestim.inputs.parts import Part

DEFAULT_BATCH_SIZE = 32

DeclaredShapes = tuple[int, ...] | dict[Key, tuple[int, ...]] | None
Identity = dict[str, object]
"""Plain values by name, which are stored with checkpoints. ``"data"`` is `None` if unknown."""


@dataclass(frozen=True)
class Feed:
    """A source, opened for one model.

    Attributes
    ----------
    batches : callable
        Takes a seed and makes one pass over the data.
    n_batches : int or None
        The length of a pass, if it is known.
    examples : Examples or None
        The data, if it is all in memory.
    is_users_own : bool
        Whether a pass runs the user's code, which may have side effects on the training step.
    is_seeded : bool
        Whether that code gets generators of its own, so that the loop need not seed any for it.
    checksum : callable
        Returns a checksum of the latest pass, to check that all processes read the same data.
    set_epoch : callable
        As for the `Source`.
    """

    batches: Callable[[int], Generator[AnyBatch, None, None]]
    n_batches: int | None
    examples: Examples | None = None
    is_users_own: bool = False
    is_seeded: bool = False
    checksum: Callable[[], int] | None = None
    set_epoch: Callable[[int], None] = lambda epoch: None


class Source(ABC):
    """Data that is read in batches, once for each pass, in the `Format` that a model asks for.

    A subclass has `sample`, `open` and `identity`, and sets those attributes that differ.

    Attributes
    ----------
    complete : bool
        Whether `sample` returns all the data, and not just its first rows.
    by_member : bool
        Whether each member of an ensemble has rows of its own.
    runs_users_code : bool
        Whether reading it runs code of the user's, which may draw from any global generator.
    label_shapes : shape, or dict of shapes, or None
        The shapes that were declared for the labels.
    encoding : list or None
        A summary of the encoders that made the rows, since different tables may encode alike.
    origin : object or None
        The user's function or dataset that makes the rows, of which `identity` sees only some.
    epoch : int or None
        What `set_epoch` was told. It is called only for training.
    """

    complete: bool = False
    by_member: bool = False
    runs_users_code: bool = False
    label_shapes: DeclaredShapes = None
    encoding: list[object] | None = None
    origin: object = None
    epoch: int | None = None

    def set_epoch(self, epoch: int) -> None:
        """Tell a sampler how many epochs come before the next pass that is begun."""
        self.epoch = epoch

    @abstractmethod
    def sample(self) -> Examples:
        """Return data to build a model from. The next pass still yields these rows."""

    def all_labels(self) -> Examples | None:
        """Return the labels of all rows, if they are known though the source is not `complete`."""
        return None

    @abstractmethod
    def open(self, format: Format, *, training: bool) -> Feed:
        """Prepare passes over the data."""

    @abstractmethod
    def identity(self) -> Identity:
        """Describe the data and its batching, to tell whether a checkpoint belongs to them."""

    def fingerprint(self) -> Identity:
        """Describe the data, to tell whether several processes have been given the same."""
        return self.identity()

    def close(self) -> None:  # noqa: B027
        """Release whatever `sample` has opened."""


class InputFn(Source):
    """A built-in source, which can also be called like any other `input_fn`."""

    def __init__(self, shuffle: bool, random_state: int | None) -> None:
        self.shuffle = shuffle
        self.random_state = random_state
        self._calls = 0

    def rng(self, seed: int, training: bool) -> np.random.Generator | None:
        """Return the generator that orders one pass. Only training is ever shuffled."""
        user_seed = [] if self.random_state is None else [self.random_state]
        return np.random.default_rng([seed, *user_seed]) if self.shuffle and training else None

    def __call__(self) -> Iterator[tuple[Tree, ...]]:
        """Yield ``(features, labels, weights)`` on the CPU, leaving out what was not given."""
        self._calls += 1
        seed = self._calls
        if self.random_state is None:
            seed = int(np.random.default_rng().integers(1 << 62))
        template = self.sample().labels
        format = Format(
            torch.device("cpu"),
            torch.get_default_dtype(),
            encode_labels=None if template is None else _numeric_labels,
        )
        for batch in self.open(format, training=True).batches(seed):
            yield _as_tuple(batch.gathered(), template, format.dtype)


class RowSource(InputFn):
    """Batches of `Examples`, whose rows are in memory or in a dataset."""

    @abstractmethod
    def rows_per_batch(self, n_rows: int) -> int:
        """Return the size of a batch of training, if there were this many rows."""

    def rewind(self) -> None:
        """Have the first pass start anew, and not go on from the rows that were looked at."""


def _numeric_labels(labels: Tree) -> dict[Key, Part]:
    if not all(part.is_numeric for part in children(labels).values()):
        raise ValueError("Labels that are not numbers need a head: pass this to an Estimator.")
    return children(labels)


def _as_tuple(batch: Batch, template: Tree, dtype: torch.dtype) -> tuple[Tree, ...]:
    if template is None:
        return (batch.features,)
    labels = {k: v.to(dtype) if v.is_floating_point() else v for k, v in batch.labels.items()}
    if not batch.weights:
        return batch.features, from_children(labels, template)
    weights = {key: batch.weights.get(key, torch.ones(batch.size)).to(dtype) for key in labels}
    return batch.features, from_children(labels, template), from_children(weights, template)
