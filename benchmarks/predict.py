"""`predict_proba` with the small network of `speed.py`, beside the peers; and of one row of a
mixed frame with the default model, beside CatBoost.
"""

import common  # isort: skip

from functools import partial

import numpy as np
import pandas as pd
import speed
from catboost import CatBoostClassifier

from skestim import TorchClassifier

MODELS = {
    "skestim": speed.skestim_model,
    "scikit-learn MLP": speed.sklearn_model,
    "skorch": speed.skorch_model,
}


def predict(model, X, n_calls):
    for _ in range(n_calls):
        model.predict_proba(X)


def mixed_frame(n_rows=5000):
    """Six columns of numbers, one with gaps, and ten of text, as `read_csv` would give them."""
    rng = np.random.default_rng(0)
    numbers = {f"number {i}": rng.lognormal(3, 1, n_rows).round(i % 3) for i in range(6)}
    sizes = [2, 2, 3, 3, 4, 5, 7, 9, 16, 40]
    codes = {f"text {i}": rng.integers(size, size=n_rows) for i, size in enumerate(sizes)}
    score = sum(np.log1p(x) for x in numbers.values()) + sum(x % 2 for x in codes.values())
    frame = pd.DataFrame(numbers | {k: [f"Level {x}" for x in v] for k, v in codes.items()})
    frame.loc[rng.random(n_rows) < 0.05, "number 0"] = np.nan
    return frame, score + rng.normal(size=n_rows) > np.median(score), list(codes)


def one_row_of_a_frame(n_calls=100):
    X, y, texts = mixed_frame()
    models = {
        "skestim": TorchClassifier(random_state=0, device="cpu").fit(X, y),
        "CatBoost": CatBoostClassifier(
            cat_features=texts, thread_count=1, verbose=False, allow_writing_files=False
        ).fit(X, y),
    }
    rows = [X[i : i + 1] for i in range(n_calls)]
    runs = {
        "skestim": lambda: [models["skestim"].predict(row) for row in rows],
        "CatBoost": lambda: [models["CatBoost"].predict(row, thread_count=1) for row in rows],
        "skestim's encoder alone": lambda: list(map(models["skestim"].encoder_.transform, rows)),
    }
    print("`predict` of one row of a mixed frame, at the defaults:\n")
    common.print_columns({"Microseconds": common.column(common.times(runs, 15), 1e-6 * n_calls)})


def main():
    common.print_machine("skorch", "catboost")
    work = speed.WORKLOADS["small"]._replace(rows=100_000, epochs=1)
    X, y = speed.make_data(work)
    models = {name: make(work, "cpu").fit(X[:8192], y[:8192]) for name, make in MODELS.items()}
    columns = {}
    for n_rows, n_calls, rounds in [(1, 200, 25), (100_000, 1, 7)]:
        runs = {name: partial(predict, m, X[:n_rows], n_calls) for name, m in models.items()}
        columns[f"{n_rows:,}"] = common.column(common.times(runs, rounds), 1e-6 * n_calls)
    print("Microseconds a call by the number of rows, and the multiple of skestim's:\n")
    common.print_columns(columns)
    one_row_of_a_frame()


if __name__ == "__main__":
    main()
