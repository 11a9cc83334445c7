"""scikit-learn's callback API, in the versions that have it."""

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from skestim.hooks.protocol import Hook, Run

_Method = TypeVar("_Method", bound=Callable[..., Any])

if TYPE_CHECKING:

    class CallbackSupportMixin: ...  # noqa: D101

    def with_callbacks(method: _Method) -> _Method: ...  # noqa: D103

else:
    try:
        from sklearn.callback import CallbackSupportMixin, with_callbacks
    except ImportError:

        class CallbackSupportMixin:
            """Stands in for the mixin of scikit-learn 1.9."""

        def with_callbacks(method):
            """Stand in for the decorator of scikit-learn 1.9."""
            return method


class CallbackBridge(Hook):
    """Reports a fit to scikit-learn's callbacks, as a task with a subtask for each epoch.

    `fitted` returns the attributes that would make `estimator` a fitted one at that moment.
    """

    rank_zero_only = True

    def __init__(
        self, estimator: Any, data: dict[str, Any], fitted: Callable[[], dict[str, Any]]
    ) -> None:
        self._estimator = estimator
        # A callback may keep the estimator that it is given, while training goes on.
        self._arguments = {
            "estimator": estimator,
            "reconstruction_attributes": lambda: copy.deepcopy(fitted()),
            **data,
        }

    def __getstate__(self) -> dict[str, Any]:
        """Return what a fit's fingerprint is to go by. The rest is the estimator and its data."""
        return {"callbacks": self._estimator._skl_callbacks}

    def on_train_begin(self, run: Run) -> None:
        n_epochs = run.last_epoch and run.last_epoch - run.epoch
        self._fit = self._estimator._init_callback_context(max_subtasks=n_epochs)
        self._fit.call_on_fit_task_begin(**self._arguments)

    def on_epoch_begin(self, run: Run) -> None:
        self._epoch = self._fit.subcontext(task_name="epoch")
        self._epoch.call_on_fit_task_begin(**self._arguments)

    def on_epoch_end(self, run: Run) -> None:
        if self._epoch.call_on_fit_task_end(**self._arguments):
            run.stop()

    def on_train_end(self, run: Run) -> None:
        if run.error is None:
            self._fit.call_on_fit_task_end(**self._arguments)
