"""TorchTransformer: training with no labels."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import skestim
from skestim import BatchedGridSearchCV, TorchTransformer
from tests.plain import PLAIN, batches_of, plain_loop, resumed, seeded
from tests.support import Net, assert_same_weights, blobs

X, Y = blobs(80)


class Autoencoder(nn.Module):
    def __init__(self, n_features, width=2):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(n_features, width), nn.Linear(width, n_features)

    def embed(self, x):
        return self.encoder(x)

    def forward(self, x):
        return self.decoder(self.embed(x))


class WithCode(Autoencoder):
    def forward(self, x):
        return super().forward(x), self.embed(x)


class WithLoss(Autoencoder):
    def forward(self, x):
        return F.l1_loss(super().forward(x), x)


class Views(Autoencoder):
    def forward(self, x):
        return F.normalize(self.embed(x))


def squared(net, x):
    return F.mse_loss(net(x), x)


def sparse_code(outputs, features):
    return F.mse_loss(outputs[0], features) + outputs[1].abs().mean()


def contrast(output):
    first, second = output.chunk(2)
    return F.cross_entropy(first @ second.T, torch.arange(len(first)))


@pytest.mark.parametrize(
    ("kind", "settings", "by_hand"),
    [
        (Autoencoder, {}, squared),
        (Autoencoder, {"loss": nn.L1Loss()}, lambda net, x: F.l1_loss(net(x), x)),
        (WithCode, {"loss": sparse_code}, lambda net, x: sparse_code(net(x), x)),
        (WithLoss, {}, lambda net, x: net(x)),
        (
            Autoencoder,
            {"batch_transform": lambda x, y: (x.relu_(), y)},
            lambda net, x: F.mse_loss(net(x.relu()), x),
        ),
        (
            Views,
            {"batch_transform": lambda x, y: (torch.cat([x, x.tanh()]), y), "loss": contrast},
            lambda net, x: contrast(net(torch.cat([x, x.tanh()]))),
        ),
    ],
)
@pytest.mark.parametrize("data", [X, TensorDataset(torch.tensor(X), torch.tensor(Y))])
@pytest.mark.filterwarnings("ignore:The loss has never depended")
def test_it_trains_as_a_plain_loop(kind, settings, by_hand, data):
    net = seeded(kind, 4)
    model = TorchTransformer(net, **settings, **PLAIN)
    embeddings = model.fit_transform(data)
    expected = plain_loop(net, batches_of(X), by_hand)
    assert_same_weights(model, expected, atol=1e-5)
    np.testing.assert_allclose(embeddings, expected.embed(torch.tensor(X).float()).data, atol=1e-4)
    if "batch_transform" not in settings:
        loss = by_hand(expected, torch.tensor(X).float()).item()
        assert model.score(data) == pytest.approx(-loss, rel=1e-4)


def test_it_is_a_step_of_a_pipeline_with_named_columns(tmp_path):
    table = pd.DataFrame(X, columns=list("abcd"), index=np.arange(80) + 5)
    encoder = TorchTransformer(Autoencoder, early_stopping=True, max_epochs=20, random_state=0)
    pipeline = make_pipeline(encoder, LogisticRegression()).set_output(transform="pandas")
    search = GridSearchCV(pipeline, {"torchtransformer__module__width": [1, 3]}, cv=2).fit(table, Y)
    assert search.best_score_ > 0.9
    encoder = search.best_estimator_[0]
    encoder.save(tmp_path / "encoder")
    loaded = skestim.load(tmp_path / "encoder", trusted=[Autoencoder])
    for model in (encoder, loaded, pickle.loads(pickle.dumps(encoder))):
        result = model.transform(table)
        assert list(result) == [f"torchtransformer{i}" for i in range(3)]
        assert result.index.equals(table.index)
    assert not hasattr(encoder, "predict")


def test_it_is_searched_by_its_loss_resumed_and_shared(tmp_path):
    model = TorchTransformer(Autoencoder, **{**PLAIN, "max_epochs": 15})
    batched, plain = (
        search(model, {"lr": [1e-3, 1e-2, 0.03]}, cv=2).fit(X)
        for search in (BatchedGridSearchCV, GridSearchCV)
    )
    np.testing.assert_allclose(*(s.cv_results_["mean_test_score"] for s in (batched, plain)), 1e-4)
    assert plain.best_params_ == {"lr": 0.03}
    assert model.fit(X).step_report_ == "replayed"
    assert_same_weights(resumed(model, tmp_path, X), model)
    assert_same_weights(clone(model).set_params(device=["cpu", "cpu"]).fit(X), model, atol=1e-5)


def test_a_module_with_no_embed_or_another_output_is_refused():
    with pytest.raises(TypeError, match="no method embed"):
        TorchTransformer(Net(4, 4)).fit(X)
    with pytest.raises(ValueError, match="Give a loss function"):
        TorchTransformer(Views).fit(X)


CHECKED = TorchTransformer(Autoencoder, max_epochs=3, batch_size=1000, precision="float64")


@estimator_checks.parametrize_with_checks([CHECKED])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize(
    "name",
    [
        "check_transformer_get_feature_names_out",
        "check_transformer_get_feature_names_out_pandas",
        "check_get_feature_names_out_error",
        "check_set_output_transform",
        "check_set_output_transform_pandas",
        "check_global_output_transform_pandas",
    ],
)
def test_scikit_learns_checks_of_names(name):
    getattr(estimator_checks, name)("TorchTransformer", clone(CHECKED))


@pytest.mark.filterwarnings("ignore:The loss has never depended")
def test_two_views_go_to_forward_and_one_to_embed():
    class Pairs(Autoencoder):
        def forward(self, first, second):
            return F.normalize(self.embed(torch.cat([first, second])))

    net = seeded(Pairs, 4)
    expected = plain_loop(net, batches_of(X), lambda net, x: contrast(net(x, x.tanh())))
    model = TorchTransformer(net, loss=contrast, **PLAIN)
    views = TensorDataset(rows := torch.tensor(X).float(), rows.tanh())
    np.testing.assert_allclose(model.fit_transform(views), model.transform(X), atol=1e-6)
    assert_same_weights(model, expected, atol=1e-5)
    model.set_params(batch_transform=lambda x, y: ((x, x.tanh()), y))
    assert_same_weights(model.fit(X), expected, atol=1e-5)
    model.set_params(early_stopping="auto", max_epochs=1, batch_size=500).fit(np.tile(X, (15, 1)))
    assert "val_loss" not in model.history_[0]


@pytest.mark.filterwarnings("ignore:The loss has never depended")
def test_a_loss_that_takes_labels_gets_y():
    def pull(embeddings, labels):
        return (torch.cdist(embeddings, embeddings) * (labels[:, None] == labels)).mean()

    net = seeded(Views, 4)
    expected = plain_loop(net, batches_of(X, Y), lambda net, x, y: pull(net(x), y))
    for data in [(X, Y), (TensorDataset(torch.tensor(X), torch.tensor(Y)),)]:
        assert_same_weights(TorchTransformer(net, loss=pull, **PLAIN).fit(*data), expected, 1e-5)


def test_a_second_field_that_may_be_a_target_is_not_dropped():
    with pytest.raises(ValueError, match="use TorchRegressor"):
        TorchTransformer(Autoencoder).fit(TensorDataset(torch.tensor(X), torch.tensor(X)))
