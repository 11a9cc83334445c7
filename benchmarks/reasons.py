"""The time of `explain` beside that of the fit, and how far it is from the exact Shapley values.

The tables and splits are those of quality.py. "Module" is a ReLU network with two layers of 64.
Seconds are CPU seconds on one thread, for 1,000 test rows. The error is the root mean square of the
differences over that of the values, for a few rows. Their near-exact values come from `predict`
alone, with random orders of the columns and random training rows; "noise" is the error that those
have themselves. The baseline's distance from the mean prediction is in standard deviations.
"""

import common  # isort: skip

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from data import MAX_ROWS, TUNING, local_tables, public_tables
from sklearn.model_selection import train_test_split
from torch import nn

from skestim import TorchClassifier, TorchRegressor

N_ROWS, N_CHECKED = 1000, 6


def module(n_features, n_outputs):
    return nn.Sequential(
        nn.Linear(n_features, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, n_outputs)
    )


MODELS = {"default": {}, "module": {"module": module, "encode": True}}


def timed(function, *arguments):
    start = time.process_time()
    return function(*arguments), time.process_time() - start


def sampled_values(predict, row, X, n_orders, rng):
    """Return what each column adds when its turn comes, in each of some orders."""
    n_columns, table = X.shape[1], pd.concat([row, X], ignore_index=True)
    turns = rng.permuted(np.tile(np.arange(n_columns), (n_orders, 1)), axis=1)
    others = rng.integers(1, len(table), (n_orders, 1, 1))
    sources = np.where(turns[:, None] < np.arange(n_columns + 1)[:, None], 0, others)
    mixed = {name: table[name].array.take(sources[..., i].ravel()) for i, name in enumerate(X)}
    steps = np.diff(predict(pd.DataFrame(mixed)).reshape(n_orders, -1))
    return np.take_along_axis(steps, turns, axis=1)


def run(table, model_name, n_points):
    name, X, y, has_classes = table
    X, X_test, y, _ = train_test_split(
        X, y, test_size=0.25, random_state=0, stratify=y if has_classes else None
    )
    X, y, rows = X[:MAX_ROWS], y[:MAX_ROWS], X_test.iloc[np.arange(N_ROWS) % len(X_test)]
    kind = TorchClassifier if has_classes else TorchRegressor
    model, fit_seconds = timed(kind(device="cpu", random_state=0, **MODELS[model_name]).fit, X, y)
    reasons, seconds = timed(model.explain, rows)

    rng, n_orders = np.random.default_rng(0), max(n_points // X.shape[1], 40)
    samples, gaps, everything = [], [], (model.predict_proba if has_classes else model.predict)(X)
    for index in range(N_CHECKED):
        row, predict, usual = rows[index : index + 1], model.predict, everything
        if has_classes:
            label = 1 if len(model.classes_) == 2 else model.predict_proba(row).argmax()
            predict, usual = lambda x, at=label: model.predict_proba(x)[:, at], usual[:, label]
        samples.append(sampled_values(predict, row, X, n_orders, rng))
        gaps.append(abs(reasons["baseline"].iloc[index] - usual.mean()) / usual.std())
    exact = np.mean(samples, axis=1)
    errors = (reasons.to_numpy()[:N_CHECKED, :-1] - exact, np.std(samples, axis=1) / n_orders**0.5)
    error, noise = (np.linalg.norm(x) / np.linalg.norm(exact) for x in errors)
    figures = (fit_seconds, seconds, seconds / fit_seconds, error, noise, np.mean(gaps))
    return [name, X.shape[1], model_name, *(f"{figure:.2f}" for figure in figures)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, metavar="DATA")
    parser.add_argument("--tables", nargs="+")
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=list(MODELS))
    parser.add_argument("--points", type=int, default=20_000, help="for each near-exact row")
    arguments = parser.parse_args()
    common.print_machine()
    warnings.simplefilter("ignore")
    tables = local_tables(arguments.data) if arguments.data else public_tables(TUNING)
    tables = [table for table in tables if table[0] in (arguments.tables or table[:1])]
    TorchRegressor(module, max_epochs=1).fit(np.eye(4), np.arange(4))  # torch's own first imports.
    common.print_table(
        ["", "Columns", "Model", "Fit, s", "Explain, s", "Ratio", "Error", "Noise", "Baseline"],
        [run(table, model, arguments.points) for table in tables for model in arguments.models],
    )


if __name__ == "__main__":
    main()
