"""Intervals, sets and reasons of a model within pipelines, searches and transformed targets."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.compose import TransformedTargetRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted


class Unwrapped(NamedTuple):
    """A model, with the transformers of X and of y that are around it, outermost first."""

    model: Any
    of_features: list[Any]
    of_targets: list[Any]

    def features(self, X: Any) -> Any:
        """Return X as the model gets it."""
        for transformer in self.of_features:
            X = transformer.transform(X)
        return X

    def feature_names(self) -> Any:
        """Return the names of the model's columns, if it or all the transformers can tell."""
        names = getattr(self.model, "feature_names_in_", None)
        if names is None and all(hasattr(x, "get_feature_names_out") for x in self.of_features):
            for transformer in self.of_features:
                names = transformer.get_feature_names_out(names)
        return names

    def targets(self, values: np.ndarray) -> np.ndarray:
        """Take the model's predictions back to the units of y."""
        matrix = values.reshape(len(values), -1)
        with np.errstate(all="ignore"):
            for transformer in reversed(self.of_targets):
                matrix = np.asarray(transformer.inverse_transform(matrix), np.float64)
        return matrix.reshape(values.shape)

    def rises(self, predicted: np.ndarray) -> np.ndarray:
        """Tell for each target whether the transforms keep its order, and refuse any that mix."""
        row = predicted.reshape(len(predicted), -1)[:1]
        steps = self.targets(row + np.diag(1e-3 * (1 + np.abs(row[0])))) - self.targets(row)
        if (np.abs(steps - np.diag(own := steps.diagonal())) > 1e-3 * np.abs(own).max()).any():
            raise ValueError(
                "The transformer of y mixes the targets, so an interval or a reason of the inner "
                "model says nothing of any one of them."
            )
        return np.asarray(own >= 0)


def unwrap(model: BaseEstimator, needed: str) -> Unwrapped:
    """Find the fitted model within any wrappers, which is to have the attribute `needed`."""
    check_is_fitted(model)
    of_features, of_targets = [], []
    while True:
        if isinstance(model, FrozenEstimator):
            model = model.estimator
        elif isinstance(model, Pipeline):
            of_features += [step for _, step in model.steps[:-1] if hasattr(step, "transform")]
            model = model[-1]
        elif isinstance(model, TransformedTargetRegressor):
            of_targets.append(model.transformer_)
            model = model.regressor_
        elif hasattr(model, "best_estimator_"):
            model = model.best_estimator_
        # If the class has it and this model does not, the model is to say why.
        elif hasattr(type(model), needed) or hasattr(model, needed):
            return Unwrapped(model, of_features, of_targets)
        else:
            remedy = " It needs refit=True." if hasattr(model, "cv_results_") else ""
            raise TypeError(f"{type(model).__name__} has no {needed}.{remedy}")


def predict_interval(model: BaseEstimator, X: Any, coverage: float = 0.9) -> Any:
    """Return the ranges of `SKCompat.predict_interval`, for a regressor within any wrappers.

    Parameters
    ----------
    model : estimator
        A skestim regressor, or a ``Pipeline``, a search or a ``TransformedTargetRegressor`` that
        holds one, at any depth.
    X : data as for the model's ``predict``
    coverage : float, default=0.9

    Returns
    -------
    intervals : ndarray of shape (n_rows, 2)
        In the units of y. An end that a transformer of y cannot take back is infinite.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.compose import TransformedTargetRegressor
    >>> from skestim import TorchRegressor, predict_interval
    >>> X = np.linspace(0, 5, 100)[:, None]
    >>> model = TransformedTargetRegressor(TorchRegressor(), func=np.log, inverse_func=np.exp)
    >>> predict_interval(model.fit(X, np.exp(X[:, 0])), X).shape
    (100, 2)
    """
    inner = unwrap(model, "predict_interval")
    intervals = inner.model.predict_interval(inner.features(X), coverage)
    if not inner.of_targets:
        return intervals
    rises = inner.rises(intervals.mean(axis=-1)).reshape(*intervals.shape[1:-1], 1)
    ends = np.stack([inner.targets(intervals[..., end]) for end in (0, 1)], axis=-1)
    ends = np.where(rises, ends, ends[..., ::-1])
    return np.where(np.isnan(ends), [-np.inf, np.inf], ends)


def predict_set(
    model: BaseEstimator, X: Any, coverage: float = 0.9, *, by_class: bool = False
) -> Any:
    """Return the sets of `SKCompat.predict_set`, for a classifier within pipelines and searches.

    Parameters
    ----------
    model : estimator
    X : data as for the model's ``predict``
    coverage : float, default=0.9
    by_class : bool, default=False

    Returns
    -------
    sets : ndarray of bool, of shape (n_rows, n_classes)
    """
    inner = unwrap(model, "predict_set")
    return inner.model.predict_set(inner.features(X), coverage, by_class=by_class)


def explain(
    model: BaseEstimator,
    X: Any,
    *,
    output: Any = None,
    background: Any = None,
    max_evals: int | str = "auto",
) -> pd.DataFrame:
    """Return the reasons of `SKCompat.explain`, for a model within any wrappers.

    The columns are those that the last step of a pipeline gets. Under a transformer of y, each
    row's values are scaled by one factor, so that they sum to what `model` predicts.

    Parameters
    ----------
    model : estimator
    X, background : data as for the model's ``predict``
    output, max_evals
        As for `SKCompat.explain`.

    Returns
    -------
    DataFrame
    """
    inner = unwrap(model, "explain")
    features = inner.features(X)
    background = None if background is None else inner.features(background)
    reasons = inner.model.explain(
        features, output=output, background=background, max_evals=max_evals
    )
    if (names := inner.feature_names()) is not None:
        reasons.columns = [*names, reasons.columns[-1]]
    if isinstance(X, pd.DataFrame | pd.Series):
        reasons.index = X.index
    if not inner.of_targets:
        return reasons

    predicted = inner.model.predict(features).reshape(len(reasons), -1)
    inner.rises(predicted)
    target, values = output or 0, reasons.to_numpy(copy=True)

    def in_units(own: np.ndarray) -> np.ndarray:
        predicted[:, target] = own
        return inner.targets(predicted.copy())[:, target]

    baseline, total = values[:, -1], values[:, :-1].sum(axis=1)
    total = np.where(np.abs(total) > 1e-9, total, 1e-9)
    values[:, :-1] *= ((in_units(baseline + total) - in_units(baseline)) / total)[:, None]
    values[:, -1] = in_units(baseline)
    return pd.DataFrame(values, reasons.index, reasons.columns)
