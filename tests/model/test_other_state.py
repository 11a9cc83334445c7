"""A fitted estimator in `warm_start_from`, and a checkpoint, bring more than a state dict."""

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator

from skestim import TorchClassifier
from tests.support import Net, blobs

X, Y = blobs()


class Stateful(Net):
    def __init__(self, n_features, n_outputs, dropout=0.0):
        super().__init__(n_features, n_outputs, dropout=dropout)
        self.projection = torch.randn(40, n_features) / 6
        self.order = np.random.default_rng().integers(0, n_features, 40)
        self.register_buffer("centre", torch.randn(40), persistent=False)
        self.seen = {"batches": 0}
        self.temperature = 1.0

    def forward(self, x):
        if self.training:
            self.seen["batches"] += 1
            self.temperature *= 1.01
            if not hasattr(self, "scale"):
                self.scale = x.std()
        x = (x[:, self.order] - self.centre) @ self.projection / getattr(self, "scale", 1)
        return super().forward(x) / self.temperature


@pytest.fixture(scope="module")
def donor():
    return TorchClassifier(Stateful, max_epochs=3, random_state=0).fit(X, Y)


@pytest.mark.parametrize("given", [lambda model: model, FrozenEstimator, lambda m: m.estimator_])
@pytest.mark.parametrize("arguments", [{}, {"module_params": {"dropout": 0.4}}])
def test_the_new_model_starts_as_the_donor_ended(donor, given, arguments):
    model = TorchClassifier(Stateful, warm_start_from=given(donor), random_state=1, **arguments)
    np.testing.assert_allclose(
        model.initialize(X, y=Y).predict_proba(X), donor.predict_proba(X), atol=1e-6
    )


def test_the_donor_is_left_as_it_was_and_a_changed_argument_holds(donor):
    arguments = {"module_params": {"dropout": 0.4}, "max_epochs": 1, "warm_start_from": donor}
    module = TorchClassifier(Stateful, **arguments).fit(X, Y).module_
    assert (donor.module_.seen["batches"], module.seen["batches"]) == (24, 32)
    assert module.body[3].p == 0.4


def test_with_other_classes_what_feeds_the_kept_weights_is_kept(donor):
    model = TorchClassifier(
        Stateful, warm_start_from=donor, warm_start_skip="missing", max_epochs=1
    )
    module = model.fit(X, Y % 2).module_
    assert module.last.out_features == 2
    assert torch.equal(module.projection, donor.module_.projection)
    assert torch.equal(module.centre, donor.module_.centre)


def test_a_state_dict_brings_only_itself(donor):
    model = TorchClassifier(Stateful, warm_start_from=donor.module_.state_dict())
    assert model.initialize(X, y=Y).module_.temperature == 1


def test_a_buffer_that_training_has_filled_comes_too():
    class Centred(Net):
        def __init__(self, n_features, n_outputs):
            super().__init__(n_features, n_outputs)
            self.register_buffer("centre", None)

        def forward(self, x):
            self.centre = x.mean(dim=0) if self.centre is None else self.centre
            return super().forward(x - self.centre)

    donor = TorchClassifier(Centred, max_epochs=1).fit(X, Y)
    model = TorchClassifier(Centred, warm_start_from=donor, max_epochs=1).fit(X + 1, Y)
    assert torch.equal(model.module_.centre, donor.module_.centre)


@pytest.mark.parametrize(("seed", "device"), [(0, "cpu"), (None, "cpu"), (0, ["cpu", "cpu"])])
def test_a_checkpoint_holds_it_too(seed, device, tmp_path):
    settings = {"schedule": "constant", "early_stopping": False, "random_state": seed}
    model = TorchClassifier(Stateful, max_epochs=2, model_dir=tmp_path, device="cpu", **settings)
    longer = clone(model).set_params(max_epochs=3, device=device)
    model.fit(X, Y).set_params(model_dir=None).partial_fit(X, Y)
    longer.fit(X, Y, resume=True)
    assert longer.module_.seen == {"batches": 24}
    rounding = 0 if device == "cpu" else 1e-5
    np.testing.assert_allclose(longer.predict_proba(X), model.predict_proba(X), 0, rounding)
