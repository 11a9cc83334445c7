"""Metrics of predicted labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skestim.checks import check_choice
from skestim.metrics.base import Metric, label_weights, row_weights
from skestim.metrics.states import Mean, State, SumsByKey
from skestim.metrics.values import (
    Values,
    check_same_shape,
    coded_together,
    flat_if_column,
    indicators,
    positive_label,
    shape_of,
)


def _as_pair(y_true: Values, y_pred: Values) -> tuple[Values, Values]:
    y_true, y_pred = flat_if_column(y_true), flat_if_column(y_pred)
    check_same_shape(y_true, y_pred)
    return y_true, y_pred


def _single_labels(y_true: Values, y_pred: Values) -> tuple[Tensor, Tensor, Sequence[Any]]:
    y_true, y_pred = _as_pair(y_true, y_pred)
    if len(shape_of(y_true)) != 1:
        raise ValueError(f"This metric needs one label per row, got shape {shape_of(y_true)}.")
    true, (pred, labels, _) = coded_together(y_true, y_pred)
    return true, pred, labels


def _class_counts(y_true: Values, y_pred: Values, weights: Tensor | None) -> SumsByKey:
    """Sum by class the weights of correct, predicted and true labels, and count occurrences."""
    true, pred, labels = _single_labels(y_true, y_pred)
    weights = row_weights(weights, true)
    ones = torch.ones_like(weights)
    columns = [
        weights.new_zeros(len(labels)).index_add_(0, codes, values)
        for codes, values in [
            (true, weights * (true == pred)),
            (pred, weights),
            (true, weights),
            (torch.cat([true, pred]), torch.cat([ones, ones])),
        ]
    ]
    return SumsByKey(labels, torch.stack(columns, dim=1))


class Accuracy(Metric):
    """The share of rows that are right. A row of several labels is right only if all are."""

    def _summarise(self, y_true: Values, y_pred: Values, weights: Tensor | None) -> State:
        true, pred = coded_together(*_as_pair(y_true, y_pred))
        weights = label_weights(weights, true)
        right = (true == pred.codes).reshape(weights.shape) | (weights == 0)
        return Mean.of(right.all(dim=1), weights.amax(dim=1))

    def _finish(self, state: Mean) -> Tensor:
        return self._mean(state)


class BalancedAccuracy(Metric):
    """The mean recall of the classes that occur. With `adjusted`, chance scores zero."""

    def __init__(self, *, adjusted: bool = False) -> None:
        self.adjusted = adjusted

    def _summarise(self, y_true: Values, y_pred: Values, weights: Tensor | None) -> State:
        return _class_counts(y_true, y_pred, weights)

    def _finish(self, state: SumsByKey) -> Tensor:
        right, _, true, _ = state.sums.T
        self._checked_weight(true.sum())
        recalls: Tensor = (right / true)[true > 0]
        chance = 1 / len(recalls) if self.adjusted else 0
        return (recalls.mean() - chance) / (1 - chance)


class ClassRatio(Metric):
    """What precision, recall and F1 share: a ratio for each class, and ways to average it."""

    def __init__(
        self,
        *,
        average: str | None = "binary",
        labels: Sequence[Any] | None = None,
        pos_label: Any = None,
        zero_division: float = 0.0,
    ) -> None:
        averages = ["binary", "micro", "macro", "weighted", "samples", None]
        self.average = check_choice("average", average, averages)
        self.labels = None if labels is None else np.asarray(labels).tolist()
        self.pos_label = pos_label
        self.zero_division = zero_division

    def _denominator(self, predicted: Tensor, true: Tensor) -> Tensor:
        raise NotImplementedError

    def _ratio(self, right: Tensor, predicted: Tensor, true: Tensor) -> Tensor:
        denominator = self._denominator(predicted, true)
        return torch.where(denominator > 0, right / denominator, self.zero_division)

    def _summarise(self, y_true: Values, y_pred: Values, weights: Tensor | None) -> State:
        y_true, y_pred = _as_pair(y_true, y_pred)
        multilabel = len(shape_of(y_true)) == 2
        if self.average == ("binary" if multilabel else "samples"):
            kind = "several labels" if multilabel else "one label"
            raise ValueError(
                f"average={self.average!r} does not suit {kind} per row. Choose another, as in "
                f'metrics.get("f1", average="macro").'
            )
        if not multilabel:
            return _class_counts(y_true, y_pred, weights)
        true, pred = indicators(y_true, "y_true"), indicators(y_pred, "y_pred")
        weights = label_weights(weights, true)
        counts = torch.stack([true & pred, pred, true]).double() * (weights > 0)
        if self.average == "samples":
            ratios = self._ratio(*counts[..., self.labels or slice(None)].sum(dim=2))
            return Mean.of(ratios.nan_to_num(), weights.amax(dim=1) * ~ratios.isnan())
        sums = torch.cat([(weights * counts).sum(dim=1), counts.new_ones(1, true.shape[1])])
        return SumsByKey(list(range(true.shape[1])), sums.T)

    def _finish(self, state: SumsByKey | Mean) -> Tensor:
        if isinstance(state, Mean):
            return self._mean(state)
        sums = dict(zip(state.keys, state.sums.tolist(), strict=True))
        labels = self.labels or sorted(label for label, row in sums.items() if row[3])
        if self.average == "binary":
            classes = state.keys if len(state.keys) == 2 else labels
            labels = [positive_label(classes, self.pos_label)]
        counts = torch.tensor([sums.get(label, [0] * 4) for label in labels], dtype=torch.float64)
        right, predicted, true, _ = counts.sum(dim=0) if self.average == "micro" else counts.T
        ratios = self._ratio(right, predicted, true)
        if self.average in (None, "micro"):
            return ratios
        support = true * ~ratios.isnan()
        if self.average == "weighted" and support.sum() > 0:
            return torch.dot(ratios.nan_to_num(), support / support.sum())
        return ratios.nanmean()


class Precision(ClassRatio):
    """The share of predictions of a class that are right."""

    def _denominator(self, predicted: Tensor, true: Tensor) -> Tensor:
        return predicted


class Recall(ClassRatio):
    """The share of a class that is found."""

    def _denominator(self, predicted: Tensor, true: Tensor) -> Tensor:
        return true


class F1(ClassRatio):
    """The harmonic mean of precision and recall."""

    def _denominator(self, predicted: Tensor, true: Tensor) -> Tensor:
        return (predicted + true) / 2


class ConfusionMatrix(Metric):
    """The weight of each true class (rows) that was predicted as each class (columns)."""

    def __init__(
        self, *, labels: Sequence[Any] | None = None, normalize: str | None = None
    ) -> None:
        self.labels = None if labels is None else np.asarray(labels).tolist()
        self.normalize = check_choice("normalize", normalize, ["true", "pred", "all", None])

    def _summarise(self, y_true: Values, y_pred: Values, weights: Tensor | None) -> State:
        true, pred, labels = _single_labels(y_true, y_pred)
        cells, codes = (true * len(labels) + pred).unique(return_inverse=True)
        pairs = [
            (labels[cell // len(labels)], labels[cell % len(labels)]) for cell in cells.tolist()
        ]
        return SumsByKey.of(pairs, codes, row_weights(weights, true)[:, None])

    def _finish(self, state: SumsByKey) -> np.ndarray:
        labels = self.labels or sorted({label for pair in state.keys for label in pair})
        position = {label: index for index, label in enumerate(labels)}
        matrix = np.zeros((len(labels), len(labels)))
        for (true, pred), (weight,) in zip(state.keys, state.sums.tolist(), strict=True):
            if true in position and pred in position:
                matrix[position[true], position[pred]] = weight
        if self.normalize is None:
            return matrix
        totals = matrix.sum({"true": 1, "pred": 0, "all": None}[self.normalize], keepdims=True)
        return np.asarray(matrix / np.where(totals > 0, totals, 1))
