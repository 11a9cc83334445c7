"""A dataset of dicts with one input is a single array to the module, which keeps its name."""

import pytest
import torch
from torch.utils.data import StackDataset

from skestim import TorchClassifier
from tests.support import Net, blobs

X, Y = blobs(48)
ROWS = StackDataset(image=torch.tensor(X), label=torch.tensor(Y))


class Widening(Net):
    def forward(self, image):
        assert image.dtype == torch.bfloat16
        return super().forward(image.float())


def test_input_dtypes_may_name_it():
    TorchClassifier(Widening, input_dtypes={"image": torch.bfloat16}, max_epochs=1).fit(ROWS)


def test_a_factory_that_looks_its_size_up_by_name_is_told_why_it_fails():
    with pytest.raises(TypeError, match="'image', counts as a single array, so n_features is 4"):
        TorchClassifier(lambda n_features: Net(n_features["image"], 3)).fit(ROWS)
