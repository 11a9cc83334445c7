"""`SparkModel`."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import torch
from pyspark import TaskContext
from pyspark.ml import Model
from pyspark.ml.functions import array_to_vector
from pyspark.ml.param import Param, Params
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from skestim.compat.skcompat import SKCompat
from skestim.runtime.torch_settings import global_settings, using_settings
from skestim.spark.columns import Columns
from skestim.spark.persistence import Persistent
from skestim.spark.rendezvous import task_gpu
from skestim.spark.results import predicted
from skestim.spark.selecting import column, family


def param(name: str, description: str) -> Param[Any]:
    """Declare a Param on a class, with the stand-in for a parent that Spark documents."""
    return Param(Params._dummy(), name, description)


class HasResultColumns(Params):
    """The names of the columns that ``transform`` appends."""

    prediction_col = param("prediction_col", "the column of predictions")
    probability_col = param("probability_col", "the column of probabilities")

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(prediction_col="prediction", probability_col="probability")


class SparkModel(Model, HasResultColumns, Persistent):
    """What `SparkEstimator` fits. ``transform`` appends ``prediction`` and ``probability``.

    ``prediction`` has the original labels, with numbers as doubles, which Spark's evaluators
    need. ``probability`` is a vector in the order of ``estimator_.classes_``, and only a
    classifier has it. With several labels, each column is a struct with a field for each.

    Attributes
    ----------
    estimator_ : TorchClassifier, TorchRegressor or SKCompat
        The fitted estimator, which needs no Spark. It takes a lone array or vector column as an
        array, and other columns as a frame, in which a vector ``v`` is ``v[0]``, ``v[1]``, ...
    """

    __module__ = "skestim.spark"  # Saved models name it.
    _stored = ("estimator_", "_columns", "_result_type")

    estimator_: SKCompat
    _columns: Columns
    _result_type: Any  # As JSON.

    def _transform(self, dataset: DataFrame) -> DataFrame:
        model, columns, names = self.estimator_, self._columns, self._columns.feature_names
        result_type = T.StructType.fromJson(self._result_type)
        targets = {f.name: self.getOrDefault(f"{f.name}_col") for f in result_type.fields}
        targets = {field: name for field, name in targets.items() if name}
        taken = [name.lower() for name in dataset.columns]
        for name in targets.values():
            if name.lower() in taken:  # Spark would replace it.
                raise ValueError(f"There is a column {name!r} already. Drop or rename it.")
            taken.append(name.lower())
        features = [
            column(dataset, name, "feature_cols").alias(f"c{i}") for i, name in enumerate(names)
        ]
        for name in names:
            if (kind := family(dataset.schema[name].dataType)) != columns.families[name]:
                raise ValueError(
                    f"Column {name!r} holds {kind}, and held {columns.families[name]} in fit."
                )

        settings = global_settings()

        def predict(batches: Iterator[pa.Array]) -> Iterator[pa.Array]:
            # "auto" and "cuda" mean the current GPU.
            gpu = torch.accelerator.device_index(task_gpu(TaskContext.get()))
            with gpu, using_settings(settings):
                for rows in batches:
                    yield predicted(model, columns, pa.Table.from_arrays(rows.flatten(), names))

        # Otherwise Spark may call it once for each field.
        result = F.arrow_udf(predict, result_type).asNondeterministic()  # type: ignore[attr-defined]
        result_name = f"{self.uid}_result"
        dataset = dataset.withColumn(result_name, result(F.struct(*features)))
        for field, name in targets.items():
            col = F.col(result_name)[field]
            col = _as_vectors(col, result_type[field].dataType) if field == "probability" else col
            dataset = dataset.withColumn(name, col)
        return dataset.drop(result_name)


def _as_vectors(values: Any, kind: T.DataType) -> Any:
    if isinstance(kind, T.StructType):
        return F.struct(
            *(_as_vectors(values[f.name], f.dataType).alias(f.name) for f in kind.fields)
        )
    is_flat = isinstance(kind, T.ArrayType) and not isinstance(kind.elementType, T.ArrayType)
    return array_to_vector(values) if is_flat else values
