"""Read what a module returns: a tensor, a distribution, or a container of these."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from typing import Any

from torch import Tensor
from torch.distributions import Distribution

from skestim import integrations
from skestim.inputs.batch import Batch

# Besides reshaping, people clamp probabilities, or add a little, to keep them off zero.
_KEEP_PROBABILITIES = (
    *("View", "Squeeze", "Unsqueeze", "Select", "Slice", "Permute"),
    *("Clamp", "ToCopy", "Clone"),
)


def by_name(output: Any) -> Mapping[str, Any] | None:
    """Return the entries of a dict, a named tuple or a dataclass."""
    if isinstance(output, Mapping):
        return output
    if is_dataclass(output):
        return {field.name: getattr(output, field.name) for field in fields(output)}
    return output._asdict() if hasattr(output, "_asdict") else None


def first_output(output: Any, loss_takes: Collection[str]) -> Tensor | Distribution:
    """Return the output that predictions are made from.

    A loss that takes all outputs lets the module return any dict. If it takes no target, the
    module may have returned the loss itself, which is passed over.
    """
    entries = by_name(output)
    if isinstance(output, tuple | list) and "target" in loss_takes:
        items = list(output)
    elif entries is None:
        items = list(output) if isinstance(output, tuple | list) else [output]
    elif "logits" in entries:
        items = [entries["logits"]]
    elif len(entries) == 1 or "outputs" in loss_takes:
        items = [entries[name] for name in sorted(entries, key=lambda name: name == "loss")]
    else:
        items = []
    if "target" not in loss_takes:
        items = [item for item in items if item is not None]
        items.sort(key=lambda item: isinstance(item, Tensor) and not item.ndim)
    if items and isinstance(items[0], Tensor | Distribution):
        return items[0]
    remedy = integrations.of(output).remedy_for_outputs(entries or {})
    raise ValueError(
        f"The module returned {type(output).__name__ if entries is None else list(entries)}. With "
        f"one head it must return a tensor, a tuple that starts with one, or a dict with "
        f'"logits". {remedy or "For several outputs use heads.Multi."}'
    )


def mean_of(distribution: Distribution) -> Tensor:
    """Return what a regressor predicts."""
    try:
        return distribution.mean
    except NotImplementedError:
        raise ValueError(
            f"The module returned a {type(distribution).__name__}, which has no mean to predict. "
            f"Return (prediction, distribution), with a loss that takes outputs."
        ) from None


def tensor_tree(output: Any) -> Any:
    """Keep the tensors of an output, in plain dicts and tuples."""
    if isinstance(output, Distribution):
        entries = {}
        for name in ("mean", "stddev", *output.arg_constraints):
            with suppress(NotImplementedError):
                entries[name] = getattr(output, name)
        return entries
    if (named := by_name(output)) is not None:
        return {key: tensor_tree(value) for key, value in named.items()}
    if isinstance(output, tuple | list):
        return tuple(map(tensor_tree, output))
    return output if isinstance(output, Tensor) else None


def with_row_axis(output: Tensor, batch: Batch) -> Tensor:
    """Restore the batch axis of a single row, which a bare ``squeeze()`` in a module removes."""
    return output[None] if batch.size == 1 and output.shape[:1] != (1,) else output


def loss_in(outputs: Any) -> Tensor | None:
    """Find the loss among what a module has returned, if there is one."""
    if isinstance(outputs, Mapping):
        return outputs.get("loss")
    if hasattr(outputs, "loss"):
        return outputs.loss  # type: ignore[no-any-return]
    items = outputs if isinstance(outputs, tuple | list) else [outputs]
    scalars = [item for item in items if isinstance(item, Tensor) and not item.ndim]
    return scalars[0] if len(scalars) == 1 else None


def returned_loss(outputs: Any) -> dict[str, Tensor]:
    """Be the loss that is named "module". Its parts are the other scalars that have names."""
    if (loss := loss_in(outputs)) is None:
        raise ValueError(
            'With loss="module", the module must return its loss: alone, as the one scalar of a '
            'tuple, or under the name "loss". It gets the labels if forward has an argument named '
            "labels, target, targets or y."
        )
    entries = (by_name(outputs) or {}).items()
    scalars = {name: x for name, x in entries if isinstance(x, Tensor) and not x.ndim}
    return {**{name: x for name, x in scalars.items() if name != "logits"}, "loss": loss}


def check_logits(output: Tensor, name: str) -> None:
    """Refuse an output whose last operation is a softmax or a sigmoid."""
    node = output.grad_fn
    while node is not None and (
        node.name().startswith(_KEEP_PROBABILITIES)
        or (node.name().startswith("AddBackward") and node.next_functions[-1][0] is None)
    ):
        node = node.next_functions[0][0]
    if node is not None and node.name().startswith(("Softmax", "Sigmoid")):
        last = node.name().partition("Backward")[0].lower()
        raise ValueError(
            f"{name.capitalize()} ends in a {last}. Remove it and return logits: the head turns "
            f"them into probabilities, and would do so twice."
        )
