"""Sort fits by their structure: fits of one structure run the same kernels on other values."""

import zlib
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from skestim.core.loop import Loop
from skestim.inputs.batch import Batch
from skestim.inputs.nested import leaves, map_leaves
from skestim.replay.footprint import Footprint
from skestim.replay.rules import CannotCaptureError
from skestim.replay.tape import Tape
from skestim.replay.tracing import Trace
from skestim.search.stacking.updates import update_rules
from skestim.tensors import to_numpy

# A step sees these arguments of a head only through what the head has made of them.
_HEAD_INPUTS = {"class_weight", "classes", "heads", "loss", "metrics"}
_HEAD_TOOLS = {"device_constants", "prepared_loss"}  # These are stacked, or in the footprint.


@dataclass(frozen=True, eq=False)
class Structure:
    """What has been found out about one fit's step, and so holds for all of its `structure_key`.

    Attributes
    ----------
    trace : Trace
        Of the call that has proved the step safe.
    tape : Tape
    written : set
        The names of those of a fit's tensors that its forward pass changes.
    trained : list of str
        The names of the parameters that get gradients.
    n_steps : int
        How many steps each fit makes alone. It must be the same, as Adam's count is shared.
    """

    trace: Trace
    tape: Tape
    written: set[Any]
    trained: list[str]
    n_steps: int

    @classmethod
    def of(
        cls, loop: Loop, tape: Tape, batch: Batch, tensors: dict[Any, Tensor], trace: Trace
    ) -> "Structure":
        """Read the `tape` of a dry run of `batch`. Raise if a stack could not do the same."""
        blocks = {name: tape.place(tensor).block for name, tensor in tensors.items()}
        inputs = [tape.place(tensor).block for tensor in leaves(batch.tensors)]
        # A kernel may have written the values that were there already, as a clamp may.
        changed = tape.written | (tape.targets() & tape.outside.keys())
        written = {name for name, block in blocks.items() if block in changed}
        if changed.difference(blocks.values(), inputs):
            raise CannotCaptureError("it changes a tensor that is neither a parameter nor a buffer")
        if not written.isdisjoint(loop.optimizer.states):
            raise CannotCaptureError("its forward pass changes its parameters")
        if len(set(blocks.values())) < len(blocks):
            raise CannotCaptureError("some of its weights share memory")
        gradients = zip(loop.optimizer.states, tape.outputs[-1], strict=True)
        trained = [name for name, gradient in gradients if gradient is not None]
        return cls(trace, tape, written, trained, loop.progress.step + 1)


def structure_key(
    loop: Loop, batch: Batch, tensors: dict[Any, Tensor], state: Footprint
) -> Hashable:
    """Describe all that a fit's step depends on, but for the values of `batch` and `tensors`."""
    stacked, head = set(tensors.values()), loop.model.head
    storages = [tensor.untyped_storage().data_ptr() for tensor in (*state.tensors, *stacked)]
    description = repr(
        [
            state.outline,
            [_checksum(tensor) for tensor in state.tensors if tensor not in stacked],
            len(set(storages)),
            map_leaves(lambda x: (x.shape, x.dtype, x.device), (tensors, batch.tensors)),
            [_settings(part) for part in (head, *head.output_heads().values())],
            loop.model.call.padding,
            list(loop.optimizer.states),
            loop.config.replays_on(loop.model.device),
        ]
    )
    # Code is compared by value: a worker gets a script's classes anew with each fit.
    return description, tuple(state.code), tuple(update_rules(loop.optimizer).items())


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(to_numpy(tensor.to_dense()).tobytes())


def _settings(head: Any) -> list[Any]:
    """Describe a head. What reaches a step as a `constant` tensor is stacked, and may differ."""
    constants = {name for name, *_ in getattr(head, "device_constants", ())}
    return [type(head).__qualname__] + [
        (name, np.shape(value) if name in constants or isinstance(value, np.ndarray) else value)
        for name, value in sorted(vars(head).items())
        if name not in _HEAD_INPUTS | _HEAD_TOOLS and not name.startswith("_")
    ]
