"""The core estimator, which takes all its data from an `input_fn`."""

import copy
import inspect
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from sklearn.exceptions import NotFittedError
from torch import nn

from skestim.checks import is_auto
from skestim.core import docstrings
from skestim.core.config import LabelOptions, TrainConfig, TrainingOptions
from skestim.core.evaluation import evaluate, needs_loss
from skestim.core.launch import run_on_devices
from skestim.core.loop import Loop, taken_runner
from skestim.core.params import Parametrised
from skestim.core.plan import open_plan
from skestim.core.replicas import Replicas, joined, local_rank
from skestim.core.state import (
    Review,
    TrainedState,
    changed_arguments,
    lasting_arguments,
    next_state,
)
from skestim.heads import Head, goals
from skestim.inputs.source import Source
from skestim.inputs.streams import as_source
from skestim.model import inference
from skestim.model.model import Model
from skestim.model.modules import move_module, recompute_weights
from skestim.model.placement import suited_device
from skestim.model.units import in_units_of_labels
from skestim.model.warm_start import LeftOut
from skestim.objects.references import is_a, walk
from skestim.recipe import ModuleArgument
from skestim.runtime import interrupts
from skestim.runtime.devices import (
    DeviceAbsentError,
    device_advice,
    resolve_device,
    resolve_devices,
)
from skestim.runtime.randomness import fork_rng
from skestim.runtime.torch_settings import TorchDefaults, with_torch_defaults
from skestim.storage import dump, load
from skestim.storage.checkpoint_files import class_to_continue

_MOVING = threading.Lock()
_TRAINING_REMEDY = (
    "Lower batch_size, and raise accumulate_steps by the same factor to keep the gradient; or set "
    'precision="bfloat16"; or freeze a part of the module.'
)


class _Call(NamedTuple):
    """One call of ``train``. `last_folder` is where the call before it wrote checkpoints."""

    config: TrainConfig
    source: Source
    validation: Source | None
    last_folder: Path | None


@docstrings.documented(
    module=docstrings.MODULE,
    core=docstrings.CORE,
    random_state=docstrings.RANDOM_STATE,
    fitted=docstrings.FITTED,
)
@dataclass(repr=False, eq=False)
class Estimator(Parametrised, LabelOptions, TrainingOptions):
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

    module: ModuleArgument
    head: Head

    # A copy finds its own device, and must not write into the original's folder.
    _unsaved = ("_placed_for", "_last_folder", "_review")
    _review: Review | None = field(default=None, init=False)

    @property
    def module_(self) -> nn.Module:
        return self._trained().model.module

    @property
    def head_(self) -> Head:
        return self._trained().model.head

    @property
    def loss_(self) -> Any:
        head = self.head_
        losses = {key: output.prepared_loss.module for key, output in head.output_heads().items()}
        return next(iter(losses.values())) if head.has_joint_loss else head.join_outputs(losses)

    @property
    def history_(self) -> list[dict[str, Any]]:
        return self._trained().progress.history

    @property
    def global_step_(self) -> int:
        return self._trained().progress.step

    @property
    def best_epoch_(self) -> int | None:
        return self._trained().progress.best_epoch

    @property
    def hooks_(self) -> list[Any]:
        return self._trained().hooks

    @property
    def warm_start_report_(self) -> dict[str, list[str]] | None:
        return self._trained().warm_start_report

    @property
    def checkpoint_dir_(self) -> Path | None:
        return self._trained().checkpoint_dir

    @property
    def step_report_(self) -> str | None:
        return self._trained().step_report

    @interrupts.with_ctrl_c_watched
    @with_torch_defaults
    def train(
        self,
        input_fn: Any,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        max_steps: int | None = None,
        eval_input_fn: Any = None,
        patience: int | str | None = None,
        monitor: Any = "loss",
        hooks: Any = None,
        resume: bool | str = False,
    ) -> Self:
        """Continue training from where the last call stopped, for one epoch unless told otherwise.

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
            Like `steps`, but a total over all calls. Once it is reached, nothing happens.
        eval_input_fn : callable, optional
            What to validate on after each epoch.
        patience : int or "auto", optional
            Stop after this many epochs with no better validation, and restore the best weights.
            "auto" goes by the module's `Recipe`.
        monitor : metric or "loss", default="loss"
            What `patience`, the "plateau" schedule and ``ReduceLROnPlateau`` watch.
        hooks : Hook, function or list, optional
            More hooks, for this call. These are not copied.
        resume : bool or "auto", default=False
            Finish this same call from its newest whole checkpoint in `model_dir`. If there are
            checkpoints of other data, code or settings only, `True` refuses and "auto" starts
            afresh. "auto" also needs the same starting weights, hooks and budget.

        Returns
        -------
        self
        """
        if (epochs, steps, max_steps) == (None, None, None):
            epochs = 1
        source = as_source(input_fn)
        validation = None if eval_input_fn is None else as_source(eval_input_fn)
        config = self._config(
            epochs=epochs,
            steps=steps,
            max_steps=max_steps,
            patience=patience,
            monitor=monitor,
            call_hooks=hooks,
            resume=resume,
            reads_users_data=any(data and data.runs_users_code for data in (source, validation)),
        )
        if patience is not None and validation is None:
            raise ValueError("patience needs an eval_input_fn to watch.")
        if self.__sklearn_is_fitted__() and config.n_steps(self.global_step_) == 0:
            return self

        call = _Call(config, source, validation, getattr(self, "_last_folder", None))
        if config.distributed:
            self._train_here(call, resolve_device(self.device, local_rank()), shared=True)
        elif len(devices := resolve_devices(self.device)) > 1:
            self._train_in_new_processes(call, devices)
        else:
            self._train_here(call, devices[0], shared=False)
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
        return report(self, input_fn, goals.watched(self.head_, metrics))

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
        with TorchDefaults():
            source, model = _started(input_fn), placed_model(self)
        batches = inference.responses(model, source, list(inference.RESULT_NAMES), lazily=True)
        # Between batches the caller's code runs, with the caller's settings.
        results = iter(with_torch_defaults(partial(next, batches, None)), None)
        return (
            {inference.RESULT_NAMES[name]: values for name, values in b.items()} for b in results
        )

    def __sklearn_is_fitted__(self) -> bool:
        return "_state" in self._visible_attributes()

    def _for_serving(self) -> Self:
        twin = copy.copy(self)
        twin._state = self._trained().for_serving()
        drop_training_arguments(twin, twin.module_)
        return twin

    def _config(self, **arguments: Any) -> TrainConfig:
        trained = self.module_ if self.__sklearn_is_fitted__() else None
        resumed_dir = self.model_dir if arguments.get("resume") is True else None
        builds = class_to_continue(self.module, trained, resumed_dir)
        own = {name: getattr(self, name) for name in _ARGUMENTS}
        return TrainConfig(**own, builds=builds, **arguments)

    def _trained(self) -> TrainedState:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError("This Estimator is not trained yet. Call train first.")
        state: TrainedState = self._visible_attributes()["_state"]
        return state

    def _train_here(self, call: _Call, device: torch.device, *, shared: bool) -> None:
        """Run the loop in this process. If `shared`, it is one of several that make the fit.

        It trains a new state, which is kept only at the end, or after Ctrl-C if it has stepped.
        """
        config, source, validation, last_folder = call
        last = getattr(self, "_state", None)
        with (
            interrupts.delayed(),
            TorchDefaults(),  # Also in a process that has not come through `train`.
            closing(source),
            device_advice(_TRAINING_REMEDY),
            taken_runner() as run,
            joined(device) if shared else nullcontext(Replicas()) as replicas,
        ):
            state = next_state(config, last, source, device, replicas, self._review)
            try:
                with (
                    self._showing_to_hooks(lambda: {"_state": state, "_placed_for": self.device}),
                    open_plan(config, state, source, validation, replicas, last_folder) as plan,
                ):
                    loop = Loop(state.model, state.progress, config, plan)
                    run(loop)
            except KeyboardInterrupt:
                if state.progress.step > (0 if last is None else last.progress.step):
                    self._keep(state)
                raise
            state.step_report = "compiled" if config.uses_torch_compile else loop.step.report
            self._keep(state)

    def _keep(self, state: TrainedState) -> None:
        recompute_weights(state.model.module)
        state.model = in_units_of_labels(state.model)
        if state.checkpoint_dir not in (None, getattr(self, "checkpoint_dir_", None)):
            self._last_folder = state.checkpoint_dir  # The next call goes on writing there.
        self._state = state
        self._placed_for = self.device  # The `device` that the module was last moved for.

    def _train_in_new_processes(self, call: _Call, devices: list[torch.device]) -> None:
        if self.__sklearn_is_fitted__():
            changed_arguments(call.config, self._state)
        outcome = run_on_devices(partial(_train_replica, self, call), devices)
        if outcome.value is not None:
            state = load(outcome.value)
            state.built_from = lasting_arguments(call.config)
            move_module(state.model.trainable, devices[0])
            self._keep(state)
        if outcome.was_interrupted:
            raise KeyboardInterrupt


_ARGUMENTS = list(inspect.signature(Estimator).parameters)


def trained_state(core: Estimator) -> TrainedState:
    """Return all that training has left in an estimator."""
    return core._trained()


def drop_training_arguments(settings: Any, trained: nn.Module) -> None:
    """Take the hooks and all weights but the `trained` module's out of an estimator's arguments."""
    module, params = settings.module, settings.module_params
    has_weights = any(is_a(part, nn.Module | torch.Tensor) for part in walk([params]))
    builds_anew = (module is None or isinstance(module, type)) and not has_weights
    if not builds_anew or settings.hooks or settings.warm_start_from is not None:
        settings.hooks, settings.warm_start_from = None, LeftOut()
    if not builds_anew:
        settings.module, settings.module_params = trained, None


def placed_model(core: Estimator) -> Model:
    """Return a trained estimator's model, on the device that is asked for now."""
    model = core._trained().model
    if core._visible_attributes().get("_placed_for") != core.device:
        with _MOVING, TorchDefaults():
            try:
                device = resolve_devices(core.device)[0]
            except DeviceAbsentError as error:
                if hasattr(core, "_placed_for"):
                    raise
                device = torch.device("cpu")  # The model was loaded on another machine.
                warnings.warn(f"{error} Predicting on the CPU.", stacklevel=3)
            device = suited_device(model, device, is_chosen=not is_auto(core.device))
            move_module(model.trainable, device)
            recompute_weights(model.module)
            core._placed_for = core.device
    return model


def forked_rng(core: Estimator, seed: int) -> AbstractContextManager[None]:
    """Return the context for a pass of the trained module that may draw random numbers."""
    return fork_rng(placed_model(core).device, seed, python=core._config().seeds_python)


def initialize(core: Estimator, source: Source) -> None:
    """Build an estimator's model for this input, with its starting weights, and make no step."""
    config = core._config(reads_users_data=source.runs_users_code)
    device = resolve_devices(core.device)[0]
    state = next_state(config, None, source, device, Replicas(), core._review)
    state.model.trainable.eval()
    core._keep(state)


@contextmanager
def reviewed(core: Estimator, review: Review) -> Iterator[None]:
    """Within the block, show `review` the model that the estimator builds in this process."""
    core._review = review
    try:
        yield
    finally:
        del core._review


def continued(core: Estimator, params: dict[str, Any], *, restarts: bool) -> Estimator:
    """Return a twin with new arguments, to train on. If it `restarts`, it plans its rates anew."""
    twin = copy.copy(core)
    twin.__dict__.update(params)
    if restarts:
        progress = replace(twin._state.progress, schedule={}, mean_weights={})
        twin._state = replace(twin._state, progress=progress)
    return twin


def replace_state(core: Estimator, **fields: Any) -> None:
    """Give a trained estimator a `TrainedState` with some other fields."""
    core._state = replace(core._trained(), **fields)


def report(core: Estimator, input_fn: Any, metrics: goals.Watched) -> dict[str, Any]:
    """Return the loss, the step, these metrics, and those that the estimator always records."""
    metrics = goals.recorded_metrics(core.head_, core.metrics) | metrics
    results = measure(core, input_fn, goals.with_defaults(core.head_, metrics), loss=True)
    return {**results, "global_step": core.global_step_}


@with_torch_defaults
def measure(
    core: Estimator, input_fn: Any, metrics: goals.Watched, *, loss: bool
) -> dict[str, Any]:
    """Return just these metrics over one pass, and the loss if it is asked for."""
    model = placed_model(core)
    loss = loss or needs_loss(model.head, metrics)
    with closing(_started(input_fn)) as source:
        known = source.sample() if source.complete else source.all_labels()
        if known is not None and known.labels is not None:
            model = model.covering(known.labels)
        format = model.format() if loss else replace(model.format(), allow_larger=True)
        feed = source.open(format, training=False)
        with device_advice(inference.INFERENCE_REMEDY):
            return evaluate(inference.Inference(model), feed, metrics, loss=loss)


def _started(input_fn: Any) -> Source:
    """Begin a pass outside training. A ``DataLoader`` draws a seed then, even if it is in order."""
    source = as_source(input_fn)
    if not source.complete:
        with fork_rng(torch.device("cpu"), 0, python=False):
            source.sample()
    return source


def _train_replica(estimator: Estimator, call: _Call, device: torch.device) -> Any:
    """Do one process's part, and return the stored form of what it has trained."""
    with suppress(KeyboardInterrupt):  # The parent knows, and raises it again.
        # Use the unpickled estimator's own arguments, since its state is compared with those.
        arguments = {name: getattr(estimator, name) for name in _ARGUMENTS}
        if call.config.builds is call.config.module:
            arguments["builds"] = estimator.module
        config = replace(call.config, **arguments)
        estimator._train_here(call._replace(config=config), device, shared=True)
    return dump(estimator._state) if estimator.__sklearn_is_fitted__() else None
