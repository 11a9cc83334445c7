"""Conformal intervals and sets of the default model and of a user's module, at a coverage of 0.9.

The tables and splits are those of quality.py. A width is the mean width as a multiple of that of a
constant band around the same predictions, which is given the test rows' errors so that it covers
exactly as many. "Worst fifth" is the least coverage among fifths of the rows by their prediction.
"""

import common  # isort: skip

import argparse
import warnings
from pathlib import Path

import pandas as pd
from data import MAX_ROWS, TUNING, local_tables, public_tables
from sklearn.model_selection import train_test_split
from torch import nn

from skestim import TorchClassifier, TorchRegressor


def net(n_features, n_outputs):
    return nn.Sequential(nn.Linear(n_features, 64), nn.ReLU(), nn.Linear(64, n_outputs))


def intervals(model, X, y):
    (low, high), predicted = model.predict_interval(X).T, model.predict(X)
    inside, errors = pd.Series((low <= y) & (y <= high)), pd.Series(abs(y - predicted))
    constant = errors.quantile(inside.mean())
    fifths = pd.qcut(predicted, 5, labels=False, duplicates="drop")
    worst = [x.groupby(fifths).mean().min() for x in (inside, errors <= constant)]
    return inside.mean(), (high - low).mean() / (2 * constant), *worst


def sets(model, X, y):
    chosen = model.predict_set(X)
    return (chosen & (model.classes_ == y[:, None])).any(axis=1).mean(), chosen.sum(axis=1).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, metavar="DATA")
    parser.add_argument("--sets", action="store_true", help="the tables with classes")
    arguments = parser.parse_args()
    common.print_machine()
    kind, measure = (TorchClassifier, sets) if arguments.sets else (TorchRegressor, intervals)
    rows = []
    for name, X, y, has_classes in (
        local_tables(arguments.data) if arguments.data else public_tables(TUNING)
    ):
        if has_classes != arguments.sets:
            continue
        y = y.to_numpy(str if has_classes else float)
        X, X_test, y, y_test = train_test_split(
            X, y, test_size=0.25, random_state=0, stratify=y if has_classes else None
        )
        for title, params in {
            "default": {},
            "module": {"module": net, "early_stopping": True},
        }.items():
            with warnings.catch_warnings(action="ignore"):
                model = kind(device="cpu", random_state=0, **params).fit(X[:MAX_ROWS], y[:MAX_ROWS])
                try:
                    figures = measure(model, X_test, y_test)
                except ValueError as error:  # A tiny table holds out too few rows.
                    print(f"{name}, {title}: {error}")
                    continue
            rows.append([name, title, *(f"{x:.3f}" for x in figures)])
    header = ["Size"] if arguments.sets else ["Width", "Worst fifth", "Of the constant band"]
    common.print_table(["Table", "Model", "Coverage", *header], rows)


if __name__ == "__main__":
    main()
