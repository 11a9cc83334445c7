"""Streaming, weighted and mergeable metrics.

Examples
--------
>>> from skestim import metrics
>>> accuracy = metrics.get("accuracy")
>>> _ = accuracy.update(["cat"], ["cat"], sample_weight=[3])
>>> _ = accuracy.update(["dog"], ["cat"], sample_weight=[1])
>>> accuracy.compute()
0.75
"""

from skestim.metrics.adapters import custom
from skestim.metrics.base import Metric
from skestim.metrics.registry import get, names

__all__ = ["Metric", "custom", "get", "names"]
