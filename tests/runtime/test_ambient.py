"""The caller's autocast, grad mode, default dtype and default device do not reach skestim."""

import copy
import pickle
import threading
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from sklearn.base import clone

import skestim
from skestim import BatchedGridSearchCV, Estimator, TorchRegressor, array_input_fn, heads, nn
from tests.support import Net, assert_same_weights, built, plane

X, Y = plane(48)


@contextmanager
def setting(write, value, default):
    write(value)
    try:
        yield
    finally:
        write(default)


STATES = {
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "float64": lambda: setting(torch.set_default_dtype, torch.float64, torch.float32),
    "default_device": lambda: setting(torch.set_default_device, "meta", None),
    "device": lambda: torch.device("meta"),
}


def ambient():
    made = torch.ones(1, 1)
    return (made @ made).dtype, made.device, made.is_inference(), torch.is_grad_enabled()


@pytest.fixture(params=STATES)
def state(request):
    @contextmanager
    def entered():
        with STATES[request.param]():
            before = ambient()
            yield
            assert ambient() == before

    return entered


def core(module=Net, **arguments):
    return Estimator(module, heads.Regression(), random_state=0, **arguments)


def test_the_core_trains_evaluates_and_predicts_as_outside(state):
    def results():
        rows = array_input_fn(X, Y, batch_size=16)
        model, inside = core().train(rows, epochs=2), ambient()
        batches = [batch for batch in model.predict(rows) if ambient() == inside]
        return model, model.evaluate(rows), [batch["predictions"].tolist() for batch in batches]

    with state():
        model, *found = results()
        with pytest.raises(ValueError, match="diverged"):
            core(lr=1e30).train(array_input_fn(X, Y), epochs=3)
    expected_model, *expected = results()
    assert_same_weights(model, expected_model)
    assert found == expected


@pytest.mark.parametrize("module", [nn.MLP, built(4, 1, norm=True)], ids=["class", "instance"])
def test_what_is_stored_loaded_or_copied_trains_on_as_outside(state, module, tmp_path):
    rows = array_input_fn(X, Y, batch_size=16)
    model = core(module, model_dir=tmp_path / "runs").train(rows)
    with state():
        model.save(tmp_path / "model")
        twins = [
            skestim.load(tmp_path / "model", trusted=[Net]),
            pickle.loads(pickle.dumps(model)),
            copy.deepcopy(model),
            clone(model).train(rows, resume=True),
        ]
    model.train(rows)
    for twin in twins:
        assert_same_weights(twin.train(rows), model)


def test_a_module_with_its_own_autocast_sees_its_new_weights():
    class Mixed(Net):
        def forward(self, x):
            with torch.autocast("cpu"):
                return super().forward(x).float()

    rows = array_input_fn(X, Y, batch_size=16)
    with torch.autocast("cpu", torch.float16):
        model = core(Mixed).train(rows)
    assert_same_weights(model, core(Mixed).train(rows))


def test_the_default_dtype_comes_back_when_the_last_thread_has_finished():
    seen, actions = [], []
    inside, go_on = threading.Event(), threading.Event()

    class Acting(Net):
        def forward(self, x):
            if actions:
                actions.pop(0)()
            return super().forward(x)

    def start():
        thread.start()
        assert inside.wait(60)

    def wait():
        inside.set()
        assert go_on.wait(60)
        seen.append(torch.get_default_dtype())

    first, second = (TorchRegressor(Acting, max_epochs=1).fit(X, Y) for _ in "12")
    first.predict(X), second.predict(X)  # Only a model's first batch waits for other threads.
    thread = threading.Thread(target=second.predict, args=(X,))
    actions += [start, wait]
    with STATES["float64"]():
        first.predict(X)
        go_on.set()
        thread.join()
        assert [*seen, torch.get_default_dtype()] == [torch.float32, torch.float64]


@pytest.mark.parametrize("module", [Net, None])
def test_a_regressor_fits_predicts_and_scores_as_outside(state, module):
    def results():
        model = TorchRegressor(module, max_epochs=2, random_state=0).fit(X, Y).partial_fit(X, Y)
        arrays = model.predict(X[:1]), model.predict(np.tile(X, (9, 1))), model.predict_outputs(X)
        return model, model.score(X, Y), model.evaluate(X, Y), [a.tolist() for a in arrays]

    with state():
        model, *found = results()
    expected_model, *expected = results()
    assert_same_weights(model, expected_model)
    assert found == expected


def test_a_batched_search_is_stacked_and_scores_as_outside(state):
    def results():
        model = TorchRegressor(Net, max_epochs=8, batch_size=4, random_state=0)
        search = BatchedGridSearchCV(model, {"lr": [0.01, 0.02]}, cv=2, error_score="raise")
        return search.fit(X, Y).stacks_, search.cv_results_["mean_test_score"].tolist()

    with state():
        found = results()
    assert found == results()
    assert found[0] == [{"n_fits": 4, "note": "stacked"}]
