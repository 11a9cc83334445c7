"""What `SKCompat` says about its predictions: `explain` and `feature_importances_`."""

import math
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
from sklearn.utils.metaestimators import available_if

from skestim.analysis.background import as_matrix, groups_of, is_table
from skestim.analysis.predictions import Predictions
from skestim.analysis.shapley import Shapley
from skestim.checks import check_count, is_auto
from skestim.compat.features import prepared, read_features
from skestim.compat.predictor import Predictor, on_one_model
from skestim.compat.reader import takes_dataset
from skestim.core.estimator import Estimator, trained_state
from skestim.inputs.examples import Examples
from skestim.inputs.nested import Tree, children, leaves

# Costs are in the time that a row takes for one weight. They need only be right within a half.
_ROW_COST, _COLUMN_COST, _STEP_COST = 1000, 30, 4_000_000
_TRAINED_ROW_COST = 4  # In predictions of a row.
# A row's budget is this share of the fit's cost, within these bounds.
_SHARE_OF_FIT, _MIN_COST, _MIN_EVALS, _MAX_EVALS = 1 / 1700, 300_000, 32, 2048

# They take a while, and are kept here since reading an attribute must not change an estimator.
_importances: WeakKeyDictionary[Estimator, tuple[int, np.ndarray]] = WeakKeyDictionary()


def _predicts(estimator: Predictor) -> bool:
    return estimator._head().is_supervised and not estimator._current_head().is_raw


class Explainer(Predictor):
    """The part of `SKCompat` that gives reasons, by the columns of the user's table."""

    @available_if(_predicts)
    @on_one_model
    def explain(
        self, X: Any, *, output: Any = None, background: Any = None, max_evals: int | str = "auto"
    ) -> pd.DataFrame:
        """Return how much each column of a table adds to the prediction for each row.

        These are Shapley values, which are exact for an additive model and otherwise estimated.
        They are the same in each call, and do not depend on the other rows of X.

        Parameters
        ----------
        X : table, or dict or tuple of tables
        output : optional
            What to explain, if there is a choice: a class, a target's name or position, a
            quantile, or an output's key; or a tuple of these, such as ``("grade", "good")``. The
            default is the second of two classes, the predicted one of more, or the median.
        background : data as X, optional
            The rows to compare with. Each takes as long as a row of X. By default they are made
            up from a summary of the rows of `fit`.
        max_evals : int or "auto", default="auto"
            About how many predictions to spend on a row. With ``2**n_columns`` for each row of
            the background, the values are exact for any model. "auto" goes by the work of the
            fit, and aims to explain 1,000 rows in less time.

        Returns
        -------
        DataFrame
            It has X's index, the columns of `fit`, and last "baseline": the mean prediction for
            the background. A row sums to what `predict` returns, or to a class's probability.
        """
        predictions = self._predictions()
        budget = None if is_auto(max_evals) else check_count("max_evals", max_evals)
        rows, index = self._matrix(X, "X")
        given = None if background is None else self._matrix(background, "background")[0]
        outputs = predictions.choose(output, rows)
        shapley, used = self._shapley(predictions, given, budget)
        names, last = list(_column_names(self._fitted.inputs)), "baseline"
        while last in names:
            last += "_"
        values = np.zeros((len(rows), len(names) + 1))
        values[:, used], values[:, -1] = shapley.explain(rows, outputs), shapley.baseline[outputs]
        return pd.DataFrame(values, index, pd.Index([*names, last], tupleize_cols=False))

    @property
    def feature_importances_(self) -> np.ndarray:
        core = self._fit_result().core
        if (obstacle := self._obstacle() or self._lack_of_summary()) is not None:
            raise AttributeError(f"There is no feature_importances_. {obstacle}")
        if _importances.get(core, (None,))[0] != core.global_step_:
            _importances[core] = core.global_step_, self._find_importances()
        return _importances[core][1].copy()

    def __dir__(self) -> list[str]:
        # scikit-learn's reads every attribute, and so would work out the importances.
        is_listed = self.__sklearn_is_fitted__() and self._fitted.summary is not None
        names = [name for name in object.__dir__(self) if name != "feature_importances_"]
        names = [name for name in names if hasattr(self, name)]
        return [*names, "feature_importances_"] if is_listed else names

    @on_one_model
    def _find_importances(self) -> np.ndarray:
        shapley, used = self._shapley(self._predictions(), None, None)
        varies = shapley.spread > 0
        sizes = shapley.importances()[varies]
        if self._model().head.estimator_type != "classifier":  # Each target has its own unit.
            sizes /= shapley.spread[varies, None]
        result = np.zeros(len(list(_column_names(self._fitted.inputs))))
        result[used] = sizes.sum(axis=0)
        return result / result.sum() if result.any() else np.full(len(result), 1 / len(result))

    def _obstacle(self) -> str | None:
        """Say why this model's predictions cannot be explained, if they cannot."""
        fitted = self._fit_result()
        model = trained_state(fitted.core).model
        if not _predicts(self):
            return f"A {type(self).__name__} makes no predictions to explain."
        if any(head.per_step_ for head in model.head.output_heads().values()):
            return "Only a prediction for a whole row can be explained, and not one for each step."
        if any(part.sparse for part in leaves(model.schema)) or not all(
            map(is_table, leaves(fitted.inputs))
        ):
            return (
                "Only a model of dense tables can be explained, and this one was fitted on images, "
                "sequences, texts or sparse rows. For those, use a package such as captum on "
                "module_."
            )
        return None

    def _lack_of_summary(self) -> str | None:
        if self._fitted.summary is not None:
            return None
        return (
            "This model has no summary of a table to compare rows with: it was fitted on a dataset "
            "or on one row, or by skestim 0.1.0. Give some typical rows, as in explain(X, "
            "background=X_train[:100])."
        )

    def _predictions(self) -> Predictions:
        if (obstacle := self._obstacle()) is not None:
            raise ValueError(obstacle)
        return Predictions(self._model())

    def _matrix(self, X: Any, name: str) -> tuple[np.ndarray, pd.Index | None]:
        """Return a table encoded, and its index if it has one."""
        inputs = self._fitted.inputs
        is_dataset = takes_dataset(X, self.loader_params, self._fitted.layouts, False)
        if is_dataset or not (examples := Examples.read(read_features(X, name))).is_dense:
            raise ValueError(
                f"explain takes a dense table, and {name} is a dataset, sparse or ragged. Put its "
                f"rows in an array or a frame."
            )
        frames = [part.frame for part in leaves(examples.features) if part.frame is not None]
        matrix = as_matrix(prepared(examples.features, inputs, type(self).__name__, name))
        return matrix, frames[0].index if frames else None

    def _shapley(
        self, predictions: Predictions, background: np.ndarray | None, budget: int | None
    ) -> tuple[Shapley, np.ndarray]:
        """Return the estimator of values, and the user's columns that its groups stand for."""
        fitted = self._fitted
        groups, used = groups_of(fitted.inputs)
        if background is None:
            if fitted.summary is None:
                raise ValueError(self._lack_of_summary())
            background = fitted.summary.rows(groups)
            background = np.where(predictions.is_whole, background.round(), background)
        if budget is None:
            cost = predictions.n_weights + _ROW_COST + _COLUMN_COST * background.shape[1]
            step = _STEP_COST + _TRAINED_ROW_COST * fitted.batch_size * cost
            affordable = max(_SHARE_OF_FIT * step * fitted.core.global_step_, _MIN_COST) / cost
            budget = min(max(int(affordable), _MIN_EVALS), _MAX_EVALS)
        groups = groups._replace(is_code=groups.is_code | predictions.is_whole)
        return Shapley(predictions.function, background, groups, budget), used


def _column_names(inputs: Tree, prefix: str | None = None) -> Iterator[Any]:
    """Name the user's columns. Those of several inputs begin with the input's key."""
    for key, fitted in children(inputs).items():
        if key is not None:
            yield from _column_names(fitted, str(key) if prefix is None else f"{prefix}__{key}")
        elif not fitted.layout.shape:
            yield prefix
        else:
            names = fitted.layout.columns or [
                f"x{i}" for i in range(math.prod(fitted.layout.shape))
            ]
            yield from names if prefix is None else (f"{prefix}__{name}" for name in names)
