"""Members of one structure, with their tensors side by side."""

import warnings
from collections.abc import Sequence
from itertools import groupby, islice
from typing import Any

import torch
from torch import Tensor

from skestim.inputs.batch import Batch
from skestim.inputs.nested import Tree, children, from_children
from skestim.training.capture.captured import Captured, record
from skestim.training.capture.tape import CannotCaptureError
from skestim.training.randomness import Purpose, derive, seed_generators
from skestim.training.stacking.gradients import StackedGradients
from skestim.training.stacking.member import Member
from skestim.training.stacking.updates import StackedOptimizer


class Stack:
    """Makes the members' steps. While it lasts, their own tensors are views of its.

    So each validates, averages and keeps its best weights as if it were alone.
    """

    def __init__(self, members: list[Member]) -> None:
        self._members, leader = members, members[0]
        self._device = leader.loop.model.device
        self._views: list[list[Tensor]] = [[] for _ in members]
        self._optimizer: StackedOptimizer | None = None
        self._captured = Captured(self._device, None)
        self._seed = derive(leader.loop.progress.seed, Purpose.DROPOUT) + leader.loop.progress.step
        self._is_random = leader.tape.is_random
        self.active = list(range(len(members)))

    def assemble(self, *, check: bool) -> None:
        """Stack the tensors; and with `check`, see that this gives each its own gradients."""
        members, leader = self._members, self._members[0]
        names = zip(leader.loop.optimizer.states, leader.first_gradients, strict=True)
        trained = [name for name, gradient in names if gradient is not None]
        own = [member.tensors() for member in members]
        tensors = {}
        for name in own[0]:
            like = torch.stack([tensors[name].detach() for tensors in own])
            # A batched product gives the gradient of a matrix transposed, and so needs no copy.
            is_matrix = name in trained and like.ndim == 3 and name.endswith("weight")
            like = like.mT.contiguous().mT if is_matrix else like
            tensors[name] = self._adopt([tensors[name] for tensors in own], like)
        self._gradients = StackedGradients(leader.loop.model, tensors, trained)
        if check:
            self._check()
        optimizers = [member.loop.optimizer for member in members]
        weights = {name: tensors[name] for name in trained}
        self._optimizer = StackedOptimizer(optimizers, weights, self._adopt)

    def _adopt(self, tensors: list[Tensor], like: Tensor) -> Tensor:
        stacked = torch.empty_like(like)
        for views, tensor, view in zip(self._views, tensors, stacked.unbind(), strict=True):
            tensor.data = view.detach().copy_(tensor.detach())
            views.append(tensor)
        return stacked

    def _check(self) -> None:
        batches = [member.first_batch for member in self._members]
        inputs, constants = _stacked(batches), (0, len(batches), batches[0].size)
        # vmap warns where it has no batched kernel, and would loop over the members.
        with warnings.catch_warnings(action="error", category=UserWarning):
            tape = record(lambda: self._gradients(inputs, constants), self._device, steady=True)
        for index, member in enumerate(self._members):
            alone = torch.cat([g.flatten() for g in member.first_gradients if g is not None])
            stacked = torch.cat([gradient[index].flatten() for gradient in tape.outputs[-1]])
            # Not true of NaN: a member that has diverged says nothing about the stack.
            if (stacked - alone).norm() > 1e-2 * alone.norm() + 1e-7:
                raise CannotCaptureError("stacked, it gave other gradients")

    def step(self) -> None:
        """Make a step for each member, and let its loop run on. After an error none is made."""
        assert self._optimizer is not None
        if self._is_random:  # The members' loops reseed the generators as they please.
            self._seed += 1
            seed_generators(self._device, self._seed)
        batches = self._batches()
        start, runs = 0, []
        for size, alike in groupby(batches, key=lambda batch: batch.size):
            run = list(alike)
            constants = (start, start := start + len(run), size)
            runs.append((constants, self._captured(self._gradients, _stacked(run), constants)))
        gradients = runs[0][1][-1]
        if len(runs) > 1:
            pieces = zip(*(results[-1] for _, results in runs), strict=True)
            gradients = list(map(_joined, pieces))
        self._optimizer.step(gradients)

        for (start, end, size), (losses, weights, outputs, _) in runs:
            self._report(range(start, end), size, losses, weights, outputs)
        for index in tuple(self.active):
            member = self._members[index]
            member.advance()
            if member.request is None:
                self._release(index)

    def _batches(self) -> list[Batch]:
        """Return a batch for each place. One that has been left repeats its neighbour's."""
        batches, latest = [], self._members[self.active[0]].request
        for member in self._members:
            latest = member.request or latest
            batches.append(latest[0][0])  # type: ignore[index]
        return batches

    def _report(self, run: range, size: int, losses: Tree, weights: Tree, outputs: Tree) -> None:
        split: Any = Tensor.tolist if self._device.type == "cpu" else Tensor.unbind
        requests = [self._members[index].request for index in run]
        for key, loss in losses.items():
            totals = split(weights[key]) if key in weights else [None] * len(run)
            for request, own, total in zip(requests, split(loss), totals, strict=True):
                if request is not None:
                    request[1].add_loss(key, own, total, size)
        for place, request in enumerate(requests):
            if request is not None and request[1].metrics:
                own = {key: output[place] for key, output in outputs.items()}
                request[1].add_step(request[0][0], {}, own)

    def _release(self, index: int) -> None:
        self.active.remove(index)
        if self._optimizer is not None:
            self._optimizer.hand_back(self._members[index].loop.optimizer)
        for tensor in self._views[index]:
            tensor.data = tensor.detach().clone(memory_format=torch.contiguous_format)
        self._members[index].loop.step.captured.forget()

    def close(self) -> None:
        """Give the members that are left their tensors back."""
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
    """Concatenate along the members, and keep the layout within each."""
    first = pieces[0]
    shape = (sum(map(len, pieces)), *first.shape[1:])
    strides = (first[0].numel(), *first.stride()[1:])
    return first.new_empty_strided(shape, strides).copy_(torch.cat(pieces))
