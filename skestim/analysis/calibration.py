"""Measure a trained model's errors on held-out rows, and make intervals and sets of them."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from torch import Tensor

from skestim.analysis import novelty
from skestim.analysis.background import Summary, as_matrix
from skestim.analysis.conformal import Band, Rows, Scores, class_scores, class_sets
from skestim.heads import SingleHead
from skestim.inputs.arrays import evaluation_source, is_stream
from skestim.inputs.batch import Batch
from skestim.inputs.examples import Examples
from skestim.inputs.nested import Key, Tree, leaves, map_leaves
from skestim.inputs.parts import Dense
from skestim.inputs.source import Source
from skestim.model.inference import Inference, check_finite, over_source
from skestim.model.model import Model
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
        responses = {key: blocks(heads[key].point_estimate(outputs[key])) for key in keys}
        targets, given = batch.host_labels
        labels = {key: matrix(targets[key]) for key in keys if labelled}
        weights = {
            key: np.ones(values.shape) * (matrix(given[key]) if key in given else 1)
            for key, values in labels.items()
        }
        features = np.concatenate([np.empty((*shape, 0)), *tables], axis=-1, dtype=np.float32)
        return responses, features, labels, weights, batch.positions

    format = model.format(labelled=labelled, by_member=by_member)
    pieces = list(over_source(source, format, observed))
    if not pieces:
        raise ValueError("X has no rows.")
    *joined, positions = map_leaves(lambda *arrays: np.concatenate(arrays), *pieces)
    order = slice(None) if positions is None else np.argsort(positions)
    return Observed(*map_leaves(lambda values: values[order], tuple(joined)))


MAX_TARGETS = 100
_MAX_ROWS = 8000  # With this many scores, a coverage of 0.9 is right to within 0.007.
_FEW_ROWS = 2000  # With fewer held out, training rows help to show where the noise is.
# With more, the noise goes by the prediction alone, to save time.
_FEW_TARGETS, _FEW_FEATURES = 8, 2000


def can_be_scored(head: SingleHead) -> bool:
    """Tell whether an output is one class for each row, or not too many numbers."""
    return head.has_conformal_scores and head.label_size <= MAX_TARGETS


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
    reached : float
        How far those were beyond the dates that were trained on, as a share of their range.
    """

    bands: dict[Key, list[Band]]
    class_scores: dict[Key, Scores]
    reads_features: bool
    digest: str
    reached: float = 0.0

    @classmethod
    def measure(
        cls,
        model: Model,
        held_out: Examples,
        inputs: Tree,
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
            responses = seen.responses[key][:, 0]
            if head.picks_one_class and (weights := weights * (labels >= 0)).any():
                scores[key] = class_scores(responses, _classes(labels), weights[:, 0], groups)
            # A head of the user's may predict something other than its labels.
            elif responses.shape == labels.shape and weights.any(axis=0).all():
                bands[key] = _bands(head, key, seen, learnt, groups)
        reached = novelty.mean_distance(held_out, inputs) if bands else 0.0
        return cls(bands, scores, reads, digest.hexdigest(), reached)

    def moved(self, places: np.ndarray) -> Self:
        """Return the calibration for a model whose features have moved to these places."""
        bands = {key: [band.moved(places) for band in own] for key, own in self.bands.items()}
        return replace(self, bands=bands)

    def is_as_wide_as(self, other: Self) -> bool:
        """Tell whether no output's errors are smaller than they are in another calibration."""
        ours, theirs = (
            [*(band.scores for own in x.bands.values() for band in own), *x.class_scores.values()]
            for x in (self, other)
        )
        return all(a.typical >= b.typical for a, b in zip(ours, theirs, strict=False))

    def _doubt(
        self, model: Model, examples: Examples, size: int, inputs: Tree, summary: Summary | None
    ) -> novelty.Doubt:
        """Ask how new each row is. The targets of all outputs are side by side."""
        keys, n_targets = list(self.bands), sum(map(len, self.bands.values()))
        if not novelty.can_be_novel(examples, inputs):
            return novelty.Doubt(np.ones(1), np.zeros((1, n_targets)))
        ends = np.cumsum([part.row_size for part in leaves(examples.features)])

        def predict(table: np.ndarray) -> np.ndarray:
            pieces = iter(np.split(table, ends[:-1], axis=1))
            features = map_leaves(lambda part: _with_rows(part, next(pieces)), examples.features)
            responses = observe(model, evaluation_source(Examples(features), size), keys).responses
            return np.hstack([responses[key][:, 0] for key in keys])

        table = as_matrix(examples.features)
        return novelty.doubt_of(table, predict, n_targets, inputs, summary, self.reached)

    def intervals(
        self,
        model: Model,
        examples: Examples,
        batch_size: int,
        coverage: float,
        inputs: Tree,
        summary: Summary | None,
    ) -> dict[Key, np.ndarray]:
        """Return, by output, arrays shaped as its labels with a last axis of two ends."""
        keys, heads = list(self.bands), model.head.output_heads()
        source = evaluation_source(examples, batch_size)
        seen = observe(model, source, keys, with_features=self.reads_features)
        members = observe(model, source, keys, by_member=True) if model.n_members > 1 else seen
        factor, variance = self._doubt(model, examples, batch_size, inputs, summary)
        result, variances = {}, iter(variance.T)
        for key, bands in self.bands.items():
            spreads = members.responses[key].std(axis=1).T
            ends = [
                band.around(seen.table(key, i), spreads[i], coverage, factor, next(variances))
                for i, band in enumerate(bands)
            ]
            by_end = np.stack(ends, axis=-1).swapaxes(0, 1).reshape(2, -1, *heads[key].label_shape_)
            result[key] = np.sort(np.stack(list(map(heads[key].decode, by_end)), axis=-1), axis=-1)
        return result

    def sets(
        self, model: Model, source: Source, coverage: float, *, by_class: bool
    ) -> dict[Key, np.ndarray]:
        """Return, by output, booleans with a column for each class."""
        seen = observe(model, source, list(self.class_scores))
        return {
            key: class_sets(seen.responses[key][:, 0], scores, coverage, by_class=by_class)
            for key, scores in self.class_scores.items()
        }


def _with_rows(part: Dense, table: np.ndarray) -> Dense:
    values = table.reshape(len(table), *part.shape).astype(to_numpy(part.values[:1]).dtype)
    return replace(part, values=values, frame=None)


def _classes(labels: np.ndarray) -> np.ndarray:
    """Return each row's class. That of a soft label is drawn by its shares."""
    if labels.shape[1] == 1:
        return labels[:, 0].astype(np.int64)
    draws = np.random.default_rng(0).random((len(labels), 1))
    return np.asarray((labels.cumsum(axis=1)[:, :-1] <= draws).sum(axis=1))


def _is_by_member(examples: Examples) -> bool:
    return examples.row_numbers().ndim == 2


def _reads_features(examples: Examples, heads: dict[Key, SingleHead]) -> bool:
    parts = leaves(examples.features)
    return (
        examples.is_dense
        and 0 < sum(h.label_size for h in heads.values() if not h.picks_one_class) <= _FEW_TARGETS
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


def _bands(
    head: SingleHead, key: Key, held_out: Observed, trained: Observed | None, groups: np.ndarray
) -> list[Band]:
    """Fit a band to the residuals of each target."""

    def by_target(seen: Observed) -> list[Rows]:
        labels, predictions = seen.labels[key], seen.responses[key][:, 0]
        shape: Any = (len(labels), *head.label_shape_)
        residuals = head.residuals(labels.reshape(shape), predictions.reshape(shape))
        errors = np.abs(residuals).reshape(labels.shape)
        return [
            Rows(seen.table(key, target), errors[:, target], seen.weights[key][:, target])
            for target in range(labels.shape[1])
        ]

    labels = np.vstack([seen.labels[key] for seen in (held_out, trained) if seen is not None])
    lows, highs = labels.min(axis=0).tolist(), labels.max(axis=0).tolist()
    others = None if trained is None else by_target(trained)
    return [
        Band.fit(
            rows,
            groups,
            others[i] if others else None,
            is_nonnegative=head.keeps_sign and lows[i] >= 0,
            is_nonpositive=head.keeps_sign and lows[i] < 0 and highs[i] <= 0,
        )
        for i, rows in enumerate(by_target(held_out))
    ]
