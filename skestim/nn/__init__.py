"""Built-in modules. The estimators fill in their sizes, and each has its own training defaults."""

from skestim.nn.image import ImageCNN
from skestim.nn.mlp import MLP
from skestim.nn.sequences import Recurrent, TextCNN
from skestim.tabular.network import TabularNet
from skestim.tabular.sparse import SparseNet

__all__ = ["MLP", "ImageCNN", "Recurrent", "SparseNet", "TabularNet", "TextCNN"]
