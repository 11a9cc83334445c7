"""The default model on later rows, beside CatBoost and LightGBM, with no tuning of any.

Each table is sorted by its column "when". The first 80% of the rows are trained on, and the others
predicted. The peers get the time, month, weekday, day of the year and hour, and the better of them
counts. Errors are as in quality.py. In the mean, a ratio counts as 0.5 at least. Coverage is that
of `predict_interval` at 0.9. See data.py for the tables.
"""

import common  # isort: skip

import argparse
import time
import warnings
from itertools import product

import data
import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from quality import catboost, class_errors, lightgbm, number_errors, ours
from scipy.stats import gmean


def with_calendar(X):
    when = X["when"].dt
    return X.assign(
        month=when.month, weekday=when.day_of_week, day=when.day_of_year, hour=when.hour
    )


MODELS = {"skestim": ours, "CatBoost": catboost, "LightGBM": lightgbm}


def run(model_name, table, seed):
    name, X, y, has_classes = table
    y = np.unique(y, return_inverse=True)[1] if has_classes else y.to_numpy(float)
    X, n_rows = X if model_name == "skestim" else with_calendar(X), int(0.8 * len(X))
    model, X_test, y_test = MODELS[model_name](has_classes, seed, X), X[n_rows:], y[n_rows:]
    with warnings.catch_warnings(action="ignore"):
        start = time.process_time()
        model.fit(X[:n_rows], y[:n_rows])
        result = {"table": name, "model": model_name, "seconds": time.process_time() - start}
        if has_classes:
            return result | {"error": class_errors(y_test, model.predict_proba(X_test))["error"]}
        if model_name == "skestim":
            low, high = model.predict_interval(X_test).T
            result["coverage"] = np.mean((low <= y_test) & (y_test <= high))
        return result | number_errors(y_test, model.predict(X_test))


def report(results):
    means = pd.DataFrame(results).groupby(["table", "model"], sort=False).mean()
    table = means["error"].unstack(sort=False)
    ratios = table["skestim"] / table[["CatBoost", "LightGBM"]].min(axis=1)
    coverage = means["coverage"].unstack(sort=False)["skestim"]
    table = table.assign(ratio=ratios, coverage=coverage)
    rows = [[name, *(f"{value:.3f}" for value in row)] for name, row in table.iterrows()]
    common.print_table(["Error", *table], rows)
    seconds = means["seconds"].unstack().sum()
    figures = {
        "Mean ratio": gmean(ratios.clip(lower=0.5)),
        "Worst ratio": ratios.max(),
        "Mean coverage": coverage.mean(),
        "Least coverage": coverage.min(),
        "Time over CatBoost's": seconds["skestim"] / seconds["CatBoost"],
    }
    common.print_table(list(figures), [[f"{value:.3f}" for value in figures.values()]])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    data.add_choice(parser)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()
    common.print_machine("catboost", "lightgbm")
    public = data.tuning_in_time if arguments.tuning else data.held_out_in_time
    tables = list(data.local_tables(arguments.data) if arguments.data else public())
    cases = product(range(arguments.seeds), tables, MODELS)
    report(
        Parallel(arguments.jobs)(delayed(run)(model, table, seed) for seed, table, model in cases)
    )


if __name__ == "__main__":
    main()
