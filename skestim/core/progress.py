"""All that training remembers, besides the weights."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch

from skestim.inputs.nested import Key
from skestim.runtime.randomness import Purpose, derive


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
        number of batches used, the generators' states and the sums of the loss.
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
        """Add an epoch's row, in place of one from when that epoch was cut short."""
        if self.history and self.history[-1]["epoch"] == row["epoch"]:
            self.history.pop()
        self.history.append(row)


def _copied(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_copied(item) for item in value]
    return value.detach().clone() if isinstance(value, torch.Tensor) else value
