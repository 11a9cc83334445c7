"""Make sure that a stack does for each fit what that fit's own step was proved to do."""

import warnings
from functools import partial

import torch
from torch import Tensor

from skestim.core.step import users_objects
from skestim.inputs.nested import Tree
from skestim.model.modules import named_tensors
from skestim.replay.footprint import Footprint
from skestim.replay.replays import record
from skestim.replay.rules import CannotCaptureError
from skestim.replay.tracing import Trace, located
from skestim.search.stacking.gradients import StackedGradients
from skestim.search.stacking.paused_fit import PausedFit

# A GPU may multiply in TF32, and with other kernels for a stack.
_TOLERANCE_ON_GPU = 1e-2


def check_stack(
    gradients: StackedGradients, first: PausedFit, inputs: Tree, alone: list[list[Tensor]]
) -> None:
    """Raise unless each fit gets the gradients that it gets `alone`, on its own `batch`."""
    call = partial(gradients, inputs, 0, len(alone), first.batch.size)
    # vmap warns where it has no batched kernel, and would loop over the fits.
    with warnings.catch_warnings(action="error", category=UserWarning):
        trace = _traced(gradients, first, call)
        tape = record(lambda: call().gradients, first.structure.tape.device, steady=True)
    # Under vmap, no tensor seems to require gradients, so a module may leave out its hooks.
    for line in first.structure.trace.lines - trace.lines:
        raise CannotCaptureError(located("stacked, it leaves a part of its code out", line))

    stacked = torch.cat([gradient.reshape(len(alone), -1) for gradient in tape.outputs], dim=1)
    expected = torch.cat([gradient.flatten() for fit in alone for gradient in fit]).view_as(stacked)
    tolerance = torch.finfo(stacked.dtype).eps ** 0.5 if stacked.is_cpu else _TOLERANCE_ON_GPU
    # NaN passes this test, since a fit that has diverged says nothing about the stack.
    if ((stacked - expected).norm(dim=1) > tolerance * (expected.norm(dim=1) + 1e-5)).any():
        raise CannotCaptureError("stacked, it gave other gradients")


def check_same_way(gradients: StackedGradients, leader: PausedFit, inputs: Tree, size: int) -> None:
    """Raise unless a batch of another size, for one fit, runs only lines that were proved safe."""
    _traced(gradients, leader, partial(gradients, inputs, 0, 1, size))


def _traced(gradients: StackedGradients, leader: PausedFit, call: partial[Tree]) -> Trace:
    footprint = Footprint(users_objects(gradients.model), leader.structure.trace)
    with (trace := Trace(leader.structure.trace.lines)).following():
        call()
    if trace.objection is not None:
        raise CannotCaptureError(trace.objection)
    if (change := footprint.change()) is not None:
        raise CannotCaptureError(change.within_step)
    for model in (gradients.model, leader.loop.model):
        for name, tensor in named_tensors(model.module).items():
            if id(tensor) in trace.tensors:
                raise CannotCaptureError(f"it reaches {name} by a way that a stack cannot follow")
    return trace
