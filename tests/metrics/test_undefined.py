"""Metrics that have no value in an epoch."""

import numpy as np
import pytest
from sklearn.metrics import root_mean_squared_log_error
from torch import nn

from skestim import TorchClassifier, TorchRegressor, metrics
from tests.support import Net, blobs

X = np.linspace(0, 1, 32)[:, None]
Y = 2 + X[:, 0]


def rising_from_below(**arguments):
    layer = nn.Linear(1, 1)
    layer.weight.data.fill_(0)
    layer.bias.data.fill_(-3)
    settings = {"lr": 0.3, "max_epochs": 20, "scale_target": False, "random_state": 0}
    return TorchRegressor(layer, **settings, **arguments)


@pytest.mark.parametrize(
    "metric",
    [
        "rmsle",
        "neg_mean_poisson_deviance",
        metrics.custom("mine", lambda y, p: root_mean_squared_log_error(y, p)),
    ],
)
def test_predictions_out_of_a_metrics_domain_give_nan_and_one_warning(metric):
    name = metrics.get(metric).name
    with pytest.warns(UserWarning, match=name) as caught:
        model = rising_from_below(metrics=[metric, "mae"]).fit(X, Y, X_val=X, y_val=Y)
    assert len(caught) == 1
    first, last = model.history_[0], model.history_[-1]
    assert np.isnan([first[name], first[f"val_{name}"]]).all()
    assert np.isfinite([first["mae"], last[name], last[f"val_{name}"]]).all()
    with pytest.raises(ValueError, match=r"-1|positive"):
        model.evaluate(-100 * X, Y)


@pytest.mark.parametrize(("metric", "n_classes"), [("roc_auc", 2), ("roc_auc_ovr", 3)])
def test_an_epoch_that_lacks_a_class(metric, n_classes):
    features, y = blobs(n_classes=n_classes)
    model = TorchClassifier(Net, metrics=metric, random_state=0)
    with pytest.warns(UserWarning, match=metric) as caught:
        model.partial_fit(features[y > 0], y[y > 0], classes=np.unique(y))
    assert len(caught) == 1
    values = [row[metric] for row in model.partial_fit(features, y).history_]
    assert np.isnan(values).tolist() == [True, False]


def test_a_monitored_metric_must_have_a_value():
    with pytest.warns(UserWarning, match="rmsle"), pytest.raises(ValueError, match="monitored"):
        rising_from_below(monitor="rmsle").fit(X, Y)


def test_a_metric_that_does_not_suit_the_task_is_an_error():
    with pytest.raises(ValueError, match="above -1"):
        rising_from_below(metrics="rmsle").fit(X, -Y)
    with pytest.raises(ValueError, match="continuous"):
        rising_from_below(metrics="matthews_corrcoef").fit(X, Y)
    for metric in ("f1", "jaccard"):
        with pytest.raises(ValueError, match="average"):
            TorchClassifier(Net, metrics=metric, max_epochs=1).fit(*blobs())
