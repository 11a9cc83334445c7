"""The default model beside CatBoost and LightGBM, on real tables, with no tuning of either.

Each table is split with train_test_split(test_size=0.25, random_state=0), stratified for classes,
and the first 8,000 training rows are used. Error is TabArena's: 1 - AUC for two classes, log loss
for more, and RMSE over the target's deviation. Calibration is the expected calibration error over
15 bins of confidence. Seconds are those of the fit. The peers are told which columns are
categories. See data.py for the tables.
"""

import common  # isort: skip

import argparse
import time
import warnings
from itertools import product

import data
import numpy as np
import pandas as pd
import torch
from data import MAX_ROWS
from joblib import Parallel, delayed
from scipy.stats import gmean
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OrdinalEncoder

from skestim import TorchClassifier, TorchRegressor


def for_trees(X):
    """Make dates numbers, and categories text in which a missing value is a level."""
    dates = X.select_dtypes(["datetime", "datetimetz"])
    X = X.assign(**{name: dates[name].dt.as_unit("s").astype("int64") for name in dates})
    text = X.select_dtypes(exclude="number")
    return X.assign(**{name: text[name].astype(object).fillna("?").astype(str) for name in text})


def catboost(has_classes, seed, X):
    from catboost import CatBoostClassifier, CatBoostRegressor

    model = (CatBoostClassifier if has_classes else CatBoostRegressor)(
        cat_features=list(for_trees(X).select_dtypes(exclude="number")),
        random_seed=seed,
        thread_count=torch.get_num_threads(),
        verbose=False,
        allow_writing_files=False,
    )
    return make_pipeline(FunctionTransformer(for_trees), model)


def with_categories(X):
    """LightGBM takes the dtype "category", and refuses some characters in the names of columns."""
    X = for_trees(X).set_axis(range(X.shape[1]), axis=1).add_prefix("x")
    return X.astype(dict.fromkeys(X.select_dtypes(exclude="number"), "category"))


def lightgbm(has_classes, seed, X):
    from lightgbm import LGBMClassifier, LGBMRegressor

    kind = LGBMClassifier if has_classes else LGBMRegressor
    model = kind(random_state=seed, n_jobs=torch.get_num_threads(), verbose=-1)
    return make_pipeline(FunctionTransformer(with_categories), model)


def boosting(has_classes, seed, X):
    """Categories are native where they have few enough levels, and otherwise ordered codes."""
    text = for_trees(X).select_dtypes(exclude="number")
    native = [name for name in text if text[name].nunique() < 255]
    codes = make_column_transformer(
        (
            OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=np.nan),
            make_column_selector(dtype_exclude="number"),
        ),
        remainder="passthrough",
        verbose_feature_names_out=False,
    ).set_output(transform="pandas")
    kind = HistGradientBoostingClassifier if has_classes else HistGradientBoostingRegressor
    model = kind(categorical_features=native or None, random_state=seed)
    return make_pipeline(FunctionTransformer(for_trees), codes, model)


def ours(has_classes, seed, X):
    return (TorchClassifier if has_classes else TorchRegressor)(device="cpu", random_state=seed)


MODELS = {"skestim": ours, "CatBoost": catboost, "LightGBM": lightgbm, "boosting": boosting}


def run(model_name, table, seed):
    name, X, y, has_classes = table
    y = np.unique(y.astype(str), return_inverse=True)[1] if has_classes else y.to_numpy(float)
    X, X_test, y, y_test = train_test_split(
        X, y, test_size=0.25, random_state=0, stratify=y if has_classes else None
    )
    model = MODELS[model_name](has_classes, seed, X[:MAX_ROWS])
    with warnings.catch_warnings(action="ignore"):
        start = time.perf_counter()
        model.fit(X[:MAX_ROWS], y[:MAX_ROWS])
        result = {"table": name, "model": model_name, "seconds": time.perf_counter() - start}
        predicted = model.predict_proba(X_test) if has_classes else model.predict(X_test)
        return result | (class_errors if has_classes else number_errors)(y_test, predicted)


def number_errors(y, predicted):
    return {"error": root_mean_squared_error(y, predicted) / y.std()}


def class_errors(y, proba):
    confidence, right = proba.max(axis=1), proba.argmax(axis=1) == y
    gaps = np.bincount(np.minimum(15 * confidence, 14).astype(int), confidence - right)
    error = 1 - roc_auc_score(y, proba[:, 1]) if proba.shape[1] == 2 else log_loss(y, proba)
    return {"error": error, "calibration": np.abs(gaps).sum() / len(right)}


def report(results):
    means = pd.DataFrame(results).groupby(["table", "model"], sort=False).mean()
    for quantity in means:
        table = means[quantity].unstack(sort=False).dropna()
        rows = [[name, *(f"{value:.4g}" for value in row)] for name, row in table.iterrows()]
        common.print_table([quantity, *table], rows)
    errors, seconds = means["error"].unstack(), means["seconds"].unstack().sum()
    if "skestim" not in errors:
        return
    rows = []
    for peer in errors.columns.drop("skestim"):
        ratios = errors["skestim"] / errors[peer]
        rows.append(
            [
                peer,
                f"{gmean(ratios):.3f}",
                f"{(ratios < 1).sum()} of {len(ratios)}",
                f"{ratios.max():.3f} ({ratios.idxmax()})",
                f"{seconds['skestim'] / seconds[peer]:.2f}",
            ]
        )
    common.print_table(["skestim against", "Error", "Wins", "Worst table", "Time"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    data.add_choice(parser)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=list(MODELS))
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()
    common.print_machine(*(x.lower() for x in ("CatBoost", "LightGBM") if x in arguments.models))
    tables = data.chosen_tables(arguments)
    cases = product(range(arguments.seeds), tables, arguments.models)
    report(
        Parallel(arguments.jobs)(delayed(run)(model, table, seed) for seed, table, model in cases)
    )


if __name__ == "__main__":
    main()
