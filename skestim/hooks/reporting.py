"""Hooks that show how training goes."""

import sys
import time
from typing import Any

from tqdm import tqdm

from skestim.hooks.protocol import Hook, Run, call_info

SECONDS_BETWEEN_LOG_LINES = 30


def scalars_of(row: dict[str, Any]) -> dict[str, float]:
    """Return the entries of a row of the history that are real numbers."""
    return {name: value for name, value in row.items() if isinstance(value, float)}


def has_just_validated(run: Run) -> bool:
    """Tell, after a step, whether the history has got a row for it."""
    return bool(run.history) and run.history[-1]["global_step"] == run.global_step


def open_bar(total: int | None, title: str = "") -> Any:
    """Return a bar for a terminal or a notebook, or `None` if stderr goes to a file."""
    if not (sys.stderr.isatty() or "ipykernel" in sys.modules):
        return None
    # Not before it is needed: in a notebook without widgets, the import warns.
    from tqdm.auto import tqdm as bar_for_this_screen

    layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}" if total else None
    return bar_for_this_screen(
        desc=title, total=total, unit="step", dynamic_ncols=True, bar_format=layout
    )


class ProgressBar(Hook):
    """A bar in a terminal or a notebook. A log file gets a line for each epoch instead.

    A last line says how training has ended.
    """

    only_observes = rank_zero_only = True

    _bar: Any = None  # If an earlier hook fails, `on_train_end` comes with no `on_train_begin`.

    def on_train_begin(self, run: Run) -> None:
        self._started = self._logged = time.monotonic()
        self._metrics: dict[str, float] = {}
        self._bar = open_bar(run.last_step and run.last_step - run.global_step)

    def on_epoch_begin(self, run: Run) -> None:
        if self._bar is not None:
            self._bar.set_description_str(self._title(run), refresh=False)

    def on_batch_end(self, run: Run) -> None:
        if has_just_validated(run):
            self.on_epoch_end(run)
        if self._bar is None:
            if time.monotonic() - self._logged > SECONDS_BETWEEN_LOG_LINES:
                self._log(run, {"loss": run.loss})
        elif self._bar.update() and not self._metrics:  # True if it has just been drawn.
            self._bar.set_postfix_str(_formatted({"loss": run.loss}))

    def on_epoch_end(self, run: Run) -> None:
        self._metrics = scalars_of(run.history[-1])
        if self._bar is None:
            self._log(run, self._metrics)
        else:
            shown = {name: value for name, value in self._metrics.items() if name != "lr"}
            self._bar.set_postfix_str(_formatted(shown), refresh=False)

    def on_train_end(self, run: Run) -> None:
        if self._bar is not None:
            if run.error is None:  # An early stop is shown as complete.
                self._bar.total = self._bar.n
            self._bar.close()
        if (ending := call_info(run).ending) is not None:
            print(ending, file=sys.stderr, flush=True)

    def _title(self, run: Run) -> str:
        return f"epoch {run.epoch}" + (f"/{run.last_epoch}" if run.last_epoch else "")

    def _log(self, run: Run, values: dict[str, float]) -> None:
        self._logged = time.monotonic()
        elapsed = tqdm.format_interval(self._logged - self._started)
        line = f"{self._title(run)}, step {run.global_step}, {elapsed}: {_formatted(values)}"
        print(line, file=sys.stderr, flush=True)


def _formatted(values: dict[str, float]) -> str:
    return " ".join(f"{name}={value:.4g}" for name, value in values.items())
