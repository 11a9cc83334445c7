"""The metric protocol, and how a metric gets its predictions when it serves as a scorer."""

import copy
from typing import Any, Self

import numpy as np
import torch
from sklearn.utils.metadata_routing import MetadataRequest

from skestim.metrics.states import Mean, State, Sums
from skestim.metrics.values import (
    Coded,
    Values,
    as_tensors,
    coded,
    flat_if_column,
    numbers,
    read,
    recoded,
    shape_of,
    spread_over,
)
from skestim.runtime.accelerator import has_float64
from skestim.storage import Stored

_CPU = torch.device("cpu")


class UndefinedMetricError(ValueError):
    """A metric suits the task, but has no value for these rows or these predictions."""


class Metric(Stored):
    """A number computed over batches of labels and predictions. Make one with `get` or `custom`.

    The result is exact over all rows, however they were batched or merged. A scalar metric is
    also a scikit-learn scorer: ``GridSearchCV(model, grid, scoring=metrics.get("rmse"))``.

    To write a metric that needs only sums over rows, subclass this and define `batch_sums` and
    `from_sums`.

    Attributes
    ----------
    name : str
        Its key in ``history_`` and in the result of ``evaluate``.
    greater_is_better : bool
    response_method : str or tuple of str
        What it takes from an estimator: ``"predict"``, ``"predict_proba"`` or
        ``"decision_function"``. Of several, the first that the estimator has.
    keep_on_cpu : bool
        Whether the state is kept on the CPU, and not on the device of the predictions.
    """

    name = "metric"
    greater_is_better = True
    response_method: str | tuple[str, ...] = "predict"
    keep_on_cpu = False
    is_of_loss = False  # Whether it follows from the mean loss, and sees no rows.
    _state: Any = None

    def update(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Self:
        """Add a batch. After an error, the metric is as it was.

        Parameters
        ----------
        y_true, y_pred : array-like or tensor
            As scikit-learn's function of the same name takes them.
        sample_weight : array-like or tensor, optional
            One weight per row. The regression metrics also take one per value.

        Returns
        -------
        self
        """
        device = self._device_for(y_pred) if self._state is None else self._state.device
        true, pred = read(y_true, "y_true", device), read(y_pred, "y_pred", device)
        sizes = {"y_true": shape_of(true)[0], "y_pred": shape_of(pred)[0]}
        weights = None
        if sample_weight is not None:
            given = flat_if_column(read(sample_weight, "sample_weight", device))
            weights = numbers(given, "sample_weight")
            sizes["sample_weight"] = len(weights)
            if not weights.is_meta and (weights < 0).any():
                raise ValueError("sample_weight has negative values.")
        if len(set(sizes.values())) > 1:
            raise ValueError(f"The numbers of rows differ: {sizes}.")
        if sizes["y_true"]:
            self._absorb(self._summarise(true, pred, weights))
        return self

    def batch_sums(
        self, y_true: torch.Tensor, y_pred: torch.Tensor, sample_weight: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        """Return named sums over the rows of one batch. A subclass defines this.

        Parameters
        ----------
        y_true, y_pred : Tensor
            In float64. Labels that are text come as numbers, which are equal where the labels are.
            If `y_pred` has a column for each class, `y_true` holds column indices.
        sample_weight : Tensor
            One weight for each row, which is 1 if none were given.
        """
        raise NotImplementedError(f"{type(self).__name__} must define batch_sums and from_sums.")

    def from_sums(self, sums: dict[str, torch.Tensor]) -> Any:
        """Return the metric's value from the totals of `batch_sums`. A subclass defines this."""
        raise NotImplementedError(f"{type(self).__name__} must define batch_sums and from_sums.")

    def of_loss(self, loss: float) -> float:
        """Return the value of a metric that follows from the mean loss.

        :meta private:
        """
        raise NotImplementedError

    def merge(self, other: "Metric") -> Self:
        """Add the rows that `other`, a metric with the same options, has seen.

        Returns
        -------
        self
        """
        if type(other) is not type(self) or repr(other._options()) != repr(self._options()):
            raise ValueError(f"Cannot merge {other!r} into {self!r}: they are different metrics.")
        if other._state is not None:
            device = (self._state or other._state).device
            self._absorb(other._state.to(_CPU if self.keep_on_cpu else device))
        return self

    def compute(self) -> Any:
        """Return the value over all rows so far: a float, or an array where options ask for one."""
        if self._state is None:
            raise ValueError(f"{self.name} has seen no rows. Call update first.")
        value = self._finish(self._state)
        if isinstance(value, torch.Tensor):
            value = value.cpu().numpy()
        return float(value) if getattr(value, "ndim", 0) == 0 else value

    def reset(self) -> Self:
        """Forget all rows."""
        vars(self).pop("_state", None)
        return self

    def fresh(self) -> Self:
        """Return a copy that has seen no rows."""
        return copy.copy(self).reset()

    def score(self) -> float:
        """Return the value as a float for which greater is better."""
        value = self.compute()
        if not isinstance(value, float):
            raise ValueError(f"{self.name} is not a single number, so it cannot be a score.")
        return value if self.greater_is_better else -value

    def __call__(self, estimator: Any, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Score any fitted estimator, as a scikit-learn scorer does."""
        responses = responses_of(estimator, self.response_method, X, y, sample_weight)
        return self.fresh().update(*responses).score()

    def get_metadata_routing(self) -> MetadataRequest:
        """Ask scikit-learn's metadata routing for ``sample_weight``."""
        request = MetadataRequest(owner=repr(self))
        request.score.add_request(param="sample_weight", alias=True)
        return request

    def _accept_sample_weight(self) -> bool:
        """Tell scikit-learn's multi-metric scoring that this scorer takes weights."""
        return True

    def __repr__(self) -> str:
        options = [f"{key}={value!r}" for key, value in self._options().items() if key[0] != "_"]
        return f"{self.name}({', '.join(options)})"

    def _options(self) -> dict[str, Any]:
        skipped = ("_state", "name", "keep_on_cpu")
        return {key: value for key, value in vars(self).items() if key not in skipped}

    def _device_for(self, y_pred: Any) -> torch.device:
        tensor = y_pred.codes if isinstance(y_pred, Coded) else y_pred
        if self.keep_on_cpu or not isinstance(tensor, torch.Tensor):
            return _CPU
        return tensor.device if has_float64(tensor.device) else _CPU

    def _absorb(self, state: State) -> None:
        self._state = state if self._state is None else self._state.merged(state)

    def _summarise(self, y_true: Values, y_pred: Values, weights: torch.Tensor | None) -> State:
        """Reduce one batch to a state. Built-in metrics override this to keep more than sums."""
        true, pred = as_tensors(y_true, y_pred, by_column=self.response_method != "predict")
        sums = self.batch_sums(true, pred, row_weights(weights, true))
        return Sums({k: torch.as_tensor(x, device=true.device).double() for k, x in sums.items()})

    def _finish(self, state: Any) -> Any:
        """Turn the state into the value."""
        return self.from_sums(state.sums)

    def _mean(self, state: Mean) -> torch.Tensor:
        self._checked_weight(state.weight)
        return state.value

    def _checked_weight(self, weight: torch.Tensor) -> torch.Tensor:
        """Return the total weight, or raise if it is zero."""
        if not (weight > 0).all():
            raise UndefinedMetricError(f"{self.name} is undefined: all the weights are zero.")
        return weight


def state_of(metric: Metric) -> State | None:
    """Return what a metric remembers of its rows, to be sent to another process."""
    state: State | None = metric._state
    return state


def add_state(metric: Metric, state: State) -> None:
    """Add the rows of a `state_of` an equal metric."""
    metric._absorb(state)


def row_weights(weights: torch.Tensor | None, values: torch.Tensor) -> torch.Tensor:
    """Return one weight for each row of `values`: ones, if there are no weights."""
    if weights is None:
        return values.new_ones(len(values), dtype=torch.float64)
    if weights.ndim != 1:
        raise ValueError(
            f"sample_weight must have one value per row, got {tuple(weights.shape)}. This metric "
            f"cannot weigh a row's labels apart, nor leave out missing ones."
        )
    return weights


def label_weights(weights: torch.Tensor | None, values: torch.Tensor) -> torch.Tensor:
    """Return a weight for each of a row's labels, in a matrix. Zero leaves one out."""
    if weights is None or weights.shape != values.shape:
        weights = spread_over(row_weights(weights, values), values.shape)
    return weights.reshape(len(values), -1)


RESPONSE_METHODS = ("predict", "predict_proba", "decision_function")


def first_method(wanted: str | tuple[str, ...], offered: list[str], owner: str) -> str:
    """Choose the first of the `wanted` response methods that is on offer."""
    methods = [wanted] if isinstance(wanted, str) else list(wanted)
    for method in methods:
        if method in offered:
            return method
    raise ValueError(f"The metric needs {' or '.join(methods)}, which {owner} does not have.")


def responses_of(
    estimator: Any, wanted: str | tuple[str, ...], X: Any, y: Any, weights: Any
) -> tuple[Any, Any, Any]:
    """Return the arguments of `Metric.update`."""
    offered = [method for method in RESPONSE_METHODS if hasattr(estimator, method)]
    method = first_method(wanted, offered, type(estimator).__name__)
    response = getattr(estimator, method)(X)
    if isinstance(response, dict | tuple):
        raise ValueError(
            "A scorer cannot score a model with several outputs. Set scoring on the estimator "
            "itself, and leave it unset in the search."
        )
    if isinstance(response, list) and len(response) == len(y):
        y, response, weights = _steps_as_rows(y, response, weights)

    classes = getattr(estimator, "classes_", None)
    if classes is None:
        return y, response, weights
    if np.shape(y)[1:] not in ((), (1,)):
        is_multilabel = np.shape(response) == np.shape(y) and np.shape(y)[1:] == (len(classes),)
        if is_multilabel and (method != "predict" or np.isin(response, (0, 1)).all()):
            return y, response, weights
        y = np.asarray(y)
        while y.ndim > 1 and y.shape[:2] == np.shape(response)[:2]:  # Steps, or rows of pixels.
            y, response, weights = _steps_as_rows(y, response, weights)
    labels = recoded(coded(read(y, "y", torch.device("cpu")), "y"), classes.tolist())
    if method != "predict" and (unseen := len(labels.labels) - len(classes)):
        # The model gives no chance to a class that its training rows lacked.
        response = response if response.ndim == 2 else np.column_stack([-response, response])
        lowest = 0 if method == "predict_proba" else np.finfo(response.dtype).min
        response = np.pad(response, [(0, 0), (0, unseen)], constant_values=lowest)
    return Coded(labels.codes.ravel(), labels.labels, are_columns=True), response, weights


def _steps_as_rows(y: Any, response: list[Any], weights: Any) -> tuple[Any, Any, Any]:
    def joined(rows: Any) -> np.ndarray:
        return np.concatenate([np.asarray(row) for row in rows if len(row)])

    if weights is not None:
        rows = zip(weights, response, strict=True)
        weights = joined(np.broadcast_to(w, (len(row), *np.shape(w)[1:])) for w, row in rows)
    return joined(y), joined(response), weights
