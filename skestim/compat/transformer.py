"""`TorchTransformer`: a module that learns with no labels."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import TransformerMixin, clone
from sklearn.utils import TransformerTags
from sklearn.utils.metaestimators import available_if

from skestim.arguments import parameters_of
from skestim.compat.flat import Flat
from skestim.compat.predictor import on_one_model
from skestim.core import docstrings
from skestim.heads import Head
from skestim.heads.unlabelled import Unlabelled
from skestim.inputs.nested import Tree
from skestim.model import inference
from skestim.recipe import ModuleArgument
from skestim.runtime.torch_settings import with_torch_defaults
from skestim.tables.inputs import Input

_NEVER = available_if(lambda _: False)


@docstrings.documented(
    module=docstrings.MODULE.replace(" Modules\n    return logits, not probabilities.", ""),
    loss_params=docstrings.LOSS_PARAMS,
    fitting=docstrings.FITTING,
    core=docstrings.CORE,
    random_state=docstrings.RANDOM_STATE,
    fitted=docstrings.FITTED,
    fitted_compat=docstrings.FITTED_COMPAT,
)
@dataclass(repr=False, eq=False)
class TorchTransformer(TransformerMixin, Flat):
    """A torch module as a scikit-learn transformer, which trains with no y.

    It is for autoencoders, contrastive models and the like. `transform` calls the module's method
    ``embed``, and `score` is the negated loss. A pretrained model of a library that skestim knows
    needs no such method, and a plain encoder is trained only if there is a `loss`.

    Parameters
    ----------
    {module}
    loss : {"mse", "mae", "module"}, torch loss, callable, class or heads.Raw, optional
        A function may take ``output``, ``outputs``, ``features``, ``module`` and ``target``, which
        is the input as it was before any `batch_transform`. One that takes ``labels`` in place
        of a target gets y, which is otherwise ignored. By default it is the loss that the module
        returns, if it returns one, and otherwise the squared error of its output against its input.
    {loss_params}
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
    >>> from torch import nn
    >>> from skestim import TorchTransformer
    >>> class Autoencoder(nn.Module):
    ...     def __init__(self, n_features):
    ...         super().__init__()
    ...         self.encoder, self.decoder = nn.Linear(n_features, 2), nn.Linear(2, n_features)
    ...
    ...     def embed(self, x):
    ...         return self.encoder(x)
    ...
    ...     def forward(self, x):
    ...         return self.decoder(self.embed(x))
    >>> TorchTransformer(Autoencoder, max_epochs=5).fit_transform(np.eye(6)).shape
    (6, 2)
    """

    module: ModuleArgument

    # What has no meaning without labels.
    label_shapes = metrics = scoring = None
    monitor = "auto"
    predict, predict_samples = _NEVER(Flat.predict), _NEVER(Flat.predict_samples)

    @on_one_model
    def transform(self, X: Any) -> np.ndarray:
        """Return the module's ``embed`` of X, with one flat row for each of its rows."""
        model = self._model()
        if model.head.n_embedded_ is None:
            raise TypeError("transform calls the module's method embed, and there is none.")
        takes_one = hasattr(model.module, "embed") and len(parameters_of(model.module.embed)) == 1
        if takes_one and isinstance(model.schema, tuple) and hasattr(X, "shape"):
            X = (X,) * len(model.schema)  # It was fitted on several views, and embeds the first.
        embeddings = inference.raw_outputs(model, self._source(X), "embed")
        if isinstance(embeddings, list):
            raise ValueError("embed must return as many values for each row. Pool over the steps.")
        return np.reshape(embeddings, (len(embeddings), -1))

    def fit_transform(self, X: Any, y: Any = None, **fit_params: Any) -> np.ndarray:
        """Fit, and return the embeddings of X."""
        return self.fit(X, y, **fit_params).transform(X)

    @with_torch_defaults
    def initialize(self, X: Any, classes: Any = None, *, y: Any = None) -> Self:
        """Get ready to transform with the module's weights as they are, with no training."""
        return self._initialize(X, y, None)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the names of the result's columns: ``torchtransformer0`` and so on."""
        inputs = self._fit_result().inputs
        if isinstance(inputs, Input):
            inputs.layout.feature_names(input_features)
        width = self.estimator_.head_.n_embedded_ or 0
        return np.array([f"{type(self).__name__.lower()}{i}" for i in range(width)], dtype=object)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.target_tags.multi_output = False
        tags.transformer_tags = TransformerTags(preserves_dtype=[])
        return tags

    def _single_head(self, loss: Any, labels: Any, previous: Any) -> Head:
        return Unlabelled(loss=loss)

    def _head(self, labels: Tree = None, previous: Head | None = None) -> Head:
        loss = self._given_loss()
        if not isinstance(loss, Head):
            return Unlabelled(loss=loss)
        if not loss.is_raw:
            raise TypeError("Of the heads, a TorchTransformer takes only heads.Raw as its loss.")
        head = clone(loss)
        head.embeds = True
        return head  # type: ignore[no-any-return]
