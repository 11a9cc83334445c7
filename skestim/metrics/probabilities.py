"""Metrics of predicted probabilities that are a mean over rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skestim.checks import check_count, check_number, listing
from skestim.metrics.base import Metric, label_weights, row_weights
from skestim.metrics.states import Mean, State, SumsByKey
from skestim.metrics.values import (
    Coded,
    Values,
    check_same_shape,
    coded,
    flat_if_column,
    indicators,
    numbers,
    recoded,
    shape_of,
    spread_over,
)

# Up to this many classes, labels need not be known in advance. That takes classes² of state.
_MAX_UNDECLARED_CLASSES = 1024


def column_of_each(labels: Sequence[Any], n_columns: int) -> list[int]:
    """Match the labels that occurred with columns: as column numbers, or else in sorted order."""
    if all(label in range(n_columns) for label in labels):
        return [int(label) for label in labels]
    if len(labels) != n_columns:
        raise ValueError(
            f"y_pred has {n_columns} columns, and y_true has the {len(labels)} labels "
            f"{listing(sorted(labels))}. Say which label each column is for, with labels=."
        )
    return [int(rank) for rank in np.argsort(np.argsort(labels))]


def in_column_order(y_true: Values, labels: list[Any] | None) -> Values:
    """Apply the option `labels`, unless the labels came with the order of their columns."""
    if labels is None or (isinstance(y_true, Coded) and y_true.are_columns):
        return y_true
    result = recoded(coded(y_true, "y_true"), labels)
    if extra := result.labels[len(labels) :]:
        raise ValueError(f"y_true has labels that are not in labels=: {listing(extra)}.")
    return Coded(result.codes, labels, are_columns=True)


def _probabilities(y_pred: Values) -> Tensor:
    values = numbers(y_pred, "y_pred")
    if ((values < 0) | (values > 1)).any():
        raise ValueError("y_pred must hold probabilities, and has values outside [0, 1].")
    return values


def _distributions(y_pred: Values) -> Tensor:
    """Return a column for each class. A single column is the probability of the second of two."""
    values = _probabilities(y_pred)
    if values.ndim == 1:
        return torch.stack([1 - values, values], dim=1)
    if ((values.sum(dim=-1) - 1).abs() > 0.05).any():
        raise ValueError("Each row of y_pred must hold probabilities that sum to 1.")
    return values


class ByTrueClass(Metric):
    """A mean over rows of a value that depends on the scores and on the true class's column.

    Which column a label has may be unknown until all labels are seen. The state then holds, for
    each label, the sum that it would have with each column, and `compute` picks the right ones.
    """

    response_method = "predict_proba"

    def __init__(self, *, labels: Sequence[Any] | None = None) -> None:
        self.labels = None if labels is None else np.asarray(labels).tolist()

    def _scores(self, y_pred: Values) -> Tensor:
        return _distributions(y_pred)

    def _values(self, scores: Tensor, columns: Tensor) -> Tensor:
        """Return the value that each row would have with each of `columns` as the true class."""
        raise NotImplementedError

    def _summarise(self, y_true: Values, y_pred: Values, weights: Tensor | None) -> State:
        y_true = in_column_order(flat_if_column(y_true), self.labels)
        one_class = isinstance(y_true, Coded) and y_true.are_columns and len(y_true.labels) == 1
        scores = self._scores(y_pred if one_class else flat_if_column(y_pred))
        if scores.ndim != 2:
            raise ValueError(f"y_pred must have a column per class, got {tuple(scores.shape)}.")
        weights, n_columns = row_weights(weights, scores), scores.shape[1]
        true = _from_one_hot(y_true, scores) if len(shape_of(y_true)) > 1 else y_true
        true = coded(true, "y_true")
        if true.are_columns:
            if len(true.labels) != n_columns:
                raise ValueError(f"y_pred has {n_columns} columns for {len(true.labels)} labels.")
            return Mean.of(self._values(scores, true.codes[:, None])[:, 0], weights)
        if n_columns > _MAX_UNDECLARED_CLASSES:
            columns = in_column_order(true, list(range(n_columns)))
            return self._summarise(columns, y_pred, weights)
        every = torch.arange(n_columns, device=scores.device).expand_as(scores)
        values = torch.column_stack([self._values(scores, every), torch.ones_like(weights)])
        return SumsByKey.of(true.labels, true.codes, values * weights[:, None])

    def _finish(self, state: Mean | SumsByKey) -> Tensor:
        if isinstance(state, Mean):
            return self._mean(state)
        columns = column_of_each(state.keys, state.sums.shape[1] - 1)
        total = state.sums[range(len(columns)), columns].sum()
        return total / self._checked_weight(state.sums[:, -1].sum())


def _from_one_hot(y_true: Values, scores: Tensor) -> Coded:
    check_same_shape(y_true, scores)
    marks = indicators(y_true, "y_true")
    if (marks.sum(dim=1) != 1).any():
        raise ValueError("This metric needs one class per row, and y_true has several labels.")
    return Coded(marks.long().argmax(dim=1), range(marks.shape[1]), are_columns=True)


class LogLoss(ByTrueClass):
    """The mean negative log-probability of the true class, clipped as scikit-learn clips it."""

    greater_is_better = False

    def _scores(self, y_pred: Values) -> Tensor:
        is_float = isinstance(y_pred, Tensor) and y_pred.is_floating_point()
        eps = torch.finfo(y_pred.dtype if is_float else torch.float64).eps  # type: ignore[union-attr]
        return _distributions(y_pred).clamp(eps, 1 - eps)

    def _values(self, scores: Tensor, columns: Tensor) -> Tensor:
        return -scores.gather(1, columns).log()


class Brier(ByTrueClass):
    """The mean squared distance of the probabilities from the truth, halved for two classes."""

    greater_is_better = False

    def _values(self, scores: Tensor, columns: Tensor) -> Tensor:
        of_true = scores.gather(1, columns)
        others = scores.square().sum(dim=1, keepdim=True) - of_true.square()
        return (others + (1 - of_true).square()) / (2 if scores.shape[1] <= 2 else 1)


class TopKAccuracy(ByTrueClass):
    """The share of rows whose true class has one of the `k` highest scores."""

    def __init__(self, *, k: int = 5, labels: Sequence[Any] | None = None) -> None:
        super().__init__(labels=labels)
        self.k = check_count("k", k)

    def _scores(self, y_pred: Values) -> Tensor:
        if len(shape_of(y_pred)) > 1:
            return numbers(y_pred, "y_pred")
        second = (_probabilities(y_pred) > 0.5).double()
        return torch.stack([1 - second, second], dim=1)

    def _values(self, scores: Tensor, columns: Tensor) -> Tensor:
        # A stable sort breaks ties as scikit-learn does, in favour of later columns.
        top = scores.argsort(dim=1, stable=True)[:, -self.k :]
        return torch.zeros_like(scores).scatter_(1, top, 1.0).gather(1, columns)


class BinaryAccuracy(Metric):
    """The share of zeros and ones that a probability above `threshold` gets right."""

    response_method = "predict_proba"

    def __init__(self, *, threshold: float = 0.5) -> None:
        self.threshold = check_number("threshold", threshold, -np.inf, above=True)

    def _summarise(self, y_true: Values, y_pred: Values, weights: Tensor | None) -> State:
        y_true, y_pred = flat_if_column(y_true), flat_if_column(y_pred)
        if isinstance(y_true, Coded) and y_true.are_columns and len(y_true.labels) == 2:
            y_true = y_true.codes
        true = indicators(y_true, "y_true")
        is_float = isinstance(y_pred, Tensor) and y_pred.is_floating_point()
        # Compared in its own dtype, float32's 0.3 is not above a threshold of 0.3.
        scores = y_pred if isinstance(y_pred, Tensor) and is_float else numbers(y_pred, "y_pred")
        if true.ndim == 1 and scores.shape[1:] == (2,):
            scores = scores[:, 1]
        check_same_shape(true, scores)
        weights = label_weights(weights, true) / true[0].numel()
        return Mean.of(((scores > self.threshold) == true).flatten().double(), weights.flatten())

    def _finish(self, state: Mean) -> Tensor:
        return self._mean(state)


class Perplexity(Metric):
    """The exponential of the mean negative log-probability of each token.

    `y_true` holds column numbers in any shape, and `y_pred` has one more axis. Tokens equal to
    `ignore_label` are left out. Weights are per row or per token.
    """

    greater_is_better = False
    response_method = "predict_proba"

    def __init__(self, *, ignore_label: int | None = -1) -> None:
        self.ignore_label = ignore_label

    def _summarise(self, y_true: Values, y_pred: Values, weights: Tensor | None) -> State:
        scores = _distributions(y_pred)
        true = coded(y_true if scores.ndim > 2 else flat_if_column(y_true), "y_true")
        shape, n_columns = true.codes.shape, scores.shape[-1]
        if shape != scores.shape[:-1] or (
            weights is not None and weights.shape != shape[: weights.ndim]
        ):
            raise ValueError(
                f"y_true has shape {tuple(shape)} and y_pred {tuple(scores.shape)}. Perplexity "
                f"needs a distribution for each token, and a weight for each row or each token."
            )
        columns = [
            -1 if label == self.ignore_label else code if true.are_columns else label
            for code, label in enumerate(true.labels)
        ]
        pairs = zip(true.labels, columns, strict=True)
        if wrong := [a for a, b in pairs if a != self.ignore_label and b not in range(n_columns)]:
            raise ValueError(f"y_true has {listing(wrong)}, and y_pred has {n_columns} columns.")
        column = torch.tensor(columns, device=scores.device).long()[true.codes]
        counted = (column >= 0).double()
        if weights is not None:
            counted *= spread_over(weights, shape)
        probability = scores.gather(-1, column.clamp(min=0)[..., None])
        losses = -probability.clamp(min=torch.finfo(torch.float64).tiny).log()
        return Mean.of(losses.ravel(), counted.ravel())

    def _finish(self, state: Mean) -> Tensor:
        return self._mean(state).exp()


class PerplexityOfLoss(Metric):
    """The exponential of a language model's own loss."""

    greater_is_better = False
    is_of_loss = True

    def __init__(self, name: str) -> None:
        self.name = name

    def of_loss(self, loss: float) -> float:
        return torch.tensor(loss, dtype=torch.float64).exp().item()
