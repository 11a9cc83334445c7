"""What an integration may tell skestim about a module or an encoder, in no library's terms."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import Enum
from typing import Literal, NamedTuple, Protocol

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

IGNORED_LABEL = -100
"""The label that torch's cross-entropy leaves out."""


class Task(Enum):
    """What a library's module is trained for."""

    PREDICT = "classes or numbers, by the loss that a head has by default"
    OWN_LOSS = "whatever its own loss says"
    EMBED = "nothing: it has no last layer for a task"
    NEXT_TOKEN = "a causal language model"
    MASKED_TOKEN = "a masked language model"
    SEQUENCE = "a sequence-to-sequence model"


LANGUAGE_TASKS = (Task.NEXT_TOKEN, Task.MASKED_TOKEN, Task.SEQUENCE)


@dataclass(frozen=True)
class Traits:
    """What is known of a module because it is, or holds, a library's model.

    Attributes
    ----------
    task : Task or None
        That of the module itself.
    inner_task : Task or None
        That of the library's model, which may be the module or a part of it.
    output_names : tuple
        The class that each output stands for, or `None` for one that has no name.
    is_pretrained : bool
    labels_tokens : bool
        Whether it has an output for each token.
    max_tokens, pad_id : int or None
        The longest text that it takes, and the id by which it knows padding.
    has_own_step, has_own_validation, has_own_optimizer : bool
        Which parts of `OwnTraining` it has.
    """

    task: Task | None = None
    inner_task: Task | None = None
    output_names: tuple[str | None, ...] = ()
    is_pretrained: bool = False
    labels_tokens: bool = False
    max_tokens: int | None = None
    pad_id: int | None = None
    has_own_step: bool = False
    has_own_validation: bool = False
    has_own_optimizer: bool = False


class LastLayer(NamedTuple):
    """The layer that makes a prediction. With no bias, its input may have one added last."""

    linear: nn.Linear
    input_bias: Tensor | None


Tokens = dict[str, list[list[int]]]
"""The module's inputs by name, each with a list for each row."""
WORD_STARTS = "word_starts"
"""Among `Tokens`, the position of each word's first token."""


class Tokenizer(Protocol):
    """A library's tokenizer.

    Attributes
    ----------
    pad_id, end_id, mask_id, max_tokens : int or None
    special_ids : list of int
    n_tokens : int
    """

    pad_id: int | None
    end_id: int | None
    mask_id: int | None
    max_tokens: int | None
    special_ids: list[int]
    n_tokens: int

    def texts(self, first: list[str], second: list[str] | None, limit: int | None) -> Tokens:
        """Encode texts, or pairs of them, without padding."""

    def words(self, rows: list[list[str]], limit: int | None) -> Tokens:
        """Encode lists of words. The result has `WORD_STARTS` for those within the limit."""

    def targets(self, texts: list[str], limit: int | None, *, follow: bool) -> list[list[int]]:
        """Encode what a model is to write: anew, or else to `follow` its input."""

    def decode(self, rows: Sequence[Sequence[int]]) -> list[str]:
        """Return the text of each row of ids, without special tokens."""


class ImageProcessor(Protocol):
    """A library's resizing and scaling of images."""

    def __call__(self, images: list[object]) -> dict[str, np.ndarray]:
        """Return the module's inputs by name. An image may be given by its path."""


class OwnScheduler(NamedTuple):
    """A scheduler that is stepped after each `frequency` steps or epochs.

    If it has a `monitor`, it gets that entry of the history.
    """

    scheduler: LRScheduler
    interval: Literal["step", "epoch"]
    frequency: int
    monitor: str | None


@dataclass
class Position:
    """Where training stands. The counts begin at zero, and a length may be unknown.

    Attributes
    ----------
    epoch, step : int
    batch : int
        The first of the step's batches, within its epoch.
    batches_per_step : int
    n_epochs, n_steps, n_batches : int or None
        The lengths of the call, and of an epoch.
    rank, n_processes : int
    stop : callable
    """

    epoch: int = 0
    step: int = 0
    batch: int = 0
    batches_per_step: int = 1
    n_epochs: int | None = None
    n_steps: int | None = None
    n_batches: int | None = None
    rank: int = 0
    n_processes: int = 1
    stop: Callable[[], None] = lambda: None


class OwnTraining(Protocol):
    """The training code that a module brings along, for one model.

    Attributes
    ----------
    position : Position
        The loop keeps it up to date.
    """

    position: Position

    def loss(self, batch: object, n_rows: int) -> Tensor:
        """Return the loss of training or, in evaluation mode, that of validation."""

    def optimizer(self) -> tuple[Optimizer, list[OwnScheduler]]:
        """Build the optimizer and its schedulers."""

    def layers_in_eval(self) -> list[nn.Module]:
        """Return the layers that the module keeps in evaluation mode as it trains."""

    def notify(self, event: str) -> None:
        """Run its code for an event, which has the name of a hook's method."""

    def logged(self) -> dict[str, float]:
        """Return what it has recorded of training since this was last called."""

    def validating(self) -> AbstractContextManager[dict[str, float]]:
        """Enclose a pass of validation. After it, the dict has what was recorded."""
