"""The core estimator. It knows `input_fn` only."""

import threading
import warnings
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from sklearn.exceptions import NotFittedError
from torch import nn

from skestim import docstrings
from skestim.checks import check_choice, is_same
from skestim.heads import Head
from skestim.heads.base import Survey
from skestim.inputs.source import Feed, Source
from skestim.inputs.streams import as_source
from skestim.nn.recipe import recipe_of
from skestim.params import Parametrised
from skestim.storage import storable
from skestim.training import evaluation, goals, inference
from skestim.training.checkpoints import Checkpoints
from skestim.training.devices import DeviceAbsentError, memory_advice, resolve_device
from skestim.training.handover import run_loop
from skestim.training.hooks import TimeLimit, as_list, copied
from skestim.training.identity import described, described_module
from skestim.training.loop import Loop, Plan
from skestim.training.model import Model
from skestim.training.modules import copy_weights, put_weights
from skestim.training.patterns import frozen
from skestim.training.precision import resolve_precision
from skestim.training.progress import Progress
from skestim.training.randomness import Purpose, borrowed_generators, derive, resolve_seed
from skestim.training.reporting import ProgressBar
from skestim.training.settings import Settings
from skestim.training.step import Execution
from skestim.training.stopping import Budget
from skestim.training.warm_start import load_weights, unfrozen, weights_of

_MOVING = threading.Lock()
_TRAINING_REMEDY = (
    "Lower batch_size, and raise accumulate_steps by the same factor to keep the gradient; or set "
    'precision="bfloat16"; or freeze a part of the module.'
)
_RESPONSE_KEYS = {
    "predict": "predictions",
    "predict_proba": "probabilities",
    "decision_function": "scores",
}


@storable
@docstrings.documented(
    module=docstrings.MODULE,
    core=docstrings.CORE,
    random_state=docstrings.RANDOM_STATE,
    fitted=docstrings.FITTED,
)
class Estimator(Parametrised):
    """A module, a head and an optimizer, trained from batches.

    An `input_fn` is any callable that returns an iterable of ``(features, labels)`` or
    ``(features, labels, weights)``; for prediction ``(features,)`` is enough. A torch
    ``DataLoader`` or ``Dataset`` may be passed in its place.

    Parameters
    ----------
    {module}
    head : Head
        The task, from `skestim.heads`.
    {core}
    {random_state}

    Attributes
    ----------
    {fitted}
    head_ : Head
        A copy of the head that has been fitted to the labels.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from skestim import Estimator, array_input_fn, heads, nn
    >>> X, y = load_iris(return_X_y=True)
    >>> core = Estimator(nn.MLP, heads.Classification(n_classes=3), random_state=0)
    >>> _ = core.train(array_input_fn(X, y, batch_size=32, shuffle=True), steps=200)
    >>> core.evaluate(array_input_fn(X, y))
    {'loss': 0..., 'accuracy': 0.9..., 'global_step': 200}
    """

    warm_start_report_: dict[str, list[str]] | None
    checkpoint_dir_: Path | None
    step_report_: str | None
    _model: Model
    _progress: Progress
    _built_from: dict[str, Any]  # The arguments of the last call that cannot simply change.
    _placed_for: Any  # The `device` that the module was last moved for.
    _own_folder: Path  # Where the last call wrote checkpoints.

    def __init__(
        self,
        module: Any,
        head: Head,
        *,
        module_params: dict[str, Any] | None = None,
        input_dtypes: Any = None,
        label_shapes: Any = None,
        optimizer: Any = "adamw",
        optimizer_params: dict[str, Any] | None = None,
        lr: float | str = "auto",
        weight_decay: float | str = "auto",
        param_groups: dict[str, dict[str, Any]] | None = None,
        schedule: Any = "auto",
        schedule_params: dict[str, Any] | None = None,
        clip_norm: float | str | None = "auto",
        accumulate_steps: int = 1,
        average_decay: float | None = None,
        freeze: str | list[str] | None = None,
        warm_start_from: Any = None,
        warm_start_skip: str | None = None,
        max_time: float | None = None,
        metrics: Any = None,
        hooks: Any = None,
        model_dir: Any = None,
        checkpoint_steps: int | None = None,
        keep_checkpoints: int = 3,
        device: Any = "auto",
        precision: Any = "auto",
        compile: bool | str = "auto",
        verbose: bool = False,
        random_state: Any = None,
    ) -> None:
        self.module = module
        self.head = head
        self.module_params = module_params
        self.input_dtypes = input_dtypes
        self.label_shapes = label_shapes
        self.optimizer = optimizer
        self.optimizer_params = optimizer_params
        self.lr = lr
        self.weight_decay = weight_decay
        self.param_groups = param_groups
        self.schedule = schedule
        self.schedule_params = schedule_params
        self.clip_norm = clip_norm
        self.accumulate_steps = accumulate_steps
        self.average_decay = average_decay
        self.freeze = freeze
        self.warm_start_from = warm_start_from
        self.warm_start_skip = warm_start_skip
        self.max_time = max_time
        self.metrics = metrics
        self.hooks = hooks
        self.model_dir = model_dir
        self.checkpoint_steps = checkpoint_steps
        self.keep_checkpoints = keep_checkpoints
        self.device = device
        self.precision = precision
        self.compile = compile
        self.verbose = verbose
        self.random_state = random_state

    @property
    def module_(self) -> nn.Module:
        return self._trained()._model.module

    @property
    def head_(self) -> Head:
        return self._trained()._model.head

    @property
    def history_(self) -> list[dict[str, Any]]:
        return self._trained()._progress.history

    @property
    def global_step_(self) -> int:
        return self._trained()._progress.step

    @property
    def best_epoch_(self) -> int | None:
        return self._trained()._progress.best_epoch

    def train(
        self,
        input_fn: Any,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        max_steps: int | None = None,
        eval_input_fn: Any = None,
        patience: int | None = None,
        monitor: Any = "loss",
        hooks: Any = None,
        resume: bool | str = False,
    ) -> Self:
        """Train on from where the last call stopped, for one epoch unless told otherwise.

        After an error the estimator is as it was. Ctrl-C keeps the last whole step.

        Parameters
        ----------
        input_fn : callable
            It is called again whenever it is exhausted.
        epochs : int, optional
            How many whole passes to add.
        steps : int, optional
            How many optimizer steps to add. If the last call ended within a pass over the same
            input, that pass goes on.
        max_steps : int, optional
            The same as a total. Once it is reached, nothing happens.
        eval_input_fn : callable, optional
            What to validate on after each epoch.
        patience : int, optional
            Stop after this many epochs with no better validation, and restore the best weights.
        monitor : metric or "loss", default="loss"
            What `patience` and the "plateau" schedule watch.
        hooks : Hook, function or list, optional
            More hooks, for this call. These are not copied.
        resume : bool or "auto", default=False
            Finish this same call from its newest whole checkpoint in `model_dir`. If there are
            checkpoints of other data or settings only, `True` refuses and "auto" starts afresh.

        Returns
        -------
        self
        """
        if (epochs, steps, max_steps) == (None, None, None):
            epochs = 1
        budget = Budget(epochs, steps, max_steps)
        check_choice("resume", resume, [True, False, "auto"])
        if patience is not None and eval_input_fn is None:
            raise ValueError("patience needs an eval_input_fn to watch.")
        if self.model_dir is None and (resume or self.checkpoint_steps is not None):
            raise ValueError("resume and checkpoint_steps need a model_dir for the checkpoints.")
        if self.warm_start_from is None and self.warm_start_skip is not None:
            raise ValueError("warm_start_skip would be ignored: there is no warm_start_from.")
        if self.__sklearn_is_fitted__() and budget.n_steps(self.global_step_) == 0:
            return self
        source = as_source(input_fn, training=True)
        validation = None if eval_input_fn is None else as_source(eval_input_fn, training=False)
        recipe = recipe_of(self.module)
        settings = Settings.of(self, recipe)

        with ExitStack() as stack:
            # The caller may have turned gradients off.
            for context in (torch.inference_mode(False), torch.enable_grad(), closing(source)):
                stack.enter_context(context)
            stack.enter_context(memory_advice(_TRAINING_REMEDY))
            stack.enter_context(self._all_or_nothing())
            self._prepare(source, whole_epochs=epochs is not None)
            checkpoints = None
            if self.model_dir is not None:
                watching = {"patience": patience, "monitor": monitor}
                identity = self._identity(source, validation, settings) | watching
                checkpoints = stack.enter_context(self._checkpoints(identity, budget, resume))
                if resume:
                    source.close()  # It was opened for the first epoch.

            model = self._model
            metrics = goals.recorded_metrics(model.head, self.metrics)
            goal = goals.Goal.of(model.head, monitor, metrics)
            hooks = self._hooks_for_call(hooks)
            plan = Plan(
                feed=source.open(model.format(training=True), training=True),
                validation=_validation_feed(validation, model),
                validates_members=validation is not None and validation.by_member,
                budget=budget,
                settings=settings,
                recipe=recipe,
                execution=Execution.of(self.precision, self.compile, hooks),
                metrics=goals.add_watched(metrics, goal.metrics),
                goal=goal,
                patience=patience,
                hooks=hooks,
                still=stack.enter_context(frozen(model.module, self.freeze)),
                checkpoints=checkpoints,
            )
            loop = Loop(model, self._progress, plan)
            run_loop(loop)
            self.step_report_ = "compiled" if self.compile is True else loop.step.captured.report
        return self

    def evaluate(self, input_fn: Any, *, metrics: Any = None) -> dict[str, Any]:
        """Return the loss, the metrics and ``global_step`` over one pass.

        Parameters
        ----------
        input_fn : callable
        metrics : metric, list or dict, optional
            What to compute besides the head's default and the estimator's `metrics`.

        Returns
        -------
        results : dict
        """
        return self._report(input_fn, goals.watched(self.head_, metrics))

    def predict(self, input_fn: Any) -> Iterator[dict[str, Any]]:
        """Yield results lazily, batch by batch, in the order of the rows.

        Parameters
        ----------
        input_fn : callable

        Yields
        ------
        results : dict of arrays
            ``"predictions"`` and, for a classifier, ``"probabilities"`` and the ``"scores"``
            behind them. With several outputs, each of these is a dict by output. Results per
            step are lists of arrays, each as long as its input.
        """
        source = as_source(input_fn, training=False)
        batches = inference.responses(
            self._placed_model(), source, list(_RESPONSE_KEYS), lazily=True
        )
        return ({_RESPONSE_KEYS[name]: values for name, values in b.items()} for b in batches)

    def __sklearn_is_fitted__(self) -> bool:
        return "_model" in vars(self)

    def __getstate__(self) -> dict[str, Any]:
        # A copy finds its own device, and must not write into the original's folder.
        return {k: v for k, v in vars(self).items() if k not in ("_placed_for", "_own_folder")}

    def _trained(self) -> Self:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError("This Estimator is not trained yet. Call train first.")
        return self

    def _report(self, input_fn: Any, metrics: goals.Watched) -> dict[str, Any]:
        metrics = goals.recorded_metrics(self.head_, self.metrics) | metrics
        results = self._evaluate(input_fn, goals.with_defaults(self.head_, metrics), loss=True)
        return {**results, "global_step": self.global_step_}

    def _evaluate(self, input_fn: Any, metrics: goals.Watched, *, loss: bool) -> dict[str, Any]:
        model = self._placed_model()
        with closing(as_source(input_fn, training=False)) as source:
            if source.complete and source.sample().labels is not None:
                model = model.covering(source.sample().labels)
            feed = source.open(model.format(), training=False)
            with memory_advice(inference.INFERENCE_REMEDY):
                return evaluation.evaluate(inference.Inference(model), feed, metrics, loss=loss)

    def _placed_model(self) -> Model:
        """Return the model, on the device that is asked for now."""
        model = self._trained()._model
        if getattr(self, "_placed_for", None) != self.device:
            with _MOVING:
                try:
                    device = resolve_device(self.device)
                except DeviceAbsentError as error:
                    if hasattr(self, "_placed_for"):
                        raise
                    device = torch.device("cpu")  # The model was loaded on another machine.
                    warnings.warn(f"{error} Predicting on the CPU.", stacklevel=3)
                model.module.to(device)
                self._placed_for = self.device
        return model

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        attributes, trained = dict(vars(self)), self.__sklearn_is_fitted__()
        if trained:
            model = self._model
            weights, place = copy_weights(model.module), (model.device, model.dtype)
        try:
            yield
        except BaseException as error:
            stepped = self.__sklearn_is_fitted__() and self.global_step_ > (
                attributes["_progress"].step if trained else 0
            )
            if not (isinstance(error, KeyboardInterrupt) and stepped):
                self.__dict__ = attributes
                if trained:
                    if (model.device, model.dtype) != place:
                        model.module.to(*place)
                    put_weights(model.module, weights)
            raise

    def _prepare(self, source: Source, *, whole_epochs: bool) -> None:
        """Build the model or bring it up to date, and make a `Progress` for this call."""
        device, dtype = resolve_device(self.device), resolve_precision(self.precision).weights
        trained = self.__sklearn_is_fitted__()
        progress = self._progress.copy() if trained else Progress(seed=0)
        if not trained or not is_same(self.random_state, self._built_from["random_state"]):
            progress.seed = resolve_seed(self.random_state)
        progress.begin_call(whole_epochs=whole_epochs)

        with borrowed_generators(device, progress.order_seed()):
            shapes = source.label_shapes if self.label_shapes is None else self.label_shapes
            survey = Survey(source.sample(), source.complete, shapes)
        model = self._updated_model(survey) if trained else self._new_model(survey, progress.seed)
        if dtype is not None:
            model.module.to(dtype)
        model.module.to(device)
        if not trained and self.warm_start_from is not None:
            self.warm_start_report_ = load_weights(
                model.module, self.warm_start_from, self.warm_start_skip
            )

        hooks = as_list(self.hooks)
        if not trained or not is_same(hooks, self._built_from["hooks"]):
            self.hooks_ = copied(hooks)
        self._built_from = {
            "module": self.module,
            "module_params": dict(self.module_params or {}),
            "warm_start_from": self.warm_start_from,
            "hooks": hooks,
            "random_state": self.random_state,
        }
        self._model, self._progress, self._placed_for = model, progress, self.device

    def _new_model(self, survey: Survey, seed: int) -> Model:
        self.warm_start_report_ = self.checkpoint_dir_ = self.step_report_ = None
        device = resolve_device(self.device)
        with borrowed_generators(device, derive(seed, Purpose.INITIALISATION)):
            model = Model.build(
                self.module, self.module_params, self.head, survey, self.input_dtypes
            )
        donor = unfrozen(self.warm_start_from)
        donor = getattr(donor, "estimator_", donor)
        if hasattr(donor, "head_"):
            model.head._follow(donor.head_)
        return model

    def _updated_model(self, survey: Survey) -> Model:
        now = {"module": self.module, "module_params": dict(self.module_params or {})}
        if self.warm_start_from is not None:
            now["warm_start_from"] = self.warm_start_from
        if changed := [name for name in now if not is_same(now[name], self._built_from[name])]:
            raise ValueError(
                f"{changed[0]} has changed, and a module that is already trained cannot follow. "
                f"Fit afresh, from its weights if you like."
            )
        head = self.head._fitted(survey, self._model.head)
        return replace(self._model, head=head, input_dtypes=self.input_dtypes)

    def _hooks_for_call(self, hooks: Any) -> list[Any]:
        limit = [] if self.max_time is None else [TimeLimit(self.max_time)]
        bar = [ProgressBar()] if self.verbose else []
        return [*self.hooks_, *as_list(hooks), *limit, *bar]

    def _identity(
        self, source: Source, validation: Source | None, settings: Settings
    ) -> dict[str, Any]:
        """Return all that a checkpoint must share with this call."""
        donor = None if self.warm_start_from is None else weights_of(self.warm_start_from)
        return {
            **source.identity(),
            "validation data": validation and validation.identity()["data"],
            "model (module or its parameters)": [
                described_module(self.module_),
                self.module_params,
            ],
            "warm_start_from": zlib.crc32(described(donor).encode()),
            "head or loss": self.head,
            "precision": [self._model.dtype, resolve_precision(self.precision).compute],
            "random_state": None if self.random_state is None else self._progress.seed,
            **vars(settings),
        }

    @contextmanager
    def _checkpoints(
        self, identity: dict[str, Any], budget: Budget, resume: bool | str
    ) -> Iterator[Checkpoints]:
        every, keep = self.checkpoint_steps, self.keep_checkpoints
        with closing(
            Checkpoints(self.model_dir, identity, vars(budget), every, keep)
        ) as checkpoints:
            progress = (
                checkpoints.resume(self.module_, among_others=resume == "auto") if resume else None
            )
            if progress is not None:
                budget.check_not_overrun(progress)
                self._progress = progress
            elif hasattr(self, "_own_folder"):
                checkpoints.claim(self._own_folder)
            try:
                yield checkpoints
            finally:
                if checkpoints.folder is not None:
                    self.checkpoint_dir_ = self._own_folder = checkpoints.folder


def _validation_feed(source: Source | None, model: Model) -> Feed | None:
    if source is None:
        return None
    return source.open(model.format(by_member=source.by_member), training=False)
