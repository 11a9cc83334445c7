import copy
import pickle

import joblib
import numpy as np
import optuna
import pytest
from optuna.pruners import BasePruner, MedianPruner, NopPruner, SuccessiveHalvingPruner
from optuna.trial import TrialState
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import skestim
from skestim import Estimator, TorchClassifier, TorchRegressor, array_input_fn, heads, metrics
from skestim.hooks import Hook, OptunaPruning
from tests.support import Net, assert_same_weights, blobs, linear, plane

X, y = blobs()


class PruneOnceAt(BasePruner):
    """Like successive halving, it does not repeat a verdict."""

    def __init__(self, step):
        self.step = step

    def prune(self, study, trial):
        return trial.last_step == self.step


def new_trial(direction="minimize", pruner=None):
    return optuna.create_study(direction=direction, pruner=pruner or NopPruner()).ask()


def reported(trial):
    return trial.study.trials[trial.number].intermediate_values


def watched(trial, monitor=None, /, **settings):
    defaults = {"module": Net, "max_epochs": 4, "early_stopping": True, "random_state": 0}
    return TorchClassifier(hooks=OptunaPruning(trial, monitor), **defaults | settings)


def column(model, name, sign=1):
    return {row["epoch"]: sign * row[name] for row in model.history_}


@pytest.mark.parametrize(
    ("direction", "monitor", "settings", "name", "sign"),
    [
        ("minimize", None, {}, "val_loss", 1),
        ("maximize", "val_loss", {}, "val_loss", -1),
        ("maximize", "accuracy", {}, "val_accuracy", 1),
        ("minimize", "accuracy", {}, "val_accuracy", -1),
        ("maximize", "log_loss", {"metrics": "log_loss"}, "val_log_loss", -1),
        ("maximize", None, {"monitor": "accuracy"}, "val_accuracy", 1),
    ],
)
def test_each_epoch_is_reported_in_the_direction_of_the_study(
    direction, monitor, settings, name, sign
):
    trial = new_trial(direction)
    model = watched(trial, monitor, **settings).fit(X, y)
    assert reported(trial) == column(model, name, sign)


@pytest.mark.parametrize("direction", ["minimize", "maximize"])
@pytest.mark.parametrize("pruner", [MedianPruner(1), SuccessiveHalvingPruner(1)])
def test_poor_trials_are_pruned_and_good_ones_are_not(direction, pruner):
    def objective(trial):
        model = watched(trial, lr=trial.suggest_float("lr", 0, 1)).fit(X, y)
        return model.score(X, y) * (1 if direction == "maximize" else -1)

    study = optuna.create_study(direction=direction, pruner=pruner)
    for lr in (0.003, 1e-5, 0.03):
        study.enqueue_trial({"lr": lr})
    study.optimize(objective, n_trials=3)
    assert [trial.state.name for trial in study.trials] == ["COMPLETE", "PRUNED", "COMPLETE"]
    assert len(study.trials[1].intermediate_values) == 1


def test_a_pruned_fit_makes_no_more_steps_and_leaves_the_estimator_as_it_was():
    steps = []

    class Count(Hook):
        def on_batch_end(self, run):
            steps.append(run.epoch)

    model = watched(new_trial(pruner=PruneOnceAt(2)))
    with pytest.raises(optuna.TrialPruned):
        model.set_params(hooks=[model.hooks, Count()]).fit(X, y)
    assert set(steps) == {1, 2}
    with pytest.raises(NotFittedError):
        model.predict(X)


def test_a_fit_that_has_reached_its_end_is_kept():
    assert len(watched(new_trial(pruner=PruneOnceAt(4))).fit(X, y).history_) == 4


@pytest.mark.parametrize(
    "settings",
    [{"module": None, "module_params": {"n_members": 2}}, {"module_params": {"dropout": 0.2}}],
)
def test_watching_changes_neither_the_weights_nor_the_replay(settings):
    trial = new_trial()
    model = watched(trial, max_epochs=10, batch_size=8, **settings)
    plain = clone(model).set_params(hooks=None).fit(X, y)
    assert_same_weights(model.fit(X, y), plain)
    assert model.step_report_ == plain.step_report_
    assert plain.step_report_.startswith("replayed")
    assert reported(trial) == column(plain, "val_loss")


def test_trials_of_other_lengths_are_reported_by_the_share_of_their_training():
    study = optuna.create_study(pruner=NopPruner())
    for n_epochs, epochs_at_steps in [(4, [1, 2, 3, 4]), (8, [2, 4, 6, 8]), (2, [1, 1, 2, 2])]:
        trial = study.ask()
        losses = column(watched(trial, max_epochs=n_epochs).fit(X, y), "val_loss")
        assert reported(trial) == {i: losses[epoch] for i, epoch in enumerate(epochs_at_steps, 1)}


def test_a_long_schedule_is_not_pruned_for_its_slow_start():
    def objective(trial):
        n_epochs = trial.suggest_int("n", 1, 40)
        model = watched(trial, max_epochs=n_epochs, schedule_params={"warmup": 0.3}, patience=40)
        return model.fit(X, y).history_[-1]["val_loss"]

    study = optuna.create_study(pruner=MedianPruner(1))
    for n_epochs in (4, 24):
        study.enqueue_trial({"n": n_epochs})
    study.optimize(objective, n_trials=2)
    assert study.best_params == {"n": 24}


def test_folds_share_the_trial_and_line_up_although_they_stop_early():
    trial = new_trial()
    model = make_pipeline(StandardScaler(), watched(trial, lr=0.0, patience=1))
    fits = cross_validate(model, X, y, cv=3, return_estimator=True)["estimator"]
    losses = [row["val_loss"] for fit in fits for row in fit[-1].history_]
    assert reported(trial) == dict(zip([1, 2, 5, 6, 9, 10], losses, strict=True))
    assert copy.deepcopy(fits[0])[-1].hooks_[0].trial is trial


@pytest.mark.parametrize("step", [2, 4, 6])
def test_pruning_passes_through_cross_validation(step):
    study = optuna.create_study(pruner=PruneOnceAt(step))
    study.optimize(lambda t: cross_val_score(watched(t), X, y, error_score="raise").mean(), 1)
    assert (study.trials[0].state, study.trials[0].last_step) == (TrialState.PRUNED, step)


def test_if_scikit_learn_swallows_the_pruning_no_more_folds_train_and_the_remedy_is_named():
    trial = new_trial(pruner=PruneOnceAt(2))
    with pytest.raises(ValueError, match='unless it is given error_score="raise"'):
        cross_val_score(watched(trial), X, y, cv=3)
    assert list(reported(trial)) == [1, 2]


def test_partial_fit_counts_on():
    trial = new_trial(pruner=PruneOnceAt(3))
    model = watched(trial, early_stopping="auto")
    for _ in range(3):
        model.partial_fit(X, y, X_val=X, y_val=y)
    with pytest.raises(optuna.TrialPruned):
        model.partial_fit(X, y, X_val=X, y_val=y)
    assert reported(trial) == column(model, "val_loss")


def test_a_resumed_fit_reports_the_epochs_that_are_left(tmp_path):
    first = new_trial(pruner=PruneOnceAt(2))
    with pytest.raises(optuna.TrialPruned):
        watched(first, model_dir=tmp_path).fit(X, y)
    second = first.study.ask()
    model = watched(second, model_dir=tmp_path).fit(X, y, resume="auto")
    assert list(reported(second)) == [3, 4]
    assert reported(first) | reported(second) == column(model, "val_loss")


@pytest.mark.parametrize("is_stream", [False, True])
def test_the_core_with_a_budget_of_steps(is_stream):
    trial, batches = new_trial("maximize"), array_input_fn(*plane(), batch_size=40)
    core = Estimator(linear, heads.Regression(), hooks=OptunaPruning(trial, "r2"), random_state=0)
    input_fn = (lambda: iter(batches())) if is_stream else batches
    core.train(input_fn, steps=8, eval_input_fn=batches)
    assert reported(trial) == column(core, "val_r2")


def test_trials_in_threads_report_what_they_would_alone():
    def objective(trial):
        return (
            watched(trial, module_params={"dropout": 0.2}, random_state=trial.number)
            .fit(X, y)
            .score(X, y)
        )

    studies = [optuna.create_study(pruner=NopPruner()) for _ in range(2)]
    for n_jobs, study in enumerate(studies, 1):
        study.optimize(objective, n_trials=4, n_jobs=n_jobs)
    alone, together = ([trial.intermediate_values for trial in study.trials] for study in studies)
    assert together == alone
    assert len(alone[3]) == 4


def test_a_model_is_stored_without_its_trial_and_trains_on(tmp_path):
    study = optuna.create_study(storage=f"sqlite:///{tmp_path}/study.db")
    trial = study.ask()
    model = watched(trial, module=None, max_epochs=2).fit(X, y)
    model.save(tmp_path / "model")
    joblib.dump(model, tmp_path / "pickled")
    for loaded in (
        skestim.load(tmp_path / "model", trusted=False),
        joblib.load(tmp_path / "pickled"),
    ):
        assert loaded.hooks.trial is loaded.hooks_[0].trial is None
        np.testing.assert_array_equal(loaded.predict_proba(X), model.predict_proba(X))
        assert_same_weights(loaded.fit(X, y), model)
    assert model.hooks.trial is trial
    assert list(reported(trial)) == [1, 2]


def test_after_the_study_the_same_code_refits_with_no_pruning():
    trial = new_trial(pruner=PruneOnceAt(1))
    trial.study.tell(trial, 0.0)
    for ended in (trial, trial.study.best_trial, optuna.trial.FixedTrial({})):
        assert len(watched(ended, early_stopping=False).fit(X, y).history_) == 4
    assert not reported(trial)


def test_a_copy_for_another_process_refuses_to_fit():
    sent = pickle.loads(pickle.dumps(watched(new_trial())))
    with pytest.raises(ValueError, match="cannot reach its trial from another process"):
        sent.fit(X, y)


@pytest.mark.slow
def test_worker_processes_and_a_list_of_devices_are_refused():
    with pytest.raises(ValueError, match="another process"):
        cross_val_score(watched(new_trial()), X, y, cv=2, n_jobs=2)
    with pytest.raises(ValueError, match="another process"):
        watched(new_trial(), device=["cpu", "cpu"]).fit(X, y)


@pytest.mark.filterwarnings("ignore:The metric 'odd' has no value")
@pytest.mark.parametrize(
    ("monitor", "settings", "message"),
    [
        (None, {"early_stopping": "auto"}, "needs validation rows.*early_stopping=True"),
        ("f1", {}, "cannot monitor 'f1': this fit records 'loss', 'accuracy'"),
        ("confusion_matrix", {"metrics": "confusion_matrix"}, "not a single number"),
        ("odd", {"metrics": metrics.custom("odd", lambda y, p: np.nan)}, "is NaN"),
    ],
)
def test_a_fit_with_nothing_to_report_is_refused(monitor, settings, message):
    with pytest.raises(ValueError, match=message):
        watched(new_trial(), monitor, **settings).fit(X, y)


def test_bad_arguments():
    study = optuna.create_study(directions=["minimize", "maximize"])
    with pytest.raises(ValueError, match="several objectives"):
        OptunaPruning(study.ask())
    with pytest.raises(TypeError, match="must be the Optuna trial"):
        OptunaPruning(study)
    with pytest.raises(TypeError, match="must be a name"):
        OptunaPruning(new_trial(), metrics.get("accuracy"))


def test_a_metric_of_one_of_several_outputs():
    trial, (features, target) = new_trial(), plane()
    hook = OptunaPruning(trial, "b_r2")
    model = TorchRegressor(max_epochs=2, hooks=hook, random_state=0)
    model.fit(features, {"a": target, "b": features[:, 0]})
    assert reported(trial) == column(model, "val_b_r2", -1)
