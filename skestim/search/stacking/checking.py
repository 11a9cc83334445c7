"""Make sure that a stack does for each fit what that fit's own step was proved to do."""

import warnings
from functools import partial

import torch

from skestim.inputs.nested import Tree
from skestim.model.modules import named_tensors
from skestim.replay.footprint import Footprint
from skestim.replay.replays import record
from skestim.replay.rules import CannotCaptureError
from skestim.replay.tracing import Trace, located
from skestim.search.stacking.gradients import StackedGradients
from skestim.search.stacking.paused_fit import PausedFit
from skestim.training.step import users_objects

# A GPU may multiply in TF32, and with other kernels for a stack.
_TOLERANCE_ON_GPU = 1e-2


def check_stack(gradients: StackedGradients, fits: list[PausedFit], inputs: Tree) -> None:
    """Raise unless each fit gets the gradients that it got alone, on its first batch `inputs`."""
    leader = fits[0]
    call = partial(gradients, inputs, 0, len(fits), leader.first_batch.size)
    # vmap warns where it has no batched kernel, and would loop over the fits.
    with warnings.catch_warnings(action="error", category=UserWarning):
        trace = _traced(gradients, leader, call)
        device = leader.tape.device
        results = record(lambda: tuple(call()), device, steady=True).outputs
    # Under vmap, no tensor seems to require gradients, so a module may leave out its hooks.
    for line in leader.proof.trace.lines - trace.lines:
        raise CannotCaptureError(located("stacked, it leaves a part of its code out", line))

    stacked = torch.cat([g.reshape(len(fits), -1) for g in results[-1]], dim=1)
    flat = [g.flatten() for fit in fits for g in fit.first_gradients if g is not None]
    alone = torch.cat(flat).view_as(stacked)
    tolerance = torch.finfo(alone.dtype).eps ** 0.5 if alone.is_cpu else _TOLERANCE_ON_GPU
    # NaN passes this test, since a fit that has diverged says nothing about the stack.
    if ((stacked - alone).norm(dim=1) > tolerance * (alone.norm(dim=1) + 1e-5)).any():
        raise CannotCaptureError("stacked, it gave other gradients")


def check_same_way(gradients: StackedGradients, leader: PausedFit, inputs: Tree, size: int) -> None:
    """Raise unless a batch of another size, for one fit, runs only lines that were proved safe."""
    _traced(gradients, leader, partial(gradients, inputs, 0, 1, size))


def _traced(gradients: StackedGradients, leader: PausedFit, call: partial[Tree]) -> Trace:
    footprint = Footprint(users_objects(gradients.model), leader.proof.trace)
    with (trace := Trace(leader.proof.trace.lines)).following():
        call()
    if trace.objection is not None:
        raise CannotCaptureError(trace.objection)
    if (change := footprint.change()) is not None:
        raise CannotCaptureError(located(f"it changes {change.name}", change.line))
    for model in (gradients.model, leader.loop.model):
        for name, tensor in named_tensors(model.module).items():
            if id(tensor) in trace.tensors:
                raise CannotCaptureError(f"it reaches {name} by a way that a stack cannot follow")
    return trace
