"""A search of 12 candidates on 5 folds, with the networks of `speed.py`, beside the peers.

The candidates are four learning rates by three decays. Scoring is timed too, and there is no refit.
"""

import common  # isort: skip

import argparse
from functools import partial

import speed
from sklearn.model_selection import GridSearchCV

from skestim import BatchedGridSearchCV

RATES, DECAYS = [3e-4, 1e-3, 3e-3, 1e-2], [0, 1e-4, 1e-3]
WORKLOADS = {
    "small": speed.WORKLOADS["small"],
    "short": speed.WORKLOADS["small"]._replace(rows=2560, epochs=4),
    "medium": speed.WORKLOADS["medium"]._replace(epochs=2),
}
# One of them, since each takes minutes.
BASELINE = (
    {"skorch, GridSearchCV": (GridSearchCV, speed.skorch_model, "lr", "optimizer__weight_decay")}
    if speed.PEERS
    else {"plain torch loop, GridSearchCV": (GridSearchCV, speed.PlainLoop, "lr", "weight_decay")}
)
CONTENDERS = {
    "skestim, batched": (BatchedGridSearchCV, speed.skestim_model, "lr", "weight_decay"),
    "skestim, GridSearchCV": (GridSearchCV, speed.skestim_model, "lr", "weight_decay"),
    **BASELINE,
    "scikit-learn MLP, GridSearchCV": (
        GridSearchCV,
        speed.sklearn_model,
        "learning_rate_init",
        "alpha",
    ),
}


def search(name, work, X, y, device, n_jobs):
    kind, model, rate, decay = CONTENDERS[name]
    grid = {rate: RATES, decay: DECAYS}
    kind(model(work, device), grid, n_jobs=n_jobs, refit=False, error_score="raise").fit(X, y)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["short"], help=", ".join(WORKLOADS))
    parser.add_argument("--jobs", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--epochs", type=int, help="in place of each workload's own")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    common.print_machine(*speed.PEERS, device=arguments.device)

    columns, names = {}, list(speed.present(CONTENDERS, arguments.device))
    for size in arguments.workloads:
        work = WORKLOADS[size]._replace(epochs=arguments.epochs or WORKLOADS[size].epochs)
        X, y = speed.make_data(work)
        for n_jobs in arguments.jobs:
            for name in names:  # First calls import, and start the workers.
                search(name, work._replace(epochs=1), X[:1280], y[:1280], arguments.device, n_jobs)
            runs = {n: partial(search, n, work, X, y, arguments.device, n_jobs) for n in names}
            seconds = common.times(runs, arguments.rounds)
            columns[f"{size}, n_jobs={n_jobs}"] = common.column(seconds, 1, digits=1)
    print("Seconds, and the multiple of the batched search's:\n")
    common.print_columns(columns)


if __name__ == "__main__":
    main()
