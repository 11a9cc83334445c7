"""One labelled pass through the module, and its losses."""

import copy
from collections.abc import MutableMapping
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from skestim.heads.base import Head
from skestim.heads.losses import PARTS, check_per_row, without_parts
from skestim.heads.outputs import loss_in, returned_loss, with_row_axis
from skestim.heads.regression import Regression
from skestim.heads.single import SingleHead
from skestim.inputs.batch import Batch
from skestim.inputs.nested import Key, Tree, children, map_leaves
from skestim.integrations.protocols import Traits


class Network(Protocol):
    """A module with its head: what a loss needs to know of a model."""

    @property
    def module(self) -> nn.Module: ...

    @property
    def head(self) -> Head: ...

    @property
    def schema(self) -> Tree: ...

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def traits(self) -> Traits: ...

    @property
    def n_members(self) -> int: ...


class Forward:
    """What the module has returned for a batch.

    As a rule, each head brings its tensor and its labels into shape for its loss. A loss that
    needs more than that tensor (all outputs, a distribution, or no labels) is called from here.

    Attributes
    ----------
    returned : any
    outputs : dict of tensors
        Each head's tensor.
    parts : dict
        By output, the named parts that its loss has returned so far.
    """

    def __init__(self, model: Network, batch: Batch, returned: Any) -> None:
        self._model, self._batch, self.returned = model, batch, returned
        self.outputs = model.head.pick_outputs(returned)
        if batch.size == 1:
            self.outputs = {key: with_row_axis(x, batch) for key, x in self.outputs.items()}
        self._heads, self._as_given = model.head.output_heads(), dict[Key, Tensor]()
        self.parts: dict[Key, dict[str, Any]] = {}
        for key, head in self._heads.items():
            if head.adds_weights or key in batch.weights:
                head.prepared_loss.ask_for_rows(len(getattr(head, "classes_", ())))
        self._whole = {} if self._has_plain_losses() else self._whole_losses()

    def losses(self, key: Key, weights: Tensor | None = None) -> Tensor:
        """Return an output's loss: for each row or value, or else their mean over the batch."""
        head, given = self._with_arguments(key), self._batch.weights.get(key)
        output, labels, losses = self.outputs[key], self._batch.labels[key], self._whole.get(key)
        if losses is None and not head.prepared_loss.is_scalar:
            output = output if weights is None else head._masked(output, weights)
            losses = head._losses(output, labels)
            # The first call has shown that it is a scalar, and was made with padding unmarked.
            if not losses.ndim and (given is not None or head.adds_weights):
                losses = None
            elif losses.ndim == 1 and head.is_ragged and given is not None:
                losses = self._of_sequences(key, given)
        if losses is None or not losses.ndim:
            head._check_unweighted(given)
        if losses is None:
            losses = head._scalar_loss(output, labels, given)
        if losses.ndim:
            return losses
        is_total = head.prepared_loss.reduction == "sum"
        return head._spread(losses / self._batch.size if is_total else losses, labels, given)

    def _of_sequences(self, key: Key, weights: Tensor) -> Tensor:
        """Call a loss of whole sequences, as ranking has, on each one without its padding."""
        head, output, labels = self._heads[key], self.outputs[key], self._batch.labels[key]
        if head.prepared_loss.takes != ["output", "target"] or getattr(head, "class_axis_", 0) == 1:
            raise ValueError(
                "The labels differ in length, and the loss has one value for a row, from which "
                "their padding cannot be left out. Return a loss for each step, or use heads.Raw."
            )
        steps = torch.arange(1, weights.shape[1] + 1, device=weights.device)
        lengths = ((weights != 0) * steps).amax(dim=1).clamp(min=1).tolist()
        rows = zip(output.split(1), labels.split(1), lengths, strict=True)
        return torch.cat([head._losses(x[:, :n], y[:, :n]) for x, y, n in rows])

    def scored(self) -> dict[Key, Tensor]:
        """Return what metrics take of each output. A module may have returned only its loss."""
        return {
            key: self._heads[key]._scored(output.detach(), self._batch.labels[key])
            for key, output in self.outputs.items()
            if output.ndim
        }

    def part_sums(self) -> dict[str, Tensor]:
        """Return the total and the weight of each named part of the losses."""
        sums = {}
        for key, parts in self.parts.items():
            like = self.outputs[key].new_ones((), dtype=torch.float32) if parts else None
            for name, value in parts.items():
                prefix = "" if key is None or self._model.head.has_joint_loss else f"{key}_"
                weights = self._batch.weights.get(key)
                sums[prefix + name] = _part_sums(name, value, like, weights, self._batch.size)
        return sums

    def mean_loss(self, key: Key) -> Tensor:
        """Return the mean of `losses`, in fewer kernels where that can be done."""
        if key in self._whole:
            return self._whole[key].mean()
        head = self._with_arguments(key)
        return head._mean_loss(self.outputs[key], self._batch.labels[key])

    def of_rows(self, start: int, end: int) -> "Forward":
        """Return the same pass for some of the batch's rows."""
        trees = map_leaves(lambda x: x[start:end], (self._batch.tensors, self.returned))
        return Forward(self._model, Batch(end - start, *trees[0]), trees[1])

    def _has_plain_losses(self) -> bool:
        """Tell whether each head's tensor, with its labels, is enough to call its loss."""
        head, heads = self._model.head, self._heads.values()
        if not head.is_supervised or head.is_raw or not all(map(self._takes_own_output, heads)):
            return False
        parts = () if type(self.returned) is Tensor else head.split_outputs(self.returned).values()
        return not any(isinstance(part, Distribution) for part in parts)

    def _takes_own_output(self, head: SingleHead) -> bool:
        takes = head.prepared_loss.takes
        is_lone = isinstance(self.returned, Tensor)
        return "output" in takes or (is_lone and takes == ["outputs", "target"])

    def _with_arguments(self, key: Key) -> SingleHead:
        head = self._heads[key]
        if not head.prepared_loss.is_users_own:
            return head
        more = {"features": self._batch.features, "module": self._model.module}
        more[PARTS] = self.parts.setdefault(key, {})
        if not isinstance(self.returned, Tensor):
            more["outputs"] = self.returned
        return head._with_loss_arguments(more)

    def _whole_losses(self) -> dict[Key, Tensor]:
        """Return the losses that are not left to the heads."""
        result, head = dict[Key, Tensor](), self._model.head
        targets = head.targets_of(self._batch, self._model.dtype)
        if not head.is_supervised:
            return {None: self._unlabelled_losses(targets)}
        if head.is_raw:
            return {None: self._by_row(self._call_loss(None, self.returned, targets))}
        parts = head.split_outputs(self.returned)
        self._as_given = children(targets)
        targets = {key: _like(x, self.outputs[key]) for key, x in self._as_given.items()}
        if head.has_joint_loss:
            if head.loss_weights is not None:
                raise ValueError("loss_weights would be ignored: one loss covers all outputs.")
            joint = self._of_all_outputs(next(iter(self._heads)), head.join_outputs(targets))
            return dict.fromkeys(self._heads, joint / len(self._heads))
        for key, single in self._heads.items():
            losses = None
            if not self._takes_own_output(single):
                losses = self._of_all_outputs(key, targets[key])
            elif isinstance(parts[key], Distribution):
                losses = self._of_distribution(key, parts[key], targets[key])
            if losses is not None:
                result[key] = losses
        return result

    def _call_loss(self, key: Key, output: Any, target: Any) -> Tensor:
        values = {"output": output, "outputs": self.returned, "target": target}
        values |= {"features": self._batch.features, "module": self._model.module}
        values[PARTS] = self.parts.setdefault(key, {})
        like = self.outputs[key]
        like = like if like.is_floating_point() else like.new_empty(0, dtype=self._model.dtype)
        head = self._model.head
        as_given = (
            head.join_outputs(self._as_given) if head.has_joint_loss else self._as_given.get(key)
        )
        return self._heads[key].prepared_loss.call(values, like, as_given)

    def _of_all_outputs(self, key: Key, target: Any) -> Tensor:
        """Call a loss that does not take ``output``."""
        losses = self._call_loss(key, None, target)
        check_per_row(losses, self.outputs[key], self._batch.labels[key])
        return losses

    def _of_distribution(self, key: Key, output: Distribution, target: Tensor) -> Tensor | None:
        """Return the negative log-likelihood, or a function's loss. Other losses take the mean."""
        head, mean, labels = self._heads[key], self.outputs[key], self._batch.labels[key]
        if head.prepared_loss.is_users_own:
            losses = self._call_loss(key, output, target)
        elif (
            isinstance(head, Regression) and head.loss is None and not head._overrides("row_losses")
        ):
            losses = -output.log_prob(head._like_output(head._scaled(labels, mean), mean))
        else:
            return None
        check_per_row(losses, mean, labels)
        return losses.reshape(labels.shape) if losses.numel() == labels.numel() else losses

    def _by_row(self, losses: Tensor) -> Tensor:
        """Return the mean of each row's losses or, if they do not go by row, that of all."""
        if losses.shape[:1] != (self._batch.size,):
            return losses.mean()
        return losses.reshape(len(losses), -1).mean(dim=1)

    def _unlabelled_losses(self, target: Any) -> Tensor:
        head, loss = self._heads[None], self._heads[None].prepared_loss
        if head.loss is None and loss_in(self.returned) is not None:
            returned: Tensor = without_parts(
                returned_loss(self.returned), self.parts.setdefault(None, {})
            )
            return returned
        takes_first = loss.name is not None or "output" in loss.takes
        output = head.split_outputs(self.returned)[None] if takes_first else None
        if head.loss is None and isinstance(output, Distribution):
            losses = -output.log_prob(target)
        elif loss.name is not None:
            losses = head.row_losses(head._tensor_of(output), target)
        else:
            is_torchs = loss.torch_name is not None and isinstance(output, Tensor)
            losses = self._call_loss(None, output, _like(target, output) if is_torchs else target)
        if not losses.ndim or len(losses) == self._batch.size:
            return losses
        # A contrastive loss has a row for each view.
        if loss.adds_up:
            loss.is_scalar = True
            return loss.reduced(losses)
        return losses.mean()


def _part_sums(name: str, value: Any, like: Any, weights: Tensor | None, n_rows: int) -> Tensor:
    if not isinstance(value, Tensor | int | float | np.number):
        raise TypeError(
            f"The loss has a part {name!r} that is a {type(value).__name__}, and no number."
        )
    value = value.detach().to(like) if isinstance(value, Tensor) else like * value
    if weights is not None and value.shape[: weights.ndim] == weights.shape:
        by_unit = value.reshape(*weights.shape, -1).mean(dim=-1)
        return torch.stack([(by_unit * weights).sum(), weights.sum()]).to(like)
    return torch.stack([value.mean(), like]) * n_rows


def _like(target: Any, output: Any) -> Any:
    """Give numbers the shape of an output with as many, so that nothing is broadcast."""
    if not isinstance(target, Tensor) or not target.is_floating_point():
        return target
    sizes = [[size for size in x.shape if size > 1] for x in (target, output)]
    is_flat = min(map(len, sizes)) <= 2 and target.numel() == output.numel()
    return target.reshape(output.shape) if is_flat or sizes[0] == sizes[1] else target


def in_float32(returned: Any) -> Any:
    """Widen the 16-bit tensors among what a module has returned under autocast."""
    if isinstance(returned, Tensor):
        return returned.float() if returned.dtype in (torch.float16, torch.bfloat16) else returned
    if isinstance(returned, tuple | list):
        return getattr(type(returned), "_make", type(returned))(map(in_float32, returned))
    if isinstance(returned, MutableMapping):
        returned = copy.copy(returned)
        for name in list(returned):
            returned[name] = in_float32(returned[name])
    return returned
