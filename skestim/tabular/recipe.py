"""How `TabularNet` is trained: its batches, its length, and where it starts from."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from skestim.heads import SingleHead
from skestim.inputs.nested import children, leaves, map_leaves
from skestim.layers import in_name_order, side_by_side
from skestim.recipe import Recipe, TrainingData
from skestim.tabular.shrinkage import Sample

_MAX_ROWS, _MAX_VALUES = 50_000, 1 << 22
_MAX_TARGETS = 16
_FEW_EPOCHS = 6
_HANDFUL, _RARE_SHARE = 4, 0.02
# Rows too few to validate on are learnt by heart, so this share of a probability is spread evenly.
_TINY, _SMOOTHING = 32, 0.4


@dataclass(frozen=True, kw_only=True)
class TabularRecipe(Recipe):
    """Batch size and epochs follow the data: more rows get larger batches and fewer epochs.

    Parameters
    ----------
    rows_to_trust : int
        A member with this many validation rows goes half by its own score, half by all members'.
    max_rows_seen : int, optional
        A fit has no more epochs than it takes to see this many rows, or else six.
    """

    rows_to_trust: int = 0
    max_rows_seen: int | None = None

    def batch_size(self, n_rows: int) -> int:
        # Batches of equal size: at this learning rate, a last one of a few rows would do harm.
        target = min(3.2 * math.sqrt(n_rows), self.max_batch_size)
        return math.ceil(n_rows / max(round(n_rows / target), 1))

    def n_epochs(self, n_rows: int, steps_per_epoch: int) -> int:
        epochs = math.ceil(self.epochs / math.pow(max(n_rows, 30), 1 / 6))
        if self.max_rows_seen is None:
            return epochs
        return min(epochs, max(round(self.max_rows_seen / max(n_rows, 1)), _FEW_EPOCHS))

    def member_scores(self, scores: list[float], n_rows: float) -> list[float]:
        mean = sum(scores) / len(scores)
        if not math.isfinite(mean):
            return scores
        share = self.rows_to_trust / (self.rows_to_trust + n_rows)
        return [score + share * (mean - score) for score in scores]

    def initialize(self, module: nn.Module, data: TrainingData) -> None:
        if not _is_network(module):
            return
        network: Any = module
        rng = np.random.default_rng(int(torch.randint(2**31, (), device="cpu")))
        used = np.flatnonzero(data.weights)
        rows = np.sort(rng.permutation(used)[: min(_MAX_ROWS, _rows_at_a_time(data))])
        trains = [np.isin(rows, kept) for kept in data.member_rows]
        weights = np.broadcast_to(trains, (network.n_members, len(rows))) * data.weights[rows]
        if not weights.any(axis=1).all():
            return
        heads, targets = data.head.output_heads(), children(data.targets(used))
        for key, head in heads.items():
            head.limit_growth(targets[key])
        places = np.searchsorted(used, rows)
        outputs = [(targets[key][places].reshape(len(rows), -1), h) for key, h in heads.items()]

        numbers = np.hstack([_standardised(y, head) for y, head in outputs])
        if numbers.shape[1] > _MAX_TARGETS:
            numbers = numbers @ rng.normal(size=(numbers.shape[1], _MAX_TARGETS))
        baseline = np.hstack([[head.baseline(y, row) for row in weights] for y, head in outputs])
        tables = [x.reshape(len(rows), -1) for x in in_name_order(data.features(rows))]
        features = np.hstack(tables, dtype=np.float32)
        network.start_from(Sample(features, numbers, weights), baseline, rng)

        (y, head), *others = outputs
        if head.has_class_logits and _are_classes(y, head) and not others:
            floors = _floors(y[:, 0], data.weights[rows], baseline.shape[1])
            if len(data.member_rows) == 1 and len(used) < _TINY:
                floors += _SMOOTHING / (1 - _SMOOTHING) / len(floors)
            if floors.any():
                network.set_floors(floors)

    def adapt(self, module: nn.Module, data: TrainingData) -> None:
        if not _is_network(module):
            return
        network: Any = module
        rows, step = np.flatnonzero(data.weights), _rows_at_a_time(data)
        chunks = (data.features(rows[start : start + step]) for start in range(0, len(rows), step))
        network.adapt_to(side_by_side((map_leaves(torch.tensor, x),), {}) for x in chunks)


def _is_network(module: nn.Module) -> bool:
    """Tell whether a module is a `TabularNet`. Another may borrow the recipe for its settings."""
    return hasattr(module, "start_from")


def _rows_at_a_time(data: TrainingData) -> int:
    row_size = sum(x.size for x in leaves(data.features(np.zeros(1, np.int64))))
    return max(_MAX_VALUES // max(row_size, 1), 1)


def _are_classes(labels: np.ndarray, head: SingleHead) -> bool:
    return head.has_one_class_per_row and labels.shape[1] == 1  # Soft labels have more columns.


def _floors(classes: np.ndarray, weights: np.ndarray, n_classes: int) -> np.ndarray:
    """Return the least probability of each class.

    A network learns a handful of rows by heart, and most members have none of them to validate on.
    So it would rule their class out everywhere else.
    """
    counts = np.bincount(classes[classes >= 0], minlength=n_classes)
    shares = np.bincount(classes[classes >= 0], weights[classes >= 0], n_classes) / weights.sum()
    is_rare = (counts > 0) & (counts <= _HANDFUL) & (counts < _RARE_SHARE * len(classes))
    return np.asarray(is_rare * shares / np.maximum(counts, 1))


def _standardised(labels: np.ndarray, head: SingleHead) -> np.ndarray:
    """Return one output's targets with a total variance of 1, and classes as indicators."""
    if head.has_long_tail:  # A few large amounts must not decide which columns matter.
        labels = np.log1p(labels / np.where(labels.any(axis=0), labels.mean(axis=0), 1))
    if _are_classes(labels, head):
        classes, counts = np.unique(labels, return_counts=True)
        labels = labels == classes[np.argsort(-counts)[: 1 if len(classes) == 2 else 64]]
    values = np.nan_to_num(labels.astype(np.float64))
    values = values / max(np.abs(values).max(), 1e-300)
    return np.asarray((values - values.mean(axis=0)) / (np.sqrt(values.var(axis=0).sum()) or 1))
