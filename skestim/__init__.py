"""PyTorch models as scikit-learn estimators."""

from skestim import heads, hooks, metrics, nn, plot
from skestim.compat.flat import TorchClassifier, TorchRegressor
from skestim.compat.skcompat import SKCompat
from skestim.compat.tables.encoder import TableEncoder
from skestim.compat.tokens import TokenEncoder
from skestim.estimator import Estimator
from skestim.export import onnx as _onnx  # noqa: F401  It provides `to_onnx`.
from skestim.inputs.arrays import array_input_fn
from skestim.inputs.named import Inputs
from skestim.inputs.parquet import parquet_input_fn
from skestim.loading import load
from skestim.search.searches import BatchedGridSearchCV, BatchedRandomizedSearchCV

__version__ = "0.1.0"

__all__ = [
    "BatchedGridSearchCV",
    "BatchedRandomizedSearchCV",
    "Estimator",
    "Inputs",
    "SKCompat",
    "TableEncoder",
    "TokenEncoder",
    "TorchClassifier",
    "TorchRegressor",
    "array_input_fn",
    "heads",
    "hooks",
    "load",
    "metrics",
    "nn",
    "parquet_input_fn",
    "plot",
]
