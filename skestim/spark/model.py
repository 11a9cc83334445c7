"""`SparkModel`, its predictions as Arrow columns, and how Spark saves both stages."""

import os
import pickle
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import torch
from pyspark import TaskContext
from pyspark.ml import Model
from pyspark.ml.functions import array_to_vector
from pyspark.ml.param import Param, Params
from pyspark.ml.util import (
    DefaultParamsReader,
    DefaultParamsWriter,
    MLReadable,
    MLReader,
    MLWritable,
    MLWriter,
)
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from skestim import storage
from skestim.compat.predictor import responses
from skestim.compat.skcompat import SKCompat
from skestim.runtime.accelerator import accelerator_type, device_count
from skestim.runtime.torch_settings import global_settings, using_settings
from skestim.spark.columns import Columns, column, family

_PIECE_BYTES = 1 << 26


class Persistent(MLReadable[Any], MLWritable):
    """Saves the Params and `_stored` in skestim's format, since Spark's writer takes only JSON."""

    _stored: ClassVar[tuple[str, ...]] = ()

    def write(self) -> MLWriter:
        """Return Spark's writer. What it writes runs code when it is loaded, as a pickle does."""
        return _Writer(self)

    @classmethod
    def read(cls) -> MLReader[Self]:
        """Return Spark's reader. Load only what you trust."""
        return _Reader(cls)


class _Writer(MLWriter):
    def __init__(self, instance: Any) -> None:
        super().__init__()
        self._instance = instance

    def saveImpl(self, path: str) -> None:
        stage = self._instance
        params = {p.name: stage.getOrDefault(p) for p in stage.params if stage.isSet(p)}
        attributes = {name: getattr(stage, name) for name in stage._stored}
        payload = pickle.dumps(storage.dump((params, attributes)), protocol=5)
        DefaultParamsWriter.saveMetadata(stage, path, self.sparkSession, paramMap={})
        starts = range(0, len(payload), _PIECE_BYTES)
        pieces = [(start, payload[start : start + _PIECE_BYTES]) for start in starts]
        frame = self.sparkSession.createDataFrame(pieces, "start long, piece binary")
        frame.write.parquet(f"{path}/data")


class _Reader(MLReader[Any]):
    def __init__(self, kind: Any) -> None:
        super().__init__()
        self._kind = kind

    def load(self, path: str) -> Any:
        name = f"{self._kind.__module__}.{self._kind.__name__}"
        metadata = DefaultParamsReader.loadMetadata(path, self.sparkSession, name)
        pieces = sorted(self.sparkSession.read.parquet(f"{path}/data").collect())
        params, attributes = storage.load(pickle.loads(b"".join(row.piece for row in pieces)))
        instance = self._kind()._resetUid(metadata["uid"])
        vars(instance).update(attributes)
        return instance._set(**params)


_RESPONSES = {"prediction": "predict", "probability": "predict_proba"}
_EXACT_IN_A_DOUBLE = 2**53


def predicted(model: SKCompat, columns: Columns, table: pa.Table) -> pa.StructArray:
    """Return ``prediction`` and, if there is one, ``probability``; for several labels, structs."""
    methods = [method for method in _RESPONSES.values() if hasattr(model, method)]
    results, fields = responses(model, columns.X(table), methods), {}
    for name, method in _RESPONSES.items():
        values = results.get(method)
        if columns.labels_as_matrix and isinstance(values, np.ndarray):
            values = dict(zip(columns.labels, np.moveaxis(values, 1, 0), strict=True))
        if values is not None:
            fields[name] = values
    return _to_arrow(fields, _has_huge_classes(model))


def _has_huge_classes(model: SKCompat) -> bool:
    heads = model.estimator_.head_.output_heads().values()
    classes = [head.classes_ for head in heads if hasattr(head, "classes_")]
    return any(c.dtype.kind in "iu" and np.abs(c).max() > _EXACT_IN_A_DOUBLE for c in classes)


def _to_arrow(values: Any, keep_integers: bool) -> pa.Array:
    if isinstance(values, dict):
        fields = [_to_arrow(field, keep_integers) for field in values.values()]
        return pa.StructArray.from_arrays(fields, list(map(str, values)))
    if isinstance(values, list):
        offsets = np.cumsum([0, *map(len, values)], dtype=np.int32)
        return pa.ListArray.from_arrays(offsets, _to_arrow(np.concatenate(values), keep_integers))
    if values.ndim > 1:
        offsets = np.arange(len(values) + 1, dtype=np.int32) * values.shape[1]
        inner = _to_arrow(values.reshape(-1, *values.shape[2:]), keep_integers)
        return pa.ListArray.from_arrays(offsets, inner)
    # Spark's evaluators take doubles only.
    if values.dtype.kind == "f" or (values.dtype.kind in "iu" and not keep_integers):
        return pa.array(values.astype(np.float64))
    return pa.array(values, pa.string() if values.dtype.kind in "OU" and not len(values) else None)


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
        _check_names_are_free(dataset, targets.values())
        features = [
            column(dataset, name, "feature_cols").alias(f"c{i}") for i, name in enumerate(names)
        ]
        _check_families(dataset, columns)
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


def _check_names_are_free(dataset: DataFrame, names: Iterable[str]) -> None:
    taken = [name.lower() for name in dataset.columns]
    for name in names:
        if name.lower() in taken:  # Spark would replace it.
            raise ValueError(f"There is a column {name!r} already. Drop or rename it.")
        taken.append(name.lower())


def _check_families(dataset: DataFrame, columns: Columns) -> None:
    for name in columns.feature_names:
        if (kind := family(dataset.schema[name].dataType)) != columns.families[name]:
            raise ValueError(
                f"Column {name!r} holds {kind}, and held {columns.families[name]} in fit."
            )


def _as_vectors(values: Any, kind: T.DataType) -> Any:
    if isinstance(kind, T.StructType):
        return F.struct(
            *(_as_vectors(values[f.name], f.dataType).alias(f.name) for f in kind.fields)
        )
    is_flat = isinstance(kind, T.ArrayType) and not isinstance(kind.elementType, T.ArrayType)
    return array_to_vector(values) if is_flat else values


def task_gpu(context: TaskContext | None) -> int | None:
    """Return torch's index of the GPU that Spark has given a task, if it has given one."""
    gpus = context and context.resources().get("gpu")
    if not gpus or (kind := accelerator_type()) is None:
        return None
    # Spark names a GPU as NVIDIA's driver does, and torch counts only those that are visible.
    address, visible = gpus.addresses[0], os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    if address in visible:
        return visible.index(address)
    return int(address) if address.isdigit() and device_count(kind) > 1 else 0
