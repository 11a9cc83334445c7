"""Fits beside other threads, and within other fits."""

# ruff: noqa: NPY002

import gc
import pickle
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from torch import nn
from torch.utils.data import TensorDataset

from skestim import (
    BatchedGridSearchCV,
    Estimator,
    TorchClassifier,
    TorchRegressor,
    array_input_fn,
    heads,
)
from skestim.hooks import Hook
from skestim.nn import MLP
from tests.support import Net, assert_same_weights, blobs, plane, run_python

X, Y = blobs()
NOISY = {"module_params": {"dropout": 0.5, "norm": True}, "random_state": 0}


def classifier(module=Net, **arguments):
    return TorchClassifier(module, **{"max_epochs": 3, "batch_size": 20} | arguments)


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result(timeout=60)


REQUESTS = {
    "predict_proba": lambda model: model.predict_proba(X),
    "one row": lambda model: model.predict_proba(X[:1]),
    "loss": lambda model: model.evaluate(X, Y)["loss"],
    "explain": lambda model: model.explain(X[:2]).to_numpy(),
    "samples": lambda model: model.predict_samples(X, 2),
    "pickle": lambda model: pickle.loads(pickle.dumps(model)).predict_proba(X),
    "steps": lambda model: model.global_step_,
}
TRAININGS = {
    "fit": lambda model: model.set_params(lr=0.05).fit(X, Y),
    "warm fit": lambda model: model.set_params(warm_start=True).fit(X, Y),
    "partial_fit": lambda model: model.partial_fit(X, Y),
}
SERVED = {}


def serve(run):
    if SERVED and run.global_step % 3 == 1:
        SERVED["answers"].append(in_another_thread(SERVED["request"]))


@pytest.mark.parametrize("training", TRAININGS)
def test_another_thread_sees_the_model_as_it_was_and_does_not_disturb_its_training(training):
    class Serves(Hook):
        on_batch_end = staticmethod(serve)

    alone, model = (classifier(**NOISY, max_epochs=1, hooks=Serves()).fit(X, Y) for _ in "12")

    def ask_all():
        return {kind: np.asarray(request(model)).tolist() for kind, request in REQUESTS.items()}

    before, answers = ask_all(), []
    SERVED.update(request=ask_all, answers=answers)
    try:
        TRAININGS[training](model)
    finally:
        SERVED.clear()
    assert answers == [before] * 2
    assert_same_weights(model, TRAININGS[training](alone))


class Sampling(Net):
    """It draws in evaluation mode too, as a variational autoencoder does."""

    def forward(self, x):
        return super().forward(x + torch.randn_like(x))


@pytest.mark.parametrize("has_predicted", [False, True])
@pytest.mark.parametrize("kind", ["predict_proba", "one row", "loss"])
def test_a_prediction_that_draws_takes_none_of_the_fits_numbers(kind, has_predicted):
    alone, model = (classifier(Sampling, **NOISY).fit(X, Y) for _ in "12")
    if has_predicted:
        model.predict(X)
    answers, is_done = [], threading.Event()

    def server():
        while not is_done.is_set():
            answers.append(REQUESTS[kind](model))

    def train(estimator):
        return estimator.set_params(warm_start=True, max_epochs=6).fit(X, Y)

    with ThreadPoolExecutor(1) as pool:
        serving = pool.submit(server)
        try:
            train(model)
        finally:
            is_done.set()
        serving.result()
    assert_same_weights(model, train(alone))
    assert len({np.asarray(answer).tobytes() for answer in answers}) > 1


def test_outside_a_fit_a_prediction_draws_from_the_global_generator():
    model = classifier(Sampling).fit(X, Y)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        first, second = model.predict_proba(X), model.predict_proba(X)
        torch.manual_seed(0)
        np.testing.assert_array_equal(model.predict_proba(X), first)
    assert not np.array_equal(first, second)


def test_a_server_gets_only_whole_models_while_they_are_trained_on():
    alone, model = (classifier(**NOISY).partial_fit(X, Y) for _ in "12")
    whole = {alone.predict_proba(X).tobytes()}
    whole |= {alone.partial_fit(X, Y).predict_proba(X).tobytes() for _ in range(15)}
    is_done = threading.Event()

    def answer():
        answers = {model.predict_proba(X).tobytes()}
        while not is_done.is_set():
            answers.add(model.predict_proba(X).tobytes())
        return answers

    with ThreadPoolExecutor(1) as pool:
        answers = pool.submit(answer)
        try:
            for _ in range(15):
                model.partial_fit(X, Y)
        finally:
            is_done.set()
    assert answers.result() <= whole
    assert_same_weights(model, alone)


def test_a_core_is_not_trained_for_other_threads_until_its_first_call_ends():
    seen = []

    def look(run):
        with pytest.raises(NotFittedError):
            in_another_thread(lambda: core.global_step_)
        seen.append(core.global_step_ == run.global_step)

    core = Estimator(Net, heads.Classification(3))
    core.train(array_input_fn(X, Y), epochs=2, hooks=look)
    assert seen == [True, True]


def noisy_regression():
    features, y = plane(400)
    return features, y + np.random.default_rng(1).normal(size=400) * np.exp(features[:, 0])


TENSORS = TensorDataset(torch.tensor(X).float(), torch.tensor(Y))
LEAVING_GENERATORS_ALONE = {
    "the default regressor": lambda: TorchRegressor(max_epochs=3, random_state=0).fit(
        *noisy_regression()
    ),
    "an unseeded regressor": lambda: TorchRegressor(max_epochs=3).fit(*noisy_regression()),
    "reasons and sets": lambda: [
        (model := TorchClassifier(max_epochs=3, random_state=0).fit(X, Y)).explain(X[:2]),
        model.conformalize(X, Y).predict_set(X),
        classifier(MLP, module_params={"dropout": 0.2}, random_state=0)
        .fit(X, Y)
        .predict_samples(X),
    ],
    "a ready module": lambda: classifier(MLP, random_state=0, compile=False).fit(X, Y),
    "torch's own parts": lambda: classifier(
        nn.Linear(4, 3), loss=nn.CrossEntropyLoss(), optimizer=torch.optim.SGD, random_state=0
    ).fit(TENSORS),
    "an unseeded module of the user's": lambda: classifier(hooks=lambda run: None).fit(X, Y),
    "a search": lambda: BatchedGridSearchCV(
        classifier(MLP, random_state=0), {"lr": [0.01, 0.1]}, cv=2
    ).fit(X, Y),
}


@pytest.mark.parametrize("case", LEAVING_GENERATORS_ALONE)
def test_another_thread_draws_the_numbers_that_it_would_without_the_fit(case):
    is_done = threading.Event()

    def draw():
        drawn = [(random.random(), np.random.rand())]
        while not is_done.wait(0.0002):
            drawn.append((random.random(), np.random.rand()))
        return [*drawn, (random.random(), np.random.rand())]

    LEAVING_GENERATORS_ALONE[case]()  # Libraries draw while they are imported.
    random.seed(0)
    np.random.seed(0)
    with ThreadPoolExecutor(1) as pool:
        drawn = pool.submit(draw)
        try:
            LEAVING_GENERATORS_ALONE[case]()
        finally:
            is_done.set()
    pythons, numpys = random.Random(0), np.random.RandomState(0)
    assert drawn.result() == [(pythons.random(), numpys.rand()) for _ in drawn.result()]


def test_fits_in_threads_are_those_that_are_made_one_by_one():
    models = [classifier(**NOISY | {"random_state": seed}) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda model: clone(model).fit(X, Y), models))
    for model, expected in zip(together, models, strict=True):
        assert_same_weights(model, expected.fit(X, Y))


def test_nested_fits_and_searches_end_and_change_neither_fit():
    code = """
        import faulthandler, joblib
        from sklearn.model_selection import GridSearchCV
        from skestim import BatchedGridSearchCV
        from tests.runtime.test_threads import NOISY, X, Y, classifier, in_another_thread
        from tests.support import assert_same_weights

        def search(kind, hooks=None, **options):
            model = classifier(**NOISY, max_epochs=1, hooks=hooks)
            return kind(model, {"lr": [0.01, 0.1]}, cv=2, **options).fit(X, Y).best_estimator_

        def search_in_threads():
            with joblib.parallel_config("threading"):
                return search(GridSearchCV, n_jobs=2)

        faulthandler.dump_traceback_later(200, exit=True)
        expected = search(GridSearchCV)
        inner = [
            lambda: search(BatchedGridSearchCV),
            lambda: in_another_thread(lambda: search(BatchedGridSearchCV)),
            search_in_threads,
        ]
        for function in inner:
            hook = lambda run: assert_same_weights(function(), expected)
            outer = classifier(**NOISY, max_epochs=1, lr=expected.lr, hooks=hook)
            assert_same_weights(outer.fit(X, Y), expected)
        def searching_once(features, labels, functions=[search_in_threads]):
            while functions:
                assert_same_weights(functions.pop()(), expected)
            return features, labels

        outer = classifier(**NOISY, max_epochs=1, lr=expected.lr, batch_transform=searching_once)
        assert_same_weights(outer.fit(X, Y), expected)
        function = inner[0]
        assert_same_weights(search(BatchedGridSearchCV, hook, error_score="raise"), expected)
        print("ended")
    """
    assert run_python(code) == "ended\n"


@pytest.mark.parametrize("use", ["fit", "search", "checkpoints", "optimizer", "subclass"])
def test_a_class_that_is_made_for_one_fit_is_freed_with_its_data(use, tmp_path):
    def trial():
        table = torch.ones(4)

        class Scaled(Net):
            def forward(self, x):
                return super().forward(x * table)

        class Descent(torch.optim.SGD):
            data = table

        class Subclass(TorchClassifier):
            data = table

        model = {
            "checkpoints": classifier(Scaled, model_dir=tmp_path),
            "optimizer": classifier(optimizer=Descent),
            "search": BatchedGridSearchCV(classifier(Scaled), {"lr": [0.01, 0.1]}, cv=2),
            "subclass": Subclass(Net, max_epochs=1),
        }.get(use, classifier(Scaled))
        model.fit(X, Y).predict(X)
        return weakref.ref(table)

    tables = [trial() for _ in range(3)]
    gc.collect()
    assert [table() for table in tables] == [None] * 3


def test_workers_stack_a_class_that_they_cannot_import():
    class Local(Net):
        def forward(self, x):
            return super().forward(x).tanh()

    model = classifier(Local, max_epochs=12, random_state=0, scoring="log_loss")
    here, in_workers = (
        BatchedGridSearchCV(model, {"lr": np.linspace(0.01, 0.03, 6)}, cv=2, n_jobs=n).fit(X, Y)
        for n in (1, 2)
    )
    assert {row["note"] for row in in_workers.stacks_} == {"stacked"}
    scores = (search.cv_results_["mean_test_score"] for search in (here, in_workers))
    np.testing.assert_allclose(*scores, rtol=1e-4)
