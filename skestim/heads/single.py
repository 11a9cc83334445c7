"""What the heads of one output have in common."""

import copy
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import clone
from torch import Tensor, nn
from torch.distributions import Distribution

from skestim.checks import listing
from skestim.heads.base import DataSample, Head, LabelledOutput, ModuleProbe
from skestim.heads.losses import Loss, check_per_row
from skestim.heads.outputs import check_logits, first_output, mean_of
from skestim.inputs.labels import shapes_by_label, value_weights, weights_by_output
from skestim.inputs.nested import Key, Tree, describe, leaves, map_leaves
from skestim.inputs.parts import RAGGED_FROM_THE_START, Dense, Part, Ragged, Sparse
from skestim.inputs.reading import check_finite, check_numeric
from skestim.metrics import Metric
from skestim.metrics import get as get_metric
from skestim.metrics.probabilities import Perplexity, PerplexityOfLoss
from skestim.metrics.values import Coded, Values, read, spread_over, tensor_of
from skestim.objects.user_code import is_ours
from skestim.runtime.accelerator import widest_float
from skestim.tensors import to_numpy

if TYPE_CHECKING:
    default = property
else:

    class default(cached_property):
        """A property that is computed each time, unless a head has set the attribute itself."""

        def __get__(self, head, owner=None):
            return self if head is None else self.func(head)


class LabelSizeError(ValueError):
    """A label and the output for it differ in size."""


class SingleHead(Head):
    """Base class of the heads of one output. Subclass it to write a head of your own.

    A *label* is what the user gave, a *target* is a batch of labels as a tensor, and a *response*
    is what ``predict``, ``predict_proba`` or ``decision_function`` makes of the module's output.

    A subclass must define `row_losses`. It may override `learn_labels`, `encode_labels`, `decode`,
    `response`, `strata`, `baseline`, `residuals` and `finish`, whose defaults suit a regressor.
    Like a scikit-learn estimator, it keeps each argument of ``__init__`` under the argument's name,
    and what it learns in attributes that end in an underscore.

    Attributes
    ----------
    estimator_type : {"regressor", "classifier"}
        What scikit-learn is to take the estimator for.
    default_metric : str or Metric
        What ``score`` returns.
    response_methods : list of str
        The methods that `response` answers.
    keeps_order : bool
        Whether a greater output always gives a greater prediction, as ``monotonic_cst`` needs.
    keeps_sign : bool
        Whether intervals end at zero if no encoded label is negative. By default they do, unless
        the head has its own `residuals`, as one for angles has.
    n_outputs_ : int
        The width of the module's last layer. By default, the number of values in a label.
    label_shape_ : tuple
        The shape of one row's label, with `None` for a length that varies.
    per_step_ : bool
        Whether the label's first axis runs along the steps of a sequence.
    predicts_labels_ : bool
        False if the output is something else, such as a mixture's parameters. The loss is then
        the only default metric.
    loss_ : torch.nn.Module or None
        The trained copy of a loss that has parameters.
    """

    predicts_labels_ = True
    loss_: nn.Module | None = None
    _loss_arguments: Mapping[str, Any] = MappingProxyType({})  # Besides output and target.
    _unsaved: ClassVar[tuple[str, ...]] = ("prepared_loss", "device_constants", "_given_classes")
    adds_weights = False  # Whether `weights_in_loss` makes weights where there were none.
    _divides_by_step = False  # Whether a step's own `total_weight` counts, and not the average.
    loss: Any = None
    metrics: Any = None
    _named_losses: ClassVar[Mapping[str, Callable[..., Tensor]]] = {}
    estimator_type = "regressor"
    response_methods: ClassVar[list[str]] = ["predict"]
    default_metric: Any = "r2"
    keeps_order = False
    has_class_logits = False  # Whether a softmax makes probabilities of the output.
    scores_with_labels = False  # Whether metrics take the output of the pass that has the labels.
    embeds = False  # Whether it is the head of a `TorchTransformer`.
    n_embedded_: int | None = None  # How many values the module's `embed` then gives for a row.
    output_names: tuple[str | None, ...] = ()  # As in the module's `Traits`.
    columns_: np.ndarray | None = None  # The output of each class, if they are in another order.
    _given_classes: Any = None  # The argument `classes` of a fit.
    _kept_in_clones: ClassVar[tuple[str, ...]] = (
        *Head._kept_in_clones,
        "_given_classes",
        "output_names",
        "embeds",
    )

    @default
    def n_outputs_(self) -> int:
        return math.prod(size or 1 for size in self.label_shape_[self.per_step_ :])

    @default
    def keeps_sign(self) -> bool:
        return not self._overrides("residuals")

    @property
    def flatness(self) -> float:
        """The curvature of cross-entropy over that of this loss, roughly."""
        return self.n_outputs_ / 4

    def learn_labels(self, y: np.ndarray, sample_weight: np.ndarray) -> None:
        """Learn what depends on the training labels, such as their classes. By default, nothing.

        It is called on a copy of the head, once for each model. For a stream, it gets one batch.

        Parameters
        ----------
        y : ndarray
            The labels, row after row. Those of sequences lie end to end.
        sample_weight : ndarray
            A weight for each value of `y`. It is zero for rows that no member trains on. The
            `classes` that are given to ``fit`` come as further rows of weight zero.
        """

    def encode_labels(self, y: np.ndarray) -> np.ndarray:
        """Return labels as the numbers that become targets, in the same shape.

        By default, they must be numbers already.
        """
        return y

    @abstractmethod
    def row_losses(self, output: Tensor, target: Tensor) -> Tensor:
        """Return the loss of each row, or of each value within a row, without taking the mean.

        The target has the shape and the dtype of the encoded labels. So that the step can be
        replayed, read no values here, as ``item()`` does, and take learnt arrays from `constant`.
        """

    def response(self, output: Tensor, method: str) -> Tensor:
        """Return what `method` predicts, as numbers. By default, the output shaped as labels."""
        return self._like_label(output)

    def decode(self, predictions: np.ndarray) -> np.ndarray:
        """Undo `encode_labels` for the result of ``predict``."""
        return predictions

    def strata(self, y: np.ndarray) -> np.ndarray | None:
        """Return a group for each row, of which a validation split is to keep the shares.

        It gets the labels as they were given, before `learn_labels`. By default, a classifier with
        one label for each row has its classes, and any other head has `None`.
        """
        is_soft = y.dtype.kind == "f" and (y != y.round()).any()
        return y.ravel() if self.picks_one_class and y.size == len(y) and not is_soft else None

    def baseline(self, y: np.ndarray, sample_weight: np.ndarray) -> np.ndarray:
        """Return the ``n_outputs_`` outputs that are best if nothing is known of a row.

        A recipe may start its module from them. `y` is a matrix of encoded labels, with a weight
        for each row. By default, they are zeros.
        """
        return np.zeros(self.n_outputs_)

    def residuals(self, y: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        """Return how far each encoded label lies from the `response` of "predict".

        ``predict_interval`` reaches that far to both sides of a prediction for the share of rows
        that is asked for, and then calls `decode`. By default, it is their difference.
        """
        return np.asarray(y - predictions)

    def finish(self, batches: Iterator[LabelledOutput]) -> None:
        """Learn from the trained module, as ``fit`` ends. By default, nothing.

        Parameters
        ----------
        batches : iterator of (output, target, weights)
            All the rows of the fit, those held out too. `weights` may be `None`. The module is
            run only as far as this is read.
        """

    def constant(self, name: str, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Return the attribute `name` as a tensor on the device of `like`, and in its dtype.

        It is sent to a device only once, and each fit of a batched search keeps its own.
        """
        key = (name, like.device, dtype or like.dtype)
        if key not in self.device_constants or torch.compiler.is_exporting():
            self.device_constants[key] = torch.tensor(
                getattr(self, name), device=key[1], dtype=key[2]
            )
        return self.device_constants[key]

    # What the rest of skestim asks. The answers follow from the methods above.

    @property
    def picks_one_class(self) -> bool:
        """Whether the last axis of ``predict_proba`` holds classes that exclude each other."""
        return self.estimator_type == "classifier"

    @property
    def has_one_class_per_row(self) -> bool:
        return self.picks_one_class and not self.label_shape_

    @property
    def decodes(self) -> bool:
        """Whether a user's `decode` changes what `response` gives."""
        return self._overrides("decode")

    @property
    def weighs_classes(self) -> bool:
        return getattr(self, "class_weight_", None) is not None

    @property
    def scales_targets(self) -> bool:
        return False

    @property
    def has_long_tail(self) -> bool:
        """Whether a few labels are expected to be many times as large as the rest."""
        return False

    @property
    def has_conformal_scores(self) -> bool:
        """Whether each row's prediction can be compared with its label, for intervals or sets."""
        if not self.predicts_labels_ or self.is_ragged:
            return False
        if self.estimator_type == "classifier":
            return self.has_one_class_per_row and "predict_proba" in self.response_methods
        return "predict" in self.response_methods

    @property
    def response_names(self) -> list[Any] | None:
        """What the entries along the last axis of `expectation` stand for, if not for targets."""
        classes = getattr(self, "classes_", None) if self.picks_one_class else None
        return None if classes is None else list(np.asarray(classes).tolist())

    def expectation(self, output: Tensor) -> Tensor:
        """Return the probabilities, or else the predicted numbers."""
        has_probabilities = "predict_proba" in self.response_methods
        return self.response(output, "predict_proba" if has_probabilities else "predict")

    def point_estimate(self, output: Tensor) -> np.ndarray:
        """Return the probabilities, or else one number for each value of a label."""
        return to_numpy(self.expectation(output))

    def strata_of(self, labels: Tree) -> np.ndarray | None:
        strata = self.strata(to_numpy(labels.values)) if isinstance(labels, Dense) else None
        if strata is None:
            return None
        if np.shape(strata) != (len(labels),):
            raise ValueError(
                f"{type(self).__name__}.strata must return one value for each of the "
                f"{len(labels)} rows, and has returned shape {np.shape(strata)}."
            )
        return np.asarray(pd.factorize(np.asarray(strata), sort=True, use_na_sentinel=False)[0])

    def limit_growth(self, y: np.ndarray) -> None:
        """Take note that the module carries trends on beyond these encoded labels."""

    def _suit_output(self, probe: ModuleProbe, key: Key) -> None:
        """Learn what depends on the module's output of this key."""

    def _check_kind(self, labels: Tree) -> None:
        """Raise if no labels of this kind can be encoded."""
        self._numbers(_lone_part(labels))

    def _suits(self, probe: ModuleProbe, key: Key) -> bool:
        """Tell whether what the module returns without its labels is a prediction of them."""
        try:
            batch = probe.batches[0]
            trained = {
                name: probe.weights[name].detach().requires_grad_() for name in probe.trained
            }
            returned = probe.outputs(batch, trained)[key]
            arguments = returned.detach(), batch.labels[key], batch.weights.get(key)
            output, target, weights = map_leaves(Tensor.cpu, arguments)
            true, pred, _ = self.metric_arguments(output, target, weights, "predict")
        except Exception:  # If the fault is another, the first step meets it too.
            return False
        if self.estimator_type == "classifier":
            check_logits(returned, self._output_name)
        return tensor_of(true).shape == tensor_of(pred).shape

    def named_outputs(self) -> tuple[list[str] | None, str]:
        """Return the name of each output, if they have any, and what kind of thing they are."""
        return None, "other"

    def _any_label(self) -> object:
        """Return a label that it can encode, if it has been fitted."""
        return None

    def _scored(self, output: Tensor, target: Tensor) -> Tensor:
        """Return as much of an output as `metric_arguments` needs."""
        return output

    def _spread(self, loss: Tensor, target: Tensor, weights: Tensor | None) -> Tensor:
        """Return a loss that is one number, or that number for each label that it is a mean of."""
        return loss

    def _check_order(self, donor: Self) -> None:
        """Raise if the outputs stand for the same things as those of `donor`, in another order."""
        for name in ("classes_", "label_columns_"):
            new, old = (np.ravel(getattr(head, name, [])).tolist() for head in (self, donor))
            if any(label in old and old.index(label) != i for i, label in enumerate(new)):
                raise ValueError(
                    f"The outputs of warm_start_from stand for {listing(old)}, and here they would "
                    f"stand for {listing(new)}. Put them in its order, or start from a state dict "
                    f"without the last layer."
                )

    def _learn(self, labels: Part, weights: np.ndarray, complete: bool, previous: Any) -> None:
        """Check the head's arguments against the labels, and learn what the loss needs of them."""

    def _overrides(self, method: str) -> bool:
        """Tell whether a method is a user's, and not the default or a built-in head's."""
        return not is_ours(getattr(type(self), method))

    def _take_classes(self, classes: Any) -> None:
        """Take the argument of this name of a fit."""
        self._given_classes = classes

    def _numbers(self, labels: Part) -> Part:
        """Check the labels' values, and turn them into numbers."""
        labels = labels.with_values(np.asarray(self.encode_labels(labels.values)))
        check_numeric(labels, self._remedy_for_text)
        check_finite(labels, "Drop those rows.")
        return labels

    @property
    def _remedy_for_text(self) -> str:
        return f"Turn them into numbers in {type(self).__name__}.encode_labels."

    def _in_float32(self, labels: Part) -> Part:
        """Cast float64 labels to float32, for a device that has no float64."""
        is_wide = labels.values.dtype.kind == "f" and labels.values.itemsize > 4
        return labels.with_values(labels.values.astype(np.float32)) if is_wide else labels

    def _losses(self, output: Tensor, target: Tensor) -> Tensor:
        """Call `row_losses` with the target as the loss is to see it."""
        losses = self.row_losses(output, self._scaled(target, output))
        if self._overrides("row_losses"):
            check_per_row(losses, output, target)
        return losses

    def _with_loss_arguments(self, arguments: Mapping[str, Any]) -> Self:
        """Return a twin for one batch, whose loss gets these arguments too."""
        twin = copy.copy(self)
        twin.prepared_loss, twin.device_constants, twin._loss_arguments = (
            self.prepared_loss,
            self.device_constants,
            arguments,
        )
        return twin

    def _scaled(self, target: Tensor, output: Tensor) -> Tensor:
        return target

    def _plain(self, target: Tensor, dtype: torch.dtype, weights: Tensor | None = None) -> Tensor:
        """Return a target as a plain torch loop would have it. `dtype` is the module's."""
        return target.to(dtype) if target.is_floating_point() else target

    def _from_plain(self, target: Tensor, original: Tensor) -> Tensor:
        """Undo `_plain`, for a target that the user's code has made of `original`."""
        return target

    def _scalar_loss(self, output: Tensor, target: Tensor, mask: Tensor | None) -> Tensor:
        """Call a loss whose one number cannot be masked afterwards, with the padding marked."""
        return self._losses(output, target)

    def _check_unweighted(self, weights: Tensor | None) -> None:
        """Refuse weights, for a loss that has returned a single number."""
        if self.weighs_classes:
            cause = "class_weight cannot apply"
        elif weights is not None and weights.dtype != torch.bool:
            cause = "sample_weight cannot apply, nor can missing targets be left out"
        elif weights is not None and not hasattr(self, "padding_"):
            cause = "the padding of labels that differ in length cannot be left out"
        else:
            return
        remedy = 'Return a loss per row: drop the final mean() or sum(), or set reduction="none".'
        if self.language_task is not None:
            remedy = "A language model takes no weights, so repeat or drop rows instead."
        raise ValueError(f"The loss is a single number for the whole batch, so {cause}. {remedy}")

    def _masked(self, output: Tensor, weights: Tensor) -> Tensor:
        """Replace logits of minus infinity at steps of no weight, since 0 times NaN is NaN."""
        if self.estimator_type != "classifier" or weights.ndim < 2:
            return output
        unused = self._along_output(weights, output) == 0
        sizes = zip(unused.shape, output.shape, strict=False)
        if unused.ndim > output.ndim or any(size not in (1, n) for size, n in sizes):
            return output  # The loss says what is wrong with its shape.
        return output.masked_fill(unused & output.isneginf(), 0)

    def _along_output(self, weights: Tensor, output: Tensor) -> Tensor:
        """Give weights by step the axes of the output."""
        return weights.reshape(weights.shape + (1,) * (output.ndim - weights.ndim))

    def _scaling_name(self) -> str | None:
        """Name the scaling of targets, if it was left to be chosen for this new model."""
        return None

    def _use_scaling(self, name: str | None) -> None:
        """Scale the targets in the way of this name, or else as is usual for the loss."""

    def _take_units_of(self, donor: Self) -> None:
        """Make the output mean what that of `donor` means, for a warm start from its weights."""

    def _mean_loss(self, output: Tensor, target: Tensor) -> Tensor:
        return self._losses(output, target).mean()

    def weights_in_loss(self, target: Tensor, weights: Tensor | None) -> Tensor | None:
        """Return the weights of a batch in the loss: the rows', with the head's own."""
        return weights

    def total_weight(self, target: Tensor, weights: Tensor) -> Tensor:
        """Return what the weighted sum of the losses is divided by, to give their mean."""
        return weights.sum(dtype=widest_float(weights.device))

    def _inspect(self, output: Tensor, target: Tensor) -> None:
        """Check the module's first output, before any training step."""
        self.prepared_loss.warn_of_surprises()
        takes_any_output = (
            self.declared_shape_ is not None or "output" not in self.prepared_loss.takes
        )
        if self.prepared_loss.is_users_own and takes_any_output:
            try:
                true, pred, _ = self.metric_arguments(output.detach(), target, None, "predict")
                self.predicts_labels_ = tensor_of(true).shape == tensor_of(pred).shape
            except ValueError:
                self.predicts_labels_ = False
        if self.estimator_type == "classifier":
            check_logits(output, self._output_name)

    def make_metric(self, metric: Any) -> Metric:
        """Return the metric that a name, a function or a scorer stands for with this head."""
        made = get_metric(metric)
        # Only the module knows which token each of its outputs predicts.
        if type(made) is Perplexity and self.has_module_loss:
            return PerplexityOfLoss(made.name)
        return made

    def covering(self, labels: Tree) -> Self:
        return self

    def metric_arguments(
        self, output: Tensor, target: Tensor, weights: Tensor | None, method: str
    ) -> tuple[Values, Values, Tensor | None]:
        """Return the arguments of `Metric.update`, with each step of a sequence as a row."""
        response = self.response(output, method)
        if self.per_step_ and weights is None:
            weights = torch.ones(len(target), dtype=torch.bool, device=target.device)
        if weights is not None and (self.per_step_ or weights.ndim > 1):
            target, response, weights = self._by_weighted_unit(target, response, weights)
        true, pred = self._in_label_units(target, response, method)
        return true, pred, None if weights is None or weights.dtype == torch.bool else weights

    def _in_label_units(
        self, target: Tensor, response: Tensor, method: str
    ) -> tuple[Values, Values]:
        """Return labels as the user has given them, and predictions as the user gets them."""

        def decoded(values: Tensor) -> Values:
            return read(self.decode(to_numpy(values)), "y", values.device)

        if method != "predict":
            names = self.response_names if self.has_one_class_per_row else None
            return target if names is None else Coded(target.long(), names, True), response
        true = decoded(target) if self._overrides("encode_labels") else target
        return true, decoded(response) if self.decodes else response

    def _by_weighted_unit(
        self, target: Tensor, response: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Turn steps into rows, or weights within a row into a shape that the metrics accept."""
        if not self.per_step_:
            within = weights.flatten(1)
            if self.estimator_type == "classifier":
                # Metrics weigh a row's labels alike, and leave out those of no weight.
                counts = within > 0
                means = within.sum(dim=1) / counts.sum(dim=1).clamp(min=1)
                within = counts * means[:, None]
            if (within == within[:, :1]).all():
                return target, response, within.mean(dim=1)
            weights = within.reshape(weights.shape)
            return target, response, spread_over(weights, target.shape)
        weights = spread_over(weights, target.shape[: max(weights.ndim, 2)])
        kept = weights > 0
        return target[kept], response[kept], weights[kept]

    def fit_labels(self, sample: DataSample, previous: Head | None, key: Key = None) -> Self:
        head: Self = clone(self)
        if previous is not None:
            head._go_on_from(previous)
        head.key_ = key
        examples = sample.examples
        labels = head._own_labels(examples.labels)
        head.label_name_ = labels.column_name(0) if len(labels.columns or ()) == 1 else labels.name
        head.declared_shape_ = shapes_by_label(sample.label_shapes, [None]).get(None)
        if previous is None:
            head._learn_layout(labels, examples.features)
        labels = head._shaped(labels)
        weights = weights_by_output(examples.weights, {None: labels}).get(None)
        if isinstance(labels, Sparse):
            by_value = np.ones(0)
        else:
            by_value = value_weights(labels, weights, examples.rows)
        if previous is None:
            head.learn_labels(*head._with_given_classes(labels.values, by_value))
        head._learn(labels, by_value, sample.complete, previous)
        head._keep_loss(previous)
        return head

    def _own_labels(self, labels: Tree) -> Part:
        return _lone_part(labels)

    def _go_on_from(self, previous: Head) -> None:
        """Take over what the head of an earlier fit has learnt, but for its loss."""
        if type(previous) is not type(self):
            raise ValueError(
                f"The model was trained with a {type(previous).__name__} head, and cannot go on "
                f"with a {type(self).__name__} head. Fit it afresh."
            )
        for name, value in vars(previous).items():
            if name.endswith("_") and name != "loss_":
                self.__dict__[name] = value

    def _with_given_classes(
        self, y: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        if self._given_classes is None or y.ndim > 1:
            return y, weights
        classes = np.asarray(self._given_classes)
        return np.append(y, classes), np.append(weights, np.zeros(len(classes)))

    def _keep_loss(self, previous: Any) -> None:
        """Keep a loss that learns, with the weights that one of its kind has in `previous`."""
        if not self.prepared_loss.learns:
            return
        loss, before = self.prepared_loss.fn, previous and previous.loss_
        if type(before) is type(loss):
            learnt = dict(before.named_parameters()) | dict(before.named_buffers())
            shapes = {name: value.shape for name, value in loss.state_dict().items()}
            kept = {
                name: value for name, value in learnt.items() if shapes.get(name) == value.shape
            }
            loss.to(next(iter(learnt.values())).dtype).load_state_dict(kept, strict=False)
        self.loss_ = loss

    def _learn_layout(self, labels: Part, features: Tree) -> None:
        shape = labels.shape
        if self.declared_shape_ is not None:
            shape = (None,) * isinstance(labels, Ragged) + self.declared_shape_
        self.label_shape_ = shape
        steps = {part.shape[0] for part in leaves(features) if len(part.shape) == 2}
        runs_along = self.declared_shape_ is None and bool(shape) and shape[0] in steps - {1}
        self.per_step_ = isinstance(labels, Ragged) or runs_along
        self.label_columns_ = labels.columns

    def _shaped(self, labels: Part) -> Part:
        """Bring labels to the layout of the first ones, or to the declared one."""
        if isinstance(labels, Sparse):
            labels = Dense(labels.name, labels.matrix.toarray())
        labels = labels.with_values(to_numpy(labels.values))
        if isinstance(labels, Dense) and len(self.label_columns_ or ()) > 1:
            labels = labels.with_columns(self.label_columns_)
        if self.is_ragged and isinstance(labels, Dense) and labels.shape:
            labels = labels.as_ragged()
        if self.is_ragged != isinstance(labels, Ragged):
            raise ValueError(
                f"{labels.name} has shape {labels.shape} per row, but the model was built for "
                f"labels of shape {self.label_shape_}. {RAGGED_FROM_THE_START}"
            )
        shape = self.label_shape_[self.is_ragged :]
        if labels.row_size == self.label_size:
            return labels.with_values(labels.values.reshape(len(labels.values), *shape))
        if self.declared_shape_ is not None:
            raise ValueError(
                f"{labels.name} has {labels.row_size} values per row, but label_shapes gives it "
                f"the shape {self.declared_shape_}, which has {self.label_size}."
            )
        return labels

    @property
    def is_ragged(self) -> bool:
        return self.label_shape_[:1] == (None,)

    @property
    def label_size(self) -> int:
        return math.prod(size for size in self.label_shape_ if size is not None)

    @property
    def _output_name(self) -> str:
        return "the module's output" + ("" if self.key_ is None else f" {self.key_!r}")

    def output_heads(self) -> dict[Key, "SingleHead"]:
        return {None: self}

    def labels_by_output(self, labels: Tree) -> dict[Key, Part]:
        return {None: self._shaped(_lone_part(labels))}

    def pick_outputs(self, output: Any) -> dict[Key, Tensor]:
        if type(output) is not Tensor:
            output = self._tensor_of(self.split_outputs(output)[None])
        if self.columns_ is not None and output.ndim:
            output = output.index_select(-1, self.constant("columns_", output, torch.int64))
        return {None: output}

    def split_outputs(self, output: Any) -> dict[Key, Any]:
        return {None: first_output(output, self.prepared_loss.takes)}

    def _tensor_of(self, output: Any) -> Tensor:
        """Return what predictions are made from: a distribution's mean, or its logits."""
        if not isinstance(output, Distribution):
            return output  # type: ignore[no-any-return]
        if self.estimator_type != "classifier":
            return mean_of(output)
        output = getattr(output, "base_dist", output)
        if not hasattr(output, "logits"):
            raise ValueError(
                f"{self._output_name.capitalize()} is a {type(output).__name__}, and a classifier "
                f"takes a Categorical or a Bernoulli."
            )
        return output.logits  # type: ignore[no-any-return]

    def _like_output(self, target: Tensor, output: Tensor) -> Tensor:
        """Reshape a target to the output, which must have as many values."""
        if target.shape == output.shape:
            return target
        if target.numel() != output.numel() or target.shape[:1] != output.shape[:1]:
            remedy = "Make the module return n_outputs values for each row"
            if self.prepared_loss.is_users_own:
                remedy += ", or declare the label's own shape with label_shapes"
            elif self.per_step_ and not self.is_ragged:
                remedy += ". y is as long as the sequences of X, so n_outputs counts one step; if "
                remedy += "it is one label of many values, say so with label_shapes"
            elif self.estimator_type == "classifier":
                remedy += ". If y has a class for each step, set loss=heads.Classification()"
            raise self._size_error(output, target, remedy)
        axes = [[size for size in tensor.shape[1:] if size > 1] for tensor in (target, output)]
        if axes[0] != axes[1] and sorted(axes[0]) == sorted(axes[1]):
            raise self._size_error(output, target, "Their axes are in different orders")
        return target.reshape(output.shape)

    def _valuewise_losses(self, output: Tensor, target: Tensor) -> Tensor:
        """Apply a loss that compares each value of the output with one of the target."""
        if self.prepared_loss.is_users_own and self.declared_shape_ is not None:
            return self.prepared_loss(output, target, self._loss_arguments)
        losses = self.prepared_loss(
            output, self._like_output(target, output), self._loss_arguments, target
        )
        return losses.reshape(target.shape) if losses.shape == output.shape else losses

    def _size_error(self, output: Tensor, target: Tensor, remedy: str) -> LabelSizeError:
        return LabelSizeError(
            f"The label in {self.label_name_} has size {math.prod(target.shape[1:])} per row, and "
            f"{self._output_name} has size {math.prod(output.shape[1:])} (shapes "
            f"{tuple(target.shape)} and {tuple(output.shape)} in this batch). {remedy}."
        )

    def _like_label(self, output: Tensor) -> Tensor:
        """Reshape an output to the labels, where their sizes allow it."""
        if not self.is_ragged and math.prod(output.shape[1:]) == self.label_size:
            return output.reshape(output.shape[0], *self.label_shape_)  # type: ignore[arg-type]
        extra_axis = output.ndim == len(self.label_shape_) + 2
        return output.squeeze(-1) if extra_axis else output

    @cached_property
    def prepared_loss(self) -> Loss:
        """The `loss` argument, ready to be called."""
        if self.loss_ is not None:
            learnt = Loss(self.loss_, self._named_losses, is_copy=True)
            if learnt.reduction == "none":  # The fit has turned it off.
                learnt.reduction = getattr(self.loss, "reduction", "none")
            return learnt
        return Loss(self.loss, self._named_losses)

    @cached_property
    def device_constants(self) -> dict[Any, Tensor]:
        """The tensors that `constant` has made, by name, device and dtype."""
        return {}


def _lone_part(labels: Tree) -> Part:
    if labels is None:
        raise ValueError("Training needs labels, and the input has none.")
    if not isinstance(labels, Part):
        raise ValueError(
            f"y is {describe(labels)}, but there is one head. For several outputs use "
            f"heads.Multi, or give TorchClassifier or TorchRegressor a dict of labels."
        )
    return labels
