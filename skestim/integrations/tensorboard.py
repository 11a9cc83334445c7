"""Write the history for TensorBoard."""

import os
import tempfile
import time
from pathlib import Path
from typing import Any

from skestim.checks import check_count, import_extra
from skestim.hooks.protocol import Hook, Run
from skestim.hooks.reporting import has_just_validated, scalars_of


class TensorBoard(Hook):
    """Write each row of the history for TensorBoard, and the loss and the rate of single steps.

    It needs the extra ``tensorboard``.

    Parameters
    ----------
    log_dir : path
        Each fit writes to a new folder in it, so that the fits of a search stand side by side.
    steps : int, default=10
        How often to write ``step/loss`` and ``step/lr``. Each time, the host waits for a GPU.

    Attributes
    ----------
    run_dir_ : path
        That folder. Find it on the estimator's copy of the hook, in ``hooks_``.
    """

    only_observes = rank_zero_only = True
    steps = 10

    def __init__(self, log_dir: str | os.PathLike[str], steps: int = 10) -> None:
        self.log_dir = log_dir
        self.steps = check_count("steps", steps)
        self._writer: Any = None

    def on_train_begin(self, run: Run) -> None:
        summaries = import_extra("torch.utils.tensorboard", "tensorboard")
        if not run.global_step or not hasattr(self, "run_dir_"):
            Path(self.log_dir).mkdir(parents=True, exist_ok=True)
            prefix = time.strftime("%Y%m%d-%H%M%S-")
            self.run_dir_ = tempfile.mkdtemp(prefix=prefix, dir=self.log_dir)
        self._writer = summaries.SummaryWriter(self.run_dir_)

    def on_batch_end(self, run: Run) -> None:
        if run.global_step == 1 or not run.global_step % self.steps:
            self._writer.add_scalar("step/loss", run.loss, run.global_step)
            self._writer.add_scalar("step/lr", run.lr, run.global_step)
        if has_just_validated(run):
            self.on_epoch_end(run)

    def on_epoch_end(self, run: Run) -> None:
        for name, value in scalars_of(run.history[-1]).items():
            self._writer.add_scalar(name, value, run.global_step)
        self._writer.flush()

    def on_train_end(self, run: Run) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_writer": None}

    def __repr__(self) -> str:
        return f"TensorBoard({os.fspath(self.log_dir)!r})"
