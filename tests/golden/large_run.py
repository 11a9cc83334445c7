"""A run of the default network on a table so large that its batches differ between releases."""

from pathlib import Path

import numpy as np

from skestim import TorchRegressor

FOLDER = Path(__file__).parent / "v2" / "large_run"
X = (np.arange(40_000) * 37 % 101)[:, None] / 101
Y = np.square(X[:, 0]) + np.arange(40_000) / 1e5


def model(folder, **arguments):
    return TorchRegressor(
        module_params={"n_members": 2, "hidden": 2, "embedding_dim": 0},
        model_dir=folder,
        keep_checkpoints=1,
        random_state=0,
        **arguments,
    )


def stop_after_two_epochs(run):
    if run.epoch == 2:
        run.stop()


if __name__ == "__main__":  # With the commit of release 0.2.0.
    print(model(FOLDER, hooks=stop_after_two_epochs).fit(X, Y).global_step_)
