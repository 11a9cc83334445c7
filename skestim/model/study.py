"""Show the default network its training rows, before it trains on them."""

import numpy as np
import torch
from scipy.special import softmax

from skestim.heads.base import Survey
from skestim.heads.classification import Classification
from skestim.heads.log_link import LogLink
from skestim.heads.single import SingleHead
from skestim.inputs.examples import Examples
from skestim.inputs.nested import leaves
from skestim.inputs.parts import Dense
from skestim.model.model import Model
from skestim.nn.evidence import Sample
from skestim.nn.layers import in_name_order, side_by_side
from skestim.nn.tabular import TabularNet
from skestim.tensors import to_numpy

_MAX_ROWS, _MAX_VALUES = 50_000, 1 << 22
_MAX_TARGETS = 16
_HANDFUL, _RARE_SHARE = 4, 0.02


def _network(model: Model, survey: Survey) -> TabularNet | None:
    """Return the module if it is the default network, and all its rows are at hand."""
    module, parts = model.module, leaves((survey.examples.features, survey.examples.labels))
    is_at_hand = survey.complete and all(part is None or isinstance(part, Dense) for part in parts)
    return (
        module if isinstance(module, TabularNet) and not module._is_plain and is_at_hand else None
    )


def _weights(examples: Examples) -> np.ndarray:
    weights = examples.row_weights()
    return np.ones(len(examples)) if weights is None else weights


def forget_floors(model: Model, survey: Survey) -> None:
    """Drop the least probabilities, which stand only for the rows of a fit from scratch."""
    if (module := _network(model, survey)) is not None and hasattr(module, "floors"):
        module.get_buffer("floors").zero_()


def widen_trend(model: Model, survey: Survey) -> None:
    """Show more rows to a module that has been trained before."""
    if (module := _network(model, survey)) is None or module.trend is None:
        return
    parts, rows = in_name_order(survey.examples.features), np.flatnonzero(_weights(survey.examples))
    if sum(part.row_size for part in parts) == len(module.trend.low):  # The plan refuses others.
        step = max(_MAX_VALUES // len(module.trend.low), 1)
        for chunk in (rows[start : start + step] for start in range(0, len(rows), step)):
            module.trend.widen(side_by_side(tuple(part.take(chunk) for part in parts), {}))


def study(model: Model, survey: Survey) -> None:
    """Let a new module choose where to start from. This draws from torch's generator."""
    module, examples = _network(model, survey), survey.examples
    if module is None or examples.labels is None:
        return
    labels, parts = leaves(model.head._encode(examples.labels)), in_name_order(examples.features)
    rng = np.random.default_rng(int(torch.randint(2**31, (), device="cpu")))
    weights = _weights(examples)
    n_rows = min(_MAX_ROWS, _MAX_VALUES // sum(part.row_size for part in parts))
    rows = np.sort(rng.permutation(np.flatnonzero(weights))[:n_rows])
    by_member = np.atleast_2d(examples.row_numbers())
    trains = np.broadcast_to(
        [np.isin(rows, kept) for kept in by_member], (model.n_members, len(rows))
    )
    if not labels or not trains.any(axis=1).all():
        return

    def taken(part: Dense) -> np.ndarray:
        return to_numpy(part.take(rows)).reshape(len(rows), -1)

    heads = model.head._outputs().values()
    for part, head in zip(labels, heads, strict=True):
        if isinstance(head, LogLink):
            head._learn_largest(part.values[weights > 0])
    outputs = list(zip(map(taken, labels), heads, strict=True))
    targets = np.hstack([_as_numbers(y, head) for y, head in outputs])
    if targets.shape[1] > _MAX_TARGETS:
        targets = targets @ rng.normal(size=(targets.shape[1], _MAX_TARGETS))
    features, weights = np.hstack(list(map(taken, parts)), dtype=np.float32), trains * weights[rows]
    baseline = np.hstack([_baseline(y, head, weights) for y, head in outputs])
    module._study(Sample(features, targets, weights), baseline, rng)
    (y, head), *others = outputs
    if isinstance(head, Classification) and not others and y.shape[1] == 1:
        floors = _floors(y[:, 0], baseline)
        if floors.any():
            module._set_floors(floors)


def _floors(classes: np.ndarray, baseline: np.ndarray) -> np.ndarray:
    """Return the least probability of each class.

    A network learns a handful of rows by heart, and most members have none of them to validate on.
    So it would rule their class out everywhere else.
    """
    counts = np.bincount(classes[classes >= 0], minlength=baseline.shape[1])
    is_rare = (counts > 0) & (counts <= _HANDFUL) & (counts < _RARE_SHARE * len(classes))
    return np.asarray(is_rare * softmax(baseline, axis=1).mean(axis=0) / np.maximum(counts, 1))


def _baseline(labels: np.ndarray, head: SingleHead, weights: np.ndarray) -> np.ndarray:
    """Return, by member, the outputs that give the shares of the classes, or the mean."""
    if isinstance(head, LogLink) and head.scale_ is None:
        means = weights @ labels / weights.sum(axis=1, keepdims=True)
        return np.log(np.where(means > 0, means, 1))
    if not isinstance(head, Classification) or labels.shape[1] > 1:
        return np.zeros((len(weights), head.n_outputs_))
    classes, n_classes = labels[:, 0].clip(min=0), head.n_outputs_
    totals = np.array([np.bincount(classes, row, n_classes) for row in weights])
    totals *= 1 if head.class_weight_ is None else head.class_weight_
    shares = totals / (totals.sum(axis=1, keepdims=True) + 1e-300)
    # A class with no row yet may come in the next call of `partial_fit`, and must be learnable.
    logits = np.log(np.where(shares > 0, np.maximum(shares, 1e-5), 0.5 / n_classes))
    return np.asarray(logits - logits.mean(axis=1, keepdims=True))


def _as_numbers(labels: np.ndarray, head: SingleHead) -> np.ndarray:
    """Return one output's targets with a total variance of 1, and classes as indicators."""
    if isinstance(head, LogLink) and head.power > 1:
        # A few large amounts must not decide which columns matter.
        labels = np.log1p(labels / np.where(labels.any(axis=0), labels.mean(axis=0), 1))
    if isinstance(head, Classification) and labels.shape[1] == 1:
        classes, counts = np.unique(labels, return_counts=True)
        labels = labels == classes[np.argsort(-counts)[: 1 if len(classes) == 2 else 64]]
    values = np.nan_to_num(labels.astype(np.float64))
    values = values / max(np.abs(values).max(), 1e-300)
    return np.asarray((values - values.mean(axis=0)) / (np.sqrt(values.var(axis=0).sum()) or 1))
