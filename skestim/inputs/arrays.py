"""`array_input_fn`, and the choice of a source for rows in memory or in a dataset."""

import math
from collections.abc import Callable, Generator, Iterable
from functools import partial
from typing import Any

from torch.utils.data import Dataset

from skestim.checks import check_count
from skestim.inputs import ordering
from skestim.inputs.batch import AnyBatch, Format
from skestim.inputs.datasets import DatasetInput, DatasetRows, DatasetSource
from skestim.inputs.examples import Examples
from skestim.inputs.gathering import Gatherer
from skestim.inputs.nested import leaves
from skestim.inputs.parts import Ragged, Sparse
from skestim.inputs.source import DEFAULT_BATCH_SIZE, Feed, Identity, RowSource, Source

_LARGE_BATCH_ROWS = 4096
_LARGE_BATCH_VALUES = 1 << 22


def array_input_fn(
    X: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    batch_size: int | None = None,
    steps_per_epoch: int | None = None,
    shuffle: bool = False,
    random_state: int | None = None,
) -> Callable[[], Iterable[Any]]:
    """Make an `input_fn` of data in memory.

    Each pass holds every row once, with a last batch that may be short. Sequences of different
    lengths are padded per batch and, when shuffled, bucketed by length.

    Parameters
    ----------
    X : array, tensor, frame, sparse matrix or list of sequences
        The features; or a dict, tuple or `Inputs` of these. A torch ``Dataset`` of
        ``(features, label)`` rows is accepted too, with no `y`.
    y : same kinds as `X`, optional
        The labels. Prediction needs none.
    sample_weight : array, or dict of arrays by output, optional
        One weight per row, or per step of the labels.
    batch_size : int, optional
        By default 32 in training, and larger in evaluation and prediction.
    steps_per_epoch : int, optional
        Derive the batch size from this number of batches.
    shuffle : bool, default=False
        Whether each pass of training has a new order.
    random_state : int, optional
        Fixes the order when the result is called directly. An `Estimator` mixes in its own seed,
        so that its ``random_state`` alone is enough.

    Returns
    -------
    input_fn : callable

    Examples
    --------
    >>> from skestim import array_input_fn
    >>> input_fn = array_input_fn([[0.0], [1.0], [2.0]], [0, 1, 0], batch_size=2)
    >>> [labels.tolist() for features, labels in input_fn()]
    [[0, 1], [0]]
    """
    if not isinstance(X, Dataset):
        examples = Examples.read(X, y, sample_weight)
        return ArrayInput(examples, batch_size, steps_per_epoch, shuffle, random_state)
    if y is not None or sample_weight is not None or steps_per_epoch is not None:
        raise ValueError("A Dataset holds its own labels and weights, and takes a batch_size.")
    size = DEFAULT_BATCH_SIZE if batch_size is None else check_count("batch_size", batch_size)
    return DatasetInput(X, size, shuffle, random_state)


class ArrayInput(RowSource):
    """The source behind `array_input_fn`.

    With `enlarge`, batches outside training are made larger than `batch_size`. If `balanced`,
    that is the mean size of the batches of sequences, which have equal total lengths.
    """

    complete = True

    def __init__(
        self,
        examples: Examples,
        batch_size: int | None = None,
        steps_per_epoch: int | None = None,
        shuffle: bool = False,
        random_state: int | None = None,
        *,
        enlarge: bool = False,
        balanced: bool = False,
    ) -> None:
        super().__init__(shuffle, random_state)
        if batch_size is not None and steps_per_epoch is not None:
            raise ValueError("Set batch_size or steps_per_epoch, not both: each fixes the other.")
        examples.check_some_weight()
        self.examples, self.balanced = examples, balanced
        self.by_member = examples.rows is not None and examples.rows.ndim == 2
        self.enlarge = enlarge or batch_size is None
        self.batch_size = DEFAULT_BATCH_SIZE
        self.steps_per_epoch = None
        if batch_size is not None:
            self.batch_size = check_count("batch_size", batch_size)
        if steps_per_epoch is not None:
            self.steps_per_epoch = check_count("steps_per_epoch", steps_per_epoch)

    def rows_per_batch(self, n_rows: int) -> int:
        steps = self.steps_per_epoch
        return self.batch_size if steps is None else math.ceil(n_rows / steps)

    def sample(self) -> Examples:
        return self.examples

    def identity(self) -> Identity:
        return {
            "data": self.examples.digest(),
            "batch_size": f"about {self.batch_size}" if self.balanced else self.batch_size,
            "steps_per_epoch": self.steps_per_epoch,
            "shuffle": bool(self.shuffle),
        }

    def fingerprint(self) -> Identity:
        return {**self.identity(), "data before encoding": self.encoding}

    def open(self, format: Format, *, training: bool) -> Feed:
        gatherer_of = partial(Gatherer, format=format, balanced=self.balanced)
        gatherer = gatherer_of(self.examples)
        n_rows = len(self.examples)
        if self.steps_per_epoch is not None:
            sizes = ordering.sizes_for_steps(n_rows, self.steps_per_epoch, format.min_rows)
        else:
            enlarges = self.enlarge and format.allow_larger and not training
            size = self._large_size(gatherer) if enlarges else self.batch_size
            sizes = ordering.batch_sizes(n_rows, size, format.min_rows)
        if training:
            gatherer.preload()

        def batches(seed: int) -> Generator[AnyBatch, None, None]:
            varied = self.examples.for_pass(seed)
            own = gatherer if varied is self.examples else gatherer_of(varied)
            yield from own.batches(sizes, self.rng(seed, training), training=training)

        if training and gatherer.lengths is not None:
            plan = gatherer.plan_ragged(gatherer.rows, sizes, self.rng(0, training), training=True)
            return Feed(batches, len(plan), self.examples)
        return Feed(batches, len(sizes), self.examples)

    def _large_size(self, gatherer: Gatherer) -> int:
        format, parts = gatherer.format, leaves(gatherer.features)
        if any(
            len(part.shape) > 1
            or isinstance(part, Ragged)
            or (part.row_size > 1 and not dtype.is_floating_point)
            for part, dtype in zip(parts, leaves(gatherer.dtypes), strict=True)
        ):
            # For images and ids, activations take most memory. Training had room for half this.
            return 2 * self.batch_size
        dense = [part for part in parts if not (format.keep_sparse and isinstance(part, Sparse))]
        row_size = sum(part.row_size for part in dense) or 1
        rows = min(_LARGE_BATCH_ROWS, _LARGE_BATCH_VALUES // row_size) // format.n_members
        return max(self.batch_size, rows)


def is_stream(examples: Examples) -> bool:
    """Tell whether these are the rows of an ``IterableDataset``, of which none can be picked."""
    return isinstance(examples, DatasetRows) and examples.items.loader.is_iterable


def training_source(
    examples: Examples,
    batch_size: int | None,
    steps_per_epoch: int | None,
    *,
    shuffle: bool,
    balanced: bool = False,
) -> RowSource:
    """Return batches for training, of `batch_size` rows or else `steps_per_epoch` in number."""
    if not isinstance(examples, DatasetRows):
        return ArrayInput(examples, batch_size, steps_per_epoch, shuffle, balanced=balanced)
    if steps_per_epoch is not None:
        if batch_size is not None or not len(examples):
            raise ValueError(
                "steps_per_epoch sets the batch size from the length of the dataset. Give "
                "batch_size instead and, for an endless dataset, fit(X, steps=...)."
            )
        batch_size = math.ceil(len(examples) / check_count("steps_per_epoch", steps_per_epoch))
    size = DEFAULT_BATCH_SIZE if batch_size is None else check_count("batch_size", batch_size)
    return DatasetSource(examples, size, shuffle)


def evaluation_source(examples: Examples, batch_size: int) -> Source:
    """Return batches for anything but training."""
    if isinstance(examples, DatasetRows):
        return DatasetSource(examples, batch_size, shuffle=False)
    return ArrayInput(examples, batch_size, enlarge=True)
