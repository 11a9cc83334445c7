"""MLflow's scikit-learn flavour, with a tracking store in a folder."""

import numpy as np
import pytest

from skestim import TorchClassifier
from tests.golden.write import NAMES, TABLE

pytestmark = [pytest.mark.engines, pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.mark.parametrize(
    "options",
    [{"skops_trusted_types": ["skestim.TorchClassifier"]}, {"serialization_format": "cloudpickle"}],
)
def test_a_logged_model_is_loaded(options, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/runs.db")
    monkeypatch.chdir(tmp_path)
    mlflow = pytest.importorskip("mlflow")
    model = TorchClassifier(max_epochs=2).fit(TABLE, NAMES)
    with mlflow.start_run():
        uri = mlflow.sklearn.log_model(model, name="model", **options).model_uri
    loaded = mlflow.sklearn.load_model(uri)
    np.testing.assert_array_equal(loaded.predict_proba(TABLE), model.predict_proba(TABLE))
    np.testing.assert_array_equal(
        mlflow.pyfunc.load_model(uri).predict(TABLE), model.predict(TABLE)
    )
