"""One class for each row, or for each step of a sequence."""

import copy
from contextlib import suppress
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from sklearn.utils import Tags
from torch import Tensor
from torch.nn import functional as F

from skestim.checks import MAX_CLASSES, check_count, listing
from skestim.heads.base import ModuleProbe
from skestim.heads.losses import ON_ONE_LOGIT, ON_PROBABILITIES, finite_log_odds
from skestim.heads.output_names import matched_outputs
from skestim.heads.single import SingleHead
from skestim.inputs.batch import Batch
from skestim.inputs.nested import Key, Tree, leaves, map_leaves
from skestim.inputs.parts import Dense, Part, Ragged
from skestim.integrations.protocols import IGNORED_LABEL
from skestim.metrics.values import Coded, Values, spread_over
from skestim.runtime.accelerator import widest_float
from skestim.tensors import to_numpy


def distinct_labels(values: np.ndarray, name: str) -> np.ndarray:
    """Return the sorted classes, after checking that the values are class labels."""
    labels = np.asarray(pd.unique(values.ravel()) if values.dtype == object else np.unique(values))
    if pd.isna(labels).any():
        raise ValueError(f"Found NaN or missing labels in {name}. Drop those rows.")
    if labels.dtype.kind == "f":
        if np.isinf(labels).any():
            raise ValueError(f"Found infinity in {name}. Drop those rows.")
        if (labels != labels.round()).any():
            raise ValueError(
                f"Unknown label type: continuous. {name} has values such as "
                f"{labels[labels != labels.round()][0]}; use a regressor to predict numbers."
            )
    check_class_count(len(labels), name)
    try:
        return np.sort(labels)
    except TypeError:
        raise ValueError(
            f"Unknown label type: {name} mixes types, as in {listing(labels)}."
        ) from None


def are_shares(labels: Part) -> bool:
    """Tell whether the labels are soft: each row has a probability of each class."""
    if not isinstance(labels, Dense) or len(labels.shape) != 1 or labels.row_size < 2:
        return False
    values = to_numpy(labels.values)
    if values.dtype.kind != "f" or not ((values > 0) & (values < 1)).any():
        return False
    return bool((values >= 0).all() and np.allclose(values.sum(axis=1), 1, atol=0.02))


def check_class_count(count: int, name: str) -> None:
    """Refuse more classes than any real task has."""
    if count > MAX_CLASSES:
        raise ValueError(
            f"{name} makes {count:,} classes, and the limit is {MAX_CLASSES:,}. To predict "
            f"amounts, use a regressor."
        )


def class_numbers(values: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return each value's position among `classes`, or -1."""
    if values.dtype.kind in "biuf" and classes.dtype.kind in "biuf":
        order = np.argsort(classes)
        numbers = order[np.searchsorted(classes, values, sorter=order).clip(max=len(classes) - 1)]
        return np.where(classes[numbers] == values, numbers, -1)
    dtype = object if classes.dtype.kind in "OU" else None  # pandas' strings must be Unicode.
    numbers = pd.Index(classes, dtype).get_indexer(pd.Index(values.ravel(), dtype))
    return np.asarray(numbers, np.int64).reshape(values.shape)


def class_weights(
    class_weight: Any, classes: np.ndarray, numbers: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return a weight for each class, from a dict or from "balanced"."""
    if isinstance(class_weight, str) and class_weight == "balanced":
        totals = np.bincount(numbers.ravel(), weights.ravel(), len(classes))
        present = totals > 0
        return np.where(present, totals.sum() / present.sum() / np.where(present, totals, 1), 1)
    if not isinstance(class_weight, dict):
        raise ValueError(f'class_weight must be a dict or "balanced", got {class_weight!r}.')
    labels = classes.tolist()
    # A fold may lack a rare class. As in scikit-learn, that passes if every class has a weight.
    unknown = [key for key in class_weight if key not in labels]
    if unknown and not all(label in class_weight for label in labels):
        raise ValueError(
            f"class_weight names {listing(unknown)}, but the classes are {listing(labels)}."
        )
    result = np.array([class_weight.get(label, 1) for label in labels], np.float64)
    if not (np.isfinite(result).all() and (result >= 0).all() and result.any()):
        raise ValueError("class_weight must be finite, not negative and not all zero.")
    return result


class Classification(SingleHead):
    """Binary or multiclass classification, of rows, of the steps of sequences or of pixels.

    The module returns logits, with the classes on the last axis or, as torch's losses take them, on
    axis 1. For two classes, one logit (that of the second class) is accepted too. Probabilities
    always have the classes on the last axis. The default metric is accuracy.

    Labels may be soft: a matrix or a frame, with a probability of each class in each row.

    Parameters
    ----------
    n_classes : int, optional
        For data in memory, the classes are the labels that occur. In a stream, or if fewer occur,
        they are the numbers from 0 to ``n_classes - 1``.
    classes : array-like, optional
        The classes themselves, of any type.
    loss : "cross_entropy", torch loss or callable, optional
        As for `TorchClassifier`.
    class_weight : dict or "balanced", optional
        Weights of the classes in the loss. They do not enter metrics.
    metrics : list, optional
        What else to record for this output.

    Attributes
    ----------
    classes_ : ndarray
    class_axis_ : {-1, 1}
        The axis of the module's output that has the classes.
    padding_ : list
        Labels that count in neither loss nor metrics: a torch loss's ``ignore_index`` and, among
        labels per step, -100 and any negative label that only ever has a weight of zero.
    """

    estimator_type = "classifier"
    default_metric = "accuracy"
    keeps_order = has_class_logits = True
    _named_losses: ClassVar = {"cross_entropy": F.cross_entropy}
    response_methods: ClassVar = ["predict", "predict_proba", "decision_function"]
    class_axis_ = -1
    _kept_in_clones = (*SingleHead._kept_in_clones, "classes")
    # Labels that are being evaluated and that training did not see. They are never predicted.
    _unseen: tuple[Any, ...] = ()

    def __init__(
        self,
        n_classes: int | None = None,
        *,
        classes: Any = None,
        loss: Any = None,
        class_weight: Any = None,
        metrics: Any = None,
    ) -> None:
        self.n_classes = n_classes
        self.classes = classes
        self.loss = loss
        self.class_weight = class_weight
        self.metrics = metrics

    @property
    def flatness(self) -> float:
        return 1

    @property
    def n_outputs_(self) -> int:
        return len(self.classes_)

    def set_tags(self, tags: Tags) -> None:
        super().set_tags(tags)
        tags.target_tags.multi_output = False

    def strata_of(self, labels: Tree) -> np.ndarray | None:
        if isinstance(labels, Dense) and labels.row_size == 1:
            distinct_labels(to_numpy(labels.values), labels.name)  # It refuses what is no class.
        if isinstance(labels, Dense) and are_shares(labels):
            labels = Dense(labels.name, to_numpy(labels.values).argmax(axis=1))
        return super().strata_of(labels)

    def baseline(self, y: np.ndarray, sample_weight: np.ndarray) -> np.ndarray:
        if self.per_step_:
            return super().baseline(y, sample_weight)
        if y.shape[1] > 1:
            totals = sample_weight @ y
        else:
            totals = np.bincount(y[:, 0].clip(min=0), sample_weight, self.n_outputs_)
        totals *= 1 if self.class_weight_ is None else self.class_weight_
        shares = totals / (totals.sum() + 1e-300)
        # A class with no row yet may come in the next call of `partial_fit`, and must be learnable.
        logits = np.log(np.where(shares > 0, np.maximum(shares, 1e-5), 0.5 / self.n_outputs_))
        return np.asarray(logits - logits.mean())

    def _take_classes(self, classes: Any) -> None:
        self.classes = classes

    def _learn_layout(self, labels: Part, features: Tree) -> None:
        super()._learn_layout(labels, features)
        if self.label_shape_[-1:] == (1,):
            self.label_shape_ = self.label_shape_[:-1]
        if self.declared_shape_ is None and are_shares(labels):
            self.label_shape_ = ()
        self.per_step_ = bool(self.label_shape_)

    def _is_soft(self, labels: Part) -> bool:
        is_floats = labels.values.dtype.kind == "f" and len(labels.shape) == 1
        return is_floats and not self.per_step_ and labels.row_size > 1

    def _shares(self, labels: Part) -> np.ndarray:
        """Return soft labels with a column for each class, in order."""
        shares, names = labels.values, labels.columns
        if labels.row_size != len(self.classes_) or not np.allclose(shares.sum(1), 1, atol=0.02):
            raise ValueError(
                f"{labels.name} must have a class for each row, or else a probability for each of "
                f"{listing(self.classes_)}, which add up to 1."
            )
        if names is not None and set(names) == set(self.classes_.tolist()):
            shares = shares[:, [names.index(label) for label in self.classes_.tolist()]]
        elif self.columns_ is not None:
            shares = shares[:, self.columns_]
        return np.asarray(shares / shares.sum(axis=1, keepdims=True))

    def _learn(self, labels: Part, weights: np.ndarray, complete: bool, previous: Any) -> None:
        known = [] if previous is None else previous.padding_
        self.padding_ = sorted({*known, *self._padding_labels(labels, weights, complete, previous)})
        if previous is None:
            self.classes_ = self._find_classes(labels, complete)
            if self.output_names:
                self.classes_, self.columns_ = matched_outputs(self.classes_, self.output_names)
        elif self.classes is not None and not self._are_own(set(self.classes)):
            raise ValueError(
                f"classes={listing(self.classes)} is not the same as the classes that the model "
                f"was trained with, {listing(self.classes_)}."
            )
        self.class_weight_ = None
        if self.class_weight is not None:
            if self.class_weight == "balanced" and not complete:
                raise ValueError('class_weight="balanced" needs all the data. Give a dict.')
            numbers = self._numbers(labels).values
            if self._is_soft(labels):
                numbers, weights = np.indices(numbers.shape)[1], weights * numbers
            real = numbers >= 0
            self.class_weight_ = class_weights(
                self.class_weight, self.classes_, numbers[real], weights[real]
            )
        self.prepared_loss.refuse(ON_PROBABILITIES, "Return logits, and leave loss unset.")
        if (by_class := self.prepared_loss.class_weights) is not None and len(by_class) != len(
            self.classes_
        ):
            raise ValueError(
                f"The loss has {len(by_class)} weights, and there are {len(self.classes_)} "
                f"classes. If y lacks some, or ignore_index is the last, give all to fit as "
                f"classes."
            )
        if len(self.classes_) != 2:
            self.prepared_loss.refuse(
                ON_ONE_LOGIT, f"There are {len(self.classes_)} classes, and not two."
            )

    def _are_own(self, classes: set[Any]) -> bool:
        """Tell whether these are its classes, of which a module with outputs to spare has more."""
        own = set(self.classes_)
        return classes <= own if self.output_names or self.has_module_loss else classes == own

    def _find_classes(self, labels: Part, complete: bool) -> np.ndarray:
        if self._is_soft(labels):
            names = labels.columns or range(labels.row_size)
            labels, complete = Dense(labels.name, np.array(names)), True
        classes = distinct_labels(labels.values, labels.name)
        # Padding that is a valid class number keeps its place among the module's outputs.
        dropped = [label for label in self.padding_ if not 0 <= label < len(classes) - 1]
        classes = classes[~np.isin(classes, dropped)]
        n_classes = None if self.n_classes is None else check_count("n_classes", self.n_classes)
        check_class_count(n_classes or 0, "n_classes")
        if self.classes is not None:
            classes = distinct_labels(np.asarray(self.classes), "classes")
        elif (
            n_classes
            and classes.dtype.kind in "biuf"
            and not (complete and len(classes) == n_classes)
        ):
            classes = np.arange(n_classes).astype(classes.dtype)
        elif not complete:
            raise ValueError(
                "A stream does not show its classes in advance. Give them to fit as classes, or to "
                "the head, as in Classification(n_classes=3) or Classification(classes=['a', 'b'])."
            )
        if n_classes not in (None, len(classes)):
            raise ValueError(f"n_classes={n_classes}, but the classes are {listing(classes)}.")
        return classes

    def _padding_labels(
        self, labels: Part, weights: np.ndarray, complete: bool, previous: Any
    ) -> list[Any]:
        """Return the labels that stand for no class: what the loss ignores, and padding."""
        padding = (
            [] if self.prepared_loss.ignore_index is None else [self.prepared_loss.ignore_index]
        )
        values = labels.values
        if self.per_step_ and values.dtype.kind in "if":
            real: list[Any] = [
                values[(values < 0) & (weights > 0)],
                [] if previous is None else previous.classes_,
            ]
            padding += np.setdiff1d(values[values < 0], np.concatenate(real)).tolist()
            if not complete or (values == IGNORED_LABEL).any():
                padding.append(IGNORED_LABEL)
        return padding

    @property
    def adds_weights(self) -> bool:  # type: ignore[override]
        has_torchs = self.prepared_loss.class_weights is not None
        return self.class_weight_ is not None or bool(self.padding_) or has_torchs

    @property
    def _divides_by_step(self) -> bool:  # type: ignore[override]
        is_padded = bool(self.padding_) or self.is_ragged
        return self.prepared_loss.divides_by_weights and (
            is_padded or self.prepared_loss.class_weights is not None
        )

    def covering(self, labels: Tree) -> Self:
        labels = self.labels_by_output(labels)[None]
        if self._is_soft(labels):
            return self
        values = labels.values
        present = distinct_labels(values[~pd.isna(values)], labels.name)
        unseen = present[
            (class_numbers(present, self.classes_) < 0) & ~np.isin(present, self.padding_)
        ].tolist()
        if not unseen or isinstance(unseen[0], str) != isinstance(self.classes_[0], str):
            return self
        head = copy.copy(self)
        head._unseen, head.device_constants = tuple(unseen), {}
        return head

    def encode_labels(self, y: np.ndarray) -> np.ndarray:
        classes = np.append(self.classes_, self._unseen) if self._unseen else self.classes_
        return class_numbers(y, classes)

    def _check_kind(self, labels: Tree) -> None:
        if not isinstance(labels, Dense | Ragged) or labels.values.dtype.kind == "V":
            raise ValueError("These labels are no classes.")
        if not are_shares(labels):
            distinct_labels(to_numpy(labels.values), labels.name)

    def _any_label(self) -> object:
        return getattr(self, "classes_", [None])[0]

    def named_outputs(self) -> tuple[list[str] | None, str]:
        order = slice(None) if self.columns_ is None else np.argsort(self.columns_)
        labels = self.classes_[order].tolist()
        are_positions = labels == list(range(len(labels)))
        return None if are_positions else list(map(str, labels)), "classes"

    def _numbers(self, labels: Part) -> Part:
        if self._is_soft(labels):
            return Dense(labels.name, self._shares(labels))
        numbers = self.encode_labels(labels.values)
        is_padding = np.isin(labels.values, self.padding_)
        if (is_unknown := (numbers < 0) & ~is_padding).any():
            unknown = distinct_labels(labels.values[is_unknown], labels.name)
            raise ValueError(
                f"{labels.name} has the labels {listing(unknown)}, which are not among the model's "
                f"classes, {listing(self.classes_)}. Name all classes from the start, as they "
                f"are in the data, with classes= in fit, in the first partial_fit or in the head."
            )
        return labels.with_values(np.where(is_padding, -1, numbers))

    def ready_target(self, labels: Tensor) -> Tensor | None:
        if labels.dtype != torch.int64 or self._overrides("encode_labels"):
            return None
        classes, values = self.classes_, labels.numpy()
        is_numbered = (
            classes.dtype.kind == "i" and classes[0] == 0 and classes[-1] == len(classes) - 1
        )
        if not is_numbered or values.shape[1:] != self.label_shape_:
            return None
        is_known = values.min() >= 0 and values.max() < len(classes)
        return labels if is_known and self.prepared_loss.ignore_index is None else None

    def _logits(self, output: Tensor) -> Tensor:
        """Return the output with a last axis of classes."""
        logits = self._with_classes_last(output, self.class_axis_)
        if logits is not None:
            return logits
        n_classes, steps = len(self.classes_), ", steps" * len(self.label_shape_)
        expected = dict.fromkeys([f"(rows{steps}, {n_classes})", f"(rows, {n_classes}{steps})"])
        remedy = (
            "A module that takes n_outputs is told the number of classes. If y lacks some, or "
            "ignore_index is the last, give all to fit as classes. For embeddings that are trained "
            "by labels, use TorchTransformer with a loss that takes labels."
        )
        if self.output_names:
            remedy = f"Load the pretrained model with num_labels={n_classes}."
        raise ValueError(
            f"There are {n_classes} classes and labels of shape {self.label_shape_} per row, so "
            f"{self._output_name} must have shape {' or '.join(expected)}, but it has "
            f"{tuple(output.shape)}. {remedy}"
        )

    def _with_classes_last(self, output: Tensor, axis: int) -> Tensor | None:
        n_classes, rank = len(self.classes_), len(self.label_shape_) + 2
        if output.ndim == rank - 1:
            # It is one logit for each label, or else the labels have a channel axis of size 1.
            output = output.unsqueeze(-1 if axis == -1 else 2)
        if output.ndim != rank:
            return None
        logits = output if axis == -1 else output.movedim(1, -1)
        if logits.shape[-1] == 1 and n_classes == 2:
            return F.pad(logits, (1, 0))
        return logits if logits.shape[-1] == n_classes else None

    @torch.no_grad()
    def _suit_output(self, probe: ModuleProbe, key: Key) -> None:
        """Learn which axis has the classes, and which classes a module with its own loss has."""
        if not (self.per_step_ or self._passes_labels) or probe.is_plain or self.output_names:
            return
        try:
            batch = max(probe.batches, key=lambda batch: batch.labels[key].shape[1:2])
            output = probe.outputs(batch)[key]
        except Exception:  # The first step meets the same fault, and reports it.
            return
        if self._passes_labels:
            self._widen_classes(output, batch.labels[key])
        if not self.per_step_:
            return
        axes = self._class_axes(output, batch.labels[key]) or [-1]
        axis = axes[0] if len(axes) == 1 else _unchanged_axis(probe, batch, key, output.shape[1])
        if axis is None and (name := self.prepared_loss.torch_name) is not None:
            raise ValueError(
                f"{self._output_name.capitalize()} has shape {tuple(output.shape)}, so the classes "
                f"could be on axis 1, as {name} takes them, or on the last axis. Leave loss unset "
                f"and return them on the last axis, if need be with movedim(1, -1)."
            )
        self.class_axis_ = axis or -1

    @property
    def _passes_labels(self) -> bool:
        """Whether the module's own loss gets the labels themselves, and not their positions."""
        return self.has_module_loss and self.classes_.dtype.kind in "iuf" and not self.output_names

    def _widen_classes(self, output: Tensor, target: Tensor) -> None:
        """Take labels for the positions of outputs, if the module has more of those."""
        if self._class_axes(output, target) or output.ndim != target.ndim + 1:
            return
        width = output.shape[-1] if output.shape[:-1] == target.shape else output.shape[1]
        if np.isin(self.classes_, range(width)).all() and self.class_weight_ is None:
            self.classes_ = np.arange(width).astype(self.classes_.dtype)

    def _class_axes(self, output: Tensor, target: Tensor) -> list[int]:
        """Return the axes that could have the classes, as far as shapes tell."""
        by_axis = {axis: self._with_classes_last(output, axis) for axis in (-1, 1)}
        axes = [a for a, x in by_axis.items() if x is not None and x.shape[:-1] == target.shape]
        return axes[:1] if output.numel() == target.numel() else axes

    def _along_output(self, weights: Tensor, output: Tensor) -> Tensor:
        if self.class_axis_ == 1 and output.ndim == len(self.label_shape_) + 2:
            weights = weights.unsqueeze(1)
        return super()._along_output(weights, output)

    def _rows_of_logits(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        logits = self._logits(output)
        if logits.shape[:-1] != target.shape:
            raise self._size_error(output, target, "Return logits for each label")
        return (logits, target) if target.ndim == 1 else (logits.flatten(0, -2), target.flatten())

    def _mean_loss(self, output: Tensor, target: Tensor) -> Tensor:
        is_named = self.prepared_loss.name is not None and not self._overrides("row_losses")
        if not is_named or target.is_floating_point():
            return super()._mean_loss(output, target)
        if target.ndim == 1 and output.shape == (*target.shape, len(self.classes_)):
            return self.prepared_loss.mean(output, target)
        return self.prepared_loss.mean(*self._rows_of_logits(output, target))

    def row_losses(self, output: Tensor, target: Tensor) -> Tensor:
        if target.is_floating_point():
            return self._soft_losses(output, target)
        return self._hard_losses(output, target.clamp(min=0) if self.padding_ else target)

    def _scalar_loss(self, output: Tensor, target: Tensor, mask: Tensor | None) -> Tensor:
        if target.is_floating_point():
            return self._soft_losses(output, target)
        return self._hard_losses(output, self._marked(target, mask))

    def _marked(self, target: Tensor, weights: Tensor | None) -> Tensor:
        """Give padding the label that torch ignores."""
        if self.is_ragged and weights is not None:
            target = target.masked_fill(weights == 0, IGNORED_LABEL)
        return target.masked_fill(target < 0, IGNORED_LABEL) if self.padding_ else target

    @property
    def _codes(self) -> np.ndarray | None:
        """The number by which the module knows each class, if that is not the class's position."""
        if not self._passes_labels:
            return self.columns_
        codes = np.append(self.classes_, self._unseen)
        return None if np.array_equal(codes, range(len(codes))) else codes

    def _plain(self, target: Tensor, dtype: torch.dtype, weights: Tensor | None = None) -> Tensor:
        if target.is_floating_point():
            if self.columns_ is not None:
                target = target[..., self.constant("columns_", target, torch.int64).argsort()]
            return target.movedim(-1, self.class_axis_).to(dtype)
        target = self._marked(target, weights)
        if self._codes is None:
            return target
        codes = self.constant("_codes", target)
        return torch.where(target < 0, target, codes[target.clamp(0, len(codes) - 1)])

    def _from_plain(self, target: Tensor, original: Tensor) -> Tensor:
        if self._codes is not None and not target.is_floating_point():
            matches = target[..., None] == self.constant("_codes", target)
            target = torch.where(matches.any(dim=-1), matches.long().argmax(dim=-1), target)
        elif self.columns_ is not None and target.shape[-1] == len(self.columns_):
            target = target[..., self.constant("columns_", target, torch.int64)]
        rank, n_classes = len(self.label_shape_) + 1, len(self.classes_)
        if not target.is_floating_point() and target.ndim == rank:
            lowest = -1 if self.padding_ else 0 if self.is_ragged else IGNORED_LABEL
            return target.long().clamp(min=lowest)
        soft = target if target.is_floating_point() else target.float()
        if soft.ndim == rank or (soft.ndim == rank + 1 and soft.shape[self.class_axis_] == 1):
            soft = soft if soft.ndim == rank else soft.squeeze(self.class_axis_)
            soft = torch.stack([1 - soft, soft], dim=self.class_axis_)
        if soft.ndim != rank + 1 or soft.shape[self.class_axis_] != n_classes:
            raise ValueError(
                f"There are {n_classes} classes, so labels must be class numbers as integers, or "
                f"have a probability for each class, as F.one_hot(labels, {n_classes}).float() "
                f"has. These are {target.dtype} of shape {tuple(target.shape)}."
            )
        return soft.movedim(self.class_axis_, -1)

    def _soft_losses(self, output: Tensor, target: Tensor) -> Tensor:
        """Return the losses for a probability of each class, on the last axis of `target`."""
        logits, target = self._logits(output), target.to(output.dtype)
        if logits.shape != target.shape:
            raise self._size_error(output, target, "Return logits for each label")
        if self.prepared_loss.is_users_own:
            one_logit = output.numel() < target.numel()
            given = (
                target[..., 1].view_as(output)
                if one_logit
                else target.movedim(-1, self.class_axis_)
            )
            return self.prepared_loss(
                output, given, self._loss_arguments, target[..., 1] if one_logit else None
            )
        if self.class_weight_ is not None:  # Each class counts by its own weight, as in torch.
            target = F.normalize(target * self.constant("class_weight_", target), p=1, dim=-1)
        if self.prepared_loss.torch_name in ON_ONE_LOGIT:
            return self.prepared_loss(logits[..., 1] - logits[..., 0], target[..., 1])
        self.prepared_loss.refuse(
            ("NLLLoss", "nll_loss"), "It takes no soft labels. Leave loss unset."
        )
        if self.prepared_loss.torch_name in ("KLDivLoss", "kl_div"):
            logits = logits.log_softmax(dim=-1)
        losses = self.prepared_loss(logits.flatten(0, -2), target.flatten(0, -2))
        return losses.reshape(*target.shape[:-1], *losses.shape[1:])

    def _hard_losses(self, output: Tensor, target: Tensor) -> Tensor:
        if not self._unseen:
            return self._known_losses(output, target)
        is_known = target < len(self.classes_)
        losses = self._known_losses(output, target * is_known)
        return torch.where(is_known.reshape(*losses.shape, -1).all(dim=-1), losses, torch.inf)

    def _known_losses(self, output: Tensor, target: Tensor) -> Tensor:
        if self.prepared_loss.is_users_own and self.declared_shape_ is not None:
            return self.prepared_loss(output, target, self._loss_arguments)
        logits, numbers = self._rows_of_logits(output, target)
        if self.prepared_loss.is_users_own:
            one_logit = output.numel() == target.numel() and len(self.classes_) == 2
            if not one_logit:
                return self.prepared_loss(output, target, self._loss_arguments)
            given = target.to(output.dtype)
            losses = self.prepared_loss(output, given.view_as(output), self._loss_arguments, given)
            return losses.reshape(target.shape) if losses.shape == output.shape else losses
        if self.prepared_loss.torch_name in ON_ONE_LOGIT:
            numbers = numbers.to(logits.dtype)
            logits = finite_log_odds(logits[:, 1] - logits[:, 0], numbers)
        elif self.prepared_loss.torch_name in ("NLLLoss", "nll_loss"):
            logits = logits.log_softmax(dim=1)
        return self.prepared_loss(logits, numbers).reshape(target.shape)

    def _without_padding(self, target: Tensor, weights: Tensor | None) -> Tensor:
        """Return a weight for each label, which is zero for padding."""
        return (
            target >= 0 if weights is None else spread_over(weights, target.shape) * (target >= 0)
        )

    def weights_in_loss(self, target: Tensor, weights: Tensor | None) -> Tensor | None:
        if not self.adds_weights:
            return weights
        if target.is_floating_point():
            shares = target.to(widest_float(target.device))
            if self.class_weight_ is not None:
                shares = shares * self.constant("class_weight_", shares)
            totals = shares.sum(dim=-1)
            return totals if weights is None else spread_over(weights, totals.shape) * totals
        weights = self._without_padding(target, weights)
        if self.class_weight_ is None:
            return weights
        by_class = self.constant("class_weight_", target, widest_float(target.device))
        return weights * F.pad(by_class, (0, len(self._unseen)), value=1)[target]

    def total_weight(self, target: Tensor, weights: Tensor) -> Tensor:
        # With soft labels, torch divides by the number of rows.
        if (
            by_class := self.prepared_loss.class_weights
        ) is not None and not target.is_floating_point():
            by_class = by_class.to(widest_float(target.device)).to(target.device)
            weights = weights * F.pad(by_class, (0, len(self._unseen)), value=1)[target]
        return super().total_weight(target, weights)

    def response(self, output: Tensor, method: str) -> Tensor:
        logits = self._logits(output)
        if method == "predict":
            return logits.argmax(dim=-1)
        if logits.itemsize < 4:
            logits = logits.float()
        if self.per_step_:  # A step that the module has masked whole favours no class.
            logits = logits.masked_fill(logits.amax(dim=-1, keepdim=True) == -torch.inf, 0)
        if self._unseen:
            logits = F.pad(logits, (0, len(self._unseen)), value=torch.finfo(logits.dtype).min)
        if method == "predict_proba":
            return _softmax(logits)
        return logits[..., 1] - logits[..., 0] if logits.shape[-1] == 2 else logits

    def decode(self, predictions: np.ndarray) -> np.ndarray:
        return np.asarray(self.classes_[predictions])

    def metric_arguments(
        self, output: Tensor, target: Tensor, weights: Tensor | None, method: str
    ) -> tuple[Values, Values, Tensor | None]:
        if target.is_floating_point():  # Soft labels count as their likeliest class.
            target = target.argmax(dim=-1)
        self._rows_of_logits(output, target)
        response = self.response(output, method)
        if method == "decision_function":
            response = response.nan_to_num(torch.nan)  # Metrics take finite scores.
        if target.ndim > 1 or self.padding_:
            weights = self._without_padding(target, weights)
            kept = weights > 0
            target, response, weights = target[kept], response[kept], weights[kept]
        labels = [*self.classes_.tolist(), *self._unseen]
        pred = Coded(response, labels) if method == "predict" else response
        is_mask = weights is None or weights.dtype == torch.bool
        return Coded(target, labels, are_columns=True), pred, None if is_mask else weights


def _unchanged_axis(probe: ModuleProbe, batch: Batch, key: Key, size: int) -> int | None:
    """Give the module a step more or less. The axis of the classes then keeps its `size`."""
    for axis in range(1, max(x.ndim for x in leaves(batch.features))):
        for new_size in (size + 1, size - 1):
            with suppress(Exception):  # This axis has channels, or the module takes one size only.
                shape = probe.outputs(_resized(batch, axis, size, new_size))[key].shape
                if (shape[1] == size) != (shape[-1] == size):
                    return 1 if shape[1] == size else -1
    return None


def _resized(batch: Batch, axis: int, size: int, new_size: int) -> Batch:
    def resize(x: Tensor) -> Tensor:
        if x.shape[axis : axis + 1] != (size,):
            return x
        return torch.cat([x, x], axis).narrow(axis, 0, new_size).contiguous()

    lengths = map_leaves(lambda n: torch.where(n == size, new_size, n), batch.lengths)
    return batch._replace(features=map_leaves(resize, batch.features), lengths=lengths)


def _softmax(logits: Tensor) -> Tensor:
    # The CPU kernel vectorises over classes. With few classes, vectorising over rows is faster.
    has_few = logits.ndim == 2 and logits.shape[1] < 16 and logits.is_cpu
    if has_few and not torch.compiler.is_exporting() and len(logits) >= 256:
        return logits.T.softmax(dim=0).T.contiguous()
    return logits.softmax(dim=-1)
