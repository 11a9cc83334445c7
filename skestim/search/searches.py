"""`BatchedGridSearchCV` and `BatchedRandomizedSearchCV`."""

from typing import Any, Self

from sklearn.model_selection import GridSearchCV, RandomizedSearchCV

from skestim.core import docstrings
from skestim.runtime.accelerator import accelerator_type, device_count
from skestim.search.backend import CollectingBackend
from skestim.storage import Stored

_SHARED = """\
Fits that run the same kernels are trained as one stacked model, each with its own rows, seed,
learning rate, decay, schedule and stopping. All others are trained one by one. Scores equal
scikit-learn's up to rounding, except that a stack makes random draws of its own.

The arguments and results are scikit-learn's. With ``verbose=1`` there is a progress bar.
Fits wait for each other in memory, within scikit-learn's ``working_memory`` for each worker.
With several GPUs and no ``n_jobs``, there is a worker for each.

Attributes
----------
stacks_ : list of dict
    A row for each stack, and for each fit that was trained alone: ``n_fits``, and a ``note``
    that is "stacked" or else says why not, in words that may change."""


class Batched(Stored):
    """Runs a search's `fit` with its tasks collected."""

    estimator: Any
    n_jobs: int | None
    verbose: int

    def fit(self, X: Any, y: Any = None, **params: Any) -> Self:
        """Fit and score every candidate on every split, and refit the best.

        Parameters
        ----------
        X, y : data with one entry per row
        **params : dict
            For the estimator's ``fit``, the scorer and the splitter, as in scikit-learn.

        Returns
        -------
        self
        """
        backend = CollectingBackend(self.n_jobs, _count_gpus(self.estimator), bool(self.verbose))
        with backend.collecting():
            super().fit(X, y, **params)  # type: ignore[misc]
        self.stacks_ = backend.report
        return self


def _count_gpus(estimator: Any) -> int:
    """Return the number of GPUs that the fits may be spread over."""
    params = estimator.get_params() if hasattr(estimator, "get_params") else {}
    devices = [str(value) for name, value in params.items() if name.split("__")[-1] == "device"]
    kind = accelerator_type()
    return device_count(kind) if kind and {"auto", kind}.intersection(devices) else 0


@docstrings.documented(shared=_SHARED)
class BatchedGridSearchCV(Batched, GridSearchCV):
    """scikit-learn's ``GridSearchCV``, with its fits trained together.

    {shared}

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from skestim import BatchedGridSearchCV, TorchClassifier, nn
    >>> model = TorchClassifier(nn.MLP, max_epochs=20, random_state=0)
    >>> search = BatchedGridSearchCV(model, {"lr": [0, 0.01]}).fit(*load_iris(return_X_y=True))
    >>> search.best_params_, search.stacks_
    ({'lr': 0.01}, [{'n_fits': 10, 'note': 'stacked'}])
    """


@docstrings.documented(shared=_SHARED)
class BatchedRandomizedSearchCV(Batched, RandomizedSearchCV):
    """scikit-learn's ``RandomizedSearchCV``, with its fits trained together.

    {shared}
    """
