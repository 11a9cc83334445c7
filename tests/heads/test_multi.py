import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import accuracy_score, mean_absolute_error, r2_score
from sklearn.model_selection import KFold, cross_val_score
from torch import nn
from torch.nn import functional as F

from skestim import Estimator, SKCompat, TorchClassifier, TorchRegressor, array_input_fn, heads
from tests.support import assert_same_weights, blobs

X, INDEX = blobs()
KIND, PRICE = np.array(["a", "b", "c"])[INDEX], 1000 * X[:, 3]
LABELS = {"kind": KIND, "price": PRICE}


class Both(nn.Module):
    def __init__(self, n_features, n_outputs):
        super().__init__()
        self.layers = nn.ModuleDict(
            {k: nn.Linear(n_features, n_outputs[k]) for k in sorted(n_outputs)}
        )

    def forward(self, x):
        return {"spare": x, **{name: layer(x) for name, layer in self.layers.items()}}


def mixed(**arguments):
    head = heads.Multi({"price": heads.Regression(metrics="mae"), "kind": heads.Classification()})
    return SKCompat(
        Estimator(Both, head, lr=0.05), **{"max_epochs": 20, "random_state": 0, **arguments}
    )


@pytest.mark.parametrize("y", [LABELS, pd.DataFrame(LABELS)])
def test_each_output_has_its_own_head_and_metrics(y):
    model = pickle.loads(pickle.dumps(mixed().fit(X, y)))
    predicted, results = model.predict(X), model.evaluate(X, y, metrics={"kind": "f1_macro"})
    accuracy, r2 = accuracy_score(KIND, predicted["kind"]), r2_score(PRICE, predicted["price"])
    assert min(accuracy, r2, results["kind_f1_macro"]) > 0.9
    assert results["price_mae"] == pytest.approx(mean_absolute_error(PRICE, predicted["price"]))
    assert results["loss"] == pytest.approx(results["kind_loss"] + results["price_loss"])
    assert model.score(X, y) == pytest.approx((accuracy + r2) / 2)
    assert model.set_params(scoring={"price": "mae"}).score(X, y) == -results["price_mae"]
    assert list(model.predict_proba(X)) == list(model.classes_) == ["kind"]
    assert set(model.predict_outputs(X)) == {"spare", "kind", "price"}
    assert "price_mae" in model.history_[0]


def test_cross_validation_with_a_frame_of_labels():
    assert cross_val_score(mixed(), X, pd.DataFrame(LABELS), cv=KFold(2)).min() > 0.9


def test_loss_weights_and_weights_for_one_output_against_a_plain_step():
    module, weights = Both(4, {"kind": 3, "price": 1}), torch.arange(120.0)
    head = heads.Multi(
        {"kind": heads.Classification(), "price": heads.Regression(loss="mae")},
        loss_weights={"price": 0.25},
    )
    data = array_input_fn(X, {"price": PRICE, "kind": INDEX}, {"kind": weights}, batch_size=120)
    core = Estimator(module, head, optimizer="sgd", lr=1.0).train(data)

    outputs = module(torch.tensor(X).float())
    by_row = F.cross_entropy(outputs["kind"], torch.tensor(INDEX), reduction="none")
    price = F.l1_loss(outputs["price"][:, 0], torch.tensor(PRICE).float())
    (by_row @ weights / weights.sum() + 0.25 * price).backward()
    torch.optim.SGD(module.parameters(), lr=1.0).step()
    assert_same_weights(core, module, atol=1e-5)


def test_one_array_of_weights_serves_all_outputs():
    weights = np.arange(120) % 3
    by_output = mixed().fit(X, LABELS, dict.fromkeys(LABELS, weights))
    assert_same_weights(mixed().fit(X, LABELS, weights), by_output)


def test_a_row_that_one_output_ignores_still_trains_the_others():
    partly = mixed(shuffle=False).fit(X, LABELS, {"price": np.arange(120) < 60})
    plain = mixed(shuffle=False).fit(X, LABELS)
    np.testing.assert_array_equal(partly.predict_proba(X)["kind"], plain.predict_proba(X)["kind"])


def test_flat_estimators_follow_the_structure_of_y():
    counts = np.round(np.exp(X[:, 0] / 2))
    regressor = TorchRegressor(loss={"count": "poisson"}, random_state=0)
    assert (
        regressor.fit(X, {"count": counts, "price": PRICE}).score(
            X, {"price": PRICE, "count": counts}
        )
        > 0.8
    )
    classifier = TorchClassifier(random_state=0).fit(X, (KIND, X[:, :2] > 2))
    kinds, marks = classifier.predict(X)
    assert (kinds == KIND).mean() > 0.9
    assert (marks == (X[:, :2] > 2)).mean() > 0.9


@pytest.mark.parametrize(
    ("y", "weights", "message"),
    [
        ({"kind": KIND}, None, r"\['kind'\], but the outputs are \['price', 'kind'\]"),
        (PRICE, None, "a single array, but the outputs"),
        (LABELS, {"prize": np.ones(120)}, r"entries for \['prize'\]"),
    ],
)
def test_names_that_do_not_match(y, weights, message):
    with pytest.raises(ValueError, match=message):
        mixed().fit(X, y, weights)


def test_outputs_that_do_not_match():
    with pytest.raises(ValueError, match="must return a dict with the keys"):
        mixed().set_params(estimator__module=nn.Linear(4, 4)).fit(X, LABELS)
    wrong = Both(4, {"kind": 3, "price": 2})
    with pytest.raises(ValueError, match=r"y\['price'\] has size 1 .* output 'price' has size 2"):
        mixed().set_params(estimator__module=wrong).fit(X, LABELS)
