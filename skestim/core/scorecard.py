"""Add up the loss and the metrics of one pass over data."""

import math
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import groupby
from typing import Any
from weakref import WeakValueDictionary

import torch
from sklearn.exceptions import UndefinedMetricWarning
from torch import Tensor

from skestim.core.replicas import Replicas
from skestim.heads import Head
from skestim.heads.goals import Watched, of_outputs
from skestim.inputs.batch import HostLabels
from skestim.inputs.nested import Key
from skestim.metrics.all_rows import OfAllRows
from skestim.metrics.base import Metric, UndefinedMetricError, add_state, first_method, state_of

# An update of a metric has a fixed cost, so each is given many batches.
_BUFFERED_VALUES = 1 << 20
# By id, the metrics that have drawn a warning. Each fit has its own, and keeps them for all epochs.
_WARNED_OF = WeakValueDictionary[int, Metric]()


class Scorecard:
    """The running totals of the losses and the metrics, kept on the host.

    A metric that has no value for these rows is NaN, with a warning, so that a fit can go on. If
    the scorecard is `strict`, that is an error.
    """

    def __init__(
        self, head: Head, metrics: Watched, *, strict: bool = False, warns: bool = True
    ) -> None:
        self._warns = warns
        self.head, self._given, self._strict = head, metrics, strict
        self._undefined: dict[str, str] = {}  # The reason, by the metric's name.
        metrics = of_outputs(metrics)
        self.metrics = {name: (key, metric.fresh()) for name, (key, metric) in metrics.items()}
        self.parts: dict[str, list[float]] = {}  # As `sums`, for the named parts of the loss.
        # By output: the total loss, and the total weight or number of its rows.
        self.sums: dict[Key, list[float]] = {key: [0.0, 0.0] for key in head.output_heads()}
        self._buffers: dict[Key, list[tuple[Tensor, Tensor, Tensor | None]]] = {
            key: [] for key, _ in metrics.values()
        }
        self._buffered = 0
        self._has_rows = False

    @property
    def scored_outputs(self) -> list[Key]:
        """The outputs that `add_outputs` takes, in its order."""
        return list(self._buffers)

    def add_loss(self, key: Key, total: float, weight: float) -> None:
        self.sums[key][0] += total
        self.sums[key][1] += weight

    def add_parts(self, parts: Iterable[tuple[str, list[float]]]) -> None:
        for name, (total, weight) in parts:
            before = self.parts.get(name, [0.0, 0.0])
            self.parts[name] = [before[0] + total, before[1] + weight]

    def set_sums(self, names: list[str], sums: list[Tensor]) -> None:
        """Take the totals of a `Step`, and then its parts of these names, in place of others."""
        self.sums = dict(zip(self.sums, sums[0].tolist(), strict=True))
        self.parts = {name: pair.tolist() for name, pair in zip(names, sums[1:], strict=True)}

    def add_outputs(self, host_labels: HostLabels, outputs: list[Tensor]) -> None:
        labels, weights = host_labels
        for (key, buffer), output in zip(self._buffers.items(), outputs, strict=True):
            weight = weights[key].to(output.device) if key in weights else None
            buffer.append((output, labels[key].to(output.device), weight))
            self._buffered += output.numel()

    def flush(self, at_least: int = _BUFFERED_VALUES) -> None:
        """Hand the buffered batches to the metrics, if there are enough of them."""
        if self._buffered < at_least:
            return
        for key, buffer in self._buffers.items():
            head = self.head.output_heads()[key]
            for _, batches in groupby(buffer, key=_layout):
                outputs, targets, weights = zip(*batches, strict=True)
                joined = torch.cat(outputs), torch.cat(targets), _joined_weights(weights)
                arguments = {}
                for name, (output, metric) in self.metrics.items():
                    if output != key:
                        continue
                    method = first_method(
                        metric.response_method, head.response_methods, "this head"
                    )
                    if method not in arguments:
                        arguments[method] = head.metric_arguments(*joined, method)
                    with self._noting_undefined(name):
                        metric.update(*arguments[method])
            buffer.clear()
        self._buffered, self._has_rows = 0, True

    def pooled(self, replicas: Replicas) -> "Scorecard":
        """Return a scorecard that covers the rows of all processes."""
        if replicas.size == 1:
            return self
        self.flush(at_least=1)
        states = {name: state_of(metric) for name, (_, metric) in self.metrics.items()}
        merged = Scorecard(self.head, self._given, strict=self._strict, warns=self._warns)
        own = self.sums, self.parts, states, self._undefined
        for sums, parts, metric_states, undefined in replicas.gather(own):
            merged.add_parts(parts.items())
            merged._undefined |= undefined
            for key, (total, weight) in sums.items():
                merged.add_loss(key, total, weight)
            for name, state in metric_states.items():
                if state is not None:
                    add_state(merged.metrics[name][1], state)
                    merged._has_rows = True
        return merged

    def losses(self) -> dict[str, float]:
        """Return the mean loss, each output's if there are several, and what follows from these."""
        means = {key: total / (weight or 1) for key, (total, weight) in self.sums.items()}
        loss = sum(self.head.loss_weight_of(key) * mean for key, mean in means.items())
        results = {"loss": loss}
        if not self.head.has_joint_loss:
            results |= {f"{key}_loss": mean for key, mean in means.items() if key is not None}
        for name, (total, weight) in self.parts.items():
            if name in (*results, *self._given, "epoch", "global_step", "lr"):
                raise ValueError(
                    f"The loss has a part {name!r}, and that name is taken in history_."
                )
            results[name] = total / (weight or 1)
        of_loss = {name: x for name, x in self._given.items() if name not in self.metrics}
        return results | {
            name: metric.of_loss(means[key]) for name, (key, metric) in of_loss.items()
        }

    def metric_values(self) -> dict[str, Any]:
        self.flush(at_least=1)
        if not self._has_rows and not self._undefined:
            return {}
        if self._strict:
            return {name: metric.compute() for name, (_, metric) in self.metrics.items()}
        return {name: self._value_or_nan(name) for name in self.metrics}

    def _value_or_nan(self, name: str) -> Any:
        value, (_, given), (_, metric) = math.nan, self._given[name], self.metrics[name]
        if name not in self._undefined:
            # scikit-learn would warn in every epoch, and not by the name that the user knows.
            quiet = warnings.catch_warnings(action="ignore", category=UndefinedMetricWarning)
            with (
                quiet if isinstance(metric, OfAllRows) else nullcontext(),
                self._noting_undefined(name),
            ):
                value = metric.compute()
        is_missing = isinstance(value, float) and math.isnan(value)
        if is_missing and self._warns and id(given) not in _WARNED_OF:
            _WARNED_OF[id(given)] = given
            reason = self._undefined.get(name, "Its rows may lack a class.")
            warnings.warn(
                f"The metric {name!r} has no value in some epochs, where history_ has NaN for it. "
                f"{reason}",
                UndefinedMetricWarning,
                stacklevel=2,
            )
        return value

    @contextmanager
    def _noting_undefined(self, name: str) -> Iterator[None]:
        try:
            yield
        except UndefinedMetricError as error:
            if self._strict:
                raise
            self._undefined[name] = str(error)


def _layout(tensors: tuple[Tensor | None, ...]) -> list[Any]:
    return [None if x is None else (x.shape[1:], x.dtype, x.device) for x in tensors]


def _joined_weights(weights: tuple[Any, ...]) -> Tensor | None:
    return None if weights[0] is None else torch.cat(weights)
