"""Pictures of a fit, a search and predictions, in the manner of scikit-learn's displays.

They need the extra ``plot``.
"""

from skestim.plot.explanation import ExplanationDisplay, ImportanceDisplay
from skestim.plot.history import HistoryDisplay
from skestim.plot.intervals import IntervalDisplay
from skestim.plot.search import SearchDisplay

__all__ = [
    "ExplanationDisplay",
    "HistoryDisplay",
    "ImportanceDisplay",
    "IntervalDisplay",
    "SearchDisplay",
]

# Pickles name a class by its module, and the files here are not public.
for _name in __all__:
    globals()[_name].__module__ = __name__
