"""When a call of ``train`` ends."""

import math
from dataclasses import dataclass
from typing import Any

from torch import nn

from skestim.checks import check_count
from skestim.training.modules import copy_weights, put_weights
from skestim.training.progress import Progress


@dataclass(frozen=True)
class Budget:
    """The arguments of ``train`` of the same names. Whichever runs out first ends training."""

    epochs: int | None
    steps: int | None
    max_steps: int | None

    def __post_init__(self) -> None:
        if self.steps is not None and self.max_steps is not None:
            raise ValueError("Give steps, which adds, or max_steps, which is a total; not both.")
        for name, value in vars(self).items():
            if value is not None:
                check_count(name, value, minimum=0 if name == "max_steps" else 1)

    def n_steps(self, first_step: int) -> int | None:
        """Return how many steps may follow `first_step`, if steps are limited."""
        return self.steps if self.max_steps is None else max(self.max_steps - first_step, 0)

    def check_not_overrun(self, progress: Progress) -> None:
        """Refuse to resume a run that has gone on for longer than this."""
        n_steps, first = self.n_steps(progress.call["step"]), progress.call
        n_epochs = progress.epoch + bool(progress.open_epoch) - first["epoch"]
        if (n_steps is not None and progress.step - first["step"] > n_steps) or (
            self.epochs is not None and n_epochs > self.epochs
        ):
            raise ValueError(
                f"Cannot resume: the newest checkpoint is from step {progress.step}, in epoch "
                f"{n_epochs}, which is past the end of this run."
            )


class EarlyStopping:
    """Keeps the weights of the best epoch, and counts the epochs since. Its state is `memory`."""

    def __init__(self, module: nn.Module, patience: int, memory: dict[str, Any]) -> None:
        self._module, self._memory = module, memory
        self._patience = check_count("patience", patience)
        self._last_score = -math.inf

    @property
    def is_out_of_patience(self) -> bool:
        return bool(self._memory.get("waited", 0) >= self._patience)

    def observe(self, score: float, epoch: int, *, whole: bool) -> None:
        """Take note of a validation score, for which greater is better.

        An epoch that was cut short leaves no mark, so that a resumed run goes on as if unbroken.
        """
        if math.isnan(score):
            raise ValueError(
                "The monitored metric is NaN on the validation rows, so it cannot pick an epoch. "
                "Validate on more rows, or monitor the loss."
            )
        self._last_score = -math.inf if whole else score
        if not whole:
            return
        if "score" not in self._memory or score > self._memory["score"]:
            self._memory.update(
                score=score, epoch=epoch, waited=0, weights=copy_weights(self._module)
            )
        else:
            self._memory["waited"] += 1

    def restore_best(self, last_epoch: int) -> int:
        """Put the best weights back, and return their epoch."""
        weights = self._memory.pop("weights", None)
        if weights is None or self._last_score > self._memory["score"]:
            return last_epoch
        put_weights(self._module, weights)
        return int(self._memory["epoch"])
