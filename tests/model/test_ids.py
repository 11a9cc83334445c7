"""An id outside its embedding is named before it is looked up, which would wreck a GPU."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from skestim import Estimator, TorchClassifier, heads
from tests.support import GPU

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param(GPU, marks=pytest.mark.gpu)])

RNG = np.random.default_rng(0)
IDS, Y = np.column_stack([RNG.integers(0, 20, 200), RNG.integers(0, 4, 200)]), np.arange(200) % 2
MESSAGE = "embedding shops has rows for the ids 0 to 3, and is asked for"


class Sales(nn.Module):
    def __init__(self):
        super().__init__()
        self.items, self.shops = nn.Embedding(20, 2), nn.Embedding(4, 2)

    def forward(self, x):
        return self.items(x[:, 0].long()) + self.shops(x[:, 1].long())


def with_shop(number):
    (ids := IDS.copy())[187, 1] = number  # It would fit the other table.
    return ids


def classifier(device, module=Sales, **arguments):
    return TorchClassifier(module, max_epochs=1, batch_size=8, device=device, **arguments)


def dataset(ids):
    return TensorDataset(torch.tensor(ids), torch.tensor(Y))


USES = {
    "fit": lambda model, ids: model.fit(ids, Y),
    "floats": lambda model, ids: model.set_params(encode=False).fit(ids.astype(float), Y),
    "dataset": lambda model, ids: model.fit(dataset(ids)),
    "validation": lambda model, ids: model.fit(IDS, Y, X_val=ids, y_val=Y),
    "partial_fit": lambda model, ids: model.fit(IDS, Y).partial_fit(ids, Y),
    "predict": lambda model, ids: model.fit(IDS, Y).predict(ids),
    "score": lambda model, ids: model.fit(IDS, Y).score(dataset(ids)),
    "stream": lambda model, ids: Estimator(
        Sales, heads.Classification(2), device=model.device
    ).train(lambda: zip(np.split(ids, 25), np.split(Y, 25), strict=True)),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("number", [4, -1])
def test_it_is_named_with_its_table(use, number, device):
    with pytest.raises(ValueError, match=f"{MESSAGE} {number}"):
        USES[use](classifier(device), with_shop(number))
    assert USES[use](classifier(device), IDS) is not None


def test_what_counts_is_what_a_batch_transform_makes(device):
    def clamped(x, y):
        return x.clamp(max=3), y

    model = classifier(device, batch_transform=clamped, early_stopping=False)
    assert model.fit(with_shop(9), Y).global_step_ == 25
    with pytest.raises(ValueError, match=MESSAGE):
        model.set_params(batch_transform=lambda x, y: (x.clamp(max=3) + 1, y)).fit(IDS, Y)


def test_a_module_that_folds_its_ids_is_not_refused(device):
    class Hashed(Sales):
        def forward(self, x):
            return super().forward(x % torch.full_like(x, 4))

    assert classifier(device, Hashed).fit(1000 * IDS + 1, Y).global_step_ == 25


def test_a_sequence_that_is_longer_than_the_table_of_positions(device):
    class Positioned(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.positions = nn.Embedding(9, 2), nn.Embedding(5, 2)

        def forward(self, ids):
            places = torch.arange(ids.shape[1], device=ids.device)
            return (self.tokens(ids) + self.positions(places)).mean(dim=1)

    rows = [[1, 2, 3][: 1 + row % 3] for row in range(200)]
    rows[150] = [2] * 7
    with pytest.raises(ValueError, match="embedding positions has rows for the ids 0 to 4"):
        classifier(device, Positioned).fit(rows, Y)
