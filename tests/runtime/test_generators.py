"""One random_state covers the generators of torch, numpy and Python, and leaves them alone."""

# ruff: noqa: NPY002

import random
import sys

import numpy as np
import pytest
import torch

from skestim import BatchedGridSearchCV, Estimator, TorchClassifier, heads
from skestim.hooks import Hook
from tests.support import Net, assert_same_weights, blobs, run_python, weights_differ

X, Y = blobs()


class Noisy(Net):
    def __init__(self, n_features, n_outputs):
        super().__init__(n_features, n_outputs)
        self.shift = np.random.rand() + random.random()

    def forward(self, x):
        return super().forward(
            x + self.shift + (self.training and np.random.normal() + random.gauss())
        )


class Drawing(Hook):
    def on_train_begin(self, run):
        self.draws = []

    def on_batch_begin(self, run):
        self.draws.append((np.random.rand(), random.random(), torch.rand(()).item()))

    on_batch_end = on_epoch_end = on_batch_begin


def noisy_batches():
    for rows in np.random.permutation(120).reshape(12, 10):
        yield X[rows] + np.random.normal() + random.random(), Y[rows]


def classifier(module=Noisy, **arguments):
    return TorchClassifier(module, **{"max_epochs": 5, "random_state": 0} | arguments)


FITS = {
    "a module": lambda **given: classifier(**given).fit(X, Y),
    "a stream": lambda **given: Estimator(Net, heads.Classification(3), **given).train(
        noisy_batches, epochs=3
    ),
    "a search": lambda **given: (
        BatchedGridSearchCV(classifier(**given), {"lr": [0.01]}).fit(X, Y).best_estimator_
    ),
}


def seed_and_draw(seed, between=lambda: None):
    random.seed(seed)
    np.random.seed(seed)
    np.random.normal(), random.gauss()  # Each now holds a second value back.
    return between(), (np.random.normal(size=3).tolist(), random.gauss(), random.random())


@pytest.mark.parametrize("case", FITS)
def test_a_seed_covers_numpys_and_pythons_generators_and_puts_them_back(case):
    first, after = seed_and_draw(1, lambda: FITS[case](random_state=0))
    assert after == seed_and_draw(1)[1]
    assert_same_weights(first, FITS[case](random_state=0, hooks=Drawing()))
    assert weights_differ(first, FITS[case](random_state=1))


@pytest.mark.parametrize("module", [Net, Noisy])
def test_hooks_draw_new_numbers_each_time_and_the_same_in_each_fit(module):
    first, second = (classifier(module, hooks=Drawing()).fit(X, Y).hooks_[0].draws for _ in "12")
    assert first == second
    assert np.unique(first).size == np.size(first)


def test_a_fit_that_draws_from_numpy_resumes_within_an_epoch(tmp_path):
    class Stop(Hook):
        at = 11

        def on_batch_end(self, run):
            if run.global_step == Stop.at:
                raise KeyboardInterrupt

    model = classifier(model_dir=tmp_path, hooks=Stop())
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, Y)
    Stop.at = None
    assert_same_weights(model.fit(X, Y, resume=True), classifier().fit(X, Y))


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork")
def test_a_process_that_is_forked_during_a_fit_can_fit():
    code = """
        import os, signal, threading
        from skestim import TorchClassifier
        from skestim.hooks import Hook
        from tests.support import Net, blobs

        is_training, is_done = threading.Event(), threading.Event()
        class Pause(Hook):
            def on_batch_end(self, run):
                is_training.set()
                is_done.wait()

        def fit(**arguments):
            return TorchClassifier(Net, max_epochs=1, device="cpu", **arguments).fit(*blobs())

        threading.Thread(target=fit, kwargs={"hooks": Pause()}).start()
        is_training.wait()
        if not os.fork():
            signal.alarm(60)
            os._exit(fit().global_step_)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
        is_done.set()
    """
    assert run_python(code).split() == ["8"]
