"""Read the arguments that name metrics: `metrics`, `scoring` and `monitor`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from skestim.heads import Head
from skestim.inputs.nested import Key
from skestim.metrics import Metric
from skestim.metrics.base import first_method

Watched = dict[str, tuple[Key, Metric]]
"""Metrics by the name that they are reported under, each with the key of the output it scores."""


def watched(head: Head, *specs: Any) -> Watched:
    """Read `metrics` arguments: a metric, a list, or a dict by output or else by name."""
    result: Watched = {}
    heads = head.output_heads()
    for spec in specs:
        by_output = isinstance(spec, Mapping) and None not in heads
        for key, head_spec in (spec if by_output else dict.fromkeys(heads, spec)).items():
            if key not in heads:
                raise ValueError(
                    f"There are metrics for {key!r}, but the outputs are {list(heads)}."
                )
            for name, item in _named_items(head_spec):
                metric = heads[key].make_metric(item)
                first_method(metric.response_method, heads[key].response_methods, "this head")
                add_watched(result, {_prefixed(key, name or metric.name): (key, metric)})
    return result


def add_watched(result: Watched, more: Watched) -> Watched:
    """Add metrics, of which some may be there already."""
    for name, (key, metric) in more.items():
        if name in ("loss", "epoch", "global_step", "lr") or (
            name in result and repr(result[name][1]) != repr(metric)
        ):
            raise ValueError(
                f"The name {name!r} is taken. Give the metric another: metrics.get(..., name=...)."
            )
        result[name] = (key, metric)
    return result


def _named_items(spec: Any) -> list[tuple[str | None, Any]]:
    if isinstance(spec, Mapping):
        return list(spec.items())
    items = spec if isinstance(spec, list | tuple) else [] if spec is None else [spec]
    return [(None, item) for item in items]


def _prefixed(key: Key, name: str) -> str:
    return name if key is None else f"{key}_{name}"


def _by_head(head: Head, spec_of: Any) -> Any:
    specs = {key: spec_of(output) for key, output in head.output_heads().items()}
    return specs.get(None, specs)


def of_outputs(metrics: Watched) -> Watched:
    """Keep the metrics that need the module's outputs."""
    return {name: entry for name, entry in metrics.items() if not entry[1].is_of_loss}


def recorded_metrics(head: Head, metrics: Any) -> Watched:
    """Return the metrics that the user asked for, on the estimator and on its heads."""
    return watched(head, _by_head(head, lambda output: output.metrics), metrics)


def with_defaults(head: Head, metrics: Watched) -> Watched:
    """Add each head's default metric."""
    defaults = _by_head(head, lambda out: out.default_metric if out.predicts_labels_ else None)
    return {**watched(head, defaults), **metrics}


@dataclass(frozen=True)
class Goal:
    """One number for which greater is better: the mean score of some metrics, or minus the loss."""

    metrics: Watched

    @classmethod
    def of(cls, head: Head, scoring: Any, recorded: Watched) -> Self:
        """Read a `scoring` or `monitor` argument, which may name one of the `recorded` metrics."""
        if isinstance(scoring, list | tuple):
            raise ValueError("scoring and monitor take one metric. List the others in metrics.")
        if isinstance(scoring, str):
            scoring = scoring.removeprefix("val_")
            if scoring == "loss":
                return cls({})
            if scoring in recorded:
                return cls({scoring: recorded[scoring]})
        return cls(with_defaults(head, {}) if scoring is None else watched(head, scoring))

    def score(self, results: Mapping[str, Any]) -> float:
        if not self.metrics:
            return -float(results["loss"])
        scores = []
        for name, (_, metric) in self.metrics.items():
            if not isinstance(results[name], float):
                raise ValueError(f"{name} is not a single number, so it cannot be a score.")
            scores.append(results[name] if metric.greater_is_better else -results[name])
        return float(np.mean(scores))
