"""`SKCompat`: the core `Estimator` behind scikit-learn's interface."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

from sklearn.exceptions import NotFittedError
from sklearn.utils import ClassifierTags, RegressorTags, TransformerTags
from sklearn.utils.metaestimators import available_if

from skestim import docstrings
from skestim.ambient import with_torch_defaults
from skestim.checks import is_auto
from skestim.compat.callbacks import CallbackBridge, CallbackSupportMixin, with_callbacks
from skestim.compat.features import Input, prepared, read_features
from skestim.compat.fitting import Fit, Fitted
from skestim.compat.labels import (
    read_labels,
    warn_of_column,
    with_text_read,
    without_weightless_rows,
)
from skestim.compat.layout import Layout
from skestim.compat.settings import FitSettings
from skestim.estimator import Estimator
from skestim.evaluation import goals
from skestim.heads import Classification, Head, Multi, Multilabel
from skestim.heads.base import checked_head
from skestim.inputs.arrays import ArrayInput
from skestim.inputs.examples import Examples
from skestim.inputs.nested import Tree, leaves, map_leaves
from skestim.inputs.parts import Dense, Sparse
from skestim.model import inference
from skestim.model.model import Model
from skestim.nn.recipe import recipe_of, unwrapped
from skestim.params import Parametrised


def _responds_to(method: str) -> Callable[["SKCompat"], bool]:
    return lambda self: any(method in h.response_methods for h in self._head()._outputs().values())


def _offers_embeddings(estimator: "SKCompat") -> bool:
    module = unwrapped(getattr(estimator._core_settings, "module", None))
    return callable(getattr(module if isinstance(module, type) else type(module), "embed", None))


def _of_core(name: str) -> property:
    return property(lambda self: getattr(self._fit_result().core, name))


@docstrings.documented(
    fitting=docstrings.FITTING,
    class_weight=docstrings.CLASS_WEIGHT,
    scale_target=docstrings.SCALE_TARGET,
    random_state=docstrings.RANDOM_STATE,
    fitted=docstrings.FITTED,
    fitted_compat=docstrings.FITTED_COMPAT,
)
class SKCompat(CallbackSupportMixin, Parametrised):
    """An `Estimator` as a scikit-learn classifier or regressor, as its head decides.

    It turns X, y and a batch size into an `input_fn`. X may be an array, a tensor, a pandas,
    polars or Arrow table, a sparse matrix, a list of sequences, or a dict, tuple or `Inputs` of
    these; and so may y and the weights.

    Parameters
    ----------
    estimator : Estimator
        Only its parameters are used. It is not trained itself.
    {fitting}
    {class_weight}
    {scale_target}
    {random_state}
        If this is not set, the estimator's is used.

    Attributes
    ----------
    {fitted}
    {fitted_compat}
    classes_ : ndarray
        For a classifier; with several outputs, by output.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from skestim import Estimator, SKCompat, heads, nn
    >>> X, y = load_iris(return_X_y=True)
    >>> model = SKCompat(Estimator(nn.MLP, heads.Classification()), random_state=0)
    >>> model.fit(X, y, batch_size=64).score(X, y) > 0.9
    True
    """

    def __init__(
        self,
        estimator: Estimator,
        *,
        batch_size: int | str = "auto",
        steps_per_epoch: int | None = None,
        max_epochs: int | str = "auto",
        shuffle: bool = True,
        early_stopping: bool | str = "auto",
        validation_fraction: float | str = "auto",
        patience: int | str = "auto",
        monitor: Any = "auto",
        scoring: Any = None,
        encode: Any = "auto",
        warm_start: bool = False,
        class_weight: Any = None,
        scale_target: bool | str = "auto",
        random_state: Any = None,
    ) -> None:
        self.estimator = estimator
        self.batch_size = batch_size
        self.steps_per_epoch = steps_per_epoch
        self.max_epochs = max_epochs
        self.shuffle = shuffle
        self.early_stopping = early_stopping
        self.validation_fraction = validation_fraction
        self.patience = patience
        self.monitor = monitor
        self.scoring = scoring
        self.encode = encode
        self.warm_start = warm_start
        self.class_weight = class_weight
        self.scale_target = scale_target
        self.random_state = random_state

    module_ = _of_core("module_")
    history_ = _of_core("history_")
    global_step_ = _of_core("global_step_")
    best_epoch_ = _of_core("best_epoch_")
    hooks_ = _of_core("hooks_")
    warm_start_report_ = _of_core("warm_start_report_")
    step_report_ = _of_core("step_report_")
    checkpoint_dir_ = _of_core("checkpoint_dir_")

    @property
    def estimator_(self) -> Estimator:
        return self._fit_result().core

    @property
    def encoder_(self) -> Tree:
        return map_leaves(lambda fitted: fitted.encoder, self._fit_result().inputs)

    @property
    def classes_(self) -> Tree:
        head = self.estimator_.head_
        classes = {k: h.classes_ for k, h in head._outputs().items() if hasattr(h, "classes_")}
        if not classes:
            raise AttributeError("A regressor has no classes_.")
        return head._join(classes)

    @with_callbacks
    @with_torch_defaults
    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        batch_size: int | None = None,
        steps: int | None = None,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
        resume: bool | str = False,
    ) -> Self:
        """Train afresh or, with `warm_start`, further.

        After an error the estimator is as it was. Ctrl-C keeps the last whole step.

        Parameters
        ----------
        X, y : data with one entry per row
        sample_weight : array, or dict of arrays by output, optional
            A weight for each row, or for each step of the labels.
        batch_size : int, optional
            In place of the estimator's, for this call.
        steps : int, optional
            Train for this many optimizer steps, in place of `max_epochs`.
        X_val, y_val, sample_weight_val : optional
            What to validate on, in place of a share of X.
        resume : bool or "auto", default=False
            Go on from the newest whole checkpoint of this same fit in `model_dir`. If there are
            checkpoints of other fits only, `True` refuses and "auto" starts afresh. For "auto",
            other starting weights or another budget make another fit too.

        Returns
        -------
        self
        """
        fit = self._begin(X, y, sample_weight, (X_val, y_val, sample_weight_val), partial=False)
        with self._keeping(fit, X, y, sample_weight) as hooks:
            fit.run(hooks, batch_size=batch_size, steps=steps, resume=resume)
        return self

    @with_callbacks
    @with_torch_defaults
    def partial_fit(
        self,
        X: Any,
        y: Any,
        classes: Any = None,
        sample_weight: Any = None,
        *,
        batch_size: int | None = None,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """Train for one more epoch on these rows, with the settings as they are now.

        The first call fixes the classes, the encoding of X and the scaling of y.

        Parameters
        ----------
        X, y, sample_weight, batch_size
            As for `fit`.
        classes : array-like, optional
            All the classes, if the first call's y lacks some.
        X_val, y_val, sample_weight_val : optional
            What to record validation metrics on.

        Returns
        -------
        self
        """
        fit = self._begin(
            X, y, sample_weight, (X_val, y_val, sample_weight_val), partial=True, classes=classes
        )
        with self._keeping(fit, X, y, sample_weight) as hooks:
            fit.run(hooks, batch_size=batch_size, steps=None, resume=False)
        return self

    def predict(self, X: Any) -> Any:
        """Return labels, or numbers in float64, shaped as y was.

        Several outputs give a dict or tuple, and labels per step a list with an array per row.
        """
        return self._respond(X, "predict")

    @available_if(_responds_to("predict_proba"))
    def predict_proba(self, X: Any) -> Any:
        """Return probabilities, with a column for each of ``classes_``."""
        return self._respond(X, "predict_proba")

    @available_if(_responds_to("decision_function"))
    def decision_function(self, X: Any) -> Any:
        """Return logits. For two classes, return one column: the log-odds of the second."""
        return self._respond(X, "decision_function")

    @with_torch_defaults
    def predict_outputs(self, X: Any) -> Any:
        """Return everything that the module returns, as arrays, neither decoded nor scaled back."""
        return inference.raw_outputs(self._model(), self._source(X), "forward")

    @available_if(_offers_embeddings)
    @with_torch_defaults
    def transform(self, X: Any) -> Any:
        """Return embeddings: the result of the module's method ``embed``."""
        return inference.raw_outputs(self._model(), self._source(X), "embed")

    @available_if(_offers_embeddings)
    def fit_transform(self, X: Any, y: Any, **fit_params: Any) -> Any:
        """Fit, and return the embeddings of X."""
        return self.fit(X, y, **fit_params).transform(X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return `scoring`, by default accuracy or R², negated if less of it is better."""
        core = self._current_core()
        goal = goals.Goal.of(
            core.head_, self.scoring, goals.recorded_metrics(core.head_, core.metrics)
        )
        source = self._labelled_source(X, y, sample_weight)
        return goal.score(core._evaluate(source, goal.metrics, loss=not goal.metrics))

    def evaluate(
        self, X: Any, y: Any, sample_weight: Any = None, *, metrics: Any = None
    ) -> dict[str, Any]:
        """Return the loss and all metrics, with any more in `metrics`, each with its own sign."""
        core = self._current_core()
        head = core.head_
        scored = goals.Goal.of(head, self.scoring, goals.recorded_metrics(head, core.metrics))
        source = self._labelled_source(X, y, sample_weight)
        return core._report(source, scored.metrics | goals.watched(head, metrics))

    def __sklearn_is_fitted__(self) -> bool:
        return "_fitted" in vars(self)

    def __sklearn_tags__(self) -> Any:
        tags, head = super().__sklearn_tags__(), self._head()
        tags.estimator_type = head.estimator_type
        tags.target_tags.required = tags.input_tags.sparse = True
        tags.target_tags.multi_output = not isinstance(head, Classification)
        tags.target_tags.single_output = not isinstance(head, Multi | Multilabel)
        encodes = (
            recipe_of(self._core_params()["module"]).tabular
            if is_auto(self.encode)
            else self.encode
        )
        tags.input_tags.allow_nan = encodes is not False
        if tags.estimator_type == "classifier":
            tags.classifier_tags = ClassifierTags(multi_label=isinstance(head, Multilabel))
        elif tags.estimator_type == "regressor":
            tags.regressor_tags = RegressorTags()
        if _offers_embeddings(self):
            tags.transformer_tags = TransformerTags(preserves_dtype=[])
        return tags

    @property
    def _core_settings(self) -> Any:
        """The object that has the core's arguments as attributes."""
        return self.estimator

    def _core_params(self, sparse: bool = False) -> dict[str, Any]:
        """Return the core's arguments, for X that is `sparse` or not. `_head` gives the head."""
        if not isinstance(self.estimator, Estimator):
            raise TypeError(f"estimator must be a skestim.Estimator, got {self.estimator!r}.")
        params = self.estimator.get_params(deep=False)
        return (
            params if self.random_state is None else {**params, "random_state": self.random_state}
        )

    def _head(self, labels: Tree = None, previous: Head | None = None) -> Head:
        """Return the head for `labels`, or one of its kind if there are none yet."""
        return checked_head(self._core_params()["head"])

    def _fit_result(self) -> Fitted:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")
        return self._fitted

    def _read(self, X: Any, y: Any, sample_weight: Any, suffix: str = "") -> Examples:
        """Read labelled data, with its tables not yet encoded."""
        features = read_features(X, f"X{suffix}")
        labels = with_text_read(
            read_labels(y, f"y{suffix}", features, type(self).__name__), self._head()
        )
        return without_weightless_rows(Examples.read(features, labels, sample_weight, suffix))

    def _begin(
        self,
        X: Any,
        y: Any,
        weights: Any,
        validation: tuple[Any, Any, Any],
        partial: bool,
        classes: Any = None,
    ) -> Fit:
        examples = self._read(X, y, weights)
        if not self.__sklearn_tags__().target_tags.multi_output:
            warn_of_column(examples.labels)
        given = None
        if any(data is not None for data in validation):
            given = self._read(*validation, suffix="_val")
        previous = (
            self._fitted if self.__sklearn_is_fitted__() and (partial or self.warm_start) else None
        )
        sparse = any(isinstance(part, Sparse) for part in leaves(examples.features))
        if previous is not None:
            sparse = any(part.sparse for part in leaves(previous.core._state.model.schema))
        head = self._head(examples.labels, previous.core.head_ if previous else None)
        settings = {
            name: getattr(self, name) for name in FitSettings._fields if hasattr(self, name)
        }
        return Fit(
            type(self).__name__,
            FitSettings(**settings),
            {**self._core_params(sparse), "head": head},
            examples,
            given,
            previous,
            partial,
            classes,
        )

    @contextmanager
    def _keeping(self, fit: Fit, X: Any, y: Any, sample_weight: Any) -> Iterator[list[Any]]:
        """Yield hooks for scikit-learn's callbacks, and keep the result unless the fit fails."""
        hooks = []
        if getattr(self, "_skl_callbacks", None):
            metadata = {} if sample_weight is None else {"sample_weight": sample_weight}
            data = {"X": X, "y": y, "metadata": metadata}
            hooks.append(CallbackBridge(self, data, lambda: {"_fitted": fit.result}))
        try:
            yield hooks
        except KeyboardInterrupt:
            if fit.has_stepped:
                self._keep(fit.result)
            raise
        self._keep(fit.result)

    def _keep(self, result: Fitted) -> None:
        self._fitted = result
        is_nested = not isinstance(result.inputs, Input)
        (Layout((), None) if is_nested else result.inputs.layout).annotate(self)

    def _current_core(self) -> Estimator:
        """Return the trained core, updated with the current `device` and `metrics`."""
        core = self.estimator_
        settings = self._core_settings
        core.device, core.metrics = settings.device, settings.metrics
        return core

    def _model(self) -> Model:
        return self._current_core()._placed_model()

    def _source(self, X: Any) -> ArrayInput:
        self._fit_result()
        return self._as_source(Examples.read(read_features(X)))

    def _labelled_source(self, X: Any, y: Any, sample_weight: Any) -> ArrayInput:
        return self._as_source(self._read(X, y, sample_weight))

    def _as_source(self, examples: Examples) -> ArrayInput:
        fitted = self._fit_result()
        features = prepared(examples.features, fitted.inputs, type(self).__name__)
        return ArrayInput(replace(examples, features=features), fitted.batch_size, enlarge=True)

    @with_torch_defaults
    def _respond(self, X: Any, method: str) -> Any:
        model, fitted = self._model(), self._fitted
        features = read_features(X)
        is_small = isinstance(features, Dense) and 0 < len(features) <= fitted.batch_size
        if is_small and model.takes_float_matrix:
            matrix = fitted.inputs.prepare(features, type(self).__name__)
            return inference.quick_response(model, matrix, method)
        return self._respond_all(features, [method])[method]

    @with_torch_defaults
    def _respond_all(self, X: Any, methods: list[str]) -> dict[str, Any]:
        return next(inference.responses(self._model(), self._source(X), methods, lazily=False))
