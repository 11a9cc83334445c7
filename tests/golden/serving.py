"""Write the golden files that are for serving: ``python -m tests.golden.serving``."""

import json

import numpy as np
import torch

from skestim import TorchClassifier, TorchRegressor, heads, hooks, nn, storage
from tests.golden.write import FIT, ROOT, X, small

SHARES = np.exp(X[:, :3]) / np.exp(X[:, :3]).sum(axis=1, keepdims=True)
NAMES = ("raw", "soft", "texts", "language")


def case(name):
    """Return an estimator and its data."""
    if name == "raw":
        sizes, head = {"hidden": 3, "n_outputs": 3}, heads.Raw(torch.nn.MSELoss())
        return small(TorchRegressor, nn.MLP, sizes, loss=head), X, SHARES.astype("f4")
    if name == "soft":
        return small(TorchClassifier, nn.MLP, {"hidden": 3}, hooks=hooks.Validate(2)), X, SHARES

    from tests.integrations import tiny

    module, y = (tiny.bert(), tiny.Y) if name == "texts" else (tiny.gpt(), None)
    return TorchClassifier(module, encode=tiny.tokenizer(), **FIT), tiny.TEXTS, y


def main():
    folder = ROOT / f"v{storage.FORMAT_VERSION}" / "serving"
    folder.mkdir()
    scores = {}
    for name in NAMES:
        model, *data = case(name)
        model.fit(*data).save(folder / f"{name}.safetensors", training_state=False)
        scores[name] = model.set_params(scoring="loss").score(*data)
    (folder / "expected.json").write_text(json.dumps(scores) + "\n")


if __name__ == "__main__":
    main()
