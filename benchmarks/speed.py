"""A whole fit of a user's own module, beside the peers.

All train the same ReLU network with two hidden layers on 7 classes: Adam at a constant rate,
float32, shuffled, no validation, the same batch size and epochs. skestim replays its steps, also on
a GPU where that is not its default, unless a row says compile=False.
"""

import common  # isort: skip

import argparse
import warnings
from functools import cache, partial
from importlib.util import find_spec
from typing import NamedTuple

import limit
import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier
from torch import nn

from skestim import TorchClassifier
from skestim.hooks import Hook

N_CLASSES, LR = 7, 1e-3
PEERS = ["skorch"] if find_spec("skorch") else []
warnings.simplefilter("ignore", ConvergenceWarning)


class Workload(NamedTuple):
    rows: int
    features: int
    hidden: int
    batch: int
    epochs: int

    @property
    def n_steps(self):
        return self.epochs * self.rows // self.batch


WORKLOADS = {
    "tiny": Workload(512, 20, 64, 32, epochs=3),
    "small": Workload(8192, 20, 64, 32, epochs=10),
    "medium": Workload(32768, 54, 256, 256, epochs=5),
    "large": Workload(32768, 256, 1024, 1024, epochs=2),
}


class Net(nn.Module):
    def __init__(self, n_features, hidden):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(n_features, hidden),
            nn.ReLU(),
            nn.Linear(hidden, hidden),
            nn.ReLU(),
            nn.Linear(hidden, N_CLASSES),
        )

    def forward(self, x):
        return self.layers(x)


def make_data(work):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(work.rows, work.features)).astype(np.float32)
    return X, (X @ rng.normal(size=(work.features, N_CLASSES))).argmax(axis=1)


def skestim_model(work, device, compile="replay", **arguments):
    return TorchClassifier(
        Net,
        compile=compile,  # On the CPU, "replay" is the default.
        module_params={"hidden": work.hidden},
        optimizer="adam",
        lr=LR,
        schedule="constant",
        batch_size=work.batch,
        max_epochs=work.epochs,
        early_stopping=False,
        device=device,
        **arguments,
    )


def skorch_model(work, device):
    import skorch

    return skorch.NeuralNetClassifier(
        Net,
        module__n_features=work.features,
        module__hidden=work.hidden,
        criterion=nn.CrossEntropyLoss,
        optimizer=torch.optim.Adam,
        lr=LR,
        batch_size=work.batch,
        max_epochs=work.epochs,
        train_split=None,
        iterator_train__shuffle=True,
        verbose=0,
        device=device,
    )


def sklearn_model(work, device):
    return MLPClassifier(
        (work.hidden, work.hidden),
        alpha=0,
        learning_rate_init=LR,
        batch_size=work.batch,
        max_iter=work.epochs,
        n_iter_no_change=work.epochs,
    )


class PlainLoop(ClassifierMixin, BaseEstimator):
    """What one writes by hand: the data moves to the device once, and nothing is read back."""

    def __init__(self, work, device, lr=LR, weight_decay=0):
        self.work, self.device, self.lr, self.weight_decay = work, device, lr, weight_decay

    def fit(self, X, y):
        work, self.classes_ = self.work, np.arange(N_CLASSES)
        X, y = torch.from_numpy(X).to(self.device), torch.from_numpy(y).to(self.device)
        module = self.module_ = Net(work.features, work.hidden).to(self.device)
        optimizer = torch.optim.Adam(module.parameters(), self.lr, weight_decay=self.weight_decay)
        for _ in range(work.epochs):
            order = torch.randperm(len(X), device=self.device)
            for features, labels in zip(
                X[order].split(work.batch), y[order].split(work.batch), strict=True
            ):
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(module(features), labels)
                loss.backward()
                optimizer.step()
        loss.item()
        return self

    @torch.no_grad()
    def predict(self, X):
        return self.module_(torch.from_numpy(X).to(self.device)).argmax(dim=1).cpu().numpy()


def fitting(model, **arguments):
    return lambda work, X, y, device: model(work, device, **arguments).fit(X, y)


def present(contenders, device):
    """Leave out skorch where it is not installed, and what cannot use the device."""
    absent = ["skorch"] * (not PEERS) + ["scikit-learn"] * (device != "cpu")
    return {name: own for name, own in contenders.items() if not name.startswith(tuple(absent))}


@cache
def products_of(widths, n_rows, device):
    return limit.fastest_products(widths, n_rows, device)


def products_alone(work, X, y, device):
    calls = products_of((work.features, work.hidden, work.hidden, N_CLASSES), work.batch, device)
    for _ in range(work.n_steps):
        for call in calls:
            call()
    torch.ones((), device=device).item()  # This waits for a GPU.


class Tracker(Hook):
    def __init__(self):
        self.losses = []

    def on_batch_end(self, run):
        self.losses.append(run.loss)


CONTENDERS = {
    "skestim": fitting(skestim_model),
    "skestim, 3 metrics": fitting(skestim_model, metrics=["accuracy", "f1_macro", "log_loss"]),
    "skestim, a hook": fitting(skestim_model, hooks=Tracker()),
    "skestim, compile=False": fitting(skestim_model, compile=False),
    "skorch": fitting(skorch_model),
    "scikit-learn MLP": fitting(sklearn_model),
    "plain torch loop": fitting(PlainLoop),
    "the limit": products_alone,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5, help="ten times that for tiny")
    parser.add_argument("--epochs", type=int, help="in place of each workload's own")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    common.print_machine(*PEERS, device=arguments.device)

    contenders = present(CONTENDERS, arguments.device)
    columns = {}
    for size in arguments.workloads:
        work = WORKLOADS[size]._replace(epochs=arguments.epochs or WORKLOADS[size].epochs)
        X, y = make_data(work)
        for fit in contenders.values():  # First calls import and allocate.
            fit(work._replace(rows=1024, epochs=1), X[:1024], y[:1024], arguments.device)
        fits = {
            name: partial(fit, work, X, y, arguments.device) for name, fit in contenders.items()
        }
        seconds = common.times(fits, arguments.rounds * (10 if size == "tiny" else 1))
        columns[size] = common.column(seconds, 1e-6 * work.n_steps)
    print("Microseconds per step of a whole fit, and its time as a multiple of skestim's:\n")
    common.print_columns(columns)


if __name__ == "__main__":
    main()
