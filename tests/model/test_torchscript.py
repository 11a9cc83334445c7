"""Scripted layers and losses train as plain ones do. A module that is all script is refused."""

import pickle

import numpy as np
import pytest
import torch
from sklearn.model_selection import cross_val_score
from torch import nn
from torch.utils.data import TensorDataset

from skestim import TorchClassifier
from tests.plain import PLAIN
from tests.support import assert_same_weights, blobs, built

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

X, Y = blobs()
COMPILERS = {
    "script": torch.jit.script,
    "trace": lambda module: torch.jit.trace(module, torch.zeros(2, 4)),
}


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("as_module", [lambda net: net, lambda net: lambda: net])
@pytest.mark.parametrize("data", [(X, Y), (TensorDataset(torch.tensor(X), torch.tensor(Y)),)])
def test_a_whole_one_is_refused_by_name(compiler, as_module, data):
    with pytest.raises(TypeError, match="TorchScript.*nn.Sequential"):
        TorchClassifier(as_module(COMPILERS[compiler](built(4, 3)))).fit(*data)


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("as_module", [lambda net: net, lambda net: lambda: net])
def test_a_wrapped_one_trains_as_the_plain_module(compiler, as_module, tmp_path):
    net = nn.Sequential(COMPILERS[compiler](built(4, 3)))
    model = TorchClassifier(as_module(net), **PLAIN, model_dir=tmp_path)
    plain = TorchClassifier(nn.Sequential(built(4, 3)), **PLAIN)
    assert_same_weights(model.fit(X, Y).partial_fit(X, Y), plain.fit(X, Y).partial_fit(X, Y), 1e-6)
    assert_same_weights(net, nn.Sequential(built(4, 3)))
    loaded = pickle.loads(pickle.dumps(model))
    np.testing.assert_allclose(loaded.predict_proba(X), plain.predict_proba(X), atol=1e-6)
    scores = (cross_val_score(each, X, Y, cv=2, scoring="neg_log_loss") for each in (model, plain))
    np.testing.assert_allclose(*scores, atol=1e-5)


def test_a_scripted_loss():
    model = TorchClassifier(built(4, 3), loss=torch.jit.script(nn.CrossEntropyLoss()), **PLAIN)
    assert_same_weights(model.fit(X, Y), TorchClassifier(built(4, 3), **PLAIN).fit(X, Y), 1e-6)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X), model.predict(X))


def swish(x: torch.Tensor):
    return x * x.sigmoid()


def test_a_scripted_function_within_a_module():
    class Activated(nn.Linear):
        def __init__(self, activation):
            super().__init__(4, 3)
            self.activation = activation

        def forward(self, x):
            return super().forward(self.activation(x))

    model = TorchClassifier(lambda: Activated(torch.jit.script(swish)), **PLAIN).fit(X, Y)
    plain = TorchClassifier(lambda: Activated(swish), **PLAIN).fit(X, Y).partial_fit(X, Y)
    assert_same_weights(pickle.loads(pickle.dumps(model.partial_fit(X, Y))), plain, atol=1e-6)


def test_a_scripted_norm_under_averaged_weights_keeps_the_statistics_of_training():
    net = nn.Sequential(torch.jit.script(nn.BatchNorm1d(4)), built(4, 3))
    model = TorchClassifier(net, average_decay=0.999, max_epochs=10).fit(X + 100, Y)
    np.testing.assert_allclose(model.module_[0].running_mean, X.mean(axis=0) + 100, atol=1)


def test_a_scripted_function_as_the_loss_is_refused_by_name():
    def loss(output: torch.Tensor, target: torch.Tensor):
        return nn.functional.cross_entropy(output, target)

    with pytest.raises(TypeError, match="The loss is a scripted function"):
        TorchClassifier(built(4, 3), loss=torch.jit.script(loss)).fit(X, Y)


def test_fits_that_differ_in_a_scripted_function_are_other_fits(tmp_path):
    def fitted(factor, **options):
        source = f"def inner(x):\n  return x * {factor}\ndef outer(x):\n  return inner(x)\n"
        activation = torch.jit.CompilationUnit(source).outer

        class Activated(nn.Linear):
            def forward(self, x):
                return super().forward(activation(x))

        model = TorchClassifier(lambda: Activated(4, 3), **PLAIN)
        return model.set_params(model_dir=tmp_path if options else None).fit(X, Y, **options)

    first = fitted(2, resume="auto")
    assert fitted(2, resume="auto").checkpoint_dir_ == first.checkpoint_dir_
    with pytest.raises(ValueError, match="the code of .*outer.* has changed"):
        fitted(3, resume=True)
    assert_same_weights(fitted(3, resume="auto"), fitted(3))
