"""Optuna: ask a trial for parameters, report to it, and end a fit if its pruner says so."""

import copy
import math
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Self
from weakref import WeakKeyDictionary

from skestim.checks import import_extra, listing
from skestim.heads.goals import Goal
from skestim.hooks.protocol import CallInfo, Hook, Run, call_info

_STEPS_IN_A_FIT = "skestim_steps_in_a_fit"  # A user attribute of the study.
_OTHER_PROCESSES = (
    "OptunaPruning cannot reach its trial from another process, or from a stored copy. Fit in the "
    "trial's own process, with no n_jobs and on one device, and run the trials in parallel "
    "instead; or remove the hook."
)


def suggest(
    trial: Any, rates: Mapping[str, Any], counts: Mapping[str, Any], choices: Mapping[str, Any]
) -> dict[str, Any]:
    """Ask a trial for floats and integers from log-uniform ranges, and for choices."""
    if not hasattr(trial, "suggest_float"):
        raise TypeError(
            f"trial must be an Optuna trial, got {type(trial).__name__}. For scikit-learn's "
            f"searches, call search_space() with none."
        )
    return {
        **{name: trial.suggest_float(name, *ends, log=True) for name, ends in rates.items()},
        **{name: trial.suggest_int(name, *ends, log=True) for name, ends in counts.items()},
        **{name: trial.suggest_categorical(name, values) for name, values in choices.items()},
    }


@dataclass
class _TrialProgress:
    """What the fits of one trial share: the last step reported, and whether to prune."""

    last_step: int = 0
    is_pruned: bool = False


_PROGRESS = WeakKeyDictionary[Any, _TrialProgress]()
_LOCK = threading.Lock()


class OptunaPruning(Hook):
    """Report validation results to an Optuna trial, and raise ``TrialPruned`` from a poor fit.

    It needs the extra ``optuna``. A value is negated where that makes better ones better for the
    study: one that maximizes gets minus the loss, and one that minimizes gets minus the accuracy.

    A step is an epoch of the study's first fit. A longer or a shorter fit is scaled to that
    length, so that trials are compared at the same share of their training. Further fits of one
    trial, such as folds, count on from there.

    Once the trial has ended the hook does nothing, and a stored model does not hold the trial.

    Parameters
    ----------
    trial : optuna.trial.Trial
        Of a study with one objective. With a ``FrozenTrial`` or a ``FixedTrial``, nothing is done.
    monitor : str, optional
        "loss", or the name of a metric that ``history_`` has for the validation rows. By default,
        what early stopping watches.
    """

    only_observes = rank_zero_only = True

    _reporter: "_Reporter | None" = None
    _has_lost_trial = False

    def __init__(self, trial: Any, monitor: str | None = None) -> None:
        trials = _optuna().trial
        if not isinstance(trial, trials.Trial | trials.FrozenTrial | trials.FixedTrial):
            raise TypeError(
                f"trial must be the Optuna trial that the objective is called with, got {trial!r}."
            )
        if _has_study(trial) and len(trial.study.directions) > 1:
            raise ValueError(
                "Optuna cannot prune a study with several objectives. Remove the hook, or make "
                "one objective of them."
            )
        if not isinstance(monitor, str | None):
            raise TypeError(
                f"monitor must be a name from history_, got {monitor!r}. List the metric in the "
                f"estimator's metrics, and name it here."
            )
        self.trial = trial
        self.monitor = monitor

    def on_train_begin(self, run: Run) -> None:
        if self._has_lost_trial:
            raise ValueError(_OTHER_PROCESSES)
        if _is_running(self.trial):
            call = call_info(run)
            if call.n_processes > 1:
                raise ValueError(_OTHER_PROCESSES)
            self._reporter = _Reporter(self.trial, _goal(call, self.monitor), call, run.epoch)

    def on_epoch_begin(self, run: Run) -> None:
        # Not at the end of an epoch: a fit that has nothing left to do is worth keeping.
        if self._reporter is not None:
            self._reporter.raise_if_pruned()

    def on_epoch_end(self, run: Run) -> None:
        if self._reporter is not None:
            self._reporter.report(run.history[-1])

    def on_train_end(self, run: Run) -> None:
        self._reporter = None

    def __getstate__(self) -> dict[str, Any]:
        # A trial holds its whole study. Before any fit, a pickle is on its way to a worker.
        is_lost = self._has_lost_trial or (_has_study(self.trial) and self.trial not in _PROGRESS)
        return {**vars(self), "trial": None, "_reporter": None, "_has_lost_trial": is_lost}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        memo[id(self.trial)] = self.trial
        vars(twin).update(copy.deepcopy({**vars(self), "_reporter": None}, memo))
        return twin

    def __repr__(self) -> str:
        trial = None if self.trial is None else f"<trial {self.trial.number}>"
        return f"{type(self).__name__}({trial}, monitor={self.monitor!r})"


class _Reporter:
    """Reports one fit, at steps that no other fit of its trial has."""

    def __init__(self, trial: Any, goal: Goal, call: CallInfo, epoch: int) -> None:
        self._trial, self._goal, self._call = trial, goal, call
        self._sign = 1 if trial.study.direction == _optuna().study.StudyDirection.MAXIMIZE else -1
        with _LOCK:
            self._n_steps = _steps_in_a_fit(trial.study, call.n_epochs) if call.n_epochs else 0
            self._progress = _PROGRESS.setdefault(trial, _TrialProgress())
            self._offset = self._progress.last_step
            # Also those that early stopping will leave unused, so that folds line up across trials.
            self._progress.last_step += self._n_steps
        self._step = self._step_after(epoch)

    def report(self, row: dict[str, Any]) -> None:
        score = self._goal.score({k[4:]: value for k, value in row.items() if k.startswith("val_")})
        if math.isnan(score):
            raise ValueError(
                "The metric that OptunaPruning reports is NaN on the validation rows, so it cannot "
                "tell trials apart. Validate on more rows, or monitor the loss."
            )
        steps = range(self._step + 1, self._step_after(row["epoch"]) + 1)
        for step in steps:
            self._trial.report(self._sign * score, step)
        self._step += len(steps)
        with _LOCK:
            self._progress.last_step = max(self._progress.last_step, self._step)
        if steps and self._trial.should_prune():
            self._progress.is_pruned = True

    def raise_if_pruned(self) -> None:
        if self._progress.is_pruned:
            error = _optuna().TrialPruned("Its validation results are poor.")
            error.add_note(
                'scikit-learn hides this from Optuna unless it is given error_score="raise".'
            )
            raise error

    def _step_after(self, epoch: int) -> int:
        n_done, n_epochs = epoch - self._call.first_epoch, self._call.n_epochs
        return self._offset + (n_done * self._n_steps // n_epochs if n_epochs else n_done)


def _steps_in_a_fit(study: Any, n_epochs: int) -> int:
    """Return the length of the study's first fit, which may be this one.

    By epoch, a long schedule lags behind a short one, and is pruned though it would end better.
    """
    if _STEPS_IN_A_FIT not in study.user_attrs:
        study.set_user_attr(_STEPS_IN_A_FIT, n_epochs)
    return int(study.user_attrs[_STEPS_IN_A_FIT])


def _goal(call: CallInfo, monitor: str | None) -> Goal:
    if call.validated is None:
        raise ValueError(
            "OptunaPruning needs validation rows, and this fit has none. Set early_stopping=True, "
            "or give X_val and y_val (to an Estimator, eval_input_fn)."
        )
    if monitor is None:
        return call.goal
    name = monitor.removeprefix("val_")
    if name not in (known := ["loss", *call.validated]):
        raise ValueError(
            f"OptunaPruning cannot monitor {monitor!r}: this fit records {listing(known)}. Name "
            f"one of these, or list the metric in the estimator's metrics."
        )
    return Goal({} if name == "loss" else {name: call.validated[name]})


def _has_study(trial: Any) -> bool:
    return hasattr(trial, "study")


def _is_running(trial: Any) -> bool:
    if not _has_study(trial):
        return False
    running = trial.study.get_trials(deepcopy=False, states=[_optuna().trial.TrialState.RUNNING])
    return any(other.number == trial.number for other in running)


def _optuna() -> ModuleType:
    return import_extra("optuna", "optuna")
