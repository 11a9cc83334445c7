import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import cross_val_score

from skestim import TorchClassifier, TorchRegressor
from skestim.hooks import Hook
from tests.support import Net, assert_same_weights, blobs, built, plane, weights_of

X, Y = blobs()
STILL = {"lr": 0, "max_epochs": 1}


@pytest.mark.parametrize(
    ("freeze", "moved"),
    [
        ("body", {"last"}),
        ("body.*", {"last"}),
        (["body.1.*", "last"], {"body.0"}),
        ("body.1.weight", {"body.0", "body.1", "last"}),
    ],
)
def test_frozen_layers_keep_their_weights_and_statistics(freeze, moved):
    module = built(4, 3, norm=True)
    model = TorchClassifier(module, freeze=freeze, weight_decay=0.1, max_epochs=2).fit(X, Y)
    before, after = weights_of(module), weights_of(model)
    assert {
        name.rpartition(".")[0] for name in after if (after[name] != before[name]).any()
    } == moved


@pytest.mark.parametrize("arguments", [{"freeze": "bdy.*"}, {"param_groups": {"bdy.*": {"lr": 1}}}])
def test_a_pattern_that_matches_nothing(arguments):
    with pytest.raises(ValueError, match=r"'bdy\.\*' .* matches no parameter.*'body\.0\.bias'"):
        TorchClassifier(Net, **arguments).fit(X, Y)


@pytest.mark.parametrize(
    "kind", ["estimator", "frozen", "module", "state dict", "file", "folder", "model_dir"]
)
def test_each_source_gives_the_fitted_weights(kind, tmp_path):
    donor = TorchClassifier(Net, model_dir=tmp_path / "runs", max_epochs=4, average_decay=0.5)
    donor.fit(X, Y, X_val=X, y_val=(Y + 1) % 3)
    assert donor.best_epoch_ < 4
    torch.save(donor.module_.state_dict(), tmp_path / "weights.pt")
    source = {
        "estimator": donor,
        "frozen": FrozenEstimator(donor),
        "module": donor.module_,
        "state dict": donor.module_.state_dict(),
        "file": str(tmp_path / "weights.pt"),
        "folder": donor.checkpoint_dir_,
        "model_dir": tmp_path / "runs",
    }[kind]
    before = weights_of(donor)
    assert_same_weights(TorchClassifier(Net, warm_start_from=source, **STILL).fit(X, Y), before)
    TorchClassifier(Net, warm_start_from=source, max_epochs=1).fit(X, Y)
    assert_same_weights(donor, before)


def test_a_fitted_estimator_passes_on_its_encoding_and_scaling():
    features, y = plane()
    frame = pd.DataFrame({"x": features[:, 1], "kind": np.where(features[:, 0] > 0, "a", "b")})
    donor = TorchRegressor(Net, max_epochs=3).fit(frame, 1000 * y)
    some = (frame["kind"] == "a").to_numpy()
    model = TorchRegressor(Net, warm_start_from=donor, **STILL).fit(frame[some], 1000 * y[some])
    np.testing.assert_array_equal(model.predict(frame), donor.predict(frame))


def test_only_a_frozen_estimator_survives_cloning():
    donor = TorchClassifier(Net, lr=0.05, max_epochs=20, random_state=0).fit(X, Y)
    model = TorchClassifier(Net, warm_start_from=FrozenEstimator(donor), **STILL)
    assert cross_val_score(model, X, Y, cv=2).min() > 0.9
    with pytest.raises(ValueError, match="FrozenEstimator"):
        cross_val_score(model.set_params(warm_start_from=donor), X, Y, error_score="raise")


def test_skipped_weights_need_leave_and_are_reported():
    source = {**weights_of(built(4, 5)), "spare": torch.ones(1)}
    del source["body.0.bias"]
    model = TorchClassifier(Net, warm_start_from=source, **STILL)
    for skip, named in [(None, "spare"), ("extra", "last.weight"), ("missing", "spare")]:
        with pytest.raises(ValueError, match=f"{named}.*warm_start_skip='both'"):
            model.set_params(warm_start_skip=skip).fit(X, Y)
    assert model.set_params(warm_start_skip="both").fit(X, Y).warm_start_report_ == {
        "loaded": ["body.0.weight"],
        "missing": ["body.0.bias"],
        "extra": ["spare"],
        "reshaped": ["last.weight", "last.bias"],
    }
    assert torch.equal(model.module_.body[0].weight, source["body.0.weight"])
    with pytest.raises(ValueError, match="no weight that fits"):
        model.set_params(warm_start_from={"spare": torch.ones(1)}).fit(X, Y)


def test_outputs_that_would_change_their_meaning_are_refused():
    donor = TorchClassifier(Net, max_epochs=1).fit(X, Y)
    with pytest.raises(
        ValueError, match="stand for 0, 1, 2, and here they would stand for 1, 2, 3"
    ):
        TorchClassifier(Net, warm_start_from=donor).fit(X, Y + 1)
    assert_same_weights(TorchClassifier(Net, warm_start_from=donor, **STILL).fit(X, Y + 10), donor)


def test_a_hook_can_unfreeze_between_epochs():
    seen = []

    def thaw(run):
        seen.append(run.module.body[0].bias.clone())
        run.module.requires_grad_(True)

    module = built(4, 3)
    TorchClassifier(module, freeze="body", hooks=thaw, max_epochs=2).fit(X, Y)
    assert [torch.equal(bias, module.body[0].bias) for bias in seen] == [True, False]


def test_a_hook_that_switches_modes_does_not_thaw_statistics():
    class Switching(Hook):
        def on_batch_end(self, run):
            run.module.eval().train()

    model = TorchClassifier(built(4, 3, norm=True), freeze="body", hooks=Switching(), max_epochs=1)
    assert not model.fit(X, Y).module_.body[1].running_mean.any()


def test_a_frozen_norm_keeps_its_statistics_under_any_of_its_names():
    class Twice(torch.nn.Module):
        def __init__(self):
            super().__init__()
            norm = torch.nn.BatchNorm1d(4)
            self.net, self.backbone = torch.nn.Sequential(norm, torch.nn.Linear(4, 3)), norm

        def forward(self, x):
            return self.net(x)

    for name in ("backbone", "net.0"):
        model = TorchClassifier(Twice, freeze=name, max_epochs=1).fit(*blobs())
        assert not model.module_.backbone.running_mean.any()
