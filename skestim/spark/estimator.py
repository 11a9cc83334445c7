"""`SparkEstimator`: check a DataFrame on the driver, and train on it in a barrier stage."""

import os
import pickle
import re
from dataclasses import replace
from typing import Any

from pyspark.ml import Estimator
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_type
from sklearn.base import clone, is_regressor

from skestim.checks import check_count, check_number, unless_auto
from skestim.compat.predictor import core_arguments, core_settings
from skestim.compat.skcompat import SKCompat
from skestim.compat.splitting import is_splitter, stops_early
from skestim.core.launch import Outcome, first_or_raise
from skestim.inputs.labels import shapes_by_label
from skestim.recipe import recipe_of
from skestim.runtime.randomness import resolve_seed
from skestim.spark.columns import (
    Columns,
    check_label_sizes,
    column,
    named_columns,
    selected,
    with_statistics,
)
from skestim.spark.model import HasResultColumns, Persistent, SparkModel, param
from skestim.spark.training import PartitionFit

_ENCRYPTION = [
    f"spark.{part}.enabled" for part in ("ssl", "ssl.rpc", "network.crypto", "io.encryption")
]
_ALLOW_PLAIN_TEXT = "spark.skestim.allowUnencrypted"


class SparkEstimator(Estimator[SparkModel], HasResultColumns, Persistent):
    """A skestim estimator as a stage of ``pyspark.ml``, trained on the executors.

    Each worker writes its partition to its local disk, and streams it from there. The workers'
    traffic is not encrypted. Every argument is a Param, and so can vary in ``CrossValidator``.

    Parameters
    ----------
    estimator : TorchClassifier, TorchRegressor or SKCompat
        Only its parameters are used. Its ``batch_size`` is that of all workers together.
    feature_cols : str, list of str, or dict of these
        Columns of scalars, strings, arrays or vectors. A dict gives named inputs.
    label_cols : str or list of str
        Several scalar labels of a regressor are the columns of one matrix. Otherwise each
        label is an output of that name.
    weight_col : str, optional
    label_shapes : shape, or list or dict of shapes, optional
        The shape of each label, with or without a leading -1.
    ragged_cols : list of str, optional
        Columns of sequences. Those whose lengths vary in `fit` are found without this.
    validation : str or float, optional
        A column that is true in the rows to validate on, or the share of rows. By default the
        estimator's own settings decide on a share.
    num_workers : int, default=1
        That many task slots must be free at once.
    estimator_params : dict, optional
        For the estimator's ``set_params``, as in ``{"lr": 0.01, "module__hidden": 64}``.
    prediction_col, probability_col : str, default="prediction" and "probability"
        An empty name leaves that column out.
    """

    __module__ = "skestim.spark"  # Saved pipelines name it.

    estimator = param("estimator", "the skestim estimator")
    feature_cols = param("feature_cols", "the columns of features")
    label_cols = param("label_cols", "the columns of labels")
    weight_col = param("weight_col", "the column of weights")
    label_shapes = param("label_shapes", "the shape of each label")
    ragged_cols = param("ragged_cols", "the columns of arrays whose lengths may vary")
    validation = param("validation", "a column that marks validation rows, or their share")
    num_workers = param("num_workers", "the number of tasks that train together")
    estimator_params = param("estimator_params", "parameters to set on the estimator")

    def __init__(
        self,
        estimator: SKCompat | None = None,
        *,
        feature_cols: Any = None,
        label_cols: Any = None,
        weight_col: str | None = None,
        label_shapes: Any = None,
        ragged_cols: list[str] | None = None,
        validation: str | float | None = None,
        num_workers: int = 1,
        estimator_params: dict[str, Any] | None = None,
        prediction_col: str = "prediction",
        probability_col: str = "probability",
    ) -> None:
        arguments = {k: v for k, v in locals().items() if k not in ("self", "__class__")}
        super().__init__()
        self._set(**arguments)

    def _fit(self, dataset: DataFrame) -> SparkModel:
        value = self.getOrDefault
        n_workers = check_count("num_workers", value("num_workers"))
        _check_cluster(dataset.sparkSession, n_workers)
        columns = named_columns(*map(value, ("feature_cols", "label_cols", "weight_col")))
        shapes = shapes_by_label(value("label_shapes"), list(columns.labels))
        model = self._model(shapes, columns)
        chosen = selected(dataset, columns)
        if isinstance(value("validation"), str):
            column(dataset, value("validation"), "validation")

        columns, n_rows = with_statistics(
            dataset.select(chosen), columns, shapes, value("ragged_cols") or []
        )
        columns, classified = _label_roles(model, columns, has_shapes=bool(shapes))
        check_label_sizes(model, dataset.select(chosen), columns)
        is_held, stops = self._hold_out(dataset, model, n_rows)

        rows = dataset.select(*chosen, is_held.alias("held")).repartition(n_workers)
        fit = PartitionFit(model, columns, classified, stops)
        pieces = rows.mapInArrow(
            lambda batches: fit(batches), "rank int, piece binary", barrier=True
        ).collect()
        payloads = (b"".join(p.piece for p in pieces if p.rank == r) for r in range(n_workers))
        outcome = first_or_raise([Outcome(*pickle.loads(payload)) for payload in payloads])

        fitted = SparkModel()
        fitted.estimator_, result_type = outcome.value
        fitted._columns, fitted._result_type = columns, from_arrow_type(result_type).jsonValue()
        return self._copyValues(fitted)

    def _model(self, shapes: dict[Any, Any], columns: Columns) -> SKCompat:
        given = self.getOrDefault("estimator")
        if not isinstance(given, SKCompat):
            raise TypeError(
                f"estimator must be a TorchClassifier, TorchRegressor or SKCompat, got {given!r}."
            )
        if getattr(given, "_skl_callbacks", None):
            raise ValueError("scikit-learn's callbacks cannot follow a fit on Spark. Use hooks.")
        model: SKCompat = clone(given).set_params(**self.getOrDefault("estimator_params") or {})
        core = core_settings(model)
        if core.distributed or isinstance(core.device, list | tuple):
            raise ValueError("On Spark, num_workers says how many processes train. Set only that.")
        if shapes:
            core.label_shapes = shapes if len(columns.labels) > 1 else shapes[columns.labels[0]]
        return model

    def _hold_out(self, dataset: DataFrame, model: SKCompat, n_rows: int) -> tuple[Column, bool]:
        """Return which rows are for validation, and whether training stops early by them."""
        validation, params = self.getOrDefault("validation"), core_arguments(model)
        recipe = recipe_of(params["module"])
        if is_splitter(model.validation_fraction):
            raise ValueError(
                "On Spark, rows have no order for a splitter to go by. Mark the validation rows in "
                "a column of booleans, and give its name as validation."
            )
        stops = stops_early(model, recipe, n_rows, has_validation=validation is not None)
        if isinstance(validation, str):
            marks = column(dataset, validation, "validation").cast("boolean")
            return F.coalesce(marks, F.lit(False)), stops
        share = unless_auto(model.validation_fraction, recipe.validation_fraction) if stops else 0
        if validation is not None:
            share = check_number("validation", validation, high=1, above=True)
        return F.rand(resolve_seed(params["random_state"])) < share, stops


def _label_roles(
    model: SKCompat, columns: Columns, *, has_shapes: bool
) -> tuple[Columns, list[str]]:
    """Settle whether the labels are one matrix, and return those that hold classes."""
    head, loss = core_arguments(model)["head"], getattr(model, "loss", None)
    by_output = loss if isinstance(loss, dict) else {}
    if head.has_several_outputs:
        by_output = head.output_heads()
    classified = [
        name
        for name in columns.labels
        if (getattr(by_output.get(name), "estimator_type", None) or head.estimator_type)
        == "classifier"
    ]
    are_scalars = not has_shapes and not columns.lengths.keys() & columns.labels
    takes_matrix = is_regressor(model) or (hasattr(model, "estimator") and not by_output)
    has_one_class = are_scalars and len(columns.labels) == 1
    if isinstance(getattr(model, "class_weight", None), str) and not has_one_class:
        raise ValueError('On Spark, class_weight="balanced" takes one class per row. Give a dict.')
    as_matrix = len(columns.labels) > 1 and are_scalars and takes_matrix and not by_output
    return replace(columns, labels_as_matrix=as_matrix), classified


def _check_cluster(spark: Any, n_workers: int) -> None:
    def is_set(name: str) -> bool:
        return str(spark.conf.get(name, "false")).lower() == "true"

    encrypts = any(map(is_set, _ENCRYPTION))
    if encrypts and not is_set(_ALLOW_PLAIN_TEXT):
        raise ValueError(
            f"This cluster encrypts its data, and the workers would not: neither their traffic nor "
            f"their rows on disk. If its network and disks are trusted, set {_ALLOW_PLAIN_TEXT} to "
            f"true."
        )
    # Only local mode is checked: a cluster may grow, but here Spark would wait ten minutes in vain.
    if local := re.fullmatch(r"local(?:\[(\d+|\*)(?:,.*)?\])?", spark.conf.get("spark.master", "")):
        n_cores = (os.cpu_count() or 1) if local[1] == "*" else int(local[1] or 1)
        n_slots = int(n_cores / float(spark.conf.get("spark.task.cpus", "1")))
        if n_workers > n_slots:
            raise ValueError(
                f"num_workers={n_workers}, but {local[0]} runs {n_slots} tasks at once."
            )
