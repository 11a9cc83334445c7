"""Measure a trained model's errors on held-out rows, and make intervals and sets of them."""

import hashlib
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from skestim.analysis.conformal import Band, Rows, Scores, class_scores, class_sets
from skestim.heads import Classification, Quantile
from skestim.heads.regression import Numeric
from skestim.inputs.batch import Batch
from skestim.inputs.examples import Examples
from skestim.inputs.nested import Key, leaves, map_leaves
from skestim.inputs.source import Source
from skestim.inputs.sources import evaluation_source, is_stream
from skestim.model.inference import INFERENCE_REMEDY, Inference, check_finite
from skestim.model.model import Model
from skestim.runtime.devices import device_advice
from skestim.tensors import to_numpy


class Observed(NamedTuple):
    """Arrays with a first axis of rows. The dicts are by output.

    Attributes
    ----------
    responses : dict
        Predicted numbers or probabilities, of shape (rows, members or 1, values).
    features : ndarray
        The inputs that are tables, side by side, if they were asked for.
    labels, weights : dict
        Matrices with a column for each target. Classes are numbered.
    """

    responses: dict[Key, np.ndarray]
    features: np.ndarray
    labels: dict[Key, np.ndarray]
    weights: dict[Key, np.ndarray]

    def table(self, key: Key, target: int) -> np.ndarray:
        """Return one target's prediction, and then the features."""
        return np.column_stack([self.responses[key][:, 0, target], self.features])


@torch.no_grad()
def observe(
    model: Model,
    source: Source,
    keys: list[Key],
    *,
    labelled: bool = False,
    by_member: bool = False,
    with_features: bool = False,
) -> Observed:
    """Run the model for these outputs. With `by_member`, every array has an axis of members."""
    inference, heads = Inference(model), model.head.output_heads()
    n_blocks = model.n_members if by_member else 1

    def observed(batch: Batch) -> tuple[Any, ...]:
        n_rows = batch.size // n_blocks
        shape = (n_rows, n_blocks) if by_member else (n_rows,)

        def blocks(values: np.ndarray) -> np.ndarray:
            return values.reshape(n_blocks, n_rows, -1).swapaxes(0, 1)

        def matrix(values: Tensor) -> np.ndarray:
            return blocks(to_numpy(values)).reshape(*shape, -1).copy()

        # These come first, since a module may write into its input.
        tables = [matrix(x) for x in leaves(batch.features) if with_features and x.ndim == 2]
        outputs = inference.outputs(batch, "forward_members" if by_member else "forward")
        check_finite(outputs, heads)
        responses = {key: blocks(_response(heads[key], outputs[key])) for key in keys}
        targets, given = batch.host_labels
        labels = {key: matrix(targets[key]) for key in keys if labelled}
        weights = {
            key: np.ones(values.shape) * (matrix(given[key]) if key in given else 1)
            for key, values in labels.items()
        }
        features = np.concatenate([np.empty((*shape, 0)), *tables], axis=-1, dtype=np.float32)
        return responses, features, labels, weights, batch.positions

    feed = source.open(model.format(labelled=labelled, by_member=by_member), training=False)
    with closing(source), closing(feed.batches(0)) as batches, device_advice(INFERENCE_REMEDY):
        pieces = [observed(batch.gathered()) for batch in batches if batch.size]
    if not pieces:
        raise ValueError("X has no rows.")
    *joined, positions = map_leaves(lambda *arrays: np.concatenate(arrays), *pieces)
    order = slice(None) if positions is None else np.argsort(positions)
    return Observed(*map_leaves(lambda values: values[order], tuple(joined)))


def _response(head: Any, output: Tensor) -> np.ndarray:
    method = "predict_proba" if isinstance(head, Classification) else "predict"
    values = to_numpy(head.response(output, method))
    if not isinstance(head, Quantile):
        return values
    # The median, or what comes nearest to it.
    shares = [np.interp(0.5, head.levels_, unit) for unit in np.eye(len(head.levels_))]
    return np.asarray(values.reshape(len(values), -1, len(shares)) @ shares)


MAX_TARGETS = 100
_MAX_ROWS = 8000  # With this many scores, a coverage of 0.9 is right to within 0.007.
_FEW_ROWS = 2000  # With fewer held out, training rows help to show where the noise is.
# With more, the noise goes by the prediction alone, to save time.
_FEW_TARGETS, _FEW_FEATURES = 8, 2000


def can_be_scored(head: Any) -> bool:
    """Tell whether an output is one class for each row, or not too many numbers."""
    if isinstance(head, Classification):
        return head.predicts_labels_ and not head.label_shape_
    is_numeric = isinstance(head, Numeric) and head.predicts_labels_ and not head.is_ragged
    return is_numeric and head.label_size <= MAX_TARGETS


@dataclass(frozen=True, eq=False)
class Calibration:
    """All that is kept of the held-out rows.

    Attributes
    ----------
    bands : dict
        By output, a `Band` for each of its targets.
    class_scores : dict of Scores
        By output.
    reads_features : bool
        Whether the bands go by the features too, and not only by the prediction.
    digest : str
        Tells whether another fit has held out the same rows.
    """

    bands: dict[Key, list[Band]]
    class_scores: dict[Key, Scores]
    reads_features: bool
    digest: str

    @classmethod
    def measure(
        cls,
        model: Model,
        held_out: Examples,
        batch_size: int,
        trained: Examples | None = None,
    ) -> Self | None:
        """Score the rows, if any can be. `trained` are some that the model has learnt from."""
        heads = {
            key: head for key, head in model.head.output_heads().items() if can_be_scored(head)
        }
        if not heads:
            return None
        model = model if held_out.labels is None else model.covering(held_out.labels)
        reads = _reads_features(held_out, heads)
        seen, rows = _predicted(model, held_out, list(heads), batch_size, reads, _MAX_ROWS)
        learnt = None
        if reads and trained is not None and len(rows) < _FEW_ROWS and not _is_by_member(trained):
            learnt, _ = _predicted(model, trained, list(heads), batch_size, reads, _FEW_ROWS)

        groups = rows if held_out.groups is None else held_out.groups[rows]
        bands, scores, digest = {}, {}, hashlib.sha256(rows.astype(np.int64).tobytes())
        for key, head in heads.items():
            labels, weights = seen.labels[key], seen.weights[key]
            digest.update(labels.tobytes())
            if isinstance(head, Numeric) and weights.any(axis=0).all():
                bands[key] = [
                    Band.fit(
                        _rows(seen, key, target), groups, learnt and _rows(learnt, key, target)
                    )
                    for target in range(labels.shape[1])
                ]
            elif isinstance(head, Classification) and (weights := weights * (labels >= 0)).any():
                probabilities = seen.responses[key][:, 0]
                scores[key] = class_scores(probabilities, labels[:, 0], weights[:, 0], groups)
        return cls(bands, scores, reads, digest.hexdigest())

    def intervals(self, model: Model, source: Source, coverage: float) -> dict[Key, np.ndarray]:
        """Return, by output, arrays shaped as its labels with a last axis of two ends."""
        keys, heads = list(self.bands), model.head.output_heads()
        seen = observe(model, source, keys, with_features=self.reads_features)
        members = observe(model, source, keys, by_member=True) if model.n_members > 1 else seen
        result = {}
        for key, bands in self.bands.items():
            spreads = members.responses[key].std(axis=1).T
            ends = [
                band.around(seen.table(key, target), spreads[target], coverage)
                for target, band in enumerate(bands)
            ]
            result[key] = np.stack(ends, axis=1).reshape(-1, *heads[key].label_shape_, 2)
        return result

    def sets(self, model: Model, source: Source, coverage: float) -> dict[Key, np.ndarray]:
        """Return, by output, booleans with a column for each class."""
        seen = observe(model, source, list(self.class_scores))
        return {
            key: class_sets(seen.responses[key][:, 0], scores, coverage)
            for key, scores in self.class_scores.items()
        }


def _is_by_member(examples: Examples) -> bool:
    return examples.row_numbers().ndim == 2


def _reads_features(examples: Examples, heads: dict[Key, Any]) -> bool:
    parts = leaves(examples.features)
    return (
        examples.is_dense
        and 0 < sum(h.label_size for h in heads.values() if isinstance(h, Numeric)) <= _FEW_TARGETS
        and sum(part.row_size for part in parts if len(part.shape) == 1) <= _FEW_FEATURES
    )


def _predicted(
    model: Model, examples: Examples, keys: list[Key], batch_size: int, reads: bool, limit: int
) -> tuple[Observed, np.ndarray]:
    """Predict up to `limit` rows. Where members have rows of their own, each predicts those."""
    given, by_member = np.atleast_2d(np.sort(examples.row_numbers())), _is_by_member(examples)
    chosen = np.random.default_rng(0).permutation(given.shape[1])[: -(-limit // len(given))]
    given = given[:, np.sort(chosen)]
    rows, first = np.unique(given, return_index=True)
    if not is_stream(examples):
        examples = examples.subset(given if by_member else rows)
    source = evaluation_source(examples, batch_size)
    seen = observe(model, source, keys, labelled=True, by_member=by_member, with_features=reads)
    if by_member:
        members, places = np.divmod(first, given.shape[1])
        seen = Observed(*map_leaves(lambda values: values[places, members], tuple(seen)))
        seen = seen._replace(responses={key: x[:, None] for key, x in seen.responses.items()})
    return seen, np.arange(len(seen.features)) if is_stream(examples) else rows


def _rows(seen: Observed, key: Key, target: int) -> Rows:
    return Rows(seen.table(key, target), seen.labels[key][:, target], seen.weights[key][:, target])
