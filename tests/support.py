"""Modules, data and assertions that several test files use."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import torch
from torch import nn

from tests import forks, simulator

ROOT = Path(__file__).parents[1]
GPU = (torch.accelerator.current_accelerator(check_available=True) or torch.device("cuda")).type
NO_GPU = {"CUDA_VISIBLE_DEVICES": "", simulator.VARIABLE: ""}
REPLAY = {"compile": "replay"}  # The simulated device is one on which it is not the default.
REPLAYS_BY_DEFAULT = False


def gpu_has_float64():
    try:
        torch.zeros(1, dtype=torch.float64, device=GPU)
    except (RuntimeError, TypeError):
        return False
    return True


def tf32_flags():
    owners = (torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn)
    return [owner.fp32_precision for owner in owners]


class Net(nn.Module):
    def __init__(self, n_features, n_outputs, hidden=16, dropout=0.0, norm=False):
        super().__init__()
        self.body = nn.Sequential(
            nn.Linear(n_features, hidden),
            nn.BatchNorm1d(hidden) if norm else nn.Identity(),
            nn.ReLU(),
            nn.Dropout(dropout),
        )
        self.last = nn.Linear(hidden, n_outputs)

    def forward(self, x):
        return self.last(self.body(x))


def linear(n_features, n_outputs):
    return nn.Linear(n_features, n_outputs)


class Echo(nn.Module):
    """Returns its input, so that a test chooses the outputs. Train it with lr=0."""

    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return x + self.bias


class Annealed(Net):
    """Changes between epochs, and not in `forward`."""

    temperature = 16.0

    def train(self, mode=True):
        self.temperature = max(self.temperature / (1 + mode), 1)
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) / self.temperature


class Tagger(nn.Module):
    def __init__(self, n_features, n_outputs):
        super().__init__()
        self.table = nn.Embedding(n_features, n_outputs)

    def forward(self, ids):
        return self.table(ids)


def built(*args, seed=0, **kwargs):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return Net(*args, **kwargs)


def blobs(n_rows=120, n_classes=3, seed=0):
    rng = np.random.default_rng(seed)
    y = rng.permutation(n_rows) % n_classes
    return rng.normal(size=(n_rows, 4)) + 4 * np.eye(n_classes, 4)[y], y


def plane(n_rows=120, seed=0):
    X = np.random.default_rng(seed).normal(size=(n_rows, 4))
    return X, X @ [1.0, -2.0, 0.5, 0.0] + 3


def sequences(n_rows=60, longest=9, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(2, 10, rng.integers(1, longest + 1)).tolist() for _ in range(n_rows)]


def weights_of(model):
    module = model if isinstance(model, nn.Module) else model.module_
    return {name: value.detach().cpu().clone() for name, value in module.state_dict().items()}


def assert_same_weights(first, second, atol=0.0):
    first, second = (m if isinstance(m, dict) else weights_of(m) for m in (first, second))
    torch.testing.assert_close(first, second, rtol=0, atol=atol)


def weights_differ(first, second):
    first, second = (m if isinstance(m, dict) else weights_of(m) for m in (first, second))
    return any(not torch.equal(first[name], second[name]) for name in first)


def _environment(more):
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": paths, **(more or {})}


def start_python(code, *args, env=None, **options):
    """Start a new Python process that can import this file."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    return subprocess.Popen(command, env=_environment(env), text=True, **pipes)


def run_python(code, *args, timeout=300, cwd=None, env=None, bare=False):
    """Run `code` in a new process, and return what it has printed.

    That process has imported torch, pandas and scikit-learn already, which saves seconds, unless it
    is `bare` or has an `env` of its own.
    """
    if bare or env or simulator.kind() or not forks.IS_AVAILABLE:
        process = start_python(code, *args, cwd=cwd, env=env)
        out, err = process.communicate(timeout=timeout)
        status = process.returncode
    else:
        script, args = textwrap.dedent(code), list(map(str, args))
        status, out, err = forks.run(script, args, cwd, _environment(None), timeout)
    assert status == 0, err
    return out
