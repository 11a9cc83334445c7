"""`TorchClassifier` and `TorchRegressor`: `SKCompat` with flat arguments."""

import inspect
from typing import Any

import numpy as np

from skestim import docstrings, heads
from skestim.checks import check_choice
from skestim.compat.skcompat import SKCompat
from skestim.estimator import Estimator
from skestim.heads.losses import ON_CLASSES
from skestim.inputs.nested import Key, Tree, children, describe, from_children
from skestim.inputs.parts import Dense, Part, Ragged, Sparse
from skestim.nn import MLP, TabularNet
from skestim.tensors import to_numpy

_CORE_PARAMS = [name for name in inspect.signature(Estimator).parameters if name != "head"]
_HEADS_BY_LOSS: dict[str, type[heads.Head]] = {"poisson": heads.Poisson, "quantile": heads.Quantile}
_SHARED_DOCS = {
    "module": docstrings.MODULE
    + "\n    By default it is `nn.TabularNet`, or `nn.MLP` for sparse X.",
    "loss_weights": docstrings.LOSS_WEIGHTS,
    "fitting": docstrings.FITTING,
    "core": docstrings.CORE,
    "random_state": docstrings.RANDOM_STATE,
    "fitted": docstrings.FITTED,
    "fitted_compat": docstrings.FITTED_COMPAT,
}


class Flat(SKCompat):
    """Makes the core and its head from flat arguments, and from the structure of y."""

    loss: Any
    loss_weights: Any

    def _store(self, arguments: dict[str, Any]) -> None:
        self.__dict__.update({name: value for name, value in arguments.items() if name != "self"})

    @property
    def _core_settings(self) -> Any:
        return self

    def _core_params(self, sparse: bool = False) -> dict[str, Any]:
        params = {name: getattr(self, name) for name in _CORE_PARAMS}
        if params["module"] is None:
            params["module"] = MLP if sparse else TabularNet
        return params

    def _head(self, labels: Tree = None, previous: heads.Head | None = None) -> heads.Head:
        if labels is None:
            return self._single_head(None, None, None)
        by_output = isinstance(self.loss, dict) or self.loss_weights is not None
        if by_output and isinstance(labels, Dense) and labels.columns is not None:
            labels = dict.fromkeys(labels.columns)
        if isinstance(labels, Part) and (by_output or isinstance(self.loss, list | tuple)):
            raise ValueError("loss or loss_weights is given by output, but y is a single array.")

        parts = children(labels)
        losses = dict.fromkeys(parts, self.loss)
        if isinstance(self.loss, dict | list | tuple):
            losses = children(tuple(self.loss) if isinstance(self.loss, list) else self.loss)
        if unknown := [key for key in losses if key not in parts]:
            raise ValueError(f"loss has entries for {unknown}, but y is {describe(labels)}.")
        before: dict[Key, Any] = {} if previous is None else previous._outputs()
        outputs = {}
        for key, part in parts.items():
            loss = losses.get(key)
            is_head = isinstance(loss, heads.Head)
            outputs[key] = loss if is_head else self._single_head(loss, part, before.get(key))
        if isinstance(labels, Part):
            return outputs[None]  # type: ignore[return-value]
        return heads.Multi(from_children(outputs, labels), loss_weights=self.loss_weights)

    def _single_head(self, loss: Any, labels: Any, previous: Any) -> heads.Head:
        raise NotImplementedError


@docstrings.documented(class_weight=docstrings.CLASS_WEIGHT, **_SHARED_DOCS)
class TorchClassifier(Flat):
    """A torch module as a scikit-learn classifier.

    y may hold a class of any type for each row, or for each step of a sequence; a matrix of
    zeros and ones, for several labels per row; or a dict of these, for several outputs.

    Parameters
    ----------
    {module}
    loss : name, torch loss, callable or Head, or a dict of these by output, optional
        Cross-entropy by default. A function is called as ``fn(output, target)`` with class
        numbers, and returns a loss per row.
    {loss_weights}
    {class_weight}
    {fitting}
    {core}
    {random_state}

    Attributes
    ----------
    classes_ : ndarray
        With several outputs, by output.
    {fitted}
    {fitted_compat}

    Examples
    --------
    >>> import pandas as pd
    >>> from skestim import TorchClassifier
    >>> table = pd.DataFrame({"legs": [4, 2, None, 2] * 5, "coat": ["fur", "down"] * 10})
    >>> model = TorchClassifier(random_state=0).fit(table, ["cat", "duck"] * 10)
    >>> model.predict(table[:2]).tolist()
    ['cat', 'duck']
    """

    def __init__(
        self,
        module: Any = None,
        *,
        module_params: dict[str, Any] | None = None,
        loss: Any = None,
        loss_weights: Any = None,
        label_shapes: Any = None,
        class_weight: Any = None,
        encode: Any = "auto",
        input_dtypes: Any = None,
        optimizer: Any = "adamw",
        optimizer_params: dict[str, Any] | None = None,
        lr: float | str = "auto",
        weight_decay: float | str = "auto",
        param_groups: dict[str, dict[str, Any]] | None = None,
        schedule: Any = "auto",
        schedule_params: dict[str, Any] | None = None,
        clip_norm: float | str | None = "auto",
        accumulate_steps: int = 1,
        average_decay: float | None = None,
        batch_size: int | str = "auto",
        steps_per_epoch: int | None = None,
        max_epochs: int | str = "auto",
        max_time: float | None = None,
        shuffle: bool = True,
        early_stopping: bool | str = "auto",
        validation_fraction: float | str = "auto",
        patience: int | str = "auto",
        monitor: Any = "auto",
        scoring: Any = None,
        metrics: Any = None,
        freeze: str | list[str] | None = None,
        warm_start: bool = False,
        warm_start_from: Any = None,
        warm_start_skip: str | None = None,
        hooks: Any = None,
        model_dir: Any = None,
        checkpoint_steps: int | None = None,
        keep_checkpoints: int = 3,
        device: Any = "auto",
        distributed: bool = False,
        precision: Any = "auto",
        compile: bool | str = "auto",
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self._store(locals())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = tags.classifier_tags.multi_label = True
        return tags

    def _single_head(self, loss: Any, labels: Any, previous: Any) -> heads.Head:
        multilabel = (
            _is_multilabel(labels, loss)
            if previous is None
            else isinstance(previous, heads.Multilabel)
        )
        return heads.Multilabel(loss=loss) if multilabel else heads.Classification(loss=loss)


def _is_multilabel(labels: Any, loss: Any) -> bool:
    if not isinstance(labels, Part) or not labels.is_numeric or labels.row_size < 2:
        return False
    if isinstance(labels, Sparse):
        return True
    values = to_numpy(labels.values)
    if len(labels.shape) != 1 + isinstance(labels, Ragged) or not np.isin(values, (0, 1)).all():
        return False
    # Under a loss of one class among several, zeros and ones are the classes of steps. One-hot
    # rows are left to the multilabel head, which says what to do with them.
    is_on_classes = (
        callable(loss) and heads.Classification(loss=loss)._loss.torch_name in ON_CLASSES
    )
    return not is_on_classes or bool((values.sum(axis=-1) == 1).all())


@docstrings.documented(scale_target=docstrings.SCALE_TARGET, **_SHARED_DOCS)
class TorchRegressor(Flat):
    """A torch module as a scikit-learn regressor.

    y may hold one or several numbers for each row, or for each step of a sequence; or a dict of
    these, for several outputs.

    Parameters
    ----------
    {module}
    loss : name, torch loss, callable or Head, or a dict of these by output, default="mse"
        The names are "mse", "mae", "huber", "poisson" and "quantile". For other quantiles than
        0.1, 0.5 and 0.9, give a head, as in ``heads.Quantile([0.05, 0.95])``. A function is
        called as ``fn(output, target)``, and returns a loss per row.
    {loss_weights}
    {scale_target}
    {fitting}
    {core}
    {random_state}

    Attributes
    ----------
    {fitted}
    {fitted_compat}

    Examples
    --------
    >>> import numpy as np
    >>> from skestim import TorchRegressor
    >>> area = np.linspace(30, 200, 100)[:, None]
    >>> price = 5000 * area[:, 0]
    >>> TorchRegressor(random_state=0).fit(area, price).score(area, price) > 0.99
    True
    """

    def __init__(
        self,
        module: Any = None,
        *,
        module_params: dict[str, Any] | None = None,
        loss: Any = None,
        loss_weights: Any = None,
        label_shapes: Any = None,
        scale_target: bool | str = "auto",
        encode: Any = "auto",
        input_dtypes: Any = None,
        optimizer: Any = "adamw",
        optimizer_params: dict[str, Any] | None = None,
        lr: float | str = "auto",
        weight_decay: float | str = "auto",
        param_groups: dict[str, dict[str, Any]] | None = None,
        schedule: Any = "auto",
        schedule_params: dict[str, Any] | None = None,
        clip_norm: float | str | None = "auto",
        accumulate_steps: int = 1,
        average_decay: float | None = None,
        batch_size: int | str = "auto",
        steps_per_epoch: int | None = None,
        max_epochs: int | str = "auto",
        max_time: float | None = None,
        shuffle: bool = True,
        early_stopping: bool | str = "auto",
        validation_fraction: float | str = "auto",
        patience: int | str = "auto",
        monitor: Any = "auto",
        scoring: Any = None,
        metrics: Any = None,
        freeze: str | list[str] | None = None,
        warm_start: bool = False,
        warm_start_from: Any = None,
        warm_start_skip: str | None = None,
        hooks: Any = None,
        model_dir: Any = None,
        checkpoint_steps: int | None = None,
        keep_checkpoints: int = 3,
        device: Any = "auto",
        distributed: bool = False,
        precision: Any = "auto",
        compile: bool | str = "auto",
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self._store(locals())

    def _single_head(self, loss: Any, labels: Any, previous: Any) -> heads.Head:
        if isinstance(loss, str):
            check_choice("loss", loss, [*heads.Regression._named_losses, *_HEADS_BY_LOSS])
            if loss in _HEADS_BY_LOSS:
                return _HEADS_BY_LOSS[loss]()
        return heads.Regression(loss=loss)
