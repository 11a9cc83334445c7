"""Open all that the loop needs besides the model: data, metrics, hooks and checkpoints."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from skestim.core.checkpoints import Checkpoints, open_checkpoints
from skestim.core.config import TrainConfig
from skestim.core.identity import process_identity
from skestim.core.own_training import OwnTrainingHook, check_not_overruled
from skestim.core.replicas import Replicas, broadcast_parameters, check_own_gpus, check_same_fit
from skestim.core.state import TrainedState
from skestim.heads import goals
from skestim.hooks.protocol import TimeLimit, Validate, as_list, called_by_rank, listeners
from skestim.hooks.reporting import ProgressBar
from skestim.inputs.source import Feed, Source
from skestim.model.ids import IdCheck
from skestim.model.patterns import frozen
from skestim.objects.sameness import describe
from skestim.runtime.transfer import Failures


@dataclass(frozen=True)
class Plan:
    """What one call of ``train`` works with.

    Attributes
    ----------
    validates_members : bool
        Whether each member of an ensemble has validation rows of its own.
    validation_steps : int or None
        How many steps lie between validations within an epoch.
    goal : Goal
        What early stopping and the "plateau" schedule watch.
    frozen_layers : list of torch.nn.Module
        Normalisation layers that stay in evaluation mode.
    failures : list of str
        Why fast paths have failed in this call. The feeds and the optimizer add to it.
    """

    feed: Feed
    validation: Feed | None
    validates_members: bool
    validation_steps: int | None
    metrics: goals.Watched
    goal: goals.Goal
    hooks: list[Any]
    frozen_layers: list[torch.nn.Module]
    checkpoints: Checkpoints | None
    replicas: Replicas
    failures: Failures
    check_ids: IdCheck | None


@contextmanager
def open_plan(
    config: TrainConfig,
    state: TrainedState,
    source: Source,
    validation: Source | None,
    replicas: Replicas,
    last_folder: Path | None,
) -> Iterator[Plan]:
    """Yield the plan. A resumed run replaces the weights and the progress of `state`.

    `last_folder` is where the previous call wrote checkpoints.
    """
    model, hooks = state.model, [*state.hooks, *as_list(config.call_hooks)]
    check_not_overruled(config, model.traits)
    validation_steps = min((x.steps for x in hooks if isinstance(x, Validate)), default=None)
    if validation_steps is not None and validation is None:
        raise ValueError(
            "hooks.Validate has no rows to validate on. Give X_val or an eval_input_fn, or let "
            "early stopping hold some out."
        )
    if replicas.size > 1:
        _check_processes_agree(config, state, (source, validation), hooks, replicas)
    failures: Failures = []
    check_ids = IdCheck(model) if model.has_embeddings and model.device.type != "meta" else None

    def feed(data: Source, *, training: bool) -> Feed:
        is_changed_first = training and (config.batch_transform or config.train_step)
        format = replace(
            model.format(training=training, by_member=data.by_member),
            shard=replicas.shard,
            failures=failures,
            check_ids=None if is_changed_first else check_ids,
        )
        return data.open(format, training=training)

    with ExitStack() as cleanup:
        checkpoints = None
        if config.model_dir is not None:
            checkpoints = cleanup.enter_context(
                open_checkpoints(config, state, (source, validation), replicas, last_folder)
            )
        if config.resume:
            source.close()  # It was opened for the first epoch.
        broadcast_parameters(replicas, model.trainable)
        metrics = goals.recorded_metrics(model.head, config.metrics)
        goal = goals.Goal.of(model.head, config.monitor, metrics)
        if model.own_training is not None:
            hooks.insert(0, OwnTrainingHook(model.own_training, state.progress))
        hooks += [] if config.max_time is None else [TimeLimit(config.max_time)]
        hooks += [ProgressBar()] if config.verbose else []
        yield Plan(
            feed=feed(source, training=True),
            validation=None if validation is None else feed(validation, training=False),
            validates_members=validation is not None and validation.by_member,
            validation_steps=validation_steps,
            metrics=goals.add_watched(metrics, goal.metrics),
            goal=goal,
            hooks=called_by_rank(hooks, replicas.rank),
            frozen_layers=cleanup.enter_context(frozen(model.trainable, config.freeze)),
            checkpoints=checkpoints,
            replicas=replicas,
            failures=failures,
            check_ids=check_ids,
        )


def _check_processes_agree(
    config: TrainConfig,
    state: TrainedState,
    sources: tuple[Source, Source | None],
    hooks: list[Any],
    replicas: Replicas,
) -> None:
    shared = {
        "step": state.progress.step,
        "metrics": config.metrics,
        "checkpoints": [config.model_dir is None, config.checkpoint_steps, config.resume],
        "hooks": [
            bool(listeners(hooks, "on_batch_begin")),
            [x for x in hooks if isinstance(x, Validate)],
        ],
        **config.budget,
    }
    identity = process_identity(config, state, *sources)
    check_same_fit(replicas, identity | {name: describe(x) for name, x in shared.items()})
    check_own_gpus(replicas, state.model.device)
