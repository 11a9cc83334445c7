"""What a few draws from search_space gain over the default model, and what pruning saves.

Each table gives 800 rows to train on, and of the rest up to 2,000 to choose a draw by and as many
to test it on. Errors are test log loss or RMSE, over that of the default model. The same draws are
then run under MedianPruner(n_startup_trials=3, n_warmup_steps=5). Seconds are CPU seconds.

DATA is a folder as for quality.py.
"""

import common  # isort: skip

import argparse
import time
import warnings
from pathlib import Path

import optuna
from data import local_tables
from sklearn.model_selection import train_test_split

from skestim import TorchClassifier, TorchRegressor, search_space
from skestim.hooks import OptunaPruning

N_TRAINING, N_HELD = 800, 2000


def compare(X, y, has_classes, n_trials):
    X, X_rest, y, y_rest = train_test_split(X, y, train_size=N_TRAINING, random_state=0)
    choosing, testing = ((X_rest[half::2][:N_HELD], y_rest[half::2][:N_HELD]) for half in (0, 1))
    kind, error = (TorchClassifier, "log_loss") if has_classes else (TorchRegressor, "rmse")

    def fitted(**params):
        return kind(scoring=error, device="cpu", random_state=0).set_params(**params).fit(X, y)

    def objective(trial):
        model = fitted(**search_space(trial), hooks=OptunaPruning(trial))
        trial.set_user_attr("ratio", model.score(*testing) / default)
        return model.score(*choosing)

    def search(pruner):
        sampler, start = optuna.samplers.RandomSampler(0), time.process_time()
        study = optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)
        study.optimize(objective, n_trials)
        return study, f"{study.best_trial.user_attrs['ratio']:.3f}", time.process_time() - start

    default = fitted().score(*testing)
    whole, best, seconds = search(optuna.pruners.NopPruner())
    pruned, best_left, fewer_seconds = search(optuna.pruners.MedianPruner(3, 5))
    worst = max(trial.user_attrs["ratio"] for trial in whole.trials)
    n_pruned = sum(trial.state == optuna.trial.TrialState.PRUNED for trial in pruned.trials)
    return [best, f"{worst:.3f}", f"{seconds:.0f}", n_pruned, best_left, f"{fewer_seconds:.0f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument(
        "--tables", nargs="+", default=["california_housing", "telco_churn", "satimage", "diamonds"]
    )
    parser.add_argument("--trials", type=int, default=8)
    arguments = parser.parse_args()
    common.print_machine("optuna")
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    with warnings.catch_warnings(action="ignore"):
        rows = [
            [name, *compare(*table, arguments.trials)]
            for name, *table in local_tables(arguments.data)
            if name in arguments.tables
        ]
    header = ["Table", "Chosen", "Worst", "Seconds", "Pruned", "Chosen with pruning", "Seconds"]
    common.print_table(header, rows)


if __name__ == "__main__":
    main()
