"""Keep the position within an epoch, so that an epoch that is cut short can be finished later."""

import zlib
from collections.abc import Iterator
from itertools import chain, islice

from torch import Tensor

from skestim.core.plan import Plan
from skestim.core.progress import Progress
from skestim.core.scorecard import Scorecard
from skestim.inputs.batch import AnyBatch
from skestim.inputs.nested import leaves
from skestim.runtime.randomness import Purpose, derive, get_rng_states, seed_rngs, set_rng_states
from skestim.runtime.transfer import Backlog, overwrite


class OpenEpoch:
    """Reads and writes ``progress.open_epoch``. `sums` are the `Step`'s totals of the loss."""

    _first_batch: AnyBatch

    def __init__(self, progress: Progress, plan: Plan, sums: Tensor, backlog: Backlog) -> None:
        self._progress, self._feed, self._replicas = progress, plan.feed, plan.replicas
        self._sums, self._backlog, self._device = sums, backlog, sums.device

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
        return batches

    def note(self, scorecard: Scorecard) -> Scorecard:
        """Store what is needed to resume from here. Return the scorecard of all processes."""
        self.note_rngs()
        return self.note_totals(scorecard)

    def note_rngs(self) -> None:
        self._progress.open_epoch["generators"] = get_rng_states(self._device)

    def note_totals(self, scorecard: Scorecard) -> Scorecard:
        self._backlog.add([self._sums], scorecard.set_sums)
        self._backlog.drain()
        scorecard = scorecard.pooled(self._replicas)
        self._progress.open_epoch.update(sums=scorecard.sums, digest=self._digest())
        return scorecard

    def _digest(self) -> int:
        """Fingerprint the pass by its length and by the start of its first batch."""
        batch, digest = self._first_batch.gathered(), self._feed.n_batches or 0
        for tensor in leaves((batch.features, batch.host_labels[0])):
            if isinstance(tensor, Tensor) and not tensor.is_meta:
                values = tensor.values() if tensor.is_sparse else tensor
                digest = zlib.crc32(values.flatten()[:4096].cpu().float().numpy().tobytes(), digest)
        return self._replicas.add([digest])[0]
