"""Golden checkpoints of a user's module: ``python -m tests.golden.checkpoints``.

Each is from the middle of an epoch. A release's own code can write that release's files.
"""

import json

import numpy as np
import torch

import skestim
from tests.golden.write import NAMES, ROOT, ROWS, X, _Stop, small
from tests.support import Net

SETTINGS = {
    "scheduled": {"schedule": torch.optim.lr_scheduler.StepLR, "schedule_params": {"step_size": 1}},
    "averaged": {"average_decay": 0.8, "optimizer_params": {"momentum": 0.9}},
    "stopped": {"early_stopping": True, "validation_fraction": 0.25, "class_weight": "balanced"},
}


def trained(name, folder=None, *, hooks=None, resume=False):
    network = {"hidden": 3, "norm": True, "dropout": 0.2}
    model = small(skestim.TorchClassifier, Net, network, optimizer="sgd", **SETTINGS[name])
    model.set_params(model_dir=folder, keep_checkpoints=1, hooks=hooks, batch_size=4)
    return model.fit(X, NAMES, ROWS + 1, resume=resume)


def parameters_of(model):
    return torch.nn.utils.parameters_to_vector(model.module_.parameters()).tolist()


def main():
    folder = ROOT / f"v{skestim.storage.FORMAT_VERSION}" / "checkpoints"
    folder.mkdir()
    for name in SETTINGS:
        run = trained(name, folder / name, hooks=_Stop()).checkpoint_dir_
        (run / ".lock").unlink(missing_ok=True)
        run.rename(folder / name / "run")
    expected = {name: np.round(parameters_of(trained(name)), 6).tolist() for name in SETTINGS}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main()
