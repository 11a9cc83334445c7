"""How sure a fitted `SKCompat` is: intervals, sets of classes, and samples under dropout."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

from sklearn.utils.metaestimators import available_if

from skestim.analysis.calibration import MAX_TARGETS, Calibration, can_be_scored
from skestim.checks import check_count, check_number
from skestim.compat.predictor import Predictor, on_one_model
from skestim.compat.reader import encoded
from skestim.core.estimator import forked_rng, trained_state
from skestim.model.inference import sampled_responses
from skestim.runtime.randomness import resolve_seed
from skestim.runtime.torch_settings import with_torch_defaults


def _has_output_of(*kinds: str) -> Callable[[Predictor], bool]:
    return lambda self: any(
        h.estimator_type in kinds for h in self._current_head().output_heads().values()
    )


class UncertaintyMixin(Predictor):
    """The methods of `SKCompat` that tell how far to trust a prediction."""

    @available_if(_has_output_of("regressor"))
    @on_one_model
    def predict_interval(self, X: Any, coverage: float = 0.9) -> Any:
        """Return ranges that hold the true value for a share `coverage` of new rows.

        This is conformal prediction. It goes by the model's errors on its validation rows, or on
        those of `conformalize`, and is wide where they were large. It is wider for a row that is
        later than the training rows, or has an unknown level.

        Parameters
        ----------
        X : data as for `predict`
        coverage : float, default=0.9

        Returns
        -------
        intervals : ndarray of shape (n_rows, 2)
            The lower and upper ends. Several targets give (n_rows, n_targets, 2), and several
            outputs a dict or tuple.
        """
        coverage, calibration = _checked(coverage), self._calibration("regressor")
        model, fitted = self._model(), self._fitted
        examples = encoded(self._reader(fitted).unlabelled(X), fitted.inputs, type(self).__name__)
        intervals = calibration.intervals(
            model, examples, fitted.batch_size, coverage, fitted.inputs, fitted.summary
        )
        return model.head.join_outputs(intervals)

    @available_if(_has_output_of("classifier"))
    @on_one_model
    def predict_set(self, X: Any, coverage: float = 0.9, *, by_class: bool = False) -> Any:
        """Return sets of classes that hold the true one for a share `coverage` of new rows.

        This is conformal prediction, as in `predict_interval`. Each set has the likeliest class,
        so the share is greater if the model's accuracy is.

        Parameters
        ----------
        X : data as for `predict`
        coverage : float, default=0.9
        by_class : bool, default=False
            Cover that share of the rows of each class, however rare, and not just of all rows. A
            class with too few held-out rows to tell is in every set.

        Returns
        -------
        sets : ndarray of bool, of shape (n_rows, n_classes)
            With a column for each of ``classes_``. Several outputs give a dict or tuple.
        """
        coverage, calibration = _checked(coverage), self._calibration("classifier")
        model = self._model()
        sets = calibration.sets(model, self._source(X), coverage, by_class=by_class)
        return model.head.join_outputs(sets)

    @available_if(_has_output_of("regressor", "classifier"))
    @with_torch_defaults
    def conformalize(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Base `predict_interval` and `predict_set` on these rows. The model stays as it is.

        It is for a model that had no validation rows, or whose data have changed since.

        Parameters
        ----------
        X, y, sample_weight : data as for `fit`
            Rows that the model has not trained on.

        Returns
        -------
        self
        """
        fitted, model = self._fit_result(), self._model()
        self._check_outputs("regressor", "classifier")
        examples = self._reader(fitted).labelled(X, y, sample_weight)
        examples = encoded(examples, fitted.inputs, type(self).__name__)
        with forked_rng(fitted.core, 0):  # A module may draw numbers.
            calibration = Calibration.measure(model, examples, fitted.inputs, fitted.batch_size)
        self._fitted = replace(fitted, calibration=calibration)
        return self

    @on_one_model
    def predict_samples(self, X: Any, n_samples: int = 30, *, random_state: Any = None) -> Any:
        """Predict several times with dropout on, to see how sure the model is.

        This is Monte Carlo dropout. Batch normalisation stays as it is in `predict`.

        Parameters
        ----------
        X : data as for `predict`
        n_samples : int, default=30
        random_state : int, RandomState or Generator, optional
            By default, the seed of the fit.

        Returns
        -------
        samples : ndarray of shape (n_samples, n_rows, ...)
            Each is as `predict_proba` returns it or, for a regressor, `predict`.
        """
        model, n_samples = self._model(), check_count("n_samples", n_samples)
        seed = (
            trained_state(self.estimator_).progress.seed if random_state is None else random_state
        )
        method = "predict_proba" if model.head.estimator_type == "classifier" else "predict"
        is_seeded = random_state is not None or self.estimator_.random_state is not None
        return sampled_responses(
            model, self._source(X), method, n_samples, resolve_seed(seed), is_seeded=is_seeded
        )

    def _check_outputs(self, *kinds: str) -> None:
        heads = self.estimator_.head_.output_heads().values()
        if not any(can_be_scored(head) for head in heads if head.estimator_type in kinds):
            raise ValueError(
                f"Intervals are for a module that predicts up to {MAX_TARGETS} numbers for each "
                f"row, and sets for one class for each row. They are not for sequences of labels, "
                f"several labels per row, or outputs that are no predictions."
            )

    def _calibration(self, kind: str) -> Calibration:
        self._check_outputs(kind)
        if (calibration := self._fitted.calibration) is None:
            raise ValueError(
                "This model knows its errors on no rows that it did not train on: it had no "
                "validation rows, or has trained on other rows since. Fit it with "
                "early_stopping=True or with X_val, or give such rows to conformalize(X, y)."
            )
        if kind == "regressor" and not calibration.bands:
            raise ValueError(
                "There are no intervals: the predictions do not have the shape of the labels, or a "
                "target had no weight in the held-out rows."
            )
        return calibration


def _checked(coverage: Any) -> float:
    return check_number("coverage", coverage, high=1, above=True)
