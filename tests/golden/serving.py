"""Write the golden files that are for serving: ``python -m tests.golden.serving``."""

import json

import numpy as np
import pandas as pd
import torch

from skestim import TableEncoder, TorchClassifier, TorchRegressor, heads, hooks, nn, storage
from tests.golden.write import FIT, ROOT, TEXTS, TINY, X, small

SHARES = np.exp(X[:, :3]) / np.exp(X[:, :3]).sum(axis=1, keepdims=True)
NAMES = ("raw", "soft", "table", "texts", "language")


def case(name):
    """Return an estimator and its data."""
    if name == "raw":
        sizes, head = {"hidden": 3, "n_outputs": 3}, heads.Raw(torch.nn.MSELoss())
        return small(TorchRegressor, nn.MLP, sizes, loss=head), X, SHARES.astype("f4")
    if name == "soft":
        return small(TorchClassifier, nn.MLP, {"hidden": 3}, hooks=hooks.Validate(2)), X, SHARES

    if name == "table":
        rows = np.arange(60)
        table = pd.DataFrame({"code": pd.Categorical(rows % 29)})
        table["day"] = pd.date_range("2020", periods=60, freq="13D", tz="Europe/Oslo")
        table["note"] = [f"{TEXTS[row % 24]} no. {row}" for row in rows]
        encode = TableEncoder(max_categories=3)
        return small(TorchRegressor, None, TINY, encode=encode), table, np.sin(rows / 5) + rows / 20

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
