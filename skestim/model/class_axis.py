"""Learn on which axis a module returns the classes, where there is a label for each step."""

from contextlib import suppress

import torch
from torch import Tensor

from skestim.heads import Classification
from skestim.inputs.batch import Batch
from skestim.inputs.nested import Key, leaves, map_leaves
from skestim.model.probe import Probe


@torch.no_grad()
def learn_class_axes(probe: Probe) -> None:
    """Set ``class_axis_`` in the heads of a new model."""
    for key, head in probe.model.head._outputs().items():
        if not isinstance(head, Classification) or not head.per_step_ or probe.is_built_in:
            continue
        try:
            batch = max(probe.batches, key=lambda batch: batch.labels[key].shape[1])
            output = probe(batch)[key]
        except Exception:  # The first step meets the same fault, and reports it.
            return
        axes = head._class_axes(output, batch.labels[key])
        axis = _unchanged_axis(probe, batch, key, output) if len(axes) > 1 else (*axes, -1)[0]
        if axis is None and head._loss.torch_name is not None:
            raise ValueError(
                f"{head._output_name.capitalize()} has shape {tuple(output.shape)}, so the classes "
                f"could be on axis 1, as {head._loss.torch_name} takes them, or on the last axis. "
                f"Leave loss unset and return them on the last axis, if need be with "
                f"movedim(1, -1)."
            )
        head.class_axis_ = axis or -1


def _unchanged_axis(probe: Probe, batch: Batch, key: Key, output: Tensor) -> int | None:
    """Give the module a step more or less. Of two axes, that of the classes keeps its size."""
    size = output.shape[1]
    for axis in range(1, max(x.ndim for x in leaves(batch.features))):
        for new_size in (size + 1, size - 1):
            with suppress(Exception):  # This axis has channels, or the module takes one size only.
                shape = probe(_resized(batch, axis, size, new_size))[key].shape
                if (shape[1] == size) != (shape[-1] == size):
                    return 1 if shape[1] == size else -1
    return None


def _resized(batch: Batch, axis: int, size: int, new_size: int) -> Batch:
    def resize(x: Tensor) -> Tensor:
        if x.shape[axis : axis + 1] != (size,):
            return x
        return torch.cat([x, x], axis).narrow(axis, 0, new_size).contiguous()

    lengths = map_leaves(lambda n: torch.where(n == size, new_size, n), batch.lengths)
    return batch._replace(features=map_leaves(resize, batch.features), lengths=lengths)
