"""All that training remembers besides the weights, down to its position within an epoch."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any, Self

import torch
from torch import Tensor

from skestim.core.replicas import Replicas
from skestim.core.scorecard import Scorecard
from skestim.inputs.batch import AnyBatch
from skestim.inputs.nested import Key, leaves
from skestim.inputs.source import Feed
from skestim.runtime.randomness import Purpose, derive, get_rng_states, seed_rngs, set_rng_states
from skestim.runtime.transfer import ReadQueue, overwrite


@dataclass
class Progress:
    """Plain values and tensors only, so that a checkpoint can hold them.

    Attributes
    ----------
    seed : int
    step, epoch : int
        The numbers of optimizer steps made and of epochs finished.
    open_epoch : dict
        Empty between epochs. Within one: the seed of its order, a digest of its first batch, the
        number of batches used, the generators' states, the sums of the loss, and the step of the
        latest validation.
    history : list of dict
    mean_weights : dict
        For each output, the total sample weight so far and the number of rows that it came with.
    optimizer, schedule, loss_scale, averaging, best : dict
        The states of the optimizer, schedule, loss scale, weight averaging and early stopping.
    call : dict
        The step and epoch at which the latest call of ``train`` began.
    best_epoch : int or None
        The epoch whose weights early stopping put back.
    """

    seed: int
    step: int = 0
    epoch: int = 0
    open_epoch: dict[str, Any] = field(default_factory=dict)
    history: list[dict[str, Any]] = field(default_factory=list)
    mean_weights: dict[Key, torch.Tensor] = field(default_factory=dict)
    optimizer: dict[str, Any] = field(default_factory=dict)
    schedule: dict[str, Any] = field(default_factory=dict)
    loss_scale: dict[str, Any] = field(default_factory=dict)
    averaging: dict[str, Any] = field(default_factory=dict)
    best: dict[str, Any] = field(default_factory=dict)
    call: dict[str, int] = field(default_factory=dict)
    best_epoch: int | None = None

    def copy(self) -> Self:
        """Return a copy to train on. Rows of the history are never changed, so they are shared."""
        values = {name: _copied(value) for name, value in vars(self).items() if name != "history"}
        return replace(self, **values, history=list(self.history))

    def begin_call(self, *, whole_epochs: bool) -> None:
        """Start a call of ``train``. One that counts epochs does not finish an open one."""
        if whole_epochs and self.open_epoch:
            self.close_epoch()
        self.call = {"step": self.step, "epoch": self.epoch}
        self.best, self.best_epoch = {}, None
        self.optimizer.pop("changed", None)  # What a hook has set holds for one call.

    def close_epoch(self) -> None:
        self.epoch += 1
        self.open_epoch = {}

    def order_seed(self) -> int:
        """Return the seed that orders the open epoch, or else the next."""
        return int(self.open_epoch.get("seed") or derive(self.seed, Purpose.ORDER, self.epoch))

    def record(self, row: dict[str, Any]) -> None:
        """Add a row, in place of one of this same step, or from when its epoch was cut short."""
        last = self.history[-1] if self.history else {}
        if last.get("epoch") == row["epoch"]:
            is_lasting = last["global_step"] == self.open_epoch.get("validated")
            if not is_lasting or last["global_step"] == row["global_step"]:
                self.history.pop()
        self.history.append(row)


def _copied(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_copied(item) for item in value]
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


class OpenEpoch:
    """Reads and writes ``progress.open_epoch``, so that an epoch that is cut short can be finished.

    `sums` and `parts` are the `Step`'s totals of the loss.
    """

    _first_batch: AnyBatch

    def __init__(
        self,
        progress: Progress,
        feed: Feed,
        replicas: Replicas,
        sums: Tensor,
        parts: dict[str, Tensor],
        read_queue: ReadQueue,
    ) -> None:
        self._progress, self._feed, self._replicas = progress, feed, replicas
        self._sums, self._read_queue, self._device = sums, read_queue, sums.device
        self._parts = parts

    def enter(self, batches: Iterator[AnyBatch], seed: int) -> Iterator[AnyBatch]:
        """Return the batches that are left. If the input has changed, a new epoch begins."""
        progress, first = self._progress, next(batches)
        # Keep it for `_digest`, which reads from the device and is needed only after a break.
        self._first_batch = first.gathered().copy() if self._feed.is_users_own else first
        batches = chain([first], batches)
        if progress.open_epoch and progress.open_epoch.get("digest") != self._digest():
            progress.close_epoch()
        state = progress.open_epoch = progress.open_epoch or {"seed": seed, "used": 0}
        for _ in islice(batches, state["used"]):
            pass
        seed_rngs(self._device, derive(progress.seed, Purpose.DROPOUT, progress.epoch))
        if "generators" in state:
            set_rng_states(self._device, state["generators"])
        # The stored sums are those of all processes, so only the first goes on from them.
        sums = {} if self._replicas.rank else state.get("sums", {})
        overwrite(self._sums.view(-1), [x for pair in sums.values() for x in pair] or [0.0])
        self._parts.clear()
        for name, pair in state.get("parts", {}).items() if sums else ():
            self._parts[name] = self._sums.new_tensor(pair)
        return batches

    def read_totals(self, scorecard: Scorecard, then: Callable[[], object] = bool) -> None:
        """Queue a read of the totals so far into the scorecard, and `then` a call."""
        names = list(self._parts)

        def take(sums: list[Tensor]) -> None:
            scorecard.set_sums(names, sums)
            then()

        self._read_queue.add([self._sums, *self._parts.values()], take)

    def note(self, scorecard: Scorecard) -> Scorecard:
        """Store what is needed to resume from here. Return the scorecard of all processes."""
        self.note_rngs()
        return self.note_totals(scorecard)

    def note_rngs(self) -> None:
        self._progress.open_epoch["generators"] = get_rng_states(self._device)

    def note_totals(self, scorecard: Scorecard) -> Scorecard:
        self.read_totals(scorecard)
        self._read_queue.drain()
        scorecard = scorecard.pooled(self._replicas)
        self._progress.open_epoch.update(sums=scorecard.sums, digest=self._digest())
        if scorecard.parts:
            self._progress.open_epoch["parts"] = scorecard.parts
        return scorecard

    def _digest(self) -> int:
        """Fingerprint the pass by its length and by the start of its first batch."""
        batch, digest = self._first_batch.gathered(), self._feed.n_batches or 0
        for tensor in leaves((batch.features, batch.host_labels[0])):
            if isinstance(tensor, Tensor) and not tensor.is_meta:
                values = tensor.values() if tensor.is_sparse else tensor
                digest = zlib.crc32(values.flatten()[:4096].cpu().float().numpy().tobytes(), digest)
        return self._replicas.add([digest])[0]
