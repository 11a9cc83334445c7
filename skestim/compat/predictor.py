"""What `SKCompat` does once it is fitted: predict, transform and score."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import numpy as np
from sklearn.exceptions import NotFittedError
from sklearn.utils.metaestimators import available_if

from skestim.arguments import unwrapped
from skestim.checks import unless_auto
from skestim.compat.features import read_features
from skestim.compat.fit import Fitted
from skestim.compat.known import Known
from skestim.compat.reader import Reader, encoded, takes_dataset
from skestim.compat.unencoded import is_pretrained, split_items
from skestim.core.estimator import Estimator, drop_training_arguments, measure, placed_model, report
from skestim.core.params import Parametrised
from skestim.heads import Head, goals
from skestim.heads.base import checked_head
from skestim.inputs.arrays import evaluation_source
from skestim.inputs.containers import LazyDataset
from skestim.inputs.examples import Examples
from skestim.inputs.nested import Tree, leaves, map_leaves
from skestim.inputs.parts import Dense
from skestim.inputs.source import Source
from skestim.integrations.protocols import Task
from skestim.model import inference
from skestim.model.model import Model
from skestim.model.modules import declared_members, members_of
from skestim.recipe import recipe_of
from skestim.runtime.randomness import is_seeded
from skestim.runtime.torch_settings import TorchDefaults
from skestim.tables.inputs import Input
from skestim.tables.pretrained import TokenizedInput

_Self = TypeVar("_Self", bound="Predictor")
_P = ParamSpec("_P")
_R = TypeVar("_R")


def _responds_to(method: str) -> Callable[["Predictor"], bool]:
    return lambda self: any(
        method in h.response_methods for h in self._current_head().output_heads().values()
    )


def offers_embeddings(estimator: "Predictor") -> bool:
    """Tell whether the module has a method ``embed``, for ``transform`` to call."""
    module = unwrapped(getattr(estimator._core_settings, "module", None))
    return callable(getattr(module if isinstance(module, type) else type(module), "embed", None))


def on_one_model(
    method: Callable[Concatenate[_Self, _P], _R],
) -> Callable[Concatenate[_Self, _P], _R]:
    """Run a method within `TorchDefaults`, on a twin whose model no other thread's fit replaces."""

    @wraps(method)
    def wrapper(self: _Self, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        with TorchDefaults():
            return method(copy.copy(self), *args, **kwargs)

    return wrapper


def _of_core(name: str) -> property:
    return property(lambda self: getattr(self._fit_result().core, name))


class Predictor(Parametrised):
    """The half of `SKCompat` that uses the result of a fit."""

    estimator: Estimator
    encode: Any
    loader_params: Any
    random_state: Any
    scoring: Any
    _fitted: Fitted

    module_ = _of_core("module_")
    loss_ = _of_core("loss_")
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
        return map_leaves(lambda fitted: fitted.shown_encoder, self._fit_result().inputs)

    @property
    def classes_(self) -> Tree:
        head = self.estimator_.head_
        classes = {k: h.classes_ for k, h in head.output_heads().items() if hasattr(h, "classes_")}
        if not classes:
            raise AttributeError("Only a model that predicts classes has classes_.")
        return head.join_outputs(classes)

    def predict(self, X: Any) -> Any:
        """Return labels, or numbers in float64, shaped as y was.

        Several outputs give a dict or tuple, and labels per step a list with an array per row. A
        language model with a tokenizer gives texts.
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

    @on_one_model
    def predict_outputs(self, X: Any) -> Any:
        """Return everything that the module returns, as arrays, neither decoded nor scaled back."""
        return inference.raw_outputs(self._model(), self._source(X), "forward")

    @available_if(offers_embeddings)
    @on_one_model
    def transform(self, X: Any) -> Any:
        """Return embeddings: the result of the module's method ``embed``."""
        return inference.raw_outputs(self._model(), self._source(X), "embed")

    @on_one_model
    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return `scoring`, by default accuracy or R², negated if less of it is better."""
        core = self._current_core()
        goal = goals.Goal.of(
            core.head_, self.scoring, goals.recorded_metrics(core.head_, core.metrics)
        )
        source = self._labelled_source(X, y, sample_weight)
        return goal.score(measure(core, source, goal.metrics, loss=not goal.metrics))

    @on_one_model
    def evaluate(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, metrics: Any = None
    ) -> dict[str, Any]:
        """Return the loss and all metrics, with any more in `metrics`, each with its own sign."""
        core = self._current_core()
        head = core.head_
        scored = goals.Goal.of(head, self.scoring, goals.recorded_metrics(head, core.metrics))
        source = self._labelled_source(X, y, sample_weight)
        return report(core, source, scored.metrics | goals.watched(head, metrics))

    def __sklearn_is_fitted__(self) -> bool:
        return "_fitted" in vars(self)

    def _for_serving(self) -> Self:
        twin, fitted = copy.copy(self), self._fit_result()
        if self._core_settings is not self:
            twin.estimator = copy.copy(self.estimator)
        twin._fitted = replace(fitted, core=fitted.core._for_serving())
        drop_training_arguments(twin._core_settings, twin.module_)
        return twin

    @property
    def _core_settings(self) -> Any:
        """The object that has the core's arguments as attributes."""
        return self.estimator

    def _core_params(self, default: Any = None) -> dict[str, Any]:
        """Return the core's arguments, perhaps with a `default` module. `_head` gives the head."""
        if not isinstance(self.estimator, Estimator):
            raise TypeError(f"estimator must be a skestim.Estimator, got {self.estimator!r}.")
        params = self.estimator.get_params(deep=False)
        return (
            params if self.random_state is None else {**params, "random_state": self.random_state}
        )

    def _head(self, labels: Tree = None, previous: Head | None = None) -> Head:
        """Return the head for `labels`, or one of its kind if there are none yet."""
        return checked_head(self._core_params()["head"])

    def _known(self, fitted: Fitted | None) -> Known:
        """Return what is known of the module: that of a fit, or else the argument."""
        if fitted is not None:
            return Known.of_core(fitted.core)
        return Known.of(getattr(self._core_settings, "module", None))

    def _current_head(self) -> Head:
        """Return the fitted head, or else one of the kind that a fit would have."""
        fitted = self._visible_attributes().get("_fitted")
        if fitted is not None and fitted.core.__sklearn_is_fitted__():
            return fitted.core.head_  # type: ignore[no-any-return]
        return self._known(None).head(self._head)

    def _fit_result(self) -> Fitted:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")
        fitted: Fitted = self._visible_attributes()["_fitted"]
        return fitted

    def _reader(self, fitted: Fitted | None = None, known: Known | None = None) -> Reader:
        params, layouts, known = self._core_params(), None, known or self._known(fitted)
        module, encode = params["module"], self.encode if fitted is None else fitted.encode
        encodes = bool(unless_auto(encode, recipe_of(module).encode))
        # An ensemble's members take rows of their own, which must be in memory too.
        n_members = declared_members(module, self._core_settings.module_params)
        if n_members is None:
            encodes |= hasattr(unwrapped(module), "forward_members")
        else:
            encodes |= n_members > 1
        if fitted is not None:
            layouts = fitted.layouts
            encodes = any(part.encoder is not None for part in leaves(fitted.inputs))
            encodes |= members_of(fitted.core.module_) > 1
        owner = type(self).__name__
        seeded = is_seeded(params["random_state"], params["distributed"], params["device"])
        takes_pairs = fitted is None or getattr(fitted.inputs, "form", "texts") != "texts"
        head = known.head(self._head)
        return Reader(
            owner,
            head,
            module,
            self.loader_params,
            encodes,
            seeded,
            encode,
            known,
            layouts,
            takes_pairs,
        )

    def _current_core(self) -> Estimator:
        """Return the trained core, updated with the current `device` and `metrics`."""
        core = self.estimator_
        settings = self._core_settings
        core.device, core.metrics = settings.device, settings.metrics
        return core

    def _model(self) -> Model:
        return placed_model(self._current_core())

    def _source(self, X: Any) -> Source:
        return self._as_source(self._reader(self._fit_result()).unlabelled(X))

    def _labelled_source(self, X: Any, y: Any, sample_weight: Any) -> Source:
        # A fold of a search may have classes that training did not see.
        reader = self._reader(self._fit_result())
        return self._as_source(
            reader.labelled(X, y, sample_weight, scans=isinstance(X, list | LazyDataset))
        )

    def _as_source(self, examples: Examples, inputs: Input | None = None) -> Source:
        fitted = self._fitted
        task = fitted.core.head_.language_task
        examples = encoded(examples, inputs or fitted.inputs, type(self).__name__, task=task)
        return evaluation_source(examples, fitted.batch_size)

    @on_one_model
    def _respond(self, X: Any, method: str) -> Any:
        model, fitted = self._model(), self._fitted
        if model.head.language_task is not None and isinstance(fitted.inputs, TokenizedInput):
            return np.array(self._write(X, fitted.inputs), dtype=object)
        is_unread = is_pretrained(fitted.encode) or takes_dataset(
            X, self.loader_params, fitted.layouts, False
        )
        features = X if is_unread else read_features(X)
        is_small = isinstance(features, Dense) and 0 < len(features) <= fitted.batch_size
        if is_small and model.takes_float_matrix:
            matrix = fitted.inputs.prepare(features, type(self).__name__)
            return inference.quick_response(model, matrix, method)
        return self._respond_all(features, [method])[method]

    def _write(self, X: Any, texts: TokenizedInput) -> list[str]:
        """Return what a language model writes for each text, or in place of its masks."""
        model = self._model()
        inputs = texts.uncut() if model.head.language_task is Task.NEXT_TOKEN else texts
        source = self._as_source(self._reader(self._fitted).unlabelled(X), inputs)
        if model.head.language_task is not Task.MASKED_TOKEN:
            written = inference.generated(model, source)
            return texts.tokenizer.decode([row.tolist() for row in written])
        predicted = next(inference.responses(model, source, ["predict"], lazily=False))["predict"]
        return texts.filled_in(source.sample().features, predicted)

    @on_one_model
    def _respond_all(self, X: Any, methods: list[str]) -> dict[str, Any]:
        return next(inference.responses(self._model(), self._source(X), methods, lazily=False))


def core_settings(model: Predictor) -> Any:
    """Return the object that has the core's arguments, such as ``device``, as attributes."""
    return model._core_settings


def core_arguments(model: Predictor) -> dict[str, Any]:
    """Return the arguments that a fit's core would get, with the head for labels yet unseen."""
    return {**model._core_params(), "head": model._head()}


def fit_result(model: Predictor) -> Fitted:
    """Return all that the fit has left behind, or raise if there has been none."""
    return model._fit_result()


def as_features(model: Predictor, X: Any) -> Any:
    """Return X or, if it has to be loaded as a dataset, the inputs of its first batch."""
    fitted = model._fit_result()
    if is_pretrained(fitted.encode):
        return split_items(X, fitted.encode, has_label=False, name="X")[0]
    if not takes_dataset(X, model.loader_params, fitted.layouts, False):
        return X
    features = model._source(X).sample().features
    return map_leaves(lambda part: part.take(np.arange(len(part))), features)


def responses(model: Predictor, X: Any, methods: list[str]) -> dict[str, Any]:
    """Return the results of several methods, such as ``predict``, from one pass over X."""
    return model._respond_all(X, methods)
