"""PyTorch models as scikit-learn estimators."""

from skestim import heads, hooks, metrics, nn, plot
from skestim.analysis.wrappers import explain, predict_interval, predict_set
from skestim.compat.flat import TorchClassifier, TorchRegressor
from skestim.compat.skcompat import SKCompat
from skestim.compat.transformer import TorchTransformer
from skestim.core.estimator import Estimator
from skestim.export import onnx as _onnx  # noqa: F401  It provides `to_onnx`.
from skestim.inputs.arrays import array_input_fn
from skestim.inputs.containers import Inputs, LazyDataset
from skestim.inputs.parquet import parquet_input_fn
from skestim.recipe import Recipe, TrainingData
from skestim.search.lr_finder import find_lr
from skestim.search.searches import BatchedGridSearchCV, BatchedRandomizedSearchCV
from skestim.storage.model_file import load
from skestim.storage.upgrades import provide_former_modules as _provide_former_modules
from skestim.tables.encoder import TableEncoder
from skestim.tables.tokens import TokenEncoder
from skestim.tabular.space import search_space

__version__ = "0.3.0"

__all__ = [
    "BatchedGridSearchCV",
    "BatchedRandomizedSearchCV",
    "Estimator",
    "Inputs",
    "LazyDataset",
    "Recipe",
    "SKCompat",
    "TableEncoder",
    "TokenEncoder",
    "TorchClassifier",
    "TorchRegressor",
    "TorchTransformer",
    "TrainingData",
    "array_input_fn",
    "explain",
    "find_lr",
    "heads",
    "hooks",
    "load",
    "metrics",
    "nn",
    "parquet_input_fn",
    "plot",
    "predict_interval",
    "predict_set",
    "search_space",
]

# skops stores an estimator by its class's path, and lists that among the types to trust.
for _class in (Estimator, SKCompat, TorchClassifier, TorchRegressor, TableEncoder, TokenEncoder):
    _class.__module__ = __name__
TorchTransformer.__module__ = Recipe.__module__ = __name__
BatchedGridSearchCV.__module__ = BatchedRandomizedSearchCV.__module__ = __name__

_provide_former_modules()
