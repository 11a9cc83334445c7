"""Find metrics by name."""

import inspect
import re
import sys
from typing import Any

from sklearn.metrics import get_scorer, get_scorer_names

from skestim.checks import listing, nearest
from skestim.metrics import all_rows, labels, probabilities, regression
from skestim.metrics.adapters import SklearnScorer, TorchMetric
from skestim.metrics.base import Metric

_METRICS: dict[str, type[Metric]] = {
    "accuracy": labels.Accuracy,
    "balanced_accuracy": labels.BalancedAccuracy,
    "precision": labels.Precision,
    "recall": labels.Recall,
    "f1": labels.F1,
    "confusion_matrix": labels.ConfusionMatrix,
    "top_k_accuracy": probabilities.TopKAccuracy,
    "binary_accuracy": probabilities.BinaryAccuracy,
    "log_loss": probabilities.LogLoss,
    "brier": probabilities.Brier,
    "perplexity": probabilities.Perplexity,
    "roc_auc": all_rows.RocAuc,
    "average_precision": all_rows.AveragePrecision,
    "mse": regression.MSE,
    "rmse": regression.RMSE,
    "mae": regression.MAE,
    "mape": regression.MAPE,
    "rmsle": regression.RMSLE,
    "r2": regression.R2,
    "pinball": regression.Pinball,
    "poisson_deviance": regression.PoissonDeviance,
    "gamma_deviance": regression.GammaDeviance,
    "tweedie_deviance": regression.TweedieDeviance,
    "d2_tweedie": regression.D2Tweedie,
}


def names() -> list[str]:
    """Return the names of skestim's own metrics."""
    return sorted(_METRICS)


def get(
    metric: Any, /, *, name: str | None = None, keep_on_cpu: bool = False, **options: Any
) -> Metric:
    """Return a new metric, with no rows in it.

    Parameters
    ----------
    metric : str, Metric, scikit-learn scorer or torchmetrics object
        One of `names`, or one of scikit-learn's scoring names, such as ``"f1_macro"`` or
        ``"neg_log_loss"``.
    name : str, optional
        The key of its results, to tell two metrics of one kind apart.
    keep_on_cpu : bool, default=False
        Keep the state on the CPU, and not on the device of the predictions.
    **options
        Options of skestim's own metrics, such as ``average`` or ``k``.

    Returns
    -------
    Metric

    Examples
    --------
    >>> from skestim import metrics
    >>> metrics.get("f1", average="macro").update([0, 1, 1], [0, 1, 0]).compute()
    0.666...
    """
    result = _by_name(metric, options) if isinstance(metric, str) else _from_object(metric, options)
    result.name = name or result.name
    if keep_on_cpu:
        result.keep_on_cpu = True
    return result


def _by_name(name: str, options: dict[str, Any]) -> Metric:
    kind, _, average = name.rpartition("_")
    if kind in ("precision", "recall", "f1") and name in get_scorer_names():
        # The built-in metrics keep counts, where scikit-learn's scorers would keep every row.
        options = {"average": average, **options}
    else:
        kind = name
    if kind in _METRICS:
        known = list(inspect.signature(_METRICS[kind]).parameters)
        if unknown := [option for option in options if option not in known]:
            raise TypeError(
                f"{name} has no option {listing(unknown)}. It has {listing(known) or 'none'}."
            )
        metric = _METRICS[kind](**options)
        metric.name = name
        return metric
    if name not in get_scorer_names():
        known = [*_METRICS, *get_scorer_names()]
        raise ValueError(f"Unknown metric {name!r}. The nearest are {nearest(name, set(known))}.")
    _refuse_options(options, name)
    return SklearnScorer(name, get_scorer(name))


def _from_object(metric: Any, options: dict[str, Any]) -> Metric:
    _refuse_options(options, metric)
    if isinstance(metric, Metric):
        return metric.fresh()
    torchmetrics = sys.modules.get("torchmetrics")
    if torchmetrics is not None and isinstance(metric, torchmetrics.Metric):
        name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(metric).__name__).lower()
        return TorchMetric(name, metric)
    if scorer := re.match(r"make_scorer\((\w+)?", repr(metric)):
        return SklearnScorer(scorer[1] or "score", metric)
    raise TypeError(
        f"{metric!r} is not a metric. Give a name, a scikit-learn scorer or a torchmetrics "
        f"object, or wrap a function of (y_true, y_pred) with skestim.metrics.custom."
    )


def _refuse_options(options: dict[str, Any], metric: Any) -> None:
    if options:
        raise TypeError(f"{metric!r} takes no options here, got {listing(options)}.")
