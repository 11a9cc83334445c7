import inspect

import numpy as np
import optuna
import pytest
from sklearn.model_selection import ParameterSampler, RandomizedSearchCV
from sklearn.pipeline import make_pipeline

from skestim import BatchedRandomizedSearchCV, TorchClassifier, TorchRegressor, search_space
from skestim.nn import TabularNet
from tests.support import blobs, plane


def test_both_forms_have_the_same_ranges_and_these_hold_the_defaults():
    trial = optuna.create_study().ask()
    space, recipe = search_space(), TabularNet.recipe
    assert search_space(trial) == trial.params
    assert trial.params.keys() == space.keys()
    for draw in ParameterSampler(space, 50, random_state=0):
        # Optuna warns of a value that is outside its distribution.
        assert search_space(optuna.trial.FixedTrial(draw)) == draw
    assert space["lr"].median() == pytest.approx(recipe.lr)
    assert space["weight_decay"].median() == pytest.approx(recipe.weight_decay)
    assert min(space["max_epochs"]) < recipe.n_epochs(10_000, 1) < max(space["max_epochs"])
    for name in ("dropout", "embedding_dim"):
        assert inspect.signature(TabularNet).parameters[name].default in space[f"module__{name}"]


@pytest.mark.parametrize("kind", [RandomizedSearchCV, BatchedRandomizedSearchCV])
def test_draws_train_in_a_pipeline(kind):
    model = make_pipeline(TorchClassifier(module_params={"n_members": 2}, random_state=0))
    split = [(np.arange(40), np.arange(40, 80))]
    space = search_space(prefix="torchclassifier__")
    search = kind(model, space, n_iter=2, cv=split, refit=False, random_state=0).fit(*blobs(80))
    assert search.cv_results_["mean_test_score"].min() > 0.9


def test_the_best_parameters_of_a_study_give_its_best_model():
    X, y = plane(80)

    def score(params):
        model = TorchRegressor(module_params={"n_members": 2}, random_state=0).set_params(**params)
        return model.fit(X[:40], y[:40]).score(X[40:], y[40:])

    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.RandomSampler(0))
    study.optimize(lambda trial: score(search_space(trial)), n_trials=2)
    assert score(study.best_params) == study.best_value > 0.9


def test_an_estimator_is_no_trial():
    with pytest.raises(TypeError, match="must be an Optuna trial, got TorchRegressor"):
        search_space(TorchRegressor())
