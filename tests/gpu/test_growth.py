"""Dates, texts, crosses and growth of the default network on a GPU."""

import numpy as np
import pandas as pd
import pytest

from skestim import TableEncoder, TorchRegressor
from tests.support import GPU

pytestmark = pytest.mark.gpu


def table(rows, n_levels):
    X = pd.DataFrame({f"id{i}": pd.Categorical(rows * i % n_levels) for i in range(1, 6)})
    X["day"] = pd.Timestamp("2020") + pd.to_timedelta(9 * rows, "D")
    X["note"] = [f"{('good', 'bad', 'fair')[row % 3]} thing number {row}" for row in rows]
    return X, np.sin(rows / 6.5) + rows % 3


def test_a_model_that_has_grown_gives_the_predictions_of_the_cpu():
    settings = {"module_params": {"n_members": 2, "hidden": 8}, "max_epochs": 3, "random_state": 0}
    encode = TableEncoder(max_categories=3)
    model = TorchRegressor(encode=encode, warm_start=True, device=GPU, **settings)
    model.fit(*table(np.arange(80), 7)).fit(*table(np.arange(80, 130), 11))
    X, _ = table(np.arange(120, 140), 11)
    predictions, intervals = model.predict(X), model.predict_interval(X)
    np.testing.assert_allclose(model.set_params(device="cpu").predict(X), predictions, atol=1e-3)
    np.testing.assert_allclose(model.predict_interval(X), intervals, atol=1e-2)
