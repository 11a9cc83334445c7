"""Ctrl-C, at any moment of a fit that writes checkpoints."""

# ruff: noqa: NPY002

import gc
import os
import random
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.data import Dataset

from skestim import TorchClassifier
from tests.support import Net, assert_same_weights, blobs, run_python

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it sends signals")

X, Y = blobs(96)


class Jittered(Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        return np.float32(X[row] + np.random.normal(0, 0.1)), Y[row]


def watch(run):
    with torch.no_grad():
        run.module.last.weight.norm()


NOISY = {"module": Net, "module_params": {"dropout": 0.2, "norm": True}}
FITS = [
    (NOISY, (X, Y)),
    (NOISY | {"compile": False, "precision": "bfloat16", "hooks": watch}, (X, Y)),
    (NOISY | {"early_stopping": True, "average_decay": 0.8, "accumulate_steps": 2}, (X, Y)),
    (NOISY | {"optimizer": torch.optim.RMSprop}, (Jittered(),)),
    ({"module_params": {"n_members": 2, "hidden": 8}}, (X, Y)),
]


def global_state():
    return {
        "grad": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "autocast": torch.is_autocast_enabled("cpu"),
        "modes": (_get_current_function_mode_stack(), _get_current_dispatch_mode_stack()),
        "settings": (torch.get_default_dtype(), torch.get_num_threads()),
        "tracing": (sys.gettrace(), sys.getprofile(), gc.isenabled()),
        "handler": signal.getsignal(signal.SIGINT),
        "torch's generator": torch.get_rng_state().tolist(),
        "generators": (random.getstate(), np.random.get_state()[1].tolist()),
    }


def is_interrupted(fit, seconds):
    """Press Ctrl-C after some seconds. Tell whether that was before the fit had ended."""
    timer, has_ended = threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGINT)), False
    try:
        timer.start()
        fit()
        has_ended = True
        time.sleep(60)
    except KeyboardInterrupt:
        timer.join()
        return not has_ended
    raise AssertionError("Ctrl-C was lost.")


def press_at_random(root, n_presses):
    def model(settings, **more):
        return TorchClassifier(**settings, batch_size=12, max_epochs=4, random_state=0, **more)

    unbroken = []
    for number, (settings, data) in enumerate(FITS * 2):  # The first calls import.
        start = time.perf_counter()
        fitted = model(settings, model_dir=Path(root, f"whole {number}"), checkpoint_steps=3)
        unbroken.append((fitted.fit(*data), time.perf_counter() - start))
    rng, before, n_done = np.random.default_rng(0), global_state(), 0
    for number in range(10 * n_presses):
        (settings, data), (expected, seconds) = FITS[number % 5], unbroken[5 + number % 5]
        broken = model(settings, model_dir=Path(root, str(number)), checkpoint_steps=3)
        n_done += is_interrupted(lambda: broken.fit(*data), rng.uniform(0, seconds))  # noqa: B023
        gc.collect()
        assert global_state() == before
        assert not list(Path(root, str(number)).rglob("*.partial"))
        if hasattr(broken, "module_"):
            assert np.isfinite(broken.predict_proba(X)).all()
        assert_same_weights(broken.fit(*data, resume="auto"), expected)
        if n_done == n_presses:
            break
    return n_done


@pytest.mark.parametrize("n_presses", [10, pytest.param(300, marks=pytest.mark.slow)])
def test_ctrl_c_at_random_leaves_torch_as_it_was_and_the_fit_resumes(n_presses, tmp_path):
    code = """
        import sys
        from tests.runtime.test_interrupts import press_at_random
        print(press_at_random(sys.argv[1], int(sys.argv[2])))
    """
    assert run_python(code, tmp_path, n_presses, timeout=900) == f"{n_presses}\n"


@pytest.mark.parametrize("n_presses", [1, 2, 3])
def test_ctrl_c_as_torch_closes_a_checkpoint_does_not_abort_python(n_presses, tmp_path):
    code = """
        import gc, signal, sys, torch
        from skestim import TorchClassifier
        from tests.support import Net, assert_same_weights, blobs

        writer = torch.serialization._open_zipfile_writer_buffer
        close = writer.__exit__

        def interrupted(self, *error):
            writer.__exit__ = close
            for _ in range(int(sys.argv[2])):
                signal.raise_signal(signal.SIGINT)
            return close(self, *error)

        writer.__exit__ = interrupted
        model = TorchClassifier(Net, model_dir=sys.argv[1], max_epochs=3, random_state=0)
        try:
            model.fit(*blobs())
        except KeyboardInterrupt:
            print("interrupted")
        gc.collect()
        expected = TorchClassifier(Net, max_epochs=3, random_state=0).fit(*blobs())
        assert_same_weights(model.fit(*blobs(), resume="auto"), expected)
    """
    assert run_python(code, tmp_path, n_presses) == "interrupted\n"


@pytest.mark.parametrize("place", ["hook", "dataset", "factory"])
def test_ctrl_c_ends_a_wait_in_the_users_code_at_once(place):
    def wait(*_):
        signal.raise_signal(signal.SIGINT)
        pytest.fail("It has gone on.")

    class Waiting(Jittered):
        n_read = 0

        def __getitem__(self, row):
            Waiting.n_read += place == "dataset"
            return wait() if Waiting.n_read > 400 else super().__getitem__(row)

    arguments = {"hook": {"hooks": wait}, "factory": {"module": wait}}.get(place, {})
    with pytest.raises(KeyboardInterrupt):
        TorchClassifier(**{"module": Net, "max_epochs": 9} | arguments).fit(Waiting())


def test_a_handler_of_the_programs_own_stays_in_charge():
    presses = []
    before = signal.signal(signal.SIGINT, lambda *_: presses.append(1))
    try:
        model = TorchClassifier(Net, max_epochs=2, hooks=lambda run: signal.raise_signal(2))
        assert len(model.fit(X, Y).history_) == len(presses) == 2
    finally:
        signal.signal(signal.SIGINT, before)
