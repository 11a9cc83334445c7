"""Heads define a task: its loss, its predictions and its default metric.

A head only holds settings. The estimator fits a copy of it to the labels.
"""

from skestim.heads.base import Head
from skestim.heads.classification import Classification
from skestim.heads.log_link import Gamma, Poisson, Tweedie
from skestim.heads.multi import Multi
from skestim.heads.multilabel import Multilabel
from skestim.heads.raw import Raw
from skestim.heads.regression import Quantile, Regression
from skestim.heads.single import SingleHead

__all__ = [
    "Classification",
    "Gamma",
    "Head",
    "Multi",
    "Multilabel",
    "Poisson",
    "Quantile",
    "Raw",
    "Regression",
    "SingleHead",
    "Tweedie",
]
