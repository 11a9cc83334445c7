"""Several outputs, each with its own head."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from torch import Tensor

from skestim.checks import check_number, is_same
from skestim.heads.base import DataSample, Head
from skestim.heads.single import SingleHead
from skestim.inputs.labels import given_by_output, shapes_by_label
from skestim.inputs.nested import Key, Tree, child_name, children, describe
from skestim.inputs.parts import Dense, Part
from skestim.inputs.reading import read_part


class Multi(Head):
    """Several outputs, matched with their labels by name.

    The module returns a dict, and the labels are a dict, an `Inputs` or a frame with a column
    for each output. Results are dicts, and metrics are named like ``"price_mae"``. The score is
    the mean of the outputs' scores. With a list of heads, all of these go by position, as tuples.

    Parameters
    ----------
    heads : dict or list of Head
    loss_weights : dict or list of float, optional
        The share of each output in the loss. Those not named count once.

    Examples
    --------
    >>> from skestim import heads
    >>> head = heads.Multi(
    ...     {"kind": heads.Classification(), "price": heads.Regression(loss="huber")},
    ...     loss_weights={"price": 0.5},
    ... )
    """

    def __init__(
        self, heads: Mapping[str, Head] | Sequence[Head], *, loss_weights: Any = None
    ) -> None:
        self.heads = heads
        self.loss_weights = loss_weights

    @property
    def estimator_type(self) -> str | None:
        kinds = {head.estimator_type for head in self.output_heads().values()}
        return kinds.pop() if len(kinds) == 1 else None

    @property
    def n_outputs_(self) -> Tree:
        return self.join_outputs(
            {key: head.n_outputs_ for key, head in self.output_heads().items()}
        )

    def output_heads(self) -> dict[Key, SingleHead]:
        return _by_key(self.heads)

    def join_outputs(self, by_output: dict[Key, Any]) -> Tree:
        if isinstance(self.heads, Mapping):
            return by_output
        return tuple(by_output.get(key) for key in self.output_heads())

    def loss_weight_of(self, key: Key) -> float:
        return float(self.loss_weights_[key])

    @property
    def has_joint_loss(self) -> bool:
        first, *others = self.output_heads().values()
        takes_all = "output" not in first.prepared_loss.takes
        return takes_all and all(is_same(head.loss, first.loss) for head in others)

    def fit_labels(self, sample: DataSample, previous: Head | None) -> Self:
        heads = self.output_heads()
        if not heads or not all(isinstance(head, SingleHead) for head in heads.values()):
            raise TypeError(f"Multi takes heads of one output each, got {self.heads!r}.")
        before = dict.fromkeys(heads) if previous is None else previous.output_heads()
        if before.keys() != heads.keys():
            raise ValueError(
                f"The model was trained with the outputs {list(before)}. Fit it afresh."
            )
        labels = self._parts_by_output(sample.examples.labels)
        weights = given_by_output(sample.examples.weights, list(heads))
        shapes = shapes_by_label(sample.label_shapes, list(heads))

        fitted = {}
        for key, head in heads.items():
            examples = replace(sample.examples, labels=labels[key], weights=weights.get(key))
            fitted[key] = head.fit_labels(
                DataSample(examples, sample.complete, shapes.get(key)), before[key], key
            )
        result = copy.copy(self)
        result.heads = self.join_outputs(fitted)
        result.loss_weights_ = self._checked_loss_weights()
        first, *others = fitted.values()
        for head in others if first.loss_ is not None and result.has_joint_loss else ():
            head.loss_, head.prepared_loss = first.loss_, first.prepared_loss
        return result

    def _checked_loss_weights(self) -> dict[Key, float]:
        given = _by_key({} if self.loss_weights is None else self.loss_weights)
        if unknown := [key for key in given if key not in self.output_heads()]:
            raise ValueError(
                f"loss_weights has entries for {unknown}, but the outputs are "
                f"{list(self.output_heads())}."
            )
        return {
            key: check_number("A loss weight", given.get(key, 1)) for key in self.output_heads()
        }

    def _parts_by_output(self, labels: Tree) -> dict[Key, Part]:
        if isinstance(labels, Dense) and labels.frame is not None:
            columns = labels.frame.items()
            labels = {name: read_part(c, child_name(labels.name, name)) for name, c in columns}
        if children(labels).keys() != self.output_heads().keys():
            raise ValueError(
                f"y is {describe(labels)}, but the outputs are {list(self.output_heads())}."
            )
        return {key: children(labels)[key] for key in self.output_heads()}

    def labels_by_output(self, labels: Tree) -> dict[Key, Part]:
        parts = self._parts_by_output(labels)
        return {k: head.labels_by_output(parts[k])[None] for k, head in self.output_heads().items()}

    def covering(self, labels: Tree) -> Self:
        parts, result = self._parts_by_output(labels), copy.copy(self)
        result.heads = self.join_outputs(
            {k: h.covering(parts[k]) for k, h in self.output_heads().items()}
        )
        return result

    def pick_outputs(self, output: Any) -> dict[Key, Tensor]:
        heads = self.output_heads()
        return {
            key: heads[key]._tensor_of(value) for key, value in self.split_outputs(output).items()
        }

    def split_outputs(self, output: Any) -> dict[Key, Any]:
        if hasattr(output, "_asdict") and isinstance(self.heads, Mapping):
            output = output._asdict()
        by_key = _by_key(output) if isinstance(output, Mapping | tuple | list) else {}
        if any(key not in by_key for key in self.output_heads()):
            kind = "a dict with the keys" if isinstance(self.heads, Mapping) else "a tuple of parts"
            raise ValueError(
                f"The module must return {kind} {list(self.output_heads())}, but it returned "
                f"{list(by_key) or 'a single ' + type(output).__name__}."
            )
        return {key: by_key[key] for key in self.output_heads()}


def _by_key(items: Any) -> dict[Key, Any]:
    return dict(items.items() if isinstance(items, Mapping) else enumerate(items))
