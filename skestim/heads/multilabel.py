"""Any number of labels for each row."""

from typing import Any, ClassVar

import numpy as np
import torch
from sklearn.utils import Tags
from torch import Tensor
from torch.nn import functional as F

from skestim.heads.losses import ON_CLASSES, ON_ONE_LOGIT, ON_PROBABILITIES, finite_log_odds
from skestim.heads.output_names import outputs_by_name
from skestim.heads.single import SingleHead
from skestim.inputs.parts import Part, Sparse
from skestim.inputs.reading import check_finite, check_numeric
from skestim.metrics.values import Values
from skestim.runtime.accelerator import as_float64


class Multilabel(SingleHead):
    """Independent yes-or-no labels, given as a dense or sparse matrix of zeros and ones.

    The module returns a logit for each label. The default metric is accuracy, which counts a row
    only if all its labels are right. A label may be soft, between 0 and 1, or missing, as NaN.

    Parameters
    ----------
    n_labels : int, optional
        It is inferred from the labels. If given, it is checked against them.
    loss : "binary_cross_entropy", torch loss or callable, optional
    metrics : list, optional
        What else to record for this output.

    Attributes
    ----------
    classes_ : ndarray
        The column numbers.
    """

    estimator_type = "classifier"
    default_metric = "accuracy"
    keeps_order = True
    _named_losses: ClassVar = {"binary_cross_entropy": F.binary_cross_entropy_with_logits}
    response_methods: ClassVar = ["predict", "predict_proba", "decision_function"]

    def __init__(
        self, n_labels: int | None = None, *, loss: Any = None, metrics: Any = None
    ) -> None:
        self.n_labels = n_labels
        self.loss = loss
        self.metrics = metrics

    @property
    def n_outputs_(self) -> int:
        return len(self.classes_)

    @property
    def flatness(self) -> float:
        return 2 * self.n_outputs_

    @property
    def picks_one_class(self) -> bool:
        return False

    def set_tags(self, tags: Tags) -> None:
        super().set_tags(tags)
        tags.target_tags.single_output, tags.classifier_tags.multi_label = False, True

    def _shaped(self, labels: Part) -> Part:
        if isinstance(labels, Sparse) and labels.shape == self.label_shape_:
            return labels
        return super()._shaped(labels)

    def _learn(self, labels: Part, weights: np.ndarray, complete: bool, previous: Any) -> None:
        self.prepared_loss.refuse(ON_PROBABILITIES, "Return logits, and leave loss unset.")
        self.prepared_loss.refuse(
            ON_CLASSES, "y has several labels per row. If it is one-hot, pass y.argmax(1)."
        )
        self.per_step_ = self.per_step_ and (len(self.label_shape_) > 1 or self.is_ragged)
        self.classes_ = np.arange((self.label_shape_ or (1,))[-1] or 1)
        if self.n_labels not in (None, len(self.classes_)):
            raise ValueError(
                f"n_labels={self.n_labels}, but {labels.name} has {len(self.classes_)}."
            )
        if previous is None:
            self.label_dtype_: np.dtype[Any] = labels.values.dtype
            known = outputs_by_name(labels.columns or (), self.output_names)
            if labels.columns and len(known) == len(labels.columns) == len(self.output_names):
                self.columns_ = np.array([known[name] for name in labels.columns])

    def named_outputs(self) -> tuple[list[str] | None, str]:
        is_new = self.label_columns_ is not None and self.columns_ is None
        return list(map(str, self.label_columns_ or ())) if is_new else None, "labels"

    def _any_label(self) -> object:
        return 0 if hasattr(self, "classes_") else None

    def _numbers(self, labels: Part) -> Part:
        remedy = "Several labels per row are a matrix of zeros and ones: see MultiLabelBinarizer."
        labels = labels.with_values(self.encode_labels(labels.values))
        check_numeric(labels, remedy)
        check_finite(labels, remedy)
        if ((labels.values < 0) | (labels.values > 1)).any():
            raise ValueError(f"{labels.name} has values other than 0 and 1, or between. {remedy}")
        return labels

    def row_losses(self, output: Tensor, target: Tensor) -> Tensor:
        target = target.to(output.dtype)
        if self.prepared_loss.name is not None or self.prepared_loss.torch_name in ON_ONE_LOGIT:
            output = finite_log_odds(output, self._like_output(target, output))
        return self._valuewise_losses(output, target)

    def _plain(self, target: Tensor, dtype: torch.dtype, weights: Tensor | None = None) -> Tensor:
        if self.columns_ is not None:
            target = target[..., self.constant("columns_", target, torch.int64).argsort()]
        return target.to(dtype)

    def _from_plain(self, target: Tensor, original: Tensor) -> Tensor:
        if self.columns_ is None:
            return target
        return target[..., self.constant("columns_", target, torch.int64)]

    def metric_arguments(
        self, output: Tensor, target: Tensor, weights: Tensor | None, method: str
    ) -> tuple[Values, Values, Tensor | None]:
        hard = target.round() if target.is_floating_point() else target
        return super().metric_arguments(output, hard, weights, method)

    def response(self, output: Tensor, method: str) -> Tensor:
        logits = as_float64(self._like_label(output))
        if method == "predict_proba":
            # Clamped, so that rounding never gives exactly 0 or 1.
            limits = torch.finfo(logits.dtype)
            return logits.sigmoid().clamp(limits.tiny, 1 - limits.eps / 2)
        return logits > 0 if method == "predict" else logits

    def decode(self, predictions: np.ndarray) -> np.ndarray:
        return predictions.astype(self.label_dtype_)
