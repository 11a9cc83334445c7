"""Train fits of the same structure as one model, with their tensors stacked on a first axis."""

import warnings
from collections.abc import Sequence
from functools import partial
from itertools import groupby, islice

import torch
from torch import Tensor

from skestim.core.step import Outputs, report_of, users_objects
from skestim.heads.objective import add_losses
from skestim.inputs.batch import AnyBatch, Batch, ResidentData, Selection
from skestim.inputs.nested import Tree, children, from_children, map_leaves
from skestim.model.modules import named_tensors
from skestim.replay.footprint import Footprint
from skestim.replay.known import CannotCaptureError
from skestim.replay.replayer import Replayer
from skestim.replay.replays import record
from skestim.replay.tracing import Trace, located
from skestim.runtime.randomness import Purpose, derive, seed_rngs
from skestim.runtime.transfer import Failures, ReadQueue, fetch
from skestim.search.stacking.gradients import StackedGradients
from skestim.search.stacking.paused_fit import PausedFit
from skestim.search.stacking.updates import StackedOptimizer

# For each run of adjacent fits with equal batch sizes: the number of fits, and the batch size.
_Shapes = tuple[tuple[int, int], ...]


class Stack:
    """Steps all its fits at once. Until it closes, each fit's tensors are views of stacked ones.

    So each fit validates, averages and keeps its best weights as if it were alone.
    """

    def __init__(self, fits: list[PausedFit]) -> None:
        self._fits, leader = fits, fits[0]
        self._device = leader.loop.model.device
        self._views: list[list[Tensor]] = [[] for _ in fits]
        self._optimizer: StackedOptimizer | None = None
        self._failures: Failures = []
        self._row_indices: dict[_Shapes, Tensor] = {}
        self._seed = derive(leader.loop.progress.seed, Purpose.DROPOUT) + leader.loop.progress.step
        self._is_random = leader.structure.tape.is_random
        self.active = list(range(len(fits)))

    def assemble(self, *, check: bool) -> None:
        """Stack the tensors. With `check`, verify that each fit gets its own gradients."""
        fits, leader = self._fits, self._fits[0]
        trained, written = leader.structure.trained, leader.structure.written
        for fit in fits if check else ():
            fit.check_state()
        alone = [fit.gradients_alone() for fit in fits if check]
        by_fit = [fit.tensors() for fit in fits]
        tensors = {}
        for name in by_fit[0]:
            template = torch.stack([named[name].detach() for named in by_fit])
            # A batched matmul gives transposed gradients. Weights in that layout spare a copy.
            is_matrix = name in trained and template.ndim == 3 and name.endswith("weight")
            template = template.mT.contiguous().mT if is_matrix else template
            tensors[name] = self._stack_views([named[name] for named in by_fit], template)
        for fit in fits:
            fit.footprint.accept_moves()
        self._tensors = tensors
        self._gradients = StackedGradients(leader.loop.model, tensors, trained, written)
        roots, replays = users_objects(self._gradients.model), leader.step.own.replayer.replays
        self._replayer = Replayer(self._device, None, roots, replays=replays)
        if replays:
            self._replayer.prove_now()
        self._checked_sizes = {leader.batch.size}
        if check:
            _check_stack(self._gradients, leader, _stacked([fit.batch for fit in fits]), alone)
        optimizers = [fit.loop.optimizer for fit in fits]
        weights = {name: tensors[name] for name in trained}
        self._optimizer = StackedOptimizer(optimizers, weights, self._stack_views, self._failures)
        sums = [fit.step.sums for fit in fits]
        self._sums = self._stack_views(sums, torch.stack(sums))
        resident = [batch.data for batch in self._batches() if isinstance(batch, Selection)]
        self._data = ResidentData.stacked(resident) if len(resident) == len(fits) else None
        self._fit_indices = torch.arange(len(fits), device=self._device)[:, None]

    def _stack_views(self, tensors: list[Tensor], template: Tensor) -> Tensor:
        stacked = torch.empty_like(template)
        for views, tensor, view in zip(self._views, tensors, stacked.unbind(), strict=True):
            tensor.data = view.detach().copy_(tensor.detach())
            views.append(tensor)
        return stacked

    def step(self) -> None:
        """Make a step for each fit, and let its loop run on. After an error none is made."""
        assert self._optimizer is not None
        for index in self.active:
            self._fits[index].check_state()
        if self._failures:
            self._replayer.stay_eager(self._failures[0])
        self._optimizer.apply_lr_factors()
        # Fits whose batches have one size lie side by side, and are run together.
        runs = [list(run) for _, run in groupby(self._batches(), lambda batch: batch.size)]
        shapes, inputs = tuple([(len(run), run[0].size) for run in runs]), None
        for (_, size), run in zip(shapes, runs, strict=True):
            if size not in self._checked_sizes:
                call = partial(self._gradients, _stacked([run[0].gathered()]), 0, 1, size)
                _checked_trace(self._gradients, self._fits[0], call)
                self._checked_sizes.add(size)
        if self._is_random:  # The fits' loops reseed the generators as they please.
            self._seed += 1
            seed_rngs(self._device, self._seed)
        if self._data is None:
            inputs = tuple([_stacked([batch.gathered() for batch in run]) for run in runs])
        else:
            torch.cat([batch.tensors for run in runs for batch in run], out=self._indices(shapes))
        self._advance(self._replayer(self._whole_step, inputs, shapes))

    def _indices(self, shapes: _Shapes) -> Tensor:
        """Return the buffer from which a step reads the row indices of all fits."""
        if shapes not in self._row_indices:
            n_rows = sum(n_fits * size for n_fits, size in shapes)
            self._row_indices[shapes] = torch.empty(n_rows, dtype=torch.int64, device=self._device)
        return self._row_indices[shapes]

    def _batches(self) -> list[AnyBatch]:
        """Return a batch for each fit. A fit that has ended repeats its neighbour's batch."""
        batches, latest = [], self._fits[self.active[0]].request
        for fit in self._fits:
            latest = fit.request or latest
            batches.append(latest[0])  # type: ignore[index]
        return batches

    def _whole_step(self, inputs: Tree, shapes: _Shapes) -> Tree:
        """Update all fits, and return the outputs of each run of them. This is replayed."""
        assert self._optimizer is not None
        if self._data is not None:
            inputs = self._indices(shapes).split([n_fits * size for n_fits, size in shapes])
        start, runs, results = 0, [], []
        for rows, (n_fits, size) in zip(inputs, shapes, strict=True):
            runs.append(run := slice(start, start := start + n_fits))
            if self._data is not None:
                rows = self._data.take((self._fit_indices[run], rows.view(n_fits, size)))[:3]
            results.append(self._gradients(rows, run.start, run.stop, size))

        grads = zip(*(result.gradients for result in results), strict=True)
        self._optimizer.step([parts[0] if len(parts) == 1 else _joined(parts) for parts in grads])
        for run, (_, size), result in zip(runs, shapes, results, strict=True):
            pairs = {k: (loss.detach(), result.weights.get(k)) for k, loss in result.losses.items()}
            add_losses(self._sums[run], pairs, size)
            for name, tensor in result.written.items():
                self._tensors[name][run].copy_(tensor.detach())
        return tuple([map_leaves(Tensor.detach, result.outputs) for result in results])

    def _advance(self, outputs: Tree) -> None:
        """Run each loop on to its next step. Their reads from the device share one transfer."""
        answers: list[Outputs] = [()] * len(self._fits)
        if any(self._fits[index].loop.plan.metrics for index in self.active):
            answers = [
                (dict(zip(run, fit_outputs, strict=True)),)
                for run in map_leaves(Tensor.clone, outputs)
                for fit_outputs in zip(*run.values(), strict=True)
            ]
        waiting = [self._fits[index] for index in self.active]
        for index, fit in zip(self.active, waiting, strict=True):
            fit.advance(answers[index])
        while waiting := [fit for fit in waiting if type(fit.request) is ReadQueue]:
            fetch([fit.request for fit in waiting])  # type: ignore[misc]
            for fit in waiting:
                fit.advance()
        for index in [index for index in self.active if self._fits[index].request is None]:
            self._release(index)

    def _release(self, index: int) -> None:
        self.active.remove(index)
        if self._optimizer is not None:
            self._optimizer.hand_back(self._fits[index].loop.optimizer)
        for tensor in self._views[index]:
            tensor.data = tensor.detach().clone(memory_format=torch.contiguous_format)
        step = self._fits[index].step
        step.own.replayer.recheck()
        if self._optimizer is not None:
            step.stack_report = report_of(self._replayer, self._failures)

    def close(self) -> None:
        """Give each remaining fit tensors of its own again."""
        for index in tuple(self.active):
            self._release(index)


def _stacked(batches: list[Batch]) -> Tree:
    columns = zip(*batches, strict=True)
    return tuple(map(_stack_leaves, islice(columns, 1, 4)))


def _stack_leaves(trees: Sequence[Tree]) -> Tree:
    if isinstance(trees[0], Tensor):
        return torch.stack(trees)  # type: ignore[arg-type]
    branches = {key: _stack_leaves([tree[key] for tree in trees]) for key in children(trees[0])}
    return from_children(branches, trees[0])


def _joined(pieces: tuple[Tensor, ...]) -> Tensor:
    """Concatenate along the fits, and keep the layout within each."""
    first = pieces[0]
    shape = (sum(map(len, pieces)), *first.shape[1:])
    strides = (first[0].numel(), *first.stride()[1:])
    return first.new_empty_strided(shape, strides).copy_(torch.cat(pieces))


# A GPU may multiply in TF32, and with other kernels for a stack.
_TOLERANCE_ON_GPU = 1e-2


def _check_stack(
    gradients: StackedGradients, first: PausedFit, inputs: Tree, alone: list[list[Tensor]]
) -> None:
    """Raise unless each fit gets the gradients that it gets `alone`, on its own `batch`."""
    call = partial(gradients, inputs, 0, len(alone), first.batch.size)
    # vmap warns where it has no batched kernel, and would loop over the fits.
    with warnings.catch_warnings(action="error", category=UserWarning):
        trace = _checked_trace(gradients, first, call)
        tape = record(lambda: call().gradients, first.structure.tape.device, fixed_noise=True)
    # Under vmap, no tensor seems to require gradients, so a module may leave out its hooks.
    for line in first.structure.trace.lines - trace.lines:
        raise CannotCaptureError(located("stacked, it leaves a part of its code out", line))

    stacked = torch.cat([gradient.reshape(len(alone), -1) for gradient in tape.outputs], dim=1)
    expected = torch.cat([gradient.flatten() for fit in alone for gradient in fit]).view_as(stacked)
    tolerance = torch.finfo(stacked.dtype).eps ** 0.5 if stacked.is_cpu else _TOLERANCE_ON_GPU
    # NaN passes this test, since a fit that has diverged says nothing about the stack.
    if ((stacked - expected).norm(dim=1) > tolerance * (expected.norm(dim=1) + 1e-5)).any():
        raise CannotCaptureError("stacked, it gave other gradients")


def _checked_trace(gradients: StackedGradients, leader: PausedFit, call: partial[Tree]) -> Trace:
    """Make a stacked call, and raise unless it runs only lines that were proved safe."""
    footprint = Footprint(users_objects(gradients.model), leader.structure.trace)
    with (trace := Trace(leader.structure.trace.lines)).following():
        call()
    if trace.why_unsafe is not None:
        raise CannotCaptureError(trace.why_unsafe)
    if (change := footprint.change()) is not None:
        raise CannotCaptureError(change.within_step)
    for model in (gradients.model, leader.loop.model):
        for name, tensor in named_tensors(model.module).items():
            if id(tensor) in trace.tensors:
                raise CannotCaptureError(f"it reaches {name} by a way that a stack cannot follow")
    return trace
