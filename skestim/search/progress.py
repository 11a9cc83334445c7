"""Show how far a search has come."""

import sys
import time

from tqdm import tqdm

from skestim.hooks.reporting import SECONDS_BETWEEN_LOG_LINES, open_bar


class SearchProgress:
    """A bar in a terminal or a notebook, and now and then a line in a log file."""

    def __init__(self, n_fits: int, verbose: bool) -> None:
        self._n_fits, self._verbose = n_fits, verbose
        self._started = self._logged = time.monotonic()
        self._bar = open_bar(n_fits, f"{n_fits} fits") if verbose else None

    def show(self, n_done: float) -> None:
        """Take note of the fits that are done. Those under way count by their share."""
        if self._bar is not None:
            self._bar.update(max(n_done - self._bar.n, 0))
        elif self._verbose:
            now, is_last = time.monotonic(), n_done >= self._n_fits
            if is_last or now - self._logged > SECONDS_BETWEEN_LOG_LINES:
                self._logged, self._verbose = now, not is_last
                elapsed = tqdm.format_interval(now - self._started)
                line = f"{n_done / self._n_fits:.0%} of {self._n_fits} fits, {elapsed}"
                print(line, file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
