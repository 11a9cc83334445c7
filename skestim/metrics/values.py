"""Read what a metric is given."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from skestim.checks import listing


class Coded(NamedTuple):
    """Labels of any type on a device: each code is a position in `labels`.

    With `are_columns`, `labels` also names the columns of the predicted probabilities.
    """

    codes: torch.Tensor
    labels: Sequence[Any]
    are_columns: bool = False

    def decode(self) -> np.ndarray:
        return np.asarray(np.asarray(self.labels)[self.codes.cpu().numpy()])


Values = torch.Tensor | Coded


def read(data: Any, name: str, device: torch.device) -> Values:
    """Return numbers as a tensor, and other labels as codes."""
    if isinstance(data, Coded):
        return data._replace(codes=data.codes.to(device))
    if not isinstance(data, torch.Tensor):
        array = np.asarray(data.toarray() if hasattr(data, "toarray") else data)
        if array.dtype == object:
            array = _without_objects(array, name)
        if array.dtype.kind not in "biuf":
            labels, codes = np.unique(array, return_inverse=True)
            return Coded(
                torch.as_tensor(codes.reshape(array.shape), device=device), labels.tolist()
            )
        exact = array.dtype in (np.float16, np.float32, np.bool_)
        wide = np.float64 if array.dtype.kind == "f" else np.int64
        data = torch.from_numpy(np.array(array, None if exact else wide, order="C"))
    tensor: torch.Tensor = data.detach().to(device)
    if tensor.ndim == 0:
        raise ValueError(f"{name} must have one entry per row, got a single value.")
    if tensor.is_floating_point() and not tensor.is_meta and not tensor.isfinite().all():
        raise ValueError(f"{name} contains NaN or infinity.")
    return tensor


def _without_objects(array: np.ndarray, name: str) -> np.ndarray:
    is_text = {isinstance(value, str) for value in array.flat}
    plain = np.array(array.tolist())
    if len(is_text) > 1 or plain.dtype == object:
        raise ValueError(f"{name} has missing values, or mixes text with other values.")
    return plain


def tensor_of(values: Values) -> torch.Tensor:
    """Return the numbers, or the codes."""
    return values.codes if isinstance(values, Coded) else values


def shape_of(values: Values) -> tuple[int, ...]:
    """Return the shape of the numbers or codes."""
    return tuple(tensor_of(values).shape)


def spread_over(weights: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """Broadcast weights to `shape`, by adding trailing axes."""
    return weights.reshape(weights.shape + (1,) * (len(shape) - weights.ndim)).expand(shape)


def flat_if_column(values: Values) -> Values:
    """Read shape ``(n, 1)`` as ``(n,)``."""
    if shape_of(values)[1:] != (1,):
        return values
    return values._replace(codes=values.codes[:, 0]) if isinstance(values, Coded) else values[:, 0]


def check_same_shape(y_true: Values, y_pred: Values) -> None:
    """Refuse shapes that would broadcast."""
    if shape_of(y_true) != shape_of(y_pred):
        raise ValueError(
            f"y_true has shape {shape_of(y_true)} and y_pred has shape {shape_of(y_pred)}. This "
            f"metric needs one prediction for each true value."
        )


def numbers(values: Values, name: str) -> torch.Tensor:
    """Return values as float64."""
    if not isinstance(values, Coded):
        return values.double()
    if any(isinstance(label, str) for label in values.labels):
        raise ValueError(f"{name} must hold numbers, got {listing(values.labels, limit=3)}.")
    labels = torch.tensor(values.labels, dtype=torch.float64, device=values.codes.device)
    return labels[values.codes]


def coded(values: Values, name: str) -> Coded:
    """Return class labels as codes."""
    if isinstance(values, Coded):
        return values
    labels, codes = values.unique(return_inverse=True)
    if labels.is_floating_point() and (labels != labels.round()).any():
        raise ValueError(f"{name} must hold class labels, but it holds continuous values.")
    return Coded(codes, labels.tolist())


def recoded(values: Coded, labels: Sequence[Any]) -> Coded:
    """Return the same values as positions in `labels`, followed by any others that occur."""
    if values.labels is labels:
        return values
    merged = list(dict.fromkeys([*labels, *values.labels]))
    if len({isinstance(label, str) for label in merged}) > 1:
        raise ValueError(f"The labels mix text and numbers: {listing(merged)}.")
    position = {label: index for index, label in enumerate(merged)}
    lookup = torch.tensor([position[label] for label in values.labels], device=values.codes.device)
    return Coded(lookup[values.codes], merged)


def coded_together(y_true: Values, y_pred: Values) -> tuple[torch.Tensor, Coded]:
    """Code both with one list of labels. Return `y_true`'s codes, and `y_pred` with that list."""
    true = coded(y_true, "y_true")
    return true.codes, recoded(coded(y_pred, "y_pred"), true.labels)


def as_tensors(
    y_true: Values, y_pred: Values, *, by_column: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return both in float64: labels as their values, or else as codes that they share.

    With `by_column`, `y_pred` has a column for each class, and labels become column numbers.
    """
    if isinstance(y_true, Coded):
        if by_column and y_true.are_columns:
            return y_true.codes.double(), numbers(y_pred, "y_pred")
        if not by_column and any(isinstance(label, str) for label in y_true.labels):
            true, pred = coded_together(y_true, y_pred)
            return true.double(), pred.codes.double()
    return numbers(y_true, "y_true"), numbers(y_pred, "y_pred")


def indicators(values: Values, name: str) -> torch.Tensor:
    """Return zeros and ones as booleans."""
    tensor = numbers(values, name)
    if ((tensor != 0) & (tensor != 1)).any():
        raise ValueError(f"{name} must hold zeros and ones.")
    return tensor.bool()


def positive_label(labels: Sequence[Any], pos_label: Any) -> Any:
    """Choose the positive one of two classes: by default 1, or else the greater."""
    if len(labels) > 2:
        raise ValueError(
            f"This metric is set up for two classes, and there are {len(labels)}. Give it an "
            f'average, as in metrics.get("f1", average="macro").'
        )
    if pos_label is None:
        return 1 if 1 in labels or set(labels) <= {0, -1} else max(labels)
    if len(labels) == 2 and pos_label not in labels:
        raise ValueError(f"pos_label={pos_label!r} is not one of the labels {listing(labels)}.")
    return pos_label
