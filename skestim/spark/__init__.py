"""Train on a Spark DataFrame, on the executors. This needs the extra ``spark``."""

from skestim.checks import import_extra

for _module in ("pyspark", "pyarrow"):
    import_extra(_module, "spark")

from skestim.spark.estimator import SparkEstimator  # noqa: E402
from skestim.spark.model import SparkModel  # noqa: E402

__all__ = ["SparkEstimator", "SparkModel"]
