"""Metrics that need all rows at once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from sklearn.metrics import average_precision_score, roc_auc_score
from torch import Tensor

from skestim.checks import check_choice
from skestim.metrics.base import Metric, UndefinedMetricError, row_weights
from skestim.metrics.probabilities import column_of_each, in_column_order
from skestim.metrics.states import Rows, State
from skestim.metrics.values import Coded, Values, flat_if_column, positive_label, tensor_of
from skestim.tensors import to_numpy


class AllRows(NamedTuple):
    """Every row that a metric has seen. `classes` names the columns, if they are known."""

    y_true: np.ndarray
    y_pred: np.ndarray
    weights: np.ndarray | None
    classes: Sequence[Any] | None


class OfAllRows(Metric):
    """A metric that keeps every row, and computes its value from all of them at once."""

    _weighs_labels = False  # Whether it takes a weight for each of a row's labels.

    def _of_all(self, rows: AllRows) -> Any:
        raise NotImplementedError

    def _summarise(self, y_true: Values, y_pred: Values, weights: Tensor | None) -> State:
        true = tensor_of(y_true)
        if weights is not None and not (self._weighs_labels and weights.shape == true.shape):
            weights = row_weights(weights, true)
        return Rows([(y_true, y_pred, weights)]).to(true.device)

    def _finish(self, state: Rows) -> Any:
        trues, preds, weights = zip(*state.blocks, strict=True)
        y_true = [_on_host(block) for block in trues]
        all_weights = None
        if any(block is not None for block in weights):
            pairs = zip(weights, y_true, strict=True)
            blocks = [np.ones(len(y)) if w is None else _on_host(w) for w, y in pairs]
            if any(block.ndim > 1 for block in blocks):
                blocks = [(w.T * np.ones(y.shape).T).T for w, y in zip(blocks, y_true, strict=True)]
            all_weights = np.concatenate(blocks)
        first = trues[0]
        classes = first.labels if isinstance(first, Coded) and first.are_columns else None
        y_pred = np.concatenate([_on_host(block) for block in preds])
        rows = AllRows(np.concatenate(y_true), y_pred, all_weights, classes)
        try:
            return self._of_all(rows)
        except ValueError as error:
            if self._suits_task(rows):
                raise UndefinedMetricError(str(error)) from error
            raise

    def _suits_task(self, rows: AllRows) -> bool:
        """Tell whether the metric has a value for the right predictions, with every class."""
        true, pred, weights, classes = rows
        if classes is not None:
            true, weights = np.asarray(classes), None
            columns = (
                np.eye(len(classes)) if pred.ndim > 1 else np.arange(len(classes), dtype=float)
            )
            pred = true if self.response_method == "predict" else columns
        elif true.size == pred.size:
            pred = true.reshape(pred.shape)
        try:
            self._of_all(AllRows(true, pred, weights, classes))
        except Exception:
            return False
        return True


def _on_host(values: Values) -> np.ndarray:
    return values.decode() if isinstance(values, Coded) else to_numpy(values)


class Ranking(OfAllRows):
    """A metric of how well scores put the positive rows first.

    With more than two classes, each class that occurs is taken against the rest.
    """

    response_method = ("predict_proba", "decision_function")
    _weighs_labels = True

    def __init__(
        self,
        *,
        average: str | None = "macro",
        labels: Sequence[Any] | None = None,
        pos_label: Any = None,
    ) -> None:
        self.average = check_choice(
            "average", average, ["micro", "macro", "weighted", "samples", None]
        )
        self.labels = None if labels is None else np.asarray(labels).tolist()
        self.pos_label = pos_label

    def _of_indicators(self, truth: np.ndarray, scores: np.ndarray, weights: Any) -> Any:
        raise NotImplementedError

    def _by_label(self, truth: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> Any:
        if self.average == "micro":
            return self._of_indicators(truth.ravel(), scores.ravel(), weights.ravel())
        if self.average == "samples":
            raise ValueError('average="samples" cannot leave out missing labels. Choose another.')
        columns = zip(truth.T, scores.T, weights.T, strict=True)
        values = np.array(
            [self._of_indicators(y[w > 0], x[w > 0], w[w > 0]) for y, x, w in columns]
        )
        support = (truth * weights).sum(axis=0) if self.average == "weighted" else None
        return values if self.average is None else np.average(values, weights=support)

    def _positive_of(self, labels: list[Any]) -> Any:
        return positive_label(labels, self.pos_label)

    def _summarise(self, y_true: Values, y_pred: Values, weights: Tensor | None) -> State:
        y_true = in_column_order(flat_if_column(y_true), self.labels)
        return super()._summarise(y_true, flat_if_column(y_pred), weights)

    def _of_all(self, rows: AllRows) -> Any:
        y_true, scores, weights, classes = rows
        if weights is not None and weights.ndim > 1:
            return self._by_label(y_true, scores, weights)
        if y_true.ndim > 1:
            return self._of_indicators(y_true, scores, weights)
        seen, codes = np.unique(y_true, return_inverse=True)
        if scores.ndim == 1 and classes is None:
            truth = y_true == self._positive_of(seen.tolist())
            return self._of_indicators(truth, scores, weights)
        scores = np.column_stack([-scores, scores]) if scores.ndim == 1 else scores
        if classes is None:
            columns = np.array(column_of_each(seen.tolist(), scores.shape[1]))
        else:
            columns = np.array([list(classes).index(label) for label in seen.tolist()])
        if scores.shape[1] == 2:
            labels = list(classes or seen.tolist())
            column = labels.index(self._positive_of(labels)) if len(labels) == 2 else 1
            return self._of_indicators(columns[codes] == column, scores[:, column], weights)
        kept = np.arange(scores.shape[1]) if self.average == "micro" else np.sort(columns)
        return self._of_indicators(columns[codes][:, None] == kept, scores[:, kept], weights)


class RocAuc(Ranking):
    """The area under the ROC curve."""

    def _positive_of(self, labels: list[Any]) -> Any:
        # scikit-learn takes the greater label here, and 1 elsewhere.
        use_greater = self.pos_label is None and len(labels) == 2
        return max(labels) if use_greater else super()._positive_of(labels)

    def _of_indicators(self, truth: np.ndarray, scores: np.ndarray, weights: Any) -> Any:
        return roc_auc_score(truth, scores, average=self.average, sample_weight=weights)


class AveragePrecision(Ranking):
    """The area under the curve of precision against recall."""

    def _of_indicators(self, truth: np.ndarray, scores: np.ndarray, weights: Any) -> Any:
        return average_precision_score(truth, scores, average=self.average, sample_weight=weights)
