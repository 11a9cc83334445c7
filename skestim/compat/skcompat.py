"""`SKCompat`: the core `Estimator` behind scikit-learn's interface."""

import copy
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ClassVar, Self

from sklearn.utils import TransformerTags
from sklearn.utils.metaestimators import available_if
from torch.utils.data import IterableDataset

from skestim.checks import is_auto
from skestim.compat.callbacks import CallbackBridge, CallbackSupportMixin, with_callbacks
from skestim.compat.datasets import check_same_numbering, warn_of_frozen_fold
from skestim.compat.explainer import Explainer
from skestim.compat.fit import Fit, Fitted
from skestim.compat.known import Known, may_turn_raw, planned
from skestim.compat.labels import warn_of_column
from skestim.compat.predictor import offers_embeddings
from skestim.compat.reader import Reader
from skestim.compat.splitting import FitSettings
from skestim.compat.uncertainty import UncertaintyMixin
from skestim.compat.unencoded import is_pretrained
from skestim.core import docstrings
from skestim.core.estimator import Estimator, placed_model
from skestim.core.replicas import Replicas
from skestim.heads import Head
from skestim.heads.choosing import implied_labels
from skestim.inputs.datasets import DatasetRows
from skestim.inputs.examples import Examples
from skestim.inputs.nested import Tree, leaves, map_leaves
from skestim.inputs.source import Source
from skestim.model import inference
from skestim.model.warm_start import head_of
from skestim.recipe import ModuleArgument, recipe_of
from skestim.runtime import interrupts
from skestim.runtime.torch_settings import with_torch_defaults
from skestim.tables.encoder import TableEncoder
from skestim.tables.inputs import Input
from skestim.tables.layout import Layout


@docstrings.documented(
    fitting=docstrings.FITTING,
    class_weight=docstrings.CLASS_WEIGHT,
    scale_target=docstrings.SCALE_TARGET,
    random_state=docstrings.RANDOM_STATE,
    fitted=docstrings.FITTED,
    fitted_compat=docstrings.FITTED_COMPAT,
    importances=docstrings.IMPORTANCES,
)
class SKCompat(CallbackSupportMixin, UncertaintyMixin, Explainer):
    """An `Estimator` as a scikit-learn classifier or regressor, as its head decides.

    It turns X, y and a batch size into an `input_fn`. X may be an array, a tensor, a pandas,
    polars or Arrow table, a sparse matrix, a list of sequences, or a dict, tuple or `Inputs` of
    these; and so may y and the weights. X may also be a torch ``Dataset``, whose items may hold
    the labels.

    Parameters
    ----------
    estimator : Estimator
        Only its parameters are used. It is not trained itself.
    {fitting}
    {class_weight}
    {scale_target}
    {random_state}
        If this is not set, the estimator's is used.

    Attributes
    ----------
    {fitted}
    {fitted_compat}
    {importances}
    classes_ : ndarray
        For a classifier; with several outputs, by output.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from skestim import Estimator, SKCompat, heads, nn
    >>> X, y = load_iris(return_X_y=True)
    >>> model = SKCompat(Estimator(nn.MLP, heads.Classification()), random_state=0)
    >>> model.fit(X, y, batch_size=64).score(X, y) > 0.9
    True
    """

    # Groups that are routed to a search's splitter reach the internal split too, unasked.
    __metadata_request__fit: ClassVar = {"groups": True}

    def __init__(
        self,
        estimator: Estimator,
        *,
        batch_size: int | str = "auto",
        steps_per_epoch: int | None = None,
        max_epochs: int | str = "auto",
        shuffle: bool = True,
        early_stopping: bool | str = "auto",
        validation_fraction: Any = "auto",
        patience: int | str = "auto",
        monitor: Any = "auto",
        scoring: Any = None,
        encode: Any = "auto",
        loader_params: dict[str, Any] | None = None,
        warm_start: bool = False,
        class_weight: Any = None,
        scale_target: bool | str = "auto",
        random_state: Any = None,
    ) -> None:
        self.estimator = estimator
        self.batch_size = batch_size
        self.steps_per_epoch = steps_per_epoch
        self.max_epochs = max_epochs
        self.shuffle = shuffle
        self.early_stopping = early_stopping
        self.validation_fraction = validation_fraction
        self.patience = patience
        self.monitor = monitor
        self.scoring = scoring
        self.encode = encode
        self.loader_params = loader_params
        self.warm_start = warm_start
        self.class_weight = class_weight
        self.scale_target = scale_target
        self.random_state = random_state

    @interrupts.with_ctrl_c_watched
    @with_callbacks
    @with_torch_defaults
    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        classes: Any = None,
        batch_size: int | None = None,
        steps: int | None = None,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
        resume: bool | str = False,
    ) -> Self:
        """Train afresh or, with `warm_start`, further.

        After an error the estimator is as it was. Ctrl-C keeps the last whole step.

        Parameters
        ----------
        X, y : data with one entry per row
            y may be left out if X is a ``Dataset`` whose items hold the labels.
        sample_weight : array, or dict of arrays by output, optional
            A weight for each row, or for each step of the labels.
        groups : array, optional
            Each row's customer, patient or the like. Rows of one group are never on both sides
            of the split for validation, which early stopping and `predict_interval` go by.
        classes : array-like, optional
            All the classes. A dataset is then not read in advance to find them.
        batch_size : int, optional
            In place of the estimator's, for this call.
        steps : int, optional
            Train for this many optimizer steps, in place of `max_epochs`.
        X_val, y_val, sample_weight_val : optional
            What to validate on, in place of a share of X.
        resume : bool or "auto", default=False
            Go on from the newest whole checkpoint of this same fit in `model_dir`. If there are
            checkpoints of other fits only, `True` refuses and "auto" starts afresh. For "auto",
            other starting weights, other hooks or another budget make another fit too.

        Returns
        -------
        self
        """
        validation = (X_val, y_val, sample_weight_val)
        may_be_endless = steps is not None and isinstance(X, IterableDataset)

        def attempt(known: Known) -> None:
            fit = self._begin(
                known,
                (X, y, sample_weight),
                validation,
                partial=False,
                classes=classes,
                scans=not may_be_endless,
                resume=resume,
            )
            with self._keeping(fit, X, y, sample_weight) as hooks:
                fit.run(hooks, batch_size=batch_size, steps=steps, given=(X, y, groups))

        planned(self._first_known(goes_on=self.warm_start), attempt)
        return self

    @interrupts.with_ctrl_c_watched
    @with_callbacks
    @with_torch_defaults
    def partial_fit(
        self,
        X: Any,
        y: Any = None,
        classes: Any = None,
        sample_weight: Any = None,
        *,
        batch_size: int | None = None,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """Train for one more epoch on these rows, with the settings as they are now.

        The first call fixes the classes, and the scaling of X and y. The default network also
        learns levels and columns that come later.

        Parameters
        ----------
        X, y, sample_weight, batch_size
            As for `fit`.
        classes : array-like, optional
            All the classes, if the first call's y lacks some.
        X_val, y_val, sample_weight_val : optional
            What to record validation metrics on.

        Returns
        -------
        self
        """
        validation = (X_val, y_val, sample_weight_val)

        def attempt(known: Known) -> None:
            fit = self._begin(
                known, (X, y, sample_weight), validation, partial=True, classes=classes
            )
            with self._keeping(fit, X, y, sample_weight) as hooks:
                fit.run(hooks, batch_size=batch_size)

        planned(self._first_known(goes_on=True), attempt)
        return self

    @with_torch_defaults
    def initialize(self, X: Any, classes: Any = None, *, y: Any = None) -> Self:
        """Get ready to predict with the module's weights as they are, with no training.

        The weights are those of an instance, or of `warm_start_from`. `partial_fit` goes on from
        them, and so does `fit` with `warm_start`.

        Parameters
        ----------
        X : data as for `fit`
            It shows the shapes of the inputs. A table encoder, if there is one, is fitted to it.
        classes : array-like, optional
            What the module's outputs stand for, in sorted order. By default 0, 1 and so on.
        y : labels, optional
            For what the module's output does not show: several outputs, several labels for each
            row or step, or the scaling of targets that the weights were trained with.

        Returns
        -------
        self
        """
        if y is not None or self._first_known(goes_on=False).head(self._head).language_task:
            return self._initialize(X, y, classes)
        donor = head_of(self._core_settings.warm_start_from)
        is_scaled = getattr(donor, "scale_", None) is not None
        if getattr(self, "scale_target", None) is True and not is_scaled:
            raise ValueError("scale_target=True needs targets to scale by: initialize(X, y=y).")
        template = copy.copy(self)
        template.scale_target = is_scaled

        def first_output(labels: Any, classes: Any) -> Any:
            known = replace(self._first_known(goes_on=False), is_seen=True)
            fit = template._begin(
                known, (X, labels, None), partial=False, classes=classes, tries=True
            )
            return inference.first_output(fit.initialize(), placed_model(fit.result.core))

        head = self._declared_head()
        labels, classes = implied_labels(
            self._reader().n_rows(X), head, classes, donor, first_output
        )
        try:
            self._keep(template._initialize(X, labels, classes)._fitted)
        except ValueError as error:
            error.add_note("If the module takes n_outputs, give initialize the classes, or y.")
            raise
        return self

    @available_if(offers_embeddings)
    def fit_transform(self, X: Any, y: Any = None, **fit_params: Any) -> Any:
        """Fit, and return the embeddings of X."""
        return self.fit(X, y, **fit_params).transform(X)

    def set_params(self, **params: Any) -> Self:
        """Set parameters. ``encode__x`` gives the estimator a `TableEncoder` if it has none."""
        encode = params.get("encode", self.encode)
        if any(name.startswith("encode__") for name in params) and not hasattr(encode, "fit"):
            if not encode:
                raise ValueError("The encoder's settings would be ignored with encode=False.")
            if isinstance(encode, dict) or is_pretrained(encode):
                raise ValueError("Only a TableEncoder has settings such as encode__x. Set encode.")
            params["encode"] = TableEncoder()
        return super().set_params(**params)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        self._known(None).head(self._head).set_tags(tags)
        tags.input_tags.sparse = True
        encodes = (
            recipe_of(self._core_params()["module"]).encode if is_auto(self.encode) else self.encode
        )
        tags.input_tags.allow_nan = encodes is not False
        if offers_embeddings(self):
            tags.transformer_tags = TransformerTags(preserves_dtype=[])
        return tags

    def _declared_head(self) -> Head:
        """Return the head that the arguments name, for labels that are yet to be seen."""
        return self._head()

    def _default_module(
        self, features: Tree, previous: Fitted | None, resume: bool | str
    ) -> ModuleArgument | None:
        """Return the module for an estimator that was given none."""
        return None

    def _suit_module(
        self, y: Any, core: Estimator, features: Tree, inputs: Tree, is_trained: bool
    ) -> None:
        """Change the module of a core that is about to train, now that X's encoding is known."""

    def _initialize(self, X: Any, y: Any, classes: Any) -> Self:
        afresh = copy.copy(self)
        afresh.__dict__.pop("_fitted", None)

        def attempt(known: Known) -> None:
            fit = afresh._begin(known, (X, y, None), partial=False, classes=classes)
            fit.initialize()
            self._keep(fit.result)

        planned(self._first_known(goes_on=False), attempt)
        return self

    def _first_known(self, *, goes_on: bool) -> Known:
        """Return what a fit knows of its module as it begins."""
        if goes_on and self.__sklearn_is_fitted__():
            return self._known(self._fitted)
        known, params = self._known(None), self._core_params()
        if not is_pretrained(self.encode):
            return known
        if getattr(self._core_settings, "module", None) is None:
            raise ValueError("encode is a pretrained model's, so give that model as module.")
        # A language model takes no y, or one of texts.
        return known.by_building(params["module"], params["module_params"])

    def _needs_all_labels(self, reader: Reader, classes: Any, previous: Fitted | None) -> bool:
        """Tell whether the head learns from labels that a dataset would have to be read for."""
        head, balances = self._declared_head(), isinstance(getattr(self, "class_weight", 0), str)
        if previous is not None or balances:
            return balances
        if not head.is_supervised or reader.head.is_raw or reader.head.language_task:
            return False
        if head.estimator_type == "regressor":
            return getattr(self, "scale_target", None) is not False
        given = (classes, getattr(head, "classes", None), getattr(head, "n_classes", None))
        return all(value is None for value in given)

    def _begin(
        self,
        known: Known,
        data: tuple[Any, Any, Any],
        validation: tuple[Any, Any, Any] = (None, None, None),
        *,
        partial: bool,
        classes: Any = None,
        scans: bool = True,
        tries: bool = False,
        resume: bool | str = False,
    ) -> Fit:
        """Read the data. A fit that only `tries` the module starts afresh, with no warm start."""
        goes_on = self.__sklearn_is_fitted__() and (partial or self.warm_start) and not tries
        previous = self._fitted if goes_on else None
        X, y, weights = data
        if known.traits.has_own_step and previous is None and y is not None:
            # Even a transformer's module has its step written for batches with y.
            known = replace(known, is_raw=known.is_raw or not self._head().is_supervised)
        reader = self._reader(previous, known)
        scans = scans and y is None and self._needs_all_labels(reader, classes, previous)
        trained_head = None if previous is None else previous.core.head_
        make_head = functools.partial(self._head, previous=trained_head)
        try:
            examples = reader.labelled(X, y, weights, scans=scans)
            head = known.head(make_head, examples.shown_labels())
            if previous is None and may_turn_raw(head):
                head.check_labels(examples.shown_labels())
        except (ValueError, TypeError):
            if previous is None and may_turn_raw(reader.head):
                raise known.as_raw() from None  # If the fault is not in y, it comes again.
            raise
        if not isinstance(examples, DatasetRows) or examples.labels_from == "y":
            examples = (trained_head or head).mask_missing(examples)
        warn_of_frozen_fold(X, is_seeded=reader.is_seeded)
        if y is not None and not self.__sklearn_tags__().target_tags.multi_output:
            warn_of_column(examples.labels)
        given = self._read_validation(reader, X, examples, validation)
        default = self._default_module(examples.features, previous, resume)
        cold = {"warm_start_from": None, "warm_start_skip": None} if tries else {}
        settings = {
            name: getattr(self, name) for name in FitSettings._fields if hasattr(self, name)
        }
        return Fit(
            type(self).__name__,
            FitSettings(**settings),
            {**self._core_params(default), "head": head, **cold},
            examples,
            given,
            previous,
            partial,
            classes,
            resume,
            functools.partial(self._suit_module, y),
            known,
        )

    def _read_validation(
        self, reader: Reader, X: Any, examples: Examples, validation: tuple[Any, Any, Any]
    ) -> Examples | None:
        """Read X_val, y_val and their weights, if there are any. `examples` are those of X."""
        if all(data is None for data in validation):
            return None
        layouts = reader.layouts or map_leaves(Layout.of, examples.features)
        given = replace(reader, layouts=layouts).labelled(*validation, suffix="_val")
        X_val, y_val, _ = validation
        # Labels that are names mean the same in both, however each would number them.
        is_numbered = all(part.is_numeric for part in leaves(examples.shown_labels()))
        if y_val is None and is_numbered and self._head().estimator_type == "classifier":
            check_same_numbering(X, X_val)
        return given

    @contextmanager
    def _keeping(self, fit: Fit, X: Any, y: Any, sample_weight: Any) -> Iterator[list[Any]]:
        """Yield hooks for scikit-learn's callbacks, and keep the result unless the fit fails."""
        hooks = []
        if getattr(self, "_skl_callbacks", None):
            metadata = {} if sample_weight is None else {"sample_weight": sample_weight}
            data = {"X": X, "y": y, "metadata": metadata}
            hooks.append(CallbackBridge(self, data, lambda: {"_fitted": fit.result}))
        try:
            # A hook may score the estimator that it goes on training.
            with self._showing_to_hooks(lambda: {"_fitted": fit.result} if fit.goes_on else {}):
                yield hooks
        except KeyboardInterrupt:
            if fit.has_stepped:
                self._keep(fit.result)
            raise
        self._keep(fit.result)

    def _keep(self, result: Fitted) -> None:
        self._fitted = result
        is_nested = not isinstance(result.inputs, Input)
        (Layout((), None) if is_nested else result.inputs.layout).annotate(self)


class BlockFit:
    """A fit of `model` on `n_rows` rows that come block by block, of which X and y are a sample.

    Attributes
    ----------
    sample : Examples
        Encoded.
    batch_size : int
    """

    def __init__(self, model: SKCompat, X: Any, y: Any, sample_weight: Any, n_rows: int) -> None:
        self._model, self._n_rows = model, n_rows
        known = model._first_known(goes_on=model.warm_start)
        self._fit = model._begin(known, (X, y, sample_weight), partial=False)
        self.sample, self._encode = self._fit.prepare_for_blocks(n_rows)
        self.batch_size = self._fit.result.batch_size

    def read(self, X: Any, y: Any, sample_weight: Any) -> Examples:
        """Read and encode a block."""
        return self._encode(self._model._reader().labelled(X, y, sample_weight))

    def train(
        self, source: Source, validation: Source | None, replicas: Replicas, *, stops_early: bool
    ) -> None:
        """Train, and leave the model fitted. Each of the `replicas` has rows of its own."""
        arguments = self._fit.train_arguments(validation, self._n_rows, stops=stops_early)
        self._fit.result.core.train(source, **arguments)
        self._fit.finish(lambda: filter(None, [source, validation]), replicas)
        self._model._keep(self._fit.result)
