"""`SparkEstimator` on a real local SparkSession with two workers."""

import json
import os
import signal
import sys
import time

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from torch import nn

import skestim
from skestim import TorchClassifier, TorchRegressor
from tests.golden import write as golden
from tests.support import ROOT, Net, Tagger, assert_same_weights, blobs, sequences

pytest.importorskip("pyspark")
pytestmark = pytest.mark.engines

from pyspark.ml import Pipeline, PipelineModel  # noqa: E402
from pyspark.ml.evaluation import MulticlassClassificationEvaluator  # noqa: E402
from pyspark.ml.feature import VectorAssembler  # noqa: E402
from pyspark.ml.tuning import CrossValidator, CrossValidatorModel, ParamGridBuilder  # noqa: E402
from pyspark.sql import SparkSession  # noqa: E402
from pyspark.sql import functions as F  # noqa: E402

from skestim.spark import SparkEstimator, SparkModel  # noqa: E402

X, Y = blobs(201)
NUMBERS = list("abcd")
TABLE = pd.DataFrame(X, columns=NUMBERS).assign(
    id=range(201),
    y=Y * 10,
    name=np.array(["ant", "bee", "cat"])[Y],
    town=np.array(["Oslo", "Rome", None])[np.arange(201) % 3],
    price=1000 * X[:, 0] + 5e5,
    w=X[:, 3] ** 2,
    held=np.arange(201) % 5 == 0,
    pair=X[:, :2].tolist(),
)


@pytest.fixture(scope="module")
def spark():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYSPARK_PYTHON", sys.executable)
        patch.setenv("PYTHONPATH", str(ROOT))
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        settings = {
            "spark.driver.host": "127.0.0.1",
            "spark.ui.enabled": "false",
            # Java's optimising compiler would take longer than it saves on so few rows.
            "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
            "spark.sql.shuffle.partitions": "2",
            "spark.sql.execution.arrow.maxRecordsPerBatch": "40",
        }
        with SparkSession.builder.master("local[2]").config(map=settings).getOrCreate() as session:
            yield session


@pytest.fixture(scope="module")
def data(spark):
    return spark.createDataFrame(TABLE).cache()


def stage(model, features=NUMBERS, labels="y", **arguments):
    arguments = {"num_workers": 2, **arguments}
    return SparkEstimator(model, feature_cols=features, label_cols=labels, **arguments)


def transformed(model, data):
    return model.transform(data).orderBy("id").toPandas()


@pytest.mark.parametrize("num_workers", [1, 2])
def test_whole_batches_give_the_model_of_one_process(num_workers, data):
    features, held = [*NUMBERS, "town"], TABLE.held
    model = TorchClassifier(
        Net,
        batch_size=1000,
        max_epochs=20,
        class_weight="balanced",
        precision="float64",
        random_state=0,
    )
    spark_model = stage(
        model, features, "name", weight_col="w", validation="held", num_workers=num_workers
    ).fit(data)
    train, validate = TABLE[~held], TABLE[held]
    alone = clone(model).fit(
        train[features],
        train.name,
        train.w,
        X_val=validate[features],
        y_val=validate.name,
        sample_weight_val=validate.w,
    )
    plain = spark_model.estimator_
    assert_same_weights(plain, alone, atol=1e-6)
    pd.testing.assert_frame_equal(pd.DataFrame(plain.history_), pd.DataFrame(alone.history_))
    assert plain.get_params() == model.get_params()

    result = transformed(spark_model, data)
    assert list(result.columns) == [*TABLE.columns, "prediction", "probability"]
    assert result.prediction.tolist() == alone.predict(TABLE[features]).tolist()
    probabilities = [vector.toArray() for vector in result.probability]
    np.testing.assert_allclose(probabilities, alone.predict_proba(TABLE[features]), atol=1e-6)
    plain.set_params(class_weight=None)
    assert plain.partial_fit(TABLE[features], TABLE.name).global_step_ == 21


def test_long_codes_beside_a_null_stay_apart(data):
    coded = data.withColumn("account", F.when(F.col("id") > 0, F.col("y") + 10**18))
    model = TorchClassifier(Net, encode=True, max_epochs=20, lr=0.03, random_state=0)
    result = transformed(stage(model, ["account"], "name", num_workers=1).fit(coded), coded)
    assert result.prediction.tolist()[1:] == TABLE.name.tolist()[1:]


def test_a_pipeline_with_vectors_is_cross_validated_saved_and_loaded(data, tmp_path):
    last = stage(TorchClassifier(Net, max_epochs=5, random_state=0), "features")
    pipeline = Pipeline(stages=[VectorAssembler(inputCols=NUMBERS, outputCol="features"), last])
    grid = ParamGridBuilder().addGrid(last.estimator_params, [{"lr": 0.0}, {"lr": 0.03}]).build()
    evaluator = MulticlassClassificationEvaluator(labelCol="y", metricName="accuracy")
    search = CrossValidator(
        estimator=pipeline, estimatorParamMaps=grid, evaluator=evaluator, numFolds=2
    )
    fitted = search.fit(data)
    assert fitted.avgMetrics[0] < 0.7 < 0.9 < fitted.avgMetrics[1]

    fitted.save(str(tmp_path / "search"))
    loaded = CrossValidatorModel.load(str(tmp_path / "search"))
    assert isinstance(loaded.bestModel, PipelineModel)
    expected = fitted.bestModel.stages[-1].estimator_.predict(X)
    np.testing.assert_array_equal(transformed(loaded, data).prediction, expected)
    unfitted = loaded.getEstimator().getStages()[-1]
    assert (
        unfitted.getOrDefault("estimator").get_params()
        == last.getOrDefault("estimator").get_params()
    )


def test_the_default_network_with_several_labels_and_a_share_held_out(data):
    model = TorchRegressor(module_params={"n_members": 2}, max_epochs=60, random_state=0)
    fitted = stage(model, ["pair", "town"], ["price", "b"], validation=0.2).fit(data)
    assert fitted.estimator_.history_[-1]["val_r2"] > 0.9
    assert fitted.estimator_.feature_names_in_.tolist() == ["pair[0]", "pair[1]", "town"]
    result = transformed(fitted, data)
    assert "probability" not in result
    assert np.abs([row["price"] for row in result.prediction] - TABLE.price).mean() < 300


def test_totals_of_amounts_match_on_all_rows(spark, tmp_path):
    table = pd.DataFrame(
        {
            "a": X[:, 0],
            "day": pd.date_range("2020", periods=201, freq="4D"),
            "email": [f"person{i % 67}@example.com" for i in range(201)],
            "cost": np.exp(X[:, 0] / 2 + X[:, 1]),
            "w": TABLE["w"],
        }
    )
    model = TorchRegressor(loss="gamma", max_epochs=2, random_state=0)
    columns = {"features": ["a", "day", "email"], "labels": "cost", "weight_col": "w"}
    fitted = stage(model, **columns, num_workers=2).fit(spark.createDataFrame(table))
    rows = fitted.transform(spark.createDataFrame(table)).toPandas()
    assert rows["prediction"] @ rows["w"] == pytest.approx(table["cost"] @ table["w"], 1e-5)
    assert fitted.estimator_.module_.drifts[0].seasons.any()  # It has seen a sample of the rows.
    fitted.save(str(tmp_path / "model"))
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(b"person1" in path.read_bytes() for path in files)


def test_named_inputs_and_an_output_for_each_label(data):
    model = TorchClassifier(skestim.nn.MLP, max_epochs=20, random_state=0)
    fitted = stage(model, {"one": "pair", "two": ["c", "d"]}, ["name", "y"]).fit(data)
    result = transformed(fitted, data)
    for label in ("name", "y"):
        assert np.mean([row[label] for row in result.prediction] == TABLE[label]) > 0.95
        assert len(result.probability[0][label]) == 3


def test_array_labels_take_their_declared_shape(data):
    def module(n_features):
        return nn.Sequential(nn.Linear(n_features, 2), nn.Unflatten(1, (2, 1)))

    model = TorchRegressor(module, max_epochs=40, lr=0.1, random_state=0)
    fitted = stage(model, labels="pair", label_shapes=[[-1, 2, 1]]).fit(data)
    predictions = [row.prediction for row in fitted.transform(data).orderBy("id").collect()]
    np.testing.assert_allclose(predictions, X[:, :2, None], atol=0.1)


def test_sequences_with_a_tag_for_each_step(spark):
    tokens = sequences(100)
    rows = [(i, ids, ["odd" if id % 2 else "even" for id in ids]) for i, ids in enumerate(tokens)]
    data = spark.createDataFrame(rows, ["id", "token.ids", "tags"])
    fitted = stage(TorchClassifier(Tagger, max_epochs=20, lr=0.1), "token.ids", "tags").fit(data)
    assert all(row.prediction == row.tags for row in fitted.transform(data).collect())


def test_a_class_and_an_id_of_one_row_among_more_than_the_sample_holds(spark):
    spark.conf.set("spark.sql.execution.arrow.maxRecordsPerBatch", 10_000)
    data = spark.range(1_000_000).select(
        F.array(F.when(F.col("id") == 7, 500).otherwise(F.col("id") % 2)).alias("ids"),
        F.when(F.col("id") == 9, "rare").otherwise((F.col("id") % 2).cast("string")).alias("y"),
    )

    def module(schema, n_outputs):
        return nn.Sequential(nn.Embedding(schema.n_ids, n_outputs), nn.Flatten())

    model = TorchClassifier(module, max_epochs=1, batch_size=10_000, early_stopping=False)
    plain = stage(model, "ids").fit(data).estimator_
    spark.conf.set("spark.sql.execution.arrow.maxRecordsPerBatch", 40)
    assert plain.classes_.tolist() == ["0", "1", "rare"]
    assert (plain.module_[0].num_embeddings, plain.global_step_) == (501, 100)


def test_a_batch_that_does_not_divide_among_the_workers(data):
    fitted = stage(TorchClassifier(Net, batch_size=3, max_epochs=1)).fit(data.limit(60))
    assert fitted.estimator_.global_step_ == 20


def test_transform_checks_its_columns_on_the_driver(data):
    rows = data.withColumn("ids", F.array("y", "y"))
    model = TorchClassifier(skestim.nn.Recurrent, max_epochs=1)
    fitted = stage(model, "ids", ragged_cols=["ids"], probability_col="").fit(rows)
    longer = fitted.transform(data.withColumn("ids", F.array("y", "y", "y")))
    assert longer.columns == [*rows.columns, "prediction"]
    assert longer.first().prediction in (0, 10, 20)
    with pytest.raises(ValueError, match="'ids' holds strings, and held arrays of numbers"):
        fitted.transform(data.withColumn("ids", F.col("name")))
    with pytest.raises(ValueError, match="'prediction' already"):
        fitted.transform(rows.withColumn("Prediction", F.lit(1)))


@pytest.mark.parametrize("folder", sorted(ROOT.glob("tests/golden/v*")), ids=lambda path: path.name)
def test_a_model_that_a_release_saved_predicts_as_it_did(folder, spark):
    model = SparkModel.load(str(folder / "spark_model"))
    result = transformed(model, golden.spark_table(spark))
    expected = json.loads((folder / "expected.json").read_text())["spark"]
    np.testing.assert_allclose(
        np.concatenate([v.toArray() for v in result.probability]), expected, atol=1e-5
    )


@pytest.mark.parametrize(
    "folder", sorted(ROOT.glob("tests/golden/v*/every_class")), ids=lambda f: f.parent.name
)
def test_a_stage_that_a_release_saved_fits_and_predicts(folder, spark):
    table, model = golden.spark_table(spark), SparkModel.load(str(folder / "spark_regressor"))
    expected = json.loads((folder / "expected.json").read_text())["spark"]
    np.testing.assert_allclose(transformed(model, table).prediction, expected, atol=1e-4)
    again = SparkEstimator.load(str(folder / "spark_estimator")).fit(table)
    assert again.estimator_.global_step_ == model.estimator_.global_step_


def test_a_worker_with_no_rows(data):
    fitted = stage(TorchRegressor(Net, max_epochs=3), labels="price").fit(data.limit(1))
    assert fitted.estimator_.global_step_ == 3


def wide(n_features):
    return nn.Linear(n_features, 3)


def missing_labels(data):
    return data.withColumn("y", F.when(F.col("id") > 1, F.col("y")))


REFUSED = {
    "feature_cols names 'twon'.*'town'": ({"features": ["a", "twon"]}, None),
    "label_cols names 'z'": ({"labels": "z"}, None),
    "weight_col names 'v'": ({"weight_col": "v"}, None),
    "validation names 'hold'": ({"validation": "hold"}, None),
    "'name' in weight_col must hold numbers": ({"weight_col": "name"}, None),
    "validation must be": ({"validation": 1.5}, None),
    "'a' has negative weights": ({"features": "b", "weight_col": "a"}, None),
    "'pair' has 2 values per row.*which has 3": (
        {"labels": "pair", "label_shapes": [[-1, 3]]},
        None,
    ),
    "'pair' has size 2 per row.*size 3": ({"model": TorchRegressor(wide), "labels": "pair"}, None),
    "'y' is missing in 2 rows": ({}, missing_labels),
    "'a' in feature_cols has the type struct": (
        {},
        lambda data: data.withColumn("a", F.struct("b")),
    ),
    "no rows": ({}, lambda data: data.limit(0)),
    "runs 2 tasks": ({"num_workers": 3}, None),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refused_on_the_driver(message, data):
    arguments, change = REFUSED[message]
    with pytest.raises(ValueError, match=message) as caught:
        stage(**{"model": TorchClassifier(Net), **arguments}).fit(change(data) if change else data)
    assert not hasattr(caught.value, "__notes__")  # A worker's error has its traceback there.


def test_an_error_in_one_worker_is_raised_as_itself(data):
    broken = data.withColumn("a", F.when(F.col("id") != 100, F.col("a")))
    with pytest.raises(ValueError, match="NaN in column 'a'"):
        stage(TorchClassifier(Net)).fit(broken)

    def fail(run):
        if run.rank:
            raise KeyError("only here")

    with pytest.raises(KeyError, match="only here"):
        stage(TorchClassifier(Net, hooks=fail)).fit(data)


def test_a_killed_worker_ends_the_job_and_the_next_one_works(data):
    def die(run):
        if run.rank:
            os.kill(os.getpid(), signal.SIGKILL)

    start = time.monotonic()
    with pytest.raises(Exception, match="exited unexpectedly"):
        stage(TorchClassifier(Net, hooks=die)).fit(data)
    assert time.monotonic() - start < 60
    assert stage(TorchClassifier(Net, max_epochs=2)).fit(data).estimator_.global_step_ == 26
