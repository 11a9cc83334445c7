"""Fits that are made both in one process and in several. Run as a script, it is one of several."""

import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from sklearn.model_selection import GridSearchCV
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import skestim
from skestim import Estimator, TorchClassifier, TorchRegressor, array_input_fn, heads, metrics
from skestim.hooks import Hook
from tests.support import Echo, Net, Tagger, blobs, plane, sequences

X, Y = blobs(97)  # The last batch of 16 has one row, so one process gets none.
X = X + np.random.default_rng(1).normal(size=X.shape)
WEIGHTS = np.random.default_rng(2).exponential(size=97)
TOKENS = sequences(97)
CORE = {"precision": "float64", "random_state": 0}
FIT = {"max_epochs": 4, "batch_size": 16, **CORE}


class Gated(Net):
    """Uses a layer for some rows only, so that in some steps one process alone has its gradient."""

    def __init__(self, n_features, n_outputs):
        super().__init__(n_features, n_outputs)
        self.rare, self.unused = nn.Linear(n_features, n_outputs), nn.Linear(1, 1)

    def forward(self, x):
        output, is_rare = super().forward(x), x[:, :1] > 6
        return output + is_rare * self.rare(x) if is_rare.any() else output


class StopInLastProcess(Hook):
    def on_batch_end(self, run):
        if run.global_step == 10 and run.rank == int(os.environ.get("WORLD_SIZE", 1)) - 1:
            run.stop()


def classifier(module=Net, **arguments):
    return TorchClassifier(module, **{**FIT, **arguments})


def loader(**options):
    data = TensorDataset(torch.tensor(X), torch.tensor(Y))
    return DataLoader(data, 15, **{k: v(data) if callable(v) else v for k, v in options.items()})


def watched(**where):
    import torchmetrics  # Here, so that the tests for a GPU can be collected without it.

    names = [
        "f1_macro",
        "roc_auc_ovr",
        "log_loss",
        torchmetrics.Accuracy("multiclass", num_classes=3),
    ]
    names.append(
        metrics.custom("odd", lambda y, p: float(np.median(y * p)), greater_is_better=True)
    )
    model = classifier(metrics=names, lr=0.3, max_epochs=30, patience=2, **where)
    return model.fit(X, Y)


def twice(**where):
    return classifier(**where).partial_fit(X[:50], Y[:50]).partial_fit(X[50:], Y[50:])


def five_rows(**where):
    logits, labels = [[1.0, 0]] + [[0, 1.0]] * 4, [1] * 5
    core = Estimator(Echo, heads.Classification(2), lr=0, metrics=["accuracy"], **CORE, **where)
    data = array_input_fn(logits, labels, batch_size=2)
    return core.train(data, eval_input_fn=data)


def from_parquet(**where):
    data = skestim.parquet_input_fn(
        "rows.parquet", feature_cols=list("abcd"), label_cols="y", weight_col="w", batch_size=97
    )
    return Estimator(Net, heads.Classification(3), **CORE, **where).train(
        data, epochs=3, eval_input_fn=data
    )


def write_parquet(folder):
    table = pd.DataFrame(X, columns=list("abcd")).assign(y=Y, w=WEIGHTS)
    table.to_parquet(folder / "rows.parquet", row_group_size=13)


SAME_AS_ALONE = {
    "uneven and empty shards": lambda **where: classifier(**where).fit(X, Y),
    "one row a batch": lambda **where: classifier(batch_size=1, max_epochs=1, **where).fit(
        X, Y, WEIGHTS
    ),
    "weights": lambda **where: classifier(class_weight="balanced", **where).fit(X, Y, WEIGHTS),
    "a wide network": lambda **where: classifier(module_params={"hidden": 10_000}, **where).fit(
        X, Y
    ),
    "regression": lambda **where: TorchRegressor(Net, **FIT, **where).fit(*plane(97)),
    "all options": lambda **where: classifier(
        accumulate_steps=2, clip_norm=0.1, average_decay=0.9, freeze="last.bias", **where
    ).fit(X, Y, WEIGHTS),
    "L-BFGS": lambda **where: classifier(
        optimizer=torch.optim.LBFGS,
        lr=0.1,
        optimizer_params={"max_iter": 3},
        batch_size=97,
        **where,
    ).fit(X, Y),
    "metrics and early stopping": watched,
    "ensemble": lambda **where: classifier(None, module_params={"n_members": 3}, **where).fit(X, Y),
    "tags": lambda **where: classifier(Tagger, **where).fit(TOKENS, TOKENS),
    "outputs": lambda **where: classifier(skestim.nn.MLP, **where).fit(
        X, {"a": Y, "b": Y % 2}, {"a": WEIGHTS}
    ),
    "sparse gradients": lambda **where: classifier(None, module_params={"hidden": 2}, **where).fit(
        sparse.random_array((97, 20_000), density=1e-3, random_state=0), Y
    ),
    "gradients of one process": lambda **where: classifier(Gated, **where).fit(X, Y),
    "a stop in one process": lambda **where: classifier(hooks=StopInLastProcess(), **where).fit(
        X, Y
    ),
    "partial_fit": twice,
    "a DataLoader": lambda **where: Estimator(Net, heads.Classification(3), **CORE, **where).train(
        loader(shuffle=True), epochs=3
    ),
    "parquet": from_parquet,
    "five rows": five_rows,
    "a search": lambda **where: (
        GridSearchCV(classifier(**where), {"lr": [0, 0.01]}, cv=2).fit(X, Y).best_estimator_
    ),
}


def rows_seen(**where):
    """Note each row of a Parquet file that this process trains on."""
    seen = []

    class Noting(Net):
        def forward(self, x):
            seen.append(x[:, 0].tolist())
            return super().forward(x)

    data = skestim.parquet_input_fn(
        "rows.parquet", feature_cols=list("abcd"), label_cols="y", batch_size=15, shuffle=True
    )
    Estimator(Noting, heads.Classification(3), **CORE, **where).train(data)
    return seen


def resumed(**where):
    settings = {"module_params": {"dropout": 0.3, "norm": True}, "checkpoint_steps": 4, **where}
    folder = f"runs-{os.environ['RANK']}"  # The processes share no disk.
    classifier(model_dir=folder, hooks=StopInLastProcess(), **settings).fit(X, Y, WEIGHTS)
    again = classifier(model_dir=folder, **settings).fit(X, Y, WEIGHTS, resume=True)
    return again, classifier(model_dir=f"{folder}/other", **settings).fit(X, Y, WEIGHTS)


def fail_in_one(**where):
    def hook(run):
        if run.rank == 1:
            raise KeyError("only here")

    classifier(hooks=hook, **where).fit(X, Y)


class Buffered(Net):
    def __init__(self, n_features, n_outputs):
        super().__init__(n_features, n_outputs)
        self.table = nn.Embedding(10, 4, max_norm=0.5)  # It changes the rows that it looks up.
        self.register_buffer("sparse", torch.eye(3).to_sparse(), persistent=False)
        self.register_buffer("expanded", torch.arange(4).expand(2, -1))
        self.register_buffer("short", torch.zeros(1, dtype=torch.int16))

    def forward(self, ids):
        self.short = ids.flatten().short()
        return super().forward(self.table(ids).mean(dim=1))


def rank():
    return int(os.environ["RANK"])


def from_stream(n_batches, **where):
    batches = [(X[i::6], Y[i::6]) for i in range(n_batches)]
    Estimator(Net, heads.Classification(3), **where).train(lambda: iter(batches))


ONLY_TOGETHER = {
    "odd buffers": lambda **where: classifier(Buffered, **where).fit(abs(X).astype(int), Y),
    "other scale": lambda **where: classifier(None, **where).fit(X * 2 ** rank(), Y),
    "other metrics": lambda **where: classifier(metrics=["accuracy"] * rank(), **where).fit(X, Y),
    "other stream": lambda **where: from_stream(4 + rank(), **where),
    "unseeded": lambda **where: classifier(
        module_params={"dropout": 0.3, "norm": True},
        early_stopping=True,
        random_state=None,
        verbose=True,
        **where,
    ).fit(X, Y),
    "rows seen": rows_seen,
    "other data": lambda **where: classifier(**where).fit(X[rank() :][:90], Y[:90]),
    "own sampler": lambda **where: Estimator(Net, heads.Classification(3), **where).train(
        loader(sampler=DistributedSampler)
    ),
    "diverges": lambda **where: classifier(lr=1e20, **where).fit(X, Y),
    "fails in one": fail_in_one,
    "resumed": resumed,
}

if __name__ == "__main__":
    import cloudpickle

    results = {}
    for name, case in (SAME_AS_ALONE | ONLY_TOGETHER).items():
        try:
            results[name] = case(distributed=True, device=sys.argv[1])
        except Exception as error:
            results[name] = error
    Path(f"results-{os.environ['RANK']}").write_bytes(cloudpickle.dumps(results))
