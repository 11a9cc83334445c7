"""From an estimator's arguments and those of one call of ``train`` to the loop's `Plan`."""

import zlib
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from skestim.checks import check_choice
from skestim.inputs.source import Feed, Source
from skestim.nn.recipe import recipe_of
from skestim.runtime.transfer import Failures
from skestim.training import goals
from skestim.training.checkpoints import Checkpoints
from skestim.training.distributed.agreement import check_own_gpus, check_same_fit, make_alike
from skestim.training.distributed.replicas import Replicas
from skestim.training.hooks import TimeLimit, as_list, listeners
from skestim.training.identity import described, described_module
from skestim.training.patterns import frozen
from skestim.training.plan import Plan
from skestim.training.precision import resolve_precision
from skestim.training.randomness import borrowed_generators
from skestim.training.reporting import ProgressBar
from skestim.training.settings import Settings
from skestim.training.state import TrainedState
from skestim.training.step import Execution
from skestim.training.stopping import Budget
from skestim.training.warm_start import weights_of


@dataclass(frozen=True)
class Order:
    """The arguments of one call of ``train``. `folder` is where the last call wrote checkpoints."""

    source: Source
    validation: Source | None
    budget: Budget
    patience: int | None
    monitor: Any
    hooks: Any
    resume: bool | str
    folder: Path | None

    def check(self, estimator: Any) -> None:
        """Refuse arguments that would be ignored."""
        check_choice("resume", self.resume, [True, False, "auto"])
        if self.patience is not None and self.validation is None:
            raise ValueError("patience needs an eval_input_fn to watch.")
        if estimator.model_dir is None and (self.resume or estimator.checkpoint_steps is not None):
            raise ValueError("resume and checkpoint_steps need a model_dir for the checkpoints.")
        if estimator.warm_start_from is None and estimator.warm_start_skip is not None:
            raise ValueError("warm_start_skip would be ignored: there is no warm_start_from.")


@contextmanager
def planned(
    estimator: Any, state: TrainedState, order: Order, replicas: Replicas
) -> Iterator[Plan]:
    """Open all that the loop needs. A resumed run replaces the weights and progress of `state`."""
    model, recipe = state.model, recipe_of(estimator.module)
    settings = Settings.of(estimator, recipe)
    if replicas.size > 1:
        identity = _identity(estimator, state, order, settings, "fingerprint")
        identity |= {
            "step": state.progress.step,
            "metrics": estimator.metrics,
            "checkpoints": [estimator.model_dir is None, estimator.checkpoint_steps, order.resume],
            "hooks": bool(listeners([*state.hooks, *as_list(order.hooks)], "on_batch_begin")),
        }
        check_same_fit(replicas, identity | vars(order.budget))
        check_own_gpus(replicas, model.device)

    failures: Failures = []

    def feed(source: Source, *, training: bool) -> Feed:
        format = model.format(training=training, by_member=source.by_member)
        format = replace(format, shard=replicas.shard, failures=failures)
        return source.open(format, training=training)

    with ExitStack() as stack:
        checkpoints = None
        if estimator.model_dir is not None:
            checkpoints = stack.enter_context(
                _checkpoints(estimator, state, order, settings, replicas)
            )
        make_alike(replicas, model.module)
        metrics = goals.recorded_metrics(model.head, estimator.metrics)
        goal = goals.Goal.of(model.head, order.monitor, metrics)
        hooks = [*state.hooks, *as_list(order.hooks)]
        hooks += [] if estimator.max_time is None else [TimeLimit(estimator.max_time)]
        hooks += [ProgressBar()] if estimator.verbose else []
        yield Plan(
            feed=feed(order.source, training=True),
            validation=None if order.validation is None else feed(order.validation, training=False),
            validates_members=order.validation is not None and order.validation.by_member,
            budget=order.budget,
            settings=settings,
            recipe=recipe,
            execution=Execution.of(estimator.precision, estimator.compile, hooks),
            metrics=goals.add_watched(metrics, goal.metrics),
            goal=goal,
            patience=order.patience,
            hooks=[
                hook for hook in hooks if not (replicas.rank and getattr(hook, "_reports", False))
            ],
            still=stack.enter_context(frozen(model.module, estimator.freeze)),
            checkpoints=checkpoints,
            replicas=replicas,
            failures=failures,
        )


def _identity(
    estimator: Any, state: TrainedState, order: Order, settings: Settings, describe: str
) -> dict[str, Any]:
    """Return all that makes a fit this fit, with the data as the method `describe` tells it."""
    donor = None if estimator.warm_start_from is None else weights_of(estimator.warm_start_from)
    with borrowed_generators(torch.device("cpu"), 0):  # A dataset may draw.
        data = getattr(order.source, describe)()
        validation = order.validation and getattr(order.validation, describe)()["data"]
    # The names are stored with checkpoints.
    return {
        **data,
        "validation data": validation,
        "input_dtypes": estimator.input_dtypes,
        "model (module or its parameters)": [
            described_module(state.model.module),
            estimator.module_params,
        ],
        "warm_start_from": zlib.crc32(described(donor).encode()),
        "head or loss": estimator.head,
        "precision": [state.model.dtype, resolve_precision(estimator.precision).compute],
        "random_state": None if estimator.random_state is None else state.progress.seed,
        "patience": order.patience,
        "monitor": order.monitor,
        **vars(settings),
    }


@contextmanager
def _checkpoints(
    estimator: Any, state: TrainedState, order: Order, settings: Settings, replicas: Replicas
) -> Iterator[Checkpoints]:
    """Of several processes, the first alone reads and writes, so they need share no disk."""
    identity = _identity(estimator, state, order, settings, "identity")
    every, keep = estimator.checkpoint_steps, estimator.keep_checkpoints
    with closing(
        Checkpoints(estimator.model_dir, identity, vars(order.budget), every, keep)
    ) as own:
        progress = None
        if order.resume:
            if not replicas.rank:
                progress = own.resume(state.model.module, among_others=order.resume == "auto")
            progress = replicas.first(progress)
            order.source.close()  # It was opened for the first epoch.
        if progress is not None:
            order.budget.check_not_overrun(progress)
            state.progress = progress
        elif order.folder is not None and not replicas.rank:
            own.claim(order.folder)
        try:
            yield own
        finally:
            state.checkpoint_dir = own.folder or state.checkpoint_dir
        state.checkpoint_dir = replicas.first(state.checkpoint_dir)
