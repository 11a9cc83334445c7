"""What the estimator asks of any head."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import ClassifierTags, RegressorTags, Tags
from torch import Tensor
from torch.distributions import Distribution

from skestim.heads.losses import OF_MODULE, is_class
from skestim.inputs.batch import Batch
from skestim.inputs.examples import Examples
from skestim.inputs.missing import without_missing
from skestim.inputs.nested import Key, Tree, children, describe
from skestim.inputs.parts import Part
from skestim.integrations.protocols import Task
from skestim.storage import Stored

if TYPE_CHECKING:
    from skestim.heads.single import SingleHead

LabelledOutput = tuple[Tensor, Tensor, Tensor | None]
"""A batch's output, its encoded labels and their weights, if it has any."""

# A step sees the first five only through what the head has made of them.
_NOT_IN_STEPS = {
    *("class_weight", "classes", "heads", "loss", "metrics"),
    *("device_constants", "prepared_loss"),
}


@dataclass(frozen=True)
class DataSample:
    """The training data that a head is fitted to: all of it, or the first rows of a stream.

    Attributes
    ----------
    examples : Examples
    complete : bool
        Whether these are all the training data, and not the first batch of a stream.
    label_shapes : shape, list, dict or None
        As the user declared them.
    all_labels : Examples or None
        For a stream whose labels are known in advance: those, with the features of `examples`.
    """

    examples: Examples
    complete: bool
    label_shapes: Any = None
    all_labels: Examples | None = None

    def of_labels(self) -> "DataSample":
        """Return the sample that shows the most labels."""
        if self.all_labels is None:
            return self
        return DataSample(self.all_labels, True, self.label_shapes)


class Origin(Enum):
    """Where the weights of a new module come from."""

    BUILT = "a class or a factory"
    GIVEN = "an instance, or partly a warm start"
    LOADED = "a warm start"


class ModuleProbe(Protocol):
    """A new module, which a head may try out before training.

    Attributes
    ----------
    origin : Origin
    trained : list of str
        The names of the weights that are not frozen.
    is_plain : bool
        Whether it is a built-in module, and so ends in a linear layer, with nothing frozen.
    ends_in_linear : bool
        Whether it is a library's model that is known to end in a linear layer.
    has_own_step : bool
        Whether the user's ``train_step`` is to train it.
    """

    origin: Origin
    trained: list[str]
    is_plain: bool
    ends_in_linear: bool
    has_own_step: bool

    @property
    def batches(self) -> list[Batch]:
        """Labelled rows from all over the training data."""

    @property
    def weights(self) -> dict[str, Tensor]:
        """The parameters."""

    def returned(self, batch: Batch) -> dict[Key, Tensor | Distribution]:
        """Return what the module returns for each head."""

    def outputs(self, batch: Batch, weights: dict[str, Tensor] | None = None) -> dict[Key, Tensor]:
        """Return each head's tensor, with `weights` in place of some of the module's."""

    def embedding_width(self) -> int | None:
        """Return how many values the module's ``embed`` gives for a row."""


class Head(Stored, BaseEstimator, ABC):
    """What the estimators ask of a task. To write a head of your own, subclass `SingleHead`.

    The methods here are about all outputs together. Those about one are `SingleHead`'s.
    """

    is_supervised = True
    """False if the module learns from its input alone, and makes no predictions."""
    is_raw = False
    """Whether the labels and the module's output are left to the loss, as they are."""
    aligns_labels = True
    """Whether a sequence of labels has one for each step of an input."""
    language_task: Task | None = None
    """The kind of language model, if the labels are its token ids."""

    # A fit copies the loss itself, together with the hooks that hold it. Subclasses add what the
    # estimator's arguments set, for which a user's subclass may have no argument of its own.
    _kept_in_clones: ClassVar[tuple[str, ...]] = ("loss",)

    def __sklearn_clone__(self) -> Self:
        if isinstance(vars(self).get("loss"), torch.jit.ScriptFunction):
            raise TypeError(
                "The loss is a scripted function, and TorchScript does not show its arguments. "
                "Pass the plain function, or one that calls the scripted one."
            )
        twin: Self = super().__sklearn_clone__()
        for name in vars(self).keys() & self._kept_in_clones:
            twin.__dict__[name] = vars(self)[name]
        return twin

    @property
    @abstractmethod
    def estimator_type(self) -> str | None:
        """What scikit-learn should take the estimator for: "classifier" or "regressor"."""

    @property
    @abstractmethod
    def n_outputs_(self) -> Tree:
        """The width of the module's last layer; by output if there are several."""

    @abstractmethod
    def fit_labels(self, sample: DataSample, previous: "Head | None") -> Self:
        """Return a copy fitted to the labels. It keeps what `previous` has learnt about them."""

    @abstractmethod
    def output_heads(self) -> dict[Key, "SingleHead"]:
        """Return the head of each output. A lone output has the key `None`."""

    @abstractmethod
    def labels_by_output(self, labels: Tree) -> dict[Key, Part]:
        """Give each output its labels, shaped as the head expects them."""

    @abstractmethod
    def pick_outputs(self, output: Any) -> dict[Key, Tensor]:
        """Take each head's tensor from whatever the module returned."""

    @abstractmethod
    def split_outputs(self, output: Any) -> dict[Key, Any]:
        """Do as `pick_outputs` does, but leave a distribution as it is."""

    @property
    def has_several_outputs(self) -> bool:
        return None not in self.output_heads()

    @property
    def takes_labels(self) -> bool:
        """Whether training needs y."""
        return True

    @property
    def has_module_loss(self) -> bool:
        """Whether the loss is the one that the module returns."""
        return any(
            isinstance(h.loss, str) and h.loss == OF_MODULE for h in self.output_heads().values()
        )

    def check_labels(self, labels: Tree) -> None:
        """Raise if these are not the kind of labels that it predicts."""
        for key, part in self._parts_by_output(labels).items() or [(None, labels)]:
            self.output_heads()[key]._check_kind(part)

    def mask_missing(self, examples: Examples) -> Examples:
        """Give a target that is missing, among several of a row, a weight of zero."""
        if examples.labels is None or self.has_module_loss:
            return examples
        heads, labels = self.output_heads(), self._parts_by_output(examples.labels)
        if sum(part.row_size for part in labels.values()) < 2:
            return examples
        return without_missing(examples, labels, {k: h._any_label() for k, h in heads.items()})

    def _parts_by_output(self, labels: Tree) -> dict[Key, Part]:
        """Give each output its labels, which are not yet shaped."""
        return {None: labels} if isinstance(labels, Part) else {}

    def strata_of(self, labels: Tree) -> np.ndarray | None:
        """Number the group of each row, if a validation split is to keep the groups' shares."""
        return None

    def set_tags(self, tags: Tags) -> None:
        """Tell scikit-learn what kind of estimator this head makes, and which y it takes."""
        tags.estimator_type = self.estimator_type
        tags.target_tags.required = tags.target_tags.multi_output = True
        tags.target_tags.single_output = not self.has_several_outputs
        if self.estimator_type == "classifier":
            tags.classifier_tags = ClassifierTags()
        elif self.estimator_type == "regressor":
            tags.regressor_tags = RegressorTags()

    def suit_module(self, probe: ModuleProbe) -> None:
        """Learn what depends on a new module, with the weights that it starts from."""
        for key, head in self.output_heads().items():
            head._suit_output(probe, key)
            if head.embeds:
                head.n_embedded_ = probe.embedding_width()

    def suits(self, probe: ModuleProbe) -> bool:
        """Tell whether what the module returns without its labels is a prediction of them."""
        return all(head._suits(probe, key) for key, head in self.output_heads().items())

    def hand_over_scaling(self, *, with_offset: bool) -> tuple[np.ndarray, np.ndarray] | None:
        """Stop scaling the output, if its last layer can do that. Return the offset and scale."""
        return None

    def take_back_scaling(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Undo `hand_over_scaling`, and return what that has returned."""
        return None

    def finish_fit(self, rows_of: Callable[[Key], Generator[LabelledOutput, None, None]]) -> None:
        """Call each output's `SingleHead.finish`. `rows_of` begins a pass over the fit's rows."""
        for key, head in self.output_heads().items():
            with closing(rows_of(key)) as batches:
                head.finish(batches)
            head.device_constants.clear()

    def step_settings(self) -> list[object]:
        """Describe what a step depends on. Of a `constant`, which is an input, only the shape."""
        constants = {name for name, *_ in getattr(self, "device_constants", ())}
        return [type(self).__qualname__] + [
            (name, np.shape(value) if name in constants or isinstance(value, np.ndarray) else value)
            for name, value in sorted(vars(self).items())
            if name not in _NOT_IN_STEPS and not name.startswith("_")
        ]

    def join_outputs(self, by_output: dict[Key, Any]) -> Tree:
        """Give results the structure of the labels."""
        return by_output[None]

    def loss_weight_of(self, key: Key) -> float:
        return 1.0

    @property
    def has_joint_loss(self) -> bool:
        """Whether one loss covers several outputs, so that they have none of their own."""
        return False

    def targets_of(self, batch: Batch, dtype: torch.dtype) -> Tree:
        """Return a batch's labels as the user's code gets them, in the structure of y."""
        heads, labels, weights = self.output_heads().items(), batch.labels, batch.weights
        return self.join_outputs(
            {k: head._plain(labels[k], dtype, weights.get(k)) for k, head in heads}
        )

    def with_targets(self, batch: Batch, targets: Tree) -> Batch:
        """Undo `targets_of`, for labels that the user's code may have changed."""
        heads, given = self.output_heads(), children(targets)
        if given.keys() != heads.keys() or not all(isinstance(x, Tensor) for x in given.values()):
            raise ValueError(
                f"Labels must be tensors in the structure of y, which is "
                f"{describe(self.join_outputs(heads))}, and these are {type(targets).__name__}. "
                f"To mix the classes of rows, give a probability for each class."
            )
        labels = {key: h._from_plain(given[key], batch.labels[key]) for key, h in heads.items()}
        # On a device with no float64 they are scaled now, and metrics take them as they were.
        for_metrics = {
            key: given[key] if head.estimator_type == "regressor" else labels[key]
            for key, head in heads.items()
        }
        return batch._replace(labels=labels, host_copy=(for_metrics, batch.weights))

    @abstractmethod
    def covering(self, labels: Tree) -> Self:
        """Return a head that can evaluate `labels`, with classes that training did not see."""

    def follow_donor(self, donor: "Head") -> None:
        """For a warm start from `donor`, check the order of outputs and copy its target scaling."""
        for key, head in self.output_heads().items():
            other = donor.output_heads().get(key)
            if (
                other is None
                or type(other) is not type(head)
                or other.n_outputs_ != head.n_outputs_
            ):
                continue
            head._check_order(other)
            head._take_units_of(other)

    def scalings(self) -> dict[str, str]:
        """Return, by the text of each output's key, what ``scale_target="auto"`` has chosen."""
        names = {str(key): head._scaling_name() for key, head in self.output_heads().items()}
        return {key: name for key, name in names.items() if name is not None}

    def use_scalings(self, names: Mapping[str, str]) -> None:
        """Take a checkpoint's `scalings`. An output that they lack gets its loss's usual one."""
        for key, head in self.output_heads().items():
            if head._scaling_name() is not None:
                head._use_scaling(names.get(str(key)))

    def encode_parts(self, labels: Tree) -> dict[Key, Part]:
        """Check the labels, and turn them into numbers."""
        heads = self.output_heads()
        return {k: heads[k]._numbers(part) for k, part in self.labels_by_output(labels).items()}

    def ready_target(self, labels: Tensor) -> Tensor | None:
        """Do as `encode_parts` does, but faster, if a lone output's labels need no change."""
        return None

    def narrow_labels(self, labels: dict[Key, Part]) -> dict[Key, Part]:
        """Prepare encoded labels for the loss on a device that has no float64."""
        return {key: self.output_heads()[key]._in_float32(part) for key, part in labels.items()}


def losses_in(value: Any) -> list[Any]:
    """Return the loss functions and objects in a `loss` or `head` argument."""
    if isinstance(value, Head):
        value = [vars(head).get("loss") for head in value.output_heads().values()]
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [loss for item in items for loss in losses_in(item)]
    return [value] if callable(value) and not is_class(value) else []


def checked_head(head: Any) -> Head:
    """Return the `head` argument, which must be a head and not, say, its class."""
    if not isinstance(head, Head):
        raise TypeError(f"head must be an object such as heads.Regression(), got {head!r}.")
    return head
