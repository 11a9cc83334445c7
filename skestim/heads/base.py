"""What the estimator asks of any head."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator
from torch import Tensor

from skestim.checks import listing
from skestim.heads.losses import is_class
from skestim.inputs.batch import Batch
from skestim.inputs.examples import Examples
from skestim.inputs.nested import Key, Tree, children, describe
from skestim.inputs.parts import Part
from skestim.storage import Stored


@dataclass(frozen=True)
class Survey:
    """The training data that a head is fitted to.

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

    def of_labels(self) -> "Survey":
        """Return the survey that shows the most labels."""
        return self if self.all_labels is None else Survey(self.all_labels, True, self.label_shapes)


class Head(Stored, BaseEstimator, ABC):
    """Base class of the heads. To write one of your own, subclass `SingleHead`."""

    def __sklearn_clone__(self) -> Self:
        if isinstance(vars(self).get("loss"), torch.jit.ScriptFunction):
            raise TypeError(
                "The loss is a scripted function, and TorchScript does not show its arguments. "
                "Pass the plain function, or one that calls the scripted one."
            )
        twin: Self = super().__sklearn_clone__()
        if "loss" in vars(self):  # A fit copies it, together with the hooks that hold it.
            twin.__dict__["loss"] = vars(self)["loss"]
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
    def fit_labels(self, survey: Survey, previous: "Head | None") -> Self:
        """Return a copy fitted to the labels. It keeps what `previous` has learnt about them."""

    @abstractmethod
    def output_heads(self) -> dict[Key, Any]:
        """Return the head of each output. A lone output has the key `None`."""

    @abstractmethod
    def labels_by_output(self, labels: Tree) -> dict[Key, Part]:
        """Give each output its labels, shaped as the head expects them."""

    @abstractmethod
    def pick_outputs(self, output: Any) -> dict[Key, Tensor]:
        """Take each head's tensor from whatever the module returned."""

    @abstractmethod
    def _split(self, output: Any) -> dict[Key, Any]:
        """Do as `pick_outputs` does, but leave a distribution as it is."""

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
            for name in ("classes_", "label_columns_"):
                new, old = (np.ravel(getattr(h, name, [])).tolist() for h in (head, other))
                if any(label in old and old.index(label) != i for i, label in enumerate(new)):
                    raise ValueError(
                        f"The outputs of warm_start_from stand for {listing(old)}, and here "
                        f"they would stand for {listing(new)}. Put them in its order, or start "
                        f"from a state dict without the last layer."
                    )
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
