"""`TorchClassifier` and `TorchRegressor`: `SKCompat` with flat arguments."""

import inspect
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

from torch import nn

from skestim import heads
from skestim.arguments import parameters_of
from skestim.checks import is_same, listing
from skestim.compat.default_model import default_module
from skestim.compat.fit import Fitted
from skestim.compat.skcompat import SKCompat
from skestim.core import docstrings
from skestim.core.config import LabelOptions, TrainingOptions
from skestim.core.estimator import Estimator
from skestim.heads.choosing import classifier_head, regressor_head
from skestim.heads.losses import OF_MODULE
from skestim.inputs.nested import Key, Tree, children, describe, from_children
from skestim.inputs.parts import Dense, Part
from skestim.nn import TabularNet
from skestim.recipe import ModuleArgument
from skestim.tabular.constraints import constrain

_CORE_PARAMS = [name for name in inspect.signature(Estimator).parameters if name != "head"]
_SHARED_DOCS = {
    "module": docstrings.MODULE
    + "\n    By default it is `nn.TabularNet` for tables, `nn.SparseNet` for texts and sparse X,"
    + "\n    and `nn.MLP` for sparse X of which over a tenth is filled.",
    "loss_functions": docstrings.LOSS_FUNCTIONS,
    "loss_params": docstrings.LOSS_PARAMS,
    "loss_weights": docstrings.LOSS_WEIGHTS,
    "monotonic_cst": docstrings.MONOTONIC_CST,
    "fitting": docstrings.FITTING,
    "core": docstrings.CORE,
    "random_state": docstrings.RANDOM_STATE,
    "fitted": docstrings.FITTED,
    "fitted_compat": docstrings.FITTED_COMPAT,
    "importances": docstrings.IMPORTANCES,
}


@dataclass(kw_only=True, repr=False, eq=False)
class Flat(SKCompat, TrainingOptions):
    """Makes the core and its head from flat arguments, and from the structure of y."""

    loss: Any = None
    loss_params: dict[str, Any] | None = None
    encode: Any = "auto"
    loader_params: dict[str, Any] | None = None
    batch_size: int | str = "auto"
    steps_per_epoch: int | None = None
    max_epochs: int | str = "auto"
    shuffle: bool = True
    early_stopping: bool | str = "auto"
    validation_fraction: Any = "auto"
    patience: int | str = "auto"
    warm_start: bool = False

    @property
    def _core_settings(self) -> Any:
        return self

    def _core_params(self, default: Any = TabularNet) -> dict[str, Any]:
        params = {name: getattr(self, name) for name in _CORE_PARAMS}
        if params["module"] is None:
            params["module"] = default
        return params

    def _declared_head(self) -> heads.Head:
        if isinstance(self.loss, heads.Head):
            return self.loss
        return self._single_head(self.loss if isinstance(self.loss, str) else None, None, None)

    def _given_loss(self) -> Any:
        """Return `loss` with its `loss_params`. A class is built later, from the fit's seed."""
        loss, params = self.loss, self.loss_params
        if not params:
            return loss
        if not callable(loss) or isinstance(loss, nn.Module):
            raise ValueError(
                f"The loss is not a class or a function, so its parameters {listing(params)} would "
                f"be ignored. Pass one, as in loss=torch.nn.HuberLoss."
            )
        known = parameters_of(loss)
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values())
        if not takes_any and (unknown := [name for name in params if name not in known]):
            raise ValueError(
                f"The loss has no setting {listing(unknown)}. It has {listing(known)}."
            )
        return partial(loss, **params)

    def _single_head(self, loss: Any, labels: Any, previous: Any) -> heads.Head:
        raise NotImplementedError


@dataclass(kw_only=True, repr=False, eq=False)
class Supervised(Flat, LabelOptions):
    """A flat estimator that learns from labels."""

    module: ModuleArgument | None = field(default=None, kw_only=False)
    loss_weights: Any = None
    monotonic_cst: Any = None
    monitor: Any = "auto"
    scoring: Any = None
    _usual_loss: ClassVar[str]

    def _default_module(
        self, features: Tree, previous: Fitted | None, resume: bool | str
    ) -> ModuleArgument | None:
        if self.module is not None:
            return None
        if self._head().is_raw:
            raise ValueError(
                "With heads.Raw, only you know what is to be predicted. Give a module."
            )
        return default_module(
            features,
            None if previous is None else previous.core,
            reads_text=self.encode in ("auto", True),
            resumed_dir=self.model_dir if resume is True else None,
        )

    def _suit_module(
        self, y: Any, core: Estimator, features: Tree, inputs: Tree, is_trained: bool
    ) -> None:
        constrain(core, self.monotonic_cst, features, y, inputs, is_trained)

    def _head(self, labels: Tree = None, previous: heads.Head | None = None) -> heads.Head:
        if isinstance(self.loss, heads.Head) and self.loss.is_raw:
            return self._given_loss()  # type: ignore[no-any-return]
        if labels is None:  # It only has to tell whether the loss is left to the module.
            is_left = self.loss is None or is_same(self.loss, OF_MODULE)
            return self._single_head(self.loss if is_left else self._usual_loss, None, None)
        given = self._given_loss()
        by_output = isinstance(given, dict) or self.loss_weights is not None
        if by_output and isinstance(labels, Dense) and labels.columns is not None:
            labels = dict.fromkeys(labels.columns)
        if isinstance(labels, Part) and (by_output or isinstance(given, list | tuple)):
            raise ValueError("loss or loss_weights is given by output, but y is a single array.")

        parts = children(labels)
        losses = dict.fromkeys(parts, given)
        if isinstance(given, dict | list | tuple):
            losses = children(tuple(given) if isinstance(given, list) else given)
        if unknown := [key for key in losses if key not in parts]:
            raise ValueError(f"loss has entries for {unknown}, but y is {describe(labels)}.")
        before: dict[Key, Any] = {} if previous is None else previous.output_heads()
        outputs = {}
        for key, part in parts.items():
            loss = losses.get(key)
            is_head = isinstance(loss, heads.Head)
            outputs[key] = loss if is_head else self._single_head(loss, part, before.get(key))
        if isinstance(labels, Part):
            return outputs[None]  # type: ignore[return-value]
        return heads.Multi(from_children(outputs, labels), loss_weights=self.loss_weights)


@docstrings.documented(class_weight=docstrings.CLASS_WEIGHT, **_SHARED_DOCS)
@dataclass(kw_only=True, repr=False, eq=False)
class TorchClassifier(Supervised):
    """A torch module as a scikit-learn classifier.

    y may hold a class of any type for each row, or for each step of a sequence; a matrix of
    zeros and ones, for several labels per row; or a dict of these, for several outputs.

    Parameters
    ----------
    {module}
    loss : name, torch loss, callable, class or Head, or a dict of these by output, optional
        Cross-entropy by default. The target of a function is class numbers.
    {loss_functions}
    {loss_params}
    {loss_weights}
    {class_weight}
    {monotonic_cst}
    {fitting}
    {core}
    {random_state}

    Attributes
    ----------
    classes_ : ndarray
        With several outputs, by output.
    {fitted}
    {fitted_compat}
    {importances}

    Examples
    --------
    >>> import pandas as pd
    >>> from skestim import TorchClassifier
    >>> table = pd.DataFrame({"legs": [4, 2, None, 2] * 5, "coat": ["fur", "down"] * 10})
    >>> model = TorchClassifier(random_state=0).fit(table, ["cat", "duck"] * 10)
    >>> model.predict(table[:2]).tolist()
    ['cat', 'duck']
    """

    class_weight: Any = None
    _usual_loss = "cross_entropy"

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        if tags.classifier_tags is not None:  # A language model is no classifier.
            tags.target_tags.multi_output = tags.classifier_tags.multi_label = True
        return tags

    def _single_head(self, loss: Any, labels: Any, previous: Any) -> heads.Head:
        return classifier_head(loss, labels, previous)


@docstrings.documented(scale_target=docstrings.SCALE_TARGET, **_SHARED_DOCS)
@dataclass(kw_only=True, repr=False, eq=False)
class TorchRegressor(Supervised):
    """A torch module as a scikit-learn regressor.

    y may hold one or several numbers for each row, or for each step of a sequence; or a dict of
    these, for several outputs.

    Parameters
    ----------
    {module}
    loss : name, torch loss, callable, class or Head, or a dict of these by output, optional
        The names are "mse", "mae", "huber", "poisson", "tweedie", "gamma" and "quantile". The
        power of "tweedie" is 1.5, or "power" in `loss_params`. For other quantiles than
        0.1, 0.5 and 0.9, give a head, as in ``heads.Quantile([0.05, 0.95])``. The default is
        "mse" or, if the module returns a distribution, the negative log-likelihood.
    {loss_functions}
    {loss_params}
    {loss_weights}
    {scale_target}
    {monotonic_cst}
    {fitting}
    {core}
    {random_state}

    Attributes
    ----------
    {fitted}
    {fitted_compat}
    {importances}

    Examples
    --------
    >>> import numpy as np
    >>> from skestim import TorchRegressor
    >>> area = np.linspace(30, 200, 100)[:, None]
    >>> price = 5000 * area[:, 0]
    >>> TorchRegressor(random_state=0).fit(area, price).score(area, price) > 0.99
    True
    """

    scale_target: bool | str = "auto"
    _usual_loss = "mse"

    def _given_loss(self) -> Any:
        if self.loss_params and isinstance(self.loss, str) and self.loss == "tweedie":
            return heads.Tweedie().set_params(**self.loss_params)
        return super()._given_loss()

    def _single_head(self, loss: Any, labels: Any, previous: Any) -> heads.Head:
        return regressor_head(loss)
