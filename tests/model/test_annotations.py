"""From Python 3.14, an annotation may name what is imported only for type checking."""

import pickle
import sys

import pytest
import torch
from torch import nn

from skestim import BatchedGridSearchCV, TorchClassifier
from skestim.hooks import Hook
from tests.support import Net, assert_same_weights, blobs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from torch import Tensor

    from skestim.hooks import Run

pytestmark = pytest.mark.skipif(sys.version_info < (3, 14), reason="needs deferred annotations")

X, Y = blobs()


def annotated(**more):
    class Typed(Net):
        scale: Tensor

        def __init__(self, n_features: int, n_outputs: int, start: Tensor | None = None):
            super().__init__(n_features, n_outputs)

            def squash(x: Tensor) -> Tensor:
                return x * len(self.body) / 4

            self.squash = squash

        def forward(self, x: Tensor) -> Tensor:
            return super().forward(self.squash(x))

    class Descent(torch.optim.AdamW):
        def __init__(self, params: list[Tensor], lr: float, weight_decay: float = 0):
            super().__init__(params, lr, weight_decay=weight_decay)

    class Watch(Hook):
        def on_epoch_end(self, run: Run) -> None:
            pass

    def loss(output: Tensor, target: Tensor) -> Tensor:
        return nn.functional.cross_entropy(output, target, reduction="none")

    def unchanged(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return features, labels

    parts = {"loss": loss, "optimizer": Descent, "hooks": Watch(), "batch_transform": unchanged}
    return TorchClassifier(Typed, **parts | SETTINGS | more)


SETTINGS = {"lr": 0.01, "weight_decay": 0, "max_epochs": 5, "random_state": 0}


def test_annotated_code_trains_is_resumed_and_is_stored(tmp_path):
    expected = TorchClassifier(Net, optimizer=torch.optim.AdamW, **SETTINGS).fit(X, Y)
    first, again = (annotated(model_dir=tmp_path).fit(X, Y, resume="auto") for _ in "12")
    assert first.checkpoint_dir_ == again.checkpoint_dir_
    loaded = pickle.loads(pickle.dumps(again))
    assert_same_weights(loaded.partial_fit(X, Y), expected.partial_fit(X, Y), atol=1e-5)


def test_annotated_code_is_stacked():
    model = annotated(optimizer="adamw", hooks=None, batch_transform=None, max_epochs=12)
    search = BatchedGridSearchCV(model, {"lr": [0.01, 0.02]}, cv=2).fit(X, Y)
    assert search.stacks_ == [{"n_fits": 4, "note": "stacked"}]
    assert search.best_estimator_.step_report_ == "replayed"
